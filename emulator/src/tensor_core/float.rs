//! The vector path for floats whose products are cut one by one.
//!
//! With E the largest exponent and F the bits that a term keeps, a term counts
//! `trunc(term * 2^(F - E))` units, and the units are summed in an i32. For E in [`EXPONENTS`]
//! this is exact in f32:
//!
//! - A product has at most 22 bits and is below `2^(E + 2)`, so it is inexact only if it is
//!   subnormal. Then it is less than a unit, and counts as zero either way.
//! - A product is less than 2^27 units, so 16 of them fit in an i32.
//! - A non-zero result is a normal f32.

use std::ops::{Range, RangeInclusive};

use fearless_simd::{Level, f32x16, i16x32, i32x16, prelude::*, u32x16};
use tilesim_isa::mma::Alignment;
use tilesim_isa::number::Float;

use super::format::{Format, round_to_f16};
use super::moderate;
use super::operand::{LANES, Lanes, Operand};
use super::reference::ABSENT;
use super::sweep::{MAX_ROWS, Row, Sweep, Tile, VectorStep};

const EXPONENTS: RangeInclusive<i32> = -100..=118;

/// How many products fit in an i32.
const RUN: usize = 16;

/// C is less than 2^26 units, so a run plus C that wraps around lands on this magnitude or above.
pub const MAYBE_WRAPPED: u32 = (1 << 31) - (1 << 26);

/// Runs one step over `sweep`, for an f16 accumulator if `half`.
pub fn run(level: Level, sweep: Sweep, a: &Operand, b: &Operand, alignment: Alignment, half: bool) {
    let run = match (a.depth, half) {
        (8, _) => FloatStep::<8, false>::run,
        (16, false) => FloatStep::<16, false>::run,
        (16, true) => FloatStep::<16, true>::run,
        (_, false) => FloatStep::<32, false>::run,
        (_, true) => FloatStep::<32, true>::run,
    };
    sweep.in_whole_tiles(|sweep| {
        if half || !a.is_moderate || !b.is_moderate {
            let all = [0..sweep.rows, 0..sweep.columns.div_ceil(LANES)];
            return run(level, sweep, [a, b], alignment, all);
        }
        for (row, panel) in moderate::run(level, sweep, [a, b], alignment) {
            run(level, sweep, [a, b], alignment, [row..row + MAX_ROWS, panel..panel + 1]);
        }
    });
}

struct FloatStep<'a, const DEPTH: usize, const HALF: bool> {
    a: &'a Operand,
    b: &'a Operand,
    exponents: [&'a [Lanes<i32>]; 2],
    alignment: Alignment,
}

impl<const DEPTH: usize, const HALF: bool> VectorStep for FloatStep<'_, DEPTH, HALF> {
    #[inline(always)]
    fn tile<S: Simd, const ROWS: usize>(&self, simd: S, tile: Tile, rows: &mut [Row<S>; ROWS]) {
        let (lowest, highest) = EXPONENTS.into_inner();
        let floor = self.alignment.exponent_floor.max(lowest);
        let of_products = self.largest_exponents::<S, ROWS>(simd, tile);
        let mut scales = [i32x16::splat(simd, 0); ROWS];
        let mut sums = [i32x16::splat(simd, 0); ROWS];
        for r in 0..ROWS {
            let (c, of_c) = self.unpack_accumulator(rows[r].bits);
            let largest = of_products[r].max(of_c);
            let all_zero = largest.simd_lt(ABSENT / 2);
            rows[r].declined = largest.simd_gt(highest) | (largest.simd_lt(lowest) & !all_zero);
            scales[r] =
                (i32x16::splat(simd, 127 + self.alignment.term_bits) - largest.max(floor)) << 23;
            sums[r] = (c * scales[r].bitcast::<f32x16<S>>()).to_int();
        }

        if const { DEPTH <= RUN } {
            sums = self.add_units(simd, tile, 0..DEPTH, &scales, sums);
        } else {
            let zeros = [i32x16::splat(simd, 0); ROWS];
            let first = self.add_units(simd, tile, 0..RUN, &scales, zeros);
            let second = self.add_units(simd, tile, RUN..DEPTH, &scales, zeros);
            for r in 0..ROWS {
                (sums[r], scales[r]) =
                    add_without_overflow([sums[r], first[r], second[r]], scales[r]);
            }
        }

        for r in 0..ROWS {
            let magnitude: u32x16<S> = sums[r].abs().bitcast();
            if DEPTH == RUN {
                rows[r].declined |= magnitude.simd_ge(MAYBE_WRAPPED);
            }
            let unit = i32x16::splat(simd, 254 << 23) - scales[r];
            rows[r].bits = self.round(sums[r], magnitude.bitcast(), unit.bitcast());
        }
    }
}

