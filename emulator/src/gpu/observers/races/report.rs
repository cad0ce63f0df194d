//! Puts a conflict into words.

use tilesim_isa::gpu::Program;

use super::{Conflict, Hazard, Place, Rules, Side, advice};
use crate::finding::quoted;
use crate::gpu::machine::Route;
use crate::gpu::memory::{self, mbarrier};
use crate::{Actor, Finding, Kind, Party, Severity};

impl Conflict {
    pub fn into_finding(self, rules: &Rules, actor: impl Fn(Side) -> Actor) -> Finding {
        let (Conflict { hazard, place, mut at, mut other }, program) = (self, rules.program);
        if let Some(other) = &mut other
            && matches!(hazard, Hazard::Unordered)
            && ran_ahead(program, [at, *other], &[actor(at), actor(*other)])
        {
            std::mem::swap(&mut at, other);
        }
        let (name, index) = element(program, place);
        let buffer = match place {
            Place::Mbarrier(at) => mbarrier::describe(program, at),
            _ => quoted(&name),
        };
        let sides = [at, other.unwrap_or(at)];
        let (kind, message, why) = describe(hazard, sides, place, &buffer);
        let party = |side: Side, is_first| Party {
            site: program.sites[side.site].clone(),
            actor: actor(side),
            action: match side.lane {
                Some(lane) => format!("{} in lane {lane}", action(hazard, side, place, is_first)),
                None => action(hazard, side, place, is_first).to_owned(),
            },
        };
        let owner = match place {
            Place::Global { buffer, .. } if program.device.count > 1 => {
                Some(format!("the buffer is that of device {}", program.device.owner(buffer)))
            }
            _ => None,
        };
        let is_warning = match hazard {
            // The load has had its value, unless the compiler moves or repeats it.
            Hazard::NonCoherent => at.writes,
            Hazard::OlderWgmma | Hazard::Spill | Hazard::OutlivesOwner => true,
            Hazard::Lockstep | Hazard::ExitUnderCopy => true,
            _ => false,
        };
        Finding {
            kind,
            severity: if is_warning { Severity::Warning } else { Severity::Error },
            message,
            at: party(at, true),
            other: other.map(|side| party(side, false)),
            buffer: Some(name),
            index,
            notes: owner.into_iter().chain([why.to_owned()]).collect(),
            seed: None,
            address: None,
            help: Some(advice::help(program.producer, hazard, sides, place).to_owned()),
        }
    }
}

/// For a launch whose graph of releases is full.
pub fn too_many_releases(program: &Program) -> Finding {
    let site = program.sites[program.site].clone();
    Finding {
        kind: Kind::ResourceLimit,
        severity: Severity::Warning,
        message: "the launch has more releases than the checker can follow, so races may be missed"
            .to_owned(),
        at: Party { site, actor: Actor::Launch, action: "launches it".to_owned() },
        other: None,
        buffer: None,
        index: None,
        notes: vec![
            "past that limit, the checker assumes that everything earlier happens before each atomic or other strong read"
                .to_owned(),
        ],
        seed: None,
        address: None,
        help: Some(
            "check a smaller problem, or use relaxed atomics where they only accumulate".to_owned(),
        ),
    }
}

