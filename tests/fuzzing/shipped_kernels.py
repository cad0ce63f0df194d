"""Fuzzes JAX's shipped kernels over their tuning configs and small shapes.

python tests/fuzzing/shipped_kernels.py [--cases N] [--seed N] [--all] [KERNEL ...]
"""

import argparse
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.pallas.ops.gpu import attention_mgpu as attention
from jax.experimental.pallas.ops.gpu import blackwell_matmul_mgpu as blackwell
from jax.experimental.pallas.ops.gpu import blackwell_ragged_dot_mgpu as blackwell_ragged
from jax.experimental.pallas.ops.gpu import hopper_matmul_mgpu as hopper
from jax.experimental.pallas.ops.gpu import hopper_mixed_type_matmul_mgpu as mixed
from jax.experimental.pallas.ops.gpu import ragged_dot_mgpu, transposed_ragged_dot_mgpu
from jax.experimental.pallas.ops.tpu import (
    flash_attention,
    matmul,
    megablox,
    paged_attention,
    ragged_paged_attention,
    splash_attention,
)

import tilesim

F16, BF16 = np.float16, jnp.bfloat16
KERNELS = {}
BOTH = [False, True]
TILES = {"m_tiles": [1, 2, 3], "n_tiles": [1, 2, 3], "k_tiles": [1, 2, 3, 5]}
GROUPS = {"groups": ["whole", "halves", "ragged", "first_empty", "last_empty", "tiny"]}
PAGE, HEAD = 16, 128


def fuzzed(target, reference, known_fault=lambda c: False, **space):
    def register(build):
        def sound(config):
            if known_fault(config):
                raise ValueError("a known fault")
            return build(config)

        KERNELS[build.__name__] = (sound, build), space, reference, target
        return build

    return register


def normal(dtype, *shape, scale=1.0):
    return (scale * np.random.default_rng(shape).standard_normal(shape, np.float32)).astype(dtype)


def extents(c, m, n, k):
    return c["m_tiles"] * m, c["n_tiles"] * n, c["k_tiles"] * k


