//! Draws sketches that are right, or nearly so: exchanges whose halves overlap and share semaphores.

use crate::sketch::*;

/// More make the search slow.
const MAX_DMAS: usize = 3;

struct Draw {
    state: u64,
    sketch: Sketch,
    /// Second halves of exchanges, with the actors that still owe them.
    owed: Vec<(usize, Vec<Step>)>,
    dmas: usize,
}

pub fn sketch(seed: u64) -> Sketch {
    let sketch = Sketch::new(Layout::Devices, &[]);
    let mut draw = Draw { state: seed, sketch, owed: Vec::new(), dmas: 0 };
    let (layout, actors) = match draw.below(10) {
        0 => (Layout::Steps, 2 + draw.below(2)),
        1 | 2 => (Layout::Cores, 2),
        3 | 4 => (Layout::Devices, 2),
        _ => (Layout::Devices, 3),
    };
    draw.sketch = Sketch {
        layout,
        actors: vec![Vec::new(); actors],
        has_barrier: draw.one_in(5),
        may_leave_signals: draw.one_in(10),
    };
    if draw.sketch.has_barrier && layout != Layout::Steps && !draw.one_in(4) {
        draw.barrier();
    }
    // Exchanges meet only if they favour one receiver.
    let hub = draw.below(actors);
    for _ in 0..2 + draw.below(3) {
        draw.exchange(hub);
        while !draw.owed.is_empty() && draw.one_in(2) {
            draw.settle();
        }
    }
    while !draw.owed.is_empty() {
        draw.settle();
    }
    if draw.one_in(4) {
        draw.disturb();
    }
    draw.sketch
}

impl Draw {
    fn below(&mut self, bound: usize) -> usize {
        self.state = self.state.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.state ^ self.state >> 31).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        ((mixed ^ mixed >> 29).wrapping_mul(0x94d0_49bb_1331_11eb) >> 33) as usize % bound
    }

    fn one_in(&mut self, count: usize) -> bool {
        self.below(count) == 0
    }

    fn actor(&mut self) -> usize {
        self.below(self.sketch.actors.len())
    }

    fn access(&mut self, word: usize) -> Step {
        if self.one_in(2) { Step::Load(word) } else { Step::Store(word) }
    }

    fn barrier(&mut self) {
        let actors = self.sketch.actors.len();
        for (actor, steps) in self.sketch.actors.iter_mut().enumerate() {
            let others = (0..actors).filter(|&to| to != actor);
            steps.extend(others.map(|to| Step::Signal { to, semaphore: 0, amount: 1 }));
            steps.push(Step::Wait { semaphore: 0, amount: actors as i32 - 1 });
        }
    }

    fn settle(&mut self) {
        let at = if self.one_in(4) { self.below(self.owed.len()) } else { 0 };
        let (actor, steps) = self.owed.remove(at);
        self.sketch.actors[actor].extend(steps);
    }

    /// Owes waits for `amount`, perhaps in two parts, and perhaps a use of `word` among them.
    fn owe(&mut self, actor: usize, semaphore: usize, amount: i32, word: usize) {
        let first = if amount > 1 && self.one_in(5) { amount / 2 } else { amount };
        let mut steps = vec![Step::Wait { semaphore, amount: first }];
        if !self.one_in(3) {
            steps.push(self.access(word));
        }
        if first < amount {
            steps.insert(
                1 + self.below(steps.len()),
                Step::Wait { semaphore, amount: amount - first },
            );
        }
        if self.one_in(12) {
            steps.insert(self.below(steps.len() + 1), Step::Read(semaphore));
        }
        self.owed.push((actor, steps));
    }

    fn exchange(&mut self, hub: usize) {
        let from = self.actor();
        let is_alone = self.sketch.layout == Layout::Steps;
        let to = match self.one_in(3) {
            _ if is_alone => from,
            true => self.actor(),
            false => hub,
        };
        let word = self.below(WORDS);
        match self.below(8) {
            0..3 => self.signal(from, to, word),
            3..7 if self.dmas < MAX_DMAS => self.dma(from, to),
            // The receiver lets the sender overwrite a word.
            _ if !is_alone && from != to && self.dmas < MAX_DMAS => {
                let (semaphore, access) = (self.below(2), self.access(word));
                let signal = Step::Signal { to: from, semaphore, amount: 1 };
                self.sketch.actors[to].extend([access, signal]);
                self.sketch.actors[from].push(Step::Wait { semaphore, amount: 1 });
                self.start(from, Some(to), word, 1);
            }
            _ => {
                let access = self.access(word);
                self.sketch.actors[from].push(access);
            }
        }
    }

    fn signal(&mut self, from: usize, to: usize, word: usize) {
        let (semaphore, amount) = (usize::from(self.one_in(4)), 1 + i32::from(self.one_in(4)));
        if self.one_in(2) {
            let access = self.access(word);
            self.sketch.actors[from].push(access);
        }
        self.sketch.actors[from].push(Step::Signal { to, semaphore, amount });
        let taker =
            if self.sketch.layout == Layout::Steps && self.one_in(4) { self.actor() } else { to };
        self.owe(taker, semaphore, amount, word);
    }

    fn dma(&mut self, from: usize, to: usize) {
        let is_remote = from != to || (self.sketch.layout != Layout::Steps && self.one_in(4));
        let words = 1 + usize::from(self.one_in(3));
        let target = self.below(WORDS + 1 - words);
        self.start(from, is_remote.then_some(to), target, words);
    }

    fn start(&mut self, from: usize, to: Option<usize>, target: usize, words: usize) {
        self.dmas += 1;
        let (source, landed) = (self.below(WORDS + 1 - words), 2 + usize::from(self.one_in(6)));
        let sent = (to.is_some() || self.one_in(6)).then(|| 3 - usize::from(self.one_in(6)));
        self.sketch.actors[from].push(Step::Dma(Dma { to, source, target, words, landed, sent }));
        let (bytes, last) = (WORD_BYTES * words as i32, self.below(words));
        self.owe(to.unwrap_or(from), landed, bytes, target + last);
        if let Some(sent) = sent {
            self.owe(from, sent, bytes, source + last);
        }
    }

    fn disturb(&mut self) {
        let actor = self.actor();
        let length = self.sketch.actors[actor].len();
        let (at, word, kind) = (self.below(length + 1), self.below(WORDS), self.below(5));
        let (access, semaphore) = (self.access(word), self.below(SEMAPHORES));
        let to = if self.sketch.layout == Layout::Steps { actor } else { self.actor() };
        let steps = &mut self.sketch.actors[actor];
        match kind {
            0 if at < length => drop(steps.remove(at)),
            1 if at + 1 < length => steps.swap(at, at + 1),
            2 => steps.insert(at, Step::Read(semaphore)),
            // It takes the place of a wait, without waiting.
            3 => match steps.get(at) {
                Some(&Step::Wait { semaphore, amount }) => {
                    steps[at] = Step::Signal { to: actor, semaphore, amount: -amount };
                }
                _ => {
                    let signal = |amount| Step::Signal { to, semaphore: 0, amount };
                    steps.splice(at..at, [signal(1), signal(-1)]);
                }
            },
            _ => steps.insert(at, access),
        }
    }
}
