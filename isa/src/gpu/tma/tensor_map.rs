//! Tensor maps, and what the driver accepts: `cuTensorMapEncodeTiled` as measured on an H100, and
//! `cuTensorMapEncodeIm2col` as documented.

use crate::gpu::Swizzle;

pub const MAX_RANK: usize = 5;
/// Along one dimension, in elements.
pub const MAX_BOX_SIZE: u64 = 256;
const MAX_PIXELS: u64 = 1024;

/// `CUtensorMapDataType`
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TmaType {
    U8,
    U16,
    U32,
    S32,
    U64,
    S64,
    F16,
    F32,
    F64,
    Bf16,
    F32Ftz,
    Tf32,
    Tf32Ftz,
}

impl TmaType {
    /// In the order of the driver's enumeration.
    pub const ALL: [TmaType; 13] = {
        use TmaType::*;
        [U8, U16, U32, S32, U64, S64, F16, F32, F64, Bf16, F32Ftz, Tf32, Tf32Ftz]
    };

    pub const fn bytes(self) -> u32 {
        match self {
            TmaType::U8 => 1,
            TmaType::U16 | TmaType::F16 | TmaType::Bf16 => 2,
            TmaType::U64 | TmaType::S64 | TmaType::F64 => 8,
            _ => 4,
        }
    }

    pub const fn is_float(self) -> bool {
        self as u8 >= TmaType::F16 as u8
    }
}

/// `CUtensorMapInterleave`
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Interleave {
    None,
    Bytes16,
    Bytes32,
}

impl Interleave {
    const ALL: [Interleave; 3] = [Interleave::None, Interleave::Bytes16, Interleave::Bytes32];
}

/// What an im2col map has in place of a box's outer sizes. Its rows are pixels, and `box_sizes[0]`
/// counts their channels. The spatial dimensions are those between the first and the last.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Im2col {
    pub pixels: u64,
    /// Where the walk along each spatial dimension starts.
    pub lower: [i16; MAX_RANK - 2],
    /// Where it ends, counted from the dimension's size.
    pub upper: [i16; MAX_RANK - 2],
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
    pub swizzle: Swizzle,
    /// Whether a load fills what is out of bounds with NaN rather than zero.
    pub fills_nan: bool,
    pub interleave: Interleave,
    pub im2col: Option<Im2col>,
}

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
    #[error("a row of a tensor map's box must be a multiple of 16 bytes, but it has {0}")]
    RowAlignment(u64),
    #[error(
        "a row of a tensor map's box has {bytes} bytes, which is more than its swizzle of {span}"
    )]
    RowBeyondSwizzle { bytes: u64, span: u32 },
    #[error("a tensor map's box has {0} bytes, which is more than the {MAX_BOX_BYTES} allowed")]
    BoxBytes(u64),
    #[error("only a tensor map of floats can fill with NaN")]
    NanFill,
    #[error("the bytes are not a tensor map")]
    NotATensorMap,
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
    Size(usize),
    BoxSize(usize),
    ElementStride(usize),
    Stride(usize),
}

impl Field {
    /// Its first byte in [`TensorMap::encode`], and its length. Enumerations are the driver's.
    pub const fn place(self) -> (usize, u8) {
        match self {
            Field::Address => (8, 8),
            Field::Type => (16, 1),
            Field::Rank => (17, 1),
            Field::Swizzle => (18, 1),
            Field::Fill => (19, 1),
            Field::Interleave => (20, 1),
            Field::Size(d) => (8 * (3 + d), 5),
            Field::BoxSize(d) => (8 * (3 + d) + 5, 2),
            Field::ElementStride(d) => (8 * (3 + d) + 7, 1),
            Field::Stride(d) => (8 * (3 + MAX_RANK + d), 8),
        }
    }
}

