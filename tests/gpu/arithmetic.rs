//! Scalar and warp instructions that no record covers. The answers are worked out from the manual.

use crate::kernel::Ptx;

const DECLARATIONS: &str = ".reg .b8 byte; .reg .b16 half;";

fn ptx(text: &str) -> Ptx {
    Ptx::new(&[&format!("{DECLARATIONS} {text}; STORE_R0")])
}

/// `%r1`, `%r2` and `%r3` are loaded from memory, so that nothing is folded.
#[track_caller]
fn assert_gives(text: &str, operands: &[u32], expected: u32) {
    let load = "ld.global.u32 %r1, [INPUT]; ld.global.u32 %r2, [INPUT+4];
        ld.global.u32 %r3, [INPUT+8];";
    let mut kernel = ptx(&format!("{load} {text}"));
    kernel.input = [operands, &[0; 3]].concat();
    assert_eq!(kernel.run().unwrap()[0], expected, "{text} of {operands:x?}");
}

fn floats<const N: usize>(values: [f32; N]) -> [u32; N] {
    values.map(f32::to_bits)
}

#[test]
fn blackwell_narrows_to_four_six_and_eight_bits() {
    let four = "cvt.rn.satfinite.e2m1x2.f32 byte, %r1, %r2; cvt.u32.u8 %r0, byte";
    assert_gives(four, &floats([2.5, -0.75]), 0x4a);
    assert_gives(four, &floats([f32::NAN, f32::NEG_INFINITY]), 0x7f);
    assert_gives(&four.replace("rn", "rn.relu"), &floats([-1.0, 5.0]), 0x06);
    let pair = |form| format!("cvt.{form}.f32 half, %r1, %r2; cvt.u32.u16 %r0, half");
    assert_gives(&pair("rn.satfinite.e2m3x2"), &floats([1.125, -100.0]), 0x093f);
    assert_gives(&pair("rn.satfinite.e3m2x2"), &floats([1.125, -0.0625]), 0x0c21);
    assert_gives(&pair("rp.satfinite.ue8m0x2"), &floats([-3.0, f32::INFINITY]), 0x81fe);
    assert_gives(&pair("rz.satfinite.ue8m0x2"), &floats([3.0, 0.0]), 0x8000);
    assert_gives(&pair("rp.ue8m0x2"), &floats([f32::NAN, 1.0]), 0xff7f);
}

#[test]
fn blackwell_widens_from_four_six_and_eight_bits() {
    let widen = |form| format!("cvt.u16.u32 half, %r1; cvt.rn.{form} %r0, half");
    assert_gives("cvt.u8.u32 byte, %r1; cvt.rn.f16x2.e2m1x2 %r0, byte", &[0x7a], 0x4600_bc00);
    assert_gives(&widen("f16x2.e2m3x2"), &[0x093f], 0x3c80_c780);
    assert_gives(&widen("f16x2.e3m2x2"), &[0x0c21], 0x3c00_ac00);
    assert_gives(&widen("bf16x2.ue8m0x2"), &[0x8100], 0x4080_0040);
    let scaled = widen("scaled::n2::ue8m0.bf16x2.s2f6x2") + ", 0x8181";
    assert_gives(&scaled, &[0x7080], 0x40e0_c100);
}

#[test]
fn blackwell_takes_three_operands_and_pairs_of_f32() {
    let operands = floats([-7.0, f32::NAN, 3.0]);
    assert_gives("max.f32 %r0, %r1, %r2, %r3", &operands, 3f32.to_bits());
    assert_gives("max.abs.f32 %r0, %r1, %r2, %r3", &operands, 7f32.to_bits());
    assert_gives("min.NaN.f32 %r0, %r1, %r2, %r3", &operands, 0x7fff_ffff);
    let pairs = "mov.b64 %d0, {%r1, %r3}; fma.rn.f32x2 %d1, %d0, %d0, %d0; mov.b64 {%r4, %r5}, %d1;
        sub.rn.f32 %r0, %r4, %r5";
    assert_gives(pairs, &operands, 30f32.to_bits());
}

