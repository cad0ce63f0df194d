//! Matches the kernel's function with its launch: the grid, and where each parameter lives.

use tilesim_isa::number::Dtype;
use tilesim_isa::target::Tpu;
use tilesim_isa::tpu::{
    Buffer, Function, GridAxis, Indexing, Operand, Parameter, Program, Space, Subcores, Window,
};
use tilesim_isa::{SiteId, Sites};

use super::types::{self, integer_lists, is_addressable};
use super::{Lowered, builder, sparse_core};
use crate::mlir::{Attribute, DYNAMIC, Module, Operation, Value};
use crate::{Array, Error, Launch};

const KERNEL_ATTRIBUTES: &[&str] = &[
    "dimension_semantics",
    "function_type",
    "iteration_bounds",
    "scalar_prefetch",
    "scratch_operands",
    "sym_name",
    "tpu.core_type",
    "window_params",
];

struct Signature<'a, 't> {
    launch: &'a Launch,
    module: &'a Module<'t>,
    kernel: &'a Operation<'t>,
    sites: Sites,
    call_site: SiteId,
}

pub(super) fn program(launch: &Launch, module: &Module, chip: &Tpu) -> Lowered<Program> {
    let mut sites = module.sites.clone();
    let call_site = sites.push(launch.call_site.clone());
    let kernels = module.functions().filter(|op| op.attribute("dimension_semantics").is_some());
    let kernels = Vec::from_iter(kernels);
    let missing = || module.invalid(module.root.site, "the module has no kernel function");
    let kernel = *kernels.first().ok_or_else(missing)?;
    let mut signature = Signature { launch, module, kernel, sites, call_site };
    let mut attributes = kernels.iter().flat_map(|kernel| &kernel.attributes);
    if let Some((name, _)) = attributes.find(|a| !KERNEL_ATTRIBUTES.contains(&a.0)) {
        return Err(signature.unsupported(format!("the kernel attribute `{name}`")));
    }
    let subcores = sparse_core::subcores(launch, module, &kernels, chip)?;
    let mut grid = signature.grid()?;
    let parameters = signature.parameters(&grid, subcores)?;
    let pins = parameters.iter().map(|parameter| pin(launch, parameter)).collect();
    let body = match subcores {
        Some(subcores) => {
            let axis = |size: u32| GridAxis { size: Some(size.into()), parallel: false };
            grid = vec![axis(subcores.sparse_cores), axis(subcores.per_core())];
            sparse_core::body(module, &kernels, subcores, &parameters, pins)?
        }
        None => builder::function(module, kernel, grid.len(), pins)?,
    };
    let (aliases, sites) = (launch.aliases.clone(), signature.sites);
    let vmem_limit_bytes = launch.compiler_params.get("vmem_limit_bytes").and_then(|v| v.as_u64());
    let is_set = |name| launch.compiler_params.get(name).is_some_and(|value| value == true);
    let starts_together = body.barrier.is_none() && !is_set("skip_device_barrier");
    Ok(Program {
        grid,
        subcores,
        parameters,
        body,
        aliases,
        vmem_limit_bytes,
        may_leave_signals: is_set("disable_semaphore_checks"),
        starts_together,
        sites,
        call_site,
    })
}

impl Signature<'_, '_> {
    fn unsupported(&self, what: impl Into<String>) -> Error {
        self.module.unsupported(self.kernel.site, what)
    }

    fn invalid(&self, cause: impl Into<String>) -> Error {
        self.module.invalid(self.kernel.site, cause)
    }

    fn list(&self, name: &str) -> &[Attribute<'_>] {
        self.kernel.attribute(name).and_then(Attribute::list).unwrap_or_default()
    }

    fn grid(&self) -> Lowered<Vec<GridAxis>> {
        let (bounds, semantics) = (self.list("iteration_bounds"), self.list("dimension_semantics"));
        if bounds.len() != semantics.len() {
            return Err(self.invalid("the grid and its dimension semantics differ in length"));
        }
        let axis = |(bound, semantics): (&Attribute, &Attribute)| {
            let size = match bound.integer() {
                Some(DYNAMIC) => None,
                Some(size @ 0..=0x7fff_ffff) => Some(size as u64),
                _ => return Err(self.invalid("a size of the grid is not between 0 and 2^31 - 1")),
            };
            let parallel = match semantics.case().unwrap_or_default() {
                "parallel" | "core_parallel" | "subcore_parallel" => true,
                "arbitrary" => false,
                other => return Err(self.unsupported(format!("the dimension semantics `{other}`"))),
            };
            Ok(GridAxis { size, parallel })
        };
        // The cores share the first parallel axis.
        let mut cases =
            semantics.iter().filter_map(Attribute::case).filter(|&case| case != "arbitrary");
        if cases.next() == Some("parallel") && cases.any(|case| case == "core_parallel") {
            return Err(self.unsupported("a `core_parallel` axis after a `parallel` one"));
        }
        bounds.iter().zip(semantics).map(axis).collect()
    }

