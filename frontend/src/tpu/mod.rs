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
mod shape;
mod signature;
mod slots;
mod synchronization;
#[cfg(test)]
mod tests;
mod types;

use tilesim_isa::tpu::Program;

use crate::mlir::Module;
use crate::{Error, Launch};

type Lowered<T = ()> = Result<T, Error>;

pub fn lower(launch: &Launch) -> Result<Program, Error> {
    signature::program(launch, &Module::parse(&launch.module, &launch.call_site)?)
}
