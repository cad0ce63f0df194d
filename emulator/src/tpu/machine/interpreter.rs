//! Interprets one function: the kernel's body or an index map.

use rustc_hash::FxHashMap;
use smallvec::SmallVec;
use tilesim_isa::SiteId;
use tilesim_isa::tpu::{
    Compute, Dma, Function, Indices, Instruction, Manner, Op, Peer, Place, Ref, Size, Slot,
    Transform,
};

use super::Context;
use super::wait::{Polling, Until, Wait};
use crate::random::Random;
use crate::tpu::events::{Event, Frame, Observer, Rows, Safepoint, Transfer, locate};
use crate::tpu::memory::{Index, Memory, Overread, View, host_limit_bytes};
use crate::tpu::units::mxu::MatrixUnits;
use crate::tpu::units::{Bus, compute, dma, indirect, print};
use crate::{EXPLORING_SEEDS, Fault, Kind, Stop, printed};

/// As JAX's tests of the SparseCore expect it.
const STRAY_GATHER: &str = "Trying to perform an indexed vector load from out of bounds address.";

pub(super) enum Progress {
    Done,
    Blocked,
    /// It has read a semaphore, perhaps to wait for it in a loop.
    Polled,
    /// It has signalled or started a DMA, and an exploring schedule may let another core see that.
    Signalled,
}

enum Flow {
    Next,
    Jump(usize),
    Blocked(Box<Wait>),
    Paused(Progress),
}

pub(super) struct Interpreter<'p> {
    context: Context<'p>,
    /// As in [`Event::Called`].
    number: usize,
    function: &'p Function,
    tiles: Vec<Vec<u32>>,
    references: Vec<View>,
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
    /// For each `RefUnion`, the buffers that nothing has written since another group was.
    displaced: FxHashMap<usize, &'p [Ref]>,
}

