//! Enumerates the interleavings of a program, and has the axioms judge each distinct execution.

use std::collections::HashSet;

use super::axioms::{Event, Execution, Judgement, MOST_EVENTS};
use super::program::{Access, Operation, Program, Scope, Semantics};

/// What a checker that sees one execution must say.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Verdict {
    NeverRaces,
    AlwaysRaces,
    /// It depends on the execution, or the manual leaves it open.
    Either,
    /// A poll misses its value in some interleaving.
    MayHang,
}

/// The thread of an event, and how many events that thread had before it.
type Name = (usize, usize);

#[derive(Clone, Default)]
struct State {
    /// Of each thread, the next operation.
    counters: Vec<usize>,
    events: Vec<Event>,
    /// Of each event, its name and what it leaves in its word.
    effects: Vec<(Name, u32)>,
    /// Of each thread, the sources of its events. Interleavings that agree in this are one execution.
    sources: Vec<Vec<Option<Name>>>,
}

struct Search<'a> {
    program: &'a Program,
    threads: Vec<Vec<(Operation, Semantics)>>,
}

pub fn verdict(program: &Program) -> Verdict {
    let search = Search::new(program);
    let count = program.places.len();
    let start =
        State { counters: vec![0; count], sources: vec![vec![]; count], ..State::default() };
    let (mut states, mut seen, mut judgements) = (vec![start], HashSet::new(), Vec::new());
    while let Some(mut state) = states.pop() {
        search.pass_fences_and_barriers(&mut state);
        if !seen.insert(state.sources.clone()) {
            continue;
        }
        let before = states.len();
        states.extend((0..count).filter_map(|thread| search.access(&state, thread)));
        if (0..count).all(|thread| search.next(&state, thread).is_none()) {
            assert!(state.events.len() <= MOST_EVENTS, "too long:\n{program}");
            judgements.extend(Execution(&state.events).judgements());
        } else if states.len() == before {
            return Verdict::MayHang;
        }
    }
    let all = |judgement| judgements.iter().all(|&it| it == judgement);
    match (all(Judgement::RaceFree), all(Judgement::Racy)) {
        (true, true) => panic!("the axioms allow no execution of\n{program}"),
        (true, false) => Verdict::NeverRaces,
        (false, true) => Verdict::AlwaysRaces,
        (false, false) => Verdict::Either,
    }
}

impl State {
    fn push(&mut self, thread: usize, event: Event, value: u32) {
        self.effects.push(((thread, self.sources[thread].len()), value));
        self.sources[thread].push(event.source.map(|source| self.effects[source].0));
        self.events.push(event);
    }
}

impl Search<'_> {
    fn new(program: &Program) -> Search<'_> {
        let mut threads = vec![Vec::new(); program.places.len()];
        for step in &program.steps {
            for &thread in &step.threads {
                match step.operation {
                    Operation::Sync(phase) => threads[thread].extend([
                        (Operation::Arrive(phase), Semantics::Release(Scope::Cta)),
                        (Operation::Wait(phase), Semantics::Acquire(Scope::Cta)),
                    ]),
                    operation => threads[thread].push((operation, step.semantics)),
                }
            }
        }
        Search { program, threads }
    }

    fn next(&self, state: &State, thread: usize) -> Option<Event> {
        let &(operation, semantics) = self.threads[thread].get(state.counters[thread])?;
        Some(Event { place: self.program.places[thread], operation, semantics, source: None })
    }

    /// They touch no word, so taking them as soon as possible loses no reads-from.
    fn pass_fences_and_barriers(&self, state: &mut State) {
        let ready = |state: &State, thread| {
            let event = self.next(state, thread).filter(|event| match event.operation {
                Operation::Memory(..) => false,
                Operation::Wait(phase) => {
                    let arrives = |it: &&Event| it.operation == Operation::Arrive(phase);
                    let arrivals = state.events.iter().filter(arrives).count();
                    arrivals == self.program.members(phase).count()
                }
                _ => true,
            });
            Some((thread, event?))
        };
        while let Some((thread, event)) = (0..self.threads.len()).find_map(|it| ready(state, it)) {
            state.push(thread, event, 0);
            state.counters[thread] += 1;
        }
    }

    /// The state after the thread's next access. A poll that fails is an event like any other, but
    /// is not repeated until another thread has written the word.
    fn access(&self, state: &State, thread: usize) -> Option<State> {
        let mut event = self.next(state, thread)?;
        let Operation::Memory(access, word) = event.operation else { return None };
        let writes_word = |it: &Event| {
            matches!(it.operation, Operation::Memory(_, at) if at == word) && it.writes()
        };
        event.source = state.events.iter().rposition(writes_word);
        let old = event.source.map_or(0, |source| state.effects[source].1);
        let (value, is_done) = match access {
            Access::Load => (old, true),
            Access::Store(new) => (new, true),
            Access::Atom(new) | Access::Red(new) => (old.max(new), true),
            Access::Poll(least) | Access::AtomicPoll(least) => (old, old >= least),
        };
        let latest = state.events.iter().rposition(|it| it.place == event.place);
        let has_tried = |at: usize| state.events[at].operation == event.operation;
        if !is_done && latest.is_some_and(has_tried) && event.source <= latest {
            return None;
        }
        let mut state = state.clone();
        state.push(thread, event, value);
        state.counters[thread] += usize::from(is_done);
        Some(state)
    }
}
