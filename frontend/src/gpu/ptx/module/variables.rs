//! Gives each variable that the kernel can reach its place in memory.

use rustc_hash::{FxHashMap, FxHashSet};
use tilesim_isa::gpu::address::{DYNAMIC_SHARED_START, global_base};
use tilesim_isa::gpu::alu::Number;
use tilesim_isa::gpu::{Device, GlobalBuffer, SharedBuffer, SharedId};

use super::{callee, for_each_statement, legality};
use crate::Error;
use crate::gpu::ptx::scopes::{Place, Symbol};
use crate::gpu::ptx::{Lowering, PtxType};
use crate::gpu::{Lowered, MAX_LOCAL_BYTES, Refusal, invalid, unsupported};
use crate::ptx::{Function, Module, Operand, Position, Statement, Variable};

/// For the module's variables and the scratch memory together.
const MAX_STATIC_BYTES: u64 = 256 << 20;
/// Without a suffix on the target (5.1.7).
const MAX_STATIC_SHARED_BYTES: u32 = 48 << 10;
const MAX_ALIGNMENT: u32 = 1 << 16;

#[derive(Default)]
pub(super) struct Layout<'p> {
    pub global_buffers: Vec<GlobalBuffer>,
    pub statics: Vec<Vec<u8>>,
    static_bytes: u64,
    pub shared_buffers: Vec<SharedBuffer>,
    /// Of those that outlive a call, by the place of their declaration and their name.
    places: FxHashMap<(usize, usize, &'p str), Place>,
    /// The top of the thread's stack, and the highest that it has been.
    pub local_bytes: u32,
    pub most_local_bytes: u32,
}

fn key(variable: &Variable) -> (usize, usize, &str) {
    (variable.at.line, variable.at.column, &variable.name)
}

fn element_type(variable: &Variable) -> Lowered<PtxType> {
    let ty = PtxType::named(&variable.ty).filter(|ty| ty.bits() >= 8);
    ty.map_or_else(|| unsupported(format!("variables of type `.{}`", variable.ty)), Ok)
}

/// A variable's bytes, and its alignment.
pub(super) fn extent(variable: &Variable) -> Lowered<(u64, u32)> {
    let width = element_type(variable)?.bits() / 8;
    match variable.alignment.unwrap_or(width << variable.vector_shift) {
        alignment if alignment.is_power_of_two() && alignment <= MAX_ALIGNMENT => {
            Ok((variable.count.unwrap_or(0).saturating_mul(width.into()), alignment))
        }
        other => invalid(format!(
            "the alignment of `{}` must be a small power of two, not {other}",
            variable.name
        )),
    }
}

/// The innermost name of a mangled C++ symbol, as `tile` in `_ZZ6kernelPfE4tile`.
pub(super) fn plain_name(symbol: &str) -> &str {
    fn counted(text: &str) -> Option<(&str, &str)> {
        let rest = text.trim_start_matches(|letter: char| letter.is_ascii_digit());
        rest.split_at_checked(text[..text.len() - rest.len()].parse().ok()?)
    }
    let name = match symbol.strip_prefix("_ZZ") {
        Some(local) => local.rmatch_indices('E').find_map(|(at, _)| counted(&local[at + 1..])),
        None => symbol.strip_prefix("_Z").and_then(|rest| {
            let first = counted(rest.trim_start_matches(['N', 'L']));
            std::iter::successors(first, |(_, after)| {
                counted(after).filter(|_| rest.starts_with('N'))
            })
            .last()
        }),
    };
    name.map_or(symbol, |name| name.0)
}

impl Layout<'_> {
    pub fn new(global_buffers: Vec<GlobalBuffer>) -> Self {
        Layout { global_buffers, ..Layout::default() }
    }

    /// Adds a buffer of zeros, and returns its address.
    pub fn add_static(&mut self, name: &str, bytes: u64, element_bits: u32) -> Lowered<u64> {
        self.static_bytes = self.static_bytes.saturating_add(bytes);
        if self.static_bytes > MAX_STATIC_BYTES || self.global_buffers.len() >= Device::MAX_BUFFERS
        {
            let most = Device::MAX_BUFFERS;
            return unsupported(format!(
                "over {MAX_STATIC_BYTES} bytes of variables and scratch, or over {most} of them"
            ));
        }
        let shape = vec![8 * bytes / u64::from(element_bits)];
        self.global_buffers.push(GlobalBuffer {
            name: name.into(),
            element_bits,
            shape,
            starts_defined: true,
        });
        self.statics.push(vec![0; bytes as usize]);
        Ok(global_base(self.global_buffers.len() - 1))
    }

    fn add_shared(&mut self, variable: &Variable, offset: u32, bytes: u32) -> Place {
        let (name, start) =
            (plain_name(&variable.name).to_owned(), DYNAMIC_SHARED_START.saturating_add(offset));
        self.shared_buffers.push(SharedBuffer { name, start, bytes, layout: None });
        Place::Shared(offset, SharedId(self.shared_buffers.len() as u32 - 1))
    }
}

