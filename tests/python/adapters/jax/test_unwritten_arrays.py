"""Unwritten elements are followed from `lax.empty` and from kernels, through XLA, into kernels."""

import json
import subprocess
import sys
import zipfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.experimental.pallas import tpu as pltpu
from jax.sharding import PartitionSpec as P

import tilesim

TPU, GPU = "tpu-v6e", "h100"
on_both = pytest.mark.parametrize("target", [TPU, GPU])
SHAPE, LIVE = (4, 128), 2
LINES = Path(__file__).read_text().splitlines()


def line_of(mark):
    [number] = [n for n, text in enumerate(LINES, 1) if text.endswith(f"# {mark}")]
    return number


def place_of(mark):
    return f"{__file__}:{line_of(mark)}"


def call(target, body, *args, dtype=jnp.float32):
    out = jax.ShapeDtypeStruct(SHAPE, dtype)
    launch = (
        pl.pallas_call(body, out_shape=out) if target == TPU else plgpu.kernel(body, out_type=out)
    )
    return launch(*args)  # launch


def begun(target, dtype=jnp.float32):
    def begin(page):
        for row in range(LIVE):
            page[row] = jnp.ones(128, dtype)

    return call(target, begin, dtype=dtype)


def allocated(dtype=jnp.float32):
    return jnp.empty(SHAPE, dtype).at[:LIVE].set(1)  # allocation


def weigh(target, page, live=LIVE, *, selects=False):
    """Only the first rows count. The twin drops the others, in place of giving them no weight."""

    def weigh_rows(page, is_live, out):
        for row in range(SHAPE[0]):
            values = page[row]  # read
            values, keeps = values.astype(jnp.float32), is_live[row]
            if selects:
                values = jnp.where(keeps > 0, values, 0.0)
            out[row] = values * keeps  # use

    is_live = (jnp.arange(SHAPE[0])[:, None] < live) * jnp.ones(SHAPE)
    return call(target, weigh_rows, page, is_live)


def copy(target, page):
    def copy_rows(page, out):
        for row in range(SHAPE[0]):
            out[row] = page[row]

    return call(target, copy_rows, page, dtype=page.dtype)


def append(target, page, row):
    """Writes one row in place."""
    if target == TPU:

        def through_windows(row, page, out):
            out[...] = page[...]
            out[pl.ds(row[0], 1)] = jnp.ones((1, 128))

        specs = [pl.BlockSpec(memory_space=pltpu.SMEM), pl.BlockSpec()]
        return pl.pallas_call(
            through_windows, out_shape=page, in_specs=specs, input_output_aliases={1: 0}
        )(jnp.array([row]), page)

    def in_place(row, page):
        page[row[0]] = jnp.ones(128)

    plgpu.kernel(in_place, out_type=())(jnp.array([row]), ref := jax.new_ref(page))
    return ref[...]


def findings(target, program):
    with tilesim.emulate(target, checks="warn") as run:
        result = jax.block_until_ready(program())
    assert all(one.kind == "uninitialized" for one in run.findings)
    return result, run.findings


def errors(target, program):
    return [one for one in findings(target, program)[1] if one.severity == "error"]


@pytest.mark.every_jax
@on_both
@pytest.mark.parametrize("staged", [jax.jit, lambda f: f], ids=["jit", "eager"])
def test_a_finding_names_the_allocation_the_read_and_the_use(target, staged):
    [error] = errors(target, staged(lambda: weigh(target, allocated())))
    assert {error.line, error.other.line} == {line_of("read"), line_of("use")}
    assert f"was allocated at {place_of('allocation')}" in str(error)

    result, found = findings(target, staged(lambda: weigh(target, allocated(), selects=True)))
    assert not found and result.sum() == LIVE * 128


@on_both
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float16, jnp.int32])
def test_what_a_kernel_leaves_is_followed_into_a_later_call(target, dtype):
    if (target, dtype) == (TPU, jnp.float16):
        dtype = jnp.float8_e4m3fn

    def program():
        page = jax.block_until_ready(begun(target, dtype))
        assert weigh(target, page, selects=True).sum() == LIVE * 128
        assert not run.findings[1:]
        weigh(target, page).block_until_ready()

    with tilesim.emulate(target, checks="warn") as run:
        program()
    warning, error = run.findings
    assert (warning.severity, error.severity) == ("warning", "error")
    assert f"left unwritten by the kernel `begin`, called at {place_of('launch')}" in str(error)


@on_both
def test_a_copy_passes_it_on_in_silence(target):
    _, [error] = findings(target, jax.jit(lambda: weigh(target, copy(target, allocated()))))
    assert place_of("allocation") in str(error)


def test_unwritten_shared_memory_is_followed_out_of_a_gpu_kernel():
    def stage(out, staged):
        staged[0] = jnp.ones(128)
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(staged, out)
        plgpu.wait_smem_to_gmem(0)

    out, scratch = jax.ShapeDtypeStruct(SHAPE, jnp.float32), [plgpu.SMEM(SHAPE, jnp.float32)]
    kernel = plgpu.kernel(stage, out_type=out, scratch_types=scratch)
    [error] = errors(GPU, lambda: weigh(GPU, kernel()))
    assert "element [1, 0] of `page` was left unwritten by the kernel `stage`" in str(error)


