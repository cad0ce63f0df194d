//! Builtin attributes. A dialect's own stay as text.

use tilesim_isa::number::{Float, low_mask};

use super::Type;
use super::cursor::{Cursor, Parsed, unescape};

#[derive(Clone, Debug, PartialEq)]
pub enum Attribute<'t> {
    Unit,
    /// An integer, a boolean, or the bits of a float that was written in hexadecimal.
    Int(i128),
    Float(f64),
    /// With its escapes still in place; see [`Attribute::string`].
    String(&'t str),
    Symbol(&'t str),
    /// `[…]` or `array<…>`.
    List(Vec<Attribute<'t>>),
    Dictionary(Vec<(&'t str, Attribute<'t>)>),
    /// The contents of `dense<…>`; see [`Attribute::dense_bits`].
    Dense(Box<Attribute<'t>>),
    Type(Type<'t>),
    /// `#name<body>` or `affine_map<body>`. The body is empty if there is none.
    Dialect {
        name: &'t str,
        body: &'t str,
    },
}

pub(super) fn lookup<'a, 't>(
    entries: &'a [(&'t str, Attribute<'t>)],
    name: &str,
) -> Option<&'a Attribute<'t>> {
    entries.iter().find(|entry| entry.0 == name).map(|entry| &entry.1)
}

impl<'t> Attribute<'t> {
    pub fn integer(&self) -> Option<i64> {
        match self {
            Attribute::Int(value) => i64::try_from(*value).ok(),
            _ => None,
        }
    }

    /// Whether this is `true` or a unit attribute.
    pub fn is_set(&self) -> bool {
        matches!(self, Attribute::Unit | Attribute::Int(1))
    }

    pub fn list(&self) -> Option<&[Attribute<'t>]> {
        match self {
            Attribute::List(items) => Some(items),
            _ => None,
        }
    }

    pub fn integers(&self) -> Option<Vec<i64>> {
        self.list()?.iter().map(Attribute::integer).collect()
    }

    /// A string's or a symbol's text.
    pub fn string(&self) -> Option<String> {
        match self {
            Attribute::String(raw) | Attribute::Symbol(raw) => Some(unescape(raw)),
            _ => None,
        }
    }

    /// The case of an enumeration: `x` for both `#gpu.dim<x>` and `#gpu<dim x>`.
    pub fn case(&self) -> Option<&'t str> {
        match self {
            Attribute::Dialect { body, .. } => body.rsplit(' ').next(),
            _ => None,
        }
    }

    /// The bits of a scalar constant of type `ty`, zero-extended.
    pub fn bits(&self, ty: &Type) -> Option<u64> {
        match (self, ty) {
            (Attribute::Int(value), _) => Some(*value as u64 & low_mask(width(ty)?)),
            (Attribute::Float(value), Type::Float(format)) => Some(Float::encode(*format, *value)),
            _ => None,
        }
    }

    /// The elements of a dense constant in row-major order; a splat has just one.
    pub fn dense_bits(&self, element: &Type) -> Option<Vec<u64>> {
        let Attribute::Dense(contents) = self else { return None };
        let mut elements = Vec::new();
        contents.collect_bits(element, &mut elements)?;
        Some(elements)
    }

    fn collect_bits(&self, element: &Type, out: &mut Vec<u64>) -> Option<()> {
        match self {
            Attribute::List(items) => {
                items.iter().try_for_each(|item| item.collect_bits(element, out))?
            }
            // Large constants are printed as their little-endian bytes, whole bytes to an element.
            Attribute::String(hex) => {
                let bits = width(element).filter(|&bits| bits > 1)?;
                let digits = 2 * bits.div_ceil(8) as usize;
                for chunk in hex.strip_prefix("0x")?.as_bytes().chunks(digits) {
                    let reversed =
                        u64::from_str_radix(std::str::from_utf8(chunk).ok()?, 16).ok()?;
                    out.push((reversed.swap_bytes() >> (64 - 4 * digits)) & low_mask(bits));
                }
            }
            scalar => out.push(scalar.bits(element)?),
        }
        Some(())
    }

    pub(super) fn parse(text: &mut Cursor<'t>) -> Parsed<Self> {
        let attribute = match text.peek() {
            b'"' => Attribute::String(text.raw_string()?),
            b'-' | b'0'..=b'9' => Self::parse_number(text)?,
            _ if text.eat("[") => return text.list("]", Self::parse).map(Attribute::List),
            _ if text.eat("{") => return Self::parse_entries(text).map(Attribute::Dictionary),
            _ if text.eat("@") => return Self::parse_name(text).map(Attribute::Symbol),
            _ if text.eat("#") => return Self::parse_dialect(text),
            _ if text.eat("true") => return Ok(Attribute::Int(1)),
            _ if text.eat("false") => return Ok(Attribute::Int(0)),
            _ if text.eat("unit") => return Ok(Attribute::Unit),
            _ if text.eat("affine_map") => {
                return Ok(Attribute::Dialect { name: "affine_map", body: text.group()? });
            }
            _ if text.eat("array<") => {
                Type::parse(text)?;
                text.eat(":");
                return text.list(">", Self::parse).map(Attribute::List);
            }
            _ if text.eat("dense<") => {
                let contents = text.list(">", Self::parse)?;
                Attribute::Dense(Box::new(Attribute::List(contents)))
            }
            _ => return Type::parse(text).map(Attribute::Type),
        };
        // A constant's type is its operation's result type, so it need not be kept.
        if text.eat(":") {
            Type::parse(text)?;
        }
        Ok(attribute)
    }

    /// The rest of a dictionary, after its `{`.
    pub(super) fn parse_entries(text: &mut Cursor<'t>) -> Parsed<Vec<(&'t str, Self)>> {
        text.list("}", |text| {
            let name = Self::parse_name(text)?;
            Ok((name, if text.eat("=") { Self::parse(text)? } else { Attribute::Unit }))
        })
    }

    fn parse_name(text: &mut Cursor<'t>) -> Parsed<&'t str> {
        if text.peek() == b'"' { text.raw_string() } else { text.identifier() }
    }

    fn parse_dialect(text: &mut Cursor<'t>) -> Parsed<Self> {
        let name = text.identifier()?;
        let body = if text.touches(b'<') { text.group()? } else { "" };
        Ok(Attribute::Dialect { name, body })
    }

    fn parse_number(text: &mut Cursor<'t>) -> Parsed<Self> {
        let literal =
            text.take_while(|b| b.is_ascii_alphanumeric() || matches!(b, b'.' | b'+' | b'-'));
        let number = match literal.strip_prefix("0x") {
            Some(hex) => i128::from_str_radix(hex, 16).ok().map(Attribute::Int),
            None if literal.contains('.') => literal.parse().ok().map(Attribute::Float),
            None => literal.parse().ok().map(Attribute::Int),
        };
        number.ok_or_else(|| text.error(format!("`{literal}` is not a number")))
    }
}

fn width(ty: &Type) -> Option<u32> {
    match ty {
        Type::Int(bits @ ..=64) => Some(*bits),
        Type::Index => Some(64),
        Type::Float(format) => Some(format.bits()),
        _ => None,
    }
}
