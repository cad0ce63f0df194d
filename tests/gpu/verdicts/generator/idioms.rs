//! The idioms of real kernels, which a program is drawn from.

use super::*;

impl Generator {
    pub(super) fn idiom(&mut self) {
        let everyone = self.program.everyone();
        let one = 1 << self.one_of(everyone);
        let others = self.some_of(everyone & !one);
        match self.below(18) {
            0..=4 => self.hand_over(one, others),
            5..=7 => self.reduce(one, others),
            8 => self.lock(one | others),
            9 => self.take_tickets(one | others),
            10..=12 => self.copy(one.trailing_zeros() as usize),
            13 => self.crowd_barrier(one.trailing_zeros() as usize),
            15 => self.store_twins(one, others),
            16 => self.crowd_bytes(one.trailing_zeros() as usize),
            14 => self.signal_twice(one, others),
            _ => (0..3).for_each(|_| self.stray_access()),
        }
    }

    fn link(&mut self, senders: Threads, receivers: Threads) -> Link {
        let all = senders | receivers;
        loop {
            match self.below(12) {
                0..=2 if self.share(all, Level::Warp) => return Link::Warp,
                3..=5 if self.share(all, Level::Block) => {
                    return Link::Named { id: 1 + self.below(2), senders_wait: self.one_in(2) };
                }
                6 if self.share(all, Level::Block) => return Link::Block,
                7 if self.share(all, Level::Cluster) => return Link::Cluster,
                0 | 8 | 9
                    if self.share(all, Level::Cluster) && self.share(receivers, Level::Block) =>
                {
                    let home = self.one_of(receivers);
                    if let Some(mbarrier) = self.mbarrier(home, senders.count_ones() as u8) {
                        return Link::Mbarrier(mbarrier);
                    }
                }
                10 if senders.is_power_of_two() => return Link::Flag(self.word(all)),
                11 => return Link::Counter(self.word(all)),
                _ => {}
            }
        }
    }

    /// Orders what the receivers do next after what the senders have done.
    fn order(&mut self, link: Link, senders: Threads, receivers: Threads) {
        let all = senders | receivers;
        match link {
            Link::Warp => self.push(all, WarpSync),
            Link::Named { id, senders_wait } => {
                let warps = Some(self.count_warps(all));
                let waiters = self.widen(if senders_wait { all } else { receivers }, Level::Warp);
                self.push(all & !waiters, Named { id, warps, waits: false });
                self.push(waiters, Named { id, warps, waits: true });
            }
            Link::Block | Link::Cluster => {
                // Those that stay away hold the barrier up until they exit.
                let level = if let Link::Block = link { Level::Block } else { Level::Cluster };
                let all = if self.one_in(4) { all } else { self.widen(all, level) };
                match link {
                    Link::Block => self.push(all, Named { id: 0, warps: None, waits: true }),
                    _ => [ClusterArrive, ClusterWait].into_iter().for_each(|it| self.push(all, it)),
                }
            }
            Link::Mbarrier(mbarrier) => {
                self.arrive(senders, mbarrier, 0);
                self.wait(receivers, mbarrier, senders);
            }
            Link::Flag(word) => {
                self.levels[word] += 1;
                let value = Constant(self.levels[word]);
                let exchange = Action::Reduce(Update::Exchange, value);
                let action = self.pick(&[
                    Action::Store(value),
                    Action::Store(value),
                    exchange,
                    Action::Reduce(Update::Max, value),
                ]);
                self.memory(senders, action, Ordered, word);
                self.poll(receivers, word);
            }
            Link::Counter(word) => {
                self.levels[word] += senders.count_ones();
                self.memory(senders, Action::Reduce(Update::Add, Constant(1)), Ordered, word);
                self.poll(receivers, word);
            }
        }
    }

    pub(super) fn count_warps(&self, threads: Threads) -> u8 {
        let lanes = members(self.widen(threads, Level::Warp));
        lanes.filter(|&it| self.program.places[it].lane == 0).count() as u8
    }

    /// A step is all in the mbarrier's block or all outside it, since only the first gets a state.
    fn arrive(&mut self, threads: Threads, mbarrier: usize, bytes: u32) {
        let near = self.program.around(self.program.mbarriers[mbarrier].home, Level::Block);
        for threads in [threads & near, threads & !near] {
            self.push(threads, Arrive { mbarrier, count: 1, bytes });
        }
    }

