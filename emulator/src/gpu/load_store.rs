//! `ld`, `st`, `atom`, `ldmatrix` and `stmatrix`.

use tilesim_isa::gpu::address::RANK_SHIFT;
use tilesim_isa::gpu::memory::{MemoryOp, Ordering, Transfer};
use tilesim_isa::gpu::{Address, LANES, Reg};

use super::memory::Pointer;
use super::order::Order;
use super::step::{Flow, Step};
use crate::Fault;
use crate::gpu::access::{Access, Route};

/// An 8 x 8 matrix of 16-bit elements: its rows, as bytes.
type Matrix = [[u8; 16]; 8];

impl Step<'_, '_> {
    pub(super) fn load_or_store(&mut self, op: &MemoryOp) -> Result<Flow, Fault> {
        match op {
            MemoryOp::Load { dst, address, transfer } => self.load(dst, address, *transfer)?,
            MemoryOp::Store { src, address, transfer } => self.store(src, address, *transfer)?,
            MemoryOp::Atomic { dst, address, transfer, update, operands } => {
                let (access, size) = (self.ordered_access(*transfer), transfer.bytes.into());
                self.synchronize(address, *transfer, Order::acquire_at);
                for lane in self.lanes() {
                    let (pointer, mut bytes) =
                        (self.aligned_pointer(address, lane, transfer.alignment)?, [0; 8]);
                    self.memory.read(access, pointer, &mut bytes[..size])?;
                    let (old, [b, c]) = (
                        u64::from_le_bytes(bytes),
                        operands.map(|reg| self.registers.get(reg, lane)),
                    );
                    let regs = [*dst, operands[0], operands[1]];
                    let marks =
                        self.follow_atomic(*update, regs, lane, (pointer, size), [old, b, c]);
                    self.memory.write(
                        access,
                        pointer,
                        &update.eval(old, b, c).to_le_bytes()[..size],
                    )?;
                    self.mark(access, pointer, marks.as_deref());
                    self.registers.set(*dst, lane, old);
                }
                self.synchronize(address, *transfer, Order::release_at);
            }
            MemoryOp::LoadMatrix { dst, address, transposed } => {
                return self.load_matrices(dst, address, *transposed);
            }
            MemoryOp::StoreMatrix { src, address, transposed } => {
                return self.store_matrices(src, address, *transposed);
            }
        }
        Ok(Flow::Next)
    }

    fn ordered_access(&self, transfer: Transfer) -> Access {
        Access { atomic: transfer.ordering != Ordering::Weak, ..self.access(Route::Generic) }
    }

    /// Acquires or releases at each lane's address, unless the access is a weak one.
    fn synchronize(
        &mut self,
        address: &Address,
        transfer: Transfer,
        event: fn(&mut Order, u32, u64),
    ) {
        if transfer.ordering != Ordering::Weak {
            // The rank of a block is no part of it, so that a block's own address meets a mapped one.
            let (offsets, lanes) = (
                self.registers.words(address.base).map(|word| word & ((1 << RANK_SHIFT) - 1)),
                self.lanes(),
            );
            self.tell(|order, warp| {
                lanes.for_each(|lane| event(order, warp, offsets[lane].into()));
                order.tick(warp);
            });
        }
    }

    #[inline]
    fn aligned_pointer(
        &self,
        address: &Address,
        lane: usize,
        alignment: u8,
    ) -> Result<Pointer, Fault> {
        self.pointer(address, lane)?.aligned(alignment.into(), "a load or store")
    }

