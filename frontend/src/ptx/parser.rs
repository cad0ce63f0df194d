//! Recursive descent over PTX statements.

use logos::{Lexer, Logos};

use super::constant::Constant;
use super::room::{NO_ROOM, Room};
use super::token::Token;
use super::{Instruction, Location, Operand, Position, Statement, SyntaxError};
use crate::HasRoom;

const MAX_NESTING: u32 = 32;
/// For the variables and labels that `name<count>` stands for.
const MAX_SPELT_OUT_BYTES: u64 = 32 << 20;
/// LLVM's comments around an inline assembly end so.
const ASSEMBLY: &str = " inline asm";

pub(super) type Parsed<T> = Result<T, SyntaxError>;

/// Parses a sequence of statements, such as the text of an inline assembly.
pub fn parse_statements(text: &str) -> Parsed<Vec<Statement>> {
    let mut parser = Parser::new(text, Bookmark::START, |_| true)?;
    let mut statements = Vec::new();
    while parser.token.is_some() {
        statements.extend(parser.statement()?);
    }
    Ok(statements)
}

pub(super) struct Parser<'t> {
    lexer: Lexer<'t, Token<'t>>,
    /// `None` at the end of the text.
    pub token: Option<Token<'t>>,
    /// The token's place, and its first byte.
    pub at: Position,
    offset: usize,
    depth: u32,
    /// Whether the token is between the comments that LLVM puts around an inline assembly.
    is_in_assembly: bool,
    spelt_out: u64,
    pub room: Room,
}

/// A token at which parsing can start again.
#[derive(Clone, Copy, Debug)]
pub(super) struct Bookmark {
    pub offset: usize,
    at: Position,
    is_in_assembly: bool,
}

impl Bookmark {
    pub const START: Bookmark =
        Bookmark { offset: 0, at: Position { line: 1, column: 1 }, is_in_assembly: false };
}

impl<'t> Parser<'t> {
    pub fn new(text: &'t str, start: Bookmark, has_room: HasRoom) -> Parsed<Self> {
        let (Bookmark { offset, at, is_in_assembly }, mut lexer) = (start, Token::lexer(text));
        lexer.bump(offset);
        let (room, depth, spelt_out) = (Room::new(offset, has_room), 0, 0);
        let mut parser =
            Parser { lexer, token: None, at, offset, depth, is_in_assembly, spelt_out, room };
        parser.advance().map(|()| parser)
    }

    pub fn bookmark(&self) -> Bookmark {
        Bookmark { offset: self.offset, at: self.at, is_in_assembly: self.is_in_assembly }
    }

    fn error(&self, cause: String) -> SyntaxError {
        self.at.error(cause)
    }

