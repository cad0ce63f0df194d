//! Tensor memory in a [`Script`] whose blocks have 128 threads: one for each lane.

use std::ops::Range;

use tilesim_isa::gpu::memory::{MemoryOp, Transfer};
use tilesim_isa::gpu::tcgen05::{Tcgen05Op, TmemTransfer, TransferShape};
use tilesim_isa::gpu::{LANES, Op, Reg, Special};

use super::Script;

/// The smallest allocation (9.7.16.1.2), and what one transfer moves here.
const UNIT_COLUMNS: u64 = 32;

pub(super) struct TmemAllocation {
    pub base: Reg,
    pub columns: u64,
    paired: bool,
}

impl Script {
    pub(super) fn tcgen05(&mut self, op: Tcgen05Op) {
        self.emit(Op::Tcgen05(Box::new(op)));
    }

    /// Allocates at least `columns`. The address passes through the word at `shared_offset`.
    pub(super) fn allocate_tmem(
        &mut self,
        columns: u64,
        paired: bool,
        shared_offset: u32,
    ) -> TmemAllocation {
        let columns = columns.next_power_of_two().max(UNIT_COLUMNS);
        let (result, count, dst) =
            (self.shared(shared_offset), self.constant(columns), self.words(1));
        self.in_first_warp(Tcgen05Op::Alloc { result, columns: count, paired, exclusive: false });
        self.synchronize();
        let base = dst[0];
        let transfer = Transfer::weak(4, 4);
        self.emit(Op::Memory(MemoryOp::Load { dst, address: result, transfer }));
        TmemAllocation { base, columns, paired }
    }

    pub(super) fn free_tmem(&mut self, tmem: &TmemAllocation) {
        let columns = self.constant(tmem.columns);
        self.in_first_warp(Tcgen05Op::Dealloc {
            address: tmem.base,
            columns,
            paired: tmem.paired,
            exclusive: false,
        });
    }

    /// The address of a column of the allocation.
    pub(super) fn tmem_address(&mut self, tmem: &TmemAllocation, column: u64) -> Reg {
        let column = self.constant(column);
        self.offset(tmem.base, column, 1)
    }

    /// Each thread stores `registers` into its lane, from column `first` on.
    pub(super) fn store_tmem(&mut self, tmem: &TmemAllocation, first: u64, registers: &[Reg]) {
        self.transfer_tmem(tmem, first, registers, Tcgen05Op::Store);
        self.tcgen05(Tcgen05Op::WaitStores);
        self.synchronize();
    }

    /// Each thread loads these columns of its lane.
    pub(super) fn load_tmem(&mut self, tmem: &TmemAllocation, columns: Range<u64>) -> Box<[Reg]> {
        let registers = self.words((columns.end - columns.start) as usize);
        self.transfer_tmem(tmem, columns.start, &registers, Tcgen05Op::Load);
        self.tcgen05(Tcgen05Op::WaitLoads);
        self.synchronize();
        registers
    }

    fn in_first_warp(&mut self, op: Tcgen05Op) {
        self.where_below(Special::ThreadId(0), LANES as u32, |script| script.tcgen05(op));
    }

    fn transfer_tmem(
        &mut self,
        tmem: &TmemAllocation,
        mut column: u64,
        mut registers: &[Reg],
        op: fn(TmemTransfer) -> Tcgen05Op,
    ) {
        // An instruction moves a power of two of columns.
        while let Some(log) = registers.len().checked_ilog2() {
            let count = UNIT_COLUMNS.min(1 << log);
            let (moved, rest) = registers.split_at(count as usize);
            let (address, shape) = (self.tmem_address(tmem, column), TransferShape::L32x32b);
            self.tcgen05(op(TmemTransfer {
                registers: moved.into(),
                address,
                shape,
                packed: false,
            }));
            (column, registers) = (column + count, rest);
        }
    }
}
