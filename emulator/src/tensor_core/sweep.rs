//! Walks D in tiles of a few rows by one panel, small enough to stay in registers.

use fearless_simd::{Level, dispatch, f32x16, i32x16, mask32x16, prelude::*, u32x16};

use super::operand::{LANES, Lanes, padded};

/// Where a tile starts: at lane `lane` of A's panel `a`, and at B's panel `b`.
#[derive(Clone, Copy)]
pub struct Tile {
    pub a: usize,
    pub lane: usize,
    pub b: usize,
}

/// One row of a tile's results.
#[derive(Clone, Copy)]
pub struct Row<S: Simd> {
    pub bits: i32x16<S>,
    /// The lanes that the vector path leaves to the reference.
    pub declined: mask32x16<S>,
}

impl<S: Simd> Row<S> {
    #[inline(always)]
    pub fn settled(bits: i32x16<S>) -> Self {
        Row { bits, declined: mask32x16::splat(bits.simd, false) }
    }
}

pub trait VectorStep {
    /// Replaces the accumulators in `rows` with the results.
    fn tile<S: Simd, const ROWS: usize>(&self, simd: S, tile: Tile, rows: &mut [Row<S>; ROWS]);
}

pub struct Sweep<'a> {
    pub rows: usize,
    pub columns: usize,
    pub d: &'a mut [u32],
    pub row_stride: usize,
    /// The result for a row, a column and an accumulator.
    pub reference: &'a dyn Fn(usize, usize, u32) -> u32,
}

impl Sweep<'_> {
    pub fn run(self, level: Level, step: &impl VectorStep) {
        dispatch!(level, simd => self.run_with(simd, step));
    }

    #[inline(always)]
    fn run_with<S: Simd>(self, simd: S, step: &impl VectorStep) {
        // A row takes one, two or four registers for each of its sums.
        match const { S::f32s::LEN } {
            16 => self.run_in_tiles::<S, 4>(simd, step),
            8 => self.run_in_tiles::<S, 2>(simd, step),
            _ => self.run_in_tiles::<S, 1>(simd, step),
        }
    }

    #[inline(always)]
    fn run_in_tiles<S: Simd, const ROWS: usize>(mut self, simd: S, step: &impl VectorStep) {
        for i in (0..self.rows.div_ceil(ROWS)).map(|tile| tile * ROWS) {
            let height = ROWS.min(self.rows - i);
            for b in 0..self.columns.div_ceil(LANES) {
                let j = b * LANES;
                let width = LANES.min(self.columns - j);
                let mut rows = [Row::settled(i32x16::splat(simd, 0)); ROWS];
                for (r, row) in rows.iter_mut().enumerate() {
                    if r < height {
                        let c = &self.d[(i + r) * self.row_stride + j..][..width];
                        row.bits = match c.first_chunk() {
                            Some(whole) => u32x16::load_array_ref(simd, whole).bitcast(),
                            None => u32x16::load_array(simd, padded(c, 0)).bitcast(),
                        };
                    }
                }
                step.tile(simd, Tile { a: i / LANES, lane: i % LANES, b }, &mut rows);
                for (r, row) in rows.iter().enumerate() {
                    if r < height {
                        let bits: u32x16<S> = row.bits.bitcast();
                        if width == LANES && !row.declined.any_true() {
                            bits.store_slice(&mut self.d[(i + r) * self.row_stride + j..][..LANES]);
                        } else {
                            self.store_lanes(i + r, j, bits.to_array(), row.declined.to_bitmask());
                        }
                    }
                }
            }
        }
    }

    #[cold]
    #[inline(never)]
    fn store_lanes(&mut self, i: usize, j: usize, bits: [u32; LANES], declined: u64) {
        let d = &mut self.d[i * self.row_stride..][j..self.columns];
        for (lane, (c, bits)) in d.iter_mut().zip(bits).enumerate() {
            *c = if declined >> lane & 1 == 0 { bits } else { (self.reference)(i, j + lane, *c) };
        }
    }
}

/// The dot products of `ROWS` lines of `a`, from `lane` on, with each line of `b`. For values so
/// short that f32 sums them exactly.
#[inline(always)]
pub fn exact_sums<S: Simd, const ROWS: usize>(
    simd: S,
    a: &[Lanes<f32>],
    lane: usize,
    b: &[Lanes<f32>],
) -> [f32x16<S>; ROWS] {
    // Even and odd k are summed apart to hide the latency of an addition.
    let mut sums = [[f32x16::splat(simd, 0.0); ROWS]; 2];
    for (a, b) in a.as_chunks::<2>().0.iter().zip(b.as_chunks::<2>().0) {
        for parity in 0..2 {
            let b = f32x16::load_array_ref(simd, &b[parity].0);
            for (r, sum) in sums[parity].iter_mut().enumerate() {
                *sum = b.mul_add(a[parity].0[lane + r], *sum);
            }
        }
    }
    let [mut even, odd] = sums;
    for r in 0..ROWS {
        even[r] += odd[r];
    }
    even
}
