//! Picks repairs from candidates by checking them.

use super::{Check, Rule};
use tilesim_isa::Target;

/// The largest size of a dimension. Products of two, in bits, stay within 64 bits.
pub(super) const MAX_SIZE: u64 = 1 << 28;

/// Round sizes on either side of `size`, nearest first.
pub(super) fn sizes_near(size: u64) -> Vec<u64> {
    let size = size.min(MAX_SIZE);
    let around = |step: u64| [size.saturating_sub(1) / step * step, (size / step + 1) * step, step];
    let mut sizes: Vec<u64> = (3..=10).flat_map(|log| around(1 << log)).collect();
    sizes.retain(|&near| near != 0 && near != size);
    sizes.sort_by_key(|&near| (near.abs_diff(size), u64::MAX - near));
    sizes.dedup();
    sizes
}

/// The first few of each group that no longer break `error`'s rule, with those that break no rule
/// at all in front.
pub(super) fn mending<C: Check>(
    groups: impl IntoIterator<Item = Vec<C>>,
    target: Target,
    error: &C::Error,
) -> Vec<C> {
    const PER_GROUP: usize = 3;
    let (mut passing, mut partial) = (Vec::new(), Vec::new());
    for group in groups {
        let (passing_end, partial_end) = (passing.len() + PER_GROUP, partial.len() + PER_GROUP);
        for candidate in group {
            match candidate.check(target) {
                Ok(()) => passing.push(candidate),
                Err(next) if next.name() != error.name() => partial.push(candidate),
                Err(_) => {}
            }
        }
        passing.truncate(passing_end);
        partial.truncate(partial_end);
    }
    passing.append(&mut partial);
    passing
}

/// A copy of `config` for each value, changed by `set`.
pub(super) fn varied<C: Clone, T>(
    config: &C,
    values: impl IntoIterator<Item = T>,
    set: impl Fn(&mut C, T),
) -> Vec<C> {
    let changed = |value| {
        let mut copy = config.clone();
        set(&mut copy, value);
        copy
    };
    values.into_iter().map(changed).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn near_sizes_start_with_the_neighbouring_multiples_of_eight() {
        assert_eq!(sizes_near(100)[..4], [104, 96, 112, 128]);
        assert_eq!(sizes_near(64)[..4], [72, 56, 80, 48]);
        assert_eq!(sizes_near(0)[..2], [8, 16]);
    }
}
