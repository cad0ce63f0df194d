//! `cp.async.bulk`, `cp.reduce.async.bulk` and their tensor forms (9.7.9.25).

use tilesim_isa::gpu::tma::{Completion, Mode, Reducer, Reduction, Tile, TmaOp, TmaType};
use tilesim_isa::gpu::{Op, Space};

use super::arithmetic::counted;
use super::operands::vector_of;
use super::{Lowered, Lowering, Modifiers, invalid, operands_of, unknown_form};
use crate::ptx::Operand;

impl Lowering<'_, '_> {
    pub(super) fn bulk_copy(&mut self, m: &mut Modifiers, operands: &[Operand]) -> Lowered {
        let reduction = m.take("reduce").then(|| m.require(&Reduction::NAMED)).transpose()?;
        if !m.take("async") {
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
            let operands = m.without_cache_hints(operands);
            self.copy(m, reduction, operands)?
        };
        self.emit(Op::Tma(Box::new(op)))
    }

    fn copy(
        &mut self,
        m: &mut Modifiers,
        reduction: Option<Reduction>,
        operands: &[Operand],
    ) -> Lowered<TmaOp> {
        let (to, from) = (m.space(), m.space());
        let rank = m
            .take("tensor")
            .then(|| m.require(&[("1d", 1), ("2d", 2), ("3d", 3), ("4d", 4), ("5d", 5)]))
            .transpose()?;
        let im2col = rank.is_some_and(|rank| rank >= 3) && m.take("im2col");
        let row_mode = if to == Space::Shared { "tile::gather4" } else { "tile::scatter4" };
        let four_rows = rank == Some(2) && reduction.is_none() && m.take(row_mode);
        if !im2col && !four_rows {
            m.take("tile");
        }
        let signals =
            m.require(&[("mbarrier::complete_tx::bytes", true), ("bulk_group", false)])?;
        let (multicasts, paired) = (signals && m.take("multicast::cluster"), m.paired());
        let own = if rank.is_some() { 2 } else { 3 };
        let optional =
            [signals, im2col, multicasts].into_iter().filter(|&is_there| is_there).count();
        let (operands, rest) = counted(operands, own + optional)?.split_at(own);
        let completion = match rest.first() {
            Some(mbarrier) => {
                let multicast = self.optional_reg(rest.last().filter(|_| multicasts), 16)?;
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
            (Some(rank), Space::Shared, Space::Generic, Some(completion))
                if reduction.is_none() =>
            {
                let mut src = self.tile(src, rank, four_rows)?;
                if im2col {
                    let offsets = vector_of(&rest[1], rank - 2)?.iter().map(|at| self.reg(at, 16));
                    src.mode = Mode::Im2col(offsets.collect::<Lowered<_>>()?);
                }
                TmaOp::TensorLoad { dst: self.address(dst, to)?, src, completion }
            }
            (Some(rank), Space::Generic, Space::Shared, None) if !im2col => TmaOp::TensorStore {
                dst: self.tile(dst, rank, four_rows)?,
                src: self.address(src, from)?,
                reduction,
            },
            (None, Space::Shared, Space::Generic | Space::Shared, completion @ Some(_))
            | (None, Space::Generic, Space::Shared, completion @ None) => {
                let bytes = self.reg(&operands[2], 32)?;
                let (dst, src) = (self.address(dst, to)?, self.address(src, from)?);
                match reduction {
                    None => TmaOp::Copy { dst, src, bytes, completion },
                    Some(_) if from != Space::Shared || multicasts => return unknown_form(),
                    Some(op) => {
                        TmaOp::Reduce { dst, src, bytes, completion, reducer: reducer(m, op)? }
                    }
                }
            }
            _ => return invalid("no bulk copy has this direction and completion mechanism"),
        })
    }

    fn tile(&mut self, operand: &Operand, rank: usize, four_rows: bool) -> Lowered<Tile> {
        let Operand::Address(parts) = operand else {
            return invalid("expected `[tensorMap, coordinates]`");
        };
        let [tensor_map, coordinates] = operands_of(parts)?;
        let tensor_map = self.address_at(tensor_map, Space::Generic)?;
        let words = self.read_words(coordinates, rank + 3 * usize::from(four_rows))?;
        let mode = words[rank..].try_into().map_or(Mode::Tiled, Mode::FourRows);
        Ok(Tile { tensor_map, coordinates: words[..rank].into(), mode })
    }
}

fn reducer(m: &mut Modifiers, op: Reduction) -> Lowered<Reducer> {
    m.take("noftz");
    let dtype = m.require(&[
        ("b32", TmaType::U32),
        ("u32", TmaType::U32),
        ("s32", TmaType::S32),
        ("b64", TmaType::U64),
        ("u64", TmaType::U64),
        ("s64", TmaType::S64),
        ("f16", TmaType::F16),
        ("bf16", TmaType::Bf16),
        // Subnormals are kept, with or without `.noftz` (9.7.10.28.4.2 of PTX 9.4).
        ("f32", TmaType::F32),
        ("f64", TmaType::F64),
    ])?;
    op.on(dtype).map_or_else(|| invalid("no bulk reduction has this operation and type"), Ok)
}
