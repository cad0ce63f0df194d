"""SparseCore kernels against NumPy, and planted bugs beside their twins."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas import tpu_sc as plsc

import tilesim

pytestmark = pytest.mark.filterwarnings(
    "error::tilesim.KernelWarning", "ignore:Destination semaphore is ignored"
)

LANES = 16
TABLE = np.arange(32 * 128, dtype=np.int32).reshape(32, 128)
ROWS = np.random.default_rng(1).permutation(32).astype(np.int32)[:LANES]
VECTOR = pltpu.VMEM((LANES,), jnp.int32)
BLOCK = pltpu.VMEM((LANES, 128), jnp.int32)
DMA = pltpu.SemaphoreType.DMA


def vector_mesh(subcores, cores=1):
    names = {"core_axis_name": "core", "subcore_axis_name": "subcore"}
    return plsc.VectorSubcoreMesh(num_cores=cores, num_subcores=subcores, **names)


def launch(body, out, *scratch, subcores=1, cores=1):
    return pl.kernel(
        body,
        out_type=jax.ShapeDtypeStruct(np.shape(out), out.dtype),
        mesh=vector_mesh(subcores, cores),
        scratch_types=scratch,
        compiler_params=pltpu.CompilerParams(needs_layout_passes=False),
    )


def in_vmem(body, *inputs, like=None):
    """`body` gets copies of the inputs, and the output."""
    out = inputs[0] if like is None else like

    def kernel(*refs):
        count = len(inputs)
        *copies, result = refs[count + 1 :]
        pltpu.sync_copy(refs[:count], tuple(copies))
        body(*copies, result)
        pltpu.sync_copy(result, refs[count])

    scratch = [pltpu.VMEM(one.shape, one.dtype) for one in (*inputs, out)]
    return launch(kernel, out, *scratch)(*inputs)


def gather_past_the_end(bug):
    def kernel(table, rows, out, indices, block):
        pltpu.sync_copy(rows, indices)
        pltpu.sync_copy(table.at[indices], block)  # here
        pltpu.sync_copy(block, out)

    rows = np.where(bug & (np.arange(LANES) == 3), 32, ROWS)
    return launch(kernel, TABLE[ROWS], VECTOR, BLOCK)(TABLE, rows), TABLE[ROWS]


def gather_by_unwritten_indices(bug):
    def kernel(table, rows, out, indices, block):
        part = pl.ds(0, 8 if bug else LANES)
        pltpu.sync_copy(rows.at[part], indices.at[part])
        pltpu.sync_copy(table.at[indices], block)  # here
        pltpu.sync_copy(block, out)

    return launch(kernel, TABLE[ROWS], VECTOR, BLOCK)(TABLE, ROWS), TABLE[ROWS]


def indices_changed_in_flight(bug):
    def kernel(table, rows, out, indices, block, sem):
        pltpu.sync_copy(rows, indices)
        copy = pltpu.async_copy(table.at[indices], block, sem)
        if not bug:
            copy.wait()
        indices[...] = jnp.zeros_like(indices)  # here
        if bug:
            copy.wait()
        pltpu.sync_copy(block, out)

    return launch(kernel, TABLE[ROWS], VECTOR, BLOCK, DMA)(TABLE, ROWS), TABLE[ROWS]


def buffer_reused_under_a_push(bug):
    def kernel(x, out, block):
        @pl.loop(0, 2)
        def _(half):
            start = half * LANES
            pltpu.sync_copy(x.at[pl.ds(start, LANES)], block)  # here
            parts = [(block.at[at : at + 8], out.at[pl.ds(start + at, 8)]) for at in (0, 8)]
            copies = [pltpu.async_copy(*part, None) for part in parts]
            pl.when(half >= bug)(copies[1].wait)

    return launch(kernel, TABLE, BLOCK)(TABLE), TABLE


def failed_check(bug):
    def kernel(x, out):
        pl.debug_check(lax.axis_index("subcore") >= bug, "too low")  # here
        pltpu.sync_copy(x, out)

    with pl.enable_debug_checks():
        return launch(kernel, TABLE)(TABLE), TABLE


def scatter_twice_to_one_row(bug):
    def kernel(values, rows, out, indices, block):
        pltpu.sync_copy((rows, values), (indices, block))
        pltpu.sync_copy(block, out.at[indices])  # here

    rows = np.arange(LANES, dtype=np.int32)[::-1].clip(int(bug))
    return launch(kernel, TABLE[:LANES], VECTOR, BLOCK)(TABLE[:LANES], rows), TABLE[:LANES][::-1]


def lane_past_the_end(bug):
    def body(x, out):
        out[...] = plsc.load_gather(x, [LANES - 1 + bug - jnp.arange(LANES)])  # here

    return in_vmem(body, ROWS), ROWS[::-1]


def masked_off_lane_is_used(bug):
    def body(x, out):
        mask = jnp.arange(LANES) < 5
        some = plsc.load_gather(x, [jnp.arange(LANES)], mask=mask)
        out[...] = (some if bug else jnp.where(mask, some, 0)) + 1  # here

    return in_vmem(body, ROWS), np.where(np.arange(LANES) < 5, ROWS, 0) + 1


def subcores_share_a_row(bug):
    def kernel(x, out):
        row = 2 * lax.axis_index("core") + lax.axis_index("subcore")
        pltpu.sync_copy(x.at[row], out.at[row % 2 if bug else row])  # here

    return launch(kernel, TABLE[:4], subcores=2, cores=2)(TABLE[:4]), TABLE[:4]


def exchange_without_a_barrier(bug):
    def kernel(x, out, shared):
        core, me = lax.axis_index("core"), lax.axis_index("subcore")
        pltpu.sync_copy(x.at[core, me], shared.at[me])  # here
        if not bug:
            plsc.subcore_barrier()
        pltpu.sync_copy(shared.at[(me + 1) % 16], out.at[core, me])

    x, shared = TABLE.reshape(2, 16, 128), pltpu.VMEM_SHARED((16, 128), jnp.int32)
    return launch(kernel, x, shared, subcores=16, cores=2)(x), np.roll(x, -1, 1)


def sums_before_the_start_value(bug):
    def kernel(x, out, shared, own):
        pltpu.sync_copy(x, own)
        is_first = lax.axis_index("subcore") == 0
        pl.when(is_first)(lambda: pltpu.sync_copy(own, shared))
        if not bug:
            plsc.subcore_barrier()
        pltpu.sync_copy(own, shared.at[LANES - 1 - jnp.arange(LANES)], add=True)  # here
        plsc.subcore_barrier()
        pl.when(is_first)(lambda: pltpu.sync_copy(shared, out))

    shared = pltpu.VMEM_SHARED((LANES,), jnp.int32)
    return launch(kernel, ROWS, shared, VECTOR, subcores=4)(ROWS), ROWS + 4 * ROWS[::-1]


def counter_before_its_zero(bug):
    def kernel(out, counter, own):
        counter[0] = 0
        if not bug:
            plsc.subcore_barrier()
        plsc.fetch_and_add(counter.at[0], 2, subcore_id=0)  # here
        plsc.subcore_barrier()
        own[...] = jnp.full(LANES, counter[0])
        pl.when(lax.axis_index("subcore") == 0)(lambda: pltpu.sync_copy(own, out))

    return launch(kernel, ROWS, pltpu.SMEM((1,), jnp.int32), VECTOR, subcores=3)(), [6] * LANES


def barrier_that_one_skips(bug):
    def kernel(x, out):
        me = lax.axis_index("subcore")

        @pl.when(me < 16 - bug)
        def _():
            plsc.subcore_barrier()  # here

        pltpu.sync_copy(x.at[me], out.at[me])

    return launch(kernel, TABLE[:16], subcores=16)(TABLE[:16]), TABLE[:16]


def iterations_depend_on_each_other(bug):
    def body(x, out):
        out[0] = x[0]

        @(plsc.parallel_loop if bug else pl.loop)(1, 4)
        def _(row):
            out[row] = out[row - 1] + x[row]  # here

    return in_vmem(body, TABLE[:4, :LANES]), TABLE[:4, :LANES].cumsum(0)


def scratch_beyond_a_subcore(bug):
    def kernel(x, out):
        def through(scratch):
            pltpu.sync_copy(x, scratch.at[:32])
            pltpu.sync_copy(scratch.at[:32], out)

        pl.run_scoped(through, pltpu.VMEM((1024 + 8 * bug, 128), jnp.int32))  # here

    return launch(kernel, TABLE)(TABLE), TABLE


def scalar_subcore_does_not_tell(bug):
    scalar, vector = plsc.ScalarSubcoreMesh(axis_name="core", num_cores=2), vector_mesh(2, 2)

    def fetch(x, out, shared, ready):
        pltpu.sync_copy(x.at[lax.axis_index("core")], shared)
        for subcore in range(2 - bug):
            pl.semaphore_signal(ready, device_id={"subcore": subcore})

    def store(x, out, shared, ready):
        me = lax.axis_index("subcore")
        pl.semaphore_wait(ready)  # here
        pltpu.sync_copy(shared.at[1 - me], out.at[lax.axis_index("core"), me])

    x = TABLE[:4].reshape(2, 2, 128)
    scratch = pltpu.VMEM_SHARED((2, 128), jnp.int32), pltpu.SemaphoreType.REGULAR(()) @ vector
    out = jax.ShapeDtypeStruct(x.shape, x.dtype)
    kernel = pl.kernel([fetch, store], out_type=out, mesh=[scalar, vector], scratch_types=scratch)
    return kernel(x), x[:, ::-1]


BUGS = {
    gather_past_the_end: ("out-of-bounds", "index number 3 is 32"),
    gather_by_unwritten_indices: ("uninitialized", "a DMA's address"),
    indices_changed_in_flight: ("race", "a DMA may still read it"),
    buffer_reused_under_a_push: ("race", "a DMA may still read it"),
    failed_check: ("assertion", "too low"),
    scatter_twice_to_one_row: ("race", "different values to row 1"),
    lane_past_the_end: ("out-of-bounds", "outside the bounds [0:16]"),
    masked_off_lane_is_used: ("uninitialized", "a masked-off lane"),
    subcores_share_a_row: ("race", "subcore 0 of SparseCore 1"),
    exchange_without_a_barrier: ("race", "two subcores use `shared[1, 0]`"),
    sums_before_the_start_value: ("race", "two subcores use"),
    counter_before_its_zero: ("race", "two subcores use `counter[0]`"),
    barrier_that_one_skips: ("deadlock", "subcore 15 of SparseCore 0 has finished"),
    iterations_depend_on_each_other: ("race", "two iterations of a `parallel_loop`"),
    scratch_beyond_a_subcore: ("resource-limit", "a subcore has 524288"),
    scalar_subcore_does_not_tell: ("deadlock", "subcore 1 of SparseCore 0"),
}


def marked_line(function):
    lines, first = inspect.getsourcelines(function)
    return next(first + at for at, line in enumerate(lines) if line.endswith("# here\n"))


@pytest.mark.parametrize("case", BUGS)
def test_a_bug_is_reported_at_its_line(case):
    with pytest.raises(tilesim.KernelError) as caught, tilesim.emulate("tpu-7x"):
        jax.block_until_ready(case(bug=True))
    finding, (kind, words) = caught.value.finding, BUGS[case]
    assert (finding.kind, finding.file, finding.line) == (kind, __file__, marked_line(case))
    assert words in str(finding)


@pytest.mark.parametrize("seed", [0, 9_000_000_000, 9_000_000_003])
@pytest.mark.parametrize("case", BUGS)
def test_its_twin_is_right_and_proved(case, seed):
    with tilesim.emulate("tpu-7x", seed=seed) as run:
        np.testing.assert_array_equal(*case(bug=False))
    assert run.findings == []
    assert run.launches[0].verdict.deterministic == (case is not counter_before_its_zero)


@pytest.mark.parametrize(
    ("target", "cores", "kib"), [("tpu-v5p", 4, 512), ("tpu-v6e", 2, 256), ("tpu-7x", 2, 512)]
)
def test_every_subcore_runs_and_has_the_chips_memory(target, cores, kib):
    def kernel(x, out, scratch):
        own = lax.axis_index("core"), lax.axis_index("subcore")
        pltpu.sync_copy(x.at[own], scratch.at[0])
        pltpu.sync_copy(scratch.at[0], out.at[own])

    def copy(rows):
        return launch(kernel, x, pltpu.VMEM((rows, 128), x.dtype), subcores=16, cores=cores)(x)

    x = np.arange(cores * 16 * 128, dtype=np.int32).reshape(cores, 16, 128)
    with tilesim.emulate(target):
        chip = plsc.get_sparse_core_info()
        assert (chip.num_cores, chip.vmem_capacity_bytes) == (cores, kib << 10)
        np.testing.assert_array_equal(copy(2 * kib), x)
    with pytest.raises(tilesim.KernelError, match="a subcore has"), tilesim.emulate(target):
        copy(2 * kib + 1).block_until_ready()


KEYS = np.array([3, -1, 3, 7, 0, -1, 3, 9, -8, 2, 2, 5, 7, 1, 3, 4], np.int32)
ODD = KEYS % 2 == 1
ORDER = np.argsort(np.where(ODD, -KEYS, 99), kind="stable")
RESULTS = {
    "sum": (lambda x: jnp.cumsum(x), KEYS.cumsum()),
    "max": (
        lambda x: plsc.cummax(x, mask=x < 3),
        [3, -1, -1, -1, 0, 0, 0, 0, 0, 2, 2, 2, 2, 2, 2, 2],
    ),
    "floats": (lambda x: jnp.sort(x.astype(jnp.float32)).astype(x.dtype), np.sort(KEYS)),
    "sort": (
        lambda x: plsc.sort_key_val(x, jnp.arange(LANES), mask=x % 2 == 1, descending=True)[1],
        ORDER,
    ),
    "count": (
        lambda x: plsc.scan_count(x)[0],
        [(KEYS[: at + 1] == KEYS[at]).sum() for at in range(LANES)],
    ),
    "last": (
        lambda x: plsc.scan_count(x)[1].astype(x.dtype),
        [KEYS[at] not in KEYS[at + 1 :] for at in range(LANES)],
    ),
    "population": (lambda x: plsc.all_reduce_population_count(x % 2 == 1), [ODD.sum()] * LANES),
    "first": (lambda x: plsc.all_reduce_ffs(x > 7), [7] * LANES),
    "interleaved": (
        lambda x: plsc.bitcast(plsc.pack(x, x + 9, format=plsc.PackFormat.INTERLEAVED), x.dtype),
        np.stack([KEYS, KEYS + 9], 1).astype(np.int16).view(np.int32).ravel(),
    ),
}


@pytest.mark.filterwarnings("ignore:plsc.bitcast is deprecated")
@pytest.mark.parametrize("name", RESULTS)
def test_an_operation_across_lanes(name):
    function, expected = RESULTS[name]

    def body(x, out):
        out[...] = function(x[...])

    with tilesim.emulate("tpu-7x"):
        np.testing.assert_array_equal(in_vmem(body, KEYS), expected)


def test_compressed_and_expanded_accesses_touch_only_their_lanes():
    def body(x, out):
        mask = x[...] % 2 == 1
        out[:LANES], out[LANES:] = jnp.zeros_like(x), jnp.ones_like(x)
        end = out.at[pl.ds(LANES - int(ODD.sum()), LANES)]
        plsc.store_compressed(end, x[...], mask=mask)
        out[:LANES] += jnp.where(mask, plsc.load_expanded(end, mask=mask), 0)

    with tilesim.emulate("tpu-7x"):
        result = in_vmem(body, KEYS, like=np.tile(KEYS, 2))
    packed = np.concatenate([np.zeros((~ODD).sum()), KEYS[ODD]])
    np.testing.assert_array_equal(result, [*(packed + KEYS * ODD), *[1] * LANES])


def test_sums_of_a_parallel_loop_may_meet():
    def body(x, out):
        out[...] = jnp.zeros_like(out)

        @plsc.parallel_loop(0, 3)
        def _(_):
            plsc.addupdate_scatter(out, [x[...] % LANES], jnp.ones_like(x))

    with tilesim.emulate("tpu-7x") as run:
        np.testing.assert_array_equal(in_vmem(body, KEYS), 3 * np.bincount(KEYS % LANES))
    assert run.launches[0].verdict.deterministic


def test_equal_writes_of_several_subcores_pass_but_are_not_proved():
    with tilesim.emulate("tpu-v6e") as run:
        np.testing.assert_array_equal(launch(pltpu.sync_copy, TABLE, subcores=2)(TABLE), TABLE)
    (reason,) = run.launches[0].verdict.reasons
    assert "write the same values" in reason.message


def test_a_repeated_index_in_an_adding_dma_is_not_guessed():
    def kernel(out, shared, own):
        own[...] = jnp.ones_like(own)
        pltpu.sync_copy(own, shared)
        pltpu.sync_copy(own, shared.at[jnp.arange(LANES) // 2], add=True)

    with pytest.raises(tilesim.Unsupported, match="comes twice"), tilesim.emulate("tpu-7x"):
        launch(kernel, ROWS, pltpu.VMEM_SHARED((LANES,), jnp.int32), VECTOR)().block_until_ready()


def test_a_subcores_memory_and_timeline_can_be_inspected(tmp_path):
    with pytest.raises(tilesim.KernelError) as caught, tilesim.emulate("tpu-7x"):
        jax.block_until_ready(exchange_without_a_barrier(bug=True))
    shared = caught.value.memory["shared"]
    assert shared.space == "VMEM_SHARED" and shared.defined[0].all()
    np.testing.assert_array_equal(shared.values[0], TABLE[0])
    caught.value.launch.inspect().save_timeline(path := tmp_path / "timeline.json")
    assert "subcore 1 of SparseCore 0" in path.read_text()


def test_fuzzing_finds_the_mesh_that_races():
    def build(config):
        def kernel(x, out):
            me = lax.axis_index("subcore")
            pltpu.sync_copy(x.at[me], out.at[me % 4])

        x = TABLE[: config["subcores"]]
        return lambda x: launch(kernel, x, subcores=len(x))(x), (x,)

    tilesim.fuzz(build, {"subcores": range(1, 5)}, lambda x: x, "tpu-v6e", cases=3)
    with pytest.raises(tilesim.FuzzError, match="two subcores use"):
        tilesim.fuzz(build, {"subcores": [4, 5]}, lambda x: x, "tpu-v6e", cases=4)
