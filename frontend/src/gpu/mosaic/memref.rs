//! The `memref` dialect, as arithmetic on descriptors. Nearly all of it folds away.

use tilesim_isa::gpu::address::DYNAMIC_SHARED_START;
use tilesim_isa::gpu::alu::IntOp;
use tilesim_isa::gpu::semantics::Semantics;
use tilesim_isa::gpu::{SharedBuffer, SharedId};

use super::llvm::alignment;
use super::memory::Pointer;
use super::{
    Lowered, Lowering, Scalar, attribute, exactly, invalid, layout, operands, segments, unknown,
    unsupported,
};
use crate::mlir::{Attribute, MemRef, Operation, Type, Value};

use crate::mlir::DYNAMIC;

struct Descriptor {
    base: Scalar,
    /// The offset and the strides are in elements.
    offset: Scalar,
    dimensions: Vec<Dimension>,
}

#[derive(Clone, Copy)]
struct Dimension {
    size: Scalar,
    stride: Scalar,
}

impl<'m, 't> Lowering<'m, 't> {
    pub(super) fn memref(&mut self, name: &str, op: &Operation) -> Lowered<Vec<Scalar>> {
        let source =
            || op.operands.first().copied().map_or_else(|| invalid("the source is missing"), Ok);
        let descriptor = match name {
            "load" => return self.memref_load(op),
            "store" => return self.memref_store(op),
            "alloca" => self.alloca(op)?,
            "view" => self.view(op)?,
            "cast" => self.descriptor(source()?)?,
            "subview" => self.subview(op, self.descriptor(source()?)?)?,
            "reinterpret_cast" => {
                let [offsets, sizes, strides] = self.offsets_sizes_strides(op)?;
                let (base, offset) =
                    (self.descriptor(source()?)?.base, exactly::<1, _>(&offsets, "offset")?[0]);
                Descriptor { base, offset, dimensions: dimensions(&sizes, &strides) }
            }
            "transpose" => transpose(op, self.descriptor(source()?)?)?,
            "expand_shape" => self.expand_shape(op, self.descriptor(source()?)?)?,
            "collapse_shape" => self.collapse_shape(op, self.descriptor(source()?)?)?,
            "extract_aligned_pointer_as_index" => {
                let base = self.descriptor(source()?)?.base;
                return Ok(vec![self.builder.resize(base, 64)]);
            }
            "extract_strided_metadata" => {
                let (leaves, base) = (self.leaves(source()?)?, self.descriptor(source()?)?.base);
                return Ok([&[base, base, self.builder.constant(0, 64)], &leaves[2..]].concat());
            }
            _ => return unknown(op),
        };
        self.flatten(descriptor, self.result_memref(op)?)
    }

    fn memref_type(&self, value: Value) -> Lowered<&'m MemRef<'t>> {
        match self.module.type_of(value) {
            Type::MemRef(memref) => Ok(memref),
            other => invalid(format!("expected a memref, found {other}")),
        }
    }

    fn result_memref(&self, op: &Operation) -> Lowered<&'m MemRef<'t>> {
        self.memref_type(exactly::<1, _>(&op.results, "result")?[0])
    }

    fn descriptor(&self, value: Value) -> Lowered<Descriptor> {
        let (rank, leaves) = (self.memref_type(value)?.shape.len(), self.leaves(value)?);
        let (sizes, strides) = leaves[3..].split_at(rank);
        Ok(Descriptor {
            base: leaves[1],
            offset: leaves[2],
            dimensions: dimensions(sizes, strides),
        })
    }

