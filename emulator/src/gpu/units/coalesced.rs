//! Plain loads and stores of a whole warp. Memory has the bytes lane after lane, and the registers word
//! after word, so they are transposed.

use multiversion::multiversion;
use tilesim_isa::gpu::memory::Transfer;
use tilesim_isa::gpu::{LANES, Reg};

use super::Port;
use crate::gpu::events::{Move, Observer, Places};
use crate::gpu::machine::{Access, Issue, Lanes, Registers, WriteMask};
use crate::gpu::memory::{Rows, Scattered};

/// Runs `$body` with the constant `$N` as the size, which is a power of two.
macro_rules! with_size {
    ($size:expr, |$N:ident| $body:expr) => {
        with_size!(@ [1, 2, 4, 8, 16] $size, $N, $body)
    };
    (@ [$($smaller:literal),*] $size:expr, $N:ident, $body:expr) => {
        match $size {
            $($smaller => { const $N: usize = $smaller; $body })*
            _ => { const $N: usize = Transfer::MAX_BYTES; $body }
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
    let (lanes, bytes) = (from.lanes, from.bytes);
    with_size!(bytes, |N| {
        let mut data = [[0; N]; LANES];
        port.read_global(by, from, data.as_flattened_mut());
        to_registers(&data, dst, warp.mask, warp.registers)
    });
    port.moved(by, Move::Load { dst, lanes, from: Places::Rows(from), bytes });
}

#[inline]
pub fn store(src: &[Reg], to: &Rows, by: Access, warp: &Issue, port: &mut Port<impl Observer>) {
    with_size!(to.bytes, |N| port.write_global::<N>(by, to, &to_bytes(warp.registers, src)));
    port.moved(by, Move::Store { src, lanes: to.lanes, to: Places::Rows(to), bytes: to.bytes });
}

#[inline]
pub fn store_shared(
    src: &[Reg],
    to: &Scattered,
    by: Access,
    warp: &Issue,
    port: &mut Port<impl Observer>,
) {
    let (lanes, bytes) = (to.lanes, to.bytes);
    with_size!(bytes, |N| port.write_scattered::<N>(by, to, &to_bytes(warp.registers, src)));
    port.moved(by, Move::Store { src, lanes, to: Places::Scattered(to), bytes });
}

#[multiversion(targets("x86_64+avx2"))]
fn to_registers<const N: usize>(
    data: &Lanes<[u8; N]>,
    dst: &[Reg],
    mask: WriteMask,
    registers: &mut Registers,
) {
    for (index, &reg) in (0..N.div_ceil(4)).zip(dst) {
        let mut words = [0; LANES];
        for lane in 0..LANES {
            let mut word = [0; 4];
            word[..N.min(4)].copy_from_slice(&data[lane][4 * index..][..N.min(4)]);
            words[lane] = u32::from_le_bytes(word);
        }
        registers.set_words(reg, mask, &words);
    }
}

#[multiversion(targets("x86_64+avx2"))]
fn to_bytes<const N: usize>(registers: &Registers, src: &[Reg]) -> Lanes<[u8; N]> {
    let mut data = [[0; N]; LANES];
    for (index, &reg) in (0..N.div_ceil(4)).zip(src) {
        for (bytes, word) in data.iter_mut().zip(registers.words(reg)) {
            bytes[4 * index..][..N.min(4)].copy_from_slice(&word.to_le_bytes()[..N.min(4)]);
        }
    }
    data
}
