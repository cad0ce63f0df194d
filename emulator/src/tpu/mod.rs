//! Runs a TPU program: each core walks its share of the grid behind its own block pipeline.

mod check;
mod compute;
mod core;
mod dma;
mod fields;
mod grid;
mod handover;
pub(crate) mod hosted;
mod machine;
mod memory;
mod mxu;
mod parts;
mod pipeline;
mod print;
mod probed;
mod scheduler;
mod topology;
mod view;
mod wait;

use std::ops::Range;

use tilesim_isa::SiteId;
use tilesim_isa::target::Tpu;
use tilesim_isa::tpu::{Parameter, Program};

use self::check::Checker;
use self::core::Core;
use self::grid::Grid;
use self::memory::Memory;
use self::probed::Probed;
use self::topology::Topology;
use crate::probe::Moment;
use crate::{Actor, Buffers, Checks, Fault, Interrupt, Options, Report, Stop, printed};

/// Runs `program` on these devices of its mesh: either all, or one that reaches no other.
///
/// `buffers` has the arrays that the launch declares, for one device after the other.
pub fn run(
    program: &Program,
    chip: &Tpu,
    devices: Range<u32>,
    buffers: Buffers,
    options: &Options,
    report: &mut Report,
) -> Result<(), Stop> {
    if let Some(probe) = &options.probe {
        probe.begin(&program.sites);
        return run_here(program, chip, devices, buffers, options, report);
    }
    // On a thread of the pool, a matmul shares out its work without putting itself to sleep.
    rayon::scope(|_| run_here(program, chip, devices, buffers, options, report))
}

fn run_here(
    program: &Program,
    chip: &Tpu,
    devices: Range<u32>,
    mut buffers: Buffers,
    options: &Options,
    report: &mut Report,
) -> Result<(), Stop> {
    let topology = Topology {
        first_device: devices.start,
        devices: devices.len() as u32,
        cores_per_device: chip.cores,
    };
    let inputs = buffers.inputs.len() / devices.len();
    let grids: Vec<_> = (0..devices.len())
        .map(|device| Grid::new(&program.grid, &buffers.inputs[device * inputs..][..inputs]))
        .collect();
    for grid in &grids {
        options.progress.expect(grid.sizes.iter().fold(1, |all, &size| size.saturating_mul(all)));
    }
    if options.probe.is_none()
        && parts::attempt(program, chip, topology, &grids[0], &mut buffers, options)?
    {
        return Ok(());
    }
    let mut memory = Memory::new(chip, topology, buffers, &program.aliases);
    memory.probed = Probed::new(program, topology, options);
    if options.checks != Checks::Off {
        let mut checker = Checker::new(program, topology, &grids, options, report);
        (0..topology.devices).for_each(|at| add_operands(&mut checker, program, &mut memory, at));
        memory.checker = Some(checker);
    }
    let result = run_cores(program, &grids, options, &mut memory);
    memory.offer_to_probe(Some(if result.is_ok() { Moment::End } else { Moment::Failure }));
    let printed = std::mem::take(&mut memory.printed);
    drop(memory);
    printed::append(&mut report.printed, &printed);
    result
}

fn run_cores(
    program: &Program,
    grids: &[Grid],
    options: &Options,
    memory: &mut Memory,
) -> Result<(), Stop> {
    let topology = memory.topology;
    let takes_turns = topology.cores() > 1 && !program.body.exposed.is_empty();
    let mut cores = Vec::new();
    for core in 0..topology.cores() {
        let grid = &grids[topology.device_of(core) as usize];
        let steps = grid.share(topology.within_device(core), topology.cores_per_device);
        // A core with nothing to do still has memory that others may reach.
        if steps.is_some() || takes_turns {
            let interrupts = [&options.interrupt; 2];
            let context =
                Context { program, topology, grid, core, takes_turns, interrupts, options };
            cores.push(Core::new(context, steps, memory)?);
        }
    }
    scheduler::run(&mut cores, memory, if takes_turns { options.seed } else { 0 })?;
    cores.iter().try_for_each(|core| core.hand_over_semaphores(memory))?;
    memory.check(Checker::finish);
    memory.verdict()
}

fn add_operands(checker: &mut Checker, program: &Program, memory: &mut Memory, device: u32) {
    for (number, parameter) in program.parameters.iter().enumerate() {
        let (operand, buffer, shape) = match parameter {
            Parameter::Scalars { operand, buffer } | Parameter::Whole { operand, buffer } => {
                (*operand, buffer, &buffer.shape)
            }
            Parameter::Block { operand, window, .. } => {
                (*operand, &window.block, &window.array_shape)
            }
            Parameter::Semaphores { .. } | Parameter::Scratch(_) => continue,
        };
        let array = memory.operand(device, operand, buffer, shape);
        checker.add_operand(device, number, operand, &array, &buffer.name);
    }
}

/// What stays the same for a core throughout a run.
#[derive(Clone, Copy)]
struct Context<'p> {
    program: &'p Program,
    topology: Topology,
    grid: &'p Grid,
    core: u32,
    /// Whether other cores may signal its semaphores, so that it gives way to them at each wait.
    takes_turns: bool,
    /// The caller's, and that of the other parts of the grid.
    interrupts: [&'p Interrupt; 2],
    options: &'p Options,
}

impl Context<'_> {
    fn poll(&self) -> Result<(), Stop> {
        self.interrupts.into_iter().try_for_each(Interrupt::poll)
    }

    fn device(&self) -> u32 {
        self.topology.device_of(self.core)
    }

    fn actor(&self, step: &[u64]) -> Actor {
        self.topology.actor(self.core, step.to_vec())
    }

    fn stop(&self, fault: Fault, site: SiteId, step: &[u64]) -> Stop {
        fault.at(&self.program.sites[site], self.actor(step))
    }
}
