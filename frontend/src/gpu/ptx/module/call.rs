//! `call` and `ret`. A function is inlined, and the runtime's own become instructions.

use tilesim_isa::gpu::alu::Comparison;
use tilesim_isa::gpu::memory::Transfer;
use tilesim_isa::gpu::{Op, Reg, Space};

use crate::gpu::ptx::modifiers::PtxType;
use crate::gpu::ptx::scopes::{Place, Symbol};
use crate::gpu::ptx::{Label, Lowering, Modifiers, Register, Scalar, Variable};
use crate::gpu::{Lowered, invalid, unsupported};
use crate::ptx::{Function, Operand};

const MAX_DEPTH: usize = 32;

pub(super) struct Frame<'p> {
    function: &'p Function,
    /// Where it returns to.
    end: Label,
}

/// The operands of a call.
#[derive(Clone, Copy)]
struct Actuals<'o> {
    results: &'o [Operand],
    arguments: &'o [Operand],
}

/// A `.param` is the caller's own variable under another name, and a `.reg` is a copy.
enum Binding<'p> {
    Alias(Symbol<'p>),
    Value(Scalar),
}

impl Actuals<'_> {
    fn fit(self, function: &Function) -> bool {
        (self.results.len(), self.arguments.len())
            == (function.results.len(), function.parameters.len())
    }
}

