"""TPU kernels on several devices and cores: remote DMAs, their semaphores, and their bugs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas.ops.tpu import all_gather
from jax.sharding import PartitionSpec as P
from small_kernels import like, line_of

import tilesim

DMA, REGULAR = pltpu.SemaphoreType.DMA, pltpu.SemaphoreType.REGULAR
HBM = pl.BlockSpec(memory_space=pl.ANY)
TILE = pltpu.VMEM((8, 128), jnp.float32)


def tiles(count):
    return np.arange(count * 8 * 128, dtype=np.float32).reshape(count * 8, 128)


def ring(devices):
    return jax.sharding.Mesh(np.array(jax.devices()[:devices]), ("ring",))


def on_ring(kernel, *scratch, devices=4, **params):
    def call(x):
        options = {"scratch_shapes": scratch, "compiler_params": pltpu.CompilerParams(**params)}
        return pl.pallas_call(kernel, like(x), **options)(x)

    specs = {"in_specs": P("ring"), "out_specs": P("ring"), "check_vma": False}
    return np.asarray(jax.jit(jax.shard_map(call, mesh=ring(devices), **specs))(tiles(devices)))


def neighbour(offset):
    size = lax.axis_size("ring")
    return {"ring": lax.rem(lax.axis_index("ring") + size + offset, size)}


def error_of(run, target="tpu-v5e", **options):
    with pytest.raises(tilesim.KernelError) as caught, tilesim.emulate(target, **options):
        run()
    return caught.value.finding


def lines(finding):
    return {finding.line, finding.other.line}


def here(*markers):
    return {line_of(marker, __file__) for marker in markers}


@pytest.mark.every_jax
@pytest.mark.parametrize(("devices", "space"), [(2, pltpu.VMEM), (8, pltpu.VMEM), (4, pl.ANY)])
def test_jaxs_all_gather(devices, space):
    x = tiles(2 * devices)
    with tilesim.emulate("tpu-v5e", seed=devices) as run:
        mesh = ring(devices)
        out = np.asarray(all_gather.all_gather(x, mesh=mesh, axis_name="ring", memory_space=space))
    np.testing.assert_array_equal(out, x)
    assert run.findings == []


def pass_around(bug):
    """Each device sums all tiles, which travel round the ring through two slots."""

    def kernel(x_ref, out_ref, slots, sent, landed, free):
        slots[0] = out_ref[...] = x_ref[...]
        for step in range(3):
            own, other = step % 2, 1 - step % 2
            if bug != "no handshake":
                pl.semaphore_signal(free, device_id=neighbour(-1))
                pl.semaphore_wait(free)
            ends = (slots.at[own], slots.at[other], sent, landed.at[other])
            copy = pltpu.async_remote_copy(*ends, device_id=neighbour(1))  # send
            copy.wait_send()
            if bug != "early read":
                copy.wait_recv()
            out_ref[...] += slots[other]  # add
            if bug == "early read":
                copy.wait_recv()

    return on_ring(kernel, pltpu.VMEM((2, 8, 128), jnp.float32), DMA, DMA((2,)), REGULAR)


@pytest.mark.every_jax
@pytest.mark.parametrize("seed", range(3))
def test_a_ring_with_a_handshake_is_silent(seed):
    with tilesim.emulate("tpu-v5e", seed=seed) as run:
        out = pass_around(None)
    np.testing.assert_array_equal(out, np.tile(tiles(4).reshape(4, 8, 128).sum(0), (4, 1)))
    assert run.findings == []


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("bug", ["no handshake", "early read"])
def test_a_ring_without_its_waits_races(bug, seed):
    finding = error_of(lambda: pass_around(bug), seed=seed)
    assert (finding.kind, finding.buffer) == ("race", "slots")
    assert here("send") <= lines(finding)
    assert "on device" in finding.where


def two_barriers(*, shares_a_semaphore):
    """A neighbour's signal for the second barrier can stand in for the other's at the first."""

    def kernel(x_ref, out_ref, stage, sent, landed, first, second):
        def meet(semaphore):
            for offset in (-1, 1):
                pl.semaphore_signal(semaphore, device_id=neighbour(offset))
            pl.semaphore_wait(semaphore, 2)

        stage[...] = jnp.zeros_like(stage)  # clear
        meet(first)
        copy = pltpu.async_remote_copy(x_ref, stage, sent, landed, neighbour(1))  # overwrite
        meet(first if shares_a_semaphore else second)
        copy.wait()
        out_ref[...] = stage[...]

    return on_ring(kernel, TILE, DMA, DMA, REGULAR, REGULAR, devices=8)


@pytest.mark.parametrize("seed", range(3))
def test_a_signal_that_can_be_overtaken_orders_nothing(seed):
    with tilesim.emulate("tpu-v5e", seed=seed):
        out = two_barriers(shares_a_semaphore=False)
    np.testing.assert_array_equal(out, np.roll(tiles(8), 8, axis=0))
    finding = error_of(lambda: two_barriers(shares_a_semaphore=True), seed=seed)
    assert (finding.kind, lines(finding)) == ("race", here("clear", "overwrite"))


def test_a_deadlock_says_what_every_device_waits_for():
    def kernel(x_ref, out_ref, turn, reply):
        out_ref[...] = x_ref[...]
        pl.when(lax.axis_index("ring") == 0)(lambda: pl.semaphore_wait(reply, 2))  # first
        pl.when(lax.axis_index("ring") == 1)(lambda: pl.semaphore_wait(turn))
        pl.when(lax.axis_index("ring") == 2)(lambda: pl.semaphore_signal(reply, device_id=0))

    finding = error_of(lambda: on_ring(kernel, REGULAR, REGULAR, devices=3))
    assert (finding.kind, {finding.line}) == ("deadlock", here("first"))
    assert "holds 1" in finding.message
    notes = "\n".join(finding.notes)
    assert "on device 1 is in a wait for 1 on `turn`" in notes
    assert "on device 2 has finished" in notes


def test_a_fault_on_one_device_releases_the_others():
    def kernel(x_ref, out_ref, turn):
        out_ref[...] = x_ref[...]
        pl.semaphore_signal(turn, device_id=lax.axis_index("ring") + 1)  # no wrap
        pl.semaphore_wait(turn)

    finding = error_of(lambda: on_ring(kernel, REGULAR))
    assert (finding.kind, {finding.line}) == ("out-of-bounds", here("no wrap"))
    assert "no device 4" in finding.message
    assert any("on device 0 is in a wait for 1 on `turn`" in note for note in finding.notes)


def test_a_signal_that_no_peer_takes_is_left_over():
    def kernel(x_ref, out_ref):
        out_ref[...] = x_ref[...]
        pl.semaphore_signal(pltpu.get_barrier_semaphore(), 2, device_id=neighbour(1))  # twice
        pl.semaphore_wait(pltpu.get_barrier_semaphore())

    finding = error_of(lambda: on_ring(kernel, collective_id=0))
    assert (finding.kind, {finding.line}) == ("barrier-misuse", here("twice"))


@pytest.mark.parametrize(
    ("greeted", "strict", "severities"),
    [(-1, True, []), (1, False, ["warning"]), (1, True, ["error"])],
)
@pytest.mark.filterwarnings("ignore::tilesim.KernelWarning")
def test_a_kernel_with_its_own_barrier_must_hear_from_its_target(greeted, strict, severities):
    def kernel(x_ref, out_ref):
        pl.semaphore_signal(pltpu.get_barrier_semaphore(), device_id=neighbour(greeted))
        pl.semaphore_wait(pltpu.get_barrier_semaphore())

        def send(sent, landed):
            pltpu.async_remote_copy(x_ref, out_ref, sent, landed, neighbour(1)).wait()

        pl.run_scoped(send, DMA, DMA)

    with tilesim.emulate("tpu-v5e", checks="warn", strict=strict) as run:
        out = on_ring(kernel, collective_id=0)
    np.testing.assert_array_equal(out, np.roll(tiles(4), 8, axis=0))
    assert [finding.severity for finding in run.findings] == severities


def poll_for(count):
    def kernel(x_ref, out_ref, flag):
        pl.semaphore_signal(flag, device_id=neighbour(1))
        seen = lax.while_loop(lambda n: n < count, lambda _: pl.semaphore_read(flag), 0)  # poll
        pl.semaphore_wait(flag, seen)
        out_ref[...] = x_ref[...]

    return on_ring(kernel, REGULAR)


def test_a_loop_may_poll_a_semaphore_but_not_for_ever():
    with tilesim.emulate("tpu-v5e"):
        np.testing.assert_array_equal(poll_for(1), tiles(4))
    finding = error_of(lambda: poll_for(2))
    assert (finding.kind, {finding.line}) == ("deadlock", here("poll"))


def test_devices_that_never_talk_know_their_numbers():
    def kernel(x_ref, out_ref):
        out_ref[...] = jnp.full_like(out_ref, lax.axis_index("ring"))

    with tilesim.emulate("tpu-v5e"):
        np.testing.assert_array_equal(on_ring(kernel)[::8, 0], range(4))


def swap_between_cores(*, meets):
    """Each core leaves its tile in HBM, and fetches the other's."""

    def kernel(x_ref, out_ref, exchange, stage, ready):
        own = lax.axis_index("core")
        pltpu.sync_copy(x_ref.at[own], exchange.at[own])  # leave
        if meets:
            pl.semaphore_signal(ready, device_id={"core": 1 - own})
            pl.semaphore_wait(ready)
        pltpu.sync_copy(exchange.at[1 - own], stage)  # fetch
        pltpu.sync_copy(stage, out_ref.at[own])

    x = tiles(2).reshape(2, 8, 128)
    mesh = pltpu.TensorCoreMesh(axis_name="core")
    call = pl.kernel(kernel, out_type=[like(x)] * 2, mesh=mesh, scratch_types=[TILE, REGULAR])
    return np.asarray(call(x)[0]).reshape(16, 128)


