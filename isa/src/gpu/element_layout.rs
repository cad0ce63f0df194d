//! From a byte of a buffer back to the index that the kernel's source would use.

use serde::{Deserialize, Serialize};

use super::Swizzle;

/// A row-major array, perhaps stored as row-major tiles, and then perhaps swizzled.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ElementLayout {
    pub shape: Vec<u64>,
    pub element_bits: u32,
    /// The size of a tile in the last dimensions.
    pub tile: Vec<u64>,
    /// The swizzle's span in bytes, where 16 is none.
    pub swizzle: u64,
}

impl ElementLayout {
    /// The first element that has bits in the byte, unless there is none or the layout is unsound.
    pub fn index_at(&self, byte: u64) -> Option<Vec<i64>> {
        let byte = Swizzle::from_span(self.swizzle)?.apply(u32::try_from(byte).ok()?, 0);
        let mut rest = (8 * u64::from(byte)).checked_div(self.element_bits.into())?;
        let mut next_digit = |size| {
            let digit = rest.checked_rem(size)?;
            rest /= size;
            Some(digit)
        };
        let mut tile = vec![1; self.shape.len().checked_sub(self.tile.len())?];
        tile.extend(&self.tile);
        let mut index = vec![0; tile.len()];
        for axis in (0..tile.len()).rev() {
            index[axis] = next_digit(tile[axis])? as i64;
        }
        for axis in (0..tile.len()).rev() {
            index[axis] += (next_digit(self.shape[axis] / tile[axis])? * tile[axis]) as i64;
        }
        (rest == 0).then_some(index)
    }
}
