//! Walks D in tiles of a few rows by one panel, small enough to stay in registers.

use std::array::from_fn;
use std::ops::Range;

use fearless_simd::{Level, dispatch, f32x16, i32x16, mask32x16, prelude::*, u32x16};
use tilesim_isa::number::low_mask;

use super::operand::{LANES, Lanes};

/// The rows of the tallest tile.
pub const MAX_ROWS: usize = 4;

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

/// The result for a row, a column and an accumulator.
type Reference<'a> = &'a dyn Fn(usize, usize, u32) -> u32;

pub struct Sweep<'a> {
    pub rows: usize,
    pub columns: usize,
    pub d: &'a mut [u32],
    pub row_stride: usize,
    pub reference: Reference<'a>,
}

impl Sweep<'_> {
    pub fn run(self, level: Level, step: &impl VectorStep) {
        self.in_whole_tiles(|sweep| {
            sweep.run_part(level, step, 0..sweep.rows, 0..sweep.columns.div_ceil(LANES));
        });
    }

    /// Gives `work` a D that reaches to the end of every tile, though `rows` and `columns` need not.
    pub fn in_whole_tiles(mut self, work: impl FnOnce(&mut Sweep)) {
        let Sweep { rows, columns, row_stride, .. } = self;
        if rows.is_multiple_of(MAX_ROWS) && columns.is_multiple_of(LANES) {
            return work(&mut self);
        }
        let stride = columns.next_multiple_of(LANES);
        let mut padded = vec![0; rows.next_multiple_of(MAX_ROWS) * stride];
        for i in 0..rows {
            padded[i * stride..][..columns].copy_from_slice(&self.d[i * row_stride..][..columns]);
        }
        work(&mut Sweep { d: &mut padded, row_stride: stride, ..self });
        for i in 0..rows {
            self.d[i * row_stride..][..columns].copy_from_slice(&padded[i * stride..][..columns]);
        }
    }

    /// Only within [`Sweep::in_whole_tiles`].
    pub fn run_part(
        &mut self,
        level: Level,
        step: &impl VectorStep,
        rows: Range<usize>,
        panels: Range<usize>,
    ) {
        dispatch!(level, simd => self.fill_registers(simd, step, [rows, panels]));
    }

    #[inline(always)]
    fn fill_registers<S: Simd>(
        &mut self,
        simd: S,
        step: &impl VectorStep,
        part: [Range<usize>; 2],
    ) {
        // A row takes one, two or four registers for each of its sums.
        if const { S::f32s::LEN == 16 } {
            self.run_in_tiles::<S, MAX_ROWS>(simd, step, part);
        } else if const { S::f32s::LEN == 8 } {
            self.run_in_tiles::<S, 2>(simd, step, part);
        } else {
            self.run_in_tiles::<S, 1>(simd, step, part);
        }
    }

    #[inline(always)]
    fn run_in_tiles<S: Simd, const ROWS: usize>(
        &mut self,
        simd: S,
        step: &impl VectorStep,
        [rows, panels]: [Range<usize>; 2],
    ) {
        for i in (rows.start / ROWS..rows.end.div_ceil(ROWS)).map(|tile| tile * ROWS) {
            let mut lines = self.d[i * self.row_stride..].chunks_mut(self.row_stride);
            let d: [_; ROWS] =
                from_fn(|_| &mut lines.next().unwrap_or_default().as_chunks_mut().0[..panels.end]);
            for b in panels.clone() {
                let mut rows = [Row::settled(i32x16::splat(simd, 0)); ROWS];
                for r in 0..ROWS {
                    rows[r].bits = u32x16::load_array_ref(simd, &d[r][b]).bitcast();
                }
                step.tile(simd, Tile { a: i / LANES, lane: i % LANES, b }, &mut rows);
                let mut any_declined = mask32x16::splat(simd, false);
                for row in &rows {
                    any_declined |= row.declined;
                }
                if any_declined.any_true() {
                    for r in 0..ROWS {
                        let bits = rows[r].bits.bitcast::<u32x16<S>>().to_array();
                        let inside = if i + r < self.rows { self.columns - b * LANES } else { 0 };
                        let declined =
                            rows[r].declined.to_bitmask() & low_mask(inside.min(LANES) as u32);
                        store_or_redo(
                            self.reference,
                            (i + r, b * LANES),
                            bits,
                            declined,
                            &mut d[r][b],
                        );
                    }
                } else {
                    for r in 0..ROWS {
                        rows[r].bits.bitcast::<u32x16<S>>().store_array(&mut d[r][b]);
                    }
                }
            }
        }
    }
}

#[cold]
#[inline(never)]
fn store_or_redo(
    reference: Reference,
    (i, j): (usize, usize),
    bits: [u32; LANES],
    declined: u64,
    d: &mut [u32; LANES],
) {
    for (lane, c) in d.iter_mut().enumerate() {
        *c = if declined >> lane & 1 == 0 { bits[lane] } else { reference(i, j + lane, *c) };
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