    fn wait(&mut self, threads: Threads, mbarrier: usize, arrived: Threads) {
        let by_state = if self.one_in(2) { threads & arrived } else { 0 };
        self.push(by_state, Wait(mbarrier, Phase::OfArrival));
        self.push(threads & !by_state, Wait(mbarrier, Phase::Parity(self.phases[mbarrier] % 2)));
        self.phases[mbarrier] += 1;
    }

    fn poll(&mut self, threads: Threads, word: usize) {
        let level = self.levels[word];
        let test = self.pick(&[Test::Is(level), Test::AtLeast(level), Test::IsNot(level - 1)]);
        let action = match self.below(8) {
            0 => Action::Atom(Update::Add, Constant(0)),
            1 => Action::Atom(Update::Swap(level), Constant(level)),
            _ => Action::Load,
        };
        self.push(threads, Poll(access(action, Ordered, word), test, Retry::Nothing));
        if self.one_in(4) {
            self.push(threads, Keep);
        }
    }

    /// Does something with the register.
    fn consume(&mut self, threads: Threads) {
        let one = 1 << self.one_of(threads);
        match self.below(6) {
            0 => {
                let word = self.word(one);
                self.push(
                    one,
                    Memory(Access { is_indexed: true, ..access(Action::Store(Own), Weak, word) }),
                );
            }
            1 => {
                let (word, test) = (self.word(one), self.test());
                self.memory(one, Action::Store(Own), Weak, word);
                self.guard_last(test);
            }
            2 => {
                let word = self.word(threads);
                self.memory(threads, Action::Reduce(Update::Add, Register), Relaxed, word);
            }
            _ => self.push(threads, Keep),
        }
    }

    fn read(&mut self, threads: Threads, word: usize) {
        let strength = self.pick(&[Weak, Weak, Weak, Relaxed, Ordered]);
        self.memory(threads, Action::Load, strength, word);
        // A load whose value goes nowhere races with nothing.
        if strength == Weak {
            self.push(threads, Keep);
        }
        if strength != Weak || self.one_in(4) {
            self.consume(threads);
        }
    }

    /// A producer and its consumers, for a few rounds, which most often wait for each other both ways.
    fn hand_over(&mut self, producer: Threads, consumers: Threads) {
        let (word, full) = (self.word(producer | consumers), self.link(producer, consumers));
        let (strength, mut empty) = (self.pick(&[Weak, Weak, Relaxed]), None);
        let rounds = if consumers.is_power_of_two() {
            self.pick(&[1, 1, 2, 2, 3])
        } else {
            self.pick(&[1, 1, 2])
        };
        let has_data = !self.one_in(5);
        for round in 0..rounds {
            if round > 0 && !self.one_in(6) {
                let link = *empty.get_or_insert_with(|| self.link(consumers, producer));
                self.order(link, consumers, producer);
            }
            if let Link::Flag(flag) | Link::Counter(flag) = full
                && round > 0
                && self.one_in(3)
            {
                let by = if self.one_in(2) { producer } else { 1 << self.one_of(consumers) };
                self.memory(by, Action::Store(Constant(0)), Ordered, flag);
                self.levels[flag] = 0;
            }
            if has_data {
                self.memory(producer, Action::Store(Constant(round + 1)), strength, word);
            }
            self.order(full, producer, consumers);
            if has_data {
                self.read(consumers, word);
            }
        }
    }

    /// Atomics on one word, of one kind or of two, which one thread may then read.
    fn reduce(&mut self, one: Threads, others: Threads) {
        let (all, strength) = (one | others, self.pick(&[Relaxed, Ordered]));
        let word = self.word(all);
        let groups = if self.one_in(2) { vec![all] } else { vec![others, one] };
        let (mut update, mut value) = self.update();
        for threads in groups {
            if threads == one && self.one_in(3) {
                let link = self.link(others, one);
                self.order(link, others, one);
            }
            match self.below(6) {
                0 => {
                    self.memory(threads, Action::Atom(update, value), strength, word);
                    self.consume(threads);
                }
                1 => self.memory(threads, Action::Atom(update, value), strength, word),
                _ => self.memory(threads, Action::Reduce(update, value), strength, word),
            }
            if self.one_in(2) {
                (update, value) = self.update();
            }
        }
        if self.program.homes[word / 2].is_some() || self.one_in(2) {
            let senders = if self.one_in(2) { all } else { others };
            let link = self.link(senders, one);
            self.order(link, senders, one);
            self.read(one, word);
        }
    }

