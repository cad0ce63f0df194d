//! Holds a call to its entry: the shape of the launch, and the bytes of its parameters.

use rustc_hash::FxHashMap;
use tilesim_isa::feature::Features;
use tilesim_isa::gpu::address::static_base;
use tilesim_isa::gpu::tma::{DescriptionError, Field};
use tilesim_isa::gpu::{GlobalBuffer, Shape};
use tilesim_isa::number::Float;
use tilesim_isa::{Site, Unsupported};

use super::globals::MAX_STATIC_BYTES;
use super::sites::Locations;
use super::variables::extent;
use crate::gpu::{Lowered, Refusal, invalid, unsupported};
use crate::ptx::{Function, Variable};
use crate::{Error, Param, Pointer, PtxCall};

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

/// What pointers can point to.
pub(super) struct Memory<'m> {
    /// By name, with their addresses.
    buffers: FxHashMap<&'m str, (&'m GlobalBuffer, u64)>,
    /// Scratch memory comes after so many variables.
    variables: usize,
    /// Of the chip, which decide what maps of them there can be.
    features: Features,
}

impl<'m> Memory<'m> {
    pub fn new(
        buffers: &'m [GlobalBuffer],
        bases: &[u64],
        variables: usize,
        features: Features,
    ) -> Self {
        // A variable may have the name of an argument, and comes after it.
        let buffers = buffers.iter().zip(bases).rev().map(|(it, &base)| (&*it.name, (it, base)));
        Memory { buffers: buffers.collect(), variables, features }
    }

    fn address(&self, Pointer { buffer, dtype, shape, offset }: &Pointer) -> Lowered<u64> {
        let fits = |own: &GlobalBuffer| (own.element_bits, &own.shape) == (dtype.bits(), shape);
        match self.buffers.get(&**buffer).filter(|it| fits(it.0)) {
            Some((_, base)) if dtype.bytes(shape) >= Some(*offset) => {
                Ok(base.wrapping_add(*offset))
            }
            Some(_) => invalid(format!("the offset {offset} is outside `{buffer}`")),
            None => {
                invalid(format!("`{buffer}` has another type or shape elsewhere in the launch"))
            }
        }
    }
}

#[derive(Default)]
pub(super) struct Packed {
    pub bytes: Vec<u8>,
    /// Where each parameter starts.
    pub offsets: Vec<u32>,
    /// Where the pointers to arrays are, those in structs and tensor maps too.
    pub pointers: Vec<u32>,
    /// The size of each scratch memory.
    pub scratch: Vec<u64>,
    /// The array of a tensor map that is refused, and the driver's function that refuses it.
    refused: Option<(String, &'static str)>,
}

pub(super) fn pack(
    entry: &Function,
    call: &PtxCall,
    memory: Memory,
    locations: &Locations,
    site: &Site,
) -> Result<Packed, Error> {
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
    let mut packed = Packed::default();
    for (number, (formal, param)) in entry.parameters.iter().zip(&call.params).enumerate() {
        let which = || format!("parameter {number} (`{}`) of `{name}`", formal.name);
        if formal.is_opaque() {
            let what = format!("textures and surfaces, as in {}", which());
            return Err(Unsupported { what, site: site.clone() }.into());
        }
        let declared = extent(formal).ok().filter(|&(bytes, _)| bytes <= MAX_PARAMETER_BYTES);
        let Some((size, alignment)) =
            declared.filter(|_| packed.bytes.len() as u64 <= MAX_PARAMETER_BYTES)
        else {
            let cause = format!("{} has no known size within {MAX_PARAMETER_BYTES} bytes", which());
            return Err(locations.malformed(formal.at, cause));
        };
        packed.align(alignment as usize);
        packed.offsets.push(packed.bytes.len() as u32);
        packed.parameter(param, formal, (size, alignment), &memory).map_err(|refusal| {
            let (which, site) = (which(), site.clone());
            match refusal {
                Refusal::TensorMap(cause) => {
                    let (map, by) = packed.refused.take().unwrap_or_default();
                    let cause = format!("the tensor map of `{map}`, {which}: {cause}");
                    Error::Refused { cause, by, site }
                }
                Refusal::Invalid(cause) | Refusal::Assembler(cause) => {
                    Error::Call(format!("{which}: {cause}"))
                }
                Refusal::Unsupported(what) => {
                    Unsupported { what: format!("{what}, in {which}"), site }.into()
                }
                Refusal::Lacks(feature) => Error::Call(format!("{which}: {}", feature.lacked())),
                Refusal::Located(error) => error,
            }
        })?;
    }
    Ok(packed)
}

impl Packed {
    fn align(&mut self, alignment: usize) {
        self.bytes.resize(self.bytes.len().next_multiple_of(alignment), 0);
    }

