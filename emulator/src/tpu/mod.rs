//! Runs a TPU program: each core walks its share of the grid behind its own block pipeline.

mod check;
mod compute;
mod core;
mod dma;
mod grid;
pub(crate) mod hosted;
mod machine;
mod memory;
mod pipeline;
mod view;

use tilesim_isa::SiteId;
use tilesim_isa::target::Tpu;
use tilesim_isa::tpu::{Parameter, Program};

use self::check::Checker;
use self::core::Core;
use self::grid::Grid;
use self::machine::Progress;
use self::memory::Memory;
use crate::{Actor, Buffers, Checks, Fault, Interrupt, Options, Report, Stop};

/// Runs `program` on buffers of the sizes that its launch declares.
pub fn run(
    program: &Program,
    chip: &Tpu,
    buffers: Buffers,
    options: &Options,
    report: &mut Report,
) -> Result<(), Stop> {
    let grid = Grid::new(&program.grid, &buffers.inputs);
    let mut memory = Memory::new(chip, buffers, &program.aliases);
    if options.checks != Checks::Off {
        let mut checker = Checker::new(program, &grid, chip, options, report);
        checker.verdict()?;
        add_operands(&mut checker, program, &mut memory);
        memory.checker = Some(checker);
    }
    for id in 0..chip.cores {
        let Some(steps) = grid.share(id, chip.cores) else { continue };
        let context = Context { program, grid: &grid, core: id, interrupt: &options.interrupt };
        let mut core = Core::new(context, steps, &mut memory)?;
        // Only a core itself can signal its semaphores, so a wait that blocks never ends.
        if let Progress::Blocked(wait) = core.run(&mut memory)? {
            return Err(core.deadlock(&wait, &memory));
        }
        memory.check(Checker::finish_core);
        memory.verdict()?;
    }
    memory.check(Checker::check_outputs);
    memory.verdict()
}

fn add_operands(checker: &mut Checker, program: &Program, memory: &mut Memory) {
    for (number, parameter) in program.parameters.iter().enumerate() {
        let (operand, buffer, shape) = match parameter {
            Parameter::Scalars { operand, buffer } | Parameter::Whole { operand, buffer } => {
                (*operand, buffer, &buffer.shape)
            }
            Parameter::Block { operand, window, .. } => {
                (*operand, &window.block, &window.array_shape)
            }
            Parameter::Scratch(_) => continue,
        };
        checker.add_operand(number, operand, &memory.operand(operand, buffer, shape), &buffer.name);
    }
}

/// What stays the same for a core throughout a run.
#[derive(Clone, Copy)]
struct Context<'p> {
    program: &'p Program,
    grid: &'p Grid,
    core: u32,
    interrupt: &'p Interrupt,
}

impl Context<'_> {
    fn stop(&self, fault: Fault, site: SiteId, step: &[u64]) -> Stop {
        let actor = Actor::Core { core: self.core, grid_step: step.to_vec() };
        fault.at(&self.program.sites[site], actor)
    }
}
