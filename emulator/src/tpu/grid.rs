//! The steps of a grid, and how cores share them.

use std::ops::Range;

use tilesim_isa::tpu::GridAxis;

pub(super) struct Grid {
    pub sizes: Vec<u64>,
    parallel: Vec<bool>,
    /// The first parallel axis with more than one step.
    split_axis: Option<usize>,
}

/// A box of grid steps, never empty, that is walked with the last axis fastest.
pub(super) struct Steps(Vec<Range<u64>>);

impl Grid {
    /// Dynamic sizes are the leading `inputs`. A negative one gives no steps.
    pub fn new(axes: &[GridAxis], inputs: &[&[u8]]) -> Grid {
        let mut bounds = inputs.iter().filter_map(|bytes| bytes.first_chunk());
        let mut next_bound = || bounds.next().map_or(0, |&b| i32::from_le_bytes(b).max(0) as u64);
        let sizes: Vec<_> = axes.iter().map(|a| a.size.unwrap_or_else(&mut next_bound)).collect();
        let split_axis = axes.iter().zip(&sizes).position(|(a, &size)| a.parallel && size > 1);
        Grid { sizes, parallel: axes.iter().map(|axis| axis.parallel).collect(), split_axis }
    }

    pub fn has_parallel_axis(&self) -> bool {
        self.split_axis.is_some()
    }

    /// How many combinations of indices the parallel axes have.
    pub fn parallel_indices(&self) -> u64 {
        let axes = self.sizes.iter().zip(&self.parallel).filter(|axis| *axis.1);
        axes.fold(1, |all, (&size, _)| size.saturating_mul(all))
    }

    /// A step's place in the order of the whole grid.
    pub fn number(&self, step: &[u64]) -> u64 {
        let axes = step.iter().zip(&self.sizes);
        axes.fold(0, |number: u64, (&at, &size)| number.wrapping_mul(size).wrapping_add(at))
    }

    /// The indices of the step with this number, from the last axis to the first.
    fn indices(&self, mut number: u64) -> impl Iterator<Item = u64> {
        self.sizes.iter().rev().map(move |&size| {
            let index = number % size;
            number /= size;
            index
        })
    }

    pub fn step(&self, number: u64) -> Vec<u64> {
        let mut step: Vec<_> = self.indices(number).collect();
        step.reverse();
        step
    }

    /// Whether two numbered steps agree on every parallel axis.
    pub fn share_parallel_index(&self, one: u64, other: u64) -> bool {
        let mut axes = self.indices(one).zip(self.indices(other)).zip(self.parallel.iter().rev());
        one == other || axes.all(|((one, other), parallel)| one == other || !parallel)
    }

    /// Only the step with this number.
    pub fn single(&self, number: u32) -> Steps {
        Steps(self.step(number.into()).into_iter().map(|at| at..at + 1).collect())
    }

    /// The steps of one of `cores` cores, if it has any.
    pub fn share(&self, core: u32, cores: u32) -> Option<Steps> {
        let mut ranges: Vec<_> = self.sizes.iter().map(|&size| 0..size).collect();
        match self.split_axis {
            Some(axis) => {
                let boundary =
                    |core: u32| (self.sizes[axis] * u64::from(core)).div_ceil(cores.into());
                ranges[axis] = boundary(core)..boundary(core + 1);
            }
            None if core > 0 => return None,
            None => {}
        }
        (!ranges.iter().any(Range::is_empty)).then_some(Steps(ranges))
    }
}

impl Steps {
    /// Stands in for a core that has no steps, and is never walked.
    pub fn none() -> Steps {
        Steps(Vec::new())
    }

    /// Up to `count` boxes that follow one another, cut along the first axis that has several steps.
    pub fn split(self, count: usize) -> impl Iterator<Item = Steps> {
        let length = |range: &Range<u64>| range.end - range.start;
        let axis = self.0.iter().position(|range| length(range) > 1);
        let count = axis.map_or(1, |axis| length(&self.0[axis]).min(count as u64));
        (0..count).map(move |part| {
            let mut ranges = self.0.clone();
            if let Some(range) = axis.map(|axis| &mut ranges[axis]) {
                let boundary = |part: u64| {
                    (u128::from(length(range)) * u128::from(part) / count as u128) as u64
                };
                *range = range.start + boundary(part)..range.start + boundary(part + 1);
            }
            Steps(ranges)
        })
    }

    pub fn first(&self) -> Vec<u64> {
        self.0.iter().map(|range| range.start).collect()
    }

    /// Moves `step` on, and says whether there was another.
    pub fn advance(&self, step: &mut [u64]) -> bool {
        for (index, range) in step.iter_mut().zip(&self.0).rev() {
            *index += 1;
            if *index < range.end {
                return true;
            }
            *index = range.start;
        }
        false
    }
}
