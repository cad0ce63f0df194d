//! Flat code over two register files: tiles and references.

use std::ops::Range;

use super::{Binary, Buffer, Compute, VREG_LANES};
use crate::number::Dtype;
use crate::{SiteId, StandIns};

/// A register that holds a tile.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Slot(pub usize);

/// A register that holds a reference: an allocation and a map from indices into it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ref(pub usize);

/// A kernel's body or an index map. Its parameters are the first references.
#[derive(Clone, Debug, Default)]
pub struct Function {
    pub code: Vec<Instruction>,
    /// The length of each slot.
    pub lanes: Vec<usize>,
    pub references: usize,
    pub results: Vec<Slot>,
    /// The parameters and allocations that other cores may write to or signal.
    pub exposed: Vec<Ref>,
    /// The reference that stands for the core's barrier semaphore.
    pub barrier: Option<Ref>,
    pub stand_ins: StandIns,
}

impl Function {
    /// Whether some store or DMA writes to a view of this parameter.
    pub fn may_write(&self, parameter: usize) -> bool {
        let mut is_view = vec![false; self.references];
        is_view[parameter] = true;
        self.code.iter().any(|instruction| match &instruction.op {
            Op::View { result, source, .. } => {
                is_view[result.0] = is_view[source.0];
                false
            }
            Op::Store { place, .. } => is_view[place.reference.0],
            Op::DmaStart(dma) => is_view[dma.target.0],
            _ => false,
        })
    }
}

#[derive(Clone, Debug)]
pub struct Instruction {
    pub op: Op,
    pub site: SiteId,
}

