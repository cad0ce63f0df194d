//! Judges one execution by chapter 8 of the PTX manual, whose sections the comments cite.
//!
//! All accesses are generic and overlap completely or not at all. An arrival is modelled as a strong
//! write to its barrier, and a wait as a strong read that reads from every arrival of its phase.

use super::program::{Access, Barrier, Operation, Phase, Place, Semantics, Word};

pub const MOST_EVENTS: usize = u128::BITS as usize;

#[derive(Clone, Copy, Debug)]
pub struct Event {
    pub place: Place,
    /// Never a `Sync`, which is two events.
    pub operation: Operation,
    pub semantics: Semantics,
    /// The latest write to the word before this access, unless that is the initial one.
    pub source: Option<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Judgement {
    RaceFree,
    Racy,
    /// No data race, but an arrival and a wait on one mbarrier are not morally strong.
    Doubtful,
}

#[derive(PartialEq)]
enum Location {
    Word(Word),
    Barrier(Barrier),
}

impl Event {
    fn location(&self) -> Option<Location> {
        match self.operation {
            Operation::Memory(_, word) => Some(Location::Word(word)),
            Operation::Fence => None,
            Operation::Arrive(Phase(on, _))
            | Operation::Wait(Phase(on, _))
            | Operation::Sync(Phase(on, _)) => Some(Location::Barrier(on)),
        }
    }

    pub fn writes(&self) -> bool {
        match self.operation {
            Operation::Memory(access, _) => !matches!(access, Access::Load | Access::Poll(_)),
            operation => matches!(operation, Operation::Arrive(_)),
        }
    }

    fn is_strong(&self) -> bool {
        self.semantics.scope().is_some()
    }

    /// 8.7.
    fn is_morally_strong_with(&self, other: &Event) -> bool {
        let needed = Some(self.place.scope_with(other.place));
        self.place == other.place
            || (self.semantics.scope() >= needed && other.semantics.scope() >= needed)
    }

    /// 8.7.1.
    fn conflicts_with(&self, other: &Event) -> bool {
        matches!(self.operation, Operation::Memory(..))
            && self.location() == other.location()
            && (self.writes() || other.writes())
    }

    /// Whether this can be the other end of a release or an acquire pattern that has `access` (8.8).
    fn forms_pattern_with(&self, access: &Event) -> bool {
        self.place == access.place
            && access.is_strong()
            && (self.operation == Operation::Fence || self.location() == access.location())
    }
}

/// For each event, the set of those that it precedes.
#[derive(Clone)]
struct Relation(Vec<u128>);

impl Relation {
    fn empty(events: usize) -> Relation {
        Relation(vec![0; events])
    }

    fn has(&self, from: usize, to: usize) -> bool {
        self.0[from] >> to & 1 == 1
    }

    fn add(&mut self, from: usize, to: usize) {
        self.0[from] |= 1 << to;
    }

    fn after(&self, from: usize) -> impl Iterator<Item = usize> + use<> {
        let rest = |set: &u128| Some(set & (set - 1)).filter(|&set| set != 0);
        let sets = std::iter::successors(Some(self.0[from]).filter(|&set| set != 0), rest);
        sets.map(|set| set.trailing_zeros() as usize)
    }

    fn transitive(mut self) -> Relation {
        for middle in (0..self.0.len()).rev() {
            let (bit, onward) = (1 << middle, self.0[middle]);
            for set in &mut self.0 {
                if *set & bit != 0 {
                    *set |= onward;
                }
            }
        }
        self
    }
}

/// The events in the order of an interleaving, which also gives the coherence order.
pub struct Execution<'a>(pub &'a [Event]);

