//! Tiled tensor maps, and what the driver's `cuTensorMapEncodeTiled` accepts on an H100.

use crate::gpu::Swizzle;

pub const MAX_RANK: usize = 5;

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
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum TensorMapError {
    #[error("a tensor map's rank must be 1 to 5, but it is {0}")]
    Rank(usize),
    #[error("a tensor map's address must be a multiple of 16 below 2^57, but it is {0:#x}")]
    Address(u64),
    #[error(
        "a tensor map's {what} must be 1 to {limit}, but it is {value} in dimension {dimension}"
    )]
    Range { what: &'static str, dimension: usize, value: u64, limit: u64 },
    #[error(
        "a tensor map's strides must be multiples of 16 bytes below 2^40, but that of dimension {dimension} is {bytes}"
    )]
    Stride { dimension: usize, bytes: u64 },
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

const MAX_BOX_BYTES: u64 = 228 << 10;
/// The chip's encoding is opaque. Ours starts with this word.
const MAGIC: u64 = u64::from_le_bytes(*b"tensrmap");

impl TensorMap {
    /// The size of a `CUtensorMap`.
    pub const BYTES: usize = 128;
    pub const ALIGNMENT: u64 = 64;

    pub fn row_bytes(&self) -> u64 {
        self.box_sizes[0] * u64::from(self.dtype.bytes())
    }

    /// How many indices of an outer dimension a copy visits.
    pub fn steps(&self, dimension: usize) -> u64 {
        self.box_sizes[dimension].div_ceil(self.element_strides[dimension])
    }

    pub fn rows(&self) -> u64 {
        (1..self.rank).map(|dimension| self.steps(dimension)).product()
    }

    /// The distance between rows in shared memory. A narrow row still takes up a whole swizzle.
    pub fn pitch(&self) -> u64 {
        self.row_bytes().max(self.swizzle.span().into())
    }

    pub fn check(&self) -> Result<(), TensorMapError> {
        if !(1..=MAX_RANK).contains(&self.rank) {
            return Err(TensorMapError::Rank(self.rank));
        }
        if !self.address.is_multiple_of(16) || self.address >> 57 != 0 {
            return Err(TensorMapError::Address(self.address));
        }
        if self.fills_nan && !self.dtype.is_float() {
            return Err(TensorMapError::NanFill);
        }
        (0..self.rank).try_for_each(|dimension| self.check_dimension(dimension))?;
        let (bytes, span) = (self.row_bytes(), self.swizzle.span());
        if bytes % 16 != 0 {
            return Err(TensorMapError::RowAlignment(bytes));
        }
        if self.swizzle != Swizzle::None && bytes > span.into() {
            return Err(TensorMapError::RowBeyondSwizzle { bytes, span });
        }
        // The driver rounds these quotients down, although a copy rounds them up.
        let elements: u64 =
            (0..self.rank).map(|d| self.box_sizes[d] / self.element_strides[d]).product();
        match elements * u64::from(self.dtype.bytes()) {
            ..=MAX_BOX_BYTES => Ok(()),
            bytes => Err(TensorMapError::BoxBytes(bytes)),
        }
    }

    fn check_dimension(&self, dimension: usize) -> Result<(), TensorMapError> {
        for (what, values, limit) in [
            ("size", &self.sizes, 1 << 32),
            ("box size", &self.box_sizes, 256),
            ("element stride", &self.element_strides, 8),
        ] {
            let value = values[dimension];
            if !(1..=limit).contains(&value) {
                return Err(TensorMapError::Range { what, dimension, value, limit });
            }
        }
        let bytes = self.strides[dimension];
        if dimension > 0 && (!bytes.is_multiple_of(16) || bytes >> 40 != 0) {
            return Err(TensorMapError::Stride { dimension, bytes });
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
            0,
            0,
            0,
            0,
        ];
        let mut words = [0; Self::BYTES / 8];
        words[..3].copy_from_slice(&[MAGIC, self.address, u64::from_le_bytes(flags)]);
        for d in 0..self.rank {
            words[3 + d] =
                self.sizes[d] | (self.box_sizes[d] << 40) | (self.element_strides[d] << 56);
            words[3 + MAX_RANK + d] = self.strides[d];
        }
        Ok(std::array::from_fn(|at| words[at / 8].to_le_bytes()[at % 8]))
    }

    pub fn decode(bytes: &[u8; Self::BYTES]) -> Result<TensorMap, TensorMapError> {
        let word = |index: usize| u64::from_le_bytes(bytes.as_chunks().0[index]);
        let [dtype, rank, swizzle, fills_nan, ..] = word(2).to_le_bytes().map(usize::from);
        let (MAGIC, Some(&dtype), Some(&swizzle)) =
            (word(0), TmaType::ALL.get(dtype), Swizzle::ALL.get(swizzle))
        else {
            return Err(TensorMapError::NotATensorMap);
        };
        let map = TensorMap {
            dtype,
            rank,
            address: word(1),
            sizes: std::array::from_fn(|d| word(3 + d) & ((1 << 40) - 1)),
            strides: std::array::from_fn(|d| word(3 + MAX_RANK + d)),
            box_sizes: std::array::from_fn(|d| (word(3 + d) >> 40) & 0xffff),
            element_strides: std::array::from_fn(|d| word(3 + d) >> 56),
            swizzle,
            fills_nan: fills_nan != 0,
        };
        map.check().map(|()| map)
    }
}
