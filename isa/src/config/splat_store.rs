//! The `splat_store` operation.