    fn load(&mut self, dst: &[Reg], address: &Address, transfer: Transfer) -> Result<(), Fault> {
        let access = self.ordered_access(transfer);
        self.synchronize(address, transfer, Order::acquire_at);
        let is_local = matches!(self.pointer(address, self.first_lane())?, Pointer::Local { .. });
        let is_shared_by_all = self.registers.is_uniform(address.base) && !is_local;
        for lane in self.lanes() {
            let (pointer, mut bytes) = (
                self.aligned_pointer(address, lane, transfer.alignment)?,
                [0; Transfer::MAX_BYTES],
            );
            self.memory.read(access, pointer, &mut bytes[..transfer.bytes.into()])?;
            let lanes = if is_shared_by_all { self.mask.lanes } else { 1 << lane };
            self.follow_load(dst, lanes, pointer, transfer.bytes);
            let words = dst
                .iter()
                .zip(bytes.as_chunks().0)
                .map(|(&reg, word)| (reg, u32::from_le_bytes(*word).into()));
            if is_shared_by_all {
                words.for_each(|(reg, word)| self.registers.fill(reg, self.mask, word));
                break;
            }
            words.for_each(|(reg, word)| self.registers.set(reg, lane, word));
        }
        Ok(())
    }

    fn store(&mut self, src: &[Reg], address: &Address, transfer: Transfer) -> Result<(), Fault> {
        let access = self.ordered_access(transfer);
        for lane in self.lanes() {
            let (pointer, mut bytes) = (
                self.aligned_pointer(address, lane, transfer.alignment)?,
                [0; Transfer::MAX_BYTES],
            );
            for (word, &reg) in bytes.as_chunks_mut().0.iter_mut().zip(src) {
                *word = self.word(reg, lane).to_le_bytes();
            }
            self.memory.write(access, pointer, &bytes[..transfer.bytes.into()])?;
            self.follow_store(src, lane, pointer, transfer.bytes);
        }
        self.synchronize(address, transfer, Order::release_at);
        Ok(())
    }

    /// Lane `8 * matrix + row` has the address of each row.
    fn row_pointer(&self, address: &Address, matrix: usize, row: usize) -> Result<Pointer, Fault> {
        Ok(self
            .shared_pointer(address, 8 * matrix + row)?
            .aligned(16, "a row of `ldmatrix` or `stmatrix`")?
            .into())
    }

    fn load_matrices(
        &mut self,
        dst: &[Reg],
        address: &Address,
        transposed: bool,
    ) -> Result<Flow, Fault> {
        if let Some(blocked) = self.await_lanes(u32::MAX) {
            return Ok(blocked);
        }
        let access = self.access(Route::Generic);
        for (index, &reg) in dst.iter().enumerate() {
            let mut matrix = Matrix::default();
            for (row, bytes) in matrix.iter_mut().enumerate() {
                let pointer = self.row_pointer(address, index, row)?;
                self.memory.read(access, pointer, bytes)?;
                self.follow_row_load(reg, row, transposed, pointer);
            }
            let matrix = if transposed { transpose(&matrix) } else { matrix };
            let words = matrix.as_flattened().as_chunks().0;
            self.registers.set_words(
                reg,
                self.mask,
                &std::array::from_fn::<_, LANES, _>(|lane| u32::from_le_bytes(words[lane])),
            );
        }
        Ok(Flow::Next)
    }

    fn store_matrices(
        &mut self,
        src: &[Reg],
        address: &Address,
        transposed: bool,
    ) -> Result<Flow, Fault> {
        if let Some(blocked) = self.await_lanes(u32::MAX) {
            return Ok(blocked);
        }
        let access = self.access(Route::Generic);
        for (index, &reg) in src.iter().enumerate() {
            let mut matrix = Matrix::default();
            matrix
                .as_flattened_mut()
                .copy_from_slice(self.registers.words(reg).map(u32::to_le_bytes).as_flattened());
            let matrix = if transposed { transpose(&matrix) } else { matrix };
            for (row, bytes) in matrix.iter().enumerate() {
                let pointer = self.row_pointer(address, index, row)?;
                self.memory.write(access, pointer, bytes)?;
                self.follow_row_store(reg, row, transposed, pointer);
            }
        }
        Ok(Flow::Next)
    }
}

fn transpose(matrix: &Matrix) -> Matrix {
    std::array::from_fn(|row| std::array::from_fn(|byte| matrix[byte / 2][2 * row + byte % 2]))
}
