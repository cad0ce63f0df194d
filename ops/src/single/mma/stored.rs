//! An operand in shared memory, in Mosaic's tiles of 8 rows by one swizzle's width. MN-major tf32
//! has tiles of 4 rows, in the swizzle with 32-byte atoms.

use ndarray::ArrayView2;
use tilesim_isa::gpu::address::DYNAMIC_SHARED_START;
use tilesim_isa::gpu::descriptor::MatrixDescriptor;
use tilesim_isa::gpu::{Swizzle, TmaSwizzle};

/// Every swizzle pattern starts again at multiples of this.
const ALIGNMENT: usize = 1024;

/// How the elements of a row become bytes.
#[derive(Clone, Copy)]
pub(super) struct Packing {
    pub bits: u32,
    /// Whether each 16 narrow elements are padded to 16 bytes.
    pub padded: bool,
}

impl Packing {
    pub fn bytes(self, elements: usize) -> usize {
        if self.padded { elements } else { elements * self.bits as usize / 8 }
    }

    pub fn pack(self, elements: impl Iterator<Item = u64>) -> Vec<u8> {
        let (per_chunk, elements) =
            (if self.padded { 16 } else { 128 / self.bits as usize }, Vec::from_iter(elements));
        let chunk = |chunk: &[u64]| {
            chunk
                .iter()
                .rfold(0u128, |all, &bits| (all << self.bits) | u128::from(bits))
                .to_le_bytes()
        };
        elements.chunks(per_chunk).flat_map(chunk).collect()
    }
}

pub(super) struct Stored {
    start: u32,
    swizzle: Swizzle,
    /// The bytes from one row of tiles to the next.
    tile_row_bytes: u32,
    is_k_major: bool,
    wide_atoms: bool,
    packing: Packing,
}

impl Stored {
    /// Appends to a block's `image` an operand whose rows are A's rows or B's columns.
    /// A swizzle of `None` is the widest that fits.
    pub fn append(
        image: &mut Vec<u8>,
        lines: ArrayView2<u64>,
        is_k_major: bool,
        swizzle: Option<Swizzle>,
        packing: Packing,
    ) -> Stored {
        let rows = if is_k_major { lines } else { lines.reversed_axes() };
        let row_bytes = packing.bytes(rows.ncols());
        let widest = || {
            Swizzle::ALL
                .into_iter()
                .rfind(|swizzle| row_bytes.is_multiple_of(swizzle.span() as usize))
        };
        let swizzle = swizzle.or_else(widest).unwrap_or(Swizzle::None);
        let (start, span) = (image.len(), swizzle.span() as usize);
        let wide_atoms = !is_k_major && packing.bits == 32 && swizzle == Swizzle::Bytes128;
        let height = 8 >> u32::from(wide_atoms);
        let tile_row_bytes = height * row_bytes.next_multiple_of(span);
        image.resize(
            start + (rows.nrows().div_ceil(height) * tile_row_bytes).next_multiple_of(ALIGNMENT),
            0,
        );
        for (index, row) in rows.rows().into_iter().enumerate() {
            for (byte, chunk) in (0..).step_by(16).zip(packing.pack(row.iter().copied()).chunks(16))
            {
                let linear = start
                    + index / height * tile_row_bytes
                    + byte / span * height * span
                    + index % height * span
                    + byte % span;
                let place = match wide_atoms {
                    true => TmaSwizzle::Atoms32.apply(linear as u32),
                    false => swizzle.apply(linear as u32, 0),
                };
                image[place as usize..][..16].copy_from_slice(chunk);
            }
        }
        Stored {
            start: DYNAMIC_SHARED_START + start as u32,
            swizzle,
            tile_row_bytes: tile_row_bytes as u32,
            is_k_major,
            wide_atoms,
            packing,
        }
    }

    /// The descriptor of the instruction that starts at `line` and at element `k` of it.
    pub fn descriptor(&self, line: usize, k: usize) -> MatrixDescriptor {
        let (row, column) = if self.is_k_major { (line, k) } else { (k, line) };
        let (span, byte) = (self.swizzle.span(), self.packing.bytes(column) as u32);
        let height = 8 >> u32::from(self.wide_atoms);
        let (mut leading_offset, mut stride_offset) = (height * span, self.tile_row_bytes);
        if !self.is_k_major && self.swizzle == Swizzle::None {
            (leading_offset, stride_offset) = (stride_offset, leading_offset);
        }
        let start = self.start
            + row as u32 / height * self.tile_row_bytes
            + byte / span * height * span
            + byte % span;
        MatrixDescriptor {
            start,
            leading_offset,
            stride_offset,
            base_offset: 0,
            swizzle: self.swizzle,
            wide_atoms: self.wide_atoms,
            absolute_leading: false,
        }
    }
}

pub(super) fn swizzle_of(bytes: Option<u32>) -> super::Outcome<Option<Swizzle>> {
    let known = |bytes: u32| {
        Swizzle::from_span(bytes.into())
            .map_or_else(|| super::unfit(format!("no swizzle has {bytes} bytes")), Ok)
    };
    bytes.map(known).transpose()
}
