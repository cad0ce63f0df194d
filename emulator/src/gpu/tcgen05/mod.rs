//! `tcgen05`: allocation and commit here, transfers and the MMA beside. All take effect when issued.

mod accumulator;
mod copy;
mod mma;
mod scaled_sparse;
mod transfer;

use tilesim_isa::gpu::tcgen05::{TMEM_COLUMNS, TMEM_LANES, Tcgen05Op};
use tilesim_isa::gpu::{Address, Reg};

use super::memory::SharedPointer;
use super::order::{Order, Place};
use super::step::{Flow, Step, Wait};
use super::{illegal, members};
use crate::Fault;
use crate::gpu::access::Route;

impl Step<'_, '_> {
    pub(super) fn tcgen05(&mut self, op: &Tcgen05Op) -> Result<Flow, Fault> {
        let is_per_thread =
            matches!(op, Tcgen05Op::Mma(_) | Tcgen05Op::Copy(_) | Tcgen05Op::Commit { .. });
        if let Some(blocked) = self.await_lanes(u32::MAX).filter(|_| !is_per_thread) {
            return Ok(blocked);
        }
        let block = self.block;
        match op {
            Tcgen05Op::Alloc { result, columns, paired } => {
                return self.allocate_tmem(result, *columns, *paired);
            }
            Tcgen05Op::Dealloc { address, columns, paired } => {
                self.free_tmem(*address, *columns, *paired)?
            }
            Tcgen05Op::RelinquishAllocPermit => {
                self.memory.tmem_allocator(block).has_relinquished = true
            }
            Tcgen05Op::Load(transfer) => self.load_tmem(transfer)?,
            Tcgen05Op::LoadAndReduce(_) => {
                return Err(illegal("the target lacks `tcgen05.ld.red`"));
            }
            Tcgen05Op::Store(transfer) => self.store_tmem(transfer)?,
            Tcgen05Op::WaitLoads => self.tell(|order, warp| order.await_tmem(warp, true)),
            Tcgen05Op::WaitStores => self.tell(|order, warp| order.await_tmem(warp, false)),
            Tcgen05Op::Commit { mbarrier, multicast } => {
                for lane in self.lanes() {
                    let mbarrier = self.shared_pointer(mbarrier, lane)?;
                    let blocks = multicast.map_or(Ok(1 << mbarrier.block), |mask| {
                        self.multicast_blocks(mask, lane)
                    })?;
                    let access = self.access(Route::TensorCore { lane: lane as u8 });
                    members(blocks).try_for_each(|block| {
                        self.arrive_once(access, SharedPointer { block, ..mbarrier })
                    })?;
                }
            }
            Tcgen05Op::Copy(copy) => {
                self.lanes().try_for_each(|lane| self.copy_to_tmem(copy, lane))?
            }
            Tcgen05Op::Mma(mma) => self.lanes().try_for_each(|lane| self.tcgen05_mma(mma, lane))?,
        }
        self.tell(Order::tick);
        Ok(Flow::Next)
    }

    fn free_tmem(&mut self, address: Reg, columns: Reg, paired: bool) -> Result<(), Fault> {
        let (column, count) =
            (self.agreed(address, "the address to free")? as u32, self.column_count(columns)?);
        let (block, access) = (self.block, self.access(Route::TmemRelease));
        self.memory.tmem_allocator(block).free(column, count)?;
        self.tell(|order, _| {
            order.tmem(access, true, block, 0..TMEM_LANES, column..column + count);
            if paired {
                order.release_paired(access, block ^ 1, Place::Tmem(column.into()));
            }
        });
        Ok(())
    }

    fn column_count(&self, columns: Reg) -> Result<u32, Fault> {
        match self.agreed(columns, "the number of columns")? as u32 {
            count @ 32..=TMEM_COLUMNS if count.is_power_of_two() => Ok(count),
            count => Err(illegal(format!(
                "tensor memory comes in powers of two from 32 to {TMEM_COLUMNS} columns, not {count}"
            ))),
        }
    }

    /// The ranks of the blocks that an instruction works on.
    fn blocks_of_group(&self, paired: bool) -> Result<std::ops::Range<usize>, Fault> {
        let other = if paired { self.peer()? } else { self.block };
        Ok(self.block.min(other)..self.block.max(other) + 1)
    }

    /// The rank of the other block of the pair.
    fn peer(&self) -> Result<usize, Fault> {
        match self.memory.blocks() {
            blocks if blocks % 2 == 0 => Ok(self.block ^ 1),
            blocks => Err(illegal(format!(
                "`.cta_group::2` needs an even number of blocks in the cluster, but there are {blocks}"
            ))),
        }
    }

    /// The blocks of a pair each take their own columns, and then wait for each other.
    fn allocate_tmem(
        &mut self,
        result: &Address,
        columns: Reg,
        paired: bool,
    ) -> Result<Flow, Fault> {
        let (block, count, access) =
            (self.block, self.column_count(columns)?, self.access(Route::Generic));
        let result = self
            .shared_pointer(result, self.first_lane())?
            .aligned(4, "`tcgen05.alloc`'s result")?;
        let allocator = self.memory.tmem_allocator(block);
        if allocator.paired_begun == allocator.paired_made {
            if allocator.has_relinquished {
                return Err(illegal(
                    "the block allocates tensor memory after relinquishing its permit",
                ));
            }
            let Some(address) = allocator.allocate(count, access) else {
                return Ok(Flow::Blocked(Wait::TmemColumns(count)));
            };
            allocator.paired_begun += u64::from(paired);
            if let Some(definedness) = self.memory.definedness() {
                definedness.allocate_tmem(block, address..address + count);
            }
            self.memory.write(access, result.into(), &address.to_le_bytes())?;
            if paired {
                self.tell(|order, _| order.allocate_paired(access, block));
            }
        }
        if paired {
            let (peer, begun) = (self.peer()?, self.memory.tmem_allocator(block).paired_begun);
            if self.memory.tmem_allocator(peer).paired_begun < begun {
                return Ok(Flow::Blocked(Wait::PeerAllocation));
            }
            self.memory.tmem_allocator(block).paired_made = begun;
        }
        Ok(Flow::Next)
    }
}
