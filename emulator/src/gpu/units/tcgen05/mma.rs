//! `tcgen05.mma`. In a block pair, each block has half the rows of A and D and half the columns of
//! B, at the same addresses.

use std::ops::Range;

use tilesim_isa::gpu::SharedId;
use tilesim_isa::gpu::descriptor::MatrixDescriptor;
use tilesim_isa::gpu::tcgen05::{
    Band, InstructionDescriptor, Lhs, Mma, TmemAddress, Variant, accumulator_bands,
};
use tilesim_isa::mma::{DEPTH_BYTES, Element};
use tilesim_isa::number::Float;

use super::{accumulator, blocks_of_group, scaled_sparse};
use crate::gpu::events::{Move, Observer, Slot};
use crate::gpu::machine::{Issue, Route, Source, TensorMma, illegal};
use crate::gpu::memory::TMEM_STRIDE;
use crate::gpu::units::Port;
use crate::gpu::units::operand::{Fetched, Operands, accumulate};
use crate::tensor_core::Side;
use crate::{AccessKind, Fault};

/// The columns of tensor memory that hold one instruction's depth of A.
const LHS_COLUMNS: u32 = DEPTH_BYTES as u32 / 4;

#[derive(Clone, Copy)]
enum PlaceOfA {
    Shared(MatrixDescriptor, Option<SharedId>),
    Tmem(TmemAddress),
}

pub fn execute(
    mma: &Mma,
    lane: usize,
    warp: &Issue,
    port: &mut Port<impl Observer>,
    operands: &mut Operands,
) -> Result<(), Fault> {
    let Variant { paired, sparse, .. } = mma.variant;
    let shape =
        InstructionDescriptor::decode(warp.word(mma.instruction_descriptor, lane), mma.variant)?;
    let blocks = blocks_of_group(port, warp, paired)?;
    let address = |reg| TmemAddress::from(warp.word(reg, lane));
    let descriptor = |reg| MatrixDescriptor::of_tcgen05(warp.registers.get(reg, lane));
    let mut disabled_lanes = [0; 2];
    for (block, words) in blocks.clone().zip(mma.disabled_lanes.chunks(4)) {
        disabled_lanes[block % 2] =
            words.iter().rfold(0, |all, &reg| (all << 32) | u128::from(warp.word(reg, lane)));
    }
    let issued = TensorMma {
        access: warp.access(Route::TensorCore { lane: lane as u8 }),
        shape,
        columns: shape.n / blocks.len() as u32,
        metadata: mma.metadata.map(address),
        scales: mma.scales.map(|scales| scales.map(address)),
        d: address(mma.d),
        accumulates: warp.word(mma.accumulate, lane) != 0,
        input_shift: mma.input_shift,
        disabled_lanes,
    };
    let a = match mma.a {
        Lhs::Shared(a) => PlaceOfA::Shared(descriptor(a.bits)?, a.origin),
        Lhs::Tmem(a) => PlaceOfA::Tmem(address(a)),
    };
    let b = descriptor(mma.b.bits)?;
    check_support(&issued, a, b, paired)?;
    for (half, block) in blocks.clone().enumerate() {
        let source = source_of(&issued, Side::B, block, b, mma.b.origin, 0..issued.columns);
        operands.b[half].gather(
            port,
            issued.access,
            Slot::B(half),
            &Source { doubled: sparse, ..source },
        )?;
        if !sparse {
            operands.b[half].decode(Side::B, &source);
        }
    }
    for block in blocks {
        for band in accumulator_bands(shape.m, paired) {
            multiply_band(&issued, a, block, band, port, operands)?;
        }
    }
    Ok(())
}

fn multiply_band(
    issued: &TensorMma,
    a: PlaceOfA,
    block: usize,
    band: &Band,
    port: &mut Port<impl Observer>,
    operands: &mut Operands,
) -> Result<(), Fault> {
    let is_plain = issued.metadata.is_none() && issued.scales.is_none();
    // Beside the first half of B, a band has the rows that were just fetched.
    if !band.beside_first_half {
        let source = gather_a(issued, a, block, band, port, &mut operands.a)?;
        if is_plain {
            operands.a.decode(Side::A, &source);
        }
    }
    let (a, b) = (&operands.a, &operands.b[band.b_half]);
    let metadata = &scaled_sparse::read_metadata(issued, block, port)?;
    if is_plain {
        let factors = [&a.operand, &b.operand];
        accumulator::update(issued, port, block, band, |cells, observer| {
            accumulate(observer, issued.shape.arithmetic, factors, cells, TMEM_STRIDE);
        })?;
    } else {
        scaled_sparse::multiply(issued, block, band, [a, b], metadata, port)?;
    }
    port.moved(issued.access, Move::TensorMma { mma: issued, block, band, metadata });
    Ok(())
}

