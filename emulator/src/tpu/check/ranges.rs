//! A value for every bit of a buffer, kept once for each stretch that shares it.

use std::collections::BTreeMap;
use std::ops::Range;

/// Each entry holds up to the next. The first is at 0, and no two neighbours are equal.
pub(in crate::tpu) struct Ranges<T>(BTreeMap<u64, T>);

impl<T: Clone + PartialEq + Default> Default for Ranges<T> {
    fn default() -> Self {
        Ranges::all(T::default())
    }
}

impl<T: Clone + PartialEq> Ranges<T> {
    pub fn all(value: T) -> Self {
        Ranges(BTreeMap::from([(0, value)]))
    }

    /// The value, if it is the same everywhere.
    pub fn uniform(&self) -> Option<&T> {
        self.0.values().next().filter(|_| self.0.len() == 1)
    }

    /// Visits the stretches of `range` in order.
    pub fn for_each(&self, range: &Range<u64>, mut visit: impl FnMut(Range<u64>, &T)) {
        let Some((_, mut value)) = self.0.range(..=range.start).next_back() else { return };
        if range.is_empty() {
            return;
        }
        let mut start = range.start;
        for (&end, next) in self.0.range(range.start + 1..range.end) {
            visit(start..end, value);
            (start, value) = (end, next);
        }
        visit(start..range.end, value);
    }

    pub fn set(&mut self, range: Range<u64>, value: T) {
        let mut entries = self.0.range_mut(..=range.end);
        let Some((&last, after)) = entries.next_back() else { return };
        if range.is_empty() || (last <= range.start && *after == value) {
            return;
        }
        // A loop mostly rewrites just the stretch that it wrote before.
        if last == range.end
            && *after != value
            && let Some((&start, old)) = entries.next_back()
            && start == range.start
            && entries.next_back().is_none_or(|(_, before)| *before != value)
        {
            *old = value;
            return;
        }
        let after = after.clone();
        while let Some((&start, _)) = self.0.range(range.start..=range.end).next() {
            self.0.remove(&start);
        }
        if after != value {
            self.0.insert(range.end, after);
        }
        if self.0.range(..range.start).next_back().is_none_or(|(_, before)| *before != value) {
            self.0.insert(range.start, value);
        }
    }

    pub fn update(&mut self, range: &Range<u64>, mut change: impl FnMut(&T) -> T) {
        let mut changed = smallvec::SmallVec::<[_; 2]>::new();
        self.for_each(range, |stretch, old| changed.push((stretch, change(old))));
        changed.into_iter().for_each(|(stretch, new)| self.set(stretch, new));
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(0), ..ProptestConfig::default() })]

        #[test]
        fn ranges_equal_an_array_and_stay_merged(
            writes in prop::collection::vec((0..16u64, 0..16u64, 0..3u8), 0..20),
        ) {
            let (mut ranges, mut array) = (Ranges::all(0), [0; 32]);
            for (start, length, value) in writes {
                ranges.set(start..start + length, value);
                array[start as usize..][..length as usize].fill(value);
            }
            let mut read = [9; 32];
            for part in [0..7, 7..32] {
                ranges.for_each(&part, |at, &v| read[at.start as usize..at.end as usize].fill(v));
            }
            prop_assert_eq!(read, array);
            prop_assert_eq!(ranges.0.len(), array.chunk_by(|a, b| a == b).count());
        }
    }
}
