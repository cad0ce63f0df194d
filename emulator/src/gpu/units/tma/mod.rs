//! The bulk copy instructions. A copy moves its data, and signals its mbarrier, when it is issued.

mod tile;

use tilesim_isa::gpu::tma::{
    Completion, Interleave, MAX_RANK, Mode, Reducer, TensorMap, Tile, TmaOp,
};
use tilesim_isa::gpu::{Address, Reg, Swizzle};

use self::tile::{Window, reduce};
use super::{Port, mbarrier};
use crate::Fault;
use crate::gpu::events::{Event, Move, Observer, Queue};
use crate::gpu::machine::{Access, Issue, Pointer, Route, SharedPointer, illegal, members};
use crate::gpu::memory::{Footprint, Walk};

/// No shared memory is larger, so this only keeps a wild size from being allocated.
const MAX_COPY_BYTES: u32 = 1 << 20;

pub fn execute(
    op: &TmaOp,
    warp: &Issue,
    port: &mut Port<impl Observer>,
    staging: &mut Vec<u8>,
) -> Result<(), Fault> {
    let queue = |reads_only| Queue::BulkCopies { lanes: warp.mask.lanes, reads_only };
    match *op {
        TmaOp::CommitGroup => {
            port.emit(Event::GroupCommitted { warp: warp.actor, queue: queue(false) })
        }
        TmaOp::WaitGroup { newest_pending, reads_only } => {
            port.emit(Event::GroupsAwaited {
                warp: warp.actor,
                queue: queue(reads_only),
                newest_pending,
            });
        }
        _ => warp.lanes().try_for_each(|lane| Transfer { warp, lane, port, staging }.run(op))?,
    }
    Ok(())
}

/// One lane's copy.
struct Transfer<'c, 'a, O> {
    warp: &'c Issue<'c>,
    lane: usize,
    port: &'c mut Port<'a, O>,
    staging: &'c mut Vec<u8>,
}

impl<O: Observer> Transfer<'_, '_, O> {
    fn run(&mut self, op: &TmaOp) -> Result<(), Fault> {
        match op {
            TmaOp::TensorLoad { dst, src, completion } => {
                let (window, dst) = (self.window(src)?, self.shared_pointer(dst)?);
                let (footprint, access) = (window.footprint(dst)?, self.access(Some(completion))?);
                window.read(self.port, access, self.staging)?;
                self.deliver(access, dst, &footprint, completion)
            }
            TmaOp::TensorStore { dst, src, reduction } => {
                let (window, from) = (self.window(dst)?, self.shared_pointer(src)?);
                let (footprint, access) = (&window.footprint(from)?, self.access(None)?);
                window.replicas(self.port.program.device).try_for_each(|window| {
                    let shared =
                        self.port.read_shared(access, from.block, from.origin, footprint)?;
                    footprint.gather(shared, self.staging);
                    self.port.moved(access, Move::StageChunks { from, footprint });
                    let access = Access { atomic: reduction.is_some(), ..access };
                    window.write(self.port, access, self.staging, *reduction)
                })
            }
            TmaOp::Copy { dst, src, bytes, completion } => {
                self.bulk_copy(dst, src, *bytes, completion.as_ref(), None)
            }
            TmaOp::Reduce { dst, src, bytes, completion, reducer } => {
                self.bulk_copy(dst, src, *bytes, completion.as_ref(), Some(*reducer))
            }
            TmaOp::CommitGroup | TmaOp::WaitGroup { .. } => Ok(()),
        }
    }

    fn word(&self, reg: Reg) -> u32 {
        self.warp.word(reg, self.lane)
    }

    fn pointer(&self, address: &Address) -> Result<Pointer, Fault> {
        self.port.pointer(self.warp, address, self.lane)
    }

    fn shared_pointer(&self, address: &Address) -> Result<SharedPointer, Fault> {
        self.port.shared_pointer(self.warp, address, self.lane)
    }

    fn access(&self, completion: Option<&Completion>) -> Result<Access, Fault> {
        let route = match completion {
            Some(completion) => Route::counted_by(self.shared_pointer(&completion.mbarrier)?),
            None => Route::Bulk { lane: self.lane as u8 },
        };
        Ok(self.warp.access(route).by_lanes(1 << self.lane))
    }

