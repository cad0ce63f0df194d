//! `arith`, `math` and the other operations that work lane by lane.
//!
//! A narrow type is computed in 32 bits, and each result is rounded or wrapped back to it.

use tilesim_isa::tpu::{Binary, Compute, Relation, Slot, Unary};

use super::Lowered;
use super::builder::Builder;
use super::types::Element;
use crate::mlir::{Attribute, Operation};

const fn relation(less: bool, equal: bool, greater: bool) -> Relation {
    Relation { less, equal, greater, unordered: false }
}

const EQUAL: Relation = relation(false, true, false);
const UNEQUAL: Relation = relation(true, false, true);
pub(super) const LESS: Relation = relation(true, false, false);
const AT_MOST: Relation = relation(true, true, false);
const GREATER: Relation = relation(false, false, true);
const AT_LEAST: Relation = relation(false, true, true);

/// By the numbering of `arith::CmpIPredicate`. Sign extension keeps the unsigned order.
fn integer_comparison(predicate: i64) -> Option<Binary> {
    let orders = [LESS, AT_MOST, GREATER, AT_LEAST];
    Some(match predicate {
        0 => Binary::CompareSigned(EQUAL),
        1 => Binary::CompareSigned(UNEQUAL),
        2..=5 => Binary::CompareSigned(orders[predicate as usize - 2]),
        6..=9 => Binary::CompareUnsigned(orders[predicate as usize - 6]),
        _ => return None,
    })
}

/// By the numbering of `arith::CmpFPredicate`.
fn float_comparison(predicate: i64) -> Option<Binary> {
    let orders = [EQUAL, GREATER, AT_LEAST, LESS, AT_MOST, UNEQUAL];
    let ordered = match predicate {
        0 | 14 => relation(false, false, false),
        1..=6 => orders[predicate as usize - 1],
        8..=13 => orders[predicate as usize - 8],
        7 | 15 => relation(true, true, true),
        _ => return None,
    };
    // A TPU's `one` holds for a NaN, unlike MLIR's: JAX 0.11 lowers `isnan` to `one(x, x)`.
    let unordered = predicate >= 8 || predicate == 6;
    Some(Binary::Compare(Relation { unordered, ..ordered }))
}

fn unary_named(name: &str) -> Option<Unary> {
    Some(match name {
        "arith.negf" => Unary::Neg,
        "arith.sitofp" => Unary::SignedToFloat,
        "arith.uitofp" => Unary::UnsignedToFloat,
        "math.absf" => Unary::Abs,
        "math.absi" => Unary::AbsInt,
        "math.ceil" => Unary::Ceil,
        "math.cos" => Unary::Cos,
        "math.ctlz" => Unary::LeadingZeros,
        "math.ctpop" => Unary::CountOnes,
        "math.erf" => Unary::Erf,
        "math.exp" => Unary::Exp,
        "math.exp2" => Unary::Exp2,
        "math.expm1" => Unary::Expm1,
        "math.floor" => Unary::Floor,
        "math.log" => Unary::Log,
        "math.log1p" => Unary::Log1p,
        "math.log2" => Unary::Log2,
        "math.round" => Unary::RoundAway,
        "math.roundeven" => Unary::RoundEven,
        "math.rsqrt" => Unary::Rsqrt,
        "math.sin" => Unary::Sin,
        "math.sqrt" => Unary::Sqrt,
        "math.tan" => Unary::Tan,
        "math.tanh" => Unary::Tanh,
        "math.trunc" => Unary::Trunc,
        "tpu.logistic" => Unary::Logistic,
        "tpu.reciprocal" => Unary::Reciprocal,
        "tpu.weird" => Unary::IsNotFinite,
        _ => return None,
    })
}

fn binary_named(name: &str) -> Option<Binary> {
    Some(match name {
        "arith.addf" => Binary::Add,
        "arith.addi" => Binary::AddInt,
        "arith.andi" => Binary::And,
        "arith.divf" => Binary::Div,
        "arith.divsi" => Binary::DivSigned,
        "arith.divui" => Binary::DivUnsigned,
        "arith.maximumf" => Binary::Maximum,
        "arith.maxsi" => Binary::MaxSigned,
        "arith.maxui" => Binary::MaxUnsigned,
        "arith.minimumf" => Binary::Minimum,
        "arith.minsi" => Binary::MinSigned,
        "arith.minui" => Binary::MinUnsigned,
        "arith.mulf" => Binary::Mul,
        "arith.muli" => Binary::MulInt,
        "arith.ori" => Binary::Or,
        "arith.remf" => Binary::Rem,
        "arith.remsi" => Binary::RemSigned,
        "arith.remui" => Binary::RemUnsigned,
        "arith.shli" => Binary::ShiftLeft,
        "arith.shrsi" => Binary::ShiftRightSigned,
        "arith.shrui" => Binary::ShiftRightUnsigned,
        "arith.subf" => Binary::Sub,
        "arith.subi" => Binary::SubInt,
        "arith.xori" => Binary::Xor,
        "math.atan2" => Binary::Atan2,
        "math.copysign" => Binary::CopySign,
        "math.powf" => Binary::Pow,
        _ => return None,
    })
}

