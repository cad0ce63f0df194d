//! Shapes and types as Mosaic GPU's messages print them.

use std::fmt;

use crate::number::{Dtype, Float};

/// A Python tuple.
pub(super) struct Tuple<'a, T = u64>(pub &'a [T]);

impl<T: ToString> fmt::Display for Tuple<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let items: Vec<String> = self.0.iter().map(T::to_string).collect();
        write!(f, "({}{})", items.join(", "), if items.len() == 1 { "," } else { "" })
    }
}

/// MLIR's name of a type, which has no sign.
pub(super) struct Mlir(pub Dtype);

impl fmt::Display for Mlir {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self.0 {
            Dtype::Int(bits) | Dtype::Uint(bits) => return write!(f, "i{bits}"),
            Dtype::Bool => "i1",
            Dtype::Float(Float::E4m3Fnuz) => "f8E4M3FNUZ",
            Dtype::Float(Float::E4m3B11Fnuz) => "f8E4M3B11FNUZ",
            Dtype::Float(Float::E5m2Fnuz) => "f8E5M2FNUZ",
            Dtype::Float(Float::F64) => "f64",
            Dtype::Float(Float::F32) => "f32",
            Dtype::Float(Float::F16) => "f16",
            Dtype::Float(Float::Bf16) => "bf16",
            Dtype::Float(Float::E4m3) => "f8E4M3FN",
            Dtype::Float(Float::E5m2) => "f8E5M2",
            Dtype::Float(Float::E8m0) => "f8E8M0FNU",
            Dtype::Float(Float::E3m2) => "f6E3M2FN",
            Dtype::Float(Float::E2m3) => "f6E2M3FN",
            Dtype::Float(Float::E2m1) => "f4E2M1FN",
        })
    }
}