#[test]
fn hopper_refuses_blackwells_arithmetic() {
    for text in [
        "cvt.rn.satfinite.e2m1x2.f32 byte, %r1, %r2",
        "max.f32 %r0, %r1, %r2, %r3",
        "add.f32x2 %d0, %d1, %d2",
        "redux.sync.max.f32 %r0, %r1, -1",
    ] {
        let (kind, _, message) = Ptx { target: "h100", ..ptx(text) }.finding();
        assert!(kind == "illegal-instruction" && message.contains("Blackwell"), "{message}");
    }
}

#[test]
fn integers_saturate_pack_and_multiply_in_parts() {
    let minus = |value: u32| value.wrapping_neg();
    assert_gives("sub.sat.s32 %r0, %r1, %r2", &[minus(5), 0x7fff_ffff], 0x8000_0000);
    assert_gives("max.s16x2 %r0, %r1, %r2", &[0xffff_0002, 0x0001_8000], 0x0001_0002);
    assert_gives("min.relu.s16x2 %r0, %r1, %r2", &[0xffff_0002, 0x0001_0005], 2);
    assert_gives("mul24.hi.s32 %r0, %r1, %r2", &[0x12ff_ffff, 0x0003_0000], minus(3));
    assert_gives("sad.s32 %r0, %r1, %r2, %r3", &[minus(4), 3, 10], 17);
    assert_gives("dp4a.s32.u32 %r0, %r1, %r2, %r3", &[0xff02_0001, 0xff03_0904, 300], 55);
    assert_gives("dp2a.hi.u32.s32 %r0, %r1, %r2, %r3", &[0x0100_0002, 0xff03_0904, 300], 50);
    assert_gives(
        "cvt.pack.sat.s8.s32.b32 %r0, %r1, %r2, %r3",
        &[300, minus(2), 0xabcd],
        0xabcd_7ffe,
    );
    assert_gives("bmsk.clamp.b32 %r0, %r1, %r2", &[28, 40], 0xf000_0000);
    assert_gives("szext.wrap.s32 %r0, %r1, %r2", &[0x1c, 36], minus(4));
}

#[test]
fn comparisons_give_numbers_and_classes() {
    assert_gives("set.lt.f32.s32 %r0, %r1, %r2", &[1, 2], 1f32.to_bits());
    assert_gives("set.gt.u32.f16x2 %r0, %r1, %r2", &[0x3c00_bc00, 0], 0xffff_0000);
    assert_gives("slct.ftz.b32.f32 %r0, %r1, %r2, %r3", &[5, 6, 0x8000_0001], 5);
    let test = |class| format!("testp.{class}.f32 %p0, %r1; selp.b32 %r0, 1, 0, %p0");
    for (class, inside, outside) in [
        ("normal", 0, 1),
        ("subnormal", 0x8000_0001, 0),
        ("finite", 0x7f7f_ffff, 0x7f80_0000),
        ("notanumber", 0xffff_ffff, 0xff80_0000),
    ] {
        assert_gives(&test(class), &[inside], 1);
        assert_gives(&test(class), &[outside], 0);
    }
}

#[test]
fn a_warp_reduces_matches_and_votes_within_its_groups() {
    let lanes = |text| ptx(text).run().unwrap();
    let expected = |rule: fn(u32) -> u32| (0..32).map(rule).collect::<Vec<_>>();
    let eights =
        "and.b32 %r1, THREAD, 24; shl.b32 %r2, 255, %r1; redux.sync.add.u32 %r0, THREAD, %r2";
    assert_eq!(lanes(eights), expected(|lane| 28 + 8 * (lane & 24)));
    let signed = "sub.u32 %r1, THREAD, 5; redux.sync.min.s32 %r0, %r1, -1";
    assert_eq!(lanes(signed), expected(|_| -5i32 as u32));
    let sizes =
        "sub.u32 %r1, THREAD, 20; cvt.rn.f32.s32 %r1, %r1; redux.sync.max.abs.f32 %r0, %r1, -1";
    assert_eq!(lanes(sizes), expected(|_| 20f32.to_bits()));
    let fourths = "and.b32 %r1, THREAD, 3; match.any.sync.b32 %r0, %r1, -1";
    assert_eq!(lanes(fourths), expected(|lane| 0x1111_1111 << (lane & 3)));
    let halves = "and.b32 %r1, THREAD, 16; shl.b32 %r2, 0xffff, %r1; max.u32 %r1, THREAD, 15;";
    let all = format!("{halves} match.all.sync.b32 %r0, %r1, %r2");
    assert_eq!(lanes(&all), expected(|lane| if lane < 16 { 0xffff } else { 0 }));
    let uniform = format!(
        "{halves} setp.eq.u32 %p0, %r1, 20; vote.sync.uni.pred %p1, %p0, %r2; selp.b32 %r0, 1, 0, %p1"
    );
    assert_eq!(lanes(&uniform), expected(|lane| (lane < 16).into()));
}

