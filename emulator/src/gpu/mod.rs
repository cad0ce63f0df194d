//! The GPU executor. Each of its layers imports only from those before it:
//!
//! 1. `machine`: warps, registers, pointers, and who makes an access.
//! 2. `memory`: the bytes, and their bounds.
//! 3. `events`: what units announce, and the trait that receives it.
//! 4. `units`: what each family of instructions does.
//! 5. `observers`: the checkers and the probe. They know no unit, and no unit knows them.
//! 6. `scheduler`: which clusters, warps and lanes run.

mod events;
mod machine;
mod memory;
mod observers;
mod scheduler;
mod units;

use std::borrow::Cow;

use tilesim_isa::gpu::{ByteSet, Program, Unwritten};

use self::memory::Global;
pub use self::memory::{Journal, Lent, Use};
use self::observers::Trust;
use crate::{Buffers, Checks, Options, Report, Stop};

/// Runs one program on each device. `buffers` must be those of their `global_buffers`: the inputs
/// of one device after the other, and likewise the outputs.
pub fn run(
    programs: &[Program],
    buffers: Buffers,
    options: &Options,
    report: &mut Report,
) -> Result<(), Stop> {
    let (Buffers { inputs, mut outputs }, mut unwritten) = (buffers, Vec::new());
    let counts = [inputs.len(), outputs.len()].map(|count| count / programs.len());
    let programs = &*with_unwritten(programs, counts, options);
    let mut attempts = Attempts::default();
    let result = loop {
        let outputs = outputs.iter_mut().map(|bytes| &mut **bytes).collect();
        let buffers = Buffers { inputs: inputs.clone(), outputs };
        let global = Global::new(&programs[0], buffers, &mut unwritten);
        if let Some(result) = attempts.run(programs, global, options, report) {
            break result;
        }
    };
    options.probe.iter().for_each(|probe| probe.note_unwritten(&unwritten));
    if result.is_ok() {
        report_unwritten(&programs[0], counts, &unwritten, report);
    }
    result
}

/// Tells the programs of [`Options::unwritten`]. A device has so many `inputs` and `outputs`.
fn with_unwritten<'p>(
    programs: &'p [Program],
    [inputs, outputs]: [usize; 2],
    options: &Options,
) -> Cow<'p, [Program]> {
    let (all_outputs, mut programs) = (programs.len() * outputs, Cow::from(programs));
    for (at, stretches) in options.unwritten.iter().enumerate() {
        let Some(unwritten) = Unwritten::of(stretches) else { continue };
        let buffer = match at.checked_sub(all_outputs) {
            Some(input) => input + input / inputs * outputs,
            None => at + (at / outputs + 1) * inputs,
        };
        for program in programs.to_mut() {
            program.global_buffers[buffer].unwritten = Some(unwritten.clone());
        }
    }
    programs
}

/// Adds what was never stored to what the checker saw copied, and numbers both by output.
fn report_unwritten(
    program: &Program,
    [inputs, outputs]: [usize; 2],
    never_stored: &[ByteSet],
    report: &mut Report,
) {
    let mut parts = std::mem::take(&mut report.unwritten);
    for (buffer, bytes) in never_stored.iter().enumerate() {
        if !program.global_buffers[buffer].starts_defined {
            bytes.for_each_range(|bytes| parts.push((buffer, bytes)));
        }
    }
    let parts = parts.into_iter().filter_map(|(buffer, bytes)| {
        let device =
            buffer.checked_div(inputs + outputs).filter(|&it| it < program.device.count)?;
        let output = (buffer % (inputs + outputs)).checked_sub(inputs)?;
        Some((device * outputs + output, bytes))
    });
    report.leave_unwritten(parts.collect());
}

/// Runs a program in place. The journal says how to take its writes back.
pub fn run_lent(
    program: &Program,
    buffers: &mut [Lent],
    options: &Options,
    report: &mut Report,
) -> (Result<(), Stop>, Journal) {
    let mut attempts =
        Attempts { defers: scheduler::may_defer(program, options), ..Attempts::default() };
    loop {
        let (mut journal, mut unwritten) = (Journal::new(buffers, options.notes_uses), Vec::new());
        let global = Global::lent(program, buffers, &mut journal, &mut unwritten);
        match attempts.run(std::slice::from_ref(program), global, options, report) {
            Some(result) => {
                journal.unwritten = unwritten;
                return (result, journal);
            }
            None => journal.undo(buffers),
        }
    }
}

/// A launch starts again if the race checker has put its [`Trust`] in the wrong buffers, or if its
/// atomics could not be deferred after all.
#[derive(Default)]
struct Attempts {
    distrusted: u64,
    defers: bool,
}

impl Attempts {
    /// Returns `None`, with the report as it was, if its writes must be taken back for another try.
    fn run(
        &mut self,
        programs: &[Program],
        global: Global,
        options: &Options,
        report: &mut Report,
    ) -> Option<Result<(), Stop>> {
        // From here on, a program's producer is the one that holds.
        let mut programs = Cow::from(programs);
        if let Some(producer) = options.producer.filter(|&it| it != programs[0].producer) {
            programs.to_mut().iter_mut().for_each(|program| program.producer = producer);
        }
        if let Err(stop) = programs.iter().try_for_each(scheduler::check_limits) {
            return Some(Err(stop));
        }
        options.probe.iter().for_each(|probe| probe.begin(&programs[0].sites));
        // What a probe has shown cannot be taken back, and remote accesses all need records.
        let may_trust =
            options.checks != Checks::Off && options.probe.is_none() && programs.len() == 1;
        let trusted = if may_trust { global.revocable_outputs(&programs[0]) } else { 0 };
        let (trust, mut breaches) = (Trust::of(trusted & !self.distrusted), 0);
        let before = report.clone();
        let result = if self.defers {
            scheduler::try_deferring(&programs[0], global, trust, &mut breaches, options, report)
        } else {
            Some(scheduler::run(&programs, global, trust, &mut breaches, options, report))
        };
        let Some(result) = result.filter(|_| breaches == 0) else {
            match breaches {
                0 => self.defers = false,
                // After the second breach, nothing is trusted.
                _ => self.distrusted = if self.distrusted == 0 { breaches } else { u64::MAX },
            }
            *report = before;
            return None;
        };
        report.conclude(result.is_ok(), &programs[0].sites[programs[0].site], options);
        Some(result)
    }
}
