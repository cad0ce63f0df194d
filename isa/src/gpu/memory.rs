//! Loads, stores and atomics through the generic proxy.

use super::alu::AluOp;
use super::register::Visitor;
use super::semantics::Semantics;
use super::{Address, Reg};

#[derive(Clone, Debug, PartialEq)]
pub enum MemoryOp {
    /// `ld`. Each register takes four bytes, and the last one whatever remains.
    Load { dst: Box<[Reg]>, address: Address, transfer: Transfer },
    /// `st`, with its registers laid out as a load's.
    Store { src: Box<[Reg]>, address: Address, transfer: Transfer },
    /// `atom` and `red`: memory becomes `update(old, operands[0], operands[1])`. Only `atom`
    /// `returns` the old value, and so only it can acquire.
    Atomic {
        dst: Reg,
        address: Address,
        transfer: Transfer,
        update: AluOp,
        operands: [Reg; 2],
        returns: bool,
    },
    /// `atom.exch.b128` and `atom.cas.b128`.
    WideAtomic { words: Box<Swap>, address: Address, transfer: Transfer },
    /// `ldmatrix` (9.7.14.5.15). Each register needs the addresses of eight lanes.
    LoadMatrix { dst: Box<[Reg]>, address: Address, layout: MatrixLayout },
    /// `stmatrix` (9.7.14.5.16).
    StoreMatrix { src: Box<[Reg]>, address: Address, layout: MatrixLayout },
}

/// The registers of a 128-bit atomic, low word first.
#[derive(Clone, Debug, PartialEq)]
pub struct Swap {
    pub old: [Reg; 4],
    pub new: [Reg; 4],
    /// If there is one, only this value is replaced.
    pub expected: Option<[Reg; 4]>,
}

/// Weak writes of more bytes than a thread has registers for.
#[derive(Clone, Debug, PartialEq)]
pub enum FillOp {
    /// `st.bulk` (9.7.9.13)
    Zeros { address: Address, bytes: Reg },
    /// `discard` (9.7.9.17): a line has no value until it is written again.
    Discard { address: Address },
}

impl FillOp {
    pub const LINE_BYTES: usize = 128;

    pub(super) fn visit<'a, 'v>(&mut self, v: &'a mut Visitor<'v>) -> &'a mut Visitor<'v> {
        match self {
            FillOp::Zeros { address, bytes } => v.reads([&mut address.base, bytes]),
            FillOp::Discard { address } => v.reads([&mut address.base]),
        }
    }
}

/// How the 16-byte rows of an `ldmatrix` or `stmatrix` lie in the registers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MatrixLayout {
    M8n8,
    M8n8Transposed,
    /// Blackwell's load of elements of so many bits, which each get a byte.
    M8n16(u8),
    /// Its transposing load of such elements, or of bytes.
    M16n16Transposed(u8),
    /// Blackwell's transposing store of bytes.
    M16n8Transposed,
}

impl MatrixLayout {
    /// The register, the lane and the byte that hold a byte of the row whose address lane `row` has.
    /// The 8-bit layouts agree with CUTLASS's `SM100_U8x8_LDSM_T` and `SM100_U8x4_STSM_T`.
    #[inline(always)]
    pub const fn holder(self, row: usize, byte: usize) -> (usize, usize, usize) {
        match self {
            MatrixLayout::M8n8 | MatrixLayout::M8n16(_) => {
                (row / 8, 4 * (row % 8) + byte / 4, byte % 4)
            }
            MatrixLayout::M8n8Transposed => {
                (row / 8, 4 * (byte / 2) + row % 8 / 2, 2 * (row % 2) + byte % 2)
            }
            MatrixLayout::M16n16Transposed(_) => {
                (2 * (row / 16) + byte / 8, 4 * (byte % 8) + row % 16 / 4, row % 4)
            }
            MatrixLayout::M16n8Transposed => {
                (row / 8, 4 * (byte % 8) + row % 8 / 2, row % 2 + 2 * (byte / 8))
            }
        }
    }

