//! Changing the widths of values, and packing and unpacking them.

use tilesim_isa::gpu::alu::{AluOp, IntOp};

use super::{Builder, Scalar};

impl Builder {
    pub fn extract(&mut self, value: Scalar, offset: u32, bits: u32) -> Scalar {
        self.alu(AluOp::Extract { offset: offset as u8, bits: bits as u8 }, bits, &[value])
    }

    /// The two must have at most 64 bits together.
    pub fn concat(&mut self, low: Scalar, high: Scalar) -> Scalar {
        self.alu(AluOp::Concat { low_bits: low.bits as u8 }, low.bits + high.bits, &[low, high])
    }

    /// Truncates or zero-extends.
    pub fn resize(&mut self, value: Scalar, bits: u32) -> Scalar {
        if bits >= value.bits { Scalar { bits, ..value } } else { self.extract(value, 0, bits) }
    }

    /// Truncates or sign-extends.
    pub fn resize_signed(&mut self, value: Scalar, bits: u32) -> Scalar {
        let resized = self.resize(value, bits);
        if bits <= value.bits {
            return resized;
        }
        self.int_with(IntOp::SignExtend(value.bits as u8), resized, 0)
    }

    /// Lays `parts` end to end, low bits first, and cuts them into pieces of the given widths.
    /// Zeros follow the last part.
    pub fn regroup(
        &mut self,
        parts: &[Scalar],
        widths: impl IntoIterator<Item = u32>,
    ) -> Vec<Scalar> {
        let (mut parts, mut used) = (parts, 0);
        let cut = |width: u32| {
            let mut piece = self.constant(0, 0);
            while let [part, rest @ ..] = parts
                && piece.bits < width
            {
                let bits = (part.bits - used).min(width - piece.bits);
                let next = self.extract(*part, used, bits);
                piece = if piece.bits == 0 { next } else { self.concat(piece, next) };
                used += bits;
                if used == part.bits {
                    (parts, used) = (rest, 0);
                }
            }
            Scalar { bits: width, ..piece }
        };
        widths.into_iter().map(cut).collect()
    }

    /// `parts` as the words of a load or a store.
    pub fn words(&mut self, parts: &[Scalar]) -> Vec<Scalar> {
        let bits: u32 = parts.iter().map(|part| part.bits).sum();
        self.regroup(parts, (0..bits.div_ceil(32)).map(|_| 32))
    }
}
