//! One warp's matrix multiply (9.7.14.5).

use super::Reg;
use super::instruction::Visitor;
use crate::mma::Arithmetic;

pub const ROWS: usize = 16;
pub const COLUMNS: usize = 8;

/// Dense `mma.sync.m16n8kK` with 32 bytes of K: `d = a * b + c`. A, C and D lie in the lanes as a
/// warp's rows of a `wgmma` do.
#[derive(Clone, Debug, PartialEq)]
pub struct MmaSync {
    pub arithmetic: Arithmetic,
    /// Four registers, or two for f16.
    pub d: Box<[Reg]>,
    pub a: [Reg; 4],
    pub b: [Reg; 2],
    pub c: Box<[Reg]>,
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
