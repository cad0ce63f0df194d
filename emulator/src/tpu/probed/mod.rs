//! What a probe sees of a TPU's run.

mod events;
mod numbers;
mod snapshot;

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use tilesim_isa::gpu::ElementLayout;
use tilesim_isa::tpu::{Buffer, Instruction, Op, Program, Space};
use tilesim_isa::{SiteId, Sites};

use self::events::Signals;
use super::check::{Ranges, for_each_run};
use super::memory::{AllocationId, Memory};
use super::pipeline::Pipeline;
use super::topology::Topology;
use super::view::View;
use crate::probe::{Moment, Probe};
use crate::{Options, Stop};

pub(super) struct Probed {
    probe: Arc<Probe>,
    options: Options,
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

impl Probed {
    pub fn new(program: &Program, topology: Topology, options: &Options) -> Option<Box<Probed>> {
        Some(Box::new(Probed {
            probe: Arc::clone(options.probe.as_ref()?),
            options: options.clone(),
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

    pub fn switch_to(&mut self, core: u32) {
        (self.core, self.site) = (core, SiteId::UNKNOWN);
    }

    pub fn allocate(&mut self, core: u32, id: AllocationId, buffer: &Buffer) {
        let (writers, watched) = (Ranges::default(), Vec::new());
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

    /// Only one that the caller has pinned in the chip's own memory is shown.
    pub fn add_operand(&mut self, core: u32, id: AllocationId, buffer: &Buffer) {
        if buffer.space != Space::Hbm && !self.buffers.contains_key(&id) {
            self.allocate(core, id, buffer);
        }
    }

    pub fn release(&mut self, id: AllocationId) {
        self.buffers.remove(&id);
    }

    pub fn set_spare(&mut self, id: AllocationId, is_spare: bool) {
        self.buffers.entry(id).and_modify(|tracked| tracked.is_spare = is_spare);
    }

    pub fn forget(&mut self, id: AllocationId) {
        self.buffers.entry(id).and_modify(|tracked| tracked.writers = Ranges::default());
    }

    pub fn note_write(&mut self, site: SiteId, view: &View, mask: Option<&[u32]>) {
        let Some(Tracked { writers, watched, .. }) = self.buffers.get_mut(&view.allocation) else {
            return;
        };
        for_each_run(view, mask, |run| {
            writers.set(run.bits.clone(), Some(site));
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
}

impl Memory<'_> {
    fn probed(&mut self) -> &mut Probed {
        self.probed.as_mut().expect("only a probed run comes here")
    }

    pub fn offer_to_probe(&self, moment: Option<Moment>) {
        self.probed.iter().for_each(|it| it.probe.offer_memory(moment, || it.snapshot(self)));
    }

    #[cold]
    pub fn before_probed(
        &mut self,
        &Instruction { ref op, site }: &Instruction,
        tiles: &[Vec<u32>],
        step: &[u64],
    ) -> Result<(), Stop> {
        let probed = self.probed();
        probed.site = site;
        probed.operands.clear();
        if let Op::Compute { function, operands, .. } = op
            && probed.probe.stops_at_nan
            && numbers::may_overflow(function)
        {
            probed.operands.extend(operands.iter().map(|slot| tiles[slot.0].clone()));
        }
        if !probed.sites[site].is_known() {
            return Ok(());
        }
        let from = std::mem::replace(&mut probed.lines[probed.core as usize], site);
        let entered = probed.probe.watches_entered(&probed.sites[from], &probed.sites[site]);
        entered.into_iter().try_for_each(|watch| self.hit(watch, site, step))
    }

    #[cold]
    pub fn after_probed(
        &mut self,
        &Instruction { ref op, site }: &Instruction,
        tiles: &[Vec<u32>],
        references: &[View],
        step: &[u64],
    ) -> Result<(), Stop> {
        self.record_instruction(op, references);
        self.offer_to_probe(None);
        let probed = self.probed();
        probed.site = SiteId::UNKNOWN;
        if let Op::Compute { result, function, .. } = op
            && !probed.operands.is_empty()
            && let Some(made) = numbers::made_by(function, &probed.operands, &tiles[result.0])
        {
            let actor = probed.topology.actor(probed.core, step.to_vec());
            made.stop(&probed.sites[site], actor, &probed.options)?;
        }
        self.announce_writes(step)
    }

    #[cold]
    pub fn enter_probed_step(&mut self, pipeline: &Pipeline) -> Result<(), Stop> {
        let probed = self.probed();
        probed.lines[probed.core as usize] = SiteId::UNKNOWN;
        for (buffers, active, _) in pipeline.slots() {
            for (slot, id) in buffers.into_iter().enumerate() {
                probed.set_spare(id, slot != active);
            }
        }
        probed.record_step(pipeline);
        self.announce_writes(pipeline.step())
    }

    /// A prefetch is announced at the step that gets to see it.
    fn announce_writes(&mut self, step: &[u64]) -> Result<(), Stop> {
        let Probed { hits, buffers, .. } = self.probed();
        let is_due =
            |hit: &mut (_, AllocationId, _)| buffers.get(&hit.1).is_none_or(|it| !it.is_spare);
        let due: Vec<_> = hits.extract_if(.., is_due).collect();
        due.into_iter().try_for_each(|(watch, _, site)| self.hit(watch, site, step))
    }

    fn hit(&self, watch: usize, site: SiteId, step: &[u64]) -> Result<(), Stop> {
        let Some(probed) = &self.probed else { return Ok(()) };
        let actor = probed.topology.actor(probed.core, step.to_vec());
        probed.probe.hit(watch, actor, &probed.sites[site], || probed.snapshot(self))
    }
}
