//! The matrix unit.
//!
//! A float result has a fixed order: chains of fused multiply-adds along K, added one after another.
//! Every CPU and every thread count therefore gives the same bits, which no GEMM library promises.

use std::cell::RefCell;
use std::ops::Range;

use fearless_simd::{Level, dispatch, f32x16, prelude::*, u32x16};
use multiversion::multiversion;
use ndarray::{ArrayViewMut2, Axis};
use rayon::prelude::*;
use tilesim_isa::tpu::Matmul;

use super::transpose::transpose;

const LANES: usize = 16;
/// A task has up to this many columns and rows of the result.
const PANEL: usize = 4 * LANES;
const BAND: usize = 256;

/// The products in a chain: the depth of one pass through the smallest matrix unit.
const CHAIN: usize = 128;

/// With fewer multiplications than this, waking another thread costs more than it saves.
const PARALLEL_WORK: usize = 1 << 22;

pub(super) fn multiply(out: &mut [u32], lhs: &[u32], rhs: &[u32], sizes: Matmul) {
    let Matmul { m, k, n, .. } = sizes;
    let operands = lhs.chunks_exact(m * k).zip(rhs.chunks_exact(k * n));
    for (out, (lhs, rhs)) in out.chunks_exact_mut(m * n).zip(operands) {
        if !sizes.integer {
            multiply_floats(Level::new(), out, lhs, rhs, sizes);
        } else if m * k * n >= PARALLEL_WORK {
            let bands = out.par_chunks_mut(PANEL * n).zip(lhs.par_chunks(PANEL * k));
            bands.for_each(|(out, lhs)| multiply_integers(out, lhs, rhs, k, n));
        } else {
            multiply_integers(out, lhs, rhs, k, n);
        }
    }
}

fn multiply_floats(level: Level, out: &mut [u32], lhs: &[u32], rhs: &[u32], sizes: Matmul) {
    thread_local! {
        static PACKED: RefCell<Vec<u32>> = RefCell::default();
    }
    let Matmul { m, k, n, .. } = sizes;
    let mut tasks = Vec::new();
    for (out, lhs) in out.chunks_mut(BAND * n).zip(lhs.chunks(BAND * k)) {
        let out = ArrayViewMut2::from_shape((out.len() / n, n), out).expect("whole rows");
        let panels = out.into_axis_chunks_iter_mut(Axis(1), PANEL).enumerate();
        tasks.extend(panels.map(|(panel, out)| (out, lhs, panel * PANEL)));
    }
    let run = |(mut out, lhs, column): (ArrayViewMut2<u32>, &[u32], usize)| {
        PACKED.with_borrow_mut(|room| {
            let panel = pack(room, rhs, column, out.ncols(), sizes);
            dispatch!(level, simd => fill_registers(simd, &mut out, lhs, panel));
        })
    };
    if m * k * n >= PARALLEL_WORK {
        tasks.into_par_iter().with_max_len(1).for_each(run);
    } else {
        tasks.into_iter().for_each(run);
    }
}

/// Lays out `count` columns for each k, on a cache line. What lies beyond them is left over.
fn pack<'a>(
    room: &'a mut Vec<u32>,
    rhs: &[u32],
    first: usize,
    count: usize,
    Matmul { k, n, rhs_transposed, .. }: Matmul,
) -> &'a [[u32; PANEL]] {
    room.resize(room.len().max(k * PANEL + LANES), 0);
    let start = room.as_ptr().align_offset(size_of::<[u32; LANES]>()).min(LANES);
    let packed = &mut room[start..][..k * PANEL];
    if rhs_transposed {
        transpose(packed, PANEL, &rhs[first * k..][..count * k], k);
    } else {
        for (to, row) in packed.chunks_exact_mut(PANEL).zip(rhs.chunks_exact(n)) {
            to[..count].copy_from_slice(&row[first..][..count]);
        }
    }
    packed.as_chunks().0
}

#[inline(always)]
fn fill_registers<S: Simd>(
    simd: S,
    out: &mut ArrayViewMut2<u32>,
    lhs: &[u32],
    panel: &[[u32; PANEL]],
) {
    if const { S::f32s::LEN == LANES } && out.ncols() > LANES {
        sweep::<S, 4, 4>(simd, out, lhs, panel);
    } else {
        sweep::<S, 6, 1>(simd, out, lhs, panel);
    }
}