impl<'p> Interpreter<'p> {
    pub fn new(context: Context<'p>, number: usize, function: &'p Function) -> Result<Self, Fault> {
        let bytes = function.lanes.iter().fold(0, |sum: u64, &n| sum.saturating_add(4 * n as u64));
        let limit = host_limit_bytes(context.topology.cores());
        if bytes > limit {
            let message = format!(
                "the kernel's values need {bytes} bytes at once, but tilesim allows {limit}"
            );
            return Err(Fault::new(Kind::ResourceLimit, message));
        }
        crate::host::require_room(bytes, "values")?;
        Ok(Interpreter {
            context,
            number,
            function,
            tiles: function.lanes.iter().map(|&lanes| vec![0; lanes]).collect(),
            references: vec![View::default(); function.references],
            scratch: Vec::new(),
            suspended_at: None,
            steps: 0,
            wait: None,
            polling: Polling::default(),
            random: Random::seeded([context.core]),
            matrix_units: MatrixUnits::default(),
            displaced: FxHashMap::default(),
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
    pub fn run(&mut self, bus: &mut Bus<impl Observer>, step: &[u64]) -> Result<Progress, Stop> {
        if !self.is_suspended() {
            self.polling.forget();
            self.steps = 0;
        }
        bus.emit(Event::Called { number: self.number, function: self.function });
        let mut at = self.suspended_at.take().unwrap_or(0);
        while let Some(instruction) = self.function.code.get(at) {
            self.context.poll()?;
            self.steps += 1;
            if self.steps > self.context.options.step_limit() {
                let fault = self.context.options.overrun("a grid step");
                return Err(self.context.stop(fault, instruction.site, step));
            }
            bus.safepoint(Safepoint::Before(self.frame(instruction, step)))?;
            let flow = self.execute(at, instruction, bus, step);
            // An undefined address is the cause of whatever fault it leads to, so this comes first.
            bus.safepoint(Safepoint::After(self.frame(instruction, step)))?;
            match flow {
                Ok(Flow::Next) => at += 1,
                Ok(Flow::Jump(target)) => at = target,
                Ok(Flow::Blocked(wait)) => {
                    (self.suspended_at, self.wait) = (Some(at), Some(wait));
                    return Ok(Progress::Blocked);
                }
                Ok(Flow::Paused(progress)) => {
                    self.suspended_at = Some(at + 1);
                    return Ok(progress);
                }
                Err(fault) => return Err(self.context.stop(fault, instruction.site, step)),
            }
        }
        Ok(Progress::Done)
    }

    #[inline(always)]
    fn frame<'e>(&'e self, instruction: &'e Instruction, step: &'e [u64]) -> Frame<'e> {
        Frame { instruction, tiles: &self.tiles, references: &self.references, step }
    }

    /// Runs the index map that is written at `site`.
    pub fn evaluate(
        &mut self,
        bus: &mut Bus<impl Observer>,
        site: SiteId,
        step: &[u64],
    ) -> Result<Index, Stop> {
        match self.run(bus, step)? {
            Progress::Done => {
                bus.safepoint(Safepoint::BlockIndex { site, index_map: self.function })?;
                Ok(self.function.results.iter().map(|&s| self.scalar(s)).collect())
            }
            _ => Err(self.context.stop(
                Fault::unsupported("a semaphore in an index map"),
                site,
                step,
            )),
        }
    }

    fn execute(
        &mut self,
        at: usize,
        &Instruction { ref op, site }: &'p Instruction,
        bus: &mut Bus<impl Observer>,
        step: &[u64],
    ) -> Result<Flow, Fault> {
        let core = self.context.core;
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
            Op::Undefined { result, value, .. } => self.compute(*result, &Compute::Copy, &[*value]),
            Op::Parallel(_) => {}
            &Op::Load { result, place: ref place @ Place { manner, .. } } => {
                let (view, lanes) = (&self.locate(place, &bus.memory)?, &mut self.tiles[result.0]);
                if let Err(fault) = bus.memory.read(view, lanes) {
                    if manner == Manner::Indexed {
                        return Err(fault.with_note(format!(
                            "the chip's bounds checker says: \"{STRAY_GATHER}\""
                        )));
                    }
                    let Overread { part, is_inside } = &bus.memory.overread(view, lanes, fault)?;
                    part.iter()
                        .for_each(|view| bus.emit(Event::Loaded { site, view, result, manner }));
                    let is_padding = view.reaches_padding(false);
                    bus.emit(Event::Overread { site, view, result, is_inside, is_padding });
                } else {
                    bus.emit(Event::Loaded { site, view, result, manner });
                }
            }
            Op::Store { value, place, mask } => {
                let (view, enabled) =
                    (&self.locate(place, &bus.memory)?, mask.map(|mask| &self.tiles[mask.0][..]));
                let unpadded = view.reaches_padding(true).then(|| view.lanes_inside(enabled));
                let enabled = unpadded.as_deref().or(enabled);
                bus.memory.write(view, &self.tiles[value.0], enabled)?;
                let mask = enabled.map(|enabled| (*mask, enabled));
                bus.emit(Event::Stored { site, view, value: *value, mask, manner: place.manner });
                // A loop may poll with it.
                if place.peer().is_named() {
                    return Ok(Flow::Paused(Progress::Polled));
                }
            }
            Op::View { result, source, transform } => {
                self.references[result.0] = self.transform(*source, transform)?;
            }
            Op::Allocate { result, buffer } => {
                if !self.function.exposed.contains(result) {
                    self.references[result.0] = bus.allocate_scoped(core, buffer)?;
                }
            }
            Op::Release(reference) => bus.release(site, self.view(*reference)),
            Op::TakeOver { union, others } => {
                if self.displaced.insert(union.0, others) != Some(others) {
                    others.iter().for_each(|&other| bus.displace(site, self.view(other)));
                }
            }
            Op::DmaStart(dma) => {
                self.start_dma(bus, dma, site)?;
                return Ok(self.after_signal());
            }
            Op::DmaWait { semaphore, sized_by, counts_bytes } => {
                let bytes = dma::size(self.view(*sized_by));
                return match counts_bytes {
                    true => self.try_wait(bus, *semaphore, bytes, Until::Bytes, site),
                    false => self.try_wait(bus, *semaphore, bytes.min(1), Until::Signals, site),
                };
            }
            Op::SemaphoreSignal { semaphore, amount, peer } => {
                let semaphore = bus.memory.on_core(self.view(*semaphore), self.core_of(*peer)?);
                dma::signal(bus, site, &semaphore, self.scalar(*amount))?;
                return Ok(self.after_signal());
            }
            Op::SemaphoreWait { semaphore, amount } => {
                return self.try_wait(bus, *semaphore, self.scalar(*amount), Until::Signals, site);
            }
            Op::SemaphoreRead { result, semaphore } => {
                let semaphore = &self.references[semaphore.0];
                if self.polling.repeats(bus.memory.version, at, &self.tiles) {
                    let (semaphore, until) = (semaphore.clone(), Until::Change(bus.memory.version));
                    return Ok(Flow::Blocked(Box::new(Wait { semaphore, until, site })));
                }
                self.wait = None;
                let count = bus.memory.count(semaphore)?;
                self.tiles[result.0][0] = count as u32;
                bus.emit(Event::CountRead { site, semaphore, count });
                return Ok(Flow::Paused(Progress::Polled));
            }
            Op::SeedRandom(seeds) => {
                self.random = Random::seeded(seeds.iter().map(|seed| self.tiles[seed.0][0]));
            }
            Op::RandomBits { result } => {
                self.tiles[result.0].fill_with(|| (self.random.next() >> 32) as u32);
            }
            Op::MxuPush { queue, value, format } => {
                self.matrix_units.push(*queue, *format, site, &self.tiles[value.0])?
            }
            Op::MxuPop { result, queue, format } => {
                self.matrix_units.pop(*queue, *format, &mut self.tiles[result.0])?
            }
            Op::Print(parts) => printed::append(&mut bus.printed, &print::line(parts, &self.tiles)),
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

    fn after_signal(&self) -> Flow {
        let Context { takes_turns, options, .. } = self.context;
        match takes_turns && self.number == 0 && EXPLORING_SEEDS.contains(&options.seed) {
            true => Flow::Paused(Progress::Signalled),
            false => Flow::Next,
        }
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

    #[inline]
    fn locate(&self, place: &Place, memory: &Memory) -> Result<View, Fault> {
        let view = locate(place, &self.tiles, &self.references);
        match place.peer() {
            peer if peer.is_named() => Ok(memory.on_core(&view, self.core_of(peer)?)),
            _ => Ok(view),
        }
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
            Transform::Pad(shape) => Ok(source.pad(shape)),
            Transform::Squeeze(dropped) => Ok(source.squeeze(dropped)),
            Transform::Reshape(shape) => source.reinterpreted(|view| view.reshape(shape)),
            Transform::Bitcast(bits) => source.reinterpreted(|view| view.bitcast(*bits)),
        }
    }

    fn core_of(&self, Peer { device, core, subcore, is_scalar }: Peer) -> Result<u32, Fault> {
        let indices = [device, core, subcore].map(|slot| slot.map(|slot| self.scalar(slot)));
        self.context.topology.peer(self.context.core, indices, is_scalar)
    }

    fn start_dma(
        &self,
        bus: &mut Bus<impl Observer>,
        dma: &Dma,
        site: SiteId,
    ) -> Result<(), Fault> {
        let peer = self.core_of(dma.peer)?;
        let [target, semaphore] =
            &[dma.target, dma.semaphore].map(|there| bus.memory.on_core(self.view(there), peer));
        let scatters = dma.indirect.is_some_and(|it| it.scatters);
        let bytes = dma::size(if scatters { self.view(dma.source) } else { target });
        let transfer = Transfer {
            site,
            source: self.view(dma.source),
            target,
            semaphore,
            send_semaphore: dma.send_semaphore.map(|semaphore| self.view(semaphore)),
            amount: if dma.counts_bytes { bytes } else { bytes.min(1) },
            peer: dma.peer.is_named().then_some(peer),
            pipeline: None,
            rows: None,
        };
        let Some(how) = dma.indirect else { return dma::start(bus, transfer) };
        let (lanes, list) = match how.indices {
            Indices::Tile(slot) => (self.tiles[slot.0].clone(), None),
            Indices::Memory(reference) => {
                let list = self.view(reference);
                bus.memory.check_bounds(list, None, "a DMA's read")?;
                bus.emit(Event::Indexed { site, list });
                (bus.memory.lanes(list)?, Some(list))
            }
        };
        let ignored = how.ignored.map(|slot| self.scalar(slot));
        let index = |lane: u32| Some(i64::from(lane as i32)).filter(|&it| Some(it) != ignored);
        let indices = &Vec::from_iter(lanes.into_iter().map(index));
        let rows = Rows { indices, list, scatters, add: how.add };
        indirect::start(bus, Transfer { rows: Some(rows), ..transfer }, rows)
    }

    fn try_wait(
        &mut self,
        bus: &mut Bus<impl Observer>,
        semaphore: Ref,
        needed: i64,
        until: fn(i64) -> Until,
        site: SiteId,
    ) -> Result<Flow, Fault> {
        let has_given_way = self.wait.take().is_some() || !self.context.takes_turns;
        let semaphore = self.view(semaphore);
        if has_given_way && dma::try_wait(bus, Some(site), semaphore, needed)? {
            return Ok(Flow::Next);
        }
        let (semaphore, until) = (semaphore.clone(), until(needed));
        Ok(Flow::Blocked(Box::new(Wait { semaphore, until, site })))
    }
}
