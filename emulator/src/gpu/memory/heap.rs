//! The allocator behind `malloc`, and the bounds, lifetimes and unwritten bytes of its blocks.
//!
//! Its records lie in global memory after the bytes themselves. They are read and written without
//! events, since on a chip they are no business of the kernel's.

use std::ops::Range;

use tilesim_isa::SiteId;
use tilesim_isa::gpu::heap::{ALLOCATOR, BLOCKS, CAPACITY, GRANULE, NAME, STATES};

use super::Memory;
use crate::gpu::machine::{Pointer, illegal};
use crate::{AccessKind, Fault, Kind, POISON};

const GRANULES: usize = CAPACITY / GRANULE;
/// The state of a byte.
const FREE: u8 = 0;
const UNWRITTEN: u8 = 1;
const WRITTEN: u8 = 2;

/// An address has this mark, its block's generation and first granule, and the offset in the heap.
const MARK: u64 = 1 << 60;
const GENERATION_SHIFT: u32 = 32 + GRANULES.ilog2();
const GENERATIONS: u32 = (MARK >> GENERATION_SHIFT) as u32;
/// The low word of the heap's start, from which an index can stray either way.
const ORIGIN: u32 = 1 << 31;

/// The latest block to have started at a granule.
#[derive(Clone, Copy)]
struct Block {
    granule: usize,
    bytes: usize,
    generation: u32,
    is_live: bool,
}

impl Block {
    fn range(self) -> Range<usize> {
        self.granule * GRANULE..self.granule * GRANULE + self.bytes
    }

    fn address(self) -> u64 {
        let name = u64::from(self.generation) << GENERATION_SHIFT | (self.granule as u64) << 32;
        MARK | name | (u64::from(ORIGIN) + self.range().start as u64)
    }
}

/// With one to spare, so that no access reaches from a block into the next.
fn granules(bytes: usize) -> usize {
    bytes.div_ceil(GRANULE) + 1
}

pub(super) fn is_heap_address(address: u64) -> bool {
    address / MARK == 1
}

/// A block that has just been allocated or freed.
pub struct Span {
    pub buffer: usize,
    pub bytes: Range<usize>,
}