impl<'p> Lowering<'_, 'p> {
    /// Opens the module's scope, with what `entry` can reach.
    pub(super) fn link(&mut self, module: &'p Module, entry: &'p Function) -> Lowered {
        self.scopes.open();
        let variables = self.find_reachable(module, entry);
        let (mut shared_bytes, mut dynamic) = (0u32, Vec::new());
        for &variable in &variables {
            let (bytes, alignment) = self.at_declaration(variable.at, extent(variable))?;
            let place = match &*variable.space {
                "shared" if variable.is_extern => {
                    dynamic.push((variable, alignment));
                    continue;
                }
                "shared" => {
                    let (start, bytes) =
                        (shared_bytes.next_multiple_of(alignment), bytes.min(1 << 30) as u32);
                    shared_bytes = (start + bytes).min(1 << 30);
                    self.linkage().layout.add_shared(variable, start, bytes)
                }
                _ if variable.is_extern => {
                    return unsupported(format!(
                        "`{}`, which another module defines",
                        variable.name
                    ));
                }
                _ => {
                    let (name, bits) = (plain_name(&variable.name), element_type(variable)?.bits());
                    Place::Generic(self.linkage().layout.add_static(name, bytes, bits)?)
                }
            };
            self.linkage().layout.places.insert(key(variable), place);
        }
        if shared_bytes > MAX_STATIC_SHARED_BYTES
            && legality::architecture(module).is_some_and(|it| !it.1)
        {
            let cause = format!(
                "`{}` has {shared_bytes} bytes of static shared memory, but may have {MAX_STATIC_SHARED_BYTES}",
                entry.name
            );
            let site = self.linkage().locations.in_module(entry.at);
            return Err(Refusal::Located(Error::Refused { cause, by: "`ptxas`", site }));
        }
        // All arrays of dynamic shared memory are one and the same.
        let start =
            shared_bytes.next_multiple_of(dynamic.iter().map(|it| it.1.max(16)).max().unwrap_or(1));
        let bytes = self.builder.shape.shared_bytes;
        if let Some((first, _)) = dynamic.first() {
            let layout = &mut self.linkage().layout;
            let place = layout.add_shared(first, start, bytes);
            layout.places.extend(dynamic.iter().map(|it| (key(it.0), place)));
        }
        (self.builder.static_shared_bytes, self.builder.shape.shared_bytes) =
            (start, start.saturating_add(bytes));
        module.variables.iter().try_for_each(|variable| self.declare_variable(variable))?;
        variables.iter().try_for_each(|variable| {
            let initialized = self.initialize(variable);
            self.at_declaration(variable.at, initialized)
        })
    }

    fn at_declaration<T>(&mut self, at: Position, result: Lowered<T>) -> Lowered<T> {
        result.map_err(|refusal| Refusal::Located(self.locate(refusal, at)))
    }

    /// The variables that are not on the stack. Functions whose address is taken get one.
    fn find_reachable(&mut self, module: &'p Module, entry: &'p Function) -> Vec<&'p Variable> {
        let globals: FxHashMap<&str, &Variable> =
            module.variables.iter().map(|it| (&*it.name, it)).collect();
        let (mut variables, mut seen) = (Vec::new(), FxHashSet::default());
        // Each with whether it is called right there.
        let mut pending = vec![(&*entry.name, true)];
        while let Some((name, is_called)) = pending.pop() {
            let function = self.linkage().functions.get(name).copied();
            if (function.is_none() && !globals.contains_key(name))
                || !seen.insert((name, is_called && function.is_some()))
            {
                continue;
            }
            match function {
                None => {
                    variables.push(globals[name]);
                    globals[name]
                        .values
                        .iter()
                        .for_each(|it| it.for_each_name(&mut |name| pending.push((name, false))));
                }
                Some(function) if !is_called => {
                    let address = 16 * (self.linkage().callbacks.len() as u64 + 1);
                    self.linkage().callbacks.push((function, address));
                    self.scopes.declare(name, Symbol::Variable(Place::Generic(address)));
                    pending.push((name, true));
                }
                Some(function) => for_each_statement(
                    function.body.as_deref().unwrap_or_default(),
                    &mut |statement| match statement {
                        Statement::Variables(own) => {
                            variables.extend(own.iter().filter(|it| !is_on_the_stack(it)))
                        }
                        Statement::Instruction(instruction) => {
                            let called = callee(instruction);
                            instruction.operands.iter().for_each(|it| {
                                it.for_each_name(&mut |name| {
                                    pending.push((name, Some(name) == called))
                                })
                            });
                        }
                        _ => {}
                    },
                ),
            }
        }
        variables.sort_by_key(|variable| key(variable));
        variables
    }

    fn constant_of(&mut self, operand: &Operand, ty: PtxType) -> Lowered<u64> {
        let value = self.read_typed(operand, ty)?;
        self.builder.known(value).map_or_else(|| invalid("expected a constant"), Ok)
    }

    fn initialize(&mut self, variable: &'p Variable) -> Lowered {
        if variable.values.is_empty() {
            return Ok(());
        }
        let (ty, name) = (element_type(variable)?, &variable.name);
        let Some(&Place::Generic(address)) = self.linkage().layout.places.get(&key(variable))
        else {
            return invalid(format!(
                "only global and constant variables have initial values, and `{name}` is neither"
            ));
        };
        if Some(variable.values.len() as u64) > variable.count {
            return invalid(format!("`{name}` has more values than elements"));
        }
        if ty.bits() > 64 && !variable.values.is_empty() {
            return unsupported(format!("an initial value of 128 bits, for `{name}`"));
        }
        let (mut bytes, wide) = (Vec::new(), PtxType { number: Number::Unsigned(64), ..ty });
        for value in &variable.values {
            let bits = match (value, ty.number) {
                (&Operand::Integer(number), Number::Float(format)) => {
                    format.encode(number as i64 as f64)
                }
                (&Operand::Integer(bits), _) => bits,
                (Operand::Pair(mask, address), _) => {
                    let [mask, address] =
                        [self.constant_of(mask, wide)?, self.constant_of(address, wide)?];
                    (address & mask).unbounded_shr(mask.trailing_zeros())
                }
                _ => self.constant_of(value, ty)?,
            };
            bytes.extend(&bits.to_le_bytes()[..(ty.bits() as usize / 8).min(8)]);
        }
        let Layout { statics, global_buffers, .. } = &mut self.linkage().layout;
        let numbers = global_buffers.len() - statics.len()..;
        for (contents, _) in
            statics.iter_mut().zip(numbers).filter(|it| global_base(it.1) == address)
        {
            contents[..bytes.len()].copy_from_slice(&bytes);
        }
        Ok(())
    }

    pub(in crate::gpu::ptx) fn declare_variable(&mut self, variable: &'p Variable) -> Lowered {
        if self.linkage.is_none() {
            return unsupported(format!(
                "the PTX directive `.{}` in inline assembly",
                variable.space
            ));
        }
        let place = if is_on_the_stack(variable) {
            let (bytes, alignment) = self.at_declaration(variable.at, extent(variable))?;
            let layout = &mut self.linkage().layout;
            let start = layout.local_bytes.next_multiple_of(alignment);
            if bytes.saturating_add(start.into()) > MAX_LOCAL_BYTES {
                return unsupported(format!(
                    "threads with over {MAX_LOCAL_BYTES} bytes of local memory"
                ));
            }
            layout.local_bytes = start + bytes as u32;
            layout.most_local_bytes = layout.most_local_bytes.max(layout.local_bytes);
            Some(Place::Local(start))
        } else {
            self.linkage().layout.places.get(&key(variable)).copied()
        };
        place
            .into_iter()
            .for_each(|place| self.scopes.declare(&variable.name, Symbol::Variable(place)));
        Ok(())
    }
}

fn is_on_the_stack(variable: &Variable) -> bool {
    matches!(&*variable.space, "local" | "param")
}

#[cfg(test)]
mod tests {
    #[test]
    fn mangled_names_become_plain() {
        let symbols = [
            "_ZZ9histogramE5local",
            "_ZZ4copyILi2EEvPfE4tile_0",
            "_Z3addPf",
            "_ZN2ns3addEi",
            "_Z99",
            "x",
        ];
        assert_eq!(symbols.map(super::plain_name), ["local", "tile", "add", "add", "_Z99", "x"]);
    }
}
