//! The cores: each interprets the kernel's body behind its own block pipeline, and they take turns.

mod context;
mod core;
mod handover;
mod interpreter;
mod scheduler;
mod wait;

use std::collections::BTreeMap;

use tilesim_isa::tpu::{Parameter, Program};

pub(super) use self::context::Context;
use self::core::Core;
use super::events::{Event, Observer, Safepoint};
use super::grid::{Grid, Steps};
use super::units::Bus;
use crate::{EXPLORING_SEEDS, Options, Stop};

/// Runs all cores to their ends. `grids` has each device's.
pub(super) fn run(
    program: &Program,
    grids: &[Grid],
    options: &Options,
    bus: &mut Bus<impl Observer>,
) -> Result<(), Stop> {
    introduce_operands(program, bus);
    let topology = bus.memory.topology;
    let takes_turns = topology.cores() > 1 && !program.body.exposed.is_empty();
    let mut cores = Vec::new();
    for core in 0..topology.cores() {
        let grid = &grids[topology.device_of(core) as usize];
        let steps = match topology.subcores {
            Some(_) => Some(grid.single(topology.within_device(core))),
            None => grid.share(topology.within_device(core), topology.cores_per_device),
        };
        // A core with nothing to do still has memory that others may reach.
        if steps.is_some() || takes_turns {
            let interrupts = [&options.interrupt; 2];
            let context =
                Context { program, topology, grid, core, takes_turns, interrupts, options };
            cores.push(Core::new(context, steps, bus)?);
        }
    }
    let is_seeded = takes_turns || EXPLORING_SEEDS.contains(&options.seed);
    scheduler::run(&mut cores, bus, if is_seeded { options.seed } else { 0 })?;
    let mut counts = BTreeMap::new();
    cores.iter().try_for_each(|core| core.hand_over_semaphores(bus, &mut counts))?;
    if let Some(handover) = &options.handover {
        handover.counts.get_or_init(|| counts);
    }
    bus.safepoint(Safepoint::End)
}

/// Runs some steps of a kernel that never waits, on one core.
pub(super) fn run_alone(
    context: Context,
    steps: Steps,
    bus: &mut Bus<impl Observer>,
) -> Result<(), Stop> {
    introduce_operands(context.program, bus);
    Core::new(context, Some(steps), bus)?.run(bus)?;
    bus.safepoint(Safepoint::End)
}

fn introduce_operands(program: &Program, bus: &mut Bus<impl Observer>) {
    for device in 0..bus.memory.topology.devices {
        for (parameter, declared) in program.parameters.iter().enumerate() {
            let (operand, buffer, shape) = match declared {
                Parameter::Scalars { operand, buffer } | Parameter::Whole { operand, buffer } => {
                    (*operand, buffer, &buffer.shape)
                }
                Parameter::Block { operand, window, .. } => {
                    (*operand, &window.block, &window.array_shape)
                }
                Parameter::Semaphores { .. } | Parameter::Scratch(_) => continue,
            };
            let array = &bus.memory.operand(device, operand, buffer, shape);
            bus.emit(Event::Operand { device, parameter, operand, array, name: &buffer.name });
        }
    }
}
