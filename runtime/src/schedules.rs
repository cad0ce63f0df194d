//! What follows a launch that has ended without being proved: more schedules, and `require`.

use std::collections::HashSet;
use std::sync::Arc;

use tilesim_emulator::gpu::{Journal, Lent};
use tilesim_emulator::probe::Probe;
use tilesim_emulator::{Actor, EXPLORING_SEEDS, Fault, Kind, has_room};
use tilesim_isa::gpu::heap;
use tilesim_isa::number::{Dtype, Float};

use crate::writes::Writes;
use crate::{Buffers, Error, Finding, Launch, Options, Reason, Report, Severity, Unsupported};

/// The first element that another schedule leaves with other bits.
pub(crate) struct Difference {
    /// Among the outputs of all devices.
    buffer: usize,
    /// In row-major order.
    element: u64,
    /// After the launch's own run, and after the other.
    bits: [u64; 2],
}

type Rerun = Result<Option<Difference>, Error>;

/// Comes after a launch's own run has ended. `rerun` runs it from the same inputs, and leaves the
/// buffers as the first run did, whatever happens.
pub(crate) fn judge(
    launch: &Launch,
    options: &Options,
    report: &mut Report,
    rerun: impl FnMut(&Options, &mut Report) -> Rerun,
) -> Result<(), Error> {
    let reasons = report.verdict.as_ref().map(|it| it.reasons.clone()).unwrap_or_default();
    if reasons.is_empty() {
        return Ok(());
    }
    if let Some((seed, difference)) = explore(options, report, rerun)? {
        let mut finding = with_reasons(difference.fault(launch, [options.seed, seed]), &reasons);
        finding.seed = Some(seed);
        match options.stops_at(&finding) {
            _ if options.ignores(&finding) => {}
            true => return Err(Error::Finding(finding)),
            // Even with checks off, since the comparison was asked for.
            false => report.findings.push(*finding),
        }
    }
    if options.require.is_none() {
        return Ok(());
    }
    let message =
        format!("`{}` is required to be deterministic, and that is not proved", launch.name);
    let help = match options.schedules {
        0 => "remove these causes; `schedules=16` looks for two schedules that differ",
        _ => {
            "remove these causes; the schedules that were tried agree, but that does not prove that all do"
        }
    };
    Err(Error::Finding(with_reasons(Fault::new(Kind::Unproved, message).with_help(help), &reasons)))
}

/// Adds the new findings of the other schedules. Unless one is an error, it returns the first
/// difference with its seed.
fn explore(
    options: &Options,
    report: &mut Report,
    mut rerun: impl FnMut(&Options, &mut Report) -> Rerun,
) -> Result<Option<(u64, Difference)>, Error> {
    let (mut first, known) = (None, report.findings.len());
    for seed in EXPLORING_SEEDS.take(options.schedules as usize) {
        if options.interrupt.is_requested() {
            return Err(Error::Interrupted);
        }
        let mut own = Report::default();
        let result = rerun(&under(options, seed), &mut own);
        let seen: HashSet<_> = report.findings.iter().map(Finding::identity).collect();
        let is_new: Vec<_> = own.findings.iter().map(|it| !seen.contains(&it.identity())).collect();
        for (mut finding, _) in own.findings.into_iter().zip(is_new).filter(|it| it.1) {
            finding.seed = Some(seed);
            report.findings.push(finding);
        }
        let difference = result.map_err(|error| blame(error, seed))?;
        first = first.or(difference.map(|it| (seed, it)));
    }
    let has_error = report.findings[known..].iter().any(|it| it.severity == Severity::Error);
    Ok(first.filter(|_| !has_error))
}

/// Stops and records belong to the launch's own run.
fn under(options: &Options, seed: u64) -> Options {
    let mut other = options.clone();
    other.seed = seed;
    other.probe = options.probe.as_ref().filter(|it| it.stops_at_nan).map(|_| {
        let mut probe = Probe::default();
        probe.stops_at_nan = true;
        Arc::new(probe)
    });
    other
}

