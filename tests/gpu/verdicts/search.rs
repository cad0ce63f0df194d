//! Visits every state that a program can reach.
//!
//! A race is a state in which two accesses to one word could both come next, of which one writes and
//! one is weak. A copy is a process of its own from when it is issued. A program ends if it still can
//! from every state, which is what a fair scheduler makes of a poll.

use std::collections::HashMap;

use super::program::*;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Flaw {
    Race,
    Misuse,
    Hang,
    DifferentBytes,
}

/// What a program leaves in global memory.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Bytes {
    pub words: [u32; WORDS],
    /// The sum of the [`fingerprint`]s of all that was kept.
    pub kept: u64,
}

/// It is 0 for 0, as a slot that nobody wrote is.
pub fn fingerprint(step: usize, thread: usize, value: u32) -> u64 {
    0x9e37_79b9_7f4a_7c15u64
        .wrapping_pow((1 + step * THREADS + thread) as u32)
        .wrapping_mul(value.into())
}

/// Arrays of integers, which are the quickest to hash.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
struct State {
    words: [u32; WORDS],
    kept: u64,
    /// By thread, its next step.
    next: [u8; THREADS],
    registers: [u32; THREADS],
    tries: [u32; THREADS],
    arrival_parities: [u8; THREADS],
    /// By thread, a bit for each step whose copy is not complete.
    in_flight: [u64; THREADS],
    started: Threads,
    exited: Threads,
    /// Those between a poll's failed try and its store.
    retrying: Threads,
    named_arrivals: [u8; NAMED_BARRIERS * THREADS],
    /// 0 for all warps.
    named_counts: [u8; NAMED_BARRIERS * THREADS],
    named_waiters: [Threads; NAMED_BARRIERS * THREADS],
    at_cluster_barrier: Threads,
    past_cluster_barrier: Threads,
    arrivals: [u8; MBARRIERS],
    pending_bytes: [i32; MBARRIERS],
    parities: [u8; MBARRIERS],
}

struct Touch {
    word: usize,
    writes: bool,
    is_weak: bool,
    /// The step and the value of a weak store, and whether it leaves the word as it is.
    store: Option<(u8, u32)>,
    is_silent: bool,
}

impl Touch {
    /// Stores of one value by one step are twins. A read may be ordered after any one of them.
    fn races_with(&self, other: &Touch) -> bool {
        let are_twins = self.store.is_some() && self.store == other.store;
        let changes_nothing = [self, other].iter().all(|it| !it.writes || it.is_silent);
        self.word == other.word
            && (self.is_weak || other.is_weak)
            && !are_twins
            && (!changes_nothing || self.writes && other.writes)
    }
}

struct Search<'a> {
    program: &'a Program,
    resident: u32,
    /// By thread.
    warps: Vec<Threads>,
    blocks: Vec<Threads>,
    clusters: Vec<Threads>,
}

/// The bytes that every interleaving leaves, with up to `resident` clusters that start in any order.
pub fn search(program: &Program, resident: u32) -> Result<Bytes, Flaw> {
    let around = |level| (0..program.places.len()).map(|it| program.around(it, level)).collect();
    let [warps, blocks, clusters] = [Level::Warp, Level::Block, Level::Cluster].map(around);
    let search = Search { program, resident, warps, blocks, clusters };
    let mut start = State::default();
    start.words[0] = INPUT;
    if resident >= program.extent(|it| it.cluster) {
        start.started = program.everyone();
    }
    search.take_private_steps(&mut start);
    let (mut numbers, mut stack) = (HashMap::from([(start, 0)]), vec![(start, 0)]);
    let (mut sources, mut ends, mut result) = (vec![vec![]], vec![], None);
    while let Some((state, number)) = stack.pop() {
        let successors = search.successors(&state)?;
        if successors.is_empty() && state.exited == program.everyone() {
            let global = |word: usize| program.homes[word / 2].map_or(state.words[word], |_| 0);
            let bytes = Bytes { words: std::array::from_fn(global), kept: state.kept };
            if *result.get_or_insert(bytes) != bytes {
                return Err(Flaw::DifferentBytes);
            }
            ends.push(number);
        }
        for mut successor in successors {
            search.take_private_steps(&mut successor);
            let known = *numbers.entry(successor).or_insert_with(|| {
                stack.push((successor, sources.len()));
                sources.push(vec![]);
                sources.len() - 1
            });
            sources[known].push(number);
        }
    }
    let mut can_end = vec![false; sources.len()];
    while let Some(number) = ends.pop() {
        if !std::mem::replace(&mut can_end[number], true) {
            ends.extend(&sources[number]);
        }
    }
    result.filter(|_| !can_end.contains(&false)).ok_or(Flaw::Hang)
}

