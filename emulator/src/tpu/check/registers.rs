//! The definedness of one function's tiles and references.

use smallvec::SmallVec;
use tilesim_isa::SiteId;
use tilesim_isa::tpu::{Function, Instruction, Op, Peer, Place, Ref, Size, Slot, Transform};

use super::{Checker, DEFINED, Mark};
use crate::tpu::view::View;

pub(in crate::tpu) struct Registers {
    tiles: Vec<Vec<Mark>>,
    /// The worst mark among the indices that each was sliced with. Only an access is held to it.
    references: Vec<Mark>,
}

impl Registers {
    pub fn new(function: &Function) -> Self {
        let tiles = vec![Vec::new(); function.lanes.len()];
        Registers { tiles, references: vec![DEFINED; function.references] }
    }

    pub fn of(&self, slot: Slot) -> &[Mark] {
        &self.tiles[slot.0]
    }

    pub fn set(&mut self, slot: Slot, marks: Vec<Mark>) {
        let is_defined = marks.iter().all(|&mark| mark == DEFINED);
        self.tiles[slot.0] = if is_defined { Vec::new() } else { marks };
    }

    fn scalar(&self, slot: Slot) -> Mark {
        self.tiles[slot.0].first().copied().unwrap_or(DEFINED)
    }

    fn peer(&self, peer: Peer) -> Mark {
        peer.slots().map(|slot| self.scalar(slot)).fold(DEFINED, Mark::max)
    }

    fn address(&self, Place { reference, starts, .. }: &Place) -> Mark {
        starts.iter().map(|&start| self.scalar(start)).fold(self.references[reference.0], Mark::max)
    }

    /// Follows an instruction that is about to run on `values`, but for its loads and stores.
    #[inline]
    pub fn before(
        &mut self,
        checker: &mut Checker,
        instruction: &Instruction,
        values: &[Vec<u32>],
    ) {
        let site = instruction.site;
        let reference = |reference: &Ref| self.references[reference.0];
        let (mark, purpose) = match &instruction.op {
            Op::Compute { result, function, operands } => {
                if operands.iter().all(|slot| self.tiles[slot.0].is_empty()) {
                    return self.tiles[result.0].clear();
                }
                let operand = |slot: &Slot| (&values[slot.0][..], &self.tiles[slot.0][..]);
                let operands: SmallVec<[_; 3]> = operands.iter().map(operand).collect();
                let marks = checker.propagate(site, function, &operands, values[result.0].len());
                drop(operands);
                return self.tiles[result.0] = marks;
            }
            Op::GridIndex { result, .. }
            | Op::GridSize { result, .. }
            | Op::DeviceId { result }
            | Op::RandomBits { result }
            | Op::SemaphoreRead { result, .. } => return self.tiles[result.0].clear(),
            Op::View { result, source, transform } => {
                let mut mark = reference(source);
                if let Transform::Slice(ranges) = transform {
                    for &(start, size) in ranges {
                        mark = mark.max(self.scalar(start));
                        if let Size::Dynamic(size) = size {
                            mark = mark.max(self.scalar(size));
                        }
                    }
                }
                return self.references[result.0] = mark;
            }
            Op::Load { place, .. } | Op::Store { place, .. } => (self.address(place), "an address"),
            Op::DmaStart(dma) => {
                let references = [dma.source, dma.target, dma.semaphore].into_iter();
                let marks = references.chain(dma.send_semaphore).map(|at| reference(&at));
                (marks.fold(self.peer(dma.peer), Mark::max), "a DMA's address")
            }
            Op::DmaWait { semaphore, .. } => (reference(semaphore), "the choice of a semaphore"),
            Op::SemaphoreSignal { semaphore, amount, peer } => {
                (reference(semaphore).max(self.scalar(*amount)).max(self.peer(*peer)), "a signal")
            }
            Op::SemaphoreWait { semaphore, amount } => {
                (reference(semaphore).max(self.scalar(*amount)), "a semaphore operation")
            }
            Op::Assert { condition, .. } | Op::JumpUnless { condition, .. } => {
                (self.scalar(*condition), "a branch")
            }
            Op::SeedRandom(seeds) => {
                (seeds.iter().map(|&seed| self.scalar(seed)).fold(DEFINED, Mark::max), "a seed")
            }
            Op::Allocate { .. }
            | Op::Release(_)
            | Op::Jump { .. }
            | Op::MxuPush { .. }
            | Op::MxuPop { .. }
            | Op::Print(_) => return,
        };
        if mark != DEFINED {
            checker.report_dependence(site, mark, purpose);
        }
    }

    pub fn load(&mut self, checker: &mut Checker, site: SiteId, view: &View, result: Slot) {
        checker.load(site, view, &mut self.tiles[result.0]);
    }

    /// `mask` is a slot and its values.
    pub fn store(
        &self,
        checker: &mut Checker,
        site: SiteId,
        view: &View,
        value: Slot,
        mask: Option<(Slot, &[u32])>,
    ) {
        let mut marks = std::borrow::Cow::from(&self.tiles[value.0]);
        if let Some((mask, _)) = mask
            && let choice @ [_, ..] = &self.tiles[mask.0][..]
        {
            marks.to_mut().resize(choice.len(), DEFINED);
            checker.worsen_by_use(site, marks.to_mut(), choice);
        }
        checker.store(site, view, mask.map(|mask| mask.1), &marks);
    }

    pub fn check_block_index(&self, checker: &mut Checker, site: SiteId, index_map: &Function) {
        let marks = index_map.results.iter().map(|&slot| self.scalar(slot));
        if let Some(mark) = marks.max().filter(|&mark| mark != DEFINED) {
            checker.report_dependence(site, mark, "a block index");
        }
    }
}
