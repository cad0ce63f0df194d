"""Dense `mma.sync`: its layouts against CuTe's, and its rounding against MMA-Sim's."""

import itertools
import math
from fractions import Fraction

import numpy as np
import pytest

import tilesim
from tensor_core import mma_sim
from tensor_core.fragments import (
    LAYOUTS,
    dense,
    encode,
    launch,
    multiply,
    pack,
    whole_numbers,
    width,
)
from tilesim._launch import Target
from tilesim._product import product

SIMULATED = dict(np.load(mma_sim.RESULTS))
INTEGERS = [
    (shape, a + bits, b + bits)
    for bits, shapes in (("8", "m8n8k16 m16n8k16 m16n8k32"), ("4", "m8n8k32 m16n8k32 m16n8k64"))
    for shape, a, b in itertools.product(shapes.split(), "su", "su")
]


def operands(shape, a, b, c):
    rng, (rows, depth) = np.random.default_rng(0), map(int, shape[1:].split("n8k"))
    sizes = (a, rows, depth), (b, 8, depth), (c, rows, 8)
    return [whole_numbers(rng, *size) for size in sizes]


@pytest.mark.parametrize(("target", "form"), mma_sim.CASES)
def test_floats_round_as_in_mma_sim(target, form):
    for style, expected in zip(mma_sim.STYLES, SIMULATED[f"{target} {form}"], strict=True):
        for chip in ("b200", "b300") if target == "b200" else (target,):
            got = dense(chip, form, *mma_sim.inputs(form, style))
            np.testing.assert_array_equal(got, expected, f"{chip}, {style}")


@pytest.mark.parametrize("target", mma_sim.ARCHITECTURES)
def test_the_matmuls_around_a_kernel_round_as_the_target_does(target):
    a, b, *_ = mma_sim.inputs(mma_sim.CHAINED, "spread", 64)
    sums = product(Target.named(target), "bfloat16", a.view(np.uint8), b.view(np.uint8))
    np.testing.assert_array_equal(sums.view(np.uint32), SIMULATED[target])
    assert (SIMULATED["a100"] != SIMULATED["h100"]).any()


@pytest.mark.parametrize(("shape", "of_a", "of_b"), INTEGERS)
def test_integers_wrap_or_saturate(shape, of_a, of_b):
    a, b, c = operands(shape, of_a, of_b, "s32")
    c[::2], c[1::4] = 2**31 - 9, 9 - 2**31
    exact, bits = a @ b.T + c, (encode(a, of_a), encode(b, of_b), encode(c, "s32"))
    clamped = exact.clip(-(2**31), 2**31 - 1)
    assert (exact != clamped).any()
    for modifier, expected in ("", exact), (".satfinite", clamped):
        got = dense("a100", f"{shape}{modifier}.s32.{of_a}.{of_b}.s32", *bits)
        np.testing.assert_array_equal(got, encode(expected, "s32"))


@pytest.mark.parametrize("shape", ["m8n8k128", "m16n8k128", "m16n8k256"])
@pytest.mark.parametrize("op", ["and", "xor"])
def test_single_bits_are_counted(shape, op):
    a, b, c = operands(shape, "b1", "b1", "s32")
    got = dense("h100", f"{shape}.s32.b1.b1.s32.{op}.popc", a, b, encode(c, "s32"))
    counts = getattr(np, f"bitwise_{op}")(a[:, None], b).sum(axis=2)
    np.testing.assert_array_equal(got, encode(counts + c, "s32"))


def rounded(exact, rounding):
    nearest = float(exact)
    down = nearest if nearest <= exact else math.nextafter(nearest, -math.inf)
    up = nearest if nearest >= exact else math.nextafter(nearest, math.inf)
    return {"": nearest, ".rm": down, ".rp": up, ".rz": min(down, up, key=abs)}[rounding]


