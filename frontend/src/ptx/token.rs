//! PTX's tokens (chapter 4 of the manual).

use logos::Logos;

#[derive(Logos, Clone, Copy, Debug, PartialEq)]
#[logos(skip r"[ \t\r\n\x00\x0c\u{feff}]+")]
#[logos(skip r"/\*[^*]*\*+([^*/][^*]*\*+)*/")]
// Line comments, what a preprocessor leaves, and the older spelling of debugging data (11.5.1).
#[logos(skip(r"(//|#[ \t]*(line[ \t]+)?[0-9]|@@DWARF)[^\n]*", allow_greedy = true))]
pub(super) enum Token<'t> {
    #[regex(r"[a-zA-Z_%$][a-zA-Z0-9_$]*(\.[a-zA-Z0-9_]+(::[a-zA-Z0-9_]+)*)*")]
    Word(&'t str),
    #[regex(r"\.[a-zA-Z][a-zA-Z0-9_]*(::[a-zA-Z0-9_]+)*")]
    #[regex(r"\.[0-9]+[dx][a-zA-Z0-9_]*")]
    Directive(&'t str),
    #[regex(r"[0-9][0-9a-zA-Z]*(\.[0-9]*([eE][+-]?[0-9]+)?)?")]
    #[regex(r"(\.[0-9]+([eE][+-]?[0-9]+)?)|([0-9]+[eE][+-][0-9]+)")]
    Number(&'t str),
    #[regex(r#""([^"\\\n]|\\.)*""#)]
    String(&'t str),
    #[regex(r"<<|>>|[<>=!]=|&&|\|\|")]
    Operator,
    #[regex(r"[{}\[\]()<>,;:@!|+=&^~*/?-]", |lexer| lexer.slice().as_bytes()[0])]
    Mark(u8),
}
