//! Reading and writing an instruction's operands.

use tilesim_isa::gpu::address::PARAMETERS;
use tilesim_isa::gpu::alu::{IntOp, Number};
use tilesim_isa::gpu::wgmma::{Descriptor, WgmmaOp};
use tilesim_isa::gpu::{Address, LANES, Op, Reg, Space};
use tilesim_isa::number::{Float, sign_extend};

use super::scopes::{Place, Symbol};
use super::{Lowered, Lowering, PtxType, Register, Scalar, invalid, unknown_form, unsupported};
use crate::ptx::Operand;

impl Lowering<'_, '_> {
    /// A register's index and its declared width.
    pub(super) fn register(&self, operand: &Operand) -> Lowered<(usize, u32)> {
        match operand {
            Operand::Argument(index) if *index < self.arguments => Ok((
                *index,
                match self.registers[*index] {
                    Register::Renamed { bits, .. } => bits,
                    Register::Variable(home) | Register::Carried { home, .. } => {
                        home.unchanging().bits
                    }
                },
            )),
            Operand::Argument(index) => invalid(format!("the assembly has no operand ${index}")),
            Operand::Name(name) => match self.scopes.find(name) {
                Some(Symbol::Register { index, bits }) => Ok((index, bits)),
                None if name.starts_with("%perctamemory") => {
                    unsupported(format!("the special register `{name}`"))
                }
                None if name.split_once('.').is_some_and(|it| self.is_vector(it.0)) => {
                    unsupported(format!("`{name}`, which is not an element of its vector"))
                }
                _ => invalid(format!("register `{name}` is not declared")),
            },
            _ => invalid("expected a register"),
        }
    }

    fn is_vector(&self, name: &str) -> bool {
        matches!(self.scopes.find(name), Some(Symbol::Vector { .. }))
    }

    pub(super) fn is_predicate(&self, operand: &Operand) -> bool {
        matches!(operand, Operand::Not(_)) || matches!(self.register(operand), Ok((_, 1)))
    }

    pub(super) fn value_of(&mut self, index: usize) -> Scalar {
        match self.registers[index] {
            Register::Renamed { bits, value } => {
                value.unwrap_or_else(|| self.builder.constant(0, bits))
            }
            Register::Variable(variable) => self.builder.snapshot(variable),
            Register::Carried { value: Some(value), .. } => value,
            Register::Carried { home, .. } => {
                let value = self.builder.snapshot(home);
                self.registers[index] =
                    Register::Carried { home, value: Some(value), is_changed: false };
                self.held.push(index);
                value
            }
        }
    }

    /// Ends a basic block.
    pub(super) fn store_carried(&mut self) {
        for index in self.held.drain(..) {
            if let Register::Carried { home, value: Some(value), is_changed } =
                self.registers[index]
            {
                if is_changed {
                    self.builder.assign(None, home, value);
                }
                self.registers[index] = Register::Carried { home, value: None, is_changed: false };
            }
        }
        if let Some((carry, home)) = self.carry.take().zip(self.carry_home) {
            self.builder.assign(None, home, carry);
        }
    }

    /// In its own state space.
    pub(super) fn address_of(&mut self, place: Place) -> Scalar {
        match place {
            Place::Generic(address) => self.builder.constant(address, 64),
            Place::Local(offset) | Place::Parameter(offset) => {
                self.builder.constant(offset.into(), 32)
            }
            Place::Frame(start, offset) => self.builder.int_with(IntOp::Add, start, offset.into()),
            Place::Shared(offset, id) => {
                let start = self.builder.dynamic_shared_memory();
                Scalar {
                    origin: Some(id),
                    ..self.builder.int_with(IntOp::Add, start, offset.into())
                }
            }
        }
    }

    /// The address of a variable, or a special register.
    fn named_value(&mut self, name: &str) -> Option<Scalar> {
        Some(match self.scopes.find(name) {
            Some(Symbol::Variable(place)) => self.address_of(place),
            _ if name == "WARP_SZ" => self.builder.constant(LANES as u64, 32),
            _ => {
                let value = self.builder.special(name.strip_prefix('%')?)?;
                let is_scratch = name == "%reserved_smem_offset_1" && self.linkage.is_some();
                Scalar { origin: is_scratch.then(|| self.groups_scratch()), ..value }
            }
        })
    }

