//! Times a 128 x 128 x 256 block of tensor-core steps beside an f32 matmul of the same size.

use std::hint::black_box;
use std::time::{Duration, Instant};

use tilesim_emulator::tensor_core::{
    Operand, Scaled, Side, multiply_accumulate, multiply_accumulate_scaled,
};
use tilesim_isa::mma::{Accumulator, Arithmetic, Element, Scaling, Unit};
use tilesim_isa::number::Float;

const M: usize = 128;
const N: usize = 128;
const K: usize = 256;

type Lines = Vec<[u8; 32]>;

/// The shortest of many runs, in seconds.
fn time(mut run: impl FnMut()) -> f64 {
    let (start, mut best) = (Instant::now(), Duration::MAX);
    while start.elapsed() < Duration::from_millis(100) {
        let before = Instant::now();
        run();
        best = best.min(before.elapsed());
    }
    best.as_secs_f64()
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

#[expect(unsafe_code)]
fn sgemm() -> f64 {
    let values: Vec<f32> = normals().take((M + N) * K).map(|value| value as f32).collect();
    let (a, b) = values.split_at(M * K);
    let mut d = vec![0.0; M * N];
    let [k, n] = [K, N].map(|stride| stride as isize);
    time(|| {
        let (a, b, d) = (a.as_ptr(), b.as_ptr(), black_box(d.as_mut_ptr()));
        // SAFETY: A, B and D are dense and row-major, with M x K, K x N and M x N elements.
        unsafe { matrixmultiply::sgemm(M, K, N, 1.0, a, k, 1, b, n, 1, 0.0, d, n, 1) }
    })
}

/// Prints the speed of `step` on operands that are already decoded, and on ones that are not.
fn report(
    name: &str,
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
    let alone = time(|| {
        d.fill(0);
        decoded.iter().for_each(|[a, b]| step(a, b, black_box(&mut d)));
    });
    let both = &mut decoded[0];
    let with_decoding = time(|| {
        d.fill(0);
        for lines in steps {
            decode_both(both, lines);
            step(&both[0], &both[1], black_box(&mut d));
        }
    });
    let (rate, sgemm) = ((M * N * K) as f64 / 1e9, sgemm());
    println!(
        "{name:<28}{:>8.1}{:>8.1}{:>8.2}{:>10.2}",
        rate / alone,
        rate / sgemm,
        alone / sgemm,
        with_decoding / sgemm
    );
}

fn main() {
    let [f16, bf16, e4m3] = [Float::F16, Float::Bf16, Float::E4m3].map(Element::Float);
    println!("{:<28}{:>8}{:>8}{:>8}{:>10}", "", "GMAC/s", "sgemm", "ratio", "+ decode");
    for (name, unit, element, d) in [
        ("f16", Unit::Wgmma, f16, Accumulator::F32),
        ("f16 into f16", Unit::Wgmma, f16, Accumulator::F16),
        ("bf16", Unit::Wgmma, bf16, Accumulator::F32),
        ("tf32", Unit::Wgmma, Element::Tf32, Accumulator::F32),
        ("e4m3", Unit::Tcgen05, e4m3, Accumulator::F32),
        ("s8", Unit::Wgmma, Element::S8, Accumulator::S32),
    ] {
        let arithmetic = Arithmetic { unit, a: element, b: element, d, saturate: false };
        let steps = operands(element, K / element.depth());
        let step =
            |a: &Operand, b: &Operand, d: &mut [u32]| multiply_accumulate(arithmetic, a, b, d, N);
        report(
            name,
            &steps,
            |operand, side, lines| operand.decode(side, element, false, lines),
            step,
        );
        if element == bf16 {
            report(
                "bf16, transposed",
                &steps,
                |operand, side, lines| {
                    operand.decode_transposed(
                        side,
                        element,
                        false,
                        lines.len(),
                        lines.as_flattened(),
                    );
                },
                step,
            );
        }
    }

    let scaled = |scaling, scale| {
        move |a: &Operand, b: &Operand, d: &mut [u32]| {
            let scales = &[[scale; 4]; M + N];
            multiply_accumulate_scaled(
                scaling,
                Scaled { operand: a, scales },
                Scaled { operand: b, scales },
                d,
                N,
            );
        }
    };
    let decode =
        |operand: &mut Operand, side, lines: &[_]| operand.decode(side, e4m3, false, lines);
    report("mxf8f6f4", &operands(e4m3, K / 32), decode, scaled(Scaling::Mxf8f6f4, 125));
    let decode =
        |operand: &mut Operand, side, lines: &[_]| operand.decode_packed(side, false, lines);
    report("nvf4", &operands(Element::S8, K / 64), decode, scaled(Scaling::Nvf4, 0x35));
}
