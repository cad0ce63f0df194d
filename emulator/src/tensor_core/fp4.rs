//! The vector path for packed fp4: each group's sum is exact in f32, and the rest is done in f64.

use std::array::from_fn;

use fearless_simd::{f32x16, i32x16, prelude::*};
use tilesim_isa::mma::{Alignment, Scaling};

use super::Scaled;
use super::operand::{LANES, Operand};
use super::reference::{ABSENT, FP4_GROUP, Term, floor_log2, truncate};
use super::sweep::{Row, Tile, VectorStep, exact_sums};

const GROUPS: usize = 4;

/// One group of each line of a panel.
#[derive(Clone, Copy, Default)]
struct Group {
    scale: [f64; LANES],
    exponent: [i32; LANES],
    /// A bit for each element that is not zero.
    nonzero: [i32; LANES],
}

pub struct Fp4Step<'a> {
    a: &'a Operand,
    b: &'a Operand,
    a_groups: Vec<[Group; GROUPS]>,
    b_groups: Vec<[Group; GROUPS]>,
    alignment: Alignment,
}

impl<'a> Fp4Step<'a> {
    pub fn new(scaling: Scaling, a: Scaled<'a>, b: Scaled<'a>) -> Self {
        let (a_groups, b_groups) = (groups(scaling, a), groups(scaling, b));
        Fp4Step { a: a.operand, b: b.operand, a_groups, b_groups, alignment: scaling.alignment() }
    }
}

fn groups(scaling: Scaling, Scaled { operand, scales }: Scaled) -> Vec<[Group; GROUPS]> {
    let nonzero = |word: i32| (word | word >> 1 | word >> 2) & 0x1111_1111;
    let panels = operand.words.iter().zip(scales[..operand.count].chunks(LANES));
    panels
        .map(|(words, scales)| {
            from_fn(|index| {
                let mut group = Group::default();
                let (first, second) = (&words[2 * index].0, &words[2 * index + 1].0);
                for (lane, &scales) in scales.iter().enumerate() {
                    let scale = Term::scale(scaling, scales, index);
                    (group.scale[lane], group.exponent[lane]) = (scale.value, scale.exponent);
                    group.nonzero[lane] = nonzero(first[lane]) | nonzero(second[lane]) << 1;
                }
                group
            })
        })
        .collect()
}

impl VectorStep for Fp4Step<'_> {
    #[inline(always)]
    fn tile<S: Simd, const ROWS: usize>(&self, simd: S, tile: Tile, rows: &mut [Row<S>; ROWS]) {
        let mut sums = [[f32x16::splat(simd, 0.0); ROWS]; GROUPS];
        for (index, sums) in sums.iter_mut().enumerate() {
            let a = &self.a.values(tile.a, GROUPS * FP4_GROUP)[index * FP4_GROUP..][..FP4_GROUP];
            let b = &self.b.values(tile.b, GROUPS * FP4_GROUP)[index * FP4_GROUP..][..FP4_GROUP];
            *sums = exact_sums(simd, a, tile.lane, b);
        }
        let (a, b) = (&self.a_groups[tile.a], &self.b_groups[tile.b]);
        for (r, row) in rows.iter_mut().enumerate() {
            let i = tile.lane + r;
            let splat = |value| i32x16::splat(simd, value);
            let magnitude = row.bits & i32::MAX;
            let of_c = magnitude.simd_eq(0).select(splat(ABSENT), (magnitude >> 23).max(1) - 127);
            let mut largest = of_c.max(self.alignment.exponent_floor);
            for (a, b) in a.iter().zip(b) {
                let is_empty = (i32x16::load_array_ref(simd, &b.nonzero) & a.nonzero[i]).simd_eq(0);
                let exponent = i32x16::load_array_ref(simd, &b.exponent) + a.exponent[i];
                largest = is_empty.select(largest, largest.max(exponent));
            }
            let unit = (largest - self.alignment.term_bits).to_array();

            let c = row.bits.bitcast::<f32x16<S>>().to_array();
            let mut result = [0.0; LANES];
            for j in 0..LANES {
                let mut sum = truncate(c[j].into(), unit[j]);
                for group in 0..GROUPS {
                    let scale = a[group].scale[i] * b[group].scale[j];
                    sum += truncate(f64::from(sums[group][r][j]) * scale, unit[j]);
                }
                let last_place = floor_log2(sum).max(-126) - self.alignment.result_bits;
                // Adding zero turns -0 into +0.
                result[j] = truncate(sum, last_place) as f32 + 0.0;
            }
            // A NaN term survives any unit, so a NaN scale's exponent does no harm.
            let result = f32x16::load_array(simd, result);
            *row = Row { bits: result.bitcast(), declined: result.is_nan() };
        }
    }
}
