//! What a launch has done to the memory that it was lent, so that the lender need not copy it.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use rustc_hash::FxHashMap;
use tilesim_isa::gpu::{ByteSet, Unwritten};
use tilesim_isa::number::runs_of;

use super::accessed::{Accessed, Use};
use super::page::{CHUNK_BYTES, Coverage, PAGE_BYTES, PageMask};
use crate::has_room;

/// The process is asked for room again once so much more has been saved.
const BYTES_AT_ONCE: usize = 64 << 20;

type Page = [u8; PAGE_BYTES];

/// What most outputs hold before a launch, and need not be saved: zeros, or the fill of new memory.
static BLANKS: [Page; 2] = {
    let (mut filled, mut at) = ([0; PAGE_BYTES], 0);
    while at < PAGE_BYTES {
        filled[at] = Unwritten::FILL[at % 2];
        at += 1;
    }
    [[0; PAGE_BYTES], filled]
};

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

    /// A launch writes to a copy of what is read-only, so that stays as it is.
    pub fn put(&mut self, offset: usize, bytes: &[u8]) {
        if let Lent::Writable(all) = self {
            all[offset..][..bytes.len()].copy_from_slice(bytes);
        }
    }
}

/// What a chunk held. A page is saved whole, but only the bytes that were written are put back.
#[derive(Default)]
pub(super) struct Saved {
    changed: Coverage,
    /// The pages that held the fill.
    filled: u128,
    /// Those that were not blank, by their numbers.
    pages: Vec<(usize, Box<Page>)>,
}

impl Saved {
    /// Comes before a change to some `bytes` of a page that holds `old`.
    pub fn save(&mut self, number: usize, old: &[u8], bytes: PageMask) {
        if !self.changed.add(number, bytes).is_empty() {
            return;
        }
        match BLANKS.iter().position(|blank| blank.starts_with(old)) {
            Some(blank) => self.filled |= (blank as u128) << number,
            None => {
                let mut page = Box::new([0; PAGE_BYTES]);
                page[..old.len()].copy_from_slice(old);
                self.pages.push((number, page));
            }
        }
    }

    fn old(&self, number: usize) -> &Page {
        let saved = self.pages.iter().find(|page| page.0 == number);
        saved.map_or(&BLANKS[(self.filled >> number & 1) as usize], |page| &page.1)
    }
}

pub struct Journal {
    /// By buffer and start.
    chunks: FxHashMap<(usize, usize), Saved>,
    /// How many pages they have saved, and how many they may before the process is asked for room.
    saved_pages: usize,
    assured_pages: usize,
    /// For each buffer, its size and whether each chunk was read or written.
    touched: Vec<(usize, Vec<AtomicBool>)>,
    /// For each buffer, or else for none.
    pub(super) accessed: Vec<Accessed>,
    /// Whether writes were dropped, since the process had no room for the old bytes.
    pub is_full: bool,
    /// For each buffer, the bytes that still have no value.
    pub unwritten: Vec<ByteSet>,
}

impl Journal {
    pub(in crate::gpu) fn new(buffers: &[Lent], notes_uses: bool) -> Journal {
        let chunks = |size: usize| (0..size.div_ceil(CHUNK_BYTES)).map(|_| false.into()).collect();
        let touched = buffers.iter().map(|it| it.bytes().len()).map(|size| (size, chunks(size)));
        let noted = buffers.iter().filter(|_| notes_uses);
        Journal {
            accessed: noted.map(|it| Accessed::new(it.bytes().len())).collect(),
            chunks: FxHashMap::default(),
            saved_pages: 0,
            assured_pages: BYTES_AT_ONCE / 2 / PAGE_BYTES,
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

    /// The bytes of a buffer that are used `how`, and in none of the ways of `unless`. There are none
    /// without [`Options::notes_uses`](crate::Options::notes_uses).
    pub fn used(&self, buffer: usize, how: Use, unless: &[Use]) -> Vec<Range<usize>> {
        self.accessed.get(buffer).map(|it| it.runs(how, unless)).unwrap_or_default()
    }

    /// Each run of changed bytes: its buffer, its offset and what it held. None crosses a chunk.
    pub fn changes(&self) -> impl Iterator<Item = (usize, usize, &[u8])> {
        self.chunks.iter().flat_map(|(&(buffer, start), saved)| {
            runs_of(saved.changed.pages()).flatten().flat_map(move |page| {
                let (start, old) = (start + page * PAGE_BYTES, saved.old(page));
                saved
                    .changed
                    .get(page)
                    .runs()
                    .map(move |run| (buffer, start + run.start, &old[run]))
            })
        })
    }

    /// Leaves the buffers as they were before the launch.
    pub fn undo(&self, buffers: &mut [Lent]) {
        self.changes().for_each(|(buffer, offset, old)| buffers[buffer].put(offset, old));
    }

    /// Counts what another run on the same buffers has touched as touched by this one.
    pub fn share_touches(&self, other: &Journal) {
        for buffer in 0..other.touched.len() {
            other.touched(buffer).for_each(|part| self.touch(buffer, part));
        }
    }

    pub fn has_changed(&self, buffer: usize) -> bool {
        self.chunks.iter().any(|(key, saved)| key.0 == buffer && saved.changed.pages() != 0)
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

    /// Comes before writes to so many pages, and says whether they may go ahead.
    pub(super) fn has_room_for(&mut self, pages: usize) -> bool {
        if !self.is_full && self.saved_pages + pages > self.assured_pages {
            self.is_full = !has_room((2 * BYTES_AT_ONCE + pages * PAGE_BYTES) as u64);
            self.assured_pages = self.saved_pages + pages + BYTES_AT_ONCE / PAGE_BYTES;
        }
        !self.is_full
    }

    /// Lends the part for the chunk at a buffer and a start, unless that buffer is the launch's own.
    pub(super) fn take(&mut self, chunk: (usize, usize)) -> Option<Saved> {
        self.touched.get(chunk.0)?;
        let saved = self.chunks.remove(&chunk).unwrap_or_default();
        self.saved_pages -= saved.pages.len();
        Some(saved)
    }

    pub(super) fn put(&mut self, chunk: (usize, usize), saved: Saved) {
        self.saved_pages += saved.pages.len();
        self.chunks.insert(chunk, saved);
    }
}
