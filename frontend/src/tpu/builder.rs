//! The state of one function's lowering, and what every family of operations needs from it.

use rustc_hash::FxHashMap;
use tilesim_isa::SiteId;
use tilesim_isa::tpu::{
    Binary, Compute, Function, Instruction, Op, Ref, Slot, Space, Subcores, Unary,
};

use super::types::{CoreType, Element, RefType, TileType};
use super::{Lowered, slots, stand_ins};
use crate::Error;
use crate::mlir::{Attribute, Module, Operation, Value};

/// Attributes that only guide the compiler, or that describe the operand list.
const HINTS: &[&str] = &["fastmath", "overflowFlags", "operandSegmentSizes", "tpu.late_unroll"];

/// The other attributes that each operation may have. One beyond these could change its meaning.
fn known_attributes(operation: &str) -> &'static [&'static str] {
    match operation {
        "arith.constant" => &["value"],
        "arith.cmpi" | "arith.cmpf" => &["predicate"],
        "cf.assert" => &["msg"],
        "scf.for" => &["sc.loop_unroll_factor", "sc.parallel_access"],
        "tpu.all_reduce" => &["dim", "kind"],
        "tpu.compress_store_vreg" | "tpu.enqueue_indirect_dma" | "tpu.vector_store_idx" => &["add"],
        "tpu.load" => &["sublane_mask", "sublane_stride"],
        "tpu.store" => &["sublane_mask", "sublane_stride", "add"],
        "tpu.pack_subelements" => &["pack_format", "positions", "unsigned_integers"],
        "tpu.unpack_subelements" => {
            &["index", "integer_extended", "pack_format", "unsigned_integers"]
        }
        "tpu.scan" => &["dimension", "kind"],
        "tpu.sort" => &["descending"],
        "tpu.vector_compress_store" => &["add", "compress_dim"],
        "tpu.vector_expand_load" => &["expand_dim"],
        "tpu.alloca_union" => &["group_sizes"],
        "tpu.annotate" => &["no_store", "no_bank_conflict", "no_hazard", "no_hazard_no_deps"],
        "tpu.assume_multiple" => &["multiple"],
        "tpu.concatenate" => &["dimension"],
        "tpu.conv" => &[
            "batch_group_count",
            "dimension_numbers",
            "feature_group_count",
            "lhs_dilation",
            "padding",
            "precision",
            "rhs_dilation",
            "window_reversal",
            "window_strides",
        ],
        "tpu.log" => &["tag", "formatted"],
        "tpu.log_buffer" => &["tag", "shape"],
        "tpu.matmul_acc_lhs" => &["acc", "mxu_index", "load_staged_rhs"],
        "tpu.matmul_pop" => &["acc", "mxu_index"],
        "tpu.matmul_lhs_fifo" => &["mxu_index", "load_staged_rhs"],
        "tpu.matmul_pop_fifo" => &["mxu_index"],
        "tpu.matmul_push_rhs" => &["mxu_index", "staging_register", "transpose"],
        "tpu.memref_memory_space_is" => &["memory_space"],
        "tpu.pack_elementwise" => &["target_type"],
        "tpu.reduce_precision" => &["exponent_bits", "mantissa_bits"],
        "tpu.unpack_elementwise" => &["source_type", "index"],
        "tpu.dynamic_gather" | "tpu.iota" => &["dimensions"],
        "tpu.dynamic_rotate" => &["dimension", "stride", "stride_dimension"],
        "tpu.enqueue_dma" | "tpu.wait_dma2" => &["priority", "strict_ordering"],
        "tpu.iteration_bound" => &["dim"],
        "tpu.matmul" => &[
            "dimension_numbers",
            "precision",
            "transpose_lhs",
            "transpose_lhs_hint",
            "transpose_rhs",
        ],
        "tpu.request_p_state" => &["p_state"],
        "tpu.reciprocal" => &["approx", "full_range"],
        "tpu.reduce_index" => &["axis", "kind"],
        "tpu.strided_load" | "tpu.strided_store" | "tpu.vector_load" => &["strides"],
        "tpu.trace_start" => &["level", "message"],
        "tpu.trace_value" => &["label"],
        "tpu.transpose" => &["permutation"],
        "tpu.vector_store" => &["strides", "add"],
        "tpu.wait_dma" => &["priority", "strict_ordering", "wait_target"],
        "vector.extract" => &["static_position"],
        "vector.extract_strided_slice" => &["offsets", "sizes", "strides"],
        "vector.multi_reduction" => &["kind", "reduction_dims"],
        _ => &[],
    }
}

