//! Reads `.npy` and `.npz` files, and writes `.npz`.

use std::error::Error;
use std::fs::File;
use std::io::{BufWriter, Cursor, Read, Write};
use std::path::Path;

use npyz::{DType, Endianness, NpyHeader, Order, TypeChar, WriterBuilder};
use tilesim_conformance::npy_header;
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipArchive, ZipWriter};

use super::{MAX_ELEMENTS, Stored, count_elements};
use crate::single::{Element, Tensor};
use crate::{Dtype, Float};

/// Whether NumPy has no such type of its own.
pub fn lacks(dtype: Dtype) -> bool {
    match dtype {
        Dtype::Float(format) => !matches!(format, Float::F16 | Float::F32 | Float::F64),
        _ => dtype.bits() < 8,
    }
}

/// The unsigned type that holds the bits of one element.
pub fn container(dtype: Dtype) -> Dtype {
    Dtype::Uint(dtype.bits().max(8) as u8)
}

pub fn read_npy(mut file: impl Read) -> Result<Stored, String> {
    let bad_header = |cause| format!("bad header: {cause}");
    let mut header = npy_header(&mut file).map_err(bad_header)?;
    // `npyz` cannot parse the codes of two types of `ml_dtypes`: `complex32` and `float8_e5m2`.
    let find = |code: &[u8]| header.windows(code.len()).position(|text| text == code);
    if find(b"c4'").is_some() {
        return Err("no operation takes elements of type complex32".into());
    }
    let e5m2 = find(b"<f1'").or(find(b">f1'")).or(find(b"|f1'"));
    if let Some(at) = e5m2 {
        header[at + 1] = b'u';
    }
    let header = NpyHeader::from_reader(&header[..]).map_err(bad_header)?;
    let unusable = || format!("no operation takes elements of type {}", header.dtype().descr());
    let DType::Plain(plain) = header.dtype() else { return Err(unusable()) };
    let width = plain.size_field();
    let dtype = match (plain.type_char(), width) {
        (TypeChar::Bool, 1) => Dtype::Bool,
        (TypeChar::Int, 1 | 2 | 4 | 8) => Dtype::Int(width as u8 * 8),
        (TypeChar::Uint, 1) if e5m2.is_some() => Dtype::Float(Float::E5m2),
        // No other type of `ml_dtypes` has two bytes.
        (TypeChar::RawData, 2) => Dtype::Float(Float::Bf16),
        (TypeChar::Uint, 1 | 2 | 4 | 8) | (TypeChar::RawData, 1) => Dtype::Uint(width as u8 * 8),
        (TypeChar::RawData, 4) => return Err(unusable() + ", which are raw bytes or bcomplex32"),
        (TypeChar::Float, 2) => Dtype::Float(Float::F16),
        (TypeChar::Float, 4) => Dtype::Float(Float::F32),
        (TypeChar::Float, 8) => Dtype::Float(Float::F64),
        _ => return Err(unusable()),
    };
    let mut bytes = Vec::new();
    let length = count_elements(header.shape())? * width;
    file.take(length).read_to_end(&mut bytes).map_err(|cause| cause.to_string())?;
    if plain.endianness() == Endianness::Big {
        bytes.chunks_mut(width as usize).for_each(<[u8]>::reverse);
    }
    let tensor = if header.order() == Order::Fortran {
        let reversed: Vec<u64> = header.shape().iter().rev().copied().collect();
        let stored = Stored::new(dtype, &reversed, &bytes)?;
        Tensor::from_bits(dtype, stored.tensor.bits().t().as_standard_layout().into_owned())
    } else {
        Stored::new(dtype, header.shape(), &bytes)?.tensor
    };
    Ok(Stored { tensor, is_opaque: plain.type_char() == TypeChar::RawData && width == 1 })
}

pub fn read_npz(bytes: &[u8]) -> Result<Vec<(String, Stored)>, String> {
    let mut archive = ZipArchive::new(Cursor::new(bytes)).map_err(|cause| cause.to_string())?;
    let (mut arrays, mut elements) = (Vec::new(), 0);
    for index in 0..archive.len() {
        let mut file = archive.by_index(index).map_err(|cause| cause.to_string())?;
        let name = String::from_utf8_lossy(file.name_raw()).trim_end_matches(".npy").to_owned();
        let in_array = |cause: String| format!("array `{name}`: {cause}");
        let array = read_npy(&mut file).map_err(in_array)?;
        // The checksum is compared only at the end of the member.
        file.read(&mut [0]).map_err(|cause| in_array(cause.to_string()))?;
        elements += array.tensor.bits().len() as u64;
        if elements > MAX_ELEMENTS {
            return Err(format!("its arrays have more than {MAX_ELEMENTS} elements"));
        }
        arrays.push((name, array));
    }
    Ok(arrays)
}

/// Replaces `path` in one step, so that a failed run leaves what was there.
///
/// A type that NumPy lacks is widened exactly, and its bits are kept beside it as `NAME_bits`.
pub fn write_npz(path: &Path, arrays: &[(String, Tensor)]) -> Result<(), Box<dyn Error>> {
    tilesim_runtime::files::replace::replace(path, |file| write_archive(file, arrays))
}

fn write_archive(file: &File, arrays: &[(String, Tensor)]) -> Result<(), Box<dyn Error>> {
    let mut archive = ZipWriter::new(BufWriter::new(file));
    let options = SimpleFileOptions::default().compression_method(CompressionMethod::Stored);
    let mut add = |name: &str, tensor: &Tensor| -> Result<(), Box<dyn Error>> {
        archive.start_file(format!("{name}.npy"), options)?;
        write_npy(tensor, &mut archive)
    };
    for (name, tensor) in arrays {
        let dtype = tensor.dtype();
        if lacks(dtype) {
            let wider = match dtype {
                Dtype::Float(_) => f32::DTYPE,
                Dtype::Int(_) => i8::DTYPE,
                _ => u8::DTYPE,
            };
            add(name, &Tensor::from_values(wider, &tensor.values()))?;
            add(
                &format!("{name}_bits"),
                &Tensor::from_bits(container(dtype), tensor.bits().clone()),
            )?;
        } else {
            add(name, tensor)?;
        }
    }
    Ok(archive.finish()?.flush()?)
}

fn write_npy(tensor: &Tensor, out: &mut impl Write) -> Result<(), Box<dyn Error>> {
    let kind = match tensor.dtype() {
        Dtype::Bool => 'b',
        Dtype::Int(_) => 'i',
        Dtype::Uint(_) => 'u',
        Dtype::Float(_) => 'f',
    };
    let dtype = DType::Plain(format!("<{kind}{}", tensor.dtype().bits() / 8).parse()?);
    let shape: Vec<u64> = tensor.shape().iter().map(|&size| size as u64).collect();
    npyz::WriteOptions::new_header_only()
        .dtype(dtype)
        .shape(&shape)
        .writer(&mut *out)
        .write_header_only()?;
    Ok(out.write_all(&tensor.to_bytes())?)
}
