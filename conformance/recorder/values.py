"""Seeded inputs, as the bits of their elements."""

import zlib

import ml_dtypes
import numpy as np

FLOATS = {
    "f64": np.float64,
    "f32": np.float32,
    "tf32": np.float32,
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
}
# Whole numbers show a layout. The others show how terms are aligned, cut off and rounded.
STYLES = ("whole", "spread", "tiny", "corners")


def generator(*name: object) -> np.random.Generator:
    return np.random.default_rng(zlib.crc32(repr(name).encode()))


def width(dtype: str) -> int:
    return 8 * np.dtype(FLOATS[dtype]).itemsize if dtype in FLOATS else int(dtype[1:])


def unsigned(dtype: str) -> np.dtype:
    return np.dtype(f"u{max(width(dtype) // 8, 1)}")


def corners(dtype: str) -> np.ndarray:
    sign = 1 << width(dtype) - 1
    if dtype in FLOATS:
        unit = 1 << ml_dtypes.finfo(FLOATS[dtype]).nmant
        inf, one = sign - unit, int(np.ones((), FLOATS[dtype]).view(unsigned(dtype)))
        sizes = [0, one, inf, inf + unit // 2 + 1, inf + 1, 1, inf - 1, unit, unit - 1, one + 1]
    else:
        sizes = [0, 1, 31, 32, sign - 1, sign - 2, 0x7F80807F % sign, 0x7FFF8000 % sign]
    return np.array([size | top for size in sizes for top in (0, sign)], unsigned(dtype))


def floats(rng: np.random.Generator, dtype: str, count: int, style: str) -> np.ndarray:
    info = ml_dtypes.finfo(FLOATS[dtype])
    spread = rng.choice([-1, 1], count) * rng.uniform(1, 2, count)
    spread *= 2.0 ** rng.integers(-5, 4, count)
    if style == "whole":
        spread = rng.integers(-4, 5, count).astype(float)
    elif style == "tiny":
        spread *= float(info.smallest_normal)
    bits = spread.astype(FLOATS[dtype]).view(unsigned(dtype))
    if style == "corners":
        return np.where(rng.random(count) < 0.03, rng.choice(corners(dtype), count), bits)
    return bits


def noise(rng: np.random.Generator, dtype: str, count: int) -> np.ndarray:
    return rng.integers(0, 1 << width(dtype), count, dtype=unsigned(dtype))


def words(rng: np.random.Generator, dtype: str, count: int, style: str) -> np.ndarray:
    """So many 32-bit words of packed elements."""
    if dtype in FLOATS:
        return floats(rng, dtype, count * 32 // width(dtype), style).view(np.uint32)
    if dtype == "s32":
        near = rng.integers(-300, 300, count) >> rng.integers(0, 6, count)
        return (near + (style != "whole") * 2**31).astype(np.uint32)
    return noise(rng, "u32", count)


def operands(dtype: str, arity: int, count: int) -> list[np.ndarray]:
    """Columns that start with all pairs of corners, and go on with `count` random rows."""
    rng, edge = generator(dtype), corners(dtype)
    crossed = [
        np.tile(edge, len(edge)),
        np.repeat(edge, len(edge)),
        rng.choice(edge, len(edge) ** 2),
    ]
    columns = []
    for start in crossed[:arity]:
        if dtype in FLOATS:
            kinds = [floats(rng, dtype, count, style) for style in ("spread", "spread", "tiny")]
        else:
            kinds = [noise(rng, dtype, count) >> shift for shift in (0, 0, width(dtype) - 6)]
        rest = np.choose(rng.integers(0, 4, count), [*kinds, noise(rng, dtype, count)])
        columns.append(np.concatenate([start, rest]))
    return columns
