//! Tensor copies, element by element and bit by bit.

use tilesim_isa::Target;
use tilesim_isa::number::Dtype;
use tilesim_ops::config::async_copy::{Direction, ReductionOp};
use tilesim_ops::config::tensor_copy::{Reduction, TensorCopy};
use tilesim_ops::single::{tensor_copy, tensor_copy_inputs};

use super::copy::reduce;
use super::{Compared, Unequal, noise, same};

/// Of each `CUtensorMapDataType`.
pub const ELEMENT_BITS: [u64; 16] = [8, 16, 32, 32, 64, 64, 16, 32, 64, 16, 32, 32, 32, 4, 4, 6];

/// Which of a line's chunks lies in each place, line after line, as the manual's tables have it.
fn pattern(copy: &TensorCopy) -> &'static [&'static str] {
    const CHUNKS: [&str; 8] = [
        "01234567", "10325476", "23016745", "32107654", "45670123", "54761032", "67452301",
        "76543210",
    ];
    match (copy.swizzle, copy.swizzle_atom) {
        (_, Some(32)) => &["01234567", "23016745", "45670123", "67452301"],
        (_, Some(64)) => &["01234567", "45670123"],
        (Some(32 | 96), _) => &CHUNKS[..2],
        (Some(64), _) => &CHUNKS[..4],
        (Some(128), _) => &CHUNKS,
        _ => &CHUNKS[..1],
    }
}

fn swizzled(copy: &TensorCopy, bit: usize) -> usize {
    let (line, chunk, within, lines) = (bit / 1024, bit / 128 % 8, bit % 128, pattern(copy));
    let place = lines[line % lines.len()].bytes().position(|it| it == b'0' + chunk as u8);
    let within = if copy.swizzle_flip && line % 2 == 1 { (within + 64) % 128 } else { within };
    1024 * line + 128 * place.expect("a line has every chunk") + within
}

/// The indices at which each row of shared memory starts. In an interleaved tensor, a row is a slice.
fn rows(copy: &TensorCopy) -> Vec<Vec<i64>> {
    let rank = copy.shape.len();
    let start =
        copy.start.as_ref().map_or(vec![0; rank], |it| it.iter().map(|&at| at.into()).collect());
    if let Some(rows) = copy.rows {
        return rows.iter().map(|&row| vec![row.into(), start[1]]).collect();
    }
    if copy.wide || copy.lower_corner.is_some() || copy.upper_corner.is_some() {
        return pixels(copy, start);
    }
    let mut rows = vec![start];
    for axis in 0..rank - usize::from(slice_bytes(copy).is_none()) {
        let length =
            if slice_bytes(copy).is_some() && axis == 1 { 1 } else { copy.box_shape[axis] };
        let along = |row: Vec<i64>| {
            (0..length as i64).step_by(step(copy, axis) as usize).map(move |at| {
                let mut row = row.clone();
                row[axis] += at;
                row
            })
        };
        rows = rows.into_iter().flat_map(along).collect();
    }
    rows
}

fn pixels(copy: &TensorCopy, mut at: Vec<i64>) -> Vec<Vec<i64>> {
    let end = at.len() - usize::from(slice_bytes(copy).is_none());
    let first = end - if copy.wide { 1 } else { at.len() - 2 };
    let side = |corner: &Option<Vec<i16>>, axis: usize| {
        corner.as_ref().map_or(0, |corner| i64::from(corner[axis - first]))
    };
    let (count, halo) = (if copy.w128 { 128 } else { copy.box_shape[0] }, copy.halo.unwrap_or(0));
    let mut walk = Vec::new();
    for _ in 0..count + u64::from(halo) {
        let mut pixel = at.clone();
        let offsets = copy.offsets.iter().flatten();
        pixel[first..].iter_mut().zip(offsets).for_each(|(at, &offset)| *at += i64::from(offset));
        walk.push(pixel);
        let ends_image = (first..end).rev().all(|axis| {
            at[axis] += step(copy, axis);
            let wraps = at[axis] >= copy.shape[axis] as i64 + side(&copy.upper_corner, axis);
            at[axis] = if wraps { side(&copy.lower_corner, axis) } else { at[axis] };
            wraps
        });
        at[0] += i64::from(ends_image) * step(copy, 0);
    }
    if !copy.w128 {
        return walk;
    }
    let halos = (0..halo.into()).flat_map(|index: usize| [32, 64, 96, 128].map(|end| end + index));
    (0..128).chain(halos).map(|index| walk[index].clone()).collect()
}

fn step(copy: &TensorCopy, axis: usize) -> i64 {
    copy.element_strides.as_ref().map_or(1, |steps| steps[axis] as i64)
}

fn slice_bytes(copy: &TensorCopy) -> Option<u64> {
    copy.interleave.filter(|&bytes| bytes != 0)
}

