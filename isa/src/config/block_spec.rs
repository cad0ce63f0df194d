//! The `block_spec` operation.
