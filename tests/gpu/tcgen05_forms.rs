//! Shifts, collector buffers, reducing loads and exclusive allocations, with their faults.

use tilesim::{Error, Report};

use crate::kernel::Ptx;
use crate::tcgen05_bench::{Block, LANE, Layout, SharedLayout, figure, run, run_as};

const K_MAJOR: &str = "smem.K.SW32.16";
const SHIFT: &str = "@%p1 tcgen05.shift.cta_group::1.down [%r0];";
/// It goes to the last lane of each quarter.
const REFILL: &str = "add.u32 %r9, %r0, 0x1f0000; @%p1 tcgen05.cp.cta_group::1.4x256b [%r9], %d0;";

/// Of unsigned bytes, with M = 128 and N = 8. A lies in columns 0 to 7, and D in 8 to 15.
fn mma(modifiers: &str, accumulates: u8) -> String {
    format!(
        "add.u32 %r9, %r0, 8; @%p1 tcgen05.mma.cta_group::1.kind::i8{modifiers} [%r9], [%r0], %d0, 0x8020020, {accumulates};"
    )
}

fn block() -> Block {
    Block::random(4096, 32)
}

/// With no waiver.
fn strictly(text: &str) -> Result<(Vec<Block>, Report), Error> {
    run_as(Ptx::strict, &[block()], None, SharedLayout::named(K_MAJOR).descriptor, text)
}

fn finding<T>(outcome: Result<T, Error>) -> String {
    match outcome.err() {
        Some(Error::Finding(finding)) => format!("{}: {}", finding.kind, finding.message),
        other => panic!("expected a finding, got {other:?}"),
    }
}

#[track_caller]
fn assert_is_proved(text: &str) {
    let verdict = strictly(text).unwrap_or_else(|error| panic!("{error}")).1.verdict.unwrap();
    assert!(verdict.deterministic, "{verdict}");
}

/// The rule that CUTLASS's example of `.ashift` has observed on a B200.
fn shifted(mut block: Block, column: usize) -> Block {
    for lane in (0..128).filter(|lane| lane % 32 != 31) {
        *block.bytes::<32>(lane * LANE + 32 * column) =
            *block.bytes((lane + 1) * LANE + 32 * column);
    }
    block
}

#[test]
fn a_shift_moves_eight_columns_within_each_quarter_of_each_block() {
    for (group, lane) in [(1, 0), (2, 32)] {
        let mut before = vec![block(); group];
        before[group - 1].tensor.reverse();
        let text =
            format!("@%p1 tcgen05.shift.down.cta_group::{group} [%r0+{}];", (lane << 16) + 8);
        for (after, before) in run(&before, None, 0, &text).unwrap().into_iter().zip(before) {
            assert!(after.tensor == shifted(before, 8).tensor);
        }
    }
    let shift = |offset| finding(strictly(&SHIFT.replace("%r0", &format!("%r0+{offset}"))));
    assert!(shift(16 << 16).starts_with("illegal-instruction: a shift must start at lane 0, 32"));
    assert!(shift(28).starts_with("out-of-bounds"));
}

#[test]
fn a_copy_of_four_rows_fills_the_lanes_that_cute_says() {
    let [sources, places] = [0, 1].map(|index| Layout::parse(figure("cp.4x256b")[index]));
    let (layout, mut expected) = (SharedLayout::named(K_MAJOR), block());
    for (row, byte) in (0..4).flat_map(|row| (0..32).map(move |byte| (row, byte))) {
        let address = places.at(sources.at(row + 4 * 8 * byte));
        *expected.bytes(address) = [expected.shared[layout.at(row, byte)]];
    }
    let after = strictly("@%p1 tcgen05.cp.cta_group::1.4x256b [%r0], %d0;").unwrap().0;
    assert!(after[0].tensor == expected.tensor);
}

/// Three taps of a convolution, with no wait: the manual's pipelines order them.
#[test]
fn an_mma_multiplies_a_before_it_is_shifted_and_refilled() {
    let (layout, mut expected, mut sums) =
        (SharedLayout::named(K_MAJOR), block(), [[0u32; 8]; 128]);
    let b: [[u8; 32]; 8] =
        std::array::from_fn(|row| std::array::from_fn(|k| expected.shared[layout.at(row, k)]));
    for _ in 0..3 {
        for (lane, sums) in sums.iter_mut().enumerate() {
            let a = *expected.bytes::<32>(lane * LANE);
            for (sum, b) in sums.iter_mut().zip(&b) {
                *sum += a.iter().zip(b).map(|(&a, &b)| u32::from(a) * u32::from(b)).sum::<u32>();
            }
            expected
                .bytes::<32>(lane * LANE + 32 * 8)
                .copy_from_slice(sums.map(u32::to_le_bytes).as_flattened());
        }
        expected = shifted(expected, 0);
        (0..4).for_each(|row| *expected.bytes((32 * row + 31) * LANE) = b[row]);
    }
    for (modifiers, shift) in [(".ashift", ""), ("", SHIFT)] {
        let text =
            [0, 1, 1].map(|accumulates| mma(modifiers, accumulates) + shift + REFILL).concat();
        let (after, report) = strictly(&text).unwrap_or_else(|error| panic!("{error}"));
        assert!(after[0].tensor == expected.tensor && report.verdict.unwrap().deterministic);
    }
}

