//! Vector clocks.

/// For each timeline, the latest of its epochs that is known to be over. Epochs count from 1.
#[derive(Clone, Debug, Default)]
pub(crate) struct Clock(Vec<u32>);

impl Clock {
    #[inline]
    pub fn get(&self, timeline: usize) -> u32 {
        self.0.get(timeline).copied().unwrap_or(0)
    }

    pub fn raise(&mut self, timeline: usize, epoch: u32) {
        if timeline >= self.0.len() {
            self.0.resize(timeline + 1, 0);
        }
        self.0[timeline] = self.0[timeline].max(epoch);
    }

    pub fn join(&mut self, other: &Clock) {
        if other.0.len() > self.0.len() {
            self.0.resize(other.0.len(), 0);
        }
        self.0.iter_mut().zip(&other.0).for_each(|(own, &other)| *own = (*own).max(other));
    }

    /// The timelines that have an epoch over, with the latest.
    pub fn entries(&self) -> impl Iterator<Item = (usize, u32)> {
        self.0.iter().copied().enumerate().filter(|entry| entry.1 != 0)
    }

    pub fn clear(&mut self) {
        self.0.clear();
    }
}
