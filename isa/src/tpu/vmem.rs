//! How much VMEM a pipeline's buffers take, as the TPU compiler counts it. Sizes saturate.

use super::tiling;
use crate::number::Dtype;

/// One row of 128 words, the unit of every allocation.
const ROW_BYTES: u64 = 512;
/// The unit of all the buffers of one window together.
const WINDOW_GRANULE_BYTES: u64 = 1024;

/// The width of an element in a TPU's memory, where a `bool` takes a whole word.
pub fn element_bits(dtype: Dtype) -> u32 {
    if dtype == Dtype::Bool { 32 } else { dtype.bits() }
}

/// Whether the block is all that there is, so that its window needs only one buffer.
pub fn covers(array: &[u64], block: impl Iterator<Item = u64>) -> bool {
    block.zip(array).all(|(block, &array)| block >= array)
}

/// All the buffers of a window. `block` has the array's rank.
pub fn window_bytes(
    array: &[u64],
    block: impl Iterator<Item = u64> + Clone,
    element_bits: u32,
    buffers: u64,
) -> u64 {
    let copies = if covers(array, block.clone()) { 1 } else { buffers };
    round_up(padded_bytes(array, block, element_bits).saturating_mul(copies), WINDOW_GRANULE_BYTES)
}

pub fn scratch_bytes(shape: &[u64], element_bits: u32) -> u64 {
    padded_bytes(shape, shape.iter().copied(), element_bits)
}

/// A block is padded to the tiles of its array, not to those that its own shape would have.
fn padded_bytes(array: &[u64], block: impl Iterator<Item = u64>, element_bits: u32) -> u64 {
    let sizes = block.zip(tiling(array, element_bits)).map(|(size, tile)| round_up(size, tile));
    round_up(sizes.fold(element_bits.into(), u64::saturating_mul).div_ceil(8), ROW_BYTES)
}

fn round_up(size: u64, unit: u64) -> u64 {
    size.checked_next_multiple_of(unit.max(1)).unwrap_or(u64::MAX)
}
