//! `cp.reduce.async.bulk` without a tensor map.

use crate::kernel::Ptx;

/// Leaves `%r0` in the thread's word of shared memory, and sets `%p0` in the first thread.
const STAGE_R0: &str = "mad.lo.u32 %r1, THREAD, 4, SHARED; st.shared.u32 [%r1], %r0;
    fence.proxy.async; bar.sync 0; setp.eq.u32 %p0, THREAD, 0;";

fn reduce(value: &str, operation: &str) -> Vec<u32> {
    let reduce = format!(
        "{value} {STAGE_R0}
        @%p0 cp.reduce.async.bulk.global.shared::cta.bulk_group.{operation} [OUTPUT], [SHARED], 16;
        cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;"
    );
    Ptx::new(&[&reduce]).blocks(5, 1).run().unwrap()[..5].to_vec()
}

#[test]
fn every_block_adds_to_the_same_words() {
    assert_eq!(reduce("add.u32 %r0, THREAD, %ctaid.x;", "add.u32"), [10, 15, 20, 25, 0]);
}

#[test]
fn the_type_gives_the_sign() {
    assert_eq!(reduce("sub.u32 %r0, THREAD, 1;", "max.s32"), [0, 0, 1, 2, 0]);
    assert_eq!(reduce("sub.u32 %r0, THREAD, 1;", "max.u32"), [u32::MAX, 0, 1, 2, 0]);
}

#[test]
fn a_float_add_keeps_subnormals() {
    for operation in ["add.f32", "add.noftz.f32"] {
        assert_eq!(reduce("add.u32 %r0, THREAD, 1;", operation), [5, 10, 15, 20, 0]);
    }
}
