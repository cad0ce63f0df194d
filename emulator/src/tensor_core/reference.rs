//! One element of D at a time, in the words of `docs/evidence/numbers.md`.
//! An f64 holds every product, every cut term and their sum exactly.

use tilesim_isa::mma::{Accumulator, Alignment, Arithmetic, DEPTH_BYTES, Element, Scaling};
use tilesim_isa::number::Float;

/// How many products the packed fp4 kinds add exactly before anything is cut.
pub const FP4_GROUP: usize = 16;

/// The exponent of a zero: so low that a product with any finite number stays below every floor.
pub const ABSENT: i32 = -1000;

/// A row of A or a column of B.
#[derive(Clone, Copy)]
pub struct Line {
    pub element: Element,
    pub negate: bool,
    /// Whether a byte holds two elements, the first in its low half.
    pub packed: bool,
    pub bytes: [u8; DEPTH_BYTES],
}

/// A value, and the exponent that it is aligned by.
#[derive(Clone, Copy)]
pub struct Term {
    pub value: f64,
    pub exponent: i32,
}

impl Term {
    fn new(format: Float, bits: u32) -> Term {
        let value = format.decode(bits.into());
        let exponent = floor_log2(value).max(1 - format.bias());
        Term { value, exponent: if value == 0.0 { ABSENT } else { exponent } }
    }

    /// The scale that covers one of the four groups of a line.
    pub fn scale(scaling: Scaling, scales: [u8; 4], group: usize) -> Term {
        let bits = scales[group * scaling.scale_count() / 4];
        match scaling.scale_format() {
            Float::E8m0 => {
                Term { value: Float::E8m0.decode(bits.into()), exponent: i32::from(bits) - 127 }
            }
            format => Term::new(format, (bits & 0x7f).into()),
        }
    }

    fn times(self, other: Term) -> Term {
        Term { value: self.value * other.value, exponent: self.exponent + other.exponent }
    }
}

impl Line {
    fn term(&self, k: usize) -> Term {
        let bits = if self.packed {
            u32::from(self.bytes[k / 2]) >> (k % 2 * 4)
        } else {
            let width = self.element.bytes();
            let bytes = &self.bytes[k * width..][..width];
            bytes.iter().rfold(0, |bits, &byte| bits << 8 | u32::from(byte))
        };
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
    let c = Term::new(format, c);
    // Rows of padding can stay NaN for a whole kernel, so this case is worth a short cut.
    if c.value.is_nan() {
        return format.encode(c.value) as u32;
    }
    fused_sum(arithmetic.alignment(), format, products.chain([c]))
}

/// `(a * a_scales) . (b * b_scales) + c`.
pub fn scaled_step(
    scaling: Scaling,
    (a, a_scales): (Line, [u8; 4]),
    (b, b_scales): (Line, [u8; 4]),
    c: u32,
) -> u32 {
    let scale =
        |group| Term::scale(scaling, a_scales, group).times(Term::scale(scaling, b_scales, group));
    let product = |k| a.term(k).times(b.term(k));
    let c = Term::new(Float::F32, c);
    if !scaling.is_packed() {
        let products = (0..DEPTH_BYTES).map(|k| product(k).times(scale(0)));
        return fused_sum(scaling.alignment(), Float::F32, products.chain([c]));
    }
    let groups = (0..4).map(|group| {
        let products = (0..FP4_GROUP).map(|k| product(group * FP4_GROUP + k).value);
        let Term { value: scale, exponent } = scale(group);
        // A group whose products only cancel still takes part in the alignment.
        let counts = products.clone().any(|product| product != 0.0);
        Term {
            value: products.sum::<f64>() * scale,
            exponent: if counts { exponent } else { ABSENT },
        }
    });
    fused_sum(scaling.alignment(), Float::F32, groups.chain([c]))
}

fn fused_sum(alignment: Alignment, format: Float, terms: impl Iterator<Item = Term>) -> u32 {
    let mut values = [0.0; DEPTH_BYTES + 1];
    let mut largest = alignment.exponent_floor;
    for (value, term) in values.iter_mut().zip(terms) {
        *value = term.value;
        largest = largest.max(term.exponent);
    }
    let plain: f64 = values.iter().sum();
    if !plain.is_finite() {
        return format.encode(plain) as u32;
    }
    let mut sum = values.iter().map(|&value| truncate(value, largest - alignment.term_bits)).sum();
    if format == Float::F32 {
        sum = truncate(sum, floor_log2(sum).max(-126) - alignment.result_bits);
    }
    let bits = format.encode(sum);
    if bits == format.sign_bit() { 0 } else { bits as u32 }
}

/// Cuts `value` toward zero to a multiple of `2^exponent`.
#[inline(always)]
pub fn truncate(value: f64, exponent: i32) -> f64 {
    let power_of_two = |exponent: i32| f64::from_bits(((exponent + 1023) as u64) << 52);
    (value * power_of_two(-exponent)).trunc() * power_of_two(exponent)
}

/// Zero gives -1023, and infinity or NaN 1024.
#[inline(always)]
pub fn floor_log2(value: f64) -> i32 {
    (value.abs().to_bits() >> 52) as i32 - 1023
}
