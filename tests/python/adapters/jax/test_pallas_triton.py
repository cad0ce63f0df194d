"""Pallas's Triton backend: JAX lowers, Triton's wheel compiles, and tilesim runs the PTX."""

import functools
import inspect
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl

import tilesim

pytest.importorskip("triton")
plt = pytest.importorskip("jax.experimental.pallas.triton")

pytestmark = [
    pytest.mark.every_jax,
    pytest.mark.filterwarnings("ignore:The Pallas Triton backend is deprecated"),
]

X = np.arange(256, dtype=np.float32)
HALF = pl.BlockSpec((128,), lambda i: (i,))
FIRST = pl.BlockSpec((128,), lambda i: (0,))


def call(kernel, out=X, warps=4, stages=None, **options):
    params = plt.CompilerParams(num_warps=warps, num_stages=stages)
    out = jax.ShapeDtypeStruct(out.shape, out.dtype)
    return pl.pallas_call(kernel, out, compiler_params=params, **options)


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return first + next(at for at, line in enumerate(lines) if text in line)


def double(x_ref, out_ref):
    out_ref[...] = 2 * x_ref[...]


def halves(kernel=double):
    return call(kernel, grid=(2,), in_specs=[HALF], out_specs=HALF)


@pytest.mark.parametrize("target", ["h100", "b200"])
def test_a_launch_is_described_and_proved(target):
    with tilesim.emulate(target) as run:
        np.testing.assert_array_equal(halves()(X), 2 * X)
    (launch,) = run.launches
    assert (launch.name, launch.producer, launch.call_site.file) == ("double", "triton", __file__)
    assert [array.name for array in launch.inputs + launch.outputs] == ["x_ref", "out_ref"]
    assert (launch.ptx["grid"], launch.ptx["block"]) == ([2, 1, 1], [128])
    assert {"h100": "sm_90a", "b200": "sm_100a"}[target] in launch.module
    assert launch.verdict.deterministic and not run.findings


def test_a_plain_call_selects_the_backend_from_0_12():
    with tilesim.emulate("h100") as run:
        np.testing.assert_array_equal(pl.pallas_call(double, jax.typeof(X))(X), 2 * X)
    assert (run.launches[0].producer == "triton") == (jax.__version_info__ >= (0, 12))


def test_vmap_grad_and_shard_map():
    @jax.custom_vjp
    def doubled(x):
        return halves()(x)

    doubled.defvjp(lambda x: (doubled(x), None), lambda _, g: (halves()(g),))
    rows, spec = np.stack([X, -X]), jax.P("x")
    with tilesim.emulate("h100") as run:
        mesh = jax.sharding.Mesh(np.array(jax.devices()[:2]), ("x",))
        sharded = jax.shard_map(doubled, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)
        np.testing.assert_array_equal(jax.vmap(doubled)(rows), 2 * rows)
        np.testing.assert_array_equal(jax.grad(lambda x: (doubled(x) * X).sum())(X), 2 * X)
        np.testing.assert_array_equal(jax.jit(sharded)(rows.ravel()), 2 * rows.ravel())
    assert len(run.launches) == 5


def test_aliases_scalars_and_one_array_twice():
    def add(a_ref, b_ref, count_ref, _, out_ref):
        @pl.loop(0, count_ref[...])
        def _(i):
            out_ref[i] += a_ref[i] * b_ref[i]

    with tilesim.emulate("h100"):
        x = jnp.asarray(X)
        result = call(add, warps=1, input_output_aliases={3: 0})(x, x, np.int32(3), x)
        np.testing.assert_array_equal(result, np.where(X < 3, X + X * X, X))
        np.testing.assert_array_equal(x, X)


def test_an_empty_grid_launches_nothing():
    with tilesim.emulate("h100") as run:
        np.testing.assert_array_equal(call(double, grid=(0,), input_output_aliases={0: 0})(X), X)
    assert not run.launches


def test_a_dot_rounds_its_operands_to_tf32_as_xla_has_it():
    """A tensor core alone would cut 1 + 3 * 2**-12 down to 1."""

    def dot(a_ref, b_ref, out_ref):
        out_ref[...] = jnp.dot(a_ref[...], b_ref[...])

    a = np.full((16, 16), 1 + 3 * 2**-12, np.float32)
    with tilesim.emulate("h100"):
        np.testing.assert_array_equal(call(dot, a)(a, np.eye(16, dtype=a.dtype)), 1 + 2**-10)


def test_xla_fuses_no_product_and_keeps_subnormals():
    def kernel(x_ref, out_ref):
        x = x_ref[...]
        out_ref[...] = jnp.where(x < 1, jnp.sqrt(x), x * x - 1)

    x = np.float32([1 + 2**-12, 2**-140])
    with tilesim.emulate("h100"):
        result = call(kernel, x)(x)
    np.testing.assert_allclose(result, [2**-11, 2**-70], rtol=2**-20)


