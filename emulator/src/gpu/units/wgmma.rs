//! `wgmma`. Each warp of the warpgroup computes its own 16 rows, when it issues the instruction.

use fearless_simd::{Level, dispatch, prelude::*, u32x8, u32x16};
use tilesim_isa::gpu::LANES;
use tilesim_isa::gpu::descriptor::MatrixDescriptor;
use tilesim_isa::gpu::sparsity::partners;
use tilesim_isa::gpu::wgmma::{
    Descriptor, Lhs, ROWS_PER_WARP, Variant, Wgmma, WgmmaOp, accumulator_position, lhs_position,
};
use tilesim_isa::mma::{Accumulator, DEPTH_BYTES};

use super::operand::{Fetched, Operands, accumulate, lines};
use super::{Port, sparse};
use crate::Fault;
use crate::gpu::events::{Event, Move, Observer, Queue, Slot};
use crate::gpu::machine::{
    Flow, Issue, Registers, Route, Source, Wait, WriteMask, illegal, warpgroup, warps_per_block,
};
use crate::tensor_core::{Side, add_bit_count};

const WARPGROUP_THREADS: u32 = 128;

pub struct Warpgroups {
    /// How many groups each warp has committed.
    committed: Vec<u64>,
    /// The latest result, which the next `wgmma` of a chain takes up.
    accumulator: Vec<u32>,
}

impl Warpgroups {
    pub fn new(warps: usize) -> Warpgroups {
        Warpgroups { committed: vec![0; warps], accumulator: Vec::new() }
    }

    pub fn execute(
        &mut self,
        op: &WgmmaOp,
        warp: &mut Issue,
        port: &mut Port<impl Observer>,
        operands: &mut Operands,
    ) -> Result<Flow, Fault> {
        let is_collective = !matches!(op, WgmmaOp::Overwrite(_));
        if let Some(blocked) = warp.await_lanes(u32::MAX).filter(|_| is_collective) {
            return Ok(blocked);
        }
        let (actor, queue) = (warp.actor, Queue::Wgmma);
        match *op {
            WgmmaOp::Mma(ref mma) => multiply(mma, warp, port, operands, &mut self.accumulator)?,
            WgmmaOp::Fence | WgmmaOp::Overwrite(_) => {}
            WgmmaOp::CommitGroup => {
                self.committed[actor as usize] += 1;
                port.emit(Event::GroupCommitted { warp: actor, queue });
            }
            WgmmaOp::WaitGroup { newest_pending } => {
                // A group is the whole warpgroup's, so it cannot end before every warp has issued it.
                let awaited = self.committed[actor as usize].saturating_sub(newest_pending.into());
                if warpgroup(actor, warps_per_block(&port.program.shape) as u32)
                    .any(|other| self.committed[other as usize] < awaited)
                {
                    return Ok(Flow::Blocked(Wait::Warpgroup));
                }
                port.emit(Event::GroupsAwaited { warp: actor, queue, newest_pending });
            }
        }
        Ok(Flow::Next)
    }
}

fn multiply(
    mma: &Wgmma,
    warp: &mut Issue,
    port: &mut Port<impl Observer>,
    operands: &mut Operands,
    tile: &mut Vec<u32>,
) -> Result<(), Fault> {
    if warp.live != u32::MAX
        || warp.index as u32 / 4 >= port.program.shape.threads_per_block() / WARPGROUP_THREADS
    {
        return Err(illegal("`wgmma` needs all 128 threads of a warpgroup"));
    }
    fetch_lhs(mma, warp, port, &mut operands.a)?;
    let (by, b) = (warp.access(Route::Wgmma), source(mma, &mma.b, Side::B, warp)?);
    tile.resize(ROWS_PER_WARP * mma.n as usize, 0);
    let accumulates = warp.agreed(mma.accumulate, "`scale-d`")? != 0;
    if !accumulates {
        tile.fill(0);
    } else if !mma.chain.from_previous {
        gather_accumulator(warp.registers, mma, tile);
    }
    let Operands { a, b: [picked, ..], kept_b, .. } = operands;
    let (b, n, mut indices) = (kept_b.fetch(port, by, &b)?, mma.n as usize, None);
    match mma.variant {
        Variant::Dense => {
            accumulate(port.observer, mma.arithmetic, [&a.operand, &b.operand], tile, n)
        }
        Variant::Bits => {
            let (rows, columns) = (a.k_major_bytes(), b.k_major_bytes());
            for (row, cells) in rows.as_chunks().0.iter().zip(tile.chunks_mut(n)) {
                for (column, cell) in columns.as_chunks().0.iter().zip(cells) {
                    *cell = add_bit_count(false, row, column, *cell);
                }
            }
        }
        Variant::Sparse(sparsity) => {
            let (rows, columns) = (a.k_major_bytes(), b.k_major_bytes());
            let (rows, columns) = (rows.as_chunks().0, columns.chunks(2 * DEPTH_BYTES));
            let all = indices.insert(sparse::read_indices(sparsity, rows, warp, &*port.observer)?);
            for ((&row, &indices), cells) in rows.iter().zip(&*all).zip(tile.chunks_mut(n)) {
                let places = partners(sparsity.element_bytes, indices);
                let lines: Vec<_> = columns.clone().map(|it| places.map(|at| it[at])).collect();
                a.operand.decode(Side::A, mma.arithmetic.a, mma.negate[0], &[row]);
                picked.operand.decode(Side::B, mma.arithmetic.b, mma.negate[1], &lines);
                accumulate(port.observer, mma.arithmetic, [&a.operand, &picked.operand], cells, n);
            }
        }
    }
    port.moved(by, Move::Wgmma { mma, accumulates, indices: indices.as_ref() });
    if !mma.chain.to_next {
        scatter_accumulator(warp.registers, mma, tile);
    }
    Ok(())
}

