//! Every allocation that the GPUs can reach, and the latest that they no longer can.

use std::collections::{BTreeMap, HashSet, VecDeque};
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use memmap2::MmapMut;
use tilesim_emulator::gpu::Use;
use tilesim_emulator::{Actor, Fault, Kind, Party, has_room};
use tilesim_frontend::Array;
use tilesim_isa::Site;
use tilesim_isa::number::Dtype;

use super::State;
use super::call::{Answer, Call, Code};
use super::history::Footprint;
use super::work::{Step, Work};
use crate::allocation::Allocation;
use crate::module::{HostArray, Module};

/// No host has these, so a program that reads device memory itself crashes, as it would with a chip.
const DEVICE_ADDRESSES: Range<u64> = 1 << 47..1 << 56;
/// Allocations lie so far apart, and no address is used twice. So a stray or stale pointer hits nothing.
const GAP: u64 = 1 << 30;
/// So many freed allocations are remembered, and so much of the host's memory with them.
const MOST_FREED: (usize, usize) = (1 << 14, 256 << 20);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MemoryKind {
    Device,
    Managed,
    /// With the flags of `cudaHostAlloc`.
    Pinned(u32),
    /// With the flags of `cudaHostRegister`.
    Registered(u32),
    /// A `__device__`, `__constant__` or `__managed__` variable.
    Variable,
    /// A framework's tensor.
    Borrowed,
}

pub struct Block {
    pub kind: MemoryKind,
    pub gpu: usize,
    pub(super) array: Array,
    pub(super) memory: Allocation,
    pub(super) site: Site,
    storage: Option<MmapMut>,
    /// Keeps a variable's memory alive.
    _module: Option<Arc<Module>>,
}

impl Block {
    pub fn addresses(&self) -> Range<u64> {
        self.memory.device_range()
    }

    pub(super) fn name(&self) -> String {
        match self.array.name.as_deref().unwrap_or_default() {
            name if name.contains(' ') => name.into(),
            name => format!("`{name}`"),
        }
    }
}

#[derive(Default)]
pub(super) struct Memory {
    live: BTreeMap<u64, Block>,
    borrowed: Vec<u64>,
    /// With the call that freed each. Memory of the host stays mapped, so that nothing else gets its address.
    freed: BTreeMap<u64, (Block, Call)>,
    freed_in_order: VecDeque<u64>,
    freed_bytes: usize,
    /// Of the device's addresses.
    reserved: u64,
    count: usize,
    host_bytes: u64,
    device_bytes: BTreeMap<usize, u64>,
    /// The live allocations that were made in a stream's order.
    pooled: HashSet<u64>,
    /// Each GPU with one whose memory it may reach.
    pub peers: Vec<[usize; 2]>,
}

/// The last that starts at or before `address`, if it is within `reach` of that one's end.
fn near<T>(
    blocks: &BTreeMap<u64, T>,
    address: u64,
    block: fn(&T) -> &Block,
    reach: u64,
) -> Option<&T> {
    let (_, found) = blocks.range(..=address).next_back()?;
    (address < block(found).addresses().end + reach).then_some(found)
}

impl Memory {
    pub fn lend(&mut self, borrowed: Vec<HostArray>) {
        self.borrowed.drain(..).for_each(|address| _ = self.live.remove(&address));
        for (array, memory) in borrowed {
            let (kind, site, address) =
                (MemoryKind::Borrowed, Site::default(), memory.device_range().start);
            self.live.entry(address).or_insert_with(|| {
                self.borrowed.push(address);
                Block { kind, gpu: 0, array, memory, site, storage: None, _module: None }
            });
        }
    }

    pub fn at(&self, address: u64) -> Option<&Block> {
        near(&self.live, address, |it| it, 0)
    }

    /// A pointer may also be just past the end. If another allocation starts there, it is not known
    /// which one is meant.
    pub fn pointed_to(&self, address: u64) -> Option<&Block> {
        let before = self.at(address.wrapping_sub(1));
        near(&self.live, address, |it| it, 1)
            .filter(|&block| before.is_none_or(|it| std::ptr::eq(it, block)))
    }

