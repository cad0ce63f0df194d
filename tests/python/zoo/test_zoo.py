"""Kernels with one planted bug each, and their corrected twins. `case.py` has the format."""

import blackwell
import hopper
import numpy as np
import pytest
import tpu

import tilesim

SEEDS = (0, 1, 2, 3)
every_case = pytest.mark.parametrize(
    "case", hopper.CASES + blackwell.CASES + tpu.CASES, ids=lambda case: case.name
)


@every_case
def test_the_bug_is_reported_at_its_lines(case):
    marked = {case.line(), case.line("other access")} - {None}
    for seed in SEEDS:
        with pytest.raises(tilesim.KernelError) as raised, tilesim.emulate(case.target, seed=seed):
            np.asarray(case.run(True))
        finding = raised.value.finding
        assert finding.kind in (case.kind, *case.also)
        if len(marked) == 1:
            assert {finding.line} == marked
        else:
            assert {finding.line, finding.other.line} == marked


@every_case
def test_the_twin_is_right_and_silent(case):
    for seed in SEEDS:
        with tilesim.emulate(case.target, seed=seed) as run:
            result = np.asarray(case.run(False))
        assert run.findings == []
        np.testing.assert_allclose(result, case.expected(), rtol=0, atol=case.tolerance)
