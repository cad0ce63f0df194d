//! The one way to a cluster's data. Every access says who makes it, through which proxy and from
//! which line, and is held to the bounds of the buffer that its address came from.

mod footprint;
mod global;
mod pointer;
mod scattered;
mod shared;
mod snapshot;
mod tensor;

use std::ops::Range;

use tilesim_isa::gpu::address::{DYNAMIC_SHARED_START, RANK_SHIFT, Region};
use tilesim_isa::gpu::{Address, LANES, Program, SharedId, Space};

pub(super) use footprint::{Footprint, Walk};
pub(super) use global::{Global, Overlay, global_element};
pub(super) use pointer::{Pointer, SharedPointer};
pub(super) use scattered::{Scattered, WARP_BYTES};
pub(super) use shared::shared_element;
pub(super) use tensor::{Allocator, TMEM_STRIDE, tmem_element};

use self::shared::SharedMemory;
use self::tensor::TensorMemory;
use super::definedness::Definedness;
use super::mbarrier::Mbarriers;
use super::order::Order;
use super::probed::{Probed, Space as Written, Writers};
use crate::gpu::access::Access;
use crate::probe::Snapshot;
use crate::{AccessKind, Fault, Kind};

use crate::POISON;

/// The memories that last as long as one cluster.
pub(super) struct ClusterMemory {
    /// By the block's rank.
    shared: Vec<SharedMemory>,
    tensor: Vec<TensorMemory>,
    /// Thread after thread.
    local: Vec<u8>,
    /// Counts the cluster's writes, apart from a thread's that change nothing.
    version: u64,
    /// `None` if checks are off.
    pub order: Option<Order>,
    /// `None` if checks are off.
    pub definedness: Option<Definedness>,
    pub probed: Option<Box<Probed>>,
    /// The warp, buffer and bytes of the latest synchronising reads of global memory, one for each
    /// warp, which say what a spinning warp waits for.
    pub polls: Vec<(u32, usize, Range<usize>)>,
}

impl ClusterMemory {
    pub fn new(program: &Program, warps: usize, order: Option<Order>) -> ClusterMemory {
        let blocks = 0..program.shape.blocks_per_cluster();
        let shared_bytes = (DYNAMIC_SHARED_START + program.shape.shared_bytes) as usize;
        ClusterMemory {
            definedness: order.as_ref().map(|_| Definedness::new(blocks.len(), shared_bytes)),
            shared: blocks.clone().map(|_| SharedMemory::new(program.shape.shared_bytes)).collect(),
            tensor: blocks.map(|_| TensorMemory::default()).collect(),
            local: vec![POISON; warps * LANES * program.local_bytes as usize],
            version: 0,
            polls: Vec::new(),
            probed: None,
            order,
        }
    }

    pub fn version(&self) -> u64 {
        self.version
    }

    /// Whether a warp, by its number in the cluster, has polled global memory in this round.
    pub fn is_polling(&self, warp: usize) -> bool {
        self.polls.iter().any(|poll| poll.0 as usize == warp)
    }

    /// The allocation that a finished cluster has not freed, if there is one.
    pub fn leaked_tmem(&self) -> Option<(Access, Fault)> {
        self.tensor.iter().find_map(|memory| memory.allocator.leak())
    }
}

