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
    let mut unwritten = Vec::new();
    let result =
        start(programs, Global::new(&programs[0], buffers, &mut unwritten), options, report);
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
    let (mut journal, mut unwritten) = (Journal::new(buffers), Vec::new());
    let global = Global::lent(program, buffers, &mut journal, &mut unwritten);
    let result = start(std::slice::from_ref(program), global, options, report);
    journal.unwritten = unwritten;
    (result, journal)
}

fn start(
    programs: &[Program],
    global: Global,
    options: &Options,
    report: &mut Report,
) -> Result<(), Stop> {
    // From here on, a program's producer is the one that holds.
    let mut programs = Cow::from(programs);
    if let Some(producer) = options.producer.filter(|&it| it != programs[0].producer) {
        programs.to_mut().iter_mut().for_each(|program| program.producer = producer);
    }
    programs.iter().try_for_each(scheduler::check_limits)?;
    options.probe.iter().for_each(|probe| probe.begin(&programs[0].sites));
    let result = scheduler::run(&programs, global, options, report);
    report.conclude(result.is_ok(), &programs[0].sites[programs[0].site], options);
    result
}
