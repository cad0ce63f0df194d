"""Writes mma_sim.npz: what MMA-Sim gives for seeded inputs. README.md has the command."""

import itertools
import pathlib
import re
import zlib

import ml_dtypes
import numpy as np

from tensor_core.fragments import FLOATS, encode, in_bytes, width

RESULTS = pathlib.Path(__file__).with_suffix(".npz")
ARCHITECTURES = {
    "a100": "Ampere",
    "h100": "Hopper",
    "b200": "Blackwell",
    "rtx5090": "RTX Blackwell",
}
STYLES = ("spread", "tiny", "noise")

WIDE = [f"m16n8k{k}.f32.tf32.tf32.f32" for k in (4, 8)] + [
    f"m16n8k{k}.{d}.{ab}.{ab}.{d}"
    for k in (8, 16)
    for d, ab in (("f16", "f16"), ("f32", "f16"), ("f32", "bf16"))
]
NARROW = ["e4m3", "e5m2", "e3m2", "e2m3", "e2m1"]
PAIRS = [f"{a}.{b}" for a, b in itertools.pairwise([*NARROW, "e4m3"])]
RTX = [f"m16n8k{k}.{d}.e5m2.e4m3.{d}" for k in (16, 32) for d in ("f16", "f32")]
RTX += [f"m16n8k32.kind::f8f6f4.{d}.{pair}.{d}" for pair in PAIRS for d in ("f16", "f32")]
RTX += [f"m16n8k32.kind::mxf8f6f4.block_scale.f32.{pair}.f32.ue8m0" for pair in PAIRS]
RTX += ["m16n8k64.kind::mxf4.block_scale.f32.e2m1.e2m1.f32.ue8m0"]
RTX += [
    f"m16n8k64.kind::mxf4nvf4.block_scale.scale_vec::{count}X.f32.e2m1.e2m1.f32.{scale}"
    for count, scale in ((2, "ue8m0"), (4, "ue8m0"), (4, "ue4m3"))
]
CASES = [*itertools.product(ARCHITECTURES, WIDE), *(("rtx5090", form) for form in RTX)]
CHAINED = "m16n8k16.f32.bf16.bf16.f32"


def draw(rng, dtype, style, *shape):
    """`tiny` values have sums near the least exponent, and `noise` has NaNs and infinities."""
    info = ml_dtypes.finfo(FLOATS[dtype])
    if style == "noise" or info.bits < 8:
        return rng.randint(0, 2**info.bits, shape, np.int64).astype(f"u{width(dtype) // 8}")
    values = (
        rng.choice([-1, 1], shape) * rng.uniform(1, 2, shape) * 2.0 ** rng.randint(-5, 4, shape)
    )
    if style == "tiny":
        values *= 2.0 ** {4: -3, 5: -11, 8: -68}[info.nexp]
    return encode(values, dtype)


def inputs(form, style, depth=None):
    """The bits of A, of B as N by K, and of C, and the scales of A and B if there are any."""
    # Only this generator promises the same stream in every NumPy.
    rng = np.random.RandomState(zlib.crc32(f"{form} {style}".encode()))
    sums, of_a, of_b, _, *scale = (part for part in form.split(".") if part in FLOATS)
    depth = depth or int(re.match(r"m16n8k(\d+)", form)[1])
    a, b = draw(rng, of_a, style, 16, depth), draw(rng, of_b, style, 8, depth)
    c = draw(rng, sums, style, 16, 8) * (style != "tiny")
    if not scale:
        return a, b, c, None
    count = 4 if "4X" in form else depth // 32
    low, high = {"spread": (120, 134), "tiny": (50, 66), "noise": (0, 256)}[style]
    if scale == ["ue4m3"] and style != "noise":
        low, high = 0, 127 if style == "spread" else 12
    return a, b, c, [rng.randint(low, high, (lines, count)).astype(np.uint8) for lines in (16, 8)]


def simulate(target, form, a, b, c, scales):
    import torch
    from mmasim.nv_ptx import MMA, MMABlockScale

    def tensor(bits, dtype):
        return torch.from_numpy(np.ascontiguousarray(bits).view(np.uint8)).view(dtype)

    block = "block16" if "4X" in form else "block32"
    name = re.sub(r"block_scale(\.scale_vec::.X)?", block, form)
    op = (MMABlockScale if scales else MMA)(ARCHITECTURES[target], name)
    if "mxf4" in form:
        a, b = (it[:, ::2] | it[:, 1::2] << 4 for it in (a, b))
    else:
        a, b = in_bytes(a, op.a_type_ptx), in_bytes(b, op.b_type_ptx)
    operands = [tensor(a, op.a_type), tensor(b, op.b_type).T, tensor(c, op.c_type)]
    if scales:
        operands += [tensor(scales[0], op.s_type), tensor(scales[1], op.s_type).T]
    return op(*operands).contiguous().view(torch.uint8).numpy().view(c.dtype)


def chained(target):
    """A product of depth 64, an instruction at a time."""
    a, b, c, _ = inputs(CHAINED, "spread", 64)
    c[:] = 0
    for k in range(0, 64, 16):
        c = simulate(target, CHAINED, a[:, k : k + 16], b[:, k : k + 16], c, None)
    return c


if __name__ == "__main__":
    results = {
        f"{target} {form}": np.stack([simulate(target, form, *inputs(form, it)) for it in STYLES])
        for target, form in CASES
    }
    np.savez_compressed(RESULTS, **results, **{it: chained(it) for it in ARCHITECTURES})
