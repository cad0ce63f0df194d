"""Each page of docs/findings shows a real report. UPDATE_DOCS=1 writes them anew."""

import os
import pathlib
import re
import sys

import numpy as np
import pytest
from faulty_kernels import ROW, divided, window
from small_kernels import TILE
from unproved_kernels import TERMS, summed_rows

import tilesim

sys.path.insert(0, str(pathlib.Path(__file__).parents[1] / "zoo"))
import blackwell
import hopper
import tpu

ROOT = pathlib.Path(__file__).parents[3]
REPORT = re.compile(r"(?<=```text\n).*?(?=```)", re.DOTALL)
ZOO = {case.name: case for case in hopper.CASES + blackwell.CASES + tpu.CASES}


def planted(name):
    return ZOO[name].target, ZOO[name].run, True


EXAMPLES = {
    "race": planted("tma_load_not_awaited"),
    "missing-fence": planted("tma_store_without_commit"),
    "deadlock": planted("too_few_arrivals"),
    "barrier-misuse": planted("barrier_phase_overrun"),
    "uninitialized": planted("accumulator_not_zeroed"),
    "out-of-bounds": planted("dynamic_index_out_of_bounds"),
    "resource-limit": planted("vmem_exceeded"),
    "pipeline-misuse": planted("output_block_revisited"),
    "illegal-instruction": ("h100", window, 3),
    "assertion": ("tpu-v5e", divided, 0),
    "nondeterministic": ("h100", summed_rows, TERMS),
    "unproved": ("h100", summed_rows, TERMS),
}
OPTIONS = {"nondeterministic": {"schedules": 16}, "unproved": {"require": "deterministic"}}


@pytest.mark.parametrize("kind", EXAMPLES)
def test_page_shows_the_report(kind):
    target, kernel, argument = EXAMPLES[kind]
    with (
        pytest.raises(tilesim.KernelError) as raised,
        tilesim.emulate(target, **OPTIONS.get(kind, {})),
    ):
        kernel(argument)
    assert raised.value.kind == kind
    report = str(raised.value).replace(f"{ROOT}{os.sep}", "") + "\n"
    page = ROOT / "docs" / "findings" / f"{kind}.md"
    if os.environ.get("UPDATE_DOCS"):
        page.write_text(REPORT.sub(lambda _: report, page.read_text(), count=1))
    assert REPORT.search(page.read_text())[0] == report, "UPDATE_DOCS=1 rewrites the page"


def test_corrected_twins():
    with tilesim.emulate("h100"):
        np.testing.assert_array_equal(window(4), ROW[4:132])
    with tilesim.emulate("tpu-v5e"):
        np.testing.assert_array_equal(divided(2), TILE / 2)