const MAX_BOX_BYTES: u64 = 228 << 10;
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
            swizzle: Swizzle::None,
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
            swizzle: pick("swizzles", &Swizzle::ALL, swizzle)?,
            fills_nan: pick("fill modes", &[false, true], fill)?,
            ..self
        })
    }

    /// Of the address and the strides.
    fn alignment(&self) -> u64 {
        if self.interleave == Interleave::Bytes32 { 32 } else { 16 }
    }

    pub fn row_bytes(&self) -> u64 {
        self.box_sizes[0] * u64::from(self.dtype.bytes())
    }

    /// How many indices of an outer dimension a copy visits.
    pub fn steps(&self, dimension: usize) -> u64 {
        self.box_sizes[dimension].div_ceil(self.element_strides[dimension])
    }

    pub fn rows(&self) -> u64 {
        match self.im2col {
            Some(im2col) => im2col.pixels,
            None => (1..self.rank).map(|dimension| self.steps(dimension)).product(),
        }
    }

    /// The distance between rows in shared memory. A narrow row still takes up a whole swizzle.
    pub fn pitch(&self) -> u64 {
        self.row_bytes().max(self.swizzle.span().into())
    }

    pub fn check(&self) -> Result<(), TensorMapError> {
        if !(1..=MAX_RANK).contains(&self.rank) {
            return Err(TensorMapError::Rank(self.rank));
        }
        let interleaved = self.interleave != Interleave::None;
        if (interleaved || self.im2col.is_some()) && self.rank < 3 {
            return Err(TensorMapError::SpatialRank(self.rank));
        }
        let (address, alignment) = (self.address, self.alignment());
        if !address.is_multiple_of(alignment) || address >> 57 != 0 {
            return Err(TensorMapError::Address { address, alignment });
        }
        if self.fills_nan && !self.dtype.is_float() {
            return Err(TensorMapError::NanFill);
        }
        (0..self.rank).try_for_each(|dimension| self.check_dimension(dimension))?;
        let (bytes, span) = (self.row_bytes(), self.swizzle.span());
        if bytes % 16 != 0 {
            return Err(TensorMapError::RowAlignment(bytes));
        }
        if !interleaved && self.swizzle != Swizzle::None && bytes > span.into() {
            return Err(TensorMapError::RowBeyondSwizzle { bytes, span });
        }
        if let Some(im2col) = self.im2col {
            return self.check_im2col(im2col);
        }
        // The driver rounds these quotients down, although a copy rounds them up.
        let elements: u64 =
            (0..self.rank).map(|d| self.box_sizes[d] / self.element_strides[d]).product();
        match elements * u64::from(self.dtype.bytes()) {
            ..=MAX_BOX_BYTES => Ok(()),
            bytes => Err(TensorMapError::BoxBytes(bytes)),
        }
    }

    fn check_im2col(&self, Im2col { pixels, lower, upper }: Im2col) -> Result<(), TensorMapError> {
        if !(1..=MAX_PIXELS).contains(&pixels) {
            let (what, limit) = ("pixel count", MAX_PIXELS);
            return Err(TensorMapError::Range { what, dimension: 1, value: pixels, limit });
        }
        let bits = 16 / (self.rank - 2);
        let allowed = -(1 << (bits - 1))..1 << (bits - 1);
        for dimension in 1..self.rank - 1 {
            let [lower, upper] = [lower, upper].map(|corner| i64::from(corner[dimension - 1]));
            let end = self.sizes[dimension] as i64 + upper;
            if !allowed.contains(&lower) || !allowed.contains(&upper) || end <= lower {
                return Err(TensorMapError::Corners { dimension, bits });
            }
        }
        Ok(())
    }

    fn check_dimension(&self, dimension: usize) -> Result<(), TensorMapError> {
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
        let (bytes, alignment) = (self.strides[dimension], self.alignment());
        if dimension > 0 && (!bytes.is_multiple_of(alignment) || bytes >> 40 != 0) {
            return Err(TensorMapError::Stride { dimension, bytes, alignment });
        }
        Ok(())
    }

    pub fn encode(&self) -> Result<[u8; Self::BYTES], TensorMapError> {
        self.check()?;
        let flags = [
            self.dtype as u8,
            self.rank as u8,
            self.swizzle as u8,
            self.fills_nan.into(),
            self.interleave as u8,
            0,
            0,
            0,
        ];
        let mut words = [0; Self::BYTES / 8];
        words[..3].copy_from_slice(&[Self::MAGIC, self.address, u64::from_le_bytes(flags)]);
        for d in 0..self.rank {
            words[3 + d] =
                self.sizes[d] | (self.box_sizes[d] << 40) | (self.element_strides[d] << 56);
            words[3 + MAX_RANK + d] = self.strides[d];
        }
        if let Some(Im2col { pixels, lower, upper }) = self.im2col {
            let pack = |corner: [i16; 3]| {
                corner.iter().rfold(0, |word, &value| (word << 16) | u64::from(value as u16))
            };
            words[IM2COL_WORD..].copy_from_slice(&[pixels, pack(lower), pack(upper)]);
        }
        Ok(std::array::from_fn(|at| words[at / 8].to_le_bytes()[at % 8]))
    }

    pub fn decode(bytes: &[u8; Self::BYTES]) -> Result<TensorMap, TensorMapError> {
        let word = |index: usize| u64::from_le_bytes(bytes.as_chunks().0[index]);
        if word(0) != Self::MAGIC {
            return Err(TensorMapError::NotATensorMap);
        }
        let [dtype, rank, swizzle, fill, interleave, ..] = word(2).to_le_bytes().map(u32::from);
        let corner = |index| std::array::from_fn(|d| (word(index) >> (16 * d)) as i16);
        let im2col = (word(IM2COL_WORD) != 0).then(|| Im2col {
            pixels: word(IM2COL_WORD),
            lower: corner(IM2COL_WORD + 1),
            upper: corner(IM2COL_WORD + 2),
        });
        let map = TensorMap {
            sizes: std::array::from_fn(|d| word(3 + d) & ((1 << 40) - 1)),
            strides: std::array::from_fn(|d| word(3 + MAX_RANK + d)),
            box_sizes: std::array::from_fn(|d| (word(3 + d) >> 40) & 0xffff),
            element_strides: std::array::from_fn(|d| word(3 + d) >> 56),
            im2col,
            // The chip keeps one less than the rank, so a field that was left zero means rank 1.
            ..TensorMap::new(TmaType::U8, rank.max(1) as usize, word(1))
        }
        .with_enumerations([dtype, interleave, swizzle, 0, fill])?;
        map.check().map(|()| map)
    }
}
