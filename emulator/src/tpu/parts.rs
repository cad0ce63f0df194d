//! Runs parts of one device's grid side by side, where that gives what one thread would.
//!
//! Each part has buffers and a checker of its own. The attempt is given up as soon as a part could
//! tell that it is not alone, or has anything to report. The grid then runs on one thread.

use std::sync::Mutex;

use rayon::prelude::*;
use tilesim_isa::target::Tpu;
use tilesim_isa::tpu::{Indexing, Op, Operand, Parameter, Program, Space};

use super::grid::Grid;
use super::machine::{self, Context};
use super::memory::Memory;
use super::observers::{Claims, Observers};
use super::topology::Topology;
use super::units::Bus;
use crate::{Buffers, Checks, Interrupt, Options, POISON, Report, Stop};

/// More than one, since steps may differ in their work. Each part has to set up its buffers.
const PARTS_PER_THREAD: usize = 2;

/// Returns whether the launch is done. If not, the outputs hold nothing of use.
pub(super) fn attempt(
    program: &Program,
    chip: &Tpu,
    topology: Topology,
    grid: &Grid,
    buffers: &mut Buffers,
    options: &Options,
    report: &mut Report,
) -> Result<bool, Stop> {
    let threads = rayon::current_num_threads();
    if threads == 1 || topology.devices > 1 || !keeps_to_its_windows(program) {
        return Ok(false);
    }
    let per_core = (threads * PARTS_PER_THREAD).div_ceil(topology.cores() as usize);
    let shares = (0..topology.cores()).filter_map(|core| {
        Some(grid.share(core, topology.cores())?.split(per_core).map(move |steps| (core, steps)))
    });
    let parts: Vec<_> = shares.flatten().collect();
    let Some(claims) = Claims::new(program, buffers.outputs.len()).filter(|_| parts.len() > 1)
    else {
        return Ok(false);
    };
    // The spare bits of a last byte belong to no block.
    buffers.outputs.iter_mut().filter_map(|bytes| bytes.last_mut()).for_each(|last| *last = POISON);
    let outputs: Vec<_> =
        buffers.outputs.iter_mut().map(|bytes| Mutex::new(&mut **bytes)).collect();
    let checks = if options.checks == Checks::Off { Checks::Off } else { Checks::Raise };
    let raising = Options { checks, ..options.clone() };
    let (abandoned, progress) = (Interrupt::default(), &options.progress);
    let done_before = progress.done();
    let context = Context {
        program,
        topology,
        grid,
        core: 0,
        takes_turns: false,
        interrupts: [&options.interrupt, &abandoned],
        options,
    };
    let run_part = |(core, steps)| {
        let memory = Memory::with_shared_outputs(chip, topology, &buffers.inputs, &outputs);
        let mut report = Report::default();
        let observers = Observers::of_part(program, topology, grid, &claims, &raising, &mut report);
        let end = machine::run_alone(
            Context { core, ..context },
            steps,
            &mut Bus::new(memory, observers),
        );
        if end.is_err() || !report.findings.is_empty() {
            abandoned.request();
        }
        report.evidence
    };
    let evidence: Vec<_> = parts.into_par_iter().with_max_len(1).map(run_part).collect();
    options.interrupt.poll()?;
    let is_done = !abandoned.is_requested() && claims.are_complete();
    if is_done {
        evidence.into_iter().for_each(|part| report.evidence.absorb(part));
    } else {
        progress.expect(progress.done() - done_before);
    }
    Ok(is_done)
}

/// Whether the body only computes, and its outputs are blocks that are never read back.
fn keeps_to_its_windows(program: &Program) -> bool {
    let is_local = |op: &Op| {
        use Op::*;
        matches!(
            op,
            Compute { .. }
                | GridIndex { .. }
                | GridSize { .. }
                | DeviceId { .. }
                | Load { .. }
                | Store { .. }
                | View { .. }
                | Allocate { .. }
                | Release(_)
                | Assert { .. }
                | Jump { .. }
                | JumpUnless { .. }
        )
    };
    let is_private = |parameter: &Parameter| match parameter {
        Parameter::Block { operand: Operand::Output(_), window, .. } => {
            window.writes_back && !window.fetches && window.indexing == Indexing::Blocked
        }
        Parameter::Block { window, .. } => window.fetches && !window.writes_back,
        Parameter::Scalars { operand, .. } | Parameter::Whole { operand, .. } => {
            matches!(operand, Operand::Input(_))
        }
        Parameter::Scratch(buffer) => buffer.space != Space::Hbm,
        Parameter::Semaphores { .. } => false,
    };
    program.aliases.is_empty()
        && program.subcores.is_none()
        && program.body.exposed.is_empty()
        && program.body.code.iter().all(|instruction| is_local(&instruction.op))
        && program.parameters.iter().all(is_private)
}
