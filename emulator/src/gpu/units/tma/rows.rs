//! Where in its tensor each row of a TMA box lies.

use std::ops::Range;

use tilesim_isa::gpu::tma::{MAX_RANK, Request, TensorMap, Traversal};

/// The address that each row would start at, or `None` if it is outside the tensor. It never ends.
pub(super) struct Rows<'m> {
    map: &'m TensorMap,
    /// The address at the index 0 of each dimension that is walked.
    origin: u64,
    strides: [u64; MAX_RANK],
    /// What an im2col copy adds to each pixel's position.
    offsets: [u16; MAX_RANK],
    /// A position that leaves its range returns to the start, and the next dimension advances.
    ranges: [Range<i64>; MAX_RANK],
    position: [i64; MAX_RANK],
}

impl<'m> Rows<'m> {
    /// In the order in which they lie in shared memory.
    pub fn of(map: &'m TensorMap, request: &'m Request) -> impl Iterator<Item = Option<u64>> {
        let (main, others) = match request.traversal {
            Traversal::FourRows(rows) => {
                let row = |index| {
                    let mut rows = Rows::new(map, request);
                    rows.position[1] = i64::from(index);
                    rows.next().flatten()
                };
                (0, rows.map(row).to_vec())
            }
            // The halos follow all 128 pixels, and take turns: the first pixel after each quarter,
            // then the second. That is what `tcgen05.cp.4x256b` takes after each shift.
            Traversal::Wide { halo, in_quarters: true, .. } => {
                let (pixels, halo) = (Request::WIDE_PIXELS as usize, usize::from(halo));
                let all: Vec<_> = Rows::new(map, request).take(pixels + halo).collect();
                (pixels, (0..4 * halo).map(|at| all[pixels / 4 * (at % 4 + 1) + at / 4]).collect())
            }
            _ => (request.rows(map) as usize, Vec::new()),
        };
        Rows::new(map, request).take(main).chain(others)
    }

    fn new(map: &'m TensorMap, request: &Request) -> Self {
        let position = request.corner.map(i64::from);
        let (mut offsets, mut strides) = ([0; MAX_RANK], map.strides);
        let mut ranges = std::array::from_fn(|d| position[d]..position[d] + map.extent(d) as i64);
        if let Some(im2col) = map.im2col {
            ranges = position.map(|at| at..at + 1);
            ranges[map.rank - 1].end = i64::MAX;
            for (index, d) in map.spatial().enumerate() {
                let end = map.sizes[d] as i64 + i64::from(im2col.upper[index]);
                ranges[d] = im2col.lower[index].into()..end;
                offsets[d] = match request.traversal {
                    Traversal::Im2col(offsets) => offsets[index],
                    Traversal::Wide { offset, .. } => offset,
                    Traversal::Tiled | Traversal::FourRows(_) => 0,
                };
            }
        }
        strides[0] = map.interleave.bytes();
        let origin = map.address.wrapping_add_signed(first_byte(map, request));
        Rows { map, origin, strides, offsets, ranges, position }
    }
}

impl Iterator for Rows<'_> {
    type Item = Option<u64>;

    #[inline]
    fn next(&mut self) -> Option<Option<u64>> {
        let (map, mut address, mut is_inside) = (self.map, self.origin, true);
        for d in map.walked() {
            let index = (self.position[d] + i64::from(self.offsets[d])) as u64;
            is_inside &= index < map.sizes[d];
            address = address.wrapping_add(index.wrapping_mul(self.strides[d]));
        }
        for d in map.walked() {
            self.position[d] += map.element_strides[d] as i64;
            if self.position[d] < self.ranges[d].end {
                break;
            }
            self.position[d] = self.ranges[d].start;
        }
        Some(is_inside.then_some(address))
    }
}

/// Where a row of the box starts in one of the tensor. A slice is a row of both.
pub(super) fn first_byte(map: &TensorMap, request: &Request) -> i64 {
    if map.is_interleaved() { 0 } else { i64::from(request.corner[0]) * map.unit_bits() as i64 / 8 }
}
