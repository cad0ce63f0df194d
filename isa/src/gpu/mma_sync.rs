//! One warp's matrix multiply (9.7.14.5).

use super::Reg;
use super::register::Visitor;
use crate::mma::Arithmetic;

pub const ROWS: usize = 16;
pub const COLUMNS: usize = 8;

/// Dense `mma.sync.m16n8kK`: `d = a * b + c`. A, C and D lie in the lanes as a warp's rows of a
/// `wgmma` do. Where that has a 32-bit word, f64 has an element.
#[derive(Clone, Debug, PartialEq)]
pub struct MmaSync {
    pub product: Product,
    /// Four registers, or two for f16.
    pub d: Box<[Reg]>,
    /// Twice as many as of B.
    pub a: Box<[Reg]>,
    /// One for every four words of K.
    pub b: Box<[Reg]>,
    pub c: Box<[Reg]>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Product {
    /// One step of the tensor core. Zeros fill up a depth of less than 32 bytes.
    Step(Arithmetic),
    /// s4 or u4, which count as the 8-bit types of the arithmetic.
    Nibbles(Arithmetic),
    /// f64: a fused multiply-add for each k, in order.
    Doubles,
}

/// The column, and the 32-bit word of that column, which a lane's B register holds.
pub const fn rhs_position(lane: usize, register: usize) -> (usize, usize) {
    (lane / 4, lane % 4 + 4 * register)
}

impl MmaSync {
    pub(super) fn visit<'a, 'v>(&mut self, v: &'a mut Visitor<'v>) -> &'a mut Visitor<'v> {
        v.reads(&mut self.a).reads(&mut self.b).reads(&mut self.c).writes(&mut self.d)
    }
}
