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

use crate::gpu::access::{Access, Route};
use crate::gpu::illegal;
use crate::gpu::memory::TMEM_STRIDE;
use crate::gpu::operand::Source;
use crate::gpu::probed::multiply_watched;
use crate::gpu::step::{Context, Step};
use crate::tensor_core::Side;
use crate::{AccessKind, Fault};

/// The columns of tensor memory that hold one instruction's depth of A.
const LHS_COLUMNS: u32 = DEPTH_BYTES as u32 / 4;

/// One thread's instruction, with its registers read.
pub(super) struct Issued {
    pub access: Access,
    pub shape: InstructionDescriptor,
    /// The columns of B that each block has.
    pub columns: u32,
    pub metadata: Option<TmemAddress>,
    pub scales: Option<[TmemAddress; 2]>,
    pub d: TmemAddress,
    pub accumulates: bool,
    pub input_shift: u8,
    /// By the lowest bit of the block's rank.
    pub disabled_lanes: [u128; 2],
}

#[derive(Clone, Copy)]
enum PlaceOfA {
    Shared(MatrixDescriptor, Option<SharedId>),
    Tmem(TmemAddress),
}

impl Step<'_, '_> {
    pub(super) fn tcgen05_mma(&mut self, mma: &Mma, lane: usize) -> Result<(), Fault> {
        let Variant { paired, sparse, .. } = mma.variant;
        let shape = InstructionDescriptor::decode(
            self.word(mma.instruction_descriptor, lane),
            mma.variant,
        )?;
        let blocks = self.blocks_of_group(paired)?;
        let address = |reg| TmemAddress::from(self.word(reg, lane));
        let descriptor = |reg| MatrixDescriptor::of_tcgen05(self.registers.get(reg, lane));
        let mut disabled_lanes = [0; 2];
        for (block, words) in blocks.clone().zip(mma.disabled_lanes.chunks(4)) {
            disabled_lanes[block % 2] =
                words.iter().rfold(0, |all, &reg| (all << 32) | u128::from(self.word(reg, lane)));
        }
        let issued = Issued {
            access: self.access(Route::TensorCore { lane: lane as u8 }),
            shape,
            columns: shape.n / blocks.len() as u32,
            metadata: mma.metadata.map(address),
            scales: mma.scales.map(|scales| scales.map(address)),
            d: address(mma.d),
            accumulates: self.word(mma.accumulate, lane) != 0,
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
            let source = issued.source(Side::B, block, b, mma.b.origin, 0..issued.columns);
            let Context { memory, units, .. } = &mut **self;
            units.operands.b[half].gather(
                memory,
                issued.access,
                &Source { doubled: sparse, ..source },
            )?;
            if !sparse {
                units.operands.b[half].decode(Side::B, &source);
            }
        }
        for block in blocks {
            for band in accumulator_bands(shape.m, paired) {
                self.multiply_band(&issued, a, block, band)?;
            }
        }
        Ok(())
    }
}

impl Context<'_> {
    fn multiply_band(
        &mut self,
        issued: &Issued,
        a: PlaceOfA,
        block: usize,
        band: &Band,
    ) -> Result<(), Fault> {
        let is_plain = issued.metadata.is_none() && issued.scales.is_none();
        // Beside the first half of B, a band has the rows that were just fetched.
        if !band.beside_first_half {
            let source = self.gather_a(issued, a, block, band)?;
            if is_plain {
                self.units.operands.a.decode(Side::A, &source);
            }
        }
        if !is_plain {
            return self.multiply_scaled_or_sparse(issued, block, band);
        }
        let operands = &self.units.operands;
        let (a, b) = (&operands.a, &operands.b[band.b_half]);
        let (watches, sides, mut made) =
            (self.memory.stops_at_nan(), [&a.operand, &b.operand], None);
        issued.update(&mut self.memory, block, band, |cells| {
            made = multiply_watched(watches, issued.shape.arithmetic, sides, cells, TMEM_STRIDE);
        })?;
        self.memory.note_overflow(made);
        issued.follow(&mut self.memory, block, band, 0..band.rows, [&a.undefined, &b.undefined]);
        Ok(())
    }

    fn gather_a(
        &mut self,
        issued: &Issued,
        a: PlaceOfA,
        block: usize,
        band: &Band,
    ) -> Result<Source, Fault> {
        let rows = band.first_row..band.first_row + band.rows;
        let fetched = &mut self.units.operands.a;
        match a {
            PlaceOfA::Shared(descriptor, origin) => {
                let source = issued.source(Side::A, block, descriptor, origin, rows);
                fetched.gather(&mut self.memory, issued.access, &source).map(|()| source)
            }
            PlaceOfA::Tmem(TmemAddress { lane, column }) => {
                let lanes = lane + band.lane..lane + band.lane + band.rows;
                let cells = self.memory.tmem(
                    issued.access,
                    AccessKind::Read,
                    block,
                    lanes.clone(),
                    column..column + LHS_COLUMNS,
                )?;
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
                if let Some(definedness) = self.memory.definedness() {
                    let columns = column..column + LHS_COLUMNS;
                    fetched.undefined = definedness.tmem_rows(issued.access, block, lanes, columns);
                }
                Ok(issued.source(Side::A, block, MatrixDescriptor::of_wgmma(0), None, rows))
            }
        }
    }
}

impl Issued {
    fn source(
        &self,
        side: Side,
        block: usize,
        descriptor: MatrixDescriptor,
        origin: Option<SharedId>,
        lines: Range<u32>,
    ) -> Source {
        let (index, element) = if side == Side::A {
            (0, self.shape.arithmetic.a)
        } else {
            (1, self.shape.arithmetic.b)
        };
        Source {
            block,
            descriptor,
            origin,
            element,
            first: lines.start,
            count: lines.end - lines.start,
            transposed: self.shape.transpose[index],
            negated: self.shape.negate[index],
            packed: self.shape.is_packed(),
            doubled: false,
        }
    }
}

fn check_support(
    issued: &Issued,
    a: PlaceOfA,
    b: MatrixDescriptor,
    paired: bool,
) -> Result<(), Fault> {
    let Issued { shape, d, .. } = issued;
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