    fn parameters(
        &mut self,
        grid: &[GridAxis],
        subcores: Option<Subcores>,
    ) -> Lowered<Vec<Parameter>> {
        let (launch, kernel) = (self.launch, self.kernel);
        let bounds = grid.iter().filter(|axis| axis.size.is_none()).count();
        let is_bound = |array: &Array| array.dtype == Dtype::Int(32) && holds(array, 4);
        if !launch.inputs.get(..bounds).is_some_and(|arrays| arrays.iter().all(is_bound)) {
            return Err(self.invalid("each dynamic size of the grid needs a leading int32 input"));
        }
        let inputs = launch.inputs.iter().enumerate().map(|(at, a)| (Operand::Input(at), a));
        let outputs = launch.outputs.iter().enumerate().map(|(at, a)| (Operand::Output(at), a));
        let operands: Vec<_> = inputs.skip(bounds).chain(outputs).collect();

        let count =
            |name| kernel.attribute(name).and_then(Attribute::integer).unwrap_or(0) as usize;
        let scalars = count("scalar_prefetch");
        let arguments = arguments(kernel).get(grid.len()..).unwrap_or_default();
        if arguments.len().checked_sub(count("scratch_operands")) != Some(operands.len())
            || scalars > launch.inputs.len() - bounds
        {
            return Err(self.invalid("the kernel's parameters do not match the launch's arrays"));
        }
        let windows = kernel.attribute("window_params").and_then(Attribute::list);
        let mut parameters = Vec::new();
        for (at, &argument) in arguments.iter().enumerate() {
            let name = self.module.name_of(argument);
            let name = name.or_else(|| operands.get(at)?.1.name.as_deref());
            let name = name.map_or_else(|| format!("parameter {at}"), str::to_owned);
            let buffer = types::buffer(self.module, argument, &name, kernel.site)?;
            let Some(&(operand, array)) = operands.get(at) else {
                parameters.push(Parameter::Scratch(buffer));
                continue;
            };
            if buffer.space == Space::Semaphore {
                if !holds(array, buffer.bytes() / 2) {
                    return Err(self.invalid(format!("`{name}` needs 32 bits for each semaphore")));
                }
                parameters.push(Parameter::Semaphores { operand, buffer });
                continue;
            }
            if let Some(subcores) = subcores {
                if buffer.space != Space::Hbm && subcores.sparse_cores * subcores.per_core() > 1 {
                    let what = format!("an operand in {} for several subcores", buffer.space);
                    return Err(self.unsupported(what));
                }
                if !holds(array, buffer.bytes()) {
                    return Err(self.invalid(format!("`{name}` and its array differ in size")));
                }
                parameters.push(Parameter::Whole { operand, buffer });
                continue;
            }
            let entries = match at.checked_sub(scalars).and_then(|at| windows?.get(at)) {
                Some(Attribute::Dictionary(entries)) => entries.as_slice(),
                _ => &[],
            };
            // An array that the caller keeps in the core's own memory is not copied there.
            let is_pinned = holds(array, buffer.bytes())
                && array
                    .memory_space
                    .as_deref()
                    .is_some_and(|space| space.eq_ignore_ascii_case(&buffer.space.to_string()));
            parameters.push(if is_pinned && at >= scalars {
                Parameter::Whole { operand, buffer }
            } else if !entries.is_empty() {
                let context = (grid.len(), &arguments[..scalars]);
                self.block(operand, array, buffer, entries, context)?
            } else if !holds(array, buffer.bytes()) {
                return Err(self.invalid(format!("`{name}` and its array differ in size")));
            } else if at < scalars {
                Parameter::Scalars { operand, buffer }
            } else if buffer.space == Space::Hbm {
                Parameter::Whole { operand, buffer }
            } else {
                let window = self.window(operand, buffer.shape.clone(), buffer);
                Parameter::Block { operand, window, index_map: None }
            });
        }
        Ok(parameters)
    }

    /// A window as it is when the module says nothing else.
    fn window(&self, operand: Operand, array_shape: Vec<u64>, block: Buffer) -> Window {
        let is_input = matches!(operand, Operand::Input(_));
        Window {
            double_buffered: block.shape.iter().zip(&array_shape).any(|(part, all)| part < all),
            array_shape,
            block,
            indexing: Indexing::Blocked,
            fetches: is_input,
            writes_back: !is_input,
            site: self.call_site,
        }
    }