    /// The address of `array[index]`.
    fn element(&mut self, array: &Operand, index: &Operand, bits: u32) -> Lowered<Scalar> {
        let declared =
            if let Operand::Name(name) = array { self.scopes.declaration(name) } else { None };
        let Some(variable) = declared else { return invalid("expected an array before `[`") };
        // The manual does not say what such an index counts.
        let is_plain = variable.dimensions <= 1 && variable.vector_shift == 0;
        let Some(ty) = PtxType::named(&variable.ty).filter(|_| is_plain) else {
            return unsupported(format!(
                "an index into `{}`, an array of rows or vectors",
                variable.name
            ));
        };
        let register = if let Operand::Sum(register, _) = index { register } else { index };
        let index = self.read(index, self.register(register).map_or(64, |it| it.1))?;
        let (start, index) = (self.read(array, bits)?, self.builder.resize_signed(index, bits));
        let offset = self.builder.int_with(IntOp::Mul, index, (ty.bits() / 8).into());
        Ok(self.builder.int(IntOp::Add, start, offset))
    }

    /// The variable that an address starts from, if it does.
    pub(super) fn place_named_by(&self, address: &Operand) -> Option<Place> {
        match address {
            Operand::Sum(base, _) | Operand::Element(base, _) => self.place_named_by(base),
            Operand::Name(name) => match self.scopes.find(name)? {
                Symbol::Variable(place) => Some(place),
                _ => None,
            },
            _ => None,
        }
    }

    pub(super) fn set(&mut self, index: usize, new: Scalar) {
        if self.accumulators.remove(&index) {
            let old = self.value_of(index).reg;
            if old != new.reg {
                self.builder.emit_if(self.guard, Op::Wgmma(WgmmaOp::Overwrite(old)));
            }
        }
        match self.registers[index] {
            Register::Variable(variable) => self.builder.assign(self.guard, variable, new),
            Register::Carried { home, .. } => {
                let mut value = self.builder.resize(new, home.unchanging().bits);
                if let Some(guard) = self.guard {
                    let old = self.value_of(index);
                    value = self.builder.select(guard, value, old);
                }
                self.registers[index] =
                    Register::Carried { home, value: Some(value), is_changed: true };
                self.held.push(index);
            }
            Register::Renamed { bits, value: old } => {
                let mut value = self.builder.resize(new, bits);
                if let (Some(guard), Some(old)) = (self.guard, old) {
                    value = self.builder.select(guard, value, old);
                }
                self.registers[index] = Register::Renamed { bits, value: Some(value) };
            }
        }
    }

    pub(super) fn read(&mut self, operand: &Operand, bits: u32) -> Lowered<Scalar> {
        if bits > 64 {
            return unknown_form();
        }
        let value = match operand {
            Operand::Integer(value) if bits == 1 => self.builder.constant((*value != 0).into(), 1),
            Operand::Integer(value) | Operand::F64(value) => self.builder.constant(*value, bits),
            Operand::F32(value) => self.builder.constant((*value).into(), bits),
            Operand::Not(predicate) => {
                let predicate = self.read(predicate, 1)?;
                self.builder.not(predicate)
            }
            Operand::Sum(base, offset) => {
                let (base, offset) = (self.read(base, bits)?, self.read(offset, bits)?);
                self.builder.int(IntOp::Add, base, offset)
            }
            Operand::Element(array, index) => self.element(array, index, bits)?,
            Operand::Name(name)
                if bits < 64
                    && matches!(self.place_named_by(operand), Some(Place::Generic(at)) if at >> bits != 0) =>
            {
                return unsupported(format!("the address of `{name}` in {bits} bits"));
            }
            _ => match (self.register(operand), operand) {
                (Ok((index, _)), _) => self.value_of(index),
                (Err(refusal), Operand::Name(name)) => self.named_value(name).ok_or(refusal)?,
                (Err(refusal), _) => return Err(refusal),
            },
        };
        Ok(self.builder.resize(value, bits))
    }

