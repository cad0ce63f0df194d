"""Bulk reductions of floats, interleaved tensors, and im2col stores."""

import itertools
from collections.abc import Iterator

import numpy as np
from driver import TensorMap
from snippets import BLANK, Snippet, blank, fill_tile
from values import floats, generator, operands, width

ELEMENT_TYPES = {
    "u8": 0,
    "u16": 1,
    "u32": 2,
    "f16": 6,
    "f32": 7,
    "f64": 8,
    "bf16": 9,
    "f32_ftz": 10,
}
FINISH = "@t0 cp.async.bulk.commit_group; @t0 cp.async.bulk.wait_group 0;"
TILE_BYTES, TENSOR_BYTES = 8192, 32768


def terms(dtype: str) -> list[np.ndarray]:
    """512 pairs: corners, and then numbers round the smallest normal one."""
    rng = generator("terms", dtype)
    columns = operands(dtype, 2, 0)
    return [np.concatenate([it, floats(rng, dtype, 512 - len(it), "tiny")]) for it in columns]


def reductions() -> Iterator[Snippet]:
    for dtype in ("f32", "f16", "bf16", "f64"):
        (src, dst), size = terms(dtype), width(dtype) // 8
        fill, is_half = fill_tile(src.nbytes, 32), size == 2
        add = f"add{'.noftz' * is_half}.{dtype}"
        for op in [add, *([f"min.{dtype}", f"max.{dtype}"] * is_half)]:
            copy = f"cp.reduce.async.bulk.global.shared::cta.bulk_group.{op} [dst],[tile]"
            yield Snippet(f"bulk {op}", f"{fill}@t0 {copy},{src.nbytes}; {FINISH}", dst, src)
        for name in [dtype, *(["f32_ftz"] * (dtype == "f32"))]:
            it = TensorMap(1, ELEMENT_TYPES[name], [32, 16], [32 * size], [1, 1], [32, 16])
            copy = "cp.reduce.async.bulk.tensor.2d.global.shared::cta.add.bulk_group"
            ptx = f"{fill}mov.u32 i,0; @t0 {copy} [map,{{i,i}}],[tile]; {FINISH}"
            yield Snippet(f"tensor add.{name}", ptx, dst, src, map=it)
        value, bits = {2: "h0", 4: "v", 8: "z"}[size], f"b{8 * size}"
        start = f"mad.wide.u32 x,tid,{size},src; mad.wide.u32 y,tid,{size},dst;"
        ptx = f"{start} ld.{bits} {value},[x]; red.global.{add} [y],{value};"
        yield Snippet(f"red.global.{add}", ptx, dst, src, block=512)
        ptx = f"""{start} mov.u32 u,tile; mad.lo.u32 u,tid,{size},u;
ld.{bits} {value},[y]; st.shared.{bits} [u],{value}; ld.{bits} {value},[x];
red.shared.{add} [u],{value}; ld.shared.{bits} {value},[u]; st.{bits} [y],{value};"""
        yield Snippet(f"red.shared.{add}", ptx, dst, src, block=512)