def group_sizes(c, rows):
    sizes = {
        "whole": [],
        "halves": [rows // 2],
        "ragged": [rows // 3 + 1, 5],
        "first_empty": [0, 7],
        "last_empty": [rows],
        "tiny": [1, 1, 0, 1],
    }[c["groups"]]
    return np.array([*sizes, rows - sum(sizes)], np.int32)


def tuning(module, c, **more):
    fields = {name: c[name] for name in module.TuningConfig.__dataclass_fields__ if name in c}
    return module.TuningConfig(**fields, **more)


def dot(a, b):
    return a.astype(np.float32) @ b.astype(np.float32)


def grouped_dot(lhs, rhs, sizes, config):
    rhs = rhs.mT if config.get("transpose_rhs") else rhs
    return np.concatenate(list(map(dot, np.split(lhs, sizes.cumsum()[:-1]), rhs)))


def grouped_outer(lhs, rhs, sizes):
    parts = (np.split(side, sizes.cumsum()[:-1]) for side in (lhs, rhs))
    return np.stack([dot(a.T, b) for a, b in zip(*parts, strict=True)])


def attend(q, k, v, causal, offset=0):
    """On [..., head, position, feature]. Query `i` sees the keys up to `i + offset`."""
    k, v = (np.repeat(x, q.shape[-3] // x.shape[-3], axis=-3) for x in (k, v))
    logits = dot(q, k.mT)
    if causal:
        logits = np.where(np.tri(*logits.shape[-2:], offset, bool), logits, -np.inf)
    weights = np.exp(logits - logits.max(-1, keepdims=True))
    return dot(weights / weights.sum(-1, keepdims=True), v)


def dense_attention(q, k, v, config):
    return attend(q, k, v, config["causal"])


def gpu_attention(q, k, v, config):
    return attend(*(x.swapaxes(1, 2) for x in (q, k, v)), config.get("causal")).swapaxes(1, 2)


def attend_pages(q, k, v, pages, length):
    k, v = (x[:, pages].reshape(len(x), -1, HEAD)[:, :length] for x in (k, v))
    return attend(q.swapaxes(0, 1), k, v, True, length - len(q)).swapaxes(0, 1)


def paged(q, k, v, lengths, table):
    parts = (attend_pages(q[i : i + 1], k, v, table[i], n) for i, n in enumerate(lengths))
    return np.concatenate(list(parts))


def ragged_paged(q, kv, lengths, table, starts, _):
    kv, parts = np.moveaxis(kv, 2, 0), zip(np.split(q, starts[1:-1]), table, lengths, strict=True)
    return np.concatenate([attend_pages(own, kv[::2], kv[1::2], *rest) for own, *rest in parts])


HOPPER = {
    **TILES,
    "tile_m": [64, 128],
    "tile_n": [64, 128],
    "tile_k": [64, 128],
    "max_concurrent_steps": [1, 2, 4],
    "epi_tile_n": [64, 32, None],
    "grid_tile_width": [1, 2, 4],
    "grid_minor_dim": [0, 1],
    "wg_dimension": [0, 1],
    "cluster_dimension": [None, 0, 1],
}


def hopper_extents(c):
    doublings = [[c["wg_dimension"], c["cluster_dimension"]].count(axis) for axis in (0, 1)]
    return extents(c, c["tile_m"] << doublings[0], c["tile_n"] << doublings[1], c["tile_k"])


@fuzzed("h100", dot, **HOPPER)
def hopper_matmul(c):
    m, n, k = hopper_extents(c)
    inputs = normal(F16, m, k), normal(F16, k, n)
    return lambda a, b: hopper.matmul(a, b, None, tuning(hopper, c)), inputs


@fuzzed("h100", dot, **HOPPER)
def hopper_mixed_matmul(c):
    m, n, k = hopper_extents(c)
    kernel = functools.partial(mixed.mixed_matmul_kernel, out_dtype=BF16, config=tuning(mixed, c))
    return kernel, (normal(np.int8, m, k, scale=20), normal(BF16, k, n))


ATTENTION = {
    "q_tiles": [1, 2],
    "kv_tiles": [1, 2, 3, 4],
    "heads": [(1, 1), (2, 1), (2, 2)],
    "head_dim": [64, 128],
    "block_q": [64],
    "block_kv": [64, 128],
    "max_concurrent_steps": [2, 3, 4],
    "use_schedule_barrier": BOTH,
}


def attention_inputs(c):
    q = normal(F16, 1, 2 * c["q_tiles"] * c["block_q"], c["heads"][0], c["head_dim"], scale=0.1)
    return q, *normal(F16, 2, 1, c["kv_tiles"] * c["block_kv"], c["heads"][1], c["head_dim"])


def has_more_queries_than_keys(c):
    return c["causal"] and 2 * c["q_tiles"] * c["block_q"] > c["kv_tiles"] * c["block_kv"]


@fuzzed("h100", gpu_attention, has_more_queries_than_keys, **ATTENTION, causal=BOTH)
def hopper_attention(c):
    return lambda *qkv: attention.attention(*qkv, tuning(attention, c)), attention_inputs(c)


@fuzzed("h100", gpu_attention, **ATTENTION)
def hopper_attention_emitter(c):
    kernel = attention.attention_with_pipeline_emitter
    return lambda *qkv: kernel(*qkv, tuning(attention, c)), attention_inputs(c)


RAGGED = {
    "block_m": [64, 128],
    "block_n": [64, 128],
    "block_k": [64, 128],
    "max_concurrent_steps": [1, 2, 4],
    "grid_block_n": [1, 2],
}


@fuzzed("h100", grouped_dot, **TILES, **GROUPS, **RAGGED, transpose_rhs=BOTH)
def hopper_ragged_dot(c):
    m, n, k = extents(c, c["block_m"], c["block_n"] * c["grid_block_n"], c["block_k"])
    sizes, options = group_sizes(c, m), {name: c[name] for name in [*RAGGED, "transpose_rhs"]}
    rhs = normal(F16, len(sizes), *((n, k) if c["transpose_rhs"] else (k, n)))
    kernel = lambda a, b, sizes: ragged_dot_mgpu.ragged_dot(a, b, group_sizes=sizes, **options)
    return kernel, (normal(F16, m, k), rhs, sizes)


@fuzzed("h100", grouped_outer, **TILES, **GROUPS, **RAGGED)
def hopper_transposed_ragged_dot(c):
    m, n, k = extents(c, c["block_m"], c["block_n"] * c["grid_block_n"], c["block_k"])
    call, options = transposed_ragged_dot_mgpu.transposed_ragged_dot, {n: c[n] for n in RAGGED}
    kernel = lambda a, b, sizes: call(a, b, group_sizes=sizes, **options)
    return kernel, (normal(F16, k, m), normal(F16, k, n, scale=2), group_sizes(c, k))


BLACKWELL = {
    **TILES,
    "tile_m": [128],
    "tile_n": [64, 128],
    "tile_k": [64, 128],
    "max_concurrent_steps": [1, 2, 4],
    "collective": BOTH,
    "epilogue_tile_n": [64, 32],
    "grid_minor_dim": [0, 1],
    "grid_tile_width": [1, 2, 4],
}


def blackwell_extents(c):
    return extents(c, c["tile_m"] << c["collective"], c["tile_n"] << c["collective"], c["tile_k"])


@fuzzed("b200", dot, **BLACKWELL)
def blackwell_matmul(c):
    m, n, k = blackwell_extents(c)
    inputs = normal(F16, m, k), normal(F16, k, n)
    return lambda a, b: blackwell.matmul_kernel(a, b, tuning(blackwell, c)), inputs


def is_alone_or_narrow(c):
    return not c["collective"] or c["epilogue_tile_n"] < 64


@fuzzed("b200", grouped_dot, is_alone_or_narrow, **BLACKWELL, **GROUPS)
def blackwell_ragged_dot(c):
    m, n, k = blackwell_extents(c)
    sizes, config = group_sizes(c, m), tuning(blackwell_ragged, c)
    inputs = normal(F16, m, k), normal(F16, len(sizes), k, n), sizes
    return lambda *arrays: blackwell_ragged.ragged_dot_kernel(*arrays, config), inputs


TPU_BLOCKS = {"block_m": [8, 128, 256], "block_n": [128, 256], "block_k": [128, 256]}
OVERHANG = {"overhang": [(0, 0, 0), (8, 0, 0), (0, 128, 0), (0, 0, 128), (0, 0, 40)]}


def tpu_extents(c):
    return np.add(extents(c, *(c[name] for name in TPU_BLOCKS)), c["overhang"]).tolist()


def has_partial_blocks(c):
    return any(extra % c[name] for extra, name in zip(c["overhang"], TPU_BLOCKS, strict=True))


@fuzzed("tpu-v5e", dot, has_partial_blocks, **TILES, **TPU_BLOCKS, **OVERHANG)
def tpu_matmul(c):
    m, n, k = tpu_extents(c)
    blocks = {"block_shape": (c["block_m"], c["block_n"]), "block_k": c["block_k"]}
    return functools.partial(matmul.matmul, **blocks), (normal(BF16, m, k), normal(BF16, k, n))


@fuzzed("tpu-v5p", grouped_dot, **TILES, **TPU_BLOCKS, **OVERHANG, **GROUPS, transpose_rhs=BOTH)
def tpu_gmm(c):
    m, n, k = tpu_extents(c)
    sizes, tiling = group_sizes(c, m), (c["block_m"], c["block_k"], c["block_n"])
    rhs = normal(BF16, len(sizes), *((n, k) if c["transpose_rhs"] else (k, n)))
    kernel = lambda *a: megablox.gmm(*a, jnp.float32, tiling, transpose_rhs=c["transpose_rhs"])
    return kernel, (normal(BF16, m, k), rhs, sizes)


TPU_ATTENTION = {
    "q_tiles": [1, 2, 3],
    "kv_tiles": [1, 2, 3],
    "heads": [1, 2],
    "head_dim": [128, 64, 256],
    "block_q": [128, 256],
    "block_kv": [128, 256],
    "block_compute": [128, 256],
    "causal": BOTH,
}


def tpu_attention_inputs(c):
    q = normal(BF16, c["heads"], c["q_tiles"] * c["block_q"], c["head_dim"], scale=0.1)
    return q, *normal(BF16, 2, c["heads"], c["kv_tiles"] * c["block_kv"], c["head_dim"])


@fuzzed("tpu-v5e", dense_attention, **TPU_ATTENTION)
def tpu_flash_attention(c):
    blocks = flash_attention.BlockSizes(c["block_q"], c["block_kv"], c["block_compute"], 1)
    options = {"causal": c["causal"], "block_sizes": blocks}
    kernel = functools.partial(flash_attention.flash_attention, **options)
    return kernel, [x[None] for x in tpu_attention_inputs(c)]


@fuzzed("tpu-v5p", dense_attention, **TPU_ATTENTION)
def tpu_splash_attention(c):
    q, k, v = tpu_attention_inputs(c)
    mask = splash_attention.CausalMask if c["causal"] else splash_attention.FullMask
    masks = splash_attention.MultiHeadMask([mask((q.shape[1], k.shape[1]))] * len(q))
    blocks = splash_attention.BlockSizes(c["block_q"], c["block_kv"], c["block_compute"])
    kernel = splash_attention.make_splash_mha_single_device(masks, block_sizes=blocks)
    return lambda *qkv: kernel(*qkv), (q, k, v)


PAGED = {
    "lengths": [(16,), (1,), (17, 64), (128, 3, 33), (100, 1, 1, 128)],
    "heads": [(1, 1), (4, 2), (8, 1), (16, 2)],
    "pages_per_block": [1, 2, 8],
}


def page_table(c):
    count = len(c["lengths"])
    pages = np.random.default_rng(0).permutation(8 * count).astype(np.int32)
    return np.array(c["lengths"], np.int32), pages.reshape(count, 8)


@fuzzed("tpu-v5p", paged, **PAGED, megacore_mode=[None, "kv_head", "batch"], inline_seq_dim=BOTH)
def tpu_paged_attention(c):
    lengths, table = page_table(c)
    q = normal(BF16, len(lengths), c["heads"][0], HEAD, scale=0.1)
    options = {name: c[name] for name in ("megacore_mode", "inline_seq_dim")}
    options["pages_per_compute_block"] = c["pages_per_block"]
    kv = normal(BF16, 2, c["heads"][1], table.size, PAGE, HEAD)
    return functools.partial(paged_attention.paged_attention, **options), (q, *kv, lengths, table)


@fuzzed("tpu-v5e", ragged_paged, **PAGED, queries=[1, 5, 128], queries_per_block=[8, 16, 32])
def tpu_ragged_paged_attention(c):
    lengths, table = page_table(c)
    starts = np.cumsum([0, *np.minimum(lengths, c["queries"])], dtype=np.int32)
    q = normal(BF16, int(starts[-1]), c["heads"][0], HEAD, scale=0.1)
    kv = normal(BF16, table.size, PAGE, 2 * c["heads"][1], HEAD)
    kernel = functools.partial(
        ragged_paged_attention.ragged_paged_attention,
        num_kv_pages_per_block=c["pages_per_block"],
        num_queries_per_block=c["queries_per_block"],
    )
    return kernel, (q, kv, lengths, table, starts, np.array([len(lengths)], np.int32))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kernels", nargs="*", metavar="KERNEL", help=", ".join(KERNELS))
    parser.add_argument("--cases", type=int, default=60)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--all", action="store_true", help="try the known faults too")
    options = parser.parse_args()
    for name in options.kernels or KERNELS:
        builds, *rest = KERNELS[name]
        settings = {"cases": options.cases, "seed": options.seed, "name": name, "check": False}
        report = tilesim.fuzz(builds[options.all], *rest, **settings)
        print(f"# {name}, JAX {jax.__version__}\n\n{report}\n", flush=True)
