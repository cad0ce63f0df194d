//! Says who waits for what when a cluster can no longer move.

use tilesim_isa::SiteId;
use tilesim_isa::gpu::{LANES, Program};

use super::access::Route;
use super::cluster::Units;
use super::mbarrier;
use super::order::Order;
use super::step::Wait;
use super::warp::{Path, Warp};
use crate::{Actor, Fault, Kind, Stop};

/// How likely a wait is to be the cause rather than a consequence, likeliest first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Suspicion {
    /// Some of what it needs has come.
    HalfMetMbarrier,
    Resource,
    Spin,
    Divergence,
    Barrier,
}

/// Warps of one block that wait at one line for the same thing.
struct Waiters<'a> {
    first: &'a Warp,
    warps: Vec<usize>,
    site: SiteId,
    suspicion: Suspicion,
    awaited: String,
    wait: Option<Wait>,
}

pub(super) fn report(
    program: &Program,
    warps: &[Warp],
    units: &Units,
    order: Option<&Order>,
) -> Stop {
    let mut groups: Vec<Waiters> = Vec::new();
    for (warp, path) in
        warps.iter().flat_map(|warp| warp.paths.iter().map(move |path| (warp, path)))
    {
        let (suspicion, awaited) = explain(program, units, warp, path);
        let site =
            program.instructions.get(path.pc).map_or(program.site, |instruction| instruction.site);
        match groups.iter_mut().find(|group| {
            (group.first.block, group.site, &group.awaited) == (warp.block, site, &awaited)
        }) {
            Some(group) => group.warps.push(warp.index),
            None => groups.push(Waiters {
                first: warp,
                warps: vec![warp.index],
                site,
                suspicion,
                awaited,
                wait: path.wait,
            }),
        }
    }
    groups.sort_by_key(|group| group.suspicion);
    let Some(cause) = groups.first() else {
        return Fault::new(Kind::Deadlock, "nothing can move")
            .at(&program.sites[program.site], Actor::Launch);
    };
    let kind = if cause.suspicion == Suspicion::Divergence {
        Kind::IllegalInstruction
    } else {
        Kind::Deadlock
    };
    let fault = Fault::new(kind, format!("the kernel waits for ever for {}", cause.awaited));
    let notes = groups.iter().map(|Waiters { first, warps, site, awaited, .. }| {
        let ([x, y, z], site) = (first.block_id, &program.sites[*site]);
        format!("warps {warps:?} of block ({x}, {y}, {z}) wait at {site} for {awaited}")
    });
    let signallers = match (cause.wait, order) {
        (Some(Wait::Mbarrier { mbarrier, .. }), Some(order)) => {
            order.signallers(mbarrier).collect()
        }
        _ => Vec::new(),
    };
    let signals = signallers.into_iter().map(|side| {
        let what = match side.route {
            Route::Counted { .. } => "a copy delivered bytes to it",
            Route::Posted { .. } => "a store delivered bytes to it",
            Route::ThreadCopy => "a `cp.async` was tied to it",
            Route::TensorCore { .. } => "the tensor core arrived on it",
            _ => "it had an arrival",
        };
        format!(
            "in this phase {what}, from {} at {}",
            warps[side.warp as usize].actor(),
            program.sites[side.site]
        )
    });
    notes
        .chain(signals)
        .fold(fault, Fault::with_note)
        .at(&program.sites[cause.site], cause.first.actor())
}

fn explain(program: &Program, units: &Units, warp: &Warp, path: &Path) -> (Suspicion, String) {
    let spin = || (Suspicion::Spin, "the end of a loop in which nothing changes".to_owned());
    match path.wait {
        Some(Wait::Mbarrier { mbarrier, parity }) => match units.mbarriers.state(mbarrier) {
            Some(state) if !state.has_passed(parity) => {
                let mbarrier::State { expected_arrivals, pending_arrivals, pending_bytes, phase } =
                    state;
                let is_half_met = pending_arrivals != expected_arrivals || pending_bytes != 0;
                let bytes = match pending_bytes {
                    0 => String::new(),
                    1.. => format!(" and {pending_bytes} bytes"),
                    _ => format!(", and has {} bytes more than announced", -pending_bytes),
                };
                let name = mbarrier::describe(program, mbarrier);
                let awaited = format!(
                    "phase {phase} of {name}, which lacks {pending_arrivals} of {expected_arrivals} arrivals{bytes}"
                );
                (
                    if is_half_met { Suspicion::HalfMetMbarrier } else { Suspicion::Resource },
                    awaited,
                )
            }
            _ => spin(),
        },
        None => spin(),
        Some(Wait::NamedBarrier(id)) => {
            let (arrived, expected) = units.barriers.named_progress(warp.block, id);
            let [arrived, expected] = [arrived, expected].map(|warps| warps as usize * LANES);
            (Suspicion::Barrier, format!("barrier {id}, which has {arrived} of {expected} threads"))
        }
        Some(Wait::ClusterBarrier) => {
            let missing = units.barriers.missing_at_cluster_barrier();
            (Suspicion::Barrier, format!("the cluster barrier, which lacks {missing} warps"))
        }
        Some(Wait::Lanes(lanes)) => (
            Suspicion::Divergence,
            format!("lanes {lanes:#010x} of the warp, which must execute this instruction too"),
        ),
        Some(Wait::Warpgroup) => {
            (Suspicion::Barrier, "the rest of its warpgroup to issue the same `wgmma`".to_owned())
        }
        Some(Wait::TmemColumns(columns)) => {
            (Suspicion::Resource, format!("{columns} free columns of tensor memory"))
        }
        Some(Wait::PeerAllocation) => {
            (Suspicion::Resource, "the peer block's `tcgen05.alloc`".to_owned())
        }
    }
}
