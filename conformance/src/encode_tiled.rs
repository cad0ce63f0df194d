//! Replays `encode_tiled`: which arguments the driver's `cuTensorMapEncodeTiled` accepts.

use serde::Deserialize;
use tilesim_isa::gpu::tma::{MAX_RANK, TensorMap, TmaType};
use tilesim_isa::target::H100;

use crate::family::Record;
use crate::{Miss, Outcome};

#[derive(Deserialize)]
struct Call {
    dtype: u32,
    interleave: u32,
    swizzle: u32,
    l2: u32,
    oob: u32,
    rank: usize,
    address: u64,
    dims: Vec<u64>,
    strides: Vec<u64>,
    r#box: Vec<u64>,
    elem_strides: Vec<u64>,
    result: u32,
}

pub(crate) fn replay(record: &Record) -> Outcome {
    let call: Call = record.parse()?;
    let count = call.rank.max(1);
    let map = TensorMap {
        sizes: list("dims", &call.dims, 0..count)?,
        strides: list("strides", &call.strides, 1..count)?,
        box_sizes: list("box", &call.r#box, 0..count)?,
        element_strides: list("elem_strides", &call.elem_strides, 0..count)?,
        ..TensorMap::new(TmaType::U8, call.rank, call.address)
    };
    let enumerations = [call.dtype, call.interleave, call.swizzle, call.l2, call.oob];
    match (
        call.result,
        map.with_enumerations(enumerations).and_then(|map| map.encode(H100.features)),
    ) {
        (0, Ok(_)) | (1, Err(_)) => Ok(()),
        (0, Err(error)) => Err(Miss::Differs(format!("expected acceptance, but {error}"))),
        (1, Ok(_)) => Err(Miss::Differs("expected a refusal, but the map is accepted".into())),
        (other, _) => Err(Miss::Damaged(format!("`result` must be 0 or 1, but it is {other}"))),
    }
}

/// A record's list for the dimensions `covered`, as far as a tensor map has room for them.
pub(crate) fn list<T: Copy + Default>(
    name: &str,
    values: &[T],
    covered: std::ops::Range<usize>,
) -> Result<[T; MAX_RANK], Miss> {
    let (expected, actual) = (covered.len(), values.len());
    if expected != actual {
        return Err(Miss::Damaged(format!("`{name}` has {actual} entries, not {expected}")));
    }
    let value = |d: usize| values.get(d.checked_sub(covered.start)?).copied();
    Ok(std::array::from_fn(|d| value(d).unwrap_or_default()))
}
