//! Puts into words where an undefined value has got to.

use rustc_hash::FxHashMap;
use tilesim_isa::SiteId;
use tilesim_isa::gpu::Stretch;
use tilesim_isa::tpu::{Operand, Parameter};

use super::origins::{DEFINED, Mark, Origin, USED};
use super::{Definedness, Output};
use crate::tpu::observers::reporter::{Reporter, Stamp, element};
use crate::{Fault, Kind, Party, Severity};

impl Definedness {
    /// `purpose` is what the value decides, such as "a branch".
    pub(super) fn report_dependence(
        &mut self,
        site: SiteId,
        mark: Mark,
        purpose: &str,
        run: &mut Reporter,
    ) {
        if self.origins.of(mark).overread.is_some() {
            let user = Some(run.here(site, "depends on it"));
            return self.report_overread(mark, Severity::Error, Some((purpose, user)), run);
        }
        let (fault, source) = self.blame(mark, purpose);
        let writer = self.origins.of(mark).writer.map(|stamp| (stamp, "writes it"));
        let other = writer.or(source).map(|(stamp, action)| run.party(stamp, action));
        run.error(fault, run.here(site, "depends on it"), other);
    }

    /// `sink` is what the value has reached, if anything, and on which line.
    pub(super) fn report_overread(
        &mut self,
        mark: Mark,
        severity: Severity,
        sink: Option<(&str, Option<Party>)>,
        run: &mut Reporter,
    ) {
        let Origin { buffer, read: Some((stamp, index)), overread: Some(message), .. } =
            self.origins.of(mark)
        else {
            return;
        };
        let note = match (&sink, severity) {
            (Some((destination, _)), _) => {
                format!("its value is undefined, and reaches {destination}")
            }
            (None, Severity::Warning) => {
                "its value is undefined, but decides nothing in this run".to_owned()
            }
            (None, Severity::Error) => {
                "`strict` allows no such read, even if its value is dropped".to_owned()
            }
        };
        let fault = Fault::new(Kind::OutOfBounds, message)
            .in_buffer(buffer, Some(index.clone()))
            .with_note(note)
            .with_help("clamp the index with `jnp.clip`, or guard the read with `pl.when`");
        let (at, other) = (run.party(*stamp, ""), sink.and_then(|sink| sink.1));
        if self.reported_overreads.insert(stamp.site) {
            run.add(severity, fault, at, other);
        }
    }

    /// Only at the end is it known that a line's values have reached nothing.
    pub(super) fn report_dropped_overreads(&mut self, run: &mut Reporter) {
        for mark in std::mem::take(&mut self.origins.first_overreads).into_values() {
            self.report_overread(mark, Severity::Warning, None, run);
        }
    }

    /// The fault of a value that reaches `destination`, and the line that is most to blame.
    fn blame(&self, mark: Mark, destination: &str) -> (Fault, Option<(Stamp, &'static str)>) {
        let Origin { buffer, read, first_use, writer, earlier, .. } = self.origins.of(mark);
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
            .with_help(format!(
                "{}, or mask it with `jnp.where` before this use: `0 * x` is NaN if `x` happens to be",
                match earlier {
                    Some(_) => "start the array from `jnp.zeros`",
                    None => "write it first, as under `pl.when(pl.program_id(axis) == 0)`",
                }
            )),
        };
        let fault = earlier.iter().fold(fault, |fault, it| fault.with_note(format!("it {it}")));
        let read = read.as_ref().map(|read| (read.0, "reads it"));
        (
            fault.in_buffer(buffer, index),
            first_use.map(|stamp| (stamp, "computes with it")).or(read),
        )
    }

    /// Judges what the outputs hold when the kernel has ended.
    pub(super) fn check_outputs(&mut self, run: &mut Reporter) {
        for Output { device, number, id, site } in std::mem::take(&mut self.outputs) {
            // For each mark, its first bit and how many bits have it.
            let mut found = FxHashMap::<Mark, (u64, u64)>::default();
            let (at_start, mut has_lost_values) = (run.found_unwritten(id), false);
            self.shadows[id].marks.for_each(&(0..run.arrays[id].bits()), |bits, &mark| {
                if mark == DEFINED {
                    return;
                }
                if mark & USED == 0 {
                    run.leave_unwritten(id, &bits);
                    // To pass on what came in unwritten is no fault: the next kernel finds it so too.
                    if self.origins.of(mark).earlier.is_some() {
                        return;
                    }
                    let before = Stretch::at(at_start, (bits.start / 8) as usize);
                    has_lost_values |= before.is_none_or(|it| 8 * (it.bytes.end as u64) < bits.end);
                }
                let key = if mark & USED == 0 { DEFINED } else { mark };
                found.entry(key).or_insert((bits.start, 0)).1 += bits.end - bits.start;
            });
            let mut found: Vec<_> = found.into_iter().collect();
            found.sort_by_key(|&(mark, _)| (mark == DEFINED, mark));
            for (mark, (first, bits)) in found {
                let (array, launch) = (&run.arrays[id], run.launch(site, device));
                let (name, index) = (array.name.clone(), array.index(first));
                let extent = format!(
                    "{} of the {} elements of the output `{name}`, starting at {index:?}",
                    bits.div_ceil(array.element_bits),
                    array.bits() / array.element_bits,
                );
                if mark == DEFINED {
                    let message = format!("the kernel writes no value to {extent}");
                    let fault =
                        Fault::new(Kind::Uninitialized, message).in_buffer(name, Some(index));
                    Self::report_unwritten_output(number, has_lost_values, launch, fault, run);
                } else if self.origins.of(mark).overread.is_some() {
                    self.report_overread(mark, Severity::Error, Some((&extent, None)), run);
                } else {
                    self.report_tainted_output(mark, &extent, launch, run);
                }
            }
        }
    }

    fn report_tainted_output(&self, mark: Mark, extent: &str, launch: Party, run: &mut Reporter) {
        let (fault, source) = self.blame(mark, extent);
        let at = source.map_or(launch, |(at, action)| run.party(at, action));
        let Origin { read, writer, .. } = self.origins.of(mark);
        let read = read.as_ref().map(|read| run.party(read.0, "reads it"));
        let read =
            read.filter(|read| (&read.site.file, read.site.line) != (&at.site.file, at.site.line));
        run.error(fault, at, writer.map(|writer| run.party(writer, "writes it")).or(read));
    }

    /// Where an aliased output started defined, its window has destroyed the caller's data.
    fn report_unwritten_output(
        output: usize,
        has_lost_values: bool,
        launch: Party,
        fault: Fault,
        run: &mut Reporter,
    ) {
        let is_its_window = |parameter: &Parameter| matches!(parameter, Parameter::Block { operand, .. } if *operand == Operand::Output(output));
        if has_lost_values
            && run.program.aliases.iter().any(|pair| pair.1 == output)
            && run.program.parameters.iter().any(is_its_window)
        {
            let fault = fault
                .with_note(
                    "an aliased output shares HBM with its input, but has its own block in VMEM, which \
                     starts unwritten and is written back whole",
                )
                .with_help("copy the input's block first, as in `o_ref[...] = x_ref[...]`");
            run.error(fault, launch, None);
        } else {
            let fault = fault.with_help("write every element, or discard these after the call");
            run.add(Severity::Warning, fault, launch, None);
        }
    }
}
