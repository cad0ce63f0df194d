//! Puts a conflict into words, with the likely fix in Pallas's terms, or else in PTX's.

use tilesim_isa::gpu::Program;

use super::{Conflict, Hazard, Place, Side};
use crate::finding::quoted;
use crate::gpu::machine::Route;
use crate::gpu::memory::{self, mbarrier};
use crate::{Actor, Finding, Kind, Party, Severity};

impl Conflict {
    /// `actors` are those of the two sides.
    pub fn into_finding(self, program: &Program, mut actors: [Actor; 2]) -> Finding {
        let Conflict { hazard, place, mut at, mut other } = self;
        if let Some(other) = &mut other
            && matches!(hazard, Hazard::Unordered)
            && ran_ahead(program, [at, *other], &actors)
        {
            std::mem::swap(&mut at, other);
            actors.reverse();
        }
        let (name, index) = element(program, place);
        let buffer = match place {
            Place::Mbarrier(at) => mbarrier::describe(program, at),
            _ => quoted(&name),
        };
        let earlier = other.unwrap_or(at);
        let (this, that) = (noun(at, place), noun(earlier, place));
        let (kind, message, why, help) = match hazard {
            Hazard::Unordered => {
                let (why, help) = unordered(at, earlier, place);
                (Kind::Race, format!("{this} of {buffer} races with {that}"), why, help)
            }
            Hazard::OlderWgmma => (
                Kind::Race,
                format!("{this} of {buffer} relies on an earlier `wgmma` having finished"),
                "a later `wgmma` was issued, and JAX documents that this awaits the earlier one, but it emits no wait",
                "call `plgpu.wgmma_wait(1)` after the later `wgmma`",
            ),
            Hazard::OtherCluster | Hazard::OtherDevice => {
                let whose = if hazard == Hazard::OtherDevice { "device" } else { "block" };
                let (why, help) = unsignalled(hazard, at, earlier);
                let message = format!("{this} of {buffer} races with {that} of another {whose}");
                (Kind::Race, message, why, help)
            }
            Hazard::OutlivesOwner => (
                Kind::Race,
                format!("{this} of another device's {buffer} may come after that device's kernel has ended"),
                "a device goes on to use or free its buffers as soon as its own blocks have exited",
                "signal a semaphore on that device when the access is over, and have it wait for that before it exits",
            ),
            Hazard::ProxyFence => (
                Kind::MissingFence,
                format!("{this} of {buffer} follows {that} without a proxy fence"),
                "asynchronous units reach memory by another route than threads, and only a fence orders the two",
                match place {
                    Place::Global { .. } => "put a proxy fence between them: `fence.proxy.async`, or in Pallas `plgpu.commit_smem()`",
                    _ => "call `plgpu.commit_smem()` between them",
                },
            ),
            Hazard::WgmmaFence => (
                Kind::MissingFence,
                "a warp's first `wgmma` follows no `wgmma.fence`".to_owned(),
                "a `wgmma` uses its registers asynchronously, and only that fence orders it after the warp's own accesses",
                "put `wgmma.fence.sync.aligned` before it",
            ),
            Hazard::TmemWait => (
                Kind::MissingFence,
                format!("{this} of {buffer} follows {that} that has not been awaited"),
                "transfers between registers and tensor memory are asynchronous",
                match earlier.route {
                    Route::TmemLoad => "call `plgpu.wait_load_tmem()` after the load, before any barrier that releases the buffer",
                    _ => "call `plgpu.commit_tmem()` after the store",
                },
            ),
            Hazard::TmemHandover => (
                Kind::MissingFence,
                format!("{this} of {buffer} follows {that} through a barrier that does not order the tensor core"),
                "a barrier orders `tcgen05` operations only with a fence on each side of it",
                "give the barrier `orders_tensor_core=True`",
            ),
            Hazard::SkippedPhase => (
                Kind::BarrierMisuse,
                format!("{buffer} can complete again before a waiter has seen the last phase"),
                "a wait knows its phase only by parity, so one that is overtaken hangs or goes on too early",
                "make the signalling side wait until the waiter is done, or use a barrier for each slot",
            ),
            Hazard::EarlyMbarrier => (
                Kind::BarrierMisuse,
                format!("{buffer} may not have been initialised yet"),
                "no barrier orders this use after the initialisation",
                "synchronise the block, or the cluster, after initialising its barriers",
            ),
            Hazard::MbarrierFence => (
                Kind::MissingFence,
                format!("another block uses {buffer}, whose initialisation it need not see"),
                "a relaxed arrival on the cluster barrier releases nothing",
                "put `fence.mbarrier_init.release.cluster` between the initialisation and that arrival",
            ),
            Hazard::EarlyRelease => (
                Kind::Race,
                "a block pair's tensor memory is freed before the peer is known to have allocated it".to_owned(),
                "the two blocks allocate and free together, and no barrier orders this after the peer's allocation",
                "put a cluster barrier before the deallocation",
            ),
            Hazard::ExitedBlock => (
                Kind::Race,
                format!("{this} of {buffer} in another block races with that block's exit"),
                "a block's shared memory is gone when it exits, and nothing makes it wait for this access",
                "end the kernel with `plgpu.barrier_arrive` and `plgpu.barrier_wait` on a `ClusterBarrier`",
            ),
            Hazard::Spill => (
                Kind::OutOfBounds,
                format!("a TMA store writes past the end of a row of {buffer}"),
                "TMA clips a row only to whole 16 bytes, so what follows the row's end is overwritten",
                "pad the rows to a multiple of 16 bytes",
            ),
        };
        let help =
            program.is_ptx.then(|| ptx_help(hazard, earlier, place)).flatten().unwrap_or(help);
        let party = |side: Side, actor, is_first| Party {
            site: program.sites[side.site].clone(),
            actor,
            action: action(hazard, side, is_first),
        };
        let [actor, other_actor] = actors;
        let owner = match place {
            Place::Global { buffer, .. } if program.device.count > 1 => {
                Some(format!("the buffer is that of device {}", program.device.owner(buffer)))
            }
            _ => None,
        };
        Finding {
            kind,
            severity: if matches!(
                hazard,
                Hazard::OlderWgmma | Hazard::Spill | Hazard::OutlivesOwner
            ) {
                Severity::Warning
            } else {
                Severity::Error
            },
            message,
            at: party(at, actor, true),
            other: other.map(|side| party(side, other_actor, false)),
            buffer: Some(name),
            index,
            notes: owner.into_iter().chain([why.to_owned()]).collect(),
            help: Some(help.to_owned()),
        }
    }
}

