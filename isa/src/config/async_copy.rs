//! The `async_copy` operation.
