//! A cluster's memories, and its view of global memory. Every access is held to the bounds of the
//! buffer that its address came from.

mod accessed;
mod chunk;
mod cover;
mod deferred;
mod footprint;
mod global;
mod heap;
mod journal;
mod local;
pub mod mbarrier;
mod overlay;
mod page;
mod pieces;
mod rows;
mod scattered;
mod shared;
mod stack;
mod tensor;
mod window;

use std::ops::Range;

use rustc_hash::FxHashMap;
use tilesim_isa::gpu::address::{RANK_SHIFT, Region};
use tilesim_isa::gpu::{Address, LANES, Program, Reg, SharedId, Space};
use tilesim_isa::{Producer, SiteId};

pub(super) use cover::Chunks;
pub(super) use deferred::{AtomicLog, Deferred, Totals, updated};
pub(super) use footprint::{Footprint, Walk};
pub(super) use global::{Global, buffer_bit, global_element};
pub(super) use heap::Span;
pub(super) use overlay::Overlay;
pub(super) use pieces::Pieces;
pub(super) use rows::Rows;
pub(super) use scattered::Scattered;
pub(super) use shared::shared_element;
pub(super) use stack::Stacks;
pub(super) use tensor::{Allocator, Rendezvous, TMEM_STRIDE, tmem_element};

pub use self::accessed::Use;
pub use self::journal::{Journal, Lent};
use self::mbarrier::Mbarriers;
use self::shared::SharedMemory;
use self::tensor::TensorMemory;
use crate::finding::Advice;
use crate::gpu::machine::{Access, Effect, Issue, Pointer, SharedPointer, illegal};
use crate::{AccessKind, Fault, Kind, POISON};

/// The memories that last as long as one cluster.
pub struct ClusterMemory {
    /// By the block's rank.
    shared: Vec<SharedMemory>,
    tensor: Vec<TensorMemory>,
    /// Thread after thread.
    local: Vec<u8>,
    pub stacks: Stacks,
    /// By its first granule, the address of each block of the heap that it has freed, and where.
    freed: FxHashMap<usize, (u64, SiteId)>,
    /// Counts the cluster's writes, apart from a thread's that change nothing.
    version: u64,
    pub mbarriers: Mbarriers,
    /// The latest of each warp in this round.
    pub polls: Vec<Poll>,
    /// If atomics to global memory are deferred, those of this turn. And how many there have been in all.
    pub deferred: Option<AtomicLog>,
    pub deferrals: u64,
}

/// A synchronising read of global memory, which says what a spinning warp waits for.
#[derive(Clone)]
pub struct Poll {
    pub by: Access,
    pub buffer: usize,
    pub bytes: Range<usize>,
}

impl ClusterMemory {
    pub fn new(program: &Program, warps: usize) -> ClusterMemory {
        let blocks = 0..program.shape.blocks_per_cluster();
        ClusterMemory {
            shared: blocks.clone().map(|_| SharedMemory::new(program.shape.shared_bytes)).collect(),
            tensor: blocks.map(|_| TensorMemory::default()).collect(),
            local: vec![POISON; warps * LANES * program.local_bytes as usize],
            stacks: Stacks::default(),
            freed: FxHashMap::default(),
            version: 0,
            polls: Vec::new(),
            deferred: None,
            deferrals: 0,
            mbarriers: Mbarriers::default(),
        }
    }

    pub fn version(&self) -> u64 {
        self.version
    }

    pub fn shared_bytes(&self, block: usize) -> &[u8] {
        self.shared[block].bytes()
    }

    /// Any cell, allocated or not.
    pub fn tmem_cell(&self, block: usize, lane: u32, column: u32) -> u32 {
        self.tensor[block].cell(lane, column)
    }

    /// Whether a warp, by its number in the cluster, has polled global memory in this round.
    pub fn is_polling(&self, warp: usize) -> bool {
        self.polls.iter().any(|poll| poll.by.actor as usize == warp)
    }

    #[inline]
    fn note_poll(&mut self, poll: Poll) {
        self.polls.retain(|earlier| earlier.by.actor != poll.by.actor);
        self.polls.push(poll);
    }

    /// The allocation that a finished cluster has not freed, if there is one.
    pub fn leaked_tmem(&self) -> Option<(Access, Fault)> {
        self.tensor.iter().find_map(|memory| memory.allocator.leak())
    }
}