    fn lock(&mut self, threads: Threads) {
        let (lock, word) = (self.word(threads), self.word(threads));
        let take =
            Action::Atom(self.pick(&[Update::Swap(0), Update::Exchange, Update::Or]), Constant(1));
        self.push(threads, Poll(access(take, Ordered, lock), Test::Is(0), Retry::Nothing));
        match self.below(3) {
            0 => self.read(threads, word),
            1 => self.memory(threads, Action::Store(Own), Weak, word),
            _ => {
                let (update, value) = self.update();
                self.memory(threads, Action::Reduce(update, value), Relaxed, word);
            }
        }
        let give =
            self.pick(&[Action::Store(Constant(0)), Action::Reduce(Update::Exchange, Constant(0))]);
        self.memory(threads, give, Ordered, lock);
    }

    /// The thread that comes last does some more.
    fn take_tickets(&mut self, threads: Threads) {
        let (counter, word, value) = (self.word(threads), self.word(threads), self.value());
        self.memory(threads, Action::Atom(Update::Add, Constant(1)), Ordered, counter);
        let word = self.pick(&[word, word, counter]);
        self.memory(threads, Action::Store(value), Ordered, word);
        self.guard_last(Test::Is(threads.count_ones() - 1));
    }

    fn copy(&mut self, thread: usize) {
        let (one, block) = (1 << thread, self.program.around(thread, Level::Block));
        let (Some(cell), readers) = (self.new_word(Some(thread)), self.some_of(block)) else {
            return;
        };
        let (kind, helpers) =
            (self.below(5), if self.one_in(3) { self.some_of(block) & !one } else { 0 });
        let count = 1 + helpers.count_ones() as u8;
        let mbarrier = if kind < 3 { self.mbarrier(thread, count) } else { None };
        for round in 0..self.pick(&[1, 1, 2]) {
            if round > 0 && readers != one && !self.one_in(6) {
                let link = self.link(readers, one);
                self.order(link, readers, one);
            }
            let from = if round == 0 { 0 } else { 1 };
            match (kind, mbarrier) {
                (0 | 1, Some(mbarrier)) => {
                    let (fetch, bytes) = (Fetch { from, to: cell, mbarrier }, STRIDE);
                    let [expect, arrive, both] = [(0, bytes), (1, 0), (1, bytes)]
                        .map(|(count, bytes)| Arrive { mbarrier, count, bytes });
                    let steps = self
                        .pick(&[&[both, fetch][..], &[fetch, both], &[expect, fetch, arrive]])
                        .to_vec();
                    steps.into_iter().for_each(|it| self.push(one, it));
                    self.arrive(helpers, mbarrier, 0);
                    self.wait(readers, mbarrier, one | helpers);
                }
                (_, Some(mbarrier)) => {
                    self.push(one, AsyncCopy { from, to: cell });
                    self.push(one, ArriveAfterCopies(mbarrier));
                    self.arrive(helpers, mbarrier, 0);
                    self.wait(readers, mbarrier, helpers);
                }
                _ => {
                    if kind == 3 {
                        let Some(to) = self.new_word(None) else { return };
                        self.memory(one, Action::Store(Constant(round + 1)), Weak, cell);
                        self.push(one, Export { from: cell, to });
                        self.push(one, AwaitExports);
                    } else {
                        self.push(one, AsyncCopy { from, to: cell });
                        self.push(one, AwaitCopies);
                    }
                    if readers != one {
                        let link = self.link(one, readers & !one);
                        self.order(link, one, readers & !one);
                    }
                }
            }
            self.read(readers, cell);
        }
    }

    /// Arrivals and waits on one barrier, with no regard to its count.
    fn crowd_barrier(&mut self, thread: usize) {
        let (block, count) = (self.program.around(thread, Level::Block), 1 + self.below(2) as u8);
        let mbarrier = if self.one_in(2) { self.mbarrier(thread, count) } else { None };
        let word = self.word(block);
        self.memory(1 << thread, Action::Store(Own), Weak, word);
        let mut last = 1 << thread;
        for _ in 0..2 + self.below(3) {
            let (waits, phase) = (self.one_in(2), Phase::Parity(self.pick(&[0, 0, 1])));
            self.push(
                last,
                match mbarrier {
                    Some(mbarrier) if waits => Wait(mbarrier, phase),
                    Some(mbarrier) => Arrive { mbarrier, count: 1, bytes: 0 },
                    None => Named { id: 1, warps: Some(2), waits },
                },
            );
            last = 1 << self.one_of(block);
        }
        if self.one_in(2) {
            self.read(last, word);
        }
    }

