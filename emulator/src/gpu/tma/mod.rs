//! The bulk copy instructions. A copy moves its data, and signals its mbarrier, when it is issued.

mod tile;

use tilesim_isa::gpu::tma::{
    Completion, Interleave, MAX_RANK, Mode, Reducer, TensorMap, Tile, TmaOp,
};
use tilesim_isa::gpu::{Address, Reg, Swizzle};

use self::tile::Window;
use super::memory::{Footprint, Memory, Pointer, SharedPointer, Walk};
use super::order::Order;
use super::step::{Context, Flow, Step};
use super::{illegal, members};
use crate::Fault;
use crate::gpu::access::{Access, Route};

/// No shared memory is larger, so this only keeps a wild size from being allocated.
const MAX_COPY_BYTES: u32 = 1 << 20;

impl Step<'_, '_> {
    pub(super) fn tma(&mut self, op: &TmaOp) -> Result<Flow, Fault> {
        let lanes = self.mask.lanes;
        match *op {
            TmaOp::CommitGroup => self.tell(|order, warp| order.commit_bulk_group(warp, lanes)),
            TmaOp::WaitGroup { newest_pending, reads_only } => {
                self.tell(|order, warp| {
                    order.await_bulk_groups(warp, lanes, newest_pending, reads_only)
                });
            }
            _ => {}
        }
        for lane in self.lanes() {
            match op {
                TmaOp::TensorLoad { dst, src, completion } => {
                    let (window, dst) = (self.window(src, lane)?, self.shared_pointer(dst, lane)?);
                    let (footprint, access) =
                        (window.footprint(dst)?, self.copy_access(Some(completion), lane)?);
                    let Context { memory, units, .. } = &mut **self;
                    window.read(memory, access, &mut units.staging)?;
                    self.deliver(access, dst, &footprint, completion, lane)?;
                }
                TmaOp::TensorStore { dst, src, reduction } => {
                    let (window, src) = (self.window(dst, lane)?, self.shared_pointer(src, lane)?);
                    let (footprint, access) =
                        (window.footprint(src)?, self.copy_access(None, lane)?);
                    let Context { memory, units, program, .. } = &mut **self;
                    for window in window.replicas(program.device) {
                        footprint.gather(
                            memory.read_shared(access, src.block, src.origin, &footprint)?,
                            &mut units.staging,
                        );
                        let marks = memory.definedness().and_then(|definedness| {
                            definedness.load_chunks(access, src, &footprint)
                        });
                        window.write(
                            memory,
                            Access { atomic: reduction.is_some(), ..access },
                            &mut units.staging,
                            marks.as_deref(),
                            *reduction,
                        )?;
                    }
                }
                TmaOp::Copy { dst, src, bytes, completion } => {
                    self.bulk_copy(dst, src, *bytes, completion.as_ref(), None, lane)?
                }
                TmaOp::Reduce { dst, src, bytes, completion, reducer } => {
                    self.bulk_copy(dst, src, *bytes, completion.as_ref(), Some(*reducer), lane)?
                }
                TmaOp::CommitGroup | TmaOp::WaitGroup { .. } => break,
            }
        }
        self.tell(Order::tick);
        Ok(Flow::Next)
    }

    fn copy_access(&self, completion: Option<&Completion>, lane: usize) -> Result<Access, Fault> {
        Ok(self.access(match completion {
            Some(completion) => Route::counted_by(self.shared_pointer(&completion.mbarrier, lane)?),
            None => Route::Bulk { lane: lane as u8 },
        }))
    }

    fn window(&mut self, tile: &Tile, lane: usize) -> Result<Window, Fault> {
        let pointer = self
            .pointer(&tile.tensor_map, lane)?
            .aligned(TensorMap::ALIGNMENT as u32, "a tensor map")?;
        let (access, mut bytes) = (self.access(Route::Generic), [0; TensorMap::BYTES]);
        self.memory.read(access, pointer, &mut bytes)?;
        let map = TensorMap::decode(&bytes).map_err(|error| illegal(error.to_string()))?;
        if tile.coordinates.len() != map.rank {
            let count = tile.coordinates.len();
            return Err(illegal(format!(
                "the copy has {count} coordinates, but its tensor map has rank {}",
                map.rank
            )));
        }
        if map.interleave != Interleave::None {
            return Err(Fault::unsupported("TMA copies of interleaved tensors"));
        }
        if map.im2col.is_some() != matches!(tile.mode, Mode::Im2col(_)) {
            return Err(illegal("a copy and its tensor map must both be tiled, or both im2col"));
        }
        let mut corner = [0; MAX_RANK];
        for (coordinate, &reg) in corner.iter_mut().zip(&tile.coordinates) {
            *coordinate = self.word(reg, lane) as i32;
        }
        let (mut offsets, mut picked_rows) = ([0; MAX_RANK], None);
        match &tile.mode {
            Mode::Tiled => {}
            Mode::Im2col(registers) => {
                for (offset, &reg) in offsets[1..].iter_mut().zip(registers) {
                    *offset = self.word(reg, lane) as u16;
                }
            }
            Mode::FourRows(rows) => {
                let [second, third, fourth] = rows.map(|reg| self.word(reg, lane) as i32);
                picked_rows = Some([corner[1], second, third, fourth]);
            }
        }
        Window::new(map, corner, offsets, picked_rows)
    }

