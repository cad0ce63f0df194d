//! Publishes writes to one chunk of a buffer. Chunks share nothing, so each may have a thread.

use tilesim_isa::gpu::ByteSet;
use tilesim_isa::number::runs_of;

use super::journal::Saved;
use super::overlay::Page;
use super::page::{CHUNK_BYTES, Coverage, PAGE_BYTES};

/// A page of some cluster's, with its buffer and its start.
pub(super) type Write<'a> = ((usize, usize), &'a mut Page);

pub(super) struct Chunk<'a, 'p> {
    /// Its buffer and its start.
    pub place: (usize, usize),
    pub bytes: &'a mut [u8],
    /// In the order of the clusters.
    pub writes: &'a mut [Write<'p>],
    /// All that the launch has written to it.
    pub written: Coverage,
    /// If it has a journal.
    pub saved: Option<Saved>,
    pub outcome: Outcome,
}

#[derive(Default)]
pub(super) struct Outcome {
    /// A bit for each page that the writes have touched.
    pages: u128,
    pub has_changed: bool,
    /// Whether the launch had written one of the bytes before.
    pub has_rewritten: bool,
}

impl Chunk<'_, '_> {
    pub fn publish(&mut self) {
        let Chunk { bytes, writes, written, saved, outcome, .. } = self;
        for ((_, start), page) in writes.iter_mut() {
            let (number, offset) = (*start % CHUNK_BYTES / PAGE_BYTES, *start % CHUNK_BYTES);
            let end = bytes.len().min(offset + PAGE_BYTES);
            let (old, mask) = (&mut bytes[offset..end], page.written);
            outcome.pages |= 1 << number;
            outcome.has_rewritten |= !written.add(number, mask).and(mask).is_empty();
            page.has_changed = mask.runs().any(|run| old[run.clone()] != page.bytes[run]);
            if !page.has_changed {
                continue;
            }
            outcome.has_changed = true;
            saved.iter_mut().for_each(|saved| saved.save(number, old, mask));
            for run in mask.runs() {
                for (old, new) in old[run.clone()].iter_mut().zip(&mut page.bytes[run]) {
                    (*old, *new) = (*new, *old ^ *new);
                }
            }
        }
    }

    /// Takes what has been published out of its buffer's unwritten bytes.
    pub fn define(&self, unwritten: &mut ByteSet) {
        if unwritten.is_empty() {
            return;
        }
        let (start, whole) = (|page| self.place.1 + page * PAGE_BYTES, self.written.whole_pages());
        let pages = if whole == u128::MAX { whole } else { self.outcome.pages };
        runs_of(pages & whole).for_each(|run| unwritten.remove(start(run.start)..start(run.end)));
        for page in runs_of(pages & !whole).flatten() {
            let mask = self.written.get(page);
            for line in (start(page)..start(page + 1)).step_by(ByteSet::LINE_BYTES) {
                unwritten.remove_from_line(line, mask.line(line));
            }
        }
    }
}
