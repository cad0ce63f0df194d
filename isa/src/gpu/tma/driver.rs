//! Which tensor maps the driver accepts: `cuTensorMapEncodeTiled` as measured on an H100, and the
//! im2col encoders and what Blackwell adds as documented.

use super::{Im2col, Interleave, MAX_RANK, TensorMap, TmaType};
use crate::feature::{Feature, Features};
use crate::gpu::{Swizzle, TmaSwizzle};

/// Along one dimension, in elements.
pub const MAX_BOX_SIZE: u64 = 256;
const MAX_PIXELS: u64 = 1024;
const MAX_BOX_BYTES: u64 = 228 << 10;
/// The elements of a padded type that a row has, and that sizes and coordinates are multiples of.
pub(super) const PADDED_ROW: u64 = 128;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum TensorMapError {
    #[error("a tensor map's rank must be 1 to 5, but it is {0}")]
    Rank(usize),
    #[error(
        "a tensor map's address must be a multiple of {alignment} below 2^57, but it is {address:#x}"
    )]
    Address { address: u64, alignment: u64 },
    #[error("an interleaved or im2col tensor map must have rank 3 to 5, but it has {0}")]
    SpatialRank(usize),
    #[error("{value} is not one of a tensor map's {what}")]
    Enumeration { what: &'static str, value: u32 },
    #[error("no swizzle has the mode {mode} and the atomicity {atomicity}")]
    SwizzleFields { mode: u8, atomicity: u8 },
    #[error("a tensor map with {what} needs {}", feature.introduced_in().0)]
    Lacks { what: &'static str, feature: Feature },
    #[error(
        "an im2col map's corners must fit {bits} bits and enclose a pixel, but those of dimension {dimension} do not"
    )]
    Corners { dimension: usize, bits: usize },
    #[error(
        "a tensor map's {what} must be 1 to {limit}, but it is {value} in dimension {dimension}"
    )]
    Range { what: &'static str, dimension: usize, value: u64, limit: u64 },
    #[error(
        "a tensor map's strides must be multiples of {alignment} bytes below 2^40, but that of dimension {dimension} is {bytes}"
    )]
    Stride { dimension: usize, bytes: u64, alignment: u64 },
    #[error("a row of a tensor map's box must be a multiple of 16 bytes, but it has {}", *bits as f64 / 8.0)]
    RowAlignment { bits: u64 },
    #[error(
        "a row of a tensor map's box has {bytes} bytes, which is more than its swizzle of {span}"
    )]
    RowBeyondSwizzle { bytes: u64, span: u32 },
    #[error("a tensor map's box has {0} bytes, which is more than the {MAX_BOX_BYTES} allowed")]
    BoxBytes(u64),
    #[error(
        "the innermost size of a tensor map of {bits}-bit elements must be a multiple of {multiple}, but it is {size}"
    )]
    NarrowSize { bits: u64, multiple: u64, size: u64 },
    #[error("a row of a box of padded elements must have {PADDED_ROW} of them, but it has {0}")]
    PaddedRow(u64),
    #[error("a tensor map with {what} cannot have {swizzle}")]
    Swizzle { what: &'static str, swizzle: TmaSwizzle },
    #[error("a tensor map with {0} cannot be interleaved")]
    Interleaved(&'static str),
    #[error("only a tensor map of floats can fill with NaN")]
    NanFill,
    #[error("the bytes are not a tensor map")]
    NotATensorMap,
}

const WIDE: &str = "a wide im2col box";

impl TensorMap {
    pub fn check(&self, features: Features) -> Result<(), TensorMapError> {
        self.check_with(features, PADDED_ROW)
    }

    /// Padded elements go in multiples of `group`, which is 128, or 64 where a chip relaxes that.
    pub(super) fn check_with(&self, features: Features, group: u64) -> Result<(), TensorMapError> {
        if !(1..=MAX_RANK).contains(&self.rank) {
            return Err(TensorMapError::Rank(self.rank));
        }
        if let Some((what, feature)) = self.requires().filter(|it| !features.has(it.1)) {
            return Err(TensorMapError::Lacks { what, feature });
        }
        let interleaved = self.is_interleaved();
        if (interleaved || self.im2col.is_some()) && self.rank < 3 {
            return Err(TensorMapError::SpatialRank(self.rank));
        }
        let is_strict = self.dtype.is_padded() && group == PADDED_ROW;
        let alignment = if is_strict || self.interleave == Interleave::Bytes32 { 32 } else { 16 };
        let address = self.address;
        if !address.is_multiple_of(alignment) || address >> 57 != 0 {
            return Err(TensorMapError::Address { address, alignment });
        }
        if self.fills_nan && !self.dtype.is_float() {
            return Err(TensorMapError::NanFill);
        }
        (0..self.rank).try_for_each(|dimension| self.check_dimension(dimension, alignment))?;
        if self.dtype.bits() < 8 {
            self.check_narrow(group)?;
        }
        let (bits, span) = (self.box_sizes[0] * self.dtype.shared_bits(), self.swizzle.span());
        // The documents exempt an interleaved map, but an H100's driver does not.
        if bits % 128 != 0 && !(interleaved && features.has(Feature::TmaSubBytes)) {
            return Err(TensorMapError::RowAlignment { bits });
        }
        if !interleaved && self.swizzle != TmaSwizzle::NONE && bits / 8 > span.into() {
            return Err(TensorMapError::RowBeyondSwizzle { bytes: bits / 8, span });
        }
        if interleaved && self.swizzle == TmaSwizzle::Bytes96 {
            return Err(TensorMapError::Interleaved("the 96-byte swizzle"));
        }
        if let Some(im2col) = self.im2col {
            return self.check_im2col(im2col);
        }
        // The driver rounds these quotients down, although a copy rounds them up.
        let elements: u64 =
            (0..self.rank).map(|d| self.box_sizes[d] / self.element_strides[d]).product();
        match elements * self.dtype.shared_bits() / 8 {
            ..=MAX_BOX_BYTES => Ok(()),
            bytes => Err(TensorMapError::BoxBytes(bytes)),
        }
    }

    /// The latest of what it has that Hopper lacks.
    fn requires(&self) -> Option<(&'static str, Feature)> {
        Some(if self.swizzle == TmaSwizzle::Bytes96 {
            ("the 96-byte swizzle", Feature::TmaRows96)
        } else if self.swizzle.atom() > 16 {
            ("swizzle atoms of more than 16 bytes", Feature::TmaSubBytes)
        } else if self.dtype.bits() < 8 {
            ("4-bit or 6-bit elements", Feature::TmaSubBytes)
        } else {
            self.im2col.filter(|it| it.is_wide).map(|_| (WIDE, Feature::TmaSubBytes))?
        })
    }

    fn check_narrow(&self, group: u64) -> Result<(), TensorMapError> {
        let (bits, size, swizzle) = (self.dtype.bits(), self.sizes[0], self.swizzle);
        let multiple = if self.dtype.is_padded() { group } else { 2 };
        if size % multiple != 0 {
            return Err(TensorMapError::NarrowSize { bits, multiple, size });
        }
        let takes_swizzle = match swizzle {
            TmaSwizzle::Chunks(Swizzle::None | Swizzle::Bytes128) | TmaSwizzle::Atoms32 => true,
            TmaSwizzle::Atoms64 => self.dtype == TmaType::Padded6,
            TmaSwizzle::Chunks(Swizzle::Bytes64) => group < PADDED_ROW,
            _ => false,
        };
        if !self.dtype.is_padded() {
            Ok(())
        } else if ![group, PADDED_ROW].contains(&self.box_sizes[0]) {
            Err(TensorMapError::PaddedRow(self.box_sizes[0]))
        } else if !takes_swizzle {
            let what = if bits == 4 { "padded 4-bit elements" } else { "6-bit elements" };
            Err(TensorMapError::Swizzle { what, swizzle })
        } else if bits == 6 && self.is_interleaved() {
            Err(TensorMapError::Interleaved("6-bit elements"))
        } else {
            Ok(())
        }
    }

    fn check_im2col(&self, im2col: Im2col) -> Result<(), TensorMapError> {
        let Im2col { pixels, lower, upper, is_wide } = im2col;
        if !(1..=MAX_PIXELS).contains(&pixels) {
            let (what, limit) = ("pixel count", MAX_PIXELS);
            return Err(TensorMapError::Range { what, dimension: 1, value: pixels, limit });
        }
        if is_wide && self.is_interleaved() {
            return Err(TensorMapError::Interleaved(WIDE));
        }
        let swizzle = self.swizzle;
        if is_wide
            && (swizzle.span() < 64
                || matches!(swizzle, TmaSwizzle::Atoms32Flipped | TmaSwizzle::Atoms64))
        {
            return Err(TensorMapError::Swizzle { what: WIDE, swizzle });
        }
        let bits = 16 / self.spatial().len();
        let allowed = -(1 << (bits - 1))..1 << (bits - 1);
        for (index, dimension) in self.spatial().enumerate() {
            let [lower, upper] = [lower, upper].map(|corner| i64::from(corner[index]));
            let end = self.sizes[dimension] as i64 + upper;
            if !allowed.contains(&lower) || !allowed.contains(&upper) || end <= lower {
                return Err(TensorMapError::Corners { dimension, bits });
            }
        }
        Ok(())
    }

    fn check_dimension(&self, dimension: usize, alignment: u64) -> Result<(), TensorMapError> {
        for (what, values, limit) in [
            ("size", &self.sizes, 1 << 32),
            ("box size", &self.box_sizes, MAX_BOX_SIZE),
            ("element stride", &self.element_strides, 8),
        ] {
            let value = values[dimension];
            if !(1..=limit).contains(&value) {
                return Err(TensorMapError::Range { what, dimension, value, limit });
            }
        }
        let bytes = self.strides[dimension];
        if dimension > 0 && (!bytes.is_multiple_of(alignment) || bytes >> 40 != 0) {
            return Err(TensorMapError::Stride { dimension, bytes, alignment });
        }
        Ok(())
    }
}