/// Computes `out` in tiles of `ROWS` by `VECTORS`, which stay in registers.
#[inline(always)]
fn sweep<S: Simd, const ROWS: usize, const VECTORS: usize>(
    simd: S,
    out: &mut ArrayViewMut2<u32>,
    lhs: &[u32],
    panel: &[[u32; PANEL]],
) {
    let ((rows, columns), depth) = (out.dim(), panel.len());
    for top in (0..rows).step_by(ROWS) {
        // The last tile repeats a row where it has too few.
        let mut factors = [lhs; ROWS];
        for (r, row) in factors.iter_mut().enumerate() {
            *row = &lhs[(top + r).min(rows - 1) * depth..][..depth];
        }
        for left in (0..columns.min(PANEL)).step_by(VECTORS * LANES) {
            let mut results = [[[0; LANES]; VECTORS]; ROWS];
            for start in (0..depth).step_by(CHAIN) {
                let ks = start..depth.min(start + CHAIN);
                let sums = chain::<S, ROWS, VECTORS>(simd, &factors, panel, left, ks);
                for r in 0..ROWS {
                    for v in 0..VECTORS {
                        let before = u32x16::load_array_ref(simd, &results[r][v]);
                        let total = before.bitcast::<f32x16<S>>() + sums[r][v];
                        total.bitcast::<u32x16<S>>().store_array(&mut results[r][v]);
                    }
                }
            }
            let count = (columns - left).min(VECTORS * LANES);
            for (row, results) in (top..rows).zip(&results) {
                let row = out.row_mut(row).into_slice().expect("a dense row");
                row[left..][..count].copy_from_slice(&results.as_flattened()[..count]);
            }
        }
    }
}

#[inline(always)]
fn chain<S: Simd, const ROWS: usize, const VECTORS: usize>(
    simd: S,
    factors: &[&[u32]; ROWS],
    panel: &[[u32; PANEL]],
    left: usize,
    ks: Range<usize>,
) -> [[f32x16<S>; VECTORS]; ROWS] {
    let mut sums = [[f32x16::splat(simd, 0.0); VECTORS]; ROWS];
    for k in ks {
        let line = &panel[k][left..][..VECTORS * LANES];
        for r in 0..ROWS {
            let a = f32x16::splat(simd, f32::from_bits(factors[r][k]));
            for (sum, b) in sums[r].iter_mut().zip(line.as_chunks().0) {
                *sum =
                    a.mul_add_precise(u32x16::load_array_ref(simd, b).bitcast::<f32x16<S>>(), *sum);
            }
        }
    }
    sums
}

#[multiversion(targets("x86_64+avx512f", "x86_64+avx2"))]
fn multiply_integers(out: &mut [u32], lhs: &[u32], rhs: &[u32], k: usize, n: usize) {
    out.fill(0);
    for (sums, factors) in out.chunks_exact_mut(n).zip(lhs.chunks_exact(k)) {
        for (factor, row) in factors.iter().zip(rhs.chunks_exact(n)) {
            for (sum, &other) in sums.iter_mut().zip(row) {
                *sum = sum.wrapping_add(factor.wrapping_mul(other));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_vector_path_and_thread_count_gives_the_bits_of_a_plain_loop() {
        let wave = |count| (0..count).map(|at| (at as f32).sin().to_bits()).collect::<Vec<_>>();
        for (m, k, n, rhs_transposed) in
            [(301, 290, 70, false), (7, 37, 150, true), (5, 3, 1, true)]
        {
            let sizes = Matmul { m, k, n, rhs_transposed, integer: false };
            let (lhs, rhs) = (wave(m * k), wave(k * n));
            let plain = |at: usize| {
                let term = |sum, depth| {
                    let b = if rhs_transposed { at % n * k + depth } else { depth * n + at % n };
                    f32::from_bits(lhs[at / n * k + depth]).mul_add(f32::from_bits(rhs[b]), sum)
                };
                let chain = |start| (start..k.min(start + CHAIN)).fold(0.0, term);
                (0..k).step_by(CHAIN).fold(0f32, |sum, start| sum + chain(start)).to_bits()
            };
            let expected: Vec<_> = (0..m * n).map(plain).collect();
            for (level, threads) in crate::simd_levels().into_iter().zip([3, 1].repeat(4)) {
                let mut out = vec![u32::MAX; m * n];
                let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap();
                pool.install(|| multiply_floats(level, &mut out, &lhs, &rhs, sizes));
                assert!(out == expected, "{sizes:?} with {level:?}");
            }
        }
    }
}
