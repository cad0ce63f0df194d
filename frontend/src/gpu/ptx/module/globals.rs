//! A module's global and constant variables, which all its kernels share (5.4).

use std::ops::Range;

use rustc_hash::FxHashMap;
use tilesim_isa::gpu::address::static_base;
use tilesim_isa::gpu::alu::Number;
use tilesim_isa::gpu::{Device, heap};
use tilesim_isa::number::{Dtype, Float};

use super::runtime::HEAP_FUNCTIONS;
use super::variables::{by_name, element_type, extent, plain_name};
use crate::Array;
use crate::gpu::{Lowered, invalid, unsupported};
use crate::ptx::{Module, Operand, Variable};

/// For a module's variables, and again for the scratch memory of a launch.
pub(super) const MAX_STATIC_BYTES: u64 = 256 << 20;
/// Of a bank (5.1.3).
const MAX_CONSTANT_BYTES: u64 = 64 << 10;

/// A variable that tilesim can hold. Its address is the [`static_base`] of its place in the list.
#[derive(Debug)]
pub struct Global {
    /// As the module spells it.
    pub symbol: String,
    /// Under its name in the source.
    pub array: Array,
    pub bytes: usize,
    /// Its first bytes. Zeros follow.
    pub initial: Vec<u8>,
}

impl Global {
    /// Whether it is what `malloc` allocates from, and no variable that the module declares.
    pub fn is_heap(&self) -> bool {
        self.symbol == heap::NAME
    }
}

#[derive(Debug, Default)]
pub(super) struct Globals {
    pub list: Vec<Global>,
    /// By its declaration. Only a kernel that uses a variable fails on its refusal.
    addresses: FxHashMap<(usize, usize, String), Lowered<u64>>,
    /// The generic addresses of the constant variables, and of nothing else.
    pub constant_window: Range<u64>,
    /// By name: the function's place in the module. A definition replaces a declaration.
    pub functions: FxHashMap<String, usize>,
}

fn key(Variable { at, name, .. }: &Variable) -> (usize, usize, String) {
    (at.line, at.column, name.clone())
}

impl Globals {
    pub fn of(module: &Module) -> Globals {
        let mut all: Vec<&Variable> = module.variables.iter().chain(&module.statics).collect();
        let mut globals = Globals::default();
        for (number, function) in module.functions.iter().enumerate() {
            if function.body.is_some() || !globals.functions.contains_key(&function.name) {
                globals.functions.insert(function.name.clone(), number);
            }
        }
        for [alias, meant] in &module.aliases {
            let meant = globals.functions.get(meant).copied();
            globals.functions.extend(meant.map(|number| (alias.clone(), number)));
        }
        all.retain(|variable| matches!(&*variable.space, "global" | "const"));
        // Constants stay together, so that they have one window.
        all.sort_by_key(|variable| variable.space != "const");
        let (mut room, mut held) = (MAX_STATIC_BYTES, Vec::new());
        for variable in all {
            let address = globals.place(variable, &mut room);
            held.extend(address.is_ok().then_some(variable));
            globals.addresses.insert(key(variable), address);
        }
        // Functions may each have a variable of one name, which is then left without a meaning.
        let mut named = FxHashMap::default();
        for own in &module.statics {
            named.entry(&*own.name).and_modify(|it| *it = None).or_insert(Some(own));
        }
        named.extend(by_name(module).into_iter().map(|(name, it)| (name, Some(it))));
        for (number, variable) in held.into_iter().enumerate() {
            match globals.initial_bytes(variable, &named) {
                Ok(bytes) => globals.list[number].initial = bytes,
                Err(refusal) => _ = globals.addresses.insert(key(variable), Err(refusal)),
            }
        }
        let is_declared = |name: &&str| {
            globals.functions.get(*name).is_some_and(|&at| module.functions[at].body.is_none())
        };
        if HEAP_FUNCTIONS.iter().any(is_declared) {
            let (symbol, bytes) = (heap::NAME.to_owned(), heap::VARIABLE_BYTES);
            let (dtype, shape, name) = (Dtype::Uint(8), vec![bytes as u64], Some(symbol.clone()));
            let array = Array { dtype, shape, name, memory_space: None };
            globals.list.push(Global { symbol, array, bytes, initial: Vec::new() });
        }
        globals
    }

