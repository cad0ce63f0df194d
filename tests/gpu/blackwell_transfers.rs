//! Byte matrices and `tcgen05.cp`, against the layouts in CUTLASS's `copy_traits_sm100.hpp`.

use crate::kernel::Ptx;
use crate::tcgen05_bench::Layout;

/// Makes byte `i` of the first 256 of shared memory `i`, and points `%r1` at the lane's row.
const FILL: &str = "mad.lo.u32 %r2, THREAD, 0x08080808, 0x03020100; add.u32 %r3, %r2, 0x04040404;
    mad.lo.u32 %r1, THREAD, 8, SHARED; st.shared.v2.u32 [%r1], {%r2, %r3}; bar.sync 0;
    mad.lo.u32 %r1, THREAD, 16, SHARED;";

fn cute(layout: &str, coordinate: u32) -> u32 {
    Layout::parse(layout).at(coordinate as usize) as u32
}

/// The byte of the matrices that a thread's byte number `value` is, in both instructions.
fn fragment(thread: u32, value: u32) -> u32 {
    cute("(4,8):(32,1)", thread) + cute("(2,2,2):(16,8,128)", value)
}

fn bytes(words: Vec<u32>) -> Vec<u8> {
    words.into_iter().flat_map(u32::to_le_bytes).collect()
}

#[test]
fn ldmatrix_of_bytes_is_sm100_u8x8_ldsm_t() {
    // CUTLASS regroups the two registers after the instruction.
    let load = format!(
        "{FILL} ldmatrix.sync.aligned.m16n16.x1.trans.shared.b8 {{%r2, %r3}}, [%r1];
        prmt.b32 %r4, %r2, %r3, 0x5410; prmt.b32 %r5, %r2, %r3, 0x7632;
        mad.wide.u32 %d0, THREAD, 8, OUTPUT; st.global.v2.u32 [%d0], {{%r4, %r5}};"
    );
    let kernel = Ptx { output_words_per_thread: 2, ..Ptx::new(&[&load]) };
    let logical =
        |byte: u8| cute("(2,2,4):(16,128,32)", u32::from(byte) / 16) + u32::from(byte) % 16;
    let loaded: Vec<_> = bytes(kernel.run().unwrap()).into_iter().map(logical).collect();
    assert_eq!(loaded, Vec::from_iter((0..256).map(|at| fragment(at / 8, at % 8))));
    Ptx { target: "h100", ..kernel }.assert_finding("illegal-instruction", 1, "Blackwell");
}

#[test]
fn stmatrix_of_bytes_is_sm100_u8x8_stsm_t() {
    let store = format!(
        "{FILL} stmatrix.sync.aligned.m16n8.x2.trans.shared.b8 [%r1], {{%r2, %r3}};
        mad.lo.u32 %r1, THREAD, 8, SHARED; ld.shared.v2.u32 {{%r4, %r5}}, [%r1];
        mad.wide.u32 %d0, THREAD, 8, OUTPUT; st.global.v2.u32 [%d0], {{%r4, %r5}};"
    );
    let stored = bytes(Ptx { output_words_per_thread: 2, ..Ptx::new(&[&store]) }.run().unwrap());
    let places = stored.into_iter().map(|at| fragment(u32::from(at) / 8, u32::from(at) % 8));
    assert_eq!(Vec::from_iter(places), Vec::from_iter(0..256));
}

#[test]
fn a_copy_to_tensor_memory_gives_each_narrow_element_a_byte() {
    // Every row reads the same eight rows of shared memory, whose padding stays unwritten.
    let copy = |format: &str| {
        let text = format!(
            "setp.eq.u32 %p0, THREAD, 0; add.u32 %r2, SHARED, 256; add.u32 %r3, SHARED, 264;
            and.b32 %r1, THREAD, 7; mad.lo.u32 %r1, %r1, 16, SHARED; st.shared.u32 [%r1], 0x87654321;
            @%p0 mbarrier.init.shared.b64 [%r2], 1; tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [%r3], 32;
            fence.proxy.async; bar.sync 0; ld.shared.u32 %r4, [%r3];
            shr.u32 %r5, SHARED, 4; cvt.u64.u32 %d0, %r5;
            @%p0 tcgen05.cp.cta_group::1.32x128b.warpx4.b8x16.{format} [%r4], %d0;
            @%p0 tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [%r2];
            wait: mbarrier.try_wait.parity.shared.b64 %p1, [%r2], 0; @!%p1 bra wait;
            tcgen05.ld.sync.aligned.32x32b.x1.b32 {{%r0}}, [%r4]; tcgen05.wait::ld.sync.aligned;
            STORE_R0 tcgen05.dealloc.cta_group::1.sync.aligned.b32 %r4, 32;"
        );
        Ptx::new(&[&text]).run().unwrap()
    };
    assert_eq!(copy("b4x16_p64"), [u32::from_le_bytes([1 << 2, 2 << 2, 3 << 2, 4 << 2]); 32]);
    assert_eq!(copy("b6x16_p32"), [u32::from_le_bytes([0x21, 0x0c, 0x14, 0x19]); 32]);
}
