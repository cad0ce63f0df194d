//! Happens-before among pieces of work.

use std::collections::HashMap;

use tilesim_emulator::check::{Clock, Epoch};

#[derive(Default)]
pub(super) struct Order {
    /// The latest time of each timeline. A timeline is any chain of work, and no stream's own, so
    /// there are only about as many as there is work that may overlap.
    ends: Vec<u32>,
    /// What the host has waited for. Its threads count as one, since their own locks cannot be seen.
    pub host: Clock,
    gpus: HashMap<usize, Submitted>,
    /// How many have been created.
    pub streams: usize,
    /// tilesim does not model time, but programs divide by it.
    milliseconds: f64,
}

/// The work of one GPU.
#[derive(Default)]
pub(super) struct Submitted {
    pub all: Clock,
    /// That of its legacy stream, and of the streams that take turns with that.
    pub blocking: Clock,
}

impl Order {
    pub fn of(&mut self, gpu: usize) -> &mut Submitted {
        self.gpus.entry(gpu).or_default()
    }

    pub fn pass_time(&mut self) {
        self.milliseconds += 1.0;
    }

    /// No two readings are equal.
    pub fn read_time(&mut self) -> f64 {
        self.milliseconds += 0.001;
        self.milliseconds
    }

    /// Gives an epoch to work that comes after `clock`, and adds it to that.
    pub fn place(&mut self, clock: &mut Clock, preferred: Option<Epoch>) -> Epoch {
        let is_free = |&timeline: &usize| clock.get(timeline) == self.ends[timeline];
        let mut timelines =
            preferred.map(|it| it.timeline as usize).into_iter().chain(0..self.ends.len());
        let timeline = timelines.find(is_free).unwrap_or(self.ends.len());
        if timeline == self.ends.len() {
            self.ends.push(0);
        }
        let epoch = Epoch { timeline: timeline as u32, time: self.ends[timeline] }.next();
        self.ends[timeline] = epoch.time;
        clock.include(epoch);
        epoch
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_timeline_is_shared_only_by_work_in_order() {
        let (mut order, [mut one, mut other]) = (Order::default(), <[Clock; 2]>::default());
        let (first, second) = (order.place(&mut one, None), order.place(&mut other, None));
        assert!(!first.happens_before(&other) && !second.happens_before(&one));
        for _ in 0..100 {
            order.place(&mut other, Some(second));
            one.join(&other);
            let later = order.place(&mut one, Some(first));
            assert!(!later.happens_before(&other));
        }
        assert_eq!(order.ends.len(), 2);
    }
}