impl Memory<'_> {
    #[inline]
    pub fn is_heap(&self, buffer: usize) -> bool {
        self.program.address_map.heap == Some(buffer)
    }

    fn heap(&self) -> Result<usize, Fault> {
        self.program
            .address_map
            .heap
            .ok_or_else(|| Fault::unsupported("a heap outside a PTX module"))
    }

    fn record(&self, heap: usize, at: usize) -> [u32; 2] {
        let mut bytes = [[0; 4]; 2];
        self.peek(heap, at, bytes.as_flattened_mut());
        bytes.map(u32::from_le_bytes)
    }

    fn set_record(&mut self, heap: usize, at: usize, words: [u32; 2]) {
        self.own.version += 1;
        let bytes = words.map(u32::to_le_bytes);
        self.unpublished.write(self.global, heap, at, bytes.as_flattened(), |_, _| ());
    }

    fn fill(&mut self, heap: usize, bytes: Range<usize>, value: u8) {
        let part = [value; 256];
        for start in bytes.clone().step_by(part.len()) {
            let part = &part[..part.len().min(bytes.end - start)];
            self.unpublished.write(self.global, heap, start, part, |_, _| ());
        }
    }

    fn states(&self, heap: usize, bytes: Range<usize>) -> Vec<u8> {
        let mut states = vec![FREE; bytes.len()];
        self.peek(heap, STATES + bytes.start, &mut states);
        states
    }

    fn block(&self, heap: usize, granule: usize) -> Block {
        let [bytes, state] = self.record(heap, BLOCKS + 8 * granule);
        // A capture can hold any bytes.
        let bytes = (bytes as usize).min(CAPACITY - granule * GRANULE);
        Block { granule, bytes, generation: (state >> 1) % GENERATIONS, is_live: state & 1 != 0 }
    }

    fn set_block(&mut self, heap: usize, block: Block) {
        let words = [block.bytes as u32, block.generation << 1 | u32::from(block.is_live)];
        self.set_record(heap, BLOCKS + 8 * block.granule, words);
        let Range { start, end } = block.range();
        self.fill(heap, STATES + start..STATES + end, if block.is_live { UNWRITTEN } else { FREE });
    }

    /// The first place for so many granules after `cursor`, or else before it.
    fn find_room(
        &self,
        heap: usize,
        cursor: usize,
        count: usize,
        alignment: usize,
        steps: &mut u64,
    ) -> Option<usize> {
        for mut at in [cursor.min(GRANULES), 0] {
            let mut start = at.next_multiple_of(alignment);
            while start + count <= GRANULES {
                if at == start + count {
                    return Some(start);
                }
                let block = self.block(heap, at);
                *steps += u64::from(at % 4 == 0);
                at += if block.is_live { granules(block.bytes) } else { 1 };
                start = if block.is_live { at.next_multiple_of(alignment) } else { start };
            }
        }
        None
    }

    /// The address and the place of a new block, if there is room. Freed ones are reused last.
    pub fn allocate(
        &mut self,
        bytes: u64,
        alignment: u64,
        steps: &mut u64,
    ) -> Result<Option<(u64, Span)>, Fault> {
        let (heap, most) = (self.heap()?, CAPACITY as u64);
        if bytes > most || alignment > most || !alignment.is_power_of_two() {
            return Ok(None);
        }
        let (bytes, alignment) = (bytes as usize, (alignment as usize).div_ceil(GRANULE));
        // No search for so many granules has succeeded since the last `free`, unless it is 0.
        let ([cursor, too_many], count) = (self.record(heap, ALLOCATOR), granules(bytes));
        if (1..=count).contains(&(too_many as usize)) {
            return Ok(None);
        }
        let Some(granule) = self.find_room(heap, cursor as usize, count, alignment, steps) else {
            if alignment == 1 {
                self.set_record(heap, ALLOCATOR, [cursor, count as u32]);
            }
            return Ok(None);
        };
        let generation = (self.block(heap, granule).generation + 1) % GENERATIONS;
        let block = Block { granule, bytes, generation, is_live: true };
        self.set_block(heap, block);
        self.set_record(heap, ALLOCATOR, [(granule + count) as u32, too_many]);
        self.fill(heap, block.range(), POISON);
        Ok(Some((block.address(), Span { buffer: heap, bytes: block.range() })))
    }

    pub fn free(&mut self, address: u64, site: SiteId) -> Result<Span, Fault> {
        let foreign =
            || illegal(format!("`free` gets {address:#x}, which no `malloc` has returned"));
        if !is_heap_address(address) {
            return Err(foreign());
        }
        let heap = self.heap()?;
        let Some(block) = self.live_block(heap, address) else {
            return Err(self.with_freeing(address, illegal("a block of the heap is freed twice")));
        };
        if block.address() != address {
            return Err(foreign());
        }
        self.set_block(heap, Block { is_live: false, ..block });
        let [cursor, _] = self.record(heap, ALLOCATOR);
        self.set_record(heap, ALLOCATOR, [cursor, 0]);
        self.own.freed.insert(block.granule, (address, site));
        Ok(Span { buffer: heap, bytes: block.range() })
    }

    fn live_block(&self, heap: usize, address: u64) -> Option<Block> {
        let block = self.block(heap, (address >> 32) as usize % GRANULES);
        (block.is_live && block.address() >> 32 == address >> 32).then_some(block)
    }

    /// Says where a block was freed, if this cluster did that.
    fn with_freeing(&self, address: u64, fault: Fault) -> Fault {
        match self.own.freed.get(&((address >> 32) as usize % GRANULES)) {
            Some(&(freed, site)) if freed >> 32 == address >> 32 => {
                fault.with_note(format!("it was freed at {:#}", self.program.sites[site]))
            }
            _ => fault,
        }
    }

    pub(super) fn resolve_heap(&self, address: u64) -> Result<Pointer, Fault> {
        let (heap, offset) = (self.heap()?, i64::from(address as u32) - i64::from(ORIGIN));
        let Some(block) = self.live_block(heap, address) else {
            let fault =
                Fault::new(Kind::OutOfBounds, "a block of the heap is used after it was freed")
                    .with_help("free it only once every thread is done with it");
            return Err(self.with_freeing(address, fault.in_buffer(NAME, None)));
        };
        match offset - block.range().start as i64 {
            within if (0..block.bytes as i64).contains(&within) => {
                Ok(Pointer::Global { buffer: heap, offset })
            }
            within => Err(outside(format!(
                "byte {within} is outside a block of the heap, which has {} bytes",
                block.bytes
            ))),
        }
    }

    pub(super) fn admit_heap(
        &self,
        heap: usize,
        bytes: Range<usize>,
        kind: AccessKind,
    ) -> Result<(), Fault> {
        let count = bytes.len();
        if bytes.end <= CAPACITY && !self.states(heap, bytes).contains(&FREE) {
            return Ok(());
        }
        Err(outside(format!("a {kind} of {count} bytes runs past the end of a block of the heap")))
    }

    pub(super) fn define_heap(&mut self, heap: usize, bytes: Range<usize>) {
        self.fill(heap, STATES + bytes.start..STATES + bytes.end, WRITTEN);
    }

    pub(super) fn unwritten_in_heap(&self, heap: usize, bytes: Range<usize>) -> Option<Vec<bool>> {
        let states = self.states(heap, bytes);
        states.contains(&UNWRITTEN).then(|| states.iter().map(|&it| it == UNWRITTEN).collect())
    }
}

#[cold]
fn outside(message: String) -> Fault {
    Fault::new(Kind::OutOfBounds, message)
        .in_buffer(NAME, None)
        .with_help("keep the index within what `malloc` or `new` was asked for")
}