    pub fn address(&self, variable: &Variable) -> Lowered<u64> {
        let address = self.addresses.get(&key(variable)).cloned();
        address.unwrap_or_else(|| unsupported(format!("the address of `{}` here", variable.name)))
    }

    pub fn function_address(&self, name: &str) -> Option<u64> {
        self.functions.get(name).map(|&number| 16 * (number as u64 + 1))
    }

    fn place(&mut self, variable: &Variable, room: &mut u64) -> Lowered<u64> {
        let ((bytes, _), ty) = (extent(variable)?, element_type(variable)?);
        if variable.is_extern {
            return unsupported(format!("`{}`, which another module defines", variable.name));
        }
        if bytes > *room || self.list.len() >= Device::MAX_BUFFERS {
            let most = Device::MAX_BUFFERS;
            return unsupported(format!(
                "over {MAX_STATIC_BYTES} bytes of variables, or over {most} of them"
            ));
        }
        *room -= bytes;
        let address = static_base(self.list.len());
        if variable.space == "const" {
            self.constant_window = static_base(0)..address + MAX_CONSTANT_BYTES.max(bytes);
        }
        let dtype = match ty.number {
            Number::Float(format) if ty.count == 1 => Dtype::Float(format),
            Number::Signed(bits) if ty.count == 1 => Dtype::Int(bits),
            _ => Dtype::Uint(ty.bits().min(64) as u8),
        };
        let array = Array {
            dtype,
            shape: vec![8 * bytes / u64::from(dtype.bits())],
            name: Some(plain_name(&variable.name).to_owned()),
            memory_space: None,
        };
        let (symbol, bytes) = (variable.name.clone(), bytes as usize);
        self.list.push(Global { symbol, array, bytes, initial: Vec::new() });
        Ok(address)
    }

    fn initial_bytes(
        &self,
        variable: &Variable,
        named: &FxHashMap<&str, Option<&Variable>>,
    ) -> Lowered<Vec<u8>> {
        let (ty, name) = (element_type(variable)?, &variable.name);
        if variable.values.len() as u64 > variable.count.unwrap_or(0) {
            return invalid(format!("`{name}` has more values than elements"));
        }
        let mut bytes = Vec::new();
        for value in &variable.values {
            let bits = match (value, ty.number) {
                (&Operand::Integer(it), Number::Unsigned(128)) if it >> 63 == 0 => it,
                _ if ty.bits() > 64 => {
                    return unsupported(format!("this initial value of 128 bits, for `{name}`"));
                }
                (&Operand::Integer(it), Number::Float(format)) => format.encode(it as i64 as f64),
                (&Operand::F64(bits), Number::Float(format)) if format != Float::F64 => {
                    format.encode(f64::from_bits(bits))
                }
                (&Operand::F64(bits), Number::Unsigned(32)) => {
                    Float::F32.encode(f64::from_bits(bits))
                }
                (Operand::Name(_) | Operand::Sum(..), _)
                    if ty.bits() < 64 && self.evaluate(value, named)? >> ty.bits() != 0 =>
                {
                    return unsupported(format!("an address in {} bits, in `{name}`", ty.bits()));
                }
                _ => self.evaluate(value, named)?,
            };
            bytes.extend(&u128::from(bits).to_le_bytes()[..ty.bits() as usize / 8]);
        }
        Ok(bytes)
    }

    fn evaluate(
        &self,
        value: &Operand,
        named: &FxHashMap<&str, Option<&Variable>>,
    ) -> Lowered<u64> {
        let evaluate = |part| self.evaluate(part, named);
        match value {
            &(Operand::Integer(bits) | Operand::F64(bits)) => Ok(bits),
            &Operand::F32(bits) => Ok(bits.into()),
            Operand::Sum(base, offset) => Ok(evaluate(base)?.wrapping_add(evaluate(offset)?)),
            Operand::Pair(mask, address) => {
                let mask = evaluate(mask)?;
                Ok((evaluate(address)? & mask).unbounded_shr(mask.trailing_zeros()))
            }
            Operand::Name(name) => match (named.get(&**name), self.function_address(name)) {
                (Some(Some(variable)), _) => self.address(variable),
                (Some(None), _) => unsupported(format!(
                    "`{name}` as an initial value, where several have that name"
                )),
                (_, Some(address)) => Ok(address),
                _ => invalid(format!("`{name}` is not declared")),
            },
            _ => invalid("expected a constant"),
        }
    }
}
