//! Seeded generators of configs, for property tests and fuzzing.

pub mod copy;
pub mod tpu;
