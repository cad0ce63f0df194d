//! The pieces in which writes to global memory are kept, published and taken back.

use std::array::from_fn;
use std::ops::Range;

use rustc_hash::FxHashMap;
use tilesim_isa::gpu::ByteSet;

/// What a warp's usual vector store covers.
pub(super) const PAGE_BYTES: usize = 512;
/// A chunk has a bit for each of its pages in a `u128`.
pub(super) const CHUNK_BYTES: usize = 128 * PAGE_BYTES;

const LINE_BYTES: usize = ByteSet::LINE_BYTES;

/// A bit for each byte of a page.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct PageMask([u128; PAGE_BYTES / LINE_BYTES]);

impl PageMask {
    pub const FULL: PageMask = PageMask([u128::MAX; PAGE_BYTES / LINE_BYTES]);

    #[inline]
    pub fn of(bytes: &Range<usize>) -> PageMask {
        if bytes.len() == PAGE_BYTES {
            return PageMask::FULL;
        }
        PageMask(from_fn(|line| {
            let from =
                |at: usize| u128::MAX.unbounded_shl(at.saturating_sub(line * LINE_BYTES) as u32);
            from(bytes.start) & !from(bytes.end)
        }))
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.iter().fold(0, |all, line| all | line) == 0
    }

    #[inline]
    pub fn and(self, other: PageMask) -> PageMask {
        PageMask(from_fn(|line| self.0[line] & other.0[line]))
    }

    #[inline]
    pub fn or(self, other: PageMask) -> PageMask {
        PageMask(from_fn(|line| self.0[line] | other.0[line]))
    }

    #[inline]
    pub fn without(self, other: PageMask) -> PageMask {
        PageMask(from_fn(|line| self.0[line] & !other.0[line]))
    }

    /// The line of a [`ByteSet`] that has this offset, in the page or in its buffer.
    #[inline]
    pub fn line(&self, offset: usize) -> u128 {
        self.0[offset % PAGE_BYTES / LINE_BYTES]
    }

    /// The longest runs of bytes, in order.
    #[inline]
    pub fn runs(self) -> impl Iterator<Item = Range<usize>> {
        let next = move |from: usize, flip: u128| {
            (from / LINE_BYTES..self.0.len()).find_map(|line| {
                let skipped = from.saturating_sub(line * LINE_BYTES);
                let bits = (self.0[line] ^ flip) & u128::MAX << skipped;
                (bits != 0).then(|| line * LINE_BYTES + bits.trailing_zeros() as usize)
            })
        };
        let mut end = 0;
        std::iter::from_fn(move || {
            let start = next(end, 0)?;
            end = next(start, u128::MAX).unwrap_or(PAGE_BYTES);
            Some(start..end)
        })
    }
}

/// Some bytes of a chunk. Pages go by their numbers in it, and a whole one takes only a bit.
#[derive(Default)]
pub(super) struct Coverage {
    whole: u128,
    parts: FxHashMap<u8, PageMask>,
}

impl Coverage {
    pub fn whole_pages(&self) -> u128 {
        self.whole
    }

    /// The pages that have any byte here.
    pub fn pages(&self) -> u128 {
        self.parts.keys().fold(self.whole, |all, page| all | 1 << page)
    }

    #[inline]
    pub fn get(&self, page: usize) -> PageMask {
        match self.whole >> page & 1 {
            0 => self.parts.get(&(page as u8)).copied().unwrap_or_default(),
            _ => PageMask::FULL,
        }
    }

    /// Returns what the page had before.
    #[inline]
    pub fn add(&mut self, page: usize, bytes: PageMask) -> PageMask {
        let old = self.get(page);
        if old.or(bytes) != PageMask::FULL {
            self.parts.insert(page as u8, old.or(bytes));
            return old;
        }
        self.whole |= 1 << page;
        if self.whole == u128::MAX {
            self.parts = FxHashMap::default();
        } else if !old.is_empty() {
            self.parts.remove(&(page as u8));
        }
        old
    }
}

/// For each piece of `SIZE` that has some of `bytes`: its start, and their common bytes within the
/// piece and within `bytes`.
#[inline]
pub(super) fn split<const SIZE: usize>(
    bytes: Range<usize>,
) -> impl Iterator<Item = (usize, Range<usize>, Range<usize>)> {
    let Range { start: offset, end } = bytes;
    (offset / SIZE..end.div_ceil(SIZE)).map(move |number| {
        let start = number * SIZE;
        let (from, to) = (start.max(offset), (start + SIZE).min(end));
        (start, from - start..to - start, from - offset..to - offset)
    })
}
