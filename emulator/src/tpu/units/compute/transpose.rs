//! Transposes a matrix of lanes.

use fearless_simd::{Level, dispatch, prelude::*, u32x16};

const BLOCK: usize = 16;

/// Sets `out[column * pitch + row]` from a dense `source` with rows of `columns`.
pub(super) fn transpose(out: &mut [u32], pitch: usize, source: &[u32], columns: usize) {
    let rows = source.len() / columns;
    let (whole_rows, whole_columns) = (rows - rows % BLOCK, columns - columns % BLOCK);
    dispatch!(Level::new(), simd => for row in (0..whole_rows).step_by(BLOCK) {
        for column in (0..whole_columns).step_by(BLOCK) {
            let (from, to) = (row * columns + column, column * pitch + row);
            transpose_block(simd, &mut out[to..], pitch, &source[from..], columns);
        }
    });
    for (row, lanes) in source.chunks_exact(columns).enumerate() {
        let first = if row < whole_rows { whole_columns } else { 0 };
        (first..columns).for_each(|column| out[column * pitch + row] = lanes[column]);
    }
}

#[inline(always)]
fn transpose_block<S: Simd>(
    simd: S,
    out: &mut [u32],
    pitch: usize,
    source: &[u32],
    columns: usize,
) {
    let mut vectors = [u32x16::splat(simd, 0); BLOCK];
    for (row, vector) in vectors.iter_mut().enumerate() {
        *vector = u32x16::from_slice(simd, &source[row * columns..][..BLOCK]);
    }
    // Each round moves the lowest bit of a lane's index to the top.
    for _ in 0..BLOCK.ilog2() {
        let old = vectors;
        for pair in 0..BLOCK / 2 {
            (vectors[pair], vectors[pair + BLOCK / 2]) =
                old[2 * pair].deinterleave(old[2 * pair + 1]);
        }
    }
    for (column, vector) in vectors.into_iter().enumerate() {
        vector.store_slice(&mut out[column * pitch..][..BLOCK]);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn whole_blocks_and_ragged_edges_land_in_place() {
        let (rows, columns, pitch) = (35, 50, 40);
        let source: Vec<u32> = (1..=(rows * columns) as u32).collect();
        let mut out = vec![0; columns * pitch];
        transpose(&mut out, pitch, &source, columns);
        for (at, &lane) in out.iter().enumerate() {
            let (column, row) = (at / pitch, at % pitch);
            assert_eq!(lane, if row < rows { source[row * columns + column] } else { 0 });
        }
    }
}
