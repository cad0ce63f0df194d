"""The Pallas kernels shipped in jax.experimental.pallas.ops, at modest sizes, and a gather.

Nothing here says how a kernel is executed. To check one:

    w = WORKLOADS["tpu_matmul"]
    args = w.inputs()
    assert w.error(jax.jit(w.fn)(*args), w.reference(*args)) <= w.tolerance

Some shipped kernels query the device while tracing (`core_count`, the CUDA
runtime version, the TPU generation). Answering is up to whoever executes them.
"""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas import tpu_sc as plsc
from jax.experimental.pallas.ops.gpu import (
    attention_mgpu,
    blackwell_matmul_mgpu,
    blackwell_ragged_dot_mgpu,
    hopper_matmul_mgpu,
    hopper_mixed_type_matmul_mgpu,
    ragged_dot_mgpu,
)
from jax.experimental.pallas.ops.tpu import (
    all_gather,
    flash_attention,
    matmul,
    megablox,
    paged_attention,
    ragged_paged_attention,
    splash_attention,
)

F16, BF16, F32 = jnp.float16, jnp.bfloat16, jnp.float32
N = 1024  # Matmul extent and sequence length.
HEADS, HEAD_DIM = 4, 128
GROUP_SIZES = (200, 56, 468, 300)  # Sums to N; not all on tile boundaries.


@dataclasses.dataclass(frozen=True)
class Workload:
    name: str
    target: str  # Such as "tpu-v5e" or "h100".
    fn: Callable[..., jax.Array]  # Jittable; calls the shipped kernel.
    inputs: Callable[[], tuple[np.ndarray, ...]]  # Seeded.
    reference: Callable[..., jax.Array]  # Plain jnp, same arguments as `fn`.
    tolerance: float  # Upper bound on `error`.
    num_devices: int = 1

    @staticmethod
    def error(actual, expected) -> float:
        """max|actual - expected| / max|expected|; infinite on any NaN."""
        actual = np.asarray(actual).astype(np.float64)
        expected = np.asarray(expected).astype(np.float64)
        if actual.shape != expected.shape or not np.isfinite(actual).all():
            return float("inf")
        return float(np.abs(actual - expected).max() / np.abs(expected).max())


# Inputs.


def _normal(seed, shape, dtype, scale=1.0):
    values = np.random.default_rng(seed).standard_normal(shape, np.float32)
    return (values * scale).astype(dtype)


def _matmul_inputs(dtype):
    return _normal(0, (N, N), dtype), _normal(1, (N, N), dtype)


def _mixed_matmul_inputs():
    lhs = np.random.default_rng(0).integers(-128, 128, (N, N), np.int8)
    return lhs, _normal(1, (N, N), BF16)


def _grouped_inputs(dtype):
    rhs = _normal(1, (len(GROUP_SIZES), N, N), dtype)
    return _normal(0, (N, N), dtype), rhs, np.array(GROUP_SIZES, np.int32)


def _qkv(shape, dtype, q_scale=HEAD_DIM**-0.5):
    """q is pre-scaled, as these kernels apply no softmax scale by default."""
    return (_normal(0, shape, dtype, q_scale), _normal(1, shape, dtype), _normal(2, shape, dtype))


PAGE, PAGES_PER_SEQ, KV_HEADS, Q_HEADS = 16, 64, 2, 8
KV_LENS = (1024, 700, 129, 333)
Q_LENS = (1, 90, 1, 36)  # Mixed decode and prefill.
NUM_PAGES = len(KV_LENS) * PAGES_PER_SEQ


def _page_table():
    pages = np.random.default_rng(3).permutation(NUM_PAGES).astype(np.int32)
    return pages.reshape(len(KV_LENS), PAGES_PER_SEQ)


def _paged_inputs():
    q = _normal(0, (len(KV_LENS), Q_HEADS, HEAD_DIM), BF16, HEAD_DIM**-0.5)
    pages = (KV_HEADS, NUM_PAGES, PAGE, HEAD_DIM)
    return (
        q,
        _normal(1, pages, BF16),
        _normal(2, pages, BF16),
        np.array(KV_LENS, np.int32),
        _page_table(),
    )


def _ragged_paged_inputs():
    q = _normal(0, (sum(Q_LENS), Q_HEADS, HEAD_DIM), BF16, HEAD_DIM**-0.5)
    kv = _normal(1, (NUM_PAGES, PAGE, 2 * KV_HEADS, HEAD_DIM), BF16)
    return (
        q,
        kv,
        np.array(KV_LENS, np.int32),
        _page_table(),
        np.cumsum((0, *Q_LENS), dtype=np.int32),
        np.array([len(KV_LENS)], np.int32),
    )


# References, all computed in float32.


def _dot(a, b):
    return jnp.matmul(a.astype(F32), b.astype(F32), precision="highest")


