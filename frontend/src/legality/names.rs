//! What each name in an operand has been declared as.

use rustc_hash::FxHashMap;

use super::needs::Needs;
use super::table::{TABLE, fits};
use super::types::Type;
use crate::ptx::{Statement, Variable, element_number};

#[derive(Clone, Copy)]
pub(super) enum Symbol<'p> {
    Register(Register<'p>),
    /// In that state space.
    Variable(&'p str),
    Function,
    Label,
    /// Only the lowering can tell.
    Unknown,
}

#[derive(Clone, Copy)]
pub(super) struct Register<'p> {
    /// As it is declared.
    pub spelling: &'p str,
    pub ty: Type,
    pub lanes: usize,
}

impl<'p> Symbol<'p> {
    /// From `b32` or `v4.f32`.
    fn register(spelling: &'p str) -> Self {
        let (vector, ty) = spelling.split_once('.').unwrap_or(("v1", spelling));
        match (vector.strip_prefix('v').and_then(|it| it.parse().ok()), Type::named(ty)) {
            (Some(lanes), Some(ty)) => Symbol::Register(Register { spelling, ty, lanes }),
            _ => Symbol::Unknown,
        }
    }

    fn variable(variable: &'p Variable) -> Self {
        match &*variable.space {
            "reg" if variable.vector_shift == 0 => Symbol::register(&variable.ty),
            "reg" => Symbol::Unknown,
            space => Symbol::Variable(space),
        }
    }
}

#[derive(Default)]
struct Scope<'p> {
    single: FxHashMap<&'p str, Symbol<'p>>,
    /// For `name<count>`.
    numbered: FxHashMap<&'p str, (u32, Symbol<'p>)>,
}

pub(super) struct Names<'p> {
    scopes: Vec<Scope<'p>>,
    /// Finds a name that no scope has.
    outer: &'p dyn Fn(&str) -> Option<Symbol<'p>>,
}

impl<'p> Names<'p> {
    pub fn new(outer: &'p dyn Fn(&str) -> Option<Symbol<'p>>) -> Self {
        Names { scopes: vec![Scope::default()], outer }
    }

    /// A branch may come before its label.
    pub fn open(&mut self, statements: &'p [Statement]) {
        let labels = statements.iter().filter_map(|statement| match statement {
            Statement::Label(name) | Statement::BranchTargets(name, _) => {
                Some((&**name, Symbol::Label))
            }
            _ => None,
        });
        self.scopes.push(Scope { single: labels.collect(), ..Scope::default() });
    }

    pub fn close(&mut self) {
        self.scopes.pop();
    }

    fn innermost(&mut self) -> &mut Scope<'p> {
        self.scopes.last_mut().expect("the outermost stays open")
    }

    pub fn declare_variables(&mut self, variables: &'p [Variable]) {
        self.innermost()
            .single
            .extend(variables.iter().map(|it| (&*it.name, Symbol::variable(it))));
    }

    pub fn declare_registers(&mut self, ty: &'p str, names: &'p [(String, Option<u32>)]) {
        let (symbol, scope) = (Symbol::register(ty), self.innermost());
        for (name, count) in names {
            match *count {
                Some(count) => _ = scope.numbered.insert(name, (count, symbol)),
                None => _ = scope.single.insert(name, symbol),
            }
        }
    }

    pub fn find(&self, name: &str) -> Option<Symbol<'p>> {
        let stem = name.len() - name.bytes().rev().take(16).take_while(u8::is_ascii_digit).count();
        let numbered = |scope: &Scope<'p>| {
            (stem..name.len()).find_map(|length| {
                let &(count, symbol) = scope.numbered.get(&name[..length])?;
                (name[length..].parse::<u32>().ok()? < count).then_some(symbol)
            })
        };
        let mut scopes = self.scopes.iter().rev();
        let own =
            scopes.find_map(|scope| numbered(scope).or_else(|| scope.single.get(name).copied()));
        own.or_else(|| (self.outer)(name))
    }
}

/// A special register, or one part of it.
pub(super) struct Special {
    types: &'static [&'static str],
    pub lanes: usize,
    pub needs: Needs,
}

impl Special {
    pub fn named(name: &str) -> Option<Special> {
        let (name, part) = name.split_once('.').map_or((name, None), |it| (it.0, Some(it.1)));
        let numbered = || {
            TABLE
                .forms
                .iter()
                .find(|row| row.0.starts_with('%') && fits(row.0, name))
                .map(|row| row.1)
        };
        let form =
            TABLE.forms.get(name).or_else(numbered).filter(|_| name.starts_with('%'))?.first()?;
        let lanes = match (form.slots.len(), part) {
            (1, None) => 1,
            (2, None) => 4,
            (2, Some(part)) if element_number(part).is_some() => 1,
            _ => return None,
        };
        Some(Special { types: &form.slots.last()?.choices, lanes, needs: form.needs })
    }

    pub fn types(&self) -> impl Iterator<Item = Type> {
        self.types.iter().filter_map(|it| Type::named(it))
    }
}