    fn bulk_copy(
        &mut self,
        dst: &Address,
        src: &Address,
        bytes: Reg,
        completion: Option<&Completion>,
        reducer: Option<Reducer>,
        lane: usize,
    ) -> Result<(), Fault> {
        for address in self.program.device.destinations(self.registers.get(dst.base, lane)) {
            let ends = [self.memory.resolve(dst, address, lane)?, self.pointer(src, lane)?];
            self.bulk_copy_between(ends, bytes, completion, reducer, lane)?;
        }
        Ok(())
    }

    /// The destination comes first.
    fn bulk_copy_between(
        &mut self,
        ends: [Pointer; 2],
        bytes: Reg,
        completion: Option<&Completion>,
        reducer: Option<Reducer>,
        lane: usize,
    ) -> Result<(), Fault> {
        let [dst, src] = ends.map(|end| end.aligned(16, "a bulk copy"));
        let (dst, src, bytes, access) =
            (dst?, src?, self.word(bytes, lane), self.copy_access(completion, lane)?);
        if bytes % 16 != 0 || bytes > MAX_COPY_BYTES {
            return Err(illegal(format!(
                "a bulk copy moves a multiple of 16 bytes that fits shared memory, not {bytes}"
            )));
        }
        if bytes == 0 {
            return Ok(());
        }
        let Context { memory, units, .. } = &mut **self;
        units.staging.resize(bytes as usize, 0);
        memory.read(access, src, &mut units.staging)?;
        let marks = memory
            .definedness()
            .and_then(|definedness| definedness.load(access, src, bytes as usize));
        let access = Access { atomic: reducer.is_some(), ..access };
        if let Some(reducer) = reducer {
            reduce(memory, access, dst, &mut units.staging, reducer)?;
        }
        let (Pointer::Shared(dst), Some(completion)) = (dst, completion) else {
            memory.write(access, dst, &units.staging)?;
            self.mark(access, dst, marks.as_deref());
            return Ok(());
        };
        let swizzle = Swizzle::None;
        let footprint =
            Walk::Rows { start: dst.offset, rows: 1, pitch: 0, bytes, swizzle }.footprint();
        self.deliver(access, dst, &footprint, completion, lane)?;
        // Only a copy from global memory can be multicast, and that has no marks.
        self.mark(access, dst.into(), marks.as_deref());
        Ok(())
    }

    /// Puts the staged bytes into the shared memory of each block that the copy goes to.
    fn deliver(
        &mut self,
        access: Access,
        dst: SharedPointer,
        footprint: &Footprint,
        completion: &Completion,
        lane: usize,
    ) -> Result<(), Fault> {
        let mbarrier = self.shared_pointer(&completion.mbarrier, lane)?;
        let blocks = completion
            .multicast
            .map_or(Ok(1 << dst.block), |mask| self.multicast_blocks(mask, lane))?;
        for block in members(blocks) {
            let signalled = match (completion.multicast, completion.paired) {
                (None, _) => mbarrier.block,
                (Some(_), false) => block,
                // The mbarrier's address picks the even or the odd block of each receiving pair.
                (Some(_), true) => (block & !1) | (mbarrier.block & 1),
            };
            if (signalled ^ block) >> usize::from(completion.paired) != 0
                || signalled >= self.memory.blocks()
            {
                return Err(illegal(format!(
                    "a copy into block {block} of the cluster cannot signal an mbarrier in block {signalled}"
                )));
            }
            let mbarrier = SharedPointer { block: signalled, ..mbarrier };
            let access = Access { route: Route::counted_by(mbarrier), ..access };
            let Context { memory, units, .. } = &mut **self;
            footprint.scatter(
                &units.staging,
                memory.write_shared(access, block, dst.origin, footprint)?,
            );
            let bytes = units.staging.len() as u32;
            self.complete_bytes(access, mbarrier, bytes)?;
        }
        Ok(())
    }
}

/// Turns `data` into what a reduction leaves at `dst`.
fn reduce(
    memory: &mut Memory,
    access: Access,
    dst: Pointer,
    data: &mut [u8],
    reducer: Reducer,
) -> Result<(), Fault> {
    let mut old = vec![0; data.len()];
    memory.read(access, dst, &mut old)?;
    reducer.apply(&mut old, data);
    data.copy_from_slice(&old);
    Ok(())
}
