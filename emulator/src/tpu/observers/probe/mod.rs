//! What a probe sees of a TPU's run.

mod numbers;
mod snapshot;
mod timeline;

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use tilesim_isa::gpu::ElementLayout;
use tilesim_isa::tpu::{Buffer, Instruction, Op, Parameter, Program, Space};
use tilesim_isa::{SiteId, Sites};

use self::timeline::Signals;
use super::definedness::Definedness;
use crate::check::{Budget, Ranges};
use crate::probe::{Moment, Probe};
use crate::tpu::events::{Event, Frame, Safepoint, Staged};
use crate::tpu::memory::{AllocationId, Memory, View, for_each_run};
use crate::tpu::topology::Topology;
use crate::{AccessKind, Actor, Options, Stop};

/// What a snapshot is made from. Definedness is absent if checks are off.
type State<'s, 'm> = (&'s Memory<'m>, Option<&'s Definedness>);

pub(super) struct Probed<'a> {
    probe: &'a Probe,
    options: &'a Options,
    budget: Budget,
    sites: Arc<Sites>,
    call_site: SiteId,
    topology: Topology,
    /// The running core, and its instruction's line. The pipeline has none.
    core: u32,
    site: SiteId,
    /// The last known line that each core has run in its present step.
    lines: Vec<SiteId>,
    buffers: BTreeMap<AllocationId, Tracked>,
    signals: Signals,
    /// Watched writes that have not been announced: the watch, the buffer and the line.
    hits: Vec<(usize, AllocationId, SiteId)>,
    /// The running instruction's operands, if the probe stops at what it may make of them.
    operands: Vec<Vec<u32>>,
}

struct Tracked {
    buffer: Buffer,
    core: u32,
    writers: Ranges<Option<SiteId>>,
    /// Whether it is the buffer of a window that the body does not see at this step.
    is_spare: bool,
    watched: Vec<(usize, Range<u64>)>,
}

impl Tracked {
    fn layout(&self) -> Option<ElementLayout> {
        let Buffer { dtype, shape, .. } = &self.buffer;
        Some(ElementLayout::dense((*dtype)?, shape.clone()))
            .filter(|it| it.fits(self.buffer.bytes()))
    }
}

impl<'a> Probed<'a> {
    pub fn new(program: &Program, topology: Topology, options: &'a Options) -> Option<Box<Self>> {
        Some(Box::new(Probed {
            probe: options.probe.as_deref()?,
            options,
            budget: Budget::new(Budget::LIMIT),
            sites: Arc::new(program.sites.clone()),
            call_site: program.call_site,
            topology,
            core: 0,
            site: SiteId::UNKNOWN,
            lines: vec![SiteId::UNKNOWN; topology.cores() as usize],
            buffers: BTreeMap::new(),
            signals: Signals::default(),
            hits: Vec::new(),
            operands: Vec::new(),
        }))
    }

    #[cold]
    pub fn observe(&mut self, event: Event, memory: &Memory) {
        match event {
            Event::Scheduled { core } => self.core = core,
            Event::Allocated { view, buffer } => self.track_buffer(view.allocation, buffer),
            Event::Bound { parameter, view } => self.bind(parameter, view),
            Event::Poisoned(view) => self.forget(view.allocation),
            Event::Released { view, .. } => {
                self.forget(view.allocation);
                self.buffers.remove(&view.allocation);
            }
            Event::Stored { site, view, mask, .. } => {
                self.note_write(site, view, mask.map(|mask| mask.1))
            }
            Event::DmaStarted(transfer) => {
                self.record_dma(transfer, memory);
                transfer.for_each_region(AccessKind::Write, |view, _| {
                    self.note_write(transfer.site, view, None)
                });
            }
            Event::Signalled { site, semaphore, amount } => {
                self.record_signal(site, semaphore, amount)
            }
            Event::Awaited { semaphore, amount, .. } => self.record_wait(semaphore, amount),
            Event::Stuck { core, site, semaphore } => self.record_stuck(core, site, semaphore),
            _ => {}
        }
    }

    #[cold]
    pub fn safepoint(&mut self, point: Safepoint, state: State) -> Result<(), Stop> {
        if let Some(fault) = self.budget.refusal() {
            return Err(fault.clone().at(&self.sites[self.call_site], Actor::Launch));
        }
        match point {
            Safepoint::Before(frame) => self.before(frame, state),
            Safepoint::After(frame) => self.after(frame, state),
            Safepoint::Step { step, windows } => self.enter_step(step, &windows(), state),
            _ => Ok(()),
        }
    }

    pub fn offer(&self, moment: Option<Moment>, state: State) {
        self.probe.offer_memory(moment, || self.snapshot(state));
    }

