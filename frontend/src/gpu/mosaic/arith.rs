//! Elementwise operations of the `arith`, `math` and `llvm` dialects.

use tilesim_isa::gpu::alu::{AluOp, Comparison, FloatOp, IntOp, Number, Relations};
use tilesim_isa::number::{Float, Rounding};

use super::math::Math;
use super::{
    Builder, Leaves, Lowered, Lowering, Scalar, attribute, invalid, layout, unknown, unsupported,
};
use crate::mlir::{Attribute, Operation, Type};

/// What one element of the result is made by.
#[derive(Clone, Copy)]
enum Rule {
    Int(IntOp),
    Float(FloatOp, Float),
    Compare { relation: &'static str, signed: bool },
    FloatCompare(Relations, Float),
    Convert(Number, Number),
    Math(Math, Float),
    CopySign(Float),
    FloorDivide,
    Select,
}

#[derive(Clone, Copy)]
struct FastMath {
    contracts: bool,
    approximates: bool,
}

impl Lowering<'_, '_> {
    pub(super) fn arith(&mut self, op: &Operation) -> Lowered<Vec<Scalar>> {
        let ty = self.result_type(op)?;
        if op.name.ends_with(".constant") {
            return self.constant(op, ty);
        }
        let Some(&first) = op.operands.first() else { return unknown(op) };
        let (rule, arity) = rule(op, self.module.type_of(first).scalar(), ty.scalar())?;
        let operands: Vec<Leaves> =
            op.operands.iter().map(|&value| self.leaves(value)).collect::<Lowered<_>>()?;
        let count = layout::widths(ty)?.len();
        // Only a `select` mixes a scalar with vectors.
        if operands.len() != arity
            || operands.iter().any(|leaves| leaves.len() != count && leaves.len() != 1)
        {
            return invalid("the operands do not fit the result");
        }
        let allows = |flag| {
            matches!(op.attribute("fastmath"),
                Some(Attribute::Dialect { body, .. }) if body.contains(flag) || body.contains("fast"))
        };
        let flags = FastMath { contracts: allows("contract"), approximates: allows("afn") };
        let element = |at: usize| {
            let values: Vec<Scalar> =
                operands.iter().map(|leaves| leaves[at.min(leaves.len() - 1)]).collect();
            self.element(rule, &values, flags)
        };
        (0..count).map(element).collect()
    }

    fn constant(&mut self, op: &Operation, ty: &Type) -> Lowered<Vec<Scalar>> {
        let widths = layout::widths(ty)?;
        let read = |value: &Attribute| {
            value.dense_bits(ty.scalar()).or_else(|| Some(vec![value.bits(ty.scalar())?]))
        };
        let values = attribute(op, "value", |value| {
            read(value).filter(|all| all.len() == 1 || all.len() == widths.len())
        })?;
        Ok(values
            .iter()
            .cycle()
            .zip(widths)
            .map(|(&value, bits)| self.builder.constant(value, bits))
            .collect())
    }

