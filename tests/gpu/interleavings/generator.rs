//! Draws programs in which threads hand a word on, each to the next, by a correct pattern. Most then
//! have one ingredient weakened, so that the verdict hangs on it.

use super::program::Access::*;
use super::program::Operation::*;
use super::program::Semantics::*;
use super::program::{
    Access, Barrier, Operation, Phase, Place, Program, Scope, Semantics, Step, Word,
};

const SCOPES: [Scope; 4] = [Scope::Cta, Scope::Cluster, Scope::Gpu, Scope::Sys];
/// The reference tries all their orders.
const MOST_SC_FENCES: usize = 3;

#[derive(Default)]
struct Generator {
    random: u64,
    places: Vec<Place>,
    /// The earlier phases of barriers. They come first, and are never weakened.
    prelude: Vec<Step>,
    steps: Vec<Step>,
    /// The last number that was given to a word, a barrier or a stored value.
    words: usize,
    barriers: usize,
    values: u32,
    sc_fences: usize,
}

pub fn program(seed: u64) -> Program {
    let mut generator = Generator { random: seed, ..Generator::default() };
    generator.place_threads();
    let data = generator.hand_on();
    if !generator.one_in(4) {
        generator.weaken(data);
    }
    if generator.one_in(4) {
        generator.add_noise(data);
    }
    let Generator { places, prelude, steps, .. } = generator;
    Program { places, steps: [prelude, steps].concat() }
}

impl Generator {
    /// SplitMix64.
    fn below(&mut self, limit: usize) -> usize {
        self.random = self.random.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.random ^ self.random >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        ((mixed ^ mixed >> 31) % limit as u64) as usize
    }