#[derive(Clone, Debug)]
pub enum Op {
    Compute {
        result: Slot,
        function: Compute,
        operands: Vec<Slot>,
    },
    GridIndex {
        result: Slot,
        axis: usize,
    },
    GridSize {
        result: Slot,
        axis: usize,
    },
    /// The device's place in the row-major order of its mesh.
    DeviceId {
        result: Slot,
    },
    /// A copy of `value` on which a kernel may not rely.
    Undefined {
        result: Slot,
        value: Slot,
        /// What findings call it.
        name: &'static str,
    },
    /// Marks a `parallel_loop`.
    Parallel(Iteration),
    /// Reads the elements' encodings, zero-extended.
    Load {
        result: Slot,
        place: Place,
    },
    /// Writes the low bits of each lane whose mask is true.
    Store {
        value: Slot,
        place: Place,
        mask: Option<Slot>,
    },
    View {
        result: Ref,
        source: Ref,
        transform: Transform,
    },
    Allocate {
        result: Ref,
        buffer: Buffer,
    },
    Release(Ref),
    /// Comes before a write to one group of a `RefUnion`, which destroys the buffers of the others.
    TakeOver {
        /// Its first buffer.
        union: Ref,
        others: Vec<Ref>,
    },
    DmaStart(Box<Dma>),
    /// Takes as many bytes from the semaphore as `sized_by` holds.
    DmaWait {
        semaphore: Ref,
        sized_by: Ref,
        /// As for [`Dma`].
        counts_bytes: bool,
    },
    SemaphoreSignal {
        semaphore: Ref,
        amount: Slot,
        peer: Peer,
    },
    SemaphoreWait {
        semaphore: Ref,
        amount: Slot,
    },
    SemaphoreRead {
        result: Slot,
        semaphore: Ref,
    },
    /// Sets the state of the core's random generator.
    SeedRandom(Vec<Slot>),
    RandomBits {
        result: Slot,
    },
    /// Hands a tile to a matrix unit that the kernel drives by itself.
    MxuPush {
        queue: MxuQueue,
        value: Slot,
        /// How the unit holds it. It must be taken out as the same.
        format: Dtype,
    },
    MxuPop {
        result: Slot,
        queue: MxuQueue,
        format: Dtype,
    },
    /// Prints one line.
    Print(Vec<Printed>),
    Assert {
        condition: Slot,
        message: String,
    },
    Jump {
        target: usize,
    },
    JumpUnless {
        condition: Slot,
        target: usize,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Iteration {
    BeforeFirst,
    Next,
    AfterLast,
}

/// A place for tiles in the matrix unit of this number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum MxuQueue {
    /// A staging register: it holds one right operand, until that is loaded.
    Staged { unit: u32, register: u32 },
    /// The loaded right operand, which stays until the next replaces it.
    Loaded { unit: u32 },
    /// Rows of results, oldest first.
    Results { unit: u32 },
    /// Sums, from this vector register's worth on. They are zero until pushed, and once popped.
    Accumulator { unit: u32, address: u32 },
}

impl MxuQueue {
    /// The places that a tile fills, each with its lanes. Accumulators may overlap in part.
    pub fn parts(self, lanes: usize) -> impl Iterator<Item = (MxuQueue, Range<usize>)> {
        let is_split = matches!(self, MxuQueue::Accumulator { .. });
        let size = if is_split { VREG_LANES } else { lanes.max(1) };
        (0..lanes).step_by(size).zip(0..).map(move |(start, number)| {
            let mut part = self;
            if let MxuQueue::Accumulator { address, .. } = &mut part {
                *address = address.saturating_add(number);
            }
            (part, start..lanes.min(start + size))
        })
    }
}

#[derive(Clone, Debug)]
pub enum Printed {
    Text(String),
    Value { slot: Slot, shape: Vec<usize>, notation: Notation },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Notation {
    Signed,
    Unsigned,
    Float,
}

/// A copy. The target and its semaphore are those of `peer`.
#[derive(Clone, Debug)]
pub struct Dma {
    pub source: Ref,
    pub target: Ref,
    /// Signalled when the target has been written.
    pub semaphore: Ref,
    /// Signalled when the source has been read.
    pub send_semaphore: Option<Ref>,
    /// A DMA semaphore gets the copy's size in bytes, and a regular one gets 1 unless that is 0.
    pub counts_bytes: bool,
    pub peer: Peer,
    pub indirect: Option<Indirect>,
}

/// Makes a DMA a gather of rows from its source, or a scatter of rows to its target.
#[derive(Clone, Copy, Debug)]
pub struct Indirect {
    pub indices: Indices,
    pub scatters: bool,
    /// The index for which no row moves.
    pub ignored: Option<Slot>,
    /// Combines each element with the one that it would replace.
    pub add: Option<Binary>,
}

#[derive(Clone, Copy, Debug)]
pub enum Indices {
    Tile(Slot),
    /// They are read while the DMA is in flight.
    Memory(Ref),
}

/// A core. What is absent is the same as the running core's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Peer {
    pub device: Option<Slot>,
    /// A TensorCore, or a SparseCore.
    pub core: Option<Slot>,
    /// A vector subcore.
    pub subcore: Option<Slot>,
    /// Whether a vector subcore means the scalar one.
    pub is_scalar: bool,
}

impl Peer {
    pub fn is_named(self) -> bool {
        self != Peer::default()
    }

    pub fn slots(self) -> impl Iterator<Item = Slot> {
        self.device.into_iter().chain(self.core).chain(self.subcore)
    }

    fn slots_mut(&mut self) -> impl Iterator<Item = &mut Slot> {
        self.device.iter_mut().chain(&mut self.core).chain(&mut self.subcore)
    }
}

/// The elements that a load or a store touches, with an entry per dimension of the reference.
#[derive(Clone, Debug)]
pub struct Place {
    pub reference: Ref,
    pub starts: Vec<Slot>,
    pub sizes: Vec<i64>,
    pub steps: Vec<i64>,
    pub manner: Manner,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Manner {
    #[default]
    Plain,
    /// One lane of a gathering load, which must be within bounds even if its value is dropped.
    Indexed,
    /// The load or the store of an atomic update, perhaps in another subcore's memory.
    Atomic(Binary, Peer),
}

impl Place {
    pub fn peer(&self) -> Peer {
        if let Manner::Atomic(_, peer) = self.manner { peer } else { Peer::default() }
    }

