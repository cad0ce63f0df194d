//! Puts instructions on the timeline, and keeps what each wait will have to thank.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;
use tilesim_isa::SiteId;
use tilesim_isa::gpu::barrier::{BarrierOp, Fence};
use tilesim_isa::gpu::mbarrier::MbarrierOp;
use tilesim_isa::gpu::memory::MemoryOp;
use tilesim_isa::gpu::tcgen05::{Tcgen05Op, TmemAddress};
use tilesim_isa::gpu::thread_async::ThreadAsyncOp;
use tilesim_isa::gpu::tma::{Tile, TmaOp};
use tilesim_isa::gpu::wgmma::WgmmaOp;
use tilesim_isa::gpu::{Address, Op, Program, Reg};

use super::Probed;
use crate::Fault;
use crate::gpu::mbarrier;
use crate::gpu::memory::{Pointer, SharedPointer, shared_element, tmem_element};
use crate::gpu::order::Barrier;
use crate::gpu::step::{Flow, Step, Wait};
use crate::gpu::warp::Warp;
use crate::probe::{Event, EventId, EventKind, Fill};

/// A wait shows at most so many arrows.
const MAX_CAUSES: usize = 16;

/// The units whose operations a warp awaits in groups.
#[derive(Clone, Copy)]
enum Unit {
    TensorCore,
    BulkCopy,
    ThreadCopy,
}

/// An instruction as the timeline has it. Its operands are read before it can overwrite them.
pub(super) struct Intent {
    kind: EventKind,
    label: String,
    role: Role,
}

enum Role {
    None,
    Joins(Unit),
    Commits(Unit),
    /// With the number of groups that may stay pending.
    AwaitsGroups(Unit, u32),
    /// Signals once the warp's earlier operations on the unit are done.
    Follows(Unit),
    AwaitsPhase(SharedPointer),
    Meets(Barrier),
    /// A copy to this byte of a buffer, from these coordinates.
    Fills {
        buffer: String,
        byte: u32,
        holds: String,
    },
}

#[derive(Clone, Default)]
struct Groups {
    open: Option<EventId>,
    /// The last operation of each, oldest first.
    committed: VecDeque<Option<EventId>>,
}

pub(super) struct Releases {
    /// By warp and unit.
    groups: Vec<[Groups; 3]>,
    /// By block and address: the signals of the open phase, and those of the last complete one.
    phases: FxHashMap<(usize, u32), [Vec<EventId>; 2]>,
    /// The mbarriers signalled since the last event, and whether that completed their phase.
    signalled: Vec<(SharedPointer, bool)>,
    /// The barrier that the running instruction has come to, and whether it was the last to.
    arrival: Option<(Barrier, bool)>,
    last_arrivals: FxHashMap<Barrier, EventId>,
    /// By block and buffer.
    copies: FxHashMap<(usize, String), u64>,
    /// The latest `try_cancel`, whose response lands between instructions.
    request: EventId,
}

impl Releases {
    pub fn new(warps: usize) -> Releases {
        Releases {
            groups: vec![Default::default(); warps],
            phases: FxHashMap::default(),
            signalled: Vec::new(),
            arrival: None,
            last_arrivals: FxHashMap::default(),
            copies: FxHashMap::default(),
            request: 0,
        }
    }

    fn credit_signals(&mut self, event: EventId) {
        for (at, completes) in self.signalled.drain(..) {
            let [open, complete] = self.phases.entry((at.block, at.offset)).or_default();
            if open.last() != Some(&event) && open.len() < MAX_CAUSES {
                open.push(event);
            }
            if completes {
                *complete = std::mem::take(open);
            }
        }
    }
}

const CANCELS: &str = "asks for another cluster's work";

