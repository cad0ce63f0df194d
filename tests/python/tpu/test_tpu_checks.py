"""TPU bugs that a chip may hide are found at their lines, and their corrected twins are silent."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import tilesim

# Every twin returns X.
X = (np.arange(32 * 128, dtype=np.float32) % 251).reshape(32, 128)
OUT = jax.ShapeDtypeStruct(X.shape, X.dtype)
HBM = pl.BlockSpec(memory_space=pl.ANY)
ROWS = pl.BlockSpec((8, 128), lambda i: (i, 0))
DMA = pltpu.SemaphoreType.DMA


def vmem(*shape):
    return pltpu.VMEM(shape, jnp.float32)


def semantics(*axes):
    return pltpu.CompilerParams(dimension_semantics=axes)


def copy(x_ref, o_ref):
    o_ref[...] = x_ref[...]


def unused_halo_past_the_end(bug):
    def kernel(x_hbm, o_ref, buf, sem):
        row = 8 * pl.program_id(0)
        start = row if bug else jnp.minimum(row, 16)
        pltpu.async_copy(x_hbm.at[pl.ds(start, 16)], buf, sem).wait()  # here
        o_ref[...] = buf[pl.ds(row - start, 8)]

    options = dict(in_specs=[HBM], out_specs=ROWS, scratch_shapes=[vmem(16, 128), DMA])
    return pl.pallas_call(kernel, OUT, grid=(4,), **options)(X)


def cache_entry_times_zero(bug):
    def kernel(x_ref, o_ref, cache):
        cache[:32] = x_ref[...]
        values = cache[...]
        if not bug:
            values = jnp.where(jax.lax.broadcasted_iota(jnp.int32, (128, 128), 0) < 32, values, 0)
        row, entry = (jax.lax.broadcasted_iota(jnp.int32, (32, 128), axis) for axis in (0, 1))
        weights = (row == entry).astype(jnp.float32)
        o_ref[...] = jnp.dot(weights, values)  # here

    return pl.pallas_call(kernel, OUT, scratch_shapes=[vmem(128, 128)])(X)


def scratch_times_zero(bug):
    def kernel(x_ref, o_ref, buf):
        if not bug:
            buf[...] = x_ref[...]
        old = buf[...]  # other
        nothing = 0 * old  # here
        o_ref[...] = x_ref[...] + nothing

    return pl.pallas_call(kernel, OUT, scratch_shapes=[vmem(32, 128)])(X)


def aliased_output_never_written(bug):
    def kernel(x_ref, o_ref):
        if not bug:
            o_ref[...] = x_ref[...]

    out = pl.BlockSpec((8, 128), lambda i: (i, 0))  # here
    options = dict(in_specs=[ROWS], out_specs=out, input_output_aliases={0: 0})
    return pl.pallas_call(kernel, OUT, grid=(4,), **options)(X)


def edge_padding_in_a_sum(bug):
    def kernel(zeros_ref, x_ref, o_ref):
        zeros = zeros_ref[...]  # other
        if not bug:
            zeros = jnp.where(jax.lax.broadcasted_iota(jnp.int32, (8, 128), 1) < 100, zeros, 0)
        total = zeros.sum(1, keepdims=True)  # here
        o_ref[...] = x_ref[...] + total

    call = pl.pallas_call(kernel, OUT, grid=(4,), in_specs=[ROWS, ROWS], out_specs=ROWS)
    return call(np.zeros((32, 100), np.float32), X)


def unwritten_address(bug):
    def kernel(x_ref, o_ref, start):
        if not bug:
            start[0] = 0
        row = start[0]  # other
        o_ref[...] = x_ref[pl.ds(row, 32)]  # here

    return pl.pallas_call(kernel, OUT, scratch_shapes=[pltpu.SMEM((1,), jnp.int32)])(X)


def unwritten_branch(bug):
    def kernel(x_ref, o_ref, flags):
        flags[int(bug)] = 1
        is_set = flags[0] != 0  # other
        pl.when(is_set)(lambda: copy(x_ref, o_ref))  # here

    return pl.pallas_call(kernel, OUT, scratch_shapes=[pltpu.SMEM((2,), jnp.int32)])(X)


def one_wait_for_two_copies(bug):
    def kernel(x_hbm, o_ref, buf, sems):
        top = pltpu.async_copy(x_hbm.at[:16], buf.at[:16], sems.at[0])  # other
        bottom = pltpu.async_copy(x_hbm.at[16:], buf.at[16:], sems.at[0 if bug else 1])
        top.wait()
        o_ref[:16] = buf[:16]  # here
        bottom.wait()
        o_ref[16:] = buf[16:]

    options = dict(in_specs=[HBM], scratch_shapes=[vmem(32, 128), DMA((2,))])
    return pl.pallas_call(kernel, OUT, **options)(X)


def two_copies_into_one_buffer(bug):
    def kernel(x_hbm, o_ref, sems):
        first = pltpu.async_copy(x_hbm.at[:8], o_ref.at[8:16], sems.at[0])  # other
        if not bug:
            first.wait()
        pltpu.async_copy(x_hbm, o_ref, sems.at[1]).wait()  # here
        if bug:
            first.wait()

    return pl.pallas_call(kernel, OUT, in_specs=[HBM], scratch_shapes=[DMA((2,))])(X)


def input_overwritten_under_a_copy(bug):
    def kernel(x_hbm, o_ref, buf, sem):
        buf[...] = jnp.zeros_like(buf)
        started = pltpu.async_copy(x_hbm, o_ref, sem)  # other
        if not bug:
            started.wait()
        pltpu.sync_copy(buf, x_hbm.at[16:24])  # here
        if bug:
            started.wait()

    return pl.pallas_call(kernel, OUT, in_specs=[HBM], scratch_shapes=[vmem(8, 128), DMA])(X)


def in_place_block_written_back_under_its_fetch(bug):
    def kernel(x_ref, o_ref):
        o_ref[...] = x_ref[...]

    source = pl.BlockSpec((8, 128), lambda i: (jnp.maximum(i - bug, 0), 0))  # other
    out = pl.BlockSpec((8, 128), lambda i: (i, 0))  # here
    options = dict(in_specs=[source], out_specs=out, input_output_aliases={0: 0})
    return pl.pallas_call(kernel, OUT, grid=(4,), **options)(X)


def scope_ends_under_a_copy(bug):
    def kernel(x_hbm, o_ref, sem):
        def scope(buf):
            pltpu.sync_copy(x_hbm, buf)
            started = pltpu.async_copy(buf, o_ref, sem)  # other
            if not bug:
                started.wait()

        pl.run_scoped(scope, vmem(32, 128))  # here
        if bug:
            pltpu.make_async_copy(x_hbm, o_ref, sem).wait()

    return pl.pallas_call(kernel, OUT, in_specs=[HBM], scratch_shapes=[DMA])(X)


def two_cores_write_one_array(bug):
    def kernel(x_ref, o_hbm):
        pltpu.sync_copy(x_ref, o_hbm)  # here

    params = semantics("parallel" if bug else "arbitrary")
    return pl.pallas_call(kernel, OUT, grid=(2,), out_specs=HBM, compiler_params=params)(X)


def signal_never_taken(bug):
    def kernel(x_ref, o_ref):
        def scope(sem):
            pl.semaphore_signal(sem, 1 + bug)  # here
            pl.semaphore_wait(sem, 1)

        pl.run_scoped(scope, pltpu.SemaphoreType.REGULAR)
        copy(x_ref, o_ref)

    return pl.pallas_call(kernel, OUT)(X)


def parallel_axis_carries_state(bug):
    def kernel(x_ref, o_ref, kept):
        rows = pl.ds(8 * pl.program_id(1), 8)

        @pl.when(pl.program_id(0) == 0)
        def _():
            kept[rows] = x_ref[rows]  # other

        o_ref[rows] = kept[rows]  # here

    params = semantics(*(("parallel", "arbitrary") if bug else ("arbitrary", "parallel")))
    return pl.pallas_call(
        kernel, OUT, grid=(2, 4), scratch_shapes=[vmem(32, 128)], compiler_params=params
    )(X)


def scoped_buffer_over_the_limit(bug):
    def kernel(x_ref, o_ref):
        def scope(buf):
            buf[:32, 0, :128] = x_ref[...]
            o_ref[...] = buf[:32, 0, :128]

        # Three rows are padded to four.
        pl.run_scoped(scope, vmem(64, 3, 256))  # here

    limit = 2 * X.nbytes + 64 * 4 * 1024 - bug
    params = pltpu.CompilerParams(vmem_limit_bytes=limit)
    return pl.pallas_call(kernel, OUT, compiler_params=params)(X)


def marked_line(function, mark):
    lines, first = inspect.getsourcelines(function)
    return next((first + at for at, line in enumerate(lines) if line.endswith(f"# {mark}\n")), None)


@pytest.mark.parametrize(
    ("case", "kind", "buffer", "index"),
    [
        (unused_halo_past_the_end, "out-of-bounds", "x_hbm", (32, 0)),
        (cache_entry_times_zero, "uninitialized", "cache", (32, 0)),
        (scratch_times_zero, "uninitialized", "buf", (0, 0)),
        (aliased_output_never_written, "uninitialized", "o_ref", (0, 0)),
        (edge_padding_in_a_sum, "uninitialized", "zeros_ref", (0, 100)),
        (unwritten_address, "uninitialized", "start", (0,)),
        (unwritten_branch, "uninitialized", "flags", (0,)),
        (one_wait_for_two_copies, "race", "buf", (0, 0)),
        (two_copies_into_one_buffer, "race", "o_ref", (8, 0)),
        (input_overwritten_under_a_copy, "race", "x_hbm", (16, 0)),
        (in_place_block_written_back_under_its_fetch, "race", "o_ref", (8, 0)),
        (scope_ends_under_a_copy, "race", None, (0, 0)),
        (two_cores_write_one_array, "race", "o_hbm", (0, 0)),
        (signal_never_taken, "barrier-misuse", None, ()),
        (parallel_axis_carries_state, "pipeline-misuse", "kept", (0, 0)),
        (scoped_buffer_over_the_limit, "resource-limit", None, None),
    ],
)
def test_a_fault_and_its_twin(case, kind, buffer, index):
    target = "tpu-v5p" if case is two_cores_write_one_array else "tpu-v5e"
    with pytest.raises(tilesim.KernelError) as caught, tilesim.emulate(target):
        case(bug=True).block_until_ready()
    finding = caught.value.finding
    assert (finding.kind, finding.file, finding.line) == (kind, __file__, marked_line(case, "here"))
    assert finding.index == index
    if buffer:  # A scoped buffer has no name in the module.
        assert finding.buffer == buffer
    if other := marked_line(case, "other"):
        assert finding.other.line == other
    with tilesim.emulate(target) as run:
        np.testing.assert_array_equal(case(bug=False), X)
    assert not run.findings


def test_an_unwritten_output_is_a_warning():
    with tilesim.emulate("tpu-v5e") as run:
        pl.pallas_call(copy, OUT, grid=(3,), in_specs=[ROWS], out_specs=ROWS)(X).block_until_ready()
    [finding] = run.findings
    assert (finding.kind, finding.severity, finding.index) == ("uninitialized", "warning", (24, 0))


@pytest.mark.parametrize("equal", [False, True])
def test_two_cores_may_write_back_equal_bytes(equal):
    def kernel(x_ref, o_ref):
        o_ref[...] = x_ref[...] + (0 if equal else pl.program_id(0))

    with tilesim.emulate("tpu-v5p", checks="warn") as run:
        call = pl.pallas_call(kernel, OUT, grid=(2,), compiler_params=semantics("parallel"))
        call(X).block_until_ready()
    assert [finding.kind for finding in run.findings] == ([] if equal else ["race"])


@pytest.mark.parametrize(("checks", "kinds"), [("warn", ["race"]), ("off", [])])
def test_a_run_may_go_on_after_a_finding(checks, kinds):
    with tilesim.emulate("tpu-v5e", checks=checks) as run:
        np.testing.assert_array_equal(one_wait_for_two_copies(bug=True), X)
    assert [finding.kind for finding in run.findings] == kinds


def test_a_kernel_may_ask_to_leave_a_signal():
    def kernel(x_ref, o_ref, sem):
        pl.semaphore_signal(sem)
        copy(x_ref, o_ref)

    params = pltpu.CompilerParams(disable_semaphore_checks=True)
    scratch = [pltpu.SemaphoreType.REGULAR]
    with tilesim.emulate("tpu-v5e") as run:
        result = pl.pallas_call(kernel, OUT, scratch_shapes=scratch, compiler_params=params)(X)
        np.testing.assert_array_equal(result, X)
    assert run.findings == []


@pytest.mark.parametrize("sizes", [(1, 0), (0, 1), (0, 0)])
def test_a_dma_of_no_rows_adds_nothing_to_a_regular_semaphore(sizes):
    def kernel(sizes_ref, x_ref, o_ref, done):
        rows = [pl.ds(row, sizes_ref[row]) for row in range(2)]
        for one in rows:
            pltpu.async_copy(x_ref.at[one], o_ref.at[one], done)
        pl.semaphore_wait(done, sizes_ref[0] + sizes_ref[1])

    x, scratch = jnp.ones((2, 8, 128)), [pltpu.SemaphoreType.REGULAR]
    *ins, out = (pl.BlockSpec(memory_space=one) for one in (pltpu.SMEM, pltpu.VMEM, pl.ANY))
    call = pl.pallas_call(kernel, x, in_specs=ins, out_specs=out, scratch_shapes=scratch)
    with tilesim.emulate("tpu-7x") as run:
        result = np.asarray(call(jnp.array(sizes), x))
    assert tuple((result == 1).all(axis=(1, 2))) == sizes
    assert [finding for finding in run.findings if finding.severity == "error"] == []
