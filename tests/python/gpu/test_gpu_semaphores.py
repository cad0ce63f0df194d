"""Faults in how blocks and devices talk to each other, each beside its corrected twin."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from meshes import finding, on_devices, rolled, rows, silent
from small_kernels import like, line_of

import tilesim

SEMAPHORE = plgpu.SemaphoreType.REGULAR
TILE = jax.ShapeDtypeStruct((8, 128), jnp.float32)


def line(marker):
    return line_of(marker, __file__)


def relay(across, fault=None):
    """Each of three blocks, or devices, sends its tile to the next, which doubles it."""

    def body(x_ref, out_ref, inbox_ref, staged):
        arrived, unrelated = (pl.get_global(SEMAPHORE((3,))) for _ in range(2))
        own = lax.axis_index("x" if across == "devices" else "block")
        after = own + 1 if fault == "no wrap" else lax.rem(own + 1, 3)
        if across == "devices":
            own, slot, device, target = 0, 0, after, plgpu.remote_ref(inbox_ref, after)
        else:
            slot, device, target = after, None, inbox_ref

        def signal(semaphore):
            pl.semaphore_signal(semaphore.at[slot], device_id=device)

        signal(unrelated)
        staged[...] = x_ref[pl.ds(8 * own, 8)]
        plgpu.commit_smem()
        if fault == "signals first":
            signal(arrived)
        plgpu.copy_smem_to_gmem(staged, target.at[pl.ds(8 * slot, 8)])  # send
        plgpu.wait_smem_to_gmem(0, wait_read_only=fault == "awaits only the read")
        if fault != "signals first":
            signal(arrived)
        if fault != "no wait":
            awaited = unrelated if fault == "wrong semaphore" else arrived
            pl.semaphore_wait(awaited.at[own], 1 + (fault == "waits for two"))  # wait
        out_ref[pl.ds(8 * own, 8)] = 2 * inbox_ref[pl.ds(8 * own, 8)]  # use

    blocks = 1 if across == "devices" else 3
    out = jax.ShapeDtypeStruct((8 * blocks, 128), jnp.float32)
    kernel = plgpu.kernel(
        body,
        out_type=(out, out),
        grid=(blocks,),
        grid_names=("block",),
        scratch_types=[plgpu.SMEM(TILE.shape, TILE.dtype)],
    )
    return 3 // blocks, lambda x: kernel(x)[0], rows(3)


both_scopes = pytest.mark.parametrize("across", ["blocks", "devices"])


@both_scopes
@pytest.mark.parametrize("seed", [0, 1])
def test_the_correct_relay_is_silent(across, seed):
    np.testing.assert_array_equal(silent(*relay(across), seed=seed), 2 * rolled(rows(3)))


@both_scopes
@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.parametrize(
    "fault", ["awaits only the read", "no wait", "signals first", "wrong semaphore"]
)
def test_a_read_that_no_signal_covers_is_a_race(across, seed, fault):
    found = finding(*relay(across, fault), seed=seed)
    assert (found.kind, found.buffer) == ("race", "inbox_ref")
    assert {found.line, found.other.line} == {line("send"), line("use")}
    assert f"of another {across[:-1]}" in found.message
    assert ("on device" in found.where and "on device" in found.other.where) == (
        across == "devices"
    )


def test_a_deadlock_lists_what_each_device_waits_for():
    found = finding(*relay("devices", "waits for two"))
    assert (found.kind, found.line) == ("deadlock", line("wait"))
    for device in range(3):
        assert any(f"on device {device} wait" in n and "stays at 1" in n for n in found.notes)


def test_a_wait_for_a_block_that_is_not_resident_says_so():
    found = finding(*relay("blocks"), resident_clusters=1)
    assert (found.kind, found.line) == ("deadlock", line("wait"))
    assert "not resident" in str(found)


def test_a_device_outside_the_mesh_is_out_of_bounds():
    found = finding(*relay("devices", "no wrap"))
    assert (found.kind, found.where[-8:]) == ("out-of-bounds", "device 2")
    assert "the mesh has 0 to 2" in found.help


def push(awaited):
    def body(x_ref, out_ref, arrived):
        other = 1 - lax.axis_index("x")
        plgpu.remote_ref(out_ref, other)[...] = x_ref[...]  # push
        pl.semaphore_signal(arrived, device_id=other)
        if awaited:
            pl.semaphore_wait(arrived)

    return plgpu.kernel(body, out_type=TILE, scratch_types=[SEMAPHORE])


def test_a_device_must_wait_for_what_others_write_to_it():
    with pytest.warns(tilesim.KernelWarning, match="has ended"), tilesim.emulate("h100") as run:
        on_devices(2, push(awaited=False), rows(2))
    assert [(found.kind, found.line) for found in run.findings] == [("race", line("push"))]


@pytest.mark.parametrize("acknowledges", [True, False])
def test_a_buffer_is_reused_only_after_its_reader_has_answered(acknowledges):
    def body(x_ref, out_ref, inbox_ref, filled, emptied):
        other = 1 - lax.axis_index("x")
        out_ref[...] = jnp.zeros_like(out_ref)

        @pl.loop(0, 40)
        def _(step):
            plgpu.remote_ref(inbox_ref, other)[...] = x_ref[...] + step  # refill
            pl.semaphore_signal(filled, device_id=other)
            pl.semaphore_wait(filled)
            out_ref[...] += inbox_ref[...]  # drain
            if acknowledges:
                pl.semaphore_signal(emptied, device_id=other)
                pl.semaphore_wait(emptied)

    kernel = plgpu.kernel(body, out_type=(TILE, TILE), scratch_types=[SEMAPHORE] * 2)
    if acknowledges:
        result = silent(2, lambda x: kernel(x)[0], rows(2))
        np.testing.assert_array_equal(result, 40 * rolled(rows(2)) + sum(range(40)))
    else:
        found = finding(2, lambda x: kernel(x)[0], rows(2))
        assert {found.line, found.other.line} == {line("refill"), line("drain")}


@pytest.mark.parametrize("decrement", [True, False])
@pytest.mark.parametrize("awaited", [2, 3])
def test_a_wait_for_too_few_signals_is_a_race(awaited, decrement):
    def body(x_ref, out_ref, parts_ref):
        block, done = lax.axis_index("block"), pl.get_global(SEMAPHORE)

        @pl.when(block < 3)
        def _():
            parts_ref[pl.ds(8 * block, 8)] = x_ref[pl.ds(8 * block, 8)]  # produce
            pl.semaphore_signal(done)

        @pl.when(block == 3)
        def _():
            pl.semaphore_wait(done, awaited, decrement=decrement)
            out_ref[...] = parts_ref[0:8] + parts_ref[8:16] + parts_ref[16:24]  # consume

    x = rows(3)
    kernel = plgpu.kernel(body, out_type=(TILE, like(x)), grid=(4,), grid_names=("block",))
    if awaited == 3:
        result = silent(1, lambda x: kernel(x)[0], x)
        np.testing.assert_array_equal(result, x.reshape(3, 8, 128).sum(axis=0))
    else:
        found = finding(1, lambda x: kernel(x)[0], x)
        assert {found.line, found.other.line} == {line("produce"), line("consume")}


def fail_on_the_second_device(x):
    def body(index_ref, x_ref, out_ref):
        out_ref[...] = x_ref[pl.ds(8 * index_ref[0], 8)]

    return plgpu.kernel(body, out_type=TILE)(lax.axis_index("x")[None], x)


def test_a_failure_names_its_device_and_releases_those_that_wait_for_it():
    found = finding(2, lambda x: push(awaited=True)(fail_on_the_second_device(x)), rows(2))
    assert (found.kind, found.where[-8:]) == ("out-of-bounds", "device 1")


def test_a_device_that_never_launches_is_a_deadlock():
    only_first = lambda x: lax.cond(lax.axis_index("x") == 0, push(awaited=True), lambda x: x, x)
    found = finding(2, only_first, rows(2))
    assert (found.kind, "devices [0] wait for ever for [1]" in found.message) == ("deadlock", True)