@on_both
def test_a_loop_fills_an_aliased_cache_row_by_row(target):
    @jax.jit
    def decode(steps):
        page = pl.empty(SHAPE, jnp.float32)  # cache
        return weigh(
            target, lax.fori_loop(0, steps, lambda i, x: append(target, x, i), page), steps
        )

    with tilesim.emulate(target, checks="warn") as run:
        assert decode(4).sum() == 4 * 128 and not run.findings
        decode(3).block_until_ready()
    [error] = run.findings
    assert place_of("cache") in str(error)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_xla_moves_keep_it_and_its_writes_and_arithmetic_end_it(dtype):
    rows = jnp.arange(4)
    moves = [
        lambda x: x.reshape(2, 256)[::-1].reshape(SHAPE),
        lambda x: jnp.concatenate([x[1:], x[:1]]),
        lambda x: x[3 - rows],
        lambda x: x.reshape(4, -1, 2).transpose(1, 0, 2).reshape(SHAPE),
        lambda x: lax.scan(lambda _, row: (None, row), None, x)[1],
        lambda x: x.at[2].set(0),
    ]
    ends = [
        lambda x: x.at[LIVE:].set(jnp.nan),
        lambda x: jnp.where(rows[:, None] < LIVE, x, 0),
        lambda x: x[rows % LIVE],
        lambda x: x + 1,
        jnp.nan_to_num,
        jnp.zeros_like,
    ]
    use = jax.jit(lambda page: weigh(TPU, page))
    with tilesim.emulate(TPU):
        for change in ends:
            use(jax.jit(change, donate_argnums=0)(allocated(dtype))).block_until_ready()
    for change in moves:
        with pytest.raises(tilesim.KernelError, match="never"), tilesim.emulate(TPU):
            use(jax.jit(change)(allocated(dtype))).block_until_ready()


@on_both
def test_ordinary_bits_are_no_fill(target):
    def program():
        begun(target), allocated()
        noise = np.random.default_rng(0).integers(0, 2**32, SHAPE, np.uint32)
        noise[1, 7] = np.asarray(allocated()).view(np.uint32)[-1, -1]
        words = [np.full(SHAPE, w, np.uint32) for w in (0xFFFFFFFF, 0x7FC00000, 0x7FFD7FFD)]
        use = jax.jit(lambda page: weigh(target, page))
        return [use(bits.view(np.float32)) for bits in (noise, *words)]

    assert not errors(target, program)


@on_both
def test_a_written_minus_one_stays_beside_unwritten_elements(target):
    def begin(page):
        page[0] = jnp.full(128, -1)

    def program():
        page = call(target, begin, dtype=jnp.int32)
        return page, weigh(target, page, 1, selects=True)

    (page, weighed), [warning] = findings(target, program)
    assert warning.severity == "warning" and (page[0] == -1).all() and weighed.sum() == -128


def test_an_unwritten_page_table_is_found_where_it_picks_a_block():
    def gather(steps):
        spec = pltpu.PrefetchScalarGridSpec(
            1,
            (steps,),
            [pl.BlockSpec((8, 128), lambda i, table: (jnp.clip(table[i], 0, 1), 0))],
            pl.BlockSpec((8, 128), lambda i, _: (i, 0)),
        )

        def body(_, page, out):
            out[...] = page[...]

        table = lax.empty((8,), jnp.int32).at[:2].set(1)
        out = jax.ShapeDtypeStruct((8 * steps, 128), jnp.float32)
        return pl.pallas_call(body, out, grid_spec=spec)(table, jnp.ones((16, 128)))

    assert not findings(TPU, lambda: gather(2))[1]
    assert "a block index" in errors(TPU, lambda: gather(3))[0].message


@on_both
def test_each_device_has_its_own_unwritten_part(target):
    mesh = jax.make_mesh((2,), ("x",), devices=jax.devices("cpu")[:2])

    def program():
        with jax.set_mesh(mesh):
            pages = lax.empty((8, 128), jnp.float32, out_sharding=P("x"))
            pages = jnp.where(jnp.arange(8)[:, None] < 6, 1, pages)
            each = jax.shard_map(lambda x: weigh(target, x), out_specs=P("x"), check_vma=False)
            return jax.jit(each)(pages)

    [error] = errors(target, program)
    assert "device 1" in error.where


def test_lines_beyond_the_last_fill_are_followed_without_a_place():
    with tilesim.emulate(TPU, checks="warn") as run:
        source = "def pages(): return [\n" + "lax.empty(SHAPE, 'float32'),\n" * 40 + "]"
        exec(compile(source, "many.py", "exec"), scope := {"lax": lax, "SHAPE": SHAPE})
        weigh(TPU, jax.jit(scope["pages"])()[-1]).block_until_ready()
    assert "was left unwritten before this launch" in str(run.findings[0])


@on_both
def test_a_capture_replays_with_the_same_finding(target, tmp_path):
    with pytest.raises(tilesim.KernelError) as caught, tilesim.emulate(target):
        weigh(target, allocated()).block_until_ready()
    launch = caught.value.launch
    assert [str(one) for one in launch.inspect().findings] == [str(caught.value.finding)]

    launch.save(path := tmp_path / "saved.tilesim")
    with zipfile.ZipFile(path) as archive:
        assert json.loads(archive.read("capture.json"))["version"] == 1
    command = "import sys, tilesim._native as n; sys.exit(n.main())"
    done = subprocess.run(
        [sys.executable, "-c", command, "run", path, "--json"], capture_output=True, check=False
    )
    [finding] = json.loads(done.stdout)["findings"]
    assert finding["notes"] == list(caught.value.finding.notes)


def test_empty_is_zeros_again_after_the_block():
    with tilesim.emulate(TPU):
        assert np.isnan(jnp.empty(3)).all() and not jnp.empty(3, jnp.int8).any()
    assert not jnp.empty(3).any()
