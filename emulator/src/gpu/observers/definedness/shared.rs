//! The marks of one block's shared memory.

use std::ops::Range;

use super::{Mark, all_defined};
use crate::check::shadow::{PAGE, pages};
use crate::gpu::memory::{Footprint, Scattered};

const CHUNK: usize = Footprint::CHUNK;

pub(super) struct SharedMarks {
    /// By shared address.
    marks: Vec<Mark>,
    /// By page, a bit for each chunk that may have an undefined byte.
    doubtful: Vec<u64>,
}

impl SharedMarks {
    pub fn new(bytes: usize) -> SharedMarks {
        let doubtful = vec![u64::MAX; bytes.div_ceil(PAGE * CHUNK)];
        SharedMarks { marks: vec![Mark::UNWRITTEN; bytes.next_multiple_of(CHUNK)], doubtful }
    }

    #[inline]
    pub fn get(&self, bytes: Range<usize>) -> &[Mark] {
        &self.marks[bytes]
    }

    #[inline]
    pub fn define(&mut self, bytes: Range<usize>) {
        if !self.is_within_a_defined_chunk(&bytes) {
            self.marks[bytes].fill(Mark::DEFINED);
        }
    }

    pub fn set(&mut self, start: usize, marks: impl ExactSizeIterator<Item = Mark>) {
        let bytes = self.doubt(start..start + marks.len());
        bytes.iter_mut().zip(marks).for_each(|(byte, mark)| *byte = mark);
    }

    pub fn forget(&mut self, bytes: Range<usize>) {
        self.doubt(bytes).fill(Mark::UNWRITTEN);
    }

    /// The marks of those of some bytes that exist, for the caller to change.
    fn doubt(&mut self, bytes: Range<usize>) -> &mut [Mark] {
        let [start, end] = [bytes.start, bytes.end].map(|at| at.min(self.marks.len()));
        for (page, chunks) in pages((start / CHUNK) as u64..end.div_ceil(CHUNK) as u64) {
            self.doubtful[page as usize] |= chunks;
        }
        &mut self.marks[start..end]
    }

    /// Quicker than `is_defined`, but it may deny bytes that are all defined.
    #[inline]
    pub fn is_beyond_doubt(&self, bytes: Range<usize>) -> bool {
        pages((bytes.start / CHUNK) as u64..bytes.end.div_ceil(CHUNK) as u64)
            .all(|(page, chunks)| self.doubtful[page as usize] & chunks == 0)
    }

    #[inline]
    pub fn is_defined(&self, bytes: Range<usize>) -> bool {
        self.is_within_a_defined_chunk(&bytes) || all_defined(&self.marks[bytes])
    }

    #[inline]
    pub fn define_places(&mut self, places: &Scattered, lanes: u32) {
        let cover = places.cover(lanes);
        if cover.bytes == Some(u16::MAX) {
            self.define_chunks(&cover.chunks);
        } else if !self.has_defined(&cover.chunks) {
            for start in places.offsets(lanes).map(|offset| offset as usize) {
                self.define(start..start + places.bytes);
            }
        }
    }

    #[inline]
    pub fn define_chunks(&mut self, pages: &[(usize, u64)]) {
        self.settle(pages, |chunk| {
            chunk.fill(Mark::DEFINED);
            true
        });
    }

    #[inline]
    pub fn has_defined(&mut self, pages: &[(usize, u64)]) -> bool {
        self.settle(pages, |chunk| all_defined(chunk))
    }

    #[inline]
    fn is_within_a_defined_chunk(&self, bytes: &Range<usize>) -> bool {
        let chunk = bytes.start / CHUNK;
        bytes.end <= (chunk + 1) * CHUNK
            && self.doubtful.get(chunk / PAGE).is_some_and(|page| page >> (chunk % PAGE) & 1 == 0)
    }

    /// Clears the doubt from some chunks, up to the first that is not `defined`.
    #[inline]
    fn settle(
        &mut self,
        pages: &[(usize, u64)],
        defined: impl Fn(&mut [Mark; CHUNK]) -> bool,
    ) -> bool {
        let marks = self.marks.as_chunks_mut().0;
        for &(page, chunks) in pages {
            let mut left = self.doubtful[page] & chunks;
            while left != 0 {
                if !defined(&mut marks[page * PAGE + left.trailing_zeros() as usize]) {
                    return false;
                }
                left &= left - 1;
            }
            self.doubtful[page] &= !chunks;
        }
        true
    }
}
