//! Follows values that nobody wrote, that another parallel index left, or that were read out of
//! bounds, to where they matter.

mod lanes;
mod origins;
mod registers;
mod report;

use rustc_hash::FxHashSet;
use tilesim_isa::SiteId;
use tilesim_isa::gpu::Stretch;
use tilesim_isa::tpu::{Operand, Parameter, Slot, Space};

use self::origins::{DEFINED, Mark, Origins};
use self::registers::Registers;
use super::reporter::{ByAllocation, Reporter, Stamp};
use crate::check::{Budget, Ranges};
use crate::tpu::events::{Event, Rows, Safepoint, Transfer};
use crate::tpu::memory::{AllocationId, View, for_each_run};
use crate::{AccessKind, Severity};

#[derive(Default)]
struct Shadow {
    marks: Ranges<Mark>,
    /// The body's last write. It is kept only if the grid has a parallel axis.
    writers: Ranges<Option<Stamp>>,
}

struct Output {
    device: u32,
    number: usize,
    id: AllocationId,
    /// The line that stands for it.
    site: SiteId,
}

#[derive(Default)]
pub(super) struct Definedness {
    /// For a part of a grid: the blocks that it does not write are the business of the others.
    pub trusts_outputs: bool,
    shadows: ByAllocation<Shadow>,
    origins: Origins,
    outputs: Vec<Output>,
    /// The arrays of the scalar prefetch, on a single device.
    scalars: Vec<(Operand, AllocationId)>,
    /// The lines whose reads out of bounds have been reported.
    reported_overreads: FxHashSet<SiteId>,
    /// Those of each function on each core, and which are the running function's.
    registers: Vec<Registers>,
    running: usize,
}

impl Definedness {
    #[inline(always)]
    pub fn observe(&mut self, event: Event, run: &mut Reporter) {
        match event {
            Event::Operand { device, parameter, operand, array, .. } => {
                self.add_operand(device, parameter, operand, array, run);
            }
            Event::Called { number, function } => {
                self.running = number * run.topology.cores() as usize + run.core as usize;
                if self.registers.len() <= self.running {
                    self.registers.resize_with(self.running + 1, Registers::default);
                }
                self.registers[self.running].fit(function, &mut run.budget);
            }
            Event::Allocated { view, buffer } if buffer.space == Space::Semaphore => {
                self.define(view, run)
            }
            Event::Allocated { view, .. } | Event::Poisoned(view) => self.forget(view, run),
            Event::Bound { parameter: Parameter::Scalars { operand, .. }, view } => {
                self.define(view, run);
                if let Some(&(_, array)) = self.scalars.iter().find(|it| it.0 == *operand) {
                    self.inherit(array, view, run);
                }
            }
            Event::Released { view, .. } => self.define(view, run),
            Event::Loaded { site, view, result, .. } => self.load(site, view, result, run),
            Event::Overread { site, view, result, is_inside, is_padding } => {
                self.overread(site, view, result, is_inside, is_padding, run);
            }
            Event::Stored { site, view, value, mask, .. } => {
                self.store(site, view, value, mask, run)
            }
            Event::Indexed { site, list } => {
                let (now, mut marks) = (Some(run.now(site)), Vec::new());
                self.shadows[list.allocation].read(now, list, &mut marks, &mut self.origins, run);
                if let Some(mark) = marks.into_iter().find(|&mark| mark != DEFINED) {
                    self.report_dependence(site, mark, "a DMA's address", run);
                }
            }
            Event::DmaStarted(transfer) if transfer.amount != 0 => self.transfer(transfer, run),
            _ => {}
        }
    }

    #[inline(always)]
    pub fn safepoint(&mut self, point: Safepoint, run: &mut Reporter) {
        let (site, (mark, purpose)) = match point {
            Safepoint::Before(frame) => {
                let registers = &mut self.registers[self.running];
                (frame.instruction.site, registers.follow(frame, &mut self.origins, run))
            }
            Safepoint::BlockIndex { site, index_map } => {
                (site, (self.registers[self.running].worst(&index_map.results), "a block index"))
            }
            Safepoint::End => {
                self.check_outputs(run);
                return self.report_dropped_overreads(run);
            }
            _ => return,
        };
        if mark != DEFINED {
            self.report_dependence(site, mark, purpose, run);
        }
    }

    /// Visits each stretch of an allocation's first `bits` with its start, and whether it is defined.
    pub fn for_each_stretch(&self, id: AllocationId, bits: u64, mut visit: impl FnMut(u64, bool)) {
        self.shadows[id]
            .marks
            .for_each(&(0..bits), |bits, &mark| visit(bits.start, mark == DEFINED));
    }

