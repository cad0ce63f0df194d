//! Interprets one function: the kernel's body or an index map.

use smallvec::SmallVec;
use tilesim_isa::SiteId;
use tilesim_isa::tpu::{
    Compute, Dma, Function, Instruction, Op, Peer, Place, Ref, Size, Slot, Transform,
};

use super::check::Registers;
use super::dma::{self, Transfer};
use super::memory::{Memory, host_limit_bytes};
use super::mxu::MatrixUnits;
use super::view::{Index, View};
use super::wait::{Polling, Until, Wait};
use super::{Context, compute, print};
use crate::random::Random;
use crate::{Access, Fault, Kind, Proxy, Stop, printed};

pub(super) enum Progress {
    Done,
    Blocked,
    /// It has read a semaphore, perhaps to wait for it in a loop.
    Polled,
}

enum Flow {
    Next,
    Jump(usize),
    Blocked(Box<Wait>),
    Polled,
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
    /// How many instructions it has run since its start.
    steps: u64,
    /// What it is suspended for, until the instruction has been tried again.
    wait: Option<Box<Wait>>,
    polling: Polling,
    random: Random,
    pub matrix_units: MatrixUnits,
}

impl<'p> Machine<'p> {
    pub fn new(context: Context<'p>, function: &'p Function) -> Result<Self, Fault> {
        let bytes = function.lanes.iter().fold(0, |sum: u64, &n| sum.saturating_add(4 * n as u64));
        let limit = host_limit_bytes(context.topology.cores());
        if bytes > limit {
            let message = format!(
                "the kernel's values need {bytes} bytes at once, but tilesim allows {limit}"
            );
            return Err(Fault::new(Kind::ResourceLimit, message));
        }
        crate::host::require_room(bytes, "values")?;
        Ok(Machine {
            context,
            function,
            tiles: function.lanes.iter().map(|&lanes| vec![0; lanes]).collect(),
            references: vec![View::default(); function.references],
            marks: Registers::new(function),
            scratch: Vec::new(),
            suspended_at: None,
            steps: 0,
            wait: None,
            polling: Polling::default(),
            random: Random::seeded([context.core]),
            matrix_units: MatrixUnits::default(),
        })
    }

    pub fn bind(&mut self, parameter: usize, view: &View) {
        self.references[parameter].clone_from(view);
    }

    pub fn is_suspended(&self) -> bool {
        self.suspended_at.is_some()
    }

    pub fn wait(&self) -> Option<&Wait> {
        self.wait.as_deref()
    }