#[test]
fn an_unwritten_value_spoils_what_is_computed_from_it() {
    let one_lane = "mov.b32 %r1, 0; setp.eq.u32 %p0, THREAD, 7; @%p0 ld.shared.u32 %r1, [SHARED];";
    let other_lanes = "selp.b32 %r0, 0, %r2, %p0";
    for text in ["redux.sync.max.u32 %r2, %r1, -1;", "match.any.sync.b32 %r2, %r1, -1;"] {
        ptx(&format!("{one_lane} {text} {other_lanes}")).assert_finding("uninitialized", 1, "");
    }
    for text in ["ex2.approx.f32 %r0, %r1", "add.rz.f32 %r0, %r1, %r1"] {
        ptx(&format!("{one_lane} {text}")).assert_finding("uninitialized", 1, "");
    }
    let masked =
        format!("{one_lane} shl.b32 %r1, %r1, 8; brev.b32 %r1, %r1; bfe.u32 %r0, %r1, 24, 8");
    assert_eq!(ptx(&masked).strict().run().unwrap(), [0; 32]);
}

#[test]
fn an_unwritten_part_of_a_packed_value_spoils_only_its_own_part() {
    let low_byte = "ld.shared.u8 %r1, [SHARED];";
    for (text, spoiled) in [
        ("add.sat.u8x4 %r0, %r1, %r1", 0xffu32),
        ("vabsdiff4.u32.s32.s32.sat %r0, %r1.b1011, %r1.b1111, %r1", 0xff_0000),
        ("vmax.s32.s32.s32 %r0.h1, %r1.b0, SHARED.b1, 0", 0xffff_0000),
        ("mov.b32 %r2, 1; cvt.rs.bf16x2.f32 %r0, %r2, %r2, %r1", 0xffff),
        (
            "mov.b32 %r2, 0; cvt.rs.satfinite.e4m3x4.f32 %r3, {%r2, %r1, %r2, %r2}, %r2; vadd4.u32.u32.u32 %r0, %r3, %r3, %r2",
            0xff_0000,
        ),
        ("cvt.u16.u32 half, %r1; cvt.rn.scaled::n2::ue8m0.bf16x2.e4m3x2 %r0, half, half", 0xffff),
    ] {
        let target = if text.contains(".u8x4") { "rtx5090" } else { "b200" };
        let keeping = |mask: u32| Ptx {
            target,
            ..ptx(&format!("{low_byte} {text}; and.b32 %r0, %r0, {mask}"))
        };
        keeping(spoiled).assert_finding("uninitialized", 1, "");
        assert!(keeping(!spoiled).strict().run().is_ok(), "{text}");
    }
    for text in ["clmad.hi.u64 %d0, %d0, %d0, 0", "fma.rz.f64 %d0, %d0, %d0, %d0"] {
        ptx(&format!("{low_byte} cvt.u64.u32 %d0, %r1; {text}; cvt.u32.u64 %r0, %d0"))
            .assert_finding("uninitialized", 1, "");
    }
}

#[test]
fn fns_counts_set_bits_in_both_directions() {
    let fns = "fns.b32 %r0, %r1, %r2, %r3";
    for (base, offset, position) in
        [(2, 1, 3), (2, -1, 1), (3, -1, 3), (3, 0, 3), (2, 0, -1), (3, 15, 31), (3, 16, -1)]
    {
        assert_gives(fns, &[0xaaaa_aaaa, base, offset as u32], position as u32);
    }
}