def _grouped_dot(lhs, rhs, sizes):
    parts = jnp.split(lhs, np.cumsum(sizes)[:-1])
    return jnp.concatenate([_dot(a, b) for a, b in zip(parts, rhs, strict=True)])


def _attend(q, k, v, causal=False):
    """Attention on [..., seq, dim]. Causal queries are the last positions."""
    logits = _dot(q, jnp.swapaxes(k, -1, -2))
    if causal:
        q_len, kv_len = logits.shape[-2:]
        visible = jnp.tri(q_len, kv_len, kv_len - q_len, dtype=bool)
        logits = jnp.where(visible, logits, -jnp.inf)
    return _dot(jax.nn.softmax(logits), v)


def _gpu_attention_reference(q, k, v):
    q, k, v = (jnp.swapaxes(x, 1, 2).astype(F32) for x in (q, k, v))
    return jnp.swapaxes(_attend(q, k, v), 1, 2)


def _attend_pages(q, k_pages, v_pages, pages, length):
    """One sequence: q [seq, head, dim], k and v [kv_head, page, row, dim]."""

    def gather(x):
        x = x[:, pages].reshape(KV_HEADS, -1, HEAD_DIM)[:, :length]
        return jnp.repeat(x, Q_HEADS // KV_HEADS, axis=0)

    out = _attend(jnp.swapaxes(q, 0, 1), gather(k_pages), gather(v_pages), True)
    return jnp.swapaxes(out, 0, 1)


def _paged_reference(q, k, v, lengths, table):
    return jnp.concatenate(
        [_attend_pages(q[i : i + 1], k, v, table[i], length) for i, length in enumerate(lengths)]
    )


def _ragged_paged_reference(q, kv, lengths, table, starts, num_seqs):
    kv = jnp.moveaxis(kv, 2, 0)  # K and V heads are interleaved.
    return jnp.concatenate(
        [
            _attend_pages(q[starts[i] : starts[i + 1]], kv[0::2], kv[1::2], table[i], lengths[i])
            for i in range(num_seqs[0])
        ]
    )


# Calls into the shipped kernels.


def _tpu_matmul(a, b):
    return matmul.matmul(a, b, block_shape=(256, 256), block_k=256)


def _tpu_flash_attention(q, k, v):
    blocks = flash_attention.BlockSizes(block_q=256, block_k_major=256, block_k=128, block_b=1)
    return flash_attention.flash_attention(q, k, v, causal=True, block_sizes=blocks)


def _tpu_splash_attention(q, k, v):
    mask = splash_attention.MultiHeadMask([splash_attention.CausalMask((N, N))] * HEADS)
    blocks = splash_attention.BlockSizes(block_q=256, block_kv=256, block_kv_compute=128)
    return splash_attention.make_splash_mha_single_device(mask, block_sizes=blocks)(q, k, v)


def _tpu_gmm(lhs, rhs, sizes):
    return megablox.gmm(lhs, rhs, sizes, F32, (256, 256, 256))


def _tpu_paged_attention(*args):
    return paged_attention.paged_attention(*args, pages_per_compute_block=8)


def _tpu_ragged_paged_attention(*args):
    return ragged_paged_attention.ragged_paged_attention(
        *args, num_kv_pages_per_block=8, num_queries_per_block=32
    )


def _tpu_all_gather(x):
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:4]), ("ring",))
    return all_gather.all_gather(x, mesh=mesh, axis_name="ring")


def _hopper_matmul(a, b):
    config = hopper_matmul_mgpu.TuningConfig(
        tile_m=128, tile_n=128, tile_k=64, max_concurrent_steps=4
    )
    return hopper_matmul_mgpu.matmul(a, b, None, config)


def _hopper_mixed_matmul(a, b):
    config = hopper_mixed_type_matmul_mgpu.TuningConfig(
        tile_m=64, tile_n=128, tile_k=128, max_concurrent_steps=2
    )
    return hopper_mixed_type_matmul_mgpu.mixed_matmul_kernel(a, b, out_dtype=BF16, config=config)


def _hopper_attention(kernel, q, k, v):
    config = attention_mgpu.TuningConfig(block_q=64, block_kv=128, max_concurrent_steps=2)
    return kernel(q, k, v, config)


def _hopper_ragged_dot(lhs, rhs, sizes):
    return ragged_dot_mgpu.ragged_dot(
        lhs,
        rhs,
        group_sizes=sizes,
        block_m=128,
        block_n=128,
        block_k=64,
        max_concurrent_steps=4,
        grid_block_n=2,
    )


def _blackwell_matmul(a, b, collective):
    config = blackwell_matmul_mgpu.TuningConfig(
        tile_m=128, tile_n=128, tile_k=64, max_concurrent_steps=4, collective=collective
    )
    return blackwell_matmul_mgpu.matmul_kernel(a, b, config)


