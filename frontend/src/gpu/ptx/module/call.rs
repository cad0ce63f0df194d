//! `call` and `ret`. A function is inlined.

use tilesim_isa::gpu::alu::Comparison;
use tilesim_isa::gpu::memory::Transfer;
use tilesim_isa::gpu::{Address, Op, Space};

use super::for_each_statement;
use super::recursion::Recursion;
use crate::gpu::ptx::modifiers::PtxType;
use crate::gpu::ptx::operands::vector_of;
use crate::gpu::ptx::scopes::Place;
use crate::gpu::ptx::{Label, Lowering, Modifiers, Register, Scalar, Variable};
use crate::gpu::{Lowered, invalid, unsupported};
use crate::ptx::{self, Function, Operand, Statement};

const MAX_DEPTH: usize = 32;

pub(super) struct Frame<'p> {
    function: &'p Function,
    /// Where it returns to.
    end: Label,
    pub recursion: Option<Recursion>,
}

/// The operands of a call.
#[derive(Clone, Copy)]
pub(super) struct Actuals<'o> {
    pub results: &'o [Operand],
    pub arguments: &'o [Operand],
}

/// A `.param` is the caller's own variable under another name, and a `.reg` is a copy.
enum Binding {
    Alias(Place),
    Values(Vec<Scalar>),
}

impl Actuals<'_> {
    /// A last parameter without a size may be left out (11.2.2).
    fn fit(self, Function { results, parameters, .. }: &Function) -> bool {
        let optional = usize::from(parameters.last().is_some_and(|it| it.count.is_none()));
        self.results.len() == results.len()
            && (parameters.len() - optional..=parameters.len()).contains(&self.arguments.len())
    }
}

fn formals(function: &Function) -> impl Iterator<Item = &ptx::Variable> {
    function.parameters.iter().chain(&function.results)
}

/// The type and the length of a formal that registers can hold.
fn shape(formal: &ptx::Variable) -> Lowered<(PtxType, usize)> {
    let length = 1 << formal.vector_shift;
    match PtxType::named(&formal.ty).filter(|_| formal.count == Some(length as u64)) {
        Some(ty) if length * ty.bits() as usize <= 128 => Ok((ty, length)),
        _ => unsupported(format!("a call that passes `{}` in registers", formal.name)),
    }
}

/// Those of the registers that hold such a value.
fn widths(ty: PtxType, length: usize) -> impl Iterator<Item = u32> + Clone {
    std::iter::repeat_n(ty.bits().min(64), length * ty.bits().div_ceil(64) as usize)
}