/// Whether a warp got to its access before the warp that starts an asynchronous operation for their
/// warpgroup, although the source has them the other way round. The fix follows the source's order.
fn ran_ahead(program: &Program, [at, other]: [Side; 2], actors: &[Actor; 2]) -> bool {
    let is_own =
        |side: Side| matches!(side.route, Route::Generic | Route::TmemLoad | Route::TmemStore);
    let [Actor::Warp { block, warp }, Actor::Warp { block: other_block, warp: other_warp }] =
        actors
    else {
        return false;
    };
    let (start, access) = (&program.sites[at.site], &program.sites[other.site]);
    (block, warp / 4) == (other_block, other_warp / 4)
        && matches!(at.route, Route::Counted { .. } | Route::Bulk { .. } | Route::TensorCore { .. })
        && is_own(other)
        && start.file == access.file
        && start.line < access.line
}

fn element(program: &Program, place: Place) -> (String, Option<Vec<i64>>) {
    match place {
        Place::Global { buffer, offset } => {
            let buffer = &program.global_buffers[buffer];
            (buffer.name.clone(), Some(memory::global_element(buffer, offset as i64)))
        }
        Place::Shared(at) | Place::Mbarrier(at) => memory::shared_element(program, at),
        Place::Tmem(at) => memory::tmem_element(program, at),
        Place::Accumulator => ("the accumulator".to_owned(), None),
    }
}

