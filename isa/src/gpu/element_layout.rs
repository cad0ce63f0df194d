//! Between the bits of a buffer and the indices that the kernel's source would use.

use serde::{Deserialize, Serialize};

use super::Swizzle;
use crate::number::Dtype;

/// A row-major array, perhaps stored as row-major tiles, and then perhaps swizzled.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ElementLayout {
    /// In elements, as the kernel indexes it.
    pub shape: Vec<u64>,
    /// From one element to the next. In tensor memory, that may be more than its type has.
    pub element_bits: u32,
    /// The size of a tile in the last dimensions.
    pub tile: Vec<u64>,
    /// The swizzle's span in bytes, where 16 is none.
    pub swizzle: u64,
    /// Absent for barriers.
    #[serde(default)]
    pub dtype: Option<Dtype>,
}

impl ElementLayout {
    #[doc(hidden)]
    pub fn dense(dtype: Dtype, shape: Vec<u64>) -> ElementLayout {
        let (element_bits, swizzle) = (dtype.bits(), Swizzle::None.span().into());
        ElementLayout { shape, element_bits, tile: Vec::new(), swizzle, dtype: Some(dtype) }
    }

    fn tile_size(&self, axis: usize) -> u64 {
        (axis + self.tile.len()).checked_sub(self.shape.len()).map_or(1, |at| self.tile[at])
    }

    /// Whether the tiles are whole, and the elements fit into `bytes`.
    #[doc(hidden)]
    pub fn fits(&self, bytes: u64) -> bool {
        let bits = self.shape.iter().try_fold(self.element_bits.into(), |bits: u64, &size| {
            bits.checked_mul(size).filter(|&bits| bits > 0)
        });
        let is_whole = |(axis, &size): (usize, &u64)| size.is_multiple_of(self.tile_size(axis));
        bits.is_some_and(|bits| bits.div_ceil(8) <= bytes)
            && self.dtype.is_none_or(|dtype| dtype.bits() <= self.element_bits)
            && Swizzle::from_span(self.swizzle).is_some()
            && self.tile.len() <= self.shape.len()
            && self.shape.iter().enumerate().all(is_whole)
    }

    /// The first bit of an element, in a layout that [`fits`](Self::fits) some buffer.
    #[doc(hidden)]
    pub fn bit_of(&self, index: &[u64]) -> Option<u64> {
        if index.len() != self.shape.len() || index.iter().zip(&self.shape).any(|(i, n)| i >= n) {
            return None;
        }
        let (mut tiles, mut within, mut tile_elements) = (0, 0, 1);
        for (axis, (&at, &size)) in index.iter().zip(&self.shape).enumerate() {
            let tile = self.tile_size(axis);
            tiles = tiles * (size / tile) + at / tile;
            within = within * tile + at % tile;
            tile_elements *= tile;
        }
        let bit = (tiles * tile_elements + within) * u64::from(self.element_bits);
        let byte = Swizzle::from_span(self.swizzle)?.apply(u32::try_from(bit / 8).ok()?, 0);
        Some(8 * u64::from(byte) + bit % 8)
    }

    /// The first element that has bits in the byte, unless there is none or the layout is unsound.
    #[doc(hidden)]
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
            dtype: None,
        };
        // Row 11, column 77 is in tile 3, at row 3, chunk 1 and byte 10. The chunk moves to 1 ^ 3.
        assert_eq!(layout.index_at(3 * 1024 + 3 * 128 + 2 * 16 + 10), Some(vec![11, 77]));
        assert_eq!(layout.bit_of(&[11, 77]), Some(8 * (3 * 1024 + 3 * 128 + 2 * 16 + 10)));
        assert_eq!((layout.index_at(4 * 1024), layout.bit_of(&[16, 0])), (None, None));
        assert!(layout.fits(4096) && !layout.fits(4095));
        assert_eq!(ElementLayout { tile: vec![0, 64], ..layout }.index_at(0), None);
    }
}
