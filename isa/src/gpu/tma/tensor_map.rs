//! Tensor maps: their fields, the geometry of their boxes, and their bytes.

use std::ops::Range;

use super::{TensorMapError, TmaType};
use crate::feature::Features;
use crate::gpu::TmaSwizzle;

pub const MAX_RANK: usize = 5;

/// `CUtensorMapInterleave`. The dimensions of an interleaved tensor are W, H and D as far as it has
/// them, the slice of channels, and N. The first counts slices of so many bytes, not elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Interleave {
    None,
    Bytes16,
    Bytes32,
}

impl Interleave {
    pub const ALL: [Interleave; 3] = [Interleave::None, Interleave::Bytes16, Interleave::Bytes32];

    pub const fn bytes(self) -> u64 {
        16 * self as u64
    }
}

/// What an im2col map has in place of a box's outer sizes. Its rows are pixels, and `box_sizes[0]`
/// counts their channels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Im2col {
    pub pixels: u64,
    /// Where the walk along each spatial dimension starts.
    pub lower: [i16; MAX_RANK - 2],
    /// Where it ends, counted from the dimension's size.
    pub upper: [i16; MAX_RANK - 2],
    /// Whether it is of `cuTensorMapEncodeIm2colWide`, and so walks along W alone (5.5.5).
    pub is_wide: bool,
}

/// Lists put the innermost dimension first, and only their first `rank` entries count.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TensorMap {
    pub dtype: TmaType,
    pub rank: usize,
    pub address: u64,
    pub sizes: [u64; MAX_RANK],
    /// In bytes. The first is not used: the innermost dimension is contiguous.
    pub strides: [u64; MAX_RANK],
    pub box_sizes: [u64; MAX_RANK],
    pub element_strides: [u64; MAX_RANK],
    pub swizzle: TmaSwizzle,
    /// Whether a load fills what is out of bounds with NaN rather than zero.
    pub fills_nan: bool,
    pub interleave: Interleave,
    pub im2col: Option<Im2col>,
}

/// A part of a map that `tensormap.replace` sets (9.7.9.26). Some have a dimension.
#[derive(Clone, Copy)]
pub enum Field {
    Address,
    Type,
    Rank,
    Swizzle,
    Fill,
    Interleave,
    Atomicity,
    Size(usize),
    BoxSize(usize),
    ElementStride(usize),
    Stride(usize),
}

impl Field {
    /// Its first byte in [`TensorMap::encode`], and its length. Types have the driver's numbers.
    pub const fn place(self) -> (usize, u8) {
        match self {
            Field::Address => (8, 8),
            Field::Type => (16, 1),
            Field::Rank => (17, 1),
            Field::Swizzle => (18, 1),
            Field::Fill => (19, 1),
            Field::Interleave => (20, 1),
            Field::Atomicity => (21, 1),
            Field::Size(d) => (8 * (3 + d), 5),
            Field::BoxSize(d) => (8 * (3 + d) + 5, 2),
            Field::ElementStride(d) => (8 * (3 + d) + 7, 1),
            Field::Stride(d) => (8 * (3 + MAX_RANK + d), 8),
        }
    }
}

/// After three words of header, and two for each dimension.
const IM2COL_WORD: usize = 3 + 2 * MAX_RANK;

impl TensorMap {
    /// The size of a `CUtensorMap`.
    pub const BYTES: usize = 128;
    pub const ALIGNMENT: u64 = 64;
    /// The chip's encoding is opaque. Ours starts with this word.
    pub const MAGIC: u64 = u64::from_le_bytes(*b"tensrmap");

    /// A tiled map with sizes of 1, and no swizzle.
    pub fn new(dtype: TmaType, rank: usize, address: u64) -> TensorMap {
        TensorMap {
            dtype,
            rank,
            address,
            sizes: [1; MAX_RANK],
            strides: [0; MAX_RANK],
            box_sizes: [1; MAX_RANK],
            element_strides: [1; MAX_RANK],
            swizzle: TmaSwizzle::NONE,
            fills_nan: false,
            interleave: Interleave::None,
            im2col: None,
        }
    }

    /// Sets the driver's five enumerations from their raw values, in the order of its arguments.
    /// The L2 promotion changes nothing that a program can see.
    pub fn with_enumerations(
        self,
        [dtype, interleave, swizzle, l2_promotion, fill]: [u32; 5],
    ) -> Result<TensorMap, TensorMapError> {
        fn pick<T: Copy>(what: &'static str, all: &[T], value: u32) -> Result<T, TensorMapError> {
            all.get(value as usize).copied().ok_or(TensorMapError::Enumeration { what, value })
        }
        pick("L2 promotions", &[0, 64, 128, 256], l2_promotion)?;
        Ok(TensorMap {
            dtype: pick("element types", &TmaType::ALL, dtype)?,
            interleave: pick("interleaves", &Interleave::ALL, interleave)?,
            swizzle: pick("swizzles", &TmaSwizzle::ALL[..7], swizzle)?,
            fills_nan: pick("fill modes", &[false, true], fill)?,
            ..self
        })
    }

    /// The map as its rules see it, if it starts at `offset` of its buffer. A GPU aligns each buffer
    /// to more than a map needs, but a host only to 16 bytes.
    pub fn in_aligned_buffer(self, offset: u64) -> TensorMap {
        TensorMap { address: self.address & !16 | offset & 16, ..self }
    }

