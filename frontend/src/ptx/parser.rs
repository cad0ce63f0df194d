//! Recursive descent over PTX statements.

use logos::{Lexer, Logos};

use super::token::Token;
use super::{Instruction, Operand, Position, Statement, SyntaxError};

const MAX_NESTING: u32 = 32;

pub(super) type Parsed<T> = Result<T, SyntaxError>;

/// Parses a sequence of statements, such as the text of an inline assembly.
pub fn parse_statements(text: &str) -> Parsed<Vec<Statement>> {
    let mut parser = Parser::new(text)?;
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
}

impl<'t> Parser<'t> {
    pub fn new(text: &'t str) -> Parsed<Self> {
        let at = Position { line: 1, column: 1 };
        let lexer = Token::lexer(text);
        let mut parser =
            Parser { lexer, token: None, at, offset: 0, depth: 0, is_in_assembly: false };
        parser.advance().map(|()| parser)
    }

    fn error(&self, cause: String) -> SyntaxError {
        self.at.error(cause)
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
        if let Some((before, _)) = passed.rsplit_once(" inline asm") {
            self.is_in_assembly = before.ends_with("begin");
        }
        for letter in passed.chars() {
            self.at = match letter {
                '\n' => Position { line: self.at.line + 1, column: 1 },
                _ => Position { column: self.at.column + 1, ..self.at },
            };
        }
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
            Some(Token::Number(text)) => literal(text),
            _ => None,
        };
        let Some(Operand::Integer(number)) = number else { return Err(self.expected(what)) };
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
        let guard = if self.eat(b'@')? { Some(self.term()?) } else { None };
        let opcode = self.word("an instruction")?.to_owned();
        if guard.is_none() && self.eat(b':')? {
            if self.token != Some(Token::Directive(".branchtargets")) {
                return Ok(Some(Statement::Label(opcode)));
            }
            self.advance()?;
            let labels = self.list(b';', |parser| parser.word("a label").map(str::to_owned))?;
            return Ok(Some(Statement::BranchTargets(opcode, labels)));
        }
        let is_call = opcode.split('.').next() == Some("call");
        let operands = self.list(b';', if is_call { Self::call_operand } else { Self::operand })?;
        Ok(Some(Statement::Instruction(Instruction { guard, opcode, operands, at })))
    }

    fn call_operand(&mut self) -> Parsed<Operand> {
        if self.eat(b'(')? {
            self.list(b')', Self::operand).map(Operand::Vector)
        } else {
            self.term()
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
        let (own, mut outer) = (place(self)?, None);
        while self.eat(b',')? {
            match self.word("`function_name` or `inlined_at`")? {
                "inlined_at" => outer = Some(place(self)?),
                _ => _ = self.operand()?,
            }
        }
        Ok(Statement::Location(own, outer))
    }

    fn directive(&mut self, name: &str) -> Parsed<Statement> {
        if matches!(name, ".shared" | ".local" | ".param" | ".global" | ".const") {
            return self.variables(false).map(Statement::Variables);
        }
        // LLVM counts the lines of an inline assembly as if they followed in the source.
        let is_made_up = self.is_in_assembly;
        self.advance()?;
        if name == ".loc" {
            let location = self.location()?;
            return Ok(if is_made_up { Statement::Directive(name.to_owned()) } else { location });
        }
        if name != ".reg" {
            while self.token.is_some() && !self.eat(b';')? {
                self.advance()?;
            }
            return Ok(Statement::Directive(name.to_owned()));
        }
        let mut ty = String::new();
        while let Some(Token::Directive(part)) = self.token {
            ty.push_str(part);
            self.advance()?;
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

    pub fn operand(&mut self) -> Parsed<Operand> {
        let first = self.term()?;
        if let Operand::Integer(value) = first {
            self.rest_of_expression(value, 0).map(Operand::Integer)
        } else if self.eat(b'|')? {
            Ok(Operand::Pair(Box::new(first), Box::new(self.term()?)))
        } else if self.eat(b'+')? || self.token == Some(Token::Mark(b'-')) {
            Ok(Operand::Sum(Box::new(first), Box::new(self.nested(Self::operand)?)))
        } else {
            Ok(first)
        }
    }

    /// Applies the operators that follow `left` and bind more tightly than `outer` (4.5.3).
    fn rest_of_expression(&mut self, mut left: u64, outer: u8) -> Parsed<u64> {
        loop {
            let (precedence, apply): (u8, fn(u64, u64) -> u64) = match self.token {
                Some(Token::Mark(b'|')) => (1, |a, b| a | b),
                Some(Token::Mark(b'^')) => (2, |a, b| a ^ b),
                Some(Token::Mark(b'&')) => (3, |a, b| a & b),
                Some(Token::ShiftLeft) => (4, |a, b| a.unbounded_shl(b as u32)),
                Some(Token::ShiftRight) => (4, |a, b| a.unbounded_shr(b as u32)),
                Some(Token::Mark(b'/')) => (6, |a, b| a / b),
                Some(Token::Mark(b'+')) => (5, u64::wrapping_add),
                Some(Token::Mark(b'-')) => (5, u64::wrapping_sub),
                Some(Token::Mark(b'*')) => (6, u64::wrapping_mul),
                _ => return Ok(left),
            };
            if precedence <= outer {
                return Ok(left);
            }
            let (operator, at) = (self.token, self.at);
            self.advance()?;
            let right = self.integer_term()?;
            let right = self.rest_of_expression(right, precedence)?;
            let divides = operator == Some(Token::Mark(b'/'));
            // A literal's signedness is not kept, and these two depend on it.
            let is_unsure =
                (divides || operator == Some(Token::ShiftRight)) && (left | right) >> 63 != 0;
            if is_unsure || (divides && right == 0) {
                return Err(at.error("tilesim divides and shifts only positive constants"));
            }
            left = apply(left, right);
        }
    }

    fn integer_term(&mut self) -> Parsed<u64> {
        match self.nested(Self::term)? {
            Operand::Integer(value) => Ok(value),
            _ => Err(self.error("a constant expression has an operand that is no integer".into())),
        }
    }

    fn term(&mut self) -> Parsed<Operand> {
        let Some(token) = self.token else { return Err(self.expected("an operand")) };
        let unexpected = |parser: &Self| parser.expected("an operand");
        let simple = match token {
            Token::Number(text) => Some(literal(text).ok_or_else(|| unexpected(self))?),
            Token::Word(word) => Some(named(word)),
            Token::Mark(b'{' | b'[' | b'(' | b'!' | b'~' | b'-' | b'+') => None,
            _ => return Err(unexpected(self)),
        };
        self.advance()?;
        Ok(match (simple, token) {
            (Some(simple), _) => simple,
            (_, Token::Mark(b'{')) => Operand::Vector(self.list(b'}', Self::operand)?),
            (_, Token::Mark(b'[')) => Operand::Address(self.list(b']', Self::operand)?),
            (_, Token::Mark(b'(')) => {
                let inner = self.nested(Self::operand)?;
                self.expect(b')').map(|()| inner)?
            }
            (_, Token::Mark(b'!')) => Operand::Not(Box::new(self.nested(Self::term)?)),
            (_, Token::Mark(b'+')) => self.nested(Self::term)?,
            (_, Token::Mark(b'~')) => Operand::Integer(!self.integer_term()?),
            _ => match self.nested(Self::term)? {
                Operand::Integer(value) => Operand::Integer(value.wrapping_neg()),
                Operand::F32(bits) => Operand::F32(bits ^ (1 << 31)),
                Operand::F64(bits) => Operand::F64(bits ^ (1 << 63)),
                _ => return Err(self.error("only a number can be negated".into())),
            },
        })
    }
}

fn named(word: &str) -> Operand {
    match word.strip_prefix('$').map(str::parse) {
        Some(Ok(index)) => Operand::Argument(index),
        _ if word == "WARP_SZ" => Operand::Integer(32),
        _ if word == "_" => Operand::Sink,
        _ => Operand::Name(word.to_owned()),
    }
}

fn literal(text: &str) -> Option<Operand> {
    let is_decimal = text.bytes().all(|byte| byte.is_ascii_digit() || b".eE+-".contains(&byte));
    if is_decimal && text.contains(['.', 'e', 'E']) {
        return text.parse().ok().map(f64::to_bits).map(Operand::F64);
    }
    let (digits, radix) = match text.split_at_checked(2) {
        Some(("0f" | "0F", hex)) => return u32::from_str_radix(hex, 16).ok().map(Operand::F32),
        Some(("0d" | "0D", hex)) => return u64::from_str_radix(hex, 16).ok().map(Operand::F64),
        Some(("0x" | "0X", hex)) => (hex, 16),
        Some(("0b" | "0B", binary)) => (binary, 2),
        _ => (text, if text.starts_with('0') { 8 } else { 10 }),
    };
    u64::from_str_radix(digits.trim_end_matches('U'), radix).ok().map(Operand::Integer)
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
