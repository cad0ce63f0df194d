//! The nearest block shapes that are legal.

use super::{BlockSpecError, Subject, vector_tile};
use tilesim_isa::tpu::{LANES, SUBLANES};

impl BlockSpecError {
    /// Block shapes that mend the error, nearest first.
    pub(in crate::config) fn legal_blocks(&self) -> Vec<Vec<Option<u64>>> {
        let Some(Subject { array_shape: array, block_shape: block, .. }) = self.subject() else {
            return Vec::new();
        };
        let whole = array.iter().copied().map(Some);
        let multiples = |size: u64, tile: u64| {
            [size / tile * tile, size.checked_next_multiple_of(tile).unwrap_or(0)]
        };
        // A size that is already legal is its own nearest. No block outgrows its array.
        let nearest = |axis: usize, options: &[u64]| {
            let size = block[axis].unwrap_or(1);
            let is_useful = |option: &u64| *option == size || (1..array[axis]).contains(option);
            let mut options: Vec<_> = options.iter().copied().filter(is_useful).collect();
            options.push(array[axis]);
            options.sort_by_key(|&option| (option.abs_diff(size), option));
            options.dedup();
            if options[0] == size {
                return vec![block[axis]];
            }
            options.into_iter().map(Some).collect()
        };
        match self {
            Self::RankMismatch(_) => {
                let kept = &block[block.len().saturating_sub(array.len())..];
                let leading = whole.take(array.len() - kept.len());
                vec![leading.chain(kept.iter().copied()).collect()]
            }
            Self::Size(_) => {
                let clamp = |(size, extent): (&Option<u64>, &u64)| {
                    size.map(|size| if size == 0 { *extent } else { size.min(*extent) })
                };
                vec![block.iter().zip(array).map(clamp).collect()]
            }
            Self::RankOne { dtype, .. } => {
                let size = block[0].unwrap_or(1);
                let [below, above] = multiples(size, SUBLANES * LANES);
                let powers = [1 << size.ilog2(), size.checked_next_power_of_two().unwrap_or(0)];
                let [lower, higher] = powers.map(|power| power.max(vector_tile(*dtype)));
                let options = nearest(0, &[below, above, lower, higher]);
                options.into_iter().map(|size| vec![size]).collect()
            }
            Self::LastTwoDimensions { .. } => {
                let leading = block.len() - 2;
                let [rows, columns] = [(leading, SUBLANES), (leading + 1, LANES)]
                    .map(|(axis, tile)| nearest(axis, &multiples(block[axis].unwrap_or(1), tile)));
                let pairs = rows.iter().flat_map(|&row| columns.iter().map(move |&c| [row, c]));
                pairs.map(|pair| [&block[..leading], &pair].concat()).collect()
            }
            _ => Vec::new(),
        }
    }
}
