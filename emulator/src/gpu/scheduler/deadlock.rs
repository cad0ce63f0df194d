//! Says who waits for what when a cluster, or a whole launch, can no longer move.

use tilesim_isa::SiteId;
use tilesim_isa::gpu::{LANES, Program};

use crate::finding::{Advice, quoted};
use crate::gpu::machine::{Path, Route, Wait, Warp, block_id};
use crate::gpu::memory::{ClusterMemory, Global, Poll, global_element, mbarrier};
use crate::gpu::observers::Observers;
use crate::gpu::units::{Backlog, Barriers};
use crate::{Actor, Fault, Kind, Stop};

/// How likely a wait is to be the cause rather than a consequence, likeliest first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Suspicion {
    /// A semaphore or a flag in global memory. Whatever else waits in its cluster may wait for it.
    Poll,
    /// Warpgroups share their registers out before they start their work.
    Registers,
    /// Some of what it needs has come.
    HalfMetMbarrier,
    /// The other block of a pair, which most likely waits for this one.
    Peer,
    Resource,
    Spin,
    Divergence,
    Barrier,
}

/// A cluster that cannot move.
#[derive(Clone, Copy)]
pub struct Stuck<'a> {
    pub program: &'a Program,
    pub warps: &'a [Warp],
    pub barriers: &'a Barriers,
    pub observers: &'a Observers<'a>,
    pub memory: &'a ClusterMemory,
    /// One that it makes again and again, though perhaps not in this round.
    pub poll: Option<&'a Poll>,
}

/// Warps of one block that wait at one line for the same thing.
struct Waiters<'a> {
    cluster: Stuck<'a>,
    first: &'a Warp,
    warps: Vec<usize>,
    site: SiteId,
    suspicion: Suspicion,
    awaited: String,
    wait: Option<Wait>,
}

/// `backlogs` has the clusters of each device that wait for a place on the chip. `clusters` is not empty.
pub fn report(clusters: &[Stuck], global: &Global, backlogs: &[Backlog]) -> Stop {
    // Of the clusters of one device that are stuck at the same lines, the first stands for all.
    let mut kinds: Vec<(Vec<Waiters>, usize)> = Vec::new();
    for groups in clusters.iter().map(|cluster| cluster.waiters(global)) {
        let key = |group: &Waiters| (group.cluster.program.device, group.site);
        match kinds.iter_mut().find(|kind| kind.0.iter().map(key).eq(groups.iter().map(key))) {
            Some(kind) => kind.1 += 1,
            None => kinds.push((groups, 0)),
        }
    }
    let Some(cause) = kinds.iter().flat_map(|kind| &kind.0).min_by_key(|group| group.suspicion)
    else {
        let program = clusters[0].program;
        return Fault::new(Kind::Deadlock, "nothing can move")
            .at(&program.sites[program.site], Actor::Launch);
    };
    let kind = if cause.suspicion == Suspicion::Divergence {
        Kind::IllegalInstruction
    } else {
        Kind::Deadlock
    };
    let mut fault = Fault::new(kind, format!("the kernel waits for ever for {}", cause.awaited));
    let notes = kinds.iter().flat_map(|(groups, alike)| {
        let others = (*alike > 0).then(|| format!("{alike} more clusters wait at the same lines"));
        groups.iter().map(Waiters::note).chain(others)
    });
    fault = notes.chain(cause.signals()).fold(fault, Fault::with_note);
    let unstarted = Vec::from_iter(backlogs.iter().enumerate().filter_map(|(device, backlog)| {
        describe_unstarted(clusters, device, backlog).filter(|_| cause.suspicion == Suspicion::Poll)
    }));
    let help = match cause.wait {
        _ if !unstarted.is_empty() => Some(
            "a block can wait only for blocks that are resident: launch no more blocks than the GPU holds at once",
        ),
        Some(Wait::Peer(_)) => Some(
            "this instruction may wait for the same one in the peer block, so one warp of each block must reach it without first waiting for anything that the peer does after it",
        ),
        _ => None,
    };
    fault = unstarted.into_iter().fold(fault, Fault::with_note);
    fault = help.into_iter().fold(fault, Fault::with_help);
    let (program, mut actor) = (cause.cluster.program, cause.first.actor());
    if let Some(advice) = cause.advice() {
        fault = fault.with_advice(advice, program.producer);
    }
    if program.device.count > 1 {
        actor.place_on(program.device.index);
    }
    fault.at(&program.sites[cause.site], actor)
}

