//! The marks of tensor memory.

use std::ops::Range;

use tilesim_isa::gpu::LANES;
use tilesim_isa::gpu::tcgen05::{TMEM_COLUMNS, TMEM_LANES, TmemAddress, TmemTransfer};

use super::{Definedness, Lines, Mark, Taint, all_defined};
use crate::gpu::access::Access;
use crate::gpu::step::Step;

type Cell = [Mark; 4];

/// Allocation makes columns unwritten, so both tables are empty in a block that has none.
#[derive(Default)]
pub(super) struct TensorMarks {
    /// For each column, the lanes whose cells have an undefined byte.
    undefined: Vec<u128>,
    /// Column after column. Only the cells in `undefined` mean anything.
    cells: Vec<[Cell; TMEM_LANES as usize]>,
}

fn lane_bits(lanes: &Range<u32>) -> u128 {
    u128::MAX.unbounded_shr(u128::BITS - lanes.len() as u32).unbounded_shl(lanes.start)
}

fn indices(range: &Range<u32>) -> Range<usize> {
    range.start as usize..range.end as usize
}

impl TensorMarks {
    fn is_defined(&self, lanes: &Range<u32>, columns: &Range<u32>) -> bool {
        let undefined = self.undefined[indices(columns)].iter().fold(0, |all, own| all | own);
        undefined & lane_bits(lanes) == 0
    }

    fn define(&mut self, lanes: &Range<u32>, columns: &Range<u32>) {
        let kept = !lane_bits(lanes);
        self.undefined[indices(columns)].iter_mut().for_each(|undefined| *undefined &= kept);
    }

    fn set(&mut self, lane: u32, column: u32, cell: Cell) {
        let undefined = &mut self.undefined[column as usize];
        *undefined = (*undefined & !(1 << lane)) | (u128::from(!all_defined(&cell)) << lane);
        self.cells[column as usize][lane as usize] = cell;
    }
}

/// Every place given to these has passed the bounds check of the access itself.
impl Definedness {
    pub fn allocate_tmem(&mut self, block: usize, columns: Range<u32>) {
        let TensorMarks { undefined, cells } = &mut self.tensor[block];
        let unwritten = [[Mark::UNWRITTEN; 4]; TMEM_LANES as usize];
        undefined.resize(TMEM_COLUMNS as usize, 0);
        undefined[indices(&columns)].fill(u128::MAX);
        cells.resize(cells.len().max(columns.end as usize), unwritten);
        cells[indices(&columns)].fill(unwritten);
    }

    /// For any cell, allocated or not.
    pub fn defined_bytes(&self, block: usize, lane: u32, column: u32) -> [bool; 4] {
        let TensorMarks { undefined, cells } = &self.tensor[block];
        match undefined.get(column as usize).is_some_and(|lanes| lanes >> lane & 1 != 0) {
            true => cells[column as usize][lane as usize].map(Mark::is_defined),
            false => [true; 4],
        }
    }

    fn read_cell(&mut self, by: Access, block: usize, lane: u32, column: u32) -> Cell {
        let marks = &self.tensor[block];
        if marks.undefined[column as usize] >> lane & 1 == 0 {
            return Cell::default();
        }
        marks.cells[column as usize][lane as usize]
            .map(|mark| self.readings.read(mark, by, super::Source::Tensor))
    }

    /// `tcgen05.cp`. `marks` are those of its rows, one after another.
    pub fn copy_to_tmem(&mut self, block: usize, columns: Range<u32>, marks: Option<Vec<Mark>>) {
        let tensor = &mut self.tensor[block];
        tensor.define(&(0..TMEM_LANES), &columns);
        let places = (0..TMEM_LANES).flat_map(|lane| columns.clone().map(move |at| (lane, at)));
        for (&cell, (lane, column)) in marks.unwrap_or_default().as_chunks().0.iter().zip(places) {
            tensor.set(lane, column, cell);
        }
    }