    pub fn all(&self) -> impl Iterator<Item = &Block> {
        self.live.values()
    }

    /// The host's bytes for some addresses, if they lie in one allocation.
    pub fn part(&self, addresses: &Range<u64>) -> Option<Allocation> {
        let block = self.at(addresses.start).filter(|it| addresses.end <= it.addresses().end)?;
        let offset = |address| (address - block.addresses().start) as usize;
        Some(block.memory.part(offset(addresses.start)..offset(addresses.end)))
    }

    /// The allocation and the offset in it.
    pub fn name_at(&self, address: u64) -> (String, i64) {
        let named = |it: &Block| (it.name(), (address - it.addresses().start) as i64);
        self.at(address).map_or_else(|| ("memory".into(), 0), named)
    }

    /// Whether the runtime has never had anything to do with it.
    pub fn is_pageable(&self, address: u64) -> bool {
        !DEVICE_ADDRESSES.contains(&address)
            && self.at(address).is_none()
            && near(&self.freed, address, |it| &it.0, 0).is_none()
    }

    /// Says what is wrong with an address that lies in no allocation.
    pub fn stray(&self, address: u64, subject: &str) -> Fault {
        let fault = |message| Fault::new(Kind::OutOfBounds, message);
        let of = |block: &Block, message| {
            let offset = address.wrapping_sub(block.addresses().start) as i64;
            fault(message).in_buffer(block.name(), Some(vec![offset]))
        };
        let is_devices = DEVICE_ADDRESSES.contains(&address);
        let (probe, reach) = if is_devices { (address + GAP / 4, GAP) } else { (address, 0) };
        let live = near(&self.live, probe, |it| it, reach);
        let freed = near(&self.freed, probe, |it| &it.0, reach);
        let start = |block: Option<&Block>| block.map(|it| it.addresses().start);
        if let Some((block, call)) = freed.filter(|it| start(Some(&it.0)) > start(live)) {
            let actor = Actor::Host { work: format!("`{}`", call.function) };
            of(block, format!("{subject} uses {} after it was freed", block.name()))
                .with_other(Party { site: call.site.clone(), actor, action: "frees it".into() })
                .with_help("free it only after its last use, and keep no copy of the pointer")
        } else if let Some(block) = live {
            let (name, size) = (block.name(), block.memory.range().len());
            of(block, format!("{subject} reaches outside {name}, which has {size} bytes"))
        } else if is_devices {
            fault(format!("{subject} uses the address {address:#x}, which lies in no allocation"))
        } else if address < 1 << 16 {
            fault(format!("{subject} uses a null pointer"))
        } else {
            fault(format!("{subject} uses the address {address:#x}, which is not a GPU's memory"))
                .with_note("if it is a plain host pointer, as from `malloc` or `std::vector`, a GPU cannot reach it")
                .with_help("copy the data to memory from `cudaMalloc`, or get it from `cudaMallocManaged` or `cudaMallocHost`")
        }
    }

    /// A name for findings. It has the nearest line of a source file, since headers only wrap the call.
    fn array(&mut self, bytes: usize, site: &Site) -> Array {
        self.count += 1;
        let is_source =
            |it: &&Site| [".cu", ".cpp", ".cc", ".c"].iter().any(|end| it.file.ends_with(end));
        let site = site.chain().find(is_source).unwrap_or(site);
        let mut name = format!("allocation {}", self.count);
        if let Some(file) = Path::new(&site.file).file_name() {
            name += &format!(" ({}:{})", file.display(), site.line);
        }
        Array {
            dtype: Dtype::Uint(8),
            shape: vec![bytes as u64],
            name: Some(name),
            memory_space: None,
        }
    }
}

impl State {
    pub fn block_at(&self, address: u64) -> Option<&Block> {
        self.memory.at(address)
    }

    pub fn used_bytes(&self, gpu: usize) -> u64 {
        self.memory.device_bytes.get(&gpu).copied().unwrap_or(0)
    }