def _blackwell_ragged_dot(lhs, rhs, sizes):
    config = blackwell_ragged_dot_mgpu.TuningConfig(
        tile_m=128,
        tile_n=128,
        tile_k=64,
        max_concurrent_steps=4,
        collective=True,
        grid_tile_width=2,
        grid_minor_dim=blackwell_matmul_mgpu.MatmulDimension.N,
    )
    return blackwell_ragged_dot_mgpu.ragged_dot_kernel(lhs, rhs, sizes, config)


def _gather_inputs():
    rng, rows = np.random.default_rng(0), 65_536
    return rng.random((rows, 128), np.float32), rng.integers(rows, size=rows, dtype=np.int32)


def _sparse_core_gather(table, indices):
    """JAX ships none for the SparseCore."""

    def kernel(table_ref, indices_ref, out_ref):
        pltpu.emit_pipeline(
            lambda rows, block: pltpu.sync_copy(table_ref.at[rows], block),
            grid=(len(indices) // 128,),
            in_specs=[pl.BlockSpec((128,), lambda step: (step,))],
            out_specs=[pl.BlockSpec((128, 128), lambda step: (step, 0))],
            core_axis_name=("core", "subcore"),
            dimension_semantics=(pltpu.PARALLEL,),
        )(indices_ref, out_ref)

    mesh = plsc.VectorSubcoreMesh(core_axis_name="core", subcore_axis_name="subcore")
    out = jax.ShapeDtypeStruct((len(indices), 128), table.dtype)
    return pl.kernel(kernel, out_type=out, mesh=mesh)(table, indices)


_p = functools.partial
_causal = _p(_attend, causal=True)
_gpu_qkv = _p(_qkv, (1, N, HEADS, HEAD_DIM), F16)

WORKLOADS: dict[str, Workload] = {
    w.name: w
    for w in (
        Workload("tpu_matmul", "tpu-v5e", _tpu_matmul, _p(_matmul_inputs, BF16), _dot, 8e-3),
        Workload(
            "tpu_flash_attention",
            "tpu-v5e",
            _tpu_flash_attention,
            _p(_qkv, (1, HEADS, N, HEAD_DIM), BF16),
            _causal,
            1e-2,
        ),
        Workload(
            "tpu_splash_attention",
            "tpu-v5e",
            _tpu_splash_attention,
            _p(_qkv, (HEADS, N, HEAD_DIM), BF16),
            _causal,
            1e-2,
        ),
        Workload(
            "tpu_sparse_core_gather",
            "tpu-7x",
            _sparse_core_gather,
            _gather_inputs,
            _p(jnp.take, axis=0),
            0,
        ),
        Workload("tpu_gmm", "tpu-v5e", _tpu_gmm, _p(_grouped_inputs, BF16), _grouped_dot, 1e-4),
        Workload(
            "tpu_paged_attention",
            "tpu-v5e",
            _tpu_paged_attention,
            _paged_inputs,
            _paged_reference,
            2e-2,
        ),
        Workload(
            "tpu_ragged_paged_attention",
            "tpu-v5e",
            _tpu_ragged_paged_attention,
            _ragged_paged_inputs,
            _ragged_paged_reference,
            2e-2,
        ),
        Workload(
            "tpu_all_gather",
            "tpu-v5e",
            _tpu_all_gather,
            lambda: (_normal(0, (N, N), F32),),
            jnp.asarray,
            0.0,
            num_devices=4,
        ),
        Workload("hopper_matmul", "h100", _hopper_matmul, _p(_matmul_inputs, F16), _dot, 1e-3),
        Workload(
            "hopper_mixed_matmul", "h100", _hopper_mixed_matmul, _mixed_matmul_inputs, _dot, 8e-3
        ),
        Workload(
            "hopper_attention",
            "h100",
            _p(_hopper_attention, attention_mgpu.attention),
            _gpu_qkv,
            _gpu_attention_reference,
            3e-3,
        ),
        Workload(
            "hopper_attention_emitter",
            "h100",
            _p(_hopper_attention, attention_mgpu.attention_with_pipeline_emitter),
            _gpu_qkv,
            _gpu_attention_reference,
            3e-3,
        ),
        Workload(
            "hopper_ragged_dot",
            "h100",
            _hopper_ragged_dot,
            _p(_grouped_inputs, F16),
            _grouped_dot,
            1e-3,
        ),
        Workload(
            "blackwell_matmul",
            "b200",
            _p(_blackwell_matmul, collective=False),
            _p(_matmul_inputs, F16),
            _dot,
            1e-3,
        ),
        Workload(
            "blackwell_matmul_collective",
            "b200",
            _p(_blackwell_matmul, collective=True),
            _p(_matmul_inputs, F16),
            _dot,
            1e-3,
        ),
        Workload(
            "blackwell_ragged_dot",
            "b200",
            _blackwell_ragged_dot,
            _p(_grouped_inputs, F16),
            _grouped_dot,
            1e-3,
        ),
    )
}
