//! Which bytes a TMA tensor copy moves, as measured on an H100. See `docs/gpu.md`.

use std::ops::Range;
use std::sync::Arc;

use tilesim_isa::gpu::Device;
use tilesim_isa::gpu::tma::{MAX_RANK, Reducer, Reduction, TensorMap, TmaType};

use crate::gpu::events::{Event, Move, Observer};
use crate::gpu::machine::{Access, Pointer, SharedPointer, illegal};
use crate::gpu::memory::{Footprint, Walk};
use crate::gpu::units::Port;
use crate::{Fault, Kind};

/// No buffer is as large. Further rows come from strides that are meant to wrap round.
const MAX_DISTANCE: u64 = 1 << 39;
/// In each 16-bit half of an element that is out of bounds, if the map asks for NaN.
const NAN_FILL: [u8; 2] = 0x7ff7u16.to_le_bytes();
/// Four times the largest shared memory: element strides let a legal map's box be larger still.
const MAX_BOX_BYTES: u64 = 1 << 20;

/// A tensor map's box at some place in its tensor. Its data is row after row, with no padding.
pub(super) struct Window {
    map: TensorMap,
    corner: [i32; MAX_RANK],
    /// What an im2col copy adds to each pixel's position.
    offsets: [u16; MAX_RANK],
    /// The rows of a gather or a scatter, each of which is a box of its own.
    picked_rows: Option<[i32; 4]>,
}

impl Window {
    pub fn new(
        map: TensorMap,
        corner: [i32; MAX_RANK],
        offsets: [u16; MAX_RANK],
        picked_rows: Option<[i32; 4]>,
    ) -> Result<Window, Fault> {
        if picked_rows.is_some() && map.box_sizes[1] != 1 {
            return Err(illegal(format!(
                "the tensor map of a gather or a scatter needs a box of one row, not {}",
                map.box_sizes[1]
            )));
        }
        let start = i64::from(corner[0]) * i64::from(map.dtype.bytes());
        if start % 16 != 0 {
            return Err(illegal(format!(
                "a TMA copy must start a multiple of 16 bytes into a row, but it starts at byte {start}"
            )));
        }
        let bytes = map.rows() * map.pitch();
        if bytes > MAX_BOX_BYTES {
            return Err(Fault::new(
                Kind::OutOfBounds,
                format!("a TMA box of {bytes} bytes does not fit shared memory"),
            ));
        }
        Ok(Window { map, corner, offsets, picked_rows })
    }

    fn rows(&self) -> u64 {
        self.picked_rows.map_or(self.map.rows(), |rows| rows.len() as u64)
    }

    /// The window itself, or one for each device if the tensor has a multimem address.
    pub fn replicas(&self, device: Device) -> impl Iterator<Item = Window> {
        let addresses = device.destinations(self.map.address);
        addresses.map(|address| Window { map: TensorMap { address, ..self.map }, ..*self })
    }

    /// Where the box's data lies in shared memory.
    pub fn footprint(&self, at: SharedPointer) -> Result<Arc<Footprint>, Fault> {
        let start = at.aligned(128, "a TMA copy's shared memory")?.offset;
        let [rows, pitch, bytes] =
            [self.rows(), self.map.pitch(), self.map.row_bytes()].map(|size| size as u32);
        Ok(Walk::Rows { start, rows, pitch, bytes, swizzle: self.map.swizzle }.footprint())
    }

    /// A row belongs to the buffer in which its `tensor` starts, whatever lies at its address.
    #[inline(always)]
    fn locate(
        &self,
        port: &Port<impl Observer>,
        tensor: Option<Pointer>,
        row: u64,
    ) -> Result<Pointer, Fault> {
        let distance = row.wrapping_sub(self.map.address);
        match tensor {
            Some(Pointer::Global { buffer, offset }) if distance < MAX_DISTANCE => {
                Ok(Pointer::Global { buffer, offset: offset + distance as i64 })
            }
            _ => port.resolve_global(row),
        }
    }

    /// Elements outside the tensor are filled in.
    pub fn read(
        &self,
        port: &mut Port<impl Observer>,
        access: Access,
        data: &mut Vec<u8>,
    ) -> Result<(), Fault> {
        let (map, row_bytes) = (&self.map, self.map.row_bytes() as usize);
        data.resize(self.rows() as usize * row_bytes, 0);
        let fill = if map.fills_nan { NAN_FILL } else { [0; 2] };
        let inside = self.bytes_inside(self.tensor_row_bytes());
        port.moved(access, Move::StageNothing);
        let (mut parts, mut located) = (Vec::with_capacity(self.rows() as usize), Ok(()));
        let tensor = port.resolve_global(map.address).ok();
        for (index, address) in (0..self.rows() as usize).zip(self.row_addresses()) {
            if address.is_none() || inside.len() < row_bytes {
                data[index * row_bytes..][..row_bytes].as_chunks_mut().0.fill(fill);
            }
            let Some(address) = address.filter(|_| !inside.is_empty()) else { continue };
            match self.locate(port, tensor, address.wrapping_add(inside.start as u64)) {
                Ok(from) => parts.push((from, index * row_bytes + inside.start)),
                Err(fault) => {
                    located = Err(fault);
                    break;
                }
            }
        }
        port.stage_parts(access, &parts, inside.len(), data)?;
        if matches!(map.dtype, TmaType::Tf32 | TmaType::Tf32Ftz) {
            for &(_, start) in &parts {
                for word in data[start..][..inside.len()].as_chunks_mut().0 {
                    *word = round_to_tf32(u32::from_le_bytes(*word)).to_le_bytes();
                }
            }
        }
        located
    }

