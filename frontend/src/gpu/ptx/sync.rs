//! Warp exchanges, barriers and fences (9.7.9.6 and 9.7.13).

use tilesim_isa::gpu::alu::Comparison;
use tilesim_isa::gpu::barrier::{BarrierOp, Count, Fence};
use tilesim_isa::gpu::semantics::{Ordering, Scope, Semantics};
use tilesim_isa::gpu::warp::{ShuffleMode, WarpOp};
use tilesim_isa::gpu::{Caveat, Op, Reg, Space};

use super::operands::pair;
use super::{Lowered, Lowering, Modifiers, Scalar, invalid, operands_of, unknown_form};
use crate::ptx::Operand;

impl Lowering<'_, '_> {
    pub(super) fn shuffle(&mut self, m: &mut Modifiers, operands: &[Operand]) -> Lowered {
        m.allow(&["sync", "b32"]);
        let mode = m.require(&[
            ("up", ShuffleMode::Up),
            ("down", ShuffleMode::Down),
            ("bfly", ShuffleMode::Butterfly),
            ("idx", ShuffleMode::Index),
        ])?;
        let [results, value, lane, bounds, members] = operands_of(operands)?;
        let (value, lane) = (self.reg(value, 32)?, self.reg(lane, 32)?);
        let (bounds, members) = (self.reg(bounds, 32)?, self.reg(members, 32)?);
        self.produce_pair(results, |dst, in_range| WarpOp::Shuffle {
            mode,
            dst: dst.reg,
            in_range: in_range.reg,
            value,
            lane,
            bounds,
            members,
        })
    }

    pub(super) fn elect(&mut self, m: &mut Modifiers, operands: &[Operand]) -> Lowered {
        m.take("sync");
        let [results, members] = operands_of(operands)?;
        let members = self.reg(members, 32)?;
        self.produce_pair(results, |leader, is_leader| WarpOp::Elect {
            leader: leader.reg,
            is_leader: is_leader.reg,
            members,
        })
    }

    fn produce_pair(
        &mut self,
        results: &Operand,
        op: impl FnOnce(Scalar, Scalar) -> WarpOp,
    ) -> Lowered {
        let (word, predicate) = (self.builder.fresh(32), self.builder.fresh(1));
        self.emit_meeting(false, Op::Warp(op(word, predicate)))?;
        self.write(pair(results).0, word)?;
        self.write(pair(results).1, predicate)
    }

    pub(super) fn vote(&mut self, m: &mut Modifiers, operands: &[Operand]) -> Lowered {
        m.allow(&["sync", "b32", "pred"]);
        let Some(mode) = m.take_any(&["ballot", "any", "all", "uni"]) else {
            return unknown_form();
        };
        let [dst, predicate, members] = operands_of(operands)?;
        if mode == "uni" {
            let (_, agree) = self.match_all(predicate, 1, members)?;
            return self.write(dst, agree);
        }
        let members = self.reg(members, 32)?;
        self.poll(dst, predicate, mode, false, |result, predicate| {
            Op::Warp(WarpOp::Ballot { dst: result.reg, predicate: predicate.reg, members })
        })
    }

    /// Asks threads for `predicate` with an instruction whose result is zero if none has it.
    fn poll(
        &mut self,
        dst: &Operand,
        predicate: &Operand,
        mode: &str,
        aligned: bool,
        op: impl FnOnce(Scalar, Scalar) -> Op,
    ) -> Lowered {
        let (predicate, answers) = (self.read(predicate, 1)?, self.builder.fresh(32));
        let unanimous = matches!(mode, "all" | "and");
        let asked = if unanimous { self.builder.not(predicate) } else { predicate };
        self.emit_meeting(aligned, op(answers, asked))?;
        let result = match mode {
            "ballot" | "popc" => answers,
            _ if unanimous => self.builder.compare_with(Comparison::Equal, answers, 0),
            _ => self.builder.compare_with(Comparison::NotEqual, answers, 0),
        };
        self.write(dst, result)
    }

    /// Lanes that skip an exchange or an unaligned barrier may meet the others at one of their own, so
    /// they branch.
    pub(super) fn emit_meeting(&mut self, aligned: bool, op: Op) -> Lowered {
        let Some(guard) = self.guard.filter(|_| !aligned && self.linkage.is_some()) else {
            return self.emit(op);
        };
        let end = self.builder.label();
        self.builder.branch_unless(guard, end);
        self.builder.emit_if(None, op);
        self.builder.bind(end);
        Ok(())
    }

