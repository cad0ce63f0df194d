//! The GPU executor.
//!
//! `grid` decides which clusters of which devices run, `cluster` which of their warps, and `warp` which lanes. `step`
//! hands each instruction to the file of its family, and those reach data only through `memory`.

mod access;
mod alu;
mod barrier;
mod cluster;
mod deadlock;
mod definedness;
mod exchange;
mod grid;
mod lanes;
mod launch_control;
mod limits;
mod load_store;
mod matrix_transfer;
mod mbarrier;
mod memory;
mod mma_sync;
mod operand;
mod order;
mod print;
mod probed;
mod registers;
mod resident;
mod signals;
mod step;
mod tcgen05;
mod thread_async;
mod tma;
mod warp;
mod wgmma;

use tilesim_isa::gpu::Program;

use crate::{Buffers, Fault, Kind, Options, Report, Stop};

/// Runs one program on each device. `buffers` must be those of their `global_buffers`: the inputs
/// of one device after the other, and likewise the outputs.
pub fn run(
    programs: &[Program],
    buffers: Buffers,
    options: &Options,
    report: &mut Report,
) -> Result<(), Stop> {
    programs.iter().try_for_each(limits::check)?;
    options.probe.iter().for_each(|probe| probe.begin(&programs[0].sites));
    grid::run(programs, memory::Global::new(&programs[0], buffers), options, report)
}

#[cold]
fn illegal(message: impl Into<String>) -> Fault {
    Fault::new(Kind::IllegalInstruction, message)
}

/// The positions of the set bits, lowest first.
fn members(mut mask: u32) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let position = (mask != 0).then(|| mask.trailing_zeros() as usize);
        mask &= mask.wrapping_sub(1);
        position
    })
}