impl<'p> Lowering<'_, 'p> {
    pub(in crate::gpu::ptx) fn is_in_a_call(&self) -> bool {
        self.linkage.as_ref().is_some_and(|linkage| !linkage.frames.is_empty())
    }

    /// `ret`
    pub(in crate::gpu::ptx) fn leave(&mut self) -> Lowered {
        self.store_carried();
        match self.linkage().frames.last().map(|frame| frame.end) {
            Some(end) => self.builder.branch_if(self.guard, end),
            None => self.builder.emit_if(self.guard, Op::Exit),
        }
        Ok(())
    }

    pub(in crate::gpu::ptx) fn call(&mut self, m: &mut Modifiers, operands: &[Operand]) -> Lowered {
        m.take("uni");
        let (results, rest) = match operands {
            [Operand::Vector(results), rest @ ..] => (&results[..], rest),
            _ => (&[][..], operands),
        };
        let Some(target @ Operand::Name(name)) = rest.first() else {
            return invalid("expected a function");
        };
        let arguments =
            if let Some(Operand::Vector(arguments)) = rest.get(1) { &arguments[..] } else { &[] };
        let actuals = Actuals { results, arguments };
        if let Some(function) = self.linkage().function(name) {
            return self.call_of(function, actuals);
        }
        // Through a pointer, it is whichever function has that address.
        let (pointer, guard) = (self.read(target, 64)?, self.guard);
        let mut is_lost = guard.unwrap_or(self.builder.constant(1, 1));
        for (function, address) in self.linkage().callbacks.clone() {
            let is_open =
                self.linkage().frames.iter().any(|frame| std::ptr::eq(frame.function, function));
            if actuals.fit(function) && !function.is_entry && !is_open {
                let (is_it, never) = (
                    self.builder.compare_with(Comparison::Equal, pointer, address),
                    self.builder.constant(0, 1),
                );
                self.guard = Some(self.builder.select(is_it, is_lost, never));
                self.call_of(function, actuals)?;
                is_lost = self.builder.select(is_it, never, is_lost);
            }
        }
        self.guard = Some(is_lost);
        self.emit(Op::Unsupported {
            what:
                "a call through a pointer that is recursive, or leads to no function of the module"
                    .into(),
        })
    }

    fn call_of(&mut self, function: &'p Function, actuals: Actuals) -> Lowered {
        let name = &function.name;
        if !actuals.fit(function) || function.is_entry {
            return invalid(format!("the call does not fit the declaration of `{name}`"));
        }
        let frames = &self.linkage().frames;
        if frames.len() == MAX_DEPTH
            || frames.iter().any(|frame| std::ptr::eq(frame.function, function))
        {
            return unsupported(format!(
                "recursion, or calls over {MAX_DEPTH} deep, as of `{name}`"
            ));
        }
        match (&function.body, &**name, actuals.arguments) {
            (Some(_), ..) => self.inline(function, actuals),
            (None, "vprintf", [format, values]) => {
                let operands = [self.argument(format, 8)?, self.argument(values, 8)?];
                self.emit(Op::PrintFromMemory(operands))
            }
            (None, "__assertfail", [text, file, line, ..]) => {
                let operands =
                    [self.argument(text, 8)?, self.argument(file, 8)?, self.argument(line, 4)?];
                self.emit(Op::FailAssertion(operands))
            }
            _ => self.emit(Op::Unsupported {
                what: format!("a call of `{name}`, which the module does not define").into(),
            }),
        }
    }

    fn argument(&mut self, operand: &Operand, bytes: u8) -> Lowered<Reg> {
        if !matches!(self.place_named_by(operand), Some(Place::Local(_))) {
            return self.reg(operand, 8 * u32::from(bytes));
        }
        let address = self.address_at(operand, Space::Local)?;
        let words = self.builder.load(self.guard, address, Transfer::weak(bytes, 1));
        Ok(self.builder.regroup(&words, [8 * u32::from(bytes)])[0].reg)
    }

    fn inline(&mut self, function: &'p Function, actuals: Actuals) -> Lowered {
        let (guard, scope, site) = (self.guard, self.scopes.current, self.builder.site);
        let formals = function.parameters.iter().chain(&function.results);
        let mut bound = Vec::new();
        for (formal, actual) in formals.zip(actuals.arguments.iter().chain(actuals.results)) {
            let symbol =
                if let Operand::Name(name) = actual { self.scopes.find(name) } else { None };
            bound.push(match (&*formal.space, symbol) {
                ("reg", _) if matches!(actual, Operand::F32(_) | Operand::F64(_)) => {
                    let Some(ty) = PtxType::named(&formal.ty) else {
                        return unsupported(format!("parameters of type `.{}`", formal.ty));
                    };
                    let value = self.read_typed(actual, ty)?;
                    (formal, Binding::Value(self.builder.resize(value, 64)))
                }
                ("reg", _) => (formal, Binding::Value(self.read(actual, 64)?)),
                (_, Some(symbol @ Symbol::Variable(_))) => (formal, Binding::Alias(symbol)),
                _ => {
                    return unsupported(
                        "a call that passes a register or a constant for a `.param`",
                    );
                }
            });
        }
        let (held, first, stack) = (
            std::mem::take(&mut self.held),
            self.registers.len(),
            self.linkage().layout.local_bytes,
        );
        self.scopes.current = Some(0);
        self.scopes.open();
        let mut homes: Vec<Option<Variable>> = Vec::new();
        for (formal, binding) in bound {
            homes.push(self.bind_formal(formal, binding)?);
        }
        let (end, available) = (self.builder.label(), self.builder.open_scope());
        guard.into_iter().for_each(|guard| self.builder.branch_unless(guard, end));
        self.linkage().frames.push(Frame { function, end });
        self.body(function.statements(), first, Some(site))?;
        self.linkage().frames.pop();
        self.linkage().layout.local_bytes = stack;
        self.builder.bind(end);
        self.builder.close_scope(available);
        self.registers.truncate(first);
        (self.held, self.guard, self.scopes.current, self.builder.site) =
            (held, guard, scope, site);
        for (home, result) in homes[actuals.arguments.len()..].iter().zip(actuals.results) {
            if let Some(home) = home {
                let value = self.builder.snapshot(*home);
                self.write(result, value)?;
            }
        }
        Ok(())
    }

    /// Returns the variable that a `.reg` is kept in.
    fn bind_formal(
        &mut self,
        formal: &'p crate::ptx::Variable,
        binding: Binding<'p>,
    ) -> Lowered<Option<Variable>> {
        let value = match binding {
            Binding::Alias(symbol) => {
                self.scopes.declare(&formal.name, symbol);
                return Ok(None);
            }
            Binding::Value(value) => value,
        };
        let index = self.registers.len();
        self.declare_registers(&formal.ty, &formal.name, None)?;
        if self.registers.len() != index + 1 {
            return unsupported("a 128-bit register as a function's parameter");
        }
        let bits = self.value_of(index).bits;
        let value = self.builder.resize(value, bits);
        let home = self.builder.initialized_variable(value);
        self.registers[index] = Register::Carried { home, value: None, is_changed: false };
        Ok(Some(home))
    }
}
