//! `tcgen05`: commit here, allocation, transfers and the MMA beside. All take effect when issued.

mod accumulator;
mod allocation;
mod copy;
mod k96;
mod mma;
mod scaled_sparse;
mod shift;
mod transfer;

use tilesim_isa::feature::Feature;
use tilesim_isa::gpu::descriptor::MatrixDescriptor;
use tilesim_isa::gpu::tcgen05::Tcgen05Op;

use super::operand::Operands;
use super::{Port, mbarrier};
use crate::Fault;
use crate::gpu::events::{Event, Observer};
use crate::gpu::machine::{Flow, Issue, Route, SharedPointer, illegal, members};
use crate::gpu::memory::Memory;

pub fn execute(
    op: &Tcgen05Op,
    warp: &mut Issue,
    port: &mut Port<impl Observer>,
    operands: &mut Operands,
    staging: &mut Vec<u8>,
) -> Result<Flow, Fault> {
    if let Some(blocked) = warp.await_lanes(u32::MAX).filter(|_| !op.is_per_thread()) {
        return Ok(blocked);
    }
    match op {
        &Tcgen05Op::Alloc { ref result, columns, paired, exclusive } => {
            return allocation::allocate(result, columns, paired, exclusive, warp, port);
        }
        &Tcgen05Op::Dealloc { address, columns, paired, exclusive } => {
            return allocation::free(address, columns, paired, exclusive, warp, port);
        }
        &Tcgen05Op::RelinquishAllocPermit { paired } => {
            return allocation::relinquish(paired, warp, port);
        }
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
        &Tcgen05Op::Shift { address, paired } => {
            warp.lanes().try_for_each(|lane| shift::execute(address, paired, lane, warp, port))?
        }
        Tcgen05Op::Mma(mma) => {
            warp.lanes().try_for_each(|lane| mma::execute(mma, lane, warp, port, operands))?
        }
    }
    Ok(Flow::Next)
}

fn matrix_descriptor(memory: &Memory, bits: u64) -> Result<MatrixDescriptor, Fault> {
    let descriptor = MatrixDescriptor::of_tcgen05(bits)?;
    if descriptor.absolute_leading {
        require_k96(memory)?;
    }
    Ok(descriptor)
}

/// Only descriptors ask for it, so nothing can tell before the instruction runs.
fn require_k96(memory: &Memory) -> Result<(), Fault> {
    match memory.program.chip.features.has(Feature::Tcgen05K96) {
        true => Ok(()),
        false => Err(illegal(Feature::Tcgen05K96.lacked())),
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
