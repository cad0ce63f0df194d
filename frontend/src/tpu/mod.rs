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
mod sparse_core;
mod stand_ins;
mod synchronization;
#[cfg(test)]
mod tests;
mod types;

use tilesim_isa::number::Dtype;
use tilesim_isa::target::Tpu;
use tilesim_isa::tpu::{Operand, Parameter, Program};

pub use self::refusals::Refusal;
use self::types::Lowered;
use crate::mlir::Module;
use crate::{Error, Launch};

/// The program, and the reasons why `chip`'s compiler would refuse it.
pub fn lower(launch: &Launch, chip: &Tpu) -> Result<(Program, Vec<Refusal>), Error> {
    let module = Module::parse(&launch.module, &launch.call_site)?;
    let mut program = signature::program(launch, &module, chip)?;
    program.parameters.iter_mut().for_each(|parameter| restore_signedness(launch, parameter));
    // Nothing is recorded of the SparseCore's compiler.
    let refusals = match program.subcores {
        Some(_) => Vec::new(),
        None => refusals::find(&module, &program, chip),
    };
    Ok((program, refusals))
}

/// The module's integers have no sign, but the launch's arrays do.
fn restore_signedness(launch: &Launch, parameter: &mut Parameter) {
    let (operand, buffer) = match parameter {
        Parameter::Scalars { operand, buffer } | Parameter::Whole { operand, buffer } => {
            (*operand, buffer)
        }
        Parameter::Block { operand, window, .. } => (*operand, &mut window.block),
        Parameter::Semaphores { .. } | Parameter::Scratch(_) => return,
    };
    let array = match operand {
        Operand::Input(input) => launch.inputs.get(input),
        Operand::Output(output) => launch.outputs.get(output),
    };
    if let Some(Dtype::Uint(bits)) = array.map(|array| array.dtype)
        && buffer.dtype == Some(Dtype::Int(bits))
    {
        buffer.dtype = Some(Dtype::Uint(bits));
    }
}
