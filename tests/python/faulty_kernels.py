"""The manual's examples of the kinds that the zoo has no case for."""

import jax
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.experimental.pallas import tpu as pltpu
from small_kernels import TILE, like

ROW = TILE.reshape(-1)


def window(start):
    """128 elements of `ROW`. TMA needs `start` to be a multiple of 16 bytes."""

    def kernel(start_ref, x_gmem, o_gmem, stage, loaded):
        source = x_gmem.at[pl.ds(start_ref[0], 128)]
        plgpu.copy_gmem_to_smem(source, stage, loaded)
        plgpu.barrier_wait(loaded)
        o_gmem[...] = stage[...]

    scratch = [plgpu.SMEM((128,), ROW.dtype), plgpu.Barrier()]
    launch = plgpu.kernel(kernel, out_type=like(ROW[:128]), scratch_types=scratch)
    return launch(np.array([start], np.int32), ROW)


def divided(count):
    def kernel(count_ref, x_ref, o_ref):
        pl.debug_check(count_ref[0] > 0, "count must be positive")
        o_ref[...] = x_ref[...] / count_ref[0]

    in_specs = [pl.BlockSpec(memory_space=pltpu.SMEM), pl.BlockSpec()]
    launch = pl.pallas_call(kernel, out_shape=like(TILE), in_specs=in_specs)
    with pl.enable_debug_checks():
        return jax.jit(launch)(np.array([count], np.int32), TILE)