    pub const fn is_of_bytes(self) -> bool {
        !matches!(self, MatrixLayout::M8n8 | MatrixLayout::M8n8Transposed)
    }

    /// If a row is 16 narrow elements and then padding, their width.
    pub const fn packed_bits(self) -> Option<u32> {
        match self {
            MatrixLayout::M8n16(bits) | MatrixLayout::M16n16Transposed(bits) if bits < 8 => {
                Some(bits as u32)
            }
            _ => None,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Transfer {
    /// At most [`Transfer::MAX_BYTES`].
    pub bytes: u8,
    /// What the address must be a multiple of: a power of two.
    pub alignment: u8,
    /// The bytes of one element. A vector is strong only element by element (8.2.3).
    pub element: u8,
    pub semantics: Semantics,
}

impl Transfer {
    pub const MAX_BYTES: usize = 32;

    pub fn weak(bytes: u8, alignment: u8) -> Transfer {
        Transfer { bytes, alignment, element: bytes, semantics: Semantics::WEAK }
    }

    pub fn is_strong(self) -> bool {
        self.semantics.ordering.is_strong()
    }
}

impl MemoryOp {
    pub(super) fn is_weak_load(&self) -> bool {
        match self {
            MemoryOp::Load { transfer, .. } => !transfer.is_strong(),
            other => matches!(other, MemoryOp::LoadMatrix { .. }),
        }
    }

    /// Unless it is a weak access: its semantics, and whether the thread gets to see a value.
    #[inline]
    pub fn synchronization(&self) -> Option<(Semantics, bool)> {
        let (transfer, observes) = match *self {
            MemoryOp::Load { transfer, .. } | MemoryOp::WideAtomic { transfer, .. } => {
                (transfer, true)
            }
            MemoryOp::Store { transfer, .. } => (transfer, false),
            MemoryOp::Atomic { transfer, returns, .. } => (transfer, returns),
            _ => return None,
        };
        transfer.is_strong().then_some((transfer.semantics, observes))
    }

    pub fn address(&self) -> &Address {
        let (MemoryOp::Load { address, .. }
        | MemoryOp::Store { address, .. }
        | MemoryOp::Atomic { address, .. }
        | MemoryOp::WideAtomic { address, .. }
        | MemoryOp::LoadMatrix { address, .. }
        | MemoryOp::StoreMatrix { address, .. }) = self;
        address
    }

    pub fn writes(&self) -> bool {
        !matches!(self, MemoryOp::Load { .. } | MemoryOp::LoadMatrix { .. })
    }

    /// Whether blocks may be talking to each other through this instruction.
    pub fn may_communicate(&self) -> bool {
        match self {
            MemoryOp::Load { address, transfer, .. }
            | MemoryOp::Store { address, transfer, .. }
            | MemoryOp::Atomic { address, transfer, .. }
            | MemoryOp::WideAtomic { address, transfer, .. } => {
                transfer.is_strong() && address.space == super::Space::Generic
            }
            MemoryOp::LoadMatrix { .. } | MemoryOp::StoreMatrix { .. } => false,
        }
    }

    pub(super) fn visit<'a, 'v>(&mut self, v: &'a mut Visitor<'v>) -> &'a mut Visitor<'v> {
        match self {
            MemoryOp::Load { dst, address, .. } | MemoryOp::LoadMatrix { dst, address, .. } => {
                v.reads([&mut address.base]).writes(dst)
            }
            MemoryOp::Store { src, address, .. } | MemoryOp::StoreMatrix { src, address, .. } => {
                v.reads([&mut address.base]).reads(src)
            }
            MemoryOp::Atomic { dst, address, operands, .. } => {
                v.reads([&mut address.base]).reads(operands).writes([dst])
            }
            MemoryOp::WideAtomic { words, address, .. } => {
                let Swap { old, new, expected } = &mut **words;
                v.reads([&mut address.base])
                    .reads(new)
                    .reads(expected.iter_mut().flatten())
                    .writes(old)
            }
        }
    }
}
