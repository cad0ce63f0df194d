//! One `wgmma` or `tcgen05_mma`, as the instructions that Mosaic would emit for it.

mod stored;
mod tcgen05;
mod wgmma;

use crate::config::Check;
use crate::config::mma::{MmaError, PtxForm, Tcgen05Mma, Wgmma};
use ndarray::{Array2, Ix2};
use tilesim_isa::Target;
use tilesim_isa::mma::{Arithmetic, Unit};
use tilesim_isa::number::Dtype;
use tilesim_isa::target::{Chip, Gpu};

use super::{Failure, Tensor};

type Outcome<T> = Result<T, Failure<MmaError>>;

/// The arrays of an MMA, as plain matrices. How they are stored is the operation's business.
///
/// Over a block pair, arrays with `m` rows have `2 * m`: the first block's, then the second's.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MmaInputs {
    /// `m` x `k`, or the `m` x `k / 2` elements that a sparse lhs keeps.
    pub lhs: Tensor,
    /// `k` x `n`, and as many more columns as a zero-column mask shifts by.
    pub rhs: Tensor,
    /// `m` x `n`, which the product is added to. Without it, the accumulator is not read.
    pub acc: Option<Tensor>,
    /// `m` x `k / scale_block`, and `n` x `k / scale_block`.
    pub scales: Option<[Tensor; 2]>,
    /// For each element that a sparse lhs keeps, its place in its group of four, as `uint2`. Each
    /// group keeps two, in ascending order. Of 4-bit types it counts pairs, and of `float32` halves.
    pub metadata: Option<Tensor>,
}

impl MmaInputs {
    /// For the product alone: no accumulator, scales or metadata.
    pub fn new(lhs: impl Into<Tensor>, rhs: impl Into<Tensor>) -> MmaInputs {
        MmaInputs { lhs: lhs.into(), rhs: rhs.into(), acc: None, scales: None, metadata: None }
    }

    /// From arrays under the names of [`wgmma_inputs`] or [`tcgen05_mma_inputs`].
    pub fn from_named(mut take: impl FnMut(&str) -> Option<Tensor>) -> Option<MmaInputs> {
        let scales = take("lhs_scale").zip(take("rhs_scale")).map(Into::into);
        Some(MmaInputs {
            lhs: take("lhs")?,
            rhs: take("rhs")?,
            acc: take("acc"),
            scales,
            metadata: take("metadata"),
        })
    }

