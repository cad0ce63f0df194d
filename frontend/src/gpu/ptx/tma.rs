//! `cp.async.bulk`, `cp.reduce.async.bulk` and their tensor forms (9.7.9.25).

use tilesim_isa::gpu::semantics::{Ordering, Scope, Semantics};
use tilesim_isa::gpu::tma::{
    BulkCopy, Completion, Mode, Part, Reducer, Reduction, Tile, TmaOp, TmaType,
};
use tilesim_isa::gpu::{Op, Space};

use super::arithmetic::counted;
use super::operands::vector_of;
use super::{Lowered, Lowering, Modifiers, invalid, operands_of, unknown_form};
use crate::ptx::Operand;

const NO_SUCH_DIRECTION: &str = "no bulk copy has this direction and completion mechanism";

/// What a copy's modifiers say of its completion.
#[derive(Clone, Copy)]
struct Signal {
    is_counted: bool,
    multicasts: bool,
    paired: bool,
}

impl Signal {
    fn of(m: &mut Modifiers) -> Lowered<Signal> {
        let is_counted =
            m.require(&[("mbarrier::complete_tx::bytes", true), ("bulk_group", false)])?;
        let multicasts =
            is_counted && m.take_any(&["multicast::cluster", "multicast::cluster::16b"]).is_some();
        Ok(Signal { is_counted, multicasts, paired: m.paired() })
    }

    fn operands(self) -> usize {
        usize::from(self.is_counted) + usize::from(self.multicasts)
    }
}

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
            // It fills only the L2 cache, which no program can see.
            m.take_all();
            return Ok(());
        } else if m.take("tensor") {
            let operands = m.without_cache_hints(operands);
            self.tensor_copy(m, reduction, operands)?
        } else {
            TmaOp::Copy(self.linear_copy(m, reduction, operands)?)
        };
        self.emit(Op::Tma(Box::new(op)))
    }

    /// The unit knows a multimem address when it sees one, so only the default scope differs.
    pub(super) fn multimem_copy(&mut self, m: &mut Modifiers, operands: &[Operand]) -> Lowered {
        m.allow(&["cp", "bulk"]);
        if m.has("reduce") && !m.has("relaxed") {
            m.imply("sys");
        }
        self.bulk_copy(m, operands)
    }

    fn linear_copy(
        &mut self,
        m: &mut Modifiers,
        reduction: Option<Reduction>,
        operands: &[Operand],
    ) -> Lowered<BulkCopy> {
        let (to, from, signal) = (m.space(), m.space(), Signal::of(m)?);
        let Semantics { ordering, scope } =
            m.semantics(Semantics::new(Ordering::Weak, Scope::Device));
        // The byte mask follows the cache policy, which elsewhere comes last.
        let (mask, operands) = match operands.split_last() {
            Some((mask, others)) if m.take("cp_mask") => (Some(mask), others),
            _ => (None, operands),
        };
        let (operands, ignores) = (m.without_cache_hints(operands), m.take("ignore_oob"));
        let reducer = reduction.map(|op| reducer(m, op)).transpose()?;
        m.take("b128");
        let own = if ignores { 5 } else { 3 };
        let (operands, rest) = counted(operands, own + signal.operands())?.split_at(own);
        let completion = self.completion(signal, rest)?;
        let part = match (mask, operands) {
            (Some(mask), _) => Part::Masked(self.reg(mask, 16)?),
            (_, [_, _, _, left, right]) => {
                Part::Inner { left: self.reg(left, 32)?, right: self.reg(right, 32)? }
            }
            _ => Part::Whole,
        };
        let is_known = match (to, from, signal.is_counted) {
            (Space::Shared, Space::Generic, true) => reducer.is_none() && mask.is_none(),
            (Space::Shared, Space::Shared, true) => part == Part::Whole && !signal.multicasts,
            (Space::Generic, Space::Shared, false) => {
                !ignores && (reducer.is_none() || mask.is_none())
            }
            _ => false,
        };
        if !is_known {
            return invalid(NO_SUCH_DIRECTION);
        }
        let scope = (reducer.is_some() || ordering != Ordering::Weak).then_some(scope);
        let bytes = self.reg(&operands[2], 32)?;
        let (dst, src) = (self.address(&operands[0], to)?, self.address(&operands[1], from)?);
        Ok(BulkCopy { dst, src, bytes, part, completion, reducer, scope })
    }

    fn tensor_copy(
        &mut self,
        m: &mut Modifiers,
        reduction: Option<Reduction>,
        operands: &[Operand],
    ) -> Lowered<TmaOp> {
        let (to, from, signal) = (m.space(), m.space(), Signal::of(m)?);
        let rank = m.require(&[("1d", 1), ("2d", 2), ("3d", 3), ("4d", 4), ("5d", 5)])?;
        let modes: &[&str] = match (to, rank, reduction) {
            (Space::Shared, 2, _) => &["tile", "tile::gather4"],
            (Space::Shared, 3.., _) => &["tile", "im2col", "im2col::w", "im2col::w::128"],
            (_, 2, None) => &["tile", "tile::scatter4"],
            (_, 3.., _) => &["tile", "im2col_no_offs"],
            _ => &["tile"],
        };
        let mode = m.take_any(modes).unwrap_or("tile");
        let has_offsets = to == Space::Shared && mode.starts_with("im2col");
        let count = 2 + signal.operands() + usize::from(has_offsets);
        let (operands, rest) = counted(operands, count)?.split_at(2);
        let completion = self.completion(signal, rest)?;
        let (dst, src, four_rows) = (&operands[0], &operands[1], mode.starts_with("tile::"));
        match (to, from, completion) {
            (Space::Shared, Space::Generic, Some(completion)) if reduction.is_none() => {
                let mut src = self.tile(src, rank, four_rows)?;
                if has_offsets {
                    src.mode = self.im2col(mode, rank, &rest[1])?;
                }
                Ok(TmaOp::TensorLoad { dst: self.address(dst, to)?, src, completion })
            }
            (Space::Generic, Space::Shared, None) => {
                let mut dst = self.tile(dst, rank, four_rows)?;
                if mode == "im2col_no_offs" {
                    dst.mode = Mode::Im2col(Box::default());
                }
                Ok(TmaOp::TensorStore { dst, src: self.address(src, from)?, reduction })
            }
            _ => invalid(NO_SUCH_DIRECTION),
        }
    }

    /// The mbarrier is the first of the `operands`, and the mask of a multicast the last.
    fn completion(&mut self, signal: Signal, operands: &[Operand]) -> Lowered<Option<Completion>> {
        let Some(mbarrier) = operands.first().filter(|_| signal.is_counted) else {
            return Ok(None);
        };
        let multicast = self.optional_reg(operands.last().filter(|_| signal.multicasts), 16)?;
        let mbarrier = self.address(mbarrier, Space::Shared)?;
        Ok(Some(Completion { mbarrier, multicast, paired: signal.paired }))
    }

    fn im2col(&mut self, mode: &str, rank: usize, info: &Operand) -> Lowered<Mode> {
        let info = vector_of(info, if mode == "im2col" { rank - 2 } else { 2 })?;
        let info: Box<[_]> = info.iter().map(|it| self.reg(it, 16)).collect::<Lowered<_>>()?;
        Ok(match mode {
            "im2col" => Mode::Im2col(info),
            _ => Mode::Wide { halo: info[0], offset: info[1], in_quarters: mode != "im2col::w" },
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