/// The first bit of each element of the box in shared memory, and in the tensor if it is inside.
fn places(copy: &TensorCopy) -> Vec<(usize, Option<usize>)> {
    let (bits, last) = (ELEMENT_BITS[copy.element_type as usize], copy.shape.len() - 1);
    let stores = copy.direction == Direction::SmemToGmem;
    let unit = slice_bytes(copy).map_or(bits, |bytes| 8 * bytes);
    let length =
        slice_bytes(copy).map_or(copy.box_shape[copy.box_shape.len() - 1], |_| unit / bits);
    let in_row = |element: u64| match copy.element_type {
        15 if stores => 8 * element,
        14 | 15 => element / 16 * 128 + element % 16 * bits,
        _ => element * bits,
    };
    let pitch = in_row(length).max(8 * copy.swizzle.unwrap_or(0));
    let row_bits = copy.shape[last] * unit;
    // A store clips a row only to whole 16 bytes.
    let limit = if stores { row_bits.next_multiple_of(128) } else { row_bits };
    let stride = |axis: usize| match &copy.strides {
        Some(strides) => 8 * strides[axis],
        None => copy.shape[axis + 1..last].iter().product::<u64>() * row_bits,
    };
    let mut places = Vec::new();
    for (number, row) in (0..).zip(rows(copy)) {
        let inside =
            |axis: usize| u64::try_from(row[axis]).ok().filter(|&at| at < copy.shape[axis]);
        let start: Option<u64> = (0..last).map(|axis| Some(inside(axis)? * stride(axis))).sum();
        places.extend((0..length).map(|element| {
            let bit = u64::try_from(row[last] * unit as i64 + (element * bits) as i64).ok();
            let global = start.zip(bit.filter(|&bit| bit < limit)).map(|(row, bit)| row + bit);
            ((number * pitch + in_row(element)) as usize, global.map(|bit| bit as usize))
        }));
    }
    places
}

fn get(memory: &[u8], bits: impl DoubleEndedIterator<Item = usize>) -> u64 {
    bits.rfold(0, |all, bit| all << 1 | u64::from(memory[bit / 8] >> (bit % 8) & 1))
}

fn set(memory: &mut [u8], bits: impl Iterator<Item = usize>, value: u64) {
    for (index, bit) in bits.enumerate() {
        memory[bit / 8] =
            memory[bit / 8] & !(1 << (bit % 8)) | ((value >> index) as u8 & 1) << (bit % 8);
    }
}

/// To 10 bits of fraction, with ties to even.
fn tf32(bits: u64) -> u64 {
    match f32::from_bits(bits as u32).is_nan() {
        true => 0x7fff_e000,
        false => (bits as f64 / 8192.0).round_ties_even() as u64 * 8192,
    }
}

fn reduced(copy: &TensorCopy, old: u64, new: u64) -> Result<u64, Unequal> {
    let Some(reduction) = copy.reduction_op else { return Ok(new) };
    if !(2..6).contains(&copy.element_type) {
        return Err(Unequal::Undecided("it reduces floats, as only `async_copy` is drawn to"));
    }
    let is_signed = copy.element_type % 2 == 1;
    let op = match reduction {
        Reduction::Add => ReductionOp::Add,
        Reduction::Min if is_signed => ReductionOp::Smin,
        Reduction::Max if is_signed => ReductionOp::Smax,
        Reduction::Min => ReductionOp::Umin,
        Reduction::Max => ReductionOp::Umax,
        Reduction::Inc => ReductionOp::Inc,
        Reduction::Dec => ReductionOp::Dec,
        Reduction::And => ReductionOp::And,
        Reduction::Or => ReductionOp::Or,
        Reduction::Xor => ReductionOp::Xor,
    };
    Ok(reduce(op, Dtype::Uint(if copy.element_type < 4 { 32 } else { 64 }), old, new))
}

pub(super) fn compare(copy: &TensorCopy, target: Target, random: &mut fastrand::Rng) -> Compared {
    let inputs = tensor_copy_inputs(copy, target);
    let given: Vec<_> =
        inputs.iter().map(|(_, dtype, shape)| noise(*dtype, shape, random)).collect();
    let result = tensor_copy(copy, target, &given[0], given.get(1))?;
    let (bits, places) = (ELEMENT_BITS[copy.element_type as usize] as usize, places(copy));
    let (mut gmem, actual) = (given[0].to_bytes(), result.smem_raw.to_bytes());
    let mut smem = given.get(1).map_or_else(|| vec![0; actual.len()], |it| it.to_bytes());
    for &(shared, global) in &places {
        let shared = (shared..shared + bits).map(|bit| swizzled(copy, bit));
        match (copy.direction, global.map(|bit| bit..bit + bits)) {
            (Direction::GmemToSmem, Some(global)) => {
                let value = get(&gmem, global);
                let rounds = matches!(copy.element_type, 11 | 12);
                set(&mut smem, shared, if rounds { tf32(value) } else { value });
            }
            (Direction::GmemToSmem, None) => {
                set(&mut smem, shared, u64::from(copy.fill_nan) * 0x7ff7_7ff7_7ff7_7ff7)
            }
            (Direction::SmemToGmem, Some(global)) => {
                let value = reduced(copy, get(&gmem, global.clone()), get(&smem, shared))?;
                set(&mut gmem, global, value);
            }
            (Direction::SmemToGmem, None) => {}
        }
    }
    same("bytes", [result.bytes as usize], [places.len() * bits / 8])?;
    same("gmem", result.gmem.to_bytes(), gmem)?;
    same("smem_raw", actual, smem)
}