fn noun(side: Side, place: Place) -> &'static str {
    match (side.route, side.writes) {
        (Route::Generic, false) => "a read",
        (Route::Generic, true) => "a write",
        (Route::Counted { .. } | Route::Bulk { .. } | Route::ThreadCopy, false) => {
            "an asynchronous copy's read"
        }
        (Route::Counted { .. } | Route::Bulk { .. } | Route::ThreadCopy, true) => {
            "an asynchronous copy's write"
        }
        (Route::Wgmma, _) if matches!(place, Place::Accumulator) => "a `wgmma`'s write",
        (Route::Wgmma, _) => "a `wgmma`'s read",
        (Route::TensorCore { .. }, false) => "the tensor core's read",
        (Route::TensorCore { .. }, true) => "the tensor core's write",
        (Route::Posted { .. }, _) => "an asynchronous store",
        (Route::TmemLoad, _) => "a load",
        (Route::TmemStore, _) => "a store",
        (Route::TmemRelease, _) => "the deallocation",
    }
}

fn action(hazard: Hazard, side: Side, is_first: bool) -> String {
    match (hazard, is_first) {
        (Hazard::SkippedPhase, true) => "completes the next phase",
        (Hazard::SkippedPhase, false) => "waits",
        (Hazard::EarlyMbarrier | Hazard::MbarrierFence, true) => "uses it",
        (Hazard::EarlyMbarrier | Hazard::MbarrierFence, false) => "initialises it",
        (Hazard::EarlyRelease, false) => "allocates",
        _ => match (side.route, side.writes) {
            (Route::Generic, false) => "reads",
            (Route::Generic, true) => "writes",
            (Route::TmemLoad, _) => "starts a load",
            (Route::TmemStore | Route::Posted { .. }, _) => "starts a store",
            (Route::TmemRelease, _) => "frees it",
            (Route::Counted { .. } | Route::Bulk { .. } | Route::ThreadCopy, false) => {
                "starts a copy from it"
            }
            (Route::Counted { .. } | Route::Bulk { .. } | Route::ThreadCopy, true) => {
                "starts a copy into it"
            }
            (Route::Wgmma, _) => "starts a `wgmma`",
            (Route::TensorCore { .. }, false) => "has the tensor core read it",
            (Route::TensorCore { .. }, true) => "has the tensor core write it",
        },
    }
    .to_owned()
}

/// As [`unordered`], for accesses of different clusters.
fn unsignalled(hazard: Hazard, later: Side, earlier: Side) -> (&'static str, &'static str) {
    let is_store = |side: Side| side.writes && matches!(side.route, Route::Bulk { .. });
    let why = match hazard {
        Hazard::OtherDevice => "devices run at their own pace, and no semaphore orders the two",
        _ => "blocks of different clusters run in any order, or at once",
    };
    let help = match hazard {
        _ if is_store(earlier) != is_store(later) => {
            "call `plgpu.wait_smem_to_gmem(0)`, without `wait_read_only`, then signal a semaphore that the other side waits on"
        }
        Hazard::OtherDevice => {
            "have one side call `pl.semaphore_signal` after its access, and the other `pl.semaphore_wait` before its own"
        }
        _ => "give each block its own part of the array, or order them with a semaphore",
    };
    (why, help)
}

