//! The `tmem_ref` operation.
