//! A position in MLIR text. Shapes such as `8x128xf32` do not split into tokens, so there is no lexer.

use crate::Error;

/// Far beyond real modules, and well within a thread's stack for whatever walks the result.
const MAX_NESTING: u32 = 100;

pub(super) type Parsed<T> = Result<T, Error>;

#[derive(Clone)]
pub(super) struct Cursor<'t> {
    text: &'t str,
    pub position: usize,
    depth: u32,
}

impl<'t> Cursor<'t> {
    pub fn new(text: &'t str) -> Self {
        Cursor { text, position: 0, depth: 0 }
    }

    #[cold]
    pub fn error(&self, cause: impl Into<String>) -> Error {
        let before = &self.text.as_bytes()[..self.position];
        let line_start = before.iter().rposition(|&byte| byte == b'\n').map_or(0, |at| at + 1);
        Error::Syntax {
            line: before.iter().filter(|&&byte| byte == b'\n').count() + 1,
            column: self.position - line_start + 1,
            cause: cause.into(),
        }
    }

    #[cold]
    pub fn expected(&self, what: &str) -> Error {
        let found: String = self.text[self.position..].chars().take(24).collect();
        match found.lines().next() {
            Some(found) => self.error(format!("expected {what}, found `{found}`")),
            None => self.error(format!("expected {what}, found the end of the text")),
        }
    }

    fn rest(&self) -> &'t [u8] {
        &self.text.as_bytes()[self.position..]
    }

    pub fn since(&self, start: usize) -> &'t str {
        &self.text[start..self.position]
    }

    /// The next byte that is not white space or comment; 0 at the end.
    pub fn peek(&mut self) -> u8 {
        loop {
            match self.rest() {
                [b' ' | b'\n' | b'\r' | b'\t', ..] => self.position += 1,
                [b'/', b'/', ..] => _ = self.take_while(|byte| byte != b'\n'),
                [byte, ..] => return *byte,
                [] => return 0,
            }
        }
    }

    pub fn at_end(&mut self) -> bool {
        self.peek();
        self.rest().is_empty()
    }

    /// Whether `byte` comes next, with no space before it.
    pub fn touches(&self, byte: u8) -> bool {
        self.rest().first() == Some(&byte)
    }

    pub fn eat(&mut self, token: &str) -> bool {
        self.peek();
        let found = self.rest().starts_with(token.as_bytes());
        if found {
            self.position += token.len();
        }
        found
    }

    pub fn expect(&mut self, token: &str) -> Parsed<()> {
        if self.eat(token) { Ok(()) } else { Err(self.expected(&format!("`{token}`"))) }
    }

    /// `keep` must treat all non-ASCII bytes alike, so that no character is split.
    pub fn take_while(&mut self, keep: impl Fn(u8) -> bool) -> &'t str {
        let start = self.position;
        self.position += self.rest().iter().take_while(|&&byte| keep(byte)).count();
        self.since(start)
    }

    pub fn identifier(&mut self) -> Parsed<&'t str> {
        self.peek();
        match self.take_while(|b| b.is_ascii_alphanumeric() || matches!(b, b'_' | b'.' | b'$')) {
            "" => Err(self.expected("a name")),
            name => Ok(name),
        }
    }

    pub fn integer<T: std::str::FromStr>(&mut self) -> Parsed<T> {
        self.peek();
        let start = self.position;
        self.eat("-");
        self.take_while(|byte| byte.is_ascii_digit());
        self.since(start).parse().map_err(|_| {
            self.position = start;
            self.expected("an integer in range")
        })
    }

    /// A string literal's contents, with its escapes still in place.
    pub fn raw_string(&mut self) -> Parsed<&'t str> {
        self.expect("\"")?;
        let start = self.position;
        loop {
            self.take_while(|byte| byte != b'"' && byte != b'\\');
            match self.rest() {
                [b'"', ..] => break,
                [b'\\', next, ..] if next.is_ascii() => self.position += 2,
                _ => return Err(self.error("a string is not closed")),
            }
        }
        let contents = self.since(start);
        self.position += 1;
        Ok(contents)
    }

    /// Passes over a bracketed group of any content, and returns what is inside.
    pub fn group(&mut self) -> Parsed<&'t str> {
        if !matches!(self.peek(), b'<' | b'(' | b'[' | b'{') {
            return Err(self.expected("a bracket"));
        }
        let start = self.position;
        let mut open = 0usize;
        loop {
            self.take_while(|byte| {
                !matches!(byte, b'<' | b'(' | b'[' | b'{' | b'>' | b')' | b']' | b'}' | b'"' | b'-')
            });
            match self.rest() {
                [] => return Err(self.error("a bracket is not closed")),
                [b'"', ..] => _ = self.raw_string()?,
                [b'-', b'>', ..] => self.position += 2,
                [b'-', ..] => self.position += 1,
                [b'<' | b'(' | b'[' | b'{', ..] => {
                    (open, self.position) = (open + 1, self.position + 1)
                }
                _ => (open, self.position) = (open - 1, self.position + 1),
            }
            if open == 0 {
                return Ok(&self.text[start + 1..self.position - 1]);
            }
        }
    }

    /// Comma-separated items up to and including `close`.
    pub fn list<T>(
        &mut self,
        close: &str,
        mut item: impl FnMut(&mut Self) -> Parsed<T>,
    ) -> Parsed<Vec<T>> {
        self.descend()?;
        let mut items = Vec::new();
        while !self.eat(close) {
            if !items.is_empty() {
                self.expect(",")?;
            }
            items.push(item(self)?);
        }
        self.ascend();
        Ok(items)
    }

    /// Runs `parse` one level deeper.
    pub fn nested<T>(&mut self, parse: impl FnOnce(&mut Self) -> Parsed<T>) -> Parsed<T> {
        self.descend()?;
        let parsed = parse(self)?;
        self.ascend();
        Ok(parsed)
    }

    fn descend(&mut self) -> Parsed<()> {
        self.depth += 1;
        if self.depth > MAX_NESTING {
            return Err(self.error(format!("nested more than {MAX_NESTING} deep")));
        }
        Ok(())
    }

    fn ascend(&mut self) {
        self.depth -= 1;
    }
}

/// Resolves the escapes of a string literal.
pub(super) fn unescape(raw: &str) -> String {
    let mut bytes = Vec::with_capacity(raw.len());
    let mut rest = raw.as_bytes();
    let digit = |byte: u8| char::from(byte).to_digit(16).unwrap_or(0) as u8;
    loop {
        let (byte, tail) = match rest {
            [b'\\', high, low, tail @ ..]
                if high.is_ascii_hexdigit() && low.is_ascii_hexdigit() =>
            {
                ((digit(*high) << 4) | digit(*low), tail)
            }
            [b'\\', b'n', tail @ ..] => (b'\n', tail),
            [b'\\', b't', tail @ ..] => (b'\t', tail),
            [b'\\', byte, tail @ ..] | [byte, tail @ ..] => (*byte, tail),
            [] => return String::from_utf8_lossy(&bytes).into_owned(),
        };
        bytes.push(byte);
        rest = tail;
    }
}
