//! The marks of tensor memory.

use std::ops::Range;

use tilesim_isa::gpu::LANES;
use tilesim_isa::gpu::tcgen05::{Band, TMEM_COLUMNS, TMEM_LANES, TmemAddress, TmemTransfer};

use super::{Definedness, Lines, Mark, Taint, all_defined};
use crate::gpu::machine::{Access, Field, QUARTER, Route, TensorMma};
use crate::gpu::memory::Footprint;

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
    pub fn bytes(&self) -> usize {
        size_of_val(&self.cells[..])
    }

    /// Makes columns unwritten.
    pub fn forget(&mut self, columns: &Range<u32>) {
        if columns.is_empty() {
            return;
        }
        let unwritten = [[Mark::UNWRITTEN; 4]; TMEM_LANES as usize];
        self.undefined.resize(TMEM_COLUMNS as usize, 0);
        self.undefined[indices(columns)].fill(u128::MAX);
        self.cells.resize(self.cells.len().max(columns.end as usize), unwritten);
        self.cells[indices(columns)].fill(unwritten);
    }

    fn is_defined(&self, lanes: &Range<u32>, columns: &Range<u32>) -> bool {
        let undefined = self.undefined[indices(columns)].iter().fold(0, |all, own| all | own);
        undefined & lane_bits(lanes) == 0
    }

    fn define(&mut self, lanes: &Range<u32>, columns: &Range<u32>) {
        let kept = !lane_bits(lanes);
        self.undefined[indices(columns)].iter_mut().for_each(|undefined| *undefined &= kept);
    }

    /// The last lane of each quarter keeps its marks, and the others take those of the next.
    pub fn shift(&mut self, columns: &Range<u32>) {
        const LAST_LANES: u128 = 0x8000_0000_8000_0000_8000_0000_8000_0000;
        for column in indices(columns) {
            let undefined = &mut self.undefined[column];
            *undefined = (*undefined & LAST_LANES) | (*undefined >> 1 & !LAST_LANES);
            let quarters = self.cells[column].chunks_mut(QUARTER as usize);
            quarters.for_each(|quarter| quarter.copy_within(1.., 0));
        }
    }

    fn set(&mut self, lane: u32, column: u32, cell: Cell) {
        let undefined = &mut self.undefined[column as usize];
        *undefined = (*undefined & !(1 << lane)) | (u128::from(!all_defined(&cell)) << lane);
        self.cells[column as usize][lane as usize] = cell;
    }
}

