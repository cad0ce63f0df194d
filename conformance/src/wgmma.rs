//! Runs one recorded `wgmma` on the GPU executor, and replays the `wgmma_desc` family.

use serde::Deserialize;
use tilesim_emulator::Stop;
use tilesim_isa::gpu::Op;
use tilesim_isa::gpu::address::DYNAMIC_SHARED_START;
use tilesim_isa::gpu::wgmma::{Descriptor, Lhs, Wgmma, WgmmaOp};
use tilesim_isa::mma::{Accumulator, Arithmetic, DEPTH_BYTES, Unit};
use tilesim_isa::target::H100;
use tilesim_ops::single::Script;

use crate::case::compare;
use crate::family::Record;
use crate::mma_types::{accumulator, element};
use crate::{Miss, Outcome};

const THREADS: usize = 128;
const RECORDED_SMEM_BYTES: usize = 40960;

/// One instruction. Descriptors count from the start of `smem`.
struct Instruction<'a> {
    arithmetic: Arithmetic,
    n: usize,
    smem: &'a [u8],
    /// A descriptor, or four registers per thread.
    a: Result<u64, &'a [u32]>,
    b: u64,
    /// The accumulator's registers, thread after thread, and whether they count.
    c: &'a [u32],
    accumulate: bool,
    negate: [bool; 2],
    transpose: [bool; 2],
}

impl Instruction<'_> {
    fn run(&self) -> Result<Vec<u32>, Stop> {
        let mut script = Script::new(&H100, 1, THREADS as u32, self.smem.len() as u32);
        script.fill_shared(self.smem.to_vec());
        let descriptor = |script: &mut Script, bits: u64| Descriptor {
            bits: script.constant(bits.wrapping_add(u64::from(DYNAMIC_SHARED_START) >> 4)),
            origin: None,
        };
        let a = match self.a {
            Ok(bits) => Lhs::Shared(descriptor(&mut script, bits)),
            Err(words) => {
                let registers = script.load_words("a", words);
                Lhs::Registers(std::array::from_fn(|index| registers[index]))
            }
        };
        let (b, c) = (descriptor(&mut script, self.b), script.load_words("c", self.c));
        let (d, accumulate) = (script.words(c.len()), script.constant(self.accumulate.into()));
        let Instruction { arithmetic, negate, transpose, .. } = *self;
        let mma = Wgmma {
            chain: Default::default(),
            variant: Default::default(),
            arithmetic,
            n: self.n as u32,
            d: d.clone(),
            c,
            a,
            b,
            accumulate,
            negate,
            transpose,
        };
        for op in [
            WgmmaOp::Fence,
            WgmmaOp::Mma(Box::new(mma)),
            WgmmaOp::CommitGroup,
            WgmmaOp::WaitGroup { newest_pending: 0 },
        ] {
            script.emit(Op::Wgmma(op));
        }
        script.store_words("d", &d);
        Ok(words(&script.run()?.pop().unwrap_or_default()))
    }
}

fn words(bytes: &[u8]) -> Vec<u32> {
    bytes.as_chunks().0.iter().map(|word| u32::from_le_bytes(*word)).collect()
}

/// The first of a thread's two rows, as the recording's notes give it.
fn first_row(thread: usize) -> usize {
    16 * (thread / 32) + thread % 32 / 4
}

