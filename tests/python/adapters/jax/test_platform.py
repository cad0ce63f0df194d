"""Inside a block, a program that asks JAX where it runs hears what it would on the chip."""

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax._src import test_util as jtu
from jax.experimental import mesh_utils
from small_kernels import TILE, gpu_double, tpu_double

import tilesim

pytestmark = pytest.mark.every_jax

CHIPS = [("tpu-v6e", "tpu", "tpu", tpu_double), ("h100", "gpu", "cuda", gpu_double)]
on_each_family = pytest.mark.parametrize(("target", "platform", "name", "double"), CHIPS)


def answers():
    device, client = jax.devices()[0], jax.extend.backend.get_backend()
    return (
        (jax.default_backend(), device.platform, client.platform, client.platform_version),
        (repr(device), str(device), device.memory_stats(), hasattr(device, "coords")),
        (jax.devices("cpu"), list(jax.extend.backend.backends()), jtu.cuda_versions),
        int(lax.platform_dependent(cpu=lambda: 0, default=lambda: 1)),
    )


@on_each_family
def test_the_platform_is_the_targets_until_the_block_ends(target, platform, name, double):
    before = answers()
    with tilesim.emulate(target):
        devices = jax.devices()
        assert answers()[0][:3] == (platform,) * 3
        assert jnp.ones(1).device.platform == devices[0].client.platform == platform
        for backend in (platform, name):
            assert jax.devices(backend) == jax.local_devices(backend=backend) == devices
            assert jax.device_count(backend) == 8
        assert jax.extend.backend.backends()[name] is devices[0].client
        assert jax.make_mesh((2,), "x").abstract_mesh.abstract_device.platform == platform
        assert jtu.test_device_matches([name]) and not jtu.test_device_matches(["cpu"])
        assert jtu.is_device_tpu(6, "e") == (name == "tpu")
        assert jtu.is_cuda_compute_capability_equal("9.0") == (name == "cuda")
        assert jtu.is_cuda_version_at_least(12, 8) == (name == "cuda")
        for other in {"tpu", "gpu", "cuda", "rocm"} - {platform, name}:
            with pytest.raises(RuntimeError, match=f"Unknown backend {other}"):
                jax.devices(other)
    assert answers() == before


@on_each_family
def test_platform_dependent_takes_the_targets_branch(target, platform, name, double):
    def choose(x):
        return lax.platform_dependent(x, cpu=jnp.zeros_like, default=jnp.negative, **{name: double})

    with tilesim.emulate(target) as run:
        for function in (choose, jax.jit(choose)):
            with jax.default_device(platform):
                np.testing.assert_array_equal(function(TILE), 2 * TILE)
            with jax.default_device("cpu"):
                assert not function(TILE).any()
        with pytest.raises(NotImplementedError, match=f"no branch for platform {name}"):
            jax.jit(lambda x: lax.platform_dependent(x, cpu=jnp.sin))(TILE)
    assert len(run.launches) == 2


def test_the_cpu_is_a_backend_of_its_own():
    with tilesim.emulate("tpu-v5e"):
        host = jax.devices("cpu")[1]
        assert (host.platform, host.device_kind) == ("cpu", "cpu") and host not in jax.devices()
        there = jax.device_put(tpu_double(TILE), host) + 1
        assert there.device == host
        back = tpu_double(jax.device_put(there, jax.devices()[1]))
        called = jax.jit(lambda x: jax.pure_callback(jnp.negative, x, x))(back)
    np.testing.assert_array_equal(called, -4 * TILE - 2)
    np.testing.assert_array_equal(there + 1, 2 * TILE + 2)


@pytest.mark.parametrize(
    ("target", "last", "ring"),
    [
        ("tpu-v4", [1, 1, 1, 0], [0, 4, 2, 6, 1, 5, 3, 7]),
        ("tpu-v5e", [1, 3, 0, 0], [0, 1, 2, 3, 7, 6, 5, 4]),
        ("tpu-7x", [1, 1, 0, 1], [0, 1, 2, 3, 6, 7, 4, 5]),
    ],
)
def test_tpus_form_a_slice(target, last, ring):
    with tilesim.emulate(target):
        places = [(*device.coords, device.core_on_chip) for device in jax.devices()]
        assert len(set(places)) == 8 and list(places[-1]) == last
        assert [device.id for device in mesh_utils.create_device_mesh((8,))] == ring
        for shape in [(1,), (3,), (6,), (2, 2), (2, 4), (4, 2), (2, 2, 2)]:
            mesh = jax.make_mesh(shape, tuple("xyz"[: len(shape)]))
            assert sorted(mesh.device_ids.flat) == list(range(mesh.size))


def test_memory_stats_count_live_arrays():
    with tilesim.emulate("h100"):
        device = jax.devices()[5]
        before = device.memory_stats()
        kept = jax.device_put(TILE, device)
        assert device.memory_stats()["bytes_in_use"] == before["bytes_in_use"] + kept.nbytes
        assert before["bytes_limit"] == 60 * 2**30


def test_devices_sets_how_many_there_are():
    with tilesim.emulate("tpu-v5e", devices=4):
        assert len(jax.devices()) == jax.device_count() == jax.local_device_count() == 4
        np.testing.assert_array_equal(tpu_double(TILE), 2 * TILE)
    assert jax.device_count() == 8
    with pytest.raises(RuntimeError, match="16 devices, but JAX has already started with 8"):
        tilesim.emulate("tpu-v5e", devices=16).__enter__()
    assert jax.default_backend() == "cpu" and tilesim.current_target() is None


@on_each_family
def test_exports(target, platform, name, double):
    with tilesim.emulate(target):
        for platforms in (None, [name], ["cpu", name]):
            exported = jax.export.export(jax.jit(jnp.negative), platforms=platforms)(TILE)
            np.testing.assert_array_equal(exported.call(TILE), -TILE)
        exported = jax.export.export(jax.jit(double), platforms=[name])(TILE)
        with pytest.raises(tilesim.Unsupported, match=f"was exported for {name}, and calls"):
            exported.call(TILE)


@on_each_family
def test_lowering_under_an_abstract_mesh(target, platform, name, double):
    with tilesim.emulate(target):
        with jax.sharding.use_abstract_mesh(jax.make_mesh((1,), "x").abstract_mesh):
            lowered = jax.jit(double).trace(TILE).lower()
        compiled = lowered.compile(device_assignment=tuple(jax.devices()[:1]))
        np.testing.assert_array_equal(compiled(TILE), 2 * TILE)


def test_what_jax_does_otherwise_for_a_tpu():
    with tilesim.emulate("tpu-v5e"):
        options = {"xla_tpu_enable_latency_hiding_scheduler": True}
        np.testing.assert_array_equal(jax.jit(tpu_double, compiler_options=options)(TILE), 2 * TILE)
        assert jax.jit(lambda xs: xs[-1] + 1, keep_unused=True)([np.int32(1)] * 2001) == 2
        assert jax.random.bits(jax.random.key(0, impl="rbg"), (4,)).any()
        sizes = jnp.array([3, 5])
        assert (lax.ragged_dot(jnp.ones((8, 4)), jnp.ones((2, 4, 2)), sizes) == 4).all()


def test_cudnn_is_unsupported():
    x = jnp.ones((1, 64, 2, 64), jnp.bfloat16)
    with tilesim.emulate("h100"), pytest.raises(tilesim.Unsupported, match="cuDNN's attention"):
        jax.nn.dot_product_attention(x, x, x, implementation="cudnn")
