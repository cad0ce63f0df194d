"""What a finding tells its reader, and the options that decide which findings stand."""

import inspect
import json
import os
import runpy

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.experimental.pallas import tpu as pltpu
from small_kernels import TILE, like, line_of, plain_kernel

import tilesim

pytestmark = pytest.mark.every_jax
SEMANTICS = pytest.mark.parametrize("semantics", ["Lane", "Warpgroup"])


def finding_of(target, kernel, *arguments, **options):
    with pytest.raises(tilesim.KernelError) as raised, tilesim.emulate(target, **options):
        kernel(*arguments)
    return raised.value.finding


def lowered_by(semantics):
    return plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics[semantics])


def unfenced(x=TILE):
    def body(x_ref, out_ref, stage):
        stage[...] = x_ref[...] + 1  # writes the stage
        plgpu.copy_smem_to_gmem(stage, out_ref)  # copies the stage
        plgpu.wait_smem_to_gmem(0)

    return plgpu.kernel(body, out_type=like(x), scratch_types=[plgpu.SMEM(x.shape, x.dtype)])(x)


WRITE, COPY = (line_of(f"{verb} the stage", __file__) for verb in ("writes", "copies"))


def test_a_finding_is_data():
    finding = finding_of("h100", unfenced, seed=7)
    assert (finding.kind, finding.severity, finding.seed) == ("missing-fence", "error", 7)
    assert (finding.file, finding.line, finding.other.line) == (__file__, COPY, WRITE)
    assert (finding.buffer, finding.other.action) == ("stage", "writes")
    assert "plgpu.commit_smem()" in finding.help
    record = json.loads(finding.to_json())
    assert (record["other"]["line"], record["report"]) == (WRITE, str(finding))
    assert "`seed=7` replays" in str(finding)
    assert finding_of("h100", unfenced, seed=7) == finding


def test_a_report_without_its_source_gives_the_places(tmp_path):
    script = tmp_path / "gone.py"
    script.write_text(inspect.getsource(unfenced))
    kernel = runpy.run_path(str(script), globals())["unfenced"]
    assert "stage[...] = x_ref[...] + 1" in str(finding_of("h100", kernel))
    script.unlink()
    report = str(finding_of("h100", kernel))
    assert f"at {script}:3: warp" in report and f"at {script}:4: warp" in report


def test_warnings_merge_and_the_kernel_goes_on():
    with (
        pytest.warns(tilesim.KernelWarning, match="missing-fence"),
        tilesim.emulate("h100", checks="warn") as run,
    ):
        np.testing.assert_array_equal(unfenced(), TILE + 1)
        unfenced(TILE[:4])
    assert [finding.line for finding in run.findings] == [COPY]


@pytest.mark.parametrize(
    "options",
    [
        {"checks": "off"},
        {"ignore": [("missing-fence", f"test_reports.py:{WRITE}")]},
        {"ignore": [("race", "other.py:1"), ("missing-fence", f"{__file__}:{COPY}")]},
        {"ignore": [("missing-fence", f"./{os.path.relpath(__file__)}:{COPY}")]},
    ],
)
def test_a_finding_can_be_dropped(options):
    with tilesim.emulate("h100", **options) as run:
        np.testing.assert_array_equal(unfenced(), TILE + 1)
    assert run.findings == []


@pytest.mark.parametrize(
    "entry",
    [
        ("race", f"test_reports.py:{COPY}"),
        ("missing-fence", f"test_reports.py:{COPY + 1}"),
        ("missing-fence", f"reports.py:{COPY}"),
    ],
)
def test_ignore_must_match_kind_file_and_line(entry):
    assert finding_of("h100", unfenced, ignore=[entry]).kind == "missing-fence"


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"strict": "yes"}, TypeError, "strict must be True or False"),
        ({"ignore": "race"}, TypeError, "ignore must be a list"),
        ({"ignore": ("race", "a.py:1")}, TypeError, "list of pairs"),
        ({"ignore": [("race", "a.py")]}, ValueError, "a place such as"),
        ({"ignore": [("race", "a.py:0")]}, ValueError, "a place such as"),
        ({"ignore": [("rice", "a.py:1")]}, ValueError, "the kinds are race, missing-fence"),
    ],
)
def test_bad_options(options, error, text):
    with pytest.raises(error, match=text):
        tilesim.emulate("h100", **options)


