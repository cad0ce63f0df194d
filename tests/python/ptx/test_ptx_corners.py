"""Corners of PTX. The answers come from the manual, or from the machine code that `ptxas` makes."""

import numpy as np
import pytest
from ptx_snippets import bits, result

import tilesim

pytestmark = pytest.mark.filterwarnings("error::tilesim.KernelWarning")


@pytest.mark.parametrize(
    ("body", "inputs", "expected"),
    [
        ("sub.cc.u32 r2, r1, 2; addc.u32 r0, 0, 0", [5], 1),
        ("add.cc.u32 r2, r1, 2; subc.u32 r0, 0, 0", [1], 0xFFFFFFFF),
        ("sub.cc.u32 r2, r1, 2; subc.u32 r0, 7, 0", [1], 6),
        ("cvt.rn.ftz.f32.f64 r0, d1", [0x380FFFFFE8000000], 0),
        ("cvt.rn.ftz.f32.f64 r0, d1", [0x380FFFFFF0000000], 0x00800000),
        ("cvt.f32.f32 r0, r1", [0xFFC00001], 0xFFC00001),
        ("abs.f64 d0, d1", [0x7FF8000000000005], 0x7FF8000000000005),
        ("sqrt.rn.f64 d0, d1", [bits(-1)], 0xFFF8000000000000),
        ("add.rz.f64 d0, d1, d2", [bits(1), bits(-1e-30)], bits(1) - 1),
        ("add.rz.f64 d0, d1, d2", [bits(-1), bits(-1e-30)], bits(-1)),
        ("add.rp.f64 d0, d1, d2", [bits(1), bits(1e-30)], bits(1) + 1),
        ("sub.rm.f64 d0, d1, d2", [bits(1), bits(1)], bits(-0.0)),
        ("add.rz.f64 d0, d1, d2", [bits(1e308), bits(1e308)], bits(np.inf) - 1),
        ("add.rp.f64 d0, d1, d2", [bits(1e308), bits(1e308)], bits(np.inf)),
        ("mov.f64 d0, 0f3F800000", [], 0x3F800000),
        ("add.f64 d0, 1e3, .5; add.f64 d0, d0, 25e-2; add.f64 d0, d0, +1.0", [], bits(1001.75)),
        ("mov.u32 r0, (64 >> 2) + 64 / 2 + WARP_SZ * 2", [], 112),
        ("lop3.b32 r0, r1, 3, 0, ~(0xf0 & 0xcc)", [6], 0xFFFFFFFD),
        ("isspacep.global p, d1; selp.u32 r0, 1, 0, p", [0], 1),
        (".shared .u32 s; st.u32 [s], 4; atom.add.u32 r2, [s], 1; ld.u32 r0, [s]", [], 5),
        (".shared .u32 s; st.u32 [s], 4; mov.u32 r0, %total_smem_size", [], 128),
        (
            ".shared .u8 c; .shared .v4 .b32 v; st.u8 [c], 0; st.shared.v4.b32 [v], {1, 2, 3, 4};"
            "ld.shared.b32 r0, [v+12]",
            [],
            4,
        ),
        ("bar.sync 0, 0; mov.u32 r0, 9", [], 9),
    ],
)
def test_instructions(body, inputs, expected):
    assert result(body, *inputs) == expected


@pytest.mark.parametrize(
    ("top", "body", "expected"),
    [
        (".global .b32 x = 1.5;", "ld.global.b32 r0, [x]", 0x3FC00000),
        (".global .u32 x[][2] = {{1}, {3}};", "ld.global.b32 r0, [x+12]; add.u32 r0, r0, 1", 1),
        (".global .u8 x[] = {0xFF00(0x1234), 0xFF(0x1234)};", "ld.global.u8 r0, [x]", 0x12),
        (
            ".func (.reg .f32 y) f(.reg .f32 a) { mov.f32 y, a; ret; }",
            "call (r0), f, (1.5)",
            0x3FC00000,
        ),
    ],
)
def test_declarations(top, body, expected):
    assert result(body, top=top) == expected


def test_a_grid_may_count_clusters():
    directives = ".reqntid 1 .reqnctapercluster 2, 1, 1 .blocksareclusters"
    assert result("mov.u32 r0, %nctaid.x", directives=directives, grid=2) == 4
    asking = ".reg .pred is; mov.pred is, %is_explicit_cluster; selp.u32 r0, 1, 0, is"
    assert result(asking, directives=".reqnctapercluster 1") == 1
    with pytest.raises(tilesim.Unsupported, match=r"directive `\.novel`"):
        result("", directives=".novel")


CLUSTER_SYNC = "barrier.cluster.arrive; barrier.cluster.wait"


@pytest.mark.parametrize(
    "body",
    [
        "@p barrier.sync 0; @!p barrier.sync 0",
        "@p bar.warp.sync -1; @!p bar.warp.sync -1",
        f"@p bra other; {CLUSTER_SYNC}; bra end; other: {CLUSTER_SYNC}; end:",
    ],
)
def test_branches_may_meet_at_unaligned_barriers(body):
    split = "mov.u32 r2, %tid.x; setp.lt.u32 p, r2, 16"
    assert result(f"{split}; {body}; mov.u32 r0, 1", block=32) == 1
