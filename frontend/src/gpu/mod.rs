//! Lowers a Mosaic GPU module or a PTX module to the GPU instruction set.
//!
//! `mosaic` walks the MLIR. It hands every hardware operation, whether it is spelt as inline
//! assembly, an `nvvm` operation or an intrinsic, to `ptx`. Both emit through `builder`.

mod builder;
mod mosaic;
mod ptx;

use tilesim_isa::gpu::GlobalBuffer;

pub use self::mosaic::lower;
pub use self::ptx::{Bound, Global, PtxModule, Signature};
use crate::{Array, Launch};

/// Far beyond any kernel that a device compiler would finish.
const MAX_INSTRUCTIONS: usize = 1 << 22;
/// What CUDA gives a thread.
const MAX_LOCAL_BYTES: u64 = 512 << 10;

fn global_buffers(launch: &Launch) -> Vec<GlobalBuffer> {
    let buffer = |role: &str, index: usize, array: &Array, starts_defined| GlobalBuffer {
        name: array.name.clone().unwrap_or_else(|| format!("{role} {index}")),
        element_bits: array.dtype.bits(),
        shape: array.shape.clone(),
        starts_defined,
        unwritten: launch.unwritten.get(&index).filter(|_| role == "output").cloned(),
    };
    let inputs =
        launch.inputs.iter().enumerate().map(|(at, array)| buffer("input", at, array, true));
    let outputs = launch.outputs.iter().enumerate();
    inputs
        .chain(outputs.map(|(at, array)| buffer("output", at, array, launch.starts_defined(at))))
        .collect()
}

/// Why one operation cannot be lowered. The walk over the module adds its line.
#[derive(Clone, Debug)]
enum Refusal {
    Unsupported(String),
    Invalid(String),
    TensorMap(tilesim_isa::gpu::tma::TensorMapError),
    /// It has no instruction to be lowered to, since no target has this.
    Lacks(tilesim_isa::feature::Feature),
    /// It is well formed, but breaks this rule of `ptxas`.
    Assembler(String),
    /// An error of an operation nested inside this one.
    Located(crate::Error),
}

type Lowered<T = ()> = Result<T, Refusal>;

fn unsupported<T>(what: impl Into<String>) -> Lowered<T> {
    Err(Refusal::Unsupported(what.into()))
}

fn invalid<T>(cause: impl Into<String>) -> Lowered<T> {
    Err(Refusal::Invalid(cause.into()))
}

/// The items of a list that must have exactly `N`.
fn exactly<'a, const N: usize, T>(items: &'a [T], what: &str) -> Lowered<&'a [T; N]> {
    items.try_into().or_else(|_| invalid(format!("expected {N} {what}, found {}", items.len())))
}
