//! `tcgen05`: allocation and commit here, transfers and the MMA beside. All take effect when issued.

mod accumulator;
mod copy;
mod mma;
mod scaled_sparse;
mod transfer;

use tilesim_isa::gpu::tcgen05::{TMEM_COLUMNS, Tcgen05Op};
use tilesim_isa::gpu::{Address, Reg};

use super::operand::Operands;
use super::{Port, mbarrier};
use crate::Fault;
use crate::gpu::events::{Event, Observer};
use crate::gpu::machine::{Flow, Issue, Route, SharedPointer, Wait, illegal, members};
use crate::gpu::memory::Memory;

pub fn execute(
    op: &Tcgen05Op,
    warp: &mut Issue,
    port: &mut Port<impl Observer>,
    operands: &mut Operands,
    staging: &mut Vec<u8>,
) -> Result<Flow, Fault> {
    let is_per_thread =
        matches!(op, Tcgen05Op::Mma(_) | Tcgen05Op::Copy(_) | Tcgen05Op::Commit { .. });
    if let Some(blocked) = warp.await_lanes(u32::MAX).filter(|_| !is_per_thread) {
        return Ok(blocked);
    }
    match op {
        Tcgen05Op::Alloc { result, columns, paired } => {
            return allocate(result, *columns, *paired, warp, port);
        }
        Tcgen05Op::Dealloc { address, columns, paired } => {
            free(*address, *columns, *paired, warp, port)?
        }
        Tcgen05Op::RelinquishAllocPermit => port.tmem_allocator(warp.block).has_relinquished = true,
        Tcgen05Op::Load(transfer) => transfer::load(transfer, warp, port)?,
        Tcgen05Op::Store(transfer) => transfer::store(transfer, warp, port)?,
        Tcgen05Op::WaitLoads => port.emit(Event::TmemAwaited { warp: warp.actor, loads: true }),
        Tcgen05Op::WaitStores => port.emit(Event::TmemAwaited { warp: warp.actor, loads: false }),
        Tcgen05Op::Commit { mbarrier, multicast } => {
            for lane in warp.lanes() {
                let mbarrier = port.shared_pointer(warp, mbarrier, lane)?;
                let blocks = multicast.map_or(Ok(1 << mbarrier.block), |mask| {
                    port.multicast_blocks(warp, mask, lane)
                })?;
                let access = warp.access(Route::TensorCore { lane: lane as u8 });
                members(blocks).try_for_each(|block| {
                    mbarrier::arrive_once(port, access, SharedPointer { block, ..mbarrier })
                })?;
            }
        }
        Tcgen05Op::Copy(copy) => {
            for lane in warp.lanes() {
                copy::execute(copy, lane, warp, port, staging)?;
            }
        }
        Tcgen05Op::Mma(mma) => {
            warp.lanes().try_for_each(|lane| mma::execute(mma, lane, warp, port, operands))?
        }
    }
    Ok(Flow::Next)
}

fn free(
    address: Reg,
    columns: Reg,
    paired: bool,
    warp: &Issue,
    port: &mut Port<impl Observer>,
) -> Result<(), Fault> {
    let (column, count) =
        (warp.agreed(address, "the address to free")? as u32, column_count(warp, columns)?);
    let (block, by) = (warp.block, warp.access(Route::TmemRelease));
    port.tmem_allocator(block).free(column, count)?;
    port.emit(Event::TmemFreed { by, block, columns: column..column + count, paired });
    Ok(())
}

fn column_count(warp: &Issue, columns: Reg) -> Result<u32, Fault> {
    match warp.agreed(columns, "the number of columns")? as u32 {
        count @ 32..=TMEM_COLUMNS if count.is_power_of_two() => Ok(count),
        count => Err(illegal(format!(
            "tensor memory comes in powers of two from 32 to {TMEM_COLUMNS} columns, not {count}"
        ))),
    }
}

/// The ranks of the blocks that an instruction works on.
fn blocks_of_group(
    memory: &Memory,
    warp: &Issue,
    paired: bool,
) -> Result<std::ops::Range<usize>, Fault> {
    let other = if paired { peer(memory, warp)? } else { warp.block };
    Ok(warp.block.min(other)..warp.block.max(other) + 1)
}

/// The rank of the other block of the pair.
fn peer(memory: &Memory, warp: &Issue) -> Result<usize, Fault> {
    match memory.blocks() {
        blocks if blocks % 2 == 0 => Ok(warp.block ^ 1),
        blocks => Err(illegal(format!(
            "`.cta_group::2` needs an even number of blocks in the cluster, but there are {blocks}"
        ))),
    }
}

/// The blocks of a pair each take their own columns, and then wait for each other.
fn allocate(
    result: &Address,
    columns: Reg,
    paired: bool,
    warp: &Issue,
    port: &mut Port<impl Observer>,
) -> Result<Flow, Fault> {
    let (block, count, access) =
        (warp.block, column_count(warp, columns)?, warp.access(Route::Generic));
    let result = port
        .shared_pointer(warp, result, warp.first_lane())?
        .aligned(4, "`tcgen05.alloc`'s result")?;
    let allocator = port.tmem_allocator(block);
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
        port.write(access, result.into(), &address.to_le_bytes())?;
        let columns = address..address + count;
        port.emit(Event::TmemAllocated { by: access, block, columns, paired });
    }
    if paired {
        let (peer, begun) = (peer(port, warp)?, port.tmem_allocator(block).paired_begun);
        if port.tmem_allocator(peer).paired_begun < begun {
            return Ok(Flow::Blocked(Wait::PeerAllocation));
        }
        port.tmem_allocator(block).paired_made = begun;
    }
    Ok(Flow::Next)
}