    fn add_operand(
        &mut self,
        device: u32,
        parameter: usize,
        operand: Operand,
        array: &View,
        run: &mut Reporter,
    ) {
        self.define(array, run);
        self.inherit(array.allocation, array, run);
        if let (Parameter::Scalars { .. }, 1) =
            (&run.program.parameters[parameter], run.topology.devices)
        {
            self.scalars.push((operand, array.allocation));
        }
        let (program, Operand::Output(number)) = (run.program, operand) else { return };
        if !self.trusts_outputs && !program.aliases.iter().any(|pair| pair.1 == number) {
            self.forget(array, run);
        }
        let site = match &program.parameters[parameter] {
            Parameter::Block { window, .. } => window.site,
            _ => program.call_site,
        };
        self.outputs.push(Output { device, number, id: array.allocation, site });
    }

    /// Marks what `operand` came with of unwritten bytes in `view`, which is all of it or a copy.
    fn inherit(&mut self, operand: AllocationId, view: &View, run: &mut Reporter) {
        for Stretch { bytes, origin } in run.found_unwritten(operand) {
            let mark = self.origins.inherited(&run.arrays[view.allocation].name, origin);
            let bits = 8 * bytes.start as u64..8 * bytes.end as u64;
            self.shadows[view.allocation].marks.set(bits, mark, &mut run.budget);
        }
    }

    /// Makes a whole allocation unwritten.
    fn forget(&mut self, view: &View, run: &mut Reporter) {
        let (shadow, array) = (&mut self.shadows[view.allocation], &run.arrays[view.allocation]);
        shadow.marks.set(0..array.bits(), self.origins.unwritten(&array.name), &mut run.budget);
        shadow.writers.set(0..array.bits(), None, &mut run.budget);
    }

    /// Makes a whole allocation defined.
    fn define(&mut self, view: &View, run: &mut Reporter) {
        let shadow = &mut self.shadows[view.allocation];
        shadow.marks.clear(&mut run.budget);
        shadow.writers.clear(&mut run.budget);
    }

    fn load(&mut self, site: SiteId, view: &View, result: Slot, run: &mut Reporter) {
        let marks = &mut self.registers[self.running].tiles[result.0];
        self.shadows[view.allocation].read(
            Some(run.now(site)),
            view,
            marks,
            &mut self.origins,
            run,
        );
    }

    #[cold]
    fn overread(
        &mut self,
        site: SiteId,
        view: &View,
        result: Slot,
        is_inside: &[bool],
        is_padding: bool,
        run: &mut Reporter,
    ) {
        let (now, array) = (run.now(site), &run.arrays[view.allocation]);
        let outside = if is_padding {
            let unwritten = self.origins.unwritten(&array.name);
            self.origins.after_read(unwritten, now, || view.stray_element(None).unwrap_or_default())
        } else {
            self.origins.overread(now, array, view)
        };
        let marks = &mut self.registers[self.running].tiles[result.0];
        let mut inside = std::mem::take(marks).into_iter();
        marks.extend(is_inside.iter().map(|&is_inside| match is_inside {
            true => inside.next().unwrap_or(DEFINED),
            false => outside,
        }));
        if run.is_strict() && !is_padding {
            self.report_overread(outside, Severity::Error, None, run);
        }
    }

    fn store(
        &mut self,
        site: SiteId,
        view: &View,
        value: Slot,
        mask: Option<(Option<Slot>, &[u32])>,
        run: &mut Reporter,
    ) {
        let (now, tiles) = (run.now(site), &self.registers[self.running].tiles);
        let mut marks = std::borrow::Cow::from(&tiles[value.0]);
        if let Some((Some(mask), _)) = mask
            && let choice @ [_, ..] = &tiles[mask.0][..]
        {
            marks.to_mut().resize(choice.len(), DEFINED);
            self.origins.worsen_by_use(now, marks.to_mut(), choice);
        }
        self.shadows[view.allocation].write(Some(now), view, mask.map(|mask| mask.1), &marks, run);
    }

    fn transfer(&mut self, transfer: &Transfer, run: &mut Reporter) {
        let &Transfer { site, source, pipeline, rows, .. } = transfer;
        let now = pipeline.is_none().then(|| run.now(site));
        match (rows, now) {
            (Some(Rows { add: Some(_), .. }), Some(now)) => {
                transfer.for_each_pair(|from, to| self.add(now, from, to, run))
            }
            (Some(_), _) if self.shadows[source.allocation].marks.uniform() == Some(&DEFINED) => {
                transfer.for_each_region(AccessKind::Write, |view, _| {
                    self.shadows[view.allocation].write(now, view, None, &[], run);
                });
            }
            _ => transfer.for_each_pair(|from, to| self.copy(now, from, to, run)),
        }
    }

