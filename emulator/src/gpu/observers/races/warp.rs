//! What the lanes of one warp know. They share a timeline, and mostly all that they know.

use super::causality::{Causality, Node, Release, Snapshot, SnapshotId};
use super::copies::Copies;
use super::knowledge::{Knowledge, Passage};
use super::lanes::{ALL, ByLanes};
use super::timelines::Own;
use crate::check::{Clock, Epoch};

pub struct Threads {
    cluster: u32,
    pub number: u32,
    /// The lanes that have not exited, as of its latest instruction.
    pub live: u32,
    /// What all of those know.
    common: Knowledge,
    /// What some know besides.
    private: ByLanes<Knowledge>,
    /// The lanes that have loaded or stored since all last met, and those that have stored.
    unmet: u32,
    unmet_writers: u32,
    pub copies: Copies,
    /// What the latest named barrier that it has waited at has released.
    last_barrier: Clock,
    /// Of `common`, until that changes.
    snapshot: Option<SnapshotId>,
}

/// What some lanes would have released at an earlier point.
#[derive(Clone)]
pub struct Past {
    knows: Knowledge,
    time: u32,
    unmet: u32,
    snapshot: Option<SnapshotId>,
    /// The latest release that was made of it, and its lanes.
    last: (u32, Node),
}

/// An epoch of some cluster's, in which an access to shared memory, or to another, has ended.
#[derive(Clone, Copy)]
pub struct Earlier {
    pub cluster: u32,
    pub epoch: Epoch,
    pub is_shared: bool,
}

/// Lanes stand for their whole warp if no other has an access that they have not been told of.
fn on_behalf(lanes: u32, unmet: u32) -> u32 {
    if unmet & !lanes == 0 { ALL } else { lanes }
}

impl Threads {
    pub fn new(cluster: u32, number: u32, timelines: u32) -> Threads {
        let mut common = Knowledge::default();
        common.clock = Clock::with_capacity(timelines as usize);
        common.clock.include(Own::Issued.at(number, 1));
        Threads::knowing(cluster, number, common)
    }

    pub fn knowing(cluster: u32, number: u32, common: Knowledge) -> Threads {
        let (private, copies) = Default::default();
        let (live, unmet, unmet_writers) = (ALL, 0, 0);
        Threads {
            cluster,
            number,
            live,
            common,
            private,
            unmet,
            unmet_writers,
            copies,
            last_barrier: Clock::default(),
            snapshot: None,
        }
    }

    #[inline]
    pub fn now(&self) -> Epoch {
        let timeline = Own::Issued.at(self.number, 0).timeline;
        Epoch { timeline, time: self.common.clock.get(timeline as usize) }
    }

    /// Opens its next epoch, which no earlier release covers.
    #[inline]
    pub fn tick(&mut self) {
        self.common.clock.include(self.now().next());
    }

    #[inline]
    pub fn note_access(&mut self, lanes: u32, writes: bool) {
        self.unmet |= lanes;
        self.unmet_writers |= if writes { lanes } else { 0 };
    }

    #[inline]
    pub fn common(&self) -> &Knowledge {
        &self.common
    }

    #[inline]
    pub fn is_divided(&self) -> bool {
        !self.private.is_empty()
    }

    /// How many clocks it has.
    pub fn size(&self) -> usize {
        2 + self.private.len()
    }

    /// What every one of `lanes` knows.
    #[inline]
    pub fn known_to_all(&self, lanes: u32) -> impl Iterator<Item = &Knowledge> + Clone {
        [&self.common].into_iter().chain(self.private.of_all(lanes))
    }

    /// What any of `lanes` knows.
    #[inline]
    pub fn known_to_any(&self, lanes: u32) -> impl Iterator<Item = &Knowledge> {
        [&self.common].into_iter().chain(self.private.among(lanes).map(|group| group.1))
    }

    /// The lanes for which an earlier access happens before every one of `lanes`. The search
    /// ends once it has those that are `wanted`, or any at all if none is.
    #[inline]
    pub fn lanes_before(
        &self,
        lanes: u32,
        Earlier { cluster, epoch, is_shared }: Earlier,
        wanted: u32,
        causality: &mut Causality,
    ) -> u32 {
        let (known, mut found) = (self.known_to_all(lanes), 0);
        if cluster == self.cluster {
            found = known.clone().fold(0, |found, it| found | it.lanes_before_in(epoch, is_shared));
            if found != ALL && lanes.is_power_of_two() && self.knows_own(lanes, epoch) {
                let is_generic = Own::Generic.warp_of(epoch.timeline).is_some();
                found |= if is_generic { on_behalf(lanes, self.unmet) } else { lanes };
            }
        }
        for node in known.map(|it| it.node).filter(|&node| node != Node::NONE) {
            let is_enough = move |more: u32| more | found != 0 && wanted & !(more | found) == 0;
            if !is_enough(0) {
                found |= causality.ask(
                    node,
                    cluster,
                    |it| it.lanes_before_in(epoch, is_shared),
                    is_enough,
                );
            }
        }
        found
    }

