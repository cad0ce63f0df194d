//! A `wgmma`'s result registers are not ready until its group has been awaited.

use tilesim_isa::SiteId;
use tilesim_isa::gpu::alu::AluOp;
use tilesim_isa::gpu::wgmma::{Lhs, Variant, WgmmaOp};
use tilesim_isa::gpu::{Instruction, Op, Program, Reg, Uses};

use super::timelines::Timeline;
use super::{Conflict, Hazard, Place, Races, Side, WarpState};
use crate::check::{Epoch, Waiver};
use crate::gpu::machine::Route;

/// The time of the group that will deliver a value, and the instruction's line.
#[derive(Clone, Copy)]
struct Delivery(u32, SiteId);

const DELIVERED: Delivery = Delivery(0, SiteId::UNKNOWN);

#[derive(Default)]
pub(super) struct InFlight {
    /// By slot.
    slots: Vec<Delivery>,
    newest: Option<Epoch>,
    has_fenced: bool,
}

/// Each instruction's registers if the program has a `wgmma`, and otherwise nothing.
pub fn uses(program: &Program) -> Vec<Uses> {
    let has_wgmma = program.instructions.iter().any(|it| matches!(it.op, Op::Wgmma(_)));
    program.instructions.iter().filter(|_| has_wgmma).map(Instruction::uses).collect()
}

impl Races<'_> {
    #[inline]
    pub(super) fn has_wgmma_in_flight(&self, warp: u32) -> bool {
        let WarpState { threads, accumulators, .. } = &self.warps[warp as usize];
        accumulators.newest.is_some_and(|group| !group.happens_before(&threads.common().clock))
    }

    #[inline]
    pub(super) fn is_any_in_flight(&self, warp: u32, registers: [Reg; 4]) -> bool {
        let WarpState { threads, accumulators: InFlight { slots, newest, .. }, .. } =
            &self.warps[warp as usize];
        let Some(group) = newest else { return false };
        let awaited = threads.common().clock.get(group.timeline as usize);
        registers.iter().any(|reg| slots.get(reg.slot()).is_some_and(|it| it.0 > awaited))
    }

    #[inline]
    pub(super) fn follow_registers(&mut self, warp: u32, instruction: &Instruction, uses: &Uses) {
        let is_fence = matches!(instruction.op, Op::Wgmma(WgmmaOp::Fence));
        self.warps[warp as usize].accumulators.has_fenced |= is_fence;
        if matches!(instruction.op, Op::Wgmma(WgmmaOp::Mma(_))) || self.has_wgmma_in_flight(warp) {
            self.follow_while_in_flight(warp, instruction, uses);
        }
    }

    fn follow_while_in_flight(&mut self, warp: u32, instruction: &Instruction, uses: &Uses) {
        let writes = matches!(instruction.op, Op::Wgmma(WgmmaOp::Overwrite(_)));
        let (side, waivers) =
            (Side { writes, ..self.own_side(warp, instruction) }, &self.rules.waivers);
        let WarpState { threads, accumulators, .. } = &mut self.warps[warp as usize];
        let clock = &threads.common().clock;
        let mut metadata = None;
        let (reads, issued) = match &instruction.op {
            // A chain of `wgmma`s may pass its accumulator on without waiting.
            Op::Wgmma(WgmmaOp::Mma(mma)) => {
                let group =
                    *accumulators.newest.insert(self.timelines.open(Timeline::Wgmma { warp }));
                let reads =
                    if let Lhs::Registers(registers) = &mma.a { &registers[..] } else { &[] };
                let at = Side { route: Route::Wgmma, writes: true, ..side };
                if !accumulators.has_fenced && !waivers.excuse(Waiver::FirstWgmmaFence) {
                    let (hazard, place) = (Hazard::WgmmaFence, Place::Accumulator);
                    self.found.add(Conflict { hazard, place, at, other: None });
                }
                if let Variant::Sparse(sparsity) = &mma.variant {
                    metadata = Some(&sparsity.metadata);
                }
                // Only the next `wgmma` reads what stays in the tensor core.
                if mma.chain.to_next && reads.is_empty() && metadata.is_none() {
                    return;
                }
                (reads, Some(Delivery(group.time, instruction.site)))
            }
            _ => (&uses.reads[..], None),
        };
        let awaited = accumulators.newest.map_or(0, |group| clock.get(group.timeline as usize));
        let delivery = |reg: &Reg| accumulators.slots.get(reg.slot()).copied();
        let pending =
            reads.iter().chain(metadata).filter_map(delivery).find(|delivery| delivery.0 > awaited);
        // These only rename registers on a chip.
        let is_copy = matches!(
            instruction.op,
            Op::Alu { op: AluOp::Move | AluOp::Extract { .. } | AluOp::Concat { .. }, .. }
        );
        let waiver = if writes { Waiver::AccumulatorOverwritten } else { Waiver::AccumulatorRead };
        if let Some(Delivery(time, site)) = pending.filter(|_| !is_copy && !waivers.excuse(waiver))
        {
            let committed = self.timelines.open(Timeline::WgmmaCommitted { warp }).timeline;
            let is_older =
                clock.get(committed as usize) > time && waivers.excuse(Waiver::OlderWgmma);
            let hazard = if is_older { Hazard::OlderWgmma } else { Hazard::Unordered };
            self.found.add(Conflict {
                hazard,
                place: Place::Accumulator,
                at: side,
                other: Some(Side { route: Route::Wgmma, writes: true, site, ..side }),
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