/// Which blocks of a device have never started, if any.
fn describe_unstarted(clusters: &[Stuck], device: usize, backlog: &Backlog) -> Option<String> {
    let mut residents = clusters.iter().filter(|it| it.program.device.index == device);
    let (program, [first, last]) = (residents.next()?.program, backlog.ends()?);
    let (shape, size) = (&program.shape, program.shape.blocks_per_cluster());
    let [first, last] = [(first, 0), (last, size - 1)].map(|(cluster, rank)| {
        let [x, y, z] = block_id(shape, cluster, rank);
        format!("({x}, {y}, {z})")
    });
    let (blocks, are) = match backlog.remaining() as u64 * u64::from(size) {
        1 => (format!("block {first}"), "it is"),
        count => (format!("the {count} blocks from {first} to {last}"), "they are"),
    };
    let device =
        if program.device.count > 1 { format!(" on device {device}") } else { String::new() };
    let fitting = (1 + residents.count()) * size as usize;
    Some(format!(
        "{blocks}{device} never started: the GPU holds {fitting} at once, so {are} not resident until one of those exits"
    ))
}

impl<'a> Stuck<'a> {
    /// The likeliest cause comes first.
    fn waiters(self, global: &Global) -> Vec<Waiters<'a>> {
        let mut groups: Vec<Waiters> = Vec::new();
        for (actor, warp) in self.warps.iter().enumerate() {
            let is_polling = |path: &Path| path.wait.is_none() && self.memory.is_polling(actor);
            // The lanes that wait for one that polls add nothing.
            let has_poll = warp.paths.iter().any(is_polling);
            for path in warp.paths.iter().filter(|path| is_polling(path) || !has_poll) {
                let polled = self
                    .memory
                    .polls
                    .iter()
                    .find(|poll| has_poll && poll.by.actor as usize == actor);
                let polled = polled.map(|poll| (Suspicion::Poll, self.signal(poll, global)));
                let (suspicion, awaited) = polled.unwrap_or_else(|| explain(self, warp, path));
                let instruction = self.program.instructions.get(path.pc);
                let site = instruction.map_or(self.program.site, |instruction| instruction.site);
                match groups.iter_mut().find(|group| {
                    (group.first.block, group.site, &group.awaited) == (warp.block, site, &awaited)
                }) {
                    Some(group) => group.warps.push(warp.index),
                    None => groups.push(Waiters {
                        cluster: self,
                        first: warp,
                        warps: vec![warp.index],
                        site,
                        suspicion,
                        awaited,
                        wait: path.wait,
                    }),
                }
            }
        }
        if let Some(poll) = self.poll
            && groups.iter().all(|group| group.suspicion != Suspicion::Poll)
        {
            let first = &self.warps[poll.by.actor as usize];
            groups.push(Waiters {
                cluster: self,
                first,
                warps: vec![first.index],
                site: poll.by.site,
                suspicion: Suspicion::Poll,
                awaited: self.signal(poll, global),
                wait: None,
            });
            // The warps go round the loop together, and only happen to be at one of its barriers.
            groups.retain(|group| {
                group.first.block != first.block || group.suspicion < Suspicion::Spin
            });
        }
        groups.sort_by_key(|group| group.suspicion);
        groups
    }

    /// The word of global memory that a warp keeps reading.
    fn signal(self, Poll { buffer, bytes, .. }: &Poll, global: &Global) -> String {
        let word = global.bytes(*buffer)[bytes.clone()].iter().take(8);
        let value = word.rfold(0, |all, &byte| (all << 8) | u64::from(byte));
        let buffer = &self.program.global_buffers[*buffer];
        let (index, name) = (global_element(buffer, bytes.start as i64), quoted(&buffer.name));
        format!("a signal on element {index:?} of {name}, which stays at {value}")
    }
}

