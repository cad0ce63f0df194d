//! Operations that move lanes about or combine them along an axis.

use tilesim_isa::number::low_mask;
use tilesim_isa::tpu::{Binary, Dimension};

use super::elementwise::binary;
use super::transpose::transpose;

/// A reduction of rows turns this many at a time, which keeps them in the nearest cache.
const TURNED_ROWS: usize = 32;

/// Calls `fill` with each innermost run of `out`, the run's offset and its stride.
fn for_each_run(
    out: &mut [u32],
    offset: usize,
    dimensions: &[Dimension],
    fill: &impl Fn(&mut [u32], usize, usize),
) {
    match dimensions {
        [] => fill(out, offset, 0),
        [last] => fill(out, offset, last.stride),
        [first, rest @ ..] => {
            let length = out.len() / first.size;
            for (index, part) in out.chunks_exact_mut(length).enumerate() {
                for_each_run(part, offset + index * first.stride, rest, fill);
            }
        }
    }
}

pub(super) fn iota(out: &mut [u32], dimensions: &[Dimension]) {
    for_each_run(out, 0, dimensions, &|run, offset, stride| {
        run.iter_mut().enumerate().for_each(|(at, lane)| *lane = (offset + at * stride) as u32);
    });
}

pub(super) fn restride(out: &mut [u32], source: &[u32], dimensions: &[Dimension]) {
    if let [Dimension { size: columns, stride: 1 }, Dimension { size: rows, stride }] = *dimensions
        && stride == columns
    {
        return transpose(out, rows, &source[..rows * columns], columns);
    }
    for_each_run(out, 0, dimensions, &|run, offset, stride| match stride {
        0 => run.fill(source[offset]),
        1 => run.copy_from_slice(&source[offset..][..run.len()]),
        _ => run.iter_mut().enumerate().for_each(|(at, lane)| *lane = source[offset + at * stride]),
    });
}

pub(super) fn concatenate(out: &mut [u32], parts: &[&[u32]], outer: usize) {
    let (mut start, row_length) = (0, out.len() / outer);
    for part in parts {
        let length = part.len() / outer;
        for (row, run) in out.chunks_exact_mut(row_length).zip(part.chunks_exact(length)) {
            row[start..start + length].copy_from_slice(run);
        }
        start += length;
    }
}

/// Folds the upper half of the axis onto the lower until one element is left.
pub(super) fn reduce(
    out: &mut [u32],
    source: &[u32],
    op: Binary,
    Dimension { size, stride }: Dimension,
    scratch: &mut Vec<u32>,
) {
    let lines = if stride == 1 { TURNED_ROWS } else { stride };
    scratch.resize(scratch.len().max(size * lines.min(out.len())), 0);
    for (out, slab) in out.chunks_mut(lines).zip(source.chunks(size * lines)) {
        let (scratch, lines) = (&mut scratch[..slab.len()], out.len());
        if stride == 1 {
            transpose(scratch, lines, slab, size);
        } else {
            scratch.copy_from_slice(slab);
        }
        let mut left = size;
        while left > 1 {
            let (lower, upper) = scratch[..left * lines].split_at_mut(left.div_ceil(2) * lines);
            binary(op, &mut lower[..upper.len()], upper);
            left = left.div_ceil(2);
        }
        out.copy_from_slice(&scratch[..lines]);
    }
}

pub(super) fn arg_extreme(out: &mut [u32], source: &[u32], largest: bool, axis: Dimension) {
    for (at, lane) in out.iter_mut().enumerate() {
        let first = at / axis.stride * axis.size * axis.stride + at % axis.stride;
        let value = |index: usize| f32::from_bits(source[first + index * axis.stride]);
        let better = |best: usize, index: usize| {
            let (old, new) = (value(best), value(index));
            let wins = if largest { new > old } else { new < old };
            if wins || (new.is_nan() && !old.is_nan()) { index } else { best }
        };
        *lane = (1..axis.size).fold(0, better) as u32;
    }
}

fn coordinate(lane: usize, axis: Dimension) -> usize {
    lane / axis.stride % axis.size
}

pub(super) fn rotate(
    out: &mut [u32],
    source: &[u32],
    amount: i32,
    axis: Dimension,
    skew: Option<(i32, Dimension)>,
) {
    for (at, lane) in out.iter_mut().enumerate() {
        let extra = skew.map_or(0, |(step, along)| i64::from(step) * coordinate(at, along) as i64);
        let to = coordinate(at, axis);
        let from = (to as i64 - i64::from(amount) - extra).rem_euclid(axis.size as i64) as usize;
        *lane = source[at - to * axis.stride + from * axis.stride];
    }
}

pub(super) fn gather(
    out: &mut [u32],
    source: &[u32],
    indices: &[u32],
    axis: Dimension,
    picks: usize,
) {
    for (at, (lane, &index)) in out.iter_mut().zip(indices).enumerate() {
        let picked = (index as i32).rem_euclid(axis.size as i32) as usize;
        let slab = at / (picks * axis.stride);
        *lane = source[(slab * axis.size + picked) * axis.stride + at % axis.stride];
    }
}

pub(super) fn pack_rows(out: &mut [u32], source: &[u32], parts: usize, bits: u32, columns: usize) {
    out.fill(0);
    for (row, narrow) in source.chunks_exact(columns).enumerate() {
        let shift = (row % parts) as u32 * bits;
        for (wide, part) in out[row / parts * columns..].iter_mut().zip(narrow) {
            *wide |= (part & low_mask(bits) as u32) << shift;
        }
    }
}

pub(super) fn unpack_rows(
    out: &mut [u32],
    source: &[u32],
    parts: usize,
    bits: u32,
    columns: usize,
) {
    for (row, narrow) in out.chunks_exact_mut(columns).enumerate() {
        let shift = (row % parts) as u32 * bits;
        for (part, wide) in narrow.iter_mut().zip(&source[row / parts * columns..]) {
            *part = wide >> shift;
        }
    }
}