impl Builder<'_, '_> {
    /// Lowers `op` if it belongs to this family.
    pub fn elementwise(&mut self, op: &Operation) -> Lowered<bool> {
        let slot = match op.name {
            "arith.constant" => self.constant(op)?,
            "arith.cmpi" | "arith.cmpf" => {
                let decode =
                    if op.name == "arith.cmpi" { integer_comparison } else { float_comparison };
                let comparison = self.attribute(op, "predicate", |p| decode(p.integer()?))?;
                let (_, lhs, rhs) = self.pair(op)?;
                self.binary(comparison, lhs, rhs)
            }
            "tpu.reduce_precision" => {
                let exponent_bits = self.natural(op, "exponent_bits")?;
                let fraction_bits = self.natural(op, "mantissa_bits")?;
                self.require(op, exponent_bits > 0)?;
                self.lanewise_unary(op, Unary::ReducePrecision { exponent_bits, fraction_bits })?
            }
            "arith.select" => self.select(op)?,
            "arith.mulsi_extended" => return self.wide_product(op, Binary::MulHighSigned),
            "arith.mului_extended" => return self.wide_product(op, Binary::MulHighUnsigned),
            "tpu.assume_multiple" => {
                let ([operand], multiple) = (self.operands(op)?, self.natural(op, "multiple")?);
                let lanes = self.lanes(operand.slot);
                self.compute(Compute::AssumeMultiple(multiple), &[operand.slot], lanes)
            }
            // Lanes are already as wide as they get.
            "arith.extf" | "arith.extsi" => self.operands::<1>(op)?[0].slot,
            "arith.extui" => {
                let [operand] = self.operands(op)?;
                self.unary(operand.ty.element.unsigned(), operand.slot)
            }
            "arith.truncf" | "arith.trunci" | "arith.index_cast" => {
                let [operand] = self.operands(op)?;
                self.unary(self.result_type(op)?.element.narrower(), operand.slot)
            }
            "arith.fptosi" | "arith.fptoui" => {
                let convert = match op.name {
                    "arith.fptosi" => Unary::FloatToSigned,
                    _ => Unary::FloatToUnsigned,
                };
                self.lanewise_unary(op, convert(self.result_type(op)?.element.bits()))?
            }
            name => match (unary_named(name), binary_named(name)) {
                (Some(unary), _) => self.lanewise_unary(op, unary)?,
                (_, Some(binary)) => self.lanewise_binary(op, binary)?,
                _ => return Ok(false),
            },
        };
        self.bind(self.result(op)?, slot)?;
        Ok(true)
    }

    fn constant(&mut self, op: &Operation) -> Lowered<Slot> {
        let ty = self.result_type(op)?;
        let written = self.module.type_of(self.result(op)?).scalar();
        let encodings = self.attribute(op, "value", |value| match value {
            Attribute::Dense(_) => value.dense_bits(written),
            scalar => Some(vec![scalar.bits(written)?]),
        })?;
        let lanes: Vec<u32> = encodings.into_iter().map(|bits| ty.element.lane(bits)).collect();
        self.require(op, lanes.len() == 1 || lanes.len() == ty.lanes())?;
        let function =
            if let [lane] = lanes[..] { Compute::Splat(lane) } else { Compute::Constant(lanes) };
        Ok(self.compute(function, &[], ty.lanes()))
    }

    /// Two operands of one type.
    fn pair(&self, op: &Operation) -> Lowered<(Element, Slot, Slot)> {
        let [lhs, rhs] = self.operands(op)?;
        self.require(op, lhs.ty == rhs.ty)?;
        Ok((lhs.ty.element, lhs.slot, rhs.slot))
    }

    fn lanewise_unary(&mut self, op: &Operation, unary: Unary) -> Lowered<Slot> {
        let [operand] = self.operands(op)?;
        let element = operand.ty.element;
        let mut slot = operand.slot;
        if matches!(unary, Unary::UnsignedToFloat | Unary::LeadingZeros | Unary::CountOnes) {
            slot = self.unary(element.unsigned(), slot);
        }
        slot = self.unary(unary, slot);
        if unary == Unary::LeadingZeros && element.bits() < 32 {
            slot = self.binary_with(Binary::SubInt, slot, 32 - element.bits());
        }
        Ok(self.unary(self.result_type(op)?.element.narrower(), slot))
    }

    fn lanewise_binary(&mut self, op: &Operation, binary: Binary) -> Lowered<Slot> {
        use Binary::{And, DivUnsigned, Or, RemUnsigned, ShiftRightUnsigned, Xor};
        let (element, mut lhs, mut rhs) = self.pair(op)?;
        if matches!(binary, DivUnsigned | RemUnsigned | ShiftRightUnsigned) {
            lhs = self.unary(element.unsigned(), lhs);
            rhs = self.unary(element.unsigned(), rhs);
        }
        let slot = self.binary(binary, lhs, rhs);
        let stays_in_range = matches!(binary, And | Or | Xor);
        Ok(if stays_in_range { slot } else { self.unary(element.narrower(), slot) })
    }

    fn select(&mut self, op: &Operation) -> Lowered<Slot> {
        let [condition, if_true, if_false] = self.operands(op)?;
        self.require(op, if_true.ty == if_false.ty && condition.ty.element == Element::BOOL)?;
        let mask = self.broadcast(op, &condition, &if_true.ty.shape)?;
        Ok(self.compute(Compute::Select, &[if_true.slot, if_false.slot, mask], self.lanes(mask)))
    }

    fn wide_product(&mut self, op: &Operation, high_half: Binary) -> Lowered<bool> {
        let (element, lhs, rhs) = self.pair(op)?;
        if element != Element::Int(32) {
            return Err(self.unsupported(format!("`{}` on a narrow type", op.name)));
        }
        self.require(op, op.results.len() == 2)?;
        for (&result, half) in op.results.iter().zip([Binary::MulInt, high_half]) {
            let slot = self.binary(half, lhs, rhs);
            self.bind(result, slot)?;
        }
        Ok(true)
    }
}
