//! Runs a TPU program: each core walks its share of the grid behind its own block pipeline.
//!
//! The modules are layers, each of which uses only earlier ones: `topology` and `grid`, `memory`,
//! `events`, `units`, then `machine` and `observers`, which do not know each other.

mod events;
mod grid;
pub mod hosted;
mod machine;
mod memory;
mod observers;
mod parts;
mod topology;
mod units;

use std::ops::Range;

use tilesim_isa::target::Tpu;
use tilesim_isa::tpu::Program;

use self::grid::Grid;
use self::memory::Memory;
use self::observers::Observers;
use self::topology::Topology;
use self::units::Bus;
use crate::{Buffers, Checks, Options, Report, Stop, printed};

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
    let result = if let Some(probe) = &options.probe {
        probe.begin(&program.sites);
        run_here(program, chip, devices, buffers, options, report)
    } else {
        // On a thread of the pool, a matmul shares out its work without putting itself to sleep.
        rayon::scope(|_| run_here(program, chip, devices, buffers, options, report))
    };
    report.conclude(result.is_ok(), &program.sites[program.call_site], options);
    result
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
        cores_per_device: program.subcores.map_or(chip.cores, |it| it.sparse_cores * it.per_core()),
        subcores: program.subcores,
    };
    let inputs = buffers.inputs.len() / devices.len();
    let grids: Vec<_> = (0..devices.len())
        .map(|device| Grid::new(&program.grid, &buffers.inputs[device * inputs..][..inputs]))
        .collect();
    for grid in &grids {
        options.progress.expect(grid.sizes.iter().fold(1, |all, &size| size.saturating_mul(all)));
    }
    if options.probe.is_none()
        && parts::attempt(program, chip, topology, &grids[0], &mut buffers, options, report)?
    {
        return Ok(());
    }
    let memory = Memory::new(chip, topology, buffers, &program.aliases);
    let (result, printed) = if options.checks == Checks::Off && options.probe.is_none() {
        let mut bus = Bus::new(memory, ());
        (machine::run(program, &grids, options, &mut bus), bus.printed)
    } else {
        let mut bus = Bus::new(memory, Observers::new(program, topology, &grids, options, report));
        let result = machine::run(program, &grids, options, &mut bus);
        bus.observer.conclude(result.is_ok(), &bus.memory);
        (result, bus.printed)
    };
    printed::append(&mut report.printed, &printed);
    result
}
