//! `redux.sync`, `match.sync` and `movmatrix`.

use tilesim_isa::gpu::alu::{AluOp, Comparison, FloatOp, IntOp, Number};
use tilesim_isa::gpu::warp::{ShuffleMode, WarpOp};
use tilesim_isa::gpu::{Op, Reg};
use tilesim_isa::number::Float;

use super::operands::pair;
use super::{Lowered, Lowering, Modifiers, Scalar, operands_of, unknown_form};
use crate::ptx::Operand;

impl Lowering<'_, '_> {
    fn exchange(&mut self, op: impl FnOnce(Reg) -> WarpOp) -> Lowered<Scalar> {
        let result = self.builder.fresh(32);
        self.emit_meeting(false, Op::Warp(op(result.reg)))?;
        Ok(result)
    }

    pub(super) fn redux(&mut self, m: &mut Modifiers, operands: &[Operand]) -> Lowered {
        m.take("sync");
        let (name, ty) = (m.verb(), m.ty()?);
        let [dst, value, members] = operands_of(operands)?;
        let (mut value, members) = (self.read_typed(value, ty)?, self.reg(members, 32)?);
        let int = |op| AluOp::Int(op, 32);
        let op = match (name, ty.number) {
            _ if ty.bits() != 32 || ty.count != 1 => return unknown_form(),
            ("min" | "max", Number::Float(_)) => {
                if m.take("abs") {
                    value = self.builder.float(FloatOp::Abs, Float::F32, &[value]);
                }
                let keeps_nan = m.take("NaN");
                let op = match name {
                    "min" => FloatOp::Min { keeps_nan },
                    _ => FloatOp::Max { keeps_nan },
                };
                AluOp::Float(op, Float::F32)
            }
            (_, Number::Float(_)) => return unknown_form(),
            ("min", Number::Signed(_)) => int(IntOp::MinSigned),
            ("max", Number::Signed(_)) => int(IntOp::MaxSigned),
            ("min", _) => int(IntOp::MinUnsigned),
            ("max", _) => int(IntOp::MaxUnsigned),
            ("add", _) => int(IntOp::Add),
            ("and", _) => int(IntOp::And),
            ("or", _) => int(IntOp::Or),
            ("xor", _) => int(IntOp::Xor),
            _ => return unknown_form(),
        };
        let result = self.exchange(|dst| WarpOp::Reduce { op, dst, value: value.reg, members })?;
        self.write(dst, result)
    }

    pub(super) fn match_lanes(&mut self, m: &mut Modifiers, operands: &[Operand]) -> Lowered {
        m.take("sync");
        let bits = m.choose(&[("b32", 32), ("b64", 64)]).unwrap_or(64);
        let [results, value, members] = operands_of(operands)?;
        if m.require(&[("any", true), ("all", false)])? {
            let (value, members) = (self.reg(value, bits)?, self.reg(members, 32)?);
            let equals = self.exchange(|dst| WarpOp::Match { dst, value, members })?;
            return self.write(results, equals);
        }
        let (equals, agree) = self.match_all(value, bits, members)?;
        let none = self.builder.constant(0, 32);
        let mask = self.builder.select(agree, equals, none);
        self.write(pair(results).0, mask)?;
        self.write(pair(results).1, agree)
    }

    /// The members that have the lane's own value, and whether those are all that are there.
    pub(super) fn match_all(
        &mut self,
        value: &Operand,
        bits: u32,
        members: &Operand,
    ) -> Lowered<(Scalar, Scalar)> {
        let (value, members) = (self.reg(value, bits)?, self.reg(members, 32)?);
        let predicate = self.builder.constant(1, 1).reg;
        let equals = self.exchange(|dst| WarpOp::Match { dst, value, members })?;
        let present = self.exchange(|dst| WarpOp::Ballot { dst, predicate, members })?;
        Ok((equals, self.builder.compare(Comparison::Equal, equals, present)))
    }

    /// Lane `4 * r + c` holds columns `2 * c` and `2 * c + 1` of row `r`, so each half of its
    /// result comes from another lane.
    pub(super) fn movmatrix(&mut self, m: &mut Modifiers, operands: &[Operand]) -> Lowered {
        m.allow(&["sync", "aligned", "m8n8", "trans", "b16"]);
        let [dst, value] = operands_of(operands)?;
        let (value, own) =
            (self.read(value, 32)?, self.read(&Operand::Name("%laneid".into()), 32)?);
        let [column_pair, is_odd_row, row_pair] =
            [(0, 2), (2, 1), (3, 2)].map(|(offset, bits)| self.builder.extract(own, offset, bits));
        let mut halves = Vec::new();
        for half in 0..2 {
            let half = self.builder.constant(half, 1);
            let lane = self.builder.regroup(&[row_pair, half, column_pair], [32])[0];
            let word = self.word_of_lane(value, lane)?;
            let [low, high] = [0, 16].map(|offset| self.builder.extract(word, offset, 16));
            halves.push(self.builder.select(is_odd_row, high, low));
        }
        let result = self.builder.concat(halves[0], halves[1]);
        self.write(dst, result)
    }

    /// A shuffle of the whole warp.
    pub(super) fn word_of_lane(&mut self, value: Scalar, lane: Scalar) -> Lowered<Scalar> {
        let [bounds, members] = [31, u64::MAX].map(|word| self.builder.constant(word, 32).reg);
        let (mode, in_range) = (ShuffleMode::Index, self.builder.fresh(1).reg);
        let (value, lane) = (value.reg, lane.reg);
        self.exchange(|dst| WarpOp::Shuffle { mode, dst, in_range, value, lane, bounds, members })
    }
}
