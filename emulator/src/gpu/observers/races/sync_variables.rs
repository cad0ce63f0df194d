//! Happens-before between clusters, through semaphores and flags in global memory.
//!
//! A word that is released into is a *sync variable*, which counts its releases. It is a timeline in
//! the clock of a warp that has acquired from it, so a clock grows with the variables that its cluster
//! depends on, and not with the grid. Each cluster's clocks at its latest releases are kept. An access
//! happens before a warp's acquire if it happened before one of the releases that this acquires.
//!
//! Every bound here errs towards more order, which can hide a race but never invents one.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;
use tilesim_isa::gpu::memory::Ordering;

use super::{LaunchRaces, Own, Races, Timelines, own};
use crate::check::{Clock, Epoch};
use crate::gpu::machine::{ClusterId, Effect};

type Variable = usize;

/// Takes the releases that get no variable of their own. Every acquire includes them.
const COMMON: Variable = 0;
const MAX_VARIABLES: usize = 2048;
const MAX_VARIABLES_PER_CLUSTER: usize = 64;
/// Of one cluster into one variable. Earlier releases merge into the oldest that is kept.
const REMEMBERED_RELEASES: usize = 16;

/// A buffer, and an offset in it.
type Word = (usize, usize);

/// The releases of one cluster into one variable, oldest first: the variable's count after each, and
/// all that the cluster had released into it by then.
#[derive(Default)]
struct Releases(VecDeque<(u32, Clock)>);

impl Releases {
    fn add(&mut self, count: u32, clock: &Clock) {
        let mut released = self.0.back().map(|latest| latest.1.clone()).unwrap_or_default();
        released.join(clock);
        self.0.push_back((count, released));
        if self.0.len() > REMEMBERED_RELEASES
            && let Some((oldest, _)) = self.0.pop_front()
        {
            self.0[0].0 = oldest;
        }
    }

    fn bytes(&self) -> usize {
        2 * self.0.iter().map(|release| size_of::<Releases>() + release.1.bytes()).sum::<usize>()
    }

    /// What the variable's first `count` releases have released.
    fn within(&self, count: u32) -> Option<&Clock> {
        self.0.iter().rfind(|release| release.0 <= count).map(|release| &release.1)
    }
}

pub struct SyncVariables {
    of_word: FxHashMap<Word, Variable>,
    /// For each variable, how many releases of every variable happen before an acquire from it.
    counts: Vec<Clock>,
    /// The same for each device's exit.
    counts_at_exit: Vec<Clock>,
    releases: FxHashMap<ClusterId, Vec<(Variable, Releases)>>,
    /// About what those take.
    pub bytes: usize,
}

impl SyncVariables {
    pub fn new(devices: usize) -> SyncVariables {
        SyncVariables {
            of_word: FxHashMap::default(),
            counts: vec![Clock::default()],
            releases: FxHashMap::default(),
            bytes: 0,
            counts_at_exit: vec![Clock::default(); devices],
        }
    }

    /// Whether `epoch` of `cluster` happens before one who has `acquired` so many releases of each.
    pub fn cover(
        &self,
        cluster: ClusterId,
        epoch: Epoch,
        acquired: impl Fn(Variable) -> u32,
    ) -> bool {
        self.released_by(cluster, acquired).any(|released| epoch.happens_before(released))
    }

    pub fn precede_exit(&self, cluster: ClusterId, epoch: Epoch, device: usize) -> bool {
        self.cover(cluster, epoch, |variable| self.counts_at_exit[device].get(variable))
    }

    fn released_by(
        &self,
        cluster: ClusterId,
        acquired: impl Fn(Variable) -> u32,
    ) -> impl Iterator<Item = &Clock> {
        let own = self.releases.get(&cluster).into_iter().flatten();
        own.filter_map(move |(variable, releases)| releases.within(acquired(*variable)))
    }

    fn variable_for_release(&mut self, cluster: ClusterId, word: Word) -> Variable {
        let own = self.releases.get(&cluster).map_or(&[][..], Vec::as_slice);
        let has_room = own.len() < MAX_VARIABLES_PER_CLUSTER;
        match self.of_word.get(&word) {
            Some(&variable) if has_room || own.iter().any(|used| used.0 == variable) => variable,
            None if has_room && self.counts.len() < MAX_VARIABLES => {
                self.of_word.insert(word, self.counts.len());
                self.counts.push(Clock::default());
                self.counts.len() - 1
            }
            _ => COMMON,
        }
    }