/// Every place given to these has passed the bounds check of the access itself.
impl Definedness<'_> {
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

    /// `tcgen05.cp`, whose rows are staged one after another.
    pub(super) fn copy_to_tmem(
        &mut self,
        block: usize,
        lanes: &[Range<u32>],
        columns: &Range<u32>,
        narrow_bits: Option<u32>,
    ) {
        let (tensor, mut marks) = (&mut self.tensor[block], self.staged.take().unwrap_or_default());
        if let Some(bits) = narrow_bits {
            for chunk in marks.as_chunks_mut::<{ Footprint::CHUNK }>().0 {
                *chunk = std::array::from_fn(|element| chunk[element * bits as usize / 8]);
            }
        }
        lanes.iter().for_each(|run| tensor.define(run, columns));
        let places = lanes
            .iter()
            .cloned()
            .flatten()
            .flat_map(|lane| columns.clone().map(move |at| (lane, at)));
        for (&cell, (lane, column)) in marks.as_chunks().0.iter().zip(places) {
            tensor.set(lane, column, cell);
        }
    }

    /// The rows of an A that lies in tensor memory.
    pub(super) fn tmem_rows(
        &mut self,
        by: Access,
        block: usize,
        lanes: &Range<u32>,
        columns: &Range<u32>,
    ) -> Lines {
        if self.tensor[block].is_defined(lanes, columns) {
            return Lines::default();
        }
        let row = |lane| columns.clone().map(move |column| Field { lane, column, bytes: 0..4 });
        self.tmem_lines(by, block, lanes.clone().map(row))
    }

    /// Lines that each consist of some fields.
    fn tmem_lines(
        &mut self,
        by: Access,
        block: usize,
        lines: impl Iterator<Item = impl IntoIterator<Item = Field>>,
    ) -> Lines {
        let mut field = |Field { lane, column, bytes }| {
            Mark::of_any(self.read_cell(by, block, lane, column)[bytes].iter().copied())
        };
        Lines::of(lines.map(|fields| Mark::of_any(fields.into_iter().map(&mut field))).collect())
    }

    /// A row of D depends on its metadata and its scales as it does on its row of A.
    pub(super) fn follow_tensor_mma(
        &mut self,
        mma: &TensorMma,
        block: usize,
        band: &Band,
        metadata: &[u64],
    ) {
        let (by, mut a) = (mma.access, self.a.clone());
        let all_of_b = self.b[band.b_part].masked(mma, band.b_part);
        if mma.metadata.is_none() && mma.scales.is_none() {
            return self.multiply_rows(mma, block, band, 0..band.rows, [&a, &all_of_b]);
        }
        let rows = mma.lanes_of(band).take(metadata.len()).map(|lane| mma.metadata_fields(lane));
        a.include(0, &self.tmem_lines(by, block, rows));
        let mut scales_of_b = Vec::new();
        for row in (0..band.rows).step_by(QUARTER as usize) {
            let mut of_b = Lines::default();
            for word in 0..=u32::from(mma.shape.is_k96) {
                let fields =
                    |side| mma.scale_fields(band, row, side, word).into_iter().map(|it| [it]);
                a.include(row as usize, &self.tmem_lines(by, block, fields(0)));
                of_b.include(0, &self.tmem_lines(by, block, fields(1)));
            }
            scales_of_b.push(of_b);
        }
        let step = if metadata.is_empty() { QUARTER } else { 1 };
        for row in (0..band.rows).step_by(step as usize) {
            let mut b = match metadata.get(row as usize) {
                Some(&indices) => all_of_b.picked(&mma.partners(indices)),
                None => all_of_b.clone(),
            };
            b.include(0, &scales_of_b[(row / QUARTER) as usize]);
            self.multiply_rows(mma, block, band, row..row + step, [&a, &b]);
        }
    }

    /// `a` has the lines of the whole band.
    fn multiply_rows(
        &mut self,
        mma: &TensorMma,
        block: usize,
        band: &Band,
        rows: Range<u32>,
        [a, b]: [&Lines; 2],
    ) {
        let first = mma.d.lane + band.lane;
        let step = if mma.disabled_lanes == [0; 2] { rows.len() } else { 1 };
        for row in rows.step_by(step).filter(|row| mma.is_enabled(block, first + row)) {
            let cells = [first + row..first + row + step as u32, mma.columns_of(band)];
            self.multiply_into(mma, block, cells, [&a.part(row as usize, step), b]);
        }
    }

    fn multiply_into(
        &mut self,
        mma: &TensorMma,
        block: usize,
        [lanes, columns]: [Range<u32>; 2],
        [a, b]: [&Lines; 2],
    ) {
        if !mma.accumulates {
            self.tensor[block].define(&lanes, &columns);
        }
        if a.is_defined() && b.is_defined() && self.tensor[block].is_defined(&lanes, &columns) {
            return;
        }
        for (line_of_b, column) in columns.enumerate() {
            for (line_of_a, lane) in lanes.clone().enumerate() {
                let old = Mark::of_any(self.read_cell(mma.access, block, lane, column));
                let mark = old.or(a.get(line_of_a)).or(b.get(line_of_b)).computed();
                self.tensor[block].set(lane, column, [mark; 4]);
            }
        }
    }

    pub(super) fn follow_tmem_transfer(
        &mut self,
        by: Access,
        transfer: &TmemTransfer,
        block: usize,
        first: TmemAddress,
        parts: &[Range<u32>; 2],
    ) {
        let (warp, stores) = (by.actor as usize, by.route == Route::TmemStore);
        let (tensor, lanes) =
            (&mut self.tensor[block], first.lane..first.lane + transfer.shape.lanes());
        let is_defined = if stores {
            parts.iter().for_each(|columns| tensor.define(&lanes, columns));
            self.taints[warp].is_empty()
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
                let mut word = self.taints[warp].get(reg, thread).bytes::<4>();
                for (column, part) in (column..).zip(word.chunks_mut(bytes)) {
                    if stores {
                        let mut cell = Cell::default();
                        cell[..bytes].copy_from_slice(part);
                        self.tensor[block].set(lane, column, cell);
                    } else {
                        part.copy_from_slice(&self.read_cell(by, block, lane, column)[..bytes]);
                    }
                }
                if !stores {
                    self.taints[warp].set(reg, thread, Taint::of_bytes(&word));
                }
            }
        }
    }
}
