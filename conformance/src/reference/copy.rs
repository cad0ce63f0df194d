//! Async copies and splat stores.

use ndarray::{ArrayD, IxDyn};
use tilesim_emulator::Stop;
use tilesim_isa::Target;
use tilesim_isa::number::Dtype;
use tilesim_ops::config::async_copy::{AsyncCopy, Direction, ReductionOp};
use tilesim_ops::config::splat_store::SplatStore;
use tilesim_ops::single::{Failure, Tensor, async_copy, splat_store};

use super::{Compared, Unequal, noise, picked, same};

const CHUNK_BYTES: usize = 16;

/// One dimension of the array, and of the slice.
#[derive(Clone, Copy)]
struct Axis {
    size: i64,
    start: i64,
    /// `None` if it is indexed.
    length: Option<i64>,
    tile: Option<i64>,
}

fn axes(copy: &AsyncCopy) -> Vec<Axis> {
    let mut tiles = copy.tiling.iter().flatten().rev().map(|&tile| tile as i64);
    let axis = |at: usize| {
        let (size, length) = (copy.gmem_shape[at] as i64, copy.slice_shape[at].map(|n| n as i64));
        let start = copy.slice_start.as_ref().map_or(0, |starts| starts[at]);
        let start = if length.is_none() && start < 0 { start + size } else { start };
        Axis { size, start, length, tile: length.and_then(|_| tiles.next()) }
    };
    let mut axes: Vec<Axis> = (0..copy.gmem_shape.len()).rev().map(axis).collect();
    axes.reverse();
    axes
}

/// For each element of the buffer, its row-major place in the array, if it is inside.
pub fn sources(copy: &AsyncCopy) -> ArrayD<Option<usize>> {
    let (mut places, mut shape, mut order) = (vec![Some(0)], Vec::new(), [Vec::new(), Vec::new()]);
    for Axis { size, start, length, tile } in axes(copy) {
        let inside = |at: i64| start.checked_add(at).filter(|at| (0..size).contains(at));
        let step = |outer: Option<usize>| {
            (0..length.unwrap_or(1))
                .map(move |at| Some(outer? * size as usize + inside(at)? as usize))
        };
        places = places.into_iter().flat_map(step).collect();
        let outer = length.map(|length| length / tile.unwrap_or(1));
        for (group, size) in order.iter_mut().zip([outer, tile]) {
            group.extend(size.map(|_| shape.len()));
            shape.extend(size.map(|size| size as usize));
        }
    }
    let slice =
        ArrayD::from_shape_vec(IxDyn(&shape), places).expect("the tiling divides the slice");
    let tiled = slice.permuted_axes(order.concat());
    match copy.transpose.as_ref().filter(|order| !order.is_empty()) {
        Some(order) => tiled.permuted_axes(order.clone()),
        None => tiled,
    }
}

/// The copies that, as `docs/reference/configs.md` says, do not move the slice that they name.
fn quirk(copy: &AsyncCopy, axes: &[Axis]) -> Option<&'static str> {
    let any = |holds: fn(&Axis) -> bool| axes.iter().any(holds);
    let row = axes.last().map_or(0, |axis| axis.size) * i64::from(copy.dtype.bits());
    let passes_the_end = |axis: &Axis| axis.start + axis.length.unwrap_or(1) > axis.size;
    if any(|axis| axis.start.unsigned_abs() >= 1 << 30) {
        Some("it starts beyond 32-bit coordinates")
    } else if any(|axis| axis.tile.is_some_and(|tile| axis.start % tile != 0)) {
        Some("it starts inside a tile")
    } else if any(|axis| {
        let tiles = |count: i64| (count as u64).div_ceil(axis.tile.unwrap_or(1) as u64);
        tiles(axis.size) == 1 && tiles(axis.length.unwrap_or(1)) == 1 && axis.start != 0
    }) {
        Some("a dimension of size 1 is dropped with its start")
    } else if any(|axis| axis.length.is_none() && !(0..axis.size).contains(&axis.start)) {
        Some("an index is out of range")
    } else if copy.direction == Direction::SmemToGmem
        && row % 128 != 0
        && axes.last().is_some_and(passes_the_end)
    {
        Some("a store spills past the row's end")
    } else {
        None
    }
}