@pytest.mark.every_jax
@pytest.mark.parametrize("target", ["tpu-v4", "tpu-v5p"])
def test_two_cores_share_hbm_and_order_it_with_a_semaphore(target):
    with tilesim.emulate(target) as run:
        out = swap_between_cores(meets=True)
    np.testing.assert_array_equal(out, np.roll(tiles(2), 8, axis=0))
    assert run.findings == []
    finding = error_of(lambda: swap_between_cores(meets=False), target)
    assert (finding.kind, lines(finding)) == ("race", here("leave", "fetch"))


def copy_across_kernels(x, waits):
    semaphore = pl.BlockSpec(memory_space=pltpu.SEMAPHORE)

    def start(x_ref, out_ref, landed):
        pltpu.async_copy(x_ref, out_ref, landed)

    def finish(x_ref, _, landed, out_ref):
        for _ in range(waits):
            pltpu.make_async_copy(x_ref, out_ref, landed).wait()

    out, landed = pl.pallas_call(
        start, (like(x), DMA(())), in_specs=[HBM], out_specs=(HBM, semaphore)
    )(x)
    options = {"in_specs": [HBM, HBM, semaphore], "out_specs": HBM, "input_output_aliases": {1: 0}}
    return pl.pallas_call(finish, like(x), **options)(x, out, landed)


@pytest.mark.every_jax
def test_a_later_kernel_awaits_a_dma():
    run = jax.jit(copy_across_kernels, static_argnums=1)
    with tilesim.emulate("tpu-v5e"):
        np.testing.assert_array_equal(run(tiles(1), 1), tiles(1))
    assert error_of(lambda: run(tiles(1), 2)).kind == "deadlock"
