//! The syntax of a whole module: its directives, variables and functions (chapters 5, 7 and 11).

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};

use super::parser::{Bookmark, Parsed, Parser};
use super::token::Token;
use super::{Body, Operand, Position, Statement, for_each_statement};
use crate::HasRoom;

#[derive(Debug, Default)]
pub struct Module {
    pub text: Arc<str>,
    pub version: Version,
    /// The architecture, such as `sm_90a`.
    pub target: (String, Position),
    pub address_bits: u32,
    pub files: BTreeMap<u32, String>,
    pub variables: Vec<Variable>,
    pub functions: Vec<Function>,
    /// `.alias`: a function that is only declared, and the one that it stands for.
    pub aliases: Vec<[String; 2]>,
    /// The global and constant variables that functions declare.
    pub statics: Vec<Variable>,
}

/// Of the PTX ISA.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version(pub u32, pub u32);

impl Version {
    pub fn named(text: &str) -> Option<Version> {
        let (major, minor) = text.split_once('.')?;
        Some(Version(major.parse().ok()?, minor.parse().ok()?))
    }
}

impl std::fmt::Display for Version {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}.{}", self.0, self.1)
    }
}

#[derive(Debug)]
pub struct Function {
    pub name: String,
    pub is_entry: bool,
    pub results: Vec<Variable>,
    pub parameters: Vec<Variable>,
    /// Such as `.reqntid`, with their numbers.
    pub directives: BTreeMap<String, Vec<u32>>,
    /// Absent if it is only declared.
    pub body: Option<Body>,
    pub at: Position,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Variable {
    pub name: String,
    /// Like `ty`, without the dot.
    pub space: String,
    pub ty: String,
    pub alignment: Option<u32>,
    /// The elements of all its dimensions and its vector together. Absent for `name[]`.
    pub count: Option<u64>,
    /// In row-major order. A name stands for its variable's generic address.
    pub values: Vec<Operand>,
    pub is_pointer: bool,
    /// The base-2 logarithm of a vector type's length.
    pub vector_shift: u32,
    /// The elements under one index of a dimension whose size is left out.
    pub row: u64,
    pub dimensions: u32,
    pub is_extern: bool,
    pub at: Position,
}

impl Variable {
    /// Whether it is a texture, a sampler or a surface (5.3).
    pub fn is_opaque(&self) -> bool {
        matches!(&*self.ty, "texref" | "samplerref" | "surfref")
    }
}

impl Function {
    /// None for one that is only declared.
    pub fn statements(&self) -> &[Statement] {
        self.body.as_ref().map_or(&[], Body::statements)
    }
}

/// Reads all of it, so that any function's error is found. `follow` sees the module after each
/// function, while that one's tree is still there.
pub fn parse_module(
    text: &str,
    has_room: HasRoom,
    follow: &mut dyn FnMut(&Module),
) -> Parsed<Module> {
    let mut parser = Parser::new(text, Bookmark::START, has_room)?;
    let mut module = Module { text: text.into(), ..Module::default() };
    parser.keyword(".version")?;
    module.version = Version::named(parser.text()).ok_or_else(|| parser.expected("a version"))?;
    parser.advance()?;
    parser.keyword(".target")?;
    loop {
        let (at, name) = (parser.at, parser.word("a target")?);
        if name.starts_with("sm_") || module.target.0.is_empty() {
            module.target = (name.to_owned(), at);
        }
        if !parser.eat(b',')? {
            break;
        }
    }
    while parser.token.is_some() {
        let functions = module.functions.len();
        parser.declaration(&mut module)?;
        if module.functions.len() > functions {
            follow(&module);
        }
    }
    Ok(module)
}

impl Parser<'_> {
    fn keyword(&mut self, name: &str) -> Parsed<()> {
        if self.token == Some(Token::Directive(name)) {
            self.advance()
        } else {
            Err(self.expected(&format!("`{name}`")))
        }
    }

    /// Passes over everything up to the first `open`, and then to its `close`.
    fn skip_group(&mut self, open: u8, close: u8) -> Parsed<()> {
        let mut depth = 0u64;
        loop {
            match self.token {
                None => return self.expect(close),
                Some(Token::Mark(mark)) if mark == close && depth <= 1 => return self.advance(),
                Some(Token::Mark(mark)) => {
                    depth = depth + u64::from(mark == open) - u64::from(mark == close)
                }
                _ => self.skip_embedded_source(),
            }
            self.advance()?;
        }
    }