    /// Each array is checked against `expected`, and only the accumulator may be missing.
    fn check(&self, expected: &[(&'static str, Dtype, Vec<u64>)]) -> Outcome<()> {
        let [lhs_scale, rhs_scale] =
            [0, 1].map(|side| self.scales.as_ref().map(|scales| &scales[side]));
        let given = [
            ("lhs", Some(&self.lhs)),
            ("rhs", Some(&self.rhs)),
            ("acc", self.acc.as_ref()),
            ("lhs_scale", lhs_scale),
            ("rhs_scale", rhs_scale),
            ("metadata", self.metadata.as_ref()),
        ];
        let check = |(name, tensor): (&str, Option<&Tensor>)| match (
            expected.iter().find(|input| input.0 == name),
            tensor,
        ) {
            (Some((_, dtype, shape)), Some(tensor)) => tensor.expect(name, *dtype, shape),
            (Some(_), None) if name != "acc" => Err(format!("`{name}` is missing")),
            (None, Some(_)) => Err(format!("the operation takes no `{name}`")),
            _ => Ok(()),
        };
        given.into_iter().try_for_each(check).map_err(Failure::Inputs)
    }
}

/// The name, type and shape of each array that [`wgmma`] takes.
pub fn wgmma_inputs(op: &Wgmma) -> Vec<(&'static str, Dtype, Vec<u64>)> {
    tcgen05_mma_inputs(&op.clone().into())
}

/// The name, type and shape of each array that [`tcgen05_mma`] takes.
pub fn tcgen05_mma_inputs(op: &Tcgen05Mma) -> Vec<(&'static str, Dtype, Vec<u64>)> {
    let Wgmma { m, n, k, lhs_dtype, rhs_dtype, acc_dtype, .. } = op.operands;
    let (rows, kept) = (m.saturating_mul(1 + u64::from(op.collective)), k >> u32::from(op.sparse));
    let mut inputs = vec![
        ("lhs", lhs_dtype, vec![rows, kept]),
        (
            "rhs",
            rhs_dtype,
            vec![k, n.saturating_add(op.ptx.as_ref().map_or(0, PtxForm::rhs_shift))],
        ),
        ("acc", acc_dtype, vec![rows, n]),
    ];
    if let Some(dtype) = op.scale_dtype {
        let count = k.checked_div(op.scale_block).unwrap_or(0);
        inputs.extend([
            ("lhs_scale", dtype, vec![rows, count]),
            ("rhs_scale", dtype, vec![n, count]),
        ]);
    }
    if op.sparse {
        let indices = match lhs_dtype.bits() {
            32 => k,
            4 if op.scale_dtype.is_some() && rhs_dtype == lhs_dtype => kept / 2,
            _ => kept,
        };
        inputs.push(("metadata", Dtype::Uint(2), vec![rows, indices]));
    }
    inputs
}

/// Runs a Hopper MMA, and returns the accumulator.
pub fn wgmma(op: &Wgmma, target: Target, inputs: &MmaInputs) -> Outcome<Tensor> {
    op.check(target).map_err(Failure::Refused)?;
    inputs.check(&wgmma_inputs(op))?;
    wgmma::run(op, gpu(target)?, inputs)
}

/// Runs a Blackwell MMA, and returns the accumulator.
pub fn tcgen05_mma(op: &Tcgen05Mma, target: Target, inputs: &MmaInputs) -> Outcome<Tensor> {
    op.check(target).map_err(Failure::Refused)?;
    inputs.check(&tcgen05_mma_inputs(op))?;
    let operands = if op.ptx.is_some() { op.operands.clone() } else { signless(&op.operands) };
    tcgen05::run(op, arithmetic(&operands, Unit::Tcgen05)?, gpu(target)?, inputs)
}

/// [`tcgen05_mma`] without JAX's rules, for what the chip can do and JAX cannot: tf32, fp6, fp4
/// without scales, mixed narrow types and `uint8`. What the chip refuses is a finding.
/// A config with `ptx` has none of JAX's rules, and is still held to its own.
pub fn tcgen05_mma_unchecked(
    op: &Tcgen05Mma,
    target: Target,
    inputs: &MmaInputs,
) -> Outcome<Tensor> {
    if op.ptx.is_some() {
        return tcgen05_mma(op, target, inputs);
    }
    inputs.check(&tcgen05_mma_inputs(op))?;
    tcgen05::run(op, arithmetic(&op.operands, Unit::Tcgen05)?, gpu(target)?, inputs)
}

/// An lhs outside shared memory has none, whatever the config says.
fn stored_lhs_swizzle(op: &Wgmma) -> Option<u32> {
    op.lhs_swizzle.filter(|_| op.lhs_memory_space == crate::config::mma::MemorySpace::Smem)
}

fn unfit<T>(why: impl Into<String>) -> Outcome<T> {
    Err(Failure::Inputs(why.into()))
}

fn gpu(target: Target) -> Outcome<&'static Gpu> {
    match target.chip {
        Chip::Gpu(chip) => Ok(chip),
        Chip::Tpu(_) => unfit(format!("{target} is not a GPU")),
    }
}

/// Mosaic's integers have no sign, and it multiplies them as signed ones.
fn signless(op: &Wgmma) -> Wgmma {
    let signed = |dtype| if dtype == Dtype::Uint(8) { Dtype::Int(8) } else { dtype };
    Wgmma { lhs_dtype: signed(op.lhs_dtype), rhs_dtype: signed(op.rhs_dtype), ..op.clone() }
}

fn arithmetic(op: &Wgmma, unit: Unit) -> Outcome<Arithmetic> {
    op.arithmetic(unit).map_err(Failure::Inputs)
}

/// The bits of a tensor that has been checked to be a matrix.
fn matrix(tensor: &Tensor) -> Array2<u64> {
    tensor.bits().clone().into_dimensionality::<Ix2>().unwrap_or_default()
}

fn words(bytes: &[u8]) -> impl Iterator<Item = u32> {
    bytes.as_chunks().0.iter().map(|word| u32::from_le_bytes(*word))
}
