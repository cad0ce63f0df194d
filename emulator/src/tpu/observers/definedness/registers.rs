//! The definedness of one function's tiles and references.

use std::collections::{BTreeMap, VecDeque};

use smallvec::SmallVec;
use tilesim_isa::tpu::{Function, Indices, MxuQueue, Op, Peer, Place, Ref, Size, Slot, Transform};

use super::origins::{DEFINED, Mark, Origins};
use crate::check::Budget;
use crate::tpu::events::Frame;
use crate::tpu::observers::reporter::Reporter;

#[derive(Default)]
pub(super) struct Registers {
    pub tiles: Vec<Vec<Mark>>,
    /// The worst mark among the indices that each was sliced with. Only an access is held to it.
    references: Vec<Mark>,
    /// The same of their sizes alone, which are all that the wait for a DMA takes from them.
    sizes: Vec<Mark>,
    /// Lane for lane, what the matrix units hold.
    queues: BTreeMap<MxuQueue, VecDeque<Mark>>,
}

impl Registers {
    /// Changes something only when the function is first called.
    pub fn fit(&mut self, function: &Function, budget: &mut Budget) {
        if (self.tiles.len(), self.references.len()) != (function.lanes.len(), function.references)
        {
            budget.charge((function.lanes.iter().sum::<usize>() * size_of::<Mark>()) as u64);
            self.tiles.resize(function.lanes.len(), Vec::new());
            self.references.resize(function.references, DEFINED);
            self.sizes.resize(function.references, DEFINED);
        }
    }

    pub fn worst(&self, scalars: &[Slot]) -> Mark {
        scalars.iter().map(|&slot| self.scalar(slot)).fold(DEFINED, Mark::max)
    }

    fn scalar(&self, slot: Slot) -> Mark {
        self.tiles[slot.0].first().copied().unwrap_or(DEFINED)
    }

    fn peer(&self, peer: Peer) -> Mark {
        peer.slots().map(|slot| self.scalar(slot)).fold(DEFINED, Mark::max)
    }

    fn address(&self, place @ Place { reference, starts, .. }: &Place) -> Mark {
        self.worst(starts).max(self.references[reference.0]).max(self.peer(place.peer()))
    }

    /// Follows an instruction that is about to run, but for its loads and stores. Returns the mark
    /// of what it cannot do without, and what that decides.
    #[inline]
    pub fn follow(
        &mut self,
        frame: Frame,
        origins: &mut Origins,
        run: &Reporter,
    ) -> (Mark, &'static str) {
        let Frame { instruction, tiles: values, .. } = frame;
        let reference = |reference: &Ref| self.references[reference.0];
        match &instruction.op {
            Op::Compute { result, operands, .. }
                if operands.iter().all(|slot| self.tiles[slot.0].is_empty()) =>
            {
                self.tiles[result.0].clear();
            }
            Op::Compute { result, function, operands } => {
                let operand = |slot: &Slot| (&values[slot.0][..], &self.tiles[slot.0][..]);
                let operands: SmallVec<[_; 3]> = operands.iter().map(operand).collect();
                let marks = origins.propagate(
                    run.now(instruction.site),
                    function,
                    &operands,
                    values[result.0].len(),
                );
                drop(operands);
                self.tiles[result.0] = marks;
            }
            Op::GridIndex { result, .. }
            | Op::GridSize { result, .. }
            | Op::DeviceId { result }
            | Op::RandomBits { result }
            | Op::SemaphoreRead { result, .. } => self.tiles[result.0].clear(),
            Op::Undefined { result, name, .. } => {
                let unwritten = origins.unwritten(name);
                let mark = origins.after_read(unwritten, run.now(instruction.site), Vec::new);
                self.tiles[result.0] = vec![mark; values[result.0].len()];
            }
            Op::View { result, source, transform } => {
                let (mut mark, mut of_size) = (reference(source), self.sizes[source.0]);
                if let Transform::Slice(ranges) = transform {
                    of_size = DEFINED;
                    for &(start, size) in ranges {
                        mark = mark.max(self.scalar(start));
                        if let Size::Dynamic(size) = size {
                            of_size = of_size.max(self.scalar(size));
                        }
                    }
                }
                (self.references[result.0], self.sizes[result.0]) = (mark.max(of_size), of_size);
            }
            Op::Load { place, .. } | Op::Store { place, .. } => {
                return (self.address(place), "an address");
            }
            Op::DmaStart(dma) => {
                let references = [dma.source, dma.target, dma.semaphore].into_iter();
                let marks = references.chain(dma.send_semaphore).map(|at| reference(&at));
                let indices = dma.indirect.map_or(DEFINED, |it| {
                    self.worst(it.ignored.as_slice()).max(match it.indices {
                        Indices::Tile(slot) => {
                            self.tiles[slot.0].iter().copied().fold(DEFINED, Mark::max)
                        }
                        Indices::Memory(list) => reference(&list),
                    })
                });
                return (
                    marks.fold(self.peer(dma.peer).max(indices), Mark::max),
                    "a DMA's address",
                );
            }
            Op::DmaWait { sized_by, .. } if self.sizes[sized_by.0] != DEFINED => {
                return (self.sizes[sized_by.0], "the size of a DMA's wait");
            }
            Op::DmaWait { semaphore, .. } => {
                return (reference(semaphore), "the choice of a semaphore");
            }
            Op::SemaphoreSignal { semaphore, amount, peer } => {
                let mark = reference(semaphore).max(self.scalar(*amount));
                return (mark.max(self.peer(*peer)), "a signal");
            }
            Op::SemaphoreWait { semaphore, amount } => {
                return (reference(semaphore).max(self.scalar(*amount)), "a semaphore operation");
            }
            Op::Assert { condition, .. } | Op::JumpUnless { condition, .. } => {
                return (self.scalar(*condition), "a branch");
            }
            Op::SeedRandom(seeds) => return (self.worst(seeds), "a seed"),
            Op::MxuPush { queue, value, .. } => self.push(*queue, *value, values[value.0].len()),
            Op::MxuPop { result, queue, .. } => self.pop(*queue, *result, values[result.0].len()),
            Op::Allocate { .. }
            | Op::Release(_)
            | Op::Parallel(_)
            | Op::TakeOver { .. }
            | Op::Jump { .. }
            | Op::Print(_) => {}
        }
        (DEFINED, "")
    }

    fn push(&mut self, queue: MxuQueue, value: Slot, lanes: usize) {
        for (queue, part) in queue.parts(lanes) {
            let held = self.queues.entry(queue).or_default();
            if let MxuQueue::Loaded { .. } = queue {
                held.clear();
            }
            match self.tiles[value.0].get(part.clone()) {
                Some(marks) => held.extend(marks),
                None => held.resize(held.len() + part.len(), DEFINED),
            }
        }
    }

    /// The unit itself refuses a queue that holds too little, unless it is an accumulator at zero.
    fn pop(&mut self, queue: MxuQueue, result: Slot, lanes: usize) {
        let marks = &mut self.tiles[result.0];
        marks.clear();
        for (queue, part) in queue.parts(lanes) {
            let count = part.len();
            let Some(held) = self.queues.get_mut(&queue).filter(|held| held.len() >= count) else {
                continue;
            };
            if held.range(..count).any(|&mark| mark != DEFINED) {
                marks.resize(lanes, DEFINED);
                marks[part].iter_mut().zip(&*held).for_each(|(mark, &held)| *mark = held);
            }
            if !matches!(queue, MxuQueue::Loaded { .. }) {
                held.drain(..count);
            }
        }
    }
}