impl Step<'_, '_> {
    pub(super) fn intent(&self, op: &Op, lane: usize) -> Option<Intent> {
        use EventKind::{Access, Copy, Mma, Signal, Wait};
        let place = |address| self.buffer_at(address, lane);
        let tmem = |reg| tmem_element(self.program, TmemAddress::from(self.word(reg, lane))).0;
        let joins = Role::Joins;
        let (kind, label, role) = match op {
            Op::Memory(op) => match op {
                MemoryOp::Load { address, .. } | MemoryOp::LoadMatrix { address, .. } => {
                    (Access, format!("reads {}", place(address)?), Role::None)
                }
                MemoryOp::Store { address, .. } | MemoryOp::StoreMatrix { address, .. } => {
                    (Access, format!("writes {}", place(address)?), Role::None)
                }
                MemoryOp::Atomic { address, .. } => {
                    (Access, format!("updates {}", place(address)?), Role::None)
                }
            },
            Op::Tma(op) => match &**op {
                TmaOp::TensorLoad { dst, src, .. } => {
                    (Copy, format!("copies into {}", place(dst)?), self.fills(dst, src, lane))
                }
                TmaOp::TensorStore { src, .. } => {
                    (Copy, format!("copies out of {}", place(src)?), joins(Unit::BulkCopy))
                }
                TmaOp::Copy { dst, src, completion, .. }
                | TmaOp::Reduce { dst, src, completion, .. } => {
                    let role =
                        if completion.is_some() { Role::None } else { joins(Unit::BulkCopy) };
                    (Copy, format!("copies {} into {}", place(src)?, place(dst)?), role)
                }
                TmaOp::CommitGroup => (Signal, String::new(), Role::Commits(Unit::BulkCopy)),
                TmaOp::WaitGroup { newest_pending, .. } => {
                    let role = Role::AwaitsGroups(Unit::BulkCopy, *newest_pending);
                    (Wait, "has waited for its copies".into(), role)
                }
            },
            Op::ThreadAsync(op) => match &**op {
                ThreadAsyncOp::Copy { dst, .. } => {
                    (Copy, format!("copies into {}", place(dst)?), joins(Unit::ThreadCopy))
                }
                ThreadAsyncOp::Store { dst, .. } => {
                    (Copy, format!("sends to {}", place(dst)?), Role::None)
                }
                ThreadAsyncOp::CommitGroup => {
                    (Signal, String::new(), Role::Commits(Unit::ThreadCopy))
                }
                ThreadAsyncOp::WaitGroup { newest_pending } => {
                    let role = Role::AwaitsGroups(Unit::ThreadCopy, *newest_pending);
                    (Wait, "has waited for its copies".into(), role)
                }
                ThreadAsyncOp::Arrive { mbarrier, .. } => {
                    let label = format!("signals {}", self.mbarrier_at(mbarrier, lane)?.1);
                    (Signal, label, Role::Follows(Unit::ThreadCopy))
                }
            },
            Op::Mbarrier(op) => {
                let (at, name) = self.mbarrier_at(&op.address, lane)?;
                match op.op {
                    MbarrierOp::Init { .. } | MbarrierOp::Invalidate => return None,
                    MbarrierOp::Wait { .. } | MbarrierOp::Test { .. } => {
                        (Wait, format!("has waited for {name}"), Role::AwaitsPhase(at))
                    }
                    _ => (Signal, format!("signals {name}"), Role::None),
                }
            }
            Op::Barrier(BarrierOp::Named { id, .. }) => {
                let (block, id) = (self.block, self.word(*id, lane) as usize);
                (
                    EventKind::Barrier,
                    format!("barrier {id}"),
                    Role::Meets(Barrier::Named { block, id }),
                )
            }
            Op::Barrier(_) => {
                (EventKind::Barrier, "the cluster's barrier".into(), Role::Meets(Barrier::Cluster))
            }
            Op::MmaSync(_) => (Mma, "mma.sync".into(), Role::None),
            Op::Wgmma(WgmmaOp::Mma(_)) => (Mma, "wgmma".into(), joins(Unit::TensorCore)),
            Op::Wgmma(WgmmaOp::CommitGroup) => {
                (Signal, String::new(), Role::Commits(Unit::TensorCore))
            }
            Op::Wgmma(WgmmaOp::WaitGroup { newest_pending }) => {
                let role = Role::AwaitsGroups(Unit::TensorCore, *newest_pending);
                (Wait, "has waited for its wgmma".into(), role)
            }
            Op::Tcgen05(op) => match &**op {
                Tcgen05Op::Mma(mma) => {
                    (Mma, format!("multiplies into {}", tmem(mma.d)), joins(Unit::TensorCore))
                }
                Tcgen05Op::Copy(copy) => {
                    (Copy, format!("copies into {}", tmem(copy.address)), joins(Unit::TensorCore))
                }
                Tcgen05Op::Load(load) => {
                    (Access, format!("reads {}", tmem(load.address)), Role::None)
                }
                Tcgen05Op::Store(store) => {
                    (Access, format!("writes {}", tmem(store.address)), Role::None)
                }
                Tcgen05Op::Commit { mbarrier, .. } => {
                    let label = format!("signals {}", self.mbarrier_at(mbarrier, lane)?.1);
                    (Signal, label, Role::Follows(Unit::TensorCore))
                }
                Tcgen05Op::WaitLoads => (Wait, "has waited for its TMEM loads".into(), Role::None),
                Tcgen05Op::WaitStores => {
                    (Wait, "has waited for its TMEM stores".into(), Role::None)
                }
                _ => return None,
            },
            Op::Fence(Fence::AsyncProxy { .. }) => {
                (EventKind::Barrier, "a fence of the async proxy".into(), Role::None)
            }
            Op::TryCancel { .. } => (Signal, CANCELS.into(), Role::None),
            _ => return None,
        };
        Some(Intent { kind, label, role })
    }

