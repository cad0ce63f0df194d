//! Runs a tensor copy as its one instruction.

use crate::config::async_copy::Direction;
use crate::config::tensor_copy::{Plan, TensorCopy, TensorCopyError};
use tilesim_isa::Target;
use tilesim_isa::gpu::tma::{Mode, TensorMap, Tile, Traversal};
use tilesim_isa::number::Dtype;

use super::{Failure, Script, Tensor};
use tilesim_emulator::Stop;

const BYTE: Dtype = Dtype::Uint(8);
/// A [`Tensor`] takes 8 bytes for each, and the array exists before and after.
const MAX_BYTES: u64 = 1 << 26;

/// The bytes of both memories after the copy.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TensorCopyResult {
    /// Only a store changes it.
    pub gmem: Tensor,
    /// In the order of their addresses. What a load gives no value is zero.
    pub smem_raw: Tensor,
    /// What a load counts on its mbarrier: the box's bytes without any padding.
    pub bytes: u64,
}

/// The arrays of bytes that [`tensor_copy`] takes: `gmem`, and for a store `smem_raw`. A copy that
/// is refused takes none.
pub fn tensor_copy_inputs(
    copy: &TensorCopy,
    target: Target,
) -> Vec<(&'static str, Dtype, Vec<u64>)> {
    let Ok(plan) = copy.plan(target) else { return Vec::new() };
    let mut inputs = vec![("gmem", BYTE, vec![plan.global_bytes()])];
    if copy.direction == Direction::SmemToGmem {
        inputs.push(("smem_raw", BYTE, vec![plan.shared_bytes()]));
    }
    inputs
}

/// Copies a box of `gmem` to shared memory or, for a store, `smem_raw` to that box.
///
/// ```
/// use tilesim_ops::config::tensor_copy::TensorCopy;
/// use tilesim_ops::single::{Tensor, tensor_copy};
///
/// // Two rows of 128 elements of 4 bits, which get 8 bytes of padding after every 8 bytes.
/// let copy = TensorCopy::new(14, &[2, 128], &[2, 128]);
/// let gmem = Tensor::from(ndarray::Array1::from_iter(0..128u8));
/// let result = tensor_copy(&copy, "b200".parse()?, &gmem, None)?;
/// assert_eq!((result.smem_raw.bits()[16], result.bytes), (8, 128));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub fn tensor_copy(
    copy: &TensorCopy,
    target: Target,
    gmem: &Tensor,
    smem_raw: Option<&Tensor>,
) -> Result<TensorCopyResult, Failure<TensorCopyError>> {
    let plan = copy.plan(target).map_err(Failure::Refused)?;
    check_inputs(copy, &plan, gmem, smem_raw).map_err(Failure::Inputs)?;
    let shared_bytes = plan.shared_bytes() as u32;
    let bytes = plan.request.rows(&plan.map) * plan.map.row_bytes();

    let mut script = Script::new(plan.chip, 1, 1, shared_bytes);
    let address = script.buffer("gmem", gmem.to_bytes());
    let (tile, shared) = (tile(&mut script, &plan, address)?, script.shared(0));
    script.fill_shared(smem_raw.map_or_else(|| vec![0; shared_bytes as usize], Tensor::to_bytes));
    match copy.direction {
        Direction::GmemToSmem => script.load_tile(shared, tile, None, bytes as u32),
        Direction::SmemToGmem => script.store_tile(tile, shared, copy.reduction_op),
    }
    script.dump_shared(shared_bytes);
    let buffers = script.run()?;
    let [gmem, smem_raw] = [0, buffers.len() - 1].map(|at| {
        Tensor::from_bytes(BYTE, &[buffers[at].len()], &buffers[at]).expect("it has that length")
    });
    Ok(TensorCopyResult { gmem, smem_raw, bytes })
}

fn check_inputs(
    copy: &TensorCopy,
    plan: &Plan,
    gmem: &Tensor,
    smem_raw: Option<&Tensor>,
) -> Result<(), String> {
    if plan.global_bytes() > MAX_BYTES {
        return Err(format!("`gmem` may have at most {MAX_BYTES} bytes in a run"));
    }
    gmem.expect("gmem", BYTE, &[plan.global_bytes()])?;
    match (copy.direction, smem_raw) {
        (Direction::GmemToSmem, None) => Ok(()),
        (Direction::GmemToSmem, Some(_)) => Err("a load takes no `smem_raw`".into()),
        (Direction::SmemToGmem, None) => Err("a store needs `smem_raw`".into()),
        (Direction::SmemToGmem, Some(it)) => it.expect("smem_raw", BYTE, &[plan.shared_bytes()]),
    }
}

fn tile(script: &mut Script, plan: &Plan, address: u64) -> Result<Tile, Stop> {
    let Plan { map, request, .. } = plan;
    let mut word = |value: i32| script.constant(value.cast_unsigned().into());
    let corner = request.corner[..map.rank].iter().map(|&at| word(at)).collect();
    let mode = match request.traversal {
        Traversal::Tiled => Mode::Tiled,
        Traversal::FourRows([_, others @ ..]) => Mode::FourRows(others.map(word)),
        Traversal::Im2col(offsets) => Mode::Im2col(offsets.map(|it| word(it.into())).into()),
        Traversal::Wide { halo, offset, in_quarters } => {
            Mode::Wide { halo: word(halo.into()), offset: word(offset.into()), in_quarters }
        }
    };
    Ok(Tile { mode, ..script.tile(&TensorMap { address, ..*map }, corner)? })
}
