//! `tcgen05.mma`. In a block pair, each block has half the rows of A and D and half the columns of
//! B, at the same addresses.

use tilesim_isa::gpu::descriptor::MatrixDescriptor;
use tilesim_isa::gpu::tcgen05::{
    Band, InstructionDescriptor, Lhs, Mma, TmemAddress, accumulator_bands,
};
use tilesim_isa::gpu::wgmma::Descriptor;
use tilesim_isa::mma::{DEPTH_BYTES, Element};

use crate::gpu::illegal;
use crate::gpu::memory::TMEM_STRIDE;
use crate::gpu::operand::Source;
use crate::gpu::step::{Context, Step};
use crate::tensor_core::{Side, multiply_accumulate};
use crate::{AccessKind, Fault, Proxy};

/// The columns of tensor memory that hold one instruction's depth of A.
const LHS_COLUMNS: u32 = DEPTH_BYTES as u32 / 4;

impl Step<'_, '_> {
    pub(super) fn tcgen05_mma(&mut self, mma: &Mma, lane: usize) -> Result<(), Fault> {
        let shape = InstructionDescriptor::decode(
            self.word(mma.instruction_descriptor, lane),
            mma.kind,
            mma.paired,
        )?;
        let d = TmemAddress::from(self.word(mma.d, lane));
        check_support(mma, &shape, d)?;
        let blocks = if mma.paired {
            self.peer()? & !1..(self.block | 1) + 1
        } else {
            self.block..self.block + 1
        };
        let (columns, accumulates) =
            (shape.n / blocks.len() as u32, self.word(mma.accumulate, lane) != 0);
        for (half, block) in blocks.clone().enumerate() {
            let (access, source) =
                (self.access(Proxy::Async), self.shared_source(&mma.b, &shape, Side::B, lane)?);
            let Context { memory, units, .. } = &mut **self;
            units.operands.b[half].fetch(
                memory,
                access,
                Side::B,
                &Source { block, count: columns, ..source },
            )?;
        }
        for block in blocks {
            for band in accumulator_bands(shape.m, mma.paired) {
                if !band.beside_first_half {
                    self.fetch_band_of_a(mma, &shape, block, band, lane)?;
                }
                let (first_lane, first_column) =
                    (d.lane + band.lane, d.column + columns * u32::from(band.beside_first_half));
                let access = self.access(Proxy::TensorCore);
                let Context { memory, units, .. } = &mut **self;
                let cells = memory.tmem(
                    access,
                    AccessKind::Write,
                    block,
                    first_lane..first_lane + band.rows,
                    first_column..first_column + columns,
                )?;
                if !accumulates {
                    cells
                        .chunks_mut(TMEM_STRIDE)
                        .take(band.rows as usize)
                        .for_each(|row| row[..columns as usize].fill(0));
                }
                let (a, b) = (&units.operands.a.operand, &units.operands.b[band.b_half].operand);
                multiply_accumulate(shape.arithmetic, a, b, cells, TMEM_STRIDE);
            }
        }
        Ok(())
    }

    /// All of an operand's description but which block's rows or columns are meant.
    fn shared_source(
        &self,
        descriptor: &Descriptor,
        shape: &InstructionDescriptor,
        side: Side,
        lane: usize,
    ) -> Result<Source, Fault> {
        let (index, element) =
            if side == Side::A { (0, shape.arithmetic.a) } else { (1, shape.arithmetic.b) };
        Ok(Source {
            block: self.block,
            descriptor: MatrixDescriptor::of_tcgen05(self.registers.get(descriptor.bits, lane))?,
            origin: descriptor.origin,
            element,
            first: 0,
            count: 0,
            transposed: shape.transpose[index],
            negated: shape.negate[index],
        })
    }

    fn fetch_band_of_a(
        &mut self,
        mma: &Mma,
        shape: &InstructionDescriptor,
        block: usize,
        band: &Band,
        lane: usize,
    ) -> Result<(), Fault> {
        let address = match &mma.a {
            Lhs::Tmem(address) => TmemAddress::from(self.word(*address, lane)),
            Lhs::Shared(descriptor) => {
                let (access, source) = (
                    self.access(Proxy::Async),
                    self.shared_source(descriptor, shape, Side::A, lane)?,
                );
                let Context { memory, units, .. } = &mut **self;
                return units.operands.a.fetch(
                    memory,
                    access,
                    Side::A,
                    &Source { block, first: band.first_row, count: band.rows, ..source },
                );
            }
        };
        if address.lane != TmemAddress::from(self.word(mma.d, lane)).lane {
            return Err(illegal("A and D must start at the same lane of tensor memory"));
        }
        let (access, first_lane) = (self.access(Proxy::TensorCore), address.lane + band.lane);
        let Context { memory, units, .. } = &mut **self;
        let cells = memory.tmem(
            access,
            AccessKind::Read,
            block,
            first_lane..first_lane + band.rows,
            address.column..address.column + LHS_COLUMNS,
        )?;
        let rows = cells.chunks(TMEM_STRIDE).take(band.rows as usize);
        units.staging.clear();
        units.staging.extend(
            rows.flat_map(|row| &row[..LHS_COLUMNS as usize]).flat_map(|word| word.to_le_bytes()),
        );
        units.operands.a.operand.decode(
            Side::A,
            shape.arithmetic.a,
            shape.negate[0],
            units.staging.as_chunks().0,
        );
        Ok(())
    }
}

fn check_support(mma: &Mma, shape: &InstructionDescriptor, d: TmemAddress) -> Result<(), Fault> {
    // Only the layout that uses half the lanes can start at the other half (9.7.16.10.5).
    if d.lane != 0 && (d.lane, shape.m, mma.paired) != (16, 64, false) {
        return Err(illegal(format!(
            "an accumulator with M = {} cannot start at lane {} of tensor memory",
            shape.m, d.lane
        )));
    }
    if shape.transpose[0] && matches!(mma.a, Lhs::Tmem(_)) {
        return Err(illegal("A cannot be transposed when it is in tensor memory"));
    }
    for (element, transposed) in
        [shape.arithmetic.a, shape.arithmetic.b].into_iter().zip(shape.transpose)
    {
        match element {
            Element::Float(format) if format.bits() < 8 => {
                return Err(Fault::unsupported("`tcgen05.mma` on 4-bit and 6-bit operands"));
            }
            Element::Tf32 if transposed => {
                return Err(Fault::unsupported("`tcgen05.mma` on MN-major tf32 operands"));
            }
            _ => {}
        }
    }
    Ok(())
}
