//! The operations whose bits on a TPU are not known. docs/evidence/numbers.md has their stand-ins.

use crate::mlir::{Attribute, Operation};

/// What a kernel's author calls `op`, if it is one of them.
pub(super) fn name_of<'t>(op: &Operation<'t>) -> Option<&'t str> {
    let (_, name) = op.name.split_once('.')?;
    match name {
        "atan2" | "cos" | "erf" | "exp" | "exp2" | "expm1" | "log" | "log1p" | "log2"
        | "logistic" | "prng_random_bits" | "rsqrt" | "sin" | "sqrt" | "tan" | "tanh"
            if op.name != "tpu.log" =>
        {
            Some(name)
        }
        "powf" => Some("pow"),
        "stochastic_convert" => Some("stochastic_round"),
        "reciprocal"
            if op.attribute("approx").and_then(Attribute::integer).is_some_and(|it| it != 0) =>
        {
            Some("reciprocal(approx=True)")
        }
        _ => None,
    }
}
