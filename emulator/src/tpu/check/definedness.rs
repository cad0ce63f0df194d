//! Follows values that nobody wrote, or that another parallel index left, to where they matter.

use rustc_hash::FxHashMap;
use tilesim_isa::SiteId;
use tilesim_isa::tpu::{Operand, Parameter};

use super::ranges::Ranges;
use super::runs::for_each_run;
use super::{Checker, Stamp, element};
use crate::tpu::dma::Transfer;
use crate::tpu::memory::AllocationId;
use crate::tpu::view::View;
use crate::{AccessKind, Fault, Kind, Severity};

/// An element's state: [`DEFINED`], or the number of an [`Origin`], perhaps with [`USED`].
///
/// A tile's marks are a lane each, or none at all if every lane is defined.
pub(in crate::tpu) type Mark = u32;

pub(super) const DEFINED: Mark = 0;

/// Set once a value is more than a copy of unwritten memory. The larger of two marks is the worse.
const USED: Mark = 1 << 31;

/// How an undefined value arose, the first time that it did so on these lines.
#[derive(Clone, Default)]
struct Origin {
    buffer: String,
    /// The first read, and its element.
    read: Option<(Stamp, Vec<i64>)>,
    first_use: Option<Stamp>,
    /// The write under another parallel index, if the memory was not simply unwritten.
    writer: Option<Stamp>,
}

/// There are as many origins as a kernel has buffers and lines, however long it runs.
#[derive(Default)]
pub(super) struct Origins {
    all: Vec<Origin>,
    unwritten: FxHashMap<String, Mark>,
    read: FxHashMap<(Mark, SiteId), Mark>,
    used: FxHashMap<(Mark, SiteId), Mark>,
    carried: FxHashMap<(SiteId, SiteId), Mark>,
}

fn push(all: &mut Vec<Origin>, origin: Origin) -> Mark {
    all.push(origin);
    all.len() as Mark
}

fn position(mark: Mark) -> usize {
    (mark & !USED) as usize - 1
}

impl Origins {
    fn unwritten(&mut self, buffer: &str) -> Mark {
        if let Some(&mark) = self.unwritten.get(buffer) {
            return mark;
        }
        let mark = push(&mut self.all, Origin { buffer: buffer.to_owned(), ..Origin::default() });
        self.unwritten.insert(buffer.to_owned(), mark);
        mark
    }

    fn after_read(&mut self, mark: Mark, now: Stamp, index: impl FnOnce() -> Vec<i64>) -> Mark {
        if mark == DEFINED || mark & USED != 0 || self.all[position(mark)].read.is_some() {
            return mark;
        }
        *self.read.entry((mark, now.site)).or_insert_with(|| {
            let origin = Origin { read: Some((now, index())), ..self.all[position(mark)].clone() };
            push(&mut self.all, origin)
        })
    }

    fn after_use(&mut self, mark: Mark, now: Stamp) -> Mark {
        if mark == DEFINED || mark & USED != 0 {
            return mark;
        }
        *self.used.entry((mark, now.site)).or_insert_with(|| {
            let origin = Origin { first_use: Some(now), ..self.all[position(mark)].clone() };
            push(&mut self.all, origin) | USED
        })
    }
}