    fn declaration(&mut self, module: &mut Module) -> Parsed<()> {
        let mut is_extern = false;
        while let Some(Token::Directive(linkage @ (".visible" | ".extern" | ".weak" | ".common"))) =
            self.token
        {
            is_extern |= linkage == ".extern";
            self.advance()?;
        }
        let Some(Token::Directive(name)) = self.token else {
            return Err(self.expected("a directive"));
        };
        match name {
            ".global" | ".const" | ".shared" | ".align" => {
                module.variables.extend(self.variables(is_extern)?)
            }
            ".entry" | ".func" => {
                let function = self.function(name == ".entry", module)?;
                module.functions.push(function)
            }
            ".section" | ".nv_intermediate_source_section" => self.skip_group(b'{', b'}')?,
            ".pragma" => self.skip_group(0, b';')?,
            ".alias" => {
                let alias = self.advance().and_then(|()| self.word("a function's name"))?;
                let meant = self.expect(b',').and_then(|()| self.word("a function's name"))?;
                module.aliases.push([alias, meant].map(str::to_owned));
                self.expect(b';')?
            }
            ".address_size" => {
                module.address_bits = self.advance().and_then(|()| self.number("32 or 64"))?
            }
            ".file" => {
                let number = self.advance().and_then(|()| self.number("a file's number"))?;
                let mut path = std::path::PathBuf::new();
                while let Some(Token::String(part)) = self.token {
                    path.push(unescape(&part[1..part.len() - 1]));
                    self.advance()?;
                }
                while self.eat(b',')? {
                    self.number::<u64>("a time or a size")?;
                }
                module.files.insert(number, path.to_string_lossy().into_owned());
            }
            _ => return Err(self.expected("a variable or a function")),
        }
        Ok(())
    }

    fn function(&mut self, is_entry: bool, module: &mut Module) -> Parsed<Function> {
        self.advance()?;
        if self.token == Some(Token::Directive(".attribute")) {
            self.skip_group(b'(', b')')?;
        }
        let formals = |parser: &mut Self| match parser.eat(b'(')? {
            true => parser.list(b')', |parser| parser.kind().and_then(|kind| parser.named(kind))),
            false => Ok(Vec::new()),
        };
        let results = formals(self)?;
        let (at, name) = (self.at, self.word("a function's name")?.to_owned());
        let (parameters, mut directives) = (formals(self)?, BTreeMap::new());
        while let Some(Token::Directive(directive)) = self.token {
            if directive == ".pragma" {
                self.skip_group(0, b';')?;
                continue;
            }
            self.advance()?;
            let mut numbers = Vec::new();
            while matches!(self.token, Some(Token::Number(_) | Token::String(_)))
                || self.token == Some(Token::Word("WARP_SZ"))
                || self.eat(b',')?
            {
                match self.token {
                    Some(Token::String(_)) if directive == ".language" => self.advance()?,
                    _ => numbers.push(self.number("a count")?),
                }
            }
            directives.insert(directive.to_owned(), numbers);
        }
        let body = match self.eat(b';')? {
            true => None,
            false => Some(self.expect(b'{').and_then(|()| self.function_body(module))?),
        };
        Ok(Function { name, is_entry, results, parameters, directives, body, at })
    }

    /// Notes what the module must know of it. Only the last function's tree is kept.
    fn function_body(&mut self, module: &mut Module) -> Parsed<Body> {
        if let Some(earlier) = module.functions.iter_mut().rev().find_map(|it| it.body.as_mut()) {
            self.room.held =
                self.room.held.saturating_sub(earlier.tree.take().map_or(0, |_| earlier.cost()));
        }
        let (start, statements) = (self.bookmark(), self.body()?);
        for_each_statement(&statements, &mut |statement| {
            if let Statement::Variables(own) = statement {
                let is_static = |it: &&Variable| matches!(&*it.space, "global" | "const");
                module.statics.extend(own.iter().filter(is_static).cloned());
            }
        });
        let (text, end) = (Arc::clone(&module.text), self.bookmark().offset);
        Ok(Body { text, start, end, tree: OnceLock::from(statements) })
    }

