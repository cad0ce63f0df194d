//! Holds every vector path that this CPU can run equal to the reference.

use fearless_simd::Level;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{RngSeed, TestRng};
use tilesim_isa::mma::{Element, Unit, WarpCore};
use tilesim_isa::number::Float::{self, Bf16, E2m1, E2m3, E3m2, E4m3, E5m2, F16, F32};

use super::reference::Line;
use super::*;
use crate::simd_levels;

const SCALINGS: [Scaling; 4] =
    [Scaling::Mxf8f6f4, Scaling::Mxf4Block32, Scaling::Mxf4Block16, Scaling::Nvf4];

fn elements() -> Vec<Element> {
    let floats = [F16, Bf16, E4m3, E5m2, E3m2, E2m3, E2m1].map(Element::Float);
    floats.into_iter().chain([Element::Tf32, Element::S8, Element::U8]).collect()
}

fn legal_arithmetics() -> Vec<Arithmetic> {
    let mut all = Vec::new();
    for (a, b) in elements().into_iter().flat_map(|a| elements().into_iter().map(move |b| (a, b))) {
        for d in [Accumulator::F32, Accumulator::F16, Accumulator::S32] {
            for unit in [Unit::Wgmma, Unit::Tcgen05, Unit::MmaSync(WarpCore::Ampere)] {
                all.extend([false, true].map(|saturate| Arithmetic { unit, a, b, d, saturate }));
            }
        }
    }
    all.retain(Arithmetic::is_legal);
    all
}

/// A distribution of floats that crowds around one exponent, and around the awkward fractions.
#[derive(Clone, Copy)]
struct Crowd {
    format: Float,
    field: i64,
    spread: i64,
    /// Chances out of 256.
    zeros: u32,
    negatives: u32,
    full_fractions: u32,
    specials: u32,
}

fn pick<T: Copy>(rng: &mut TestRng, choices: &[T]) -> T {
    choices[rng.random_range(0..choices.len())]
}

impl Crowd {
    fn new(rng: &mut TestRng, format: Float) -> Crowd {
        let (top, bias) = (1 << format.fields().0, format.bias().into());
        let anywhere = rng.random_range(0..top);
        let (lowest, highest) = moderate::EXPONENTS.into_inner();
        let edge =
            bias + i64::from(pick(rng, &[lowest - 1, lowest, lowest + 1, highest, highest + 1]));
        Crowd {
            format,
            field: pick(
                rng,
                &[
                    0,
                    top - 2,
                    bias,
                    bias,
                    bias * 3 / 5,
                    bias * 3 / 2,
                    anywhere,
                    anywhere,
                    edge,
                    edge,
                ],
            ),
            spread: pick(rng, &[0, 0, 1, 3, 12, top]),
            zeros: pick(rng, &[0, 0, 0, 32, 230]),
            negatives: pick(rng, &[0, 128, 128, 256]),
            full_fractions: pick(rng, &[0, 32, 256]),
            specials: pick(rng, &[0, 0, 0, 3]),
        }
    }

    /// A crowd of accumulators that is mostly near products of about `2^exponent`.
    fn for_sums(rng: &mut TestRng, format: Float, exponent: i64) -> Crowd {
        let crowd = Crowd::new(rng, format);
        let near = exponent + i64::from(format.bias()) + pick(rng, &[-24, -8, 0, 0, 3, 12, 26]);
        Crowd { field: pick(rng, &[near, near, near, crowd.field]), ..crowd }
    }

    fn exponent(self) -> i64 {
        self.field - i64::from(self.format.bias())
    }

