//! A `wgmma`'s result registers are not ready until its group has been awaited.

use tilesim_isa::SiteId;
use tilesim_isa::gpu::alu::AluOp;
use tilesim_isa::gpu::wgmma::{Lhs, WgmmaOp};
use tilesim_isa::gpu::{Instruction, Op, Reg, Uses};

use super::{Conflict, Hazard, Order, Place, Side, Stamp, Stream};
use crate::gpu::access::Route;

/// The epoch of the group that will deliver a value, and the instruction's line. Epoch 0 is always over.
#[derive(Clone, Copy)]
struct Delivery(u32, SiteId);

const DELIVERED: Delivery = Delivery(0, SiteId::UNKNOWN);

#[derive(Default)]
pub(super) struct InFlight {
    /// By slot.
    slots: Vec<Delivery>,
    newest: Option<Stamp>,
    has_fenced: bool,
}

impl Order {
    /// Follows an instruction of a program that has `wgmma`s.
    #[inline]
    pub fn follow_registers(&mut self, warp: u32, instruction: &Instruction, uses: &Uses) {
        let state = &mut self.warps[warp as usize];
        state.accumulators.has_fenced |= matches!(instruction.op, Op::Wgmma(WgmmaOp::Fence));
        if matches!(instruction.op, Op::Wgmma(WgmmaOp::Mma(_)))
            || state.accumulators.newest.is_some_and(|group| !group.is_before(&state.clock))
        {
            self.follow_while_in_flight(warp, instruction, uses);
        }
    }

    fn follow_while_in_flight(&mut self, warp: u32, instruction: &Instruction, uses: &Uses) {
        let side = Side { warp, route: Route::Generic, writes: false, site: instruction.site };
        let super::Warp { clock, accumulators, .. } = &mut self.warps[warp as usize];
        let (reads, issued) = match &instruction.op {
            // A chain of `wgmma`s may pass its accumulator on without waiting.
            Op::Wgmma(WgmmaOp::Mma(mma)) => {
                let group = *accumulators.newest.insert(*self.streams.open(Stream::Wgmma { warp }));
                let reads =
                    if let Lhs::Registers(registers) = &mma.a { &registers[..] } else { &[] };
                let at = Side { route: Route::Wgmma, writes: true, ..side };
                // `ptxas` supplies a missing fence itself.
                if !accumulators.has_fenced && self.strict {
                    let (hazard, place) = (Hazard::WgmmaFence, Place::Accumulator);
                    self.found.add(Conflict { hazard, place, at, other: None });
                }
                // Only the next `wgmma` reads what stays in the tensor core.
                if mma.chain.to_next && reads.is_empty() {
                    return;
                }
                (reads, Some(Delivery(group.epoch, instruction.site)))
            }
            _ => (&uses.reads[..], None),
        };
        let over = accumulators.newest.map_or(0, |group| clock.get(group.timeline as usize));
        let delivery = |reg: &Reg| accumulators.slots.get(reg.slot()).copied();
        let pending = reads.iter().filter_map(delivery).find(|delivery| delivery.0 > over);
        // These only rename registers on a chip.
        let is_copy = matches!(
            instruction.op,
            Op::Alu { op: AluOp::Move | AluOp::Extract { .. } | AluOp::Concat { .. }, .. }
        );
        if let Some(Delivery(epoch, site)) = pending.filter(|_| !is_copy) {
            let committed = self.streams.open(Stream::WgmmaCommitted { warp }).timeline;
            let is_older = clock.get(committed as usize) > epoch && !self.strict;
            let hazard = if is_older { Hazard::OlderWgmma } else { Hazard::Unordered };
            self.found.add(Conflict {
                hazard,
                place: Place::Accumulator,
                at: side,
                other: Some(Side { warp, route: Route::Wgmma, writes: true, site }),
            });
        }
        let delivery = issued.or(pending.filter(|_| is_copy)).unwrap_or(DELIVERED);
        for reg in &uses.writes {
            if accumulators.slots.len() <= reg.slot() {
                accumulators.slots.resize(reg.slot() + 1, DELIVERED);
            }
            accumulators.slots[reg.slot()] = delivery;
        }
    }
}
