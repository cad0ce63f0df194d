//! The one source of the scheduler's choices.

use crate::random::Random;

/// Seed 0 takes everything in its natural order. A seed must replay in every release.
pub struct Chooser {
    seed: u64,
    random: Random,
}

impl Chooser {
    /// Chooses among the clusters.
    pub fn of_launch(seed: u64) -> Chooser {
        Chooser { seed, random: Random(seed) }
    }

    /// Chooses among a cluster's warps, whenever and on whichever thread it runs.
    pub fn of_cluster(seed: u64, number: u64) -> Chooser {
        Chooser { seed, random: Random(seed ^ number.rotate_left(32)) }
    }

    /// Chooses the order of the next round's turns.
    pub fn order<T>(&mut self, turns: &mut [T]) {
        if self.seed != 0 {
            self.random.shuffle(turns);
        }
    }

    /// Chooses which place gets which share of the clusters that have not started.
    pub fn rotation(&self) -> u64 {
        self.seed
    }
}
