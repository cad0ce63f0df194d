"""Holds the tables of docs/reference/targets.md to what each target does."""

import functools
import json
import pathlib
import re
import subprocess

import jax.numpy as jnp
import numpy as np
import pytest
import small_kernels
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from small_kernels import TILE
from target_probes import ARCHITECTURES, PROBES, Probe

import tilesim

triton = pytest.importorskip("triton")
import triton_kernels  # noqa: E402
from triton.experimental import gluon  # noqa: E402
from triton.experimental.gluon import language as gl  # noqa: E402

ROOT = pathlib.Path(__file__).parents[3]
PAGE = (ROOT / "docs/reference/targets.md").read_text()
TPUS = re.findall(r"`(tpu-\w+)`", PAGE.partition("\n## ")[0])
LACKED = "—"


def table(heading):
    """The last one of a section: for each row's plain name, its cells by their column."""
    section = PAGE.partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    lines = re.findall(r"(?:^\|.*\n)+", section, re.MULTILINE)[-1].splitlines()
    (_, *columns), _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
    return {
        re.sub(r"\[(.*)\]\(.*\)", r"\1", name): {
            column.strip("`"): cell for column, cell in zip(columns, cells, strict=True)
        }
        for name, *cells in rows
        if any(cells)
    }


RUNS, LIMITS = table("What runs where"), table("Limits")


def test_the_page_has_every_target_and_every_row_is_tried():
    with pytest.raises(ValueError, match="the targets are") as caught:
        tilesim.load_ptx("", "no such chip")
    assert sorted(str(caught.value).split(" are ")[1].split(", ")) == sorted(
        [*ARCHITECTURES, *TPUS]
    )
    assert dict(re.findall(r"^\| `(\w+)` \|.*\| `(sm_\w+)` \|$", PAGE, re.M)) == ARCHITECTURES
    assert sorted(RUNS) == sorted([*PROBES, *KERNELS, *TPU_KERNELS, *map(row_of, CONFIGS)])


def outcome(probe, target):
    try:
        launch, result = probe.run(target)
    except tilesim.Unsupported:
        return "unsupported"
    except tilesim.KernelError as error:
        if error.kind != "illegal-instruction":
            raise
        return LACKED
    assert probe.expected in (None, result)
    return "stand-in" if launch.verdict.stand_ins else "runs"


def claim(cell):
    return "runs" if cell in ("measured", "published", "read") else cell


@pytest.mark.parametrize("row", PROBES)
def test_instructions(row):
    probe, cells = PROBES[row], RUNS[row]
    found = {target: outcome(probe, target) for target in ARCHITECTURES}
    assert found | {"TPUs": LACKED} == {target: claim(cell) for target, cell in cells.items()}
    measured = [target for target, cell in cells.items() if cell == "measured"]
    assert measured == (["h100"] if probe.record else [])
    assert (ROOT / "conformance/golden" / probe.record).exists()


@pytest.mark.parametrize("target", ARCHITECTURES)
def test_ptxas_refuses_what_the_chip_lacks(target, tmp_path):
    def assembles(probe):
        (path := tmp_path / "probe.ptx").write_text(probe.module(ARCHITECTURES[target]))
        options = "-O0", "-arch", ARCHITECTURES[target], "-o", tmp_path / "probe.cubin"
        command = [triton.knobs.nvidia.ptxas_blackwell.path, *options, path]
        return subprocess.run(command, capture_output=True).returncode == 0

    rows = [row for row, probe in PROBES.items() if probe.is_told_by_ptxas]
    refused = [row for row in rows if not assembles(PROBES[row])]
    assert refused == [row for row in rows if RUNS[row][target] == LACKED]


@gluon.jit
def gluon_double(x, out, BLOCK: gl.constexpr):
    index = gl.arange(0, BLOCK, gl.BlockedLayout([1], [32], [4], [0]))
    gl.store(out + index, 2 * gl.load(x + index))


def with_triton(kernel, x):
    x, out = triton_kernels.Tensor(x), triton_kernels.Tensor(np.zeros_like(x))
    kernel[(1,)](x, out, x.array.size)
    return out.array


def with_ptx(x):
    body = "mad.wide.u32 d0, t, 4, x; ld.f32 r1, [d0]; add.f32 r0, r1, r1; st.f32 [d0], r0"
    text, x = Probe(body, None).module("sm_80"), x.copy()
    args = [x, np.zeros(1), 0.0]
    tilesim.run_ptx(text, tilesim.current_target(), entry="k", grid=1, block=x.size, args=args)
    return x


def with_pallas_triton(x):
    def double(x_ref, out_ref):
        out_ref[...] = x_ref[...] * 2

    params = pytest.importorskip("jax.experimental.pallas.triton").CompilerParams()
    return pl.pallas_call(double, out_shape=small_kernels.like(x), compiler_params=params)(x)


def with_pallas_tpu(x):
    return small_kernels.tpu_double(x, compiler_params=pltpu.CompilerParams())


KERNELS = {
    "`run_ptx`, `load_ptx` and launch files": with_ptx,
    "Triton": functools.partial(with_triton, triton_kernels.double),
    "Gluon": functools.partial(with_triton, gluon_double),
    "Pallas Mosaic GPU": small_kernels.gpu_double,
    "Pallas's Triton backend": with_pallas_triton,
    "Pallas TPU": with_pallas_tpu,
}