    fn draw(self, rng: &mut TestRng) -> u32 {
        let Crowd { format, .. } = self;
        let [zero, negative, full, special] =
            [self.zeros, self.negatives, self.full_fractions, self.specials]
                .map(|chance| rng.random_range(0..256) < chance);
        let (exponent_bits, fraction_bits) = format.fields();
        let ones = (1 << fraction_bits) - 1;
        let random = rng.random::<u64>() & ones;
        let fraction = if full {
            ones
        } else {
            pick(rng, &[random, random, random, 0, 1 & ones, ones - (ones >> 1)])
        };
        let field = self.field + rng.random_range(-self.spread..=self.spread);
        let field = field.clamp(0, (1 << exponent_bits) - 1) as u64;
        let magnitude = match (special, zero) {
            (true, _) => pick(rng, &[format.infinity(), format.nan()]).unwrap_or(0),
            (_, true) => 0,
            _ => (field << fraction_bits | fraction).min(format.max_finite()),
        };
        (magnitude | if negative { format.sign_bit() } else { 0 }) as u32
    }
}

/// Random lines, and the exponent that they crowd around.
fn draw_lines(rng: &mut TestRng, element: Element, packed: bool, count: usize) -> (Vec<Line>, i64) {
    let crowd = Crowd::new(rng, if let Element::Float(format) = element { format } else { F32 });
    let (negate, width) = (rng.random(), element.bytes());
    // Halves that repeat, or repeat with the other sign, make products cancel.
    let mirror = pick(rng, &[None, None, Some(0), Some(crowd.format.sign_bit() as u32)]);
    let draw = |rng: &mut TestRng| match element {
        Element::S8 | Element::U8 => {
            let random = rng.random();
            pick(rng, &[random, random, 0x7f, 0x80, 0xff])
        }
        _ if packed => crowd.draw(rng) | crowd.draw(rng) << 4,
        // The bits above an fp6 or fp4 must be ignored.
        _ => crowd.draw(rng) | (rng.random::<u32>().unbounded_shl(crowd.format.bits())),
    };
    let lines = (0..count).map(|_| {
        let mut bytes = [0; 32];
        for pair in bytes.chunks_mut(2 * width) {
            let first = draw(rng);
            let second = mirror.map_or_else(|| draw(rng), |sign| first ^ sign);
            pair[..width].copy_from_slice(&first.to_le_bytes()[..width]);
            pair[width..].copy_from_slice(&second.to_le_bytes()[..width]);
        }
        Line { element, negate, packed, bytes }
    });
    (lines.collect(), crowd.exponent())
}

/// Decodes into an operand that held something else, by either way in.
fn operand(rng: &mut TestRng, side: Side, lines: &[Line]) -> Operand {
    let Line { element, negate, packed, .. } = lines[0];
    let bytes: Vec<_> = lines.iter().map(|line| line.bytes).collect();
    let mut operand = Operand::default();
    operand.decode(Side::B, Element::Float(E5m2), true, &[[0xff; 32]; 20]);
    if packed {
        operand.decode_packed(side, negate, &bytes);
    } else if rng.random() {
        operand.decode(side, element, negate, &bytes);
    } else {
        let width = element.bytes();
        let run = |k| bytes.iter().flat_map(move |line| &line[k * width..][..width]);
        let runs: Vec<u8> = (0..element.depth()).flat_map(run).copied().collect();
        operand.decode_transposed(side, element, negate, lines.len(), &runs);
    }
    operand
}

/// Runs `step` on every level. Elements between the rows of D must stay as they were.
fn compare(
    rng: &mut TestRng,
    (a, b): (&[Line], &[Line]),
    mut draw_c: impl FnMut(&mut TestRng) -> u32,
    reference: impl Fn(usize, usize, u32) -> u32,
    step: impl Fn(Level, &Operand, &Operand, &mut [u32], usize),
) {
    let stride = b.len() + pick(rng, &[0, 3]);
    let c: Vec<u32> = (0..(a.len() - 1) * stride + b.len()).map(|_| draw_c(rng)).collect();
    let mut expected = c.clone();
    for (i, row) in expected.chunks_mut(stride).enumerate() {
        for (j, c) in row[..b.len()].iter_mut().enumerate() {
            *c = reference(i, j, *c);
        }
    }
    let (mut a, mut b) = (operand(rng, Side::A, a), operand(rng, Side::B, b));
    for level in simd_levels() {
        a.unpack(level);
        b.unpack(level);
        let mut d = c.clone();
        step(level, &a, &b, &mut d, stride);
        if let Some(at) = d.iter().zip(&expected).position(|(got, expected)| got != expected) {
            let (i, j) = (at / stride, at % stride);
            panic!(
                "{level:?}: D[{i}, {j}] went from {:#x} to {:#x}, not {:#x}",
                c[at], d[at], expected[at]
            );
        }
    }
}

