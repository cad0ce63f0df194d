//! One element of D at a time, in the words of `docs/numbers.md`. Every f64 operation is exact.

use tilesim_isa::mma::{Accumulator, Alignment, Arithmetic, DEPTH_BYTES, Element};
use tilesim_isa::number::Float;

/// A row of A or a column of B.
#[derive(Clone, Copy)]
pub struct Line {
    pub element: Element,
    pub negate: bool,
    pub bytes: [u8; DEPTH_BYTES],
}

/// A value, and the exponent that it is aligned by.
#[derive(Clone, Copy)]
struct Term {
    value: f64,
    exponent: i32,
}

impl Term {
    fn new(format: Float, bits: u32) -> Term {
        let value = format.decode(bits.into());
        Term { value, exponent: floor_log2(value).max(1 - format.bias()) }
    }

    fn times(self, other: Term) -> Term {
        Term { value: self.value * other.value, exponent: self.exponent + other.exponent }
    }
}

impl Line {
    fn term(&self, k: usize) -> Term {
        let width = self.element.bytes();
        let bytes = &self.bytes[k * width..][..width];
        let bits = bytes.iter().rfold(0, |bits, &byte| bits << 8 | u32::from(byte));
        let term = match self.element {
            Element::Float(format) => Term::new(format, bits),
            Element::Tf32 => Term::new(Float::F32, bits & !0x1fff),
            Element::S8 => Term { value: (bits as i8).into(), exponent: 0 },
            Element::U8 => Term { value: bits.into(), exponent: 0 },
        };
        Term { value: if self.negate { -term.value } else { term.value }, ..term }
    }
}

/// `a . b + c`.
pub fn step(arithmetic: Arithmetic, a: Line, b: Line, c: u32) -> u32 {
    let products = (0..a.element.depth()).map(|k| a.term(k).times(b.term(k)));
    let format = match arithmetic.d {
        Accumulator::F32 => Float::F32,
        Accumulator::F16 => Float::F16,
        Accumulator::S32 => {
            let sum = products.map(|term| term.value).sum::<f64>() as i32;
            let add = if arithmetic.saturate { i32::saturating_add } else { i32::wrapping_add };
            return add(c as i32, sum) as u32;
        }
    };
    fused_sum(arithmetic.alignment(), format, products.chain([Term::new(format, c)]))
}

fn fused_sum(
    alignment: Alignment,
    format: Float,
    terms: impl Iterator<Item = Term> + Clone,
) -> u32 {
    let nonzero = terms.filter(|term| term.value != 0.0);
    let largest =
        nonzero.clone().map(|term| term.exponent).fold(alignment.exponent_floor, i32::max);
    let special: f64 =
        nonzero.clone().map(|term| term.value).filter(|value| !value.is_finite()).sum();
    if !special.is_finite() {
        return format.encode(special) as u32;
    }
    let mut sum = nonzero.map(|term| truncate(term.value, largest - alignment.term_bits)).sum();
    if format == Float::F32 {
        sum = truncate(sum, floor_log2(sum).max(-126) - alignment.result_bits);
    }
    let bits = format.encode(sum);
    if bits == format.sign_bit() { 0 } else { bits as u32 }
}

/// Cuts `value` toward zero to a multiple of `2^exponent`.
fn truncate(value: f64, exponent: i32) -> f64 {
    let unit = f64::from_bits(((exponent + 1023) as u64) << 52);
    (value / unit).trunc() * unit
}

/// Zero gives -1023.
fn floor_log2(value: f64) -> i32 {
    (value.abs().to_bits() >> 52) as i32 - 1023
}
