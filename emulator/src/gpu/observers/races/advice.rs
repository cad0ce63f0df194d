//! The likely fix for a conflict, in the terms of the kernel's own language.

use super::{Hazard, Place, Side};
use crate::Producer;
use crate::gpu::machine::Route;

/// For Pallas, Triton, Gluon and CUDA C++.
type Remedies = [&'static str; 4];

/// Triton's compiler does all that is asynchronous, and the author has no say in it.
const COMPILERS_OWN: &str = "Triton's compiler has placed these: try `num_stages=1` or `tl.debug_barrier()` between the two, and tell Triton's authors";

const BLOCK_BARRIER: Remedies = [
    "have one side call `plgpu.barrier_arrive` after its access, and the other `plgpu.barrier_wait` before its own",
    "put `tl.debug_barrier()` between the two",
    "put `gl.barrier()` between the two, or an mbarrier if they are in different partitions",
    "put `__syncthreads()` between the two",
];

const WARP_BARRIER: Remedies = {
    let [pallas, triton, gluon, _] = BLOCK_BARRIER;
    [pallas, triton, gluon, "put `__syncwarp()` between the two"]
};

pub fn help(
    producer: Producer,
    hazard: Hazard,
    [later, earlier]: [Side; 2],
    place: Place,
) -> &'static str {
    let [pallas, triton, gluon, cuda] = remedies(hazard, later, earlier, place);
    match producer {
        Producer::Mosaic => pallas,
        Producer::Triton => triton,
        Producer::Gluon => gluon,
        _ => cuda,
    }
}

