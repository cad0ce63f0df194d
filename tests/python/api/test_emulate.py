"""The `emulate` block: its arguments, its errors, and what it leaves behind."""

import concurrent.futures
import pickle
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import small_kernels
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from small_kernels import TILE, gpu_deadlock, gpu_double, line_of, tpu_block, tpu_double

import tilesim


@pytest.mark.parametrize(
    ("target", "options", "error", "message"),
    [
        ("v100", {}, ValueError, 'unknown target "v100"; the targets are h100, b200'),
        (None, {}, TypeError, "target must be a name"),
        ("h100", {"checks": True}, ValueError, "checks must be 'raise', 'warn' or 'off'"),
        ("h100", {"seed": -1}, ValueError, "seed must be from 0"),
        ("h100", {"seed": 2**64}, ValueError, "seed must be from 0"),
        ("h100", {"seed": 0.5}, TypeError, "seed must be an integer"),
        ("h100", {"resident_clusters": 0}, ValueError, "resident_clusters must be from 1"),
        ("tpu-v4", {"resident_clusters": 1}, ValueError, "resident_clusters is for GPUs"),
    ],
)
def test_bad_arguments(target, options, error, message):
    with pytest.raises(error, match=message):
        tilesim.emulate(target, **options)


def test_importing_tilesim_does_not_import_jax():
    code = "import sys, tilesim._pytest_plugin; sys.exit('jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_unknown_jax_version_warns(monkeypatch):
    monkeypatch.setattr(jax, "__version__", "9.9.9")
    with pytest.warns(UserWarning, match="not 9.9.9") as warnings, tilesim.emulate("h100"):
        pass
    assert warnings[0].filename == __file__


@pytest.mark.parametrize(
    ("pretence", "advice"),
    [
        ("import sys; sys.version_info = (3, 11, 2)", "needs Python 3.12 or later"),
        (
            "import jax; jax.__version_info__ = (0, 10, 9)",
            "pip install 'tilesim[jax]' jax==0.12.2`.",
        ),
    ],
)
def test_too_old_a_python_or_jax_is_told_what_to_do(pretence, advice):
    code = f"{pretence}\nimport tilesim; tilesim.emulate('h100').__enter__()"
    error = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert advice in error.splitlines()[-1]


def test_missing_hook_is_named():
    code = (
        "from jax._src.pallas import mpmd; del mpmd._mpmd_map_tpu_lowering\n"
        "import tilesim; tilesim.emulate('h100').__enter__()"
    )
    error = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert "tilesim cannot hook into JAX" in error
    assert "_mpmd_map_tpu_lowering" in error


@pytest.mark.every_jax
def test_leaving_the_block_undoes_it():
    double = jax.jit(tpu_double)
    with tilesim.emulate("TPU-v5e"):
        assert jax.devices()[0].device_kind == "TPU v5 lite"
        np.testing.assert_array_equal(double(TILE), TILE * 2)
    assert jax.devices()[0].device_kind == "cpu"
    assert not hasattr(jax.devices()[0], "num_cores")
    with pytest.raises(ValueError, match="Only interpret mode is supported on CPU"):
        double(TILE)


def test_a_kernel_compiled_ahead_of_time_does_not_outlive_its_block():
    with tilesim.emulate("tpu-v5e"):
        compiled = jax.jit(tpu_double).lower(TILE).compile()
    code = "was compiled in a tilesim.emulate block that ended"
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=code):
        compiled(TILE).block_until_ready()
    with tilesim.emulate("tpu-v5e"):
        np.testing.assert_array_equal(tpu_double(TILE), TILE * 2)


def test_a_block_is_entered_once():
    block = tilesim.emulate("h100")
    with block, pytest.raises(RuntimeError, match="entered before"), block:
        pass


def test_nested_and_repeated_blocks_keep_their_own_kernels():
    double = jax.jit(tpu_double)
    with tilesim.emulate("tpu-v5e") as outer:
        double(TILE)
        with tilesim.emulate("tpu-v6e") as inner:
            double(TILE)
        with tilesim.emulate("h100") as gpu:
            assert not hasattr(jax.devices()[0], "num_cores")
            assert tilesim.current_target() == "h100"
            gpu_double(TILE)
        assert tilesim.current_target() == "tpu-v5e"
        double(TILE)
    assert tilesim.current_target() is None
    with tilesim.emulate("tpu-v5e") as again:
        double(TILE)
    targets = [[launch.target for launch in run.launches] for run in (outer, inner, gpu, again)]
    assert targets == [["tpu-v5e", "tpu-v5e"], ["tpu-v6e"], ["h100"], ["tpu-v5e"]]