    /// One declaration, up to and including its `;`.
    pub fn variables(&mut self, is_extern: bool) -> Parsed<Vec<Variable>> {
        let (kind, mut variables) = (Variable { is_extern, ..self.kind()? }, Vec::new());
        loop {
            let mut variable = self.named(kind.clone())?;
            if kind.is_opaque() && self.eat(b'=')? {
                self.skip_group(b'{', b'}')?;
            } else if self.eat(b'=')? {
                let parts = if self.eat(b'{')? {
                    self.list(b'}', Self::initializer)?
                } else {
                    vec![self.initializer()?]
                };
                let rows = parts.iter().filter(|part| variable.row == 1 || !part.1).count() as u64;
                variable.values = parts.into_iter().flat_map(|part| part.0).collect();
                let rows = (variable.values.len() as u64).div_ceil(variable.row.max(1)).max(rows);
                variable.count = variable.count.or(Some(rows.saturating_mul(variable.row)));
            }
            if self.token == Some(Token::Mark(b'<')) && variable.values.is_empty() {
                let names = self.numbered(&variable.name)?;
                variables
                    .extend(names.into_iter().map(|name| Variable { name, ..variable.clone() }));
            } else {
                variables.push(variable);
            }
            if !self.eat(b',')? {
                return self.expect(b';').map(|()| variables);
            }
        }
    }

    /// What comes before a variable's name.
    fn kind(&mut self) -> Parsed<Variable> {
        let mut kind = Variable { count: Some(1), ..Variable::default() };
        while let Some(Token::Directive(name)) = self.token {
            self.advance()?;
            match &name[1..] {
                space if kind.space.is_empty() && space != "align" => kind.space = space.to_owned(),
                "attribute" => self.skip_group(b'(', b')')?,
                "ptr" => kind.is_pointer = true,
                // After `.ptr`, these are about what it points to.
                "global" | "shared" | "local" | "const" if kind.is_pointer => {}
                "align" if kind.is_pointer => _ = self.number::<u32>("an alignment")?,
                "align" => kind.alignment = Some(self.number("an alignment")?),
                "v2" => (kind.count, kind.vector_shift) = (Some(2), 1),
                "v4" => (kind.count, kind.vector_shift) = (Some(4), 2),
                ty => kind.ty = ty.to_owned(),
            }
        }
        if kind.ty.is_empty() { Err(self.expected("a state space and a type")) } else { Ok(kind) }
    }

    fn named(&mut self, kind: Variable) -> Parsed<Variable> {
        let (at, name) = (self.at, self.word("a variable's name")?.to_owned());
        let (mut row, mut is_open, mut dimensions) = (kind.count.unwrap_or(1), false, 0u32);
        while self.eat(b'[')? {
            dimensions = dimensions.saturating_add(1);
            if self.eat(b']')? {
                is_open = true;
            } else {
                row = row.saturating_mul(self.number("a size")?);
                self.expect(b']')?;
            }
        }
        Ok(Variable { name, count: (!is_open).then_some(row), row, dimensions, at, ..kind })
    }

    /// The values, and whether that is one without braces. `ptxas` does not pad a short row.
    fn initializer(&mut self) -> Parsed<(Vec<Operand>, bool)> {
        if self.eat(b'{')? {
            let parts = self.list(b'}', Self::initializer)?;
            return Ok((parts.into_iter().flat_map(|part| part.0).collect(), false));
        }
        let mut value = self.initial_value()?;
        // `0xFF00(x)` is a byte of `x` (5.4.4).
        if matches!(value, Operand::Integer(_)) && self.eat(b'(')? {
            value = Operand::Pair(value.into(), self.initial_value()?.into());
            self.expect(b')')?;
        }
        Ok((vec![value], true))
    }

    fn initial_value(&mut self) -> Parsed<Operand> {
        if self.token != Some(Token::Word("generic")) {
            return self.operand();
        }
        // It is no keyword, so a variable may have that name.
        let mut name = self.word("`generic`")?;
        if self.eat(b'(')? {
            name = self.word("a variable")?;
            self.expect(b')')?;
        }
        let name = Operand::Name(name.to_owned());
        Ok(if self.eat(b'+')? { Operand::Sum(name.into(), self.operand()?.into()) } else { name })
    }
}

/// Compilers write each byte of a path that is not ASCII as three octal digits.
fn unescape(text: &str) -> String {
    let (mut bytes, mut rest) = (Vec::new(), text.as_bytes());
    loop {
        let (byte, tail) = match rest {
            [b'\\', a @ b'0'..=b'3', b @ b'0'..=b'7', c @ b'0'..=b'7', tail @ ..] => {
                ((a & 7) << 6 | (b & 7) << 3 | c & 7, tail)
            }
            [b'\\', byte @ (b'\\' | b'"'), tail @ ..] | [byte, tail @ ..] => (*byte, tail),
            [] => return String::from_utf8_lossy(&bytes).into_owned(),
        };
        bytes.push(byte);
        rest = tail;
    }
}
