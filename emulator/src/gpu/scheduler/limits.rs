//! What a chip refuses before a kernel starts, and how many clusters it then holds.

use tilesim_isa::gpu::occupancy::resident_blocks;
use tilesim_isa::gpu::{LANES, Program, Shape};

use crate::finding::Advice;
use crate::gpu::machine::{illegal, warps_per_block};
use crate::{Actor, Fault, Kind, Stop};

const MAX_BLOCK_Z: u32 = 64;
/// Registers and local memory of one cluster. Real kernels need a hundredth of this.
const MAX_CLUSTER_STATE_BYTES: u64 = 128 << 20;
/// The same of all clusters that are resident at once, on all devices.
const MAX_RESIDENT_STATE_BYTES: u64 = 4 << 30;

pub fn check_limits(program: &Program) -> Result<(), Stop> {
    check_shape(program).map_err(|fault| fault.at(&program.sites[program.site], Actor::Launch))?;
    for instruction in &program.instructions {
        if let Some(feature) =
            instruction.op.requires().filter(|&it| !program.chip.features.has(it))
        {
            return Err(
                illegal(feature.lacked()).at(&program.sites[instruction.site], Actor::Launch)
            );
        }
    }
    Ok(())
}

fn check_shape(program: &Program) -> Result<(), Fault> {
    let (shape, chip) = (program.shape, program.chip);
    let Shape { grid, cluster, block, shared_bytes } = shape;
    let (threads, blocks) = (shape.threads_per_block(), shape.blocks_per_cluster());
    let advise = |advice: Advice| advice.for_producer(program.producer);
    let (fewer_threads, smaller_cluster, less_memory) = (
        advise(Advice::TooManyThreads),
        advise(Advice::TooLargeCluster),
        advise(Advice::TooMuchSharedMemory),
    );
    let fewer_blocks = "give each block more work, or put the longest axis along x";
    let limits = [
        ("threads in a block", threads, chip.threads_per_block, fewer_threads),
        ("threads along a block's z", block[2], MAX_BLOCK_Z, fewer_threads),
        ("blocks in a cluster", blocks, chip.blocks_per_cluster, smaller_cluster),
        ("bytes of shared memory in a block", shared_bytes, chip.smem_bytes_per_block, less_memory),
        ("blocks along the grid's x", grid[0], Shape::MAX_GRID[0], fewer_blocks),
        ("blocks along the grid's y", grid[1], Shape::MAX_GRID[1], fewer_blocks),
        ("blocks along the grid's z", grid[2], Shape::MAX_GRID[2], fewer_blocks),
    ];
    if let Some((what, count, limit, help)) = limits.into_iter().find(|it| it.1 > it.2) {
        let message = format!("the launch has {count} {what}, but the target allows {limit}");
        return Err(Fault::new(Kind::ResourceLimit, message).with_help(help));
    }
    if shape.threads_per_block() == 0
        || (0..3).any(|axis| grid[axis].checked_rem(cluster[axis]) != Some(0))
    {
        return Err(illegal(format!(
            "a grid of {grid:?} blocks of {block:?} threads does not split into clusters of {cluster:?}"
        )));
    }
    let launched = grid.into_iter().map(u64::from).product::<u64>();
    let fitting = resident_clusters(program) as u64 * u64::from(blocks);
    if program.residency.is_cooperative && launched > fitting {
        let message = format!(
            "the cooperative launch has {launched} blocks, but the target holds {fitting} of them at once"
        );
        let help = "launch no more than that, and let each block loop over its share of the work";
        return Err(Fault::new(Kind::ResourceLimit, message).with_help(help));
    }
    if cluster_state_bytes(program) > MAX_CLUSTER_STATE_BYTES {
        return Err(Fault::unsupported(format!(
            "clusters with over {MAX_CLUSTER_STATE_BYTES} bytes of registers and local memory"
        )));
    }
    Ok(())
}

fn cluster_state_bytes(program: &Program) -> u64 {
    let threads = (warps_per_block(&program.shape) * LANES) as u64
        * u64::from(program.shape.blocks_per_cluster());
    threads * (4 * u64::from(program.slots) + u64::from(program.local_bytes))
}

/// How many of `wanted` clusters of each device the host holds at once. Clusters that synchronise
/// may be waiting for one another, so fewer of those could invent a deadlock.
pub fn affordable(program: &Program, wanted: u64, synchronizes: bool) -> Result<u64, Stop> {
    let Shape { shared_bytes, .. } = program.shape;
    let shared = u64::from(shared_bytes) * u64::from(program.shape.blocks_per_cluster());
    let each = (cluster_state_bytes(program) + shared).max(1) * program.device.count as u64;
    let places = wanted.min((MAX_RESIDENT_STATE_BYTES / each).max(1));
    let outcome = if synchronizes && places < wanted {
        Err(Fault::unsupported(format!(
            "resident clusters that synchronise through global memory and have over {MAX_RESIDENT_STATE_BYTES} bytes of registers and memory"
        )))
    } else {
        crate::host::require_room(each * places, "resident clusters")
    };
    outcome.map(|()| places).map_err(|fault| fault.at(&program.sites[program.site], Actor::Launch))
}

/// It is an upper bound unless the launch says how many registers a thread takes, and for clusters,
/// which must each fit one GPC.
pub fn resident_clusters(program: &Program) -> usize {
    let (shape, chip, registers) = (program.shape, program.chip, program.residency.registers);
    let each = resident_blocks(chip, shape.threads_per_block(), shape.shared_bytes, registers);
    (each * chip.multiprocessors / shape.blocks_per_cluster()).max(1) as usize
}