fn blame(mut error: Error, seed: u64) -> Error {
    match &mut error {
        Error::Finding(finding) => finding.seed = Some(seed),
        Error::Unsupported(Unsupported { what: text, .. }) | Error::Invalid(text) => {
            *text += &format!(" (with `seed={seed}`)");
        }
        Error::Interrupted => {}
    }
    error
}

/// At the line of the first.
fn with_reasons(fault: Fault, reasons: &[Reason]) -> Box<Finding> {
    let fault = reasons.iter().fold(fault, |fault, reason| fault.with_note(&reason.message));
    match fault.at(&reasons[0].site, Actor::Launch).into() {
        Error::Finding(finding) => finding,
        _ => unreachable!("the fault has a kind"),
    }
}

pub(crate) fn need_room(launch: &Launch, bytes: usize) -> Result<(), Error> {
    if has_room(bytes as u64) {
        return Ok(());
    }
    let what = "comparing schedules in the memory that this process has left".into();
    Err(Error::Unsupported(Unsupported { what, site: launch.call_site.clone() }))
}

/// Has `run` write to copies of the outputs. `initial` has those that start with contents.
pub(crate) fn rerun_on_copies(
    launch: &Launch,
    ended: &Buffers,
    initial: &[Vec<u8>],
    run: impl FnOnce(Buffers) -> Result<(), Error>,
) -> Rerun {
    need_room(launch, ended.outputs.iter().map(|it| it.len()).sum())?;
    let start = |(first, initial): (&&mut [u8], &Vec<u8>)| match initial[..] {
        [] => first.to_vec(),
        _ => initial.clone(),
    };
    let mut copies: Vec<Vec<u8>> = ended.outputs.iter().zip(initial).map(start).collect();
    let outputs = copies.iter_mut().map(Vec::as_mut_slice).collect();
    run(Buffers { inputs: ended.inputs.clone(), outputs })?;
    Ok(ended.outputs.iter().zip(&copies).enumerate().find_map(|(buffer, (first, later))| {
        let offset = first.iter().zip(later).position(|(first, later)| first != later)?;
        let spot = Spot::new(launch, buffer, offset);
        spot.difference([spot.read(first), spot.read(later)])
    }))
}

/// Has `run` write to the buffers themselves, which are as `first` left them before and after.
pub(crate) fn rerun_in_place(
    launch: &Launch,
    buffers: &mut [Lent],
    first: &Journal,
    run: impl FnOnce(&mut [Lent]) -> (Result<(), Error>, Journal),
) -> Rerun {
    need_room(launch, Writes::size(first))?;
    let first = Writes::of(first, buffers);
    // Where a block lies in it is no result of the kernel's.
    let heap = launch.outputs.iter().position(|it| it.name.as_deref() == Some(heap::NAME));
    first.journal.undo(buffers);
    let (result, journal) = run(buffers);
    // A capture must hold all that any of the schedules reads.
    first.journal.share_touches(&journal);
    let result = result.and_then(|()| need_room(launch, Writes::size(&journal)));
    let later =
        result.map(|()| (Writes::of(&journal, buffers), first.first_mismatch(buffers, heap)));
    let change = |buffers: &mut [Lent], from: &Journal, to: &Writes| {
        from.undo(buffers);
        to.redo(buffers);
    };
    change(buffers, &journal, &first);

    // A byte that differs was written by one run or by both.
    let (later, mismatch) = later?;
    let Some((buffer, offset)) =
        mismatch.into_iter().chain(later.first_mismatch(buffers, heap)).min()
    else {
        return Ok(None);
    };
    let spot = Spot::new(launch, buffer, offset);
    let own = spot.read(buffers[buffer].bytes());
    change(buffers, first.journal, &later);
    let other = spot.read(buffers[buffer].bytes());
    change(buffers, &journal, &first);
    Ok(spot.difference([own, other]))
}

