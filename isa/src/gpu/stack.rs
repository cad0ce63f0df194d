//! What a thread puts on its stack while it runs (9.7.17). The stack grows downwards.

use super::Reg;
use super::register::Visitor;

#[derive(Clone, Debug, PartialEq)]
pub enum StackOp {
    /// `alloca`, whose bytes start unwritten, or the variables of a recursive function.
    Allocate {
        dst: Reg,
        bytes: Reg,
        alignment: u32,
        is_unwritten: bool,
    },
    /// `stacksave`
    Save {
        dst: Reg,
    },
    /// `stackrestore`
    Restore {
        pointer: Reg,
    },
    /// The registers that a recursive call must leave as they are.
    Push(Box<[Reg]>),
    Pop(Box<[Reg]>),
}

impl StackOp {
    pub(super) fn visit<'a, 'v>(&mut self, v: &'a mut Visitor<'v>) -> &'a mut Visitor<'v> {
        match self {
            StackOp::Allocate { dst, bytes, .. } => v.reads([bytes]).writes([dst]),
            StackOp::Save { dst } => v.writes([dst]),
            StackOp::Restore { pointer } => v.reads([pointer]),
            StackOp::Push(registers) => v.reads(registers),
            StackOp::Pop(registers) => v.writes(registers),
        }
    }
}
