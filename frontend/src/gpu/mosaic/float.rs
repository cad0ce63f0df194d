//! Float arithmetic as the device compiler rewrites it, wherever that changes the bits.

use tilesim_isa::gpu::alu::{AluOp, FloatOp, Number};
use tilesim_isa::number::Float;

use super::{Builder, Lowered, Scalar, unsupported};
use crate::gpu::builder::Fuser;

impl Builder {
    /// `contracts` says whether the operation may become part of a fused multiply-add.
    pub(super) fn compiled_float(
        &mut self,
        op: FloatOp,
        format: Float,
        values: &[Scalar],
        contracts: bool,
    ) -> Lowered<Scalar> {
        let (a, b) = (values[0], values[values.len() - 1]);
        let known = |value| self.known(value).map(|bits| format.decode(bits));
        let is_zero = |value: f64, negative| value == 0.0 && value.is_sign_negative() == negative;
        Ok(match (op, known(a), known(b)) {
            (_, Some(_), Some(_)) => self.plain(op, format, values),
            (FloatOp::Add | FloatOp::Mul, Some(_), None) => {
                return self.compiled_float(op, format, &[b, a], contracts);
            }
            // An operation that is dropped leaves a NaN its payload.
            (FloatOp::Mul | FloatOp::Div, _, Some(1.0)) => a,
            (FloatOp::Add | FloatOp::Sub, _, Some(b)) if is_zero(b, op == FloatOp::Add) => a,
            (FloatOp::Mul | FloatOp::Div, _, Some(-1.0)) => self.negate(format, a, contracts),
            (FloatOp::Neg, ..) => self.negate(format, a, contracts),
            (FloatOp::Div, _, divisor) => self.divide(format, a, b, divisor)?,
            (FloatOp::Mul, ..) if contracts => self.fusible_product(format, a, b, Fuser::Llvm),
            (FloatOp::Add | FloatOp::Sub, ..) if contracts => {
                self.sum(format, op == FloatOp::Sub, a, b)
            }
            _ => self.plain(op, format, values),
        })
    }

    pub(super) fn compiled_conversion(
        &mut self,
        value: Scalar,
        from: Number,
        to: Number,
    ) -> Scalar {
        match (from, to) {
            // No register is narrower than 16 bits, so the result saturates there and then wraps.
            (Number::Float(_), Number::Signed(..16)) => {
                let wide = self.convert(value, from, Number::Signed(16));
                self.resize(wide, to.bits())
            }
            (Number::Float(_), Number::Unsigned(..16)) => {
                let wide = self.convert(value, from, Number::Unsigned(16));
                self.resize(wide, to.bits())
            }
            (Number::Float(Float::F32), Number::Float(narrow)) if narrow.bits() == 16 => self
                .before_widening(value, narrow)
                .or_else(|| self.narrowed_operation(value, narrow))
                .unwrap_or_else(|| self.convert(value, from, to)),
            _ => self.convert(value, from, to),
        }
    }

    fn plain(&mut self, op: FloatOp, format: Float, values: &[Scalar]) -> Scalar {
        self.alu(AluOp::Float(op, format), format.bits(), values)
    }

    /// The sign moves into a product, which stays fusible only if the negation contracts too.
    fn negate(&mut self, format: Float, value: Scalar, contracts: bool) -> Scalar {
        match (self.before_negation(format, value), self.factors(value)) {
            (Some(inner), _) => inner,
            (_, Some((a, b, fuser))) if contracts || fuser == Fuser::Ptxas => {
                let b = self.flip_sign(format, b);
                self.fusible_product(format, a, b, fuser)
            }
            _ => self.plain(FloatOp::Neg, format, &[value]),
        }
    }

    /// Adding a negation is subtracting, and the reverse.
    fn sum(&mut self, format: Float, subtracts: bool, a: Scalar, b: Scalar) -> Scalar {
        match [a, b].map(|term| self.before_negation(format, term)) {
            [_, Some(b)] => self.fusible_sum(format, !subtracts, a, b),
            [Some(a), _] if !subtracts => self.fusible_sum(format, true, b, a),
            _ => self.fusible_sum(format, subtracts, a, b),
        }
    }

    /// Below f64 a division is `div.full.f32`, which multiplies by a reciprocal. That of a constant
    /// is correctly rounded, and any other comes from the special function unit.
    fn divide(
        &mut self,
        format: Float,
        a: Scalar,
        b: Scalar,
        divisor: Option<f64>,
    ) -> Lowered<Scalar> {
        if format == Float::F64 {
            return Ok(self.plain(FloatOp::Div, format, &[a, b]));
        }
        let Some(divisor) = divisor else {
            return unsupported("a float division by a value that is not a constant");
        };
        let inverse = format.encode(1.0 / divisor);
        let is_normal = |bits: u64| (bits & !format.sign_bit()) >> format.fields().1 != 0;
        if format.decode(inverse) * divisor == 1.0
            && [inverse, format.encode(divisor)].into_iter().all(is_normal)
        {
            let inverse = self.constant(inverse, format.bits());
            return Ok(self.plain(FloatOp::Mul, format, &[a, inverse]));
        }
        let (own, single) = (Number::Float(format), Number::Float(Float::F32));
        let mut dividend = if own == single { a } else { self.convert(a, own, single) };
        // Scaling both sides keeps the reciprocal a normal number.
        let scale = match divisor.abs() as f32 {
            size if size > 1.0 / f32::MIN_POSITIVE => 0.25,
            size if size < f32::MIN_POSITIVE => 16_777_216.0,
            _ => 1f32,
        };
        if scale != 1.0 {
            let scale = self.constant(scale.to_bits().into(), 32);
            dividend = self.plain(FloatOp::Mul, Float::F32, &[dividend, scale]);
        }
        let reciprocal = self.constant((divisor as f32 * scale).recip().to_bits().into(), 32);
        let quotient = self.fusible_product(Float::F32, dividend, reciprocal, Fuser::Ptxas);
        Ok(if own == single { quotient } else { self.convert(quotient, single, own) })
    }

    /// The value of the format `narrow` that the f32 `value` is known to equal.
    fn before_widening(&mut self, value: Scalar, narrow: Float) -> Option<Scalar> {
        if let Some(exact) = self.known(value).map(|bits| Float::F32.decode(bits)) {
            let bits = narrow.encode(exact);
            return (narrow.decode(bits) == exact).then(|| self.constant(bits, narrow.bits()));
        }
        match self.producer(value)? {
            (AluOp::Convert(widening), [source, ..]) if widening.from == Number::Float(narrow) => {
                Some(source)
            }
            _ => None,
        }
    }

    /// An f32 operation between widening and narrowing runs in the narrow format, and fuses there.
    fn narrowed_operation(&mut self, value: Scalar, narrow: Float) -> Option<Scalar> {
        let (AluOp::Float(op, _), [a, b, _]) = self.producer(value)? else { return None };
        let contracts = match op {
            FloatOp::Add | FloatOp::Sub => true,
            FloatOp::Mul => self.factors(value)?.2 == Fuser::Llvm,
            _ => false,
        };
        if !contracts {
            return None;
        }
        let operands = [self.before_widening(a, narrow)?, self.before_widening(b, narrow)?];
        self.compiled_float(op, narrow, &operands, true).ok()
    }
}
