//! Registers, and how an instruction lists its own.

/// A 32-bit slot of every lane, or two neighbouring slots that hold 64 bits, low half first.
/// A value narrower than its register is kept zero-extended, and a predicate is 0 or 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Reg(u32);

impl Reg {
    pub const fn new(slot: u32, wide: bool) -> Reg {
        Reg((slot << 1) | wide as u32)
    }

    #[inline(always)]
    pub const fn slot(self) -> usize {
        (self.0 >> 1) as usize
    }

    #[inline(always)]
    pub const fn is_wide(self) -> bool {
        self.0 & 1 != 0
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Read,
    Written,
}

/// Lists an instruction's registers, which is all that passes over a program need to know of it.
pub(super) struct Visitor<'v>(pub &'v mut dyn FnMut(&mut Reg, Role));

impl Visitor<'_> {
    pub fn reads<'r>(&mut self, regs: impl IntoIterator<Item = &'r mut Reg>) -> &mut Self {
        regs.into_iter().for_each(|reg| self.0(reg, Role::Read));
        self
    }

    pub fn writes<'r>(&mut self, regs: impl IntoIterator<Item = &'r mut Reg>) -> &mut Self {
        regs.into_iter().for_each(|reg| self.0(reg, Role::Written));
        self
    }
}
