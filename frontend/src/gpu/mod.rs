//! Lowers a Mosaic GPU module to the GPU instruction set.
//!
//! `mosaic` walks the MLIR. It hands every hardware operation, whether it is spelt as inline
//! assembly, an `nvvm` operation or an intrinsic, to `ptx`. Both emit through `builder`.

mod builder;
mod mosaic;
mod ptx;

pub use mosaic::lower;

/// Why one operation cannot be lowered. The walk over the module adds its line.
#[derive(Debug)]
enum Refusal {
    Unsupported(String),
    Invalid(String),
    TensorMap(tilesim_isa::gpu::tma::TensorMapError),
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
