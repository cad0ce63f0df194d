"""`wmma`, `mma`, `mma.sp` and sparse `wgmma`, register by register. Each block is one trial."""

import itertools
import re
from collections.abc import Iterator

import numpy as np
from snippets import Snippet, blank, fill_tile, transfer, vector
from values import FLOATS, STYLES, generator, width, words

LAYOUTS = ("row", "col")
WIDE = ("m16n16k16", "m8n32k16", "m32n8k16")
# For each type of A and B: the shapes, and the types of C and D.
WMMA = {
    "f16": (WIDE, ("f16", "f32")),
    "bf16": (WIDE, ("f32",)),
    "s8": (WIDE, ("s32",)),
    "u8": (WIDE, ("s32",)),
    "tf32": (("m16n16k8",), ("f32",)),
    "f64": (("m8n8k4",), ("f64",)),
    "s4": (("m8n8k32",), ("s32",)),
    "u4": (("m8n8k32",), ("s32",)),
    "b1": (("m8n8k128",), ("s32",)),
}
FP8, INT8, INT4 = (
    [*itertools.product(pair, pair)] for pair in (("e4m3", "e5m2"), ("s8", "u8"), ("s4", "u4"))
)
ROUNDINGS = ("", ".rz", ".rm", ".rp")


def elements(shape: str) -> dict[str, int]:
    m, n, k = map(int, re.findall(r"\d+", shape))
    return {"a": m * k, "b": k * n, "c": m * n, "d": m * n}


def registers(count: int, dtype: str, threads: int = 32) -> int:
    return count * width(dtype) // threads // max(32, width(dtype))


def wmma_registers(shape: str, matrix: str, dtype: str) -> int:
    return 8 if dtype == "f16" and matrix in "ab" else registers(elements(shape)[matrix], dtype)


def named(matrix: str, dtype: str) -> str:
    return matrix.upper() if dtype == "f64" else matrix