pub struct Memory<'a> {
    pub program: &'a Program,
    global: &'a Global<'a>,
    unpublished: &'a mut Overlay,
    own: &'a mut ClusterMemory,
}

impl<'a> Memory<'a> {
    pub fn new(
        program: &'a Program,
        global: &'a Global<'a>,
        unpublished: &'a mut Overlay,
        own: &'a mut ClusterMemory,
    ) -> Self {
        Memory { program, global, unpublished, own }
    }

    pub fn cluster(&self) -> &ClusterMemory {
        self.own
    }

    pub fn blocks(&self) -> usize {
        self.own.shared.len()
    }

    #[inline]
    pub fn pointer(&self, warp: &Issue, address: &Address, lane: usize) -> Result<Pointer, Fault> {
        self.confined(warp, address, warp.registers.get(address.base, lane), lane)
    }

    pub fn shared_pointer(
        &self,
        warp: &Issue,
        address: &Address,
        lane: usize,
    ) -> Result<SharedPointer, Fault> {
        match self.pointer(warp, address, lane)? {
            Pointer::Shared(pointer) => Ok(pointer),
            _ => Err(illegal("the instruction needs an address in shared memory, but got another")),
        }
    }

    /// The ranks in a multicast mask.
    pub fn multicast_blocks(&self, warp: &Issue, mask: Reg, lane: usize) -> Result<u32, Fault> {
        let (mask, blocks) = (warp.word(mask, lane), self.blocks());
        if mask >> blocks != 0 {
            return Err(illegal(format!(
                "the multicast mask {mask:#b} names blocks outside the cluster of {blocks}"
            )));
        }
        Ok(mask)
    }

    /// Where `value`, the value of `address` in one lane, points.
    #[inline]
    pub fn resolve(&self, address: &Address, value: u64, lane: usize) -> Result<Pointer, Fault> {
        match Region::of(address.space, value) {
            Region::Shared(shared) => {
                // A negative index borrows from the rank, so the offset is taken as signed.
                let block = (shared.wrapping_add(1 << (RANK_SHIFT - 1)) >> RANK_SHIFT) as usize;
                if block >= self.blocks() {
                    return Err(self.outside_cluster(shared, address.origin));
                }
                let offset = shared.wrapping_sub((block as u32) << RANK_SHIFT);
                Ok(Pointer::Shared(SharedPointer { block, offset, origin: address.origin }))
            }
            Region::Local(offset) => Ok(Pointer::Local { lane, offset }),
            _ => self.resolve_global(value),
        }
    }

    #[inline]
    pub fn resolve_global(&self, address: u64) -> Result<Pointer, Fault> {
        if let Region::Parameters { offset } = Region::of(Space::Generic, address) {
            return Ok(Pointer::Parameters { offset });
        }
        match self.program.address_map.find(address) {
            Some((buffer, offset)) if buffer < self.program.global_buffers.len() => {
                Ok(Pointer::Global { buffer, offset })
            }
            _ if heap::is_heap_address(address) && self.program.address_map.heap.is_some() => {
                self.resolve_heap(address)
            }
            _ => Err(global::unmapped(self.program, address)),
        }
    }

    #[inline]
    pub fn read(&mut self, access: Access, from: Pointer, bytes: &mut [u8]) -> Result<(), Fault> {
        let range = self.admit(access, AccessKind::Read, from, bytes.len())?;
        if let (true, Pointer::Global { buffer, .. }) = (access.atomic, from) {
            self.own.note_poll(Poll { by: access, buffer, bytes: range.clone() });
            self.global.note_use(Use::AtomicRead, buffer, range.clone());
        }
        self.fetch(access, from, range, bytes);
        Ok(())
    }

    #[inline]
    pub fn write(&mut self, access: Access, to: Pointer, bytes: &[u8]) -> Result<Effect, Fault> {
        let range = self.admit(access, AccessKind::Write, to, bytes.len())?;
        let changed = match to {
            Pointer::Global { buffer, .. } => {
                let mut changed = false;
                let compare = |part, old: &[u8]| changed |= *old != bytes[part];
                self.unpublished.write(self.global, buffer, range.start, bytes, compare);
                let how = if access.atomic { Use::AtomicWrite } else { Use::Write };
                self.global.note_use(how, buffer, range.clone());
                if self.is_heap(buffer) {
                    self.define_heap(buffer, range);
                }
                changed
            }
            Pointer::Shared(SharedPointer { block, .. }) => {
                self.own.shared[block].write(range, bytes, self.own.version + 1)
            }
            Pointer::Local { lane, offset } if self.own.stacks.have(offset) => {
                overwrite(&mut self.own.stacks.bytes_mut(access.thread(lane))[range], bytes)
            }
            Pointer::Local { .. } => overwrite(&mut self.own.local[range], bytes),
            Pointer::Parameters { .. } => {
                return Err(illegal("a kernel's parameters cannot be written"));
            }
        };
        self.own.version += u64::from(changed);
        Ok(if changed { Effect::Write } else { Effect::SilentWrite })
    }

