//! A tensor map as a launch or a config spells it: in bytes, and outermost dimension first.

use super::{Im2col, Interleave, MAX_RANK, TensorMap, TensorMapError, TmaType};
use crate::gpu::TmaSwizzle;

/// The fields are named as users write them.
#[derive(Clone, Copy)]
pub struct Description<'a> {
    pub element_type: u32,
    pub shape: &'a [u64],
    pub strides: Option<&'a [u64]>,
    pub box_shape: &'a [u64],
    pub element_strides: Option<&'a [u64]>,
    pub swizzle: u64,
    pub swizzle_atom: Option<u64>,
    pub swizzle_flip: bool,
    pub interleave: u64,
    pub fill_nan: bool,
    pub lower_corner: Option<&'a [i16]>,
    pub upper_corner: Option<&'a [i16]>,
    pub wide: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum DescriptionError {
    #[error(transparent)]
    Driver(#[from] TensorMapError),
    #[error("`{field}` must have {expected} entries in this tensor map, but it has {actual}")]
    Length { field: &'static str, expected: usize, actual: usize },
    #[error("a swizzle has 32, 64, 96 or 128 bytes, not {0}")]
    Swizzle(u64),
    #[error(
        "a swizzle's atom has 16 bytes, or in the 128-byte swizzle 32 or 64, and only that of 32 can flip"
    )]
    Atom,
    #[error("an interleaved tensor has slices of 16 or 32 bytes, not {0}")]
    Interleave(u64),
}

impl Description<'_> {
    pub fn is_im2col(&self) -> bool {
        self.wide || self.lower_corner.is_some() || self.upper_corner.is_some()
    }

    /// The driver's function that takes such a map.
    pub fn encoder(&self) -> &'static str {
        match (self.is_im2col(), self.wide) {
            (false, _) => "`cuTensorMapEncodeTiled`",
            (true, false) => "`cuTensorMapEncodeIm2col`",
            (true, true) => "`cuTensorMapEncodeIm2colWide`",
        }
    }

    /// It has yet to be [checked](TensorMap::check).
    pub fn map(&self, address: u64) -> Result<TensorMap, DescriptionError> {
        let rank = self.shape.len();
        if !(1..=MAX_RANK).contains(&rank) {
            return Err(TensorMapError::Rank(rank).into());
        }
        let interleave = Interleave::ALL.into_iter().find(|it| it.bytes() == self.interleave);
        let interleave = interleave.ok_or(DescriptionError::Interleave(self.interleave))?;
        let enumerations = [self.element_type, interleave as u32, 0, 0, self.fill_nan.into()];
        let mut map = TensorMap::new(TmaType::U8, rank, address).with_enumerations(enumerations)?;
        map.swizzle = self.swizzle()?;
        reverse_into(&mut map.sizes[..rank], "shape", Some(self.shape))?;
        let mut dense = map.sizes[0].saturating_mul(map.unit_bits()).div_ceil(8);
        for d in 1..rank {
            (map.strides[d], dense) = (dense, dense.saturating_mul(map.sizes[d]));
        }
        reverse_into(&mut map.strides[1..rank], "strides", self.strides)?;
        reverse_into(&mut map.element_strides[..rank], "element_strides", self.element_strides)?;
        if !self.is_im2col() {
            reverse_into(&mut map.box_sizes[..rank], "box", Some(self.box_shape))?;
            return Ok(map);
        }
        if rank < 3 {
            return Err(TensorMapError::SpatialRank(rank).into());
        }
        let (mut sizes, mut lower, mut upper) = ([0; 2], [0; MAX_RANK - 2], [0; MAX_RANK - 2]);
        let spatial = if self.wide { 1 } else { rank - 2 };
        reverse_into(&mut sizes, "box", Some(self.box_shape))?;
        reverse_into(&mut lower[..spatial], "lower_corner", self.lower_corner)?;
        reverse_into(&mut upper[..spatial], "upper_corner", self.upper_corner)?;
        map.box_sizes[0] = sizes[0];
        map.im2col = Some(Im2col { pixels: sizes[1], lower, upper, is_wide: self.wide });
        Ok(map)
    }

    fn swizzle(&self) -> Result<TmaSwizzle, DescriptionError> {
        let span = if self.swizzle == 0 { 16 } else { self.swizzle };
        TmaSwizzle::of(span, 16, false).ok_or(DescriptionError::Swizzle(span))?;
        TmaSwizzle::of(span, self.swizzle_atom.unwrap_or(16), self.swizzle_flip)
            .ok_or(DescriptionError::Atom)
    }
}

/// Without a `list`, the `defaults` stay.
fn reverse_into<T: Copy>(
    defaults: &mut [T],
    field: &'static str,
    list: Option<&[T]>,
) -> Result<(), DescriptionError> {
    match list {
        Some(list) if list.len() != defaults.len() => {
            return Err(DescriptionError::Length {
                field,
                expected: defaults.len(),
                actual: list.len(),
            });
        }
        Some(list) => defaults.iter_mut().rev().zip(list).for_each(|(own, &it)| *own = it),
        None => {}
    }
    Ok(())
}