    /// As [`Self::read`], but a literal is converted to a float type.
    pub(super) fn read_typed(&mut self, operand: &Operand, ty: PtxType) -> Lowered<Scalar> {
        let (value, format) = match (operand, ty.number) {
            (Operand::F64(bits), Number::Float(format)) if format != Float::F64 => {
                (f64::from_bits(*bits), format)
            }
            (Operand::F64(bits), Number::Unsigned(32)) => (f64::from_bits(*bits), Float::F32),
            // For f64, `ptxas` takes the bits as they are.
            (Operand::F32(bits), Number::Float(format)) if format.bits() < 32 => {
                (f32::from_bits(*bits).into(), format)
            }
            (Operand::Integer(_), Number::Float(_)) => {
                return invalid("expected a float, found an integer");
            }
            _ => return self.read(operand, ty.bits()),
        };
        Ok(self.builder.constant(format.encode(value), ty.bits()))
    }

    pub(super) fn reg(&mut self, operand: &Operand, bits: u32) -> Lowered<Reg> {
        Ok(self.read(operand, bits)?.reg)
    }

    pub(super) fn optional_reg(
        &mut self,
        operand: Option<&Operand>,
        bits: u32,
    ) -> Lowered<Option<Reg>> {
        operand.map(|operand| self.reg(operand, bits)).transpose()
    }

    pub(super) fn immediate(&mut self, operand: &Operand) -> Lowered<i64> {
        let bits = self.register(operand).map_or(64, |(_, bits)| bits);
        let value = self.read(operand, bits)?;
        match self.builder.known(value) {
            Some(constant) if bits == 1 => Ok(constant as i64),
            Some(constant) => Ok(sign_extend(constant, bits)),
            None => invalid("expected a constant"),
        }
    }

    /// An immediate that must fit `T`.
    pub(super) fn small_immediate<T: TryFrom<i64>>(&mut self, operand: &Operand) -> Lowered<T> {
        let value = self.immediate(operand)?;
        T::try_from(value).or_else(|_| invalid(format!("the constant {value} is out of range")))
    }

    pub(super) fn write(&mut self, operand: &Operand, value: Scalar) -> Lowered {
        if *operand != Operand::Sink {
            let (index, bits) = self.register(operand)?;
            self.set(index, value);
            if bits > 64 {
                let zero = self.builder.constant(0, 64);
                self.set(index + 1, zero);
            }
        }
        Ok(())
    }

    /// A register wider than a signed type gets the value's sign (9.4.1).
    pub(super) fn write_typed(&mut self, operand: &Operand, value: Scalar, ty: PtxType) -> Lowered {
        let value = match self.register(operand) {
            Ok((_, bits @ ..=64)) if ty.is_signed() => self.builder.resize_signed(value, bits),
            Ok((index, _)) if ty.is_signed() => {
                let low = self.builder.resize_signed(value, 64);
                let high = self.builder.int_with(IntOp::ShiftRightSigned, low, 63);
                [low, high].into_iter().zip(index..).for_each(|(half, at)| self.set(at, half));
                return Ok(());
            }
            _ => value,
        };
        self.write(operand, value)
    }

    /// Each element of a vector, or the operand itself; of 128 bits, the two halves.
    pub(super) fn read_parts(&mut self, operand: &Operand, ty: PtxType) -> Lowered<Vec<Scalar>> {
        if let (128, &Operand::Integer(value)) = (ty.bits(), operand) {
            return match value >> 63 {
                0 => Ok(vec![self.builder.constant(value, 64), self.builder.constant(0, 64)]),
                _ => unsupported("a negative constant of 128 bits"),
            };
        }
        if ty.bits() == 128 {
            let index = self.double_register(operand)?;
            return Ok(vec![self.value_of(index), self.value_of(index + 1)]);
        }
        elements(operand).iter().map(|element| self.read_typed(element, ty)).collect()
    }

    /// Spreads `parts` over the elements of a vector, or gives them all to one register.
    pub(super) fn write_parts(
        &mut self,
        operand: &Operand,
        parts: &[Scalar],
        ty: PtxType,
    ) -> Lowered {
        if ty.bits() == 128 && *operand != Operand::Sink {
            let index = self.double_register(operand)?;
            let halves = self.builder.regroup(parts, [64, 64]);
            halves.into_iter().enumerate().for_each(|(half, value)| self.set(index + half, value));
            return Ok(());
        }
        let values =
            self.builder.regroup(parts, elements(operand).iter().map(|_| ty.bits().min(64)));
        elements(operand)
            .iter()
            .zip(values)
            .try_for_each(|(element, value)| self.write_typed(element, value, ty))
    }