    fn one_in(&mut self, odds: usize) -> bool {
        self.below(odds) == 0
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    fn place_threads(&mut self) {
        let count = 2 + self.below(3);
        self.places.push(Place::default());
        while self.places.len() < count {
            let mut place = self.pick(&self.places.clone());
            match self.below(4) {
                0 => place.lane = self.pick(&[0, 1, 17, 31]),
                1 => place.warp = self.pick(&[0, 1, 2, 4]),
                2 => place.block = self.pick(&[0, 1, 2]),
                _ => place.cluster = self.pick(&[0, 1, 2]),
            }
            if !self.places.contains(&place) {
                let at = self.below(self.places.len() + 1);
                self.places.insert(at, place);
            }
        }
    }

    fn threads(&self, test: impl Fn(usize, Place) -> bool) -> Vec<usize> {
        (0..self.places.len()).filter(|&thread| test(thread, self.places[thread])).collect()
    }

    fn needed(&self, threads: &[usize]) -> Scope {
        let with_first = |&thread: &usize| self.places[threads[0]].scope_with(self.places[thread]);
        threads.iter().map(with_first).fold(Scope::Cta, |a, b| if a < b { b } else { a })
    }

    /// Mostly the narrowest that will do.
    fn scope(&mut self, least: Scope, most: Scope) -> Scope {
        if self.one_in(3) { self.pick(&SCOPES[least as usize..=most as usize]) } else { least }
    }

    /// A new word that all of `threads` can reach.
    fn word(&mut self, threads: &[usize]) -> Word {
        self.words += 1;
        match self.needed(threads) <= Scope::Cluster && self.one_in(2) {
            true => Word::Shared { index: self.words, home: self.pick(threads) },
            false => Word::Global(self.words),
        }
    }

    fn can_reach(&self, thread: usize, word: Word) -> bool {
        !matches!(word, Word::Shared { home, .. } if self.needed(&[thread, home]) > Scope::Cluster)
    }

    fn value(&mut self) -> u32 {
        self.values += 1;
        self.values
    }

    fn push(&mut self, thread: usize, operation: Operation, semantics: Semantics) {
        self.steps.push(Step::new(thread, operation, semantics));
    }

    /// Returns the word that is handed on.
    fn hand_on(&mut self) -> Word {
        let mut holders = vec![0];
        for _ in 0..self.pick(&[1, 1, 2, 2, 3]) {
            let last = holders[holders.len() - 1];
            let next = (last + 1) % self.places.len();
            let any = self.pick(&self.threads(|thread, _| thread != last));
            holders.push(self.pick(&[next, next, any]));
        }
        let (first, last) = (holders[0], holders[holders.len() - 1]);
        let data = self.word(&[first, last]);
        let (first_writes, last_writes) = self.pick(&[(true, false), (false, true), (true, true)]);
        self.touch(first, data, first_writes);
        for (at, pair) in holders.windows(2).enumerate() {
            if at > 0 && self.can_reach(pair[0], data) && (first == last || self.one_in(3)) {
                let writes = self.one_in(2);
                self.touch(pair[0], data, writes);
            }
            self.link(pair[0], pair[1]);
        }
        self.touch(last, data, last_writes);
        data
    }

    fn touch(&mut self, thread: usize, word: Word, writes: bool) {
        let (value, scope) = (self.value(), self.pick(&SCOPES));
        let plain = if writes { Store(value) } else { Load };
        let (access, semantics) = match self.below(12) {
            0 => (plain, Volatile),
            1 => (plain, Relaxed(scope)),
            2 if writes => (self.pick(&[Atom(value), Red(value)]), Relaxed(scope)),
            _ => (plain, Weak),
        };
        self.push(thread, Memory(access, word), semantics);
    }

    /// Orders what `from` has done before what `to` will do.
    fn link(&mut self, from: usize, to: usize) {
        let needed = self.needed(&[from, to]);
        match self.below(9) {
            0 | 1 if self.places[from].shares_warp_with(self.places[to]) => {
                self.warp_barrier(from, to)
            }
            2 | 3 if needed == Scope::Cta => self.named_barrier(from, to),
            4 | 5 if needed <= Scope::Cluster => self.mbarrier(from, to),
            6 if needed <= Scope::Cluster => self.cluster_barrier(from),
            _ if self.one_in(4) => self.release_sequence(from, to),
            _ => self.flag(from, to),
        }
    }

    fn fence(&mut self, thread: usize, one_way: fn(Scope) -> Semantics, needed: Scope) {
        let scope = self.scope(needed, Scope::Sys);
        let sc = if self.sc_fences < MOST_SC_FENCES { Sc(scope) } else { AcqRel(scope) };
        let semantics = self.pick(&[one_way(scope), AcqRel(scope), sc]);
        self.sc_fences += usize::from(semantics == Sc(scope));
        self.push(thread, Fence, semantics);
    }

    fn relaxed(&mut self, thread: usize, access: Access, word: Word, needed: Scope) {
        let is_volatile = matches!(access, Load | Store(_) | Poll(_)) && self.one_in(4);
        let semantics =
            if is_volatile { Volatile } else { Relaxed(self.scope(needed, Scope::Sys)) };
        self.push(thread, Memory(access, word), semantics);
    }

    fn write(&mut self) -> Access {
        let value = self.value();
        self.pick(&[Store(value), Store(value), Atom(value), Red(value)])
    }

    /// One of the three release patterns (8.8).
    fn release(&mut self, thread: usize, flag: Word, needed: Scope) {
        let (write, scope) = (self.write(), self.scope(needed, Scope::Sys));
        if self.one_in(3) {
            self.fence(thread, Release, needed);
            return self.relaxed(thread, write, flag, needed);
        }
        let is_both = matches!(write, Atom(_)) && self.one_in(2);
        self.push(
            thread,
            Memory(write, flag),
            if is_both { AcqRel(scope) } else { Release(scope) },
        );
        if self.one_in(5) {
            let write = self.write();
            self.relaxed(thread, write, flag, needed);
        }
    }

    /// One of the three acquire patterns (8.8).
    fn acquire(&mut self, thread: usize, read: Access, flag: Word, needed: Scope) {
        let scope = self.scope(needed, Scope::Sys);
        match self.below(6) {
            0 | 1 => {
                self.relaxed(thread, read, flag, needed);
                self.fence(thread, Acquire, needed);
            }
            2 => {
                self.relaxed(thread, read, flag, needed);
                self.push(thread, Memory(Load, flag), Acquire(scope));
            }
            3 if matches!(read, Atom(_) | AtomicPoll(_)) => {
                self.push(thread, Memory(read, flag), AcqRel(scope));
            }
            _ => self.push(thread, Memory(read, flag), Acquire(scope)),
        }
    }

    fn flag(&mut self, from: usize, to: usize) {
        let (flag, needed) = (self.word(&[from, to]), self.needed(&[from, to]));
        self.release(from, flag, needed);
        let poll = self.pick(&[Poll(self.values), Poll(self.values), AtomicPoll(self.values)]);
        self.acquire(to, poll, flag, needed);
        // Observation alone orders a later access to the flag after the write (8.9.5).
        if self.one_in(8) {
            let writes = self.one_in(2);
            self.touch(to, flag, writes);
        }
    }

    /// An atomic of any thread comes between the release and the acquire. A second, relaxed flag
    /// holds the reader back until then.
    fn release_sequence(&mut self, from: usize, to: usize) {
        let relay = self.pick(&self.threads(|thread, _| thread != to));
        let all = [from, relay, to];
        let (flag, gate, needed) = (self.word(&all), self.word(&all), self.needed(&all));
        self.release(from, flag, needed);
        if relay != from {
            self.relaxed(relay, Poll(self.values), flag, needed);
        }
        let [passed, opened, last] = [(); 3].map(|()| self.value());
        let atomic = self.pick(&[Atom(passed), Red(passed)]);
        self.relaxed(relay, atomic, flag, needed);
        self.relaxed(relay, Store(opened), gate, needed);
        self.relaxed(to, Poll(opened), gate, needed);
        if self.one_in(6) {
            // It only looks like an acquire pattern (8.11.1).
            self.relaxed(to, Red(last), flag, needed);
            return self.fence(to, Acquire, needed);
        }
        let read = self.pick(&[Load, Atom(last)]);
        self.acquire(to, read, flag, needed);
    }

    fn barrier(&mut self) -> usize {
        self.barriers += 1;
        self.barriers
    }

    fn warp_barrier(&mut self, from: usize, to: usize) {
        let operation = Sync(Phase(Barrier::Warp(self.barrier()), 0));
        let (place, is_whole) = (self.places[from], self.one_in(2));
        let mates = self.threads(|_, it| it.shares_warp_with(place));
        let threads = if is_whole { mates } else { vec![from, to] };
        self.steps.push(Step { threads, operation, semantics: AcqRel(Scope::Cta) });
    }

    /// Warps take part whole.
    fn named_barrier(&mut self, from: usize, to: usize) {
        let (barrier, phase) = (Barrier::Named(self.barrier()), self.below(3));
        let [from, to] = [from, to].map(|thread| self.places[thread]);
        let senders = self.threads(|_, it| it.shares_warp_with(from) && !it.shares_warp_with(to));
        let receivers = self.threads(|_, it| it.shares_warp_with(to));
        let both = [&senders[..], &receivers].concat();
        let sync = |threads, phase| Step {
            threads,
            operation: Sync(Phase(barrier, phase)),
            semantics: AcqRel(Scope::Cta),
        };
        self.prelude.extend((0..phase).map(|earlier| sync(both.clone(), earlier)));
        if senders.is_empty() || self.one_in(2) {
            return self.steps.push(sync(both, phase));
        }
        let operation = Arrive(Phase(barrier, phase));
        self.steps.push(Step { threads: senders, operation, semantics: Release(Scope::Cta) });
        self.steps.push(sync(receivers, phase));
    }

    /// The waiter answers each earlier phase on a second mbarrier, so that none can be overtaken.
    fn mbarrier(&mut self, from: usize, to: usize) {
        let cluster = self.places[to].cluster;
        let other = self.pick(&self.threads(|_, it| it.cluster == cluster));
        let senders = if other == from || self.one_in(2) { vec![from] } else { vec![other, from] };
        let needed = self.needed(&[&senders[..], &[to]].concat());
        let full = Barrier::Memory { index: self.barrier(), home: to };
        let answer = |&home: &usize| (home, Barrier::Memory { index: self.barrier(), home });
        let empties = Vec::from_iter(senders.iter().map(answer));
        let phase = Phase(full, self.below(3));
        for earlier in 0..phase.1 {
            let arrive =
                |thread, on| Step::new(thread, Arrive(Phase(on, earlier)), Release(needed));
            let wait = |thread, on| Step::new(thread, Wait(Phase(on, earlier)), Acquire(needed));
            self.prelude.extend(senders.iter().map(|&sender| arrive(sender, full)));
            self.prelude.push(wait(to, full));
            for &(sender, empty) in &empties {
                self.prelude.extend([arrive(to, empty), wait(sender, empty)]);
            }
        }
        for sender in senders {
            let (scope, has_fence) = (self.scope(needed, Scope::Cluster), self.one_in(3));
            if has_fence {
                self.fence(sender, Release, needed);
            }
            self.push(
                sender,
                Arrive(phase),
                if has_fence { Relaxed(scope) } else { Release(scope) },
            );
        }
        let (scope, has_fence) = (self.scope(needed, Scope::Cluster), self.one_in(3));
        self.push(to, Wait(phase), if has_fence { Relaxed(scope) } else { Acquire(scope) });
        if has_fence {
            self.fence(to, Acquire, needed);
        }
    }

    fn cluster_barrier(&mut self, from: usize) {
        let cluster = self.places[from].cluster;
        let threads = self.threads(|_, it| it.cluster == cluster);
        let phase = Phase(Barrier::Cluster(cluster), self.barrier());
        let has_fence = self.one_in(2);
        if has_fence {
            self.fence(from, Release, Scope::Cluster);
        }
        let semantics = if has_fence { Relaxed(Scope::Cluster) } else { Release(Scope::Cluster) };
        self.steps.push(Step { threads: threads.clone(), operation: Arrive(phase), semantics });
        self.steps.push(Step {
            threads,
            operation: Wait(phase),
            semantics: Acquire(Scope::Cluster),
        });
    }

    fn weaken(&mut self, data: Word) {
        let at = self.below(self.steps.len());
        let Step { operation, semantics, .. } = self.steps[at];
        if matches!(operation, Memory(_, word) if word == data) && self.one_in(2) {
            let step = self.steps.remove(at);
            let to = self.below(self.steps.len() + 1);
            return self.steps.insert(to, step);
        }
        let choices = weaker_forms(operation, semantics);
        if choices.is_empty() {
            return self.weaken(data);
        }
        match self.pick(&choices) {
            Some(form) => (self.steps[at].operation, self.steps[at].semantics) = form,
            None => drop(self.steps.remove(at)),
        }
    }

    /// A fence or an access, anywhere.
    fn add_noise(&mut self, data: Word) {
        let (thread, at) = (self.below(self.places.len()), self.below(self.steps.len() + 1));
        if self.can_reach(thread, data) && self.one_in(2) {
            let writes = self.one_in(3);
            self.touch(thread, data, writes);
        } else {
            let (one_way, least) = (self.pick(&[Acquire, Release]), self.pick(&SCOPES));
            self.fence(thread, one_way, least);
        }
        self.steps[at..].rotate_right(1);
    }
}

/// The legal instructions that promise less. `None` is no instruction at all.
fn weaker_forms(operation: Operation, semantics: Semantics) -> Vec<Option<(Operation, Semantics)>> {
    let Some(scope) = semantics.scope() else { return vec![] };
    let narrower =
        (scope > Scope::Cta).then(|| SCOPES[scope as usize - 1]).and_then(
            |scope| match semantics {
                Weak | Volatile => None,
                Relaxed(_) => Some(Relaxed(scope)),
                Acquire(_) => Some(Acquire(scope)),
                Release(_) => Some(Release(scope)),
                AcqRel(_) => Some(AcqRel(scope)),
                Sc(_) => Some(Sc(scope)),
            },
        );
    let relaxed = (semantics.acquires() || semantics.releases()).then_some(Relaxed(scope));
    let with = |all: &[Option<Semantics>]| {
        Vec::from_iter(all.iter().flatten().map(|&weaker| Some((operation, weaker))))
    };
    let instead = |access, word| vec![Some((Memory(access, word), semantics))];
    match operation {
        Fence => {
            let one_way =
                [Acquire(scope), Release(scope)].map(|it| (it != semantics).then_some(it));
            [with(&[narrower, one_way[0], one_way[1]]), vec![None]].concat()
        }
        Memory(Load | Store(_), _) => with(&[narrower, relaxed.or(Some(Weak))]),
        Memory(Atom(value), word) if relaxed.is_none() => {
            [with(&[narrower]), instead(Red(value), word), instead(Store(value), word)].concat()
        }
        Memory(Red(value), word) => {
            [with(&[narrower, relaxed]), instead(Store(value), word)].concat()
        }
        Memory(..) | Arrive(Phase(Barrier::Memory { .. }, _)) => with(&[narrower, relaxed]),
        Wait(Phase(Barrier::Memory { .. }, _)) => [with(&[narrower, relaxed]), vec![None]].concat(),
        Arrive(Phase(Barrier::Cluster(_), _)) => with(&[relaxed]),
        Sync(Phase(Barrier::Warp(_), _)) => vec![None],
        Sync(phase) => vec![Some((Arrive(phase), Release(Scope::Cta)))],
        Arrive(_) | Wait(_) => vec![],
    }
}
