//! The patterns that break the manual's letter but that working kernels rely on, as a table.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use crate::Producer::{Cuda, Gluon, Mosaic, Triton};
use crate::{Options, Producer};

/// What a checker asks [`Waivers::excuse`] about. Each has a [`Row`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Waiver {
    OlderWgmma,
    WarpgroupWgmmaWait,
    FirstWgmmaFence,
    AccumulatorRead,
    AccumulatorOverwritten,
    ProxyFenceAfterRead,
    ProxyFenceAfterGlobalRead,
    SharedFenceForGlobal,
    ProxyFenceAfterCpAsync,
    ProxyFenceBeforeOverwrite,
    ProxyFenceAfterAllocation,
    WarpgroupTcgen05Fence,
    TmemHandover,
    TensorCoreInOrder,
    DeallocUnderLoad,
    MbarrierScope,
    InitAfterFence,
    MbarrierLeftValid,
    InvalUnderCommit,
    ResponseToExitedBlock,
    ExitUnderStore,
    FenceAfterSignal,
    ReplicatedStore,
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
    /// The producers that it holds for, each with its own evidence.
    pub evidence: &'static [(Producer, &'static str)],
}

const PTXAS_WAITS: &str =
    "`ptxas` then adds the wait itself, and warns that it serialises the `wgmma`s";
const PTXAS_FENCES: &str = "`ptxas` supplies the fence";
const EMITTED: &str = "Its compiler emits it";
const NO_SAY: &str = "Its compiler emits it, and a kernel's author cannot change that";
const SPECIALIZED: &str = "Version 3.6 emits it for `warp_specialize=True`";
const NO_SCOPE: &str = "The language cannot name an mbarrier's scope";
const NO_GLOBAL_FENCE: &str = "The language has no proxy fence for global memory";
const SCALES_COPIED_OVER: &str = "CUTLASS's block-scaled GEMMs rely on that order: they copy scales over those of the MMA before";
const HARMLESS_COPY: &str = "It is no worse than leaving those elements unwritten";

