//! Gives each variable that the kernel can reach its place in memory.

use rustc_hash::{FxHashMap, FxHashSet};
use tilesim_isa::feature::{Architecture, Suffix};
use tilesim_isa::gpu::address::{DYNAMIC_SHARED_START, GROUPS_SCRATCH};
use tilesim_isa::gpu::{LocalArray, SharedBuffer, SharedId};

use super::{callee, for_each_statement};
use crate::Error;
use crate::gpu::ptx::scopes::{Place, Symbol};
use crate::gpu::ptx::{Lowering, PtxType};
use crate::gpu::{Lowered, MAX_LOCAL_BYTES, Refusal, invalid, unsupported};
use crate::ptx::{Body, Function, Module, NO_ROOM, Position, Statement, Variable};

/// Without a suffix on the target (5.1.7).
const MAX_STATIC_SHARED_BYTES: u32 = 48 << 10;
const MAX_ALIGNMENT: u32 = 1 << 16;

#[derive(Default)]
pub(super) struct Layout<'p> {
    pub shared_buffers: Vec<SharedBuffer>,
    /// Of those that outlive a call, by the place of their declaration and their name.
    places: FxHashMap<(usize, usize, &'p str), Place>,
    /// The top of the thread's stack, and the highest that it has been.
    pub local_bytes: u32,
    pub most_local_bytes: u32,
    groups_scratch: Option<SharedId>,
    pub static_shared_bytes: u32,
    /// Whether `griddepcontrol.wait` and `griddepcontrol.launch_dependents` can be reached.
    pub waits_for_earlier_grids: bool,
    pub starts_later_grids: bool,
    /// Whether a fence or an acquiring access can be reached.
    pub acquires: bool,
}

fn key(variable: &Variable) -> (usize, usize, &str) {
    (variable.at.line, variable.at.column, &variable.name)
}

pub(super) fn element_type(variable: &Variable) -> Lowered<PtxType> {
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

/// The names in initial values and in moves, where the address of a function can stand.
fn addresses_taken(module: &Module) -> Vec<&str> {
    let mut names = Vec::new();
    let values = module.variables.iter().chain(&module.statics).flat_map(|it| &it.values);
    values.for_each(|value| value.for_each_name(&mut |name| names.push(name)));
    for function in &module.functions {
        for_each_statement(function.statements(), &mut |statement| match statement {
            Statement::Instruction(instruction) if instruction.mnemonic() == "mov" => {
                instruction
                    .operands
                    .iter()
                    .for_each(|it| it.for_each_name(&mut |name| names.push(name)));
            }
            _ => {}
        });
    }
    names
}

impl Layout<'_> {
    fn add_shared(&mut self, variable: &Variable, offset: u32, bytes: u32) -> Place {
        let (name, start) =
            (plain_name(&variable.name).to_owned(), DYNAMIC_SHARED_START.saturating_add(offset));
        self.shared_buffers.push(SharedBuffer { name, start, bytes, layout: None });
        Place::Shared(offset, SharedId(self.shared_buffers.len() as u32 - 1))
    }
}

