//! Which bytes a TMA tensor copy moves. `docs/reference/tma.md` has the evidence.

use std::ops::Range;
use std::sync::Arc;

use tilesim_isa::gpu::tma::{Reduction, Request, TensorMap, TmaType};
use tilesim_isa::gpu::{Device, TmaSwizzle};

use super::rows::{Rows, first_byte};
use super::{formats, reduce};
use crate::gpu::events::{Event, Move, Observer};
use crate::gpu::machine::{Access, Pointer, SharedPointer, illegal};
use crate::gpu::memory::{Footprint, Memory, Walk};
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
    request: Request,
    rows: usize,
}

impl Window {
    pub fn new(map: TensorMap, request: Request, memory: &Memory) -> Result<Window, Fault> {
        let tensor = memory.resolve_global(map.address).ok();
        let checked = match tensor {
            Some(Pointer::Global { offset, .. }) => map.in_aligned_buffer(offset as u64),
            _ => map,
        };
        let features = memory.program.chip.features;
        request.check(&checked, features).map_err(|error| illegal(error.to_string()))?;
        if let Some(what) = map.unknown_layout() {
            return Err(Fault::unsupported(format!("a TMA copy of {what}")));
        }
        let rows = request.rows(&map);
        let bytes = rows * map.pitch();
        if bytes > MAX_BOX_BYTES {
            return Err(Fault::new(
                Kind::OutOfBounds,
                format!("a TMA box of {bytes} bytes does not fit shared memory"),
            ));
        }
        Ok(Window { map, request, rows: rows as usize })
    }

    /// What an mbarrier counts, which leaves out all padding.
    pub fn bytes(&self) -> u32 {
        self.rows as u32 * self.map.row_bytes() as u32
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
            [self.rows as u64, self.map.pitch(), self.map.shared_row_bytes()]
                .map(|size| size as u32);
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

    /// Stages the data as it goes to `footprint`. Elements outside the tensor are filled in.
    pub fn read(
        &self,
        port: &mut Port<impl Observer>,
        access: Access,
        data: &mut Vec<u8>,
        footprint: &Footprint,
    ) -> Result<(), Fault> {
        let (map, row_bytes) = (&self.map, self.map.row_bytes() as usize);
        data.resize(self.rows * row_bytes, 0);
        let fill = if map.fills_nan { NAN_FILL } else { [0; 2] };
        let inside = self.bytes_inside(self.tensor_row_bytes());
        port.moved(access, Move::StageNothing);
        let (mut parts, mut located) = (Vec::with_capacity(self.rows), Ok(()));
        let tensor = port.resolve_global(map.address).ok();
        for (index, address) in Rows::of(map, &self.request).enumerate() {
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
                formats::round_to_tf32(&mut data[start..][..inside.len()]);
            }
        }
        if map.dtype.is_padded() {
            formats::pad(port, access, data, map.dtype.bits() as usize);
        }
        if map.swizzle == TmaSwizzle::Atoms32Flipped {
            formats::flip(port, access, data, footprint);
        }
        located
    }

    /// Elements outside the tensor are skipped, but a row is clipped only to whole 16 bytes.
    pub fn write(
        &self,
        port: &mut Port<impl Observer>,
        access: Access,
        data: &mut Vec<u8>,
        reduction: Option<Reduction>,
    ) -> Result<(), Fault> {
        let reducer = reduction.and_then(|op| op.on(self.map.dtype));
        if self.map.dtype == TmaType::Padded6 {
            formats::pack_six_bits(port, access, data);
        }
        let inside = self.bytes_inside(self.tensor_row_bytes()).len();
        let with_spill = self.bytes_inside(self.tensor_row_bytes().next_multiple_of(16)).len();
        let row_bytes = self.map.row_bytes() as usize;
        let tensor = port.resolve_global(self.map.address).ok();
        for (index, (row, address)) in
            data.chunks_exact_mut(row_bytes).zip(Rows::of(&self.map, &self.request)).enumerate()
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
        let units = if self.map.is_interleaved() { 1 } else { self.map.sizes[0] };
        units * self.map.unit_bits() / 8
    }

    /// The bytes of a box row that lie within a tensor row of `limit` bytes.
    fn bytes_inside(&self, limit: u64) -> Range<usize> {
        let first = first_byte(&self.map, &self.request);
        let in_box = |byte: i64| (byte - first).clamp(0, self.map.row_bytes() as i64) as usize;
        in_box(0)..in_box(limit as i64)
    }
}