/// Why the earlier access need not happen before the later, and what would make it so.
fn unordered(later: Side, earlier: Side, place: Place) -> (&'static str, &'static str) {
    match earlier.route {
        Route::Counted { .. } => (
            "the copy is in flight until a wait on its barrier, and no such wait is ordered before this",
            "call `plgpu.barrier_wait` on the copy's barrier first; another block or warpgroup must then be told through a barrier",
        ),
        Route::ThreadCopy => (
            "a `cp.async` is in flight until its group or its barrier is awaited, and no such wait is ordered before this",
            "call `plgpu.wait_gmem_to_smem(0)` first, or `plgpu.barrier_wait` if the copy has a barrier",
        ),
        Route::Posted { .. } => (
            "the store is in flight until a wait on its barrier, and no such wait is ordered before this",
            "call `plgpu.barrier_wait` on the store's barrier first, in the block that it goes to",
        ),
        Route::Bulk { .. } if earlier.writes => (
            "the copy is in flight until its group is awaited in full, and no such wait is ordered before this",
            "call `plgpu.wait_smem_to_gmem(0)` first, without `wait_read_only`",
        ),
        Route::Bulk { .. } => (
            "the copy reads its source until its group is awaited, and no such wait is ordered before this",
            "call `plgpu.wait_smem_to_gmem(n)` first, with an `n` below the number of copies issued since that one, itself included",
        ),
        Route::Wgmma if matches!(place, Place::Accumulator) => (
            "a `wgmma` writes its registers until its group is awaited",
            "call `plgpu.wgmma_wait(0)` first",
        ),
        Route::Wgmma => (
            "a `wgmma` reads its operands until its group is awaited, and no such wait is ordered before this",
            "call `plgpu.wgmma_wait(0)` first, or in a pipeline keep the block for one more step with `delay_release=1`",
        ),
        Route::TensorCore { .. } => (
            "the tensor core works until a barrier that it was committed to completes, and no wait on one is ordered before this",
            "pass a barrier to `plgpu.tcgen05_mma`, or call `plgpu.tcgen05_commit_arrive`, and wait on it first",
        ),
        _ if later.route == Route::Generic && earlier.route == Route::Generic => (
            "no barrier orders the two",
            "have one side call `plgpu.barrier_arrive` after its access, and the other `plgpu.barrier_wait` before its own",
        ),
        _ => (
            "no barrier orders the earlier access before the start of the asynchronous one",
            "have the earlier side call `plgpu.barrier_arrive` when it is done, and `plgpu.barrier_wait` for that first",
        ),
    }
}

/// `None` where Pallas's wording names nothing of Pallas's.
fn ptx_help(hazard: Hazard, earlier: Side, place: Place) -> Option<&'static str> {
    Some(match (hazard, earlier.route) {
        (Hazard::Unordered, Route::Counted { .. } | Route::Posted { .. }) => {
            "wait on its mbarrier first, with `mbarrier.try_wait` or `cuda::barrier::wait`"
        }
        (Hazard::Unordered, Route::ThreadCopy) => {
            "wait with `cp.async.wait_group`, and then synchronise the threads"
        }
        (Hazard::Unordered, Route::Bulk { .. }) => {
            "have the thread that started it run `cp.async.bulk.commit_group` and `wait_group`, and then synchronise the threads"
        }
        (Hazard::Unordered | Hazard::OlderWgmma, Route::Wgmma)
            if matches!(place, Place::Accumulator) =>
        {
            "wait with `wgmma.wait_group` first"
        }
        (Hazard::Unordered | Hazard::OlderWgmma, Route::Wgmma) => {
            "wait with `wgmma.wait_group`, and then synchronise the threads"
        }
        (Hazard::Unordered, Route::TensorCore { .. }) => {
            "`tcgen05.commit` it to an mbarrier, and wait on that first"
        }
        (Hazard::Unordered, _) => {
            "put `__syncthreads()`, or in Triton `tl.debug_barrier()`, between the two"
        }
        (Hazard::OtherCluster, _) => {
            "give each block its own part of the array, or order them with atomics"
        }
        (Hazard::ProxyFence, _) => {
            "put `fence.proxy.async` after the write, and before the barrier that follows it"
        }
        (Hazard::TmemWait, _) => "put `tcgen05.wait::ld` or `tcgen05.wait::st` after it",
        (Hazard::TmemHandover, _) => {
            "put `tcgen05.fence::before_thread_sync` before the barrier, and `after_thread_sync` after it"
        }
        (Hazard::ExitedBlock, _) => "end the kernel with `cluster.sync()`",
        _ => return None,
    })
}
