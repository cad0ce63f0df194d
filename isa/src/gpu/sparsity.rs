//! The metadata of `mma.sp` and of sparse `wgmma` (9.7.14.6 and 9.7.15.6).
//!
//! A row of A keeps two of every four units of K, and has a 2-bit index for each. A unit is a byte, or
//! two bytes if the elements are wider. So a tf32 has two indices, and two nibbles share one.

use std::ops::Range;

use super::Reg;
use crate::mma::DEPTH_BYTES;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Sparsity {
    pub metadata: Reg,
    /// Which lanes of each four have the metadata.
    pub selector: u8,
    /// Whether the two indices of a group must rise.
    pub is_ordered: bool,
    /// One for nibbles too.
    pub element_bytes: usize,
    /// Of a row of A: 16 or 32.
    pub kept_bytes: usize,
}

impl Sparsity {
    /// The bytes of A that the two indices of a group cover.
    pub fn group_bytes(self) -> usize {
        2 * self.element_bytes.min(2)
    }

    /// The selectors below this are defined.
    pub fn selectors(self) -> usize {
        4 / self.lanes_of_quad()
    }

    fn lanes_of_quad(self) -> usize {
        self.kept_bytes / self.group_bytes() / 4
    }

    /// The lanes that have the indices of one of a warp's 16 rows, and their bytes, in the order of K.
    pub fn fields(self, row: usize) -> impl DoubleEndedIterator<Item = (usize, Range<usize>)> {
        let first = 4 * (row % 8) + self.lanes_of_quad() * usize::from(self.selector);
        let lower = row / 8;
        (0..self.kept_bytes / 16).map(move |part| match self.element_bytes {
            1 => (first + 2 * part + lower, 0..4),
            _ => (first + part, 2 * lower..2 * lower + 2),
        })
    }

    /// Whether the manual defines a group's two indices.
    pub fn is_meaningful(self, group: u8) -> bool {
        let (first, second) = (group & 3, group >> 2);
        match self.element_bytes {
            4 => matches!((first, second), (0, 1) | (2, 3)),
            _ => first < second || (first > second && !self.is_ordered),
        }
    }
}

/// For each byte of a sparse row of A, the byte of a column of B that it is multiplied with.
pub fn partners(element_bytes: usize, indices: u64) -> [usize; DEPTH_BYTES] {
    let unit = element_bytes.min(2);
    std::array::from_fn(|byte| {
        let kept = byte / unit;
        (4 * (kept / 2) + (indices >> (2 * kept)) as usize % 4) * unit + byte % unit
    })
}