fn shape(rng: &mut TestRng) -> (usize, usize) {
    (pick(rng, &[1, 7, 16, 18]), pick(rng, &[8, 16, 24, 32]))
}

fn check(arithmetic: Arithmetic, rng: &mut TestRng) {
    let (rows, columns) = shape(rng);
    let (a, a_exponent) = draw_lines(rng, arithmetic.a, false, rows);
    let (b, b_exponent) = draw_lines(rng, arithmetic.b, false, columns);
    let format = if arithmetic.d == Accumulator::F16 { F16 } else { F32 };
    let crowd = Crowd::for_sums(rng, format, a_exponent + b_exponent);
    let draw_c = |rng: &mut TestRng| match arithmetic.d {
        Accumulator::F32 => crowd.draw(rng),
        Accumulator::F16 => crowd.draw(rng) | rng.random::<u32>() << 16,
        Accumulator::S32 => {
            pick(rng, &[0, i32::MIN]).wrapping_add(rng.random_range(-99_999..99_999)) as u32
        }
    };
    compare(
        rng,
        (&a, &b),
        draw_c,
        |i, j, c| reference::step(arithmetic, a[i], b[j], c),
        |level, a, b, d, stride| step(level, arithmetic, a, b, d, stride),
    );
}

fn check_scaled(scaling: Scaling, rng: &mut TestRng) {
    let (rows, columns) = shape(rng);
    let mut draw_side = |count| {
        let format =
            if scaling.is_packed() { E2m1 } else { pick(rng, &[E4m3, E5m2, E3m2, E2m3, E2m1]) };
        let (lines, exponent) = draw_lines(rng, Element::Float(format), scaling.is_packed(), count);
        let crowd = Crowd::new(rng, scaling.scale_format());
        let scales: Vec<_> = (0..count).map(|_| [(); 4].map(|()| crowd.draw(rng) as u8)).collect();
        (lines, scales, exponent + crowd.exponent())
    };
    let (a, a_scales, a_exponent) = draw_side(rows);
    let (b, b_scales, b_exponent) = draw_side(columns);
    let crowd = Crowd::for_sums(rng, F32, a_exponent + b_exponent);
    compare(
        rng,
        (&a, &b),
        |rng| crowd.draw(rng),
        |i, j, c| reference::scaled_step(scaling, (a[i], a_scales[i]), (b[j], b_scales[j]), c),
        |level, a, b, d, stride| {
            let a = Scaled { operand: a, scales: &a_scales };
            scaled_step(level, scaling, a, Scaled { operand: b, scales: &b_scales }, d, stride);
        },
    );
}

/// Every legal combination, with the few wide ones as likely as the many narrow ones.
fn arithmetics() -> impl Strategy<Value = Arithmetic> {
    let (narrow, wide): (Vec<_>, Vec<_>) =
        legal_arithmetics().into_iter().partition(|it| it.a.bytes() == 1);
    prop_oneof![select(narrow), select(wide)]
}

fn rngs() -> impl Strategy<Value = TestRng> {
    Just(()).prop_perturb(|(), rng| rng)
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 8 * ProptestConfig::default().cases,
        rng_seed: RngSeed::Fixed(2),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn vector_paths_equal_the_reference(arithmetic in arithmetics(), mut rng in rngs()) {
        check(arithmetic, &mut rng);
    }

    #[test]
    fn scaled_vector_paths_equal_the_reference(scaling in select(&SCALINGS), mut rng in rngs()) {
        check_scaled(scaling, &mut rng);
    }
}

