//! Runs an async copy as the TMA instructions that JAX emits for it.

use crate::config::async_copy::{AsyncCopy, AsyncCopyError, Direction, Plan};
use tilesim_isa::Target;
use tilesim_isa::gpu::tma::Tile;
use tilesim_isa::gpu::{Address, Swizzle};
use tilesim_isa::host_shape;
use tilesim_isa::number::Dtype;

use super::script_tma::illegal_launch;
use super::{Failure, Script, Tensor};
use tilesim_emulator::Stop;

/// A [`Tensor`] takes 8 bytes for each, and the array exists before and after.
const MAX_ELEMENTS: u64 = 1 << 26;

/// Both memories after the copy. In a collective copy, `smem` and `smem_raw` have a leading axis
/// for the blocks.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct AsyncCopyResult {
    /// The whole array. Only a store changes it.
    pub gmem: Tensor,
    /// The buffer with its swizzle undone: the tiled and transposed slice.
    pub smem: Tensor,
    /// The buffer's elements in the order of their addresses, in the same shape.
    pub smem_raw: Tensor,
}

/// The arrays that [`async_copy`] takes: `gmem`, and for a store `smem`.
pub fn async_copy_inputs(copy: &AsyncCopy) -> Vec<(&'static str, Dtype, Vec<u64>)> {
    let mut inputs = vec![("gmem", copy.dtype, copy.gmem_shape.clone())];
    if copy.direction == Direction::SmemToGmem {
        inputs.push(("smem", copy.dtype, copy.transformed_shape()));
    }
    inputs
}

/// Copies a slice of `gmem` to shared memory or, for a store, the unswizzled `smem` to that slice.
///
/// ```
/// use tilesim_ops::single::{Tensor, async_copy};
/// use tilesim_ops::config::async_copy::AsyncCopy;
///
/// let gmem = Tensor::from(ndarray::Array2::from_shape_fn((8, 64), |(i, j)| (100 * i + j) as f32));
/// let copy = AsyncCopy {
///     slice_start: Some(vec![0, 32]),
///     swizzle: Some(128),
///     ..AsyncCopy::new(&[8, 64], gmem.dtype(), &[8, 32])
/// };
/// let result = async_copy(&copy, "h100".parse()?, &gmem, None)?;
/// assert_eq!(result.smem.values()[[1, 0]], 132.0);
/// // In row 1, each 16-byte chunk has changed places with its neighbour.
/// assert_eq!(result.smem_raw.values()[[1, 4]], 132.0);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub fn async_copy(
    copy: &AsyncCopy,
    target: Target,
    gmem: &Tensor,
    smem: Option<&Tensor>,
) -> Result<AsyncCopyResult, Failure<AsyncCopyError>> {
    let plan = copy.plan(target).map_err(Failure::Refused)?;
    let mut shape = copy.transformed_shape();
    check_inputs(copy, &shape, gmem, smem).map_err(Failure::Inputs)?;
    let bytes = (shape.iter().product::<u64>() * u64::from(copy.dtype.bits()) / 8) as u32;
    let blocks = copy.collective_size as u32;

    let mut script = Script::new(plan.chip, blocks, 1, bytes);
    let address = script.buffer("gmem", gmem.to_bytes());
    let (tile, shared) = own_part(&mut script, &plan, blocks, address)?;
    if let Some(smem) = smem {
        script.fill_shared(swizzled(plan.swizzle, &smem.to_bytes()));
        script.store_tile(tile, shared, plan.reduction);
    } else {
        let multicast = (blocks > 1).then(|| script.constant((1 << blocks) - 1));
        script.load_tile(shared, tile, multicast, bytes);
    }
    script.dump_shared(bytes);
    let buffers = script.run()?;

    if blocks > 1 {
        shape.insert(0, blocks.into());
    }
    let shape = host_shape(&shape);
    let tensor = |shape: &[usize], bytes: &[u8]| {
        Tensor::from_bytes(copy.dtype, shape, bytes).expect("the buffer was made for this shape")
    };
    let raw = &buffers[buffers.len() - 1];
    let images = raw.chunks(bytes as usize).flat_map(|image| swizzled(plan.swizzle, image));
    Ok(AsyncCopyResult {
        gmem: tensor(gmem.shape(), &buffers[0]),
        smem: tensor(&shape, &images.collect::<Vec<_>>()),
        smem_raw: tensor(&shape, raw),
    })
}

fn check_inputs(
    copy: &AsyncCopy,
    smem_shape: &[u64],
    gmem: &Tensor,
    smem: Option<&Tensor>,
) -> Result<(), String> {
    if copy.gmem_shape.iter().product::<u64>() > MAX_ELEMENTS {
        return Err(format!("`gmem` may have at most {MAX_ELEMENTS} elements in a run"));
    }
    gmem.expect("gmem", copy.dtype, &copy.gmem_shape)?;
    match (copy.direction, smem) {
        (Direction::GmemToSmem, None) => Ok(()),
        (Direction::GmemToSmem, Some(_)) => Err("a copy to shared memory takes no `smem`".into()),
        (Direction::SmemToGmem, None) => Err("a copy from shared memory needs `smem`".into()),
        (Direction::SmemToGmem, Some(smem)) => smem.expect("smem", copy.dtype, smem_shape),
    }
}

/// The box that each block copies, and its place in shared memory.
fn own_part(
    script: &mut Script,
    plan: &Plan,
    blocks: u32,
    address: u64,
) -> Result<(Tile, Address), Stop> {
    let mut words = Vec::new();
    for block in 0..blocks {
        let (corner, offset) = plan.part(block.into()).ok_or_else(|| {
            illegal_launch("a TMA copy must start on a whole byte, at 32-bit coordinates".into())
        })?;
        words.push(offset as u32);
        words.extend(corner.into_iter().map(i32::cast_unsigned));
    }
    let (registers, start) = (script.load_words("parts", &words), script.shared(0));
    let shared = Address { base: script.offset(start.base, registers[0], 1), ..start };
    Ok((script.tile(&plan.tensor_map(address), registers[1..].into())?, shared))
}

/// Swizzles a buffer of whole rows, or undoes that: a swizzle is its own inverse.
fn swizzled(swizzle: Swizzle, image: &[u8]) -> Vec<u8> {
    (0..image.len() as u32).map(|address| image[swizzle.apply(address, 0) as usize]).collect()
}