    /// Returns where the footprint starts.
    pub fn admit_footprint(
        &self,
        kind: AccessKind,
        block: usize,
        origin: Option<SharedId>,
        footprint: &Footprint,
    ) -> Result<SharedPointer, Fault> {
        let span = footprint.span();
        let at = SharedPointer { block, offset: span.start as u32, origin };
        shared::check_bounds(self.program, at, span.len(), kind).map(|()| at)
    }

    /// A block's whole shared memory, of which the caller writes only an admitted `footprint`.
    pub fn shared_bytes_mut(&mut self, block: usize, footprint: &Footprint) -> &mut [u8] {
        self.own.version += 1;
        self.own.shared[block].bytes_mut(footprint.span(), self.own.version)
    }

    /// Whether `footprint`, which has been admitted before, may have changed after `version`.
    pub fn shared_changed_since(&self, block: usize, footprint: &Footprint, version: u64) -> bool {
        self.own.shared[block].last_write(footprint.span()) > version
    }

    /// An mbarrier's operations are atomic, so only their place matters.
    pub fn check_mbarrier(&self, at: SharedPointer) -> Result<(), Fault> {
        shared::check_bounds(self.program, at.aligned(8, "an mbarrier")?, 8, AccessKind::Write)
    }

    pub fn stacks_mut(&mut self) -> &mut Stacks {
        &mut self.own.stacks
    }

    pub fn mbarriers_mut(&mut self) -> &mut Mbarriers {
        &mut self.own.mbarriers
    }

    /// Whether a buffer is an input that no output is aliased to.
    #[inline]
    pub fn is_input(&self, buffer: usize) -> bool {
        self.global.is_input(buffer)
    }

    /// Whether a buffer is an input of this device that nothing has written so far.
    #[inline]
    pub fn is_own_pristine_input(&self, buffer: usize) -> bool {
        self.global.is_pristine_input(buffer)
            && !self.unpublished.has_written(buffer)
            && self.program.device.owner(buffer) == self.program.device.index
    }

    /// Whether any byte of a buffer may have no value yet.
    #[inline]
    pub fn has_unwritten(&self, buffer: usize) -> bool {
        !self.global.unwritten(buffer).is_empty() || self.is_heap(buffer)
    }

    /// For global bytes that have just been read, which have no value yet, if any.
    #[inline]
    pub fn unwritten(&self, buffer: usize, bytes: Range<usize>) -> Option<Vec<bool>> {
        if self.is_heap(buffer) {
            return self.unwritten_in_heap(buffer, bytes);
        }
        self.unpublished.unwritten(self.program, self.global, buffer, bytes)
    }

    /// The bytes of a global buffer from `pointer` on.
    pub fn bytes_after(&self, pointer: Pointer) -> u64 {
        match pointer {
            Pointer::Global { buffer, offset } => {
                (self.global.bytes(buffer).len() as i64).saturating_sub(offset).max(0) as u64
            }
            _ => 0,
        }
    }

    /// How many bytes of a strong access count. Before Hopper, Triton adds a bf16 atomically with a
    /// loop on the word that holds it, and the word of an array's last element may end beyond it.
    pub fn counted_bytes(&self, at: Pointer, size: usize) -> usize {
        let Program { chip, producer, global_buffers, .. } = self.program;
        let is_last_half = |buffer: usize| {
            matches!(producer, Producer::Triton | Producer::Gluon)
                && global_buffers[buffer].element_bits == 16
                && self.bytes_after(at) == 2
        };
        match at {
            Pointer::Global { buffer, .. }
                if size == 4 && chip.compute_capability < (9, 0) && is_last_half(buffer) =>
            {
                2
            }
            _ => size,
        }
    }