    /// What the type says wins over what was computed, as it does in MLIR's own lowering.
    fn flatten(&mut self, descriptor: Descriptor, ty: &MemRef) -> Lowered<Vec<Scalar>> {
        let Descriptor { base, offset, dimensions } = descriptor;
        let mut stated = |stated: Option<i64>, computed| {
            stated.map_or(computed, |value| self.builder.constant(value as u64, 64))
        };
        let sizes: Vec<Scalar> = ty
            .shape
            .iter()
            .zip(&dimensions)
            .map(|(size, d)| stated(size.map(|size| size as i64), d.size))
            .collect();
        let (offset, strides) = match &ty.strided {
            Some((strides, own)) => (
                stated(*own, offset),
                strides
                    .iter()
                    .zip(&dimensions)
                    .map(|(&stride, d)| stated(stride, d.stride))
                    .collect(),
            ),
            None => (stated(Some(0), offset), self.dense_strides(&sizes, None)),
        };
        Ok([&[base, base, offset][..], &sizes, &strides].concat())
    }

    /// Row-major strides, of which the last is `innermost` or 1.
    fn dense_strides(&mut self, sizes: &[Scalar], innermost: Option<Scalar>) -> Vec<Scalar> {
        let mut strides =
            vec![innermost.unwrap_or_else(|| self.builder.constant(1, 64)); sizes.len()];
        for at in (1..sizes.len()).rev() {
            strides[at - 1] = self.builder.int(IntOp::Mul, strides[at], sizes[at]);
        }
        strides
    }

    /// A dense memref of static shape at `base`, which [`Self::flatten`] completes from its type.
    fn dense(&mut self, base: Scalar, ty: &MemRef) -> Descriptor {
        let zero = self.builder.constant(0, 64);
        Descriptor {
            base,
            offset: zero,
            dimensions: vec![Dimension { size: zero, stride: zero }; ty.shape.len()],
        }
    }

    fn alloca(&mut self, op: &Operation) -> Lowered<Descriptor> {
        let ty = self.result_memref(op)?;
        let base = if let Some(variable) = self.register_allocas.get_mut(&op.results[0]) {
            let zero = self.builder.constant(0, layout::scalar_bits(&ty.element)?);
            *variable = Some(self.builder.initialized_variable(zero));
            self.builder.constant(0, 64)
        } else {
            self.allocate_on_stack(
                static_element_count(ty)?.saturating_mul(layout::stride_bytes(&ty.element)?),
            )?
        };
        Ok(self.dense(base, ty))
    }

    /// A view of dynamic shared memory declares a buffer, which accesses through it must stay in.
    fn view(&mut self, op: &Operation) -> Lowered<Descriptor> {
        let (&[source, shift], ty) = (operands(op)?, self.result_memref(op)?);
        let (outer, shift) = (self.descriptor(source)?.base, self.scalar(shift)?);
        let shift = self.builder.resize(shift, outer.bits);
        let mut base = self.builder.int(IntOp::Add, outer, shift);
        let bits = static_element_count(ty)?
            .saturating_mul(layout::widths(&ty.element)?.into_iter().map(u64::from).sum());
        let bytes = if *ty.element == Type::Int(1) { bits } else { bits.div_ceil(8) };
        if outer.reg == self.builder.dynamic_shared_memory().reg
            && outer.origin.is_none()
            && let (Some(shift), Ok(bytes)) = (self.builder.known(shift), u32::try_from(bytes))
        {
            let named = self.scratch.iter().find(|scratch| {
                (scratch.memory, scratch.start.into(), scratch.size)
                    == (crate::ScratchMemory::Shared, shift, bytes)
            });
            let describe = || {
                let shape: Vec<String> = ty.shape.iter().flatten().map(u64::to_string).collect();
                format!("the {}[{}] at byte {shift} of shared memory", ty.element, shape.join(", "))
            };
            let name = named.map_or_else(describe, |scratch| scratch.name.clone());
            base.origin = Some(SharedId(self.shared_buffers.len() as u32));
            self.shared_buffers.push(SharedBuffer {
                name,
                start: DYNAMIC_SHARED_START.saturating_add(shift as u32),
                bytes,
                layout: named.and_then(|scratch| scratch.layout.clone()),
            });
        }
        Ok(self.dense(base, ty))
    }