    fn double_register(&self, operand: &Operand) -> Lowered<usize> {
        match self.register(elements(operand).first().unwrap_or(operand))? {
            (index, 128) => Ok(index),
            _ => invalid("expected a 128-bit register"),
        }
    }

    /// The elements of a vector of `count` words.
    pub(super) fn read_words(&mut self, operand: &Operand, count: usize) -> Lowered<Box<[Reg]>> {
        vector_of(operand, count)?.iter().map(|element| self.reg(element, 32)).collect()
    }

    /// New registers for a vector of `count` words, which `emit` must have an instruction write.
    pub(super) fn produce_words(
        &mut self,
        operand: &Operand,
        count: usize,
        emit: impl FnOnce(Box<[Reg]>) -> Op,
    ) -> Lowered {
        let elements = vector_of(operand, count)?;
        let words: Vec<Scalar> = elements.iter().map(|_| self.builder.fresh(32)).collect();
        self.emit(emit(words.iter().map(|word| word.reg).collect()))?;
        elements.iter().zip(words).try_for_each(|(element, word)| self.write(element, word))
    }

    pub(super) fn address(&mut self, operand: &Operand, space: Space) -> Lowered<Address> {
        self.address_at(inside_brackets(operand)?, space)
    }

    /// An address that stands without brackets.
    pub(super) fn address_at(&mut self, operand: &Operand, space: Space) -> Lowered<Address> {
        if let Some(Place::Parameter(_)) = self.place_named_by(operand) {
            return self.parameter_address(operand);
        }
        let space = self.space_of(operand, space);
        let Scalar { reg, origin, .. } = self.read(operand, self.address_bits(operand, space))?;
        Ok(Address::new(space, reg, origin))
    }

    /// A wide register keeps its high half, which tells whether it holds a generic address instead.
    pub(super) fn address_bits(&self, operand: &Operand, space: Space) -> u32 {
        match operand {
            _ if space == Space::Generic => 64,
            Operand::Sum(base, _) => self.address_bits(base, space),
            Operand::Name(name) => match self.scopes.find(name) {
                Some(Symbol::Register { bits: 64, .. }) => 64,
                _ => 32,
            },
            _ => 32,
        }
    }

    /// That of the variable that an address names, or else the instruction's own.
    pub(super) fn space_of(&self, operand: &Operand, stated: Space) -> Space {
        match self.place_named_by(operand) {
            Some(Place::Generic(_)) => Space::Generic,
            Some(Place::Shared(..)) => Space::Shared,
            Some(Place::Local(_) | Place::Frame(..)) => Space::Local,
            Some(Place::Parameter(_)) | None => stated,
        }
    }

    /// An operand that is an offset into the kernel's parameters, unless it names something else.
    pub(super) fn parameter_address(&mut self, operand: &Operand) -> Lowered<Address> {
        if !matches!(self.place_named_by(operand), None | Some(Place::Parameter(_))) {
            return self.address_at(operand, Space::Generic);
        }
        let offset = self.read(operand, 64)?;
        let base = self.builder.int_with(IntOp::Add, offset, PARAMETERS).reg;
        Ok(Address::new(Space::Generic, base, None))
    }

    pub(super) fn descriptor(&mut self, operand: &Operand) -> Lowered<Descriptor> {
        let Scalar { reg, origin, .. } = self.read(operand, 64)?;
        Ok(Descriptor { bits: reg, origin })
    }
}

pub(super) fn inside_brackets(operand: &Operand) -> Lowered<&Operand> {
    match operand {
        Operand::Address(parts) if parts.len() == 1 => Ok(&parts[0]),
        Operand::Element(..) => Ok(operand),
        _ => invalid("expected an address in brackets"),
    }
}

/// A lone register stands for a vector of one.
pub(super) fn elements(operand: &Operand) -> &[Operand] {
    match operand {
        Operand::Vector(elements) => elements,
        single => std::slice::from_ref(single),
    }
}

pub(super) fn vector_of(operand: &Operand, count: usize) -> Lowered<&[Operand]> {
    match elements(operand) {
        elements if elements.len() == count => Ok(elements),
        elements => invalid(format!("expected {count} registers, found {}", elements.len())),
    }
}

/// The two sides of `d|p`; the second is a sink if there is none.
pub(super) fn pair(operand: &Operand) -> (&Operand, &Operand) {
    match operand {
        Operand::Pair(first, second) => (first, second),
        single => (single, &Operand::Sink),
    }
}