@pytest.mark.parametrize("shape", ["m8n8k4", "m16n8k4", "m16n8k8", "m16n8k16"])
@pytest.mark.parametrize("rounding", ["", ".rz", ".rm", ".rp"])
def test_doubles_are_a_chain_of_fused_multiply_adds(shape, rounding):
    rng = np.random.default_rng(0)
    a, b, c = (rng.normal(size=it.shape) for it in operands(shape, "f64", "f64", "f64"))
    got = dense(
        "h100", f"{shape}.f64.f64.f64.f64{rounding}", *(encode(it, "f64") for it in (a, b, c))
    )
    for (row, column), total in np.ndenumerate(c):
        for x, y in zip(a[row], b[column], strict=True):
            total = rounded(Fraction(x) * Fraction(y) + Fraction(total), rounding)
        assert got.view(np.float64)[row, column] == total


@pytest.mark.parametrize("sums", ["f16", "f32"])
def test_hopper_runs_the_shallow_fp8_shape(sums):
    a, b, c = operands("m16n8k16", "e4m3", "e5m2", sums)
    bits = encode(a, "e4m3"), encode(b, "e5m2"), encode(c, sums)
    got = dense("h100", f"m16n8k16.{sums}.e4m3.e5m2.{sums}", *bits)
    np.testing.assert_array_equal(got, encode(a @ b.T + c, sums))


@pytest.mark.parametrize("orders", ["row.col", "row.row", "col.col", "col.row"])
@pytest.mark.parametrize(("of_d", "of_c"), [("f16", "f16"), ("f32", "f16"), ("f32", "f32")])
def test_m8n8k4_is_four_products(orders, of_d, of_c):
    rng, lanes = np.random.default_rng(0), np.arange(32)
    a, b, c = (whole_numbers(rng, "f16", 4, 8, size) for size in (4, 4, 8))

    def fragment(matrices, name, is_first_atom, dtype):
        atom = "m8n8k4.row.col.f16" if is_first_atom else "m8n8k4.col.row.f32"
        rows, columns = (it[lanes % 4 + lanes // 16 * 4] for it in LAYOUTS[atom, name])
        held = matrices[lanes[:, None] % 16 // 4, rows, columns]
        return pack(encode(held, dtype), width(dtype))

    registers = {
        "a": fragment(a, "a", orders.startswith("row"), "f16"),
        "b": fragment(b, "b", orders.endswith("col"), "f16"),
        "c": fragment(c, "c", of_c == "f16", of_c),
    }
    opcode = f"mma.sync.aligned.m8n8k4.{orders}.{of_d}.f16.f16.{of_c}"
    expected = fragment(a @ b.swapaxes(1, 2) + c, "c", of_d == "f16", of_d)
    np.testing.assert_array_equal(multiply("a100", opcode, width(of_d) // 4, registers), expected)


SCALED = """mov.b32 a0,0; mov.b32 s0,0x7f7f7f7f; {before}
mma.sync.aligned.m16n8k64.row.col.kind::mxf4.block_scale.f32.e2m1.e2m1.f32.ue8m0
  {{d0,d1,d2,d3}},{{a0,a0,a0,a0}},{{a0,a0}},{{a0,a0,a0,a0}},s0,{a},s0,{b};
mad.wide.u32 x,t,4,dst; st.b32 [x],d0;"""


def scaled(before="", a="{0,0}", b="{0,0}"):
    return launch(SCALED.format(before=before, a=a, b=b), "rtx5090", 0, np.ones(32, np.uint32))


@pytest.mark.parametrize(
    ("side", "selectors", "message"),
    [
        ("a", "{h,0}", "`byte-id-a` is 3"),
        ("a", "{0,h}", "`thread-id-a` is 3"),
        ("b", "{h,0}", "-b"),
    ],
)
def test_a_scale_selector_out_of_range_is_illegal(side, selectors, message):
    with pytest.raises(tilesim.KernelError, match=message):
        scaled("mov.b16 h,3;", **{side: selectors})


@pytest.mark.parametrize("side", "ab")
def test_only_the_selected_scales_must_be_written(side):
    upper_half_unwritten = "ld.shared.b32 u,[tile]; prmt.b32 s0,s0,u,0x5410;"
    assert scaled(upper_half_unwritten).deterministic
    with pytest.raises(tilesim.KernelError) as raised:
        scaled(upper_half_unwritten, **{side: "{2,0}"})
    assert raised.value.finding.kind == "uninitialized"