    /// Whether `epoch` is on a timeline of which each lane knows its own part.
    #[inline]
    pub fn is_by_lane(&self, epoch: Epoch) -> bool {
        [Own::Generic, Own::Copied].iter().any(|own| epoch == own.at(self.number, epoch.time))
    }

    /// Whether each of `lanes` has its own accesses of `epoch` behind it, by program order or a wait.
    #[inline]
    pub fn knows_own(&self, lanes: u32, epoch: Epoch) -> bool {
        epoch == Own::Generic.at(self.number, epoch.time)
            || (epoch == Own::Copied.at(self.number, epoch.time)
                && self.copies.have_awaited(lanes, epoch.time))
    }

    /// Whether any of its lanes knows that an epoch of its cluster has been executed.
    pub fn has_executed(&self, epoch: Epoch, causality: &mut Causality) -> bool {
        self.known_to_any(ALL).any(|known| known.has_executed(epoch))
            || self
                .known_to_any(ALL)
                .any(|known| causality.has_executed(known, self.cluster, epoch))
    }

    /// Adds all that `lanes` have done or acquired to what a barrier carries.
    #[inline]
    pub fn release(&self, lanes: u32, into: &mut Knowledge, causality: &mut Causality) {
        self.known_to_any(lanes).for_each(|known| into.join(known, causality));
        self.own(lanes, |own, time, lanes| into.include(own.at(self.number, time), lanes));
    }

    pub fn release_relaxed(&self, into: &mut Knowledge, causality: &mut Causality) {
        self.known_to_any(ALL).for_each(|known| into.join_relaxed(known, causality));
    }

    /// A release by `lanes` into a word of memory.
    pub fn release_node(&mut self, lanes: u32, causality: &mut Causality) -> Node {
        let is_plain = self.private.among(lanes).all(|group| group.1.is_only_node());
        if !is_plain || self.copies.has_news() {
            return self.past(lanes, causality).release_node(self, lanes, causality);
        }
        let (cluster, warp) = (self.cluster, self.number);
        let snapshot = *self.snapshot.get_or_insert_with(|| {
            causality.snapshot(Snapshot { cluster, warp, knows: self.common.clone() })
        });
        let nodes = self.private.among(lanes).map(|group| group.1.node);
        let knows = nodes.fold(Node::NONE, |all, node| causality.join(all, node));
        let (lanes, time) = (on_behalf(lanes, self.unmet), self.now().time);
        causality.release(Release { snapshot, lanes, time, knows })
    }

    /// What `lanes` would release now, for later.
    pub fn past(&self, lanes: u32, causality: &mut Causality) -> Past {
        let mut knows = Knowledge::default();
        self.known_to_any(lanes).for_each(|known| knows.join(known, causality));
        self.copies
            .awaited(lanes, |time, lanes| knows.include(Own::Copied.at(self.number, time), lanes));
        let (time, unmet) = (self.now().time, self.unmet);
        Past { knows, time, unmet, snapshot: None, last: (0, Node::NONE) }
    }

    /// The groups into which `lanes` fall by what they know.
    pub fn groups(&self, lanes: u32) -> impl Iterator<Item = u32> {
        let rest = self.private.among(lanes).fold(lanes, |rest, group| rest & !group.0);
        self.private.among(lanes).map(|group| group.0).chain((rest != 0).then_some(rest))
    }

    /// Lets `learn` add to what `lanes` know.
    #[inline]
    pub fn learn(&mut self, lanes: u32, mut learn: impl FnMut(&mut Knowledge)) {
        if self.live & !lanes == 0 {
            self.snapshot = None;
            learn(&mut self.common);
        } else {
            self.private.split(lanes).for_each(learn);
        }
    }

    #[inline]
    pub fn acquire(&mut self, lanes: u32, released: &Knowledge, causality: &mut Causality) {
        self.learn(lanes, |known| known.join(released, causality));
    }

    #[inline]
    pub fn pass_barrier(&mut self, released: &Knowledge, causality: &mut Causality) {
        self.acquire(ALL, released, causality);
        self.last_barrier.clear();
        self.last_barrier.join(&released.clock);
    }

