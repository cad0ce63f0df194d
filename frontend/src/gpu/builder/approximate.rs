//! The `.approx` and `.full` instructions, as the assembler builds them.

use tilesim_isa::gpu::alu::{AluOp, FloatOp, Function, Relations};
use tilesim_isa::number::{Float, Rounding};

use super::{Builder, Fuser, Scalar};

/// Which divisors a division scales, so that their reciprocals are normal numbers.
#[derive(Clone, Copy)]
pub struct Division {
    /// `.full` scales huge ones.
    pub is_full: bool,
    /// `.ftz` takes tiny ones for zero.
    pub flushes: bool,
}

impl Division {
    pub const FULL: Division = Division { is_full: true, flushes: false };
}

impl Builder {
    pub fn float(&mut self, op: FloatOp, format: Float, values: &[Scalar]) -> Scalar {
        self.alu(AluOp::Float(op, format), format.bits(), values)
    }

    pub fn float_constant(&mut self, value: f64, format: Float) -> Scalar {
        self.constant(format.encode(value), format.bits())
    }

    /// A constant never reaches the special function unit, and gets the correctly rounded result.
    pub fn approximate(
        &mut self,
        function: Function,
        format: Float,
        flushes: bool,
        x: Scalar,
    ) -> Scalar {
        let flushed = |value: f64| match value.abs() < f32::MIN_POSITIVE.into() {
            true if flushes => 0f64.copysign(value),
            _ => value,
        };
        let constant = self.known(x).filter(|_| format == Float::F32);
        match constant.and_then(|bits| function.of_constant(flushed(format.decode(bits)))) {
            Some(exact) => self.float_constant(flushed(exact), format),
            None if function == Function::Reciprocal && !flushes => {
                let one = self.float_constant(1.0, format);
                self.approximate_quotient(Division::FULL, one, x)
            }
            None => self.alu(AluOp::Approximate { function, format, flushes }, format.bits(), &[x]),
        }
    }

    /// Without `.ftz`, the assembler refines the unit's result by steps that no record shows.
    pub fn approximate_double(&mut self, function: Function, flushes: bool, x: Scalar) -> Scalar {
        if !flushes {
            self.stand_ins.mark("rsqrt.approx.f64", self.site);
        }
        self.alu(AluOp::Approximate { function, format: Float::F64, flushes }, 64, &[x])
    }

    /// Multiplies by a reciprocal, and that product can fuse with a sum.
    pub fn approximate_quotient(&mut self, division: Division, a: Scalar, b: Scalar) -> Scalar {
        let Division { is_full, flushes } = division;
        let (format, tiny) = (Float::F32, f64::from(f32::MIN_POSITIVE));
        let size = self.extract(b, 0, 31);
        let mut scale = self.float_constant(1.0, format);
        let ranges = [
            (is_full, Relations::GREATER, tiny.recip(), 0.25),
            (!flushes, Relations::LESS, tiny, 16_777_216.0),
        ];
        for (_, relations, limit, factor) in ranges.into_iter().filter(|range| range.0) {
            let [limit, factor] = [limit, factor].map(|value| self.float_constant(value, format));
            let is_outside = self.alu(AluOp::FloatCompare(relations, format), 1, &[size, limit]);
            scale = self.select(is_outside, factor, scale);
        }
        let multiply = |this: &mut Self, a, b| match flushes {
            true => {
                let (op, rounding) = (FloatOp::Mul, Rounding::NearestEven);
                let a = this.float(FloatOp::Flush, format, &[a]);
                this.alu(AluOp::Rounded { op, format, rounding, flushes }, 32, &[a, b])
            }
            false if this.known(b) == Some(format.encode(1.0)) => a,
            false => this.float(FloatOp::Mul, format, &[a, b]),
        };
        let sides = [a, b];
        let [a, b] = sides.map(|side| multiply(self, side, scale));
        let reciprocal = self.approximate(Function::Reciprocal, format, true, b);
        if flushes {
            return multiply(self, a, reciprocal);
        }
        let quotient = self.fusible_product(format, a, reciprocal, Fuser::Ptxas);
        self.note_quotient(quotient, sides);
        quotient
    }
}
