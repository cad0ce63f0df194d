//! Small PTX kernels through the frontend and the GPU executor.

mod arithmetic;
mod blackwell_transfers;
mod bulk_reductions;
mod control_flow;
mod exploring;
mod faults;
mod folding;
mod grid;
mod interleavings;
mod kernel;
mod mma_sync;
mod races;
mod synchronization;
mod tcgen05_bench;
mod tcgen05_forms;
mod tcgen05_layouts;
mod tcgen05_mma;
mod thread_async;
mod verdicts;