    /// Copies and expectations on one mbarrier, with no regard to their balance.
    fn crowd_bytes(&mut self, thread: usize) {
        let (block, count) = (self.program.around(thread, Level::Block), 1 + self.below(2) as u8);
        let Some(mbarrier) = self.mbarrier(thread, count) else { return };
        let mut cells = Vec::new();
        for _ in 0..2 + self.below(3) {
            let (by, (count, bytes)) =
                (1 << self.one_of(block), self.pick(&[(0, STRIDE), (1, STRIDE), (1, 0)]));
            if !self.one_in(4) {
                self.push(by, Arrive { mbarrier, count, bytes });
            }
            if self.one_in(if bytes > 0 { 1 } else { 4 })
                && !self.one_in(6)
                && let Some(to) = self.new_word(Some(thread))
            {
                let by = 1 << self.one_of(block);
                self.push(by, Fetch { from: 0, to, mbarrier });
                cells.push(to);
            }
        }
        let (reader, parity) = (1 << self.one_of(block), self.pick(&[0, 0, 0, 1]));
        self.push(reader, Wait(mbarrier, Phase::Parity(parity)));
        if !cells.is_empty() && self.one_in(2) {
            let cell = self.pick(&cells);
            self.read(reader, cell);
        }
    }

    /// Several threads store one value, between other accesses that only some of them are ordered with.
    fn store_twins(&mut self, one: Threads, others: Threads) {
        let (all, value) = (one | others, Constant(self.below(2) as u32));
        let word = self.word(all);
        let access = |this: &mut Self| match this.below(2) {
            0 => this.memory(one, Action::Store(Constant(7)), Weak, word),
            _ => this.read(one, word),
        };
        if self.one_in(2) {
            access(self);
            let some = self.some_of(others);
            let link = self.link(one, some);
            self.order(link, one, some);
        }
        self.memory(all, Action::Store(value), Weak, word);
        if self.one_in(2) {
            let some = self.some_of(others);
            let link = self.link(some, one);
            self.order(link, some, one);
        }
        if !self.one_in(3) {
            access(self);
        }
    }

    /// A poll that more than one write could let through.
    fn signal_twice(&mut self, receiver: Threads, senders: Threads) {
        let (flag, word) = (self.word(receiver | senders), self.word(receiver | senders));
        let writer = 1 << self.one_of(senders);
        self.memory(writer, Action::Store(Own), Weak, word);
        for threads in [writer, self.some_of(senders)] {
            let ((update, operand), value) = (self.update(), self.value());
            let action = self.pick(&[
                Action::Store(value),
                Action::Store(Constant(1)),
                Action::Reduce(update, operand),
                Action::Reduce(Update::Add, Constant(1)),
            ]);
            self.memory(threads, action, Ordered, flag);
        }
        let test = self.pick(&[Test::IsNot(0), Test::Is(1), Test::AtLeast(1), Test::AtLeast(2)]);
        self.push(receiver, Poll(access(Action::Load, Ordered, flag), test, Retry::Nothing));
        match self.below(3) {
            0 => self.consume(receiver),
            1 => self.read(receiver, word),
            _ => {}
        }
    }

    pub(super) fn stray_access(&mut self) {
        let thread = 1 << self.one_of(self.program.everyone());
        let (word, (update, value), stored) = (self.old_word(thread), self.update(), self.value());
        match self.below(4) {
            0 => self.read(thread, word),
            1 => self.memory(thread, Action::Reduce(update, value), Ordered, word),
            choice => self.memory(
                thread,
                Action::Store(stored),
                if choice == 2 { Weak } else { Ordered },
                word,
            ),
        }
    }

    /// A block must outlive its peers' accesses to its shared memory.
    pub(super) fn outlive_peers(&mut self) {
        let homes = self.program.homes.iter().flatten().copied();
        let homes = homes.chain(self.program.mbarriers.iter().map(|it| it.home));
        let peers = homes.map(|home| self.program.around(home, Level::Cluster));
        let threads =
            peers.filter(|&it| !self.share(it, Level::Block)).fold(0, |all, some| all | some);
        self.push(threads, ClusterArrive);
        self.push(threads, ClusterWait);
    }
}
