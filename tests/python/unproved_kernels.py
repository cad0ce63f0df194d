"""Small kernels whose results depend on the schedule."""

import jax
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.experimental.pallas import tpu as pltpu
from small_kernels import TILE, like

import tilesim

BODY_LINE = 7
LAST_WRITER = "atom.global.exch.b32 v, [out+20], block"
OWN_WORD = "mad.wide.u32 out, block, 4, out; st.global.u32 [out], block"
TERMS = np.repeat(np.float32([1e8, 1, -1e8, 1]), 128).reshape(4, 128)


def module(body):
    """`body` is on one line. `block` is the block's number plus 1, and `total` is a variable."""
    return f""".version 8.7
        .target sm_90a
        .address_size 64
        .global .u32 total = 100;
        .entry k(.param .u64 p_out) {{ .reg .b32 block, v; .reg .b64 out, x; .reg .pred p;
        ld.param.u64 out, [p_out]; mov.u32 block, %ctaid.x; add.u32 block, block, 1;
        {body};
        }}"""


def run(body, out=None, **options):
    out = np.zeros((2, 4), np.uint32) if out is None else out
    return tilesim.run_ptx(module(body), "h100", entry="k", grid=4, block=1, args=[out], **options)


def summed_rows(x):
    """Each block adds its row to the total."""

    total_ref = jax.new_ref(jax.numpy.zeros(128, x.dtype))

    def add_row(x_ref):
        row = x_ref[lax.axis_index("row")]
        plgpu.atomic_add(total_ref, row)  # adds in any order

    plgpu.kernel(add_row, out_type=(), grid=(len(x),), grid_names=("row",))(x)
    return total_ref[...]


def gpu_last_sender(x):
    """Every device stores its tile in the output of device 0."""

    def send(x_ref, out_ref, done):
        own = lax.axis_index("x")
        plgpu.remote_ref(out_ref, {"x": own * 0})[...] = x_ref[...]
        pl.semaphore_signal(done, device_id={"x": own * 0})
        pl.when(own == 0)(lambda: pl.semaphore_wait(done, lax.axis_size("x")))

    return plgpu.kernel(send, out_type=like(x), scratch_types=[plgpu.SemaphoreType.REGULAR])(x)


def tpu_last_sender(x):
    """Every device copies its tile to the output of the last one."""

    def send(x_ref, out_ref, sent, received):
        last = lax.axis_size("x") - 1
        copy = pltpu.make_async_remote_copy(x_ref, out_ref, sent, received, {"x": last})
        copy.start()
        copy.wait_send()

        @pl.when(lax.axis_index("x") == last)
        def _():
            for _ in range(last + 1):
                copy.wait_recv()

    anywhere = pl.BlockSpec(memory_space=pl.ANY)
    return pl.pallas_call(
        send,
        out_shape=like(TILE),
        in_specs=[anywhere],
        out_specs=anywhere,
        scratch_shapes=[pltpu.SemaphoreType.DMA] * 2,
    )(x)
