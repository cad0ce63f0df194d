//! The syntax of PTX statements. What an instruction means is `crate::gpu`'s business.

mod parser;
mod token;

pub use parser::parse_statements;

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
    /// Any other directive, by name.
    Directive(String),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Instruction {
    pub guard: Option<Operand>,
    /// With all its modifiers, such as `ld.shared.v2.b32`.
    pub opcode: String,
    pub operands: Vec<Operand>,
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
    /// `a+4`
    Sum(Box<Operand>, Box<Operand>),
    /// `d|p`
    Pair(Box<Operand>, Box<Operand>),
    /// `{a, b}`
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
