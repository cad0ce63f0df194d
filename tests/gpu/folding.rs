//! Folding, sharing, register allocation and the vector loops must not change what a program computes.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::kernel::Ptx;

type Rule = (&'static str, fn(u32, u32) -> u32);

/// `D`, `A` and `B` stand for the destination and the operands.
const RULES: &[Rule] = &[
    ("add.u32 D, A, B;", u32::wrapping_add),
    ("sub.u32 D, A, B;", u32::wrapping_sub),
    ("mul.lo.u32 D, A, B;", u32::wrapping_mul),
    ("mul.hi.s32 D, A, B;", |a, b| ((i64::from(a as i32) * i64::from(b as i32)) >> 32) as u32),
    ("div.u32 D, A, B;", |a, b| a.checked_div(b).unwrap_or(u32::MAX)),
    ("rem.u32 D, A, B;", |a, b| a.checked_rem(b).unwrap_or(u32::MAX)),
    ("and.b32 D, A, B;", |a, b| a & b),
    ("or.b32 D, A, B;", |a, b| a | b),
    ("xor.b32 D, A, B;", |a, b| a ^ b),
    ("shl.b32 D, A, B;", |a, b| a.unbounded_shl(b)),
    ("shr.u32 D, A, B;", |a, b| a.unbounded_shr(b)),
    ("shr.s32 D, A, B;", |a, b| (a as i32).unbounded_shr(b) as u32),
    ("min.s32 D, A, B;", |a, b| (a as i32).min(b as i32) as u32),
    ("cvt.s32.s8 D, A;", |a, _| a as i8 as u32),
    ("cvt.u32.u16 D, A;", |a, _| a & 0xffff),
    ("setp.lt.s32 %p0, A, B; selp.b32 D, 1, 0, %p0;", |a, b| u32::from((a as i32) < b as i32)),
    ("setp.ne.u32 %p0, A, 0; mov.b32 %r8, B; @%p0 mov.b32 %r8, A; mov.b32 D, %r8;", |a, b| {
        if a != 0 { a } else { b }
    }),
    ("mov.b32 {%r8, %r9}, A; mov.b32 {%r10, _}, B; mov.b32 D, {%r9, %r10};", |a, b| {
        (a >> 16) | (b << 16)
    }),
    ("mov.b32 {%r8, %r9, %r10, %r11}, A; mov.b16 %r8, {%r9, %r10}; cvt.u32.u16 D, %r8;", |a, _| {
        (a >> 8) & 0xffff
    }),
    ("mov.b64 %d0, {A, B}; shr.u64 %d0, %d0, 8; mov.b64 {D, _}, %d0;", |a, b| (a >> 8) | (b << 24)),
    ("mul.wide.s32 %d0, A, B; add.s64 %d0, %d0, -1; mov.b64 {_, D}, %d0;", |a, b| {
        ((i64::from(a as i32) * i64::from(b as i32) - 1) >> 32) as u32
    }),
];

const REGISTERS: usize = 4;

fn word() -> impl Strategy<Value = u32> {
    prop_oneof![
        0..3u32,
        (0..32u32).prop_map(|bit| 1 << bit),
        (0..32u32).prop_map(|bit| u32::MAX >> bit),
        any::<u32>()
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(0), failure_persistence: None, ..ProptestConfig::with_cases(600) })]

    #[test]
    fn random_programs_agree_with_plain_rust(
        steps in prop::collection::vec((0..RULES.len(), [0..REGISTERS, 0..REGISTERS, 0..REGISTERS], prop::option::of(word())), 1..16),
        input in prop::collection::vec(word(), 32),
        constant in word(),
        iterations in 0..3u32,
    ) {
        let mut body = String::new();
        for &(rule, [d, a, b], immediate) in &steps {
            let b = immediate.map_or(format!("%r{b}"), |value| value.to_string());
            body += &RULES[rule].0.replace('D', &format!("%r{d}")).replace('A', &format!("%r{a}")).replace('B', &b);
        }
        if iterations > 0 {
            body = format!("again: {body} add.u32 %r12, %r12, 1; setp.lt.u32 %p1, %r12, {iterations}; @%p1 bra again;");
        }
        let text = format!(
            "mad.wide.u32 %d1, THREAD, 4, INPUT; ld.global.u32 %r0, [%d1]; ld.global.u32 %r1, [INPUT];
             mov.u32 %r2, THREAD; mov.u32 %r3, {constant}; mov.u32 %r12, 0; {body}
             mad.lo.u32 %r0, %r0, 31, %r1; mad.lo.u32 %r0, %r0, 31, %r2; mad.lo.u32 %r0, %r0, 31, %r3; STORE_R0"
        );
        let expected = (0..32).map(|lane| {
            let mut r = [input[lane], input[0], lane as u32, constant];
            for &(rule, [d, a, b], immediate) in (0..iterations.max(1)).flat_map(|_| &steps) {
                r[d] = RULES[rule].1(r[a], immediate.unwrap_or(r[b]));
            }
            r.into_iter().fold(0u32, |hash, value| hash.wrapping_mul(31).wrapping_add(value))
        });
        let expected = Vec::from_iter(expected);
        prop_assert_eq!(Ptx { input, ..Ptx::new(&[&text]) }.run().unwrap(), expected);
    }
}
