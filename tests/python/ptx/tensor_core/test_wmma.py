"""`wmma` against NumPy, and its fragments against those that others have published."""

import itertools
import re

import numpy as np
import pytest

import tilesim
from tensor_core import mma_sim
from tensor_core.fragments import (
    encode,
    fill_tile,
    launch,
    pack,
    transfer,
    vector,
    whole_numbers,
    width,
)

WIDE = ("m16n16k16", "m32n8k16", "m8n32k16")
# The shape, and the types of D, of A and B, and of C.
FORMS = [(shape, d, "f16", c) for shape in WIDE for d in ("f16", "f32") for c in ("f16", "f32")]
FORMS += [(shape, "f32", "bf16", "f32") for shape in WIDE]
FORMS += [(shape, "s32", ab, "s32") for shape in WIDE for ab in ("s8", "u8")]
FORMS += [("m16n16k8", "f32", "tf32", "f32"), ("m8n8k4", "f64", "f64", "f64")]
FORMS += [("m8n8k32", "s32", "s4", "s32"), ("m8n8k32", "s32", "u4", "s32")]
FORMS += [("m8n8k128", "s32", "b1", "s32")]
PLACE = 2048
"""The bytes that each matrix has in memory."""


def image(bits, dtype, order, padding):
    """With `padding` bytes after each row or column. Also the stride."""
    lines = np.pad(bits.T if order == "col" else bits, ((0, 0), (0, 8 * padding // width(dtype))))
    words = pack(lines, width(dtype)).ravel()
    return np.pad(words, (0, PLACE // 4 - len(words))), f",{lines.shape[1]}" * bool(padding)


def multiply(target, form, matrices, orders, space="global", op=""):
    """Takes the bits of A, B and C. Returns D's memory. In shared memory, there are strides."""
    (shape, of_d, ab, of_c), padding = form, 16 * (space == "shared")
    types, operands = dict(zip("abcd", (ab, ab, of_c, of_d), strict=True)), {}
    body = fill_tile(0, 3 * PLACE, 32) + "bar.warp.sync -1;\n" if padding else ""
    images = []
    for (name, dtype), bits, order in zip(
        types.items(), [*matrices, matrices[2]], orders, strict=True
    ):
        # A line of 8 bytes would not be aligned after padding.
        is_short = bits.shape[order == "row"] * width(dtype) < 128
        words, stride = image(bits, dtype, order, padding // (1 + is_short))
        count = 8 if name in "ab" and ab == "f16" else bits.size * width(dtype) // 1024
        operands[name] = vector(name.upper() if ab == "f64" else name, count)
        opcode = f"{name}.sync.aligned.{order}.{shape}"
        if name == "d":
            tail = f"{of_d}.{of_c}" if ab == "f16" else f"{of_d}.{ab}.{ab}.{of_c}"
            body += f"wmma.mma{op}.sync.aligned.{orders[0]}.{orders[1]}.{shape}.{tail} "
            body += ",".join(operands[it] for it in "dabc")
            body += f";\nwmma.store.{opcode}.{dtype} [dst],{operands[name]}{stride};"
        else:
            place = f"[{'tile' if padding else 'src'}+{PLACE * len(images)}]"
            body += f"wmma.load.{opcode}.{space}.{dtype} {operands[name]},{place}{stride};\n"
            images.append(words)
    dst = np.zeros(PLACE // 4, np.uint32)
    assert launch(body, target, np.concatenate(images), dst).deterministic
    return dst


@pytest.mark.parametrize("form", FORMS, ids=".".join)
def test_loads_a_product_and_a_store(form):
    (shape, of_d, ab, of_c), rng = form, np.random.default_rng(0)
    m, n, k = map(int, re.findall(r"\d+", shape))
    a, b, c = (whole_numbers(rng, *it) for it in ((ab, m, k), (ab, k, n), (of_c, m, n)))
    matrices = encode(a, ab), encode(b, ab), encode(c, of_c)
    for flips, space in itertools.product((False, True), ("global", "shared")):
        orders = ["row", "col", "row", "col"]
        if flips:
            orders = [*(orders[:2] if width(ab) < 8 else ("col", "row")), "col", "row"]
        op, expected = "", a @ b + c
        if ab == "b1":
            op = ".xor.popc" if flips else ".and.popc"
            expected = (a[..., None] ^ b).sum(axis=1) + c if flips else expected
        got = multiply("h100", form, matrices, orders, space, op)
        padding = 16 * (space == "shared")
        np.testing.assert_array_equal(
            got, image(encode(expected, of_d), of_d, orders[3], padding)[0]
        )


@pytest.mark.parametrize("target", mma_sim.ARCHITECTURES)
@pytest.mark.parametrize("sums", ["f16", "f32"])
def test_it_rounds_as_mma_sync_does(target, sums):
    form = f"m16n8k16.{sums}.f16.f16.{sums}"
    a, b, c, _ = mma_sim.inputs(form, "spread")
    matrices = b, np.vstack([a, a]).T, np.vstack([c, c]).T
    got = multiply(target, ("m8n32k16", sums, "f16", sums), matrices, ["col"] * 4)
    expected = np.load(mma_sim.RESULTS)[f"{target} {form}"][0]
    np.testing.assert_array_equal(got.view(c.dtype)[:128].reshape(16, 8), expected)


# The row and the column of element `x` in lane `4 * g + t`. README.md has the sources.
PUBLISHED = {
    "a.m16n16k16.f16": lambda g, t, x: (g + (x & 2) * 4, 2 * t + (x & 1) + (x & 4) * 2),
    "b.m16n16k16.f16": lambda g, t, x: (2 * t + (x & 1) + (x & 2) * 4, g + (x & 4) * 2),
    "c.m16n16k16.f16": lambda g, t, x: (g + (x & 2) * 4, 2 * t + (x & 1) + (x & 4) * 2),
    "c.m16n16k16.f32": lambda g, t, x: (g + (x & 2) * 4, 2 * t + (x & 1) + (x & 4) * 2),
    "a.m16n16k8.tf32": lambda g, t, x: (g + (x & 1) * 8, t + (x & 2) * 2),
    "b.m16n16k8.tf32": lambda g, t, x: (t + (x & 1) * 4, g + (x & 2) * 4),
    "c.m32n8k16.f32": lambda g, t, x: (g + x // 2 * 8, 2 * t + x % 2),
    "c.m8n32k16.f32": lambda g, t, x: (2 * t + x % 2, g + x // 2 * 8),
}


@pytest.mark.parametrize("fragment", PUBLISHED)
@pytest.mark.parametrize("order", ["row", "col"])
def test_fragments_are_as_published(fragment, order):
    name, shape, dtype = fragment.split(".")
    count = 4 if dtype == "tf32" or (name, dtype) == ("c", "f16") else 8
    rows, columns = PUBLISHED[fragment](*np.ogrid[:8, :4, : 32 * count // width(dtype)])
    src = np.arange(32 * 32, dtype=f"u{width(dtype) // 8}").reshape(32, 32)
    body = f"wmma.load.{name}.sync.aligned.{order}.{shape}.{dtype} {vector('d', count)},[src],32;"
    dst = np.zeros((8, 4, 32 * count // width(dtype)), src.dtype)
    launch(body + transfer("dst", d=count), "a100", src, dst)
    np.testing.assert_array_equal(dst, (src if order == "row" else src.T)[rows, columns])


SUMS = vector("d", 8)
LOAD = f"wmma.load.c.sync.aligned.row.m16n16k16.f32 {SUMS},"
STORE = "wmma.store.d.sync.aligned.col.m16n16k16"


def finding(body, threads=32, words=512):
    with pytest.raises(tilesim.KernelError) as raised:
        launch(body, "h100", np.zeros(words, np.uint32), np.zeros(512, np.uint32), threads)
    return raised.value.finding


@pytest.mark.parametrize(
    ("body", "threads", "message"),
    [
        (LOAD + "[src+8];", 32, "must start at a multiple of 16 bytes"),
        (LOAD + "[src],18;", 32, "a multiple of 4 elements, but it is 18"),
        (LOAD + "[src],t;", 32, "the stride of a `wmma` matrix must be the same"),
        (f"mad.wide.u32 x,t,32,src; {LOAD}[x];", 32, "the address of a `wmma` matrix"),
        (LOAD + "[src];", 16, "all 32 threads"),
    ],
)
def test_an_undefined_access_is_illegal(body, threads, message):
    found = finding(body, threads)
    assert found.kind == "illegal-instruction" and message in found.message


def test_a_matrix_must_lie_in_its_array():
    assert finding(f"{LOAD}[src]; {STORE}.f32 [dst],{SUMS};", words=255).kind == "out-of-bounds"


def test_a_matrix_passes_between_warps_only_through_a_barrier():
    def body(barrier):
        return f"""setp.lt.u32 p,t,32; {LOAD}[src]; @p {STORE}.shared.f32 [tile],{SUMS}; {barrier}
        @p ret; wmma.load.c.sync.aligned.row.m16n16k16.shared.f32 {SUMS},[tile];
        {STORE}.f32 [dst],{SUMS};"""

    src, dst = np.arange(256, dtype=np.uint32), np.zeros(256, np.uint32)
    assert launch(body("bar.sync 0;"), "h100", src, dst, 64).deterministic
    np.testing.assert_array_equal(dst, src)
    assert finding(body(""), 64).kind == "race"


def test_an_unwritten_element_is_followed_through_the_product():
    a = vector("a", 8)
    body = f"""{fill_tile(0, 384, 32)} bar.warp.sync -1; {LOAD}[src];
    wmma.load.a.sync.aligned.row.m16n16k16.shared.f16 {a},[tile];
    wmma.mma.sync.aligned.row.col.m16n16k16.f32.f32 {SUMS},{a},{a},{SUMS};
    {STORE}.f32 [dst],{SUMS};"""
    assert finding(body).kind == "uninitialized"