    pub fn is_interleaved(&self) -> bool {
        self.interleave != Interleave::None
    }

    /// Of what the innermost dimension counts, in global memory.
    pub fn unit_bits(&self) -> u64 {
        if self.is_interleaved() { 8 * self.interleave.bytes() } else { self.dtype.bits() }
    }

    /// The dimensions along which a copy goes from row to row. A row is contiguous in both
    /// memories: the box's innermost dimension, or one slice of an interleaved tensor.
    pub fn walked(&self) -> Range<usize> {
        usize::from(!self.is_interleaved())..self.rank
    }

    /// The dimensions that an im2col map has corners for.
    pub fn spatial(&self) -> Range<usize> {
        let first = self.walked().start;
        first..first + if self.im2col.is_some_and(|it| it.is_wide) { 1 } else { self.rank - 2 }
    }

    /// In global memory.
    pub fn row_bytes(&self) -> u64 {
        let units = if self.is_interleaved() { 1 } else { self.box_sizes[0] };
        units * self.unit_bits() / 8
    }

    pub fn shared_row_bytes(&self) -> u64 {
        if self.dtype.is_padded() { self.box_sizes[0] } else { self.row_bytes() }
    }

    /// How far a tiled box reaches along a dimension. It has only one slice of channels.
    pub fn extent(&self, dimension: usize) -> u64 {
        let is_of_slices = self.is_interleaved() && dimension + 2 == self.rank;
        if is_of_slices { 1 } else { self.box_sizes[dimension] }
    }

    pub fn rows(&self) -> u64 {
        let steps = |d: usize| self.extent(d).div_ceil(self.element_strides[d]);
        self.im2col.map_or_else(|| self.walked().map(steps).product(), |im2col| im2col.pixels)
    }

    /// The distance between rows in shared memory. A narrow row still takes up a whole swizzle.
    pub fn pitch(&self) -> u64 {
        self.shared_row_bytes().max(self.swizzle.span().into())
    }

    /// As the driver does it, for a chip with these `features`.
    pub fn encode(&self, features: Features) -> Result<[u8; Self::BYTES], TensorMapError> {
        self.check(features)?;
        let [swizzle, atomicity] = self.swizzle.fields();
        let flags = [
            self.dtype as u8,
            self.rank as u8,
            swizzle,
            self.fills_nan.into(),
            self.interleave as u8,
            atomicity,
            self.im2col.is_some_and(|it| it.is_wide).into(),
            0,
        ];
        let mut words = [0; Self::BYTES / 8];
        words[..3].copy_from_slice(&[Self::MAGIC, self.address, u64::from_le_bytes(flags)]);
        for d in 0..self.rank {
            words[3 + d] =
                self.sizes[d] | (self.box_sizes[d] << 40) | (self.element_strides[d] << 56);
            words[3 + MAX_RANK + d] = self.strides[d];
        }
        if let Some(Im2col { pixels, lower, upper, .. }) = self.im2col {
            let pack = |corner: [i16; 3]| {
                corner.iter().rfold(0, |word, &value| (word << 16) | u64::from(value as u16))
            };
            words[IM2COL_WORD..].copy_from_slice(&[pixels, pack(lower), pack(upper)]);
        }
        Ok(std::array::from_fn(|at| words[at / 8].to_le_bytes()[at % 8]))
    }

    /// The fields, which a kernel may have set to anything: [`Request::check`](super::Request::check)
    /// holds them to the rules.
    pub fn decode(bytes: &[u8; Self::BYTES]) -> Result<TensorMap, TensorMapError> {
        let word = |index: usize| u64::from_le_bytes(bytes.as_chunks().0[index]);
        if word(0) != Self::MAGIC {
            return Err(TensorMapError::NotATensorMap);
        }
        let [dtype, rank, mode, fill, interleave, atomicity, wide, _] = word(2).to_le_bytes();
        let corner = |index| std::array::from_fn(|d| (word(index) >> (16 * d)) as i16);
        let im2col = (word(IM2COL_WORD) != 0).then(|| Im2col {
            pixels: word(IM2COL_WORD),
            lower: corner(IM2COL_WORD + 1),
            upper: corner(IM2COL_WORD + 2),
            is_wide: wide != 0,
        });
        let map = TensorMap {
            sizes: std::array::from_fn(|d| word(3 + d) & ((1 << 40) - 1)),
            strides: std::array::from_fn(|d| word(3 + MAX_RANK + d)),
            box_sizes: std::array::from_fn(|d| (word(3 + d) >> 40) & 0xffff),
            element_strides: std::array::from_fn(|d| word(3 + d) >> 56),
            im2col,
            // The chip keeps one less than the rank, so a field that was left zero means rank 1.
            ..TensorMap::new(TmaType::U8, rank.max(1).into(), word(1))
        }
        .with_enumerations([dtype, interleave, 0, 0, fill].map(u32::from))?;
        let swizzle = TmaSwizzle::of_fields([mode, atomicity]);
        Ok(TensorMap {
            swizzle: swizzle.ok_or(TensorMapError::SwizzleFields { mode, atomicity })?,
            ..map
        })
    }
}
