//! SparseCore kernels. Their functions become one body, in which each subcore takes its own branch.
//!
//! The meaning of each operation is read from JAX's `tpu_ops.td` and `sc_primitives.py`.

mod access;
mod synchronization;
mod vectors;

use tilesim_isa::target::Tpu;
use tilesim_isa::tpu::{Binary, Compute, Function, Op, Parameter, Ref, Slot, Space, Subcores};

use super::builder::{Builder, Mesh};
use super::elementwise::LESS;
use super::types::CoreType;
use super::{Lowered, slots};
use crate::Launch;
use crate::mlir::{Attribute, Module, Operation};

fn core_type(kernel: &Operation) -> Option<CoreType> {
    match kernel.attribute("tpu.core_type") {
        Some(core) => CoreType::named(core.case()?),
        None => Some(CoreType::TensorCore),
    }
}

/// `None` for a kernel of the TensorCore. There is at least one function.
pub(super) fn subcores(
    launch: &Launch,
    module: &Module,
    kernels: &[&Operation],
    chip: &Tpu,
) -> Lowered<Option<Subcores>> {
    let site = kernels[0].site;
    let mut meshes = [None; 2];
    for kernel in kernels {
        let list = |name| kernel.attribute(name).and_then(Attribute::list).unwrap_or_default();
        let sizes = list("iteration_bounds").iter().map(|it| u32::try_from(it.integer()?).ok());
        let semantics = list("dimension_semantics").iter().map(Attribute::case);
        match (core_type(kernel), &Vec::from_iter(semantics.zip(sizes))[..]) {
            (Some(CoreType::TensorCore), _) if kernels.len() == 1 => return Ok(None),
            (Some(CoreType::ScalarSubcore), &[(Some("core_parallel"), Some(cores @ 1..))])
                if meshes[0].is_none() =>
            {
                meshes[0] = Some((cores, 0))
            }
            (
                Some(CoreType::VectorSubcore),
                &[
                    (Some("core_parallel"), Some(cores @ 1..)),
                    (Some("subcore_parallel"), Some(each @ 1..)),
                ],
            ) if meshes[1].is_none() => meshes[1] = Some((cores, each)),
            (Some(CoreType::TensorCore), _) => {
                let what = "one kernel with functions for a TensorCore and a SparseCore";
                return Err(module.unsupported(site, what));
            }
            _ => return Err(module.unsupported(site, "this mesh of subcores")),
        }
    }
    let (sparse_cores, vector) = meshes[1].or(meshes[0]).unwrap_or_default();
    if meshes[0].is_some_and(|scalar| scalar.0 != sparse_cores)
        || !chip.sparse_cores.is_some_and(|it| sparse_cores <= it.count && vector <= it.subcores)
    {
        return Err(module.invalid(site, "the kernel's mesh does not fit the target's SparseCores"));
    }
    let has_own_tiling = launch.compiler_params.get("tiling").is_some_and(|it| it == "SPARSE_CORE");
    Ok(Some(Subcores { sparse_cores, has_scalar: meshes[0].is_some(), vector, has_own_tiling }))
}

/// Each function takes its subcore's indices, and then all the parameters.
pub(super) fn body(
    module: &Module,
    kernels: &[&Operation],
    subcores: Subcores,
    parameters: &[Parameter],
    pins: Vec<Option<Space>>,
) -> Lowered<Function> {
    let mut builder = Builder::new(module, kernels[0].site, 0, pins);
    let pending = builder.new_slot(1);
    builder.emit(Op::Compute {
        result: pending,
        function: Compute::Splat(0),
        operands: Vec::new(),
    });
    builder.mesh = Some(Mesh { subcores, barrier: None, pushes: None, pending });
    for parameter in parameters {
        let reference = builder.unbound_reference();
        if let Parameter::Scratch(buffer) = parameter {
            builder.share(reference, buffer.space)?;
        }
    }
    for kernel in kernels {
        let [region] = &kernel.regions[..] else { return Err(builder.malformed(kernel)) };
        builder.core = core_type(kernel).ok_or_else(|| builder.malformed(kernel))?;
        let is_vector = builder.core == CoreType::VectorSubcore;
        let rank = 1 + usize::from(is_vector);
        builder.require(kernel, region.arguments.len() == rank + parameters.len())?;
        let (core, subcore) = (builder.new_slot(1), builder.subcore_index());
        builder.emit(Op::GridIndex { result: core, axis: 0 });
        builder.bind_all(kernel, &region.arguments[..rank], &[core, subcore][..rank])?;
        for (at, &argument) in region.arguments[rank..].iter().enumerate() {
            builder.bind_reference(argument, Ref(at));
        }
        let is_scalar = builder.binary_with(Binary::CompareSigned(LESS), subcore, 0);
        let is_own = builder.binary_with(Binary::Xor, is_scalar, if is_vector { !0 } else { 0 });
        let to_end = builder.jump_ahead(Some(is_own));
        builder.region(region)?;
        builder.land(to_end);
    }
    Ok(slots::optimize(builder.function))
}

impl Builder<'_, '_> {
    /// Lowers `op` if only a subcore has it, or if it has another meaning there.
    pub(super) fn subcore_operation(&mut self, op: &Operation) -> Lowered<bool> {
        Ok(self.mesh.is_some()
            && (self.subcore_access(op)?
                || self.subcore_synchronization(op)?
                || self.cross_lane_operation(op)?))
    }

    /// Notes a new buffer, in case that there is only one of it for several subcores.
    pub(super) fn share(&mut self, buffer: Ref, space: Space) -> Lowered {
        match (space, self.mesh) {
            (Space::Hbm, Some(_)) => return Err(self.unsupported("a subcore's scratch in HBM")),
            (Space::SharedVmem, _) => self.function.exposed.push(buffer),
            _ => {}
        }
        Ok(())
    }

    /// It is -1 on the scalar subcore.
    fn subcore_index(&mut self) -> Slot {
        let result = self.new_slot(1);
        self.emit(Op::GridIndex { result, axis: 1 });
        let has_scalar = self.mesh.is_some_and(|it| it.subcores.has_scalar);
        self.binary_with(Binary::SubInt, result, has_scalar.into())
    }
}
