//! A reader for MLIR's generic form. It knows the builtin types and attributes, and no dialect.

mod attribute;
mod cursor;
mod location;
mod parser;
#[cfg(test)]
mod tests;
mod types;

use tilesim_isa::{Site, SiteId, Sites, Unsupported};

pub use attribute::Attribute;
pub use types::{MemRef, Type};

use crate::Error;

/// In a list of sizes, one that is not known until the kernel runs.
pub const DYNAMIC: i64 = i64::MIN;

/// A parsed module, which borrows from its text.
#[derive(Debug)]
pub struct Module<'t> {
    /// The outermost operation, `builtin.module`.
    pub root: Operation<'t>,
    pub sites: Sites,
    values: Vec<ValueInfo<'t>>,
}

/// An SSA value. A module's values are numbered from 0 without gaps.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Value(u32);

impl Value {
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

#[derive(Debug)]
struct ValueInfo<'t> {
    ty: std::rc::Rc<Type<'t>>,
    name: Option<&'t str>,
}

#[derive(Debug)]
pub struct Operation<'t> {
    pub name: &'t str,
    pub operands: Vec<Value>,
    pub results: Vec<Value>,
    /// Properties and attributes alike.
    pub attributes: Vec<(&'t str, Attribute<'t>)>,
    pub regions: Vec<Region<'t>>,
    /// The operation's own line, or else that of the nearest enclosing operation that has one.
    pub site: SiteId,
}

/// A region of at most one block: Mosaic's control flow is structured.
#[derive(Debug, Default)]
pub struct Region<'t> {
    pub arguments: Vec<Value>,
    pub operations: Vec<Operation<'t>>,
}

impl<'t> Module<'t> {
    /// Parses `text`. Operations with no line, in themselves or around them, get `call_site`.
    pub fn parse(text: &'t str, call_site: &Site) -> Result<Self, Error> {
        parser::parse(text, call_site)
    }

    pub fn value_count(&self) -> usize {
        self.values.len()
    }

    pub fn type_of(&self, value: Value) -> &Type<'t> {
        &self.values[value.index()].ty
    }

    /// The name that a value's location gives it, such as a kernel's parameter name.
    pub fn name_of(&self, value: Value) -> Option<&'t str> {
        self.values[value.index()].name
    }

    /// The module's `func.func` operations.
    pub fn functions(&self) -> impl Iterator<Item = &Operation<'t>> {
        let operations = self.root.regions.iter().flat_map(|region| &region.operations);
        operations.filter(|op| op.name == "func.func")
    }

    pub fn unsupported(&self, site: SiteId, what: impl Into<String>) -> Error {
        Unsupported { what: what.into(), site: self.sites[site].clone() }.into()
    }

    pub fn invalid(&self, site: SiteId, cause: impl Into<String>) -> Error {
        Error::Invalid { cause: cause.into(), site: self.sites[site].clone() }
    }
}

impl<'t> Operation<'t> {
    pub fn attribute(&self, name: &str) -> Option<&Attribute<'t>> {
        attribute::lookup(&self.attributes, name)
    }

    /// The operands in the groups that `operandSegmentSizes` gives, if it fits them.
    pub fn operand_segments(&self) -> Option<Vec<&[Value]>> {
        let sizes = self.attribute("operandSegmentSizes")?.integers()?;
        let mut rest = self.operands.as_slice();
        let segments = sizes.iter().map(|&size| rest.split_off(..usize::try_from(size).ok()?));
        segments.collect::<Option<_>>().filter(|_| rest.is_empty())
    }
}
