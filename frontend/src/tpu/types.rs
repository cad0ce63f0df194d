//! The types that a TPU's registers and memories hold.

use tilesim_isa::SiteId;
use tilesim_isa::number::{Dtype, Float, sign_extend};
use tilesim_isa::tpu::{Binary, Buffer, Dimension, Space, Unary};

use crate::mlir::{Module, Type, Value};

pub(super) type Lowered<T = ()> = Result<T, crate::Error>;

/// Far beyond any chip, and small enough that offsets in bits cannot overflow.
const MAX_ELEMENTS: u64 = 1 << 48;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Element {
    Int(u32),
    Float(Float),
}

impl Element {
    pub const BOOL: Element = Element::Int(1);
    pub const F32: Element = Element::Float(Float::F32);

    pub fn of(module: &Module, ty: &Type, site: SiteId) -> Lowered<Element> {
        match *ty {
            Type::Index => Ok(Element::Int(32)),
            Type::Int(bits @ (1 | 2 | 4 | 8 | 16 | 32)) => Ok(Element::Int(bits)),
            Type::Float(format) if matches!(format.bits(), 4 | 8 | 16 | 32) => {
                Ok(Element::Float(format))
            }
            _ => Err(module.unsupported(site, format!("the type `{ty}` on a TPU"))),
        }
    }

    pub fn bits(self) -> u32 {
        match self {
            Element::Int(bits) => bits,
            Element::Float(format) => format.bits(),
        }
    }

    pub fn is_float(self) -> bool {
        matches!(self, Element::Float(_))
    }

    pub fn addition(self) -> Binary {
        if self.is_float() { Binary::Add } else { Binary::AddInt }
    }

    /// The lane that holds the value with this encoding.
    pub fn lane(self, encoding: u64) -> u32 {
        match self {
            Element::Int(bits) => sign_extend(encoding, bits) as u32,
            Element::Float(Float::F32) => encoding as u32,
            Element::Float(format) => (format.decode(encoding) as f32).to_bits(),
        }
    }

    /// What turns an encoding into a lane.
    pub fn decoder(self) -> Option<Unary> {
        match self {
            Element::Float(format) if format != Float::F32 => Some(Unary::Decode(format)),
            _ => self.narrower(),
        }
    }

    /// What leaves a lane's encoding in its low bits.
    pub fn encoder(self) -> Option<Unary> {
        match self {
            Element::Float(format) if format != Float::F32 => Some(Unary::Encode(format)),
            _ => None,
        }
    }

    /// What brings a 32-bit result into this type's range.
    pub fn narrower(self) -> Option<Unary> {
        match self {
            Element::Int(32) | Element::F32 => None,
            Element::Int(bits) => Some(Unary::SignExtend(bits)),
            Element::Float(format) => Some(Unary::RoundTo(format)),
        }
    }

    /// What makes a lane hold this type's unsigned reading.
    pub fn unsigned(self) -> Option<Unary> {
        match self {
            Element::Int(bits @ ..32) => Some(Unary::ZeroExtend(bits)),
            _ => None,
        }
    }
}

/// A vector or, with an empty shape, a scalar.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct TileType {
    pub shape: Vec<usize>,
    pub element: Element,
}

impl TileType {
    pub fn of(module: &Module, value: Value, site: SiteId) -> Lowered<TileType> {
        let ty = module.type_of(value);
        let shape = match ty {
            Type::Vector(shape, _) => shape.as_slice(),
            _ => &[],
        };
        if shape.contains(&0) || !is_addressable(shape.iter().copied()) {
            return Err(module.invalid(site, format!("`{ty}` is empty or too large")));
        }
        let shape = shape.iter().map(|&size| size as usize).collect();
        Ok(TileType { shape, element: Element::of(module, ty.scalar(), site)? })
    }

    pub fn lanes(&self) -> usize {
        self.shape.iter().product()
    }

    pub fn dimension(&self, axis: usize) -> Dimension {
        Dimension { size: self.shape[axis], stride: self.shape[axis + 1..].iter().product() }
    }
}

