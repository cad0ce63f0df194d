//! Holds a call to its entry: the shape of the launch, and the bytes of its parameters.

use tilesim_isa::gpu::address::global_base;
use tilesim_isa::gpu::tma::{MAX_RANK, TensorMap, TensorMapError, TmaType};
use tilesim_isa::gpu::{Shape, Swizzle};
use tilesim_isa::number::{Dtype, Float};
use tilesim_isa::{SiteId, Unsupported};

use super::Linkage;
use super::variables::{Layout, extent};
use crate::gpu::Refusal;
use crate::ptx::{Function, Variable};
use crate::{Error, Param, Pointer, PtxCall, TensorMapParam};

/// From CUDA 12.1 on.
const MAX_PARAMETER_BYTES: u64 = 32764;

pub(super) fn shape(entry: &Function, call: &PtxCall) -> Result<Shape, Error> {
    let sizes = |what: &str, given: &[u32]| match given.len() {
        1..=3 if !given.contains(&0) => {
            Ok(std::array::from_fn(|axis| given.get(axis).copied().unwrap_or(1)))
        }
        _ => Err(Error::Call(format!("the {what} must have 1 to 3 positive sizes, not {given:?}"))),
    };
    let stated =
        |name: &str| entry.directives.get(name).map(|given| sizes(name, given)).transpose();
    let (block, required_cluster): ([u32; 3], _) =
        (sizes("block", &call.block)?, stated(".reqnctapercluster")?);
    let cluster = call.cluster.as_ref().map(|given| sizes("cluster", given)).transpose()?;
    let cluster = cluster.or(required_cluster).unwrap_or([1; 3]);
    let count = |sizes: [u32; 3]| sizes.map(u128::from).iter().product::<u128>();
    for (what, given, directive, is_exact) in [
        ("block", block, ".reqntid", true),
        ("block", block, ".maxntid", false),
        ("cluster", cluster, ".reqnctapercluster", true),
        ("cluster", cluster, ".maxclusterrank", false),
    ] {
        if let Some(own) = stated(directive)?
            && if is_exact { own != given } else { count(given) > count(own) }
        {
            let name = &entry.name;
            return Err(Error::Call(format!(
                "the {what} is {given:?}, but `{name}` has `{directive}` {own:?}"
            )));
        }
    }
    let mut grid: [u32; 3] = sizes("grid", &call.grid)?;
    if entry.directives.contains_key(".blocksareclusters") {
        grid = std::array::from_fn(|axis| grid[axis].saturating_mul(cluster[axis]));
    }
    Ok(Shape { grid, cluster, block, shared_bytes: call.shared_bytes })
}

/// The parameters' bytes, and the offset of each.
pub(super) fn pack(
    entry: &Function,
    call: &PtxCall,
    linkage: &mut Linkage,
    site: SiteId,
) -> Result<(Vec<u8>, Vec<u32>), Error> {
    let (name, wanted, given) = (&entry.name, entry.parameters.len(), call.params.len());
    if wanted != given {
        let first = entry
            .parameters
            .get(given)
            .map(|formal| format!("; parameter {given} (`{}`) is missing", formal.name));
        let first = first.unwrap_or_else(|| format!("; it has no parameter {wanted}"));
        return Err(Error::Call(format!(
            "`{name}` takes {wanted} parameters, but the launch gives {given}{first}"
        )));
    }
    let (mut packed, mut offsets) = (Vec::new(), Vec::new());
    for (number, (formal, param)) in entry.parameters.iter().zip(&call.params).enumerate() {
        let which = format!("parameter {number} (`{}`) of `{name}`", formal.name);
        let declared = extent(formal).ok().filter(|&(bytes, _)| bytes <= MAX_PARAMETER_BYTES);
        let Some((size, alignment)) =
            declared.filter(|_| packed.len() as u64 <= MAX_PARAMETER_BYTES)
        else {
            let cause = format!("{which} has no known size within {MAX_PARAMETER_BYTES} bytes");
            return Err(linkage.locations.malformed(formal.at, cause));
        };
        let bytes =
            encode(param, formal, size, &mut linkage.layout).map_err(|refusal| match refusal {
                Refusal::TensorMap(cause) => {
                    let map = param.pointer().map_or("", |base| &base.buffer);
                    let (cause, site) = (
                        format!("the tensor map of `{map}`, {which}: {cause}"),
                        &linkage.locations.sites[site],
                    );
                    Error::Refused { cause, by: "`cuTensorMapEncodeTiled`", site: site.clone() }
                }
                Refusal::Invalid(cause) => Error::Call(format!("{which}: {cause}")),
                Refusal::Unsupported(what) => {
                    let site = linkage.locations.sites[site].clone();
                    Unsupported { what: format!("{what}, in {which}"), site }.into()
                }
                Refusal::Located(error) => error,
            })?;
        packed.resize(packed.len().next_multiple_of(alignment as usize), 0);
        offsets.push(packed.len() as u32);
        packed.extend(bytes);
    }
    Ok((packed, offsets))
}