fn has_alloca(function: &Function) -> bool {
    let mut found = false;
    for_each_statement(function.statements(), &mut |statement| {
        found |= matches!(statement, Statement::Instruction(it) if it.mnemonic() == "alloca");
    });
    found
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
            if actuals.fit(function) && !function.is_entry {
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
            what: "a call through a pointer that leads to no function of the module".into(),
        })
    }

    fn call_of(&mut self, function: &'p Function, actuals: Actuals) -> Lowered {
        let name = &function.name;
        if !actuals.fit(function) || function.is_entry {
            return invalid(format!("the call does not fit the declaration of `{name}`"));
        }
        if function.body.is_none() {
            return self.call_runtime(name, actuals);
        }
        let arguments =
            actuals.arguments.iter().chain([&Operand::Sink]).take(function.parameters.len());
        let pairs = Vec::from_iter(formals(function).zip(arguments.chain(actuals.results)));
        let inputs = function.parameters.len();

        // A `.param` that is given in registers gets a variable for as long as the call lasts.
        let is_lent = |(formal, actual): &(&ptx::Variable, &Operand)| {
            formal.space != "reg" && self.variable_named_by(actual).is_none()
        };
        let lends = pairs.iter().any(is_lent);
        let (local_bytes, frames) = (self.linkage().layout.local_bytes, &self.linkage().frames);
        let open = frames.iter().position(|frame| std::ptr::eq(frame.function, function));
        let grows = lends && frames.last().is_some_and(|frame| frame.recursion.is_some());
        let (stack, mut bindings) = (grows.then(|| self.builder.save_stack()), Vec::new());
        for (number, &(formal, actual)) in pairs.iter().enumerate() {
            bindings.push(self.bind(formal, actual, number < inputs)?);
        }
        let results = match open {
            Some(frame) => {
                let values = Vec::from_iter(bindings.iter().map(|it| self.values_of(it)));
                self.recur(frame, &values)?
            }
            None => self.inline(function, &bindings)?,
        };
        for (number, &(formal, actual)) in pairs.iter().enumerate().skip(inputs) {
            let values = match bindings[number] {
                Binding::Values(_) => results[number].clone(),
                _ if *actual == Operand::Sink || self.variable_named_by(actual).is_some() => {
                    continue;
                }
                Binding::Alias(place) => {
                    shape(formal).map(|it| self.load_from(place, it.0, it.1))?
                }
            };
            self.deliver(actual, &values, shape(formal)?.0)?;
        }
        stack.into_iter().for_each(|pointer| self.builder.restore_stack(pointer));
        self.linkage().layout.local_bytes = local_bytes;
        Ok(())
    }

    fn variable_named_by(&self, actual: &Operand) -> Option<Place> {
        self.place_named_by(actual).filter(|it| matches!(it, Place::Local(_) | Place::Frame(..)))
    }

    fn bind(
        &mut self,
        formal: &ptx::Variable,
        actual: &Operand,
        is_input: bool,
    ) -> Lowered<Binding> {
        if formal.space == "reg" {
            let (ty, length) = shape(formal)?;
            return Ok(Binding::Values(match is_input {
                true => self.fetch(actual, ty, length)?,
                false => widths(ty, length).map(|bits| self.builder.constant(0, bits)).collect(),
            }));
        }
        if let Some(place) = self.variable_named_by(actual) {
            return Ok(Binding::Alias(place));
        }
        let place = self.place_on_the_stack(formal, false)?;
        if is_input && *actual != Operand::Sink {
            let values = shape(formal).and_then(|(ty, length)| self.fetch(actual, ty, length))?;
            self.store_to(place, &values);
        }
        Ok(Binding::Alias(place))
    }

    fn values_of(&mut self, binding: &Binding) -> Vec<Scalar> {
        match binding {
            &Binding::Alias(place) => vec![self.address_of(place)],
            Binding::Values(values) => values.clone(),
        }
    }

    /// An argument's value, be it in a variable or in registers.
    pub(super) fn fetch(
        &mut self,
        actual: &Operand,
        ty: PtxType,
        length: usize,
    ) -> Lowered<Vec<Scalar>> {
        match self.variable_named_by(actual) {
            Some(place) => Ok(self.load_from(place, ty, length)),
            None => vector_of(actual, length).and_then(|_| self.read_parts(actual, ty)),
        }
    }

    /// The same for a result.
    pub(super) fn deliver(&mut self, actual: &Operand, values: &[Scalar], ty: PtxType) -> Lowered {
        match self.variable_named_by(actual) {
            Some(place) => self.store_to(place, values),
            None => self.write_parts(actual, values, ty)?,
        }
        Ok(())
    }

    fn access_of(&mut self, place: Place, bits: u32) -> (Address, Transfer) {
        let address = Address::new(Space::Local, self.address_of(place).reg, None);
        (address, Transfer::weak(bits.div_ceil(8) as u8, 1))
    }

    fn load_from(&mut self, place: Place, ty: PtxType, length: usize) -> Vec<Scalar> {
        let (address, transfer) = self.access_of(place, widths(ty, length).sum());
        let words = self.builder.load(self.guard, address, transfer);
        self.builder.regroup(&words, widths(ty, length))
    }

    fn store_to(&mut self, place: Place, values: &[Scalar]) {
        let (address, transfer) = self.access_of(place, values.iter().map(|it| it.bits).sum());
        self.builder.store(self.guard, address, transfer, values);
    }

    /// Returns what the registers among its formals hold afterwards.
    fn inline(
        &mut self,
        function: &'p Function,
        bindings: &[Binding],
    ) -> Lowered<Vec<Vec<Scalar>>> {
        if self.linkage().frames.len() == MAX_DEPTH {
            let name = &function.name;
            return unsupported(format!(
                "calls through over {MAX_DEPTH} functions, as of `{name}`"
            ));
        }
        let (guard, scope, site) = (self.guard, self.scopes.current, self.builder.site);
        let (held, first) = (std::mem::take(&mut self.held), self.registers.len());
        let [entry, end, after] = [(); 3].map(|()| self.builder.label());
        let is_recursive = self.is_recursive(function);
        self.scopes.current = Some(0);
        self.scopes.open();
        self.builder.bind(entry);
        let mut homes = Vec::new();
        for (formal, binding) in formals(function).zip(bindings) {
            homes.push(self.declare_formal(formal, binding, is_recursive)?);
        }
        let available = self.builder.open_scope();
        guard.into_iter().for_each(|guard| self.builder.branch_unless(guard, after));
        let mut recursion = is_recursive.then(|| self.begin_recursion(entry, homes.clone()));
        let stack = (is_recursive || has_alloca(function)).then(|| self.builder.save_stack());
        if let Some(own) = &mut recursion {
            self.allocate_parameters(function, own)?;
            for (formal, home) in formals(function).zip(&homes).filter(|it| it.0.space != "reg") {
                self.scopes
                    .declare_variable(formal, Place::Frame(self.builder.snapshot(home[0]), 0));
            }
        }
        self.linkage().frames.push(Frame { function, end, recursion });
        self.body(function.statements(), first, Some(site))?;
        self.builder.bind(end);
        self.builder.close_scope(available);
        self.builder.site = site;
        stack.into_iter().for_each(|pointer| self.builder.restore_stack(pointer));
        if let Some(own) = self.linkage().frames.pop().and_then(|frame| frame.recursion) {
            self.end_recursion(own);
        }
        self.builder.bind(after);
        self.builder.close_scope(available);
        self.registers.truncate(first);
        (self.held, self.guard, self.scopes.current) = (held, guard, scope);
        let of =
            |homes: &Vec<Variable>| homes.iter().map(|&it| self.builder.snapshot(it)).collect();
        Ok(homes.iter().map(of).collect())
    }

    /// Returns the variables that a `.reg` is kept in, or in a recursive function a `.param`'s address.
    fn declare_formal(
        &mut self,
        formal: &'p ptx::Variable,
        binding: &Binding,
        is_recursive: bool,
    ) -> Lowered<Vec<Variable>> {
        if let (&Binding::Alias(place), false) = (binding, is_recursive) {
            self.scopes.declare_variable(formal, place);
            return Ok(Vec::new());
        }
        let values = self.values_of(binding).into_iter();
        let homes = Vec::from_iter(values.map(|value| self.builder.initialized_variable(value)));
        if let Binding::Values(_) = binding {
            let (index, vector) =
                (self.registers.len(), ["", "v2.", "v4."][formal.vector_shift as usize]);
            self.declare_registers(&format!("{vector}{}", formal.ty), &formal.name, None)?;
            for (register, &home) in self.registers[index..].iter_mut().zip(&homes) {
                *register = Register::Carried { home, value: None, is_changed: false };
            }
        }
        Ok(homes)
    }
}
