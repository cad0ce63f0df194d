//! Literals, and the operators of constant expressions (4.5).

use std::cmp::Ordering;

use super::Operand;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Constant {
    Signed(i64),
    Unsigned(u64),
    Double(f64),
    /// `0f3F800000`, which takes a sign and no other operator.
    Single(u32),
}

use Constant::*;

type Folded = Result<Constant, String>;

/// The binary operators, from the one that binds least.
const LEVELS: [&[&str]; 10] = [
    &["||"],
    &["&&"],
    &["|"],
    &["^"],
    &["&"],
    &["==", "!="],
    &["<", ">", "<=", ">="],
    &["<<", ">>"],
    &["+", "-"],
    &["*", "/", "%"],
];

/// From 1. `None` if `text` is no binary operator.
pub(super) fn precedence(text: &str) -> Option<usize> {
    LEVELS.iter().position(|level| level.contains(&text)).map(|level| level + 1)
}

impl Constant {
    pub fn literal(text: &str) -> Option<Constant> {
        let is_decimal = text.bytes().all(|byte| byte.is_ascii_digit() || b".eE+-".contains(&byte));
        if is_decimal && text.contains(['.', 'e', 'E']) {
            return text.parse().ok().map(Double);
        }
        let (digits, radix) = match text.split_at_checked(2) {
            Some(("0f" | "0F", hex)) => return u32::from_str_radix(hex, 16).ok().map(Single),
            Some(("0d" | "0D", hex)) => {
                return u64::from_str_radix(hex, 16).ok().map(f64::from_bits).map(Double);
            }
            Some(("0x" | "0X", hex)) => (hex, 16),
            Some(("0b" | "0B", binary)) => (binary, 2),
            _ => (text, if text.starts_with('0') { 8 } else { 10 }),
        };
        // `ptxas` keeps the low 64 bits of a longer number.
        let figures =
            Some(digits.strip_suffix('U').unwrap_or(digits)).filter(|it| !it.is_empty())?;
        let bits = figures.chars().try_fold(0u64, |bits, figure| {
            Some(bits.wrapping_mul(radix.into()).wrapping_add(figure.to_digit(radix)?.into()))
        })?;
        Some(integer(bits, !digits.ends_with('U') && bits >> 63 == 0))
    }

    /// In two's complement.
    pub fn bits(self) -> Option<u64> {
        match self {
            Signed(value) => Some(value as u64),
            Unsigned(bits) => Some(bits),
            Double(_) | Single(_) => None,
        }
    }

    fn is_signed(self) -> bool {
        matches!(self, Signed(_))
    }

    /// The casts `.s64` and `.u64` count as operators.
    pub fn unary(self, operator: &str) -> Folded {
        Ok(match (operator, self, self.bits()) {
            ("+", ..) => self,
            ("-", Double(value), _) => Double(-value),
            ("-", Single(bits), _) => Single(bits ^ (1 << 31)),
            ("-", _, Some(bits)) => integer(bits.wrapping_neg(), self.is_signed()),
            ("!", _, Some(bits)) => truth(bits == 0),
            ("~", _, Some(bits)) => Unsigned(!bits),
            (_, _, Some(bits)) => integer(bits, operator == ".s64"),
            _ => return Err(format!("`{operator}` takes an integer")),
        })
    }

    pub fn binary(self, operator: &str, right: Constant) -> Folded {
        if let (Double(a), Double(b)) = (self, right) {
            return match operator {
                "+" => Ok(Double(a + b)),
                "-" => Ok(Double(a - b)),
                "*" => Ok(Double(a * b)),
                "/" if b == 0.0 => Err("a constant expression divides by zero".into()),
                "/" => Ok(Double(a / b)),
                _ => compare(operator, a.partial_cmp(&b)),
            };
        }
        let (a, b) = integers(self, right)?;
        let is_signed = self.is_signed() && right.is_signed();
        // The manual leaves a shift by 64 or more open, and `ptxas` takes the count's low bits.
        let shift = b % 64;
        Ok(match operator {
            "/" | "%" if b == 0 => return Err("a constant expression divides by zero".into()),
            "+" => integer(a.wrapping_add(b), is_signed),
            "-" => integer(a.wrapping_sub(b), is_signed),
            "*" => integer(a.wrapping_mul(b), is_signed),
            "/" if is_signed => Signed((a as i64).wrapping_div(b as i64)),
            "/" => Unsigned(a / b),
            // So it is in `ptxas`, though the manual's table has it signed.
            "%" => Unsigned(a % b),
            "<<" => integer(a << shift, self.is_signed()),
            ">>" if self.is_signed() => Signed(a as i64 >> shift),
            ">>" => Unsigned(a >> shift),
            "&" => integer(a & b, is_signed),
            "|" => integer(a | b, is_signed),
            "^" => integer(a ^ b, is_signed),
            "&&" => truth(a != 0 && b != 0),
            "||" => truth(a != 0 || b != 0),
            _ if is_signed => compare(operator, Some((a as i64).cmp(&(b as i64))))?,
            _ => compare(operator, Some(a.cmp(&b)))?,
        })
    }

    /// `self ? yes : no`. Unlike the manual, `ptxas` takes no floats and converts neither side.
    pub fn choose(self, yes: Constant, no: Constant) -> Folded {
        match (self.bits(), yes.bits().and(no.bits())) {
            (Some(condition), Some(_)) => Ok(if condition != 0 { yes } else { no }),
            _ => Err("`?` takes integers".into()),
        }
    }
}

impl From<Constant> for Operand {
    fn from(constant: Constant) -> Operand {
        match constant {
            Signed(value) => Operand::Integer(value as u64),
            Unsigned(bits) => Operand::Integer(bits),
            Double(value) => Operand::F64(value.to_bits()),
            Single(bits) => Operand::F32(bits),
        }
    }
}

fn integer(bits: u64, is_signed: bool) -> Constant {
    if is_signed { Signed(bits as i64) } else { Unsigned(bits) }
}

fn truth(holds: bool) -> Constant {
    Signed(holds.into())
}

fn integers(a: Constant, b: Constant) -> Result<(u64, u64), &'static str> {
    a.bits().zip(b.bits()).ok_or(match (a, b) {
        (Single(_), _) | (_, Single(_)) => "a `0f` literal cannot be part of a constant expression",
        _ => "a constant expression mixes an integer with a float",
    })
}

fn compare(operator: &str, order: Option<Ordering>) -> Folded {
    let holds = |test: fn(Ordering) -> bool| order.is_some_and(test);
    Ok(truth(match operator {
        "<" => holds(Ordering::is_lt),
        ">" => holds(Ordering::is_gt),
        "<=" => holds(Ordering::is_le),
        ">=" => holds(Ordering::is_ge),
        "==" => holds(Ordering::is_eq),
        "!=" => !holds(Ordering::is_eq),
        _ => return Err(format!("`{operator}` takes integers")),
    }))
}