    pub fn admit_tmem(
        &mut self,
        kind: AccessKind,
        block: usize,
        lanes: &Range<u32>,
        columns: &Range<u32>,
    ) -> Result<(), Fault> {
        self.own.version += u64::from(kind == AccessKind::Write);
        self.own.tensor[block]
            .check_bounds(kind, lanes, columns)
            .map_err(|fault| fault.with_advice(Advice::TensorBounds, self.program.producer))
    }

    /// Tensor memory from an admitted cell on, in rows of [`TMEM_STRIDE`].
    pub fn tmem_from(&mut self, block: usize, lane: u32, column: u32) -> &mut [u32] {
        self.own.tensor[block].cells_from(lane, column)
    }

    pub fn tmem_allocator(&mut self, block: usize) -> &mut Allocator {
        &mut self.own.tensor[block].allocator
    }

    /// Checks an access of `count` bytes, and returns their place in the memory that holds them.
    #[inline]
    fn admit(
        &self,
        access: Access,
        kind: AccessKind,
        at: Pointer,
        count: usize,
    ) -> Result<Range<usize>, Fault> {
        let within = |offset: i64, size: usize| {
            usize::try_from(offset).ok().filter(|start| start + count <= size)
        };
        let outside = |what| {
            Fault::new(Kind::OutOfBounds, format!("a {kind} of {count} bytes is outside {what}"))
        };
        let start = match at {
            Pointer::Global { buffer, offset } if self.is_heap(buffer) => {
                let start = offset.clamp(0, u32::MAX.into()) as usize;
                self.admit_heap(buffer, start..start + count, kind).map(|()| start)?
            }
            Pointer::Global { buffer, offset } => {
                let (size, buffer) =
                    (self.global.bytes(buffer).len(), &self.program.global_buffers[buffer]);
                within(offset, size).ok_or_else(|| {
                    global::out_of_bounds(buffer, size, offset, count, kind)
                        .with_advice(Advice::GlobalBounds, self.program.producer)
                })?
            }
            Pointer::Shared(pointer) => {
                shared::check_bounds(self.program, pointer, count, kind)?;
                pointer.offset as usize
            }
            Pointer::Parameters { offset } => within(offset, self.program.parameters.len())
                .ok_or_else(|| outside("the kernel's parameters"))?,
            Pointer::Local { lane, offset } if self.own.stacks.have(offset) => {
                return self.own.stacks.admit(access.thread(lane), offset, count, kind);
            }
            Pointer::Local { lane, offset } => {
                let size = self.program.local_bytes as usize;
                let start = local::admit(self.program, offset, count, kind)?;
                access.thread(lane) * size + start
            }
        };
        Ok(start..start + count)
    }

    #[inline]
    fn fetch(&self, access: Access, from: Pointer, range: Range<usize>, bytes: &mut [u8]) {
        let source = match from {
            Pointer::Global { buffer, .. } => {
                return self.unpublished.read(self.global, buffer, range.start, bytes);
            }
            Pointer::Shared(SharedPointer { block, .. }) => self.own.shared[block].bytes(),
            Pointer::Parameters { .. } => &self.program.parameters,
            Pointer::Local { lane, offset } if self.own.stacks.have(offset) => {
                self.own.stacks.bytes(access.thread(lane))
            }
            Pointer::Local { .. } => &self.own.local,
        };
        bytes.copy_from_slice(&source[range]);
    }

    #[cold]
    fn outside_cluster(&self, address: u32, origin: Option<SharedId>) -> Fault {
        let message = format!(
            "the shared address {address:#x} is outside the cluster's {} blocks",
            self.blocks()
        );
        let fault = Fault::new(Kind::OutOfBounds, message);
        match origin {
            Some(id) => fault.in_buffer(&self.program.shared_buffers[id.0 as usize].name, None),
            None => fault,
        }
    }
}

/// Returns whether anything changed.
#[inline]
fn overwrite(old: &mut [u8], new: &[u8]) -> bool {
    #[inline(always)]
    fn sized<const N: usize>(old: &mut [u8], new: &[u8]) -> bool {
        let changed = old[..N] != new[..N];
        old[..N].copy_from_slice(&new[..N]);
        changed
    }
    // A thread's usual sizes need no call to `memcmp` and `memcpy`.
    match new.len() {
        4 => sized::<4>(old, new),
        8 => sized::<8>(old, new),
        16 => sized::<16>(old, new),
        _ => {
            let changed = old != new;
            old.copy_from_slice(new);
            changed
        }
    }
}