def targets_with_cells(row):
    cells = RUNS[row]
    return [(target, cells.get(target, cells["TPUs"])) for target in (*ARCHITECTURES, *TPUS)]


@pytest.mark.parametrize("target", [*ARCHITECTURES, *TPUS])
def test_ways_in(target):
    def works(double):
        try:
            result = np.asarray(double(TILE))
        except (ValueError, RuntimeError, tilesim.Unsupported):
            return LACKED
        np.testing.assert_array_equal(result, 2 * TILE)
        return "runs"

    with tilesim.emulate(target):
        found = {row: works(double) for row, double in KERNELS.items()}
    assert found == {row: dict(targets_with_cells(row))[target] for row in KERNELS}


TPU_KERNELS = {
    "TPU arithmetic, matmuls, references and DMAs": lambda x: x @ jnp.eye(128),
    "TPU functions and random bits": lambda x: jnp.sqrt(x * x),
}


@pytest.mark.parametrize("row", TPU_KERNELS)
def test_tpu_operations(row):
    def kernel(x_ref, out_ref):
        out_ref[...] = TPU_KERNELS[row](x_ref[...])

    assert [RUNS[row][target] for target in ARCHITECTURES] == [LACKED] * len(ARCHITECTURES)
    for target in TPUS:
        with tilesim.emulate(target) as run:
            result = pl.pallas_call(kernel, small_kernels.like(TILE))(TILE % 16)
        np.testing.assert_array_equal(result, TILE % 16)
        assert RUNS[row]["TPUs"] == ("stand-in" if run.launches[0].verdict.stand_ins else "read")


_MMA = {"m": 128, "n": 64, "k": 64, "lhs_dtype": "f16", "rhs_dtype": "f16"}
_BLOCKS = {"array_shape": [16, 128], "block_shape": [8, 128], "dtype": "f32"}
CONFIGS = {
    "splat_store": {"shape": [128], "dtype": "f32"},
    "async_copy": {"gmem_shape": [8, 32], "slice_shape": [8, 32], "dtype": "f32"},
    "tensor_copy": {"element_type": 7, "shape": [64, 64], "box": [8, 32]},
    "wgmma": _MMA,
    "tcgen05_mma": _MMA,
    "tmem_ref": {"shape": [128, 32], "dtype": "f32"},
    "block_spec": _BLOCKS,
    "tpu_pipeline": {"inputs": [_BLOCKS], "outputs": [_BLOCKS]},
}


def row_of(op):
    return f"`{op}` configs"


@pytest.mark.parametrize("op", CONFIGS)
def test_configs(op):
    for target, cell in targets_with_cells(row_of(op)):
        verdict = tilesim.check({"op": op, "target": target, **CONFIGS[op]})
        assert cell == ("runs" if verdict["ok"] else LACKED), (target, verdict)


@pytest.mark.parametrize("target", ARCHITECTURES)
def test_limits(target):
    most = {row: int(cells[target]) for row, cells in LIMITS.items()}
    head = f".version 9.0\n.target {ARCHITECTURES[target]}\n.address_size 64"
    module = tilesim.load_ptx(f"{head}\n.entry k() {{ ret; }}", target)

    def is_the_limit(count, launch):
        module.launch("k", **{"grid": 1, "block": 1} | launch(count))
        with pytest.raises(tilesim.KernelError, match="resource-limit"):
            module.launch("k", **{"grid": 1, "block": 1} | launch(count + 1))

    def resident(each, **shape):
        is_the_limit(each * chips, lambda count: {"grid": count, "cooperative": True, **shape})

    is_the_limit(most.pop("Threads in a block"), lambda count: {"block": count})
    shared = most.pop("KiB of shared memory in a block") << 10
    is_the_limit(shared, lambda count: {"shared_bytes": count})
    is_the_limit(most.pop("Blocks in a cluster"), lambda count: {"grid": count, "cluster": count})
    chips = most.pop("Multiprocessors")
    resident(most.pop("Blocks on a multiprocessor"))
    resident(most.pop("Threads on a multiprocessor") // 512, block=512)
    half = (most.pop("KiB of shared memory on a multiprocessor") << 9) - 1024
    resident(2, shared_bytes=half)
    resident(1, shared_bytes=half + 1)
    row = json.loads(tilesim._native.describe_target(target))["device"]
    assert most == {"GiB of global memory": row["memory_bytes"] >> 30}


@pytest.mark.parametrize(
    ("architecture", "targets"),
    [("sm_80", list(ARCHITECTURES)), ("sm_100f", ["b200", "b300"]), ("sm_100a", ["b200"])],
)
def test_later_chips(architecture, targets):
    def loads(target):
        try:
            return bool(tilesim.load_ptx(Probe("mov.b32 r0, 0", 0).module(architecture), target))
        except tilesim.KernelError:
            return False

    assert list(filter(loads, ARCHITECTURES)) == targets


@pytest.mark.parametrize(("suffix", "most"), [("", 48), ("f", 48), ("a", 99)])
def test_static_shared_memory(suffix, most):
    def launch(size):
        body = "@first st.shared.b32 [large], t; mov.b32 r0, 0"
        text = Probe(body, 0, top=f".shared .b32 large[{size // 4}];").module(f"sm_120{suffix}")
        tilesim.run_ptx(text, "rtx5090", entry="k", grid=1, block=1, args=[None, np.zeros(1), 0.0])

    launch((most - 6) << 10)
    with pytest.raises(tilesim.KernelError, match="shared memory"):
        launch(most << 10)