/// The eight bytes of an output from the start of an element.
struct Spot {
    buffer: usize,
    start: usize,
    element_bits: u32,
}

impl Spot {
    /// It holds the byte at `offset`.
    fn new(launch: &Launch, buffer: usize, offset: usize) -> Spot {
        let element_bits = launch.outputs[buffer % launch.outputs.len()].dtype.bits();
        // The fewest whole bytes that hold whole elements.
        let group = (element_bits >> element_bits.trailing_zeros().min(3)) as usize;
        Spot { buffer, start: offset - offset % group, element_bits }
    }

    fn read(&self, bytes: &[u8]) -> u64 {
        u64::from_le_bytes(std::array::from_fn(|at| *bytes.get(self.start + at).unwrap_or(&0)))
    }

    fn difference(&self, words: [u64; 2]) -> Option<Difference> {
        let width = self.element_bits;
        let skipped = (words[0] ^ words[1]).trailing_zeros() / width;
        (words[0] != words[1]).then(|| Difference {
            buffer: self.buffer,
            element: 8 * self.start as u64 / u64::from(width) + u64::from(skipped),
            bits: words.map(|word| word >> (skipped * width) & u64::MAX >> (64 - width)),
        })
    }
}

impl Difference {
    fn fault(&self, launch: &Launch, seeds: [u64; 2]) -> Fault {
        let (device, output) =
            (self.buffer / launch.outputs.len(), self.buffer % launch.outputs.len());
        let array = &launch.outputs[output];
        let (mut index, mut rest) = (vec![0; array.shape.len()], self.element);
        for (at, &size) in index.iter_mut().zip(&array.shape).rev() {
            (*at, rest) = ((rest % size) as i64, rest / size);
        }
        let name = array.name.clone().unwrap_or_else(|| format!("output {output}"));
        let mut element = match &index[..] {
            _ if name.contains(' ') => format!("element {index:?} of {name}"),
            [] => format!("`{name}`"),
            _ => format!("`{name}{index:?}`"),
        };
        if launch.devices() > 1 {
            element += &format!(" on device {device}");
        }
        let [own, other] = [0, 1]
            .map(|run| format!("{} with `seed={}`", show(array.dtype, self.bits[run]), seeds[run]));
        Fault::new(Kind::Nondeterministic, format!("{element} is {own}, but {other}"))
            .in_buffer(name, Some(index))
            .with_help("for the same bits in every run, remove these causes; if either result will do, add this line to `ignore`")
    }
}

/// A float comes with its bits, which also tell NaNs apart.
fn show(dtype: Dtype, bits: u64) -> String {
    let (value, width) = (dtype.decode(bits), dtype.bits());
    let digits = 2 + width.div_ceil(4) as usize;
    match dtype {
        Dtype::Float(Float::F64) => format!("{value:?} ({bits:#0digits$x})"),
        Dtype::Float(_) => format!("{:?} ({bits:#0digits$x})", value as f32),
        Dtype::Int(_) => ((bits << (64 - width)) as i64 >> (64 - width)).to_string(),
        Dtype::Uint(_) | Dtype::Bool => bits.to_string(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_difference_is_found_among_packed_elements() {
        let found = |element_bits, start, words| {
            let it = Spot { buffer: 0, start, element_bits }.difference(words).unwrap();
            (it.element, it.bits)
        };
        assert_eq!(found(4, 3, [0x21, 0x71]), (7, [2, 7]));
        assert_eq!(found(6, 3, [1 << 12, 5 << 12]), (6, [1, 5]));
        assert_eq!(found(64, 16, [0, u64::MAX]), (2, [0, u64::MAX]));
    }

    #[test]
    fn values_are_shown_exactly() {
        assert_eq!(show(Dtype::Int(64), i64::MIN as u64 + 1), "-9223372036854775807");
        assert_eq!(show(Dtype::Int(4), 0xf), "-1");
        assert_eq!(show(Dtype::Float(Float::Bf16), 0x3fc0), "1.5 (0x3fc0)");
    }
}
