//! Float arithmetic as the device compiler rewrites it, wherever that changes the bits.

use tilesim_isa::gpu::alu::{AluOp, FloatOp, Function, Number, Routine};
use tilesim_isa::number::Float;

use super::{Builder, Scalar};
use crate::gpu::builder::{Division, Fuser};

impl Builder {
    /// `contracts` says whether the operation may become part of a fused multiply-add.
    pub(super) fn compiled_float(
        &mut self,
        op: FloatOp,
        format: Float,
        values: &[Scalar],
        contracts: bool,
    ) -> Scalar {
        let (a, b) = (values[0], values[values.len() - 1]);
        let known = |value| self.known(value).map(|bits| format.decode(bits));
        let is_zero = |value: f64, negative| value == 0.0 && value.is_sign_negative() == negative;
        match (op, known(a), known(b)) {
            (_, Some(_), Some(_)) => self.float(op, format, values),
            (FloatOp::Add | FloatOp::Mul, Some(_), None) => {
                self.compiled_float(op, format, &[b, a], contracts)
            }
            // An operation that is dropped leaves a NaN its payload.
            (FloatOp::Mul | FloatOp::Div, _, Some(1.0)) => a,
            (FloatOp::Add | FloatOp::Sub, _, Some(b)) if is_zero(b, op == FloatOp::Add) => a,
            (FloatOp::Mul | FloatOp::Div, _, Some(-1.0)) => self.negate(format, a, contracts),
            (FloatOp::Neg, ..) => self.negate(format, a, contracts),
            (FloatOp::Div, _, divisor) => self.divide(format, a, b, divisor),
            (FloatOp::Mul, ..) if contracts => self.fusible_product(format, a, b, Fuser::Llvm),
            (FloatOp::Add | FloatOp::Sub, ..) if contracts => {
                self.sum(format, op == FloatOp::Sub, a, b)
            }
            _ => self.float(op, format, values),
        }
    }

    /// In 16 bits this is arithmetic, which does not leave a NaN as it is.
    pub(super) fn compiled_copy_sign(&mut self, format: Float, a: Scalar, b: Scalar) -> Scalar {
        let signed = self.copy_sign(a, b);
        if format.bits() > 16 {
            return signed;
        }
        self.float(FloatOp::Max { keeps_nan: true }, format, &[signed, signed])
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

    /// The sign moves into a product, which stays fusible only if the negation contracts too.
    pub fn negate(&mut self, format: Float, value: Scalar, contracts: bool) -> Scalar {
        match (self.before_negation(format, value), self.factors(value)) {
            (Some(inner), _) => inner,
            (_, Some((a, b, fuser))) if contracts || fuser == Fuser::Ptxas => {
                let b =
                    self.before_negation(format, b).unwrap_or_else(|| self.flip_sign(format, b));
                self.fusible_product(format, a, b, fuser)
            }
            _ => self.float(FloatOp::Neg, format, &[value]),
        }
    }

    /// Adding a negation is subtracting, and the reverse.
    fn sum(&mut self, format: Float, subtracts: bool, a: Scalar, b: Scalar) -> Scalar {
        match [a, b].map(|term| self.before_negation(format, term)) {
            [_, Some(b)] => self.fusible_sum(format, !subtracts, a, b, Fuser::Llvm),
            [Some(a), _] if !subtracts => self.fusible_sum(format, true, b, a, Fuser::Llvm),
            _ => self.fusible_sum(format, subtracts, a, b, Fuser::Llvm),
        }
    }

    /// Below f64 a division is `div.full.f32`, unless the divisor has an exact reciprocal
    /// or the whole is `1 / sqrt(x)`.
    fn divide(&mut self, format: Float, a: Scalar, b: Scalar, divisor: Option<f64>) -> Scalar {
        if format == Float::F64 {
            return self.float(FloatOp::Div, format, &[a, b]);
        }
        if let Some((AluOp::Routine(Routine::Root), [square, ..])) = self.producer(b)
            && self.known(a) == Some(format.encode(1.0))
        {
            return self.approximate(Function::ReciprocalRoot, format, false, square);
        }
        let is_normal =
            |value| (format.encode(value) & !format.sign_bit()) >> format.fields().1 != 0;
        if let Some(divisor) = divisor
            && format.decode(format.encode(divisor.recip())) * divisor == 1.0
            && is_normal(divisor)
            && is_normal(divisor.recip())
        {
            let inverse = self.float_constant(divisor.recip(), format);
            return self.float(FloatOp::Mul, format, &[a, inverse]);
        }
        self.in_single(format, [a, b], |this, [a, b]| {
            this.approximate_quotient(Division::FULL, a, b)
        })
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
        Some(self.compiled_float(op, narrow, &operands, true))
    }
}
