//! Tensor maps that a kernel builds (9.7.9.26 and 9.7.13.16). They become plain loads and stores.

use tilesim_isa::gpu::alu::IntOp;
use tilesim_isa::gpu::barrier::Fence;
use tilesim_isa::gpu::memory::Transfer;
use tilesim_isa::gpu::semantics::Semantics;
use tilesim_isa::gpu::tma::{Field, MAX_RANK, TensorMap, TmaType};
use tilesim_isa::gpu::warp::WarpOp;
use tilesim_isa::gpu::{Address, Op, Space};
use tilesim_isa::number::low_mask;

use super::operands::inside_brackets;
use super::{Lowered, Lowering, Modifiers, Scalar, invalid, operands_of, unknown_form};
use crate::ptx::Operand;

/// In the order of `.elemtype`, which is not the driver's.
const TYPES: [TmaType; 16] = {
    use TmaType::*;
    [
        U8, U16, U32, S32, U64, S64, F16, F32, F32Ftz, F64, Bf16, Tf32, Tf32Ftz, Packed4, Padded4,
        Padded6,
    ]
};

impl Lowering<'_, '_> {
    pub(super) fn tensor_map(&mut self, m: &mut Modifiers, operands: &[Operand]) -> Lowered {
        match m.verb() {
            "replace" if m.take("tile") => self.replace_field(m, operands),
            "cp_fenceproxy" => self.publish_map(m, operands),
            _ => unknown_form(),
        }
    }

    fn displaced(&mut self, map: &Operand, space: Space, offset: Scalar) -> Lowered<Address> {
        let space = self.space_of(inside_brackets(map)?, space);
        let start =
            self.read(inside_brackets(map)?, if space == Space::Generic { 64 } else { 32 })?;
        let Scalar { reg, origin, .. } = self.builder.int(IntOp::Add, start, offset);
        Ok(Address::new(space, reg, origin))
    }

    fn replace_field(&mut self, m: &mut Modifiers, operands: &[Operand]) -> Lowered {
        let (name, space) = (m.verb(), m.space());
        m.allow(&["b1024", "b32", "b64"]);
        let ([map, value] | [map, _, value]) = operands else {
            return invalid("expected 2 or 3 operands");
        };
        let dimension: usize =
            if operands.len() == 3 { self.small_immediate(&operands[1])? } else { 0 };
        if dimension >= MAX_RANK {
            return invalid(format!("a tensor map has no dimension {dimension}"));
        }
        let mut new = self.read(
            value,
            if matches!(name, "global_address" | "global_stride") { 64 } else { 32 },
        )?;
        let field = match name {
            "global_address" => {
                let magic = self.builder.constant(TensorMap::MAGIC, 64);
                self.store_field(map, space, (0, 8), magic)?;
                self.builder.mapped_addresses.push(new.reg);
                Field::Address
            }
            "rank" => {
                new = self.builder.int_with(IntOp::Add, new, 1);
                Field::Rank
            }
            "elemtype" => {
                let Some(&dtype) = TYPES.get(self.small_immediate::<usize>(value)?) else {
                    return invalid("a tensor map's element types are 0 to 15");
                };
                new = self.builder.constant(dtype as u64, 32);
                Field::Type
            }
            "swizzle_atomicity" => Field::Atomicity,
            "global_stride" if dimension + 1 == MAX_RANK => return Ok(()),
            "global_stride" => Field::Stride(dimension + 1),
            "global_dim" => Field::Size(dimension),
            "box_dim" => Field::BoxSize(dimension),
            "element_stride" => Field::ElementStride(dimension),
            "interleave_layout" => Field::Interleave,
            "swizzle_mode" => Field::Swizzle,
            "fill_mode" => Field::Fill,
            _ => return unknown_form(),
        };
        self.store_field(map, space, field.place(), new)
    }

    /// A value that is too large for its field stays one that the map's check refuses.
    fn store_field(
        &mut self,
        map: &Operand,
        space: Space,
        (offset, bytes): (usize, u8),
        value: Scalar,
    ) -> Lowered {
        let (offset, value) =
            (self.builder.constant(offset as u64, 32), self.builder.resize(value, 64));
        let value =
            self.builder.int_with(IntOp::MinUnsigned, value, low_mask(8 * u32::from(bytes)));
        let (address, value) =
            (self.displaced(map, space, offset)?, self.builder.resize(value, 8 * u32::from(bytes)));
        let transfer = Transfer::weak(bytes, 1);
        self.builder.store(self.guard, address, transfer, &[value]);
        Ok(())
    }

    /// The warp copies the map, a word to a lane, and releases it.
    fn publish_map(&mut self, m: &mut Modifiers, operands: &[Operand]) -> Lowered {
        m.semantics(Semantics::WEAK);
        m.allow(&["global", "shared::cta", "tensormap::generic", "sync", "aligned"]);
        let [target, source, size] = operands_of(operands)?;
        if self.immediate(size)? != TensorMap::BYTES as i64 {
            return invalid(format!("a tensor map has {} bytes", TensorMap::BYTES));
        }
        let lane = self.read(&Operand::Name("%laneid".into()), 32)?;
        let offset = self.builder.int_with(IntOp::Mul, lane, 4);
        let (from, to) = (
            self.displaced(source, Space::Shared, offset)?,
            self.displaced(target, Space::Generic, offset)?,
        );
        let meeting = Op::Warp(WarpOp::Sync { members: self.builder.constant(u64::MAX, 32).reg });
        let transfer = Transfer::weak(4, 4);
        self.emit(meeting.clone())?;
        let word = self.builder.load(self.guard, from, transfer);
        self.builder.store(self.guard, to, transfer, &word);
        self.emit(meeting)?;
        self.emit(Op::Fence(Fence::TensorMapRelease))
    }
}
