//! `FragmentedArray.splat(value, shape).store_untiled(ref)`: a warpgroup fills an array.

use serde::{Deserialize, Serialize};

use super::spelling::Tuple;
use super::{Check, Class, Rule};
use tilesim_isa::number::Dtype;
use tilesim_isa::target::{Chip, Target};

/// A warpgroup's store of one value to every element of an array in global memory.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SplatStore {
    /// Of the array. It must have one element, or a multiple of 128.
    pub shape: Vec<u64>,
    /// A number type whose width is a power of 2.
    pub dtype: Dtype,
}

/// A rule that a splat store breaks.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum SplatStoreError {
    /// The target, named here, is not a GPU.
    #[error("Splat stores need a GPU, but the target is {0}")]
    Target(&'static str),
    /// The array is empty, or too large to address.
    #[error("`shape` must have sizes of at least 1, and make an array of less than 2^61 bytes")]
    Shape,
    /// The type is `bool`, or its width is not a power of 2.
    #[error("Splat stores need a number type whose width is a power of 2, but got {0}")]
    Dtype(Dtype),
    /// The elements do not divide among 128 threads.
    #[error(
        "Arrays with the splat layout can only be stored when they have a single element or a multiple of 128 elements"
    )]
    Elements,
    /// The array does not divide into one store of `vector` elements for each thread.
    #[error("(WGStridedFragLayout(shape={}, vec_size={vector}), 128)", Tuple(shape))]
    #[expect(missing_docs, reason = "the message explains the fields")]
    Vectors { shape: Vec<u64>, vector: u64 },
    /// Each thread would store less than a byte.
    #[error("Vector length should be a multiple of byte size")]
    PartialByte,
}

impl SplatStore {
    /// The threads of a warpgroup.
    #[doc(hidden)]
    pub const THREADS: u64 = 128;

    /// Checks nothing; [`Check::check`] does.
    pub fn new(shape: &[u64], dtype: Dtype) -> SplatStore {
        SplatStore { shape: shape.to_vec(), dtype }
    }

    /// The elements in each of a thread's stores.
    pub fn vector_length(&self) -> u64 {
        let widest = self.widest_vector();
        if self.elements() < Self::THREADS * widest { 1 } else { widest }
    }

    fn widest_vector(&self) -> u64 {
        (64 / self.dtype.bits().clamp(1, 64)).into()
    }

    fn elements(&self) -> u64 {
        self.shape.iter().fold(1, |all, &size| size.saturating_mul(all))
    }

    /// The nearest shapes, on either side, with a multiple of `unit` elements.
    fn resized(&self, unit: u64) -> Vec<SplatStore> {
        let Some((&last, leading)) = self.shape.split_last() else { return Vec::new() };
        let twos: u32 = leading.iter().map(|size| size.trailing_zeros().min(16)).take(64).sum();
        let step = unit.checked_shr(twos).unwrap_or(0).max(1);
        let mut sizes = vec![last.checked_next_multiple_of(step).unwrap_or(0), last / step * step];
        sizes.retain(|&size| size != 0);
        sizes.sort_by_key(|size| size.abs_diff(last));
        sizes.iter().map(|&size| Self::new(&[leading, &[size]].concat(), self.dtype)).collect()
    }
}

impl Check for SplatStore {
    type Error = SplatStoreError;

    fn check(&self, target: Target) -> Result<(), SplatStoreError> {
        let (elements, vector, bits) = (self.elements(), self.vector_length(), self.dtype.bits());
        if !matches!(target.chip, Chip::Gpu(_)) {
            Err(SplatStoreError::Target(target.name))
        } else if self.dtype == Dtype::Bool || !matches!(bits, 2 | 4 | 8 | 16 | 32 | 64) {
            Err(SplatStoreError::Dtype(self.dtype))
        } else if elements == 0 || self.dtype.bytes(&self.shape).is_none() {
            Err(SplatStoreError::Shape)
        } else if elements == 1 {
            Ok(())
        } else if elements % Self::THREADS != 0 {
            Err(SplatStoreError::Elements)
        } else if elements % (Self::THREADS * vector) != 0 {
            Err(SplatStoreError::Vectors { shape: self.shape.clone(), vector })
        } else if vector * u64::from(bits) % 8 != 0 {
            Err(SplatStoreError::PartialByte)
        } else {
            Ok(())
        }
    }

    fn repairs(&self, _: Target, error: &SplatStoreError) -> Vec<SplatStore> {
        match error {
            SplatStoreError::Target(_) => Vec::new(),
            SplatStoreError::Shape => vec![Self::new(&[Self::THREADS], self.dtype)],
            SplatStoreError::Dtype(_) => vec![Self::new(&self.shape, Dtype::Uint(8))],
            SplatStoreError::Elements => self.resized(Self::THREADS),
            SplatStoreError::Vectors { .. } | SplatStoreError::PartialByte => {
                self.resized(Self::THREADS * self.widest_vector())
            }
        }
    }
}

impl Rule for SplatStoreError {
    fn class(&self) -> Class {
        match self {
            Self::Elements | Self::PartialByte => Class::NotImplementedError,
            _ => Class::ValueError,
        }
    }

    fn name(&self) -> &'static str {
        match self {
            Self::Target(_) => "splat-target",
            Self::Shape => "splat-shape",
            Self::Dtype(_) => "splat-dtype",
            Self::Elements => "splat-elements",
            Self::Vectors { .. } => "splat-vectors",
            Self::PartialByte => "splat-partial-byte",
        }
    }

    fn reason(&self) -> &'static str {
        match self {
            Self::Target(_) => "The splat layout spreads an array over the threads of a GPU.",
            Self::Shape => "The array must have elements, and an address for each.",
            Self::Dtype(_) => "A thread stores whole elements in units of up to 64 bits.",
            Self::Elements => {
                "All 128 threads of the warpgroup store equally many elements, with no mask for a remainder."
            }
            Self::Vectors { .. } => {
                "From 1024 bytes on, each of the 128 threads stores 8 bytes at a time, so the array must be a multiple of 1024 bytes."
            }
            Self::PartialByte => {
                "Below 1024 bytes each thread stores one element at a time, and no store is narrower than a byte."
            }
        }
    }
}