pub const WAIVERS: &[Row] = &[
    Row {
        waiver: Waiver::OlderWgmma,
        name: "older-wgmma",
        pattern: "A buffer is reused after a later `wgmma` was issued, with no wait. A warning remains",
        evidence: &[(Mosaic, "JAX documents a wait there, and emits none")],
    },
    Row {
        waiver: Waiver::WarpgroupWgmmaWait,
        name: "warpgroup-wgmma-wait",
        pattern: "One warp's `wgmma` wait counts for its whole warpgroup",
        evidence: &[
            (Mosaic, EMITTED),
            (Triton, EMITTED),
            (Gluon, NO_SAY),
            (Cuda, "In CUTLASS's pipelines a single thread releases an operand after it"),
        ],
    },
    Row {
        waiver: Waiver::FirstWgmmaFence,
        name: "first-wgmma-fence",
        pattern: "A warp's first `wgmma` has no `wgmma.fence` before it",
        evidence: &[(Mosaic, PTXAS_FENCES), (Cuda, PTXAS_FENCES)],
    },
    Row {
        waiver: Waiver::AccumulatorRead,
        name: "accumulator-read",
        pattern: "A `wgmma`'s result is used before any wait",
        evidence: &[(Triton, "Its compiler emits it for `max_num_imprecise_acc`"), (Gluon, NO_SAY)],
    },
    Row {
        waiver: Waiver::AccumulatorOverwritten,
        name: "accumulator-overwritten",
        pattern: "A register of a `wgmma`'s result is assigned before any wait",
        evidence: &[
            (Mosaic, PTXAS_WAITS),
            (Triton, PTXAS_WAITS),
            (Gluon, PTXAS_WAITS),
            (Cuda, PTXAS_WAITS),
        ],
    },
    Row {
        waiver: Waiver::ProxyFenceAfterRead,
        name: "proxy-fence-after-read",
        pattern: "A thread reads shared memory, and a copy then overwrites it, with a barrier but no proxy fence between",
        evidence: &[(Mosaic, EMITTED), (Triton, EMITTED)],
    },
    Row {
        waiver: Waiver::ProxyFenceAfterGlobalRead,
        name: "proxy-fence-after-global-read",
        pattern: "The same in global memory, as when a TMA store updates an input in place",
        evidence: &[
            (Mosaic, NO_GLOBAL_FENCE),
            (Triton, NO_GLOBAL_FENCE),
            (Gluon, NO_GLOBAL_FENCE),
            (Cuda, "CUTLASS's `tma_store_fence` is for shared memory only"),
        ],
    },
    Row {
        waiver: Waiver::SharedFenceForGlobal,
        name: "shared-fence-for-global",
        pattern: "A proxy fence for shared memory is used where global memory needs one",
        evidence: &[(Mosaic, NO_GLOBAL_FENCE), (Triton, NO_GLOBAL_FENCE), (Gluon, NO_GLOBAL_FENCE)],
    },
    Row {
        waiver: Waiver::ProxyFenceAfterCpAsync,
        name: "proxy-fence-after-cp-async",
        pattern: "A copy or an MMA follows a `cp.async`, with a barrier but no proxy fence",
        evidence: &[
            (Triton, EMITTED),
            (Cuda, "CUTLASS's `sm90_mma_multistage_gmma_ss_warpspecialized.hpp` does it"),
        ],
    },
    Row {
        waiver: Waiver::ProxyFenceBeforeOverwrite,
        name: "proxy-fence-before-overwrite",
        pattern: "A copy overwrites shared memory that a thread wrote, with a barrier but no proxy fence",
        evidence: &[(Triton, EMITTED)],
    },
    Row {
        waiver: Waiver::ProxyFenceAfterAllocation,
        name: "proxy-fence-after-allocation",
        pattern: "The same for the word that `tcgen05.alloc` wrote, and that threads have read",
        evidence: &[(Gluon, "Its compiler puts that word where the author's first buffer goes")],
    },
    Row {
        waiver: Waiver::WarpgroupTcgen05Fence,
        name: "warpgroup-tcgen05-fence",
        pattern: "One warp's `tcgen05` fence counts for its whole warpgroup, and the warps of one warpgroup need no fence between them",
        evidence: &[(Mosaic, EMITTED)],
    },
    Row {
        waiver: Waiver::TmemHandover,
        name: "tmem-handover",
        pattern: "A barrier hands tensor memory over with no `tcgen05.fence`",
        evidence: &[
            (Triton, EMITTED),
            (Gluon, NO_SAY),
            (Cuda, "CUTLASS's C++ headers have no such fence at all"),
        ],
    },
    Row {
        waiver: Waiver::TensorCoreInOrder,
        name: "tensor-core-in-order",
        pattern: "A `tcgen05` MMA, copy or shift follows another with no wait, though the two form no documented pipeline",
        evidence: &[
            (Mosaic, SCALES_COPIED_OVER),
            (Triton, SCALES_COPIED_OVER),
            (Gluon, "Its tutorial on `tcgen05` promises that order"),
            (Cuda, SCALES_COPIED_OVER),
        ],
    },
    Row {
        waiver: Waiver::DeallocUnderLoad,
        name: "dealloc-under-load",
        pattern: "Tensor memory is freed before a load from it has been waited for",
        evidence: &[
            (Mosaic, EMITTED),
            (Cuda, "CUTLASS's epilogue for overlapping accumulators never awaits its last loads"),
        ],
    },
    Row {
        waiver: Waiver::MbarrierScope,
        name: "mbarrier-scope",
        pattern: "An arrival on another block's mbarrier, or the wait for it, has only a block's scope",
        evidence: &[
            (Mosaic, EMITTED),
            (Triton, NO_SCOPE),
            (Gluon, NO_SCOPE),
            (Cuda, "CUTLASS's `ClusterBarrier` does both"),
        ],
    },
    Row {
        waiver: Waiver::InitAfterFence,
        name: "init-after-fence",
        pattern: "An mbarrier is initialised after the `fence.mbarrier_init` that covers others of its block",
        evidence: &[(
            Cuda,
            "CUTLASS's Blackwell GEMMs do it for the one that guards `tcgen05.dealloc`",
        )],
    },
    Row {
        waiver: Waiver::MbarrierLeftValid,
        name: "mbarrier-left-valid",
        pattern: "An mbarrier that is no longer needed is overwritten or initialised again, with no `inval`",
        evidence: &[(Mosaic, "Its compiler never invalidates one"), (Triton, SPECIALIZED)],
    },
    Row {
        waiver: Waiver::InvalUnderCommit,
        name: "inval-under-commit",
        pattern: "An mbarrier is invalidated after a `tcgen05.commit` to it that nobody has waited for",
        evidence: &[(Triton, SPECIALIZED)],
    },
    Row {
        waiver: Waiver::ResponseToExitedBlock,
        name: "response-to-exited-block",
        pattern: "A `try_cancel` response can reach a block that has exited",
        evidence: &[(Mosaic, "JAX 0.11.2's `dynamic_scheduling_loop` does it")],
    },
    Row {
        waiver: Waiver::ExitUnderStore,
        name: "exit-under-store",
        pattern: "A block exits while a TMA store may still read its shared memory",
        evidence: &[(Mosaic, "JAX's own Blackwell matmul and ragged dot end so")],
    },
    Row {
        waiver: Waiver::FenceAfterSignal,
        name: "fence-after-signal",
        pattern: "A relaxed signal counts as a release if a release fence directly follows it",
        evidence: &[(Mosaic, "Its compiler emits it for `plgpu.semaphore_signal_parallel`")],
    },
    Row {
        waiver: Waiver::ReplicatedStore,
        name: "replicated-store",
        pattern: "The lanes of one store to shared memory put different values in one place",
        evidence: &[
            (
                Triton,
                "Its reductions have every lane store a sum that each has rounded its own way",
            ),
            (Gluon, NO_SAY),
        ],
    },
    Row {
        waiver: Waiver::CollectiveOrdersLanes,
        name: "collective-orders-lanes",
        pattern: "A shuffle, a vote, an MMA or another warp collective orders its lanes' accesses, as `bar.warp.sync` does",
        evidence: &[
            (Triton, EMITTED),
            (Gluon, NO_SAY),
            (Cuda, "In CUTLASS's pipelines one lane releases a buffer after its warp's MMA"),
        ],
    },
    Row {
        waiver: Waiver::CopiedUndefined,
        name: "copied-undefined",
        pattern: "A value that was never written is only copied to a GPU's output. A warning remains",
        evidence: &[
            (Mosaic, HARMLESS_COPY),
            (Triton, HARMLESS_COPY),
            (Gluon, HARMLESS_COPY),
            (Cuda, HARMLESS_COPY),
        ],
    },
    Row {
        waiver: Waiver::DmaToUnstartedDevice,
        name: "dma-to-unstarted-device",
        pattern: "A TPU's DMA goes to a device whose start does not happen before it. A warning remains",
        evidence: &[(
            Mosaic,
            "It is harmful only if the previous kernel still uses that memory, which one launch does not show",
        )],
    },
    Row {
        waiver: Waiver::GrowingTmemAllocation,
        name: "growing-tmem-allocation",
        pattern: "A block allocates more columns of tensor memory than in its previous allocation",
        evidence: &[(
            Mosaic,
            "It allocates `TMEM` scratch in the order of declaration, and JAX's `test_mma_block_scaled_basic` has 64 columns follow 32",
        )],
    },
];

