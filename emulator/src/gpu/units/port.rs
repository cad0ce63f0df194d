//! A unit's one way to memory and to the observers, so that no access goes unannounced.

use std::ops::{Deref, Range};

use tilesim_isa::gpu::{Reg, SharedId};

use super::cost;
use crate::gpu::events::{Event, Extent, Move, Observer};
use crate::gpu::machine::{Access, Effect, Issue, Lanes, Pointer, SharedPointer, members};
use crate::gpu::memory::mbarrier::State;
use crate::gpu::memory::{
    Allocator, Deferred, Footprint, Memory, Pieces, Rows, Scattered, Span, Stacks,
};
use crate::{AccessKind, Fault};

pub struct Port<'a, O> {
    memory: Memory<'a>,
    pub observer: &'a mut O,
    /// What the cluster has run so far, for the step limit.
    pub steps: &'a mut u64,
}

/// Resolving an address is no access, and needs no event.
impl<'a, O> Deref for Port<'a, O> {
    type Target = Memory<'a>;

    fn deref(&self) -> &Memory<'a> {
        &self.memory
    }
}

impl<'a, O: Observer> Port<'a, O> {
    pub fn new(memory: Memory<'a>, observer: &'a mut O, steps: &'a mut u64) -> Self {
        Port { memory, observer, steps }
    }

    #[inline(always)]
    pub fn emit(&mut self, event: Event) {
        self.observer.observe(&event);
    }

    #[inline(always)]
    pub fn moved(&mut self, by: Access, data: Move) {
        self.observer.observe(&Event::Moved { by, data, memory: &self.memory });
    }

    /// For an event that shows the memory.
    pub fn split(&mut self) -> (&Memory<'a>, &mut O) {
        (&self.memory, self.observer)
    }

    #[inline(always)]
    fn accessed(&mut self, by: Access, effect: Effect, extent: Extent) {
        *self.steps += cost::of_access(by, &extent);
        self.observer.observe(&Event::Access { by, effect, extent, memory: &self.memory });
    }

    #[inline]
    pub fn read(&mut self, by: Access, from: Pointer, bytes: &mut [u8]) -> Result<(), Fault> {
        self.memory.read(by, from, bytes)?;
        self.accessed(by, Effect::Read, Extent::Bytes { at: from, count: bytes.len() });
        Ok(())
    }

    #[inline]
    pub fn write(&mut self, by: Access, to: Pointer, bytes: &[u8]) -> Result<(), Fault> {
        let effect = self.memory.write(by, to, bytes)?;
        self.accessed(by, effect, Extent::Bytes { at: to, count: bytes.len() });
        Ok(())
    }

    /// As [`Memory::defer`], with the registers that have the addresses and the operands.
    pub fn defer(
        &mut self,
        atomic: Deferred,
        offset: i64,
        alignment: usize,
        [base, operand]: [Reg; 2],
        warp: &Issue,
    ) -> bool {
        let (addresses, values) = (warp.registers.wide(base), warp.registers.wide(operand));
        let is_logged = self.memory.defer(atomic, offset, alignment, [&addresses, &values]);
        if is_logged {
            let at = Pointer::Global { buffer: atomic.buffer, offset };
            let each = 2 * cost::of_access(atomic.by, &Extent::Bytes { at, count: atomic.size });
            *self.steps += each * u64::from(atomic.lanes.count_ones());
            let is_flag = warp.lanes().all(|lane| addresses[lane] == addresses[warp.first_lane()]);
            self.emit(Event::Deferred { atomic: &atomic, operand, is_flag });
        }
        is_logged
    }

    pub fn bypass_log(&mut self) {
        self.memory.bypass_log();
    }

    /// `data` has room for the bytes of 32 lanes, one after the other.
    #[inline]
    pub fn read_global(&mut self, by: Access, from: &Rows, data: &mut [u8]) {
        self.memory.read_rows(from, data);
        self.accessed(by, Effect::Read, Extent::Rows { places: from, changed: 0 });
    }

    /// `data` has each lane's `N` bytes.
    #[inline]
    pub fn write_global<const N: usize>(&mut self, by: Access, to: &Rows, data: &Lanes<[u8; N]>) {
        let changed = self.memory.write_rows(to, data);
        self.accessed(by, Effect::Write, Extent::Rows { places: to, changed });
    }

    /// Gives `put` the number of each register that is loaded, and its words.
    #[inline]
    pub fn read_scattered(&mut self, by: Access, from: &Scattered, put: impl FnMut(usize, &Lanes)) {
        self.memory.read_scattered(from, put);
        self.accessed(by, Effect::Read, Extent::Scattered { places: from, lanes: from.lanes });
    }

    #[inline]
    pub fn read_pieces<const N: usize>(
        &mut self,
        by: Access,
        from: &Pieces,
        data: &mut Lanes<[u8; N]>,
    ) {
        self.memory.read_pieces(from, data);
        self.accessed(by, Effect::Read, Extent::Pieces(from));
    }

    #[inline]
    pub fn read_rows(&mut self, by: Access, from: &Scattered, rows: &mut Lanes<[u8; 16]>) {
        self.memory.read_places(from, rows);
        self.accessed(by, Effect::Read, Extent::MatrixRows { places: from, rows: from.lanes });
    }

    /// For rows that do not overlap. They are announced in their order.
    #[inline]
    pub fn write_rows(&mut self, by: Access, to: &Scattered, rows: &Lanes<[u8; 16]>) {
        let (changed, mut left) = (self.memory.write_scattered(to, rows).0, to.lanes);
        while let Some(first) = members(left).next() {
            let (effect, others) = match changed >> first & 1 {
                1 => (Effect::Write, left & !changed),
                _ => (Effect::SilentWrite, left & changed),
            };
            let rows = left & others.wrapping_sub(1) & !others;
            self.accessed(by, effect, Extent::MatrixRows { places: to, rows });
            left &= !rows;
        }
    }

