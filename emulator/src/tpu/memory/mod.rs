//! The memories of a launch's devices. Every access is held to the bounds of its [`View`].

mod fields;
mod runs;
mod view;

use std::borrow::Cow;
use std::ops::Range;
use std::sync::{Mutex, PoisonError};

use rustc_hash::FxHashMap;
use tilesim_isa::target::{SparseCores, Tpu};
use tilesim_isa::tpu::{Buffer, Operand, Space, tiling};

pub(super) use self::fields::lanes_for;
use self::fields::{copy, gather, scatter};
pub(super) use self::runs::for_each_run;
pub(super) use self::view::{AllocationId, Index, View};
use super::topology::Topology;
use crate::{Buffers, Fault, Kind, POISON};

/// The most host memory that each of so many cores may take for buffers in HBM or in VMEM, or for
/// the tiles of one function.
pub(super) fn host_limit_bytes(cores: u32) -> u64 {
    (8 << 30) / u64::from(cores.max(4))
}

enum Storage<'a> {
    /// A kernel that writes to an input gets a copy, and the caller's array stays as it was.
    Private(Cow<'a, [u8]>),
    Output(&'a mut [u8]),
    /// An output that other threads write to as well. Only [`Memory::copy`] reaches it, as a target.
    Shared(&'a Mutex<&'a mut [u8]>),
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
            Storage::Shared(_) => &[],
        }
    }

    fn bytes_mut(&mut self) -> &mut [u8] {
        match &mut self.storage {
            Storage::Private(bytes) => bytes.to_mut(),
            Storage::Output(bytes) => bytes,
            Storage::Shared(_) => &mut [],
        }
    }
}

