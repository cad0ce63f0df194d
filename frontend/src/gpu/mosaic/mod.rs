//! The walk over a Mosaic GPU module.
//!
//! Every MLIR value is a flat list of scalars (see `layout`), so that control flow, casts and
//! aggregates need no cases per type.

mod arith;
mod assembly;
mod cast;
mod control;
mod float;
mod host;
mod launch;
mod layout;
mod llvm;
mod math;
mod memory;
mod memref;
mod multiple;
mod nvvm;
mod peers;
mod scope;
mod vector;

use std::rc::Rc;

use rustc_hash::FxHashMap;
use tilesim_isa::gpu::{Device, Program, SharedBuffer, TmemBuffer};
use tilesim_isa::target::Gpu;

use super::builder::{Builder, Scalar, Variable};
use super::{Lowered, MAX_INSTRUCTIONS, Refusal, exactly, global_buffers, invalid, unsupported};
use crate::legality::Judge;
use crate::mlir::{Attribute, Module, Operation, Region, Type, Value};
use crate::{Error, Launch, Scratch, ScratchMemory, ptx};

pub fn lower(launch: &Launch, chip: &'static Gpu) -> Result<Vec<Program>, Error> {
    let module = Module::parse(&launch.module, &launch.call_site)?;
    let (count, buffers) = (launch.devices(), launch.inputs.len() + launch.outputs.len());
    if count.saturating_mul(buffers) > Device::MAX_BUFFERS {
        let what = format!("launches with more than {} buffers", Device::MAX_BUFFERS);
        return Err(module.unsupported(module.root.site, what));
    }
    let devices = (0..count).map(|index| Device { index, count, buffers });
    devices.map(|device| lower_for(device, &module, launch, chip)).collect()
}

fn lower_for(
    device: Device,
    module: &Module,
    launch: &Launch,
    chip: &'static Gpu,
) -> Result<Program, Error> {
    let mut lowering = Lowering {
        module,
        builder: Builder::new(chip),
        values: vec![None; module.value_count()],
        casts: FxHashMap::default(),
        register_allocas: FxHashMap::default(),
        assemblies: FxHashMap::default(),
        judge: Judge::for_chip(chip.architecture()),
        host: host::Host::default(),
        scratch: &launch.scratch,
        shared_buffers: Vec::new(),
        local_bytes: 0,
        leaves: 0,
    };
    lowering.builder.device = device;
    lowering.host_function(launch).map_err(|refusal| lowering.locate(&module.root, refusal))?;
    lowering.builder.contract().map_err(|(site, what)| module.unsupported(site, what))?;
    let Lowering { mut builder, host, shared_buffers, local_bytes, .. } = lowering;
    let shape = builder.shape;
    let local_arrays = std::mem::take(&mut builder.local_arrays).into_list();
    let code = builder.finish();
    Ok(Program {
        chip,
        device,
        shape,
        instructions: code.instructions,
        slots: code.slots,
        constants: code.constants,
        stand_ins: code.stand_ins,
        local_bytes,
        local_arrays,
        register_bounds: Default::default(),
        residency: Default::default(),
        constant_window: 0..0,
        parameters: host.parameters,
        address_map: Default::default(),
        global_buffers: (0..device.count).flat_map(|_| global_buffers(launch)).collect(),
        statics: Vec::new(),
        is_ptx: false,
        producer: launch.producer.unwrap_or(tilesim_isa::Producer::Mosaic),
        shared_buffers,
        tmem_buffers: tmem_buffers(launch),
        site: module.root.site,
        sites: module.sites.clone(),
    })
}

fn tmem_buffers(launch: &Launch) -> Vec<TmemBuffer> {
    let buffer = |scratch: &Scratch| TmemBuffer {
        name: scratch.name.clone(),
        columns: scratch.start..scratch.start.saturating_add(scratch.size),
        layout: scratch.layout.clone(),
    };
    let scratch = launch.scratch.iter();
    scratch.filter(|scratch| scratch.memory == ScratchMemory::Tensor).map(buffer).collect()
}

type Leaves = Rc<[Scalar]>;

struct Lowering<'m, 't> {
    module: &'m Module<'t>,
    builder: Builder,
    values: Vec<Option<Leaves>>,
    /// The unrealized cast that each value is the result of.
    casts: FxHashMap<Value, &'m Operation<'t>>,
    /// One-element allocations that are only loaded and stored, and so can live in a register.
    register_allocas: FxHashMap<Value, Option<Variable>>,
    /// Parsed PTX, by its text.
    assemblies: FxHashMap<String, Rc<[ptx::Statement]>>,
    judge: Judge,
    host: host::Host,
    scratch: &'m [Scratch],
    shared_buffers: Vec<SharedBuffer>,
    local_bytes: u32,
    /// How many scalars all values so far have had.
    leaves: usize,
}

impl<'m, 't> Lowering<'m, 't> {
    fn locate(&self, op: &Operation, refusal: Refusal) -> Error {
        match refusal {
            Refusal::Unsupported(what) => self.module.unsupported(op.site, what),
            Refusal::Invalid(cause) => {
                self.module.invalid(op.site, format!("in `{}`, {cause}", op.name))
            }
            Refusal::TensorMap(cause) => {
                Error::TensorMap { cause, site: self.module.sites[op.site].clone() }
            }
            Refusal::Lacks(feature) => Error::Refused {
                cause: feature.lacked(),
                by: "`ptxas`",
                site: self.module.sites[op.site].clone(),
            },
            Refusal::Assembler(cause) => {
                Error::Refused { cause, by: "`ptxas`", site: self.module.sites[op.site].clone() }
            }
            Refusal::Located(error) => error,
        }
    }

