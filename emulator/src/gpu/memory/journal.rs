//! What a launch has done to the memory that it was lent, so that the lender need not copy it.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use rustc_hash::FxHashMap;
use tilesim_isa::gpu::ByteSet;

use crate::has_room;

/// Old bytes are saved a page at a time, but only those that the launch changed are put back.
const PAGE_BYTES: usize = 4096;
/// Reads are noted in pieces of this size.
pub(super) const CHUNK_BYTES: usize = 64 << 10;
/// The process is asked for room again after so many pages.
const PAGES_AT_ONCE: usize = 1 << 14;

pub enum Lent<'a> {
    ReadOnly(&'a [u8]),
    Writable(&'a mut [u8]),
}

impl Lent<'_> {
    pub fn bytes(&self) -> &[u8] {
        match self {
            Lent::ReadOnly(bytes) => bytes,
            Lent::Writable(bytes) => bytes,
        }
    }
}

struct Page {
    old: [u8; PAGE_BYTES],
    is_changed: [u64; PAGE_BYTES / 64],
}

pub struct Journal {
    /// By buffer and start.
    pages: FxHashMap<(usize, usize), Box<Page>>,
    /// For each buffer, its size and whether each chunk was read or written.
    touched: Vec<(usize, Vec<AtomicBool>)>,
    /// Whether writes were dropped, since the process had no room for the old bytes.
    pub is_full: bool,
    /// For each buffer, the bytes that still have no value.
    pub unwritten: Vec<ByteSet>,
}

impl Journal {
    pub(in crate::gpu) fn new(buffers: &[Lent]) -> Journal {
        let chunks = |size: usize| (0..size.div_ceil(CHUNK_BYTES)).map(|_| false.into()).collect();
        let touched = buffers.iter().map(|it| it.bytes().len()).map(|size| (size, chunks(size)));
        Journal {
            pages: FxHashMap::default(),
            touched: touched.collect(),
            is_full: false,
            unwritten: Vec::new(),
        }
    }

    /// The parts of a buffer that the launch may have read or written, in order.
    pub fn touched(&self, buffer: usize) -> impl Iterator<Item = Range<usize>> {
        let (size, chunks) = &self.touched[buffer];
        let starts = (0..).step_by(CHUNK_BYTES).zip(chunks).filter(|it| it.1.load(Relaxed));
        starts.map(|(start, _)| start..(start + CHUNK_BYTES).min(*size))
    }

    /// Each run of changed bytes: its buffer, its offset and what it held. None crosses a chunk.
    pub fn changes(&self) -> impl Iterator<Item = (usize, usize, &[u8])> {
        self.pages.iter().flat_map(|(&(buffer, start), page)| {
            let runs = (0..).step_by(64).zip(page.is_changed).flat_map(|(first, mut rest)| {
                std::iter::from_fn(move || {
                    let skipped = (rest != 0).then(|| rest.trailing_zeros())?;
                    let end = skipped + (rest >> skipped).trailing_ones();
                    rest &= u64::MAX.unbounded_shl(end);
                    Some(first + skipped as usize..first + end as usize)
                })
            });
            runs.map(move |run| (buffer, start + run.start, &page.old[run]))
        })
    }

    /// Leaves the buffers as they were before the run.
    pub fn undo(&self, buffers: &mut [Lent]) {
        for (buffer, offset, old) in self.changes() {
            if let Lent::Writable(all) = &mut buffers[buffer] {
                all[offset..][..old.len()].copy_from_slice(old);
            }
        }
    }

    /// Counts what another run on the same buffers has touched as touched by this one.
    pub fn share_touches(&self, other: &Journal) {
        for buffer in 0..other.touched.len() {
            other.touched(buffer).for_each(|part| self.touch(buffer, part));
        }
    }

    pub fn has_changed(&self, buffer: usize) -> bool {
        self.pages.keys().any(|key| key.0 == buffer)
    }

    #[inline]
    pub(super) fn touch(&self, buffer: usize, bytes: Range<usize>) {
        let Some((_, chunks)) = self.touched.get(buffer) else { return };
        for chunk in &chunks[bytes.start / CHUNK_BYTES..bytes.end.div_ceil(CHUNK_BYTES)] {
            // A store would take the cache line from the other threads.
            if !chunk.load(Relaxed) {
                chunk.store(true, Relaxed);
            }
        }
    }

    /// Comes before a write within one page, and says whether it may go ahead.
    pub(super) fn save(&mut self, buffer: usize, offset: usize, old: &[u8]) -> bool {
        if buffer >= self.touched.len() || self.is_full {
            return !self.is_full;
        }
        let (count, first) = (self.pages.len(), offset % PAGE_BYTES);
        let page = self.pages.entry((buffer, offset - first)).or_insert_with(|| {
            let room = 2 * PAGES_AT_ONCE * size_of::<Page>();
            self.is_full = count % PAGES_AT_ONCE == PAGES_AT_ONCE / 2 && !has_room(room as u64);
            Box::new(Page { old: [0; PAGE_BYTES], is_changed: [0; PAGE_BYTES / 64] })
        });
        let (mut at, end) = (first, first + old.len());
        while at < end {
            let (word, stop) = (&mut page.is_changed[at / 64], end.min((at / 64 + 1) * 64));
            let mask = (u64::MAX >> (64 - (stop - at))) << (at % 64);
            if *word & mask == 0 {
                page.old[at..stop].copy_from_slice(&old[at - first..stop - first]);
            } else {
                for at in (at..stop).filter(|at| *word >> (at % 64) & 1 == 0) {
                    page.old[at] = old[at - first];
                }
            }
            (*word, at) = (*word | mask, stop);
        }
        true
    }
}