/// One case of an `mma_D_A_B` family: `a` is 64 x K and `b` is K x 32, as bytes, and `c` is 64 x 32.
pub(crate) fn run_recorded(
    arithmetic: Arithmetic,
    a_in_registers: bool,
    a: &[u8],
    b: &[u8],
    c: &[u32],
) -> Result<Vec<u32>, Stop> {
    const N: usize = 32;
    // Without a swizzle, 8 lines of 16 bytes make a core matrix; two of those are one instruction's depth.
    const CORE_MATRICES: u64 = ((128 >> 4) << 16) | ((256 >> 4) << 32);
    let width = arithmetic.b.bytes();
    let mut smem = vec![0; (64 + N) * DEPTH_BYTES];
    for (line, byte) in (0..64 + N).flat_map(|line| (0..DEPTH_BYTES).map(move |byte| (line, byte)))
    {
        smem[line / 8 * 256 + byte / 16 * 128 + line % 8 * 16 + byte % 16] =
            match line.checked_sub(64) {
                None => a[line * DEPTH_BYTES + byte],
                Some(column) => b[(byte / width * N + column) * width + byte % width],
            };
    }
    let a_words = words(a);
    let held = |t: usize| {
        [0, 1, 2, 3].map(|r| a_words[(first_row(t) + 8 * (r % 2)) * 8 + t % 4 + 4 * (r / 2)])
    };
    let a_registers: Vec<u32> = (0..THREADS).flat_map(held).collect();
    let cell = |t: usize, j: usize| {
        (first_row(t) + 8 * (j / 2 % 2)) * N + 2 * (t % 4) + j % 2 + 8 * (j / 4)
    };
    let cells: Vec<usize> =
        (0..THREADS).flat_map(|t| (0..N / 2).map(move |j| cell(t, j))).collect();
    let (per_word, bits) = if arithmetic.d == Accumulator::F16 { (2, 16) } else { (1, 0) };
    let c: Vec<u32> = cells
        .chunks(per_word)
        .map(|cells| cells.iter().rfold(0, |word, &cell| (word << bits) | c[cell]))
        .collect();
    let instruction = Instruction {
        arithmetic,
        n: N,
        smem: &smem,
        a: if a_in_registers { Err(&a_registers) } else { Ok(CORE_MATRICES) },
        b: CORE_MATRICES | ((64 * DEPTH_BYTES as u64) >> 4),
        c: &c,
        accumulate: true,
        negate: [false; 2],
        transpose: [false; 2],
    };
    let (registers, mut d) = (instruction.run()?, vec![0; 64 * N]);
    for (index, &cell) in cells.iter().enumerate() {
        d[cell] = (registers[index / per_word] >> (bits * (index % per_word))) & (u32::MAX >> bits);
    }
    Ok(d)
}

#[derive(Deserialize)]
struct Fields {
    id: u64,
    d_type: String,
    ab_type: String,
    n: usize,
    trans: [u8; 2],
    neg: [u8; 2],
    a: Option<Recorded>,
    b: Recorded,
}

#[derive(Deserialize)]
struct Recorded {
    desc: u64,
}

pub(crate) fn replay_descriptors(record: &Record) -> Outcome {
    let Fields { id, d_type, ab_type, n, trans, neg, a, b } = record.parse()?;
    let types = element(&ab_type).zip(accumulator(&d_type));
    let arithmetic =
        types.map(|(a, d)| Arithmetic { unit: Unit::Wgmma, a, b: a, d, saturate: false });
    let Some(arithmetic) = arithmetic
        .filter(|arithmetic| arithmetic.is_legal() && (8..=256).contains(&n) && n % 8 == 0)
    else {
        return Err(Miss::Damaged(format!(
            "no `wgmma` has N = {n} and multiplies {ab_type} into {d_type}"
        )));
    };
    let shape = [THREADS, if arithmetic.d == Accumulator::F16 { n / 4 } else { n / 2 }];
    let array = |name: String, shape: &[usize], element_bytes| {
        let array = record.array(&name)?;
        array
            .expect(shape, element_bytes)
            .map_err(|cause| Miss::Damaged(format!("array `{name}` {cause}")))?;
        Ok::<_, Miss>(array)
    };
    let smem = array(format!("smem_{ab_type}"), &[RECORDED_SMEM_BYTES], 1)?;
    let a_registers = match a {
        Some(_) => Vec::new(),
        None => array(format!("a_regs_{ab_type}"), &[THREADS, 4], 4)?.words(&[]),
    };
    let instruction = Instruction {
        arithmetic,
        n,
        smem: smem.bytes(&[]),
        a: a.map(|a| a.desc).ok_or(&a_registers[..]),
        b: b.desc,
        c: &vec![u32::MAX; shape[0] * shape[1]],
        accumulate: false,
        negate: neg.map(|flag| flag != 0),
        transpose: trans.map(|flag| flag != 0),
    };
    compare("d", &shape, &array(format!("d_{id}"), &shape, 4)?.words(&[]), &instruction.run()?)
}