impl<'p> Lowering<'_, 'p> {
    /// Opens the module's scope, with what `entry` can reach.
    pub(super) fn link(&mut self, entry: &'p Function) -> Lowered {
        let (module, globals) = (&self.linkage().module.syntax, &self.linkage().module.globals);
        self.scopes.open();
        let variables = self.find_reachable(module, entry)?;
        let (mut shared_bytes, mut dynamic) = (0u32, Vec::new());
        for &variable in &variables {
            let (bytes, alignment) = self.at_declaration(variable.at, extent(variable))?;
            let place = match &*variable.space {
                "shared" if !variable.values.is_empty() => {
                    let cause = format!(
                        "only global and constant variables have initial values, and `{}` is neither",
                        variable.name
                    );
                    return self.at_declaration(variable.at, invalid(cause));
                }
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
                _ => Place::Generic(self.at_declaration(variable.at, globals.address(variable))?),
            };
            self.linkage().layout.places.insert(key(variable), place);
        }
        if shared_bytes > MAX_STATIC_SHARED_BYTES
            && Architecture::named(&module.target.0).is_some_and(|it| it.suffix != Suffix::Specific)
        {
            let cause = format!(
                "`{}` has {shared_bytes} bytes of static shared memory, but may have {MAX_STATIC_SHARED_BYTES}",
                entry.name
            );
            let site = self.linkage().locations.in_module(entry.at);
            return Err(Refusal::Located(Error::Refused { cause, by: "`ptxas`", site }));
        }
        self.linkage().layout.static_shared_bytes = shared_bytes;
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
        module.variables.iter().try_for_each(|variable| self.declare_variable(variable))
    }

    fn at_declaration<T>(&mut self, at: Position, result: Lowered<T>) -> Lowered<T> {
        result.map_err(|refusal| Refusal::Located(self.locate(refusal, at)))
    }

    /// The variables that are not on the stack. Functions whose address is taken get one.
    fn find_reachable(
        &mut self,
        module: &'p Module,
        entry: &'p Function,
    ) -> Lowered<Vec<&'p Variable>> {
        let globals = by_name(module);
        let (mut variables, mut seen, mut trees) = (Vec::new(), FxHashSet::default(), 0);
        let functions = &self.linkage().module.globals.functions;
        let mut acquires = false;
        let (mut waits, mut starts, mut calls_pointers) = (false, false, false);
        // Each with whether it is called right there.
        let mut pending = vec![(&*entry.name, true)];
        while let Some((name, is_called)) = pending.pop() {
            let function = self.linkage().function(name);
            if (function.is_none() && !globals.contains_key(name))
                || !seen.insert((name, is_called && function.is_some()))
            {
                continue;
            }
            let cost = function.and_then(|it| it.body.as_ref()).map_or(0, Body::cost);
            trees += cost;
            if cost != 0 && !(self.linkage().module.has_room)(cost + trees / 4) {
                return unsupported(NO_ROOM);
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
                    let address = self.linkage().module.globals.function_address(name).unwrap_or(0);
                    self.linkage().callbacks.push((function, address));
                    self.scopes.declare(name, Symbol::Variable(Place::Generic(address)));
                    pending.push((name, true));
                }
                Some(function) => {
                    for_each_statement(function.statements(), &mut |statement| match statement {
                        Statement::Variables(own) => {
                            variables.extend(own.iter().filter(|it| !is_on_the_stack(it)));
                            for value in own.iter().flat_map(|it| &it.values) {
                                value.for_each_name(&mut |name| pending.push((name, false)));
                            }
                        }
                        Statement::Instruction(instruction) => {
                            waits |= instruction.opcode == "griddepcontrol.wait";
                            starts |= instruction.opcode == "griddepcontrol.launch_dependents";
                            acquires |= instruction
                                .opcode
                                .split('.')
                                .any(|it| matches!(it, "fence" | "membar" | "acquire" | "acq_rel"));
                            let called = callee(instruction);
                            calls_pointers |= called.is_some_and(|it| !functions.contains_key(it));
                            instruction.operands.iter().for_each(|it| {
                                it.for_each_name(&mut |name| {
                                    if globals.contains_key(name) || functions.contains_key(name) {
                                        pending.push((name, Some(name) == called));
                                    }
                                })
                            });
                        }
                        _ => {}
                    })
                }
            }
            // Another kernel or the host may have stored the pointer.
            if calls_pointers && seen.insert(("", false)) {
                let bodies = module.functions.iter().filter_map(|it| it.body.as_ref());
                if !(self.linkage().module.has_room)(bodies.map(Body::cost).sum()) {
                    return unsupported(NO_ROOM);
                }
                pending.extend(
                    addresses_taken(module)
                        .into_iter()
                        .filter(|it| functions.contains_key(*it))
                        .map(|it| (it, false)),
                );
            }
        }
        let layout = &mut self.linkage().layout;
        (layout.waits_for_earlier_grids, layout.starts_later_grids) = (waits, starts);
        layout.acquires = acquires;
        variables.sort_by_key(|variable| key(variable));
        Ok(variables)
    }

    pub(in crate::gpu::ptx) fn declare_variable(&mut self, variable: &'p Variable) -> Lowered {
        if self.linkage.is_none() {
            return unsupported(format!(
                "the PTX directive `.{}` in inline assembly",
                variable.space
            ));
        }
        let place = match is_on_the_stack(variable) {
            true => Some(self.place_on_the_stack(variable, true)?),
            false => self.linkage().layout.places.get(&key(variable)).copied(),
        };
        place.into_iter().for_each(|place| self.scopes.declare_variable(variable, place));
        Ok(())
    }

    /// One that `is_declared` belongs to the current function, and any other to one of its calls.
    pub(super) fn place_on_the_stack(
        &mut self,
        variable: &Variable,
        is_declared: bool,
    ) -> Lowered<Place> {
        let (bytes, alignment) = self.at_declaration(variable.at, extent(variable))?;
        let start = self.linkage().layout.local_bytes.next_multiple_of(alignment);
        require_local_room(bytes.saturating_add(start.into()))?;
        let is_listed = is_declared && variable.space == "param";
        if let Some(place) = self.place_in_frame(bytes as u32, alignment, is_listed) {
            return Ok(place);
        }
        let layout = &mut self.linkage().layout;
        layout.local_bytes = start + bytes as u32;
        layout.most_local_bytes = layout.most_local_bytes.max(layout.local_bytes);
        let array = || LocalArray { name: variable.name.clone(), start, bytes: bytes as u32 };
        Ok(Place::Local(match &*variable.space {
            "local" => self.builder.local_arrays.address_of(array()),
            _ => start,
        }))
    }

    /// The kernel may use that part of the driver's shared memory from now on.
    pub(in crate::gpu::ptx) fn groups_scratch(&mut self) -> SharedId {
        let Layout { shared_buffers, groups_scratch, .. } = &mut self.linkage().layout;
        *groups_scratch.get_or_insert_with(|| {
            let (name, start) = ("the reserved shared memory".into(), GROUPS_SCRATCH.start);
            shared_buffers.push(SharedBuffer {
                name,
                start,
                bytes: GROUPS_SCRATCH.end - start,
                layout: None,
            });
            SharedId(shared_buffers.len() as u32 - 1)
        })
    }
}

pub(super) fn require_local_room(bytes: u64) -> Lowered {
    if bytes > MAX_LOCAL_BYTES {
        return unsupported(format!("threads with over {MAX_LOCAL_BYTES} bytes of local memory"));
    }
    Ok(())
}

/// The variables outside any function. A definition replaces a declaration.
pub(super) fn by_name(module: &Module) -> FxHashMap<&str, &Variable> {
    let of = |is_extern| module.variables.iter().filter(move |it| it.is_extern == is_extern);
    of(true).chain(of(false)).map(|it| (&*it.name, it)).collect()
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
