//! The `llvm` dialect's aggregates, pointers and memory operations.

use std::ops::Range;

use tilesim_isa::gpu::Space;
use tilesim_isa::gpu::alu::IntOp;
use tilesim_isa::gpu::semantics::{Ordering, Scope, Semantics};

use super::memory::Pointer;
use super::{Lowered, Lowering, Scalar, attribute, flag, invalid, layout, operands, unsupported};
use crate::mlir::{Attribute, Operation, Type, Value};

/// In `rawConstantIndices`, this stands for the next operand.
const DYNAMIC_INDEX: i64 = i32::MIN as i64;

impl<'m, 't> Lowering<'m, 't> {
    pub(super) fn llvm(&mut self, name: &str, op: &Operation) -> Lowered<Vec<Scalar>> {
        Ok(match name {
            "inline_asm" => self.inline_asm(op)?,
            "call" => self.nvshmem_call(op)?,
            "call_intrinsic" => self.intrinsic(op)?,
            "intr.assume" => Vec::new(),
            "mlir.undef" | "mlir.poison" | "mlir.zero" => self.zeros(&self.result_widths(op)?),
            "bitcast" => self.bitcast(op)?,
            "extractvalue" => {
                let &[aggregate] = operands(op)?;
                self.leaves(aggregate)?[self.field(op, aggregate)?].to_vec()
            }
            "insertvalue" => {
                let &[aggregate, value] = operands(op)?;
                let mut leaves = self.leaves(aggregate)?.to_vec();
                leaves.splice(self.field(op, aggregate)?, self.leaves(value)?.iter().copied());
                leaves
            }
            "extractelement" => {
                let &[vector, index] = operands(op)?;
                vec![self.element_at(&self.leaves(vector)?, self.scalar(index)?)?]
            }
            "insertelement" => {
                let &[vector, value, index] = operands(op)?;
                self.with_element_at(
                    &self.leaves(vector)?,
                    self.scalar(index)?,
                    self.scalar(value)?,
                )
            }
            "addrspacecast" => {
                let Pointer { space, address } = self.pointer(operands::<1>(op)?[0])?;
                vec![self.builder.change_space(address, space, space_of(self.result_type(op)?)?)]
            }
            "getelementptr" => vec![self.element_pointer(op)?],
            "alloca" => {
                let Some(count) = self.builder.known(self.scalar(operands::<1>(op)?[0])?) else {
                    return unsupported("a stack allocation of dynamic size");
                };
                vec![self.allocate_on_stack(
                    count.saturating_mul(layout::stride_bytes(element_type(op)?)?),
                )?]
            }
            "load" => {
                let (pointer, ty) = (self.pointer(operands::<1>(op)?[0])?, self.result_type(op)?);
                self.load(pointer, ty, alignment(op, ty)?, semantics(op))?
            }
            "store" => {
                let &[value, pointer] = operands(op)?;
                let alignment = alignment(op, self.module.type_of(value))?;
                self.store(self.pointer(pointer)?, value, alignment, semantics(op))?
            }
            _ => self.arith(op)?,
        })
    }

    pub(super) fn bitcast(&mut self, op: &Operation) -> Lowered<Vec<Scalar>> {
        let (leaves, widths) = (self.leaves(operands::<1>(op)?[0])?, self.result_widths(op)?);
        Ok(self.builder.regroup(&leaves, widths))
    }

    pub(super) fn pointer(&self, value: Value) -> Lowered<Pointer> {
        Ok(Pointer { space: space_of(self.module.type_of(value))?, address: self.scalar(value)? })
    }

    /// The leaves of the field at `op`'s position.
    fn field(&self, op: &Operation, aggregate: Value) -> Lowered<Range<usize>> {
        let (mut ty, mut start) = (self.module.type_of(aggregate), 0);
        for index in attribute(op, "position", Attribute::integers)? {
            let index = index as usize;
            ty = match ty {
                Type::Struct(fields) if index < fields.len() => {
                    for field in &fields[..index] {
                        start += layout::widths(field)?.len();
                    }
                    &fields[index]
                }
                Type::Array(length, element) if (index as u64) < *length => {
                    start += index * layout::widths(element)?.len();
                    element
                }
                _ => return invalid("the position is outside the aggregate"),
            };
        }
        Ok(start..start + layout::widths(ty)?.len())
    }

    fn element_pointer(&mut self, op: &Operation) -> Lowered<Scalar> {
        let leaves = self.scalars(&op.operands)?;
        let Some((&(mut address), dynamic)) = leaves.split_first() else {
            return invalid("the base is missing");
        };
        let (mut dynamic, mut ty) = (dynamic.iter(), Some(element_type(op)?));
        for raw in attribute(op, "rawConstantIndices", Attribute::integers)? {
            let index = if raw == DYNAMIC_INDEX {
                dynamic.next().copied()
            } else {
                Some(self.builder.constant(raw as u64, 64))
            };
            let (Some(index), Some(element)) = (index, ty) else {
                return unsupported("this form of `llvm.getelementptr`");
            };
            let index = self.builder.resize_signed(index, address.bits);
            let offset = self.builder.int_with(IntOp::Mul, index, layout::stride_bytes(element)?);
            address = self.builder.int(IntOp::Add, address, offset);
            ty = if let Type::Array(_, inner) = element { Some(inner) } else { None };
        }
        Ok(address)
    }
}

fn space_of(ty: &Type) -> Lowered<Space> {
    match ty {
        Type::Pointer(space) => layout::pointer_space(*space),
        other => invalid(format!("expected a pointer, found {other}")),
    }
}

fn element_type<'m, 't>(op: &'m Operation<'t>) -> Lowered<&'m Type<'t>> {
    attribute(
        op,
        "elem_type",
        |attribute| if let Attribute::Type(ty) = attribute { Some(ty) } else { None },
    )
}

/// What the access promises, or else the alignment of `natural`.
pub(super) fn alignment(op: &Operation, natural: &Type) -> Lowered<u64> {
    match (op.attribute("alignment").and_then(Attribute::integer), natural) {
        (Some(bytes @ 1..), _) => Ok(bytes as u64),
        (_, Type::Array(_, element)) => alignment(op, element),
        _ => layout::stride_bytes(natural),
    }
}

/// LLVM's scope is the system's, unless a `syncscope` names another.
fn semantics(op: &Operation) -> Semantics {
    let ordering = match op.attribute("ordering").and_then(Attribute::integer) {
        Some(0) | None if flag(op, "volatile_") => Ordering::Volatile,
        Some(0) | None => Ordering::Weak,
        Some(4) => Ordering::Acquire,
        Some(5) => Ordering::Release,
        Some(6..) => Ordering::AcquireRelease,
        _ => Ordering::Relaxed,
    };
    let scope = match op.attribute("syncscope").and_then(Attribute::string).as_deref() {
        Some("block") => Scope::Block,
        Some("cluster") => Scope::Cluster,
        Some("device") => Scope::Device,
        _ => Scope::System,
    };
    Semantics::new(ordering, scope)
}
