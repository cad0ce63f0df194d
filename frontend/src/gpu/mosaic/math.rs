//! The functions of the `math` dialect that the device compiler takes from its library.

use tilesim_isa::gpu::alu::{AluOp, FloatOp, Function, Number, Routine};
use tilesim_isa::number::Float;

use super::{Builder, Scalar};
use crate::gpu::builder::Division;

#[derive(Clone, Copy)]
pub(super) enum Math {
    /// One `.approx` instruction, whatever the flags.
    Unit(Function),
    Routine(Routine),
}

impl Math {
    pub fn named(name: &str) -> Option<Math> {
        Some(Math::Routine(match name {
            "exp2" => return Some(Math::Unit(Function::Exp2)),
            "rsqrt" => return Some(Math::Unit(Function::ReciprocalRoot)),
            "sqrt" => Routine::Root,
            "exp" => Routine::Exp,
            "expm1" => Routine::ExpMinusOne,
            "tanh" => Routine::Tanh,
            "erf" => Routine::Erf,
            "log" => Routine::Log,
            "log2" => Routine::Log2,
            "log10" => Routine::Log10,
            "log1p" => Routine::LogOnePlus,
            "powf" => Routine::Power,
            "sin" => Routine::Sin,
            "cos" => Routine::Cos,
            "tan" => Routine::Tan,
            "atan2" => Routine::Atan2,
            _ => return None,
        }))
    }

    pub fn arity(self) -> usize {
        1 + usize::from(matches!(self, Math::Routine(Routine::Power | Routine::Atan2)))
    }

    /// MLIR folds a function of constants with the host's library.
    fn of_constants(self, x: f32, y: f32) -> Option<f32> {
        Some(match self {
            Math::Unit(Function::ReciprocalRoot) => x.sqrt().recip(),
            Math::Unit(function) => function.of_constant(x.into())? as f32,
            Math::Routine(Routine::Root) => x.sqrt(),
            Math::Routine(Routine::Exp) => x.exp(),
            Math::Routine(Routine::ExpMinusOne) => x.exp_m1(),
            Math::Routine(Routine::Tanh) => x.tanh(),
            Math::Routine(Routine::Erf) => return None,
            Math::Routine(Routine::Log) => x.ln(),
            Math::Routine(Routine::Log2) => x.log2(),
            Math::Routine(Routine::Log10) => x.log10(),
            Math::Routine(Routine::LogOnePlus) => x.ln_1p(),
            Math::Routine(Routine::Power) => x.powf(y),
            Math::Routine(Routine::Sin) => x.sin(),
            Math::Routine(Routine::Cos) => x.cos(),
            Math::Routine(Routine::Tan) => x.tan(),
            Math::Routine(Routine::Atan2) => x.atan2(y),
        })
    }
}

impl Builder {
    /// On f32, or on 16 bits by way of it. `is_fast` stands for the flag `afn`.
    pub(super) fn math(
        &mut self,
        math: Math,
        format: Float,
        is_fast: bool,
        xs: &[Scalar],
    ) -> Scalar {
        let (x, y) = (xs[0], xs[xs.len() - 1]);
        if let [Some(x), Some(y)] = [x, y].map(|value| self.known(value))
            && let Some(value) = math.of_constants(format.decode(x) as f32, format.decode(y) as f32)
        {
            return self.float_constant(value.into(), format);
        }
        self.in_single(format, [x, y], |this, [x, y]| match math {
            Math::Unit(function) => this.approximate(function, Float::F32, false, x),
            Math::Routine(routine) => is_fast
                .then(|| this.fast_routine(routine, x, y))
                .flatten()
                .unwrap_or_else(|| this.alu(AluOp::Routine(routine), 32, &[x, y])),
        })
    }

    /// Widens the operands of `operation` to f32, and narrows its result.
    pub(super) fn in_single(
        &mut self,
        format: Float,
        operands: [Scalar; 2],
        operation: impl FnOnce(&mut Self, [Scalar; 2]) -> Scalar,
    ) -> Scalar {
        if format == Float::F32 {
            return operation(self, operands);
        }
        let (own, single) = (Number::Float(format), Number::Float(Float::F32));
        let operands = operands.map(|operand| self.convert(operand, own, single));
        let result = operation(self, operands);
        self.convert(result, single, own)
    }

    fn fast_routine(&mut self, routine: Routine, x: Scalar, y: Scalar) -> Option<Scalar> {
        use std::f64::consts::{LN_2, LOG2_E, LOG10_2};
        let unit = |this: &mut Self, function, x| this.approximate(function, Float::F32, false, x);
        let times = |this: &mut Self, x, factor| {
            let factor = this.float_constant(factor, Float::F32);
            this.float(FloatOp::Mul, Float::F32, &[x, factor])
        };
        Some(match routine {
            Routine::Exp => {
                let exponent = times(self, x, LOG2_E);
                unit(self, Function::Exp2, exponent)
            }
            Routine::Log2 => unit(self, Function::Log2, x),
            Routine::Log | Routine::Log10 => {
                let binary = unit(self, Function::Log2, x);
                times(self, binary, if routine == Routine::Log { LN_2 } else { LOG10_2 })
            }
            Routine::Power => {
                let binary = unit(self, Function::Log2, x);
                let exponent = self.float(FloatOp::Mul, Float::F32, &[binary, y]);
                unit(self, Function::Exp2, exponent)
            }
            Routine::Sin => unit(self, Function::Sin, x),
            Routine::Cos => unit(self, Function::Cos, x),
            Routine::Tan => {
                let [sine, cosine] = [Function::Sin, Function::Cos].map(|f| unit(self, f, x));
                self.approximate_quotient(Division { is_full: false, flushes: false }, sine, cosine)
            }
            _ => return None,
        })
    }
}