    /// Of the token.
    pub fn text(&self) -> &'t str {
        self.lexer.slice()
    }

    pub fn expected(&self, what: &str) -> SyntaxError {
        self.error(match self.token {
            Some(_) => format!("expected {what}, found `{}`", self.lexer.slice()),
            None => format!("expected {what}, found the end of the text"),
        })
    }

    pub fn advance(&mut self) -> Parsed<()> {
        let next = self.lexer.next().transpose();
        let passed = std::mem::replace(&mut self.offset, self.lexer.span().start)..self.offset;
        let passed = &self.lexer.source()[passed];
        // Only a comment or a string can have the mark, which is longer than most that is passed.
        if passed.len() > ASSEMBLY.len()
            && passed.contains('/')
            && passed.contains(ASSEMBLY)
            && let Some((before, _)) = passed.rsplit_once(ASSEMBLY)
        {
            self.is_in_assembly = before.ends_with("begin");
        }
        for byte in passed.bytes() {
            match byte {
                b'\n' => self.at = Position { line: self.at.line + 1, column: 1 },
                // The later bytes of a letter.
                0x80..0xc0 => {}
                _ => self.at.column += 1,
            }
        }
        self.room
            .reach(self.lexer.source(), self.offset)
            .ok_or_else(|| self.error(NO_ROOM.into()))?;
        self.token =
            next.map_err(|()| self.error(format!("unexpected `{}`", self.lexer.slice())))?;
        Ok(())
    }

    pub fn eat(&mut self, mark: u8) -> Parsed<bool> {
        let found = self.token == Some(Token::Mark(mark));
        if found {
            self.advance()?;
        }
        Ok(found)
    }

    pub fn expect(&mut self, mark: u8) -> Parsed<()> {
        if self.eat(mark)? {
            Ok(())
        } else {
            Err(self.expected(&format!("`{}`", char::from(mark))))
        }
    }

    pub fn word(&mut self, what: &str) -> Parsed<&'t str> {
        let Some(Token::Word(word)) = self.token else { return Err(self.expected(what)) };
        self.advance().map(|()| word)
    }

    /// A word and the modifiers after it. White space may stand before any of them.
    pub fn with_modifiers(&mut self, what: &str) -> Parsed<String> {
        let mut whole = self.word(what)?.to_owned();
        while let Some(Token::Directive(modifier)) = self.token {
            whole.push_str(modifier);
            self.advance()?;
        }
        Ok(whole)
    }

    pub fn nested<T>(&mut self, parse: impl FnOnce(&mut Self) -> Parsed<T>) -> Parsed<T> {
        if self.depth == MAX_NESTING {
            return Err(self.error(format!("nested more than {MAX_NESTING} deep")));
        }
        self.depth += 1;
        let parsed = parse(self);
        self.depth -= 1;
        parsed
    }

    /// Comma-separated items up to and including `close`.
    pub fn list<T>(&mut self, close: u8, item: fn(&mut Self) -> Parsed<T>) -> Parsed<Vec<T>> {
        let mut items = Vec::new();
        while !self.eat(close)? {
            if !items.is_empty() && !self.eat(b',')? {
                return Err(self.expected(&format!("`,` or `{}`", char::from(close))));
            }
            items.push(self.nested(item)?);
        }
        Ok(items)
    }

    /// The statements up to and including a `}`.
    pub fn body(&mut self) -> Parsed<Vec<Statement>> {
        let mut body = Vec::new();
        while !self.eat(b'}')? {
            body.extend(self.nested(Self::statement)?);
        }
        Ok(body)
    }

    pub fn number<T: TryFrom<u64>>(&mut self, what: &str) -> Parsed<T> {
        let number = match self.token {
            Some(Token::Number(text)) => Constant::literal(text).and_then(Constant::bits),
            Some(Token::Word("WARP_SZ")) => Some(32),
            _ => None,
        };
        let Some(number) = number else { return Err(self.expected(what)) };
        let number = T::try_from(number).map_err(|_| self.expected(what))?;
        self.advance().map(|()| number)
    }

    /// `None` for an empty statement.
    fn statement(&mut self) -> Parsed<Option<Statement>> {
        if self.eat(b';')? {
            return Ok(None);
        }
        if self.eat(b'{')? {
            return self.body().map(Statement::Scope).map(Some);
        }
        if let Some(Token::Directive(name)) = self.token {
            return self.directive(name).map(Some);
        }
        let at = self.at;
        let guard = if self.eat(b'@')? { Some(self.simple_operand()?) } else { None };
        let opcode = self.with_modifiers("an instruction")?;
        if guard.is_none() && self.eat(b':')? {
            if self.token != Some(Token::Directive(".branchtargets")) {
                return Ok(Some(Statement::Label(opcode)));
            }
            self.advance()?;
            let labels = self.list(b';', |parser| {
                parser.word("a label").and_then(|stem| parser.numbered(stem))
            })?;
            let labels = labels.concat();
            return Ok(Some(Statement::BranchTargets(opcode, labels)));
        }
        let is_call = opcode.split('.').next() == Some("call");
        let operands = self.list(b';', if is_call { Self::call_operand } else { Self::operand })?;
        Ok(Some(Statement::Instruction(Instruction { guard, opcode, operands, at })))
    }

    /// `stem` alone, or if `<count>` follows, `stem0` and so on (5.4.6).
    pub fn numbered(&mut self, stem: &str) -> Parsed<Vec<String>> {
        if !self.eat(b'<')? {
            return Ok(vec![stem.to_owned()]);
        }
        let count: u32 = self.number("a count")?;
        self.spelt_out += u64::from(count) * (stem.len() as u64 + 256);
        if self.spelt_out > MAX_SPELT_OUT_BYTES {
            return Err(self.error(NO_ROOM.into()));
        }
        self.expect(b'>')?;
        Ok((0..count).map(|number| format!("{stem}{number}")).collect())
    }

    /// Passes over the text of another language, which need not be made of PTX's tokens (11.5.6).
    pub fn skip_embedded_source(&mut self) {
        if self.token == Some(Token::Directive(".source_begin")) {
            let rest = self.lexer.remainder();
            self.lexer.bump(rest.find(".source_end").unwrap_or(rest.len()));
        }
    }

    fn call_operand(&mut self) -> Parsed<Operand> {
        if self.eat(b'(')? {
            self.list(b')', Self::operand).map(Operand::Vector)
        } else {
            self.simple_operand()
        }
    }

    fn location(&mut self) -> Parsed<Statement> {
        let place = |parser: &mut Self| -> Parsed<[u32; 3]> {
            Ok([
                parser.number("a file's number")?,
                parser.number("a line")?,
                parser.number("a column")?,
            ])
        };
        let start = self.offset;
        let (own, mut inlined_at) = (place(self)?, None);
        while self.eat(b',')? {
            match self.word("`function_name` or `inlined_at`")? {
                "inlined_at" => inlined_at = Some(place(self)?),
                _ => {
                    self.word("a label")?;
                    if self.eat(b'+')? {
                        self.constant()?;
                    }
                }
            }
        }
        let line = self.lexer.source()[start..self.offset].lines().next().unwrap_or_default();
        let noted = line.split(" @[ ").skip(1).filter_map(|caller| {
            let mut parts = caller.trim_end_matches([' ', ']']).split(':');
            Some((parts.next()?.to_owned(), parts.next()?.parse().ok()?))
        });
        Ok(Statement::Location(Location { own, inlined_at, noted_callers: noted.collect() }))
    }

    fn directive(&mut self, name: &str) -> Parsed<Statement> {
        if matches!(name, ".shared" | ".local" | ".param" | ".global" | ".const" | ".align") {
            return self.variables(false).map(Statement::Variables);
        }
        // LLVM counts the lines of an inline assembly as if they followed in the source.
        let is_made_up = self.is_in_assembly;
        self.advance()?;
        if name == ".loc" {
            let location = self.location()?;
            return Ok(if is_made_up { Statement::Directive(name.to_owned()) } else { location });
        }
        if name == ".loc_intermediate" {
            return self.location().map(|_| Statement::Directive(name.to_owned()));
        }
        if name != ".reg" {
            while self.token.is_some() && !self.eat(b';')? {
                self.advance()?;
            }
            return Ok(Statement::Directive(name.to_owned()));
        }
        let mut ty = String::new();
        while let Some(Token::Directive(part)) = self.token {
            self.advance()?;
            match part {
                ".align" => _ = self.number::<u32>("an alignment")?,
                _ => ty.push_str(part),
            }
        }
        if ty.is_empty() {
            return Err(self.expected("a type"));
        }
        Ok(Statement::Registers {
            ty: ty.split_off(1),
            names: self.list(b';', Self::declared_name)?,
        })
    }

    fn declared_name(&mut self) -> Parsed<(String, Option<u32>)> {
        let name = self.word("a register's name")?.to_owned();
        if !self.eat(b'<')? {
            return Ok((name, None));
        }
        let count = self.number("a count")?;
        self.expect(b'>')?;
        Ok((name, Some(count)))
    }
}