/// The kind, the message, and why it is a fault.
fn describe(
    hazard: Hazard,
    [later, earlier]: [Side; 2],
    place: Place,
    buffer: &str,
) -> (Kind, String, &'static str) {
    use Kind::{BarrierMisuse, MissingFence, Race};
    let (this, that) = (noun(later, place), noun(earlier, place));
    let races = |rest: &str| format!("{this} of {buffer} races with {that}{rest}");
    let follows = |rest: &str| format!("{this} of {buffer} follows {that} {rest}");
    match hazard {
        Hazard::Unordered => (Race, races(""), unordered(later, earlier, place)),
        Hazard::Lanes | Hazard::Lockstep => (
            Race,
            races(" by another lane of the same warp"),
            "the lanes of a warp may run at their own pace, and nothing synchronises these",
        ),
        Hazard::OtherLane => (
            Race,
            races(", since only other lanes have synchronised"),
            "a lane that signals or waits does so for itself, and not for the rest of its warp",
        ),
        Hazard::Unreleased => (
            MissingFence,
            follows("through a signal that does not order memory"),
            "ordering needs a release and an acquire on the same word or barrier, each at a scope that includes both threads",
        ),
        Hazard::NarrowScope => (
            Race,
            races(" from outside the scope of one of them"),
            "an atomic or other strong access is atomic only for the threads in its scope",
        ),
        Hazard::MixedSize => (
            Race,
            races(" of another size"),
            "two atomics or other strong accesses are atomic with each other only if they cover exactly the same bytes",
        ),
        Hazard::NonCoherent => (
            Race,
            format!("`ld.global.nc` reads bytes of {buffer} that this launch writes"),
            "it goes through a cache that no write updates, and that no barrier or fence empties",
        ),
        Hazard::OlderWgmma => (
            Race,
            format!("{this} of {buffer} relies on an earlier `wgmma` having finished"),
            "a later `wgmma` was issued, and JAX documents that this waits for the earlier one, but JAX emits no wait",
        ),
        Hazard::OtherCluster => (
            Race,
            races(" of another block"),
            "blocks of different clusters run in any order, or at once",
        ),
        Hazard::OtherDevice => (
            Race,
            races(" of another device"),
            "devices run at their own pace, and no semaphore orders the two",
        ),
        Hazard::OutlivesOwner => (
            Race,
            format!(
                "{this} of another device's {buffer} may come after that device's kernel has ended"
            ),
            "a device goes on to use or free its buffers as soon as its own blocks have exited",
        ),
        Hazard::ProxyFence => (
            MissingFence,
            follows("without a proxy fence"),
            "copies and MMAs access memory through the async proxy and threads through the generic proxy, and only a proxy fence orders the two",
        ),
        Hazard::MapFence => (
            MissingFence,
            format!("a copy uses a tensor map in {buffer} that was written without a proxy fence"),
            "copies keep tensor maps in a cache of their own, which only a release and an acquire bring up to date",
        ),
        Hazard::WgmmaFence => (
            MissingFence,
            "a warp's first `wgmma` has no `wgmma.fence` before it".to_owned(),
            "a `wgmma` uses its registers asynchronously, and only that fence orders it after the warp's own accesses",
        ),
        Hazard::TmemWait => (
            MissingFence,
            follows("that has not been awaited"),
            "transfers between registers and tensor memory are asynchronous",
        ),
        Hazard::TmemHandover => (
            MissingFence,
            follows("through a barrier that does not order the tensor core"),
            "a barrier orders `tcgen05` operations only with a fence on each side of it",
        ),
        Hazard::Unpipelined => (
            Race,
            races(", although it is issued later"),
            "`tcgen05` keeps only these pairs in order: an MMA after a copy, a shift, or an MMA of the same shape into the same accumulator; a shift after an MMA; and a `.4x256b` copy after a shift",
        ),
        Hazard::SkippedPhase => (
            BarrierMisuse,
            format!("{buffer} can complete again before a waiter has seen the last phase"),
            "a wait identifies its phase only by parity, so a waiter that misses a phase hangs or continues too early",
        ),
        Hazard::StrayBytes => (
            BarrierMisuse,
            format!("bytes can be counted in an earlier phase of {buffer}"),
            "nothing orders this after the end of that phase, which can then end too early or never",
        ),
        Hazard::LateExpectation => (
            BarrierMisuse,
            format!("a phase of {buffer} can complete before its bytes are expected"),
            "no arrival is ordered after this `expect_tx`, so the phase can complete without it",
        ),
        Hazard::EarlyMbarrier => (
            BarrierMisuse,
            format!("{buffer} may not have been initialised yet"),
            "no barrier orders this use after the initialisation",
        ),
        Hazard::MbarrierFence => (
            MissingFence,
            format!(
                "a thread uses {buffer}, but its initialisation may not be visible to that thread"
            ),
            "a relaxed arrival is not a release, so it does not make earlier writes visible",
        ),
        Hazard::RetiredMbarrier => (
            BarrierMisuse,
            format!("{buffer} may still be in use when it is invalidated or overwritten"),
            "nothing orders the other use before this, and using an invalid mbarrier is undefined behaviour",
        ),
        Hazard::ReinitializedMbarrier => (
            BarrierMisuse,
            format!("{buffer} is initialised again while it is valid"),
            "initialising an mbarrier again is undefined behaviour, unless `mbarrier.inval` comes first",
        ),
        Hazard::OverwrittenMbarrier => (
            BarrierMisuse,
            format!("{this} overwrites {buffer} while it is valid"),
            "only `mbarrier` instructions may access an mbarrier's bytes, until it has been invalidated",
        ),
        Hazard::ClobberedMbarrier => (
            BarrierMisuse,
            format!("{buffer} is used after it has been overwritten"),
            "its bytes no longer hold its counts or its phase",
        ),
        Hazard::EarlyRelease => (
            Race,
            "a block pair's tensor memory is freed before the peer is known to have allocated it"
                .to_owned(),
            "the two blocks allocate and free together, and no barrier orders this after the peer's allocation",
        ),
        Hazard::ExitedBlock => (
            Race,
            match place {
                Place::Mbarrier(_) => format!("a signal to {buffer} races with that block's exit"),
                _ => format!("{this} of {buffer} in another block races with that block's exit"),
            },
            "a block's shared memory is gone when it exits, and nothing makes it wait for this access",
        ),
        Hazard::UnstartedBlock => (
            Race,
            format!("{this} of {buffer} in another block races with that block's start"),
            "a block has no shared memory before it starts, and nothing orders its start before this access",
        ),
        Hazard::ExitUnderCopy => (
            Race,
            format!("a block exits while a copy may still read {buffer}"),
            "a block's shared memory is reused by the next block when it exits, and nothing waits for this copy",
        ),
        Hazard::Spill => (
            Kind::OutOfBounds,
            format!("a TMA store writes past the end of a row of {buffer}"),
            "TMA clips a row only to whole 16 bytes, so what follows the row's end is overwritten",
        ),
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
        (Route::TensorMap, _) => "a copy's read of its tensor map",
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

fn action(hazard: Hazard, side: Side, place: Place, is_first: bool) -> &'static str {
    match (hazard, is_first) {
        (Hazard::SkippedPhase, true) => "completes the next phase",
        (Hazard::SkippedPhase, false) => "waits",
        (Hazard::StrayBytes, true) => "counts bytes",
        (Hazard::StrayBytes, false) => "signals the earlier phase",
        (Hazard::LateExpectation, true) => "expects bytes",
        (Hazard::LateExpectation, false) => "arrives",
        (Hazard::EarlyMbarrier | Hazard::MbarrierFence | Hazard::ClobberedMbarrier, true) => {
            "uses it"
        }
        (Hazard::EarlyMbarrier | Hazard::MbarrierFence | Hazard::OverwrittenMbarrier, false)
        | (Hazard::ReinitializedMbarrier, _) => "initialises it",
        (Hazard::RetiredMbarrier, true) => "invalidates or overwrites it",
        (Hazard::RetiredMbarrier, false) => "uses it",
        (Hazard::ExitedBlock, _) if matches!(place, Place::Mbarrier(_)) => "signals it",
        (Hazard::EarlyRelease, false) => "allocates",
        _ => match (side.route, side.writes) {
            (Route::Generic, false) => "reads",
            (Route::Generic, true) => "writes",
            (Route::TensorMap, _) => "starts a copy with it",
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
}

/// Why the earlier access need not happen before the later.
fn unordered(later: Side, earlier: Side, place: Place) -> &'static str {
    match earlier.route {
        Route::Counted { .. } => {
            "the copy is in flight until a wait on its barrier, and no such wait is ordered before this"
        }
        Route::ThreadCopy => {
            "a `cp.async` is in flight until its group or its barrier is awaited, and no such wait is ordered before this"
        }
        Route::Posted { .. } => {
            "the store is in flight until a wait on its barrier, and no such wait is ordered before this"
        }
        Route::Bulk { .. } if earlier.writes => {
            "the copy is in flight until a wait for its group that covers its writes too, and no such wait is ordered before this"
        }
        Route::Bulk { .. } => {
            "the copy reads its source until its group is awaited, and no such wait is ordered before this"
        }
        Route::Wgmma if matches!(place, Place::Accumulator) => {
            "a `wgmma` writes its registers until its group is awaited"
        }
        Route::Wgmma => {
            "a `wgmma` reads its operands until its group is awaited, and no such wait is ordered before this"
        }
        Route::TensorCore { .. } => {
            "the tensor core works until a barrier that it was committed to completes, and no wait on one is ordered before this"
        }
        _ if later.route == Route::Generic && earlier.route == Route::Generic => {
            "no barrier orders the two"
        }
        _ => "no barrier orders the earlier access before the start of the asynchronous one",
    }
}
