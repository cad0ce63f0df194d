//! Seeded generators of configs, for property tests and fuzzing.

pub mod tpu;
