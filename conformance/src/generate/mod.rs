//! Seeded generators of configs, for property tests and fuzzing.

pub mod copy;
pub mod mma;
pub mod ptx_mma;
pub mod tensor_copy;
pub mod tmem_ref;
pub mod tpu;
