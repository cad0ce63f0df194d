//! `mbarrier` (9.7.13.15), and cluster launch control (9.7.13.17), which answers through one.

use tilesim_isa::gpu::alu::{Comparison, Number};
use tilesim_isa::gpu::mbarrier::{MAX_COUNT, Mbarrier, MbarrierOp};
use tilesim_isa::gpu::{Caveat, Op};

use super::operands::{pair, vector_of};
use super::{Lowered, Lowering, Modifiers, PtxType, invalid, operands_of, unknown_form};
use crate::ptx::Operand;

impl Lowering<'_, '_> {
    pub(super) fn mbarrier(&mut self, m: &mut Modifiers, operands: &[Operand]) -> Lowered {
        let (verb, space) = (m.verb(), m.space());
        m.take("b64");
        let is_v1 = m.choose(&[("layout::v0", false), ("layout::v1", true)]).unwrap_or(false);
        let (mut result, mut reports) = (None, [&Operand::Sink; 2]);
        let (address, op) = match (verb, operands) {
            ("pending_count", [count, state]) => {
                self.emit(Op::Caveat(Caveat::PendingCount))?;
                let state = self.read(state, 32)?;
                let pending = self.builder.extract(state, 1, MAX_COUNT.count_ones());
                return self.write(count, pending);
            }
            ("check_layout", [is_it, address]) => (
                address,
                MbarrierOp::Layout { is_v1: result.insert((is_it, self.builder.fresh(1))).1.reg },
            ),
            ("init", [address, count]) => {
                (address, MbarrierOp::Init { count: self.reg(count, 32)?, is_v1 })
            }
            ("inval", [address]) => (address, MbarrierOp::Invalidate),
            ("expect_tx", [address, bytes]) => {
                (address, MbarrierOp::ExpectBytes { bytes: self.reg(bytes, 32)? })
            }
            ("complete_tx", [address, bytes]) => {
                (address, MbarrierOp::CompleteBytes { bytes: self.reg(bytes, 32)? })
            }
            ("arrive" | "arrive_drop", [state, address, amount @ ..]) if amount.len() < 2 => {
                let (amount, one) =
                    (self.optional_reg(amount.first(), 32)?, self.builder.constant(1, 32).reg);
                let (count, expect_bytes) =
                    if m.take("expect_tx") { (one, amount) } else { (amount.unwrap_or(one), None) };
                let state = result.insert((state, self.builder.fresh(32))).1.reg;
                (
                    address,
                    MbarrierOp::Arrive {
                        state,
                        count,
                        expect_bytes,
                        may_complete: !m.take("noComplete"),
                        drops: verb == "arrive_drop",
                    },
                )
            }
            // An arrival's state is its phase, so one test serves both a state and a parity.
            ("test_wait" | "try_wait", [results, rest @ ..]) => {
                // Only `fabric` operations report anything, and so hold the conditional phase back.
                m.allow(&["parity", "phase_type::primary", "phase_type::conditional"]);
                let (done, is_reported) = pair(results);
                let (report, address, phase) = match rest {
                    [address @ Operand::Address(_), phase, ..] => (&Operand::Sink, address, phase),
                    [report, address, phase, ..] => (report, address, phase),
                    _ => return invalid("expected an address and a phase"),
                };
                reports = [is_reported, report];
                let phase = self.reg(phase, 32)?;
                (
                    address,
                    MbarrierOp::Test {
                        done: result.insert((done, self.builder.fresh(1))).1.reg,
                        phase,
                    },
                )
            }
            _ => return unknown_form(),
        };
        let mut mbarrier = Mbarrier::new(self.address(address, space)?, op);
        mbarrier.semantics = m.semantics(mbarrier.semantics);
        self.emit(Op::Mbarrier(Box::new(mbarrier)))?;
        let none = self.builder.constant(0, 1);
        reports.into_iter().try_for_each(|report| self.write(report, none))?;
        match result {
            Some((operand, value)) if verb == "check_layout" && !is_v1 => {
                let is_v0 = self.builder.not(value);
                self.write(operand, is_v0)
            }
            other => other.map_or(Ok(()), |(operand, value)| self.write(operand, value)),
        }
    }

    pub(super) fn cluster_launch_control(
        &mut self,
        m: &mut Modifiers,
        operands: &[Operand],
    ) -> Lowered {
        m.allow(&["async", "mbarrier::complete_tx::bytes", "b128", "b32", "pred"]);
        let [first, second] = operands_of(operands)?;
        match m.verb() {
            "try_cancel" => {
                let (space, multicast) = (m.space(), m.take("multicast::cluster::all"));
                let (response, mbarrier) =
                    (self.address(first, space)?, self.address(second, space)?);
                self.emit(Op::TryCancel { response, mbarrier, multicast })
            }
            "query_cancel" => self.query_cancel(m, first, second),
            _ => unknown_form(),
        }
    }

    fn query_cancel(&mut self, m: &mut Modifiers, dst: &Operand, response: &Operand) -> Lowered {
        let halves =
            self.read_parts(response, PtxType { number: Number::Unsigned(128), count: 1 })?;
        let words = self.builder.words(&halves);
        match m.verb() {
            "is_canceled" => {
                let canceled = self.builder.compare_with(Comparison::NotEqual, words[3], 0);
                self.write(dst, canceled)
            }
            "get_first_ctaid" if m.take("v4") => vector_of(dst, 4)?
                .iter()
                .zip(words)
                .try_for_each(|(element, word)| self.write(element, word)),
            "get_first_ctaid::x" => self.write(dst, words[0]),
            "get_first_ctaid::y" => self.write(dst, words[1]),
            "get_first_ctaid::z" => self.write(dst, words[2]),
            _ => invalid("unknown query"),
        }
    }
}