fn remedies(hazard: Hazard, later: Side, earlier: Side, place: Place) -> Remedies {
    let is_store = |side: Side| side.writes && matches!(side.route, Route::Bulk { .. });
    match hazard {
        Hazard::Unordered => unordered(later, earlier, place),
        Hazard::Lanes if later.site == earlier.site && later.writes && earlier.writes => {
            ["give each thread a place of its own, or use an atomic"; 4]
        }
        Hazard::Lanes | Hazard::Lockstep => WARP_BARRIER,
        Hazard::OtherLane => [
            BLOCK_BARRIER[0],
            "put `tl.debug_barrier()` between the accesses and the atomic, on both sides",
            "put `gl.barrier()` between the accesses and the signal, on both sides",
            "put `__syncwarp()` between the accesses and the lane that signals, and between the lane that waits and the accesses",
        ],
        Hazard::Unreleased => [
            "order them with `pl.semaphore_signal` and `pl.semaphore_wait`, or with a barrier, at a scope that includes both sides",
            "signal with `sem=\"release\"` and wait with `sem=\"acquire\"`, at a `scope` that includes both sides",
            "signal with `sem=\"release\"` and wait with `sem=\"acquire\"`, at a `scope` that includes both sides, and use no relaxed barrier",
            "release on one side and acquire on the other, at a scope that includes both: with `cuda::atomic_ref`, or with `__threadfence()` before the signal and after the wait",
        ],
        Hazard::NarrowScope => [
            "order them with a semaphore, or give each side its own part of the array",
            "give both a `scope` that includes both sides, such as `\"gpu\"`",
            "give both a `scope` that includes both sides, such as `\"gpu\"`",
            "give both a scope that includes both sides, for example with `atomicAdd` in place of `atomicAdd_block`",
        ],
        Hazard::MixedSize => ["access those bytes with one type everywhere, or order the two"; 4],
        Hazard::NonCoherent => [
            "use a plain load",
            "use a plain `tl.load`",
            "use a plain `gl.load`",
            "use a plain load: no `__ldg`, and no `const __restrict__` on a pointer to what the kernel writes",
        ],
        Hazard::OlderWgmma => {
            let [_, triton, gluon, cuda] = unordered(later, earlier, place);
            ["call `plgpu.wgmma_wait(1)` after the later `wgmma`", triton, gluon, cuda]
        }
        Hazard::OtherCluster | Hazard::OtherDevice if is_store(earlier) != is_store(later) => [
            "call `plgpu.wait_smem_to_gmem(0)`, without `wait_read_only`, then signal a semaphore that the other side waits on",
            "give each program its own part of the array, or store with `tl.store` and order them with atomics",
            "call `tma.store_wait(0, read_only=False)`, then signal with an atomic that the other side waits on",
            "run `cp.async.bulk.wait_group 0`, without `.read`, then signal with an atomic that the other side waits on",
        ],
        Hazard::OtherDevice => {
            let atomics = "order them with atomics at system scope";
            [
                "have one side call `pl.semaphore_signal` after its access, and the other `pl.semaphore_wait` before its own",
                atomics,
                atomics,
                atomics,
            ]
        }
        Hazard::OtherCluster => {
            let programs =
                "give each program its own part of the array, or order them with atomics";
            [
                "give each block its own part of the array, or order them with a semaphore",
                programs,
                programs,
                "give each block its own part of the array, or order them with atomics",
            ]
        }
        Hazard::OutlivesOwner => {
            ["signal a semaphore on that device once the access has completed, and have that device wait for that before it exits";
                4]
        }
        Hazard::ProxyFence if matches!(place, Place::Global { .. }) => [
            "put a proxy fence between them: `fence.proxy.async`, or in Pallas `plgpu.commit_smem()`",
            "access those bytes through pointers only, or through descriptors only",
            "put `fence_async_shared()` after the first access, and before the barrier that follows it",
            "put `fence.proxy.async` after the first access, and before the barrier that follows it",
        ],
        Hazard::ProxyFence => [
            "call `plgpu.commit_smem()` between them",
            COMPILERS_OWN,
            "put `fence_async_shared()` after the first access, and before the barrier that follows it",
            "put `fence.proxy.async` after the first access, and before the barrier that follows it",
        ],
        Hazard::MapFence => {
            let fences = "run `fence.proxy.tensormap::generic.release` after the write, and its `.acquire` in the block that copies";
            [
                fences,
                "make the descriptor with `tl.make_tensor_descriptor`",
                "make the descriptor with `tma.make_tensor_descriptor`",
                fences,
            ]
        }
        Hazard::WgmmaFence => ["put `wgmma.fence.sync.aligned` before it"; 4],
        Hazard::TmemWait => [
            match earlier.route {
                Route::TmemLoad => {
                    "call `plgpu.wait_load_tmem()` after the load, before any barrier that releases the buffer"
                }
                _ => "call `plgpu.commit_tmem()` after the store",
            },
            COMPILERS_OWN,
            "put `gl.barrier()` between the two",
            "put `tcgen05.wait::ld` or `tcgen05.wait::st` after it",
        ],
        Hazard::TmemHandover => {
            let compilers = "Triton's compiler emits no such fence, so check without `strict`";
            [
                "give the barrier `orders_tensor_core=True`",
                compilers,
                compilers,
                "put `tcgen05.fence::before_thread_sync` before the barrier, and `after_thread_sync` after it",
            ]
        }
        Hazard::Unpipelined => unordered(later, earlier, place),
        Hazard::SkippedPhase => {
            ["make the signalling side wait until the waiter is done, or use a barrier for each slot";
                4]
        }
        Hazard::StrayBytes => {
            ["expect exactly the bytes that a phase's copies deliver, and wait for that phase before the next copy";
                4]
        }
        Hazard::LateExpectation => {
            let with =
                "expect the bytes before the last arrival, or with it: `mbarrier.arrive.expect_tx`";
            [with, COMPILERS_OWN, with, with]
        }
        Hazard::EarlyMbarrier => {
            ["synchronise the block, or the cluster, after initialising its barriers"; 4]
        }
        Hazard::MbarrierFence => {
            let fence = "put `fence.mbarrier_init.release.cluster` between the initialisation and that arrival";
            [fence, COMPILERS_OWN, "use a `cluster.barrier()` that is not relaxed", fence]
        }
        Hazard::RetiredMbarrier => [
            "wait for every arrival on a barrier before its scope ends",
            COMPILERS_OWN,
            "wait for its last phase, and call `gl.barrier()`, before `mbarrier.invalidate`",
            "wait for its last phase, and synchronise all its users, before `mbarrier.inval`",
        ],
        Hazard::ReinitializedMbarrier | Hazard::OverwrittenMbarrier | Hazard::ClobberedMbarrier => {
            [
                "keep writes within their buffers, and use a barrier only within its scope",
                COMPILERS_OWN,
                "call `mbarrier.invalidate` once it is no longer needed",
                "give it bytes of its own, and run `mbarrier.inval` before they are used again",
            ]
        }
        Hazard::EarlyRelease => ["put a cluster barrier before the deallocation"; 4],
        Hazard::ExitedBlock => [
            "end the kernel with `plgpu.barrier_arrive` and `plgpu.barrier_wait` on a `ClusterBarrier`",
            COMPILERS_OWN,
            "end the kernel with `cluster.barrier()`",
            "end the kernel with `cluster.sync()`",
        ],
        Hazard::UnstartedBlock => [
            "begin the kernel with `plgpu.barrier_arrive` and `plgpu.barrier_wait` on a `ClusterBarrier`",
            COMPILERS_OWN,
            "begin the kernel with `cluster.barrier()`",
            "begin the kernel with `cluster.sync()`",
        ],
        Hazard::ExitUnderCopy if matches!(later.route, Route::Counted { .. }) => {
            remedies(Hazard::ExitedBlock, later, earlier, place)
        }
        Hazard::ExitUnderCopy => [
            "end the kernel with `plgpu.wait_smem_to_gmem(0)`",
            COMPILERS_OWN,
            "end the kernel with `tma.store_wait(0)`",
            "end the kernel with `cp.async.bulk.commit_group` and `cp.async.bulk.wait_group.read 0`",
        ],
        Hazard::Spill => ["pad the rows to a multiple of 16 bytes"; 4],
    }
}

