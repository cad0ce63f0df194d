//! The bulk copy instructions. A copy moves its data, and signals its mbarrier, when it is issued.

mod bulk;
mod formats;
mod rows;
mod tile;

use tilesim_isa::gpu::tma::{
    Completion, Direction, MAX_RANK, Mode, Reducer, Request, TensorMap, Tile, TmaOp, Traversal,
};
use tilesim_isa::gpu::{Address, Reg, Window as Reach};

use self::tile::Window;
use super::{Port, mbarrier};
use crate::Fault;
use crate::gpu::events::{Event, Move, Observer, Queue};
use crate::gpu::machine::{Access, Issue, Pointer, Route, SharedPointer, illegal, members};
use crate::gpu::memory::Footprint;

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
                let to_cluster = dst.window == Reach::CLUSTER;
                let window = self.window(src, Direction::Load { to_cluster })?;
                let dst = self.shared_pointer(dst)?;
                let (footprint, access) = (window.footprint(dst)?, self.access(Some(completion))?);
                window.read(self.port, access, self.staging, &footprint)?;
                self.deliver([access; 2], dst, &footprint, completion, window.bytes())
            }
            TmaOp::TensorStore { dst, src, reduction } => {
                let window = self.window(dst, Direction::Store(*reduction))?;
                let from = self.shared_pointer(src)?;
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
            TmaOp::Copy(copy) => self.bulk_copy(copy),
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

    fn window(&mut self, tile: &Tile, direction: Direction) -> Result<Window, Fault> {
        let pointer =
            self.pointer(&tile.tensor_map)?.aligned(TensorMap::ALIGNMENT as u32, "a tensor map")?;
        let access = self.warp.access(Route::TensorMap).by_lanes(1 << self.lane);
        let mut bytes = [0; TensorMap::BYTES];
        self.port.read(access, pointer, &mut bytes)?;
        let map = TensorMap::decode(&bytes).map_err(|error| illegal(error.to_string()))?;
        let mut corner = [0; MAX_RANK];
        for (coordinate, &reg) in corner.iter_mut().zip(&tile.coordinates) {
            *coordinate = self.word(reg) as i32;
        }
        let half = |reg: Reg| self.word(reg) as u16;
        let traversal = match tile.mode {
            Mode::Tiled => Traversal::Tiled,
            Mode::Im2col(ref offsets) => {
                Traversal::Im2col(std::array::from_fn(|d| offsets.get(d).copied().map_or(0, half)))
            }
            Mode::Wide { halo, offset, in_quarters } => {
                Traversal::Wide { halo: half(halo), offset: half(offset), in_quarters }
            }
            Mode::FourRows(rows) => {
                let [second, third, fourth] = rows.map(|reg| self.word(reg) as i32);
                Traversal::FourRows([corner[1], second, third, fourth])
            }
        };
        let request = Request { rank: tile.coordinates.len(), corner, traversal, direction };
        Window::new(map, request, self.port)
    }

    /// Puts the staged bytes into the shared memory of each block that the copy goes to, and counts
    /// `bytes` on its mbarrier. The first access is for the write, the second for its data's flow.
    fn deliver(
        &mut self,
        [access, moves]: [Access; 2],
        dst: SharedPointer,
        footprint: &Footprint,
        completion: &Completion,
        bytes: u32,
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
            let moves = Access { route: access.route, ..moves };
            self.port.moved(moves, Move::UnstageChunks { block, footprint });
            mbarrier::complete_bytes(self.port, access, mbarrier, bytes)?;
        }
        Ok(())
    }
}

/// Turns `data` into what a reduction leaves at `dst`.
fn reduce(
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
