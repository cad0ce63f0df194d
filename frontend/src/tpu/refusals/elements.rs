//! The element types that arithmetic and conversions take.

use tilesim_isa::number::Float;
use tilesim_isa::tpu::{Operand, Parameter};

use super::{Compiler, Refusal, Verdict, refuse};
use crate::mlir::{Operation, Type, Value};

const CONVERSIONS: &[&str] = &[
    "arith.extf",
    "arith.extsi",
    "arith.extui",
    "arith.fptosi",
    "arith.fptoui",
    "arith.sitofp",
    "arith.truncf",
    "arith.trunci",
    "arith.uitofp",
];
const HALF: Type = Type::Float(Float::F16);

/// A type as JAX spells it. A module does not say whether an integer is signed.
pub(super) fn spelt(ty: &Type) -> String {
    match ty {
        Type::Int(1) => "bool".to_owned(),
        Type::Int(bits) => format!("{bits}-bit integer"),
        Type::Float(format) => tilesim_isa::number::Dtype::Float(*format).to_string(),
        other => other.to_string(),
    }
}

fn no_float16(what: &str) -> Refusal {
    Refusal::new(format!("{what} float16, which a TPU lacks"), "use bfloat16 or float32")
}

impl Compiler<'_, '_> {
    pub(super) fn operand_types(&self) -> Verdict {
        for (&value, parameter) in self.parameters.iter().zip(&self.program.parameters) {
            if let Parameter::Block { operand, .. }
            | Parameter::Whole { operand, .. }
            | Parameter::Scalars { operand, .. } = parameter
                && matches!(operand, Operand::Input(_))
                && *self.element(value) == HALF
            {
                return self.refuse_in(value, no_float16(&format!("{} holds", self.name(value))));
            }
        }
        Ok(())
    }

    pub(super) fn element_types(&self, op: &Operation) -> Verdict {
        if let Some(access) = self.as_access(op) {
            return self.accessed_type(access.value, access.is_store);
        }
        let (Some(&operand), Some(&result)) = (op.operands.last(), op.results.first()) else {
            return Ok(());
        };
        let is_arithmetic = ["arith.", "math."].iter().any(|dialect| op.name.starts_with(dialect))
            || matches!(op.name, "tpu.logistic" | "tpu.reciprocal");
        let is_cast = matches!(op.name, "arith.bitcast" | "arith.index_cast");
        if !is_arithmetic || is_cast || self.indices.folds(result) {
            Ok(())
        } else if CONVERSIONS.contains(&op.name) {
            self.conversion(operand, result)
        } else if self.vector_shape(result).is_empty() {
            self.scalar_arithmetic(op.name, operand)
        } else {
            self.vector_arithmetic(op.name, operand)
        }
    }

    fn accessed_type(&self, value: Value, is_store: bool) -> Verdict {
        let (ty, is_scalar) = (self.element(value), self.vector_shape(value).is_empty());
        let is_narrow_float = matches!(ty, Type::Float(_)) && self.bits(value) < 32;
        if *ty == HALF && !is_scalar {
            refuse(no_float16(if is_store { "this stores" } else { "this loads" }))
        } else if is_scalar && is_narrow_float && self.indices.folds(value) {
            let message = format!("a {} constant cannot be stored as a scalar", spelt(ty));
            refuse(Refusal::new(message, "keep scalars in float32"))
        } else {
            Ok(())
        }
    }

    fn conversion(&self, operand: Value, result: Value) -> Verdict {
        let (from, to) = (self.element(operand), self.element(result));
        let lacks = |what: &str, help: &str| {
            let (from, to) = (spelt(from), spelt(to));
            refuse(Refusal::new(
                format!("this chip cannot convert {what} from {from} to {to}"),
                help,
            ))
        };
        let involves = |ty: Type| *from == ty || *to == ty;
        if self.vector_shape(result).is_empty() {
            let is_between_floats = matches!((from, to), (Type::Float(_), Type::Float(_)));
            if *from == Type::Float(Float::E2m1) {
                return lacks("a scalar", "work on its bits as an integer");
            } else if is_between_floats && !involves(Type::Float(Float::F32)) {
                return lacks("a scalar", "convert it to float32 first");
            }
        } else if involves(HALF) {
            return refuse(no_float16("this conversion involves"));
        } else if involves(Type::Float(Float::E2m1))
            || *to == Type::Float(Float::E8m0)
            || involves(Type::Int(2)) && self.chip.narrowest_unpacked_bits > 2
        {
            return lacks(
                "a vector",
                "convert outside the kernel, or work on the bits as integers",
            );
        }
        Ok(())
    }

    fn scalar_arithmetic(&self, name: &str, operand: Value) -> Verdict {
        let ty = self.element(operand);
        let lacks = |help: &str| {
            Refusal::new(format!("the scalar unit has no `{name}` for {}", spelt(ty)), help)
        };
        match (ty, name) {
            (Type::Int(2..32), "arith.addi" | "arith.subi" | "arith.muli") => refuse(
                lacks("convert the operands with `.astype(jnp.int32)`")
                    .worded(&format!("Not implemented: Only i32 {name} is supported")),
            ),
            (Type::Int(2..32), "arith.cmpi" | "arith.select") => {
                refuse(lacks("convert the operands with `.astype(jnp.int32)`"))
            }
            (Type::Int(2..32), _) => refuse(
                lacks("convert the operands with `.astype(jnp.int32)`")
                    .worded("Not implemented: Only i1 and i32 scalars are supported"),
            ),
            (Type::Float(_), "math.powf") => refuse(lacks("compute it on a vector")),
            (Type::Float(format), _) if format.bits() < 32 => {
                refuse(lacks("convert the operands with `.astype(jnp.float32)`"))
            }
            _ => Ok(()),
        }
    }

    fn vector_arithmetic(&self, name: &str, operand: Value) -> Verdict {
        let ty = self.element(operand);
        let lacks = |help: &str| {
            Refusal::new(format!("the vector unit has no `{name}` for {}", spelt(ty)), help)
        };
        let widen = |to: &str| lacks(&format!("convert the operands with `.astype(jnp.{to})`"));
        match (ty, name.split_once('.').map_or(name, |(_, mnemonic)| mnemonic)) {
            (_, "select") => Ok(()),
            (Type::Int(2..), "maxui" | "minui") => {
                refuse(lacks("it has no unsigned maximum or minimum: compare, and use `jnp.where`"))
            }
            (Type::Int(2..16), "addi" | "subi" | "muli") => refuse(
                widen("int32")
                    .worded("Not implemented: Only vector<i16> and vector<i32> are supported"),
            ),
            (Type::Int(2..16), "absi")
            | (
                Type::Int(2..32),
                "divsi" | "divui" | "remsi" | "remui" | "maxsi" | "minsi" | "ctlz" | "ctpop",
            ) => refuse(widen("int32")),
            (Type::Int(2..16), "shli" | "shrui" | "shrsi") if self.chip.generation < 5 => {
                refuse(widen("int32"))
            }
            (Type::Float(Float::Bf16), "remf") => refuse(widen("float32")),
            (Type::Float(Float::F32 | Float::Bf16), _) => Ok(()),
            (Type::Float(_), _) => refuse(widen("float32")),
            _ => Ok(()),
        }
    }
}