    fn mixed(&mut self, op: &Operation, name: &str, dynamic: &[Value]) -> Lowered<Vec<Scalar>> {
        let mut dynamic = self.scalars(dynamic)?.into_iter();
        let value = |value| match value {
            DYNAMIC => {
                dynamic.next().map_or_else(|| invalid(format!("`{name}` lacks an operand")), Ok)
            }
            _ => Ok(self.builder.constant(value as u64, 64)),
        };
        attribute(op, name, Attribute::integers)?.into_iter().map(value).collect()
    }

    fn offsets_sizes_strides(&mut self, op: &Operation) -> Lowered<[Vec<Scalar>; 3]> {
        let [_, offsets, sizes, strides] = *exactly(&segments(op)?, "operand segments")?;
        Ok([
            self.mixed(op, "static_offsets", offsets)?,
            self.mixed(op, "static_sizes", sizes)?,
            self.mixed(op, "static_strides", strides)?,
        ])
    }

    fn subview(&mut self, op: &Operation, source: Descriptor) -> Lowered<Descriptor> {
        let [offsets, sizes, steps] = self.offsets_sizes_strides(op)?;
        let offset = self.linear_index(&source, &offsets, 64)?;
        let mut wanted = self.result_memref(op)?.shape.iter().peekable();
        let mut droppable = sizes.len().saturating_sub(wanted.len());
        let mut dimensions = Vec::new();
        for ((size, step), outer) in sizes.into_iter().zip(steps).zip(source.dimensions) {
            if droppable > 0
                && self.builder.known(size) == Some(1)
                && wanted.peek() != Some(&&Some(1))
            {
                droppable -= 1;
            } else {
                wanted.next();
                dimensions.push(Dimension {
                    size,
                    stride: self.builder.int(IntOp::Mul, outer.stride, step),
                });
            }
        }
        Ok(Descriptor { offset, dimensions, ..source })
    }

    fn expand_shape(&mut self, op: &Operation, source: Descriptor) -> Lowered<Descriptor> {
        let sizes = self.mixed(op, "static_output_shape", &op.operands[1..])?;
        let mut strides = Vec::new();
        for (group, outer) in groups(op, &sizes)?.iter().zip(&source.dimensions) {
            strides.extend(self.dense_strides(group, Some(outer.stride)));
        }
        strides.resize(sizes.len(), self.builder.constant(1, 64));
        Ok(Descriptor { dimensions: dimensions(&sizes, &strides), ..source })
    }

    fn collapse_shape(&mut self, op: &Operation, source: Descriptor) -> Lowered<Descriptor> {
        let one = self.builder.constant(1, 64);
        let mut merge = |merged: Dimension, next: &Dimension| Dimension {
            size: self.builder.int(IntOp::Mul, merged.size, next.size),
            stride: if self.builder.known(next.size) == Some(1) {
                merged.stride
            } else {
                next.stride
            },
        };
        let groups = groups(op, &source.dimensions)?;
        let dimensions = groups
            .iter()
            .map(|group| group.iter().fold(Dimension { size: one, stride: one }, &mut merge))
            .collect();
        Ok(Descriptor { dimensions, ..source })
    }

    /// The offset of an element, computed in `bits` bits.
    fn linear_index(
        &mut self,
        descriptor: &Descriptor,
        indices: &[Scalar],
        bits: u32,
    ) -> Lowered<Scalar> {
        if indices.len() != descriptor.dimensions.len() {
            return invalid("the indices do not fit the memref's rank");
        }
        let mut sum = self.builder.resize(descriptor.offset, bits);
        for (&index, dimension) in indices.iter().zip(&descriptor.dimensions) {
            let (index, stride) =
                (self.builder.resize(index, bits), self.builder.resize(dimension.stride, bits));
            let term = self.builder.int(IntOp::Mul, index, stride);
            sum = self.builder.int(IntOp::Add, sum, term);
        }
        Ok(sum)
    }

