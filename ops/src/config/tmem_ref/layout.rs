//! Where the elements of a TMEM reference lie, and the rules for declaring one.

use std::fmt;

use super::TmemRefError as E;
use crate::config::nearest::MAX_SIZE;
use crate::config::rule_table::require;
use crate::config::spelling::Tuple;
use tilesim_isa::gpu::tcgen05::{TMEM_COLUMNS, TMEM_LANES};
use tilesim_isa::number::Dtype;

const LANES: u64 = TMEM_LANES as u64;

/// JAX counts each reference in steps of 8 columns, though it places them in steps of 4.
pub(in crate::config) const ALLOCATION_STEP: u64 = 8;

/// A shape, printed as Python prints a tuple.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Sizes<T = [u64; 2]>(pub T);

impl<T: AsRef<[u64]>> fmt::Display for Sizes<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Tuple(self.0.as_ref()).fmt(f)
    }
}

/// The layout that JAX infers for a reference. `Display` gives JAX's `TMEMLayout(...)`.
///
/// With 128 rows, a row is a lane. With 64, the right half of the columns moves to the spare lanes,
/// as in the accumulator of an MMA: 16 lanes further on, or 64 if the reference is collective.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TmemLayout {
    /// Leading dimensions make a batch of matrices, which lie side by side.
    matrices: u64,
    shape: [u64; 2],
    packing: u64,
    collective: bool,
}

/// The place of an element, relative to its reference's first column.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cell {
    /// From 0 to 127.
    pub lane: u64,
    /// Counts 32-bit cells.
    pub column: u64,
    /// Its place among the elements that share the cell, counted from the low bits.
    pub slot: u64,
}

impl TmemLayout {
    /// The layout of `plgpu.TMEM(shape, dtype, packed=packed, collective=collective)`.
    pub fn infer(
        shape: &[u64],
        dtype: Dtype,
        packed: Option<bool>,
        collective: bool,
    ) -> Result<TmemLayout, E> {
        let bits = u64::from(dtype.bits());
        let packs_bits = dtype == Dtype::Bool && packed == Some(true);
        require!(bits.is_power_of_two() && bits <= 32 && !packs_bits, E::ElementWidth { dtype });
        require!(packed.is_some() || bits == 32, E::PackingUnstated);
        let &[ref batch @ .., rows, columns] = shape else {
            return Err(E::Rank { shape: Sizes(shape.to_vec()) });
        };
        let (shape, packing) = ([rows, columns], if packed == Some(true) { 32 / bits } else { 1 });
        let matrices = batch.iter().fold(1, |count: u64, &size| count.saturating_mul(size));
        let total = matrices.saturating_mul(columns);
        require!((1..=MAX_SIZE).contains(&total), E::Size { columns: total });
        require!(packing <= 8, E::Packing { packing });
        require!(columns.is_multiple_of(packing), E::PartialCell { shape: Sizes(shape) });
        require!(rows == LANES || rows == LANES / 2, E::Rows { shape: Sizes(shape), rows });
        if rows < LANES {
            require!(collective || packing <= columns / 2, E::Packing { packing });
            require!(columns.is_multiple_of(16), E::FoldedColumns { columns });
        }
        Ok(TmemLayout { matrices, shape, packing, collective })
    }

    /// Of one matrix.
    pub fn shape(self) -> [u64; 2] {
        self.shape
    }

    /// The elements in one 32-bit cell.
    pub fn packing(self) -> u64 {
        self.packing
    }

    /// The columns of TMEM that hold elements.
    pub fn columns(self) -> u64 {
        self.matrices * self.matrix_columns()
    }

    fn matrix_columns(self) -> u64 {
        self.shape[0] * self.shape[1] / LANES / self.packing
    }

    /// How far on the next reference starts.
    #[doc(hidden)]
    pub fn aligned_columns(self) -> u64 {
        self.columns().next_multiple_of(4)
    }

    /// What the reference adds to the kernel's allocation.
    #[doc(hidden)]
    pub fn allocated_columns(self) -> u64 {
        self.columns().next_multiple_of(ALLOCATION_STEP)
    }

    /// `row` counts on through the matrices of a batch.
    pub fn cell(self, row: u64, column: u64) -> Cell {
        let (first, row) = (row / self.shape[0] * self.matrix_columns(), row % self.shape[0]);
        let half = self.shape[1] / 2;
        let (lane, position) = match (self.is_folded(), self.collective) {
            (false, _) => (row, column),
            (true, false) => (row / 16 * 32 + column / half * 16 + row % 16, column % half),
            (true, true) => (column / half * 64 + row, column % half),
        };
        Cell { lane, column: first + position / self.packing, slot: position % self.packing }
    }

    pub(super) fn is_folded(self) -> bool {
        self.shape[0] < LANES
    }

    /// The smallest part that a slice can take.
    pub(super) fn tile(self) -> [u64; 2] {
        if self.is_folded() { self.shape } else { [LANES, self.packing] }
    }
}

impl fmt::Display for TmemLayout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (packing, half) = (self.packing, self.shape[1] / 2);
        let (inner, warp, lane) = match (self.is_folded(), self.collective) {
            (false, _) => (format!("(32, {packing})"), "-4,", "-2,"),
            (true, false) => (format!("(16, {half}), ({packing},)"), "-5,", "-4, -3"),
            (true, true) => (format!("(32, {half}), ({packing},)"), "-4, -5", "-3,"),
        };
        write!(
            f,
            "TMEMLayout(tiling=Tiling(tiles=({}, {inner})), warp_dims=({warp}), \
             lane_dims=({lane}), vector_dim=-1)",
            Sizes(self.tile())
        )
    }
}

/// A kernel makes one allocation for all its references, of a power of two of columns.
pub(in crate::config) fn check_total_columns(total: u64) -> Result<(), E> {
    require!(total <= TMEM_COLUMNS.into(), E::Capacity { columns: total.next_power_of_two() });
    Ok(())
}