    /// The rows of an A that lies in tensor memory.
    pub fn tmem_rows(
        &mut self,
        by: Access,
        block: usize,
        lanes: Range<u32>,
        columns: Range<u32>,
    ) -> Lines {
        if self.tensor[block].is_defined(&lanes, &columns) {
            return Lines::default();
        }
        self.tmem_fields(
            by,
            block,
            lanes.map(|lane| columns.clone().map(move |at| (lane, at, 0..4))),
        )
    }

    /// Lines that each consist of some fields: a lane, a column and the bytes of that cell.
    pub fn tmem_fields(
        &mut self,
        by: Access,
        block: usize,
        lines: impl Iterator<Item = impl IntoIterator<Item = (u32, u32, Range<usize>)>>,
    ) -> Lines {
        let mut field = |(lane, column, bytes): (u32, u32, Range<usize>)| {
            Mark::of_any(self.read_cell(by, block, lane, column)[bytes].iter().copied())
        };
        Lines::of(lines.map(|fields| Mark::of_any(fields.into_iter().map(&mut field))).collect())
    }

    /// Some rows of a `tcgen05.mma`.
    pub fn multiply_into_tmem(
        &mut self,
        by: Access,
        block: usize,
        [lanes, columns]: [Range<u32>; 2],
        [a, b]: [&Lines; 2],
        accumulates: bool,
    ) {
        if !accumulates {
            self.tensor[block].define(&lanes, &columns);
        }
        if a.is_defined() && b.is_defined() && self.tensor[block].is_defined(&lanes, &columns) {
            return;
        }
        for (line_of_b, column) in columns.enumerate() {
            for (line_of_a, lane) in lanes.clone().enumerate() {
                let old = Mark::of_any(self.read_cell(by, block, lane, column));
                let mark = old.or(a.get(line_of_a)).or(b.get(line_of_b)).computed();
                self.tensor[block].set(lane, column, [mark; 4]);
            }
        }
    }
}

impl Step<'_, '_> {
    /// A `tcgen05.ld` or `tcgen05.st` of the `parts` of the columns of some lanes, from `first` on.
    pub(in crate::gpu) fn follow_tmem_transfer(
        &mut self,
        by: Access,
        stores: bool,
        transfer: &TmemTransfer,
        first: TmemAddress,
        parts: [Range<u32>; 2],
    ) {
        let (block, lanes) = (self.block, first.lane..first.lane + transfer.shape.lanes());
        let (memory, registers) = self.memory_and_registers();
        let (Some(definedness), taints) = (memory.definedness(), &mut registers.taints) else {
            return;
        };
        let tensor = &mut definedness.tensor[block];
        let is_defined = if stores {
            parts.iter().for_each(|columns| tensor.define(&lanes, columns));
            taints.is_empty()
        } else {
            parts.iter().all(|columns| tensor.is_defined(&lanes, columns))
        };
        if is_defined {
            return;
        }
        // A packed register has the low halves of two cells.
        let width = 1 + u32::from(transfer.packed);
        let bytes = 4 / width as usize;
        for (index, &reg) in transfer.registers.iter().enumerate() {
            for thread in 0..LANES {
                let cell = transfer.shape.cell(thread as u32, index as u32, width);
                let (lane, column) = (first.lane + cell.lane, first.column + cell.column);
                let mut word = taints.get(reg, thread).bytes::<4>();
                for (column, part) in (column..).zip(word.chunks_mut(bytes)) {
                    if stores {
                        let mut cell = Cell::default();
                        cell[..bytes].copy_from_slice(part);
                        definedness.tensor[block].set(lane, column, cell);
                    } else {
                        part.copy_from_slice(
                            &definedness.read_cell(by, block, lane, column)[..bytes],
                        );
                    }
                }
                if !stores {
                    taints.set(reg, thread, Taint::of_bytes(&word));
                }
            }
        }
    }
}
