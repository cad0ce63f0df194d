//! How staged data changes on its way between the two memories.

use std::ops::Range;

use crate::gpu::events::{Move, Observer};
use crate::gpu::machine::Access;
use crate::gpu::memory::Footprint;
use crate::gpu::units::Port;

const CHUNK: usize = Footprint::CHUNK;

pub(super) fn round_to_tf32(data: &mut [u8]) {
    for word in data.as_chunks_mut().0 {
        let bits = u32::from_le_bytes(*word);
        let rounded = match f32::from_bits(bits).is_nan() {
            true => 0x7fff_e000,
            false => (bits + 0xfff + ((bits >> 13) & 1)) & 0xffff_e000,
        };
        *word = rounded.to_le_bytes();
    }
}

/// Gives every sixteen elements of `bits` bits a chunk of their own (5.5.1.1.1).
pub(super) fn pad(port: &mut Port<impl Observer>, by: Access, data: &mut Vec<u8>, bits: usize) {
    let packed = 2 * bits;
    let count = data.len() / packed * CHUNK;
    data.resize(count, 0);
    for chunk in (0..count / CHUNK).rev() {
        data.copy_within(chunk * packed..(chunk + 1) * packed, chunk * CHUNK);
        data[chunk * CHUNK..][packed..CHUNK].fill(0);
    }
    let sources = &|at: usize| match at % CHUNK {
        byte if byte < packed => one(at / CHUNK * packed + byte),
        _ => 0..0,
    };
    port.moved(by, Move::Restage { count, sources });
    port.moved(by, Move::StageIndeterminate { bytes: packed..CHUNK, period: CHUNK, count });
}

/// Drops the two high bits of each byte.
pub(super) fn pack_six_bits(port: &mut Port<impl Observer>, by: Access, data: &mut Vec<u8>) {
    for group in 0..data.len() / 4 {
        let bytes = data[4 * group..][..4].iter();
        let bits = bytes.rfold(0, |all, &byte| all << 6 | u32::from(byte & 0x3f));
        data[3 * group..][..3].copy_from_slice(&bits.to_le_bytes()[..3]);
    }
    data.truncate(data.len() / 4 * 3);
    let sources = &|at: usize| 8 * at / 6..(8 * at + 7) / 6 + 1;
    port.moved(by, Move::Restage { count: data.len(), sources });
}

/// Exchanges the halves of each chunk that goes to an odd line of shared memory.
pub(super) fn flip(port: &mut Port<impl Observer>, by: Access, data: &mut [u8], to: &Footprint) {
    let shift = |chunk: usize| (to.chunks()[chunk] >> 7 & 1) as usize * CHUNK / 2;
    for (number, chunk) in data.chunks_exact_mut(CHUNK).enumerate() {
        chunk.rotate_left(shift(number));
    }
    let sources = &|at: usize| one(at ^ shift(at / CHUNK));
    port.moved(by, Move::Restage { count: data.len(), sources });
}

fn one(byte: usize) -> Range<usize> {
    byte..byte + 1
}
