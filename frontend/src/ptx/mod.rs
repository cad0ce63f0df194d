//! The syntax of PTX. What an instruction means is `crate::gpu`'s business.

mod body;
mod constant;
mod module;
mod operand;
mod parser;
mod room;
mod token;

pub use body::{Body, for_each_statement};
pub use module::{Function, Module, Variable, Version, parse_module};
pub use parser::parse_statements;
pub use room::NO_ROOM;

#[derive(Clone, Debug, PartialEq)]
pub enum Statement {
    /// `{ … }`, which hides its registers and labels.
    Scope(Vec<Statement>),
    /// `.reg .b32 a, r<4>;`, with the count of each parameterised name.
    Registers {
        ty: String,
        names: Vec<(String, Option<u32>)>,
    },
    Label(String),
    Instruction(Instruction),
    Variables(Vec<Variable>),
    Location(Location),
    /// `name: .branchtargets a, b;`
    BranchTargets(String, Vec<String>),
    /// Any other directive, by name.
    Directive(String),
}

/// `.loc`. A place is a file's number, a line and a column.
#[derive(Clone, Debug, PartialEq)]
pub struct Location {
    pub own: [u32; 3],
    pub inlined_at: Option<[u32; 3]>,
    /// The callers that LLVM lists in a comment where it writes no `inlined_at`, as under
    /// Triton 3.6. Each is a file's name without its folders and a line. The nearest comes first.
    pub noted_callers: Vec<(String, u32)>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Instruction {
    pub guard: Option<Operand>,
    /// With all its modifiers, such as `ld.shared.v2.b32`.
    pub opcode: String,
    pub operands: Vec<Operand>,
    pub at: Position,
}

/// Both count from 1.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Position {
    pub line: usize,
    pub column: usize,
}

impl Position {
    pub fn error(self, cause: impl Into<String>) -> SyntaxError {
        SyntaxError { line: self.line, column: self.column, cause: cause.into() }
    }
}

impl Instruction {
    /// Without its modifiers.
    pub fn mnemonic(&self) -> &str {
        self.opcode.split('.').next().unwrap_or_default()
    }
}

impl Operand {
    pub fn for_each_name<'o>(&'o self, visit: &mut impl FnMut(&'o str)) {
        match self {
            Operand::Name(name) => visit(name),
            Operand::Not(inner) | Operand::Negated(inner) | Operand::Selected(inner, _) => {
                inner.for_each_name(visit)
            }
            Operand::Sum(a, b) | Operand::Pair(a, b) | Operand::Element(a, b) => {
                [a, b].iter().for_each(|it| it.for_each_name(visit))
            }
            Operand::Vector(all) | Operand::Address(all) => {
                all.iter().for_each(|it| it.for_each_name(visit))
            }
            _ => {}
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Operand {
    /// A register, a special register or a label.
    Name(String),
    /// `$3`, an operand of the inline assembly.
    Argument(usize),
    /// Two's complement.
    Integer(u64),
    /// `0f3F800000`
    F32(u32),
    /// `0d…`, or a decimal literal.
    F64(u64),
    /// `_`
    Sink,
    /// `!p`
    Not(Box<Operand>),
    /// `-a`, which only `vmad` takes
    Negated(Box<Operand>),
    /// `a.b3` or `a.h10`, which only the video instructions take. The selector has no dot.
    Selected(Box<Operand>, Box<str>),
    /// `a+4`
    Sum(Box<Operand>, Box<Operand>),
    /// `array[index]`: an address in `ld` and `st`, and that address as a value elsewhere (6.4.2)
    Element(Box<Operand>, Box<Operand>),
    /// `d|p`
    Pair(Box<Operand>, Box<Operand>),
    /// `{a, b}`, or the `(a, b)` of a call
    Vector(Vec<Operand>),
    /// `[a]`, or `[map, {x, y}]`
    Address(Vec<Operand>),
}

/// Lines and columns count from 1.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("malformed PTX at line {line}, column {column}: {cause}")]
pub struct SyntaxError {
    pub line: usize,
    pub column: usize,
    pub cause: String,
}

/// The place of the element that a vector's suffix names (6.4.3).
pub fn element_number(suffix: &str) -> Option<usize> {
    ["x", "y", "z", "w", "r", "g", "b", "a"].iter().position(|&it| it == suffix).map(|at| at % 4)
}
