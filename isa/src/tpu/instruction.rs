//! Flat code over two register files: tiles and references.

use super::{Buffer, Compute};
use crate::SiteId;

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
    /// Starts a copy that adds its bytes to the semaphore.
    DmaStart {
        source: Ref,
        target: Ref,
        semaphore: Ref,
    },
    /// Takes as many bytes from the semaphore as `sized_by` holds.
    DmaWait {
        semaphore: Ref,
        sized_by: Ref,
    },
    SemaphoreSignal {
        semaphore: Ref,
        amount: Slot,
    },
    SemaphoreWait {
        semaphore: Ref,
        amount: Slot,
    },
    SemaphoreRead {
        result: Slot,
        semaphore: Ref,
    },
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

/// The elements that a load or a store touches, with an entry per dimension of the reference.
#[derive(Clone, Debug)]
pub struct Place {
    pub reference: Ref,
    pub starts: Vec<Slot>,
    pub sizes: Vec<i64>,
    pub steps: Vec<i64>,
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
            | Op::Load { result, .. }
            | Op::SemaphoreRead { result, .. } => Some(result),
            _ => None,
        }
    }

    /// Visits every slot that this reads.
    pub fn for_each_operand(&mut self, mut visit: impl FnMut(&mut Slot)) {
        match self {
            Op::Compute { operands, .. } => operands.iter_mut().for_each(visit),
            Op::Load { place, .. } => place.starts.iter_mut().for_each(visit),
            Op::Store { value, place, mask } => {
                place.starts.iter_mut().chain([value]).chain(mask).for_each(visit);
            }
            Op::View { transform: Transform::Slice(ranges), .. } => {
                for (start, size) in ranges {
                    visit(start);
                    if let Size::Dynamic(size) = size {
                        visit(size);
                    }
                }
            }
            Op::SemaphoreSignal { amount, .. } | Op::SemaphoreWait { amount, .. } => visit(amount),
            Op::Assert { condition, .. } | Op::JumpUnless { condition, .. } => visit(condition),
            Op::GridIndex { .. }
            | Op::GridSize { .. }
            | Op::View { .. }
            | Op::Allocate { .. }
            | Op::Release(_)
            | Op::DmaStart { .. }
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
