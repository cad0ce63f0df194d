//! A tensor map among the parameters of a PTX call.

use serde::{Deserialize, Serialize};
use tilesim_isa::feature::Features;
use tilesim_isa::gpu::tma::{Description, DescriptionError, Field, TensorMap, TmaType};
use tilesim_isa::number::{Dtype, Float};

use super::Pointer;

/// A `CUtensorMap`, passed by value. Its lists have the outermost dimension first.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct TensorMapParam {
    /// Where the tensor starts.
    pub base: Pointer,
    /// The elements that one copy moves along each dimension, or for im2col its pixels and their
    /// channels. In JSON it is `box`.
    #[serde(rename = "box")]
    pub box_shape: Vec<u64>,
    /// By default, that of `base`. The last size counts elements of 4 or 6 bits one by one, and
    /// the slices of an interleaved tensor.
    #[serde(default)]
    pub shape: Option<Vec<u64>>,
    /// In bytes, for all but the last dimension. By default the tensor is dense.
    #[serde(default)]
    pub strides: Option<Vec<u64>>,
    /// In bytes. Both 0 and 16 are none.
    #[serde(default)]
    pub swizzle: u64,
    /// Whether a load fills what lies outside the tensor with NaN, in place of zeros.
    #[serde(default)]
    pub fill_nan: bool,
    /// A `CUtensorMapDataType`. By default it follows from the type of `base`.
    #[serde(default)]
    pub element_type: Option<u32>,
    /// The bytes that the swizzle keeps together: 16 by default, or with 128 also 32 or 64.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub swizzle_atom: Option<u64>,
    /// Whether the halves of each 16 bytes change places on odd lines. It needs atoms of 32 bytes.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub swizzle_flip: bool,
    /// The step along each dimension. By default all are 1.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub element_strides: Option<Vec<u64>>,
    /// The bytes of a slice of channels in an interleaved tensor: 16 or 32.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub interleave: Option<u64>,
    /// Makes it an im2col map, whose walk starts here along each spatial dimension.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub lower_corner: Option<Vec<i16>>,
    /// Makes it an im2col map, whose walk ends here, counted from each spatial dimension's size.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub upper_corner: Option<Vec<i16>>,
    /// Makes it an im2col map that walks along W alone, for `.im2col::w` and `.im2col::w::128`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub wide: bool,
}

impl TensorMapParam {
    /// A map of all of `base`: dense, unswizzled, and filled with zeros beyond its edges.
    ///
    /// ```
    /// use tilesim_frontend::{Param, Pointer, PtxCall, TensorMapParam};
    ///
    /// // Boxes of 64 x 64 from a matrix of 256 x 512. A box's row is one swizzle wide.
    /// let matrix = Pointer::new("x", "bfloat16".parse()?, &[256, 512]);
    /// let mut map = TensorMapParam::new(matrix, &[64, 64]);
    /// map.swizzle = 128;
    ///
    /// let call = PtxCall::new("scale", &[8, 4], &[128], vec![Param::TensorMap(map)]);
    /// assert!(matches!(&call.params[0], Param::TensorMap(map) if map.base.buffer == "x"));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn new(base: Pointer, box_shape: &[u64]) -> TensorMapParam {
        let box_shape = box_shape.to_vec();
        TensorMapParam {
            base,
            box_shape,
            shape: None,
            strides: None,
            swizzle: 0,
            fill_nan: false,
            element_type: None,
            swizzle_atom: None,
            swizzle_flip: false,
            element_strides: None,
            interleave: None,
            lower_corner: None,
            upper_corner: None,
            wide: false,
        }
    }

    pub(crate) fn encode(
        &self,
        address: u64,
        features: Features,
    ) -> Result<[u8; TensorMap::BYTES], DescriptionError> {
        let shape = self.shape.clone().unwrap_or_else(|| self.whole_shape());
        let map = self.description(&shape).map(address)?;
        let mut bytes = map.in_aligned_buffer(self.base.offset).encode(features)?;
        bytes[Field::Address.place().0..][..8].copy_from_slice(&address.to_le_bytes());
        Ok(bytes)
    }

    pub(crate) fn encoder(&self) -> &'static str {
        self.description(&[]).encoder()
    }

    /// That of `base`, with the last size in slices or in elements narrower than a byte, if any.
    fn whole_shape(&self) -> Vec<u64> {
        let dtype = self.element_type.and_then(|number| TmaType::ALL.get(number as usize));
        let slice = self.interleave.filter(|&bytes| bytes != 0).map(|it| it.saturating_mul(8));
        let unit = slice.or(dtype.map(|it| it.bits()).filter(|&bits| bits < 8));
        let mut shape = self.base.shape.clone();
        if let (Some(bits), Some(last)) = (unit, shape.last_mut()) {
            *last = last.saturating_mul(self.base.dtype.bits().into()) / bits;
        }
        shape
    }

    fn description<'a>(&'a self, shape: &'a [u64]) -> Description<'a> {
        let dtype = match self.base.dtype {
            Dtype::Float(Float::F16) => TmaType::F16,
            Dtype::Float(Float::Bf16) => TmaType::Bf16,
            Dtype::Float(Float::F32) => TmaType::F32,
            Dtype::Float(Float::F64) => TmaType::F64,
            Dtype::Int(32) => TmaType::S32,
            Dtype::Int(64) => TmaType::S64,
            Dtype::Uint(32) => TmaType::U32,
            Dtype::Uint(64) => TmaType::U64,
            other if other.bits() == 16 => TmaType::U16,
            _ => TmaType::U8,
        };
        Description {
            element_type: self.element_type.unwrap_or(dtype as u32),
            shape,
            strides: self.strides.as_deref(),
            box_shape: &self.box_shape,
            element_strides: self.element_strides.as_deref(),
            swizzle: self.swizzle,
            swizzle_atom: self.swizzle_atom,
            swizzle_flip: self.swizzle_flip,
            interleave: self.interleave.unwrap_or(0),
            fill_nan: self.fill_nan,
            lower_corner: self.lower_corner.as_deref(),
            upper_corner: self.upper_corner.as_deref(),
            wide: self.wide,
        }
    }
}