def reloaded():
    def body(x_ref, out_ref, stage, landed):
        for _ in range(2):
            plgpu.copy_gmem_to_smem(x_ref, stage, landed)
            plgpu.barrier_wait(landed)
            out_ref[...] = stage[...]

    scratch = [plgpu.SMEM(TILE.shape, TILE.dtype), plgpu.Barrier()]
    return plgpu.kernel(body, out_type=like(TILE), scratch_types=scratch)(TILE)


def test_strict_wants_a_fence_between_a_read_and_a_copy():
    with tilesim.emulate("h100"):
        np.testing.assert_array_equal(reloaded(), TILE)
    assert finding_of("h100", reloaded, strict=True).kind == "missing-fence"


@SEMANTICS
@pytest.mark.parametrize("tiled", [False, True])
def test_an_element_of_shared_memory_has_its_logical_index(semantics, tiled):
    x = np.ones((2, 64, 128), np.float16)
    part = (1, slice(40, 48), slice(64, 128)) if tiled else (1, slice(43, 44), slice(0, 128))

    def body(x_ref, out_ref, padding, tiles, landed):
        plgpu.copy_gmem_to_smem(x_ref, tiles, landed)
        plgpu.copy_smem_to_gmem(tiles.at[part], out_ref)
        plgpu.barrier_wait(landed)

    transforms = (plgpu.TilingTransform((8, 64)), plgpu.SwizzleTransform(128)) if tiled else ()
    tiles = plgpu.SMEM(x.shape, x.dtype, transforms=transforms)
    kernel = plgpu.kernel(
        body,
        out_type=like(x[part]),
        scratch_types=[plgpu.SMEM((3,), x.dtype), tiles, plgpu.Barrier()],
        compiler_params=lowered_by(semantics),
    )
    finding = finding_of("h100", kernel, x)
    assert finding.buffer == "tiles"
    assert finding.index == (1, part[1].start, part[2].start)


@SEMANTICS
def test_tensor_memory_has_names(semantics):
    def body(out_ref, before, acc):
        zeros = plgpu.layout_cast(jnp.zeros((128, 32), jnp.float32), plgpu.Layout.TCGEN05)
        plgpu.async_store_tmem(acc.at[:, 32:], zeros)
        out_ref[...] = plgpu.async_load_tmem(acc.at[:, 32:])

    kernel = plgpu.kernel(
        body,
        out_type=jax.ShapeDtypeStruct((128, 32), jnp.float32),
        scratch_types=[plgpu.TMEM((128, 64), jnp.float32)] * 2,
        compiler_params=lowered_by(semantics),
    )
    finding = finding_of("b200", kernel)
    assert finding.buffer == "acc"
    assert finding.index[1] == 32


@SEMANTICS
def test_barriers_have_names(semantics):
    def body(out_ref, *, empty, full):
        plgpu.barrier_wait(full.at[1])

    scratch = dict.fromkeys(["full", "empty"], plgpu.Barrier(num_barriers=2))
    kernel = plgpu.kernel(
        body, out_type=like(TILE), scratch_types=scratch, compiler_params=lowered_by(semantics)
    )
    assert "mbarrier 1 of `full`" in str(finding_of("h100", kernel))


@pytest.mark.parametrize(
    ("row", "name", "role"), [(8, "x_ref", "input 1"), (4, "out_ref", "output 0")]
)
@pytest.mark.parametrize("with_refs", [False, True])
def test_global_memory_has_names(row, name, role, with_refs):
    @jax.jit
    def launch(rows, x):
        closed_over = jax.new_ref(x) if with_refs else None

        def body(rows_ref, x_ref, out_ref, unused):
            if with_refs:
                closed_over[0] = x_ref[0]
            out_ref[rows_ref[0]] = x_ref[rows_ref[0]]

        kernel = plgpu.kernel(body, out_type=like(x[:4]), scratch_types=[plgpu.Barrier()])
        return kernel(rows, jax.new_ref(x) if with_refs else x)

    finding = finding_of("h100", launch, np.array([row], np.int32), TILE)
    assert (finding.buffer, finding.index[0]) == (role if with_refs else name, row)


