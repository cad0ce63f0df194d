"""The smallest kernels that are right, faulty, unsupported or endless."""

import pathlib

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.experimental.pallas import tpu as pltpu
from jax.interpreters import mlir
from jaxlib.mlir import ir

import tilesim

TILE = np.arange(8 * 128, dtype=np.float32).reshape(8, 128)


def line_of(marker, file=__file__):
    """The number of the line that ends in `# marker`."""
    lines = pathlib.Path(file).read_text().splitlines()
    (number,) = (i for i, line in enumerate(lines, 1) if line.endswith(f"# {marker}"))
    return number


def like(x):
    return jax.ShapeDtypeStruct(x.shape, x.dtype)


def plain_kernel(body, inputs, outputs, scratch=(), **options):
    """One warpgroup of plain Mosaic GPU."""
    context = mlir.make_ir_context()
    mgpu.dialect.register_dialect(context)
    with context, ir.Location.unknown():
        return mgpu.as_gpu_kernel(body, (1, 1, 1), (128, 1, 1), inputs, outputs, scratch, **options)


def tpu_double(x, **options):
    def double(x_ref, out_ref):
        out_ref[...] = x_ref[...] * 2

    return pl.pallas_call(double, out_shape=like(x), **options)(x)  # tpu call


def gpu_double(x, **options):
    def double(x_ref, out_ref):
        out_ref[...] = x_ref[...] * 2

    return plgpu.kernel(double, out_type=like(x), **options)(x)  # gpu call


def tpu_block(x, index):
    """Block number `index` of 8 rows, which is out of bounds if there are too few."""

    def copy(index_ref, x_ref, out_ref):
        out_ref[...] = x_ref[...]

    grid_spec = pltpu.PrefetchScalarGridSpec(
        num_scalar_prefetch=1,
        grid=(1,),
        in_specs=[pl.BlockSpec((8, 128), lambda _, index: (index[0], 0))],  # index map
        out_specs=pl.BlockSpec((8, 128), lambda *_: (0, 0)),
    )
    return pl.pallas_call(copy, out_shape=like(TILE), grid_spec=grid_spec)(jnp.array([index]), x)


def gpu_deadlock(x):
    def wait(x_ref, out_ref, barrier):
        plgpu.barrier_wait(barrier)  # deadlock
        out_ref[...] = x_ref[...]

    return plgpu.kernel(wait, out_type=like(x), scratch_types=[plgpu.Barrier()])(x)


def read_texture():
    module = """.version 8.7
    .target sm_90a
    .address_size 64
    .file 1 "texture.cu"
    .entry k() { .reg .b32 r<4>; .reg .b64 d;
        .loc 1 7 1
        tex.1d.v4.u32.s32 {r0, r1, r2, r3}, [d, {r0}]; }"""
    tilesim.run_ptx(module, "h100", entry="k", grid=1, block=1, args=[])


def spin(target, x, steps):
    """Takes as long as `steps` asks."""

    def count(x_ref, out_ref):
        step = lambda _, total: total * 0.5 + 1
        inner = lambda _, total: jax.lax.fori_loop(0, steps, step, total)
        out_ref[...] = jax.lax.fori_loop(0, steps, inner, x_ref[...])

    if target.startswith("tpu"):
        return pl.pallas_call(count, out_shape=like(x))(x)
    return plgpu.kernel(count, out_type=like(x))(x)
