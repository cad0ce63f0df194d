//! The checks of a TPU run. They watch the cores and their DMAs, and change nothing.

mod definedness;
mod lanes;
mod order;
mod races;
mod ranges;
mod registers;
mod runs;
mod semaphores;
mod written;

use rustc_hash::FxHashMap;
use tilesim_isa::SiteId;
use tilesim_isa::tpu::{Buffer, Indexing, Operand, Parameter, Program, Space};

pub(super) use self::definedness::Mark;
use self::definedness::{DEFINED, Origins};
use self::order::CoreState;
use self::races::{Touches, Watched};
pub(super) use self::ranges::Ranges;
pub(super) use self::registers::Registers;
pub(super) use self::runs::for_each_run;
use self::semaphores::Semaphores;
pub(super) use self::written::Written;
use super::grid::Grid;
use super::memory::AllocationId;
use super::topology::Topology;
use super::view::{Index, View};
use crate::{Actor, Fault, Kind, Options, Party, Report, Severity, Stop};

/// Who did something, when, and on which line.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Stamp {
    site: SiteId,
    core: u32,
    /// As [`Grid::number`] gives it.
    step: u64,
}

/// What is known about one allocation.
#[derive(Default)]
struct Record {
    name: String,
    shape: Index,
    element_bits: u64,
    marks: Ranges<Mark>,
    /// The body's last write. It is kept only if the grid has a parallel axis.
    writers: Ranges<Option<Stamp>>,
    touches: Ranges<Touches>,
    watched: Watched,
}

impl Record {
    fn new(view: &View, name: &str) -> Record {
        let (shape, element_bits) = (view.shape(), view.element_bits.into());
        Record { name: name.to_owned(), shape, element_bits, ..Record::default() }
    }

    fn bits(&self) -> u64 {
        self.shape.iter().fold(self.element_bits, |bits, &size| bits.saturating_mul(size as u64))
    }

    fn index(&self, bit: u64) -> Vec<i64> {
        let mut rest = (bit / self.element_bits) as i64;
        let mut index = self.shape.to_vec();
        for size in index.iter_mut().rev() {
            (*size, rest) = (rest % (*size).max(1), rest / (*size).max(1));
        }
        index
    }
}

/// An element as Python would write it.
fn element(name: &str, index: &[i64]) -> String {
    if index.is_empty() { format!("`{name}`") } else { format!("`{name}{index:?}`") }
}

pub(super) struct Checker<'a> {
    program: &'a Program,
    topology: Topology,
    /// By device.
    grids: &'a [Grid],
    options: &'a Options,
    report: &'a mut Report,
    /// The first finding that ends the run.
    verdict: Option<Stop>,
    /// The running core, and its step.
    core: u32,
    step: u64,
    cores: Vec<CoreState>,
    records: Vec<Record>,
    /// Each output's device, number and memory, and the line that stands for it.
    outputs: Vec<(u32, usize, AllocationId, SiteId)>,
    origins: Origins,
    semaphores: Semaphores,
    /// The step at which a core left each output block.
    left_blocks: FxHashMap<(u32, AllocationId, Index), u64>,
}

impl<'a> Checker<'a> {
    pub fn new(
        program: &'a Program,
        topology: Topology,
        grids: &'a [Grid],
        options: &'a Options,
        report: &'a mut Report,
    ) -> Self {
        Checker {
            program,
            topology,
            grids,
            options,
            report,
            verdict: None,
            core: 0,
            step: 0,
            cores: (0..topology.cores()).map(CoreState::new).collect(),
            records: Vec::new(),
            outputs: Vec::new(),
            origins: Origins::default(),
            semaphores: Semaphores::default(),
            left_blocks: FxHashMap::default(),
        }
    }

    /// Introduces the array in HBM behind the body's parameter of this number.
    pub fn add_operand(
        &mut self,
        device: u32,
        parameter: usize,
        operand: Operand,
        array: &View,
        name: &str,
    ) {
        let (id, program) = (array.allocation, self.program);
        let window = match &program.parameters[parameter] {
            Parameter::Block { window, .. } => Some(window),
            _ => None,
        };
        self.add_record(array, name);
        let can_race = match operand {
            Operand::Input(_) => window.is_none() && races::is_dma_target(&program.body, parameter),
            Operand::Output(output) => {
                let is_aliased = program.aliases.iter().any(|pair| pair.1 == output);
                if !is_aliased {
                    self.forget(array);
                }
                self.outputs.push((
                    device,
                    output,
                    id,
                    window.map_or(program.call_site, |w| w.site),
                ));
                // One pipeline alone never has two DMAs of the same block in flight.
                is_aliased
                    || (self.topology.cores_per_device > 1
                        && self.grids[device as usize].has_parallel_axis())
                    || window.is_none_or(|w| w.indexing != Indexing::Blocked)
            }
        };
        self.records[id.0].watched = if can_race { Watched::AllDmas } else { Watched::Nothing };
    }

