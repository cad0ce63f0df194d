//! The memories of a launch's devices. Every read and write passes through [`Memory::admit`].

use std::borrow::Cow;
use std::ops::Range;

use rustc_hash::FxHashMap;
use tilesim_isa::target::Tpu;
use tilesim_isa::tpu::{Buffer, Operand, Space};

use super::check::Checker;
use super::dma::Transfer;
use super::fields::{copy, gather, scatter};
use super::parts::Isolation;
use super::probed::Probed;
use super::topology::Topology;
use super::view::View;
use crate::{Access, AccessKind, Buffers, Fault, Kind, Proxy, Stop};

use crate::POISON;

/// The most host memory that each of so many cores may take for scratch in HBM, or for the tiles of
/// one function.
pub(super) fn host_limit_bytes(cores: u32) -> u64 {
    (8 << 30) / u64::from(cores.max(4))
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct AllocationId(pub usize);

enum Storage<'a> {
    /// A kernel that writes to an input gets a copy, and the caller's array stays as it was.
    Private(Cow<'a, [u8]>),
    Output(&'a mut [u8]),
}

struct Allocation<'a> {
    name: String,
    storage: Storage<'a>,
    /// The core and the memory whose capacity it counts against. Operands have none.
    home: Option<(u32, Space)>,
    twins: Twins,
    /// Whether other cores may write to it, at times that its own core does not choose.
    is_exposed: bool,
}

/// Where other cores have the allocation that lies at the same address.
#[derive(Clone, Copy)]
enum Twins {
    /// Device number `d` has the operand at `first + d * stride`.
    Operand { first: usize, stride: usize },
    /// Each core has it at this place among its lasting allocations.
    Lasting(usize),
    /// Only its own core reaches it.
    Scoped,
}

impl<'a> Allocation<'a> {
    fn operand(storage: Storage<'a>, first: usize, stride: usize) -> Self {
        let twins = Twins::Operand { first, stride };
        Allocation { name: String::new(), storage, home: None, twins, is_exposed: false }
    }

    fn bytes(&self) -> &[u8] {
        match &self.storage {
            Storage::Private(bytes) => bytes,
            Storage::Output(bytes) => bytes,
        }
    }

    fn bytes_mut(&mut self) -> &mut [u8] {
        match &mut self.storage {
            Storage::Private(bytes) => bytes.to_mut(),
            Storage::Output(bytes) => bytes,
        }
    }
}

pub(super) struct Memory<'a> {
    chip: &'a Tpu,
    pub topology: Topology,
    /// All outputs, all inputs, and then whatever was allocated.
    allocations: Vec<Allocation<'a>>,
    /// Those of the first device.
    inputs: Vec<AllocationId>,
    /// By core, what it has for the whole run.
    lasting: Vec<Vec<AllocationId>>,
    /// Counts the writes, and the changes of semaphores.
    pub version: u64,
    /// What the cores have printed.
    pub printed: String,
    released: Vec<AllocationId>,
    /// Bytes by core and memory.
    in_use: FxHashMap<(u32, Space), u64>,
    /// Absent if checks are off.
    pub checker: Option<Checker<'a>>,
    /// Present if other parts of the grid run at the same time, in memories of their own.
    pub isolation: Option<Isolation<'a>>,
    pub probed: Option<Box<Probed>>,
}

impl<'a> Memory<'a> {
    pub fn new<'b: 'a>(
        chip: &'a Tpu,
        topology: Topology,
        buffers: Buffers<'b>,
        aliases: &[(usize, usize)],
    ) -> Self {
        let (devices, first_input) = (topology.devices as usize, buffers.outputs.len());
        let (outputs, inputs) = (first_input / devices, buffers.inputs.len() / devices);
        let mut allocations = Vec::new();
        for (output, bytes) in (0..outputs).cycle().zip(buffers.outputs) {
            if !aliases.iter().any(|pair| pair.1 == output) {
                bytes.fill(POISON);
            }
            allocations.push(Allocation::operand(Storage::Output(bytes), output, outputs));
        }
        for (input, bytes) in (0..inputs).cycle().zip(buffers.inputs) {
            let storage = Storage::Private(bytes.into());
            allocations.push(Allocation::operand(storage, first_input + input, inputs));
        }
        let input = |input| {
            let alias = aliases.iter().find(|pair| pair.0 == input);
            AllocationId(alias.map_or(first_input + input, |pair| pair.1))
        };
        Memory {
            chip,
            topology,
            allocations,
            inputs: (0..inputs).map(input).collect(),
            lasting: vec![Vec::new(); topology.cores() as usize],
            version: 0,
            printed: String::new(),
            released: Vec::new(),
            in_use: FxHashMap::default(),
            checker: None,
            isolation: None,
            probed: None,
        }
    }

