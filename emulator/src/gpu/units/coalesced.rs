//! Plain loads and stores of global memory for a whole warp. Memory has the bytes lane after lane, and
//! the registers word after word, so they are transposed.

use std::array::from_fn;

use multiversion::multiversion;
use tilesim_isa::gpu::{LANES, Reg};

use super::Port;
use crate::gpu::events::{Move, Observer, Places};
use crate::gpu::machine::{Access, Issue, Registers, WriteMask};
use crate::gpu::memory::{Rows, WARP_BYTES};

/// Runs `$body` with `$known` as the size, which is a constant if it is a usual one.
macro_rules! with_size {
    ($size:expr, |$known:ident| $body:expr) => {
        with_size!(@ [1, 2, 4, 8, 16, 32] $size, $known, $body)
    };
    (@ [$($usual:literal),*] $size:expr, $known:ident, $body:expr) => {
        match $size {
            $($usual => { let $known: usize = $usual; $body })*
            $known => $body,
        }
    };
}

#[inline]
pub fn load(
    dst: &[Reg],
    from: &Rows,
    by: Access,
    warp: &mut Issue,
    port: &mut Port<impl Observer>,
) {
    let mut data = [0; WARP_BYTES];
    port.read_global(by, from, &mut data);
    port.moved(
        by,
        Move::Load { dst, lanes: from.lanes, from: Places::Rows(from), bytes: from.bytes },
    );
    to_registers(&data, from.bytes, dst, warp.mask, warp.registers);
}

#[inline]
pub fn store(src: &[Reg], to: &Rows, by: Access, warp: &Issue, port: &mut Port<impl Observer>) {
    let (mut data, mut old) = ([0; WARP_BYTES], [0; WARP_BYTES]);
    to_bytes(warp.registers, src, to.bytes, &mut data);
    port.write_global(by, to, &data, &mut old);
    port.moved(by, Move::Store { src, lanes: to.lanes, to: Places::Rows(to), bytes: to.bytes });
}

#[multiversion(targets("x86_64+avx2+fma"))]
fn to_registers(
    data: &[u8; WARP_BYTES],
    size: usize,
    dst: &[Reg],
    mask: WriteMask,
    registers: &mut Registers,
) {
    with_size!(size, |size| {
        let mut words = [[0; LANES]; WARP_BYTES / LANES / 4];
        for lane in 0..LANES {
            for index in 0..size.div_ceil(4) {
                let (mut word, count) = ([0; 4], 4.min(size - 4 * index));
                word[..count].copy_from_slice(&data[lane * size + 4 * index..][..count]);
                words[index][lane] = u32::from_le_bytes(word);
            }
        }
        for (&reg, words) in dst.iter().zip(&words[..size.div_ceil(4)]) {
            registers.set_words(reg, mask, words);
        }
    })
}

#[multiversion(targets("x86_64+avx2+fma"))]
fn to_bytes(registers: &Registers, src: &[Reg], size: usize, data: &mut [u8; WARP_BYTES]) {
    let words: [_; WARP_BYTES / LANES / 4] =
        from_fn(|index| src.get(index).map_or(&[0; LANES], |&reg| registers.words(reg)));
    with_size!(size, |size| {
        for lane in 0..LANES {
            for index in 0..size.div_ceil(4) {
                let (word, count) = (words[index][lane].to_le_bytes(), 4.min(size - 4 * index));
                data[lane * size + 4 * index..][..count].copy_from_slice(&word[..count]);
            }
        }
    })
}
