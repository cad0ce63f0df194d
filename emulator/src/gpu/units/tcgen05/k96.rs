//! The packed fp4 MMA with K = 96. Nobody has published how the chip rounds it, so it stands in as
//! a step of 64 elements and then one of 32, each with the arithmetic of K = 64.

use tilesim_isa::gpu::tcgen05::Band;
use tilesim_isa::mma::{DEPTH_BYTES, Scaling};

use super::accumulator;
use super::scaled_sparse::read_scales;
use crate::Fault;
use crate::gpu::events::Observer;
use crate::gpu::machine::{QUARTER, TensorMma};
use crate::gpu::memory::TMEM_STRIDE;
use crate::gpu::units::Port;
use crate::gpu::units::operand::Fetched;
use crate::tensor_core::{Operand, Scaled, Side, multiply_accumulate_scaled};

/// Scales the zeros that fill the second step. It is a number in both formats.
const IDLE_SCALE: u8 = 0x38;

pub fn multiply(
    mma: &TensorMma,
    scaling: Scaling,
    block: usize,
    band: &Band,
    fetched: [&Fetched; 2],
    port: &mut Port<impl Observer>,
) -> Result<(), Fault> {
    let (quarter, depth) = (QUARTER as usize, mma.shape.depth_bytes() as usize);
    let mut scales = Vec::new();
    for row in (0..band.rows).step_by(quarter) {
        let mut read = |side| scales_by_step(mma, scaling, block, band, row, side, port);
        scales.push([read(0)?, read(1)?]);
    }
    let [rows_of_a, columns_of_b] = fetched.map(Fetched::k_major_bytes);
    accumulator::update(mma, port, block, band, |cells, _| {
        let (mut a, mut b) = (Operand::default(), Operand::default());
        for step in 0..2 {
            let lines = |bytes: &[u8]| -> Vec<[u8; DEPTH_BYTES]> {
                let part = |line: &[u8]| {
                    std::array::from_fn(|at| *line.get(step * DEPTH_BYTES + at).unwrap_or(&0))
                };
                bytes.chunks(depth).map(part).collect()
            };
            b.decode_packed(Side::B, mma.shape.negate[1], &lines(&columns_of_b));
            let quarters = rows_of_a.chunks(quarter * depth).zip(&scales);
            for ((rows, [of_a, of_b]), d) in quarters.zip(cells.chunks_mut(quarter * TMEM_STRIDE)) {
                a.decode_packed(Side::A, mma.shape.negate[0], &lines(rows));
                let a = Scaled { operand: &a, scales: &of_a[step] };
                let b = Scaled { operand: &b, scales: &of_b[step] };
                multiply_accumulate_scaled(scaling, a, b, d, TMEM_STRIDE);
            }
        }
    })
}

/// A line's three or six scales may lie in two words.
fn scales_by_step(
    mma: &TensorMma,
    scaling: Scaling,
    block: usize,
    band: &Band,
    row: u32,
    side: usize,
    port: &mut Port<impl Observer>,
) -> Result<[Vec<[u8; 4]>; 2], Fault> {
    let mut read = |word| read_scales(mma, block, &mma.scale_fields(band, row, side, word), port);
    let (first, second) = (read(0)?, read(1)?);
    let (in_first, count) = (4 - mma.shape.first_scale[side] as usize, mma.shape.scale_count());
    let scale = |line: usize, index: usize| match index.checked_sub(in_first) {
        _ if index >= count as usize => IDLE_SCALE,
        None => first[line][index],
        Some(index) => second[line][index],
    };
    Ok([0, scaling.scale_count()].map(|start| {
        (0..first.len()).map(|line| std::array::from_fn(|at| scale(line, start + at))).collect()
    }))
}