impl Checker<'_> {
    /// Makes a whole allocation unwritten.
    pub fn forget(&mut self, view: &View) {
        let record = &mut self.records[view.allocation.0];
        let whole = 0..record.bits();
        record.marks.set(whole.clone(), self.origins.unwritten(&record.name));
        record.writers.set(whole, None);
    }

    /// Visits each stretch of an allocation with its first bit, and whether it is defined.
    pub fn for_each_stretch(&self, id: AllocationId, mut visit: impl FnMut(u64, bool)) {
        let record = &self.records[id.0];
        record
            .marks
            .for_each(&(0..record.bits()), |bits, &mark| visit(bits.start, mark == DEFINED));
    }

    /// Makes a whole allocation defined.
    pub fn define(&mut self, view: &View) {
        self.records[view.allocation.0].marks = Ranges::default();
    }

    pub(super) fn load(&mut self, site: SiteId, view: &View, marks: &mut Vec<Mark>) {
        self.check_race(site, AccessKind::Read, view, None);
        self.read_marks(Some(self.now(site)), view, marks);
    }

    pub(super) fn store(
        &mut self,
        site: SiteId,
        view: &View,
        mask: Option<&[u32]>,
        marks: &[Mark],
    ) {
        self.check_race(site, AccessKind::Write, view, mask);
        self.write_marks(Some(self.now(site)), view, mask, marks);
    }

    pub(super) fn copy_marks(&mut self, transfer: &Transfer) {
        let &Transfer { site, by_pipeline, source, target, .. } = transfer;
        let (now, mut marks) = ((!by_pipeline).then(|| self.now(site)), Vec::new());
        let (from, to) = (source.shape(), target.shape());
        if from == to {
            self.read_marks(now, source, &mut marks);
            return self.write_marks(now, target, None, &marks);
        }
        let common = || from.iter().zip(&to).map(|(&from, &to)| (0, from.min(to), 1));
        self.read_marks(now, &source.slice(common()), &mut marks);
        let padding = self.origins.unwritten(&self.records[target.allocation.0].name);
        self.write_marks(now, target, None, &vec![padding; target.elements() as usize]);
        self.write_marks(now, &target.slice(common()), None, &marks);
    }

    /// `reader` is absent for the pipeline. An element made of pieces is defined if any of them is.
    fn read_marks(&mut self, reader: Option<Stamp>, view: &View, marks: &mut Vec<Mark>) {
        marks.clear();
        let grid = self.grid_of(self.core);
        let (record, origins) = (&self.records[view.allocation.0], &mut self.origins);
        let lanes = view.elements() as usize;
        if record.marks.uniform() != Some(&DEFINED) {
            let mut is_tainted = false;
            for_each_run(view, None, |run| {
                record.marks.for_each(&run.bits, |_, &mark| is_tainted |= mark != DEFINED);
            });
            if is_tainted {
                marks.resize(lanes, Mark::MAX);
                for_each_run(view, None, |run| {
                    record.marks.for_each(&run.bits, |bits, &mark| {
                        let index = || record.index(bits.start);
                        let mark = reader.map_or(mark, |now| origins.after_read(mark, now, index));
                        marks[run.lanes(&bits)].iter_mut().for_each(|old| *old = mark.min(*old));
                    });
                });
            }
        }
        let Some(now) = reader.filter(|_| record.writers.uniform() != Some(&None)) else { return };
        for_each_run(view, None, |run| {
            record.writers.for_each(&run.bits, |bits, &writer| {
                let is_foreign = |old: &Stamp| {
                    old.core == now.core && !grid.share_parallel_index(old.step, now.step)
                };
                let Some(old) = writer.filter(is_foreign) else { return };
                let mark = *origins.carried.entry((old.site, now.site)).or_insert_with(|| {
                    let (buffer, read) =
                        (record.name.clone(), Some((now, record.index(bits.start))));
                    push(&mut origins.all, Origin { buffer, read, first_use: None, writer }) | USED
                });
                marks.resize(lanes, DEFINED);
                let defined = marks[run.lanes(&bits)].iter_mut().filter(|old| **old == DEFINED);
                defined.for_each(|old| *old = mark);
            });
        });
    }

    fn write_marks(
        &mut self,
        writer: Option<Stamp>,
        view: &View,
        mask: Option<&[u32]>,
        marks: &[Mark],
    ) {
        let writer = writer.filter(|_| self.grid_of(self.core).has_parallel_axis());
        let record = &mut self.records[view.allocation.0];
        let sets_marks = !marks.is_empty() || record.marks.uniform() != Some(&DEFINED);
        let sets_writers = record.writers.uniform() != Some(&writer);
        if !sets_marks && !sets_writers {
            return;
        }
        for_each_run(view, mask, |run| {
            if !marks.is_empty() {
                run.split(marks).for_each(|(bits, mark)| record.marks.set(bits, mark));
            } else if sets_marks {
                record.marks.set(run.bits.clone(), DEFINED);
            }
            if sets_writers {
                record.writers.set(run.bits.clone(), writer);
            }
        });
    }

    /// Records that the lanes' values have entered a computation.
    pub(super) fn use_marks(&mut self, site: SiteId, marks: &mut [Mark]) {
        let is_unused = |mark: &Mark| (*mark as i32) > 0;
        if !marks.iter().fold(false, |any, mark| any | is_unused(mark)) {
            return;
        }
        let (now, mut last) = (self.now(site), (DEFINED, DEFINED));
        for mark in marks.iter_mut().filter(|mark| is_unused(mark)) {
            if *mark != last.0 {
                last = (*mark, self.origins.after_use(*mark, now));
            }
            *mark = last.1;
        }
    }

    /// `purpose` is what the value decides, such as "a branch".
    pub(super) fn report_dependence(&mut self, site: SiteId, mark: Mark, purpose: &str) {
        let (fault, source) = self.blame(mark, purpose);
        let writer = self.origins.all[position(mark)].writer.map(|stamp| (stamp, "writes it"));
        let other = writer.or(source).map(|(stamp, action)| self.party(stamp, action));
        self.error(fault, self.party(self.now(site), "depends on it"), other);
    }

    /// The fault of a value that reaches `destination`, and the line that is most to blame.
    fn blame(&self, mark: Mark, destination: &str) -> (Fault, Option<(Stamp, &'static str)>) {
        let Origin { buffer, read, first_use, writer } = &self.origins.all[position(mark)];
        let index = read.as_ref().map(|read| read.1.clone());
        let place = element(buffer, index.as_deref().unwrap_or_default());
        let fault = match writer {
            Some(_) => Fault::new(
                Kind::PipelineMisuse,
                format!(
                    "{place} is carried across a parallel grid axis, and reaches {destination}"
                ),
            )
            .with_note("the indices of a parallel axis may run on different cores, in any order")
            .with_help(
                "mark the axis \"arbitrary\" in `dimension_semantics`, or write the buffer anew \
                 for each of its indices",
            ),
            None => Fault::new(
                Kind::Uninitialized,
                format!("{place} was never written, and its value reaches {destination}"),
            )
            .with_help(
                "write it first, as under `pl.when(pl.program_id(axis) == 0)`, or mask it with \
                 `jnp.where` before this use: `0 * x` is NaN if `x` happens to be",
            ),
        };
        let read = read.as_ref().map(|read| (read.0, "reads it"));
        (
            fault.in_buffer(buffer, index),
            first_use.map(|stamp| (stamp, "computes with it")).or(read),
        )
    }

    /// Judges what the outputs hold when the kernel has ended.
    pub(super) fn check_outputs(&mut self) {
        for (device, output, id, site) in self.outputs.clone() {
            self.switch_to(device * self.topology.cores_per_device);
            let record = &self.records[id.0];
            // For each mark, its first bit and how many bits have it.
            let mut found = FxHashMap::<Mark, (u64, u64)>::default();
            record.marks.for_each(&(0..record.bits()), |bits, &mark| {
                if mark != DEFINED {
                    let key = if mark & USED == 0 { DEFINED } else { mark };
                    found.entry(key).or_insert((bits.start, 0)).1 += bits.end - bits.start;
                }
            });
            let mut found: Vec<_> = found.into_iter().collect();
            found.sort_by_key(|&(mark, _)| (mark == DEFINED, mark));
            for (mark, (first, bits)) in found {
                let record = &self.records[id.0];
                let (name, index) = (record.name.clone(), record.index(first));
                let extent = format!(
                    "{} of the {} elements of the output `{name}`, starting at {index:?}",
                    bits.div_ceil(record.element_bits),
                    record.bits() / record.element_bits,
                );
                if mark == DEFINED {
                    let message = format!("the kernel writes no value to {extent}");
                    let fault =
                        Fault::new(Kind::Uninitialized, message).in_buffer(name, Some(index));
                    self.report_unwritten_output(output, site, fault);
                } else {
                    self.report_tainted_output(mark, &extent, site);
                }
            }
        }
    }

    fn report_tainted_output(&mut self, mark: Mark, extent: &str, site: SiteId) {
        let (fault, source) = self.blame(mark, extent);
        let at = source.map_or_else(|| self.launch(site), |(at, action)| self.party(at, action));
        let Origin { read, writer, .. } = &self.origins.all[position(mark)];
        let read = read.as_ref().map(|read| self.party(read.0, "reads it"));
        let read =
            read.filter(|read| (&read.site.file, read.site.line) != (&at.site.file, at.site.line));
        self.error(fault, at, writer.map(|writer| self.party(writer, "writes it")).or(read));
    }

    /// An aliased output started defined, so its window has destroyed the caller's data.
    fn report_unwritten_output(&mut self, output: usize, site: SiteId, fault: Fault) {
        let is_its_window = |parameter: &Parameter| matches!(parameter, Parameter::Block { operand, .. } if *operand == Operand::Output(output));
        if self.program.aliases.iter().any(|pair| pair.1 == output)
            && self.program.parameters.iter().any(is_its_window)
        {
            let fault = fault
                .with_note(
                    "an aliased output shares HBM with its input, but not its window, which \
                     starts unwritten and is written back whole",
                )
                .with_help("copy the input's block first, as in `o_ref[...] = x_ref[...]`");
            self.error(fault, self.launch(site), None);
        } else {
            let fault = fault.with_help("write every element, or discard these after the call");
            self.add(Severity::Warning, fault, self.launch(site), None);
        }
    }
}
