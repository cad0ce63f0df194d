//! Runs parts of one device's grid side by side, where that gives what one thread would.
//!
//! Each part has buffers and a checker of its own. The attempt is given up as soon as a part could
//! tell that it is not alone, or has anything to report. The grid then runs on one thread.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, PoisonError};

use rayon::prelude::*;
use rustc_hash::FxHashMap;
use tilesim_isa::target::Tpu;
use tilesim_isa::tpu::{Indexing, Op, Operand, Parameter, Program, Space};

use super::check::{Checker, Written};
use super::core::Core;
use super::grid::{Grid, Steps};
use super::memory::{AllocationId, Memory};
use super::topology::Topology;
use super::view::View;
use super::{Context, add_operands};
use crate::{
    Access, AccessKind, Buffers, Checks, Fault, Interrupt, Options, POISON, Proxy, Report, Stop,
};

/// More than one, since steps may differ in their work. Each part has to set up its buffers.
const PARTS_PER_THREAD: usize = 2;

/// An output that all parts write to.
struct Output<'a> {
    bytes: Mutex<&'a mut [u8]>,
    /// How many blocks it has along each axis.
    blocks: Vec<u64>,
    is_claimed: Vec<AtomicBool>,
}

/// What keeps one part from depending on another. It is a part of that part's [`Memory`].
pub(super) struct Isolation<'a> {
    outputs: &'a dyn Outputs,
    /// The buffers that last from step to step: scratch, with what this part has written of it,
    /// and those of inputs, which the body must leave as they are.
    lasting: FxHashMap<AllocationId, Option<Written>>,
}

impl<'a> Isolation<'a> {
    pub fn add_scratch(&mut self, view: &View) {
        self.lasting.insert(view.allocation, Some(Written::default()));
    }

    pub fn add_input(&mut self, view: &View) {
        self.lasting.insert(view.allocation, None);
    }

    pub fn admit(
        &mut self,
        access: Access,
        kind: AccessKind,
        view: &View,
        mask: Option<&[u32]>,
    ) -> Result<(), Fault> {
        match (self.lasting.get_mut(&view.allocation), kind) {
            (Some(Some(written)), AccessKind::Write) => written.add(view, mask),
            (Some(Some(written)), _) if !written.covers(view) => return Err(not_alone()),
            (Some(None), AccessKind::Write) if access.proxy == Proxy::Generic => {
                return Err(not_alone());
            }
            _ => {}
        }
        Ok(())
    }

    pub fn outputs(&self) -> &'a dyn Outputs {
        self.outputs
    }
}

/// The outputs, without the lifetime of their bytes. They are the first allocations.
pub(super) trait Outputs {
    /// Each block may be entered only once. `index` is within the array.
    fn claim(&self, array: AllocationId, index: &[i64]) -> Result<(), Fault>;

    /// Returns whether `array` is an output.
    fn write(&self, array: AllocationId, write: &mut dyn FnMut(&mut [u8])) -> bool;
}

impl Outputs for Vec<Output<'_>> {
    fn claim(&self, array: AllocationId, index: &[i64]) -> Result<(), Fault> {
        let Output { blocks, is_claimed, .. } = &self[array.0];
        let flat = index.iter().zip(blocks).fold(0, |flat, (&at, count)| flat * count + at as u64);
        match is_claimed.get(flat as usize).map(|flag| flag.swap(true, Ordering::Relaxed)) {
            Some(false) => Ok(()),
            _ => Err(not_alone()),
        }
    }

    fn write(&self, array: AllocationId, write: &mut dyn FnMut(&mut [u8])) -> bool {
        let Some(output) = self.get(array.0) else { return false };
        write(&mut output.bytes.lock().unwrap_or_else(PoisonError::into_inner));
        true
    }
}

fn not_alone() -> Fault {
    Fault::unsupported("state that passes between the parts of a grid")
}

/// Returns whether the launch is done. If not, the outputs hold nothing of use.
pub(super) fn attempt(
    program: &Program,
    chip: &Tpu,
    topology: Topology,
    grid: &Grid,
    buffers: &mut Buffers,
    options: &Options,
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
    let Some(outputs) = shared_outputs(program, &mut buffers.outputs).filter(|_| parts.len() > 1)
    else {
        return Ok(false);
    };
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
    parts.into_par_iter().with_max_len(1).for_each(|(core, steps)| {
        let isolation = Isolation { outputs: &outputs, lasting: FxHashMap::default() };
        let memory = Memory::isolated(chip, topology, &buffers.inputs, outputs.len(), isolation);
        if !is_quiet(Context { core, ..context }, steps, memory, options) {
            abandoned.request();
        }
    });
    options.interrupt.poll()?;
    let mut claims = outputs.iter().flat_map(|output| &output.is_claimed);
    let is_done = !abandoned.is_requested() && claims.all(|flag| flag.load(Ordering::Relaxed));
    if !is_done {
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
        && program.body.exposed.is_empty()
        && program.body.code.iter().all(|instruction| is_local(&instruction.op))
        && program.parameters.iter().all(is_private)
}

fn shared_outputs<'a>(program: &Program, all: &'a mut [&mut [u8]]) -> Option<Vec<Output<'a>>> {
    let share = |(number, bytes): (usize, &'a mut &mut [u8])| {
        let window = program.parameters.iter().find_map(|parameter| match parameter {
            Parameter::Block { operand, window, .. } if *operand == Operand::Output(number) => {
                Some(window)
            }
            _ => None,
        })?;
        let axes = window.array_shape.iter().zip(&window.block.shape);
        let blocks: Vec<u64> = axes.map(|(extent, &size)| extent.div_ceil(size.max(1))).collect();
        let is_claimed = (0..blocks.iter().product()).map(|_: u64| false.into()).collect();
        // The spare bits of a last byte belong to no block.
        if let Some(last) = bytes.last_mut() {
            *last = POISON;
        }
        Some(Output { bytes: Mutex::new(&mut **bytes), blocks, is_claimed })
    };
    all.iter_mut().enumerate().map(share).collect()
}

/// Runs one part, and says whether it ended with nothing to report.
fn is_quiet(context: Context, steps: Steps, memory: Memory, options: &Options) -> bool {
    let Context { program, topology, grid, .. } = context;
    let has_checks = options.checks != Checks::Off;
    let (options, mut report) =
        (&Options { checks: Checks::Raise, ..options.clone() }, Report::default());
    // This shortens its lifetime to that of the report.
    let mut memory = memory;
    if has_checks {
        let grids = std::slice::from_ref(grid);
        let mut checker = Checker::new(program, topology, grids, options, &mut report);
        add_operands(&mut checker, program, &mut memory, 0);
        checker.trust_outputs();
        memory.checker = Some(checker);
    }
    let run = || {
        Core::new(context, Some(steps), &mut memory)?.run(&mut memory)?;
        memory.check(Checker::finish);
        memory.verdict()
    };
    let has_ended = run().is_ok();
    drop(memory);
    has_ended && report.findings.is_empty()
}
