//! Tries every interleaving of a sketch. It has no clocks, and shares nothing with the checker.
//!
//! A DMA is a process that moves a word at a time, and counts each on its semaphores as it goes.
//! Remote DMAs between the same actors keep their order on a semaphore that they share.
//! There is a race if two processes are ever both about to use a word, and one to write it.

use std::collections::HashSet;

use crate::sketch::*;

#[derive(Debug, PartialEq)]
pub enum Truth {
    /// With the memory that every interleaving leaves.
    Deterministic(Vec<u32>),
    Race,
    Hang,
    LeftOver,
    Differs,
}

const MAX_DMAS: usize = 8;

#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
struct Flight {
    read: u8,
    written: u8,
    sent: u8,
    carried: u32,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct State {
    has_started: [bool; 3],
    next: [u8; 3],
    registers: [u32; 3],
    counts: [i16; 3 * SEMAPHORES],
    memory: [u32; 3 * MEMORY],
    flights: [Flight; MAX_DMAS],
}

/// A state that one process leads to, with the word that it uses and whether it writes that.
type Move = (State, Option<(usize, bool)>);

struct Search<'s> {
    sketch: &'s Sketch,
    /// With the actor that starts each, and its place in that actor's steps.
    dmas: Vec<(usize, usize, Dma)>,
}

pub fn truth(sketch: &Sketch) -> Truth {
    let mut search = Search { sketch, dmas: Vec::new() };
    for (actor, steps) in sketch.actors.iter().enumerate() {
        for (at, step) in steps.iter().enumerate() {
            if let &Step::Dma(dma) = step {
                search.dmas.push((actor, at, dma));
            }
        }
    }
    search.run().unwrap_or_else(|flaw| flaw)
}

impl Search<'_> {
    fn run(&self) -> Result<Truth, Truth> {
        let initial = self.sketch.initial_memory();
        let mut first = State {
            has_started: [!self.sketch.has_barrier || self.sketch.devices() == 1; 3],
            next: [0; 3],
            registers: [0, 1, 2].map(initial_register),
            counts: [0; _],
            memory: [0; _],
            flights: Default::default(),
        };
        first.memory[..initial.len()].copy_from_slice(&initial);
        let (mut seen, mut stack, mut end) = (HashSet::from([first]), vec![first], None);
        let mut moves = Vec::new();
        while let Some(state) = stack.pop() {
            for actor in 0..self.sketch.actors.len() {
                moves.extend(self.step(state, actor)?);
            }
            for number in 0..self.dmas.len() {
                self.fly(state, number, &mut moves);
            }
            for (at, one) in moves.iter().enumerate() {
                for other in &moves[..at] {
                    if let (Some(one), Some(other)) = (one.1, other.1)
                        && one.0 == other.0
                        && (one.1 || other.1)
                    {
                        return Err(Truth::Race);
                    }
                }
            }
            if moves.is_empty() {
                let memory = self.finish(state)?;
                if *end.get_or_insert(memory) != memory {
                    return Err(Truth::Differs);
                }
            }
            stack.extend(moves.drain(..).map(|it| it.0).filter(|&next| seen.insert(next)));
        }
        Ok(Truth::Deterministic(end.expect("a sketch has no loops")[..initial.len()].to_vec()))
    }

    fn word(&self, actor: usize, word: usize) -> usize {
        self.sketch.device_of(actor) * MEMORY + word
    }

    fn finish(&self, mut state: State) -> Result<[u32; 3 * MEMORY], Truth> {
        for (actor, steps) in self.sketch.actors.iter().enumerate() {
            if usize::from(state.next[actor]) < steps.len() {
                return Err(Truth::Hang);
            }
            state.memory[self.word(actor, WORDS + actor)] = state.registers[actor];
        }
        if state.counts == [0; 3 * SEMAPHORES] { Ok(state.memory) } else { Err(Truth::LeftOver) }
    }

    fn step(&self, mut state: State, actor: usize) -> Result<Option<Move>, Truth> {
        if !std::mem::replace(&mut state.has_started[actor], true) {
            return Ok(Some((state, None)));
        }
        let Some(&step) = self.sketch.actors[actor].get(usize::from(state.next[actor])) else {
            return Ok(None);
        };
        state.next[actor] += 1;
        let register = &mut state.registers[actor];
        let mut mix = |value: u32| *register = register.wrapping_mul(MIX).wrapping_add(value);
        let mut access = None;
        match step {
            Step::Load(word) => {
                mix(state.memory[self.word(actor, word)]);
                access = Some((self.word(actor, word), false));
            }
            Step::Store(word) => {
                state.memory[self.word(actor, word)] = *register;
                access = Some((self.word(actor, word), true));
            }
            Step::Read(semaphore) => mix(state.counts[actor * SEMAPHORES + semaphore] as u32),
            Step::Signal { to, semaphore, amount } => {
                state.counts[to * SEMAPHORES + semaphore] += amount as i16;
            }
            Step::Wait { semaphore, amount } => {
                let count = &mut state.counts[actor * SEMAPHORES + semaphore];
                if *count < amount as i16 {
                    return Ok(None);
                }
                *count -= amount as i16;
            }
            // Until a device has started, its memory is some other kernel's.
            Step::Dma(Dma { to: Some(to), .. }) if !state.has_started[to] => {
                return Err(Truth::Race);
            }
            Step::Dma(_) => {}
        }
        Ok(Some((state, access)))
    }

    fn fly(&self, state: State, number: usize, moves: &mut Vec<Move>) {
        let ((actor, at, dma), flight) = (self.dmas[number], state.flights[number]);
        if usize::from(state.next[actor]) <= at {
            return;
        }
        let earlier = || {
            let all = self.dmas[..number].iter().zip(&state.flights);
            all.filter(|(it, _)| it.0 == actor && dma.to.is_some() && it.2.to == dma.to)
                .map(|(it, flight)| (it.2, flight))
        };
        if let Some(sent) = dma.sent
            && flight.sent < flight.read
            && earlier().all(|(it, flight)| it.sent != dma.sent || flight.sent == it.words as u8)
        {
            let mut next = state;
            next.flights[number].sent += 1;
            next.counts[actor * SEMAPHORES + sent] += WORD_BYTES as i16;
            moves.push((next, None));
        }
        let (mut next, done) = (state, usize::from(flight.written));
        if flight.read == flight.written && done < dma.words {
            let word = self.word(actor, dma.source + done);
            next.flights[number].read += 1;
            next.flights[number].carried = state.memory[word];
            moves.push((next, Some((word, false))));
        } else if done < dma.words
            && earlier()
                .all(|(it, flight)| it.landed != dma.landed || flight.written == it.words as u8)
        {
            let to = dma.to.unwrap_or(actor);
            let word = self.word(to, dma.target + done);
            next.memory[word] = std::mem::take(&mut next.flights[number].carried);
            next.flights[number].written += 1;
            next.counts[to * SEMAPHORES + dma.landed] += WORD_BYTES as i16;
            moves.push((next, Some((word, true))));
        }
    }
}
