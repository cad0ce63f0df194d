//! Lowers a Mosaic TPU module to a [`Program`].
//!
//! Every shape and type is checked here, so that the executor can trust its instructions.

mod builder;
mod control;
mod convolution;
mod elementwise;
mod matmul;
mod memory;
mod mxu;
mod packing;
mod print;
mod refusals;
mod shape;
mod signature;
mod slots;
mod synchronization;
#[cfg(test)]
mod tests;
mod types;

use tilesim_isa::target::Tpu;
use tilesim_isa::tpu::Program;

pub use self::refusals::Refusal;
use crate::mlir::Module;
use crate::{Error, Launch};

type Lowered<T = ()> = Result<T, Error>;

/// The program, and the reasons why `chip`'s compiler would refuse it.
pub fn lower(launch: &Launch, chip: &Tpu) -> Result<(Program, Vec<Refusal>), Error> {
    let module = Module::parse(&launch.module, &launch.call_site)?;
    let program = signature::program(launch, &module)?;
    let refusals = refusals::find(&module, &program, chip);
    Ok((program, refusals))
}