fn gather_a(
    issued: &TensorMma,
    a: PlaceOfA,
    block: usize,
    band: &Band,
    port: &mut Port<impl Observer>,
    fetched: &mut Fetched,
) -> Result<Source, Fault> {
    let rows = band.first_row..band.first_row + band.rows;
    match a {
        PlaceOfA::Shared(descriptor, origin) => {
            let source = source_of(issued, Side::A, block, descriptor, origin, rows);
            fetched.gather(port, issued.access, Slot::A, &source).map(|()| source)
        }
        PlaceOfA::Tmem(TmemAddress { lane, column }) => {
            let lanes = lane + band.lane..lane + band.lane + band.rows;
            let columns = column..column + LHS_COLUMNS;
            let (cells, _) =
                port.tmem(issued.access, AccessKind::Read, block, lanes.clone(), columns.clone())?;
            let words = cells
                .chunks(TMEM_STRIDE)
                .take(rows.len())
                .flat_map(|row| &row[..LHS_COLUMNS as usize]);
            // Where fp4 has a byte to itself, it lies in the middle of it (9.7.16.10.4.3).
            let is_centred = issued.shape.arithmetic.a == Element::Float(Float::E2m1)
                && !issued.shape.is_packed();
            fetched.set_lines(
                words
                    .flat_map(|word| word.to_le_bytes())
                    .map(|byte| if is_centred { (byte >> 2) & 0xf } else { byte }),
            );
            port.moved(issued.access, Move::TmemOperand { block, lanes, columns });
            Ok(source_of(issued, Side::A, block, MatrixDescriptor::of_wgmma(0), None, rows))
        }
    }
}

fn source_of(
    issued: &TensorMma,
    side: Side,
    block: usize,
    descriptor: MatrixDescriptor,
    origin: Option<SharedId>,
    lines: Range<u32>,
) -> Source {
    let (index, element) = if side == Side::A {
        (0, issued.shape.arithmetic.a)
    } else {
        (1, issued.shape.arithmetic.b)
    };
    Source {
        block,
        descriptor,
        origin,
        element,
        first: lines.start,
        count: lines.end - lines.start,
        transposed: issued.shape.transpose[index],
        negated: issued.shape.negate[index],
        packed: issued.shape.is_packed(),
        doubled: false,
    }
}

fn check_support(
    issued: &TensorMma,
    a: PlaceOfA,
    b: MatrixDescriptor,
    paired: bool,
) -> Result<(), Fault> {
    let TensorMma { shape, d, .. } = issued;
    // Only the manual's figures have their metadata, and CUTLASS puts a pair's D elsewhere than it.
    if issued.metadata.is_some() && shape.m >> u32::from(paired) == 64 {
        return Err(Fault::unsupported("sparse `tcgen05.mma` with 64 rows to a block"));
    }
    // Only the layout that uses half the lanes can start at the other half (9.7.16.10.5).
    if d.lane != 0 && (d.lane, shape.m) != (16, 64) {
        return Err(illegal(format!(
            "an accumulator with M = {} cannot start at lane {} of tensor memory",
            shape.m, d.lane
        )));
    }
    if issued.metadata.is_some_and(|metadata| metadata.lane != d.lane) {
        return Err(illegal(
            "the sparsity metadata and D must start at the same lane of tensor memory",
        ));
    }
    let check = |descriptor: MatrixDescriptor, transposed: bool, doubled: bool| {
        if transposed {
            descriptor.check_mn_major(shape.arithmetic.a.bytes())
        } else {
            descriptor.check_k_major((DEPTH_BYTES as u32) << u32::from(doubled))
        }
    };
    match a {
        PlaceOfA::Shared(a, _) => check(a, shape.transpose[0], false)?,
        PlaceOfA::Tmem(_) if shape.transpose[0] => {
            return Err(illegal("A cannot be transposed when it is in tensor memory"));
        }
        PlaceOfA::Tmem(a) if a.lane != d.lane => {
            return Err(illegal("A and D must start at the same lane of tensor memory"));
        }
        PlaceOfA::Tmem(_) => {}
    }
    Ok(check(b, shape.transpose[1], issued.metadata.is_some())?)
}
