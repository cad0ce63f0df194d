"""`jax_triton.triton_call`, which needs JAX 0.11. scripts/test-older runs these."""

import inspect

import jax
import jax.numpy as jnp
import jax_triton as jt
import numpy as np
import pytest
import triton
import triton.language as tl

import tilesim

pytestmark = pytest.mark.filterwarnings("ignore:.*(deprecated|fusion)")

X = np.arange(200, dtype=np.float32)


@triton.jit
def scale(x_ptr, factor, count, out_ptr, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + at, at < count)
    tl.store(out_ptr + at, factor * x, at < count)


def scaled(count=200, kernel=scale, **options):
    grid = lambda meta: triton.cdiv(200, meta["BLOCK"])
    return jt.triton_call(X, 1.5, count, kernel=kernel, out_type=X, grid=grid, **options)


@pytest.mark.parametrize("target", ["h100", "b200"])
def test_a_call_runs_and_leaves_nothing_for_a_real_gpu(target):
    with tilesim.emulate(target) as run:
        np.testing.assert_array_equal(scaled(BLOCK=128), 1.5 * X)
    (launch,) = run.launches
    assert [array.name for array in launch.inputs + launch.outputs] == ["x_ptr", "out_ptr"]
    assert (launch.name, launch.call_site.file) == ("scale", __file__)
    assert launch.verdict.deterministic and not scale._jT_kernel_cache


def test_a_finding_names_the_line_and_the_parameter():
    with pytest.raises(tilesim.KernelError) as raised, tilesim.emulate("h100"):
        scaled(201, BLOCK=128)
    finding, first = raised.value.finding, inspect.getsourcelines(scale.fn)[1]
    assert (finding.kind, finding.buffer, finding.line) == ("out-of-bounds", "x_ptr", first + 3)


def test_refs_and_zeroed_outputs():
    @triton.jit
    def count(total_ptr, seen_ptr):
        tl.atomic_add(total_ptr, 2)
        tl.atomic_add(seen_ptr, 1)

    one = np.ones(1, np.int32)
    with tilesim.emulate("h100"):
        total = jax.new_ref(jnp.asarray(one))
        seen = jt.triton_call(total, kernel=count, out_type=one, grid=3, zeroed_outputs=(0,))
        assert (total[...].item(), seen.item()) == (7, 3)


def test_an_autotuner_checks_each_config():
    configs = [triton.Config({"BLOCK": 128}), triton.Config({"BLOCK": 64})]
    with tilesim.emulate("h100") as run:
        twice = jax.jit(lambda: scaled(kernel=triton.autotune(configs, key=[])(scale)))
        np.testing.assert_array_equal([twice(), twice()], [1.5 * X] * 2)
    assert sorted(launch.ptx["grid"][0] for launch in run.launches) == [2, 2, 4]

    @triton.autotune(configs[::-1], key=[])
    @triton.jit
    def fill(out_ptr, BLOCK: tl.constexpr):
        tl.store(out_ptr + tl.arange(0, BLOCK), 1.0)

    with tilesim.emulate("h100", autotune="first"):
        assert (jt.triton_call(kernel=fill, out_type=X[:64], grid=1) == 1).all()
    with pytest.raises(tilesim.KernelError, match="config is BLOCK: 128"), tilesim.emulate("h100"):
        jt.triton_call(kernel=fill, out_type=X[:64], grid=1)


def test_descriptors_from_the_host_and_from_the_kernel():
    @triton.jit
    def transpose(source, out_ptr):
        target = tl.make_tensor_descriptor(out_ptr, [32, 16], [16, 1], [32, 16])
        target.store([0, 0], source.load([16, 0]).T)

    x = np.arange(32 * 32, dtype=np.float32).reshape(32, 32)
    with tilesim.emulate("h100") as run:
        source = jt.TensorDescriptor.from_array(jnp.asarray(x), (16, 32))
        result = jt.triton_call(source, kernel=transpose, out_type=x[16:].T, grid=1)
        np.testing.assert_array_equal(result, x[16:].T)
    assert run.launches[0].inputs[0].name == "source"
