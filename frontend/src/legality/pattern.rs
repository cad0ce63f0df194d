//! What a form allows as an operand, once its opcode is known.

use std::fmt;

use super::either;
use super::opcode::is_space;
use super::table::{Range, Slot};
use super::types::Type;

#[derive(Clone)]
pub(super) enum Pattern {
    Any,
    Sink,
    Label,
    /// The address of a variable or a function.
    Variable,
    /// Read as the opcode's last type.
    Special {
        ty: Type,
        may_be_wider: bool,
    },
    Value(Value),
    /// Any integer if there is no range.
    Constant(Vec<Range>),
    /// With the operands that follow in the brackets.
    Address(Space, Vec<Pattern>),
    /// An address that may lead into global memory.
    Pointer(Box<Pattern>),
    Vector(usize, Box<Pattern>),
    Pair(Box<[Pattern; 2]>),
    Either(Vec<Pattern>),
}

#[derive(Clone)]
pub(super) struct Value {
    pub ty: Type,
    pub is_result: bool,
    pub takes_constant: bool,
    pub may_be_wider: bool,
    pub may_be_negated: bool,
    pub selector: Option<Slot>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Space {
    Generic,
    /// Such as `shared`, without its `::cta`.
    Named(&'static str),
    Tensor,
    /// Any, but not by a variable's name.
    Register,
}

/// What the letters of a form stand for.
pub(super) struct Bindings<'m> {
    modifiers: &'m [&'m str],
    types: Vec<Type>,
    spaces: Vec<Space>,
    n: usize,
}

impl<'m> Bindings<'m> {
    pub fn of(modifiers: &'m [&'m str]) -> Self {
        let space = |modifier: &&str| {
            let mut all = ["global", "shared", "local", "const", "param"].into_iter();
            all.find(|it| is_space(modifier) && modifier.starts_with(it)).map(Space::Named)
        };
        let number = |it: &&str| {
            let of_shape = it.strip_prefix("m64n").and_then(|it| it.split('k').next());
            it.strip_prefix(['v', 'x']).or(it.strip_suffix('d')).or(of_shape)?.parse().ok()
        };
        Bindings {
            modifiers,
            types: modifiers.iter().filter_map(|it| Type::named(it)).collect(),
            spaces: modifiers.iter().filter_map(space).collect(),
            n: modifiers.iter().find_map(number).unwrap_or(1),
        }
    }

    /// A type that the opcode leaves out is its first.
    fn ty(&self, name: &str) -> Type {
        match name.as_bytes() {
            [letter @ b'A'..=b'D'] => {
                *self.types.get(usize::from(letter - b'A')).unwrap_or(&self.types[0])
            }
            _ => Type::named(name).unwrap_or_else(|| panic!("`{name}` is no type")),
        }
    }

    fn count(&self, text: &str) -> usize {
        let number = |digits: &str| digits.parse::<usize>().expect("a count");
        match text.split_at_checked(2) {
            Some(("n*", factor)) => self.n * number(factor),
            Some(("n/", divisor)) => self.n / number(divisor),
            Some(("n-", less)) => self.n - number(less),
            _ if text == "n" => self.n,
            _ => number(text),
        }
    }
}

/// Each list of operands that `text` allows.
pub(super) fn signatures(text: &'static str, bindings: &Bindings) -> Vec<Vec<Pattern>> {
    let mut lists = vec![Vec::new()];
    for operand in split(text, ", ").into_iter().filter(|it| !it.is_empty()) {
        let (operand, condition) = operand.split_once(" if ").unwrap_or((operand, ""));
        if !condition.is_empty() && Slot::read(condition).find(bindings.modifiers).is_none() {
            continue;
        }
        let without = if operand.ends_with('?') { lists.clone() } else { Vec::new() };
        let pattern = Pattern::read(operand.trim_end_matches('?'), bindings);
        lists.iter_mut().for_each(|list| list.push(pattern.clone()));
        lists.extend(without);
    }
    lists
}

