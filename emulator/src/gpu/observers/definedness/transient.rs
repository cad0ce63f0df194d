//! The marks of memory that loses its values while a kernel runs: stacks, and discarded lines.

use std::ops::Range;

use rustc_hash::FxHashMap;
use tilesim_isa::gpu::ByteSet;
use tilesim_isa::gpu::address::{STACK_END, split_stack};

use super::Mark;

const LINE: usize = ByteSet::LINE_BYTES;

/// By thread, from the stack's end downwards. What lies beyond a thread's marks is defined.
#[derive(Default)]
pub(super) struct StackMarks {
    threads: FxHashMap<usize, Vec<Mark>>,
    pub bytes: usize,
}

/// The places of some bytes among their thread's marks, which have the last byte first.
fn depths(address: u32, count: usize) -> Option<Range<usize>> {
    let end = usize::try_from(i64::from(STACK_END) - split_stack(address)?.1).ok()?;
    Some(end.checked_sub(count)?..end)
}

impl StackMarks {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.bytes == 0
    }

    /// Unless all are defined.
    pub fn get(&self, thread: usize, address: u32, count: usize) -> Option<Vec<Mark>> {
        let all = self.threads.get(&thread)?;
        let marks =
            depths(address, count)?.rev().map(|at| all.get(at).copied().unwrap_or_default());
        marks.clone().any(|mark| !mark.is_defined()).then(|| marks.collect())
    }

    pub fn set(&mut self, thread: usize, address: u32, marks: impl ExactSizeIterator<Item = Mark>) {
        let Some(depths) = depths(address, marks.len()) else { return };
        let all = self.threads.entry(thread).or_default();
        self.bytes += depths.end.saturating_sub(all.len());
        all.resize(all.len().max(depths.end), Mark::DEFINED);
        all[depths].iter_mut().rev().zip(marks).for_each(|(old, new)| *old = new);
    }

    pub fn define(&mut self, thread: usize, address: u32, count: usize) {
        if self.threads.contains_key(&thread) {
            self.set(thread, address, std::iter::repeat_n(Mark::DEFINED, count));
        }
    }
}

/// By buffer and line, a bit for each byte that this cluster has discarded and not written since.
#[derive(Default)]
pub(super) struct Discarded(FxHashMap<(usize, usize), u128>);

impl Discarded {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn bytes(&self) -> usize {
        64 * self.0.len()
    }

    pub fn add(&mut self, buffer: usize, offset: usize) {
        self.0.insert((buffer, offset / LINE), u128::MAX);
    }

    pub fn define(&mut self, buffer: usize, bytes: Range<usize>) {
        for byte in bytes {
            self.0.entry((buffer, byte / LINE)).and_modify(|line| *line &= !(1 << (byte % LINE)));
        }
    }

    pub fn has(&self, buffer: usize, byte: usize) -> bool {
        self.0.get(&(buffer, byte / LINE)).is_some_and(|line| line >> (byte % LINE) & 1 != 0)
    }
}
