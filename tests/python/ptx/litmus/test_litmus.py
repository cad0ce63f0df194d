"""Runs the kernels of every topic in this folder."""

import importlib
import os
import pathlib
import subprocess

import numpy as np
import pytest

import tilesim
from litmus.case import ARCHITECTURES, CASES, WORDS

COUNT = int(os.environ.get("LITMUS_SEEDS", 4))
EXPLORING = 9_000_000_000
SEEDS = [*range(COUNT), *range(EXPLORING, EXPLORING + COUNT)]

pytestmark = pytest.mark.filterwarnings("ignore::tilesim.KernelWarning")


def load():
    for path in sorted(pathlib.Path(__file__).parent.glob("*.py")):
        if path.stem not in ("__init__", "case", "test_litmus"):
            start = len(CASES)
            importlib.import_module(f"litmus.{path.stem}")
            yield from (pytest.param(it, id=f"{path.stem}-{it.name}") for it in CASES[start:])


ALL = list(load())
PAIRS = [param for param in ALL if param.values[0].kinds]


def launches(case, faulty):
    """For each variant and seed: which it is, the findings, `out`, and the verdict."""
    for n in case.each:
        for seed in SEEDS:
            src = np.arange(1, WORDS + 1, dtype=np.uint32)
            data, flag, out = (np.zeros(WORDS, np.uint32) for _ in range(3))
            args = [src, data, flag, out, tilesim.TensorMap(out.reshape(-1, 32), box=(2, 32))]
            sizes = {"grid": case.grid, "block": case.block, "cluster": case.cluster}
            options = {"entry": "litmus", "args": args, "seed": seed, "strict": case.disputed}
            try:
                run = tilesim.run_ptx(case.ptx(faulty, n), case.target, **sizes, **options)
                findings, verdict = run.findings, run.launches[0].verdict
            except tilesim.KernelError as error:
                findings, verdict = [error.finding], None
            said = "\n".join(map(str, findings)) or "no finding"
            yield f"section {case.section}, N={n}, seed {seed}: {said}", findings, out, verdict


@pytest.mark.parametrize("case", PAIRS)
def test_the_faulty_kernel_is_reported(case):
    for which, findings, _, _ in launches(case, faulty=True):
        assert any(it.severity == "error" and it.kind in case.kinds for it in findings), which


@pytest.mark.parametrize("case", ALL)
def test_the_correct_kernel_is_clean(case):
    for which, findings, out, verdict in launches(case, faulty=False):
        assert not findings, which
        assert case.expects(out), f"{which}, but the output starts with {out[:8]}"
        assert case.deterministic in (None, verdict.deterministic), f"{which}, but it is {verdict}"


@pytest.mark.parametrize("case", ALL)
def test_ptxas_assembles_the_kernels(case, tmp_path):
    ptxas, source = pytest.importorskip("triton").knobs.nvidia.ptxas.path, tmp_path / "litmus.ptx"
    for text in {case.ptx(faulty, case.each[-1]) for faulty in (False, True)}:
        source.write_text(text)
        command = [ptxas, f"-arch={ARCHITECTURES[case.target]}", "-O0", source, "-o", "litmus.o"]
        done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
        assert done.returncode == 0, done.stderr
