//! Builtin and LLVM types.

use std::fmt;

use tilesim_isa::number::Float;

use super::cursor::{Cursor, Parsed};

#[derive(Clone, Debug, PartialEq)]
pub enum Type<'t> {
    /// An integer of this many bits. Its signedness, if it has one, is dropped.
    Int(u32),
    Index,
    Float(Float),
    Vector(Vec<u64>, Box<Type<'t>>),
    MemRef(MemRef<'t>),
    /// `!llvm.ptr`, with its address space.
    Pointer(u32),
    Struct(Vec<Type<'t>>),
    Array(u64, Box<Type<'t>>),
    /// Any other type as it is written, such as `!tpu.dma_semaphore`.
    Other(&'t str),
}

/// In sizes, strides and offset, `None` is a dynamic value.
#[derive(Clone, Debug, PartialEq)]
pub struct MemRef<'t> {
    pub shape: Vec<Option<u64>>,
    pub element: Box<Type<'t>>,
    /// The strides and offset of a `strided<…>` layout.
    pub strided: Option<(Vec<Option<i64>>, Option<i64>)>,
    /// Any other layout and the memory space, as they are written.
    pub attributes: Vec<&'t str>,
}

impl<'t> Type<'t> {
    /// The element type of a vector; any other type is its own.
    pub fn scalar(&self) -> &Type<'t> {
        match self {
            Type::Vector(_, element) => element,
            other => other,
        }
    }

    pub(super) fn parse(text: &mut Cursor<'t>) -> Parsed<Self> {
        text.nested(Self::parse_at_this_depth)
    }

    fn parse_at_this_depth(text: &mut Cursor<'t>) -> Parsed<Self> {
        let is_function = text.peek() == b'(';
        let start = text.position;
        if is_function {
            text.group()?;
            text.expect("->")?;
            if text.peek() == b'(' {
                _ = text.group()?
            } else {
                _ = Type::parse(text)?
            }
            return Ok(Type::Other(text.since(start)));
        }
        text.eat("!");
        let name = text.identifier()?;
        // Inside an LLVM type, other LLVM types drop their prefix.
        Ok(match name.strip_prefix("llvm.").unwrap_or(name) {
            "index" => Type::Index,
            "vector" | "tensor" => {
                text.expect("<")?;
                let shape = parse_shape(text)?.into_iter().collect::<Option<_>>();
                let shape = shape.ok_or_else(|| text.error("a vector has a dynamic size"))?;
                let element = Type::parse(text)?;
                text.expect(">")?;
                Type::Vector(shape, Box::new(element))
            }
            "memref" => Type::MemRef(MemRef::parse(text)?),
            "ptr" if text.touches(b'<') => {
                text.expect("<")?;
                let space = text.integer()?;
                text.expect(">")?;
                Type::Pointer(space)
            }
            "ptr" => Type::Pointer(0),
            "struct" => {
                text.expect("<(")?;
                let fields = text.list(")", Type::parse)?;
                text.expect(">")?;
                Type::Struct(fields)
            }
            "array" => {
                text.expect("<")?;
                let length = text.integer()?;
                text.expect("x")?;
                let element = Type::parse(text)?;
                text.expect(">")?;
                Type::Array(length, Box::new(element))
            }
            _ if text.touches(b'<') => {
                text.group()?;
                Type::Other(text.since(start))
            }
            _ => Type::number(name).unwrap_or(Type::Other(text.since(start))),
        })
    }

    fn number(name: &str) -> Option<Self> {
        if let Some(format) = &Float::from_mlir(name) {
            return Some(Type::Float(*format));
        }
        let bits = name.trim_start_matches(['s', 'u']).strip_prefix('i')?.parse().ok()?;
        (bits > 0).then_some(Type::Int(bits))
    }
}

fn parse_shape(text: &mut Cursor) -> Parsed<Vec<Option<u64>>> {
    let mut shape = Vec::new();
    while matches!(text.peek(), b'?' | b'0'..=b'9') {
        shape.push(maybe_dynamic(text)?);
        text.expect("x")?;
    }
    Ok(shape)
}

fn maybe_dynamic<T: std::str::FromStr>(text: &mut Cursor) -> Parsed<Option<T>> {
    if text.eat("?") { Ok(None) } else { text.integer().map(Some) }
}

impl<'t> MemRef<'t> {
    fn parse(text: &mut Cursor<'t>) -> Parsed<Self> {
        text.expect("<")?;
        let shape = parse_shape(text)?;
        let element = Box::new(Type::parse(text)?);
        let mut memref = MemRef { shape, element, strided: None, attributes: Vec::new() };
        while text.eat(",") {
            if text.eat("strided<[") {
                let strides = text.list("]", maybe_dynamic)?;
                let offset = if text.eat(", offset:") { maybe_dynamic(text)? } else { Some(0) };
                text.expect(">")?;
                memref.strided = Some((strides, offset));
            } else {
                let start = text.position;
                super::Attribute::parse(text)?;
                memref.attributes.push(text.since(start));
            }
        }
        text.expect(">")?;
        Ok(memref)
    }
}

impl fmt::Display for Type<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Type::Int(bits) => write!(f, "i{bits}"),
            Type::Index => f.write_str("index"),
            Type::Float(format) => f.write_str(format.mlir_name()),
            Type::Vector(shape, element) => {
                f.write_str("vector<")?;
                shape.iter().try_for_each(|size| write!(f, "{size}x"))?;
                write!(f, "{element}>")
            }
            Type::MemRef(memref) => write!(f, "memref of {}", memref.element),
            Type::Pointer(space) => write!(f, "!llvm.ptr<{space}>"),
            Type::Struct(_) => f.write_str("!llvm.struct"),
            Type::Array(length, element) => write!(f, "!llvm.array<{length} x {element}>"),
            Type::Other(text) => f.write_str(text),
        }
    }
}