    fn parameter(
        &mut self,
        param: &Param,
        formal: &Variable,
        (size, alignment): (u64, u32),
        memory: &Memory,
    ) -> Lowered {
        let (is_float, is_integer) =
            (formal.ty.starts_with('f'), formal.ty.starts_with(['s', 'u']));
        let takes_integer = |value| !is_float && (!formal.is_pointer || value == 0);
        let takes_float = !is_integer && !formal.is_pointer;
        let (start, bits) = (self.bytes.len(), 8 * size.clamp(1, 8));
        let (what, suits) = match *param {
            Param::S32(_) => ("an `s32`", !is_float),
            Param::U32(_) => ("a `u32`", !is_float),
            Param::S64(value) => ("an `s64`", takes_integer(value as u64)),
            Param::U64(value) => ("a `u64`", takes_integer(value)),
            Param::Int(value) => ("an integer", takes_integer(value as u64)),
            Param::F32(_) => ("an `f32`", !is_integer),
            Param::F64(_) => ("an `f64`", takes_float),
            Param::FloatBits(_) => ("a float", takes_float),
            Param::Bytes(_) | Param::Scalar(_) => ("a value", true),
            Param::ScratchBytes(_) | Param::Buffer(_) => ("a pointer", !is_float),
            Param::TensorMap(_) => ("a tensor map", true),
            Param::Struct(_) => ("a struct", true),
        };
        match *param {
            Param::Int(value) if !(-(1i128 << (bits - 1))..1 << bits).contains(&value.into()) => {
                return invalid(format!("{value} does not fit its {bits} bits"));
            }
            Param::Int(value) => self.bytes.extend(&value.to_le_bytes()[..bits as usize / 8]),
            Param::FloatBits(bits) if size == 4 => {
                self.bytes.extend(&Float::F32.encode(f64::from_bits(bits)).to_le_bytes()[..4]);
            }
            Param::FloatBits(bits) => self.bytes.extend(bits.to_le_bytes()),
            _ => self.member(param, alignment as usize, memory)?,
        }
        if let Param::Struct(_) = param {
            self.align(alignment as usize);
        }
        let given = self.bytes.len() - start;
        if suits && given as u64 == size {
            return Ok(());
        }
        let (pointer, ty) = (if formal.is_pointer { "a pointer, " } else { "" }, &formal.ty);
        invalid(format!(
            "it is {pointer}`.{ty}` with {size} bytes, but the launch gives {what} with {given}"
        ))
    }

    /// Appends a value that has a size of its own. `outer` is the whole parameter's alignment.
    fn member(&mut self, param: &Param, outer: usize, memory: &Memory) -> Lowered {
        let start = self.bytes.len() as u32;
        match param {
            Param::S32(value) => self.bytes.extend(value.to_le_bytes()),
            Param::U32(value) => self.bytes.extend(value.to_le_bytes()),
            Param::S64(value) => self.bytes.extend(value.to_le_bytes()),
            Param::U64(value) => self.bytes.extend(value.to_le_bytes()),
            Param::F32(value) => self.bytes.extend(value.to_le_bytes()),
            Param::F64(value) => self.bytes.extend(value.to_le_bytes()),
            Param::Bytes(bytes) | Param::Scalar(bytes) => self.bytes.extend(bytes),
            Param::Int(_) | Param::FloatBits(_) => {
                return invalid("a number in a struct must have a type, such as `np.int32`");
            }
            Param::ScratchBytes(0) => self.bytes.extend([0; 8]),
            &Param::ScratchBytes(bytes) => {
                if bytes.saturating_add(self.scratch.iter().sum()) > MAX_STATIC_BYTES {
                    return unsupported(format!("over {MAX_STATIC_BYTES} bytes of scratch memory"));
                }
                self.pointers.push(start);
                self.bytes.extend(static_base(memory.variables + self.scratch.len()).to_le_bytes());
                self.scratch.push(bytes);
            }
            Param::Buffer(pointer) => {
                self.pointers.push(start);
                self.bytes.extend(memory.address(pointer)?.to_le_bytes());
            }
            Param::TensorMap(map) => {
                self.pointers.push(start + Field::Address.place().0 as u32);
                let encoded = map.encode(memory.address(&map.base)?, memory.features);
                self.bytes.extend(encoded.map_err(|error| match error {
                    DescriptionError::Driver(cause) => {
                        self.refused = Some((map.base.buffer.clone(), map.encoder()));
                        Refusal::TensorMap(cause)
                    }
                    other => Refusal::Invalid(other.to_string()),
                })?);
            }
            Param::Struct(members) => {
                for member in members {
                    self.align(alignment(member, outer));
                    self.member(member, outer, memory)?;
                }
                self.align(alignment(param, outer));
            }
        }
        Ok(())
    }
}

/// As C++ aligns a member. None is aligned more than the `outer` parameter, which may be packed.
fn alignment(member: &Param, outer: usize) -> usize {
    outer.min(match member {
        Param::Bytes(_) => 1,
        Param::Scalar(bytes) => bytes.len().next_power_of_two(),
        Param::S32(_) | Param::U32(_) | Param::F32(_) => 4,
        // It is 64 before CUDA 13.
        Param::TensorMap(_) => 128,
        Param::Struct(members) => members.iter().map(|it| alignment(it, outer)).max().unwrap_or(1),
        _ => 8,
    })
}
