//! What an exploring seed does with the clusters: it gives them priorities, and starts with few.

use tilesim_isa::gpu::Op;

use super::Scheduler;
use super::chooser::Chooser;
use super::cluster::Turn;
use super::grid::Grid;
use super::resident::Resident;
use crate::Stop;

/// Clusters of which none ends in so many rounds may be waiting, although they do not just spin.
const ROUNDS_BEFORE_STALLED: u64 = 8;

/// Fewer than the chip has, if that can make a difference and the options and the launch leave it open.
pub fn places_at_first(grid: &Grid, chooser: &Chooser) -> u64 {
    let cancels =
        || grid.program.instructions.iter().any(|it| matches!(it.op, Op::TryCancel { .. }));
    let is_open = chooser.explores() && grid.options.resident_clusters.is_none();
    if is_open && !grid.program.residency.is_cooperative && (grid.synchronizes || cancels()) {
        chooser.resident(grid.places)
    } else {
        grid.places
    }
}

impl Scheduler<'_, '_> {
    /// Runs the clusters by priority, from signal to signal.
    pub(super) fn favour_clusters(&mut self) -> Result<(), Stop> {
        for _ in 0..self.chooser.favoured_turns() {
            let Some(position) = (0..self.order.len()).find(|&it| self.can_move(self.order[it]))
            else {
                break;
            };
            let place = self.order[position];
            self.advance(place, true)?;
            self.chooser.count_turn(&mut self.order, position);
            // It has run for long with no signal, perhaps in a loop that waits for another.
            if self.residents[place].is(Turn::Paused) {
                break;
            }
        }
        Ok(())
    }

    fn can_move(&mut self, place: usize) -> bool {
        let resident = &self.residents[place];
        !resident.is(Turn::Finished)
            && self.grid.may_favour(resident.counted_steps)
            && !self.is_asleep(place)
    }

    /// If the residents may be waiting for a cluster that the chip would have started, had it taken them
    /// in their natural order, starts that one too. So neither few places nor a chosen order invents a
    /// deadlock. Returns whether any has started.
    pub(super) fn admit_if_stalled(&mut self) -> bool {
        let Grid { synchronizes, options, .. } = self.grid;
        if !self.chooser.explores() || !synchronizes || options.resident_clusters.is_some() {
            return false;
        }
        let residents = self.order.iter().map(|&place| &self.residents[place]);
        let has_any_ended = residents.clone().any(|it| it.is(Turn::Finished));
        self.stalled_rounds = if has_any_ended { 0 } else { self.stalled_rounds + 1 };
        let may_wait = |it: &Resident| {
            it.is(Turn::Spinning)
                || it.is(Turn::Paused)
                    && it.cluster.as_ref().is_some_and(|it| !it.memory().polls.is_empty())
        };
        if self.stalled_rounds < ROUNDS_BEFORE_STALLED && !residents.clone().all(may_wait) {
            return false;
        }
        let count = self.order.len();
        for (device, (grid, backlog)) in self.grids.iter().zip(&mut self.backlogs).enumerate() {
            backlog.sort();
            let Some([next, _]) = backlog.ends() else { continue };
            let ids = self.order.iter().map(|&place| self.residents[place].id);
            let earlier = ids.filter(|id| id.device as usize == device && id.number < next).count();
            for _ in earlier as u64..grid.places {
                let Some(number) = backlog.next() else { break };
                self.order.push(self.residents.len());
                self.residents.push(Resident::new(grid, number));
                self.sleepers.add_place();
            }
        }
        self.order.len() > count
    }
}