    /// For a part of the grid, which reaches its `outputs` outputs through `isolation`.
    pub fn isolated(
        chip: &'a Tpu,
        topology: Topology,
        inputs: &[&'a [u8]],
        outputs: usize,
        isolation: Isolation<'a>,
    ) -> Self {
        let outputs = std::iter::repeat_with(Default::default).take(outputs).collect();
        let buffers = Buffers { inputs: inputs.to_vec(), outputs };
        Memory { isolation: Some(isolation), ..Memory::new(chip, topology, buffers, &[]) }
    }

    /// Tells the checker, if there is one.
    #[inline]
    pub fn check(&mut self, event: impl FnOnce(&mut Checker<'a>)) {
        if let Some(checker) = &mut self.checker {
            event(checker);
        }
    }

    /// Tells the probe, if there is one.
    #[inline]
    pub fn show(&mut self, event: impl FnOnce(&mut Probed)) {
        if let Some(probed) = &mut self.probed {
            event(probed);
        }
    }

    /// For a probe, which is no party to the run.
    pub fn peek(&self, id: AllocationId) -> &[u8] {
        self.allocations[id.0].bytes()
    }

    /// Ends the run if the checker has found a reason to.
    #[inline]
    pub fn verdict(&mut self) -> Result<(), Stop> {
        self.checker.as_mut().map_or(Ok(()), Checker::verdict)
    }

    pub fn check_dma(&mut self, transfer: &Transfer) {
        let Some(checker) = &mut self.checker else { return };
        checker.start_dma(transfer, || {
            let [new, old] = [transfer.source, transfer.target].map(|view| {
                let mut lanes = vec![0; view.elements() as usize];
                gather(self.allocations[view.allocation.0].bytes(), view, &mut lanes);
                lanes
            });
            new.iter().zip(old).map(|(&new, old)| new != old).collect()
        });
    }

    /// An operand in HBM as an array of `shape`, which reports will call by `buffer`'s name.
    pub fn operand(
        &mut self,
        device: u32,
        operand: Operand,
        buffer: &Buffer,
        shape: &[u64],
    ) -> View {
        let on_first_device = match operand {
            Operand::Input(input) => self.inputs[input],
            Operand::Output(output) => AllocationId(output),
        };
        let id = self.twin(on_first_device, device * self.topology.cores_per_device);
        self.allocations[id.0].name.clone_from(&buffer.name);
        View::tiled(id, shape, buffer.element_bits)
    }

    fn twin(&self, id: AllocationId, core: u32) -> AllocationId {
        match self.allocations[id.0].twins {
            Twins::Operand { first, stride } => {
                AllocationId(first + stride * self.topology.device_of(core) as usize)
            }
            Twins::Lasting(place) => self.lasting[core as usize][place],
            Twins::Scoped => id,
        }
    }

    /// The same place on another core. Whatever a kernel exposes is an operand, or lasts.
    pub fn on_core(&self, view: &View, core: u32) -> View {
        let mut twin = view.clone();
        twin.allocation = self.twin(view.allocation, core);
        twin
    }

    pub fn expose(&mut self, view: &View) {
        self.allocations[view.allocation.0].is_exposed = true;
        self.check(|checker| checker.expose(view));
    }

    pub fn is_exposed(&self, view: &View) -> bool {
        self.allocations[view.allocation.0].is_exposed
    }

    pub fn belongs_to(&self, id: AllocationId, core: u32) -> bool {
        self.allocations[id.0].home.is_some_and(|home| home.0 == core)
    }

    /// For the whole run. Every core must allocate the same buffers in the same order.
    pub fn allocate(&mut self, core: u32, buffer: &Buffer) -> Result<View, Fault> {
        let (view, lasting) =
            (self.allocate_scoped(core, buffer)?, &mut self.lasting[core as usize]);
        self.allocations[view.allocation.0].twins = Twins::Lasting(lasting.len());
        lasting.push(view.allocation);
        Ok(view)
    }

    /// Semaphores start at zero, and everything else poisoned.
    pub fn allocate_scoped(&mut self, core: u32, buffer: &Buffer) -> Result<View, Fault> {
        let Buffer { name, space, shape, element_bits, .. } = buffer;
        let (capacity, holder) = match space {
            Space::Vmem => (self.chip.vmem_bytes, "a core has"),
            Space::Smem => (self.chip.smem_bytes, "a core has"),
            Space::Hbm | Space::Semaphore => {
                (host_limit_bytes(self.lasting.len() as u32), "tilesim allows")
            }
        };
        let (bytes, in_use) = (buffer.bytes(), self.in_use.entry((core, *space)).or_default());
        if bytes > capacity - *in_use {
            let message = format!(
                "`{name}` needs {bytes} bytes of {space}, but {holder} {capacity}, \
                 of which {in_use} are in use"
            );
            return Err(Fault::new(Kind::ResourceLimit, message).in_buffer(name, None));
        }
        crate::host::require_room(bytes, "a buffer")?;
        *in_use += bytes;
        let fill = if *space == Space::Semaphore { 0 } else { POISON };
        let storage = Storage::Private(vec![fill; bytes as usize].into());
        let allocation = Allocation {
            name: name.clone(),
            storage,
            home: Some((core, *space)),
            twins: Twins::Scoped,
            is_exposed: false,
        };
        let id = self.released.pop().unwrap_or(AllocationId(self.allocations.len()));
        match self.allocations.get_mut(id.0) {
            Some(reused) => *reused = allocation,
            None => self.allocations.push(allocation),
        }
        let view = match space {
            Space::Hbm | Space::Vmem => View::tiled(id, shape, *element_bits),
            Space::Smem | Space::Semaphore => View::dense(id, shape, *element_bits),
        };
        self.check(|checker| checker.allocate(&view, buffer));
        self.show(|probed| probed.allocate(core, id, buffer));
        Ok(view)
    }

    pub fn release(&mut self, view: &View) {
        let allocation = &mut self.allocations[view.allocation.0];
        if let Some(in_use) = allocation.home.and_then(|home| self.in_use.get_mut(&home)) {
            *in_use -= allocation.bytes().len() as u64;
        }
        allocation.storage = Storage::Private(Cow::Borrowed(&[]));
        self.released.push(view.allocation);
        self.show(|probed| probed.release(view.allocation));
    }

    /// Makes a whole allocation unwritten again, unless another core may have written ahead.
    pub fn poison(&mut self, view: &View) {
        if self.is_exposed(view) {
            return;
        }
        self.allocations[view.allocation.0].bytes_mut().fill(POISON);
        self.check(|checker| checker.forget(view));
        self.show(|probed| probed.forget(view.allocation));
    }

    /// Overwrites the elements of `view` with values that nobody wrote.
    pub fn write_poison(&mut self, access: Access, view: &View) -> Result<(), Fault> {
        self.admit(access, AccessKind::Write, view, None)?;
        let lanes = vec![u32::from_le_bytes([POISON; 4]); view.elements() as usize];
        scatter(self.allocations[view.allocation.0].bytes_mut(), view, &lanes, None);
        Ok(())
    }

    pub fn name(&self, view: &View) -> &str {
        &self.allocations[view.allocation.0].name
    }

    /// Refuses a view that reaches out of bounds. `what` is what was being done with it.
    pub fn check_bounds(
        &self,
        view: &View,
        mask: Option<&[u32]>,
        what: std::fmt::Arguments,
    ) -> Result<(), Fault> {
        let (view, mask) =
            view.stray_origin.as_deref().map_or((view, mask), |origin| (origin, None));
        let Some(index) = view.stray_element(mask) else { return Ok(()) };
        let (name, region, bounds) = (self.name(view), view.region(), view.bounds());
        let message = format!("{what} of `{name}{region}`, outside the bounds {bounds}");
        let help = "clamp the index or shorten the slice, even if the extra data is never used";
        Err(Fault::new(Kind::OutOfBounds, message).in_buffer(name, Some(index)).with_help(help))
    }

    /// The one gate for accesses: who touches which elements, how, and from which line.
    fn admit(
        &mut self,
        access: Access,
        kind: AccessKind,
        view: &View,
        mask: Option<&[u32]>,
    ) -> Result<(), Fault> {
        self.version += u64::from(kind == AccessKind::Write);
        let route = if access.proxy == Proxy::Async { "a DMA's" } else { "a" };
        self.check_bounds(view, mask, format_args!("{route} {kind}"))?;
        if kind == AccessKind::Write {
            self.show(|probed| probed.note_write(access.site, view, mask));
        }
        self.isolation.as_mut().map_or(Ok(()), |part| part.admit(access, kind, view, mask))
    }

    /// Reads the encoding of each element into a lane.
    pub fn read(&mut self, access: Access, view: &View, lanes: &mut [u32]) -> Result<(), Fault> {
        self.admit(access, AccessKind::Read, view, None)?;
        gather(self.allocations[view.allocation.0].bytes(), view, lanes);
        Ok(())
    }

    /// Writes the low bits of each lane that `mask` enables.
    pub fn write(
        &mut self,
        access: Access,
        view: &View,
        lanes: &[u32],
        mask: Option<&[u32]>,
    ) -> Result<(), Fault> {
        self.admit(access, AccessKind::Write, view, mask)?;
        scatter(self.allocations[view.allocation.0].bytes_mut(), view, lanes, mask);
        Ok(())
    }

    /// Copies between views of one shape and element width.
    pub fn copy(&mut self, access: Access, source: &View, target: &View) -> Result<(), Fault> {
        self.admit(access, AccessKind::Read, source, None)?;
        self.admit(access, AccessKind::Write, target, None)?;
        let (from, to) = (source.allocation.0, target.allocation.0);
        let outputs = self.isolation.as_ref().map(Isolation::outputs);
        let read = self.allocations[from].bytes();
        let mut write = |bytes: &mut [u8]| copy(read, source, bytes, target);
        if outputs.is_some_and(|outputs| outputs.write(target.allocation, &mut write)) {
            return Ok(());
        }
        if let Ok([from, to]) = self.allocations.get_disjoint_mut([from, to]) {
            copy(from.bytes(), source, to.bytes_mut(), target);
        } else {
            let mut lanes = vec![0; source.elements() as usize];
            gather(self.allocations[from].bytes(), source, &mut lanes);
            scatter(self.allocations[to].bytes_mut(), target, &lanes, None);
        }
        Ok(())
    }

    /// Where a semaphore's count lies. Using that is no access to data.
    fn count_bytes(&self, semaphore: &View) -> Result<Range<usize>, Fault> {
        self.check_bounds(semaphore, None, format_args!("a use"))?;
        let start = semaphore.rows().next().unwrap_or_default() as usize / 8;
        Ok(start..start + size_of::<i64>())
    }

    pub fn count(&self, semaphore: &View) -> Result<i64, Fault> {
        let bytes =
            &self.allocations[semaphore.allocation.0].bytes()[self.count_bytes(semaphore)?];
        Ok(bytes.first_chunk().map_or(0, |&bytes| i64::from_le_bytes(bytes)))
    }

    pub fn add_to_count(&mut self, semaphore: &View, amount: i64) -> Result<(), Fault> {
        let (place, count) = (self.count_bytes(semaphore)?, self.count(semaphore)?);
        let bytes = &mut self.allocations[semaphore.allocation.0].bytes_mut()[place];
        bytes.copy_from_slice(&count.saturating_add(amount).to_le_bytes());
        self.version += u64::from(amount != 0);
        Ok(())
    }
}