/// The waivers that hold for one launch, and those that it has needed.
#[derive(Debug)]
pub struct Waivers {
    allowed: u64,
    used: AtomicU64,
}

impl Waivers {
    /// `presumed` is the producer, unless the launch names one.
    pub fn of(options: &Options, presumed: Producer) -> Waivers {
        let producer = options.producer.unwrap_or(presumed);
        let rows = WAIVERS
            .iter()
            .filter(|row| !options.strict && row.evidence.iter().any(|it| it.0 == producer));
        Waivers {
            allowed: rows.fold(0, |set, row| set | 1 << row.waiver as u32),
            used: AtomicU64::new(0),
        }
    }

    #[inline]
    pub fn allow(&self, waiver: Waiver) -> bool {
        self.allowed >> waiver as u32 & 1 == 1
    }

    /// The same, for a pattern that would be a finding without it. The verdict then lists it.
    #[inline]
    pub fn excuse(&self, waiver: Waiver) -> bool {
        let bit = self.allowed & 1 << waiver as u32;
        if self.used.load(Relaxed) & bit != bit {
            self.used.fetch_or(bit, Relaxed);
        }
        bit != 0
    }

    /// The names of those that have excused something.
    pub fn used(&self) -> impl Iterator<Item = &'static str> + use<> {
        let used = self.used.load(Relaxed);
        WAIVERS.iter().filter(move |row| used >> row.waiver as u32 & 1 == 1).map(|row| row.name)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_manual_has_every_row() {
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/reference/waivers.md");
        let title = |producer: Producer| match producer {
            Mosaic => "**Pallas**",
            Triton => "**Triton**",
            Gluon => "**Gluon**",
            _ => "**CUDA**",
        };
        let line = |Row { name, pattern, evidence, .. }: &Row| {
            let groups = evidence.chunk_by(|one, other| one.1 == other.1).map(|group| {
                format!(
                    "{}: {}.",
                    Vec::from_iter(group.iter().map(|it| title(it.0))).join(", "),
                    group[0].1
                )
            });
            format!("| `{name}` | {pattern} | {} |\n", Vec::from_iter(groups).join(" "))
        };
        let table = String::from_iter(WAIVERS.iter().map(line));
        assert!(std::fs::read_to_string(path).unwrap().contains(&table), "it should have\n{table}");
    }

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