fn encode(
    param: &Param,
    formal: &Variable,
    size: u64,
    layout: &mut Layout,
) -> Result<Vec<u8>, Refusal> {
    let word = |value: u64, bytes: u64| value.to_le_bytes()[..bytes as usize].to_vec();
    let float = |value: f64, bytes| {
        word(if bytes == 4 { Float::F32.encode(value) } else { value.to_bits() }, bytes)
    };
    let (is_float, is_integer) = (formal.ty.starts_with('f'), formal.ty.starts_with(['s', 'u']));
    let (what, suits, bytes) = match *param {
        Param::S32(value) => ("an `s32`", !is_float, word(value as u64, 4)),
        Param::U32(value) => ("a `u32`", !is_float, word(value.into(), 4)),
        Param::S64(value) => {
            ("an `s64`", !is_float && (!formal.is_pointer || value == 0), word(value as u64, 8))
        }
        Param::U64(value) => {
            ("a `u64`", !is_float && (!formal.is_pointer || value == 0), word(value, 8))
        }
        Param::F32(value) => ("an `f32`", !is_integer, float(value.into(), 4)),
        Param::F64(value) => ("an `f64`", !is_integer && !formal.is_pointer, float(value, 8)),
        Param::Int(value) => {
            let bits = 8 * size.clamp(1, 8);
            if !(-(1i128 << (bits - 1))..1 << bits).contains(&value.into()) {
                return Err(Refusal::Invalid(format!("{value} does not fit its {bits} bits")));
            }
            (
                "an integer",
                !is_float && (!formal.is_pointer || value == 0),
                word(value as u64, bits / 8),
            )
        }
        Param::FloatBits(bits) => (
            "a float",
            !is_integer && !formal.is_pointer,
            float(f64::from_bits(bits), if size == 4 { 4 } else { 8 }),
        ),
        Param::Bytes(ref bytes) => ("a value", true, bytes.clone()),
        Param::ScratchBytes(0) => ("a pointer", !is_float, word(0, 8)),
        Param::ScratchBytes(bytes) => {
            let address = layout.add_static("the scratch memory", bytes, 8)?;
            ("a pointer", !is_float, word(address, 8))
        }
        Param::Buffer(ref pointer) => ("a pointer", !is_float, word(address(pointer, layout)?, 8)),
        Param::TensorMap(ref map) => {
            ("a tensor map", true, tensor_map(map, address(&map.base, layout)?)?)
        }
    };
    if suits && bytes.len() as u64 == size {
        return Ok(bytes);
    }
    let pointer = if formal.is_pointer { "a pointer, " } else { "" };
    Err(Refusal::Invalid(format!(
        "it is {pointer}`.{}` with {size} bytes, but the launch gives {what} with {}",
        formal.ty,
        bytes.len()
    )))
}

fn address(
    Pointer { buffer, dtype, shape, offset }: &Pointer,
    layout: &Layout,
) -> Result<u64, Refusal> {
    let mut buffers = layout.global_buffers.iter();
    match buffers
        .position(|own| (&own.name, own.element_bits, &own.shape) == (buffer, dtype.bits(), shape))
    {
        Some(number) if dtype.bytes(shape) >= Some(*offset) => Ok(global_base(number) + offset),
        Some(_) => Err(Refusal::Invalid(format!("the offset {offset} is outside `{buffer}`"))),
        None => Err(Refusal::Invalid(format!(
            "`{buffer}` has another type or shape elsewhere in the launch"
        ))),
    }
}

fn tensor_map(param: &TensorMapParam, address: u64) -> Result<Vec<u8>, Refusal> {
    let dtype = match param.base.dtype {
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
    let shape = param.shape.as_ref().unwrap_or(&param.base.shape);
    let rank = shape.len();
    if !(1..=MAX_RANK).contains(&rank) {
        return Err(Refusal::TensorMap(TensorMapError::Rank(rank)));
    }
    if param.box_shape.len() != rank
        || param.strides.as_ref().is_some_and(|it| it.len() != rank - 1)
    {
        return Err(Refusal::Invalid(format!(
            "a tensor map of rank {rank} needs {rank} box sizes and {} strides",
            rank - 1
        )));
    }
    let Some(swizzle) = Swizzle::from_span(if param.swizzle == 0 { 16 } else { param.swizzle })
    else {
        return Err(Refusal::Invalid(format!(
            "a swizzle has 32, 64 or 128 bytes, not {}",
            param.swizzle
        )));
    };
    if matches!(param.element_type, Some(13..=15)) {
        return Err(Refusal::Unsupported("a tensor map of packed 4-bit or 6-bit elements".into()));
    }
    let enumerations =
        [param.element_type.unwrap_or(dtype as u32), 0, swizzle as u32, 0, param.fill_nan.into()];
    let mut map = TensorMap::new(dtype, rank, address)
        .with_enumerations(enumerations)
        .map_err(Refusal::TensorMap)?;
    let mut dense = u64::from(map.dtype.bytes());
    for (inner, outer) in (0..rank).zip((0..rank).rev()) {
        (map.sizes[inner], map.box_sizes[inner]) = (shape[outer], param.box_shape[outer]);
        map.strides[inner] =
            param.strides.as_ref().and_then(|it| it.get(outer).copied()).unwrap_or(dense);
        dense = dense.saturating_mul(shape[outer]);
    }
    map.encode().map(Vec::from).map_err(Refusal::TensorMap)
}