def test_memory_with_two_names_is_described():
    def body(row_ref, x_ref, out_ref):
        def fill(first):
            first[...] = x_ref[...]

        def pick(second):
            second[row_ref[0]] = x_ref[0]

        for scope in (fill, pick):
            pl.run_scoped(scope, plgpu.SMEM(TILE.shape, TILE.dtype))

    kernel = plgpu.kernel(body, out_type=like(TILE))
    finding = finding_of("h100", kernel, np.array([8], np.int32), TILE)
    assert finding.buffer == "the f32[8, 128] at byte 0 of shared memory"


def test_a_pipelines_buffers_go_by_their_arrays():
    def body(row_ref, x_gmem, y_gmem, out_gmem):
        def step(_, x_smem, y_smem, out_smem):
            out_smem[0] = x_smem[0] + y_smem[row_ref[0]]

        spec = plgpu.BlockSpec((4, 128), lambda i: (i, 0))
        pipeline = plgpu.emit_pipeline(step, grid=(2,), in_specs=[spec] * 2, out_specs=[spec])
        pipeline(x_gmem, y_gmem, out_gmem)

    kernel = plgpu.kernel(body, out_type=like(TILE))
    finding = finding_of("h100", kernel, np.array([8], np.int32), TILE, TILE)
    assert finding.buffer == "the staging buffer of `y_gmem`"


def test_a_read_that_overtakes_a_copy_is_told_to_wait():
    def body(x_ref, out_ref, stage, landed):
        plgpu.copy_gmem_to_smem(x_ref, stage, landed)
        out_ref[...] = stage[...]  # reads too soon
        plgpu.barrier_wait(landed)

    scratch = [plgpu.SMEM(TILE.shape, TILE.dtype), plgpu.Barrier()]
    kernel = plgpu.kernel(body, out_type=like(TILE), scratch_types=scratch)
    for seed in range(4):
        finding = finding_of("h100", kernel, TILE, seed=seed)
        assert finding.line == line_of("reads too soon", __file__)
        assert "`plgpu.barrier_wait` on the copy's barrier" in finding.help


def test_scoped_tpu_buffers_have_names():
    def body(row_ref, out_ref):
        def scope(spare, table):
            table[pl.ds(row_ref[0], 1)] = jnp.zeros((1, 128))
            out_ref[...] = table[...]

        pl.run_scoped(scope, *[pltpu.VMEM(TILE.shape, TILE.dtype)] * 2)

    in_specs = [pl.BlockSpec(memory_space=pltpu.SMEM)]
    kernel = pl.pallas_call(body, out_shape=like(TILE), in_specs=in_specs)
    finding = finding_of("tpu-v5e", kernel, np.array([8], np.int32))
    assert (finding.buffer, finding.index) == ("table", (8, 0))


def tensor_map_over(columns):
    """JAX checks the strides of its own copies, so this asks for the bare map."""

    def body(ctx, x_ref, out_ref, _):
        ctx._get_tma_desc(x_ref, (), None, (8, 64), None, None)  # builds the map
        mgpu.FragmentedArray.load_strided(x_ref).store_untiled(out_ref)

    x = np.zeros((64, columns), np.float32)
    return plain_kernel(body, like(x), like(x))(x)


def test_a_tma_stride_off_16_bytes():
    finding = finding_of("h100", tensor_map_over, 66)
    place = line_of("builds the map", __file__)
    assert (finding.kind, finding.file, finding.line) == ("illegal-instruction", __file__, place)
    assert "multiples of 16 bytes" in finding.message and "is 264" in finding.message
    with tilesim.emulate("h100") as run:
        tensor_map_over(68)
    assert (len(run.launches), run.findings) == (1, [])