#[cfg(test)]
mod tests {
    use super::Operand::*;
    use super::*;

    fn operands(text: &str) -> Vec<Operand> {
        match parse_statements(text).unwrap().pop() {
            Some(Statement::Instruction(instruction)) => instruction.operands,
            other => panic!("{other:?}"),
        }
    }

    #[test]
    fn reads_scopes_registers_labels_and_guards() {
        let text = "{ .reg .pred p, q<2>; // note\n again: @!p /* x */ mbarrier.inval.shared::cta.b64 [$0]; }";
        let body = vec![
            Statement::Registers {
                ty: "pred".into(),
                names: vec![("p".into(), None), ("q".into(), Some(2))],
            },
            Statement::Label("again".into()),
            Statement::Instruction(Instruction {
                guard: Some(Not(Box::new(Name("p".into())))),
                opcode: "mbarrier.inval.shared::cta.b64".into(),
                operands: vec![Address(vec![Argument(0)])],
                at: Position { line: 2, column: 9 },
            }),
        ];
        assert_eq!(parse_statements(text).unwrap(), [Statement::Scope(body)]);
    }

    #[test]
    fn reads_every_spelling_of_a_literal() {
        let expected =
            [Integer(10), Integer(8), Integer(255), Integer(5), Integer(u64::MAX), Integer(0)];
        assert_eq!(operands("op 10, 010, 0xFFU, 0b101, -1, 0;"), expected);
        assert_eq!(operands("op 0f3F800000, -1.5e1;"), [F32(0x3f80_0000), F64((-15f64).to_bits())]);
    }

    #[test]
    fn constant_expressions_have_the_precedence_of_c() {
        let text = "op (0xf0 & 0xcc) ^ 0xaa, 1 | 2 & ~2, 9 - 2 - 3, 1 << 1 + 2 * 2;";
        assert_eq!(operands(text), [0x6a, 1, 4, 32].map(Integer));
    }

    #[test]
    fn white_space_may_stand_before_any_modifier() {
        let opcode = "cp.async.bulk.tensor.2d.global.shared::cta.L2::cache_hint.32x32b.x1";
        let joined = parse_statements(&format!("{opcode} %tid.x, .5e1;")).unwrap();
        for space in [" .", "\n\t.", "/* */."] {
            let spaced = format!("{opcode} %tid.x").replace('.', space);
            assert_eq!(parse_statements(&format!("{spaced}, .5e1;")).unwrap(), joined);
        }
        assert_eq!(parse_statements(".loc 1 2 3, function_name f+4\n.loc 1 3 3").unwrap().len(), 2);
    }

    #[test]
    fn an_offset_may_be_negative() {
        let sum = Address(vec![Sum(Box::new(Argument(1)), Box::new(Integer(-4i64 as u64)))]);
        assert_eq!(operands("op [$1+-4], [$1-4];"), [sum.clone(), sum]);
    }

    #[test]
    fn errors_give_the_position_and_the_cause() {
        let error = parse_statements("add.s32 a, b, c;\n  mov.b32 a b;").unwrap_err();
        assert_eq!(
            error.to_string(),
            "malformed PTX at line 2, column 13: expected `,` or `;`, found `b`"
        );
        assert!(parse_statements(&"{".repeat(100_000)).unwrap_err().cause.contains("nested"));
        assert!(parse_statements("mov é;").unwrap_err().cause.contains("unexpected"));
    }
}