    /// Elements outside the tensor are skipped, but a row is clipped only to whole 16 bytes.
    pub fn write(
        &self,
        port: &mut Port<impl Observer>,
        access: Access,
        data: &mut [u8],
        reduction: Option<Reduction>,
    ) -> Result<(), Fault> {
        let dtype = self.map.dtype;
        let reducer = reduction.map(|op| {
            op.on(dtype).ok_or_else(|| illegal(format!("TMA has no reduction {op:?} of {dtype:?}")))
        });
        let reducer = reducer.transpose()?;
        let mut coordinates = self.corner.iter().chain(self.picked_rows.iter().flatten());
        if let Some(coordinate) = coordinates.find(|&&coordinate| coordinate < 0) {
            return Err(illegal(format!(
                "a TMA store cannot start at the negative coordinate {coordinate}"
            )));
        }
        let inside = self.bytes_inside(self.tensor_row_bytes()).len();
        let with_spill = self.bytes_inside(self.tensor_row_bytes().next_multiple_of(16)).len();
        let row_bytes = self.map.row_bytes() as usize;
        let tensor = port.resolve_global(self.map.address).ok();
        for (index, (row, address)) in
            data.chunks_exact_mut(row_bytes).zip(self.row_addresses()).enumerate()
        {
            if let Some(address) = address.filter(|_| inside > 0) {
                let pointer = self.locate(port, tensor, address)?;
                // What spills past the buffer lands in the allocator's padding.
                let count = port.bytes_after(pointer).clamp(inside as u64, with_spill as u64);
                let row = &mut row[..count as usize];
                if with_spill > inside {
                    port.emit(Event::Spilled { by: access, row: pointer, bytes: inside });
                }
                let bytes = index * row_bytes..index * row_bytes + inside;
                if let Some(reducer) = reducer {
                    reduce(port, access, pointer, row, reducer)?;
                    port.moved(access, Move::StagePart { bytes: bytes.clone(), from: pointer });
                }
                port.write(access, pointer, row)?;
                port.moved(access, Move::Unstage { bytes, to: pointer });
            }
        }
        Ok(())
    }

    fn tensor_row_bytes(&self) -> u64 {
        self.map.sizes[0] * u64::from(self.map.dtype.bytes())
    }

    fn first_byte(&self) -> i64 {
        i64::from(self.corner[0]) * i64::from(self.map.dtype.bytes())
    }

    /// The bytes of a box row that lie within a tensor row of `limit` bytes.
    fn bytes_inside(&self, limit: u64) -> Range<usize> {
        let in_box =
            |byte: i64| (byte - self.first_byte()).clamp(0, self.map.row_bytes() as i64) as usize;
        in_box(0)..in_box(limit as i64)
    }

    /// The address that each row of the box would start at, or `None` if it is outside the tensor.
    fn row_addresses(&self) -> impl Iterator<Item = Option<u64>> {
        let map = &self.map;
        let mut position = self.corner.map(i64::from);
        let walks: [_; MAX_RANK] = std::array::from_fn(|d| self.walk(d));
        let mut picked_rows = self.picked_rows.into_iter().flatten();
        let first = map.address.wrapping_add_signed(self.first_byte());
        std::iter::repeat_with(move || {
            position[1] = picked_rows.next().map_or(position[1], i64::from);
            let (mut address, mut is_inside) = (first, true);
            for (d, at) in position[..map.rank].iter().enumerate().skip(1) {
                let index = (at + i64::from(self.offsets[d])) as u64;
                is_inside &= index < map.sizes[d];
                address = address.wrapping_add(index.wrapping_mul(map.strides[d]));
            }
            for d in 1..map.rank {
                position[d] += map.element_strides[d] as i64;
                if position[d] < walks[d].end {
                    break;
                }
                position[d] = walks[d].start;
            }
            is_inside.then_some(address)
        })
    }

    /// A position that leaves this range returns to its start, and the next dimension advances.
    fn walk(&self, d: usize) -> Range<i64> {
        let (map, corner) = (&self.map, i64::from(self.corner[d]));
        match map.im2col {
            None => corner..corner + map.box_sizes[d] as i64,
            Some(im2col) if (1..map.rank - 1).contains(&d) => {
                im2col.lower[d - 1].into()..map.sizes[d] as i64 + i64::from(im2col.upper[d - 1])
            }
            Some(_) => corner..i64::MAX,
        }
    }
}

fn round_to_tf32(bits: u32) -> u32 {
    if f32::from_bits(bits).is_nan() {
        0x7fff_e000
    } else {
        (bits + 0xfff + ((bits >> 13) & 1)) & 0xffff_e000
    }
}

/// Turns `data` into what a reduction leaves at `dst`.
pub(super) fn reduce(
    port: &mut Port<impl Observer>,
    access: Access,
    dst: Pointer,
    data: &mut [u8],
    reducer: Reducer,
) -> Result<(), Fault> {
    let mut old = vec![0; data.len()];
    port.read(access, dst, &mut old)?;
    reducer.apply(&mut old, data);
    data.copy_from_slice(&old);
    Ok(())
}