fn passes(test: Test, value: u32) -> bool {
    match test {
        Test::Is(it) => value == it,
        Test::IsNot(it) => value != it,
        Test::AtLeast(it) => value >= it,
    }
}

fn first(threads: Threads) -> usize {
    threads.trailing_zeros() as usize
}

/// In global memory, it flushes subnormals.
fn float_sum(terms: [u32; 2], is_global: bool) -> u32 {
    let flush = |it: f32| if is_global && it.is_subnormal() { 0f32.copysign(it) } else { it };
    let sum = flush(flush(f32::from_bits(terms[0])) + flush(f32::from_bits(terms[1])));
    if sum.is_nan() { 0x7fff_ffff } else { sum.to_bits() }
}

impl Search<'_> {
    fn operation(&self, state: &State, thread: usize) -> Operation {
        let step = self.program.steps.get(state.next[thread] as usize);
        step.map_or(Operation::Exit, |step| step.operation)
    }

    /// No other thread can tell when these are taken.
    fn take_private_steps(&self, state: &mut State) {
        for thread in 0..self.warps.len() {
            while let Some(step) = self.program.steps.get(state.next[thread] as usize) {
                let (at, register) = (state.next[thread].into(), state.registers[thread]);
                let is_under_way = state.tries[thread] > 0;
                if step.threads >> thread & 1 == 1
                    && (is_under_way || step.guard.is_none_or(|test| passes(test, register)))
                {
                    if step.operation != Operation::Keep {
                        break;
                    }
                    state.kept = state.kept.wrapping_add(fingerprint(at, thread, register));
                }
                state.next[thread] += 1;
            }
        }
    }

    fn successors(&self, state: &State) -> Result<Vec<State>, Flaw> {
        let (mut successors, mut touches) = (Vec::new(), Vec::new());
        let running = state.started & !state.exited;
        let waiting = state.named_waiters.iter().fold(0, |all, some| all | some);
        for (thread, &cluster) in self.clusters.iter().enumerate() {
            if (running & !waiting) >> thread & 1 == 1 {
                successors.extend(self.step(*state, thread, &mut touches)?);
            }
            let mut in_flight = state.in_flight[thread];
            while in_flight != 0 {
                let at = in_flight.trailing_zeros() as usize;
                successors.extend(self.complete(*state, thread, at, &mut touches)?);
                in_flight &= in_flight - 1;
            }
            if state.started & cluster == 0
                && thread == first(cluster)
                && count_groups(&self.clusters, running) < self.resident as u8
            {
                successors.push(State { started: state.started | cluster, ..*state });
            }
        }
        for (at, a) in touches.iter().enumerate() {
            if touches[..at].iter().any(|b| a.races_with(b)) {
                return Err(Flaw::Race);
            }
        }
        Ok(successors)
    }

    /// Nothing if the thread is blocked.
    fn step(
        &self,
        mut state: State,
        thread: usize,
        touches: &mut Vec<Touch>,
    ) -> Result<Option<State>, Flaw> {
        let (operation, own) = (self.operation(&state, thread), 1 << thread);
        let mut movers = own;
        if operation.takes_whole_warp() {
            movers = self.warps[thread] & !state.exited;
            let is_there = |lane| self.operation(&state, lane) == operation;
            if thread != first(movers) || !members(movers).all(is_there) {
                return Ok(None);
            }
        }
        match operation {
            // A race on a value that goes nowhere is no error.
            Operation::Memory(access @ Access { action: Action::Load, .. })
                if !self.program.uses_register(thread, usize::from(state.next[thread]) + 1) =>
            {
                self.access(&mut state, thread, access, &mut Vec::new())?
            }
            Operation::Memory(access) => self.access(&mut state, thread, access, touches)?,
            Operation::Poll(_, _, Retry::Store(word)) if state.retrying & own != 0 => {
                let (action, strength) = (Action::Store(Value::Constant(1)), Strength::Ordered);
                let store = Access { action, strength, word, is_indexed: false };
                self.access(&mut state, thread, store, touches)?;
                state.retrying &= !own;
                movers = 0;
            }
            Operation::Poll(access, test, retry) => {
                self.access(&mut state, thread, access, touches)?;
                let tries = std::mem::take(&mut state.tries[thread]);
                if !passes(test, state.registers[thread]) {
                    let most = if retry == Retry::Count { MOST_TRIES } else { 1 };
                    (state.tries[thread], state.registers[thread]) = (most.min(tries + 1), 0);
                    state.retrying |= if matches!(retry, Retry::Store(_)) { own } else { 0 };
                    movers = 0;
                } else if retry == Retry::Count {
                    state.registers[thread] = tries;
                }
            }
            Operation::Keep => unreachable!("a private step"),
            Operation::Exit => {
                (state.exited, movers) = (state.exited | own, 0);
                (state.next[thread], state.registers[thread]) = (u8::MAX, 0);
                (0..NAMED_BARRIERS).for_each(|id| self.release_named(&mut state, thread, id));
                self.release_cluster(&mut state, thread);
            }
            Operation::WarpSync => {}
            Operation::Named { id, warps, waits } => {
                let (at, count) = (self.named(thread, id), warps.unwrap_or(0));
                let [earlier, own] =
                    [state.named_counts[at], count].map(|it| self.needed(&state, thread, it));
                if state.named_arrivals[at] > 0 && earlier != own {
                    return Err(Flaw::Misuse);
                }
                state.named_arrivals[at] += 1;
                state.named_counts[at] = count;
                if waits {
                    state.named_waiters[at] |= std::mem::take(&mut movers);
                }
                self.release_named(&mut state, thread, id);
            }
            Operation::ClusterArrive if state.at_cluster_barrier & own != 0 => {
                return Err(Flaw::Misuse);
            }
            Operation::ClusterArrive => {
                state.at_cluster_barrier |= movers;
                state.past_cluster_barrier &= !movers;
                self.release_cluster(&mut state, thread);
            }
            Operation::ClusterWait if state.past_cluster_barrier & own == 0 => return Ok(None),
            Operation::ClusterWait => state.past_cluster_barrier &= !movers,
            Operation::Arrive { mbarrier, count, bytes } => {
                let home = self.program.mbarriers[mbarrier].home;
                self.require_block(&state, Some(home))?;
                if count > 0 && self.blocks[home] & own != 0 {
                    state.arrival_parities[thread] = state.parities[mbarrier];
                }
                self.signal(&mut state, mbarrier, count, bytes as i32)?;
            }
            Operation::Wait(mbarrier, phase) | Operation::TestWait(mbarrier, phase) => {
                let has_passed = state.parities[mbarrier]
                    != match phase {
                        Phase::Parity(parity) => parity,
                        Phase::OfArrival => state.arrival_parities[thread],
                    };
                match operation {
                    Operation::TestWait(..) => state.registers[thread] = has_passed.into(),
                    _ if has_passed => {}
                    _ => return Ok(None),
                }
            }
            Operation::Fetch { .. }
            | Operation::Export { .. }
            | Operation::AsyncCopy { .. }
            | Operation::ArriveAfterCopies(_) => state.in_flight[thread] |= 1 << state.next[thread],
            Operation::AwaitExports | Operation::AwaitCopies => {
                let is_awaited = |it: Operation| match it {
                    Operation::Export { .. } => operation == Operation::AwaitExports,
                    Operation::AsyncCopy { .. } => operation == Operation::AwaitCopies,
                    _ => false,
                };
                if self.in_flight(&state, thread, state.next[thread].into()).any(is_awaited) {
                    return Ok(None);
                }
            }
        }
        members(movers).for_each(|mover| state.next[mover] += 1);
        Ok(Some(state))
    }

    fn in_flight(
        &self,
        state: &State,
        thread: usize,
        end: usize,
    ) -> impl Iterator<Item = Operation> {
        let steps = state.in_flight[thread];
        (0..end).filter(move |at| steps >> at & 1 == 1).map(|at| self.program.steps[at].operation)
    }

    /// Ends what the thread's step `at` has begun.
    fn complete(
        &self,
        mut state: State,
        thread: usize,
        at: usize,
        touches: &mut Vec<Touch>,
    ) -> Result<Option<State>, Flaw> {
        state.in_flight[thread] &= !(1 << at);
        let (from, to) = match self.program.steps[at].operation {
            Operation::ArriveAfterCopies(mbarrier) => {
                if self
                    .in_flight(&state, thread, at)
                    .any(|it| matches!(it, Operation::AsyncCopy { .. }))
                {
                    return Ok(None);
                }
                return self.signal(&mut state, mbarrier, 1, 0).map(|()| Some(state));
            }
            Operation::Fetch { from, to, mbarrier } => {
                self.signal(&mut state, mbarrier, 0, -(STRIDE as i32))?;
                (from, to)
            }
            Operation::Export { from, to } | Operation::AsyncCopy { from, to } => (from, to),
            _ => unreachable!("not asynchronous"),
        };
        for (word, writes) in [(from, false), (to, true)] {
            if !matches!(self.program.steps[at].operation, Operation::AsyncCopy { .. }) {
                self.require_block(&state, self.program.homes[word / 2])?;
            }
            touches.push(Touch { word, writes, is_weak: true, store: None, is_silent: false });
        }
        state.words[to] = state.words[from];
        Ok(Some(state))
    }

    fn access(
        &self,
        state: &mut State,
        thread: usize,
        Access { action, strength, word, is_indexed }: Access,
        touches: &mut Vec<Touch>,
    ) -> Result<(), Flaw> {
        let (register, home) = (state.registers[thread], self.program.homes[word / 2]);
        let word = word + usize::from(is_indexed && register % 2 == 1);
        self.require_block(state, home)?;
        let old = state.words[word];
        let evaluate = |value| match value {
            Value::Constant(it) => it,
            Value::Register => register,
            Value::Own => thread as u32 + 1,
            Value::OwnFloat => FLOATS[thread].to_bits(),
        };
        state.words[word] = match action {
            Action::Load => old,
            Action::Store(value) => evaluate(value),
            Action::Atom(update, value) | Action::Reduce(update, value) => match update {
                Update::Add => old.wrapping_add(evaluate(value)),
                Update::AddFloat => float_sum([old, evaluate(value)], home.is_none()),
                Update::Max => old.max(evaluate(value)),
                Update::Or => old | evaluate(value),
                Update::Swap(expected) if old != expected => old,
                Update::Swap(_) | Update::Exchange => evaluate(value),
            },
        };
        let (writes, is_weak) = (action != Action::Load, strength == Strength::Weak);
        let store = (writes && is_weak).then_some((state.next[thread], state.words[word]));
        let is_silent = store.is_some() && state.words[word] == old;
        touches.push(Touch { word, writes, is_weak, store, is_silent });
        if matches!(action, Action::Load | Action::Atom(..)) {
            state.registers[thread] = old;
        }
        Ok(())
    }

    /// Shared memory goes with its block. A thread's own `cp.async`s are taken to end with it.
    fn require_block(&self, state: &State, home: Option<usize>) -> Result<(), Flaw> {
        match home {
            Some(home) if self.blocks[home] & !state.exited == 0 => Err(Flaw::Misuse),
            _ => Ok(()),
        }
    }

    fn signal(&self, state: &mut State, at: usize, arrivals: u8, bytes: i32) -> Result<(), Flaw> {
        let count = self.program.mbarriers[at].count;
        state.pending_bytes[at] += bytes;
        state.arrivals[at] += arrivals;
        if state.arrivals[at] > count {
            return Err(Flaw::Misuse);
        }
        if state.arrivals[at] == count && state.pending_bytes[at] == 0 {
            state.arrivals[at] = 0;
            state.parities[at] ^= 1;
        }
        Ok(())
    }

    fn named(&self, thread: usize, id: usize) -> usize {
        NAMED_BARRIERS * first(self.blocks[thread]) + id
    }

    /// How many warps a barrier with this count waits for.
    fn needed(&self, state: &State, thread: usize, count: u8) -> u8 {
        match count {
            0 => count_groups(&self.warps, self.blocks[thread] & !state.exited),
            count => count,
        }
    }

    fn release_named(&self, state: &mut State, thread: usize, id: usize) {
        let at = self.named(thread, id);
        let arrivals = state.named_arrivals[at];
        if arrivals > 0 && arrivals >= self.needed(state, thread, state.named_counts[at]) {
            (state.named_arrivals[at], state.named_counts[at]) = (0, 0);
            members(std::mem::take(&mut state.named_waiters[at]))
                .for_each(|it| state.next[it] += 1);
        }
    }

    fn release_cluster(&self, state: &mut State, thread: usize) {
        let cluster = self.clusters[thread];
        if cluster & !state.exited & !state.at_cluster_barrier == 0 {
            state.past_cluster_barrier |= state.at_cluster_barrier & cluster;
            state.at_cluster_barrier &= !cluster;
        }
    }
}

/// How many warps or clusters have one of `threads`, given each thread's.
fn count_groups(groups: &[Threads], threads: Threads) -> u8 {
    members(threads).filter(|&thread| first(groups[thread] & threads) == thread).count() as u8
}