    fn track_buffer(&mut self, id: AllocationId, buffer: &Buffer) {
        let (core, writers, watched) = (self.core, Ranges::default(), Vec::new());
        let mut new = Tracked { buffer: buffer.clone(), core, writers, is_spare: false, watched };
        for (watch, index) in self.probe.watches_of(&buffer.name) {
            let bits = index.map_or(Some(0..u64::MAX), |index| {
                let first = new.layout()?.bit_of(index)?;
                Some(first..first + u64::from(buffer.element_bits))
            });
            new.watched.extend(bits.map(|bits| (watch, bits)));
        }
        self.buffers.insert(id, new);
    }

    fn bind(&mut self, parameter: &Parameter, view: &View) {
        let id = view.allocation;
        match parameter {
            // Only an operand that the caller has pinned in the chip's own memory is shown.
            Parameter::Whole { buffer, .. }
                if buffer.space != Space::Hbm && !self.buffers.contains_key(&id) =>
            {
                self.track_buffer(id, buffer);
            }
            Parameter::Block { .. } => self.set_spare(id, true),
            Parameter::Scalars { .. } => self.note_write(self.call_site, view, None),
            _ => {}
        }
    }

    fn set_spare(&mut self, id: AllocationId, is_spare: bool) {
        self.buffers.entry(id).and_modify(|tracked| tracked.is_spare = is_spare);
    }

    fn forget(&mut self, id: AllocationId) {
        self.buffers.entry(id).and_modify(|tracked| tracked.writers.clear(&mut self.budget));
    }

    fn note_write(&mut self, site: SiteId, view: &View, mask: Option<&[u32]>) {
        let Some(Tracked { writers, watched, .. }) = self.buffers.get_mut(&view.allocation) else {
            return;
        };
        for_each_run(view, mask, |run| {
            writers.set(run.bits.clone(), Some(site), &mut self.budget);
            for (watch, bits) in &*watched {
                let hit = (*watch, view.allocation, site);
                if bits.start < run.bits.end
                    && run.bits.start < bits.end
                    && !self.hits.contains(&hit)
                {
                    self.hits.push(hit);
                }
            }
        });
    }

    fn before(&mut self, frame: Frame, state: State) -> Result<(), Stop> {
        let &Instruction { ref op, site } = frame.instruction;
        self.site = site;
        self.operands.clear();
        if let Op::Compute { function, operands, .. } = op
            && self.probe.stops_at_nan
            && numbers::may_overflow(function)
        {
            self.operands.extend(operands.iter().map(|slot| frame.tiles[slot.0].clone()));
        }
        if !self.sites[site].is_known() {
            return Ok(());
        }
        let from = std::mem::replace(&mut self.lines[self.core as usize], site);
        let entered = self.probe.watches_entered(&self.sites[from], &self.sites[site]);
        entered.into_iter().try_for_each(|watch| self.hit(watch, site, frame.step, state))
    }

    fn after(&mut self, frame: Frame, state: State) -> Result<(), Stop> {
        let &Instruction { ref op, site } = frame.instruction;
        self.record_instruction(frame, state.0);
        self.offer(None, state);
        self.site = SiteId::UNKNOWN;
        if let Op::Compute { result, function, .. } = op
            && !self.operands.is_empty()
            && let Some(made) = numbers::made_by(function, &self.operands, &frame.tiles[result.0])
        {
            let actor = self.topology.actor(self.core, frame.step.to_vec());
            made.stop(&self.sites[site], actor, self.options)?;
        }
        self.announce_writes(frame.step, state)
    }

    fn enter_step(&mut self, step: &[u64], windows: &[Staged], state: State) -> Result<(), Stop> {
        self.lines[self.core as usize] = SiteId::UNKNOWN;
        for Staged { buffers, active, .. } in windows {
            for (slot, &id) in buffers.iter().enumerate() {
                self.set_spare(id, slot != *active);
            }
        }
        self.record_step(step, windows);
        self.announce_writes(step, state)
    }

    /// A prefetch is announced at the step that gets to see it.
    fn announce_writes(&mut self, step: &[u64], state: State) -> Result<(), Stop> {
        let is_due =
            |hit: &mut (_, AllocationId, _)| self.buffers.get(&hit.1).is_none_or(|it| !it.is_spare);
        let due: Vec<_> = self.hits.extract_if(.., is_due).collect();
        due.into_iter().try_for_each(|(watch, _, site)| self.hit(watch, site, step, state))
    }

    fn hit(&self, watch: usize, site: SiteId, step: &[u64], state: State) -> Result<(), Stop> {
        let actor = self.topology.actor(self.core, step.to_vec());
        self.probe.hit(watch, actor, &self.sites[site], || self.snapshot(state))
    }
}