    fn element_address(&mut self, memref: Value, indices: &[Scalar]) -> Lowered<Pointer> {
        let (ty, descriptor) = (self.memref_type(memref)?, self.descriptor(memref)?);
        let index = self.linear_index(&descriptor, indices, descriptor.base.bits)?;
        let offset = self.builder.int_with(IntOp::Mul, index, layout::stride_bytes(&ty.element)?);
        Ok(Pointer {
            space: layout::memref_space(ty)?,
            address: self.builder.int(IntOp::Add, descriptor.base, offset),
        })
    }

    pub(super) fn first_element(&mut self, memref: Value) -> Lowered<Scalar> {
        let zeros = self.zeros(&vec![64; self.memref_type(memref)?.shape.len()]);
        Ok(self.element_address(memref, &zeros)?.address)
    }

    /// `memref.load` or `vector.load`.
    pub(super) fn memref_load(&mut self, op: &Operation) -> Lowered<Vec<Scalar>> {
        let [memref, ref indices @ ..] = op.operands[..] else {
            return invalid("the memref is missing");
        };
        if let Some(&Some(variable)) = self.register_allocas.get(&memref) {
            return Ok(vec![self.builder.snapshot(variable)]);
        }
        let (pointer, ty) = (
            self.element_address(memref, &self.scalars(indices)?)?,
            contiguous(self.result_type(op)?)?,
        );
        self.load(pointer, ty, alignment(op, ty.scalar())?, Semantics::WEAK)
    }

    /// `memref.store` or `vector.store`.
    pub(super) fn memref_store(&mut self, op: &Operation) -> Lowered<Vec<Scalar>> {
        let [value, memref, ref indices @ ..] = op.operands[..] else {
            return invalid("the memref is missing");
        };
        if let Some(&Some(variable)) = self.register_allocas.get(&memref) {
            self.builder.assign(None, variable, self.scalar(value)?);
            return Ok(Vec::new());
        }
        let (pointer, ty) = (
            self.element_address(memref, &self.scalars(indices)?)?,
            contiguous(self.module.type_of(value))?,
        );
        self.store(pointer, value, alignment(op, ty.scalar())?, Semantics::WEAK)
    }
}

fn contiguous<'m, 't>(ty: &'m Type<'t>) -> Lowered<&'m Type<'t>> {
    match ty {
        Type::Vector(shape, _) if shape.len() > 1 => {
            unsupported(format!("a thread's access to a {ty}"))
        }
        _ => Ok(ty),
    }
}

fn dimensions(sizes: &[Scalar], strides: &[Scalar]) -> Vec<Dimension> {
    sizes.iter().zip(strides).map(|(&size, &stride)| Dimension { size, stride }).collect()
}

fn static_element_count(ty: &MemRef) -> Lowered<u64> {
    let shape: Option<Vec<u64>> = ty.shape.iter().copied().collect();
    shape.map_or_else(
        || unsupported("buffers of dynamic size"),
        |shape| Ok(layout::element_count(&shape)),
    )
}

/// `items` in the groups of a reshape.
fn groups<T: Copy>(op: &Operation, items: &[T]) -> Lowered<Vec<Vec<T>>> {
    let group = |group: &Attribute| {
        group.integers()?.into_iter().map(|at| items.get(at as usize).copied()).collect()
    };
    attribute(op, "reassociation", |groups| groups.list()?.iter().map(group).collect())
}

fn transpose(op: &Operation, source: Descriptor) -> Lowered<Descriptor> {
    let dimensions = attribute(op, "permutation", |map| {
        let Attribute::Dialect { body, .. } = map else { return None };
        let results =
            body.split_once("->")?.1.split(['(', ')', ',', ' ']).filter(|name| !name.is_empty());
        results
            .map(|name| {
                source.dimensions.get(name.strip_prefix('d')?.parse::<usize>().ok()?).copied()
            })
            .collect()
    })?;
    Ok(Descriptor { dimensions, ..source })
}