    fn add(&mut self, now: Stamp, source: &View, target: &View, run: &mut Reporter) {
        let mut sums = Vec::new();
        for view in [source, target] {
            let mut marks = Vec::new();
            self.shadows[view.allocation].read(Some(now), view, &mut marks, &mut self.origins, run);
            sums.resize(marks.len().max(sums.len()), DEFINED);
            self.origins.worsen_by_use(now, &mut sums, &marks);
        }
        self.shadows[target.allocation].write(Some(now), target, None, &sums, run);
    }

    fn copy(&mut self, now: Option<Stamp>, source: &View, target: &View, run: &mut Reporter) {
        let mut marks = Vec::new();
        let common = source.common_part(target);
        let [from, to] = common.as_ref().map_or([source, target], |views| views.each_ref());
        self.shadows[source.allocation].read(now, from, &mut marks, &mut self.origins, run);
        let shadow = &mut self.shadows[target.allocation];
        if common.is_some() {
            let (padding, mut all) =
                (self.origins.unwritten(&run.arrays[target.allocation].name), Vec::new());
            if fill(&mut all, target.elements(), padding, &mut run.budget) {
                shadow.write(now, target, None, &all, run);
            }
        }
        shadow.write(now, to, None, &marks, run);
    }
}

/// Gives `marks` so many lanes, if there is room for them: a DMA may be as large as an array.
fn fill(marks: &mut Vec<Mark>, lanes: u64, mark: Mark, budget: &mut Budget) -> bool {
    let bytes = lanes * size_of::<Mark>() as u64;
    let has_room = budget.charge(bytes);
    budget.refund(bytes);
    if has_room {
        marks.resize(lanes as usize, mark);
    }
    has_room
}

impl Shadow {
    /// `reader` is absent for the pipeline. An element made of pieces is defined if any of them is.
    fn read(
        &self,
        reader: Option<Stamp>,
        view: &View,
        marks: &mut Vec<Mark>,
        origins: &mut Origins,
        run: &mut Reporter,
    ) {
        marks.clear();
        let grid = run.grid_of(run.core);
        let (array, budget) = (&run.arrays[view.allocation], &mut run.budget);
        if self.marks.uniform() != Some(&DEFINED) {
            let mut is_tainted = false;
            for_each_run(view, None, |span| {
                self.marks.for_each(&span.bits, |_, &mark| is_tainted |= mark != DEFINED);
            });
            if is_tainted && fill(marks, view.elements(), Mark::MAX, budget) {
                for_each_run(view, None, |span| {
                    self.marks.for_each(&span.bits, |bits, &mark| {
                        let index = || array.index(bits.start);
                        let mark = reader.map_or(mark, |now| origins.after_read(mark, now, index));
                        marks[span.lanes(&bits)].iter_mut().for_each(|old| *old = mark.min(*old));
                    });
                });
            }
        }
        let Some(now) = reader.filter(|_| self.writers.uniform() != Some(&None)) else { return };
        let is_foreign =
            |old: &Stamp| old.core == now.core && !grid.share_parallel_index(old.step, now.step);
        for_each_run(view, None, |span| {
            self.writers.for_each(&span.bits, |bits, &writer| {
                if let Some(writer) = writer.filter(is_foreign)
                    && fill(marks, view.elements(), DEFINED, budget)
                {
                    let mark = origins.carried(writer, now, array, bits.start);
                    let defined =
                        marks[span.lanes(&bits)].iter_mut().filter(|old| **old == DEFINED);
                    defined.for_each(|old| *old = mark);
                }
            });
        });
    }

    fn write(
        &mut self,
        writer: Option<Stamp>,
        view: &View,
        mask: Option<&[u32]>,
        marks: &[Mark],
        run: &mut Reporter,
    ) {
        let writer = writer.filter(|_| run.grid_of(run.core).has_parallel_axis());
        let sets_marks = !marks.is_empty() || self.marks.uniform() != Some(&DEFINED);
        let (sets_writers, budget) = (self.writers.uniform() != Some(&writer), &mut run.budget);
        if !sets_marks && !sets_writers {
            return;
        }
        for_each_run(view, mask, |span| {
            if !marks.is_empty() {
                span.split(marks).for_each(|(bits, mark)| self.marks.set(bits, mark, budget));
            } else if sets_marks {
                self.marks.set(span.bits.clone(), DEFINED, budget);
            }
            if sets_writers {
                self.writers.set(span.bits.clone(), writer, budget);
            }
        });
    }
}
