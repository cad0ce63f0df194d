//! `ld`, `st` and `atom`.

use tilesim_isa::gpu::address::RANK_SHIFT;
use tilesim_isa::gpu::alu::{AluOp, FloatOp};
use tilesim_isa::gpu::memory::{MemoryOp, Ordering, Transfer};
use tilesim_isa::gpu::{Address, Reg};
use tilesim_isa::number::Float;

use super::definedness::Taint;
use super::memory::{Pointer, Scattered, WARP_BYTES};
use super::order::Order;
use super::registers::Lanes;
use super::step::{Flow, Step};
use crate::Fault;
use crate::gpu::access::{Access, Route};

impl Step<'_, '_> {
    pub(super) fn load_or_store(&mut self, op: &MemoryOp) -> Result<Flow, Fault> {
        match op {
            MemoryOp::Load { dst, address, transfer } => self.load(dst, address, *transfer)?,
            MemoryOp::Store { src, address, transfer } => self.store(src, address, *transfer)?,
            MemoryOp::Atomic { dst, address, transfer, update, operands, .. } => {
                let access = self.ordered_access(*transfer);
                self.synchronize(address, *transfer, Order::acquire_at);
                for lane in self.lanes() {
                    let at = self.aligned_pointer(address, lane, transfer.alignment)?;
                    let operands = operands.map(|reg| self.operand(reg, lane));
                    let old =
                        self.update_in_place(access, at, transfer.bytes, *update, operands)?;
                    self.registers.set(*dst, lane, old.0);
                    self.registers.taints.set(*dst, lane, old.1);
                }
                self.synchronize(address, *transfer, Order::release_at);
            }
            MemoryOp::LoadMatrix { dst, address, layout } => {
                return self.load_matrices(dst, address, *layout);
            }
            MemoryOp::StoreMatrix { src, address, layout } => {
                return self.store_matrices(src, address, *layout);
            }
        }
        if let Some((ordering, observes)) = op.synchronization() {
            self.tell(|order, warp| order.synchronize_clusters(warp, ordering, observes));
        }
        Ok(Flow::Next)
    }

    pub(super) fn operand(&self, reg: Reg, lane: usize) -> (u64, Taint) {
        (self.registers.get(reg, lane), self.registers.taints.get(reg, lane))
    }

    /// One lane's read, update and write. Returns what it read.
    pub(super) fn update_in_place(
        &mut self,
        access: Access,
        at: Pointer,
        size: u8,
        update: AluOp,
        [b, c]: [(u64, Taint); 2],
    ) -> Result<(u64, Taint), Fault> {
        let (size, mut bytes) = (usize::from(size), [0; 8]);
        self.memory.read(access, at, &mut bytes[..size])?;
        let old = u64::from_le_bytes(bytes);
        // Only global memory's f32 addition flushes subnormals (9.7.13.5).
        let flushes = update == AluOp::Float(FloatOp::Add, Float::F32)
            && matches!(at, Pointer::Global { .. });
        let flush = |bits: u64| match f32::from_bits(bits as u32) {
            value if flushes && value.is_subnormal() => bits & Float::F32.sign_bit(),
            _ => bits,
        };
        let new = flush(update.eval(flush(old), flush(b.0), c.0));
        let (taint, marks) = self.follow_atomic(update, at, size, [old, b.0, c.0], [b.1, c.1]);
        self.memory.write(access, at, &new.to_le_bytes()[..size])?;
        self.mark(access, at, marks.as_deref());
        Ok((old, taint))
    }

    fn scattered(&self, address: &Address, transfer: Transfer) -> Option<Scattered> {
        if transfer.ordering != Ordering::Weak {
            return None;
        }
        let values = self.registers.wide(address.base);
        self.memory.scattered(self.block, address, &values, self.mask.lanes, transfer)
    }

    /// Where the first lane points, if the lanes are neighbours and so are their plain accesses to
    /// global memory, all within bounds.
    fn coalesced(&self, address: &Address, transfer: Transfer) -> Option<Pointer> {
        let (first, count) = (self.first_lane(), self.mask.lanes.count_ones() as usize);
        let start = self.aligned_pointer(address, first, transfer.alignment).ok()?;
        let size = u64::from(transfer.bytes);
        let is_possible = transfer.ordering == Ordering::Weak
            && transfer.bytes.is_multiple_of(transfer.alignment)
            && (self.mask.lanes >> first).trailing_ones() as usize == count
            && self.memory.bytes_after(start) >= count as u64 * size
            && matches!(start, Pointer::Global { offset: 0.., .. });
        let values = is_possible.then(|| self.registers.wide(address.base))?;
        let pairs = values[first..][..count].windows(2);
        pairs.fold(true, |all, pair| all & (pair[1].wrapping_sub(pair[0]) == size)).then_some(start)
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
        if !is_shared_by_all && let Some(from) = self.coalesced(address, transfer) {
            let (size, mut bytes) = (usize::from(transfer.bytes), [0; WARP_BYTES]);
            let bytes = &mut bytes[..size * self.mask.lanes.count_ones() as usize];
            self.memory.read(access, from, bytes)?;
            let is_defined = self.marks(access, from, bytes.len()).is_none();
            for (lane, bytes) in self.lanes().zip(bytes.chunks_exact(size)) {
                if !is_defined {
                    self.follow_load(dst, 1 << lane, self.pointer(address, lane)?, transfer.bytes);
                }
                self.registers.set_bytes(dst, lane, bytes);
            }
            return Ok(());
        }
        if !is_shared_by_all && let Some(from) = self.scattered(address, transfer) {
            let (mask, (memory, registers)) = (self.mask, self.memory_and_registers());
            let put = |index: usize, words: &Lanes| registers.set_words(dst[index], mask, words);
            if memory.read_scattered(access, &from, put) {
                return Ok(());
            }
        }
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
        let is_defined = !self.registers.taints.has_any(src);
        if is_defined && let Some(to) = self.coalesced(address, transfer) {
            let (size, mut end, mut bytes) = (usize::from(transfer.bytes), 0, [0; WARP_BYTES]);
            for lane in self.lanes() {
                let own = self.registers.bytes(src, lane);
                bytes[end..][..own.len()].copy_from_slice(&own);
                end += size;
            }
            return self.memory.write_lanes(access, to, &bytes[..end], size);
        }
        if is_defined && let Some(to) = self.scattered(address, transfer) {
            let (memory, registers) = self.memory_and_registers();
            memory.write_scattered(access, &to, |lane| registers.bytes(src, lane));
            return Ok(());
        }
        for lane in self.lanes() {
            let pointer = self.aligned_pointer(address, lane, transfer.alignment)?;
            let bytes = self.registers.bytes(src, lane);
            self.memory.write(access, pointer, &bytes[..transfer.bytes.into()])?;
            self.follow_store(src, lane, pointer, transfer.bytes);
        }
        self.synchronize(address, transfer, Order::release_at);
        Ok(())
    }
}