impl Execution<'_> {
    /// One judgement for each Fence-SC order that the axioms allow with this reads-from.
    pub fn judgements(&self) -> Vec<Judgement> {
        let events = self.0;
        let (reads_from, conflicts) = (self.reads_from(), self.conflicts());
        let observation = self.observation_order(&reads_from);
        let fixed = self.program_order_and_synchronization(&observation, None);
        let is_doubtful = |&(write, read): &(usize, usize)| {
            matches!(events[read].operation, Operation::Wait(_))
                && !events[write].is_morally_strong_with(&events[read])
        };
        let without_race = match reads_from.iter().any(is_doubtful) {
            true => Judgement::Doubtful,
            false => Judgement::RaceFree,
        };
        let judge = |fences: Vec<usize>| {
            let base = self.base_causality_order(fixed.clone(), &fences);
            let causality = causality_order(&base, &observation);
            // Fence-SC (8.10.2), then Coherence and Causality (8.10.1, 8.10.6).
            let is_allowed = fences.iter().all(|&fence| !base.has(fence, fence))
                && conflicts.iter().all(|&(first, second)| !causality.has(second, first));
            // An acquire that only its own value orders could also have read an older one. No
            // interleaving shows that execution, which is a race.
            let rests_on_own_value = |first: usize, second: usize| {
                let fixed = self.program_order_and_synchronization(&observation, Some(second));
                let base = self.base_causality_order(fixed, &fences);
                !causality_order(&base, &observation).has(first, second)
            };
            let is_race = |&(first, second): &(usize, usize)| {
                !events[first].is_morally_strong_with(&events[second])
                    && (!causality.has(first, second)
                        || events[second].semantics.acquires() && rests_on_own_value(first, second))
            };
            let has_race = conflicts.iter().any(is_race);
            is_allowed.then_some(if has_race { Judgement::Racy } else { without_race })
        };
        let is_sc = |&at: &usize| matches!(events[at].semantics, Semantics::Sc(_));
        let fences = Vec::from_iter((0..events.len()).filter(is_sc));
        permutations(&fences).into_iter().filter_map(judge).collect()
    }

    /// Each pair has the earlier event first.
    fn conflicts(&self) -> Vec<(usize, usize)> {
        let is_access = |&at: &usize| matches!(self.0[at].operation, Operation::Memory(..));
        let accesses = Vec::from_iter((0..self.0.len()).filter(is_access));
        pairs(&accesses).filter(|&(a, b)| self.0[a].conflicts_with(&self.0[b])).collect()
    }

    /// Pairs of a write and a read, in the order of the reads.
    fn reads_from(&self) -> Vec<(usize, usize)> {
        let mut pairs = Vec::new();
        for (read, event) in self.0.iter().enumerate() {
            match event.operation {
                Operation::Memory(Access::Store(_), _) => {}
                Operation::Wait(phase) => {
                    let arrives = |&at: &usize| self.0[at].operation == Operation::Arrive(phase);
                    pairs.extend((0..read).filter(arrives).map(|write| (write, read)));
                }
                _ => pairs.extend(event.source.map(|write| (write, read))),
            }
        }
        pairs
    }

    /// 8.9.2. Only an atomic is both a read and a write, so every chain leads through atomics.
    fn observation_order(&self, reads_from: &[(usize, usize)]) -> Relation {
        let mut order = Relation::empty(self.0.len());
        for &(write, read) in reads_from {
            if self.0[write].is_morally_strong_with(&self.0[read]) {
                order.add(write, read);
            }
        }
        order.transitive()
    }

    /// The first operations of the release patterns that end in `write` (8.8).
    fn release_patterns(&self, write: usize) -> impl Iterator<Item = usize> {
        (0..=write).filter(move |&first| {
            self.0[first].semantics.releases() && self.0[first].forms_pattern_with(&self.0[write])
        })
    }

    /// The last operations of the acquire patterns that start with `read` (8.8, 8.11.1).
    fn acquire_patterns(&self, read: usize) -> impl Iterator<Item = usize> {
        let is_red = matches!(self.0[read].operation, Operation::Memory(Access::Red(_), _));
        (read..self.0.len()).filter(move |&last| {
            let event = &self.0[last];
            !is_red && event.semantics.acquires() && event.forms_pattern_with(&self.0[read])
        })
    }

    /// Program order (8.9.1), and synchronizes-with (8.9.4) but for `fence.sc` and through `unread`.
    fn program_order_and_synchronization(
        &self,
        observation: &Relation,
        unread: Option<usize>,
    ) -> Relation {
        let events = self.0;
        let mut order = Relation::empty(events.len());
        for (at, event) in events.iter().enumerate() {
            if let Some(before) = events[..at].iter().rposition(|it| it.place == event.place) {
                order.add(before, at);
            }
            for read in observation.after(at).filter(|&read| Some(read) != unread) {
                for first in self.release_patterns(at) {
                    for last in self.acquire_patterns(read) {
                        if events[first].is_morally_strong_with(&events[last]) {
                            order.add(first, last);
                        }
                    }
                }
            }
        }
        order
    }

    /// 8.9.5, where the morally strong pairs of `fences` are in Fence-SC order (8.9.3).
    fn base_causality_order(&self, mut order: Relation, fences: &[usize]) -> Relation {
        for (first, second) in pairs(fences) {
            if self.0[first].is_morally_strong_with(&self.0[second]) {
                order.add(first, second);
            }
        }
        order.transitive()
    }
}

/// 8.9.5.
fn causality_order(base: &Relation, observation: &Relation) -> Relation {
    let row = |from| observation.after(from).fold(base.0[from], |set, read| set | base.0[read]);
    Relation((0..base.0.len()).map(row).collect())
}

fn pairs(items: &[usize]) -> impl Iterator<Item = (usize, usize)> {
    (0..items.len()).flat_map(move |at| items[..at].iter().map(move |&first| (first, items[at])))
}

fn permutations(items: &[usize]) -> Vec<Vec<usize>> {
    let Some((&first, rest)) = items.split_first() else { return vec![vec![]] };
    let insertions = |others: Vec<usize>| {
        (0..=others.len()).map(move |at| [&others[..at], &[first], &others[at..]].concat())
    };
    permutations(rest).into_iter().flat_map(insertions).collect()
}