pub(super) struct Memory<'a> {
    program: &'a Program,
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

    #[inline]
    pub fn order(&mut self) -> Option<&mut Order> {
        self.own.order.as_mut()
    }

    #[inline]
    pub fn definedness(&mut self) -> Option<&mut Definedness> {
        self.own.definedness.as_mut()
    }

    #[inline]
    pub fn probed(&mut self) -> Option<&mut Probed> {
        self.own.probed.as_deref_mut()
    }

    #[inline]
    pub fn stops_at_nan(&self) -> bool {
        self.own.probed.as_ref().is_some_and(|probed| probed.probe.stops_at_nan)
    }

    pub fn snapshot(&self, mbarriers: &Mbarriers, first: usize) -> Snapshot {
        self.own.snapshot(self.program, mbarriers, first)
    }

    #[inline]
    pub fn is_polling(&self, warp: usize) -> bool {
        self.own.is_polling(warp)
    }

    pub fn blocks(&self) -> usize {
        self.own.shared.len()
    }

    pub fn version(&self) -> u64 {
        self.own.version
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
        match Region::of(Space::Generic, address) {
            Region::Global { buffer, offset } if buffer < self.program.global_buffers.len() => {
                Ok(Pointer::Global { buffer, offset })
            }
            Region::Parameters { offset } => Ok(Pointer::Parameters { offset }),
            _ => Err(global::unmapped(self.program, address)),
        }
    }

    #[inline]
    pub fn read(&mut self, access: Access, from: Pointer, bytes: &mut [u8]) -> Result<(), Fault> {
        let range = self.admit(access, AccessKind::Read, from, bytes.len())?;
        self.check_order(access, None, from, range.clone());
        if let (true, Pointer::Global { buffer, .. }) = (access.atomic, from) {
            self.own.polls.retain(|poll| poll.0 != access.actor);
            self.own.polls.push((access.actor, buffer, range.clone()));
        }
        self.fetch(from, range, bytes);
        Ok(())
    }

    #[inline]
    pub fn write(&mut self, access: Access, to: Pointer, bytes: &[u8]) -> Result<(), Fault> {
        let range = self.admit(access, AccessKind::Write, to, bytes.len())?;
        let changed = match to {
            Pointer::Global { buffer, .. } => {
                self.unpublished.write(self.global, buffer, range.start, bytes)
            }
            Pointer::Shared(SharedPointer { block, .. }) => {
                if let Some(probed) = self.probed() {
                    probed.writers.note(block, Written::Shared, range.clone(), access.site);
                }
                self.own.shared[block].write(range.clone(), bytes, self.own.version + 1)
            }
            Pointer::Local { .. } => overwrite(&mut self.own.local[range.clone()], bytes),
            Pointer::Parameters { .. } => {
                return Err(super::illegal("a kernel's parameters cannot be written"));
            }
        };
        self.own.version += u64::from(changed);
        if let Some(definedness) = self.definedness() {
            definedness.define(access, to, range.clone());
        }
        self.check_order(access, Some(changed), to, range);
        Ok(())
    }

    /// A block's whole shared memory, of which the caller reads only `footprint`.
    pub fn read_shared(
        &mut self,
        access: Access,
        block: usize,
        origin: Option<SharedId>,
        footprint: &Footprint,
    ) -> Result<&[u8], Fault> {
        self.admit_footprint(access, AccessKind::Read, block, origin, footprint)?;
        Ok(self.own.shared[block].bytes())
    }

    /// A block's whole shared memory, of which the caller writes only `footprint`.
    pub fn write_shared(
        &mut self,
        access: Access,
        block: usize,
        origin: Option<SharedId>,
        footprint: &Footprint,
    ) -> Result<&mut [u8], Fault> {
        self.admit_footprint(access, AccessKind::Write, block, origin, footprint)?;
        self.own.version += 1;
        if let Some(definedness) = self.definedness() {
            definedness.define_chunks(block, footprint);
        }
        if let Some(probed) = self.probed() {
            for start in footprint.chunks().iter().map(|&chunk| chunk as usize) {
                let chunk = start..start + Footprint::CHUNK;
                probed.writers.note(block, Written::Shared, chunk, access.site);
            }
        }
        Ok(self.own.shared[block].bytes_mut(footprint.span(), self.own.version))
    }

    /// Whether `footprint`, which has been admitted before, may have changed after `version`.
    pub fn shared_changed_since(&self, block: usize, footprint: &Footprint, version: u64) -> bool {
        self.own.shared[block].last_write(footprint.span()) > version
    }

    /// An mbarrier's operations are atomic, so only their place matters.
    pub fn check_mbarrier(&self, at: SharedPointer) -> Result<(), Fault> {
        shared::check_bounds(self.program, at.aligned(8, "an mbarrier")?, 8, AccessKind::Write)
    }

    /// For bytes of an output that have just been read, which have no value yet, if any.
    #[inline]
    pub fn unwritten(&self, buffer: usize, bytes: Range<usize>) -> Option<Vec<bool>> {
        self.unpublished.unwritten(self.global, buffer, bytes)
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

    /// Tensor memory from the first of `lanes` and `columns` on, in rows of [`TMEM_STRIDE`].
    pub fn tmem(
        &mut self,
        access: Access,
        kind: AccessKind,
        block: usize,
        lanes: Range<u32>,
        columns: Range<u32>,
    ) -> Result<&mut [u32], Fault> {
        self.tmem_in_parts(access, kind, block, lanes, &[columns])
    }

    /// As [`Memory::tmem`], from the first of several ranges of columns on.
    pub fn tmem_in_parts(
        &mut self,
        access: Access,
        kind: AccessKind,
        block: usize,
        lanes: Range<u32>,
        parts: &[Range<u32>],
    ) -> Result<&mut [u32], Fault> {
        let (writes, memory) = (kind == AccessKind::Write, &mut self.own.tensor[block]);
        self.own.version += u64::from(writes);
        for columns in parts {
            memory.check_bounds(kind, &lanes, columns)?;
            if let Some(order) = &mut self.own.order {
                order.tmem(access, writes, block, lanes.clone(), columns.clone());
            }
            if let Some(probed) = self.own.probed.as_mut().filter(|_| writes) {
                for start in lanes.clone().map(|lane| Writers::cell(lane, columns.start)) {
                    let cells = start..start + columns.len();
                    probed.writers.note(block, Written::Tensor, cells, access.site);
                }
            }
        }
        Ok(memory.cells_from(lanes.start, parts.first().map_or(0, |columns| columns.start)))
    }

    pub fn tmem_allocator(&mut self, block: usize) -> &mut Allocator {
        &mut self.own.tensor[block].allocator
    }

    fn admit_footprint(
        &mut self,
        access: Access,
        kind: AccessKind,
        block: usize,
        origin: Option<SharedId>,
        footprint: &Footprint,
    ) -> Result<(), Fault> {
        let span = footprint.span();
        let at = SharedPointer { block, offset: span.start as u32, origin };
        shared::check_bounds(self.program, at, span.len(), kind)?;
        if let Some(order) = &mut self.own.order {
            order.shared_chunks(access, kind == AccessKind::Write, at, footprint);
        }
        Ok(())
    }

    /// `changed` is `None` for a read. Reads of the device's own unwritten inputs are free.
    #[inline]
    fn check_order(
        &mut self,
        access: Access,
        changed: Option<bool>,
        at: Pointer,
        range: Range<usize>,
    ) {
        let Some(order) = &mut self.own.order else { return };
        match at {
            Pointer::Shared(at) => order.shared_bytes(access, changed, at, range.len()),
            Pointer::Global { buffer, .. }
                if !self.global.is_pristine_input(buffer)
                    || self.unpublished.has_written(buffer)
                    || self.program.device.owner(buffer) != self.program.device.index =>
            {
                order.global_bytes(access, changed, buffer, range);
            }
            _ => {}
        }
    }

    /// Checks an access of `count` bytes, and returns their place in the memory that holds them.
    #[inline]
    fn admit(
        &mut self,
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
            Pointer::Global { buffer, offset } => {
                let (size, buffer) =
                    (self.global.bytes(buffer).len(), &self.program.global_buffers[buffer]);
                within(offset, size)
                    .ok_or_else(|| global::out_of_bounds(buffer, size, offset, count, kind))?
            }
            Pointer::Shared(pointer) => {
                shared::check_bounds(self.program, pointer, count, kind)?;
                pointer.offset as usize
            }
            Pointer::Parameters { offset } => within(offset, self.program.parameters.len())
                .ok_or_else(|| outside("the kernel's parameters"))?,
            Pointer::Local { lane, offset } => {
                let size = self.program.local_bytes as usize;
                let start = within(offset.into(), size)
                    .ok_or_else(|| outside("the thread's local memory"))?;
                (access.actor as usize * LANES + lane) * size + start
            }
        };
        Ok(start..start + count)
    }

    #[inline]
    fn fetch(&self, from: Pointer, range: Range<usize>, bytes: &mut [u8]) {
        let source = match from {
            Pointer::Global { buffer, .. } => {
                return self.unpublished.read(self.global, buffer, range.start, bytes);
            }
            Pointer::Shared(SharedPointer { block, .. }) => self.own.shared[block].bytes(),
            Pointer::Parameters { .. } => &self.program.parameters,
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
