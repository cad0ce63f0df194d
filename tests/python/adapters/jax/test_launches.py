"""What passes from JAX to the emulator, and kernels under JAX's transformations."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import small_kernels
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.experimental.pallas import tpu as pltpu
from jax.sharding import PartitionSpec as P
from small_kernels import TILE, gpu_double, like, line_of, tpu_block, tpu_double

import tilesim

pytestmark = pytest.mark.every_jax

both_families = pytest.mark.parametrize(
    ("target", "double"), [("tpu-v5e", tpu_double), ("h100", gpu_double)]
)


def lines_of_this_file(launch):
    return {int(line) for line in re.findall(rf'"{re.escape(__file__)}":(\d+)', launch.module)}


def test_tpu_launch_has_names_lines_and_parameters():
    with tilesim.emulate("tpu-v5e") as run:
        tpu_double(TILE, compiler_params=pltpu.CompilerParams(vmem_limit_bytes=1 << 20))
        tpu_block(TILE, 0).block_until_ready()
    double, block = run.launches
    assert double.name == "double"
    assert [array.name for array in double.inputs + double.outputs] == ["x_ref", "out_ref"]
    assert double.call_site.file == small_kernels.__file__
    assert double.call_site.line == line_of("tpu call")
    assert double.compiler_params["vmem_limit_bytes"] == 1 << 20
    assert block.function_sites["transform_0"].line == line_of("index map")


def test_gpu_launch_has_its_call_site():
    with tilesim.emulate("b200") as run:
        gpu_double(TILE)
    assert run.launches[0].call_site.line == line_of("gpu call")


def test_plain_mosaic_gpu_has_lines_and_in_out_arrays():
    def add(ctx, x_ref, total_ref, scratch):
        x, total = (mgpu.FragmentedArray.load_strided(ref) for ref in (x_ref, total_ref))
        (x + total).store_untiled(total_ref)  # plain store

    with tilesim.emulate("h100") as run:
        kernel = small_kernels.plain_kernel(add, TILE, (), inout_shape=TILE)
        ones = jnp.ones_like(TILE)
        (total,) = jax.tree.leaves(kernel(TILE, ones))  # plain call
    np.testing.assert_array_equal(total, TILE + 1)
    np.testing.assert_array_equal(ones, 1)
    (launch,) = run.launches
    assert (launch.name, launch.aliases) == ("add", ((1, 0),))
    assert launch.call_site.line == line_of("plain call", __file__)
    assert line_of("plain store", __file__) in lines_of_this_file(launch)


def test_copies_of_emit_pipeline_are_on_the_line_that_calls_it():
    def step(_, x_smem, out_smem):
        out_smem[...] = x_smem[...] + 1

    def body(x_ref, out_ref):
        spec = plgpu.BlockSpec((2, 128), lambda i: (i, 0))
        pipeline = plgpu.emit_pipeline(step, grid=(4,), in_specs=[spec], out_specs=[spec])
        pipeline(x_ref, out_ref)  # pipeline

    with tilesim.emulate("h100") as run:
        result = plgpu.kernel(body, out_type=like(TILE))(TILE)
    np.testing.assert_array_equal(result, TILE + 1)
    module = run.launches[0].module
    aliases = dict(re.findall(r"^(#loc\d*) = loc\((.*)\)$", module, re.MULTILINE))
    copies = re.findall(r"cp\.async\.bulk\.tensor.*loc\((#loc\d*)\)$", module, re.MULTILINE)
    assert copies
    for place in copies:
        while alias := re.search(r"#loc\d*", place):
            place = aliases[alias[0]]
        assert place.startswith(f'"{__file__}":{line_of("pipeline", __file__)}:')


def test_an_array_passed_twice_and_aliased_once():
    def add(x_ref, y_ref, out_ref):
        out_ref[...] = x_ref[...] + y_ref[...]

    # The second step reads the block of `y` that the first has overwritten in `x`.
    blocks = pl.BlockSpec((8, 128), lambda i: (i, 0))
    call = pl.pallas_call(
        add,
        out_shape=jax.ShapeDtypeStruct((32, 128), jnp.float32),
        grid=(4,),
        in_specs=[blocks, pl.BlockSpec((8, 128), lambda i: (3 - i, 0))],
        out_specs=blocks,
        input_output_aliases={0: 0},
    )
    x = np.arange(32 * 128, dtype=np.float32).reshape(4, 8, 128)
    with tilesim.emulate("tpu-v5e"):
        result = jax.jit(lambda x: call(x, x), donate_argnums=0)(jnp.array(x.reshape(32, 128)))
    np.testing.assert_array_equal(result.reshape(x.shape), x + x[::-1])


def test_types_narrower_than_a_byte():
    def widen(x_ref, wide_ref, copy_ref):
        wide_ref[...] = x_ref[...].astype(jnp.int32)
        copy_ref[...] = x_ref[...]

    values = np.random.default_rng(0).integers(-8, 8, (64, 128), np.int32)
    x = jnp.asarray(values).astype(jnp.int4)
    with tilesim.emulate("tpu-v5e"):
        wide, copy = pl.pallas_call(widen, out_shape=(like(values), like(x)))(x)
    np.testing.assert_array_equal(wide, values)
    np.testing.assert_array_equal(copy.astype(jnp.int32), values)


def test_a_kernel_without_outputs_is_not_dropped():
    params = pltpu.CompilerParams(has_side_effects=True)
    beyond = pl.BlockSpec((8, 128), lambda i: (i + 1, 0))
    call = pl.pallas_call(lambda _: None, (), grid=(1,), in_specs=[beyond], compiler_params=params)
    with pytest.raises(tilesim.KernelError, match="out-of-bounds"), tilesim.emulate("tpu-v5e"):
        jax.jit(call)(TILE)


def test_interpret_mode_is_left_to_jax():
    with tilesim.emulate("b200") as run:
        result = tpu_double(TILE, interpret=True)
    np.testing.assert_array_equal(result, TILE * 2)
    assert run.launches == []


def test_lowering_for_a_real_tpu_is_left_to_jax():
    with tilesim.emulate("tpu-v5e"):
        lowered = jax.jit(tpu_double).trace(TILE).lower(lowering_platforms=("tpu",))
    assert "tpu_custom_call" in lowered.as_text()


def test_automatic_partitioning_is_refused_as_on_a_tpu():
    mesh = jax.sharding.Mesh(jax.devices()[:2], "x")
    x = jax.device_put(np.tile(TILE, (2, 1)), jax.NamedSharding(mesh, P("x")))
    message = "cannot be automatically partitioned"
    with pytest.raises(NotImplementedError, match=message), tilesim.emulate("tpu-v5e"):
        jax.jit(tpu_double)(x)


@both_families
def test_vmap(target, double):
    batch = np.stack([TILE, -TILE, TILE + 1])
    with tilesim.emulate(target):
        result = jax.vmap(double)(batch)
    np.testing.assert_array_equal(result, batch * 2)


@both_families
def test_scan(target, double):
    with tilesim.emulate(target) as run:
        result, _ = jax.lax.scan(lambda x, _: (double(x), None), TILE, length=3)
    np.testing.assert_array_equal(result, TILE * 8)
    assert len(run.launches) == 3


@both_families
def test_grad(target, double):
    function = jax.custom_vjp(lambda x: double(x))
    function.defvjp(lambda x: (double(x), None), lambda _, cotangent: (double(cotangent),))
    with tilesim.emulate(target):
        gradient = jax.jit(jax.grad(lambda x: (function(x) ** 2).sum()))(TILE)
    np.testing.assert_array_equal(gradient, TILE * 8)


def test_shard_map_over_some_of_the_axes():
    x = np.concatenate([TILE, -TILE])
    mesh = jax.sharding.Mesh(np.reshape(jax.devices()[:4], (2, 2)), ("x", "y"))
    specs = {"in_specs": P("x"), "out_specs": P("x"), "check_vma": False}
    sharded = jax.shard_map(gpu_double, mesh=mesh, axis_names={"x"}, **specs)
    with tilesim.emulate("h100"):
        np.testing.assert_array_equal(jax.jit(sharded)(x), x * 2)


@both_families
def test_shard_map(target, double):
    x = np.concatenate([TILE, -TILE])
    mesh = jax.sharding.Mesh(jax.devices()[:2], "x")
    sharded = jax.shard_map(double, mesh=mesh, in_specs=P("x"), out_specs=P("x"), check_vma=False)
    with jax.set_mesh(mesh), tilesim.emulate(target) as run:
        result = jax.jit(sharded)(x)
    np.testing.assert_array_equal(result, x * 2)
    assert [[(a.name, a.size) for a in launch.mesh] for launch in run.launches] == [[("x", 2)]] * 2


def over(mesh, function):
    return jax.jit(jax.shard_map(function, mesh=mesh, in_specs=P(), out_specs=P(), check_vma=False))


def test_a_mesh_describes_the_target_of_each_block():
    def describe(out_ref):
        chip = pltpu.get_tpu_info()
        out_ref[...] = jnp.full(TILE.shape, 10.0 * chip.generation + chip.num_cores)

    mesh = jax.make_mesh((2,), ("reused",))
    kernel, answers = over(mesh, lambda _: pl.pallas_call(describe, like(TILE))()), []
    with jax.set_mesh(mesh):
        for target in ("tpu-v5e", "tpu-v6e", "tpu-v5p"):
            with tilesim.emulate(target):
                answers.append(np.asarray(kernel(TILE))[0, 0])
    assert answers == [51, 61, 52] and mesh.abstract_mesh.abstract_device.device_kind == "cpu"


def test_each_call_of_a_kernel_has_its_own_line():
    copy = pl.pallas_call(lambda x_ref, out_ref: out_ref.set(x_ref[...]), like(TILE))

    def twice(x):
        x = copy(x)  # first call
        return copy(x)  # second call

    with tilesim.emulate("tpu-v5e") as run:
        jax.jit(twice)(TILE)
    lines = [line_of(f"{which} call", __file__) for which in ("first", "second")]
    assert [launch.call_site.line for launch in run.launches] == lines
