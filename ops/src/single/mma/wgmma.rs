//! A warpgroup's program for each 64 rows of a `wgmma`.

use crate::config::mma::{MemorySpace, Wgmma};
use ndarray::{Array2, ArrayView2, s};
use tilesim_isa::gpu::wgmma::{
    self, Descriptor, Lhs, ROWS_PER_WARP, WgmmaOp, accumulator_position, lhs_position,
};
use tilesim_isa::gpu::{LANES, Op};
use tilesim_isa::mma::{Accumulator, Unit};
use tilesim_isa::target::Gpu;

use super::stored::{Packing, Stored, swizzle_of};
use super::{MmaInputs, Outcome, arithmetic, matrix, signless, words};
use crate::single::{Script, Tensor};

const THREADS: usize = 128;
const ROWS: usize = 64;

pub(super) fn run(op: &Wgmma, chip: &'static Gpu, inputs: &MmaInputs) -> Outcome<Tensor> {
    let (lhs, rhs) = (matrix(&inputs.lhs), matrix(&inputs.rhs));
    let mut acc =
        inputs.acc.as_ref().map_or_else(|| Array2::zeros((lhs.nrows(), rhs.ncols())), matrix);
    for first in (0..lhs.nrows()).step_by(ROWS) {
        let rows = s![first..first + ROWS, ..];
        let result =
            multiply(op, chip, lhs.slice(rows), rhs.t(), acc.slice(rows), inputs.acc.is_some())?;
        acc.slice_mut(rows).assign(&result);
    }
    Ok(Tensor::from_bits(op.acc_dtype, acc.into_dyn()))
}

/// A cell of the warpgroup's rows, from a cell of a warp's.
fn in_warpgroup(thread: usize, (row, column): (usize, usize)) -> (usize, usize) {
    (thread / LANES * ROWS_PER_WARP + row, column)
}

fn multiply(
    op: &Wgmma,
    chip: &'static Gpu,
    lhs: ArrayView2<u64>,
    columns: ArrayView2<u64>,
    acc: ArrayView2<u64>,
    accumulates: bool,
) -> Outcome<Array2<u64>> {
    let arithmetic = arithmetic(&signless(op), Unit::Wgmma)?;
    let packing = Packing { bits: op.lhs_dtype.bits(), padded: false };
    let mut image = Vec::new();
    let (lhs_swizzle, rhs_swizzle) =
        (swizzle_of(super::stored_lhs_swizzle(op))?, swizzle_of(op.rhs_swizzle)?);
    let b = Stored::append(&mut image, columns, op.rhs_transpose, rhs_swizzle, packing);
    let is_stored = op.lhs_memory_space != MemorySpace::Registers;
    let a =
        is_stored.then(|| Stored::append(&mut image, lhs, !op.lhs_transpose, lhs_swizzle, packing));
    let mut script = Script::new(chip, 1, THREADS as u32, image.len() as u32);
    script.fill_shared(image);

    let (n, per_word) = (columns.nrows(), if arithmetic.d == Accumulator::F16 { 2 } else { 1 });
    let cells = || {
        (0..THREADS).flat_map(|thread| {
            (0..n / 2).map(move |element| {
                in_warpgroup(thread, accumulator_position(thread % LANES, element))
            })
        })
    };
    let acc_packing = Packing { bits: 32 / per_word, padded: false };
    let registers = script.load_words(
        "acc",
        &Vec::from_iter(words(&acc_packing.pack(cells().map(|cell| acc[cell])))),
    );
    script.emit(Op::Wgmma(WgmmaOp::Fence));
    for k in (0..lhs.ncols()).step_by(arithmetic.a.depth()) {
        let lhs = match &a {
            Some(a) => Lhs::Shared(Descriptor {
                bits: script.constant(a.descriptor(0, k).encode()),
                origin: None,
            }),
            None => {
                let step = lhs.slice(s![.., k..k + arithmetic.a.depth()]);
                let rows: Vec<Vec<u32>> = step
                    .rows()
                    .into_iter()
                    .map(|row| words(&packing.pack(row.iter().copied())).collect())
                    .collect();
                let held = (0..THREADS).flat_map(|thread| {
                    (0..4)
                        .map(move |index| in_warpgroup(thread, lhs_position(thread % LANES, index)))
                });
                let loaded = script
                    .load_words("lhs", &Vec::from_iter(held.map(|(row, word)| rows[row][word])));
                Lhs::Registers(std::array::from_fn(|index| loaded[index]))
            }
        };
        let mma = wgmma::Wgmma {
            arithmetic,
            chain: Default::default(),
            variant: Default::default(),
            n: n as u32,
            d: registers.clone(),
            c: registers.clone(),
            a: lhs,
            b: Descriptor { bits: script.constant(b.descriptor(0, k).encode()), origin: None },
            accumulate: script.constant((accumulates || k > 0).into()),
            negate: [false; 2],
            transpose: [is_stored && op.lhs_transpose, !op.rhs_transpose],
        };
        script.emit(Op::Wgmma(WgmmaOp::Mma(Box::new(mma))));
    }
    script.emit(Op::Wgmma(WgmmaOp::CommitGroup));
    script.emit(Op::Wgmma(WgmmaOp::WaitGroup { newest_pending: 0 }));
    script.store_words("result", &registers);

    let bytes = script.run()?.pop().unwrap_or_default();
    let mut result = Array2::zeros(acc.dim());
    for (cell, element) in cells().zip(bytes.chunks(4 / per_word as usize)) {
        result[cell] = element.iter().rfold(0, |bits, &byte| (bits << 8) | u64::from(byte));
    }
    Ok(result)
}
