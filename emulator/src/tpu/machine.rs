//! Interprets one function: the kernel's body or an index map.

use smallvec::SmallVec;
use tilesim_isa::SiteId;
use tilesim_isa::tpu::{Compute, Function, Instruction, Op, Place, Ref, Size, Slot, Transform};

use super::check::Registers;
use super::memory::{HOST_LIMIT_BYTES, Memory};
use super::view::{Index, View};
use super::{Context, compute, dma};
use crate::{Access, Fault, Kind, Proxy, Stop};

pub(super) enum Progress {
    Done,
    Blocked(Box<Wait>),
}

/// A wait that its semaphore cannot satisfy yet.
pub(super) struct Wait {
    pub semaphore: View,
    pub count: i64,
    pub needed: i64,
    pub counts_bytes: bool,
    pub site: SiteId,
}

enum Flow {
    Next,
    Jump(usize),
    Blocked(Box<Wait>),
}

pub(super) struct Machine<'p> {
    context: Context<'p>,
    function: &'p Function,
    tiles: Vec<Vec<u32>>,
    references: Vec<View>,
    marks: Registers,
    /// Room for an operation's intermediate lanes.
    scratch: Vec<u32>,
    suspended_at: Option<usize>,
}

impl<'p> Machine<'p> {
    pub fn new(context: Context<'p>, function: &'p Function) -> Result<Self, Fault> {
        let bytes = function.lanes.iter().fold(0, |sum: u64, &n| sum.saturating_add(4 * n as u64));
        if bytes > HOST_LIMIT_BYTES {
            let message = format!(
                "the kernel's values need {bytes} bytes at once, but tilesim allows {HOST_LIMIT_BYTES}"
            );
            return Err(Fault::new(Kind::ResourceLimit, message));
        }
        Ok(Machine {
            context,
            function,
            tiles: function.lanes.iter().map(|&lanes| vec![0; lanes]).collect(),
            references: vec![View::default(); function.references],
            marks: Registers::new(function),
            scratch: Vec::new(),
            suspended_at: None,
        })
    }

    pub fn bind(&mut self, parameter: usize, view: &View) {
        self.references[parameter].clone_from(view);
    }

    pub fn is_suspended(&self) -> bool {
        self.suspended_at.is_some()
    }

    /// Runs the function from its start, or from the wait that blocked it.
    pub fn run(&mut self, memory: &mut Memory, step: &[u64]) -> Result<Progress, Stop> {
        let mut at = self.suspended_at.take().unwrap_or(0);
        while let Some(instruction) = self.function.code.get(at) {
            self.context.interrupt.poll()?;
            memory.check(|checker| self.marks.before(checker, instruction, &self.tiles));
            let flow = self.execute(instruction, memory, step);
            // An undefined address is the cause of whatever fault it leads to.
            memory.verdict()?;
            match flow {
                Ok(Flow::Next) => at += 1,
                Ok(Flow::Jump(target)) => at = target,
                Ok(Flow::Blocked(wait)) => {
                    self.suspended_at = Some(at);
                    return Ok(Progress::Blocked(wait));
                }
                Err(fault) => return Err(self.context.stop(fault, instruction.site, step)),
            }
        }
        Ok(Progress::Done)
    }

    /// Runs the index map that is written at `site`.
    pub fn evaluate(
        &mut self,
        memory: &mut Memory,
        site: SiteId,
        step: &[u64],
    ) -> Result<Index, Stop> {
        match self.run(memory, step)? {
            Progress::Done => {
                memory.check(|checker| self.marks.check_block_index(checker, site, self.function));
                memory.verdict()?;
                Ok(self.function.results.iter().map(|&s| self.scalar(s)).collect())
            }
            Progress::Blocked(wait) => Err(self.context.stop(
                Fault::unsupported("a wait in an index map"),
                wait.site,
                step,
            )),
        }
    }

