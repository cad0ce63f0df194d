//! What all checks need: who is running, what each allocation is, and where findings go.

use std::ops::{Index, IndexMut};

use rustc_hash::FxHashSet;
use tilesim_isa::SiteId;
use tilesim_isa::gpu::Stretch;
use tilesim_isa::tpu::Program;

use super::doubt::Doubt;
use crate::check::{Budget, Waivers};
use crate::tpu::events::{Event, Safepoint};
use crate::tpu::grid::Grid;
use crate::tpu::memory::{self, AllocationId, View};
use crate::tpu::topology::Topology;
use crate::{Actor, Fault, Options, Party, Producer, Report, Severity, Stop};

/// Who did something, at which step, and on which line.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Stamp {
    pub site: SiteId,
    pub core: u32,
    /// As [`Grid::number`] gives it.
    pub step: u64,
}

/// It grows when an allocation's value is first changed.
#[derive(Default)]
pub(super) struct ByAllocation<T>(Vec<T>);

impl<T> Index<AllocationId> for ByAllocation<T> {
    type Output = T;

    fn index(&self, id: AllocationId) -> &T {
        &self.0[id.0]
    }
}

impl<T: Default> IndexMut<AllocationId> for ByAllocation<T> {
    #[inline]
    fn index_mut(&mut self, id: AllocationId) -> &mut T {
        if self.0.len() <= id.0 {
            self.0.resize_with(id.0 + 1, T::default);
        }
        &mut self.0[id.0]
    }
}

/// An allocation as the kernel declared it.
#[derive(Default)]
pub(super) struct Array {
    pub name: String,
    shape: memory::Index,
    pub element_bits: u64,
}

impl Array {
    pub fn bits(&self) -> u64 {
        self.shape.iter().fold(self.element_bits, |bits, &size| bits.saturating_mul(size as u64))
    }

    pub fn index(&self, bit: u64) -> Vec<i64> {
        let mut rest = (bit / self.element_bits) as i64;
        let mut index = self.shape.to_vec();
        for size in index.iter_mut().rev() {
            (*size, rest) = (rest % (*size).max(1), rest / (*size).max(1));
        }
        index
    }
}

/// An element as Python would write it.
pub(super) fn element(name: &str, index: &[i64]) -> String {
    if index.is_empty() { format!("`{name}`") } else { format!("`{name}{index:?}`") }
}

pub(super) struct Reporter<'a> {
    pub program: &'a Program,
    pub topology: Topology,
    pub waivers: Waivers,
    pub budget: Budget,
    pub arrays: ByAllocation<Array>,
    /// The running core.
    pub core: u32,
    /// By core.
    steps: Vec<u64>,
    /// By device.
    pub grids: &'a [Grid],
    pub options: &'a Options,
    report: &'a mut Report,
    /// The first finding that ends the run.
    stop: Option<Stop>,
    doubts: FxHashSet<(SiteId, Doubt)>,
}

impl<'a> Reporter<'a> {
    pub fn new(
        program: &'a Program,
        topology: Topology,
        grids: &'a [Grid],
        options: &'a Options,
        report: &'a mut Report,
    ) -> Self {
        Reporter {
            program,
            topology,
            waivers: Waivers::of(options, Producer::Mosaic),
            budget: Budget::new(Budget::LIMIT),
            arrays: ByAllocation::default(),
            core: 0,
            steps: vec![0; topology.cores() as usize],
            grids,
            options,
            report,
            stop: None,
            doubts: FxHashSet::default(),
        }
    }

    #[inline(always)]
    pub fn observe(&mut self, event: Event) {
        match event {
            Event::Operand { array, name, .. } => self.declare(array, name),
            Event::Allocated { view, buffer } => self.declare(view, &buffer.name),
            Event::Scheduled { core } => self.core = core,
            Event::StepEntered(step) => {
                self.steps[self.core as usize] = self.grid_of(self.core).number(step);
            }
            _ => {}
        }
    }

