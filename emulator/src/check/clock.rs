//! Vector clocks, and the release and acquire that pass them on.

/// A stretch of one timeline, which ends at a release or at the end of a group of operations.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Epoch {
    pub timeline: u32,
    /// Counts from 1, so that time 0 happens before everything.
    pub time: u32,
}

impl Epoch {
    pub fn first(timeline: u32) -> Epoch {
        Epoch { timeline, time: 1 }
    }

    /// Saturating adds order, which can hide a race but never invents one.
    pub fn next(self) -> Epoch {
        Epoch { time: self.time.saturating_add(1), ..self }
    }

    #[inline]
    pub fn happens_before(self, clock: &Clock) -> bool {
        clock.get(self.timeline as usize) >= self.time
    }
}

/// A vector clock: for each timeline, the time of the latest epoch that happens before it.
#[derive(Clone, Debug, Default)]
pub struct Clock(Vec<u32>);

impl Clock {
    /// An empty one that need not grow for so many timelines.
    pub fn with_capacity(timelines: usize) -> Clock {
        Clock(Vec::with_capacity(timelines))
    }

    #[inline]
    pub fn get(&self, timeline: usize) -> u32 {
        self.0.get(timeline).copied().unwrap_or(0)
    }

    #[inline]
    pub fn raise(&mut self, timeline: usize, time: u32) {
        if timeline >= self.0.len() {
            self.0.resize(timeline + 1, 0);
        }
        self.0[timeline] = self.0[timeline].max(time);
    }

    /// Makes `epoch` happen before this, as a wait for it does.
    #[inline]
    pub fn include(&mut self, epoch: Epoch) {
        self.raise(epoch.timeline as usize, epoch.time);
    }

    #[inline]
    pub fn join(&mut self, other: &Clock) {
        self.0.iter_mut().zip(&other.0).for_each(|(own, &other)| *own = (*own).max(other));
        if other.0.len() > self.0.len() {
            self.0.extend_from_slice(&other.0[self.0.len()..]);
        }
    }

    /// The timelines whose time is not 0, with that time.
    pub fn entries(&self) -> impl Iterator<Item = (usize, u32)> {
        self.0.iter().copied().enumerate().filter(|entry| entry.1 != 0)
    }

    /// The memory that it takes.
    pub fn bytes(&self) -> usize {
        size_of::<Clock>() + size_of_val(&self.0[..])
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    #[inline]
    pub fn clear(&mut self) {
        self.0.clear();
    }
}

/// What runs instructions in program order, on a timeline of its own: a warp or a core.
#[derive(Clone, Debug)]
pub struct Agent {
    timeline: u32,
    /// All that happens before its next instruction, its own open epoch included.
    pub clock: Clock,
}

impl Agent {
    pub fn new(timeline: u32) -> Agent {
        let mut clock = Clock::default();
        clock.include(Epoch::first(timeline));
        Agent { timeline, clock }
    }

    /// Its open epoch.
    #[inline]
    pub fn now(&self) -> Epoch {
        Epoch { timeline: self.timeline, time: self.clock.get(self.timeline as usize) }
    }

    /// Opens its next epoch, which no earlier release covers.
    pub fn tick(&mut self) {
        self.clock.include(self.now().next());
    }

    /// Adds all that it has done or acquired to the clock of a barrier, a semaphore or a word.
    pub fn release(&mut self, into: &mut Clock) {
        into.join(&self.clock);
        self.tick();
    }

    pub fn acquire(&mut self, released: &Clock) {
        self.clock.join(released);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn order_passes_along_a_chain_and_covers_only_what_came_before_the_release() {
        let [mut first, mut second, mut third] = [0, 1, 2].map(Agent::new);
        let [mut one, mut other] = [(); 2].map(|()| Clock::default());
        let before = first.now();
        first.release(&mut one);
        let after = first.now();
        second.acquire(&one);
        second.release(&mut other);
        assert!(!before.happens_before(&third.clock));
        third.acquire(&other);
        assert!(before.happens_before(&third.clock));
        assert!(!after.happens_before(&third.clock));
        assert!(!second.now().happens_before(&third.clock));
    }
}
