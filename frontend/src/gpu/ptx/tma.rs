//! `cp.async.bulk` and its tensor form (9.7.9.25).

use tilesim_isa::gpu::tma::{Completion, Tile, TmaOp};
use tilesim_isa::gpu::{Op, Space};

use super::arithmetic::counted;
use super::{Lowered, Lowering, Modifiers, invalid, operands_of, unknown_form};
use crate::ptx::Operand;

impl Lowering<'_, '_> {
    pub(super) fn bulk_copy(&mut self, m: &mut Modifiers, operands: &[Operand]) -> Lowered {
        if (m.verb(), m.verb()) != ("async", "bulk") {
            return unknown_form();
        }
        let op = if m.take("commit_group") {
            TmaOp::CommitGroup
        } else if m.take("wait_group") {
            let newest_pending = self.small_immediate(&operands_of::<1>(operands)?[0])?;
            TmaOp::WaitGroup { newest_pending, reads_only: m.take("read") }
        } else if m.take("prefetch") {
            m.take_all();
            return Ok(());
        } else {
            let without_hint = operands.len().saturating_sub(m.take("L2::cache_hint").into());
            self.copy(m, &operands[..without_hint])?
        };
        self.emit(Op::Tma(Box::new(op)))
    }

    fn copy(&mut self, m: &mut Modifiers, operands: &[Operand]) -> Lowered<TmaOp> {
        let (to, from) = (m.space(), m.space());
        let rank = m
            .take("tensor")
            .then(|| m.require(&[("1d", 1), ("2d", 2), ("3d", 3), ("4d", 4), ("5d", 5)]))
            .transpose()?;
        m.take("tile");
        let signals =
            m.require(&[("mbarrier::complete_tx::bytes", true), ("bulk_group", false)])?;
        let (multicasts, paired) = (signals && m.take("multicast::cluster"), m.paired());
        let own = if rank.is_some() { 2 } else { 3 };
        let (operands, rest) =
            counted(operands, own + usize::from(signals) + usize::from(multicasts))?.split_at(own);
        let completion = match rest.first() {
            Some(mbarrier) => {
                let multicast = self.optional_reg(rest.get(1), 16)?;
                Some(Completion {
                    mbarrier: self.address(mbarrier, Space::Shared)?,
                    multicast,
                    paired,
                })
            }
            None => None,
        };
        let (dst, src) = (&operands[0], &operands[1]);
        Ok(match (rank, to, from, completion) {
            (Some(rank), Space::Shared, Space::Generic, Some(completion)) => TmaOp::TensorLoad {
                dst: self.address(dst, to)?,
                src: self.tile(src, rank)?,
                completion,
            },
            (Some(rank), Space::Generic, Space::Shared, None) => {
                TmaOp::TensorStore { dst: self.tile(dst, rank)?, src: self.address(src, from)? }
            }
            (None, Space::Shared, Space::Generic | Space::Shared, completion @ Some(_))
            | (None, Space::Generic, Space::Shared, completion @ None) => {
                let bytes = self.reg(&operands[2], 32)?;
                TmaOp::Copy {
                    dst: self.address(dst, to)?,
                    src: self.address(src, from)?,
                    bytes,
                    completion,
                }
            }
            _ => return invalid("no bulk copy has this direction and completion mechanism"),
        })
    }

    fn tile(&mut self, operand: &Operand, rank: usize) -> Lowered<Tile> {
        let Operand::Address(parts) = operand else {
            return invalid("expected `[tensorMap, coordinates]`");
        };
        let [tensor_map, coordinates] = operands_of(parts)?;
        let tensor_map = self.address_at(tensor_map, Space::Generic)?;
        Ok(Tile { tensor_map, coordinates: self.read_words(coordinates, rank)? })
    }
}
