//! Where the operands of an MMA lie, once its descriptors have been read.

use std::ops::Range;

use tilesim_isa::gpu::SharedId;
use tilesim_isa::gpu::descriptor::MatrixDescriptor;
use tilesim_isa::gpu::tcgen05::{
    Band, ColumnMask, InstructionDescriptor, TmemAddress, metadata_halves, scale_cell,
};
use tilesim_isa::mma::{DEPTH_BYTES, Element};

use super::Access;

/// The lanes of tensor memory that share one copy of the scales.
pub const QUARTER: u32 = 32;

/// Some rows of A, or columns of B, at one instruction's depth.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Source {
    pub block: usize,
    pub descriptor: MatrixDescriptor,
    pub origin: Option<SharedId>,
    pub element: Element,
    pub first: u32,
    pub count: u32,
    pub transposed: bool,
    pub negated: bool,
    /// Whether fp4 elements go two to a byte.
    pub packed: bool,
    /// Whether it has twice the depth, as the B of a sparse MMA does.
    pub doubled: bool,
    /// Whether it has half as much again: 96 packed elements.
    pub is_k96: bool,
}

impl Source {
    pub fn depth_bytes(&self) -> usize {
        if self.is_k96 { DEPTH_BYTES * 3 / 2 } else { DEPTH_BYTES << u8::from(self.doubled) }
    }
}

/// Some bytes of one cell of tensor memory.
pub struct Field {
    pub lane: u32,
    pub column: u32,
    pub bytes: Range<usize>,
}

/// One thread's `tcgen05.mma`, with its registers read.
pub struct TensorMma {
    pub access: Access,
    pub shape: InstructionDescriptor,
    /// The columns of each part of B.
    pub columns: u32,
    pub column_mask: ColumnMask,
    pub metadata: Option<TmemAddress>,
    pub scales: Option<[TmemAddress; 2]>,
    pub d: TmemAddress,
    pub accumulates: bool,
    pub input_shift: u8,
    /// By the lowest bit of the block's rank.
    pub disabled_lanes: [u128; 2],
}

impl TensorMma {
    /// The columns of D that a band updates.
    pub fn columns_of(&self, band: &Band) -> Range<u32> {
        let first = self.d.column + self.columns * u32::from(band.beside_first_half);
        first..first + self.columns
    }

    /// The lanes of D that a band updates.
    pub fn lanes_of(&self, band: &Band) -> Range<u32> {
        let first = self.d.lane + band.lane;
        first..first + band.rows
    }

    /// How many columns are fetched before the first of a part of B, because a shift has put that
    /// in the middle of a chunk of an MN-major operand.
    pub fn columns_before(&self) -> u32 {
        let per_chunk = 16 / self.shape.arithmetic.b.bytes() as u32;
        if self.shape.transpose[1] { self.column_mask.shift() % per_chunk } else { 0 }
    }

    /// Of the `lines` that have been fetched for a part of B, each `width` long, those that its
    /// columns stand for. A masked column gets default values.
    pub fn masked<T: Copy + Default>(&self, part: usize, lines: &[T], width: usize) -> Vec<T> {
        let start = self.columns_before() as usize * width;
        let mut masked = lines[start..][..self.columns as usize * width].to_vec();
        for (column, line) in (0..).zip(masked.chunks_mut(width)) {
            if self.column_mask.is_zero(part, column) {
                line.fill(T::default());
            }
        }
        masked
    }

    pub fn is_enabled(&self, block: usize, lane: u32) -> bool {
        self.disabled_lanes[block % 2] >> lane & 1 == 0
    }

    /// The scales of the rows of A (side 0) or the columns of B (side 1) that the quarter of a band
    /// from `row` on uses, as far as they lie in their first `word` or their second. Only K = 96
    /// reaches the second, which follows those of each 128 lines (CUTLASS's `tmem_sf_frg`).
    pub fn scale_fields(&self, band: &Band, row: u32, side: usize, word: u32) -> Vec<Field> {
        let start = self.shape.first_scale[side];
        let [start, end] = [start, start + self.shape.scale_count()]
            .map(|byte| byte.saturating_sub(4 * word).min(4) as usize);
        let Some(addresses) = self.scales.filter(|_| start < end) else { return Vec::new() };
        let (first, count, stride) = match side {
            0 => (band.first_row + row, QUARTER, 4),
            _ => {
                let first = self.columns * u32::from(band.beside_first_half);
                (first, self.columns, 4 * self.shape.n.div_ceil(128))
            }
        };
        let field = |at: TmemAddress| Field {
            lane: (band.lane + row) / QUARTER * QUARTER + at.lane,
            column: addresses[side].column + word * stride + at.column,
            bytes: start..end,
        };
        (first..first + count).map(scale_cell).map(field).collect()
    }

    /// The columns that hold the sparsity metadata, if there is any.
    pub fn metadata_columns(&self) -> Option<Range<u32>> {
        let first = self.metadata?.column + self.shape.selector;
        Some(first..first + if self.shape.arithmetic.a.bytes() > 1 { 1 } else { 2 })
    }

    /// The sparsity metadata of the row of D in a lane, 16 bits at a time and the lowest first.
    pub fn metadata_fields(&self, lane: u32) -> impl DoubleEndedIterator<Item = Field> + use<> {
        let columns = self.metadata_columns().unwrap_or_default();
        (0..2 * columns.len() as u32).map(move |half| {
            let (at, shift) = metadata_halves(columns.len() == 1, lane, half);
            let byte = shift as usize / 8;
            Field { lane: at.lane, column: columns.start + at.column, bytes: byte..byte + 2 }
        })
    }

    /// For each byte of a sparse row of A, the byte of a column of B that it is multiplied with: two
    /// of every four units, by the 2-bit indices of its `metadata`.
    pub fn partners(&self, metadata: u64) -> [usize; DEPTH_BYTES] {
        tilesim_isa::gpu::sparsity::partners(self.shape.arithmetic.b.bytes(), metadata)
    }
}