/// At each `separator` that is in no brackets.
fn split(text: &'static str, separator: &str) -> Vec<&'static str> {
    let (mut parts, mut start, mut depth) = (Vec::new(), 0, 0);
    for (at, letter) in text.char_indices() {
        depth += i32::from("[{".contains(letter)) - i32::from("]}".contains(letter));
        if depth == 0 && text[at..].starts_with(separator) {
            parts.push(&text[start..at]);
            start = at + separator.len();
        }
    }
    parts.push(&text[start..]);
    parts
}

impl Pattern {
    /// What it says of a register.
    pub fn value(&self) -> Option<&Value> {
        match self {
            Pattern::Value(value) => Some(value),
            Pattern::Either(all) => all.iter().find_map(Pattern::value),
            _ => None,
        }
    }

    fn read(text: &'static str, bindings: &Bindings) -> Pattern {
        let read = |text: &&'static str| Pattern::read(text, bindings);
        if let choices @ [_, _, ..] = &split(text, " or ")[..] {
            return Pattern::Either(choices.iter().map(read).collect());
        }
        match (text, text.split_at(1)) {
            ("any", _) => Pattern::Any,
            ("_", _) => Pattern::Sink,
            ("label", _) => Pattern::Label,
            ("variable", _) => Pattern::Variable,
            ("[P]", _) => match read(&"[S]") {
                wide @ Pattern::Address(Space::Generic | Space::Named("global"), _) => {
                    Pattern::Pointer(wide.into())
                }
                other => other,
            },
            ("sreg" | "sreg+", _) => {
                Pattern::Special { ty: bindings.ty("B"), may_be_wider: text.ends_with('+') }
            }
            (_, ("#", ranges)) => {
                let ranges = ranges.split_terminator('|').map(|it| it.trim_matches(['<', '>']));
                Pattern::Constant(ranges.map(Range::read).collect())
            }
            (_, ("[", inside)) => {
                let parts = split(&inside[..inside.len() - 1], ", ");
                let numbered =
                    |at: usize| bindings.spaces.get(at).copied().unwrap_or(Space::Generic);
                let space = match parts[0] {
                    "S" => numbered(0),
                    "T" => numbered(1),
                    "generic" => Space::Generic,
                    name @ ("local" | "const" | "param") => Space::Named(name),
                    "tmem" => Space::Tensor,
                    "register" => Space::Register,
                    name => panic!("`{name}` is no state space"),
                };
                Pattern::Address(space, parts[1..].iter().map(read).collect())
            }
            (_, ("{", inside)) => {
                let (count, element) = inside[..inside.len() - 1].split_once(' ').expect("a count");
                Pattern::Vector(bindings.count(count), read(&element).into())
            }
            _ => match text.split_once('|').filter(|_| !text.contains('.')) {
                Some((first, second)) => Pattern::Pair([read(&first), read(&second)].into()),
                None => Pattern::Value(Value::read(text, bindings)),
            },
        }
    }
}

impl Value {
    fn read(text: &'static str, bindings: &Bindings) -> Value {
        let (ty, selector) = text.split_at(text.find('{').unwrap_or(text.len()));
        Value {
            ty: bindings.ty(ty.trim_matches(['=', '%', '-', '+'])),
            is_result: ty.starts_with('='),
            takes_constant: !ty.starts_with(['=', '%']),
            may_be_wider: ty.ends_with('+'),
            may_be_negated: ty.starts_with('-'),
            selector: (!selector.is_empty()).then(|| Slot::read(selector)),
        }
    }
}

impl fmt::Display for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Pattern::Any => write!(f, "anything"),
            Pattern::Sink => write!(f, "`_`"),
            Pattern::Label => write!(f, "a label"),
            Pattern::Variable => write!(f, "a variable"),
            Pattern::Special { ty, .. } => write!(f, "a special register of {} bits", ty.bits),
            Pattern::Value(Value { ty, takes_constant, may_be_wider, selector, .. }) => {
                let constant = match (takes_constant, ty.takes_integer(), ty.takes_float(32)) {
                    (true, true, _) => "an integer or ",
                    (true, _, true) => "a floating-point constant or ",
                    _ => "",
                };
                let wider = if *may_be_wider { " or wider" } else { "" };
                write!(f, "{constant}a register of {}{wider}", ty.registers())?;
                selector.as_ref().map_or(Ok(()), |slot| {
                    write!(f, ", perhaps with a selector from `.{}`", slot.choices.join("|"))
                })
            }
            Pattern::Constant(ranges) if ranges.is_empty() => write!(f, "an integer"),
            Pattern::Constant(ranges) => {
                f.write_str(&either(ranges.iter().map(|range| match *range {
                    Range { first, last, .. } if first == last => first.to_string(),
                    Range { first, last, step: 1 } => format!("an integer from {first} to {last}"),
                    Range { last, step, .. } if last >> 31 > 0 => format!("a multiple of {step}"),
                    Range { first, last, step } => {
                        format!("a multiple of {step} from {first} to {last}")
                    }
                })))
            }
            Pattern::Address(space, more) => {
                match space {
                    Space::Generic => write!(f, "a generic address")?,
                    Space::Named(name) => write!(f, "an address in `.{name}`")?,
                    Space::Tensor => write!(f, "a 32-bit address in tensor memory")?,
                    Space::Register => write!(f, "an address in a register")?,
                }
                more.iter().try_for_each(|it| write!(f, " with {it}"))?;
                write!(f, ", in brackets")
            }
            Pattern::Pointer(address) => write!(f, "{address}, of 64 bits"),
            Pattern::Vector(1, element) => element.fmt(f),
            Pattern::Vector(count, element) => write!(f, "a vector of {count} (each {element})"),
            Pattern::Pair(pair) => write!(f, "a pair ({} | {})", pair[0], pair[1]),
            Pattern::Either(all) => {
                f.write_str(&all.iter().map(Pattern::to_string).collect::<Vec<_>>().join(", or "))
            }
        }
    }
}
