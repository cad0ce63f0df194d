//! The patterns that break the manual's letter but that working kernels rely on, as a table.

use crate::{Options, Producer};

/// What a checker asks [`Waivers::excuse`] about. Each has a [`Row`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Waiver {
    OlderWgmma,
    WarpgroupWgmmaWait,
    FirstWgmmaFence,
    ProxyFenceAfterRead,
    SharedFenceForGlobal,
    ProxyFenceAfterCpAsync,
    ProxyFenceBeforeOverwrite,
    WarpgroupTcgen05Fence,
    TmemHandover,
    DeallocUnderLoad,
    ResponseToExitedBlock,
    CollectiveOrdersLanes,
    CopiedUndefined,
    DmaToUnstartedDevice,
    GrowingTmemAllocation,
}

#[derive(Debug)]
pub struct Row {
    pub waiver: Waiver,
    pub name: &'static str,
    /// What is excused. It is allowed, unless this says that a warning remains.
    pub pattern: &'static str,
    pub producers: &'static [Producer],
    pub evidence: &'static str,
}

const ALL: &[Producer] = &[Producer::Mosaic, Producer::Triton, Producer::Gluon, Producer::Cuda];
const PTX: &[Producer] = &[Producer::Triton, Producer::Gluon, Producer::Cuda];

pub const WAIVERS: &[Row] = &[
    Row {
        waiver: Waiver::OlderWgmma,
        name: "older-wgmma",
        pattern: "A buffer is reused after a later `wgmma` was issued, with no wait. A warning remains",
        producers: ALL,
        evidence: "JAX documents a wait there, and emits none",
    },
    Row {
        waiver: Waiver::WarpgroupWgmmaWait,
        name: "warpgroup-wgmma-wait",
        pattern: "One warp's `wgmma` wait stands for its warpgroup's",
        producers: ALL,
        evidence: "Mosaic and CUTLASS let a single thread release an operand after it",
    },
    Row {
        waiver: Waiver::FirstWgmmaFence,
        name: "first-wgmma-fence",
        pattern: "A warp's first `wgmma` follows no `wgmma.fence`",
        producers: ALL,
        evidence: "`ptxas` supplies the fence",
    },
    Row {
        waiver: Waiver::ProxyFenceAfterRead,
        name: "proxy-fence-after-read",
        pattern: "A thread reads, and a copy then overwrites, with a barrier but no proxy fence between",
        producers: ALL,
        evidence: "JAX's lowering emits it",
    },
    Row {
        waiver: Waiver::SharedFenceForGlobal,
        name: "shared-fence-for-global",
        pattern: "A proxy fence for shared memory stands for one on global memory",
        producers: ALL,
        evidence: "Pallas has no other proxy fence",
    },
    Row {
        waiver: Waiver::ProxyFenceAfterCpAsync,
        name: "proxy-fence-after-cp-async",
        pattern: "A copy or an MMA follows a `cp.async`, with a barrier but no proxy fence",
        producers: PTX,
        evidence: "Triton's compiler emits it",
    },
    Row {
        waiver: Waiver::ProxyFenceBeforeOverwrite,
        name: "proxy-fence-before-overwrite",
        pattern: "A copy overwrites shared memory that a thread wrote, with a barrier but no proxy fence",
        producers: PTX,
        evidence: "Triton's compiler emits it",
    },
    Row {
        waiver: Waiver::WarpgroupTcgen05Fence,
        name: "warpgroup-tcgen05-fence",
        pattern: "One warp's `tcgen05` fence stands for its warpgroup's, which needs none within itself",
        producers: ALL,
        evidence: "JAX's lowering emits it",
    },
    Row {
        waiver: Waiver::TmemHandover,
        name: "tmem-handover",
        pattern: "A barrier hands tensor memory over with no `tcgen05.fence`",
        producers: PTX,
        evidence: "Triton's compiler emits it",
    },
    Row {
        waiver: Waiver::DeallocUnderLoad,
        name: "dealloc-under-load",
        pattern: "Tensor memory is freed with a load not awaited",
        producers: ALL,
        evidence: "JAX's lowering emits it",
    },
    Row {
        waiver: Waiver::ResponseToExitedBlock,
        name: "response-to-exited-block",
        pattern: "A `try_cancel` response, or another copy that an mbarrier counts, can reach a block that has exited",
        producers: ALL,
        evidence: "JAX 0.11.2's `dynamic_scheduling_loop` does it",
    },
    Row {
        waiver: Waiver::CollectiveOrdersLanes,
        name: "collective-orders-lanes",
        pattern: "A shuffle, a vote or another warp collective orders its lanes' accesses, as `bar.warp.sync` does",
        producers: ALL,
        evidence: "The manual has each wait for all the lanes of its mask",
    },
    Row {
        waiver: Waiver::CopiedUndefined,
        name: "copied-undefined",
        pattern: "A value that was never written is only copied to a GPU's output. A warning remains",
        producers: ALL,
        evidence: "It is no worse than leaving those elements unwritten",
    },
    Row {
        waiver: Waiver::DmaToUnstartedDevice,
        name: "dma-to-unstarted-device",
        pattern: "A TPU's DMA goes to a device whose start does not happen before it. A warning remains",
        producers: &[Producer::Mosaic],
        evidence: "It is harmful only if the kernel before still uses that memory, which one launch does not show",
    },
    Row {
        waiver: Waiver::GrowingTmemAllocation,
        name: "growing-tmem-allocation",
        pattern: "A block allocates more columns of tensor memory than in its allocation before",
        producers: &[Producer::Mosaic],
        evidence: "Mosaic GPU allocates its `TMEM` scratch in the order of declaration, and JAX's `test_mma_block_scaled_basic` has 64 columns follow 32",
    },
];

/// The waivers that hold for one launch.
#[derive(Clone, Copy, Debug, Default)]
pub struct Waivers(u64);

impl Waivers {
    /// `presumed` is the producer, unless the launch names one.
    pub fn of(options: &Options, presumed: Producer) -> Waivers {
        let producer = options.producer.unwrap_or(presumed);
        let rows =
            WAIVERS.iter().filter(|row| !options.strict && row.producers.contains(&producer));
        Waivers(rows.fold(0, |set, row| set | 1 << row.waiver as u32))
    }

    #[inline]
    pub fn excuse(self, waiver: Waiver) -> bool {
        self.0 >> waiver as u32 & 1 == 1
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_waiver_holds_for_its_producers_and_never_under_strict() {
        let excuse = |producer, strict| {
            let options = Options { producer, strict, ..Options::default() };
            Waivers::of(&options, Producer::Mosaic).excuse(Waiver::TmemHandover)
        };
        assert!(excuse(Some(Producer::Triton), false));
        assert!(!excuse(Some(Producer::Triton), true));
        assert!(!excuse(None, false));
    }
}
