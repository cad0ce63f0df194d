"""Atomics whose results are unused run side by side, to the outcome of a run on one thread."""

import random

import numpy as np
import pytest

import tilesim

# A strong load keeps a launch on one thread, even if it is never executed.
IN_TURN = "@never ld.relaxed.gpu.global.u32 r0, [sums];"

UPDATES = {
    np.float32: ["add.f32 [at], f"] * 3,
    np.float64: ["add.f64 [at], d"],
    np.float16: ["add.noftz.f16 [at], h"],
    np.int32: ["add.u32 [at], v", "max.s32 [at], v", "xor.b32 [at], v"],
    np.int64: ["add.u64 [at], w", "min.s64 [at], w"],
}
WORDS = ["thread", "block", "0", "v", "id"]
GUARDS = ["", "", "@first", "@odd", "@leader"]
# Whatever else a kernel does, with the sums or between them.
BETWEEN = [
    *["bar.sync 0;"] * 4,
    "st.global.u32 [own], v;",
    "ld.global.u32 r0, [own]; add.u32 v, v, r0;",
    "mov.f32 f, 0f00000000;",
    "@odd bra end;",
    "{ mov.u32 r0, 0; again: add.u32 r0, r0, 1; setp.lt.u32 p, r0, 150; @p bra again; }",
    "{ and.b32 r0, v, 127; again: add.u32 r0, r0, 1; setp.lt.u32 p, r0, 150; @p bra again; }",
    "@first st.global.u32 [others], 1;",
    "@first st.global.u32 [others], block;",
    "ld.global.u32 r0, [sums]; st.global.u32 [own], r0;",
    "@first st.global.u32 [sums+8], 0;",
    "ld.shared.f32 f, [unwritten]; mov.b32 v, f;",
    "red.shared.add.u32 [unwritten+4], 1;",
]


def kernel(lines, reference):
    return f""".version 8.7
        .target sm_90a
        .address_size 64
        .shared .align 4 .b8 unwritten[8];
        .entry k(.param .u64 a, .param .u64 b) {{
            .reg .b32 r0, thread, block, id, v, i; .reg .b64 sums, others, own, at, w;
            .reg .f32 f; .reg .f64 d; .reg .b16 h; .reg .pred p, never, first, odd, leader;
            ld.param.u64 sums, [a]; ld.param.u64 others, [b];
            mov.u32 thread, %tid.x; mov.u32 block, %ctaid.x; mad.lo.u32 id, block, 96, thread;
            mad.wide.u32 own, id, 4, others; add.u64 own, own, 4;
            mad.lo.u32 v, id, 2654435761, 12345; shr.u32 v, v, 9; cvt.u64.u32 w, v;
            cvt.rn.f32.u32 f, v; mul.f32 f, f, 0f33800001; rcp.rn.f32 f, f;
            cvt.f64.f32 d, f; rcp.rn.f64 d, d; cvt.rn.f16.f64 h, d;
            setp.eq.u32 never, v, -1; setp.eq.u32 first, thread, 0;
            mov.u32 r0, %laneid; setp.eq.u32 leader, r0, 5;
            and.b32 r0, v, 1; setp.eq.u32 odd, r0, 1; {IN_TURN if reference else ""}
            {chr(10).join(lines)}
            end: ret;
        }}"""


def atomic(draw, dtype):
    update, size = draw.choice(UPDATES[dtype]), np.dtype(dtype).itemsize
    if draw.random() < 0.5:
        instruction = f"red.{draw.choice(['relaxed', 'release'])}.gpu.global.{update}"
    else:
        result = {2: ".b16", 4: ".b32", 8: ".b64"}[size]
        instruction = f"atom.{draw.choice(['relaxed', 'acq_rel'])}.gpu.global.{update}"
        instruction = instruction.replace(" [", " old, [")
    declared = f".reg {result} old;" if instruction.startswith("atom") else ""
    line = (
        f"and.b32 r0, {draw.choice(WORDS)}, 255; mad.wide.u32 at, r0, {size}, sums;"
        f" add.u64 at, at, {draw.choice([0, 256, 512]) * size};"
        f" {draw.choice(GUARDS)} {instruction};"
    )
    if draw.random() < 0.3:
        test = f"add.u32 i, i, 1; setp.lt.u32 p, i, {draw.choice([2, 3, 7])};"
        line = f"mov.u32 i, 0; again: {line} {test} @p bra again;"
    return f"{{ {declared} {line} }}"


def outcome(lines, dtype, reference, grid, **options):
    sums, others = np.zeros(768, dtype), np.zeros(1 + 96 * grid, np.uint32)
    text = kernel(lines, reference)
    run = tilesim.run_ptx(
        text, "h100", entry="k", grid=grid, block=96, args=[sums, others], **options
    )
    findings = [str(finding) for finding in run.findings]
    verdict = run.launches[0].verdict
    # One thread keeps records of float sums, and may have to merge them. A log needs none.
    reasons = [it.message for it in verdict.reasons if "dropped or merged" not in it.message]
    return (
        sums.tobytes(),
        others.tobytes(),
        findings,
        verdict.deterministic,
        reasons,
        verdict.waivers,
    )


def compare(case):
    draw = random.Random(case)
    dtype = draw.choice([np.float32, np.float32, *UPDATES])
    lines = [atomic(draw, dtype) for _ in range(draw.choice([1, 1, 2, 3]))]
    lines += draw.choices(BETWEEN, k=draw.randrange(4))
    draw.shuffle(lines)
    options = {
        "grid": draw.choice([2, 5, 11]),
        "seed": draw.choice([0, 0, 1, 7]),
        "resident_clusters": draw.choice([1, 3, 100]),
        "checks": draw.choice(["warn", "warn", "off"]),
    }
    found, expected = (outcome(lines, dtype, reference, **options) for reference in (False, True))
    assert found == expected, (case, lines, options)


@pytest.mark.filterwarnings("ignore::tilesim.KernelWarning")
def test_bits_findings_and_verdict_are_those_of_one_thread():
    for case in range(300):
        compare(case)


def test_a_failed_launch_leaves_no_sum_behind():
    lines = ["red.global.add.u32 [sums], 1;", "setp.eq.u32 p, block, 3; @p trap;"]
    sums, others = np.zeros(4, np.int32), np.zeros(4, np.int32)
    with pytest.raises(tilesim.KernelError):
        tilesim.run_ptx(
            kernel(lines, False), "h100", entry="k", grid=5, block=96, args=[sums, others]
        )
    assert not sums.any()