/// What would make the earlier access happen before the later.
fn unordered(later: Side, earlier: Side, place: Place) -> Remedies {
    let on_mbarrier = |pallas| {
        [
            pallas,
            COMPILERS_OWN,
            "call `mbarrier.wait` on its barrier first",
            "wait on its mbarrier first, with `mbarrier.try_wait` or `cuda::barrier::wait`",
        ]
    };
    let bulk = "have the thread that started it run `cp.async.bulk.commit_group` and `wait_group`, and then synchronise the threads";
    match earlier.route {
        Route::Counted { .. } => on_mbarrier(
            "call `plgpu.barrier_wait` on the copy's barrier first; if another block or warpgroup uses the data, signal it through a barrier after that wait",
        ),
        Route::Posted { .. } => on_mbarrier(
            "call `plgpu.barrier_wait` on the store's barrier first, in the block that it goes to",
        ),
        Route::ThreadCopy => [
            "call `plgpu.wait_gmem_to_smem(0)` first, or `plgpu.barrier_wait` if the copy has a barrier",
            COMPILERS_OWN,
            "call `async_copy.commit_group()` and `async_copy.wait_group()` first",
            "have the thread that started it wait with `cp.async.wait_group`, and then synchronise the threads",
        ],
        Route::Bulk { .. } if earlier.writes => [
            "call `plgpu.wait_smem_to_gmem(0)` first, without `wait_read_only`",
            "a descriptor's store may go on until the kernel ends, so write those bytes with `tl.store`",
            "call `tma.store_wait(0, read_only=False)` first",
            bulk,
        ],
        Route::Bulk { .. } => [
            "call `plgpu.wait_smem_to_gmem(n)` first, with an `n` below the number of copies issued since that one, itself included",
            COMPILERS_OWN,
            "call `tma.store_wait(n)` first, with an `n` below the number of stores issued since that one, itself included",
            bulk,
        ],
        Route::Wgmma if matches!(place, Place::Accumulator) => [
            "call `plgpu.wgmma_wait(0)` first",
            COMPILERS_OWN,
            "call `warpgroup_mma_wait` first",
            "wait with `wgmma.wait_group` first",
        ],
        Route::Wgmma => [
            "call `plgpu.wgmma_wait(0)` first, or in a pipeline keep the block for one more step with `delay_release=1`",
            COMPILERS_OWN,
            "call `warpgroup_mma_wait` first",
            "wait with `wgmma.wait_group`, and then synchronise the threads",
        ],
        Route::TensorCore { .. } => [
            "pass a barrier to `plgpu.tcgen05_mma`, or call `plgpu.tcgen05_commit_arrive`, and wait on it first",
            COMPILERS_OWN,
            "call `tcgen05_commit` with an mbarrier, and `mbarrier.wait` on that first",
            "`tcgen05.commit` it to an mbarrier, and wait on that first",
        ],
        _ if later.route == Route::Generic && earlier.route == Route::Generic => BLOCK_BARRIER,
        _ => {
            let [_, triton, gluon, cuda] = BLOCK_BARRIER;
            [
                "have the earlier side call `plgpu.barrier_arrive` when it is done, and `plgpu.barrier_wait` for that first",
                triton,
                gluon,
                cuda,
            ]
        }
    }
}
