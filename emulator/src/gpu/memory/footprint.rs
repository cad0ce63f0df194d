//! The bytes of shared memory that one asynchronous operation touches.

use std::cell::RefCell;
use std::ops::Range;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use tilesim_isa::gpu::TmaSwizzle;
use tilesim_isa::gpu::descriptor::MatrixDescriptor;

use crate::check::shadow::PAGE;

/// Bounds what a thread remembers, to about 4 MB.
const MAX_REMEMBERED_CHUNKS: usize = 1 << 20;
/// What a footprint takes besides its chunks, counted in chunks.
const OVERHEAD: usize = 64;

/// How an operation walks shared memory. Sizes are in bytes.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(in crate::gpu) enum Walk {
    Rows { start: u32, rows: u32, pitch: u32, bytes: u32, swizzle: TmaSwizzle },
    KMajor { descriptor: MatrixDescriptor, first_row: u32, rows: u32, bytes: u32 },
    MnMajor { descriptor: MatrixDescriptor, first_byte: u32, bytes: u32, depth: u32 },
}

impl Walk {
    /// Every block of a launch takes the same few walks, so each thread remembers their footprints.
    pub fn footprint(self) -> Arc<Footprint> {
        thread_local! {
            static KNOWN: RefCell<(FxHashMap<Walk, Arc<Footprint>>, usize)> = RefCell::default();
        }
        KNOWN.with_borrow_mut(|(known, chunks)| {
            if *chunks > MAX_REMEMBERED_CHUNKS {
                (*known, *chunks) = Default::default();
            }
            Arc::clone(known.entry(self).or_insert_with(|| {
                let footprint = self.trace();
                *chunks += footprint.chunks.len() + OVERHEAD;
                Arc::new(footprint)
            }))
        })
    }

    fn trace(self) -> Footprint {
        match self {
            Walk::Rows { start, rows, pitch, bytes, swizzle } => {
                Footprint::of_lines(rows, bytes, |row, byte| {
                    // A flip stays within its chunk.
                    swizzle.apply(start.wrapping_add(row * pitch + byte)) & !15
                })
            }
            Walk::KMajor { descriptor, first_row, rows, bytes } => {
                Footprint::of_lines(rows, bytes, |row, byte| {
                    descriptor.k_major(first_row + row, byte)
                })
            }
            Walk::MnMajor { descriptor, first_byte, bytes, depth } => {
                Footprint::of_lines(depth, bytes, |k, byte| {
                    descriptor.mn_major(first_byte + byte, k)
                })
            }
        }
    }
}

#[derive(Default)]
pub(in crate::gpu) struct Footprint {
    /// In the order in which the operation takes them.
    chunks: Vec<u32>,
    /// The same, in order of address: the number of a page, and a bit for each of its chunks.
    pages: Vec<(usize, u64)>,
    span: Range<usize>,
}

impl Footprint {
    pub const CHUNK: usize = 16;

    /// `address` finds a byte of a line.
    pub fn of_lines(lines: u32, bytes: u32, address: impl Fn(u32, u32) -> u32) -> Footprint {
        let mut chunks = Vec::with_capacity(lines as usize * bytes as usize / Self::CHUNK);
        for line in 0..lines {
            chunks.extend((0..bytes).step_by(Self::CHUNK).map(|byte| address(line, byte)));
        }
        let page = |&chunk: &u32| {
            let number = chunk as usize / Self::CHUNK;
            (number / PAGE, 1 << (number % PAGE))
        };
        let merge = |pages: &mut Vec<(usize, u64)>| {
            pages.dedup_by(|next, kept| {
                kept.1 |= if next.0 == kept.0 { next.1 } else { 0 };
                next.0 == kept.0
            })
        };
        let mut pages = chunks.iter().map(page).collect();
        merge(&mut pages);
        pages.sort_unstable();
        merge(&mut pages);
        pages.shrink_to_fit();
        let [first, last] =
            [chunks.iter().min(), chunks.iter().max()].map(|end| end.map_or(0, |&at| at as usize));
        Footprint { chunks, pages, span: first..last + Self::CHUNK }
    }

    pub fn chunks(&self) -> &[u32] {
        &self.chunks
    }

    pub fn pages(&self) -> &[(usize, u64)] {
        &self.pages
    }

    pub fn span(&self) -> Range<usize> {
        self.span.clone()
    }

    pub fn gather(&self, shared: &[u8], packed: &mut Vec<u8>) {
        packed.resize(self.chunks.len() * Self::CHUNK, 0);
        let shared = shared.as_chunks::<{ Self::CHUNK }>().0;
        for (chunk, &address) in packed.as_chunks_mut().0.iter_mut().zip(&self.chunks) {
            *chunk = shared[address as usize / Self::CHUNK];
        }
    }

    pub fn scatter(&self, packed: &[u8], shared: &mut [u8]) {
        let shared = shared.as_chunks_mut::<{ Self::CHUNK }>().0;
        for (chunk, &address) in packed.as_chunks().0.iter().zip(&self.chunks) {
            shared[address as usize / Self::CHUNK] = *chunk;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pages_hold_each_chunk_once_in_order_of_address() {
        let starts = [2048, 1008, 16, 2048];
        let footprint = Footprint::of_lines(4, 32, |line, byte| starts[line as usize] + byte);
        assert_eq!(footprint.pages(), [(0, 1 << 63 | 0b110), (1, 0b1), (2, 0b11)]);
        assert_eq!(footprint.span(), 16..2080);
    }
}
