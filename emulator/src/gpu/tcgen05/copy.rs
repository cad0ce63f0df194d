//! `tcgen05.cp`: rows of shared memory into lanes of tensor memory.

use tilesim_isa::gpu::descriptor::MatrixDescriptor;
use tilesim_isa::gpu::tcgen05::{TMEM_LANES, TmemAddress, TmemCopy};

use crate::gpu::access::Route;
use crate::gpu::memory::{Footprint, SharedPointer, TMEM_STRIDE};
use crate::gpu::operand::spread;
use crate::gpu::step::{Context, Step};
use crate::{AccessKind, Fault};

impl Step<'_, '_> {
    /// Each block of a pair copies from its own shared memory.
    pub(super) fn copy_to_tmem(&mut self, copy: &TmemCopy, lane: usize) -> Result<(), Fault> {
        let descriptor = MatrixDescriptor::of_tcgen05(self.registers.get(copy.source.bits, lane))?;
        descriptor.check_k_major(copy.row_bytes)?;
        let (to, words) = (TmemAddress::from(self.word(copy.address, lane)), copy.row_bytes / 4);
        let access = self.access(Route::TensorCore { lane: lane as u8 });
        let footprint = Footprint::of_lines(TMEM_LANES, copy.row_bytes, |lane, byte| {
            descriptor.k_major(copy.spread.row_of(lane), byte)
        });
        for block in self.blocks_of_group(copy.paired)? {
            let Context { memory, units, .. } = &mut **self;
            footprint.gather(
                memory.read_shared(access, block, copy.source.origin, &footprint)?,
                &mut units.staging,
            );
            if let Some(bits) = copy.narrow_bits {
                for chunk in units.staging.as_chunks_mut().0 {
                    spread(chunk, bits);
                    // In tensor memory, fp4 lies in the middle of its byte (9.7.16.10.4.3).
                    *chunk = chunk.map(|element| element << (6 - bits));
                }
            }
            let cells = memory.tmem(
                access,
                AccessKind::Write,
                block,
                to.lane..to.lane + TMEM_LANES,
                to.column..to.column + words,
            )?;
            for (lane, row) in
                cells.chunks_mut(TMEM_STRIDE).zip(units.staging.chunks(copy.row_bytes as usize))
            {
                lane.iter_mut()
                    .zip(row.as_chunks().0)
                    .for_each(|(cell, bytes)| *cell = u32::from_le_bytes(*bytes));
            }
            if let Some(definedness) = memory.definedness() {
                let offset = footprint.chunks()[0];
                let from = SharedPointer { block, offset, origin: copy.source.origin };
                let mut marks = definedness.load_chunks(access, from, &footprint);
                if let (Some(marks), Some(bits)) = (&mut marks, copy.narrow_bits) {
                    for chunk in marks.as_chunks_mut::<{ Footprint::CHUNK }>().0 {
                        *chunk = std::array::from_fn(|element| chunk[element * bits as usize / 8]);
                    }
                }
                definedness.copy_to_tmem(block, to.column..to.column + words, marks);
            }
        }
        Ok(())
    }
}