#[test]
fn what_no_pipeline_orders_after_a_shift_or_before_it_races() {
    let whole_copy = "@%p1 tcgen05.cp.cta_group::1.128x256b [%r0], %d0;";
    let mma = &*mma("", 0);
    for parts in [[SHIFT, SHIFT], [REFILL, SHIFT], [SHIFT, whole_copy], [mma, REFILL]] {
        assert!(finding(strictly(&parts.concat())).starts_with("race"), "{parts:?}");
    }
    assert_is_proved(&[SHIFT, mma, SHIFT].concat());
}

#[test]
fn a_load_races_with_what_has_not_been_awaited() {
    let load = |column| {
        format!("tcgen05.fence::before_thread_sync; bar.sync 0; tcgen05.fence::after_thread_sync;
            tcgen05.ld.sync.aligned.32x32b.x1.b32 {{%r5}}, [%r1+{column}]; tcgen05.wait::ld.sync.aligned;")
    };
    let ws = "@%p1 tcgen05.mma.ws.cta_group::1.kind::i8 [%r0], %d0, %d0, 0x2100020, 0;";
    for text in [SHIFT, REFILL, &mma(".ashift", 0), ws] {
        let outcome = run(
            &[block()],
            None,
            SharedLayout::named(K_MAJOR).descriptor,
            &(text.to_owned() + &load(7)),
        );
        assert!(finding(outcome).starts_with("race"), "{text}");
        assert_is_proved(&(text.to_owned() + &load(16)));
    }
}

#[test]
fn unwritten_cells_move_with_a_shift_until_a_copy_refills_them() {
    let first_undefined = |lane: usize, text: &str| {
        let mut mask = block().zeroed();
        *mask.bytes(lane * LANE + 32 * 3) = [0xff];
        let descriptor = SharedLayout::named(K_MAJOR).descriptor;
        match run_as(Ptx::strict, &[block()], Some(&[mask]), descriptor, text).err()? {
            Error::Finding(finding) if finding.kind.to_string() == "uninitialized" => {
                finding.index.map(|index| index[0] / 32)
            }
            other => panic!("{other}"),
        }
    };
    assert_eq!([40, 63, 64].map(|lane| first_undefined(lane, SHIFT)), [Some(39), Some(62), None]);
    assert_eq!([62, 63].map(|lane| first_undefined(lane, REFILL)), [Some(62), None]);
}

#[test]
fn a_collector_buffer_is_reused_only_while_it_holds_the_operand() {
    let uses = |usages: &[&str]| {
        let modifier = |usage: &&str| {
            if usage.is_empty() { String::new() } else { format!(".collector::a::{usage}") }
        };
        String::from_iter(usages.iter().map(|usage| mma(&modifier(usage), 0)))
    };
    assert_is_proved(&uses(&["fill", "use", "lastuse", "", "fill", "fill", "lastuse"]));
    for (text, cause) in [
        (uses(&["use"]), "nothing has filled"),
        (uses(&["fill", "", "use"]), "has been discarded"),
        (uses(&["fill", "lastuse", "lastuse"]), "has been discarded"),
        (uses(&["fill"]) + SHIFT + &uses(&["use"]), "other values"),
    ] {
        let found = finding(strictly(&text));
        assert!(found.starts_with("illegal-instruction") && found.contains(cause), "{found}");
    }
}

#[test]
fn each_collector_buffer_of_b_has_its_own_fill_and_maximum_shift() {
    let ws = |usage: &str, max_shift: u32, shift: u64| {
        let (shape, mask) = (0x2100020 | max_shift << 30, shift << 56);
        format!(
            "@%p1 tcgen05.mma.ws.cta_group::1.kind::i8.collector::{usage} [%r0], %d0, %d0, {shape}, 0, {mask};"
        )
    };
    let fill = ws("b1::fill", 1, 0) + &ws("b0::discard", 0, 0);
    assert_is_proved(&(fill.clone() + &ws("b1::use", 1, 8)));
    assert!(finding(strictly(&(fill.clone() + &ws("b1::use", 1, 9)))).contains("maximum shift"));
    assert!(finding(strictly(&(fill + &ws("b3::use", 1, 0)))).contains("`b3`, which nothing"));
}

#[test]
fn the_reuse_of_a_collector_buffer_is_not_proved_if_another_thread_issues_mmas() {
    let other = "setp.eq.u32 %p3, THREAD, 32; add.u32 %r9, %r0, 16; add.u32 %r10, SHARED, 4088;
        @%p3 mbarrier.init.shared.b64 [%r10], 1; fence.mbarrier_init.release.cluster; bar.sync 0;
        @%p3 tcgen05.mma.cta_group::1.kind::i8 [%r9], [%r0], %d0, 0x8020020, 0;
        @%p3 tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.multicast::cluster::16b.b64 [%r10], 1;
        other: mbarrier.try_wait.parity.shared.b64 %p2, [%r10], 0; @!%p2 bra other;";
    let text = mma(".collector::a::fill", 0) + &mma(".collector::a::lastuse", 1) + other;
    let verdict = strictly(&text).unwrap_or_else(|error| panic!("{error}")).1.verdict.unwrap();
    assert!(verdict.to_string().contains("reuses a collector buffer"), "{verdict}");
}

#[test]
fn a_reducing_load_gives_each_thread_the_extreme_of_its_own_values() {
    const NAN: u32 = 0x7fff_ffff;
    let values = [1.5f32, -7.0, f32::NAN, 3.0].map(f32::to_bits);
    let forms = [
        ("max.f32", values[3]),
        ("min.f32", values[1]),
        ("max.abs.f32", 7f32.to_bits()),
        ("min.abs.f32", values[0]),
        ("min.NaN.f32", NAN),
        ("max.abs.NaN.f32", NAN),
        ("max.u32", values[1]),
        ("min.u32", values[0]),
        ("max.s32", values[2]),
        ("min.s32", values[1]),
    ];
    let mut before = block();
    for lane in 0..128 {
        let mut row = [values, [lane as u32; 4]];
        row[0].rotate_left(lane % 4);
        before.bytes::<32>(lane * LANE).copy_from_slice(
            row.map(|half| half.map(u32::to_le_bytes)).as_flattened().as_flattened(),
        );
    }
    let reduce = |column: usize, form: &str, split: &str| {
        format!("tcgen05.ld.red.sync.aligned.{form} {{%r9, %r10, %r11, %r12}}, %r13, [%r1]{split};
            tcgen05.wait::ld.sync.aligned; tcgen05.st.sync.aligned.32x32b.x2.b32 [%r1+{column}], {{%r13, %r9}};")
    };
    let plain = (8..)
        .step_by(2)
        .zip(forms)
        .map(|(column, form)| reduce(column, &format!("32x32b.x4.{}", form.0), ""));
    let text = String::from_iter(plain)
        + &reduce(28, "16x32bx2.x4.max.u32", ", 4")
        + "tcgen05.wait::st.sync.aligned;";
    let on_b300 = |kernel| Ptx { target: "b300", ..kernel };
    let mut after = run_as(on_b300, &[before], None, 0, &text).unwrap().0.remove(0);
    for lane in 0..128 {
        let mut word = |column: usize| u32::from_le_bytes(*after.bytes(lane * LANE + 32 * column));
        for (column, (form, expected)) in (8..).step_by(2).zip(forms) {
            assert_eq!([word(column), word(column + 1)], [expected, values[lane % 4]], "{form}");
        }
        assert_eq!(word(28), if lane % 32 < 16 { values[1] } else { lane as u32 - 16 });
    }
}

#[test]
fn the_b300_has_no_integer_kind() {
    let outcome =
        run_as(|kernel| Ptx { target: "b300", ..kernel }, &[block()], None, 0, &mma("", 0));
    assert!(finding(outcome).contains("kind::i8"));
}

#[test]
fn an_exclusive_allocation_has_any_multiple_of_32_columns_and_no_other_beside_it() {
    let alloc = |modifier, columns| {
        format!(
            "tcgen05.alloc{modifier}.cta_group::1.sync.aligned.shared::cta.b32 [SHARED], {columns};"
        )
    };
    let free = |modifier| {
        format!(
            "ld.shared.u32 %r0, [SHARED]; tcgen05.dealloc{modifier}.cta_group::1.sync.aligned.b32 %r0, 96;"
        )
    };
    let exclusive = &*alloc(".exclusive", 96);
    Ptx::new(&[exclusive, &free(".exclusive")]).run().unwrap();
    Ptx::new(&[&alloc("", 96)]).assert_finding("illegal-instruction", 1, "powers of two");
    Ptx::new(&[exclusive, &alloc("", 32)]).assert_finding("deadlock", 2, "");
    Ptx::new(&[&alloc("", 128), exclusive]).assert_finding("deadlock", 2, "");
    let mismatched = free("").replace("96", "64");
    Ptx::new(&[&alloc(".exclusive", 64), &mismatched]).assert_finding(
        "illegal-instruction",
        2,
        "`.exclusive`",
    );
}