#[derive(Clone, Debug)]
pub(super) struct Tile {
    pub slot: Slot,
    pub ty: TileType,
}

/// What a SparseCore kernel's functions share.
#[derive(Clone, Copy)]
pub(super) struct Mesh {
    pub subcores: Subcores,
    /// The semaphores of `subcore_barrier`: one counts the arrivals, and the other lets a subcore go.
    pub barrier: Option<[Ref; 2]>,
    /// The semaphore that stands in for `sem=None`, and how many such DMAs have yet to be awaited.
    pub pushes: Option<Ref>,
    pub pending: Slot,
}

pub(super) struct Builder<'m, 't> {
    pub module: &'m Module<'t>,
    /// Until `slots` has run, every value has a slot of its own.
    pub function: Function,
    pub grid_rank: usize,
    /// What runs the code being lowered.
    pub core: CoreType,
    /// Present for a SparseCore kernel.
    pub mesh: Option<Mesh>,
    /// The line of the operation being lowered.
    pub site: SiteId,
    /// What the enclosing regions have allocated, innermost last.
    pub allocations: Vec<Ref>,
    /// The lane of each constant whose lanes are all equal.
    pub splats: FxHashMap<Slot, u32>,
    /// For each reference, the parameter or the allocation that it is a view of.
    pub roots: Vec<Ref>,
    /// For each parameter, the memory that the caller has pinned its array to.
    pub pins: Vec<Option<Space>>,
    /// For each buffer of a `RefUnion`, what comes before a write to it.
    pub takeovers: Vec<(Ref, Op)>,
    tiles: FxHashMap<Value, Slot>,
    references: FxHashMap<Value, Ref>,
}

/// Lowers a `func.func` whose arguments are the grid's indices and then references.
pub(super) fn function(
    module: &Module,
    op: &Operation,
    grid_rank: usize,
    pins: Vec<Option<Space>>,
) -> Lowered<Function> {
    let mut builder = Builder::new(module, op.site, grid_rank, pins);
    let [region] = &op.regions[..] else { return Err(builder.malformed(op)) };
    for (axis, &argument) in region.arguments.iter().enumerate() {
        if axis < grid_rank {
            let result = builder.new_slot(1);
            builder.emit(Op::GridIndex { result, axis });
            builder.bind(argument, result)?;
        } else {
            builder.new_reference(argument);
        }
    }
    let results = builder.region(region)?;
    builder.function.results = builder.indices(results)?;
    Ok(slots::optimize(builder.function))
}

impl<'m, 't> Builder<'m, 't> {
    pub fn new(
        module: &'m Module<'t>,
        site: SiteId,
        grid_rank: usize,
        pins: Vec<Option<Space>>,
    ) -> Self {
        Builder {
            module,
            function: Function::default(),
            grid_rank,
            core: CoreType::TensorCore,
            mesh: None,
            site,
            allocations: Vec::new(),
            splats: FxHashMap::default(),
            roots: Vec::new(),
            pins,
            takeovers: Vec::new(),
            tiles: FxHashMap::default(),
            references: FxHashMap::default(),
        }
    }
}