    /// Runs the function from its start, or from the wait that blocked it.
    pub fn run(&mut self, memory: &mut Memory, step: &[u64]) -> Result<Progress, Stop> {
        if !self.is_suspended() {
            self.polling.forget();
            self.steps = 0;
        }
        let mut at = self.suspended_at.take().unwrap_or(0);
        while let Some(instruction) = self.function.code.get(at) {
            self.context.poll()?;
            self.steps += 1;
            if self.steps > self.context.options.step_limit() {
                let fault = self.context.options.overrun("a grid step");
                return Err(self.context.stop(fault, instruction.site, step));
            }
            memory.check(|checker| self.marks.before(checker, instruction, &self.tiles));
            let is_probed = memory.probed.is_some();
            if is_probed {
                memory.before_probed(instruction, &self.tiles, step)?;
            }
            let flow = self.execute(at, instruction, memory, step);
            if is_probed {
                memory.after_probed(instruction, &self.tiles, &self.references, step)?;
            }
            // An undefined address is the cause of whatever fault it leads to.
            memory.verdict()?;
            match flow {
                Ok(Flow::Next) => at += 1,
                Ok(Flow::Jump(target)) => at = target,
                Ok(Flow::Blocked(wait)) => {
                    (self.suspended_at, self.wait) = (Some(at), Some(wait));
                    return Ok(Progress::Blocked);
                }
                Ok(Flow::Polled) => {
                    self.suspended_at = Some(at + 1);
                    return Ok(Progress::Polled);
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
            Progress::Blocked | Progress::Polled => Err(self.context.stop(
                Fault::unsupported("a semaphore in an index map"),
                site,
                step,
            )),
        }
    }

    fn execute(
        &mut self,
        at: usize,
        &Instruction { ref op, site }: &Instruction,
        memory: &mut Memory,
        step: &[u64],
    ) -> Result<Flow, Fault> {
        let core = self.context.core;
        let access = Access { proxy: Proxy::Generic, site };
        match op {
            Op::Compute { result, function, operands } => self.compute(*result, function, operands),
            Op::GridIndex { result, axis } => self.tiles[result.0][0] = step[*axis] as u32,
            Op::GridSize { result, axis } => {
                self.tiles[result.0][0] = self.context.grid.sizes[*axis] as u32;
            }
            Op::DeviceId { result } => {
                self.tiles[result.0][0] =
                    self.context.topology.first_device + self.context.device();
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
                self.references[result.0] = self.transform(*source, transform)?;
            }
            Op::Allocate { result, buffer } => {
                if !self.function.exposed.contains(result) {
                    self.references[result.0] = memory.allocate_scoped(core, buffer)?;
                }
            }
            Op::Release(reference) => {
                let view = self.view(*reference);
                if !memory.is_exposed(view) {
                    memory.check(|checker| checker.release(site, view));
                    memory.release(view);
                }
            }
            Op::DmaStart(dma) => self.start_dma(memory, dma, site)?,
            Op::DmaWait { semaphore, sized_by } => {
                let bytes = dma::size(self.view(*sized_by));
                return self.try_wait(memory, *semaphore, bytes, Until::Bytes, site);
            }
            Op::SemaphoreSignal { semaphore, amount, peer } => {
                let semaphore = memory.on_core(self.view(*semaphore), self.core_of(*peer)?);
                dma::signal(memory, site, &semaphore, self.scalar(*amount))?;
            }
            Op::SemaphoreWait { semaphore, amount } => {
                return self.try_wait(
                    memory,
                    *semaphore,
                    self.scalar(*amount),
                    Until::Signals,
                    site,
                );
            }
            Op::SemaphoreRead { result, semaphore } => {
                let semaphore = &self.references[semaphore.0];
                if self.polling.repeats(memory.version, at, &self.tiles) {
                    let (semaphore, until) = (semaphore.clone(), Until::Change(memory.version));
                    return Ok(Flow::Blocked(Box::new(Wait { semaphore, until, site })));
                }
                self.wait = None;
                self.tiles[result.0][0] = memory.count(semaphore)? as u32;
                memory.check(|checker| checker.read_count(semaphore));
                return Ok(Flow::Polled);
            }
            Op::SeedRandom(seeds) => {
                self.random = Random::seeded(seeds.iter().map(|seed| self.tiles[seed.0][0]));
            }
            Op::RandomBits { result } => {
                self.tiles[result.0].fill_with(|| (self.random.next() >> 32) as u32);
            }
            Op::MxuPush { queue, value } => {
                self.matrix_units.push(
                    *queue,
                    site,
                    &self.tiles[value.0],
                    self.marks.of(*value),
                )?;
            }
            Op::MxuPop { result, queue } => {
                let marks = self.matrix_units.pop(*queue, &mut self.tiles[result.0])?;
                self.marks.set(*result, marks);
            }
            Op::Print(parts) => {
                printed::append(&mut memory.printed, &print::line(parts, &self.tiles))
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

    fn transform(&self, source: Ref, how: &Transform) -> Result<View, Fault> {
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
            Transform::Reshape(shape) => source.reinterpreted(|view| view.reshape(shape)),
            Transform::Bitcast(bits) => source.reinterpreted(|view| view.bitcast(*bits)),
        }
    }

    fn core_of(&self, Peer { device, core }: Peer) -> Result<u32, Fault> {
        let [device, core] = [device, core].map(|slot| slot.map(|slot| self.scalar(slot)));
        self.context.topology.peer(self.context.core, device, core)
    }

    fn start_dma(&self, memory: &mut Memory, dma: &Dma, site: SiteId) -> Result<(), Fault> {
        let peer = self.core_of(dma.peer)?;
        let [target, semaphore] =
            &[dma.target, dma.semaphore].map(|there| memory.on_core(self.view(there), peer));
        let transfer = Transfer {
            site,
            by_pipeline: false,
            source: self.view(dma.source),
            target,
            semaphore,
            send_semaphore: dma.send_semaphore.map(|semaphore| self.view(semaphore)),
            amount: if dma.counts_bytes { dma::size(target) } else { 1 },
            peer: dma.peer.is_named().then_some(peer),
        };
        dma::start(memory, self.context.core, transfer)
    }

    fn try_wait(
        &mut self,
        memory: &mut Memory,
        semaphore: Ref,
        needed: i64,
        until: fn(i64) -> Until,
        site: SiteId,
    ) -> Result<Flow, Fault> {
        let has_given_way = self.wait.take().is_some() || !self.context.takes_turns;
        let semaphore = self.view(semaphore);
        if has_given_way && dma::try_wait(memory, semaphore, needed)? {
            return Ok(Flow::Next);
        }
        let (semaphore, until) = (semaphore.clone(), until(needed));
        Ok(Flow::Blocked(Box::new(Wait { semaphore, until, site })))
    }
}