    pub fn peers(&mut self) -> &mut Vec<[usize; 2]> {
        &mut self.memory.peers
    }

    /// The address of device memory that is yet to be allocated.
    pub fn reserve(&mut self, bytes: usize, call: &Call) -> Answer<u64> {
        if bytes as u64 > self.chip.memory_bytes - self.used_bytes(call.gpu) {
            return Err(Code::MemoryAllocation);
        }
        let address = DEVICE_ADDRESSES.start + self.memory.reserved + GAP;
        if address + bytes as u64 + GAP >= DEVICE_ADDRESSES.end {
            return Err(self.lacks("tens of millions of allocations in one run", call));
        }
        self.memory.reserved += (bytes as u64).next_multiple_of(GAP) + GAP;
        Ok(address)
    }

    /// New memory is unwritten. With no bytes, the pointer is null.
    pub fn allocate(&mut self, kind: MemoryKind, bytes: usize, call: &Call) -> Answer<u64> {
        self.check()?;
        if bytes == 0 {
            return Ok(0);
        }
        // No machine has more.
        if bytes >> 44 != 0 {
            return Err(Code::MemoryAllocation);
        }
        let address =
            (kind == MemoryKind::Device).then(|| self.reserve(bytes, call)).transpose()?;
        self.map(kind, address, bytes, call)
    }

    #[expect(unsafe_code, reason = "a kernel reaches memory by its address")]
    fn map(
        &mut self,
        kind: MemoryKind,
        address: Option<u64>,
        bytes: usize,
        call: &Call,
    ) -> Answer<u64> {
        let total = self.memory.host_bytes + bytes as u64;
        // The byte to spare keeps an overrun out of the next mapping.
        let Some(mut storage) = MmapMut::map_anon(bytes + 1).ok().filter(|_| has_room(total))
        else {
            self.lacks(
                format!("allocations of {total} bytes in all, in the memory that this machine has"),
                call,
            );
            return Err(Code::MemoryAllocation);
        };
        // SAFETY: the block owns the mapping, and only a holder of the state uses it for a GPU.
        let memory =
            unsafe { Allocation::borrow(storage.as_mut_ptr().expose_provenance(), bytes, true) };
        let memory = address.map_or(memory, |address| memory.at_device_address(address));
        self.device.marks.allocate(memory, call.site.clone());
        self.memory.host_bytes = total;
        if kind == MemoryKind::Device {
            *self.memory.device_bytes.entry(call.gpu).or_default() += bytes as u64;
        }
        Ok(self.insert(kind, memory, Some(storage), call))
    }

    fn insert(
        &mut self,
        kind: MemoryKind,
        memory: Allocation,
        storage: Option<MmapMut>,
        call: &Call,
    ) -> u64 {
        let (site, address) = (call.site.clone(), memory.device_range().start);
        let mut array = self.memory.array(memory.range().len(), &site);
        array.shape[0] += memory.lead() as u64;
        self.memory.live.insert(
            address,
            Block { kind, gpu: call.gpu, array, memory, site, storage, _module: None },
        );
        address
    }

    /// As `cudaHostRegister`.
    pub fn register(&mut self, memory: Allocation, flags: u32, call: &Call) -> Answer {
        let Range { start, end } = memory.device_range();
        if DEVICE_ADDRESSES.contains(&start) {
            return Err(Code::InvalidValue);
        }
        match self.memory.live.range(..end).next_back().filter(|it| it.1.addresses().end > start) {
            Some((_, Block { kind: MemoryKind::Registered(_), .. })) => {
                Err(Code::HostMemoryAlreadyRegistered)
            }
            Some(_) => Err(Code::InvalidValue),
            None => {
                self.insert(MemoryKind::Registered(flags), memory, None, call);
                Ok(())
            }
        }
    }

