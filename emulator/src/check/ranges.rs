//! A value for every bit of a buffer, kept once for each stretch that shares it.

use std::collections::BTreeMap;
use std::ops::Range;

use smallvec::SmallVec;

use super::Budget;

pub(crate) trait Value: Clone + PartialEq + Default {
    fn heap_bytes(&self) -> usize {
        0
    }

    /// What its entry takes, in a tree whose nodes are half full.
    fn bytes(&self) -> u64 {
        (2 * size_of::<(u64, Self)>() + self.heap_bytes()) as u64
    }
}

impl Value for bool {}
impl Value for u32 {}
impl<T: Copy + PartialEq> Value for Option<T> {}

impl<T: Clone + PartialEq> Value for SmallVec<[T; 1]> {
    fn heap_bytes(&self) -> usize {
        if self.len() > 1 { 2 * size_of_val(&self[..]) } else { 0 }
    }
}

/// Each entry holds up to the next. The first is at 0, and no two neighbours are equal.
pub(crate) struct Ranges<T>(BTreeMap<u64, T>);

impl<T: Value> Default for Ranges<T> {
    fn default() -> Self {
        Ranges(BTreeMap::from([(0, T::default())]))
    }
}

impl<T: Value> Ranges<T> {
    /// Gives every bit the default. Only that one entry is free of charge.
    pub fn clear(&mut self, budget: &mut Budget) {
        if self.uniform() != Some(&T::default()) {
            budget.refund(
                std::mem::take(self).0.values().map(T::bytes).sum::<u64>() - T::default().bytes(),
            );
        }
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

    /// Does nothing once the budget has refused.
    pub fn set(&mut self, range: Range<u64>, value: T, budget: &mut Budget) {
        let mut entries = self.0.range_mut(..=range.end);
        let Some((&last, after)) = entries.next_back() else { return };
        if range.is_empty()
            || (last <= range.start && *after == value)
            || budget.refusal().is_some()
        {
            return;
        }
        // A loop mostly rewrites just the stretch that it wrote before.
        if last == range.end
            && *after != value
            && let Some((&start, old)) = entries.next_back()
            && start == range.start
            && entries.next_back().is_none_or(|(_, before)| *before != value)
        {
            budget.charge(value.bytes());
            return budget.refund(std::mem::replace(old, value).bytes());
        }
        let (after, mut freed) = (after.clone(), 0);
        while let Some((&start, _)) = self.0.range(range.start..=range.end).next() {
            freed += self.0.remove(&start).map_or(0, |old| old.bytes());
        }
        if after != value {
            budget.charge(after.bytes());
            self.0.insert(range.end, after);
        }
        if self.0.range(..range.start).next_back().is_none_or(|(_, before)| *before != value) {
            budget.charge(value.bytes());
            self.0.insert(range.start, value);
        }
        budget.refund(freed);
    }

    pub fn update(
        &mut self,
        range: &Range<u64>,
        budget: &mut Budget,
        mut change: impl FnMut(&T) -> T,
    ) {
        let mut changed = SmallVec::<[_; 2]>::new();
        self.for_each(range, |stretch, old| changed.push((stretch, change(old))));
        changed.into_iter().for_each(|(stretch, new)| self.set(stretch, new, budget));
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
            writes in prop::collection::vec((0..16u64, 0..16u64, 0..3u32), 0..20),
        ) {
            let (mut ranges, mut array) = (Ranges::default(), [0; 32]);
            let mut budget = Budget::new(Budget::LIMIT);
            for (start, length, value) in writes {
                ranges.set(start..start + length, value, &mut budget);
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

    #[test]
    fn the_budget_counts_what_is_kept_and_not_what_was_written() {
        let (mut ranges, mut budget) = (Ranges::default(), Budget::new(100 * true.bytes()));
        for round in 0..1000 {
            (0..40).for_each(|at| ranges.set(2 * at..2 * at + 1, true, &mut budget));
            if round % 2 == 0 {
                ranges.clear(&mut budget)
            } else {
                ranges.set(0..80, false, &mut budget)
            }
        }
        assert!(budget.refusal().is_none());
        (0..1000).for_each(|at| ranges.set(2 * at..2 * at + 1, true, &mut budget));
        assert!(budget.refusal().is_some() && ranges.0.len() < 110);
    }
}
