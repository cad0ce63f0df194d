//! `tcgen05.mma`. In a block pair, each block has half the rows of A and D and half the columns of
//! B, at the same addresses.

use std::hash::BuildHasher;
use std::ops::Range;

use rustc_hash::FxBuildHasher;
use tilesim_isa::gpu::SharedId;
use tilesim_isa::gpu::descriptor::MatrixDescriptor;
use tilesim_isa::gpu::tcgen05::{
    Band, ColumnMask, InstructionDescriptor, Lhs, Mma, TmemAddress, Usage, Variant,
    accumulator_bands, parts_of_b,
};
use tilesim_isa::mma::Element;
use tilesim_isa::number::Float;

use super::{
    accumulator, blocks_of_group, k96, matrix_descriptor, require_k96, scaled_sparse, shift,
};
use crate::gpu::events::{Event, Move, Observer, Slot};
use crate::gpu::machine::{Issue, Route, Source, TensorMma, illegal};
use crate::gpu::memory::{Footprint, TMEM_STRIDE};
use crate::gpu::units::Port;
use crate::gpu::units::operand::{Fetched, Operands, accumulate};
use crate::tensor_core::Side;
use crate::{AccessKind, Fault};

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
    let Variant { paired, sparse, weight_stationary, .. } = mma.variant;
    let shape =
        InstructionDescriptor::decode(warp.word(mma.instruction_descriptor, lane), mma.variant)?;
    let (blocks, bands) =
        (blocks_of_group(port, warp, paired)?, accumulator_bands(shape.m, mma.variant));
    let address = |reg| TmemAddress::from(warp.word(reg, lane));
    let descriptor = |reg| matrix_descriptor(port, warp.registers.get(reg, lane));
    let mut disabled_lanes = [0; 2];
    for (block, words) in blocks.clone().zip(mma.disabled_lanes.chunks(4)) {
        disabled_lanes[block % 2] =
            words.iter().rfold(0, |all, &reg| (all << 32) | u128::from(warp.word(reg, lane)));
    }
    let issued = TensorMma {
        access: warp.access(Route::TensorCore { lane: lane as u8 }),
        shape,
        columns: shape.n / parts_of_b(bands) as u32,
        column_mask: match mma.column_mask {
            Some(mask) => ColumnMask::decode(warp.registers.get(mask, lane), shape.m)?,
            None => ColumnMask::default(),
        },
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
    if shape.is_k96 {
        require_k96(port)?;
    }
    check_support(&issued, mma, a, b)?;
    let (collector, mut lines) = (mma.collector, Vec::new());
    let [collects_a, collects_b] =
        [false, true].map(|of_b| of_b == weight_stationary && collector.usage != Usage::Discard);
    for (part, fetched) in operands.b[..parts_of_b(bands)].iter_mut().enumerate() {
        let (block, first) = match paired {
            true => (blocks.start + part, 0),
            false => (blocks.start, part as u32 * issued.columns),
        };
        let source =
            source_of(&issued, Side::B, block, b, mma.b.origin, fetched_columns(&issued, first));
        let source = Source { doubled: sparse, ..source };
        fetched.gather(port, issued.access, Slot::B(part), &source)?;
        if collects_b {
            let all = hashes(fetched, source.depth_bytes());
            lines.extend(&all[issued.columns_before() as usize..][..issued.columns as usize]);
        }
        if issued.column_mask.changes_b() {
            let masked = issued.masked(part, &fetched.k_major_bytes(), source.depth_bytes());
            fetched.set_lines(masked.into_iter());
        }
        if !sparse && !shape.is_k96 {
            fetched.decode(Side::B, &source);
        }
    }
    for block in blocks.clone() {
        for band in bands {
            multiply_band(&issued, a, block, band, port, operands)?;
            if collects_a {
                lines.extend(hashes(&operands.a, shape.depth_bytes() as usize));
            }
        }
    }
    let (block, of_b) = (blocks.start, weight_stationary);
    port.emit(Event::Collected { mma: &issued, block, of_b, collector, lines: &lines });
    match a {
        PlaceOfA::Tmem(a) if mma.shifts_a => {
            shift::shift_rows(issued.access, blocks, a.column, port)
        }
        _ => Ok(()),
    }
}

/// Those of B that are read for the part from column `first` on. A shifted one may reach into a
/// further chunk at each end.
fn fetched_columns(issued: &TensorMma, first: u32) -> Range<u32> {
    let start = first + issued.column_mask.shift() - issued.columns_before();
    let per_chunk = (Footprint::CHUNK / issued.shape.arithmetic.b.bytes()) as u32;
    start..start + issued.columns + issued.columns_before().next_multiple_of(per_chunk)
}

fn hashes(fetched: &Fetched, line_bytes: usize) -> Vec<u64> {
    fetched.k_major_bytes().chunks(line_bytes).map(|line| FxBuildHasher.hash_one(line)).collect()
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
    let (a, b) = (&operands.a, &operands.b[band.b_part]);
    let metadata = &scaled_sparse::read_metadata(issued, block, band, a, port)?;
    match issued.shape.scaling {
        _ if is_plain => {
            let factors = [&a.operand, &b.operand];
            accumulator::update(issued, port, block, band, |cells, observer| {
                accumulate(observer, issued.shape.arithmetic, factors, cells, TMEM_STRIDE);
            })?
        }
        Some(scaling) if issued.shape.is_k96 => {
            k96::multiply(issued, scaling, block, band, [a, b], port)?
        }
        _ => scaled_sparse::multiply(issued, block, band, [a, b], metadata, port)?,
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
            let columns = column..column + issued.shape.depth_bytes() / 4;
            let (cells, _) =
                port.tmem(issued.access, AccessKind::Read, block, lanes.clone(), columns.clone())?;
            let words =
                cells.chunks(TMEM_STRIDE).take(rows.len()).flat_map(|row| &row[..columns.len()]);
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
        is_k96: issued.shape.is_k96,
    }
}

fn check_support(
    issued: &TensorMma,
    mma: &Mma,
    a: PlaceOfA,
    b: MatrixDescriptor,
) -> Result<(), Fault> {
    let TensorMma { shape, d, .. } = issued;
    let uses_half_the_lanes = accumulator_bands(shape.m, mma.variant)[0].rows == 16;
    if mma.shifts_a && shape.m < 128 {
        return Err(illegal(format!("`.ashift` needs M = 128 or 256, not {}", shape.m)));
    }
    if mma.shifts_a && uses_half_the_lanes {
        return Err(Fault::unsupported("`.ashift` in a sparse MMA with 64 rows to a block"));
    }
    if shape.is_k96 && (mma.variant.paired, shape.m) == (true, 128) {
        return Err(Fault::unsupported("K = 96 with 64 rows to a block"));
    }
    // Only the layouts that use half the lanes can start at the other half (9.7.16.10.5).
    if d.lane != 0 && !(d.lane == 16 && uses_half_the_lanes) {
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
            descriptor.check_k_major(shape.depth_bytes() << u32::from(doubled))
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
