//! Runs a 64 x 32 case of `mma_D_A_B` as sixteen warps, each with one `mma.sync` tile.

use tilesim_emulator::Stop;
use tilesim_isa::Target;
use tilesim_isa::gpu::Op;
use tilesim_isa::gpu::mma_sync::{MmaSync, Product};
use tilesim_isa::mma::{Accumulator, Arithmetic};
use tilesim_isa::target::Chip;
use tilesim_ops::single::Script;

const THREADS: usize = 16 * 32;
const COLUMNS: usize = 32;

/// `a` and `b` are the bytes of row-major matrices, and `c` has a word for each element.
pub(crate) fn run_recorded(
    arithmetic: Arithmetic,
    a: &[u8],
    b: &[u8],
    c: &[u32],
) -> Result<Vec<u32>, Stop> {
    let Ok(Target { chip: Chip::Gpu(chip), .. }) = "h100".parse() else { unreachable!() };
    let (width, packing) =
        (arithmetic.b.bytes(), if arithmetic.d == Accumulator::F16 { 2 } else { 1 });
    // The fragments are those of the manual (9.7.14.5.8), written out apart from the emulator's.
    let (mut a_words, mut b_words, mut cells) = (Vec::new(), Vec::new(), Vec::new());
    for thread in 0..THREADS {
        let (group, member) = (thread % 32 / 4, thread % 4);
        let (row, left) = (16 * (thread / 128) + group, 8 * (thread / 32 % 4));
        for first in [4 * member, 16 + 4 * member] {
            a_words.extend([row, row + 8].map(|row| word(|byte| a[32 * row + first + byte])));
            b_words.push(word(|byte| {
                let (k, part) = ((first + byte) / width, byte % width);
                b[(k * COLUMNS + left + group) * width + part]
            }));
        }
        let corner = row * COLUMNS + left + 2 * member;
        cells.extend([corner, corner + 1, corner + 8 * COLUMNS, corner + 8 * COLUMNS + 1]);
    }
    let pack = |cells: &[usize]| cells.iter().rfold(0, |word, &cell| word << 16 | c[cell]);
    let c_words: Vec<_> = cells.chunks(packing).map(pack).collect();

    let mut script = Script::new(chip, 1, THREADS as u32, 0);
    let (a, b) = (script.load_words("a", &a_words), script.load_words("b", &b_words));
    let (c, d) = (script.load_words("c", &c_words), script.words(4 / packing));
    let product = Product::Step(arithmetic);
    script.emit(Op::MmaSync(Box::new(MmaSync {
        product,
        d: d.clone(),
        a,
        b,
        c,
        sparsity: None,
        scales: None,
    })));
    script.store_words("d", &d);
    let stored = script.run()?.pop().unwrap_or_default();

    let mut d = vec![0; cells.len()];
    for (cell, bytes) in cells.into_iter().zip(stored.chunks(4 / packing)) {
        d[cell] = word(|byte| bytes.get(byte).copied().unwrap_or(0));
    }
    Ok(d)
}

fn word(byte: impl FnMut(usize) -> u8) -> u32 {
    u32::from_le_bytes(std::array::from_fn(byte))
}
