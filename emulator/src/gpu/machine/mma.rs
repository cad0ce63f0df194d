//! Where the operands of an MMA lie, once its descriptors have been read.

use std::ops::Range;

use tilesim_isa::gpu::SharedId;
use tilesim_isa::gpu::descriptor::MatrixDescriptor;
use tilesim_isa::gpu::tcgen05::{
    Band, InstructionDescriptor, TmemAddress, metadata_halves, scale_cell,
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

impl TensorMma {
    /// The columns of D that a band updates.
    pub fn columns_of(&self, band: &Band) -> Range<u32> {
        let first = self.d.column + self.columns * u32::from(band.beside_first_half);
        first..first + self.columns
    }

    pub fn is_enabled(&self, block: usize, lane: u32) -> bool {
        self.disabled_lanes[block % 2] >> lane & 1 == 0
    }

    /// The scales of the rows of A (side 0) or the columns of B (side 1) that the quarter of a band
    /// from `row` on uses. There are none if the kind has none.
    pub fn scale_fields(&self, band: &Band, row: u32, side: usize) -> Vec<Field> {
        let (Some(addresses), Some(scaling)) = (self.scales, self.shape.scaling) else {
            return Vec::new();
        };
        let (first, count) = match side {
            0 => (band.first_row + row, QUARTER),
            _ => (self.columns * u32::from(band.beside_first_half), self.columns),
        };
        let byte = self.shape.first_scale[side] as usize;
        let field = |at: TmemAddress| Field {
            lane: (band.lane + row) / QUARTER * QUARTER + at.lane,
            column: addresses[side].column + at.column,
            bytes: byte..byte + scaling.scale_count(),
        };
        (first..first + count).map(scale_cell).map(field).collect()
    }

    /// The columns that hold the sparsity metadata, if there is any.
    pub fn metadata_columns(&self) -> Option<Range<u32>> {
        let first = self.metadata?.column + self.shape.selector;
        Some(first..first + if self.shape.arithmetic.a.bytes() > 1 { 1 } else { 2 })
    }

    /// A row's sparsity metadata, 16 bits at a time and the lowest first.
    pub fn metadata_fields(&self, row: u32) -> impl DoubleEndedIterator<Item = Field> + use<> {
        let columns = self.metadata_columns().unwrap_or_default();
        (0..2 * columns.len() as u32).map(move |half| {
            let (at, shift) = metadata_halves(columns.len() == 1, row, half);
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
