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

#[cfg(test)]
mod tests {
    use super::ElementLayout;

    #[test]
    fn undoes_the_swizzle_and_the_tiling() {
        let layout = ElementLayout {
            shape: vec![16, 128],
            element_bits: 16,
            tile: vec![8, 64],
            swizzle: 128,
        };
        // Row 11, column 77 is in tile 3, at row 3, chunk 1 and byte 10. The chunk moves to 1 ^ 3.
        assert_eq!(layout.index_at(3 * 1024 + 3 * 128 + 2 * 16 + 10), Some(vec![11, 77]));
        assert_eq!(layout.index_at(4 * 1024), None);
        assert_eq!(ElementLayout { tile: vec![0, 64], ..layout }.index_at(0), None);
    }
}