    /// The buffer that an address points into, unless it is the thread's own.
    fn buffer_at(&self, address: &Address, lane: usize) -> Option<String> {
        match self.pointer(address, lane).ok()? {
            Pointer::Shared(at) => Some(shared_element(self.program, at).0),
            Pointer::Global { buffer, .. } => {
                Some(self.program.global_buffers[buffer].name.clone())
            }
            Pointer::Parameters { .. } | Pointer::Local { .. } => None,
        }
    }

    fn mbarrier_at(&self, address: &Address, lane: usize) -> Option<(SharedPointer, String)> {
        let at = self.shared_pointer(address, lane).ok()?;
        Some((at, mbarrier::name(self.program, at)))
    }

    fn fills(&self, dst: &Address, src: &Tile, lane: usize) -> Role {
        let Ok(at) = self.shared_pointer(dst, lane) else { return Role::None };
        let origin = at.origin.map(|id| &self.program.shared_buffers[id.0 as usize]);
        let coordinate = |&reg: &Reg| self.word(reg, lane) as i32;
        Role::Fills {
            buffer: shared_element(self.program, at).0,
            byte: at.offset.wrapping_sub(origin.map_or(0, |buffer| buffer.start)),
            holds: format!(
                "{:?}",
                src.coordinates.iter().rev().map(coordinate).collect::<Vec<_>>()
            ),
        }
    }
}

impl Probed {
    #[cold]
    pub fn note_signal(&mut self, mbarrier: SharedPointer, completes: bool) {
        if self.probe.is_recording() {
            self.releases.signalled.push((mbarrier, completes));
        }
    }

    #[cold]
    pub fn note_arrival(&mut self, barrier: Barrier, is_last: bool) {
        self.releases.arrival = Some((barrier, is_last));
    }

    pub(super) fn intend(&mut self, intent: Option<Intent>) {
        self.releases.credit_signals(self.releases.request);
        self.intent = intent;
    }