    fn window(&mut self, tile: &Tile) -> Result<Window, Fault> {
        let pointer =
            self.pointer(&tile.tensor_map)?.aligned(TensorMap::ALIGNMENT as u32, "a tensor map")?;
        let access = self.warp.access(Route::TensorMap).by_lanes(1 << self.lane);
        let mut bytes = [0; TensorMap::BYTES];
        self.port.read(access, pointer, &mut bytes)?;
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
            *coordinate = self.word(reg) as i32;
        }
        let (mut offsets, mut picked_rows) = ([0; MAX_RANK], None);
        match &tile.mode {
            Mode::Tiled => {}
            Mode::Im2col(registers) => {
                for (offset, &reg) in offsets[1..].iter_mut().zip(registers) {
                    *offset = self.word(reg) as u16;
                }
            }
            Mode::FourRows(rows) => {
                let [second, third, fourth] = rows.map(|reg| self.word(reg) as i32);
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
    ) -> Result<(), Fault> {
        for address in
            self.port.program.device.destinations(self.warp.registers.get(dst.base, self.lane))
        {
            let ends =
                [self.port.confined(self.warp, dst, address, self.lane)?, self.pointer(src)?];
            self.bulk_copy_between(ends, bytes, completion, reducer)?;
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
    ) -> Result<(), Fault> {
        let [dst, src] = ends.map(|end| end.aligned(16, "a bulk copy"));
        let (dst, src, bytes, access) = (dst?, src?, self.word(bytes), self.access(completion)?);
        if bytes % 16 != 0 || bytes > MAX_COPY_BYTES {
            return Err(illegal(format!(
                "a bulk copy moves a multiple of 16 bytes that fits shared memory, not {bytes}"
            )));
        }
        if bytes == 0 {
            return Ok(());
        }
        self.staging.resize(bytes as usize, 0);
        self.port.read(access, src, self.staging)?;
        self.port.moved(access, Move::StageBytes { from: src, count: bytes as usize });
        let access = Access { atomic: reducer.is_some(), ..access };
        if let Some(reducer) = reducer {
            reduce(self.port, access, dst, self.staging, reducer)?;
            self.port.moved(access, Move::StagePart { bytes: 0..bytes as usize, from: dst });
        }
        if let (Pointer::Shared(dst), Some(completion)) = (dst, completion) {
            let swizzle = Swizzle::None;
            let walk = Walk::Rows { start: dst.offset, rows: 1, pitch: 0, bytes, swizzle };
            self.deliver(access, dst, &walk.footprint(), completion)?;
        } else {
            self.port.write(access, dst, self.staging)?;
            self.port.moved(access, Move::Unstage { bytes: 0..bytes as usize, to: dst });
        }
        Ok(())
    }

    /// Puts the staged bytes into the shared memory of each block that the copy goes to.
    fn deliver(
        &mut self,
        access: Access,
        dst: SharedPointer,
        footprint: &Footprint,
        completion: &Completion,
    ) -> Result<(), Fault> {
        let mbarrier = self.shared_pointer(&completion.mbarrier)?;
        let blocks = completion.multicast.map_or(Ok(1 << dst.block), |mask| {
            self.port.multicast_blocks(self.warp, mask, self.lane)
        })?;
        for block in members(blocks) {
            let signalled = match (completion.multicast, completion.paired) {
                (None, _) => mbarrier.block,
                (Some(_), false) => block,
                // The mbarrier's address picks the even or the odd block of each receiving pair.
                (Some(_), true) => (block & !1) | (mbarrier.block & 1),
            };
            if (signalled ^ block) >> usize::from(completion.paired) != 0
                || signalled >= self.port.blocks()
            {
                return Err(illegal(format!(
                    "a copy into block {block} of the cluster cannot signal an mbarrier in block {signalled}"
                )));
            }
            let mbarrier = SharedPointer { block: signalled, ..mbarrier };
            let access = Access { route: Route::counted_by(mbarrier), ..access };
            footprint.scatter(
                self.staging,
                self.port.write_shared(access, block, dst.origin, footprint)?,
            );
            self.port.moved(access, Move::UnstageChunks { block, footprint });
            let bytes = self.staging.len() as u32;
            mbarrier::complete_bytes(self.port, access, mbarrier, bytes)?;
        }
        Ok(())
    }
}
