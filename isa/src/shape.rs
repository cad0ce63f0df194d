//! Shapes are `u64` wherever they may be too large.

/// That of an array that is known to fit in memory.
pub fn host_shape(shape: &[u64]) -> Vec<usize> {
    shape.iter().map(|&size| size as usize).collect()
}
