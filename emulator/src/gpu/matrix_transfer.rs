//! `ldmatrix` and `stmatrix`.

use tilesim_isa::gpu::memory::MatrixLayout;
use tilesim_isa::gpu::{Address, LANES, Reg};

use super::access::Route;
use super::memory::Pointer;
use super::step::{Flow, Step};
use crate::Fault;

const ROW_BYTES: usize = 16;
const ROWS_PER_REGISTER: usize = 8;

/// Up to four registers of every lane, as bytes.
type Words = [[[u8; 4]; LANES]; 4];

impl Step<'_, '_> {
    fn row_pointer(&self, address: &Address, row: usize) -> Result<Pointer, Fault> {
        let pointer = self.shared_pointer(address, row)?;
        Ok(pointer.aligned(ROW_BYTES as u32, "a row of `ldmatrix` or `stmatrix`")?.into())
    }

    pub(super) fn load_matrices(
        &mut self,
        dst: &[Reg],
        address: &Address,
        layout: MatrixLayout,
    ) -> Result<Flow, Fault> {
        if let Some(blocked) = self.await_lanes(u32::MAX) {
            return Ok(blocked);
        }
        let (access, mut words) = (self.access(Route::Generic), Words::default());
        for row in 0..ROWS_PER_REGISTER * dst.len() {
            let (pointer, mut bytes) = (self.row_pointer(address, row)?, [0; ROW_BYTES]);
            self.memory.read(access, pointer, &mut bytes)?;
            self.follow_row_load(dst, row, layout, pointer);
            for (index, value) in bytes.into_iter().enumerate() {
                let (register, lane, byte) = layout.holder(row, index);
                words[register][lane][byte] = value;
            }
        }
        for (&reg, words) in dst.iter().zip(words) {
            self.registers.set_words(reg, self.mask, &words.map(u32::from_le_bytes));
        }
        Ok(Flow::Next)
    }

    pub(super) fn store_matrices(
        &mut self,
        src: &[Reg],
        address: &Address,
        layout: MatrixLayout,
    ) -> Result<Flow, Fault> {
        if let Some(blocked) = self.await_lanes(u32::MAX) {
            return Ok(blocked);
        }
        let (access, mut words) = (self.access(Route::Generic), Words::default());
        for (&reg, words) in src.iter().zip(&mut words) {
            *words = self.registers.words(reg).map(u32::to_le_bytes);
        }
        for row in 0..ROWS_PER_REGISTER * src.len() {
            let bytes: [u8; ROW_BYTES] = std::array::from_fn(|index| {
                let (register, lane, byte) = layout.holder(row, index);
                words[register][lane][byte]
            });
            let pointer = self.row_pointer(address, row)?;
            self.memory.write(access, pointer, &bytes)?;
            self.follow_row_store(src, row, layout, pointer);
        }
        Ok(Flow::Next)
    }
}