    /// Makes a module's variables reachable for copies, and for the kernels of other modules.
    pub fn add_variables(&mut self, module: &Arc<Module>, gpu: usize) {
        for (variable, memory) in module.variables().filter(|it| !it.0.is_heap() && it.0.bytes != 0)
        {
            let (array, _module) = (variable.array.clone(), Some(Arc::clone(module)));
            let (kind, site) = (MemoryKind::Variable, Site::default());
            let block = Block { kind, gpu, array, memory, site, storage: None, _module };
            self.memory.live.insert(memory.device_range().start, block);
        }
    }

    /// Memory that is to be freed must be of a kind that `suits`.
    pub fn check_free(
        &mut self,
        address: u64,
        call: &Call,
        suits: fn(MemoryKind) -> bool,
    ) -> Answer {
        let subject = format!("`{}`", call.function);
        let fault = match self.memory.at(address) {
            Some(block) if block.addresses().start == address && suits(block.kind) => return Ok(()),
            Some(block) => {
                let part = if suits(block.kind) { "the middle of " } else { "" };
                let message = format!("{subject} cannot free {part}{}", block.name());
                Fault::new(Kind::IllegalInstruction, message)
                    .with_help("pass the unchanged pointer to the matching function: `cudaFree` for `cudaMalloc`, `cudaFreeHost` for `cudaMallocHost`")
            }
            None => self.memory.stray(address, &subject),
        };
        self.report(call.finding(fault));
        Err(Code::InvalidValue)
    }

    /// Nothing may be using it.
    pub fn release(&mut self, address: u64, call: &Call) {
        let memory = &mut self.memory;
        let Some(mut block) = memory.live.remove(&address) else { return };
        memory.pooled.remove(&address);
        self.device.marks.release(block.memory.range().start);
        let Some(bytes) = block.storage.as_ref().map(|it| it.len() - 1) else { return };
        memory.host_bytes -= bytes as u64;
        if block.kind == MemoryKind::Device {
            *memory.device_bytes.entry(block.gpu).or_default() -= bytes as u64;
            block.storage = None;
        }
        memory.freed_bytes += block.storage.as_ref().map_or(0, |_| bytes);
        if memory.freed.insert(address, (block, call.clone())).is_none() {
            memory.freed_in_order.push_back(address);
        }
        while (memory.freed.len() > MOST_FREED.0 || memory.freed_bytes > MOST_FREED.1)
            && let Some(oldest) = memory.freed_in_order.pop_front()
        {
            let storage = memory.freed.remove(&oldest).and_then(|it| it.0.storage);
            memory.freed_bytes -= storage.map_or(0, |it| it.len() - 1);
        }
    }

    pub(super) fn release_all(&mut self, call: &Call) {
        let own = self.memory.live.iter().filter(|it| it.1.gpu == call.gpu);
        Vec::from_iter(own.map(|it| *it.0))
            .into_iter()
            .for_each(|address| self.release(address, call));
        self.memory.peers.retain(|pair| pair[0] != call.gpu);
    }

    pub(super) fn allocate_in_order(&mut self, address: u64, bytes: usize, step: &Step) -> Answer {
        self.release(address, &step.call);
        self.map(MemoryKind::Device, Some(address), bytes, &step.call)?;
        self.memory.pooled.insert(address);
        self.touch_all(address, step)
    }

    /// `cudaFree` waits for nothing if the memory is from a pool. `None` if it is not.
    pub fn free_pooled(&mut self, address: u64, call: &Call) -> Option<Answer> {
        self.memory.pooled.contains(&address).then(|| {
            let stream = self.add_stream(call.gpu, false, 0, "on the host".into());
            self.submit(stream, call, Work::Free(address)).and(self.destroy_stream(stream))
        })
    }

    pub(super) fn free_in_order(&mut self, address: u64, step: &Step) -> Answer {
        self.check_free(address, &step.call, |kind| kind == MemoryKind::Device)?;
        let answer = self.touch_all(address, step);
        self.release(address, &step.call);
        answer
    }

    fn touch_all(&mut self, address: u64, step: &Step) -> Answer {
        let mut footprint = Footprint::default();
        footprint.add(Use::Write, self.memory.at(address).map(Block::addresses));
        self.touch(step, &footprint).0
    }
}