    /// Lowers all but the region's terminator, and returns the leaves of the terminator's operands.
    fn region(&mut self, region: &'m Region<'t>) -> Lowered<Vec<Scalar>> {
        let Some((terminator, operations)) = region.operations.split_last() else {
            return Ok(Vec::new());
        };
        let outer_site = self.builder.site;
        for op in operations {
            self.builder.site = op.site;
            self.operation(op).map_err(|refusal| Refusal::Located(self.locate(op, refusal)))?;
        }
        self.builder.site = outer_site;
        match terminator.name {
            "scf.yield" | "scf.condition" | "gpu.terminator" | "func.return" => {
                self.all_leaves(&terminator.operands)
            }
            other => invalid(format!("a region ends in `{other}`")),
        }
    }

    fn operation(&mut self, op: &'m Operation<'t>) -> Lowered {
        let (dialect, name) = op.name.split_once('.').unwrap_or((op.name, ""));
        let results = match dialect {
            "builtin" if name == "unrealized_conversion_cast" => return self.unrealized_cast(op),
            "llvm" if op.attribute(scope::SCOPE_MARK).is_some() => return self.enter_scope(op),
            "llvm" if op.attribute(multiple::MULTIPLE_MARK).is_some() => {
                return self.require_multiple(op);
            }
            "arith" | "math" => self.arith(op)?,
            "vector" => self.vector(name, op)?,
            "memref" => self.memref(name, op)?,
            "llvm" => self.llvm(name, op)?,
            "nvvm" => self.nvvm(name, op)?,
            "gpu" => self.gpu(name, op)?,
            "scf" | "cf" => self.control(op)?,
            "func" if name == "call" => self.host_call(op)?,
            _ => return unknown(op),
        };
        if self.builder.len() > MAX_INSTRUCTIONS {
            return unsupported(format!("kernels of more than {MAX_INSTRUCTIONS} instructions"));
        }
        self.bind(&op.results, &results)
    }

    /// Deals `leaves` out to `values`, whose types they must fit.
    fn bind(&mut self, values: &[Value], mut leaves: &[Scalar]) -> Lowered {
        self.leaves += leaves.len();
        limit_leaves(self.leaves)?;
        for &value in values {
            let widths = layout::widths(self.module.type_of(value))?;
            match leaves.split_off(..widths.len()) {
                Some(own) if own.iter().map(|leaf| leaf.bits).eq(widths) => {
                    self.values[value.index()] = Some(own.into())
                }
                _ => {
                    return invalid(format!(
                        "a value does not fit its type {}",
                        self.module.type_of(value)
                    ));
                }
            }
        }
        if leaves.is_empty() { Ok(()) } else { invalid("there are more values than types") }
    }

    fn leaves(&self, value: Value) -> Lowered<Leaves> {
        match &self.values[value.index()] {
            Some(leaves) => Ok(leaves.clone()),
            None => unsupported(format!(
                "a conversion to {} that Mosaic left unresolved",
                self.module.type_of(value)
            )),
        }
    }

    fn all_leaves(&self, values: &[Value]) -> Lowered<Vec<Scalar>> {
        let mut leaves = Vec::with_capacity(values.len());
        for &value in values {
            leaves.extend_from_slice(&self.leaves(value)?);
            limit_leaves(leaves.len())?;
        }
        Ok(leaves)
    }

    fn scalar(&self, value: Value) -> Lowered<Scalar> {
        Ok(exactly::<1, _>(&self.leaves(value)?, "scalar")?[0])
    }

    fn scalars(&self, values: &[Value]) -> Lowered<Vec<Scalar>> {
        values.iter().map(|&value| self.scalar(value)).collect()
    }

    fn result_type(&self, op: &Operation) -> Lowered<&'m Type<'t>> {
        Ok(self.module.type_of(exactly::<1, _>(&op.results, "result")?[0]))
    }

    fn result_widths(&self, op: &Operation) -> Lowered<Vec<u32>> {
        let widths = op.results.iter().map(|&result| layout::widths(self.module.type_of(result)));
        Ok(widths.collect::<Lowered<Vec<_>>>()?.concat())
    }

    fn zeros(&mut self, widths: &[u32]) -> Vec<Scalar> {
        widths.iter().map(|&bits| self.builder.constant(0, bits)).collect()
    }
}

fn unknown<T>(op: &Operation) -> Lowered<T> {
    unsupported(format!("the operation `{}`", op.name))
}

fn operands<'m, const N: usize>(op: &'m Operation) -> Lowered<&'m [Value; N]> {
    exactly(&op.operands, "operands")
}

/// An attribute that `op` must have, as `read` understands it.
fn attribute<'m, 't, T>(
    op: &'m Operation<'t>,
    name: &str,
    read: impl FnOnce(&'m Attribute<'t>) -> Option<T>,
) -> Lowered<T> {
    op.attribute(name)
        .and_then(read)
        .map_or_else(|| invalid(format!("`{name}` is missing or malformed")), Ok)
}

fn flag(op: &Operation, name: &str) -> bool {
    op.attribute(name).is_some_and(Attribute::is_set)
}

fn segments<'m>(op: &'m Operation) -> Lowered<Vec<&'m [Value]>> {
    op.operand_segments().map_or_else(|| invalid("the operand segments are malformed"), Ok)
}

/// A vector that emits no instruction still takes memory.
fn limit_leaves(count: usize) -> Lowered {
    const MAX_SCALARS: usize = 1 << 25;
    if count > MAX_SCALARS {
        return unsupported(format!("kernels whose values have over {MAX_SCALARS} elements"));
    }
    Ok(())
}
