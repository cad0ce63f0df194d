//! Constant folding and identities, which remove most of Mosaic's address arithmetic.

use tilesim_isa::gpu::SharedId;
use tilesim_isa::gpu::alu::{AluOp, Comparison, IntOp};
use tilesim_isa::number::low_mask;

use super::{Builder, Definition, Scalar};

/// The buffer that a result belongs to: the one that its operands agree on.
pub(super) fn origin(op: AluOp, operands: &[Scalar]) -> Option<SharedId> {
    match (op, operands) {
        (AluOp::Select, [_, a, b]) => a.origin.filter(|_| a.origin == b.origin),
        (AluOp::Int(IntOp::Sub, _), [a, b]) => a.origin.filter(|_| b.origin.is_none()),
        (AluOp::Int(..) | AluOp::Extract { .. } | AluOp::Concat { .. }, _) => {
            let mut origins = operands.iter().filter_map(|operand| operand.origin);
            origins.next().filter(|first| origins.all(|other| other == *first))
        }
        _ => None,
    }
}

impl Builder {
    /// How many low bits of `value` can be set.
    pub(super) fn significant_bits(&self, value: Scalar) -> u32 {
        match self.definitions[value.reg.slot()] {
            Definition::Opaque { bits } | Definition::Alu { bits, .. } => bits,
            Definition::Constant(constant) => 64 - constant.leading_zeros(),
        }
    }

    /// The operation that computed `value`.
    pub fn producer(&self, value: Scalar) -> Option<(AluOp, [Scalar; 3])> {
        match self.definitions[value.reg.slot()] {
            Definition::Alu { op, src, .. } => Some((op, src)),
            _ => None,
        }
    }

    pub(super) fn simplify(&mut self, op: AluOp, bits: u32, src: [Scalar; 3]) -> Option<Scalar> {
        let [a, b, c] = src;
        match (op, src.map(|operand| self.known(operand))) {
            (_, [Some(a), Some(b), Some(c)]) => Some(self.constant(op.eval(a, b, c), bits)),
            (AluOp::Select, [Some(predicate), ..]) => Some(if predicate != 0 { b } else { c }),
            (
                AluOp::Int(op @ (IntOp::Add | IntOp::Mul | IntOp::And | IntOp::Or | IntOp::Xor), _),
                [Some(_), None, _],
            ) => Some(self.int(op, Scalar { bits, ..b }, a)),
            (AluOp::Int(op, _), [_, Some(constant), _]) => self.simplify_int(op, a, constant),
            (AluOp::Compare(Comparison::NotEqual, _), [_, Some(0), _]) => {
                (self.significant_bits(a) == 1).then_some(a)
            }
            (AluOp::Extract { offset, .. }, _) => self.simplify_extract(a, offset.into(), bits),
            (AluOp::Concat { .. }, [_, Some(0), _]) => Some(a),
            (AluOp::Concat { low_bits }, _) => self.simplify_concat(a, b, low_bits, bits),
            _ => None,
        }
    }

    fn simplify_int(&mut self, op: IntOp, a: Scalar, constant: u64) -> Option<Scalar> {
        use IntOp::*;
        match (op, constant) {
            (Add | Sub | Or | Xor | ShiftLeft | ShiftRightSigned | ShiftRightUnsigned, 0) => {
                Some(a)
            }
            (Mul | DivUnsigned, 1) => Some(a),
            (Mul | And, 0) => Some(self.constant(0, a.bits)),
            (And, _) if !constant & low_mask(self.significant_bits(a)) == 0 => Some(a),
            (DivUnsigned, _) if constant.is_power_of_two() => {
                Some(self.int_with(ShiftRightUnsigned, a, constant.ilog2().into()))
            }
            (RemUnsigned, _) if constant.is_power_of_two() => {
                Some(self.int_with(And, a, constant - 1))
            }
            (SignExtend(from), _) if self.significant_bits(a) < from.into() => Some(a),
            _ => None,
        }
    }

    fn simplify_extract(&mut self, whole: Scalar, offset: u32, bits: u32) -> Option<Scalar> {
        if offset >= self.significant_bits(whole) {
            return Some(self.constant(0, bits));
        }
        if offset == 0 && bits >= self.significant_bits(whole) {
            return Some(whole);
        }
        let (source, offset) = match self.producer(whole)? {
            (AluOp::Extract { offset: outer, bits: kept }, [source, ..])
                if offset + bits <= kept.into() =>
            {
                (source, offset + u32::from(outer))
            }
            (AluOp::Concat { low_bits }, [low, ..]) if offset + bits <= low_bits.into() => {
                (low, offset)
            }
            (AluOp::Concat { low_bits }, [_, high, _]) if offset >= low_bits.into() => {
                (high, offset - u32::from(low_bits))
            }
            _ => return None,
        };
        Some(self.extract(source, offset, bits))
    }

    /// Two neighbouring parts of one value are a larger part of it.
    fn simplify_concat(
        &mut self,
        low: Scalar,
        high: Scalar,
        low_bits: u8,
        bits: u32,
    ) -> Option<Scalar> {
        let (AluOp::Extract { offset: low_offset, bits: low_kept }, [source, ..]) =
            self.producer(low)?
        else {
            return None;
        };
        let (op, [other, ..]) = self.producer(high)?;
        let continuation =
            AluOp::Extract { offset: low_offset + low_bits, bits: bits as u8 - low_bits };
        let adjoin = low_kept == low_bits && other.reg == source.reg && op == continuation;
        adjoin.then(|| self.extract(source, low_offset.into(), bits))
    }
}