    pub(super) fn barrier(
        &mut self,
        is_bar: bool,
        m: &mut Modifiers,
        operands: &[Operand],
    ) -> Lowered {
        m.take("cta");
        let aligned = m.take("aligned") || is_bar;
        match m.verb() {
            "warp" if is_bar && m.take("sync") => {
                let members = self.reg(&operands_of::<1>(operands)?[0], 32)?;
                self.emit_meeting(false, Op::Warp(WarpOp::Sync { members }))
            }
            "cluster" if !is_bar => {
                let relaxed = m.semantics(Semantics::WEAK).ordering == Ordering::Relaxed;
                let arrive = BarrierOp::ClusterArrive { relaxed };
                let waits = m.require(&[("arrive", false), ("wait", true)])?;
                self.emit_meeting(
                    aligned,
                    Op::Barrier(if waits { BarrierOp::ClusterWait } else { arrive }),
                )
            }
            verb @ ("sync" | "arrive") => {
                let (id, threads) = self.named_barrier(operands)?;
                self.emit_meeting(
                    aligned,
                    Op::Barrier(BarrierOp::Named {
                        id,
                        threads,
                        waits: verb == "sync",
                        count: None,
                        aligned,
                    }),
                )
            }
            "red" => {
                m.allow(&["u32", "pred"]);
                let Some(mode) = m.take_any(&["popc", "and", "or"]) else { return unknown_form() };
                let [dst, barrier @ .., predicate] = operands else {
                    return invalid("too few operands");
                };
                let (id, threads) = self.named_barrier(barrier)?;
                self.poll(dst, predicate, mode, aligned, |result, predicate| {
                    let count = Some(Count { dst: result.reg, predicate: predicate.reg });
                    Op::Barrier(BarrierOp::Named { id, threads, waits: true, count, aligned })
                })
            }
            _ => unknown_form(),
        }
    }

    fn named_barrier(&mut self, operands: &[Operand]) -> Lowered<(Reg, Option<Reg>)> {
        let ([id] | [id, _]) = operands else {
            return invalid("expected a barrier and a thread count");
        };
        Ok((self.reg(id, 32)?, self.optional_reg(operands.get(1), 32)?))
    }

    pub(super) fn fence(
        &mut self,
        is_membar: bool,
        m: &mut Modifiers,
        operands: &[Operand],
    ) -> Lowered {
        m.take("gl");
        let ordering = if is_membar { Ordering::Sequential } else { Ordering::AcquireRelease };
        let semantics = m.semantics(Semantics::new(ordering, Scope::Device));
        let orders_reads = m.take("sync_restrict::shared::cluster::read");
        if orders_reads {
            self.emit(Op::Caveat(Caveat::FenceOfReads))?;
        }
        let restricted = orders_reads
            || m.take_any(&["sync_restrict::shared::cta", "sync_restrict::shared::cluster"])
                .is_some();
        let memory =
            if restricted { Fence::SharedMemory(semantics) } else { Fence::Memory(semantics) };
        let fence = if m.take("mbarrier_init") {
            Fence::MbarrierInit
        } else if m.take("alias") {
            // It orders other addresses of some memory with the plain ones, which are one and the same here.
            m.allow(&[
                "proxy",
                "sync_restrict::read",
                "fabric::generic",
                "generic::fabric",
                "fabric::fabric",
            ]);
            return Ok(());
        } else if !m.take("proxy") {
            memory
        } else if m.take("tensormap::generic") {
            match operands.first() {
                Some(map) => Fence::TensorMapAcquire(self.address(map, Space::Generic)?),
                None => Fence::TensorMapRelease,
            }
        } else if m.take("async::generic") {
            // It is a release or an acquire besides, which must enclose the change of proxy.
            let proxy = Fence::AsyncProxy { shared: true, global: !restricted };
            let mut fences = [proxy, memory];
            if semantics.ordering == Ordering::Acquire {
                fences.reverse();
            }
            return fences.into_iter().try_for_each(|fence| self.emit(Op::Fence(fence)));
        } else {
            m.require(&[("async", ())])?;
            let shared_only = m.take_any(&["shared::cta", "shared::cluster"]).is_some();
            Fence::AsyncProxy { shared: !m.take("global"), global: !shared_only }
        };
        self.emit(Op::Fence(fence))
    }
}