def numbered(size: int) -> np.ndarray:
    return np.arange(1, size // 2 + 1, dtype=np.uint16)


def tile_operand(corner: list[int]) -> tuple[str, str]:
    moves = "".join(f"mov.u32 c{i},{at};" for i, at in enumerate(corner))
    return moves, f"[map,{{{','.join(f'c{i}' for i in range(len(corner)))}}}]"


def written_bytes(dst: np.ndarray) -> int:
    return 4 * int((dst[: TILE_BYTES // 4] != BLANK).sum())


def load(label: str, it: TensorMap, corner: list[int], offsets: list[int]) -> Snippet:
    """`dst` gets the tile, and then whether `n` bytes completed the phase."""
    moves, tile = tile_operand(corner)
    moves += "".join(f"mov.u16 h{i},{at};" for i, at in enumerate(offsets))
    mode = ".im2col" if offsets else ""
    last = f",{{{','.join(f'h{i}' for i in range(len(offsets)))}}}" if offsets else ""
    opcode = f"cp.async.bulk.tensor.{len(corner)}d.shared::cluster.global{mode}"
    ptx = f"""mbarrier.init.shared.b64 [bar],1; {fill_tile(TILE_BYTES, 1, "dst")}{moves}
setp.eq.u32 p,n,0; selp.b32 v,65536,n,p; mbarrier.arrive.expect_tx.shared.b64 _,[bar],v;
{opcode}.mbarrier::complete_tx::bytes [tile],{tile},[bar]{last}; mov.u32 i,0;
POLL: mbarrier.test_wait.parity.shared.b64 p,[bar],0; @p bra SEEN;
nanosleep.u32 1000; add.u32 i,i,1; setp.lt.u32 q,i,2000; @q bra POLL;
SEEN: selp.b32 v,1,0,p; st.b32 [dst+{TILE_BYTES}],v; mov.u32 i,0; mov.u32 u,tile;
DUMP: ld.shared.b32 v,[u]; mad.wide.u32 x,i,4,dst; st.b32 [x],v; add.u32 u,u,4; add.u32 i,i,1;
setp.lt.u32 p,i,{TILE_BYTES // 4}; @p bra DUMP;"""
    fields = {"block": 1, "map": it, "n": written_bytes, "alone": True}
    return Snippet(label, ptx, blank(TILE_BYTES // 4 + 1), numbered(TENSOR_BYTES), **fields)


def store(label: str, it: TensorMap, corner: list[int], adds: bool = False) -> Snippet:
    moves, tile = tile_operand(corner)
    opcode = f"cp{'.reduce' * adds}.async.bulk.tensor.{len(corner)}d.global.shared::cta"
    opcode += ".add" * adds + ".im2col_no_offs" * bool(it.im2col)
    ptx = f"{fill_tile(TILE_BYTES, 32)}{moves}\n@t0 {opcode}.bulk_group {tile},[tile]; {FINISH}"
    return Snippet(label, ptx, blank(TENSOR_BYTES // 4), numbered(TILE_BYTES), map=it, alone=True)


def dense(row_bytes: int, dims: list[int]) -> list[int]:
    return [*itertools.accumulate(dims[1:-1], lambda a, b: a * b, initial=row_bytes)]


def interleaved() -> Iterator[Snippet]:
    for index in range(40):
        rng, rank = generator("interleaved", index), 3 + index % 3
        interleave, dtype = (16, 32)[index // 3 % 2], ("u16", "u32", "u16", "u8")[index // 6 % 4]
        swizzle = 32 if interleave == 32 else int(rng.choice([0, 0, 32, 64, 128]))
        inner = max(128 // width(dtype), 8)
        dims = [int(rng.integers(inner - 2, inner + 3)), *rng.integers(2, 4, rank - 1).tolist()]
        box = [inner, *rng.integers(1, 3, rank - 1).tolist()]
        steps = rng.integers(1, 3, rank).tolist() if index % 5 == 4 else [1] * rank
        is_store = index % 4 == 3
        corner = rng.integers(0 if is_store else -1, 2, rank).tolist() if index > 5 else [0] * rank
        strides = dense(dims[0] * interleave, dims)
        shape = ELEMENT_TYPES[dtype], dims, strides, steps
        fields = {"interleave": interleave, "swizzle": swizzle}
        if index >= 30 and not is_store:
            sides = {"lower": [-(index % 2)] * (rank - 2), "upper": [0] * (rank - 2)}
            pixels = {"channels": interleave * 8 // width(dtype), "pixels": 12, **sides}
            it = TensorMap(0, *shape, im2col=pixels, **fields)
            yield load(f"im2col load {index}", it, [0] * rank, [index % 2] * (rank - 2))
        elif is_store:
            yield store(f"store {index}", TensorMap(1, *shape, box, **fields), corner)
        else:
            yield load(f"load {index}", TensorMap(0, *shape, box, **fields), corner, [])


def im2col_stores() -> Iterator[Snippet]:
    for index in range(24):
        rng, rank, adds = generator("im2col", index), 3 + index % 3, index % 4 == 3
        dtype = "u32" if adds or index % 2 else "u16"
        swizzle = int(rng.choice([0, 0, 32, 64, 128]))
        size = width(dtype) // 8
        channels = (swizzle or 16) // size
        dims = [
            channels + 16 // size * int(rng.integers(2)),
            *rng.integers(3, 5, rank - 2).tolist(),
            2,
        ]
        # A store's box must lie inside the tensor.
        lower = rng.integers(0, 2, rank - 2) * (index >= 8)
        upper = -rng.integers(0, 2, rank - 2) * (index >= 8)
        steps = [
            1,
            *(rng.integers(1, 3, rank - 2).tolist() if index >= 16 else [1] * (rank - 2)),
            1,
        ]
        pixels = {"channels": channels, "pixels": int(rng.integers(4, 17))}
        pixels |= {"lower": lower.tolist(), "upper": upper.tolist()}
        shape = ELEMENT_TYPES[dtype], dims, dense(dims[0] * size, dims), steps
        corner = [
            16 // size * (index % 5 == 4),
            *np.maximum(lower, index % 2).tolist(),
            index // 6 % 2,
        ]
        it = TensorMap(1, *shape, im2col=pixels, swizzle=swizzle)
        yield store(f"{'add' if adds else 'store'} {index}", it, corner, adds)