impl Builder<'_, '_> {
    pub fn operation(&mut self, op: &Operation) -> Lowered {
        self.site = op.site;
        let is_known = self.subcore_operation(op)?
            || self.elementwise(op)?
            || self.shape_operation(op)?
            || self.memory_operation(op)?
            || self.synchronization(op)?
            || self.packing(op)?
            || self.matrix_unit(op)?
            || self.print(op)?
            || self.control_operation(op)?;
        self.site = op.site;
        if !is_known {
            return Err(self.unsupported(format!("the operation `{}`", op.name)));
        }
        if let Some(name) = stand_ins::name_of(op) {
            self.function.stand_ins.mark(name, op.site);
        }
        let known = known_attributes(op.name);
        match op.attributes.iter().find(|(name, _)| !HINTS.contains(name) && !known.contains(name))
        {
            Some((name, _)) => {
                Err(self.unsupported(format!("the attribute `{name}` of `{}`", op.name)))
            }
            None => Ok(()),
        }
    }

    pub fn unsupported(&self, what: impl Into<String>) -> Error {
        self.module.unsupported(self.site, what)
    }

    pub fn malformed(&self, op: &Operation) -> Error {
        let cause = format!("the operands, results and attributes of `{}` do not agree", op.name);
        self.module.invalid(op.site, cause)
    }

    pub fn require(&self, op: &Operation, well_formed: bool) -> Lowered {
        if well_formed { Ok(()) } else { Err(self.malformed(op)) }
    }

    /// A required attribute, as `read` interprets it.
    pub fn attribute<'o, 't, T>(
        &self,
        op: &'o Operation<'t>,
        name: &str,
        read: impl FnOnce(&'o Attribute<'t>) -> Option<T>,
    ) -> Lowered<T> {
        op.attribute(name).and_then(read).ok_or_else(|| {
            let cause = format!("the attribute `{name}` of `{}` is missing or invalid", op.name);
            self.module.invalid(op.site, cause)
        })
    }

    /// A required attribute that names one of `rank` axes.
    pub fn axis(&self, op: &Operation, name: &str, rank: usize) -> Lowered<usize> {
        self.attribute(op, name, |axis| usize::try_from(axis.integer()?).ok().filter(|&a| a < rank))
    }

    pub fn tile_type(&self, value: Value) -> Lowered<TileType> {
        TileType::of(self.module, value, self.site)
    }

    pub fn tile(&self, value: Value) -> Lowered<Tile> {
        let ty = self.tile_type(value)?;
        let undefined = || self.module.invalid(self.site, "a value is not defined in its function");
        Ok(Tile { slot: *self.tiles.get(&value).ok_or_else(undefined)?, ty })
    }

    pub fn tiles(&self, values: &[Value]) -> Lowered<Vec<Tile>> {
        values.iter().map(|&value| self.tile(value)).collect()
    }

    pub fn operands<const N: usize>(&self, op: &Operation) -> Lowered<[Tile; N]> {
        self.tiles(&op.operands)?.try_into().map_err(|_| self.malformed(op))
    }

    /// A scalar integer.
    pub fn index(&self, value: Value) -> Lowered<Slot> {
        match self.tile(value)? {
            Tile { slot, ty } if ty.shape.is_empty() && !ty.element.is_float() => Ok(slot),
            _ => Err(self.module.invalid(self.site, "a scalar integer was expected")),
        }
    }

    pub fn indices(&self, values: &[Value]) -> Lowered<Vec<Slot>> {
        values.iter().map(|&value| self.index(value)).collect()
    }

    pub fn reference(&self, value: Value) -> Lowered<(Ref, RefType)> {
        let ty = RefType::of(self.module, value, self.site)?;
        let owner = match ty.space {
            Space::SharedVmem => CoreType::VectorSubcore,
            _ => ty.owner.unwrap_or(self.core),
        };
        if (owner == CoreType::TensorCore) != (self.core == CoreType::TensorCore) {
            return Err(self.unsupported("a reference that a TensorCore and a SparseCore share"));
        }
        let what = "a reference that comes out of control flow";
        Ok((*self.references.get(&value).ok_or_else(|| self.unsupported(what))?, ty))
    }