/// What a load that leaves its bounds has read.
pub(super) struct Overread {
    /// What is within the bounds, if anything is.
    pub part: Option<View>,
    /// For each lane, whether it comes from `part`.
    pub is_inside: Vec<bool>,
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
    released: Vec<AllocationId>,
    /// Bytes by core and memory.
    in_use: FxHashMap<(u32, Space), u64>,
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
            released: Vec::new(),
            in_use: FxHashMap::default(),
        }
    }

    /// For a part of the grid, whose pipeline writes to the same outputs as those of other parts.
    pub fn with_shared_outputs(
        chip: &'a Tpu,
        topology: Topology,
        inputs: &[&'a [u8]],
        shared: &'a [Mutex<&'a mut [u8]>],
    ) -> Self {
        let outputs = shared.iter().map(|_| Default::default()).collect();
        let mut memory =
            Memory::new(chip, topology, Buffers { inputs: inputs.to_vec(), outputs }, &[]);
        for (allocation, output) in memory.allocations.iter_mut().zip(shared) {
            allocation.storage = Storage::Shared(output);
        }
        memory
    }

    pub fn bytes(&self, id: AllocationId) -> &[u8] {
        self.allocations[id.0].bytes()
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
        self.tiled(id, shape, buffer.element_bits)
    }

    fn tiled(&self, id: AllocationId, shape: &[u64], element_bits: u32) -> View {
        match self.chip.sparse_cores.zip(self.topology.subcores).filter(|it| it.1.has_own_tiling) {
            Some((SparseCores { lanes, .. }, _)) => {
                let last = u64::from(lanes * (32 / element_bits));
                let tile = (1..=shape.len()).map(|end| if end == shape.len() { last } else { 1 });
                View::tiled(id, shape, element_bits, tile)
            }
            None => View::tiled(id, shape, element_bits, tiling(shape, element_bits)),
        }
    }

    /// The buffer that a subcore shares with the first of its SparseCore, which has allocated it.
    pub fn shared_with(&self, core: u32, buffer: &Buffer) -> Option<View> {
        let first = self.topology.first_sibling(core);
        (buffer.space == Space::SharedVmem && first != core).then(|| {
            let id = self.lasting[first as usize][self.lasting[core as usize].len()];
            self.tiled(id, &buffer.shape, buffer.element_bits)
        })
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
    }

    pub fn is_exposed(&self, view: &View) -> bool {
        self.allocations[view.allocation.0].is_exposed
    }

    pub fn belongs_to(&self, id: AllocationId, core: u32) -> bool {
        self.allocations[id.0].home.is_some_and(|home| home.0 == core)
    }

    /// Makes an allocation the twin of those that other cores made lasting in the same turn.
    pub fn make_lasting(&mut self, core: u32, view: &View) {
        let lasting = &mut self.lasting[core as usize];
        self.allocations[view.allocation.0].twins = Twins::Lasting(lasting.len());
        lasting.push(view.allocation);
    }

    /// Semaphores start at zero, and everything else poisoned.
    pub fn allocate(&mut self, core: u32, buffer: &Buffer) -> Result<View, Fault> {
        let Buffer { name, space, shape, element_bits, .. } = buffer;
        let (capacity, holder) = match (space, self.topology.subcores.and(self.chip.sparse_cores)) {
            (Space::Vmem, Some(chip)) => (chip.vmem_bytes, "a subcore has"),
            // It is striped over the subcores' own, by the text of `tpu.shared_memref_slice`.
            (Space::SharedVmem, Some(chip)) => {
                (chip.vmem_bytes * u64::from(chip.subcores), "a SparseCore has")
            }
            (Space::Smem, None) => (self.chip.smem_bytes, "a core has"),
            // The compiler drops a TensorCore's VMEM that is never really read, so the frontend judges
            // what fits. The size of a subcore's SMEM is not published.
            _ => (host_limit_bytes(self.lasting.len() as u32), "tilesim allows"),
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
        Ok(match space {
            Space::Hbm | Space::Vmem | Space::SharedVmem => self.tiled(id, shape, *element_bits),
            Space::Smem | Space::Semaphore => View::dense(id, shape, *element_bits),
        })
    }

    pub fn release(&mut self, view: &View) {
        let allocation = &mut self.allocations[view.allocation.0];
        if let Some(in_use) = allocation.home.and_then(|home| self.in_use.get_mut(&home)) {
            *in_use -= allocation.bytes().len() as u64;
        }
        allocation.storage = Storage::Private(Cow::Borrowed(&[]));
        self.released.push(view.allocation);
    }

    /// Overwrites a whole allocation with values that nobody wrote.
    pub fn poison(&mut self, view: &View) {
        self.allocations[view.allocation.0].bytes_mut().fill(POISON);
    }

    pub fn name(&self, view: &View) -> &str {
        &self.allocations[view.allocation.0].name
    }

    /// Refuses a view that reaches out of bounds. `what` is what was being done with it.
    pub fn check_bounds(&self, view: &View, mask: Option<&[u32]>, what: &str) -> Result<(), Fault> {
        let (view, mask) =
            view.stray_origin.as_deref().map_or((view, mask), |origin| (origin, None));
        let Some(index) = view.stray_element(mask) else { return Ok(()) };
        let name = self.name(view);
        let message = view.describe_stray(what, name);
        let help = "clamp the index or shorten the slice, even if the extra data is never used";
        Err(Fault::new(Kind::OutOfBounds, message).in_buffer(name, Some(index)).with_help(help))
    }

    /// Reads the encoding of each element into a lane.
    pub fn read(&self, view: &View, lanes: &mut [u32]) -> Result<(), Fault> {
        self.check_bounds(view, None, "a read")?;
        gather(self.bytes(view.allocation), view, lanes);
        Ok(())
    }
    /// A [`read`](Self::read) into new lanes, if the process has room for them.
    pub fn lanes(&self, view: &View) -> Result<Vec<u32>, Fault> {
        let mut lanes = lanes_for(view, 0)?;
        self.read(view, &mut lanes).map(|()| lanes)
    }
    /// For an observer, which cannot fail: the lanes of a view, or none if it is out of bounds.
    pub fn contents(&self, view: &View) -> Vec<u32> {
        let mut lanes = vec![0; view.elements() as usize];
        self.read(view, &mut lanes).map_or(Vec::new(), |()| lanes)
    }

    /// For a [`read`](Self::read) that was refused with `fault`: reads what is within the bounds,
    /// and poisons the other lanes. The chip checks no load of its own memory.
    #[cold]
    pub fn overread(
        &self,
        view: &View,
        lanes: &mut [u32],
        fault: Fault,
    ) -> Result<Overread, Fault> {
        lanes.fill(u32::from_ne_bytes([POISON; 4]) >> 32u32.saturating_sub(view.element_bits));
        let (part, is_inside) = match view.stray_origin.as_deref() {
            None => view.clipped(),
            Some(origin) if origin.is_wholly_outside() => (view.clone(), vec![false; lanes.len()]),
            // A reshape or a bitcast has lost track of which elements are inside.
            Some(_) => return Err(fault),
        };
        let part = is_inside.contains(&true).then_some(part);
        if let Some(part) = &part {
            let mut values = lanes_for(part, 0)?;
            gather(self.bytes(part.allocation), part, &mut values);
            let inside = lanes.iter_mut().zip(&is_inside).filter(|lane| *lane.1);
            inside.zip(values).for_each(|((lane, _), value)| *lane = value);
        }
        Ok(Overread { part, is_inside })
    }

    /// Writes the low bits of each lane that `mask` enables.
    pub fn write(&mut self, view: &View, lanes: &[u32], mask: Option<&[u32]>) -> Result<(), Fault> {
        self.check_bounds(view, mask, "a write")?;
        self.version += 1;
        scatter(self.allocations[view.allocation.0].bytes_mut(), view, lanes, mask);
        Ok(())
    }

    /// Copies between views of one shape and element width, which must be within their bounds.
    pub fn copy(&mut self, source: &View, target: &View) -> Result<(), Fault> {
        self.version += 1;
        let (from, to) = (source.allocation.0, target.allocation.0);
        if let Storage::Shared(output) = self.allocations[to].storage {
            let mut output = output.lock().unwrap_or_else(PoisonError::into_inner);
            copy(self.allocations[from].bytes(), source, &mut output, target)
        } else if let Ok([from, to]) = self.allocations.get_disjoint_mut([from, to]) {
            copy(from.bytes(), source, to.bytes_mut(), target)
        } else {
            let mut lanes = lanes_for(source, 0)?;
            gather(self.allocations[from].bytes(), source, &mut lanes);
            scatter(self.allocations[to].bytes_mut(), target, &lanes, None);
            Ok(())
        }
    }

    /// Where a semaphore's count lies. Using that is no access to data.
    fn count_bytes(&self, semaphore: &View) -> Result<Range<usize>, Fault> {
        self.check_bounds(semaphore, None, "a use")?;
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
