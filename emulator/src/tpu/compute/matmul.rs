//! The matrix unit.

use multiversion::multiversion;
use rayon::prelude::*;
use tilesim_isa::tpu::Matmul;

/// The rows in one task. The split never depends on the thread count, so neither does the result.
const BAND_ROWS: usize = 128;

/// With fewer multiplications than this, waking another thread costs more than it saves.
const PARALLEL_WORK: usize = 1 << 22;

pub(super) fn multiply(out: &mut [u32], lhs: &[u32], rhs: &[u32], sizes: Matmul) {
    let Matmul { m, k, n, .. } = sizes;
    let operands = lhs.chunks_exact(m * k).zip(rhs.chunks_exact(k * n));
    for (out, (lhs, rhs)) in out.chunks_exact_mut(m * n).zip(operands) {
        let band = |(out, lhs): (&mut [u32], &[u32])| match sizes.integer {
            true => multiply_integers(out, lhs, rhs, k, n),
            false => multiply_floats(out, lhs, rhs, sizes),
        };
        if m > BAND_ROWS && m * k * n >= PARALLEL_WORK {
            out.par_chunks_mut(BAND_ROWS * n).zip(lhs.par_chunks(BAND_ROWS * k)).for_each(band);
        } else {
            out.chunks_mut(BAND_ROWS * n).zip(lhs.chunks(BAND_ROWS * k)).for_each(band);
        }
    }
}

#[allow(unsafe_code)]
fn multiply_floats(out: &mut [u32], lhs: &[u32], rhs: &[u32], sizes: Matmul) {
    let Matmul { k, n, rhs_transposed, .. } = sizes;
    let m = out.len() / n;
    assert!(lhs.len() == m * k && rhs.len() == k * n);
    let (rhs_down, rhs_across) = if rhs_transposed { (1, k as isize) } else { (n as isize, 1) };
    let (a, b, c) = (lhs.as_ptr().cast(), rhs.as_ptr().cast(), out.as_mut_ptr().cast());
    // SAFETY: the strides describe dense matrices that fit the slices, as just asserted. `out` is
    // borrowed mutably, so it overlaps neither operand, and any `u32` is a valid, aligned `f32`.
    unsafe {
        matrixmultiply::sgemm(
            m, k, n, 1.0, a, k as isize, 1, b, rhs_down, rhs_across, 0.0, c, n as isize, 1,
        );
    }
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
    fn any_thread_count_gives_the_same_bits_near_the_exact_sum() {
        let (m, k, n) = (300, 290, 70);
        let sizes = Matmul { m, k, n, rhs_transposed: false, integer: false };
        let wave = |count| (0..count).map(|at| (at as f32).sin().to_bits()).collect::<Vec<_>>();
        let (lhs, rhs) = (wave(m * k), wave(k * n));
        let [one, three] = [1, 3].map(|threads| {
            let mut out = vec![u32::MAX; m * n];
            let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap();
            pool.install(|| multiply(&mut out, &lhs, &rhs, sizes));
            out
        });
        assert_eq!(one, three);
        let value = |lane: u32| f64::from(f32::from_bits(lane));
        for (at, &lane) in one.iter().enumerate() {
            let term = |depth| value(lhs[at / n * k + depth]) * value(rhs[depth * n + at % n]);
            assert!((value(lane) - (0..k).map(term).sum::<f64>()).abs() < 1e-4);
        }
    }
}