def indices(count: int, bits: int) -> np.ndarray:
    """Each element's index, in as many trials as its digits need, the lowest first."""
    trials = -(-(count - 1).bit_length() // bits)
    planes = (np.arange(count)[:, None] >> np.arange(trials * bits).clip(max=62)) & 1
    planes = planes.reshape(count, trials, bits).swapaxes(0, 1).reshape(trials, -1)
    return np.packbits(planes.astype(np.uint8, order="C"), axis=1, bitorder="little").view(
        np.uint32
    )


def wmma_transfers() -> Iterator[Snippet]:
    forms = {
        (matrix, layout, shape, dtype): None
        for ab, (shapes, sums) in WMMA.items()
        for shape, matrix, layout in itertools.product(shapes, "abcd", LAYOUTS)
        for dtype in ([ab] if matrix in "ab" else sums)
        if width(dtype) >= 8 or layout == LAYOUTS[matrix == "b"]
    }
    for matrix, layout, shape, dtype in forms:
        src = indices(elements(shape)[matrix], width(dtype))
        name, count = named("d", dtype), wmma_registers(shape, matrix, dtype)
        opcode = f"wmma.{'store' if matrix == 'd' else 'load'}.{matrix}.sync.aligned"
        opcode += f".{layout}.{shape}.global.{dtype}"
        if matrix == "d":
            ptx = f"{transfer('src', **{name: count})}{opcode} [dst],{vector(name, count)};"
            yield Snippet(opcode, ptx, blank(src.size), src.reshape(32, -1))
        else:
            ptx = f"mad.wide.u32 y,bid,{src[0].nbytes},src; {opcode} {vector(name, count)},[y];\n"
            dst = blank(len(src), 32, count * (1 + (dtype == "f64")))
            yield Snippet(opcode, ptx + transfer("dst", **{name: count}), dst, src, len(src))


def fragments(
    matrix: str, dtype: str, count: int, threads: int, styles: tuple[str, ...]
) -> np.ndarray:
    """[trials, threads, words]. Only A and C are ever tiny, so that the products can be seen."""
    kind = dtype if dtype in FLOATS or matrix == "c" else "u8"
    rng, size = generator(matrix, kind), threads * count * (1 + (dtype == "f64"))
    styles = tuple("spread" if (matrix, style) == ("b", "tiny") else style for style in styles)
    return np.stack([words(rng, kind, size, style).reshape(threads, -1) for style in styles])


def metadata(dtype: str, trials: int, threads: int) -> np.ndarray:
    """Two words for each thread: one with rising indices, and one with some of them swapped."""
    rng, size = generator("metadata"), (trials, threads, 8)
    rising = rng.choice([4, 14] if dtype == "tf32" else [4, 8, 9, 12, 13, 14], size)
    swaps = (rng.random(size) < 0.5) & (dtype != "tf32")
    swaps[1::2] = False
    both = np.stack([rising, np.where(swaps, rising >> 2 | (rising & 3) << 2, rising)], axis=2)
    return (both << 4 * np.arange(8)).sum(axis=-1).astype(np.uint32)


def multiply(opcode: str, types: str, counts: list[int], selector: int | None = None) -> Snippet:
    """`types` and `counts` are those of A, B, C and D."""
    dtypes = types.split()
    styles = STYLES if dtypes[0] in FLOATS else STYLES[:2]
    names = [named(*pair) for pair in zip("abcd", dtypes, strict=True)]
    parts = [fragments(*row, 32, styles) for row in zip("abc", dtypes, counts, strict=False)]
    loads, last, label = dict(zip(names[:3], counts, strict=False)), "", opcode
    if selector is not None:
        parts.append(metadata(dtypes[0], len(styles), 32))
        loads["e"], last = 2, f",e{int('ordered' not in opcode)},{selector}"
        label += f" {selector}"
    a, b, c, d = map(vector, names, counts)
    ptx = f"{transfer('src', **loads)}{opcode} {d},{a},{b},{c}{last};\n"
    dst = blank(len(styles), 32, counts[3] * (1 + (dtypes[3] == "f64")))
    ptx += transfer("dst", **{names[3]: counts[3]})
    return Snippet(label, ptx, dst, np.concatenate(parts, axis=2), len(styles))


def wmma() -> Iterator[Snippet]:
    yield from wmma_transfers()
    for ab, (shapes, sums) in WMMA.items():
        layouts = itertools.product(LAYOUTS, LAYOUTS) if width(ab) >= 8 else [LAYOUTS]
        for layout, shape, d, c in itertools.product(layouts, shapes, sums, sums):
            tail, types = f"sync.aligned.{'.'.join(layout)}.{shape}", f"{d}.{ab}.{ab}.{c}"
            if ab == "f16":
                forms = [f"{tail}.{d}.{c}"]
            elif ab == "b1":
                forms = [f"{op}.popc.{tail}.{types}" for op in ("xor", "and")]
            elif ab == "f64":
                forms = [f"{tail}{rounding}.{types}" for rounding in ROUNDINGS]
            else:
                forms = [f"{tail}.{types}", *[f"{tail}.{types}.satfinite"] * (d == "s32")]
            counts = [wmma_registers(shape, *it) for it in zip("abcd", (ab, ab, c, d), strict=True)]
            yield from (multiply(f"wmma.mma.{it}", f"{ab} {ab} {c} {d}", counts) for it in forms)


def mma_counts(shape: str, types: str) -> list[int]:
    return list(map(registers, elements(shape).values(), types.split()))


def mma() -> Iterator[Snippet]:
    """The shapes other than `m16n8` with 32 bytes of K, and the types below 8 bits and above 32."""

    def form(shape: str, a: str, b: str, c: str, before: str = "", after: str = "") -> Snippet:
        opcode = f"mma.sync.aligned.{shape}.row.col{before}.{c}.{a}.{b}.{c}{after}"
        return multiply(opcode, f"{a} {b} {c} {c}", mma_counts(shape, f"{a} {b} {c} {c}"))

    sums = [("f16", "f16"), ("f32", "f16"), ("f32", "f32")]
    for first, second, (d, c) in itertools.product(LAYOUTS, LAYOUTS, sums):
        opcode = f"mma.sync.aligned.m8n8k4.{first}.{second}.{d}.f16.f16.{c}"
        yield multiply(opcode, f"f16 f16 {c} {d}", [2, 2, width(c) // 4, width(d) // 4])
    for shape, rounding in itertools.product(
        ("m8n8k4", "m16n8k4", "m16n8k8", "m16n8k16"), ROUNDINGS
    ):
        yield form(shape, "f64", "f64", "f64", after=rounding)
    for pairs, shapes in (INT8, "m8n8k16 m16n8k16"), (INT4, "m8n8k32 m16n8k32 m16n8k64"):
        for shape, pair, clamp in itertools.product(shapes.split(), pairs, ("", ".satfinite")):
            yield form(shape, *pair, "s32", before=clamp)
    for shape, op in itertools.product(("m8n8k128", "m16n8k128", "m16n8k256"), ("xor", "and")):
        yield form(shape, "b1", "b1", "s32", after=f".{op}.popc")
    for pair, c in itertools.product(FP8, ("f16", "f32")):
        yield form("m16n8k16", *pair, c)
    for ab, c in ("f16", "f16"), ("f16", "f32"), ("bf16", "f32"), ("tf32", "f32"):
        yield form(f"m16n8k{128 // width(ab)}", ab, ab, c)


def sparse_types(
    fp8_sums: tuple[str, ...], integers: list[tuple[str, str]]
) -> list[tuple[str, ...]]:
    """A, B, the accumulator, and `.satfinite` or nothing."""
    rows = [("f16", "f16", "f16", ""), *((ab, ab, "f32", "") for ab in ("f16", "bf16", "tf32"))]
    rows += [(*pair, c, "") for pair in FP8 for c in fp8_sums]
    return rows + [(*pair, "s32", clamp) for pair in integers for clamp in ("", ".satfinite")]


def mma_sparse() -> Iterator[Snippet]:
    for a, b, c, clamp in sparse_types(("f32",), INT8 + INT4):
        for bits in (512,) if (a, b) in FP8 else (256, 512):
            shape, types = f"m16n8k{bits // width(a)}", f"{a} {b} {c} {c}"
            counts = mma_counts(shape, types)
            counts[0] //= 2
            selectors = (1024 if width(a) >= 16 else 512) // bits
            for variant, selector in itertools.product(
                ("::ordered_metadata", ""), range(selectors)
            ):
                opcode = f"mma.sp{variant}.sync.aligned.{shape}.row.col{clamp}.{c}.{a}.{b}.{c}"
                yield multiply(opcode, types, counts, selector)


def descriptor(name: str, start: int, swizzle: int, leading: int, stride: int) -> str:
    mode = {0: 0, 128: 1, 64: 2, 32: 3}[swizzle]
    fields = start >> 4 | leading >> 4 << 16 | stride >> 4 << 32 | mode << 62
    base = f"mov.u32 u,tile; bfe.u32 u,u,4,14; cvt.u64.u32 {name},u;"
    return f"{base} add.u64 {name},{name},{fields:#x};"


def warpgroup(
    types: tuple[str, ...],
    from_registers: bool,
    selector: int = 0,
    swizzle: int | None = None,
    transposes: tuple[int, int] = (0, 0),
    sign: int = 1,
) -> Snippet:
    """`src` has each trial's shared memory, and then each thread's A, D and metadata.

    A case with a `swizzle` is about layouts, and has one trial in which A and B overlap.
    """
    a, b, c, clamp = types
    if swizzle is None:
        n, styles = 8, STYLES if a in FLOATS else STYLES[:2]
        image = [fragments("a", a, 512, 1, styles), fragments("b", b, 128, 1, styles)]
        places = (0, 0, 128, 256), (2048, 0, 128, 512)
    else:
        n, styles = 16, STYLES[:1]
        image = [fragments("a", a, 2048, 1, styles)]
        place = (swizzle, 2048, 8 * swizzle) if swizzle else (0, 128, 512)
        places = (0, *place), (1024, *place)
    tile, count = np.concatenate(image, axis=2), registers(64 * n, c, 128)
    rows = [fragments("a", a, 4, 128, styles), fragments("c", c, count, 128, styles)]
    rows.append(metadata(a, len(styles), 128))
    opcode = f"wgmma.mma_async.sp.sync.aligned.m64n{n}k{512 // width(a)}{clamp}.{c}.{a}.{b}"
    last = [sign, 1] * (a in FLOATS) + [*transposes[from_registers:]] * (width(a) == 16)
    sources = [vector("a", 4) if from_registers else "y", "z", "e0", selector, "p", *last]
    instruction = f"{opcode} {vector('d', count)},{','.join(map(str, sources))}"
    ptx = fill_tile(tile[0].nbytes, 128) + transfer("src", tile.nbytes, a=4, d=count, e=2)
    ptx += f"""{descriptor("y", *places[0])} {descriptor("z", *places[1])} setp.eq.u32 p,n,0;
wgmma.fence.sync.aligned; {instruction};
wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0; {transfer("dst", d=count)}"""
    src = np.concatenate([tile.ravel(), np.concatenate(rows, axis=2).ravel()])
    label = f"{opcode} {'rs' if from_registers else 'ss'} {selector}"
    if swizzle is not None:
        label += f" swizzle {swizzle} transposes {transposes} sign {sign}"
    return Snippet(label, ptx, blank(len(styles), 128, count), src, len(styles), 128)


def wgmma_sparse() -> Iterator[Snippet]:
    for types in sparse_types(("f16", "f32"), INT8):
        yield warpgroup(types, from_registers=False)
        if types[0] == types[1]:
            yield warpgroup(types, from_registers=True, selector=int(width(types[0]) >= 16))
    for swizzle in (0, 32, 64, 128):
        for transposes in (0, 0), (0, 1), (1, 0):
            yield warpgroup(("f16", "f16", "f32", ""), False, 1, swizzle, transposes)
        for ab in ("tf32", "e4m3"):
            yield warpgroup((ab, ab, "f32", ""), False, 0, swizzle, sign=-1)