    fn element(&mut self, rule: Rule, values: &[Scalar], flags: FastMath) -> Lowered<Scalar> {
        let (a, b) = (values[0], values[values.len() - 1]);
        Ok(match rule {
            Rule::Int(op) => self.builder.int(op, a, b),
            Rule::Float(op, format) => {
                self.builder.compiled_float(op, format, values, flags.contracts)
            }
            Rule::Compare { relation, signed } => {
                match self.builder.compare_named(relation, signed, a, b) {
                    Some(holds) => holds,
                    None => return invalid("the predicate is unknown"),
                }
            }
            Rule::FloatCompare(relations, format) => {
                self.builder.alu(AluOp::FloatCompare(relations, format), 1, values)
            }
            Rule::Convert(from, to) => self.builder.compiled_conversion(a, from, to),
            Rule::CopySign(format) => self.builder.compiled_copy_sign(format, a, b),
            Rule::Math(math, format) => self.builder.math(math, format, flags.approximates, values),
            Rule::FloorDivide => self.builder.floor_divide(a, b),
            Rule::Select => self.builder.select(a, values[1], b),
        })
    }
}

impl Builder {
    /// A quotient that was rounded up leaves a remainder of the other sign than the divisor's.
    fn floor_divide(&mut self, a: Scalar, b: Scalar) -> Scalar {
        let [quotient, rest] = [IntOp::DivSigned, IntOp::RemSigned].map(|op| self.int(op, a, b));
        let signs = self.int(IntOp::Xor, rest, b);
        let differ = self.compare_with(Comparison::LessSigned, signs, 0);
        let is_inexact = self.compare_with(Comparison::NotEqual, rest, 0);
        let excess = self.int(IntOp::And, differ, is_inexact);
        self.int(IntOp::Sub, quotient, excess)
    }
}

/// The rule of `op` and its number of operands, given its first operand's and its result's elements.
fn rule(op: &Operation, from: &Type, to: &Type) -> Lowered<(Rule, usize)> {
    let name = op.name.split_once('.').map_or("", |parts| parts.1);
    if let Some(int_op) = integer_op(name) {
        return Ok((
            Rule::Int(int_op),
            if matches!(name, "absi" | "ctlz" | "ctpop") { 1 } else { 2 },
        ));
    }
    let (is_math, is_double) = (op.name.starts_with("math."), *to == Type::Float(Float::F64));
    if let Some((float_op, arity)) = float_op(name, is_math, is_double) {
        return Ok((Rule::Float(float_op, arithmetic_format(op, to)?), arity));
    }
    if let Some(math) = Math::named(name) {
        return match arithmetic_format(op, to)? {
            Float::F64 => unsupported(format!("the operation `{}` on f64", op.name)),
            format => Ok((Rule::Math(math, format), math.arity())),
        };
    }
    let bits = |ty| layout::scalar_bits(ty).map(|bits| bits as u8);
    let (signed, unsigned) =
        (|ty| bits(ty).map(Number::Signed), |ty| bits(ty).map(Number::Unsigned));
    let float = |ty| arithmetic_format(op, ty).map(Number::Float);
    let (from, to) = match name {
        "select" => return Ok((Rule::Select, 3)),
        "floordivsi" => return Ok((Rule::FloorDivide, 2)),
        "copysign" => return arithmetic_format(op, to).map(|format| (Rule::CopySign(format), 2)),
        "cmpi" | "icmp" => {
            const RELATIONS: [&str; 10] =
                ["eq", "ne", "lt", "le", "gt", "ge", "lt", "le", "gt", "ge"];
            let (index, relation) = predicate(op, &RELATIONS)?;
            return Ok((Rule::Compare { relation, signed: index < 6 }, 2));
        }
        "cmpf" => {
            const RELATIONS: [&str; 15] = [
                "", "eq", "gt", "ge", "lt", "le", "ne", "num", "equ", "gtu", "geu", "ltu", "leu",
                "neu", "nan",
            ];
            let Some(relations) = Relations::named(predicate(op, &RELATIONS)?.1) else {
                return unknown(op);
            };
            return Ok((Rule::FloatCompare(relations, arithmetic_format(op, from)?), 2));
        }
        "extsi" | "index_cast" | "sext" => (signed(from)?, signed(to)?),
        "extui" | "index_castui" | "trunci" | "zext" | "trunc" | "ptrtoint" | "inttoptr"
        | "bitcast" => (unsigned(from)?, unsigned(to)?),
        // The device compiler rounds to nearest, whatever `roundingmode` says.
        "extf" | "truncf" => (float(from)?, float(to)?),
        "sitofp" => (signed(from)?, float(to)?),
        "uitofp" => (unsigned(from)?, float(to)?),
        "fptosi" => (float(from)?, signed(to)?),
        "fptoui" => (float(from)?, unsigned(to)?),
        _ => return unknown(op),
    };
    Ok((Rule::Convert(from, to), 1))
}

fn predicate(op: &Operation, names: &[&'static str]) -> Lowered<(usize, &'static str)> {
    attribute(op, "predicate", |predicate| {
        let index = usize::try_from(predicate.integer()?).ok()?;
        Some((index, *names.get(index)?))
    })
}

/// LLVM has no arithmetic on floats of fewer than 16 bits.
fn arithmetic_format(op: &Operation, ty: &Type) -> Lowered<Float> {
    match ty {
        Type::Float(format) if format.bits() >= 16 => Ok(*format),
        _ => unsupported(format!("the operation `{}` on {ty}", op.name)),
    }
}

fn integer_op(name: &str) -> Option<IntOp> {
    Some(match name {
        "addi" | "add" => IntOp::Add,
        "subi" | "sub" => IntOp::Sub,
        "muli" | "mul" => IntOp::Mul,
        "divsi" | "sdiv" => IntOp::DivSigned,
        "divui" | "udiv" => IntOp::DivUnsigned,
        "remsi" | "srem" => IntOp::RemSigned,
        "remui" | "urem" => IntOp::RemUnsigned,
        "minsi" => IntOp::MinSigned,
        "minui" => IntOp::MinUnsigned,
        "maxsi" => IntOp::MaxSigned,
        "maxui" => IntOp::MaxUnsigned,
        "andi" | "and" => IntOp::And,
        "ori" | "or" => IntOp::Or,
        "xori" | "xor" => IntOp::Xor,
        "shli" | "shl" => IntOp::ShiftLeft,
        "shrsi" | "ashr" => IntOp::ShiftRightSigned,
        "shrui" | "lshr" => IntOp::ShiftRightUnsigned,
        "absi" => IntOp::Abs,
        "ctlz" => IntOp::LeadingZeros,
        "ctpop" => IntOp::PopCount,
        _ => return None,
    })
}

fn float_op(name: &str, is_math: bool, is_double: bool) -> Option<(FloatOp, usize)> {
    Some(match name {
        "addf" => (FloatOp::Add, 2),
        "subf" => (FloatOp::Sub, 2),
        "mulf" => (FloatOp::Mul, 2),
        "divf" => (FloatOp::Div, 2),
        "fma" => (FloatOp::Fma, 3),
        "negf" => (FloatOp::Neg, 1),
        "absf" => (FloatOp::Abs, 1),
        "minimumf" => (FloatOp::Min { keeps_nan: true }, 2),
        "maximumf" => (FloatOp::Max { keeps_nan: true }, 2),
        "minnumf" => (FloatOp::Min { keeps_nan: false }, 2),
        "maxnumf" => (FloatOp::Max { keeps_nan: false }, 2),
        "floor" => (FloatOp::ToIntegral(Rounding::Down), 1),
        "ceil" => (FloatOp::ToIntegral(Rounding::Up), 1),
        "trunc" if is_math => (FloatOp::ToIntegral(Rounding::TowardZero), 1),
        "sqrt" if is_double => (FloatOp::Sqrt, 1),
        "round" => (FloatOp::ToIntegral(Rounding::NearestAway), 1),
        "roundeven" => (FloatOp::ToIntegral(Rounding::NearestEven), 1),
        _ => return None,
    })
}
