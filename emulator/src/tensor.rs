//! Host arrays of any element type.

use half::{bf16, f16};
use ndarray::{ArrayBase, ArrayD, Data, Dimension, IxDyn};
use tilesim_isa::number::{Dtype, Float, low_mask};

/// An array with its element type, which may be one that Rust lacks.
///
/// Any `ndarray` of [`Element`]s converts into one. For fp8, fp4 or int4, use
/// [`Tensor::from_values`] or [`Tensor::from_bits`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tensor {
    dtype: Dtype,
    bits: ArrayD<u64>,
}

/// A Rust type that is one of the element types.
pub trait Element: Copy {
    /// The type of a [`Tensor`] of these.
    const DTYPE: Dtype;
    /// Its encoding, zero-extended.
    fn to_bits(self) -> u64;
    /// Bits above the type's width are dropped.
    fn from_bits(bits: u64) -> Self;
}

macro_rules! elements {
    ($($ty:ty: $dtype:expr, $unsigned:ty;)*) => {$(
        impl Element for $ty {
            const DTYPE: Dtype = $dtype;

            fn to_bits(self) -> u64 {
                <$unsigned>::from_le_bytes(self.to_le_bytes()).into()
            }

            fn from_bits(bits: u64) -> Self {
                Self::from_le_bytes((bits as $unsigned).to_le_bytes())
            }
        }
    )*};
}

elements! {
    f64: Dtype::Float(Float::F64), u64;
    f32: Dtype::Float(Float::F32), u32;
    f16: Dtype::Float(Float::F16), u16;
    bf16: Dtype::Float(Float::Bf16), u16;
    i8: Dtype::Int(8), u8;
    i16: Dtype::Int(16), u16;
    i32: Dtype::Int(32), u32;
    i64: Dtype::Int(64), u64;
    u8: Dtype::Uint(8), u8;
    u16: Dtype::Uint(16), u16;
    u32: Dtype::Uint(32), u32;
    u64: Dtype::Uint(64), u64;
}

impl<T: Element, S: Data<Elem = T>, D: Dimension> From<ArrayBase<S, D>> for Tensor {
    fn from(array: ArrayBase<S, D>) -> Tensor {
        Tensor { dtype: T::DTYPE, bits: array.map(|value| value.to_bits()).into_dyn() }
    }
}

impl Tensor {
    /// Bits above the type's width are dropped.
    pub fn from_bits(dtype: Dtype, bits: ArrayD<u64>) -> Tensor {
        Tensor { dtype, bits: bits.mapv_into(|bits| bits & low_mask(dtype.bits())) }
    }

    /// Floats are rounded to nearest even. Integers are truncated, and wrap.
    pub fn from_values(dtype: Dtype, values: &ArrayD<f64>) -> Tensor {
        let encode = |&value: &f64| match dtype {
            Dtype::Float(format) => format.encode(value),
            Dtype::Bool => (value != 0.0).into(),
            _ => value as i128 as u64,
        };
        Tensor::from_bits(dtype, values.map(encode))
    }

    /// From dense, row-major bytes, with narrow types packed low bits first. `None` if too few.
    pub fn from_bytes(dtype: Dtype, shape: &[usize], bytes: &[u8]) -> Option<Tensor> {
        let sizes: Vec<u64> = shape.iter().map(|&size| size as u64).collect();
        if dtype.bytes(&sizes)? > bytes.len() as u64 {
            return None;
        }
        let width = dtype.bits() as usize;
        let element = |index: usize| {
            let (first, end) = (index * width, (index + 1) * width);
            let spanned = bytes[first / 8..end.div_ceil(8)].iter();
            spanned.rfold(0, |word, &byte| (word << 8) | u64::from(byte)) >> (first % 8)
        };
        let bits = (0..shape.iter().product()).map(element).collect();
        Some(Tensor::from_bits(dtype, ArrayD::from_shape_vec(IxDyn(shape), bits).ok()?))
    }

    /// The type that says what the [`bits`](Self::bits) mean.
    pub fn dtype(&self) -> Dtype {
        self.dtype
    }

    /// In elements, outermost first. It is empty for a scalar.
    pub fn shape(&self) -> &[usize] {
        self.bits.shape()
    }

    /// Each element's bits, zero-extended.
    pub fn bits(&self) -> &ArrayD<u64> {
        &self.bits
    }

    /// The elements, if they are `T`s.
    pub fn to_array<T: Element>(&self) -> Option<ArrayD<T>> {
        (self.dtype == T::DTYPE).then(|| self.bits.mapv(T::from_bits))
    }

    /// Each element's value, whatever the type. Only a 64-bit integer may be rounded.
    pub fn values(&self) -> ArrayD<f64> {
        self.bits.mapv(|bits| self.dtype.decode(bits))
    }

    /// The inverse of [`Tensor::from_bytes`].
    pub fn to_bytes(&self) -> Vec<u8> {
        let width = self.dtype.bits() as usize;
        let mut bytes = vec![0; (self.bits.len() * width).div_ceil(8)];
        for (index, &bits) in self.bits.iter().enumerate() {
            let (first, end) = (index * width, (index + 1) * width);
            let shifted = (bits << (first % 8)).to_le_bytes();
            bytes[first / 8..end.div_ceil(8)]
                .iter_mut()
                .zip(shifted)
                .for_each(|(byte, part)| *byte |= part);
        }
        bytes
    }

    /// Says what is wrong if the tensor, which the message calls `name`, is not as expected.
    #[doc(hidden)]
    pub fn expect(&self, name: &str, dtype: Dtype, shape: &[u64]) -> Result<(), String> {
        if self.dtype == dtype
            && self.shape().iter().map(|&size| size as u64).eq(shape.iter().copied())
        {
            return Ok(());
        }
        Err(format!(
            "`{name}` must be {dtype}{shape:?}, but it is {}{:?}",
            self.dtype,
            self.shape()
        ))
    }
}

#[cfg(test)]
mod tests {
    use ndarray::array;

    use super::*;

    #[test]
    fn fnuz_has_one_zero_and_one_nan() {
        let values = array![1.0, -240.0, 233.0, 232.0, -0.0, 248.0].into_dyn();
        let tensor = Tensor::from_values(Dtype::Float(Float::E4m3Fnuz), &values);
        assert_eq!(tensor.to_bytes(), [0x40, 0xff, 0x7f, 0x7e, 0x00, 0x80]);
    }

    #[test]
    fn narrow_types_are_packed_low_bits_first() {
        let tensor = Tensor::from_values(Dtype::Int(4), &array![1.0, -2.0, 7.0].into_dyn());
        assert_eq!(tensor.to_bytes(), [0xe1, 0x07]);
        let back = Tensor::from_bytes(Dtype::Int(4), &[3], &[0xe1, 0x07]).unwrap();
        assert_eq!(back.values(), array![1.0, -2.0, 7.0].into_dyn());
        assert_eq!(Tensor::from_bytes(Dtype::Int(4), &[5], &[0xe1, 0x07]), None);
    }

    #[test]
    fn bytes_are_row_major_whatever_the_arrays_strides() {
        let tensor = Tensor::from(array![[1u16, 2], [3, 0x0104]].t());
        assert_eq!(tensor.to_bytes(), [1, 0, 3, 0, 2, 0, 4, 1]);
        assert_eq!(tensor.to_array::<i16>(), None);
    }
}
