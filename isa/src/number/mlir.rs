//! MLIR's names for the float formats.

use super::Float;

const FLOATS: &[(&str, Float)] = &[
    ("f32", Float::F32),
    ("f16", Float::F16),
    ("bf16", Float::Bf16),
    ("f64", Float::F64),
    ("f8E4M3FN", Float::E4m3),
    ("f8E5M2", Float::E5m2),
    ("f8E4M3FNUZ", Float::E4m3Fnuz),
    ("f8E4M3B11FNUZ", Float::E4m3B11Fnuz),
    ("f8E5M2FNUZ", Float::E5m2Fnuz),
    ("f8E8M0FNU", Float::E8m0),
    ("f6E3M2FN", Float::E3m2),
    ("f6E2M3FN", Float::E2m3),
    ("f4E2M1FN", Float::E2m1),
];

impl Float {
    #[doc(hidden)]
    pub fn from_mlir(name: &str) -> Option<Float> {
        FLOATS.iter().find(|row| row.0 == name).map(|row| row.1)
    }

    #[doc(hidden)]
    pub fn mlir_name(self) -> &'static str {
        FLOATS.iter().find(|row| row.1 == self).map_or("float", |row| row.0)
    }
}
