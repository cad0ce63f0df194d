//! One warp's matrix multiply (9.7.14).

use super::Reg;
use super::register::Visitor;
use super::sparsity::Sparsity;
use crate::mma::{Arithmetic, Element, Scaling};
use crate::number::Rounding;

pub const ROWS: usize = 16;
pub const COLUMNS: usize = 8;

/// `mma.sync.m16n8kK`: `d = a * b + c`. A, C and D lie in the lanes as a warp's rows of a `wgmma` do.
/// Where that has a 32-bit word, f64 has an element. The other shapes, and `wmma`, are built from it.
#[derive(Clone, Debug, PartialEq)]
pub struct MmaSync {
    pub product: Product,
    /// Four registers, or two for f16.
    pub d: Box<[Reg]>,
    /// Twice as many as of B, or as many if it is sparse.
    pub a: Box<[Reg]>,
    /// One for every four words of K.
    pub b: Box<[Reg]>,
    pub c: Box<[Reg]>,
    pub sparsity: Option<Sparsity>,
    /// Those of A and of B, for [`Product::Scaled`].
    pub scales: Option<[Scales; 2]>,
}

/// Zeros fill up a depth of less than 32 bytes. An fp6 or fp4 element that has a byte to itself is
/// its low bits.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Product {
    /// One step of the tensor core.
    Step(Arithmetic),
    /// One with block scales, and the types of A and B.
    Scaled(Scaling, [Element; 2]),
    /// s4 or u4, which count as the 8-bit types of the arithmetic.
    Nibbles(Arithmetic),
    /// b1: counts the bits that both have set, or those that differ.
    Bits { differing: bool },
    /// f64: a fused multiply-add for each k, in order.
    Doubles(Rounding),
}

/// The registers that give the block scales of A or of B (9.7.14.3).
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Scales {
    pub data: Reg,
    pub byte_id: Reg,
    pub thread_id: Reg,
}

/// Where the scales of the rows of A or the columns of B are, once the selectors have been read.
#[derive(Clone, Copy, Debug)]
pub struct ScaleFields {
    pub data: Reg,
    /// The lane of line 0. Line 8 of A is in the next.
    pub first_lane: usize,
    pub first_byte: usize,
    pub count: usize,
}

/// What `wmma.load` and `wmma.store` start with: the warp meets, and its matrix must be one, with
/// aligned rows. Plain accesses follow.
#[derive(Clone, Debug, PartialEq)]
pub struct WmmaAccess {
    pub address: Reg,
    /// In elements.
    pub stride: Reg,
    pub element_bits: u32,
    /// In bytes.
    pub alignment: u32,
}

/// The column, and the 32-bit word of that column, which a lane's B register holds.
pub const fn rhs_position(lane: usize, register: usize) -> (usize, usize) {
    (lane / 4, lane % 4 + 4 * register)
}

impl Product {
    /// What an element of A or B takes of a register.
    pub fn element_bits(self) -> usize {
        match self {
            Product::Step(arithmetic) => 8 * arithmetic.a.bytes(),
            Product::Scaled(scaling, _) if !scaling.is_packed() => 8,
            Product::Scaled(..) | Product::Nibbles(_) => 4,
            Product::Bits { .. } => 1,
            Product::Doubles(_) => 64,
        }
    }
}

impl ScaleFields {
    pub fn lane(self, line: usize) -> usize {
        self.first_lane + 4 * (line % 8) + line / 8
    }
}

impl MmaSync {
    pub(super) fn visit<'a, 'v>(&mut self, v: &'a mut Visitor<'v>) -> &'a mut Visitor<'v> {
        for Scales { data, byte_id, thread_id } in self.scales.iter_mut().flatten() {
            v.reads([data, byte_id, thread_id]);
        }
        v.reads(self.sparsity.as_mut().map(|it| &mut it.metadata));
        v.reads(&mut self.a).reads(&mut self.b).reads(&mut self.c).writes(&mut self.d)
    }
}
