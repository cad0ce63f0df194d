"""Faults of ordering that people report from real kernels, each beside its corrected twin."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, memref
from small_kernels import like, line_of, plain_kernel

import tilesim

STAGES = 3
ROWS = np.arange(8 * 128, dtype=np.float32).reshape(8, 128)
SQUARE = np.arange(128 * 128, dtype=np.float32).reshape(128, 128)

pytestmark = pytest.mark.parametrize("seed", [0, 1, 2])


def finding(target, seed, kernel, *arguments):
    with pytest.raises(tilesim.KernelError) as raised, tilesim.emulate(target, seed=seed):
        np.asarray(kernel(*arguments))
    return raised.value.finding


def silent_result(target, seed, kernel, *arguments):
    with tilesim.emulate(target, seed=seed) as run:
        result = np.asarray(kernel(*arguments))
    assert run.findings == []
    return result


def lines(found):
    return {found.line, found.other.line}


def marked(*markers):
    return {line_of(marker, __file__) for marker in markers}


def sum_of_rows(steps, fault=None):
    """Sums `steps` rows through a pipeline, and sends the sum out through its last stage."""

    def body(x_ref, steps_ref, out_ref, stages, landed):
        count = steps_ref[0]

        def fetch(step):
            slot = lax.rem(step, STAGES)
            plgpu.copy_gmem_to_smem(x_ref.at[step], stages.at[slot], landed.at[slot])  # fetches

        def add(step, total):
            slot = lax.rem(step, STAGES)
            plgpu.barrier_wait(landed.at[slot])  # waits for a row
            total += stages[slot]
            plgpu.commit_smem()
            pl.when(step + STAGES < count)(lambda: fetch(step + STAGES))
            return total

        pl.loop(0, STAGES if fault == "fills every stage" else jnp.minimum(count, STAGES))(fetch)
        total = plgpu.layout_cast(jnp.zeros(128), plgpu.Layout.WG_STRIDED((128,), vec_size=1))
        if fault == "peels a step":
            total = lax.fori_loop(1, count, add, add(jnp.int32(0), total))
        else:
            total = lax.fori_loop(0, count, add, total)
        stages[STAGES - 1] = total  # stages the sum
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(stages.at[STAGES - 1], out_ref)
        plgpu.wait_smem_to_gmem(0)

    scratch = [plgpu.SMEM((STAGES, 128), jnp.float32), plgpu.Barrier(num_barriers=STAGES)]
    kernel = plgpu.kernel(body, out_type=like(ROWS[0]), scratch_types=scratch)
    return kernel(ROWS, np.array([steps], np.int32))


@pytest.mark.parametrize("steps", [0, 1, 2, 3, 8])
def test_pipeline_with_a_short_loop(steps, seed):
    for fault, is_harmful in [
        (None, 0),
        ("fills every stage", steps < 3),
        ("peels a step", not steps),
    ]:
        if not is_harmful:
            result = silent_result("h100", seed, sum_of_rows, steps, fault)
            np.testing.assert_array_equal(result, ROWS[:steps].sum(0))
            continue
        found = finding("h100", seed, sum_of_rows, steps, fault)
        if fault == "peels a step":
            assert (found.kind, {found.line}) == ("deadlock", marked("waits for a row"))
        else:
            assert (found.kind, lines(found)) == ("race", marked("fetches", "stages the sum"))


def handed_over_slot(awaits_load):
    def body(x_ref, out_ref, slot, filled, released):
        @pl.when(lax.axis_index("thread") == 0)
        def producer():
            x = plgpu.load(x_ref, layout=plgpu.Layout.TCGEN05, optimized=False)
            plgpu.async_store_tmem(slot, x)
            plgpu.commit_tmem()
            plgpu.barrier_arrive(filled)
            plgpu.barrier_wait(released)
            plgpu.async_store_tmem(slot, -x)  # refills the slot
            plgpu.commit_tmem()

        @pl.when(lax.axis_index("thread") == 1)
        def consumer():
            plgpu.barrier_wait(filled)
            x = plgpu.async_load_tmem(slot)  # loads the slot
            if awaits_load:
                plgpu.wait_load_tmem()
            plgpu.barrier_arrive(released)
            out_ref[...] = x

    barrier = plgpu.Barrier(orders_tensor_core=True)
    scratch = [plgpu.TMEM(SQUARE.shape, jnp.float32), barrier, barrier]
    threads = {"num_threads": 2, "thread_name": "thread"}
    return plgpu.kernel(body, out_type=like(SQUARE), scratch_types=scratch, **threads)(SQUARE)


def test_tmem_slot_released_before_its_load_is_awaited(seed):
    found = finding("b200", seed, handed_over_slot, False)
    assert (found.kind, lines(found)) == (
        "missing-fence",
        marked("refills the slot", "loads the slot"),
    )
    np.testing.assert_array_equal(silent_result("b200", seed, handed_over_slot, True), SQUARE)


def test_tmem_may_be_overwritten_with_what_is_computed_from_its_load(seed):
    def halve(x_ref, out_ref, acc):
        plgpu.async_store_tmem(acc, plgpu.load(x_ref, layout=plgpu.Layout.TCGEN05, optimized=False))
        plgpu.commit_tmem()
        plgpu.async_store_tmem(acc, plgpu.async_load_tmem(acc) * 0.5)
        plgpu.commit_tmem()
        out_ref[...] = plgpu.async_load_tmem(acc)
        plgpu.wait_load_tmem()

    scratch = [plgpu.TMEM(SQUARE.shape, jnp.float32)]
    kernel = plgpu.kernel(halve, out_type=like(SQUARE), scratch_types=scratch)
    np.testing.assert_array_equal(silent_result("b200", seed, kernel, SQUARE), SQUARE / 2)


def slot_released_after_a_store(stored):
    def body(x_ref, out_ref, slot, other, filled, released):
        x = plgpu.load(x_ref, layout=plgpu.Layout.TCGEN05, optimized=False)

        @pl.when(lax.axis_index("thread") == 0)
        def producer():
            plgpu.async_store_tmem(slot, x)
            plgpu.commit_tmem()
            plgpu.barrier_arrive(filled)
            plgpu.barrier_wait(released)
            plgpu.async_store_tmem(slot, -x)  # takes the slot back
            plgpu.commit_tmem()

        @pl.when(lax.axis_index("thread") == 1)
        def consumer():
            plgpu.barrier_wait(filled)
            loaded = plgpu.async_load_tmem(slot)  # feeds a store
            if stored == "too late":
                plgpu.barrier_arrive(released)
            plgpu.async_store_tmem(other, x if stored == "something else" else loaded * 2)
            plgpu.commit_tmem()
            if stored != "too late":
                plgpu.barrier_arrive(released)
            out_ref[...] = loaded + plgpu.async_load_tmem(other)
            plgpu.wait_load_tmem()

    tile, barrier = plgpu.TMEM(SQUARE.shape, jnp.float32), plgpu.Barrier(orders_tensor_core=True)
    options = {"num_threads": 2, "thread_name": "thread", "out_type": like(SQUARE)}
    return plgpu.kernel(body, scratch_types=[tile, tile, barrier, barrier], **options)(SQUARE)


def test_tmem_load_is_over_for_those_who_follow_a_store_of_its_values(seed):
    result = silent_result("b200", seed, slot_released_after_a_store, "in time")
    np.testing.assert_array_equal(result, SQUARE * 3)
    for stored in ("too late", "something else"):
        found = finding("b200", seed, slot_released_after_a_store, stored)
        assert found.kind == "missing-fence"
        assert lines(found) == marked("takes the slot back", "feeds a store")


def store_clipped(length):
    def body(context, x_ref, start_ref, out_ref, stage):
        mgpu.FragmentedArray.load_strided(x_ref).store_untiled(stage)
        mgpu.commit_shared()
        row = mgpu.ds(arith.index_cast(ir.IndexType.get(), memref.load(start_ref, [])), 128)
        context.async_copy(src_ref=stage, dst_ref=out_ref, gmem_slice=row)  # stores a row
        context.await_async_copy(0)

    row, start = ROWS[0], np.zeros((), np.int32)
    return plain_kernel(body, (like(row), like(start)), like(row[:length]), like(row))(row, start)


def test_store_whose_last_16_bytes_spill(seed):
    with pytest.warns(tilesim.KernelWarning), tilesim.emulate("h100", seed=seed) as run:
        store_clipped(102)
    (found,) = run.findings
    assert (found.kind, found.severity) == ("out-of-bounds", "warning")
    assert {found.line} == marked("stores a row")
    np.testing.assert_array_equal(silent_result("h100", seed, store_clipped, 100), ROWS[0, :100])