    /// For a part of a grid: the blocks that it does not write are the business of the others.
    pub fn trust_outputs(&mut self) {
        for &(_, _, id, _) in &self.outputs {
            self.records[id.0].marks = Ranges::all(DEFINED);
        }
    }

    pub fn allocate(&mut self, view: &View, buffer: &Buffer) {
        self.add_record(view, &buffer.name);
        if buffer.space != Space::Semaphore {
            self.forget(view);
        }
    }

    fn add_record(&mut self, view: &View, name: &str) {
        let id = view.allocation.0;
        if self.records.len() <= id {
            self.records.resize_with(id + 1, Record::default);
        }
        self.records[id] = Record::new(view, name);
    }

    /// For an allocation that other cores may write to.
    pub fn expose(&mut self, view: &View) {
        self.records[view.allocation.0].watched = Watched::Everything;
    }

    /// The end of a scoped allocation that no other core reaches.
    pub fn release(&mut self, site: SiteId, view: &View) {
        self.check_semaphores(Some(view.allocation));
        self.abandon_dmas(site, view);
        self.records[view.allocation.0] = Record::default();
    }

    pub fn enter_step(&mut self, step: &[u64]) {
        self.step = self.grid_of(self.core).number(step);
    }

    fn grid_of(&self, core: u32) -> &'a Grid {
        &self.grids[self.topology.device_of(core) as usize]
    }

    pub fn leave_output_block(&mut self, array: &View, index: &Index) {
        self.left_blocks.insert((self.core, array.allocation, index.clone()), self.step);
    }

    /// For a window that does not read its blocks back.
    pub fn enter_output_block(&mut self, site: SiteId, array: &View, index: &Index) {
        let Some(&step) = self.left_blocks.get(&(self.core, array.allocation, index.clone()))
        else {
            return;
        };
        let name = &self.records[array.allocation.0].name;
        let message = format!("the block {index:?} of `{name}` is visited again after it was left");
        let fault = Fault::new(Kind::PipelineMisuse, message)
            .in_buffer(name, None)
            .with_note("an output block is not read back, so what was written to it is lost")
            .with_help(
                "make the grid axes that this index map ignores the last ones, or ask for a \
                 read-back with `pipeline_mode=pl.Buffered(2, revisit=pl.RevisitMode.ANY)`",
            );
        let now = self.now(site);
        let left = self.party(Stamp { step, ..now }, "leaves the block");
        self.error(fault, self.party(now, "enters it again"), Some(left));
    }

    /// Once every core is done.
    pub fn finish(&mut self) {
        self.check_semaphores(None);
        self.check_outputs();
    }

    /// Ends the run if a finding calls for that.
    #[inline]
    pub fn verdict(&mut self) -> Result<(), Stop> {
        self.verdict.take().map_or(Ok(()), Err)
    }

    fn now(&self, site: SiteId) -> Stamp {
        Stamp { site, core: self.core, step: self.step }
    }

    fn party(&self, Stamp { site, core, step }: Stamp, action: &str) -> Party {
        let actor = self.topology.actor(core, self.grid_of(core).step(step));
        Party { site: self.program.sites[site].clone(), actor, action: action.to_owned() }
    }

    fn launch(&self, site: SiteId) -> Party {
        Party {
            site: self.program.sites[site].clone(),
            actor: self.topology.place(Actor::Launch, self.topology.device_of(self.core)),
            action: String::new(),
        }
    }

    fn error(&mut self, fault: Fault, at: Party, other: Option<Party>) {
        self.add(Severity::Error, fault, at, other);
    }

    fn add(&mut self, severity: Severity, fault: Fault, at: Party, other: Option<Party>) {
        if self.verdict.is_none()
            && let Stop::Finding(mut finding) = fault.at(&at.site, Actor::Launch)
        {
            (finding.severity, finding.at, finding.other) = (severity, at, other);
            self.verdict = self.report.add(*finding, self.options).err();
        }
    }
}
