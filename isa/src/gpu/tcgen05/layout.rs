//! Where registers and accumulators lie in tensor memory.

use super::Variant;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TmemAddress {
    pub lane: u32,
    pub column: u32,
}

impl From<u32> for TmemAddress {
    fn from(address: u32) -> Self {
        TmemAddress { lane: address >> 16, column: address & 0xffff }
    }
}

/// The shapes of `tcgen05.ld` and `tcgen05.st` (9.7.16.2.3.1, and CUTLASS's SM100 copy traits).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TransferShape {
    L32x32b,
    L16x64b,
    L16x128b,
    L16x256b,
    /// The upper half of the warp starts this many columns further on.
    L16x32bx2 {
        split: u32,
    },
}

impl TransferShape {
    pub const fn lanes(self) -> u32 {
        if matches!(self, TransferShape::L32x32b) { 32 } else { 16 }
    }

    /// The registers that each thread has per repetition `.x1`.
    pub const fn registers(self) -> usize {
        match self {
            TransferShape::L16x128b => 2,
            TransferShape::L16x256b => 4,
            _ => 1,
        }
    }

    /// The cell, relative to the instruction's address, of a thread's register that spans `width`
    /// columns.
    #[inline(always)]
    pub const fn cell(self, thread: u32, register: u32, width: u32) -> TmemAddress {
        let (t, r) = (thread, register);
        let (lane, position, skip) = match self {
            TransferShape::L32x32b => (t, r, 0),
            TransferShape::L16x64b => (t / 4 + 8 * (t % 2), t / 2 % 2 + 2 * r, 0),
            TransferShape::L16x128b => (t / 4 + 8 * (r % 2), t % 4 + 4 * (r / 2), 0),
            TransferShape::L16x256b => {
                (t / 4 + 8 * (r / 2 % 2), 2 * (t % 4) + r % 2 + 8 * (r / 4), 0)
            }
            TransferShape::L16x32bx2 { split } => (t % 16, r, t / 16 * split),
        };
        TmemAddress { lane, column: position * width + skip }
    }
}

/// Consecutive lanes of one block that hold consecutive rows of an MMA's result.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Band {
    /// The first lane, relative to the accumulator's address. A in TMEM uses the same lanes.
    pub lane: u32,
    pub rows: u32,
    /// The first row of the block's own part of A.
    pub first_row: u32,
    /// Which of the equal parts of B's columns it multiplies. In a pair, each block has one.
    pub b_part: usize,
    /// Whether the columns follow those of the other half of B.
    pub beside_first_half: bool,
}

/// The data path layouts A to G of 9.7.16.10.5, for the rows that each block holds. The last band
/// has the last part of B.
pub fn accumulator_bands(m: u32, variant: Variant) -> &'static [Band] {
    const WHOLE: Band =
        Band { lane: 0, rows: 128, first_row: 0, b_part: 0, beside_first_half: false };
    /// Half the lanes of a warp's quarter.
    const fn half(warp: u32) -> Band {
        Band { lane: 32 * warp, rows: 16, first_row: 16 * warp, ..WHOLE }
    }
    /// All the rows, once for each part of B.
    const fn copy(rows: u32, part: u32) -> Band {
        Band { lane: rows * part, rows, b_part: part as usize, ..WHOLE }
    }
    const fn beside(first: Band) -> Band {
        Band { b_part: 1, beside_first_half: true, ..first }
    }
    const fn layout_c() -> [Band; 8] {
        let [a, b, c, d] = [half(0), half(1), half(2), half(3)];
        [a, beside(a), b, beside(b), c, beside(c), d, beside(d)]
    }
    match (variant.paired, variant.weight_stationary, m) {
        (false, true, 32) => const { &[copy(32, 0), copy(32, 1), copy(32, 2), copy(32, 3)] },
        (false, false, 64) => const { &[half(0), half(1), half(2), half(3)] },
        (true, _, 128) if variant.sparse => const { &layout_c() },
        (false, true, 64) | (true, _, 128) => const { &[copy(64, 0), copy(64, 1)] },
        (false, ..) => &[WHOLE],
        (true, ..) => const { &[WHOLE, beside(WHOLE)] },
    }
}

/// Into how many parts `bands` divide the columns of B.
pub fn parts_of_b(bands: &[Band]) -> usize {
    bands.last().map_or(1, |band| band.b_part + 1)
}

/// The word, within each quarter of the lanes, with four scales of a row of A or a column of B.
pub const fn scale_cell(line: u32) -> TmemAddress {
    TmemAddress { lane: line % 32, column: line / 32 }
}

/// The word and the bit at which 16 bits of sparsity metadata start, for the row of D in lane `row`.
/// For operands wider than a byte, rows that are 8 apart trade halves (9.7.16.10.8.4, and
/// CUTLASS's `tmem_e_frg`).
pub const fn metadata_halves(is_wide: bool, row: u32, half: u32) -> (TmemAddress, u32) {
    if is_wide {
        (TmemAddress { lane: row / 16 * 16 + 8 * half + row % 8, column: 0 }, 16 * (row / 8 % 2))
    } else {
        (TmemAddress { lane: row, column: half / 2 }, 16 * (half % 2))
    }
}

/// Whether the manual defines a pair of 2-bit indices (9.7.16.10.8.1 to 3). For tf32 they count
/// halves of an element.
pub const fn metadata_is_meaningful(pair: u8, is_tf32: bool) -> bool {
    match pair {
        0b0100 | 0b1110 => true,
        0b1000 | 0b1100 | 0b1001 | 0b1101 | 0b0110 => !is_tf32,
        _ => false,
    }
}

/// Which quarters of the lanes get the same rows from a `tcgen05.cp`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Spread {
    None,
    /// `.warpx2::01_23`
    Neighbours,
    /// `.warpx2::02_13`
    Alternate,
    /// `.warpx4`
    All,
    /// `.4x256b`: each quarter gets one row, in one lane.
    OneLane,
}

impl Spread {
    /// How many runs of consecutive lanes are written, a quarter apart, and the lanes of each.
    pub const fn runs(self) -> (u32, u32) {
        if matches!(self, Spread::OneLane) { (4, 1) } else { (1, 128) }
    }

    /// The row for the written lane of this number.
    pub const fn row_of(self, lane: u32) -> u32 {
        match self {
            Spread::None | Spread::OneLane => lane,
            Spread::Neighbours => lane / 64 * 32 + lane % 32,
            Spread::Alternate => lane % 64,
            Spread::All => lane % 32,
        }
    }
}
