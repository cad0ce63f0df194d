//! `cp.async` (9.7.9.25.3), `st.async` (9.7.9.12) and `red.async` (9.7.13.7).

use tilesim_isa::gpu::alu::{AluOp, IntOp};
use tilesim_isa::gpu::thread_async::ThreadAsyncOp;
use tilesim_isa::gpu::{Caveat, Op, Space};

use super::operands::vector_of;
use super::{Lowered, Lowering, Modifiers, atomic, invalid, operands_of, unknown_form};
use crate::ptx::Operand;

impl Lowering<'_, '_> {
    pub(super) fn cp_async(&mut self, m: &mut Modifiers, operands: &[Operand]) -> Lowered {
        if !m.take("async") {
            return unknown_form();
        }
        let op = match m.verb() {
            "commit_group" => ThreadAsyncOp::CommitGroup,
            "wait_group" => ThreadAsyncOp::WaitGroup {
                newest_pending: self.small_immediate(&operands_of::<1>(operands)?[0])?,
            },
            "wait_all" => {
                self.emit(Op::ThreadAsync(Box::new(ThreadAsyncOp::CommitGroup)))?;
                ThreadAsyncOp::WaitGroup { newest_pending: 0 }
            }
            "mbarrier" if m.take("arrive") => {
                m.take("b64");
                let mbarrier = self.address(&operands_of::<1>(operands)?[0], m.space())?;
                ThreadAsyncOp::Arrive { mbarrier, counts: m.take("noinc") }
            }
            cache @ ("ca" | "cg") if m.space() == Space::Shared && m.take("global") => {
                self.thread_copy(cache == "cg", m.without_cache_hints(operands))?
            }
            _ => return unknown_form(),
        };
        self.emit(Op::ThreadAsync(Box::new(op)))
    }

    fn thread_copy(&mut self, skips_l1: bool, operands: &[Operand]) -> Lowered<ThreadAsyncOp> {
        let ([dst, src, size] | [dst, src, size, _]) = operands else {
            return invalid("expected two addresses and a size");
        };
        let bytes = match self.small_immediate(size)? {
            bytes @ 16 => bytes,
            bytes @ (4 | 8) if !skips_l1 => bytes,
            _ => return invalid("a copy has 16 bytes, or with `.ca` also 4 or 8"),
        };
        let whole = self.builder.constant(u64::from(bytes), 32);
        let read_bytes = match operands.get(3) {
            Some(ignores_source) if self.is_predicate(ignores_source) => {
                let (ignores, none) = (self.read(ignores_source, 1)?, self.builder.constant(0, 32));
                self.builder.select(ignores, none, whole)
            }
            Some(read_bytes) => self.read(read_bytes, 32)?,
            None => whole,
        };
        let (dst, src) = (self.address(dst, Space::Shared)?, self.address(src, Space::Generic)?);
        Ok(ThreadAsyncOp::Copy { dst, src, bytes, read_bytes: read_bytes.reg })
    }

    pub(super) fn async_store(
        &mut self,
        reduces: bool,
        m: &mut Modifiers,
        operands: &[Operand],
    ) -> Lowered {
        if m.has("release") {
            m.take("mmio");
            self.emit(Op::Caveat(Caveat::UnawaitedWrite))?;
            return match reduces {
                true => self.atomic(false, m, operands),
                false => self.load_or_store(false, m, operands),
            };
        }
        m.allow(&[if reduces { "relaxed" } else { "weak" }, "cluster"]);
        m.require(&[("mbarrier::complete_tx::bytes", ())])?;
        let (space, length, ty) = (m.space(), m.count('v').unwrap_or(1), m.ty()?);
        let update = reduces.then(|| atomic::update(m, ty, length > 1)).transpose()?;
        let bytes = length * ty.bits() as usize / 8;
        let is_reduction = |update| matches!(update, AluOp::Int(op, _) if op != IntOp::Exchange && op != IntOp::CompareAndSwap);
        if ty.number.bits() < 32 || !matches!(bytes, 4 | 8 | 16) || !update.is_none_or(is_reduction)
        {
            return invalid("no asynchronous store has this type or operation");
        }
        let [dst, data, mbarrier] = operands_of(operands)?;
        vector_of(data, length)?;
        let parts = self.read_parts(data, ty)?;
        let src = self.builder.words(&parts).iter().map(|word| word.reg).collect();
        let (dst, mbarrier) = (self.address(dst, space)?, self.address(mbarrier, space)?);
        self.emit(Op::ThreadAsync(Box::new(ThreadAsyncOp::Store { src, dst, mbarrier, update })))
    }
}
