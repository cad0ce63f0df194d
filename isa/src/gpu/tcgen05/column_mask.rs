//! The zero-column mask descriptor of `tcgen05.mma.ws` (9.7.16.4.3).

use crate::gpu::descriptor::BadDescriptor;

/// Which columns of B count as zero, and by how many the others are shifted. The default does neither.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ColumnMask(u64);

impl ColumnMask {
    const RESERVED: u64 = (0b111 << 36) | (0b11 << 62);

    pub fn decode(bits: u64, m: u32) -> Result<ColumnMask, BadDescriptor> {
        let descriptor = || format!("zero-column mask descriptor {bits:#018x}");
        if let reserved @ 1.. = bits & Self::RESERVED {
            return Err(BadDescriptor::Reserved { descriptor: descriptor(), bits: reserved });
        }
        match (ColumnMask(bits).shift(), if m == 32 { 16 } else { 32 }) {
            (shift, most) if shift > most => Err(BadDescriptor::Invalid(format!(
                "{} shifts by {shift} columns, but M = {m} allows only {most}",
                descriptor()
            ))),
            _ => Ok(ColumnMask(bits)),
        }
    }

    fn field(self, shift: usize, width: u32) -> u32 {
        (self.0 >> shift) as u32 & ((1 << width) - 1)
    }

    /// Column `j` of D takes column `j + shift` of B.
    pub fn shift(self) -> u32 {
        self.field(56, 6)
    }

    pub fn changes_b(self) -> bool {
        self.field(39, 1) != 0 || self.shift() != 0
    }

    /// For a column of D, counted within its part. The manual's table swaps the two spans, which
    /// its examples and CUTLASS do not.
    pub fn is_zero(self, part: usize, column: u32) -> bool {
        let (zeros, used) = (self.field(40, 8) + 1, self.field(48, 8) + 1);
        let starts_with_zeros = self.field(32 + part, 1) != 0;
        let first_span = if starts_with_zeros { zeros } else { used };
        // A start count leaves at least one column of the first span.
        let start = self.field(8 * part, 8).min(first_span - 1);
        let is_in_first_span = (column + start) % (zeros + used) < first_span;
        self.field(39, 1) != 0 && is_in_first_span == starts_with_zeros
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The manual writes masks with their first column last.
    #[test]
    fn the_examples_of_the_manual_give_its_masks() {
        const SPANS: u64 = (1 << 39) | (2 << 40) | (3 << 48);
        let quarters = SPANS | 0x0102_0100 | (0b0011 << 32) | (2 << 56);
        for (bits, part, expected) in [
            ((4 << 40) | (3 << 48), 0, "00000000000000"),
            (SPANS, 0, "11100001110000"),
            (SPANS | (1 << 32), 0, "11100001110000111"),
            (SPANS | (1 << 32), 1, "000011100001110000"),
            (quarters, 0, "00001110000111"),
            (quarters, 1, "0000111000011"),
            (quarters, 2, "111000011100"),
            (quarters, 3, "1110000111000"),
        ] {
            let mask = ColumnMask::decode(bits, 32).unwrap();
            let digit = |column| if mask.is_zero(part, column as u32) { '1' } else { '0' };
            assert_eq!(String::from_iter((0..expected.len()).rev().map(digit)), expected);
        }
    }

    #[test]
    fn the_shift_is_bounded_by_m() {
        let is_legal = |(shift, m): (u64, u32)| ColumnMask::decode(shift << 56, m).is_ok();
        let cases = [(16, 32), (17, 32), (32, 64), (33, 128), (64, 128)];
        assert_eq!(cases.map(is_legal), [true, false, true, false, false]);
    }
}
