//! `wgmma`. Each warp of the warpgroup computes its own 16 rows, when it issues the instruction.

use fearless_simd::{Level, dispatch, prelude::*, u32x8, u32x16};
use tilesim_isa::gpu::LANES;
use tilesim_isa::gpu::descriptor::MatrixDescriptor;
use tilesim_isa::gpu::wgmma::{
    Descriptor, Lhs, ROWS_PER_WARP, Wgmma, WgmmaOp, accumulator_position, lhs_position,
};
use tilesim_isa::mma::{Accumulator, DEPTH_BYTES};

use super::cluster::Units;
use super::illegal;
use super::limits::{warpgroup, warps_per_block};
use super::operand::Source;
use super::order::Order;
use super::registers::{Registers, WriteMask};
use super::step::{Context, Flow, Step, Wait};
use crate::Fault;
use crate::gpu::access::Route;
use crate::gpu::probed::multiply_watched;
use crate::tensor_core::Side;

const WARPGROUP_THREADS: u32 = 128;

impl Step<'_, '_> {
    pub(super) fn wgmma(&mut self, op: &WgmmaOp) -> Result<Flow, Fault> {
        if let Some(blocked) = self.await_lanes(u32::MAX) {
            return Ok(blocked);
        }
        match *op {
            WgmmaOp::Mma(ref mma) => self.multiply(mma)?,
            WgmmaOp::Fence => {}
            WgmmaOp::CommitGroup => {
                let actor = self.actor as usize;
                self.units.wgmma_groups[actor] += 1;
                self.tell(Order::commit_wgmma_group);
            }
            WgmmaOp::WaitGroup { newest_pending } => {
                // A group is the whole warpgroup's, so it is not over before every warp has issued it.
                let groups = &self.units.wgmma_groups;
                let awaited = groups[self.actor as usize].saturating_sub(newest_pending.into());
                if warpgroup(self.actor, warps_per_block(&self.program.shape) as u32)
                    .any(|warp| groups[warp as usize] < awaited)
                {
                    return Ok(Flow::Blocked(Wait::Warpgroup));
                }
                self.tell(|order, warp| order.await_wgmma_groups(warp, newest_pending));
            }
        }
        Ok(Flow::Next)
    }

    fn multiply(&mut self, mma: &Wgmma) -> Result<(), Fault> {
        if self.live != u32::MAX
            || self.warp as u32 / 4 >= self.program.shape.threads_per_block() / WARPGROUP_THREADS
        {
            return Err(illegal("`wgmma` needs all 128 threads of a warpgroup"));
        }
        self.fetch_lhs(mma)?;
        let (access, b) = (self.access(Route::Wgmma), self.source(mma, &mma.b, Side::B)?);
        let mut tile = std::mem::take(&mut self.units.accumulator);
        tile.resize(ROWS_PER_WARP * mma.n as usize, 0);
        let accumulates = self.agreed(mma.accumulate, "`scale-d`")? != 0;
        if !accumulates {
            tile.fill(0);
        } else if !mma.chain.from_previous {
            gather_accumulator(self.registers, mma, &mut tile);
        }
        let Context { memory, units: Units { operands, .. }, .. } = &mut **self;
        let watches = memory.stops_at_nan();
        let b = operands.kept_b.fetch(memory, access, &b)?;
        let sides = [&operands.a.operand, &b.operand];
        let made = multiply_watched(watches, mma.arithmetic, sides, &mut tile, mma.n as usize);
        memory.note_overflow(made);
        let undefined = b.undefined.clone();
        self.follow_wgmma(mma, &undefined, accumulates);
        if !mma.chain.to_next {
            scatter_accumulator(self.registers, mma, &tile);
        }
        self.units.accumulator = tile;
        Ok(())
    }

    fn source(&self, mma: &Wgmma, descriptor: &Descriptor, side: Side) -> Result<Source, Fault> {
        let (index, element, first, count) = match side {
            Side::A => {
                (0, mma.arithmetic.a, (self.warp % 4 * ROWS_PER_WARP) as u32, ROWS_PER_WARP as u32)
            }
            Side::B => (1, mma.arithmetic.b, 0, mma.n),
        };
        Ok(Source {
            block: self.block,
            descriptor: MatrixDescriptor::of_wgmma(
                self.agreed(descriptor.bits, "a matrix descriptor")?,
            ),
            origin: descriptor.origin,
            element,
            first,
            count,
            transposed: mma.transpose[index],
            negated: mma.negate[index],
            packed: false,
            doubled: false,
        })
    }

    fn fetch_lhs(&mut self, mma: &Wgmma) -> Result<(), Fault> {
        match &mma.a {
            Lhs::Shared(descriptor) => {
                let (access, source) =
                    (self.access(Route::Wgmma), self.source(mma, descriptor, Side::A)?);
                let Context { memory, units, .. } = &mut **self;
                units.operands.a.fetch(memory, access, Side::A, &source)
            }
            Lhs::Registers(registers) => {
                let mut rows = [[0; DEPTH_BYTES]; ROWS_PER_WARP];
                for (index, &reg) in registers.iter().enumerate() {
                    for (lane, word) in self.registers.words(reg).iter().enumerate() {
                        let (row, position) = lhs_position(lane, index);
                        rows[row].as_chunks_mut().0[position] = word.to_le_bytes();
                    }
                }
                self.units.operands.a.operand.decode(
                    Side::A,
                    mma.arithmetic.a,
                    mma.negate[0],
                    &rows,
                );
                Ok(())
            }
        }
    }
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