    /// What that has released, and the time of its own arrival there.
    #[inline]
    pub fn last_barrier(&self) -> (&Clock, u32) {
        (&self.last_barrier, self.last_barrier.get(self.now().timeline as usize))
    }

    pub fn acquire_node(&mut self, lanes: u32, node: Node, causality: &mut Causality) {
        if node != Node::NONE && node != self.common.node {
            self.learn(lanes, |known| known.node = causality.join(known.node, node));
        }
    }

    /// `lanes` synchronise with each other, as at a `bar.warp.sync`. Returns whether there was
    /// anything to tell.
    #[inline]
    pub fn meet(&mut self, lanes: u32, causality: &mut Causality) -> bool {
        let has_news = self.unmet & lanes != 0 || self.is_divided() || self.copies.has_news();
        if has_news {
            self.exchange(lanes, causality);
        }
        has_news
    }

    fn exchange(&mut self, lanes: u32, causality: &mut Causality) {
        let is_whole = self.live & !lanes == 0;
        if is_whole {
            // A lane that has exited has its loads behind it, but takes no part with its stores.
            self.unmet &= self.live | self.unmet_writers;
        }
        let now = self.now();
        let mut shared =
            if is_whole { std::mem::take(&mut self.common) } else { Knowledge::default() };
        self.private.among(lanes).for_each(|group| shared.join(group.1, causality));
        shared.include(Own::Generic.at(self.number, now.time), on_behalf(lanes, self.unmet));
        self.copies
            .awaited(lanes, |time, lanes| shared.include(Own::Copied.at(self.number, time), lanes));
        if is_whole {
            self.private.among(!lanes).for_each(|group| shared.join_relaxed(group.1, causality));
            self.private.remove(ALL);
            (self.common, self.snapshot) = (shared, None);
            self.unmet &= !self.live;
            self.unmet_writers &= !self.live;
            self.copies.share();
        } else {
            self.private.set(lanes, shared);
        }
        self.tick();
    }

    /// A proxy fence by `lanes` covers their own accesses, and all that happens before them.
    pub fn fence(&mut self, lanes: u32, passage: Passage, warps: u32, causality: &mut Causality) {
        let mut own = Knowledge::default();
        self.own(lanes, |covered, time, lanes| {
            for (_, fenced) in passage.fences().filter(|fence| fence.0 == covered) {
                own.include(fenced.at(self.number, time), lanes);
            }
        });
        let fence = |known: &mut Knowledge, causality: &mut Causality| {
            known.join_clocks(&own);
            known.fence_clocks(passage, warps);
            known.node = causality.through(known.node, passage);
        };
        if self.live & !lanes == 0 {
            self.snapshot = None;
            let all = [&mut self.common].into_iter().chain(self.private.values_mut());
            all.for_each(|known| fence(known, causality));
        } else {
            for known in self.private.split(lanes) {
                known.join(&self.common, causality);
                fence(known, causality);
            }
        }
    }

    /// Gives `visit` each timeline on which `lanes` have accesses behind them, with a time and the
    /// lanes for which it holds.
    #[inline]
    fn own(&self, lanes: u32, mut visit: impl FnMut(Own, u32, u32)) {
        visit(Own::Generic, self.now().time, on_behalf(lanes, self.unmet));
        self.copies.awaited(lanes, |time, lanes| visit(Own::Copied, time, lanes));
    }
}

impl Past {
    pub fn is_of_several_lanes(&self) -> bool {
        self.unmet.count_ones() > 1
    }

    /// For a fence that orders shared memory only.
    pub fn restricted(mut self, warp: u32) -> Past {
        self.knows.clock.include(Own::Generic.at(warp, self.time));
        Past { knows: self.knows.restricted(), time: 0, ..self }
    }

    /// `lanes` are among those that it was made for.
    pub fn release(&self, warp: u32, lanes: u32, into: &mut Knowledge, causality: &mut Causality) {
        into.join(&self.knows, causality);
        into.include(Own::Generic.at(warp, self.time), on_behalf(lanes, self.unmet));
    }

    pub fn release_node(&mut self, warp: &Threads, lanes: u32, causality: &mut Causality) -> Node {
        let lanes = on_behalf(lanes, self.unmet);
        if self.last.0 != lanes {
            let (cluster, warp) = (warp.cluster, warp.number);
            let snapshot = *self.snapshot.get_or_insert_with(|| {
                causality.snapshot(Snapshot { cluster, warp, knows: self.knows.clone() })
            });
            let release = Release { snapshot, lanes, time: self.time, knows: Node::NONE };
            self.last = (lanes, causality.release(release));
        }
        self.last.1
    }
}