/// TMA moves 16 bytes at a time, and each block's part must start on 128 in shared memory.
fn is_illegal(copy: &AsyncCopy, axes: &[Axis], elements: usize) -> bool {
    let bits = i64::from(copy.dtype.bits());
    let blocks = copy.collective_size as i64;
    let is_off = |elements: i64| elements * bits % 128 != 0;
    let is_misaligned = |axis: &Axis| match axis.tile {
        // Tiles of one element are dropped, which leaves the row as it was.
        None | Some(1) => is_off(axis.start),
        // An array that is shorter than a tile is itself the stride from one tile to the next.
        Some(tile) => axis.size < tile && axis.length > Some(tile) && is_off(axis.size),
    };
    axes.last().is_some_and(is_misaligned)
        || (blocks > 1 && elements as i64 * bits % (1024 * blocks) != 0)
}

pub(super) fn compare(copy: &AsyncCopy, target: Target, random: &mut fastrand::Rng) -> Compared {
    let mut array = |shape: &[u64]| match (copy.reduction_op, copy.dtype) {
        (Some(_), Dtype::Float(_)) => {
            picked(copy.dtype, shape, &[-3.0, -0.5, 1.0, 2.0, 7.0], random)
        }
        (Some(_), _) if random.bool() => picked(copy.dtype, shape, &[0.0, 1.0, 2.0, 3.0], random),
        _ => noise(copy.dtype, shape, random),
    };
    let gmem = array(&copy.gmem_shape);
    let smem = (copy.direction == Direction::SmemToGmem).then(|| array(&copy.transformed_shape()));
    let (result, axes) = (async_copy(copy, target, &gmem, smem.as_ref()), axes(copy));
    if let Some(quirk) = quirk(copy, &axes) {
        return Err(Unequal::Undecided(quirk));
    }
    let sources = sources(copy);
    let result = match (result, is_illegal(copy, &axes, sources.len())) {
        (Err(Failure::Stopped(Stop::Finding(_))), true) => return Err(Unequal::Finding),
        (Ok(_), true) => {
            let detail = "a chip would fault, and tilesim ran it".to_owned();
            return Err(Unequal::Differs { result: "no finding", detail });
        }
        (result, _) => result?,
    };
    let mut after: Vec<u64> = gmem.bits().iter().copied().collect();
    let buffer = smem.unwrap_or_else(|| {
        Tensor::from_bits(copy.dtype, sources.map(|place| place.map_or(0, |at| after[at])))
    });
    if copy.direction == Direction::SmemToGmem {
        for (place, &new) in sources.iter().zip(buffer.bits()) {
            if let Some(at) = *place {
                after[at] =
                    copy.reduction_op.map_or(new, |op| reduce(op, copy.dtype, after[at], new));
            }
        }
    }
    let blocks = copy.collective_size as usize;
    same("gmem", result.gmem.bits(), &after)?;
    same(
        "smem",
        result.smem.bits(),
        &Vec::from_iter(buffer.bits().iter().copied()).repeat(blocks),
    )?;
    same("smem_raw", result.smem_raw.to_bytes(), swizzled(copy, &buffer.to_bytes()).repeat(blocks))
}

/// Within each span, the number of a 16-byte chunk is XORed with that of its 128-byte line.
fn swizzled(copy: &AsyncCopy, bytes: &[u8]) -> Vec<u8> {
    let span = copy.swizzle.map_or(1, |swizzle| swizzle as usize / CHUNK_BYTES);
    let chunks = bytes.as_chunks::<CHUNK_BYTES>().0;
    (0..chunks.len()).flat_map(|at| chunks[at ^ (at / 8 % span)]).collect()
}

pub(super) fn reduce(op: ReductionOp, dtype: Dtype, old: u64, new: u64) -> u64 {
    use ReductionOp::*;
    if let Dtype::Float(format) = dtype {
        let (old, new) = (format.decode(old), format.decode(new));
        return format.encode(match op {
            Min => old.min(new),
            Max => old.max(new),
            _ => old + new,
        });
    }
    let unused = 64 - dtype.bits();
    let signed = |bits: &u64| (bits << unused) as i64;
    match op {
        Add => old.wrapping_add(new) << unused >> unused,
        Min | Umin => old.min(new),
        Max | Umax => old.max(new),
        Smin => std::cmp::min_by_key(old, new, signed),
        Smax => std::cmp::max_by_key(old, new, signed),
        Inc if old >= new => 0,
        Inc => old + 1,
        Dec if old == 0 || old > new => new,
        Dec => old - 1,
        And => old & new,
        Or => old | new,
        Xor => old ^ new,
    }
}

pub(super) fn compare_splat(
    store: &SplatStore,
    target: Target,
    random: &mut fastrand::Rng,
) -> Compared {
    let value = noise(store.dtype, &[], random);
    let (bits, count) = (value.bits().sum(), store.shape.iter().product::<u64>() as usize);
    same("gmem", splat_store(store, target, &value)?.gmem.bits(), std::iter::repeat_n(&bits, count))
}
