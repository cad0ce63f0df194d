//! The arrays of a run: from files, from a seed, and back to a file.

mod numpy;
mod safetensors;

use std::path::Path;

use ndarray::{ArrayD, IxDyn};
pub use numpy::write_npz;
use tilesim_isa::host_shape;
use tilesim_isa::number::sign_extend;

use super::source::Source;
use crate::single::Tensor;
use crate::{Dtype, Float};

const MAX_FILE_MIB: u64 = 1024;
/// A tensor takes eight bytes for each element, so this is 1 GiB.
pub const MAX_ELEMENTS: u64 = 1 << 27;

/// An array as its file has it.
pub struct Stored {
    tensor: Tensor,
    /// The file gives only the width of an element, as NumPy does for most types of `ml_dtypes`.
    is_opaque: bool,
}

/// The arrays of a file, whose format its first bytes tell. That of a `.npy` has the file's stem.
pub fn read(path: &Path) -> Result<Vec<(String, Stored)>, String> {
    let source = Source(path);
    let bytes = source.bytes(MAX_FILE_MIB)?;
    let arrays = if bytes.starts_with(b"\x93NUMPY") {
        let name = path.file_stem().unwrap_or_default().to_string_lossy().into_owned();
        numpy::read_npy(&bytes[..]).map(|array| vec![(name, array)])
    } else if bytes.starts_with(b"PK") && bytes.get(8) != Some(&b'{') {
        numpy::read_npz(&bytes)
    } else if bytes.get(8) == Some(&b'{') {
        safetensors::read(&bytes)
    } else {
        Err("it is not a .npy, .npz or safetensors file".into())
    };
    arrays.map_err(|cause| format!("{source}: {cause}"))
}

/// A run keeps several tensors of each array.
pub fn has_room_for(elements: u64) -> bool {
    tilesim_emulator::has_room(elements.saturating_mul(48))
}

/// The number of elements, if a run may have so many.
pub fn count_elements(shape: &[u64]) -> Result<u64, String> {
    let count = shape.iter().try_fold(1u64, |count, &size| count.checked_mul(size.max(1)));
    match count.filter(|&count| count <= MAX_ELEMENTS) {
        Some(count) if !has_room_for(count) => {
            Err(format!("there is not enough memory for the shape {shape:?}"))
        }
        Some(_) => Ok(shape.iter().product()),
        None => Err(format!("the shape {shape:?} has more than {MAX_ELEMENTS} elements")),
    }
}

/// Floats are uniform between -1 and 1, or between 0.5 and 2 if unsigned. Integers take any value.
pub fn seeded(dtype: Dtype, shape: &[u64], random: &mut fastrand::Rng) -> Tensor {
    let shape = host_shape(shape);
    let element = || match dtype {
        Dtype::Float(format @ Float::E8m0) => format.encode(2f64.powi(random.i32(-1..=1))),
        Dtype::Float(format) => format.encode(random.f64() * 2.0 - 1.0),
        Dtype::Bool => random.bool().into(),
        _ => random.u64(..),
    };
    Tensor::from_bits(dtype, ArrayD::from_shape_simple_fn(IxDyn(&shape), element))
}

impl Stored {
    fn new(dtype: Dtype, shape: &[u64], bytes: &[u8]) -> Result<Stored, String> {
        count_elements(shape)?;
        let sizes = host_shape(shape);
        let tensor = Tensor::from_bytes(dtype, &sizes, bytes);
        let tensor = tensor.ok_or_else(|| {
            format!("it is truncated: {dtype}{shape:?} needs more bytes than the file has")
        })?;
        Ok(Stored { tensor, is_opaque: false })
    }

    /// Its bytes, if it is a vector of them.
    pub fn flat_bytes(&self) -> Option<Vec<u8>> {
        let Stored { tensor, is_opaque } = self;
        let is_bytes = !is_opaque && tensor.dtype() == Dtype::Uint(8) && tensor.shape().len() == 1;
        is_bytes.then(|| tensor.to_bytes())
    }

    /// Floats are rounded to `dtype`, and integers must fit it. For a float type that NumPy lacks,
    /// unsigned integers of its width are its bits.
    pub fn into_tensor(self, dtype: Dtype, shape: &[u64]) -> Result<Tensor, String> {
        let Stored { tensor, is_opaque } = self;
        let found = tensor.dtype();
        let is_float = matches!(dtype, Dtype::Float(_));
        // The input's type is then the only word on theirs, as it is for bits in a `uint8` array.
        let is_saved_raw = numpy::lacks(dtype) && dtype != Dtype::Float(Float::E5m2);
        let fits = || tensor.bits().iter().all(|&bits| bits >> dtype.bits() == 0);
        if is_opaque && !(is_saved_raw && dtype.bits() <= 8 && fits()) {
            return Err(untyped(dtype));
        }
        if !tensor.shape().iter().map(|&size| size as u64).eq(shape.iter().copied()) {
            return Err(format!("its shape must be {shape:?}, not {:?}", tensor.shape()));
        }
        if found == dtype {
            Ok(tensor)
        } else if is_opaque || (is_float && numpy::lacks(dtype) && found == numpy::container(dtype))
        {
            Ok(Tensor::from_bits(dtype, tensor.bits().clone()))
        } else if is_float {
            Ok(Tensor::from_values(dtype, &tensor.values()))
        } else {
            to_integers(&tensor, dtype)
        }
    }
}

/// `float8_e4m3fn`, `float8_e4m3fnuz`, `int4` and others make the same file, so none can be converted.
fn untyped(wanted: Dtype) -> String {
    format!(
        "its elements are raw bytes (`V1`) that cannot be {wanted}, and NumPy does not save which \
         type of ml_dtypes they have; save `array.astype(numpy.float32)` instead"
    )
}

fn to_integers(tensor: &Tensor, dtype: Dtype) -> Result<Tensor, String> {
    let range = match dtype {
        Dtype::Int(bits) => -(1i128 << (bits - 1))..1 << (bits - 1),
        Dtype::Bool => 0..2,
        _ => 0..1 << dtype.bits(),
    };
    let exact = |bits: u64| match tensor.dtype() {
        Dtype::Float(format) => {
            Some(format.decode(bits)).filter(|value| value.fract() == 0.0).map(|v| v as i128)
        }
        Dtype::Int(width) => Some(sign_extend(bits, width.into()).into()),
        _ => Some(bits.into()),
    };
    let fitted = |bits: u64| exact(bits).filter(|value| range.contains(value));
    if let Some(index) = tensor.bits().iter().position(|&bits| fitted(bits).is_none()) {
        let value = tensor.values().into_iter().nth(index).unwrap_or_default();
        return Err(format!("its element {index} is {value}, which {dtype} cannot hold"));
    }
    Ok(Tensor::from_bits(dtype, tensor.bits().mapv(|bits| fitted(bits).unwrap_or(0) as u64)))
}
