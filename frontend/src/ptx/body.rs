//! A function's body. Its tree takes ten times its text, so one that no launch needs is not kept.

use std::sync::{Arc, OnceLock};

use super::Statement;
use super::parser::{Bookmark, Parser};
use super::room;

#[derive(Debug)]
pub struct Body {
    /// Of the whole module.
    pub(super) text: Arc<str>,
    /// From after the `{` to after the `}`.
    pub(super) start: Bookmark,
    pub(super) end: usize,
    pub(super) tree: OnceLock<Vec<Statement>>,
}

impl Body {
    /// About the most memory that [`Body::statements`] has yet to take.
    pub fn cost(&self) -> u64 {
        let text = &self.text.as_bytes()[self.start.offset..self.end];
        self.tree.get().map_or_else(|| room::cost(text), |_| 0)
    }

    pub fn statements(&self) -> &[Statement] {
        self.tree.get_or_init(|| {
            let parser = Parser::new(&self.text[..self.end], self.start, |_| true);
            parser.and_then(|mut it| it.body()).expect("it has been parsed before")
        })
    }
}

/// In the order of the text, and without the scopes themselves.
pub fn for_each_statement<'p>(body: &'p [Statement], visit: &mut impl FnMut(&'p Statement)) {
    for statement in body {
        match statement {
            Statement::Scope(inner) => for_each_statement(inner, visit),
            other => visit(other),
        }
    }
}