    /// For what a core can do only in its own memory.
    pub fn own_reference(&self, value: Value) -> Lowered<(Ref, RefType)> {
        let (reference, ty) = self.reference(value)?;
        match ty.owner.is_none_or(|it| it == self.core) || ty.space == Space::SharedVmem {
            true => Ok((reference, ty)),
            false => Err(self.unsupported("this use of another kind of subcore's memory")),
        }
    }

    pub fn result(&self, op: &Operation) -> Lowered<Value> {
        match op.results[..] {
            [result] => Ok(result),
            _ => Err(self.malformed(op)),
        }
    }

    pub fn result_type(&self, op: &Operation) -> Lowered<TileType> {
        self.tile_type(self.result(op)?)
    }

    pub fn lanes(&self, slot: Slot) -> usize {
        self.function.lanes[slot.0]
    }

    pub fn bind(&mut self, value: Value, slot: Slot) -> Lowered {
        if self.tile_type(value)?.lanes() != self.lanes(slot) {
            let cause = format!("a value does not fit its type `{}`", self.module.type_of(value));
            return Err(self.module.invalid(self.site, cause));
        }
        self.tiles.insert(value, slot);
        Ok(())
    }

    pub fn bind_reference(&mut self, value: Value, reference: Ref) {
        self.references.insert(value, reference);
    }

    pub fn new_slot(&mut self, lanes: usize) -> Slot {
        self.function.lanes.push(lanes);
        Slot(self.function.lanes.len() - 1)
    }

    pub fn new_reference(&mut self, value: Value) -> Ref {
        let reference = self.unbound_reference();
        self.bind_reference(value, reference);
        reference
    }

    pub fn unbound_reference(&mut self) -> Ref {
        let reference = Ref(self.function.references);
        self.function.references += 1;
        self.roots.push(reference);
        reference
    }

    pub fn splat(&mut self, lane: u32, lanes: usize) -> Slot {
        self.compute(Compute::Splat(lane), &[], lanes)
    }

    pub fn emit(&mut self, op: Op) {
        self.function.code.push(Instruction { op, site: self.site });
    }

    pub fn compute(&mut self, function: Compute, operands: &[Slot], lanes: usize) -> Slot {
        let result = self.new_slot(lanes);
        if let Compute::Splat(lane) = function {
            self.splats.insert(result, lane);
        }
        self.emit(Op::Compute { result, function, operands: operands.to_vec() });
        result
    }

    /// Applies `op`, if there is one.
    pub fn unary(&mut self, op: impl Into<Option<Unary>>, operand: Slot) -> Slot {
        let lanes = self.lanes(operand);
        op.into().map_or(operand, |op| self.compute(Compute::Unary(op), &[operand], lanes))
    }

    pub fn binary(&mut self, op: Binary, lhs: Slot, rhs: Slot) -> Slot {
        self.compute(Compute::Binary(op), &[lhs, rhs], self.lanes(lhs))
    }

    pub fn binary_with(&mut self, op: Binary, lhs: Slot, constant: u32) -> Slot {
        let rhs = self.compute(Compute::Splat(constant), &[], self.lanes(lhs));
        self.binary(op, lhs, rhs)
    }

    /// A required attribute that is a small natural number.
    pub fn natural(&self, op: &Operation, name: &str) -> Lowered<u32> {
        self.attribute(op, name, |value| value.integer()?.try_into().ok())
    }

    /// The sum of two tiles of `element`.
    pub fn add(&mut self, element: Element, lhs: Slot, rhs: Slot) -> Slot {
        let sum = self.binary(element.addition(), lhs, rhs);
        self.unary(element.narrower(), sum)
    }
}