    /// `data` has each lane's `N` bytes.
    #[inline]
    pub fn write_scattered<const N: usize>(
        &mut self,
        by: Access,
        to: &Scattered,
        data: &Lanes<[u8; N]>,
    ) {
        let (changed, lost) = self.memory.write_scattered(to, data);
        if let Some(lane) = members(lost).next() {
            let offset = to.offsets[lane];
            let last = members(to.lanes).filter(|&other| to.offsets[other] == offset).last();
            let (at, lanes) = (SharedPointer { offset, ..to.lowest }, [lane, last.unwrap_or(lane)]);
            self.emit(Event::Collided { by, at, lanes });
        }
        let kept = to.lanes & !lost;
        for (lanes, effect) in
            [(kept & changed, Effect::Write), (kept & !changed, Effect::SilentWrite)]
        {
            if lanes != 0 {
                self.accessed(by, effect, Extent::Scattered { places: to, lanes });
            }
        }
    }

    /// Reads `count` bytes from each of some places to its start in `staged`. All are copied before
    /// any is announced, so that the host's cache misses overlap.
    pub fn stage_parts(
        &mut self,
        by: Access,
        parts: &[(Pointer, usize)],
        count: usize,
        staged: &mut [u8],
    ) -> Result<(), Fault> {
        let mut read = 0;
        let outcome = parts.iter().try_for_each(|&(from, start)| {
            self.memory.read(by, from, &mut staged[start..][..count]).map(|()| read += 1)
        });
        for &(from, start) in &parts[..read] {
            self.accessed(by, Effect::Read, Extent::Bytes { at: from, count });
            self.moved(by, Move::StagePart { bytes: start..start + count, from });
        }
        outcome
    }

    /// A block's whole shared memory, of which the caller reads only `footprint`.
    pub fn read_shared(
        &mut self,
        by: Access,
        block: usize,
        origin: Option<SharedId>,
        footprint: &Footprint,
    ) -> Result<&[u8], Fault> {
        let at = self.memory.admit_footprint(AccessKind::Read, block, origin, footprint)?;
        self.accessed(by, Effect::Read, Extent::Chunks { at, footprint });
        Ok(self.memory.cluster().shared_bytes(block))
    }

    /// A block's whole shared memory, of which the caller writes only `footprint`.
    pub fn write_shared(
        &mut self,
        by: Access,
        block: usize,
        origin: Option<SharedId>,
        footprint: &Footprint,
    ) -> Result<&mut [u8], Fault> {
        let at = self.memory.admit_footprint(AccessKind::Write, block, origin, footprint)?;
        self.accessed(by, Effect::Write, Extent::Chunks { at, footprint });
        Ok(self.memory.shared_bytes_mut(block, footprint))
    }

    /// Tensor memory from the first of `lanes` and `columns` on, in rows of `TMEM_STRIDE`. The
    /// observer comes with it, for what is computed in place.
    pub fn tmem(
        &mut self,
        by: Access,
        kind: AccessKind,
        block: usize,
        lanes: Range<u32>,
        columns: Range<u32>,
    ) -> Result<(&mut [u32], &mut O), Fault> {
        let (lane, column) = (lanes.start, columns.start);
        self.admit_tmem(by, kind, block, lanes, columns)?;
        Ok((self.memory.tmem_from(block, lane, column), self.observer))
    }

    /// The same for several ranges of columns, from the first on.
    pub fn tmem_in_parts(
        &mut self,
        by: Access,
        kind: AccessKind,
        block: usize,
        lanes: Range<u32>,
        parts: &[Range<u32>],
    ) -> Result<&mut [u32], Fault> {
        for columns in parts {
            self.admit_tmem(by, kind, block, lanes.clone(), columns.clone())?;
        }
        Ok(self.memory.tmem_from(block, lanes.start, parts[0].start))
    }

    fn admit_tmem(
        &mut self,
        by: Access,
        kind: AccessKind,
        block: usize,
        lanes: Range<u32>,
        columns: Range<u32>,
    ) -> Result<(), Fault> {
        self.memory.admit_tmem(kind, block, &lanes, &columns)?;
        let effect = if kind == AccessKind::Write { Effect::Write } else { Effect::Read };
        self.accessed(by, effect, Extent::Tmem { block, lanes, columns });
        Ok(())
    }

    pub fn stacks(&mut self) -> &mut Stacks {
        self.memory.stacks_mut()
    }

    /// `malloc`
    pub fn allocate(&mut self, bytes: u64, alignment: u64) -> Result<u64, Fault> {
        let Some((address, span)) = self.memory.allocate(bytes, alignment, self.steps)? else {
            return Ok(0);
        };
        *self.steps += 8 + bytes / 256;
        self.emit(Event::HeapAllocated(&span));
        Ok(address)
    }

    /// It counts as a write, which must follow every use of the block.
    pub fn free(&mut self, by: Access, address: u64) -> Result<(), Fault> {
        let Span { buffer, bytes } = self.memory.free(address, by.site)?;
        if !bytes.is_empty() {
            let at = Pointer::Global { buffer, offset: bytes.start as i64 };
            self.accessed(by, Effect::Write, Extent::Bytes { at, count: bytes.len() });
        }
        Ok(())
    }

    pub fn tmem_allocator(&mut self, block: usize) -> &mut Allocator {
        self.memory.tmem_allocator(block)
    }

    pub fn set_mbarrier(&mut self, at: SharedPointer, state: Option<State>) {
        self.memory.mbarriers_mut().set(at, state);
    }
}
