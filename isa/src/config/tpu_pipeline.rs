//! The `tpu_pipeline` operation.
