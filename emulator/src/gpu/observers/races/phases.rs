//! What mbarriers do to the clocks, and whether a waiter could miss its phase.
//!
//! A wait names its phase only by parity. It is safe if it is ordered after the completion of the
//! phase before, and before the completion of the phase after.

use tilesim_isa::gpu::barrier::Fence;

use super::{Conflict, Hazard, Place, Races, Side, Timeline};
use crate::check::{Clock, Epoch};
use crate::gpu::machine::{Access, Route, SharedPointer};

pub(super) struct Phases {
    initialized: (Epoch, Side),
    /// All that was released up to now, and up to the end of the latest phase.
    released: Clock,
    completed: Clock,
    /// What the open phase has had so far, and the two phases before it, latest first.
    signals: [Vec<(Epoch, Side)>; 3],
    /// Those who have waited for the latest phase.
    waiters: Vec<(Epoch, Side)>,
}

fn timeline(at: SharedPointer) -> Timeline {
    Timeline::Phases { block: at.block as u8, offset: at.offset }
}

/// Keeps one entry per timeline, and the latest last.
fn note(list: &mut Vec<(Epoch, Side)>, epoch: Epoch, side: Side) {
    list.retain(|old| old.0.timeline != epoch.timeline);
    list.push((epoch, side));
}

impl Races<'_> {
    pub fn initialize_mbarrier(&mut self, access: Access, at: SharedPointer) {
        let initialized = (self.now(access.actor), Side::new(access, true));
        let (released, completed) = Default::default();
        self.unreleased.insert((at.block, at.offset));
        self.mbarriers.insert(
            (at.block, at.offset),
            Phases {
                initialized,
                released,
                completed,
                signals: Default::default(),
                waiters: Vec::new(),
            },
        );
    }

    /// An arrival or a count of bytes, by the warp itself or by the unit on `access`'s route.
    pub fn signal_mbarrier(&mut self, access: Access, at: SharedPointer, completes: bool) {
        self.has_released = true;
        self.check_initialized(access, at);
        if self.block_of(access.actor) != at.block {
            self.release_mbarriers(access.actor);
        }
        let (warp, side, now) = (access.actor, Side::new(access, true), self.now(access.actor));
        let signal = match access.route {
            Route::TensorCore { lane } => {
                self.fence(warp, Fence::BeforeThreadSync);
                self.timelines.close(Timeline::TensorCore { warp, lane })
            }
            Route::ThreadCopy => self.timelines.close(Timeline::ThreadCopies { warp }),
            Route::Counted { .. } | Route::Posted { .. } => self.timelines.open(timeline(at)),
            _ => now,
        };
        let Some(phases) = self.mbarriers.get_mut(&(at.block, at.offset)) else { return };
        // All the lanes of one instruction release the same clock.
        if phases.signals[0].last() != Some(&(signal, side)) || access.route != Route::Generic {
            phases.released.join(&self.warps[warp as usize].agent.clock);
            phases.released.include(signal);
            note(&mut phases.signals[0], signal, side);
        }
        if completes {
            for (_, waiter) in
                phases.waiters.drain(..).filter(|waiter| !waiter.0.happens_before(&phases.released))
            {
                self.found.add(Conflict {
                    hazard: Hazard::SkippedPhase,
                    place: Place::Mbarrier(at),
                    at: side,
                    other: Some(waiter),
                });
            }
            phases.released.include(self.timelines.close(timeline(at)));
            phases.completed.clone_from(&phases.released);
            phases.signals.rotate_right(1);
            phases.signals[0].clear();
        }
    }

    /// A wait that finds the latest phase, or else must block for the open one.
    pub fn await_mbarrier(&mut self, access: Access, at: SharedPointer, passes: bool) {
        self.check_initialized(access, at);
        let (now, side, open) =
            (self.now(access.actor), Side::new(access, false), self.timelines.open(timeline(at)));
        let Some(phases) = self.mbarriers.get_mut(&(at.block, at.offset)) else { return };
        let (clock, back) =
            (&mut self.warps[access.actor as usize].agent.clock, 1 + usize::from(passes));
        let before = Epoch { time: open.time.saturating_sub(back as u32), ..open };
        if !before.happens_before(clock)
            && let Some(&(_, signaller)) =
                phases.signals[back].iter().rfind(|signal| !signal.0.happens_before(clock))
        {
            self.found.add(Conflict {
                hazard: Hazard::SkippedPhase,
                place: Place::Mbarrier(at),
                at: signaller,
                other: Some(side),
            });
        }
        if passes {
            clock.join(&phases.completed);
            note(&mut phases.waiters, now, side);
        }
    }

    /// Who has signalled the open phase.
    pub fn signallers(&self, at: SharedPointer) -> impl Iterator<Item = Side> {
        let phases = self.mbarriers.get(&(at.block, at.offset));
        phases.into_iter().flat_map(|phases| &phases.signals[0]).map(|signal| signal.1)
    }

    /// A fence or a releasing operation, which shows the cluster the block's new mbarriers.
    pub fn release_mbarriers(&mut self, warp: u32) {
        let block = self.block_of(warp);
        self.unreleased.retain(|mbarrier| mbarrier.0 != block);
    }

    fn check_initialized(&mut self, access: Access, at: SharedPointer) {
        let key = (at.block, at.offset);
        let Some(&Phases { initialized: (epoch, side), .. }) = self.mbarriers.get(&key) else {
            return;
        };
        let hazard = if !epoch.happens_before(self.clock(access.actor)) {
            Hazard::EarlyMbarrier
        } else if self.block_of(access.actor) != at.block && self.unreleased.contains(&key) {
            Hazard::MbarrierFence
        } else {
            return;
        };
        let (place, at) = (Place::Mbarrier(at), Side::new(access, true));
        self.found.add(Conflict { hazard, place, at, other: Some(side) });
    }
}
