//! The schedule of clusters that may be talking to each other, which take turns on one thread.
//!
//! A signal is held back until the other clusters have gone as far as they can, and those that wait
//! for it run at once. So a wait sees no more signals than it needs, and what it fails to wait for
//! is left unordered for the checker to find.

use tilesim_isa::gpu::memory::{MemoryOp, Ordering};

use super::cluster::Turn;
use super::grid::{Grid, check_progress};
use super::launch_control::Backlog;
use super::memory::{Global, Pointer};
use super::order::LaunchOrder;
use super::resident::Resident;
use super::step::Step;
use crate::random::Random;
use crate::{Report, Stop};

/// A cluster that neither waits nor signals holds the others' signals back for only so many turns.
const TURNS_IN_A_ROW: usize = 16;
/// How often in a round a spinning cluster looks at a word that has changed.
const WAKES_PER_ROUND: u8 = 8;
/// Every so many rounds, spinning clusters run although the words that they last read are the same.
const ROUNDS_ASLEEP: u64 = 64;

/// The signals of one cluster that have been held back once, and go through at the next try.
#[derive(Default)]
pub(super) struct HeldSignals {
    /// Each is a warp and its lanes.
    senders: Vec<(u32, u32)>,
    pub is_any_new: bool,
}

impl Step<'_, '_> {
    /// A signal is an ordered store or reduction to global memory, unless it looks like bulk data.
    #[inline]
    pub(super) fn holds_back(&mut self, op: &MemoryOp) -> bool {
        let (MemoryOp::Store { address, transfer, .. }
        | MemoryOp::Atomic { address, transfer, returns: false, .. }) = op
        else {
            return false;
        };
        let is_signal = match transfer.ordering {
            Ordering::Weak => false,
            Ordering::Relaxed => self.mask.lanes.is_power_of_two(),
            _ => true,
        };
        if !is_signal
            || !matches!(self.pointer(address, self.first_lane()), Ok(Pointer::Global { .. }))
        {
            return false;
        }
        let sender = (self.actor, self.mask.lanes);
        let held = &mut self.units.signals;
        let earlier = held.senders.iter().position(|&other| other == sender);
        match earlier {
            Some(at) => _ = held.senders.swap_remove(at),
            None => held.senders.push(sender),
        }
        held.is_any_new |= earlier.is_none();
        earlier.is_none()
    }
}

struct Schedule<'s, 'g> {
    grids: &'s [Grid<'s>],
    /// One for each device.
    backlogs: Vec<Backlog>,
    global: &'s mut Global<'g>,
    order: &'s mut LaunchOrder,
    report: &'s mut Report,
}

pub(super) fn run_in_turn(
    grids: &[Grid],
    mut residents: Vec<Resident>,
    global: &mut Global,
    order: &mut LaunchOrder,
    report: &mut Report,
) -> Result<(), Stop> {
    let backlogs = grids.iter().map(|grid| Backlog::common(grid.places, grid.clusters)).collect();
    let mut schedule = Schedule { grids, backlogs, global, order, report };
    let mut shuffler = Some(grids[0].options.seed).filter(|&seed| seed != 0).map(Random);
    let mut rounds = 0;
    while !residents.is_empty() {
        if let Some(random) = &mut shuffler {
            random.shuffle(&mut residents);
        }
        rounds += 1;
        let version = schedule.global.version();
        let is_asleep = |it: &Resident| it.is_asleep(schedule.global);
        let wakes_all = rounds % ROUNDS_ASLEEP == 0 || residents.iter().all(is_asleep);
        schedule.round(&mut residents, wakes_all)?;
        if wakes_all {
            check_progress(&residents, &schedule.backlogs, schedule.global, version)?;
        }
        residents.retain_mut(|it| it.stays_or_is_replaced(&mut schedule.backlogs[it.device()]));
    }
    Ok(())
}

impl Schedule<'_, '_> {
    /// Only a round that `wakes_all` makes sure that a cluster spins, and so can find a deadlock.
    fn round(&mut self, residents: &mut [Resident], wakes_all: bool) -> Result<(), Stop> {
        for resident in residents.iter_mut() {
            let is_due = wakes_all || !resident.is_asleep(self.global);
            if is_due && resident.last_turn != Ok(Turn::Signalling) {
                self.advance(resident, !wakes_all)?;
            }
        }
        let mut wakes = vec![0; residents.len()];
        for sender in 0..residents.len() {
            if residents[sender].last_turn != Ok(Turn::Signalling) {
                continue;
            }
            self.advance(&mut residents[sender], !wakes_all)?;
            for (resident, wakes) in residents.iter_mut().zip(&mut wakes) {
                let may_wake = resident.last_turn == Ok(Turn::Spinning) && *wakes < WAKES_PER_ROUND;
                if may_wake && !resident.is_asleep(self.global) {
                    *wakes += 1;
                    self.advance(resident, true)?;
                }
            }
        }
        Ok(())
    }

    /// Runs a cluster up to its next signal, a wait or its end.
    fn advance(&mut self, resident: &mut Resident, may_doze: bool) -> Result<(), Stop> {
        for _ in 0..TURNS_IN_A_ROW {
            let backlog = &mut self.backlogs[resident.device()];
            resident.take_linked_turn(self.global, backlog, self.order, may_doze);
            resident.publish(self.grids, self.global, self.order, self.report)?;
            if resident.last_turn != Ok(Turn::Paused) {
                break;
            }
        }
        resident.note_polled_words(self.global);
        Ok(())
    }
}
