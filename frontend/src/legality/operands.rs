//! Holds an instruction's operands to its opcode's signatures.

use super::names::{Names, Register, Special, Symbol};
use super::needs::Platform;
use super::opcode::Signature;
use super::pattern::{Pattern, Space, Value};
use super::types::{Class, Type};
use super::{Reason, either};
use crate::ptx::{Instruction, Operand, element_number};

static GUARD: Pattern = Pattern::Value(Value {
    ty: Type { class: Class::Predicate, bits: 1 },
    is_result: false,
    takes_constant: false,
    may_be_wider: false,
    may_be_negated: false,
    selector: None,
});

pub(super) struct Operands<'a, 'p> {
    pub names: &'a Names<'p>,
    pub platform: Platform,
}

impl<'p> Operands<'_, 'p> {
    pub fn check(&self, instruction: &Instruction, signatures: &[Signature]) -> Result<(), Reason> {
        let Instruction { guard, opcode, operands, .. } = instruction;
        let malformed = |cause| Err(Reason::Malformed(format!("`{opcode}`: {cause}")));
        if let Some(guard) = guard.as_ref().filter(|guard| !self.fits(guard, &GUARD)) {
            return malformed(self.misfit("its guard", guard, &[&GUARD]));
        }
        let as_many = || {
            signatures.iter().filter(|it| {
                operands.len() == it.operands.len()
                    || it.is_open && operands.len() > it.operands.len()
            })
        };
        let first_misfit = |signature: &Signature| {
            operands
                .iter()
                .zip(&signature.operands)
                .position(|(it, pattern)| !self.fits(it, pattern))
        };
        let mut lack = None;
        for signature in as_many().filter(|it| first_misfit(it).is_none()) {
            if self.platform.has(&signature.needs) {
                return self.check_special_registers(instruction);
            }
            lack = lack.or(Some(signature));
        }
        // Where the target has no such instruction, that matters more than its operands.
        let is_all_lacked = signatures.iter().all(|it| !self.platform.has(&it.needs));
        if let Some(lack) = lack.or(signatures.first().filter(|_| is_all_lacked)) {
            return Err(Reason::Lacked(self.platform.lack(opcode, &lack.needs)));
        }
        let Some(at) = as_many().filter_map(first_misfit).max() else {
            let mut counts: Vec<_> = signatures.iter().map(|it| it.operands.len()).collect();
            counts.sort_unstable();
            counts.dedup();
            let noun = if counts == [1] { "operand" } else { "operands" };
            let counts = either(counts.iter().map(usize::to_string));
            return malformed(format!("it takes {counts} {noun}, not {}", operands.len()));
        };
        let furthest = as_many().filter(|it| first_misfit(it) == Some(at));
        let wanted: Vec<_> = furthest.map(|it| &it.operands[at]).collect();
        malformed(self.misfit(&format!("operand {}", at + 1), &operands[at], &wanted))
    }

    /// Only `mov` and `cvt` read one.
    fn check_special_registers(&self, instruction: &Instruction) -> Result<(), Reason> {
        if let [_, Operand::Name(name)] = &instruction.operands[..]
            && self.find(name).is_none()
            && let Some(special) = Special::named(name).filter(|it| !self.platform.has(&[it.needs]))
        {
            return Err(Reason::Lacked(self.platform.lack(name, &[special.needs])));
        }
        Ok(())
    }

    /// A dot picks an element of a vector.
    fn find(&self, name: &str) -> Option<Symbol<'p>> {
        let Some((whole, part)) = name.split_once('.') else { return self.names.find(name) };
        match self.names.find(whole)? {
            Symbol::Register(whole) if whole.lanes > element_number(part)?.max(1) => {
                Some(Symbol::Register(Register { lanes: 1, ..whole }))
            }
            Symbol::Unknown => Some(Symbol::Unknown),
            _ => None,
        }
    }

    fn symbol(&self, operand: &Operand) -> Option<Symbol<'p>> {
        match operand {
            Operand::Name(name) => self.find(name),
            _ => None,
        }
    }

    fn fits(&self, operand: &Operand, pattern: &Pattern) -> bool {
        match (pattern, operand) {
            (Pattern::Any, _) | (Pattern::Sink, Operand::Sink) => true,
            (Pattern::Value(value), _) => self.is_value(operand, value),
            (Pattern::Either(all), _) => all.iter().any(|it| self.fits(operand, it)),
            (Pattern::Address(space, more), Operand::Address(inside)) => {
                inside.len() == 1 + more.len()
                    // `ptxas` does not look at the type of a tensor map's address.
                    && (!more.is_empty() || self.is_address(&inside[0], *space))
                    && inside[1..].iter().zip(more).all(|(it, pattern)| self.fits(it, pattern))
            }
            (Pattern::Pointer(address), _) => {
                self.fits(operand, address) && !self.is_short_pointer(operand)
            }
            (Pattern::Address(space, _), Operand::Element(array, _)) => {
                self.is_address(array, *space)
            }
            (Pattern::Vector(count, element), Operand::Vector(all)) => {
                all.len() == *count && self.are_elements(all, element)
            }
            (Pattern::Vector(1, element), _) => {
                *operand != Operand::Sink && self.fits(operand, element)
            }
            (Pattern::Vector(count, element), Operand::Name(name)) => {
                self.is_vector(name, *count, element)
            }
            (Pattern::Pair(pair), Operand::Pair(a, b)) => {
                self.fits(a, &pair[0]) && self.fits(b, &pair[1])
            }
            (Pattern::Constant(ranges), &Operand::Integer(value)) => {
                ranges.is_empty() || ranges.iter().any(|range| range.has(value as i64))
            }
            (Pattern::Constant(_) | Pattern::Variable | Pattern::Label, Operand::Argument(_)) => {
                true
            }
            (Pattern::Variable, Operand::Sum(base, _) | Operand::Element(base, _)) => {
                self.fits(base, pattern)
            }
            (Pattern::Variable, _) => {
                matches!(
                    self.symbol(operand),
                    Some(Symbol::Variable(_) | Symbol::Function | Symbol::Unknown)
                )
            }
            (Pattern::Label, _) => {
                matches!(self.symbol(operand), Some(Symbol::Label | Symbol::Unknown))
            }
            (Pattern::Special { .. }, Operand::Name(name)) => self.is_vector(name, 1, pattern),
            _ => false,
        }
    }

    fn is_value(&self, operand: &Operand, value: &Value) -> bool {
        let Value { ty, is_result, takes_constant, may_be_wider, may_be_negated, ref selector } =
            *value;
        match operand {
            Operand::Name(_) => match self.symbol(operand) {
                Some(Symbol::Register(own)) => {
                    own.lanes == 1 && ty.takes_register(own.ty, may_be_wider)
                }
                found => matches!(found, Some(Symbol::Unknown)),
            },
            Operand::Selected(register, part) => {
                selector.as_ref().is_some_and(|slot| slot.takes(part))
                    && self.is_value(register, value)
            }
            Operand::Argument(_) => true,
            Operand::Integer(_) => takes_constant && ty.takes_integer(),
            Operand::F32(_) => takes_constant && ty.takes_float(32),
            Operand::F64(_) => takes_constant && ty.takes_float(64),
            Operand::Not(inner) => {
                !is_result && ty.class == Class::Predicate && self.is_value(inner, value)
            }
            Operand::Pair(first, second) => {
                **second == Operand::Sink && self.is_value(first, value)
            }
            Operand::Negated(inner) => may_be_negated && self.is_value(inner, value),
            // `ptxas` takes the sum of a register or a variable and a constant for any source.
            Operand::Sum(base, _) | Operand::Element(base, _) => {
                !is_result
                    && match self.symbol(base) {
                        Some(Symbol::Variable(_)) => {
                            ty.takes_integer() && ty.class != Class::Predicate
                        }
                        found => found.is_some() || matches!(**base, Operand::Argument(_)),
                    }
            }
            _ => false,
        }
    }

    /// `ptxas` gives a vector one type, which is untyped bits unless all its elements agree.
    fn are_elements(&self, all: &[Operand], element: &Pattern) -> bool {
        let Some(value) = element.value() else {
            return all.iter().all(|it| self.fits(it, element));
        };
        let mut common: Option<Type> = None;
        for operand in all {
            match (self.symbol(operand), &mut common) {
                // Among integers, a predicate counts as one.
                (Some(Symbol::Register(own)), _) if own.ty.bits == 1 && value.ty.bits == 32 => {}
                (Some(Symbol::Register(own)), _) if own.lanes > 1 => return false,
                (Some(Symbol::Register(own)), None) => common = Some(own.ty),
                (Some(Symbol::Register(own)), Some(ty)) if own.ty.bits != ty.bits => return false,
                (Some(Symbol::Register(own)), Some(ty)) if own.ty != *ty => ty.class = Class::Bits,
                (Some(Symbol::Register(_)), _) => {}
                _ if self.fits(operand, element) => {}
                _ if value.is_result && *operand == Operand::Sink => {}
                _ if value.takes_constant && self.is_loose_element(operand) => {}
                _ => return false,
            }
        }
        let has_integer = || all.iter().any(|it| matches!(it, Operand::Integer(_)));
        match common {
            Some(ty) if ty.class == Class::Float && has_integer() => false,
            Some(ty) if ty.class == Class::Float && value.ty.class == Class::Integer => false,
            Some(ty) if value.ty.class == Class::Predicate => ty == value.ty,
            Some(ty) => ty.bits == value.ty.bits || value.may_be_wider && ty.bits > value.ty.bits,
            None => all.iter().any(|it| *it != Operand::Sink),
        }
    }

    /// Whether `ptxas` may take it in a vector, whatever the type.
    fn is_loose_element(&self, operand: &Operand) -> bool {
        match operand {
            Operand::Name(name) => Special::named(name).is_some(),
            _ => matches!(operand, Operand::Integer(_) | Operand::F32(_) | Operand::F64(_)),
        }
    }

    /// Whether that one name stands for so many elements.
    fn is_vector(&self, name: &str, count: usize, element: &Pattern) -> bool {
        match (element, self.find(name)) {
            (_, Some(Symbol::Unknown)) => true,
            (Pattern::Either(all), _) => all.iter().any(|it| self.is_vector(name, count, it)),
            (Pattern::Value(value), Some(Symbol::Register(own))) => {
                own.lanes == count && value.ty.takes_register(own.ty, value.may_be_wider)
            }
            (&Pattern::Special { ty, may_be_wider }, None) => {
                Special::named(name).is_some_and(|it| {
                    let takes =
                        |own| ty.class != Class::Float && ty.takes_register(own, may_be_wider);
                    it.lanes == count && it.types().any(takes)
                })
            }
            _ => false,
        }
    }

    fn is_address(&self, inside: &Operand, space: Space) -> bool {
        let base = match inside {
            Operand::Argument(_) => return true,
            Operand::Integer(_) => return space == Space::Named("local"),
            Operand::Sum(base, _) | Operand::Element(base, _) => {
                return self.is_address(base, space);
            }
            other => other,
        };
        match (self.symbol(base), space) {
            (Some(Symbol::Register(Register { ty, lanes: 1, .. })), _) => {
                let is_integer = matches!(ty.class, Class::Bits | Class::Integer);
                is_integer && (space != Space::Tensor || ty.bits == 32)
            }
            // A function's parameters are in local memory (5.1.6.4).
            (Some(Symbol::Variable(own)), Space::Named(name)) => {
                own == name || (own, name) == ("param", "local")
            }
            (Some(Symbol::Variable(own)), _) => {
                space == Space::Generic && !matches!(own, "const" | "param")
            }
            (found, _) => matches!(found, Some(Symbol::Unknown)),
        }
    }

    /// From Hopper on, no pointer has 32 bits.
    fn is_short_pointer(&self, address: &Operand) -> bool {
        match address {
            _ if self.platform.target.number < 90 => false,
            Operand::Address(inside) => inside.iter().any(|it| self.is_short_pointer(it)),
            Operand::Sum(base, _) => self.is_short_pointer(base),
            _ => matches!(self.symbol(address), Some(Symbol::Register(own)) if own.ty.bits == 32),
        }
    }

    fn misfit(&self, what: &str, operand: &Operand, wanted: &[&Pattern]) -> String {
        let mut undeclared = None;
        operand.for_each_name(&mut |name| {
            if self.find(name).is_none() && Special::named(name).is_none() {
                undeclared.get_or_insert(name);
            }
        });
        match (undeclared, wanted) {
            (Some(name), [Pattern::Label]) => return format!("label `{name}` is not defined"),
            (Some(name), _) => return format!("register `{name}` is not declared"),
            _ => {}
        }
        let mut wanted: Vec<_> = wanted.iter().map(|it| it.to_string()).collect();
        wanted.dedup();
        format!("{what} must be {}, but is {}", wanted.join(", or "), self.describe(operand))
    }

    fn describe(&self, operand: &Operand) -> String {
        match operand {
            Operand::Name(name) => match self.find(name) {
                Some(Symbol::Register(own)) => format!("`{name}` of `.{}`", own.spelling),
                Some(Symbol::Variable(space)) => format!("`{name}` in `.{space}`"),
                None => format!("the special register `{name}`"),
                _ => format!("`{name}`"),
            },
            Operand::Argument(number) => format!("`${number}`"),
            Operand::Integer(value) => (*value as i64).to_string(),
            Operand::F32(_) => "an `.f32` constant".into(),
            Operand::F64(_) => "an `.f64` constant".into(),
            Operand::Sink => "`_`".into(),
            Operand::Selected(register, part) => {
                format!("{} with `.{part}`", self.describe(register))
            }
            Operand::Not(inner) | Operand::Negated(inner) => {
                format!("the negation of {}", self.describe(inner))
            }
            Operand::Sum(base, _) | Operand::Element(base, _) => {
                format!("an offset from {}", self.describe(base))
            }
            Operand::Pair(a, b) => format!("a pair ({} | {})", self.describe(a), self.describe(b)),
            Operand::Vector(all) => match all.first() {
                Some(first) => {
                    format!("a vector of {} that starts with {}", all.len(), self.describe(first))
                }
                None => "an empty vector".into(),
            },
            Operand::Address(all) => {
                format!(
                    "[{}]",
                    all.iter().take(4).map(|it| self.describe(it)).collect::<Vec<_>>().join(", ")
                )
            }
        }
    }
}
