//! Integers of four bits and of one. They have no vector path.

use tilesim_isa::mma::{Arithmetic, DEPTH_BYTES, Element};

type Line = [u8; DEPTH_BYTES];

/// `a . b + c`, where s8 and u8 stand for s4 and u4.
pub fn add_nibble_products(arithmetic: Arithmetic, a: &Line, b: &Line, c: u32) -> u32 {
    let nibbles = |byte: u8, element| {
        [byte << 4, byte].map(|top| match element {
            Element::S8 => i32::from(top as i8 >> 4),
            _ => i32::from(top >> 4),
        })
    };
    let pairs =
        a.iter().zip(b).map(|(&a, &b)| (nibbles(a, arithmetic.a), nibbles(b, arithmetic.b)));
    let sum = pairs.map(|(a, b)| a[0] * b[0] + a[1] * b[1]).sum();
    let add = if arithmetic.saturate { i32::saturating_add } else { i32::wrapping_add };
    add(c as i32, sum) as u32
}

/// `c` and the number of bits that differ, or else that both have set.
pub fn add_bit_count(differing: bool, a: &Line, b: &Line, c: u32) -> u32 {
    let counts = a.iter().zip(b).map(|(a, b)| if differing { a ^ b } else { a & b }.count_ones());
    c.wrapping_add(counts.sum())
}
