use tilesim::Error;

use crate::kernel::Ptx;

#[test]
fn an_index_past_a_shared_buffer_is_caught_inside_shared_memory() {
    let store = |offset: i32| Ptx::new(&["", &format!("st.shared.u32 [SHARED+{offset}], 1;")]);
    store(508).run().unwrap();
    store(512).assert_finding("out-of-bounds", 2, "a write of bytes 512..516");
    store(-2048).assert_finding("out-of-bounds", 2, "a write of bytes -2048..-2044");
}

#[test]
fn a_global_access_outside_its_buffer_names_the_element() {
    Ptx::new(&["ld.global.u32 %r0, [INPUT+8]; STORE_R0"]).assert_finding(
        "out-of-bounds",
        1,
        "element [2] of input 0",
    );
    Ptx::new(&["st.global.u32 [OUTPUT-4], 0;"]).assert_finding(
        "out-of-bounds",
        1,
        "element [-1] of output 0",
    );
    Ptx::new(&["st.global.u32 [%d0], 0;"]).assert_finding(
        "out-of-bounds",
        1,
        "none of the kernel's buffers",
    );
}

#[test]
fn a_load_whose_value_is_not_used_does_not_happen() {
    Ptx::new(&["ld.global.u32 %r0, [INPUT+8];"]).run().unwrap();
}

#[test]
fn a_misaligned_access_is_illegal() {
    Ptx::new(&["st.shared.v2.u32 [SHARED+4], {1, 2};"]).assert_finding(
        "illegal-instruction",
        1,
        "multiple of 8",
    );
}

#[test]
fn tensor_memory_must_be_allocated_and_freed() {
    let alloc = "tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [SHARED], 32;";
    let free =
        "ld.shared.u32 %r1, [SHARED]; tcgen05.dealloc.cta_group::1.sync.aligned.b32 %r1, 32;";
    let store = |address| {
        format!(
            "tcgen05.st.sync.aligned.32x32b.x2.b32 [{address}], {{THREAD, 0}}; tcgen05.wait::st.sync.aligned;"
        )
    };
    Ptx::new(&[alloc, &store(30), free]).run().unwrap();
    Ptx::new(&[alloc, &store(31), free]).assert_finding("out-of-bounds", 2, "columns 31..33");
    Ptx::new(&[alloc, &store(32 << 16), free]).assert_finding(
        "illegal-instruction",
        2,
        "only lanes 0..32",
    );
    Ptx::new(&["", alloc]).assert_finding("resource-limit", 2, "without freeing");
    Ptx::new(&[alloc, &alloc.replace(", 32", ", 512")]).assert_finding(
        "deadlock",
        2,
        "512 free columns",
    );
}

#[test]
fn the_target_must_have_the_instruction_and_the_room() {
    Ptx::new(&["wgmma.fence.sync.aligned;"]).assert_finding(
        "illegal-instruction",
        1,
        "it needs `sm_90a`",
    );
    let tcgen05 = Ptx::new(&["tcgen05.wait::ld.sync.aligned;"]);
    Ptx { target: "h100", ..tcgen05 }.assert_finding("illegal-instruction", 1, "`.target sm_90a`");
    Ptx::new(&[]).threads(1056).assert_finding("resource-limit", 0, "1056 threads");
    Ptx::new(&[]).blocks(32, 32).assert_finding("resource-limit", 0, "32 blocks in a cluster");
}

#[test]
fn a_legal_instruction_that_does_not_run_is_unsupported() {
    let Err(Error::Unsupported(error)) = Ptx::new(&["", "txq.width.b32 %r0, [%d0];"]).run() else {
        panic!("it is not unsupported");
    };
    assert_eq!(
        error.to_string(),
        "tilesim does not support the PTX instruction `txq.width.b32`, used at kernel.py:2"
    );
}

#[test]
fn an_illegal_modifier_is_invalid() {
    for opcode in ["vadd.u32.u32.u16", "mul.rs.f64", "add.rna.f32"] {
        let refusal = Ptx::new(&["", &format!("{opcode} %r0, %r1, %r2;")]).run();
        let Err(Error::Invalid(message)) = refusal else { panic!("{opcode}: {refusal:?}") };
        assert!(message.contains(opcode) && message.ends_with("kernel.py:2"), "{message}");
    }
}

#[test]
fn malformed_ptx_is_invalid() {
    let Err(Error::Invalid(message)) = Ptx::new(&["add.s32 %r0, nowhere, 1;"]).run() else {
        panic!("accepted")
    };
    assert!(
        message.contains("`nowhere` is not declared") && message.ends_with("kernel.py:1"),
        "{message}"
    );
}