def test_kernels_run_from_other_threads():
    with tilesim.emulate("tpu-v5e") as run, concurrent.futures.ThreadPoolExecutor() as pool:
        results = list(pool.map(tpu_double, [TILE] * 3))
        with pytest.raises(RuntimeError, match="another thread"):
            pool.submit(tilesim.emulate("h100").__enter__).result()
    np.testing.assert_array_equal(results, [TILE * 2] * 3)
    assert len(run.launches) == 3


@pytest.mark.every_jax
@pytest.mark.parametrize(
    ("target", "kernel", "family"),
    [
        ("tpu-v5e", gpu_double, "GPU"),
        ("b200", lambda x: tpu_double(x, compiler_params=pltpu.CompilerParams()), "TPU"),
        ("b200", lambda x: tpu_block(x, 0), "TPU"),
    ],
)
def test_kernel_for_the_other_family(target, kernel, family):
    message = rf"small_kernels.py:\d+ is for a {family}, but tilesim is emulating {target}"
    with pytest.raises(ValueError, match=message), tilesim.emulate(target):
        kernel(TILE)


def test_unsupported_is_not_a_kernel_error():
    with pytest.raises(tilesim.Unsupported, match="tex") as caught, tilesim.emulate("h100"):
        small_kernels.read_texture()
    assert not isinstance(caught.value, tilesim.KernelError)
    assert (caught.value.file, caught.value.line) == ("texture.cu", 7)


def test_unknown_element_type_is_unsupported():
    def copy(x_ref, out_ref):
        out_ref[...] = x_ref[...]

    x = TILE.astype(jnp.float8_e3m4)
    with pytest.raises(tilesim.Unsupported, match="e3m4"), tilesim.emulate("tpu-v5e"):
        pl.pallas_call(copy, out_shape=small_kernels.like(x))(x)


@pytest.mark.every_jax
def test_kernel_error_names_the_users_line():
    with pytest.raises(tilesim.KernelError) as caught, tilesim.emulate("h100") as run:
        gpu_deadlock(TILE).block_until_ready()
    error = caught.value
    place = (small_kernels.__file__, line_of("deadlock"))
    assert (error.kind, error.file, error.line) == ("deadlock", *place)
    assert "{}:{}".format(*place) in str(error)
    assert run.findings == [error.finding]
    assert error.finding.severity == "error"
    assert "warp" in error.finding.where
    assert pickle.loads(pickle.dumps(error)).finding == error.finding


@pytest.mark.every_jax
def test_error_surfaces_although_nobody_waits_for_the_result():
    @jax.jit
    def late_fault(big):
        delay = jax.lax.fori_loop(0, 20, lambda _, x: x @ x, big)
        return tpu_block(delay[:8, :128], 5)

    with pytest.raises(tilesim.KernelError) as caught, tilesim.emulate("tpu-v5e"):
        late_fault(jnp.zeros((512, 512)))
    assert (caught.value.kind, caught.value.line) == ("out-of-bounds", line_of("index map"))


@pytest.mark.every_jax
def test_launches_go_on_after_a_caught_error():
    def step(index):
        jax.debug.callback(lambda: None, ordered=True)
        return tpu_block(TILE, index)

    with pytest.raises(tilesim.KernelError), tilesim.emulate("tpu-v5e") as run:
        with pytest.raises(jax.errors.JaxRuntimeError, match=r"error\[out-of-bounds\]"):
            tpu_block(TILE, 1).block_until_ready()
        result = tpu_block(TILE, 0)
        jax.jit(step)(1)
    np.testing.assert_array_equal(result, TILE)
    assert len(run.launches) == 3
    jax.effects_barrier()


def test_the_programs_own_error_passes_through():
    with pytest.raises(ZeroDivisionError), tilesim.emulate("tpu-v5e"):
        tpu_double(TILE)
        raise ZeroDivisionError


def test_prints_and_warnings_of_a_run_reach_the_user(capfd):
    def half(x_ref, out_ref):
        pl.debug_print("hello")
        out_ref[:4] = x_ref[:4]

    with pytest.warns(tilesim.KernelWarning, match="out_ref"), tilesim.emulate("tpu-v4") as run:
        for _ in range(2):
            pl.pallas_call(half, TILE)(TILE)
    assert capfd.readouterr().out == "hello\nhello\n"
    (merged,) = run.findings
    assert (merged.kind, merged.severity, merged.index) == ("uninitialized", "warning", (4, 0))