    fn execute(
        &mut self,
        &Instruction { ref op, site }: &Instruction,
        memory: &mut Memory,
        step: &[u64],
    ) -> Result<Flow, Fault> {
        let core = self.context.core;
        let access = Access { actor: core, proxy: Proxy::Generic, site };
        match op {
            Op::Compute { result, function, operands } => self.compute(*result, function, operands),
            Op::GridIndex { result, axis } => self.tiles[result.0][0] = step[*axis] as u32,
            Op::GridSize { result, axis } => {
                self.tiles[result.0][0] = self.context.grid.sizes[*axis] as u32;
            }
            Op::Load { result, place } => {
                let view = self.locate(place);
                memory.read(access, &view, &mut self.tiles[result.0])?;
                memory.check(|checker| self.marks.load(checker, site, &view, *result));
            }
            Op::Store { value, place, mask } => {
                let (view, enabled) =
                    (self.locate(place), mask.map(|mask| &self.tiles[mask.0][..]));
                memory.write(access, &view, &self.tiles[value.0], enabled)?;
                memory.check(|checker| {
                    self.marks.store(checker, site, &view, *value, mask.zip(enabled))
                });
            }
            Op::View { result, source, transform } => {
                self.references[result.0] = self.transform(memory, *source, transform)?;
            }
            Op::Allocate { result, buffer } => {
                self.references[result.0] = memory.allocate(core, buffer)?;
                memory.check(|checker| checker.enter_scope(site, self.view(*result), buffer));
            }
            Op::Release(reference) => {
                memory.check(|checker| checker.release(site, self.view(*reference)));
                memory.release(self.view(*reference));
            }
            Op::DmaStart { source, target, semaphore } => {
                dma::start(
                    memory,
                    core,
                    site,
                    false,
                    [source, target, semaphore].map(|&r| self.view(r)),
                )?;
            }
            Op::DmaWait { semaphore, sized_by } => {
                return self.wait(memory, *semaphore, dma::size(self.view(*sized_by)), true, site);
            }
            Op::SemaphoreSignal { semaphore, amount } => {
                let (semaphore, amount) = (self.view(*semaphore), self.scalar(*amount));
                dma::signal(memory, semaphore, amount)?;
                memory.check(|checker| checker.signal(site, semaphore, amount));
            }
            Op::SemaphoreWait { semaphore, amount } => {
                return self.wait(memory, *semaphore, self.scalar(*amount), false, site);
            }
            Op::SemaphoreRead { result, semaphore } => {
                let count = memory.update_count(self.view(*semaphore), |count| count)?;
                self.tiles[result.0][0] = count as u32;
            }
            Op::Assert { condition, message } if self.scalar(*condition) == 0 => {
                return Err(Fault::new(Kind::Assertion, message));
            }
            Op::Jump { target } => return Ok(Flow::Jump(*target)),
            Op::JumpUnless { condition, target } if self.scalar(*condition) == 0 => {
                return Ok(Flow::Jump(*target));
            }
            Op::Assert { .. } | Op::JumpUnless { .. } => {}
        }
        Ok(Flow::Next)
    }

    fn scalar(&self, slot: Slot) -> i64 {
        (self.tiles[slot.0][0] as i32).into()
    }

    fn view(&self, reference: Ref) -> &View {
        &self.references[reference.0]
    }

    fn compute(&mut self, result: Slot, function: &Compute, mut operands: &[Slot]) {
        let mut lanes = std::mem::take(&mut self.tiles[result.0]);
        if function.works_in_place()
            && let Some(first) = operands.split_off_first()
            && *first != result
        {
            lanes.copy_from_slice(&self.tiles[first.0]);
        }
        let operands: SmallVec<[_; 2]> = operands.iter().map(|s| &self.tiles[s.0][..]).collect();
        compute::apply(function, &mut lanes, &operands, &mut self.scratch);
        drop(operands);
        self.tiles[result.0] = lanes;
    }

    fn locate(&self, Place { reference, starts, sizes, steps }: &Place) -> View {
        let ranges = starts.iter().zip(sizes).zip(steps);
        self.view(*reference)
            .slice(ranges.map(|((&at, &size), &step)| (self.scalar(at), size, step)))
    }

    fn transform(&self, memory: &Memory, source: Ref, how: &Transform) -> Result<View, Fault> {
        let source = self.view(source);
        match how {
            Transform::Slice(ranges) => Ok(source.slice(ranges.iter().map(|&(start, size)| {
                let size = match size {
                    Size::Static(size) => size,
                    Size::Dynamic(slot) => self.scalar(slot),
                };
                (self.scalar(start), size, 1)
            }))),
            Transform::Squeeze(dropped) => Ok(source.squeeze(dropped)),
            Transform::Reshape(shape) => {
                memory.check_bounds(source, None, format_args!("a reshape"))?;
                source.reshape(shape)
            }
            Transform::Bitcast(bits) => {
                memory.check_bounds(source, None, format_args!("a bitcast"))?;
                source.bitcast(*bits)
            }
        }
    }

    fn wait(
        &self,
        memory: &mut Memory,
        semaphore: Ref,
        needed: i64,
        counts_bytes: bool,
        site: SiteId,
    ) -> Result<Flow, Fault> {
        let semaphore = self.view(semaphore);
        Ok(dma::try_wait(memory, semaphore, needed)?.map_or(Flow::Next, |count| {
            let semaphore = semaphore.clone();
            Flow::Blocked(Box::new(Wait { semaphore, count, needed, counts_bytes, site }))
        }))
    }
}