    fn release(
        &mut self,
        cluster: ClusterId,
        variable: Variable,
        clock: &Clock,
        timelines: &Timelines,
    ) {
        let counts = &mut self.counts[variable];
        let count = counts.get(variable).saturating_add(1);
        counts.raise(variable, count);
        timelines.add_acquired(clock, counts);
        let own = self.releases.entry(cluster).or_default();
        let at = own.iter().position(|used| used.0 == variable).unwrap_or_else(|| {
            own.push((variable, Releases::default()));
            own.len() - 1
        });
        self.bytes -= own[at].1.bytes();
        own[at].1.add(count, clock);
        self.bytes += own[at].1.bytes();
    }

    fn acquire(
        &self,
        cluster: ClusterId,
        variable: Variable,
        clock: &mut Clock,
        timelines: &mut Timelines,
    ) {
        let counts = &self.counts[variable];
        if timelines.acquired(variable, clock) >= counts.get(variable) {
            return;
        }
        counts.entries().for_each(|(variable, count)| timelines.acquire(variable, count, clock));
        // What another warp of this cluster released may have come back by way of other clusters.
        self.released_by(cluster, |variable| counts.get(variable)).for_each(|own| clock.join(own));
    }
}

/// What a cluster's current instruction has done to global memory with its ordered accesses.
#[derive(Default)]
pub struct OrderedAccesses {
    read: Vec<Word>,
    written: Vec<(Word, Effect)>,
    /// Whether any warp of the cluster has executed a memory fence.
    pub has_fenced: bool,
}

impl OrderedAccesses {
    pub fn note(&mut self, buffer: usize, offset: usize, effect: Effect) {
        match effect {
            Effect::Read => self.read.push((buffer, offset)),
            _ => self.written.push(((buffer, offset), effect)),
        }
    }
}

impl Races<'_> {
    pub(super) fn release_to_device_exit(&mut self) {
        let Some(LaunchRaces { variables, .. }) = self.launch.as_deref_mut() else { return };
        let counts = &mut variables.counts_at_exit[self.cluster.device as usize];
        self.warps.iter().for_each(|warp| self.timelines.add_acquired(&warp.agent.clock, counts));
        // From now on its releases only judge its own accesses.
        for (_, releases) in variables.releases.get_mut(&self.cluster).into_iter().flatten() {
            variables.bytes -= releases.bytes();
            for (_, clock) in &mut releases.0 {
                *clock = self.timelines.without_variables(clock);
            }
            variables.bytes += releases.bytes();
        }
    }

    /// A relaxed access acquires and releases too, since it does beside a fence. But a relaxed write
    /// that changes nothing cannot be observed, and many at once with no fence before are just data.
    pub(super) fn synchronize_clusters(&mut self, warp: u32, ordering: Ordering, observes: bool) {
        let Some(launch) = &mut self.launch else { return };
        let OrderedAccesses { read, written, has_fenced } = &mut self.ordered_accesses;
        let (cluster, clock) = (self.cluster, &mut self.warps[warp as usize].agent.clock);
        if observes && !read.is_empty() {
            let variables = &launch.variables;
            let named = read.iter().filter_map(|word| variables.of_word.get(word).copied());
            for variable in named.chain([COMMON]) {
                variables.acquire(cluster, variable, clock, &mut self.timelines);
            }
        }
        let is_relaxed = matches!(ordering, Ordering::Relaxed | Ordering::Acquire);
        let is_one_word = written.iter().all(|write| write.0 == written[0].0);
        written.retain(|&(_, effect)| effect == Effect::Write || !is_relaxed);
        if !is_relaxed || is_one_word {
            written.dedup_by_key(|write| write.0);
            for &(word, _) in written.iter() {
                let variable = launch.variables.variable_for_release(cluster, word);
                launch.variables.release(cluster, variable, clock, &self.timelines);
                launch.excuse_signal(cluster, own(warp, Own::Generic), word.0);
            }
        } else if *has_fenced && !written.is_empty() {
            launch.variables.release(cluster, COMMON, clock, &self.timelines);
        }
        read.clear();
        written.clear();
        self.has_released = true;
    }
}
