//! Floating-point arithmetic (9.7.3 and 9.7.4).

use tilesim_isa::gpu::alu::{AluOp, Comparison, Conversion, FloatOp, Function, IntOp, Number};
use tilesim_isa::number::{Float, OOB_NAN, Rounding};

use super::arithmetic::counted;
use super::convert::ROUNDINGS;
use super::{Builder, Lowered, Lowering, Modifiers, PtxType, Scalar, unknown_form};
use crate::gpu::builder::{Division, Fuser};
use crate::ptx::Operand;

const FUNCTIONS: [(&str, Function); 8] = [
    ("ex2", Function::Exp2),
    ("lg2", Function::Log2),
    ("rcp", Function::Reciprocal),
    ("rsqrt", Function::ReciprocalRoot),
    ("sqrt", Function::Root),
    ("sin", Function::Sin),
    ("cos", Function::Cos),
    ("tanh", Function::Tanh),
];

/// `.sat` and `.relu`.
#[derive(Clone, Copy)]
pub(super) enum Clamp {
    None,
    Saturate,
    Rectify,
}

impl Modifiers<'_> {
    pub(super) fn clamp(&mut self) -> Clamp {
        self.choose(&[("sat", Clamp::Saturate), ("relu", Clamp::Rectify)]).unwrap_or(Clamp::None)
    }
}

impl Lowering<'_, '_> {
    pub(super) fn float(
        &mut self,
        name: &str,
        m: &mut Modifiers,
        ty: PtxType,
        format: Float,
        sources: &[Operand],
    ) -> Lowered<Scalar> {
        if format.bits() < 16 {
            return unknown_form();
        }
        if ty.bits() == 32
            && format == Float::F32
            && let Some(narrow) = m.choose(&[("f16", Float::F16), ("bf16", Float::Bf16)])
        {
            return self.mixed_precision(name, m, narrow, sources);
        }
        let flushes = (format != Float::F64 || m.has("approx")) && m.take("ftz");
        if name == "rcp" {
            // `ptxas` takes it on a rounded f64 too, and makes the same code as without.
            m.allow(&["ftz"]);
        }
        if let Some(kind) = m.take_any(&["approx", "full"]) {
            return self.approximation(name, kind == "full", flushes, ty, format, sources);
        }
        let (op, count) = match name {
            "min" | "max" => return self.extreme(name == "max", m, flushes, ty, format, sources),
            "copysign" => {
                let rule = |builder: &mut Builder, xs: &[Scalar]| builder.copy_sign(xs[1], xs[0]);
                return self.each_element(ty, counted(sources, 2)?, rule);
            }
            "add" => (FloatOp::Add, 2),
            "sub" => (FloatOp::Sub, 2),
            "mul" => (FloatOp::Mul, 2),
            "div" => (FloatOp::Div, 2),
            "rcp" => (FloatOp::Div, 1),
            "fma" | "mad" => (FloatOp::Fma, 3),
            "sqrt" => (FloatOp::Sqrt, 1),
            "neg" => (FloatOp::Neg, 1),
            "abs" => (FloatOp::Abs, 1),
            _ => return unknown_form(),
        };
        let (stated, clamp) = (m.choose(&ROUNDINGS), m.clamp());
        let rounding = stated.unwrap_or(Rounding::NearestEven);
        let is_plain = rounding == Rounding::NearestEven && !flushes;
        let drops_fill = op == FloatOp::Fma && format.bits() == 16 && m.take("oob");
        self.each_element(ty, counted(sources, count)?, |builder, values| {
            let mut xs: Vec<Scalar> =
                values.iter().map(|&x| builder.flush_if(flushes, format, x)).collect();
            if name == "rcp" {
                xs.insert(0, builder.float_constant(1.0, format));
            }
            // An instruction that states its rounding is never fused.
            let result = match (op, stated) {
                _ if !is_plain => builder.alu(
                    AluOp::Rounded { op, format, rounding, flushes },
                    format.bits(),
                    &xs,
                ),
                (FloatOp::Neg, _) => builder.negate(format, xs[0], false),
                (FloatOp::Mul, None) => builder.fusible_product(format, xs[0], xs[1], Fuser::Ptxas),
                (FloatOp::Add | FloatOp::Sub, None) => {
                    builder.fusible_sum(format, op == FloatOp::Sub, xs[0], xs[1], Fuser::Ptxas)
                }
                _ => builder.float(op, format, &xs),
            };
            let result = builder.clamp(clamp, format, result);
            if drops_fill { builder.zero_if_filled([values[0], values[1]], result) } else { result }
        })
    }

