//! One instruction's share of A or B.

use tilesim_isa::mma::{DEPTH_BYTES, Element};

use super::reference::Line;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Side {
    A,
    B,
}

/// 32 bytes of K from some rows of A or columns of B. Decoding again reuses the allocations.
#[derive(Clone, Debug)]
pub struct Operand {
    pub(super) side: Side,
    pub(super) element: Element,
    negate: bool,
    pub(super) lines: Vec<[u8; DEPTH_BYTES]>,
}

impl Default for Operand {
    fn default() -> Self {
        Operand { side: Side::A, element: Element::U8, negate: false, lines: Vec::new() }
    }
}

impl Operand {
    /// Reads a K-major operand: a line for each row of A or column of B.
    pub fn decode(&mut self, side: Side, element: Element, negate: bool, lines: &[[u8; 32]]) {
        (self.side, self.element, self.negate) = (side, element, negate);
        lines.clone_into(&mut self.lines);
    }

    /// Reads an MN-major operand: for each k, a run of `count` elements.
    pub fn decode_transposed(
        &mut self,
        side: Side,
        element: Element,
        negate: bool,
        count: usize,
        bytes: &[u8],
    ) {
        (self.side, self.element, self.negate) = (side, element, negate);
        let width = element.bytes();
        self.lines.resize(count, [0; DEPTH_BYTES]);
        for (index, bits) in bytes[..count * DEPTH_BYTES].chunks_exact(width).enumerate() {
            self.lines[index % count][index / count * width..][..width].copy_from_slice(bits);
        }
    }

    pub(super) fn line(&self, index: usize) -> Line {
        Line { element: self.element, negate: self.negate, bytes: self.lines[index] }
    }
}
