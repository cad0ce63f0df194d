//! Reads safetensors files.

use safetensors::{Dtype as Tag, SafeTensors};

use super::{MAX_ELEMENTS, Stored};
use crate::{Dtype, Float};

pub fn read(bytes: &[u8]) -> Result<Vec<(String, Stored)>, String> {
    let file = SafeTensors::deserialize(bytes).map_err(|cause| cause.to_string())?;
    let mut views = file.tensors();
    views.sort_by(|a, b| a.0.cmp(&b.0));
    let elements = views.iter().map(|(_, view)| view.data().len() * 8 / view.dtype().bitsize());
    if elements.sum::<usize>() as u64 > MAX_ELEMENTS {
        return Err(format!("its arrays have more than {MAX_ELEMENTS} elements"));
    }
    let arrays = views.into_iter().map(|(name, view)| {
        let shape: Vec<u64> = view.shape().iter().map(|&size| size as u64).collect();
        let array = dtype(view.dtype()).and_then(|dtype| Stored::new(dtype, &shape, view.data()));
        Ok((name.clone(), array.map_err(|cause| format!("array `{name}`: {cause}"))?))
    });
    arrays.collect()
}

fn dtype(tag: Tag) -> Result<Dtype, String> {
    Ok(match tag {
        Tag::BOOL => Dtype::Bool,
        Tag::I8 | Tag::I16 | Tag::I32 | Tag::I64 => Dtype::Int(tag.bitsize() as u8),
        Tag::U8 | Tag::U16 | Tag::U32 | Tag::U64 => Dtype::Uint(tag.bitsize() as u8),
        Tag::F4 => Dtype::Float(Float::E2m1),
        Tag::F6_E2M3 => Dtype::Float(Float::E2m3),
        Tag::F6_E3M2 => Dtype::Float(Float::E3m2),
        Tag::F8_E4M3 => Dtype::Float(Float::E4m3),
        Tag::F8_E5M2 => Dtype::Float(Float::E5m2),
        Tag::F8_E8M0 => Dtype::Float(Float::E8m0),
        Tag::BF16 => Dtype::Float(Float::Bf16),
        Tag::F16 => Dtype::Float(Float::F16),
        Tag::F32 => Dtype::Float(Float::F32),
        Tag::F64 => Dtype::Float(Float::F64),
        other => return Err(format!("no operation takes elements of type {other}")),
    })
}
