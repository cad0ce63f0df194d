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

use tilesim_isa::gpu::Program;

use self::memory::Global;
pub use self::memory::{Journal, Lent};
use crate::{Buffers, Options, Report, Stop};

/// Runs one program on each device. `buffers` must be those of their `global_buffers`: the inputs
/// of one device after the other, and likewise the outputs.
pub fn run(
    programs: &[Program],
    buffers: Buffers,
    options: &Options,
    report: &mut Report,
) -> Result<(), Stop> {
    let (programs, mut unwritten) = (with_producer(programs, options), Vec::new());
    let global = Global::new(&programs[0], buffers, &mut unwritten);
    let result = begin(&programs, options).and_then(|()| {
        conclude(scheduler::run(&programs, global, options, report), &programs[0], options, report)
    });
    options.probe.iter().for_each(|probe| probe.note_unwritten(&unwritten));
    result
}

/// Runs a program in place. The journal says how to take its writes back.
pub fn run_lent(
    program: &Program,
    buffers: &mut [Lent],
    options: &Options,
    report: &mut Report,
) -> (Result<(), Stop>, Journal) {
    let programs = with_producer(std::slice::from_ref(program), options);
    let (mut journal, mut unwritten) = (Journal::new(buffers), Vec::new());
    let result = begin(&programs, options).and_then(|()| {
        let deferred = scheduler::may_defer(&programs[0], options).then(|| {
            let global = Global::lent(program, buffers, &mut journal, &mut unwritten);
            let result = scheduler::try_deferring(&programs[0], global, options, report);
            if result.is_none() {
                journal.undo(buffers);
                journal = Journal::new(buffers);
            }
            result
        });
        let result = deferred.flatten().unwrap_or_else(|| {
            let global = Global::lent(program, buffers, &mut journal, &mut unwritten);
            scheduler::run(&programs, global, options, report)
        });
        conclude(result, program, options, report)
    });
    journal.unwritten = unwritten;
    (result, journal)
}

/// From here on, a program's producer is the one that holds.
fn with_producer<'p>(programs: &'p [Program], options: &Options) -> Cow<'p, [Program]> {
    let mut programs = Cow::from(programs);
    if let Some(producer) = options.producer.filter(|&it| it != programs[0].producer) {
        programs.to_mut().iter_mut().for_each(|program| program.producer = producer);
    }
    programs
}

fn begin(programs: &[Program], options: &Options) -> Result<(), Stop> {
    programs.iter().try_for_each(scheduler::check_limits)?;
    options.probe.iter().for_each(|probe| probe.begin(&programs[0].sites));
    Ok(())
}

fn conclude(
    result: Result<(), Stop>,
    program: &Program,
    options: &Options,
    report: &mut Report,
) -> Result<(), Stop> {
    report.conclude(result.is_ok(), &program.sites[program.site], options);
    result
}