    /// All operands but the last are 16-bit floats (9.7.5).
    fn mixed_precision(
        &mut self,
        name: &str,
        m: &mut Modifiers,
        narrow: Float,
        sources: &[Operand],
    ) -> Lowered<Scalar> {
        let (op, count) = match name {
            "add" => (FloatOp::Add, 2),
            "sub" => (FloatOp::Sub, 2),
            "fma" => (FloatOp::Fma, 3),
            _ => return unknown_form(),
        };
        let (format, mut xs) = (Float::F32, Vec::new());
        for (at, source) in counted(sources, count)?.iter().enumerate() {
            let own = if at + 1 < count { narrow } else { format };
            let value =
                self.read_typed(source, PtxType { number: Number::Float(own), count: 1 })?;
            let widen =
                AluOp::Convert(Conversion::nearest(Number::Float(own), Number::Float(format)));
            xs.push(if own == format { value } else { self.builder.alu(widen, 32, &[value]) });
        }
        let rounding = m.choose(&ROUNDINGS).unwrap_or(Rounding::NearestEven);
        let result = match rounding {
            Rounding::NearestEven => self.builder.float(op, format, &xs),
            _ => self.builder.alu(AluOp::Rounded { op, format, rounding, flushes: false }, 32, &xs),
        };
        Ok(self.builder.clamp(m.clamp(), format, result))
    }

    fn approximation(
        &mut self,
        name: &str,
        is_full: bool,
        flushes: bool,
        ty: PtxType,
        format: Float,
        sources: &[Operand],
    ) -> Lowered<Scalar> {
        match (FUNCTIONS.iter().find(|row| row.0 == name), format) {
            (None, Float::F32) if name == "div" => {
                self.each_element(ty, counted(sources, 2)?, |builder, xs| {
                    builder.approximate_quotient(Division { is_full, flushes }, xs[0], xs[1])
                })
            }
            (Some(&(_, function)), Float::F32)
            | (
                Some(&(_, function @ (Function::Exp2 | Function::Tanh))),
                Float::F16 | Float::Bf16,
            ) if !is_full => self.each_element(ty, counted(sources, 1)?, |builder, xs| {
                builder.approximate(function, format, flushes, xs[0])
            }),
            (Some(&(_, function)), Float::F64)
                if !is_full && (name == "rsqrt" || (name == "rcp" && flushes)) =>
            {
                self.each_element(ty, counted(sources, 1)?, |builder, xs| {
                    builder.approximate_double(function, flushes, xs[0])
                })
            }
            _ => unknown_form(),
        }
    }

    fn extreme(
        &mut self,
        is_max: bool,
        m: &mut Modifiers,
        flushes: bool,
        ty: PtxType,
        format: Float,
        sources: &[Operand],
    ) -> Lowered<Scalar> {
        let (keeps_nan, by_size, signs) = (m.take("NaN"), m.take("abs"), m.take("xorsign"));
        let op = if is_max { FloatOp::Max { keeps_nan } } else { FloatOp::Min { keeps_nan } };
        let takes_three = sources.len() == 3 && format == Float::F32 && !signs;
        self.each_element(ty, counted(sources, 2 + usize::from(takes_three))?, |builder, xs| {
            let prepared = |&x: &Scalar| {
                let x = builder.flush_if(flushes, format, x);
                if by_size { builder.float(FloatOp::Abs, format, &[x]) } else { x }
            };
            let values: Vec<Scalar> = xs.iter().map(prepared).collect();
            let result =
                values[1..].iter().fold(values[0], |a, &b| builder.float(op, format, &[a, b]));
            if !signs {
                return result;
            }
            let sign = builder.int(IntOp::Xor, xs[0], xs[1]);
            let signed = builder.copy_sign(result, sign);
            // This leaves a number as it is, and makes a NaN positive again.
            builder.float(op, format, &[signed, signed])
        })
    }
}

impl Builder {
    pub(super) fn flush_if(&mut self, flushes: bool, format: Float, value: Scalar) -> Scalar {
        if flushes { self.float(FloatOp::Flush, format, &[value]) } else { value }
    }

    pub(super) fn clamp(&mut self, clamp: Clamp, format: Float, value: Scalar) -> Scalar {
        match clamp {
            Clamp::None => value,
            Clamp::Saturate => self.float(FloatOp::Saturate, format, &[value]),
            Clamp::Rectify => {
                let zero = self.float_constant(0.0, format);
                self.float(FloatOp::Max { keeps_nan: true }, format, &[value, zero])
            }
        }
    }

    /// `fma.oob`: a factor that is the NaN with which TMA fills, of either sign, gives +0.
    fn zero_if_filled(&mut self, factors: [Scalar; 2], result: Scalar) -> Scalar {
        let [a, b] = factors.map(|factor| {
            let size = self.extract(factor, 0, 15);
            self.compare_with(Comparison::Equal, size, OOB_NAN.into())
        });
        let (is_filled, zero) = (self.int(IntOp::Or, a, b), self.constant(0, result.bits));
        self.select(is_filled, zero, result)
    }

    pub fn copy_sign(&mut self, magnitude: Scalar, sign: Scalar) -> Scalar {
        let last = magnitude.bits - 1;
        let (magnitude, sign) = (self.extract(magnitude, 0, last), self.extract(sign, last, 1));
        self.concat(magnitude, sign)
    }
}
