//! The one source of the scheduler's choices.
//!
//! An exploring seed has a [`Plan`]. Its priorities and change points are those of PCT (Burckhardt and
//! others, 2010), but a round that gives everyone a turn follows every few turns by priority.

use crate::EXPLORING_SEEDS;
use crate::random::Random;

/// So many turns go by priority before each round.
const FAVOURED_TURNS: usize = 32;
/// The length of a run is not known, so a change point is below a random power of two up to this.
const CHANGE_POINT_BITS: u64 = 10;
/// Beyond so many, clusters start in their natural order.
const MAX_REORDERED: u64 = 1 << 16;

#[derive(Clone, Copy)]
enum Order {
    Natural,
    Reversed,
    Shuffled,
}

#[derive(Clone, Copy)]
enum Landing {
    Early,
    Late,
    Mixed,
}

#[derive(Clone, Copy)]
struct Plan {
    /// In which clusters start, and of the warps' priorities.
    order: Order,
    /// The most clusters that are resident at first.
    resident: u64,
    /// `None` for no priorities, which keeps all in step.
    change_points: Option<usize>,
    landing: Landing,
}

impl Plan {
    /// The first few are far from seed 0 and from each other.
    fn of(seed: u64) -> Option<Plan> {
        use {Landing::*, Order::*};
        if !EXPLORING_SEEDS.contains(&seed) {
            return None;
        }
        let mut random = Random(!seed);
        let mut below = |count: u64| (random.next() % count) as usize;
        let (order, resident, change_points, landing) = match seed - EXPLORING_SEEDS.start {
            0 => (Reversed, u64::MAX, Some(0), Late),
            1 => (Shuffled, 1, Some(2), Early),
            2 => (Shuffled, u64::MAX, None, Late),
            3 => (Natural, 2, Some(3), Mixed),
            _ => (
                [Natural, Reversed, Shuffled, Shuffled][below(4)],
                [1, 2, 5, u64::MAX, u64::MAX][below(5)],
                [None, Some(1), Some(2), Some(3)][below(4)],
                [Early, Late, Mixed][below(3)],
            ),
        };
        Some(Plan { order, resident, change_points, landing })
    }
}

/// Seed 0 takes everything in its natural order. A seed must replay in every release.
pub struct Chooser {
    seed: u64,
    random: Random,
    plan: Option<Plan>,
    /// How many turns have gone by priority, and after which of them the runner's drops.
    turns: u64,
    change_points: Vec<u64>,
}

impl Chooser {
    /// Chooses among the clusters.
    pub fn of_launch(seed: u64) -> Chooser {
        Chooser::new(seed, Random(seed))
    }

    /// Chooses among a cluster's warps, whenever and on whichever thread it runs.
    pub fn of_cluster(seed: u64, number: u64) -> Chooser {
        Chooser::new(seed, Random(seed ^ number.rotate_left(32)))
    }

    fn new(seed: u64, mut random: Random) -> Chooser {
        let plan = Plan::of(seed);
        let count = plan.and_then(|plan| plan.change_points).unwrap_or(0);
        let point = |_| 1 + random.next() % (2 << (random.next() % CHANGE_POINT_BITS));
        let change_points = (0..count).map(point).collect();
        Chooser { seed, random, plan, turns: 0, change_points }
    }

    pub fn explores(&self) -> bool {
        self.plan.is_some()
    }

    /// Chooses the order of the next round's turns, unless that is the order of the priorities.
    pub fn order<T>(&mut self, turns: &mut [T]) {
        if self.seed != 0 && self.favoured_turns() == 0 {
            self.random.shuffle(turns);
        }
    }

    /// Chooses who comes first at the start.
    pub fn rank<T>(&mut self, all: &mut [T]) {
        match self.plan.map(|plan| plan.order) {
            None | Some(Order::Natural) => {}
            Some(Order::Reversed) => all.reverse(),
            Some(Order::Shuffled) => self.random.shuffle(all),
        }
    }

    /// Chooses the clusters that start first, in their order. They are those below some number.
    pub fn starters(&mut self, clusters: u64) -> Vec<u64> {
        let count = if self.explores() { clusters.min(MAX_REORDERED) } else { 0 };
        let mut starters = Vec::from_iter(0..count);
        self.rank(&mut starters);
        starters
    }

    /// Chooses how many of the chip's places are used at first.
    pub fn resident(&self, places: u64) -> u64 {
        self.plan.map_or(places, |plan| plan.resident.min(places))
    }

    /// How many turns before each round go to the first in the order that can use one.
    pub fn favoured_turns(&self) -> usize {
        self.plan.and_then(|plan| plan.change_points).map_or(0, |_| FAVOURED_TURNS)
    }

    /// Comes after such a turn. At a change point, the one at `position` goes last.
    pub fn count_turn<T>(&mut self, order: &mut [T], position: usize) {
        self.turns += 1;
        if self.change_points.contains(&self.turns) {
            order[position..].rotate_left(1);
        }
    }

    /// Chooses whether the asynchronous operations of the next round complete late.
    pub fn lands_late(&mut self) -> bool {
        match self.plan.map(|plan| plan.landing) {
            None | Some(Landing::Early) => false,
            Some(Landing::Late) => true,
            Some(Landing::Mixed) => self.random.next().is_multiple_of(2),
        }
    }

    /// Chooses which place gets which share of the clusters that have not started.
    pub fn rotation(&self) -> u64 {
        self.seed
    }
}
