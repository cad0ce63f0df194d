//! Replays `warp_shfl` and `warp_matrix`: one instruction of a whole warp.

use serde::Deserialize;

use crate::case::compare;
use crate::family::Record;
use crate::{Outcome, kernel};

const LANES: usize = 32;

#[derive(Deserialize)]
struct Shuffle {
    mode: String,
}

#[derive(Deserialize)]
struct Matrix {
    ptx: String,
}

pub(crate) fn shuffle(record: &Record) -> Outcome {
    let Shuffle { mode } = record.parse()?;
    let lanes = |name| record.row(name, &[LANES], 4).map(|row| row.elements());
    let text = format!(
        ".reg .b32 r<3>; .reg .pred p; ld.global.b32 r1, [from]; ld.global.b32 r2, [from+8]; \
         {}; selp.b32 r1, 1, 0, p; st.global.b32 [to], r0; st.global.b32 [to+8], r1;",
        kernel::with_registers(&format!("shfl.sync.{mode}.b32 %0|p, thread, %1, %2, -1"))?
    );
    let actual = kernel::run(&text, &[lanes("b")?, lanes("c")?], 2)?;
    compare("d", &[LANES], &lanes("d")?, &actual[0])?;
    compare("p", &[LANES], &lanes("p")?, &actual[1])
}

/// Each lane fills eight words of shared memory, and afterwards returns them with its registers.
pub(crate) fn matrix(record: &Record) -> Outcome {
    let Matrix { ptx } = record.parse()?;
    let pairs = |base: u64, words: u64| {
        let pair = move |first: u64| first | ((first + 1) << 16);
        (0..words).map(move |word| (0..32).map(|l| pair(base + 2 * (words * l + word))).collect())
    };
    let mut inputs: Vec<Vec<u64>> = pairs(0x8000, 4).chain(pairs(0, 8)).collect();
    inputs.push(record.row("address", &[LANES], 4)?.elements());
    let (mut before, mut after) = (String::new(), String::new());
    for word in 0..12 {
        let (offset, register) = (8 * word, if word < 4 { word } else { 5 });
        before += &format!("ld.global.b32 r{register}, [from+{offset}]; ");
        if word >= 4 {
            before += &format!("st.shared.b32 [own+{}], r5; ", 4 * (word - 4));
            after += &format!("ld.shared.b32 r5, [own+{}]; ", 4 * (word - 4));
        }
        after += &format!("st.global.b32 [to+{offset}], r{register}; ");
    }
    let text = format!(
        ".reg .b32 own, r<6>; mad.lo.u32 own, thread, 32, shared; {before} \
         ld.global.b32 r4, [from+96]; add.u32 r4, r4, shared; bar.sync 0; {}; bar.sync 0; {after}",
        kernel::with_registers(&ptx)?
    );
    let actual = kernel::run(&text, &inputs, 12)?;
    let by_lane = |columns: &[Vec<u64>]| -> Vec<u32> {
        (0..LANES).flat_map(|lane| columns.iter().map(move |column| column[lane] as u32)).collect()
    };
    let registers = record.row("regs_out", &[LANES, 4], 4)?.words(&[]);
    compare("regs_out", &[LANES, 4], &registers, &by_lane(&actual[..4]))?;
    let halves: Vec<u32> =
        by_lane(&actual[4..]).iter().flat_map(|w| [w & 0xffff, w >> 16]).collect();
    compare("smem_out", &[512], &record.row("smem_out", &[512], 2)?.words(&[]), &halves)
}
