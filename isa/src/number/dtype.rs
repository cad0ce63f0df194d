//! Element types of arrays, under JAX's names.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::Float;

/// The type of an array's elements. It displays as JAX's name, such as `bfloat16`, and parses from
/// that or a short one, such as `bf16`, in any letter case.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Dtype {
    /// One byte per element in host memory.
    Bool,
    /// A signed integer of this many bits.
    Int(u8),
    /// An unsigned integer of this many bits.
    Uint(u8),
    /// A float of this format.
    Float(Float),
}

/// Each type with JAX's name and its short one.
const NAMES: &[(Dtype, &str, &str)] = &[
    (Dtype::Bool, "bool", "pred"),
    (Dtype::Int(2), "int2", "i2"),
    (Dtype::Int(4), "int4", "i4"),
    (Dtype::Int(8), "int8", "i8"),
    (Dtype::Int(16), "int16", "i16"),
    (Dtype::Int(32), "int32", "i32"),
    (Dtype::Int(64), "int64", "i64"),
    (Dtype::Uint(2), "uint2", "u2"),
    (Dtype::Uint(4), "uint4", "u4"),
    (Dtype::Uint(8), "uint8", "u8"),
    (Dtype::Uint(16), "uint16", "u16"),
    (Dtype::Uint(32), "uint32", "u32"),
    (Dtype::Uint(64), "uint64", "u64"),
    (Dtype::Float(Float::F64), "float64", "f64"),
    (Dtype::Float(Float::F32), "float32", "f32"),
    (Dtype::Float(Float::F16), "float16", "f16"),
    (Dtype::Float(Float::Bf16), "bfloat16", "bf16"),
    (Dtype::Float(Float::E4m3), "float8_e4m3fn", "e4m3"),
    (Dtype::Float(Float::E4m3Fnuz), "float8_e4m3fnuz", "e4m3fnuz"),
    (Dtype::Float(Float::E4m3B11Fnuz), "float8_e4m3b11fnuz", "e4m3b11fnuz"),
    (Dtype::Float(Float::E5m2Fnuz), "float8_e5m2fnuz", "e5m2fnuz"),
    (Dtype::Float(Float::E5m2), "float8_e5m2", "e5m2"),
    (Dtype::Float(Float::E8m0), "float8_e8m0fnu", "e8m0"),
    (Dtype::Float(Float::E3m2), "float6_e3m2fn", "e3m2"),
    (Dtype::Float(Float::E2m3), "float6_e2m3fn", "e2m3"),
    (Dtype::Float(Float::E2m1), "float4_e2m1fn", "e2m1"),
];

impl Dtype {
    /// The value of an element with these bits. A 64-bit integer may be rounded.
    #[inline]
    pub fn decode(self, bits: u64) -> f64 {
        match self {
            Dtype::Float(format) => format.decode(bits),
            Dtype::Int(width) => super::sign_extend(bits, width.into()) as f64,
            Dtype::Uint(_) | Dtype::Bool => bits as f64,
        }
    }

    /// Bits per element in memory. Types narrower than a byte are packed, low bits first.
    pub const fn bits(self) -> u32 {
        match self {
            Dtype::Bool => 8,
            Dtype::Int(bits) | Dtype::Uint(bits) => bits as u32,
            Dtype::Float(format) => format.bits(),
        }
    }

    /// The bytes of a dense array, or `None` if they overflow.
    pub fn bytes(self, shape: &[u64]) -> Option<u64> {
        let bits = shape.iter().try_fold(u64::from(self.bits()), |n, &d| n.checked_mul(d))?;
        Some(bits.div_ceil(8))
    }
}

/// A name that is no [`Dtype`]'s. Its message suggests a near one, if there is any.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("unknown element type {0:?}{guess}", guess = guess(.0))]
pub struct UnknownDtype(String);

fn guess(name: &str) -> String {
    crate::spelling::did_you_mean(name, NAMES.iter().flat_map(|row| [row.1, row.2]))
}

impl FromStr for Dtype {
    type Err = UnknownDtype;

    fn from_str(name: &str) -> Result<Self, UnknownDtype> {
        let matches = |known: &str| known.eq_ignore_ascii_case(name);
        let row = NAMES.iter().find(|(_, long, short)| matches(long) || matches(short));
        row.map(|row| row.0).ok_or_else(|| UnknownDtype(name.to_owned()))
    }
}

impl fmt::Display for Dtype {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match NAMES.iter().find(|row| row.0 == *self) {
            Some(row) => f.write_str(row.1),
            None => write!(f, "{self:?}"),
        }
    }
}

impl Serialize for Dtype {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Dtype {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
    }
}