def test_cache_hints_and_prints(capfd):
    def kernel(x_ref, out_ref):
        x = plt.load(x_ref, eviction_policy="evict_first")
        pl.debug_print("x is", x)
        plt.store(out_ref, x, eviction_policy="evict_last")

    with tilesim.emulate("h100"):
        np.testing.assert_array_equal(call(kernel, X[:32], warps=1)(X[:32]), X[:32])
    assert "idx (31) x is 31.0" in capfd.readouterr().out


def accumulate(x_ref, _, total_ref, *, is_atomic):
    if is_atomic:
        plt.atomic_add(total_ref, (slice(None),), x_ref[...])
    else:
        total_ref[...] += x_ref[...]


def total(is_atomic):
    zeros = 0 * X[:128]
    kernel = functools.partial(accumulate, is_atomic=is_atomic)
    options = {"in_specs": [HALF, FIRST], "out_specs": FIRST, "input_output_aliases": {1: 0}}
    return call(kernel, zeros, grid=(2,), **options)(X, zeros)


def test_programs_that_share_a_block_race(tmp_path):
    with pytest.raises(tilesim.KernelError) as raised, tilesim.emulate("h100", keep_inputs=True):
        total(is_atomic=False)
    finding = raised.value.finding
    assert (finding.kind, finding.buffer) == ("race", "total_ref")
    assert (finding.file, finding.line) == (__file__, line_of(accumulate, "+="))
    inspection = raised.value.launch.inspect()
    assert [(one.kind, one.line) for one in inspection.findings] == [("race", finding.line)]
    raised.value.launch.save(tmp_path / "race.tilesim")


def test_atomics_do_not():
    with tilesim.emulate("h100") as run:
        np.testing.assert_array_equal(total(is_atomic=True), X[:128] + X[128:])
    (reason,) = run.launches[0].verdict.reasons
    assert not run.findings and reason.line == line_of(accumulate, "atomic_add")


def fetch(ref, mask):
    return plt.load(ref, mask=mask)


def pad(x_ref, out_ref, *, is_masked):
    is_inside = jnp.arange(256) < 200
    x = fetch(x_ref.at[jnp.arange(256)], is_inside if is_masked else None)
    out_ref[...] = jnp.where(is_inside, x, 0)


def test_a_load_past_the_end_is_found_in_its_helper():
    with pytest.raises(tilesim.KernelError) as raised, tilesim.emulate("h100"):
        call(functools.partial(pad, is_masked=False))(X[:200])
    finding = raised.value.finding
    assert (finding.kind, finding.buffer) == ("out-of-bounds", "x_ref")
    assert finding.line == line_of(fetch, "plt.load")
    assert [caller.line for caller in finding.callers] == [line_of(pad, "fetch(")]


def test_a_masked_one_is_no_fault():
    with tilesim.emulate("h100") as run:
        padded = call(functools.partial(pad, is_masked=True))(X[:200])
        np.testing.assert_array_equal(padded, np.where(X < 200, X, 0))
    assert not run.findings


def test_a_kernel_in_another_file_than_its_call_keeps_its_lines():
    with pytest.warns(tilesim.KernelWarning), tilesim.emulate("h100", checks="warn") as run:
        scope = {}
        exec(compile("def copy(x, out):\n    out[...] = x[...]", "/elsewhere.py", "exec"), scope)
        call(scope["copy"], grid=(2,), in_specs=[HALF], out_specs=FIRST, out=X[:128])(X)
    assert [(one.kind, one.file, one.line) for one in run.findings] == [
        ("race", "/elsewhere.py", 2)
    ]


def test_an_output_starts_unwritten():
    def add(x_ref, out_ref):
        out_ref[...] += x_ref[...]

    with pytest.warns(tilesim.KernelWarning), tilesim.emulate("h100", checks="warn") as run:
        assert np.isnan(halves(add)(X)).all()
        half = call(double, grid=(1,), in_specs=[HALF], out_specs=HALF)(X)
        np.testing.assert_array_equal(half, np.where(X < 128, 2 * X, np.nan))
    assert [(one.kind, one.buffer) for one in run.findings] == [("uninitialized", "out_ref")] * 2
    assert run.findings[0].line == line_of(add, "+=")


def test_jax_and_xla_refuse_what_they_would_on_a_gpu():
    def big(a_ref, b_ref, out_ref):
        out_ref[...] = jnp.dot(a_ref[...], b_ref[...], preferred_element_type=jnp.float32)

    a = np.zeros((64, 1024), np.float16)
    with tilesim.emulate("h100"):
        with pytest.raises(NotImplementedError, match="dynamic grid bounds"):
            jax.jit(lambda n: call(double, grid=(n,))(X))(1)
        with pytest.raises(ValueError, match="power of 2"):
            call(double, X[:3])(X[:3])
        with pytest.raises(jax.errors.JaxRuntimeError, match="num_warps"):
            call(double, warps=3)(X)
        with pytest.raises(jax.errors.JaxRuntimeError, match="Shared memory size limit exceeded"):
            call(big, np.zeros((64, 64), np.float32), warps=16)(a, a.T)


def test_without_triton_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.raises(tilesim.Unsupported, match="pip install triton"), tilesim.emulate("h100"):
        halves()(X)
