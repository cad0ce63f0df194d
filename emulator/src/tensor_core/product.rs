//! A whole matrix product, taken in steps along K as a tiled kernel takes it.

use rayon::prelude::*;
use tilesim_isa::mma::{Arithmetic, DEPTH_BYTES};

use super::mma_sync::half_of;
use super::{Operand, Side, multiply_accumulate};
use crate::{Interrupt, Stop};

/// The rows and the columns of D that are worked on at a time.
const TILE: usize = 128;

/// Sets `d` to each row of `a` times each row of `b`. A row has `steps` times [`DEPTH_BYTES`].
///
/// # Panics
///
/// If the sizes do not agree or one is zero, or as [`multiply_accumulate`] does.
pub fn product(
    arithmetic: Arithmetic,
    [a, b]: [&[[u8; DEPTH_BYTES]]; 2],
    steps: usize,
    d: &mut [u32],
    interrupt: &Interrupt,
) -> Result<(), Stop> {
    let columns = b.len() / steps;
    assert_eq!(d.len(), a.len() / steps * columns);
    let halves = if arithmetic.is_halved() { &[Some(0), Some(1)][..] } else { &[None] };
    let bands = d.par_chunks_mut(TILE * columns).zip(a.par_chunks(TILE * steps));
    bands.try_for_each(|(d, a)| {
        let ([mut lhs, mut rhs], mut lines) = (<[Operand; 2]>::default(), Vec::new());
        // Rows of D itself may be a large power of two apart, and would then evict each other.
        let mut tile = vec![0; TILE * TILE];
        for (first, b) in (0..).step_by(TILE).zip(b.chunks(TILE * steps)) {
            interrupt.poll()?;
            let width = b.len() / steps;
            tile.fill(0);
            for (step, half) in (0..steps).flat_map(|step| halves.iter().map(move |it| (step, it)))
            {
                let sides =
                    [(&mut lhs, Side::A, arithmetic.a, a), (&mut rhs, Side::B, arithmetic.b, b)];
                for (operand, side, element, rows) in sides {
                    lines.clear();
                    lines.extend(rows.chunks(steps).map(|row| row[step]));
                    if let &Some(half) = half {
                        lines.iter_mut().for_each(|line| *line = half_of(*line, half));
                    }
                    operand.decode(side, element, false, &lines);
                }
                multiply_accumulate(arithmetic, &lhs, &rhs, &mut tile, TILE);
            }
            for (sums, row) in tile.chunks(TILE).zip(d.chunks_mut(columns)) {
                row[first..][..width].copy_from_slice(&sums[..width]);
            }
        }
        Ok(())
    })
}