fn source(mma: &Wgmma, descriptor: &Descriptor, side: Side, warp: &Issue) -> Result<Source, Fault> {
    let (index, element, first, count) = match side {
        Side::A => {
            (0, mma.arithmetic.a, (warp.index % 4 * ROWS_PER_WARP) as u32, ROWS_PER_WARP as u32)
        }
        Side::B => (1, mma.arithmetic.b, 0, mma.n),
    };
    let Descriptor { bits, origin } = *descriptor;
    let descriptor = MatrixDescriptor::of_wgmma(warp.agreed(bits, "a matrix descriptor")?);
    let doubled = side == Side::B && matches!(mma.variant, Variant::Sparse(_));
    if doubled && !mma.transpose[index] {
        descriptor.check_k_major(2 * DEPTH_BYTES as u32)?;
    }
    Ok(Source {
        block: warp.block,
        descriptor,
        origin,
        element,
        first,
        count,
        transposed: mma.transpose[index],
        negated: mma.negate[index],
        packed: false,
        doubled,
        is_k96: false,
    })
}

fn fetch_lhs(
    mma: &Wgmma,
    warp: &Issue,
    port: &mut Port<impl Observer>,
    a: &mut Fetched,
) -> Result<(), Fault> {
    match &mma.a {
        Lhs::Shared(descriptor) => {
            let source = source(mma, descriptor, Side::A, warp)?;
            a.gather(port, warp.access(Route::Wgmma), Slot::A, &source)?;
            a.decode(Side::A, &source);
        }
        Lhs::Registers(registers) => {
            let rows: [[u8; DEPTH_BYTES]; ROWS_PER_WARP] =
                lines(warp.registers, registers, lhs_position);
            match mma.variant {
                Variant::Dense => a.operand.decode(Side::A, mma.arithmetic.a, mma.negate[0], &rows),
                _ => a.set_lines(rows.into_iter().flatten()),
            }
        }
    }
    Ok(())
}

/// The columns that a pair of accumulator elements covers, over the four lanes of a row.
const BAND: usize = 8;

/// The bands of `tile`'s eight rows that the elements `2 * pair` and `2 * pair + 1` have.
#[inline(always)]
fn bands(pair: usize, n: usize) -> [usize; LANES / 4] {
    let (row, column) = accumulator_position(0, 2 * pair);
    std::array::from_fn(|quad| ((row + quad) * n + column) / BAND)
}

fn gather_accumulator(registers: &Registers, mma: &Wgmma, tile: &mut [u32]) {
    let (n, tile) = (mma.n as usize, tile.as_chunks_mut::<BAND>().0);
    dispatch!(Level::new(), simd => for pair in 0..n / 4 {
        let bands = bands(pair, n);
        for half in 0..2 {
            let load = |reg| u32x16::from_slice(simd, &registers.words(reg)[16 * half..][..16]);
            let (even, odd) = if mma.arithmetic.d == Accumulator::F16 {
                (load(mma.c[pair]) & 0xffff, load(mma.c[pair]) >> 16)
            } else {
                (load(mma.c[2 * pair]), load(mma.c[2 * pair + 1]))
            };
            let (low, high) = even.interleave(odd);
            let ((first, second), (third, fourth)) = (low.split(), high.split());
            for (quad, cells) in [first, second, third, fourth].into_iter().enumerate() {
                cells.store_array(&mut tile[bands[4 * half + quad]]);
            }
        }
    })
}

fn scatter_accumulator(registers: &mut Registers, mma: &Wgmma, tile: &[u32]) {
    let (n, tile) = (mma.n as usize, tile.as_chunks::<BAND>().0);
    dispatch!(Level::new(), simd => for pair in 0..n / 4 {
        let (bands, mut words) = (bands(pair, n), [[0; LANES]; 2]);
        for half in 0..2 {
            let load = |quad: usize| u32x8::load_array_ref(simd, &tile[bands[4 * half + quad]]);
            let (even, odd) = load(0).combine(load(1)).deinterleave(load(2).combine(load(3)));
            let is_packed = mma.arithmetic.d == Accumulator::F16;
            let first = if is_packed { even | (odd << 16) } else { even };
            first.store_slice(&mut words[0][16 * half..][..16]);
            odd.store_slice(&mut words[1][16 * half..][..16]);
        }
        if mma.arithmetic.d == Accumulator::F16 {
            registers.set_words(mma.d[pair], WriteMask::ALL, &words[0]);
        } else {
            registers.set_words(mma.d[2 * pair], WriteMask::ALL, &words[0]);
            registers.set_words(mma.d[2 * pair + 1], WriteMask::ALL, &words[1]);
        }
    })
}