impl<const DEPTH: usize, const HALF: bool> FloatStep<'_, DEPTH, HALF> {
    fn run(
        level: Level,
        sweep: &mut Sweep,
        [a, b]: [&Operand; 2],
        alignment: Alignment,
        [rows, panels]: [Range<usize>; 2],
    ) {
        let exponents = [a, b].map(|side| side.exponents(level));
        sweep.run_part(
            level,
            &FloatStep::<DEPTH, HALF> { a, b, exponents, alignment },
            rows,
            panels,
        );
    }

    /// The largest exponent of a product, found for two k at a time in 16-bit lanes.
    #[inline(always)]
    fn largest_exponents<S: Simd, const ROWS: usize>(
        &self,
        simd: S,
        tile: Tile,
    ) -> [i32x16<S>; ROWS] {
        let mut halves = [i16x32::splat(simd, i16::MIN); ROWS];
        let pairs =
            |side: usize, panel: usize| &self.exponents[side][panel * (DEPTH / 2)..][..DEPTH / 2];
        for (a, b) in pairs(0, tile.a).iter().zip(pairs(1, tile.b)) {
            let b: i16x32<S> = i32x16::load_array_ref(simd, &b.0).bitcast();
            for (r, largest) in halves.iter_mut().enumerate() {
                let a: i16x32<S> = i32x16::splat(simd, a.0[tile.lane + r]).bitcast();
                *largest = largest.max(a + b);
            }
        }
        let mut largest = [i32x16::splat(simd, 0); ROWS];
        for r in 0..ROWS {
            let both: i32x16<S> = halves[r].bitcast();
            largest[r] = both.max(both << 16) >> 16;
        }
        largest
    }

    /// C's value and exponent. An f32 that is subnormal or not finite falls outside [`EXPONENTS`].
    #[inline(always)]
    fn unpack_accumulator<S: Simd>(&self, bits: i32x16<S>) -> (f32x16<S>, i32x16<S>) {
        if HALF {
            return Format::of(Float::F16).unpack(bits);
        }
        let magnitude = bits & i32::MAX;
        let absent = i32x16::splat(bits.simd, ABSENT);
        (bits.bitcast(), magnitude.simd_eq(0).select(absent, (magnitude >> 23) - 127))
    }

    #[inline(always)]
    fn add_units<S: Simd, const ROWS: usize>(
        &self,
        simd: S,
        tile: Tile,
        ks: Range<usize>,
        scales: &[i32x16<S>; ROWS],
        mut sums: [i32x16<S>; ROWS],
    ) -> [i32x16<S>; ROWS] {
        for (a, b) in
            self.a.values(tile.a, DEPTH)[ks.clone()].iter().zip(&self.b.values(tile.b, DEPTH)[ks])
        {
            let b = f32x16::load_array_ref(simd, &b.0);
            for r in 0..ROWS {
                let units = b * a.0[tile.lane + r] * scales[r].bitcast::<f32x16<S>>();
                sums[r] += units.to_int::<i32x16<S>>();
            }
        }
        sums
    }

    /// The bits of D for `sum` units.
    #[inline(always)]
    fn round<S: Simd>(&self, sum: i32x16<S>, magnitude: i32x16<S>, unit: f32x16<S>) -> i32x16<S> {
        let truncated = truncated(magnitude);
        let bits: i32x16<S> = (truncated * unit).bitcast();
        if !HALF {
            return (bits & (-1 << (23 - self.alignment.result_bits))) | (sum & i32::MIN);
        }
        // A sticky last bit makes the second rounding act as if it were the only one.
        let sticky = (magnitude - truncated.to_int::<i32x16<S>>()).min(1);
        let half = round_to_f16((bits | sticky).bitcast());
        half.simd_eq(0).select(half, half | ((sum >> 31) & 0x8000))
    }
}

/// The top 24 bits of `magnitude`.
#[inline(always)]
pub fn truncated<S: Simd>(magnitude: i32x16<S>) -> f32x16<S> {
    // The top bit of `magnitude >> 24` lies on the first bit that an f32 drops. With that one
    // clear, rounding to nearest truncates.
    (magnitude & !(magnitude >> 24)).to_float()
}

/// The sum of `parts` and its scale. A large sum is counted in units four times as big, with a
/// sticky last bit: it has bits to spare, so it rounds as the exact sum does.
#[inline(always)]
fn add_without_overflow<S: Simd>(
    [x, y, z]: [i32x16<S>; 3],
    scale: i32x16<S>,
) -> (i32x16<S>, i32x16<S>) {
    let wrapped = x + y + z;
    let quarters = (x >> 2) + (y >> 2) + (z >> 2);
    let rest = wrapped - (quarters << 2);
    let coarse = (quarters + (rest >> 2)) | (rest & 3).min(1);
    let is_large = quarters.abs().simd_gt(1 << 28);
    (is_large.select(coarse, wrapped), is_large.select(scale - (2 << 23), scale))
}