    /// Ends the run if a finding or the budget calls for that. An instruction that has begun ends first.
    #[inline(always)]
    pub fn safepoint(&mut self, point: Safepoint) -> Result<(), Stop> {
        let site = match point {
            Safepoint::Before(_) => return Ok(()),
            Safepoint::After(frame) => frame.instruction.site,
            Safepoint::BlockIndex { site, .. } | Safepoint::Window(site) => site,
            Safepoint::Step { .. } => self.program.call_site,
            Safepoint::End => {
                self.report.evidence.rest_on(self.waivers.used());
                self.program.call_site
            }
        };
        if self.stop.is_none() && self.budget.refusal().is_none() { Ok(()) } else { self.end(site) }
    }

    #[cold]
    fn end(&mut self, site: SiteId) -> Result<(), Stop> {
        let refuse = |fault: &Fault| fault.clone().at(&self.program.sites[site], Actor::Launch);
        self.stop.take().or_else(|| self.budget.refusal().map(refuse)).map_or(Ok(()), Err)
    }

    fn declare(&mut self, view: &View, name: &str) {
        let (shape, element_bits) = (view.shape(), view.element_bits.into());
        self.arrays[view.allocation] = Array { name: name.to_owned(), shape, element_bits };
    }

    pub fn is_strict(&self) -> bool {
        self.options.strict
    }

    /// What an operand has of unwritten bytes at the start.
    pub fn found_unwritten(&self, operand: AllocationId) -> &'a [Stretch] {
        self.options.unwritten.get(operand.0).map_or(&[], Vec::as_slice)
    }

    pub fn leave_unwritten(&mut self, output: AllocationId, bits: &std::ops::Range<u64>) {
        let bytes = bits.start.div_ceil(8) as usize..(bits.end / 8) as usize;
        self.report.evidence.unwritten.push((output.0, bytes));
    }

    /// Whether one core can signal another.
    pub fn cores_meet(&self) -> bool {
        self.topology.cores() > 1 && !self.program.body.exposed.is_empty()
    }

    pub fn grid_of(&self, core: u32) -> &'a Grid {
        &self.grids[self.topology.device_of(core) as usize]
    }

    pub fn now(&self, site: SiteId) -> Stamp {
        Stamp { site, core: self.core, step: self.steps[self.core as usize] }
    }

    pub fn party(&self, Stamp { site, core, step }: Stamp, action: &str) -> Party {
        let actor = self.topology.actor(core, self.grid_of(core).step(step));
        Party { site: self.program.sites[site].clone(), actor, action: action.to_owned() }
    }

    /// The running core.
    pub fn here(&self, site: SiteId, action: &str) -> Party {
        self.party(self.now(site), action)
    }

    pub fn launch(&self, site: SiteId, device: u32) -> Party {
        let actor = self.topology.place(Actor::Launch, device);
        Party { site: self.program.sites[site].clone(), actor, action: String::new() }
    }

    #[cold]
    pub fn doubt(&mut self, site: SiteId, doubt: Doubt) {
        let sites = &self.program.sites;
        if self.doubts.insert((site, doubt)) {
            let site = if sites[site].is_known() { site } else { self.program.call_site };
            self.report.evidence.doubt(&sites[site], |at| doubt.sentence(at, sites));
        }
    }

    pub fn error(&mut self, fault: Fault, at: Party, other: Option<Party>) {
        self.add(Severity::Error, fault, at, other);
    }

    pub fn add(&mut self, severity: Severity, fault: Fault, at: Party, other: Option<Party>) {
        if self.stop.is_none()
            && self.budget.refusal().is_none()
            && let Stop::Finding(mut finding) = fault.at(&at.site, Actor::Launch)
        {
            (finding.severity, finding.at, finding.other) = (severity, at, other);
            self.stop = self.report.add(*finding, self.options).err();
        }
    }
}
