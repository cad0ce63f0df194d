//! Draws programs from the idioms of real kernels, and makes one small change to half of them.

mod idioms;
mod mutation;

use std::hash::{DefaultHasher, Hash, Hasher};

use super::program::Operation::*;
use super::program::Strength::*;
use super::program::Value::{Constant, Own, OwnFloat, Register};
use super::program::*;

/// No idiom is added to a program that has so many steps, counted for each of their threads.
const ENOUGH_STEPS: u32 = 9;

/// A way for some threads to let others go on, which can be used again.
#[derive(Clone, Copy)]
enum Link {
    Warp,
    Named { id: usize, senders_wait: bool },
    Block,
    Cluster,
    Mbarrier(usize),
    Flag(usize),
    Counter(usize),
}

#[derive(Default)]
struct Generator {
    number: u64,
    draws: u64,
    program: Program,
    /// How many pairs of words are taken, after the input's.
    pairs: usize,
    /// What each flag or counter has reached, and how many phases each mbarrier has had.
    levels: [u32; WORDS],
    phases: [u8; MBARRIERS],
}

pub fn program(number: u64) -> Program {
    let mut generator = Generator { number, ..Generator::default() };
    generator.place_threads();
    for _ in 0..=generator.below(3) {
        let steps = generator.program.steps.iter().map(|step| step.threads.count_ones());
        if steps.sum::<u32>() < ENOUGH_STEPS {
            generator.idiom();
        }
    }
    generator.outlive_peers();
    for _ in 0..generator.pick(&[0, 0, 0, 1, 1, 1, 2]) {
        generator.mutate();
    }
    generator.program
}

pub fn access(action: Action, strength: Strength, word: usize) -> Access {
    Access { action, strength, word, is_indexed: false }
}

impl Generator {
    fn below(&mut self, end: usize) -> usize {
        let mut hasher = DefaultHasher::new();
        self.draws += 1;
        (self.number, self.draws).hash(&mut hasher);
        (hasher.finish() % end as u64) as usize
    }

    fn one_in(&mut self, count: usize) -> bool {
        self.below(count) == 0
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    fn one_of(&mut self, threads: Threads) -> usize {
        self.pick(&Vec::from_iter(members(threads)))
    }

    fn some_of(&mut self, threads: Threads) -> Threads {
        threads & self.below(1 << THREADS) as Threads | 1 << self.one_of(threads)
    }

    fn place_threads(&mut self) {
        let (mut place, usual) = (Place::default(), self.pick(&[0, 1, 1, 1, 2, 3, 3]));
        for _ in 0..self.pick(&[2, 2, 3, 3, 3, 4]) {
            self.program.places.push(place);
            place = match if self.one_in(4) { self.below(4) } else { usual } {
                0 => Place { lane: place.lane + 1, ..place },
                1 => Place { warp: place.warp + 1, lane: 0, ..place },
                2 => Place { block: place.block + 1, warp: 0, lane: 0, ..place },
                _ => Place { cluster: place.cluster + 1, ..Place::default() },
            };
        }
    }

    fn share(&self, threads: Threads, level: Level) -> bool {
        threads & !self.program.around(threads.trailing_zeros() as usize, level) == 0
    }

    fn widen(&self, threads: Threads, level: Level) -> Threads {
        members(threads).fold(0, |all, thread| all | self.program.around(thread, level))
    }

    fn push(&mut self, threads: Threads, operation: Operation) {
        let threads =
            if operation.takes_whole_warp() { self.widen(threads, Level::Warp) } else { threads };
        if threads != 0 {
            self.program.steps.push(Step { threads, guard: None, operation });
        }
    }

    fn memory(&mut self, threads: Threads, action: Action, strength: Strength, word: usize) {
        self.push(threads, Memory(access(action, strength, word)));
    }

    fn guard_last(&mut self, test: Test) {
        self.program.steps.last_mut().unwrap().guard = Some(test);
    }

    fn new_word(&mut self, home: Option<usize>) -> Option<usize> {
        *self.program.homes.get_mut(self.pairs + 1)? = home;
        self.pairs += 1;
        Some(2 * self.pairs)
    }

    /// One that the threads can reach, and that is in use.
    fn old_word(&mut self, threads: Threads) -> usize {
        let is_near = |home: usize| self.share(threads | 1 << home, Level::Cluster);
        let pairs = (1..=self.pairs).filter(|&pair| self.program.homes[pair].is_none_or(is_near));
        let pairs = Vec::from_iter(pairs);
        if pairs.is_empty() { 0 } else { 2 * self.pick(&pairs) }
    }

    /// One that the threads can reach, and most often a new one.
    fn word(&mut self, threads: Threads) -> usize {
        let is_shared = self.share(threads, Level::Cluster) && self.one_in(2);
        let home = is_shared.then(|| self.one_of(threads));
        let new = if self.one_in(8) { None } else { self.new_word(home) };
        new.unwrap_or_else(|| self.old_word(threads))
    }

    fn mbarrier(&mut self, home: usize, count: u8) -> Option<usize> {
        let fits =
            |it: &Mbarrier| it.count == count && self.share(1 << home | 1 << it.home, Level::Block);
        let old = self.program.mbarriers.iter().position(fits);
        if self.program.mbarriers.len() == MBARRIERS || old.is_some() && self.one_in(2) {
            return old;
        }
        self.program.mbarriers.push(Mbarrier { home, count });
        Some(self.program.mbarriers.len() - 1)
    }

    fn test(&mut self) -> Test {
        let value = self.below(3) as u32;
        self.pick(&[Test::Is(value), Test::IsNot(value), Test::AtLeast(value + 1)])
    }

    fn value(&mut self) -> Value {
        self.pick(&[Constant(0), Constant(1), Constant(1), Constant(2), Own, Own, Register])
    }

    fn update(&mut self) -> (Update, Value) {
        let swap = Update::Swap(self.below(2) as u32);
        match self.pick(&[
            Update::Add,
            Update::Add,
            Update::AddFloat,
            Update::Max,
            Update::Or,
            Update::Exchange,
            swap,
        ]) {
            Update::AddFloat => {
                (Update::AddFloat, self.pick(&[OwnFloat, OwnFloat, Constant(0.1f32.to_bits())]))
            }
            update => (update, self.value()),
        }
    }
}