    fn slots_mut(&mut self) -> impl Iterator<Item = &mut Slot> {
        let peer = if let Manner::Atomic(_, peer) = &mut self.manner { Some(peer) } else { None };
        self.starts.iter_mut().chain(peer.into_iter().flat_map(Peer::slots_mut))
    }
}

#[derive(Clone, Debug)]
pub enum Transform {
    /// A start and a size for each dimension.
    Slice(Vec<(Slot, Size)>),
    /// Whether each dimension is dropped.
    Squeeze(Vec<bool>),
    Reshape(Vec<u64>),
    /// To elements of this many bits, by joining or splitting rows.
    Bitcast(u32),
    /// To these sizes. What lies beyond the source's is undefined.
    Pad(Vec<u64>),
}

#[derive(Clone, Copy, Debug)]
pub enum Size {
    Static(i64),
    Dynamic(Slot),
}

impl Op {
    /// The slot that this writes.
    pub fn result_mut(&mut self) -> Option<&mut Slot> {
        match self {
            Op::Compute { result, .. }
            | Op::GridIndex { result, .. }
            | Op::GridSize { result, .. }
            | Op::DeviceId { result }
            | Op::RandomBits { result }
            | Op::MxuPop { result, .. }
            | Op::Undefined { result, .. }
            | Op::Load { result, .. }
            | Op::SemaphoreRead { result, .. } => Some(result),
            _ => None,
        }
    }

    /// Whether it matters even if nothing uses its result.
    pub fn changes_state(&self) -> bool {
        matches!(self, Op::RandomBits { .. } | Op::MxuPop { .. })
    }

    /// Visits every slot that this reads.
    pub fn for_each_operand(&mut self, mut visit: impl FnMut(&mut Slot)) {
        match self {
            Op::Compute { operands, .. } => operands.iter_mut().for_each(visit),
            Op::Load { place, .. } => place.slots_mut().for_each(visit),
            Op::Store { value, place, mask } => {
                place.slots_mut().chain([value]).chain(mask).for_each(visit);
            }
            Op::View { transform: Transform::Slice(ranges), .. } => {
                for (start, size) in ranges {
                    visit(start);
                    if let Size::Dynamic(size) = size {
                        visit(size);
                    }
                }
            }
            Op::DmaStart(dma) => {
                if let Some(Indirect { indices, ignored, .. }) = &mut dma.indirect {
                    ignored.iter_mut().for_each(&mut visit);
                    if let Indices::Tile(indices) = indices {
                        visit(indices);
                    }
                }
                dma.peer.slots_mut().for_each(visit);
            }
            Op::SemaphoreSignal { amount, peer, .. } => {
                peer.slots_mut().chain([amount]).for_each(visit);
            }
            Op::SemaphoreWait { amount, .. } => visit(amount),
            Op::SeedRandom(seeds) => seeds.iter_mut().for_each(visit),
            Op::MxuPush { value, .. } | Op::Undefined { value, .. } => visit(value),
            Op::Print(parts) => {
                for part in parts {
                    if let Printed::Value { slot, .. } = part {
                        visit(slot);
                    }
                }
            }
            Op::Assert { condition, .. } | Op::JumpUnless { condition, .. } => visit(condition),
            Op::GridIndex { .. }
            | Op::GridSize { .. }
            | Op::View { .. }
            | Op::Allocate { .. }
            | Op::Release(_)
            | Op::Parallel(_)
            | Op::TakeOver { .. }
            | Op::DeviceId { .. }
            | Op::RandomBits { .. }
            | Op::MxuPop { .. }
            | Op::DmaWait { .. }
            | Op::SemaphoreRead { .. }
            | Op::Jump { .. } => {}
        }
    }

    pub fn jump_target_mut(&mut self) -> Option<&mut usize> {
        match self {
            Op::Jump { target } | Op::JumpUnless { target, .. } => Some(target),
            _ => None,
        }
    }
}
