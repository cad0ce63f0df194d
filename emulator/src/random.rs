//! SplitMix64. It is spelt out because a seed must replay in every release.

#[derive(Clone, Copy)]
pub(crate) struct Random(pub u64);

impl Random {
    pub fn next(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ (mixed >> 31)
    }

    /// A state that depends on each of `words`, and on their order.
    pub fn seeded(words: impl IntoIterator<Item = u32>) -> Random {
        Random(words.into_iter().fold(0, |state, word| Random(state ^ u64::from(word)).next()))
    }

    /// Fisher and Yates.
    pub fn shuffle<T>(&mut self, order: &mut [T]) {
        for last in (1..order.len()).rev() {
            order.swap(last, (self.next() % (last as u64 + 1)) as usize);
        }
    }
}