#[derive(Clone, Debug)]
pub(super) struct RefType {
    pub shape: Vec<Option<u64>>,
    /// Absent for semaphores.
    pub element: Option<Element>,
    pub space: Space,
    /// The kind of core whose memory it is in, if the type says so.
    pub owner: Option<CoreType>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum CoreType {
    TensorCore,
    ScalarSubcore,
    VectorSubcore,
}

impl CoreType {
    pub fn named(name: &str) -> Option<CoreType> {
        match name {
            "tc" => Some(CoreType::TensorCore),
            "sc_scalar_subcore" => Some(CoreType::ScalarSubcore),
            "sc_vector_subcore" => Some(CoreType::VectorSubcore),
            _ => None,
        }
    }
}

impl RefType {
    pub fn of(module: &Module, value: Value, site: SiteId) -> Lowered<RefType> {
        let Type::MemRef(memref) = module.type_of(value) else {
            return Err(module.invalid(site, "a reference was expected"));
        };
        if memref.strided.is_some() {
            return Err(module.unsupported(site, "a reference with a strided layout"));
        }
        let unknown = || {
            module.unsupported(site, format!("a reference in `{}`", memref.attributes.join(", ")))
        };
        let [attribute] = memref.attributes[..] else { return Err(unknown()) };
        let text = attribute.strip_prefix("#tpu.memory_space<").and_then(|it| it.strip_suffix('>'));
        let mut words = text.ok_or_else(unknown)?.split(", ");
        let space = match words.next() {
            Some("any" | "hbm" | "host") => Space::Hbm,
            Some("vmem") => Space::Vmem,
            Some("vmem_shared") => Space::SharedVmem,
            Some("smem") => Space::Smem,
            Some("semaphore_mem") => Space::Semaphore,
            _ => return Err(unknown()),
        };
        let owner = words.next().map(|it| CoreType::named(it).ok_or_else(unknown)).transpose()?;
        let element = match (&*memref.element, space) {
            (Type::Other("!tpu.semaphore" | "!tpu.dma_semaphore"), Space::Semaphore) => None,
            (_, Space::Semaphore) => {
                return Err(module.invalid(site, "semaphore memory holds only semaphores"));
            }
            (element, _) => Some(Element::of(module, element, site)?),
        };
        if !is_addressable(memref.shape.iter().flatten().copied()) {
            return Err(module.invalid(site, "a reference is too large to address"));
        }
        Ok(RefType { shape: memref.shape.clone(), element, space, owner })
    }

    pub fn element_bits(&self) -> u32 {
        self.element.map_or(Buffer::SEMAPHORE_BITS, Element::bits)
    }

    pub fn static_shape(&self) -> Option<Vec<u64>> {
        self.shape.iter().copied().collect()
    }
}

/// The allocation that the reference `value` stands for.
pub(super) fn buffer(module: &Module, value: Value, name: &str, site: SiteId) -> Lowered<Buffer> {
    let ty = RefType::of(module, value, site)?;
    let dynamic = || module.unsupported(site, "a buffer whose shape is dynamic");
    Ok(Buffer {
        name: name.to_owned(),
        space: ty.space,
        shape: ty.static_shape().ok_or_else(dynamic)?,
        element_bits: ty.element_bits(),
        dtype: ty.element.and_then(|element| match element {
            Element::BOOL => None,
            Element::Int(bits) => Some(Dtype::Int(bits as u8)),
            Element::Float(format) => Some(Dtype::Float(format)),
        }),
    })
}

pub(super) fn is_addressable(sizes: impl Iterator<Item = u64>) -> bool {
    sizes.fold(1, |count: u64, size| count.saturating_mul(size.max(1))) <= MAX_ELEMENTS
}

/// The lists in the body of an attribute such as `<[1], [0, 2], []>`.
pub(super) fn integer_lists<T: std::str::FromStr>(body: &str) -> Option<Vec<Vec<T>>> {
    let list = |text: &str| {
        let items = text.split_once(']')?.0.split(',').map(str::trim);
        items.filter(|item| !item.is_empty()).map(|item| item.parse().ok()).collect()
    };
    body.split('[').skip(1).map(list).collect()
}
