use crate::kernel::Ptx;

/// A is all ones, each lane's part of B is its lane number, and C is 1000.
fn multiply(form: &str) -> Ptx {
    Ptx::new(&[&format!(
        "mov.b32 %r4, 0x01010101; mul.lo.u32 %r5, THREAD, %r4; mov.b32 %r6, 1000;
        mma.sync.aligned.{form} {{%r1, %r0, %r2, %r3}}, {{%r4, %r4, %r4, %r4}}, {{%r5, %r5}},
        {{%r6, %r6, %r6, %r6}}; STORE_R0"
    )])
}

#[test]
fn each_lane_gets_its_elements_of_the_product() {
    // A lane's second element is in column `2 * (lane % 4) + 1`, which four lanes hold.
    let column_sum = |column: u32| (4 * column..4 * column + 4).map(|lane| 8 * lane).sum::<u32>();
    let expected: Vec<_> = (0..32).map(|lane| 1000 + column_sum(2 * (lane % 4) + 1)).collect();
    assert_eq!(multiply("m16n8k32.row.col.satfinite.s32.u8.s8.s32").run().unwrap(), expected);
}

#[test]
fn a_column_major_lhs_and_part_of_a_warp_are_illegal() {
    assert!(multiply("m16n8k32.col.row.s32.s8.s8.s32").run().is_err());
    let partial = multiply("m16n8k32.row.col.s32.s8.s8.s32").threads(16);
    partial.assert_finding("illegal-instruction", 1, "all 32 threads");
}
