"""A DMA that one kernel starts and another awaits: each fault, and its twin."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.sharding import PartitionSpec as P
from small_kernels import like, line_of

import tilesim

pytestmark = pytest.mark.every_jax

DMA = pltpu.SemaphoreType.DMA(())
HBM, SEMAPHORE = (pl.BlockSpec(memory_space=at) for at in (pl.ANY, pltpu.SEMAPHORE))
KEPT = pltpu.CompilerParams(has_side_effects=True)
X = np.arange(32 * 128, dtype=np.float32).reshape(32, 128)
COPIED = np.where(np.arange(32)[:, None] < 16, X, 0)


def on_both(kernel, x, y, *semaphores, new=(), scratch=(), params=KEPT):
    """Calls `kernel(x_ref, y_ref, *semaphores, *new, *scratch)` in place."""

    def body(x_ref, y_ref, *rest):
        kernel(x_ref, y_ref, *rest[: len(semaphores)], *rest[len(semaphores) + 2 :])

    return pl.pallas_call(
        body,
        (like(x), like(y), *new),
        in_specs=[HBM, HBM] + [SEMAPHORE] * len(semaphores),
        out_specs=[HBM, HBM] + [SEMAPHORE] * len(new),
        scratch_shapes=scratch,
        input_output_aliases={0: 0, 1: 1},
        compiler_params=params,
    )(x, y, *semaphores)


def start(x):
    def kernel(x_ref, y_ref, landed):
        pltpu.async_copy(x_ref.at[:16], y_ref.at[:16], landed)  # start

    return on_both(kernel, x, jnp.zeros_like(x), new=[DMA])


def wait(x, y, landed, rows=16, before=lambda *_: None, after=lambda *_: None):
    def kernel(x_ref, y_ref, landed, *scratch):
        before(x_ref, y_ref, *scratch)
        pltpu.make_async_copy(x_ref.at[:rows], y_ref.at[:rows], landed).wait()  # wait
        after(x_ref, y_ref, *scratch)

    return on_both(kernel, x, y, landed, scratch=[pltpu.VMEM((8, 128), jnp.float32)])


def result_of(program, **options):
    with tilesim.emulate("tpu-v5e", **options) as run:
        out = np.asarray(jax.jit(program)(X))
    assert run.findings == []
    assert not any(launch.verdict.deterministic for launch in run.launches)
    return out


def fault_of(program):
    with pytest.raises(tilesim.KernelError) as caught:
        result_of(program)
    finding = caught.value.finding
    return finding.kind, finding.line, finding.other and finding.other.line


def at(marker):
    return line_of(marker, __file__)


def waits_for(*sizes):
    def program(x):
        x, y, landed = start(x)
        for rows in sizes:
            x, y = wait(x, y, landed, rows)
        return y

    return program


@pytest.mark.parametrize(("sizes", "options"), [((16,), {"schedules": 2}), ((8, 8), {})])
def test_waits_that_add_up_to_the_copy_pass(sizes, options):
    np.testing.assert_array_equal(result_of(waits_for(*sizes), **options), COPIED)


def test_a_missing_or_short_wait_is_found_when_the_block_ends():
    assert fault_of(waits_for()) == ("barrier-misuse", at("start"), None)
    assert fault_of(waits_for(8)) == ("barrier-misuse", at("start"), at("wait"))


@pytest.mark.parametrize("sizes", [(16, 16), (24,)])
def test_a_doubled_or_long_wait_hangs(sizes):
    assert fault_of(waits_for(*sizes)) == ("deadlock", at("wait"), None)


def read_target(x_ref, y_ref, tile, row=8):
    pltpu.sync_copy(y_ref.at[row : row + 8], tile)  # read target


def write_source(x_ref, y_ref, tile, row=8):
    tile[...] = jnp.zeros_like(tile)
    pltpu.sync_copy(tile, x_ref.at[row : row + 8])  # write source


def read_source(x_ref, y_ref, tile):
    pltpu.sync_copy(x_ref.at[:8], tile)


def in_between(use):
    def program(x):
        x, y, landed = start(x)
        x, y = on_both(use, x, y, scratch=[pltpu.VMEM((8, 128), jnp.float32)])
        return wait(x, y, landed)[1]

    return program


@pytest.mark.parametrize("use", [read_target, write_source])
def test_a_use_before_the_wait_is_a_race(use):
    race = "race", at(use.__name__.replace("_", " ")), at("start")
    assert fault_of(in_between(use)) == race
    assert fault_of(lambda x: wait(*start(x), before=use)[1]) == race
    np.testing.assert_array_equal(result_of(lambda x: wait(*start(x), after=use)[1]), COPIED)
    np.testing.assert_array_equal(result_of(in_between(functools.partial(use, row=16))), COPIED)


def test_the_source_may_be_read_meanwhile():
    np.testing.assert_array_equal(result_of(in_between(read_source)), COPIED)


def test_half_a_wait_passes_only_after_the_dma_as_inside_one_kernel():
    def program(x):
        x, y, landed = start(x)
        return wait(*wait(x, y, landed, 8), landed, 8, before=read_target)[1]

    np.testing.assert_array_equal(result_of(program), COPIED)


def test_a_window_is_not_fetched_from_under_a_dma():
    def program(x):
        x, y, landed = start(x)

        def kernel(y_ref, landed, out_ref):
            pltpu.make_async_copy(y_ref.at[:16], y_ref.at[:16], landed).wait()
            out_ref[...] = y_ref[...]

        return pl.pallas_call(kernel, like(y), in_specs=[pl.BlockSpec(), SEMAPHORE])(y, landed)

    assert fault_of(program)[::2] == ("race", at("start"))


def test_scratch_does_not_outlast_its_kernel():
    def kernel(x_ref, y_ref, landed, tile):
        pltpu.async_copy(x_ref.at[:8], tile, landed)  # into scratch

    def program(x):
        scratch = [pltpu.VMEM((8, 128), jnp.float32)]
        return wait(*on_both(kernel, x, x + 1, new=[DMA], scratch=scratch), 8)[1]

    assert fault_of(program) == ("race", at("into scratch"), None)


def test_a_semaphore_serves_again_in_a_loop():
    def restart(x_ref, y_ref, landed):
        pltpu.async_copy(x_ref.at[:16], y_ref.at[:16], landed)

    def program(x):
        x, y, landed = start(x)

        def step(_, arrays):
            return on_both(restart, *wait(*arrays, landed, after=read_target), landed)

        return wait(*lax.fori_loop(0, 3, step, (x, y)), landed)[1]

    np.testing.assert_array_equal(result_of(program), COPIED)


def shift(awaits_send=True, **uses):
    def send(x_ref, y_ref, sent, landed):
        peer = {"ring": 1 - lax.axis_index("ring")}
        source, target = x_ref.at[:16], y_ref.at[:16]
        pltpu.make_async_remote_copy(source, target, sent, landed, peer).start()  # send

    def program(x):
        x, y, sent, landed = on_both(send, x, jnp.zeros_like(x), new=[DMA, DMA])
        if awaits_send:
            x, y = wait(x, y, sent, **uses)
        return wait(x, y, landed)[1]

    mesh = jax.sharding.Mesh(np.array(jax.devices()[:2]), ("ring",))
    specs = {"in_specs": P("ring"), "out_specs": P("ring"), "check_vma": False}
    return lambda x: jax.shard_map(program, mesh=mesh, **specs)(jnp.concatenate([-x, x]))


def test_each_side_of_a_remote_dma_has_its_own_wait():
    out = result_of(shift(after=write_source))
    np.testing.assert_array_equal(out, np.concatenate([COPIED, -COPIED]))
    assert fault_of(shift(awaits_send=False)) == ("barrier-misuse", at("send"), None)
    assert fault_of(shift(before=write_source)) == ("race", at("write source"), at("send"))
    assert fault_of(shift(after=read_target)) == ("race", at("read target"), at("send"))