    /// `context` is what an index map takes: the grid's rank and the scalar parameters.
    fn block(
        &mut self,
        operand: Operand,
        array: &Array,
        block: Buffer,
        entries: &[(&str, Attribute)],
        context: (usize, &[Value]),
    ) -> Lowered<Parameter> {
        let (name, rank) = (block.name.clone(), block.shape.len());
        let misfit = self.invalid(format!("the window of `{name}` does not fit its array"));
        if array.shape.len() != rank
            || array.dtype.bits() != block.element_bits
            || !is_addressable(array.shape.iter().copied())
        {
            return Err(misfit);
        }
        let mut window = self.window(operand, array.shape.clone(), block);
        let mut index_map = None;
        for (key, value) in entries {
            match (*key, value, value.case()) {
                ("transform_indices", Attribute::Symbol(symbol), _) => {
                    if let Some(site) = self.launch.function_sites.get(*symbol) {
                        window.site = self.sites.push(site.clone());
                    }
                    index_map = Some(self.index_map(symbol, context, rank)?);
                }
                ("transform_indices", Attribute::Dialect { body, .. }, _) if is_all_zeros(body) => {
                }
                ("window_bounds", ..) => {
                    let sizes = window.block.shape.iter().map(|&size| size as i64).collect();
                    if value.integers() != Some(sizes) {
                        return Err(misfit);
                    }
                }
                ("window_kind", Attribute::Dialect { name: "tpu.element_window", body }, _) => {
                    let lists = integer_lists::<u32>(body).unwrap_or_default();
                    let [low, high] = &lists[..] else { return Err(misfit) };
                    if low.len() != rank || high.len() != rank {
                        return Err(misfit);
                    }
                    let padding = low.iter().zip(high).map(|(&a, &b)| (a.into(), b.into()));
                    window.indexing = Indexing::Element(padding.collect());
                }
                ("pipeline_mode", _, Some("synchronous")) => window.double_buffered = false,
                ("revisit_mode", _, Some("any")) => window.fetches = true,
                ("pipeline_mode", _, Some("double_buffered"))
                | ("revisit_mode", _, Some("immediate")) => {}
                _ => return Err(self.unsupported(format!("this `{key}` of the window `{name}`"))),
            }
        }
        Ok(Parameter::Block { operand, window, index_map })
    }

    fn index_map(
        &self,
        symbol: &str,
        (grid_rank, scalars): (usize, &[Value]),
        rank: usize,
    ) -> Lowered<Function> {
        let is_named =
            |op: &&Operation| op.attribute("sym_name") == Some(&Attribute::String(symbol));
        let misfit = || self.invalid(format!("the index map `{symbol}` does not fit its window"));
        let op = self.module.functions().find(is_named).ok_or_else(misfit)?;
        let type_of = |&value: &Value| self.module.type_of(value);
        let references = arguments(op).get(grid_rank..).ok_or_else(misfit)?;
        if !references.iter().map(type_of).eq(scalars.iter().map(type_of)) {
            return Err(misfit());
        }
        let function = builder::function(self.module, op, grid_rank, Vec::new())?;
        if function.results.len() == rank { Ok(function) } else { Err(misfit()) }
    }
}

/// Where the caller has put an array that the kernel takes whole.
fn pin(launch: &Launch, parameter: &Parameter) -> Option<Space> {
    let array = match *parameter {
        Parameter::Whole { operand: Operand::Input(at), .. } => &launch.inputs[at],
        Parameter::Whole { operand: Operand::Output(at), .. } => &launch.outputs[at],
        _ => return None,
    };
    let is_named = |space: &Space| {
        array
            .memory_space
            .as_deref()
            .is_some_and(|name| name.eq_ignore_ascii_case(&space.to_string()))
    };
    [Space::Hbm, Space::Vmem, Space::Smem].into_iter().find(is_named)
}

/// For the text of an affine map, such as `(d0) -> (0, 0)`.
fn is_all_zeros(map: &str) -> bool {
    map.split_once("->").is_some_and(|map| map.1.chars().all(|c| "(0, )>".contains(c)))
}

fn arguments<'o>(function: &'o Operation) -> &'o [Value] {
    function.regions.first().map_or(&[], |region| &region.arguments)
}

fn holds(array: &Array, bytes: u64) -> bool {
    array.dtype.bytes(&array.shape) == Some(bytes)
}