    fn add(&self, event: Event) -> EventId {
        self.probe.on_timeline(|timeline| timeline.add(event))
    }

    /// `copied` is the size of the latest copy. An instruction that has failed is shown too.
    pub(super) fn record(
        &mut self,
        warp: usize,
        site: SiteId,
        ended: &Result<Flow, Fault>,
        copied: usize,
    ) {
        let Some(Intent { kind, label, role }) = self.intent.take() else { return };
        let (track, is_done) = (self.track(warp), matches!(ended, Ok(Flow::Next) | Err(_)));
        let arrival = self.releases.arrival.take();
        if let Some((barrier, is_last)) = arrival.filter(|arrival| arrival.1 || is_done) {
            let verb = if is_last { "is the last at" } else { "arrives at" };
            let id = self.add(Event::new(track, kind, site, format!("{verb} {label}")));
            self.releases.last_arrivals.insert(barrier, id);
        }
        if !is_done || arrival.is_some() {
            return;
        }
        let (groups, is_request) = (&mut self.releases.groups[warp], label == CANCELS);
        let mut event = Event::new(track, kind, site, label);
        match &role {
            Role::Commits(unit) => {
                let Groups { open, committed } = &mut groups[*unit as usize];
                committed.push_back(open.take());
                committed.drain(..committed.len().saturating_sub(MAX_CAUSES));
                return;
            }
            Role::AwaitsGroups(unit, pending) => {
                let committed = &mut groups[*unit as usize].committed;
                let over = committed.len().saturating_sub(*pending as usize);
                event = event.after(committed.drain(..over).flatten());
                if event.causes.is_empty() {
                    return;
                }
            }
            Role::Follows(unit) => event = event.after(groups[*unit as usize].open),
            Role::AwaitsPhase(at) => {
                let phases = self.releases.phases.get(&(at.block, at.offset));
                event = event.after(phases.into_iter().flat_map(|phases| &phases[1]).copied());
            }
            Role::Meets(barrier) => {
                event.label = format!("passes {}", event.label).into();
                event = event.after(self.releases.last_arrivals.get(barrier).copied());
            }
            Role::None | Role::Joins(_) | Role::Fills { .. } => {}
        }
        let event = self.add(event);
        self.releases.credit_signals(event);
        match role {
            Role::Joins(unit) => self.releases.groups[warp][unit as usize].open = Some(event),
            Role::Fills { buffer, byte, holds } if ended.is_ok() => {
                let key = (warp / self.warps_per_block, buffer.clone());
                let copies = self.releases.copies.entry(key).or_default();
                let (step, slot) = (copies.to_string(), byte / (copied as u32).max(1));
                *copies += 1;
                let fill = Fill { event, track, buffer, step, slot, holds };
                self.probe.on_timeline(|timeline| timeline.add_fill(fill));
            }
            _ if is_request => self.releases.request = event,
            _ => {}
        }
    }

    /// For a run that has ended early.
    pub fn record_waiters(&self, program: &Program, warps: &[Warp]) {
        for (number, warp) in warps.iter().enumerate() {
            for path in &warp.paths {
                let what = match path.wait {
                    None => continue,
                    Some(Wait::Mbarrier { mbarrier, .. }) => mbarrier::name(program, mbarrier),
                    Some(Wait::NamedBarrier(id)) => format!("barrier {id}"),
                    Some(Wait::ClusterBarrier) => "the cluster's barrier".to_owned(),
                    Some(Wait::TmemColumns(_) | Wait::PeerAllocation) => "tensor memory".to_owned(),
                    Some(Wait::Lanes(_) | Wait::Warpgroup | Wait::Signal) => {
                        "other threads".to_owned()
                    }
                };
                let site = program.instructions.get(path.pc).map_or(program.site, |next| next.site);
                let label = format!("still waits for {what}");
                self.add(Event::new(self.track(number), EventKind::Stuck, site, label));
            }
        }
    }
}