impl Waiters<'_> {
    fn note(&self) -> String {
        let Waiters { cluster: Stuck { program, .. }, first, warps, site, awaited, .. } = self;
        let ([x, y, z], site) = (first.block_id, &program.sites[*site]);
        let device = match program.device.count {
            1 => String::new(),
            _ => format!(" on device {}", program.device.index),
        };
        format!("warps {warps:?} of block ({x}, {y}, {z}){device} wait at {site:#} for {awaited}")
    }

    fn advice(&self) -> Option<Advice> {
        Some(match self.wait {
            _ if self.suspicion == Suspicion::Poll => Advice::StuckPoll,
            _ if self.suspicion == Suspicion::Spin => return None,
            Some(Wait::Mbarrier { .. }) => Advice::StuckMbarrier,
            Some(Wait::NamedBarrier(_) | Wait::Scope) => Advice::StuckBarrier,
            Some(Wait::ClusterBarrier) => Advice::StuckClusterBarrier,
            Some(Wait::Lanes(_)) => Advice::StuckLanes,
            Some(Wait::TmemColumns(_)) => Advice::StuckAllocation,
            Some(Wait::Registers { .. }) => Advice::StuckRegisters,
            _ => return None,
        })
    }

    /// What the awaited mbarrier has had so far.
    fn signals(&self) -> Vec<String> {
        let Stuck { program, warps, observers, .. } = self.cluster;
        let Some(Wait::Mbarrier { mbarrier, .. }) = self.wait else { return Vec::new() };
        let signals = observers.signallers(mbarrier).map(|(side, arrives)| {
            let what = match side.route {
                Route::Counted { .. } => "a copy delivered bytes to it",
                Route::Posted { .. } => "a store delivered bytes to it",
                Route::ThreadCopy => "a `cp.async` was tied to it",
                Route::TensorCore { .. } => "the tensor core arrived on it",
                _ if arrives => "it had an arrival",
                _ => "its count of bytes was changed",
            };
            format!(
                "in this phase {what}, from {} at {:#}",
                warps[side.warp as usize].actor(),
                program.sites[side.site]
            )
        });
        signals.collect()
    }
}

fn explain(
    Stuck { program, barriers, memory, .. }: Stuck,
    warp: &Warp,
    path: &Path,
) -> (Suspicion, String) {
    let spin = || (Suspicion::Spin, "the end of a loop in which nothing changes".to_owned());
    match path.wait {
        Some(Wait::Mbarrier { mbarrier, parity }) => match memory.mbarriers.state(mbarrier) {
            Some(state) if !state.has_passed(parity) => {
                let mbarrier::State {
                    expected_arrivals,
                    pending_arrivals,
                    pending_bytes,
                    phase,
                    ..
                } = state;
                let is_half_met = pending_arrivals != expected_arrivals || pending_bytes != 0;
                let bytes = match pending_bytes {
                    0 => String::new(),
                    1.. => format!(" and {pending_bytes} bytes"),
                    _ => format!(
                        ", and has {} bytes more than `expect_tx` has announced",
                        -pending_bytes
                    ),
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
        None | Some(Wait::Signal) => spin(),
        Some(Wait::NamedBarrier(id)) => {
            let (arrived, expected) = barriers.named_progress(warp.block, id);
            let [arrived, expected] = [arrived, expected].map(|warps| warps as usize * LANES);
            (Suspicion::Barrier, format!("barrier {id}, which has {arrived} of {expected} threads"))
        }
        Some(Wait::ClusterBarrier) => {
            let missing = barriers.missing_at_cluster_barrier();
            (Suspicion::Barrier, format!("the cluster barrier, which lacks {missing} warps"))
        }
        Some(Wait::Lanes(lanes)) => (
            Suspicion::Divergence,
            format!("lanes {lanes:#010x} of the warp, which must execute this instruction too"),
        ),
        Some(Wait::Warpgroup) => {
            (Suspicion::Barrier, "the rest of its warpgroup to issue the same `wgmma`".to_owned())
        }
        Some(Wait::Scope) => {
            (Suspicion::Barrier, "the rest of its block to enter the same scope".to_owned())
        }
        Some(Wait::TmemColumns(columns)) => {
            (Suspicion::Resource, format!("{columns} free columns of tensor memory"))
        }
        Some(Wait::Peer(collective)) => {
            (Suspicion::Peer, format!("the peer block's `{}`", collective.opcode()))
        }
        Some(Wait::Registers { wanted, available }) => (
            Suspicion::Registers,
            format!(
                "the {wanted} registers for each thread that `setmaxnreg.inc` asks for, where the block's pool allows {available}"
            ),
        ),
    }
}
