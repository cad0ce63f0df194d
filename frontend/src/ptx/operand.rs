//! Reads an operand, and folds its constant expressions.

use super::Operand;
use super::constant::{Constant, precedence};
use super::parser::{Parsed, Parser};
use super::token::Token;

/// An operand that keeps a constant's type, on which the operators depend.
enum Term {
    Constant(Constant),
    Other(Operand),
}

impl From<Term> for Operand {
    fn from(term: Term) -> Operand {
        match term {
            Term::Constant(constant) => constant.into(),
            Term::Other(operand) => operand,
        }
    }
}

impl Parser<'_> {
    pub fn operand(&mut self) -> Parsed<Operand> {
        self.expression().map(Operand::from)
    }

    /// An operand with no binary operator, such as a guard.
    pub fn simple_operand(&mut self) -> Parsed<Operand> {
        self.term().map(Operand::from)
    }

    pub fn constant(&mut self) -> Parsed<Constant> {
        let first = self.constant_term()?;
        self.conditional(first)
    }

    fn expression(&mut self) -> Parsed<Term> {
        let first = match self.term()? {
            Term::Constant(first) => return self.conditional(first).map(Term::Constant),
            Term::Other(first) => first,
        };
        Ok(Term::Other(if self.eat(b'|')? {
            Operand::Pair(first.into(), self.simple_operand()?.into())
        } else if self.eat(b'+')? || self.token == Some(Token::Mark(b'-')) {
            let (at, offset) = (self.at, self.nested(Self::operand)?);
            if matches!(offset, Operand::F32(_) | Operand::F64(_)) {
                return Err(at.error("an offset must be an integer"));
            }
            Operand::Sum(first.into(), offset.into())
        } else {
            first
        }))
    }

    /// The whole of an expression that starts with `first`.
    fn conditional(&mut self, first: Constant) -> Parsed<Constant> {
        let (condition, at) = (self.binary(first, 0)?, self.at);
        if !self.eat(b'?')? {
            return Ok(condition);
        }
        let yes = self.nested(Self::constant)?;
        self.expect(b':')?;
        condition.choose(yes, self.nested(Self::constant)?).map_err(|cause| at.error(cause))
    }

    /// Applies the operators that follow `left` and bind more tightly than `outer`.
    fn binary(&mut self, mut left: Constant, outer: usize) -> Parsed<Constant> {
        while let Some(level) = precedence(self.text()).filter(|&level| level > outer) {
            let (operator, at) = (self.text(), self.at);
            self.advance()?;
            let right = self.constant_term()?;
            let right = self.binary(right, level)?;
            left = left.binary(operator, right).map_err(|cause| at.error(cause))?;
        }
        Ok(left)
    }

    fn constant_term(&mut self) -> Parsed<Constant> {
        let at = self.at;
        match self.nested(Self::term)? {
            Term::Constant(constant) => Ok(constant),
            Term::Other(_) => Err(at.error("expected a constant")),
        }
    }

    fn term(&mut self) -> Parsed<Term> {
        let (token, operator, at) = (self.token, self.text(), self.at);
        let fold = |operator, inner: Constant| {
            inner.unary(operator).map(Term::Constant).map_err(|cause| at.error(cause))
        };
        match token {
            Some(Token::Number(text)) => {
                let value = Constant::literal(text).ok_or_else(|| self.expected("an operand"))?;
                self.advance().map(|()| Term::Constant(value))
            }
            Some(Token::Word(_)) => {
                let name = self.with_modifiers("an operand").map(selected)?;
                if !self.eat(b'[')? {
                    return Ok(name);
                }
                let index = self.nested(Self::operand)?;
                self.expect(b']')?;
                Ok(Term::Other(Operand::Element(Operand::from(name).into(), index.into())))
            }
            _ if self.eat(b'{')? => {
                self.list(b'}', Self::operand).map(Operand::Vector).map(Term::Other)
            }
            _ if self.eat(b'[')? => {
                let parts = self.list(b']', Self::operand)?;
                // Such a variable has one address on the host and all devices, as every one has here.
                if self.token == Some(Token::Directive(".unified")) {
                    self.advance()?;
                }
                Ok(Term::Other(Operand::Address(parts)))
            }
            _ if self.eat(b'(')? => {
                if let Some(Token::Directive(cast @ (".s64" | ".u64"))) = self.token {
                    self.advance().and_then(|()| self.expect(b')'))?;
                    return fold(cast, self.constant_term()?);
                }
                let inner = self.nested(Self::expression)?;
                self.expect(b')').map(|()| inner)
            }
            Some(Token::Mark(b'!' | b'~' | b'-' | b'+')) => {
                match (operator, self.advance().and_then(|()| self.nested(Self::term))?) {
                    (_, Term::Constant(inner)) => fold(operator, inner),
                    ("!", Term::Other(predicate)) => {
                        Ok(Term::Other(Operand::Not(predicate.into())))
                    }
                    (
                        "-",
                        Term::Other(
                            register @ (Operand::Name(_)
                            | Operand::Argument(_)
                            | Operand::Selected(..)),
                        ),
                    ) => Ok(Term::Other(Operand::Negated(register.into()))),
                    ("+", other) => Ok(other),
                    _ => Err(at.error(format!("`{operator}` takes a constant"))),
                }
            }
            _ => Err(self.expected("an operand")),
        }
    }
}

/// A name, which a video instruction's selector may follow.
fn selected(mut word: String) -> Term {
    let selector = word.trim_end_matches(|letter: char| letter.is_ascii_digit());
    let stem = selector.strip_suffix(".b").or_else(|| selector.strip_suffix(".h"));
    match stem.filter(|_| selector.len() < word.len()).map(str::len) {
        Some(length) => {
            let selector = word[length + 1..].into();
            word.truncate(length);
            Term::Other(Operand::Selected(Box::new(named(word).into()), selector))
        }
        None => named(word),
    }
}

fn named(word: String) -> Term {
    Term::Other(match word.strip_prefix('$').map(str::parse) {
        Some(Ok(index)) => Operand::Argument(index),
        _ if word == "WARP_SZ" => return Term::Constant(Constant::Signed(32)),
        _ if word == "_" => Operand::Sink,
        _ => Operand::Name(word),
    })
}
