//! Blackwell's tensor memory and tensor core (9.7.16).

mod column_mask;
mod instruction_descriptor;
mod layout;

pub use column_mask::ColumnMask;
pub use instruction_descriptor::{InstructionDescriptor, Kind, Variant};
pub use layout::{
    Band, Spread, TmemAddress, TransferShape, accumulator_bands, metadata_halves,
    metadata_is_meaningful, parts_of_b, scale_cell,
};

use super::register::Visitor;
use super::wgmma::Descriptor;
use super::{Address, Reg};
use crate::feature::Feature;

pub const TMEM_LANES: u32 = 128;
pub const TMEM_COLUMNS: u32 = 512;
/// The columns whose rows a shift moves.
pub const SHIFT_COLUMNS: u32 = 8;

/// `paired` is `.cta_group::2`: the blocks whose ranks differ in the lowest bit work together. An
/// `exclusive` allocation is the only one while it lives.
#[derive(Clone, Debug, PartialEq)]
pub enum Tcgen05Op {
    Alloc { result: Address, columns: Reg, paired: bool, exclusive: bool },
    Dealloc { address: Reg, columns: Reg, paired: bool, exclusive: bool },
    RelinquishAllocPermit { paired: bool },
    Load(TmemTransfer),
    Store(TmemTransfer),
    WaitLoads,
    WaitStores,
    Commit { mbarrier: Address, multicast: Option<Reg> },
    Copy(TmemCopy),
    Shift { address: Reg, paired: bool },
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

/// `tcgen05.cp`
#[derive(Clone, Debug, PartialEq)]
pub struct TmemCopy {
    pub address: Reg,
    pub source: Descriptor,
    pub row_bytes: u32,
    pub spread: Spread,
    /// The width of the elements, if each is to be given a byte (9.7.16.9.1).
    pub narrow_bits: Option<u32>,
    pub paired: bool,
}

/// `tcgen05.mma`
#[derive(Clone, Debug, PartialEq)]
pub struct Mma {
    pub variant: Variant,
    pub d: Reg,
    pub a: Lhs,
    pub b: Descriptor,
    pub instruction_descriptor: Reg,
    /// The predicate `enable-input-d`.
    pub accumulate: Reg,
    /// `disable-output-lane`: four words for each block, or none.
    pub disabled_lanes: Box<[Reg]>,
    /// `scale-input-d`: the accumulator is first divided by two to this power.
    pub input_shift: u8,
    /// The address of the sparsity metadata, if the variant is sparse.
    pub metadata: Option<Reg>,
    /// The addresses of A's and B's scales, if the kind has them.
    pub scales: Option<[Reg; 2]>,
    /// The `zero-column-mask-desc` of `.ws`.
    pub column_mask: Option<Reg>,
    /// `.ashift`: A, in tensor memory, is shifted once it has been multiplied.
    pub shifts_a: bool,
    pub collector: Collector,
}

/// What an MMA does with a collector buffer: one of B's four for `.ws`, and else that of A.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Collector {
    pub buffer: u8,
    pub usage: Usage,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Usage {
    Fill,
    Use,
    LastUse,
    #[default]
    Discard,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Lhs {
    Shared(Descriptor),
    Tmem(Reg),
}

impl Tcgen05Op {
    /// Whether each thread issues its own. The others are executed by a whole warp (9.7.16.5).
    pub fn is_per_thread(&self) -> bool {
        use Tcgen05Op::{Commit, Copy, Mma, Shift};
        matches!(self, Mma(_) | Copy(_) | Shift { .. } | Commit { .. })
    }

    pub(super) fn requires(&self) -> Feature {
        match self {
            Tcgen05Op::Mma(mma) if mma.variant.kind == Kind::I8 => Feature::Tcgen05Integers,
            _ => Feature::Tcgen05,
        }
    }

    pub(super) fn visit<'a, 'v>(&mut self, v: &'a mut Visitor<'v>) -> &'a mut Visitor<'v> {
        match self {
            Tcgen05Op::Alloc { result, columns, .. } => v.reads([&mut result.base, columns]),
            Tcgen05Op::Dealloc { address, columns, .. } => v.reads([address, columns]),
            Tcgen05Op::RelinquishAllocPermit { .. }
            | Tcgen05Op::WaitLoads
            | Tcgen05Op::WaitStores => v,
            Tcgen05Op::Load(load) => v.reads([&mut load.address]).writes(&mut load.registers),
            Tcgen05Op::Store(store) => v.reads([&mut store.address]).reads(&mut store.registers),
            Tcgen05Op::Commit { mbarrier, multicast } => {
                v.reads([&mut mbarrier.base]).reads(multicast)
            }
            Tcgen05Op::Copy(copy) => v.reads([&mut copy.address, &mut copy.source.bits]),
            Tcgen05Op::Shift { address, .. } => v.reads([address]),
            Tcgen05Op::Mma(Mma {
                d,
                a,
                b,
                instruction_descriptor,
                accumulate,
                disabled_lanes,
                metadata,
                scales,
                column_mask,
                ..
            }) => {
                let (Lhs::Shared(Descriptor { bits: a, .. }) | Lhs::Tmem(a)) = a;
                v.reads([d, a, &mut b.bits, instruction_descriptor, accumulate])
                    .reads(disabled_lanes)
                    .reads(metadata)
                    .reads(column_mask)
                    .reads(scales.iter_mut().flatten())
            }
        }
    }
}
