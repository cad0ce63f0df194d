//! Times a 128 x 128 x 256 block of tensor-core steps beside an f32 matmul of the same size.
//!
//! An item is one multiply-accumulate.

use divan::{Bencher, black_box};
use tilesim_emulator::tensor_core::{
    Operand, Scaled, Side, multiply_accumulate, multiply_accumulate_scaled,
};
use tilesim_isa::mma::{Accumulator, Arithmetic, Element, Scaling, Unit};
use tilesim_isa::number::Float;

const M: usize = 128;
const N: usize = 128;
const K: usize = 256;

type Lines = Vec<[u8; 32]>;

const F16: Element = Element::Float(Float::F16);
const BF16: Element = Element::Float(Float::Bf16);
const E4M3: Element = Element::Float(Float::E4m3);

fn main() {
    divan::Divan::from_args().items_count(M * N * K).main();
}

/// Roughly normal values, always the same.
fn normals() -> impl Iterator<Item = f64> {
    let mut state = 1u64;
    std::iter::repeat_with(move || {
        state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (1..4).map(|part| f64::from((state >> (16 * part)) as u16) / 32768.0).sum::<f64>() - 3.0
    })
}

/// The lines of A and then of B, for each of `steps` steps.
fn operands(element: Element, steps: usize) -> Vec<Lines> {
    let encode = |value| match element {
        Element::Float(format) => format.encode(value),
        Element::Tf32 => Float::F32.encode(value),
        Element::S8 | Element::U8 => (value * 40.0) as i64 as u64,
    };
    let mut bytes =
        normals().flat_map(|value| encode(value).to_le_bytes().into_iter().take(element.bytes()));
    let mut line = || [(); 32].map(|()| bytes.next().unwrap_or(0));
    (0..steps).map(|_| (0..M + N).map(|_| line()).collect()).collect()
}

#[divan::bench]
#[expect(unsafe_code)]
fn sgemm(bencher: Bencher) {
    let values: Vec<f32> = normals().take((M + N) * K).map(|value| value as f32).collect();
    let (a, b) = values.split_at(M * K);
    let mut d = vec![0.0; M * N];
    let [k, n] = [K, N].map(|stride| stride as isize);
    bencher.bench_local(|| {
        let (a, b, d) = (a.as_ptr(), b.as_ptr(), black_box(d.as_mut_ptr()));
        // SAFETY: A, B and D are dense and row-major, with M x K, K x N and M x N elements.
        unsafe { matrixmultiply::sgemm(M, K, N, 1.0, a, k, 1, b, n, 1, 0.0, d, n, 1) }
    });
}

#[derive(Clone, Copy, Debug)]
enum Timed {
    StepsAlone,
    WithDecoding,
}

const BOTH: [Timed; 2] = [Timed::StepsAlone, Timed::WithDecoding];

fn time(
    bencher: Bencher,
    timed: Timed,
    steps: &[Lines],
    decode: impl Fn(&mut Operand, Side, &[[u8; 32]]),
    step: impl Fn(&Operand, &Operand, &mut [u32]),
) {
    let decode_both = |[a, b]: &mut [Operand; 2], lines: &Lines| {
        decode(a, Side::A, &lines[..M]);
        decode(b, Side::B, &lines[M..]);
    };
    let mut decoded = vec![<[Operand; 2]>::default(); steps.len()];
    decoded.iter_mut().zip(steps).for_each(|(both, lines)| decode_both(both, lines));
    let mut d = vec![0; M * N];
    bencher.bench_local(|| {
        d.fill(0);
        match timed {
            Timed::StepsAlone => decoded.iter().for_each(|[a, b]| step(a, b, black_box(&mut d))),
            Timed::WithDecoding => steps.iter().for_each(|lines| {
                decode_both(&mut decoded[0], lines);
                step(&decoded[0][0], &decoded[0][1], black_box(&mut d));
            }),
        }
    });
}

fn plain(unit: Unit, element: Element, d: Accumulator) -> impl Fn(&Operand, &Operand, &mut [u32]) {
    let arithmetic = Arithmetic { unit, a: element, b: element, d, saturate: false };
    move |a, b, d| multiply_accumulate(arithmetic, a, b, d, N)
}

fn scaled(scaling: Scaling, scale: u8) -> impl Fn(&Operand, &Operand, &mut [u32]) {
    move |a, b, d| {
        let scales = &[[scale; 4]; M + N];
        let [a, b] = [a, b].map(|operand| Scaled { operand, scales });
        multiply_accumulate_scaled(scaling, a, b, d, N);
    }
}

/// Declares a benchmark from each row of: its name, its operands' element, its step.
macro_rules! row_major {
    ($($name:ident: $element:expr, $step:expr;)*) => {$(
        #[divan::bench(args = BOTH)]
        fn $name(bencher: Bencher, timed: Timed) {
            let steps = operands($element, K / $element.depth());
            let decode =
                |it: &mut Operand, side, lines: &[_]| it.decode(side, $element, false, lines);
            time(bencher, timed, &steps, decode, $step);
        }
    )*};
}

row_major! {
    f16: F16, plain(Unit::Wgmma, F16, Accumulator::F32);
    f16_into_f16: F16, plain(Unit::Wgmma, F16, Accumulator::F16);
    bf16: BF16, plain(Unit::Wgmma, BF16, Accumulator::F32);
    tf32: Element::Tf32, plain(Unit::Wgmma, Element::Tf32, Accumulator::F32);
    e4m3: E4M3, plain(Unit::Tcgen05, E4M3, Accumulator::F32);
    s8: Element::S8, plain(Unit::Wgmma, Element::S8, Accumulator::S32);
    mxf8f6f4: E4M3, scaled(Scaling::Mxf8f6f4, 125);
}

#[divan::bench(args = BOTH)]
fn bf16_transposed(bencher: Bencher, timed: Timed) {
    let decode = |operand: &mut Operand, side, lines: &[[u8; 32]]| {
        operand.decode_transposed(side, BF16, false, lines.len(), lines.as_flattened());
    };
    let step = plain(Unit::Wgmma, BF16, Accumulator::F32);
    time(bencher, timed, &operands(BF16, K / BF16.depth()), decode, step);
}

#[divan::bench(args = BOTH)]
fn nvf4(bencher: Bencher, timed: Timed) {
    let decode =
        |operand: &mut Operand, side, lines: &[_]| operand.decode_packed(side, false, lines);
    time(bencher, timed, &operands(Element::S8, K / 64), decode, scaled(Scaling::Nvf4, 0x35));
}
