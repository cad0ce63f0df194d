//! Blackwell's tensor memory and tensor core (9.7.16).

mod instruction_descriptor;
mod layout;

pub use instruction_descriptor::{InstructionDescriptor, Kind};
pub use layout::{Band, TmemAddress, TransferShape, accumulator_bands};

use super::instruction::Visitor;
use super::wgmma::Descriptor;
use super::{Address, Reg};

pub const TMEM_LANES: u32 = 128;
pub const TMEM_COLUMNS: u32 = 512;

/// `paired` is `.cta_group::2`: the blocks whose ranks differ in the lowest bit work together.
#[derive(Clone, Debug, PartialEq)]
pub enum Tcgen05Op {
    Alloc { result: Address, columns: Reg, paired: bool },
    Dealloc { address: Reg, columns: Reg, paired: bool },
    RelinquishAllocPermit,
    Load(TmemTransfer),
    Store(TmemTransfer),
    WaitLoads,
    WaitStores,
    Commit { mbarrier: Address, multicast: Option<Reg> },
    Mma(Mma),
}

/// `tcgen05.ld` or `tcgen05.st`.
#[derive(Clone, Debug, PartialEq)]
pub struct TmemTransfer {
    pub registers: Box<[Reg]>,
    pub address: Reg,
    pub shape: TransferShape,
    /// Whether a register's halves are the low halves of two neighbouring columns.
    pub packed: bool,
}

/// `tcgen05.mma`
#[derive(Clone, Debug, PartialEq)]
pub struct Mma {
    pub kind: Kind,
    pub paired: bool,
    pub d: Reg,
    pub a: Lhs,
    pub b: Descriptor,
    pub instruction_descriptor: Reg,
    /// The predicate `enable-input-d`.
    pub accumulate: Reg,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Lhs {
    Shared(Descriptor),
    Tmem(Reg),
}

impl Tcgen05Op {
    pub(super) fn visit<'a, 'v>(&mut self, v: &'a mut Visitor<'v>) -> &'a mut Visitor<'v> {
        match self {
            Tcgen05Op::Alloc { result, columns, .. } => v.reads([&mut result.base, columns]),
            Tcgen05Op::Dealloc { address, columns, .. } => v.reads([address, columns]),
            Tcgen05Op::RelinquishAllocPermit | Tcgen05Op::WaitLoads | Tcgen05Op::WaitStores => v,
            Tcgen05Op::Load(load) => v.reads([&mut load.address]).writes(&mut load.registers),
            Tcgen05Op::Store(store) => v.reads([&mut store.address]).reads(&mut store.registers),
            Tcgen05Op::Commit { mbarrier, multicast } => {
                v.reads([&mut mbarrier.base]).reads(multicast)
            }
            Tcgen05Op::Mma(Mma { d, a, b, instruction_descriptor, accumulate, .. }) => {
                let (Lhs::Shared(Descriptor { bits: a, .. }) | Lhs::Tmem(a)) = a;
                v.reads([d, a, &mut b.bits, instruction_descriptor, accumulate])
            }
        }
    }
}
