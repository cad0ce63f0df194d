//! Remedies for a GPU kernel, in the language that it was written in.

use tilesim_isa::Producer;

/// What has gone wrong, as far as the remedy depends on it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Advice {
    GlobalBounds,
    SharedBounds,
    TensorBounds,
    UnwrittenMemory,
    UnwrittenAccumulator,
    UnwrittenAllocation,
    StuckMbarrier,
    StuckBarrier,
    StuckClusterBarrier,
    StuckLanes,
    StuckPoll,
    StuckAllocation,
    StuckRegisters,
    TooManyThreads,
    TooMuchSharedMemory,
    TooLargeCluster,
    TensorMemoryLeak,
}

/// Where Triton's compiler, and not the author, has written what is at fault.
const TRITONS_OWN: &str = "Triton's compiler manages this itself: check the launch's `num_warps`, `num_ctas` and shared \
    memory, and any `tl.inline_asm_elementwise`, or try another `num_stages`";

impl Advice {
    pub fn for_producer(self, producer: Producer) -> &'static str {
        let [pallas, triton, gluon, cuda] = self.remedies();
        match producer {
            Producer::Mosaic => pallas,
            Producer::Triton => triton,
            Producer::Gluon => gluon,
            _ => cuda,
        }
    }

    /// For Pallas, Triton, Gluon and CUDA C++.
    fn remedies(self) -> [&'static str; 4] {
        match self {
            Advice::GlobalBounds => [
                "clamp the index with `jnp.minimum`, or guard the access with `pl.when`",
                "give `tl.load`, `tl.store` or the atomic a `mask=` that leaves these elements out, and check the strides",
                "give `gl.load`, `gl.store` or the atomic a `mask=` that leaves these elements out, and check the strides",
                "guard the access, as in `if (i < n)`, and check the grid and the strides",
            ],
            Advice::SharedBounds => [
                "clamp the index with `jnp.minimum`, or guard the access with `pl.when`",
                TRITONS_OWN,
                "keep the arguments of `.index` and `.slice` within the shape of `gl.allocate_shared_memory`",
                "check the index against the `__shared__` array's size, or the launch's bytes of dynamic shared memory",
            ],
            Advice::TensorBounds => [
                "keep the slice within its `plgpu.TMEM` buffer",
                TRITONS_OWN,
                "keep the arguments of `.index` and `.slice` within the shape of `allocate_tensor_memory`",
                "use only the columns that `tcgen05.alloc` gave, and only until `tcgen05.dealloc`",
            ],
            Advice::UnwrittenMemory => [
                "write these elements before reading them, or mask them with `jnp.where`; multiplying by zero does not mask a NaN",
                "give a masked `tl.load` an `other=`, or mask these elements with `tl.where`; multiplying by zero does not mask a NaN",
                "write these elements with the buffer's `.store` before reading them, or mask them with `gl.where`; multiplying by zero does not mask a NaN",
                "write these elements before reading them, as `__shared__` and tensor memory do not start as zeros; multiplying by zero does not mask a NaN",
            ],
            Advice::UnwrittenAccumulator => [
                "tensor memory does not start as zeros: pass `accumulate=False` to the first `plgpu.tcgen05_mma`, and write its operands first",
                "start the accumulator of `tl.dot` from `tl.zeros`",
                "tensor memory does not start as zeros: pass `use_acc=False` to the first `tcgen05_mma`, and write its operands first",
                "tensor memory does not start as zeros: clear `enable-input-d` in the first `tcgen05.mma`, and write its operands first",
            ],
            Advice::UnwrittenAllocation => [
                "allocate it with `jnp.zeros`, write these elements first, or mask them with `jnp.where`",
                "allocate it with `torch.zeros`, write these elements first, or keep them out with the `mask=` of `tl.load`",
                "allocate it with `torch.zeros`, write these elements first, or keep them out with the `mask=` of `gl.load`",
                "new memory does not start as zeros: clear it, as with `cudaMemset`, or write these elements first",
            ],
            Advice::StuckMbarrier => [
                "each `plgpu.barrier_wait` needs as many copies or calls of `plgpu.barrier_arrive` as the barrier's `num_arrivals`",
                TRITONS_OWN,
                "match the `count` of `mbarrier.init` with the arrivals, the bytes of `mbarrier.expect` with the copies, and flip the phase of `mbarrier.wait` at each use",
                "match the count of `mbarrier.init` with the arrivals, the bytes of `expect_tx` with the copies, and flip the wait's parity at each use",
            ],
            Advice::StuckBarrier => [
                "all threads of the block must enter a collective `pl.run_scoped`, so keep it out of `pl.when`",
                TRITONS_OWN,
                "all warps of a partition must reach each `gl.barrier`, and each partition of `gl.warp_specialize` must end",
                "all threads of the block must reach each `__syncthreads()`, and each `bar.sync` needs as many threads as its count",
            ],
            Advice::StuckClusterBarrier => [
                "all blocks of the cluster must get this far, so look at what the others wait for",
                TRITONS_OWN,
                "all blocks of the cluster must reach each `cluster.barrier`",
                "all threads of the cluster must reach each `cluster.sync()` or `barrier.cluster.arrive`",
            ],
            Advice::StuckLanes => [
                "keep this operation out of branches that the lanes of a warp take differently",
                TRITONS_OWN,
                "keep this operation out of branches that the lanes of a warp take differently",
                "every lane in the mask of `__syncwarp`, `__shfl_sync` and the like must execute it: take the mask from `__ballot_sync` before the branch",
            ],
            Advice::StuckPoll => [
                "the increments of `pl.semaphore_signal` must add up to what `pl.semaphore_wait` asks for",
                "check that another program does set this flag, as with `tl.atomic_xchg` or `tl.atomic_add`, and check the flag's initial value",
                "check that another program does set this flag, as with `gl.atomic_xchg` or `gl.atomic_add`, and check the flag's initial value",
                "check that another thread does set this flag, as with `atomicExch` or `atomicAdd`, and check the flag's initial value",
            ],
            Advice::StuckAllocation => [
                "make the `plgpu.TMEM` buffers smaller, or overlap them in a `plgpu.RefUnion`",
                "use smaller blocks for `tl.dot`, or a lower `num_stages`",
                "ask `allocate_tensor_memory` for fewer columns",
                "free columns with `tcgen05.dealloc` first",
            ],
            Advice::StuckRegisters => [
                "the register counts of all warpgroups may add up to no more than they started with: ask `plgpu.set_max_registers` for fewer, or release more with it",
                "lower `num_warps`, or raise `maxnreg`",
                "the register counts of all partitions may add up to no more than they started with: give `gl.warp_specialize` fewer registers for its workers, or raise `maxnreg`",
                "the register counts of all warpgroups may add up to no more than they started with: ask for fewer, or release more with `setmaxnreg.dec`",
            ],
            Advice::TooManyThreads => [
                "lower `num_threads`: each is a warpgroup of 128",
                "lower `num_warps`",
                "lower `num_warps`, or the workers' warps in `gl.warp_specialize`",
                "launch smaller blocks, and more of them",
            ],
            Advice::TooMuchSharedMemory => [
                "use smaller blocks or a lower `max_concurrent_steps`, or overlap buffers in a `plgpu.RefUnion`",
                "use smaller blocks, or a lower `num_stages`",
                "ask `gl.allocate_shared_memory` for smaller or fewer buffers",
                "shrink the `__shared__` arrays, or the launch's dynamic shared memory",
            ],
            Advice::TooLargeCluster => [
                "pass a smaller `cluster` to `plgpu.kernel`",
                "lower `num_ctas`",
                "lower `num_ctas`",
                "lower `__cluster_dims__`, or the launch's cluster",
            ],
            Advice::TensorMemoryLeak => [
                "let the kernel's body run to its end, where its `plgpu.TMEM` is freed",
                TRITONS_OWN,
                "let the kernel run to its end, where the memory of `allocate_tensor_memory` is freed",
                "have one warp execute `tcgen05.dealloc` on every path to the exit",
            ],
        }
    }
}
