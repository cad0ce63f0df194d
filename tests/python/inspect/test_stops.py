"""Callbacks at lines and on writes, and stopping at a NaN."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from small_kernels import TILE, like, line_of
from tutorial_kernels import racing_matmul, sums, wrong_sums

import tilesim

SWIZZLED = racing_matmul.SWIZZLED


def place(marker):
    return f"{__file__}:{line_of(marker, __file__)}"


def running_sum(x):
    def kernel(x_ref, out_ref, total):
        total[...] = jnp.zeros(128, jnp.float32)

        @pl.loop(0, 3)
        def _(step):
            total[...] += x_ref[step + jax.lax.axis_index("i")]  # add

        out_ref[jax.lax.axis_index("i")] = total[...]

    scratch = [plgpu.SMEM((128,), jnp.float32)]
    options = {"grid": (2,), "grid_names": ("i",), "scratch_types": scratch}
    return plgpu.kernel(kernel, out_type=like(x[:2]), **options)(x)


@pytest.mark.every_jax
def test_gpu_stops_before_a_line_and_after_a_write():
    before, after, everyone = [], [], []
    stops = [
        tilesim.at_line(place("add"), before.append, block=(1,), warp=2),
        tilesim.on_write("total", after.append, index=70, block=(1, 0, 0)),
        tilesim.at_line(place("add"), everyone.append),
    ]
    with tilesim.emulate("h100", stops=stops):
        result = running_sum(TILE)
    np.testing.assert_array_equal(result, [TILE[:3].sum(0), TILE[1:4].sum(0)])
    partial = [0, *TILE[1:4, 70].cumsum()]
    assert [stop.memory["total"].values[70] for stop in before] == partial[:3]
    assert [stop.memory["total"].values[70] for stop in after] == partial
    assert {(stop.block, stop.warp, stop.step) for stop in after} == {((1, 0, 0), 2, None)}
    assert len(everyone) == 2 * 4 * 3


def test_writes_by_tma_and_the_tensor_core_are_watched():
    copies, products = [], []
    stops = [
        tilesim.on_write("a", copies.append, index=(1, 9, 63)),
        tilesim.on_write("acc", products.append, index=(127, 1)),
    ]
    a, b = racing_matmul.A, racing_matmul.B
    with tilesim.emulate("b200", checks="off", stops=stops):
        racing_matmul.kernel(a, b)
    assert [stop.memory["a"].values[1, 9, 63] for stop in copies] == [a[9, 127], a[9, 255]]
    partial = (a[127].astype(np.float32) * b[:, 1]).cumsum()[15::16]
    assert [stop.memory["acc"].values[127, 1] for stop in products] == partial.tolist()


def test_a_prefetch_is_announced_at_the_step_that_sees_it():
    seen = []
    x = np.arange(16 * 384, dtype=np.float32).reshape(16, 384)
    with tilesim.emulate("tpu-v5e", stops=[tilesim.on_write("x_ref", seen.append)]):
        wrong_sums.kernel(x)
    assert [stop.step for stop in seen] == [(i, j) for i in range(2) for j in range(3)]
    assert [s.memory["x_ref"].values[0, 0] for s in seen] == x[::8, ::128].ravel().tolist()


def test_a_callbacks_exception_ends_the_block():
    with pytest.raises(ZeroDivisionError):
        sums(stops=[tilesim.on_write("acc_ref", lambda _: 1 / 0)])


@pytest.mark.parametrize(
    "stop",
    [
        tilesim.at_line("wrong_sums.py:1", print),
        tilesim.on_write("acc_ref", print, index=(8, 0)),
        tilesim.on_write("acc_ref", print, device=1),
    ],
)
def test_a_stop_that_is_never_reached_is_pointed_out(stop):
    with pytest.warns(UserWarning, match="never reached"):
        sums(stops=[stop])


def test_bad_stops_are_refused():
    with pytest.raises(ValueError, match="cannot pick a warp on a TPU"):
        sums(stops=[tilesim.on_write("x", print, warp=0)])
    with pytest.raises(TypeError, match="stops must be a list"):
        sums(stops=tilesim.on_write("x", print))
    with pytest.raises(ValueError, match="needs a place"):
        tilesim.at_line("kernel.py", print)


def test_the_debugger_works_in_a_callback():
    script = (
        "import tilesim, wrong_sums as w\n"
        "def look(stop):\n    breakpoint()\n    pass\n"
        "with tilesim.emulate('tpu-v5e', stops=[tilesim.on_write('out_ref', look, step=(0, 1))]):\n"
        "    print('result', w.kernel(w.X)[0, 0])"
    )
    done = subprocess.run(
        [sys.executable, "-c", script],
        cwd=wrong_sums.__file__.removesuffix("wrong_sums.py"),
        input="p float(stop.memory['out_ref'].values[0, 0])\ncontinue\n",
        capture_output=True,
        text=True,
    )
    assert "(Pdb) 256.0" in done.stdout and "result 384.0" in done.stdout, done.stderr


def root_of(target, x):
    def kernel(x_ref, out_ref):
        shifted = x_ref[...] - 1
        out_ref[...] = jnp.sqrt(shifted) * 2  # root

    if target == "h100":
        return plgpu.kernel(kernel, out_type=like(x))(x)
    return pl.pallas_call(kernel, like(x))(x)


@pytest.mark.parametrize("target", ["h100", "tpu-v5e"])
def test_only_a_new_nan_stops_a_run(target):
    with pytest.raises(tilesim.KernelError, match="makes NaN from -1") as raised:  # noqa: SIM117
        with tilesim.emulate(target, stop_at_nan=True, checks="off"):
            root_of(target, TILE)
    assert (raised.value.kind, raised.value.line) == ("assertion", line_of("root", __file__))
    with tilesim.emulate(target, stop_at_nan=True):
        assert np.isnan(root_of(target, np.where(TILE == 0, np.nan, TILE))).sum() == 1
    with tilesim.emulate(target, stop_at_nan=True, ignore=[("assertion", place("root"))]):
        assert np.isnan(root_of(target, TILE)).sum() == 1


def square(target, x):
    def tpu(x_ref, out_ref):
        out_ref[...] = jnp.dot(x_ref[...], x_ref[...], preferred_element_type=jnp.float32)

    def gpu(x_ref, out_ref, a, b, loaded, acc, done=None):
        plgpu.copy_gmem_to_smem(x_ref, a, loaded)
        plgpu.copy_gmem_to_smem(x_ref, b, loaded)
        plgpu.barrier_wait(loaded)
        if done is None:
            plgpu.wgmma(acc, a, b)
            out_ref[...] = acc[...]
        else:
            plgpu.tcgen05_mma(acc, a, b, done, accumulate=False)
            plgpu.barrier_wait(done)
            out_ref[...] = plgpu.async_load_tmem(acc)
            plgpu.wait_load_tmem()

    out = jax.ShapeDtypeStruct(x.shape, jnp.float32)
    if target == "tpu-v5e":
        return pl.pallas_call(tpu, out)(x)
    scratch = [plgpu.SMEM(x.shape, x.dtype, transforms=SWIZZLED)] * 2
    scratch += [plgpu.Barrier(num_arrivals=2)]
    if target == "h100":
        body = lambda *refs: pl.run_scoped(lambda acc: gpu(*refs, acc), plgpu.ACC(x.shape))
        return plgpu.kernel(body, out_type=out, scratch_types=scratch)(x)
    scratch += [plgpu.TMEM(x.shape, jnp.float32), plgpu.Barrier(orders_tensor_core=True)]
    return plgpu.kernel(gpu, out_type=out, scratch_types=scratch)(x)


@pytest.mark.parametrize("target", ["h100", "b200", "tpu-v5e"])
def test_a_matmul_that_overflows_stops_a_run(target):
    x = np.ones((128, 128), jnp.bfloat16)
    x[3, 5] = np.inf
    with tilesim.emulate(target, stop_at_nan=True):
        assert np.isinf(square(target, x)).sum() == 255
    x[100, 100] = 1e30
    with pytest.raises(tilesim.KernelError, match="makes inf from finite inputs"):  # noqa: SIM117
        with tilesim.emulate(target, stop_at_nan=True):
            square(target, x)
