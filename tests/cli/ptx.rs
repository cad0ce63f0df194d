//! `tilesim run` on PTX launches.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use super::{Folder, Outcome};

const LAUNCH: &str =
    r#"{"entry": "k", "grid": [1], "block": [32], "params": [{"scratch_bytes": 4}]}"#;

/// The body starts on line 5, and has `%r0` to `%r3`, `%p` and the parameter `out`.
fn run_with(launch: &str, architecture: &str, body: &str, options: &str) -> Outcome {
    let module = format!(
        ".version 8.7\n.target {architecture}\n.address_size 64\n\
         .entry k(.param .u64 out) .maxntid 64 {{ .reg .b32 %r<4>; .reg .pred %p;\n{body}\n}}"
    );
    Folder::new()
        .with("k.json", launch)
        .with("k.ptx", module)
        .tilesim(&format!("run k.json {options}"))
}

fn run(body: &str) -> Outcome {
    run_with(LAUNCH, "sm_90a", body, "--target h100 --step-limit 5000")
}

fn array(path: &Path, name: &str) -> Vec<u8> {
    let mut archive = zip::ZipArchive::new(File::open(path).unwrap()).unwrap();
    let mut bytes = Vec::new();
    archive.by_name(&format!("{name}.npy")).unwrap().read_to_end(&mut bytes).unwrap();
    npyz::NpyFile::new(&bytes[..]).unwrap().into_vec().unwrap()
}

#[test]
fn the_output_has_every_buffer_as_an_h100_left_it() {
    let recorded =
        Path::new(env!("CARGO_MANIFEST_DIR")).join("conformance/golden/h100-ptx/tma_matmul_bf16");
    let folder = Folder::new();
    let outcome =
        folder.tilesim(&format!("run {}.json --target h100 -o out.npz", recorded.display()));
    assert_eq!((outcome.status, &*outcome.stderr), (0, ""));
    for (own, theirs) in [("arg0", "arg0"), ("arg1", "arg1"), ("arg2", "arg2_after")] {
        assert!(
            array(&folder.path("out.npz"), own) == array(&recorded.with_extension("npz"), theirs)
        );
    }
}

#[test]
fn malformed_ptx_gets_its_line_and_column() {
    run("  add.s32 %r0, %r1 %r2;")
        .assert_fails(2, "k.ptx:5:20: malformed PTX: expected `,` or `;`");
    run("\n frobnicate %r0;").assert_fails(2, "k.ptx:6:2: malformed PTX: PTX has no instruction");
    run("add.s32 %r4, 1, 1;")
        .assert_fails(2, "k.ptx:5:1: malformed PTX: `add.s32`: register `%r4`");
    run("bra nowhere;").assert_fails(2, "label `nowhere` is not defined");
    run("{").assert_fails(2, "k.ptx:6:2: malformed PTX");
    run("{ .reg .b64 t; txq.width.b32 %r0, [t]; }")
        .assert_fails(3, "`txq.width.b32`, used at k.ptx:5");
}

#[test]
fn what_a_target_lacks_is_refused_even_if_it_never_runs() {
    let fence = "ret; wgmma.fence.sync.aligned;";
    assert_eq!(run(fence).status, 0);
    run_with(LAUNCH, "sm_90", fence, "--target h100")
        .assert_fails(1, "not supported on `.target sm_90`");
    run_with(LAUNCH, "sm_100a", fence, "--target b200").assert_fails(1, "it needs `sm_90a`");
    run_with(LAUNCH, "sm_90a", "", "--target b200").assert_fails(1, "cannot run on this chip");
    run("tcgen05.wait::ld.sync.aligned;").assert_fails(1, "`ptxas` would refuse");
    assert_eq!(run_with(LAUNCH, "sm_80", "", "--target b200").status, 0);
}

#[test]
fn a_launch_that_does_not_fit_says_where() {
    for (old, new, cause) in [
        ("\"k\"", "\"j\"", r#"no entry `j`; its entries are ["k"]"#),
        ("[32]", "[128]", "`k` has `.maxntid` [64, 1, 1]"),
        ("[1]", "[]", "the grid must have 1 to 3 positive sizes"),
        ("scratch_bytes", "s32", "parameter 0 (`out`) of `k`: it is `.u64` with 8 bytes"),
        ("scratch_bytes", "s33", "unknown variant `s33`"),
        ("\"grid", "\"version\": 2, \"grid", "format version 2"),
        ("]}", "", "EOF while parsing"),
        (r#""scratch_bytes": 4"#, r#""buffer": "x", "dtype": "f32", "shape": []"#, "k.npz"),
    ] {
        run_with(&LAUNCH.replace(old, new), "sm_90", "", "--target h100").assert_fails(2, cause);
    }
    run_with(LAUNCH, "sm_90", "", "").assert_fails(2, "needs --target");
    run_with(LAUNCH, "sm_90", "", "--target tpu-v4").assert_fails(2, "PTX runs on a GPU");
}

#[test]
fn loops_that_never_end() {
    run("again: add.s32 %r0, %r0, 1; setp.ne.s32 %p, %r0, 0; @%p bra again;")
        .assert_fails(1, "step limit of 5000 instructions");
    run("again: bra again;").assert_fails(1, "error[deadlock]");
}

#[test]
fn registers_survive_an_irreducible_loop_and_a_call() {
    // Odd lanes enter the loop in its middle. Each half adds to `%r1` until it reaches 20.
    let body = "
        mov.u32 %r0, %tid.x; and.b32 %r2, %r0, 1; setp.eq.u32 %p, %r2, 1; mov.u32 %r1, 0; @%p bra second;
        first: add.u32 %r1, %r1, 3; setp.ge.u32 %p, %r1, 20; @%p bra done;
        second: call (%r1), plus, (%r1, 4); setp.lt.u32 %p, %r1, 20; @%p bra first;
        done: setp.ne.u32 %p, %r1, 21; @%p trap; ret; }
        .func (.reg .b32 sum) plus(.reg .b32 a, .reg .b32 b) { add.u32 sum, a, b; ret;";
    let outcome = run(body);
    assert_eq!((outcome.status, &*outcome.stderr), (0, ""));
    run(&body.replace("21", "22")).assert_fails(1, "executed `trap`");
}

#[test]
fn a_launch_shows_its_verdict_and_can_require_it() {
    let run = |options| run_with(LAUNCH, "sm_90a", "ret;", &format!("--target h100 {options}"));
    assert!(run("--require deterministic").stdout.contains("verdict: deterministic\n"));
    assert_eq!(run("--json --schedules 4").json()[0]["verdict"]["deterministic"], true);
    run("--checks off --require deterministic").assert_fails(1, "error[unproved]");
    run("--require fast").assert_fails(2, "'fast'");
}
