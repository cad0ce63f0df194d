//! Hopper's warpgroup matrix multiply (9.7.15).

use super::register::Visitor;
use super::sparsity::Sparsity;
use super::{Reg, SharedId};
use crate::mma::Arithmetic;

/// The rows of the result that each of a warpgroup's four warps holds.
pub const ROWS_PER_WARP: usize = 16;

#[derive(Clone, Debug, PartialEq)]
pub enum WgmmaOp {
    Mma(Box<Wgmma>),
    Fence,
    CommitGroup,
    WaitGroup {
        newest_pending: u32,
    },
    /// No instruction of the chip's: the PTX register that held this result is assigned anew, before
    /// any wait. Registers are renamed here, which would hide that.
    Overwrite(Reg),
}

/// `wgmma.mma_async`: `d = a * b + c`, with M = 64 and 32 bytes of K.
#[derive(Clone, Debug, PartialEq)]
pub struct Wgmma {
    pub arithmetic: Arithmetic,
    pub n: u32,
    pub d: Box<[Reg]>,
    pub c: Box<[Reg]>,
    pub a: Lhs,
    pub b: Descriptor,
    /// The predicate `scale-d`: whether `c` counts.
    pub accumulate: Reg,
    /// For A and B.
    pub negate: [bool; 2],
    pub transpose: [bool; 2],
    pub chain: Chain,
    pub variant: Variant,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Variant {
    #[default]
    Dense,
    /// B has 64 bytes of K.
    Sparse(Sparsity),
    /// b1, which counts as u8 in the arithmetic: it adds up the bits that A and B both have set.
    Bits,
}

/// Where an accumulator may stay in the tensor core, as nothing else sees it or runs meanwhile.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Chain {
    pub from_previous: bool,
    pub to_next: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Lhs {
    Registers([Reg; 4]),
    Shared(Descriptor),
}

/// A register with a matrix descriptor, and the buffer that it was derived from.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Descriptor {
    pub bits: Reg,
    pub origin: Option<SharedId>,
}

/// The row, within its warp's, and the column of a lane's accumulator element number `element`.
#[inline(always)]
pub const fn accumulator_position(lane: usize, element: usize) -> (usize, usize) {
    (lane / 4 + 8 * (element / 2 % 2), 2 * (lane % 4) + element % 2 + 8 * (element / 4))
}

/// The row, within its warp's, and the 32-bit word of that row which a lane's A register holds.
#[inline(always)]
pub const fn lhs_position(lane: usize, register: usize) -> (usize, usize) {
    (lane / 4 + 8 * (register % 2), lane % 4 + 4 * (register / 2))
}

impl WgmmaOp {
    pub(super) fn visit<'a, 'v>(&mut self, v: &'a mut Visitor<'v>) -> &'a mut Visitor<'v> {
        let mma = match self {
            WgmmaOp::Mma(mma) => mma,
            WgmmaOp::Overwrite(result) => return v.reads([result]),
            _ => return v,
        };
        if let Variant::Sparse(sparsity) = &mut mma.variant {
            v.reads([&mut sparsity.metadata]);
        }
        match &mut mma.a {
            Lhs::Registers(regs) => v.reads(regs),
            Lhs::Shared(descriptor) => v.reads([&mut descriptor.bits]),
        };
        v.reads([&mut mma.b.bits, &mut mma.accumulate]).reads(&mut mma.c).writes(&mut mma.d)
    }
}
