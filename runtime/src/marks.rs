//! Which bytes of a device's allocations have no value yet, from one launch to the next.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Mutex, MutexGuard, PoisonError};

use tilesim_isa::Site;
use tilesim_isa::gpu::{ByteSet, Unwritten};
use tilesim_isa::number::runs_of;

use crate::allocation::Allocation;

/// Filling a larger allocation would commit memory that its program may never touch. So only this
/// much at each end is filled, and the rest counts as defined.
const BYTES_AT_EACH_END: usize = 32 << 20;

/// By address. An allocation whose bytes are all defined has no entry, and so costs nothing.
#[derive(Default)]
pub struct Marks(Mutex<HashMap<usize, (Allocation, Unwritten)>>);

impl Marks {
    fn entries(&self) -> MutexGuard<'_, HashMap<usize, (Allocation, Unwritten)>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Fills new memory, which is unwritten from now on.
    pub fn allocate(&self, memory: Allocation, allocated_at: Site) {
        let (size, lead) = (memory.range().len(), memory.lead());
        if size == 0 || !memory.is_writable() {
            return;
        }
        let head = size.min(BYTES_AT_EACH_END);
        let tail = size.saturating_sub(BYTES_AT_EACH_END).max(head);
        [0..head, tail..size].into_iter().for_each(|part| memory.fill(part, Unwritten::FILL));
        let mut bytes = ByteSet::of(lead..lead + size);
        bytes.remove(lead + head..lead + tail);
        let unwritten = Unwritten { allocated_at, bytes, stretches: Vec::new() };
        self.entries().insert(memory.range().start, (memory, unwritten));
    }

    /// The allocation has been freed, or has gone where its writes cannot be followed.
    pub fn release(&self, address: usize) {
        self.entries().remove(&address);
    }

    /// The host has written a strided array, whose first element is at `first` in the allocation.
    /// Each axis has a size, and a stride in bytes.
    pub fn define(&self, address: usize, mut first: Range<usize>, mut axes: Vec<(usize, usize)>) {
        if axes.iter().any(|axis| axis.0 == 0) {
            return;
        }
        axes.retain(|axis| axis.0 > 1);
        axes.sort_by_key(|axis| std::cmp::Reverse(axis.1));
        while let Some((size, stride)) = axes.pop_if(|axis| axis.1 <= first.len()) {
            first.end += (size - 1) * stride;
        }
        self.change(address, |memory, bytes| {
            let (lead, size) = (memory.lead(), memory.range().len());
            let rows = axes.iter().fold(1, |rows: usize, axis| rows.saturating_mul(axis.0));
            // Rows that overlap could be countless.
            match rows <= size.min(2 * BYTES_AT_EACH_END) {
                true => remove_rows(bytes, first.start + lead..first.end + lead, &axes),
                false => *bytes = ByteSet::default(),
            }
        });
    }

    /// Unwritten bytes have been copied to these offsets of an allocation that has no lead.
    pub(crate) fn undefine(&self, memory: Allocation, site: &Site, mut runs: Vec<Range<usize>>) {
        let (mut entries, size) = (self.entries(), memory.range().len());
        if let Some((_, old)) = entries.get(&memory.range().start) {
            old.bytes.for_each_range(|run| runs.push(run));
        }
        runs.sort_by_key(|run| run.start);
        let (mut bytes, mut end) = (ByteSet::of(0..size), 0);
        for run in runs.into_iter().chain(std::iter::once(size..size)) {
            bytes.remove(end..run.start.max(end));
            end = end.max(run.end);
        }
        let unwritten = Unwritten { allocated_at: site.clone(), bytes, stretches: Vec::new() };
        entries.insert(memory.range().start, (memory, unwritten));
    }

    /// As offsets in the allocation's buffer.
    pub(crate) fn of(&self, memory: &Allocation) -> Option<Unwritten> {
        let entries = self.entries();
        let entry = entries.get(&memory.range().start).filter(|it| it.0.range() == memory.range());
        entry.map(|it| it.1.clone())
    }

    /// The runs of unwritten bytes among some offsets of an allocation that has no lead.
    pub(crate) fn within(&self, memory: &Allocation, offsets: Range<usize>) -> Vec<Range<usize>> {
        const LINE: usize = ByteSet::LINE_BYTES;
        let (Some(unwritten), mut runs) = (self.of(memory), Vec::<Range<usize>>::new()) else {
            return Vec::new();
        };
        for start in (offsets.start / LINE * LINE..offsets.end).step_by(LINE) {
            let wanted = offsets.start.saturating_sub(start)..(offsets.end - start).min(LINE);
            for Range { start: first, end } in
                runs_of(unwritten.bytes.line(start) & ByteSet::mask(&wanted))
            {
                match runs.last_mut() {
                    Some(last) if last.end == start + first => last.end = start + end,
                    _ => runs.push(start + first..start + end),
                }
            }
        }
        runs
    }

    /// A launch has left only these of the bytes that it got from [`Marks::of`].
    pub(crate) fn commit(&self, address: usize, left: &ByteSet) {
        // Another thread may have defined more in the meantime.
        self.change(address, |_, bytes| bytes.intersect(left));
    }

    fn change(&self, address: usize, change: impl FnOnce(&Allocation, &mut ByteSet)) {
        let mut entries = self.entries();
        if let Some((memory, unwritten)) = entries.get_mut(&address) {
            change(memory, &mut unwritten.bytes);
            if unwritten.bytes.is_empty() {
                entries.remove(&address);
            }
        }
    }
}

fn remove_rows(bytes: &mut ByteSet, first: Range<usize>, axes: &[(usize, usize)]) {
    let Some((&(size, stride), inner)) = axes.split_first() else { return bytes.remove(first) };
    for shift in (0..size).map(|at| at * stride) {
        remove_rows(bytes, first.start + shift..first.end + shift, inner);
    }
}