#[test]
fn ordinary_data_takes_the_shortest_path_and_never_needs_the_reference() {
    let values = [0.0, 1.0, -0.37, 3.0, 2e-6, 0.0, 0.02, -1.5, 0.0];
    let cases =
        [(F16, 1.0), (F16, 1e-5), (F16, 0.0), (Bf16, 1e-9), (Bf16, 0.0), (E4m3, 1.0), (E5m2, 1.0)];
    for (format, scale) in cases {
        let element = Element::Float(format);
        let encode = |value: &f64| {
            format.encode(value * scale).to_le_bytes().into_iter().take(element.bytes())
        };
        let bytes: Vec<u8> = values.iter().cycle().flat_map(encode).take(16 * 32).collect();
        let [a, b] = &[Side::A, Side::B].map(|side| {
            let mut operand = Operand::default();
            operand.decode(side, element, false, bytes.as_chunks().0);
            operand
        });
        assert!(a.is_moderate && b.is_moderate, "{format:?} times {scale}");
        let arithmetic = Arithmetic {
            unit: Unit::Tcgen05,
            a: element,
            b: element,
            d: Accumulator::F32,
            saturate: false,
        };
        let reference = &|i, j, _| panic!("{format:?} times {scale} was declined at {i}, {j}");
        let mut sweep =
            Sweep { rows: 16, columns: 16, d: &mut [0; 256], row_stride: 16, reference };
        assert_eq!(moderate::run(Level::new(), &mut sweep, [a, b], arithmetic.alignment()), []);
        let mut a = a.clone();
        a.is_moderate = false;
        float::run(Level::new(), sweep, &a, b, arithmetic.alignment(), false);
    }
}

/// Products near the top of their binade, whose sum is about as wide as an i32 or wider.
#[test]
fn sums_near_the_width_of_an_i32_equal_the_reference() {
    let rng = &mut TestRng::deterministic_rng(Default::default());
    for format in [F16, Bf16, E4m3, E5m2].into_iter().cycle().take(400) {
        let element = Element::Float(format);
        let (unit, d) = (Unit::Tcgen05, Accumulator::F32);
        let arithmetic = Arithmetic { unit, a: element, b: element, d, saturate: false };
        let [a, b] = [(); 2].map(|()| {
            let (negate, smaller) = (rng.random(), pick(rng, &[0, 1, 8, 32]));
            let mut draw = |_| {
                let below =
                    if rng.random_range(0..32) < smaller { rng.random_range(1..8) } else { 1 };
                (format.encode(2.0) - below).to_le_bytes().into_iter().take(element.bytes())
            };
            let bytes = Vec::from_iter((0..element.depth()).flat_map(&mut draw));
            [Line { element, negate, packed: false, bytes: bytes.try_into().unwrap() }]
        });
        compare(
            rng,
            (&a, &b),
            |rng| rng.random_range(-2.0..2f32).to_bits(),
            |i, j, c| reference::step(arithmetic, a[i], b[j], c),
            |level, a, b, d, stride| step(level, arithmetic, a, b, d, stride),
        );
    }
}

#[test]
fn a_sum_too_large_for_an_i32_of_units_is_exact() {
    let element = Element::Float(F16);
    let arithmetic = Arithmetic {
        unit: Unit::Wgmma,
        a: element,
        b: element,
        d: Accumulator::F32,
        saturate: false,
    };
    let almost_two = 2.0 - 2f64.powi(-10);
    let bytes = (F16.encode(almost_two) as u16).to_le_bytes().repeat(16);
    for (negate, sign) in [(false, 1.0), (true, -1.0)] {
        let (mut a, mut b) = (Operand::default(), Operand::default());
        a.decode(Side::A, element, negate, bytes.as_chunks().0);
        b.decode(Side::B, element, false, bytes.as_chunks().0);
        for level in simd_levels() {
            let mut d = [F32.encode(sign * 1.875) as u32];
            step(level, arithmetic, &a, &b, &mut d, 1);
            assert_eq!(F32.decode(d[0].into()), sign * (16.0 * almost_two * almost_two + 1.875));
        }
    }
}
