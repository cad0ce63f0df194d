"""The tutorial's kernels, for other tests."""

import pathlib
import sys

import pytest

import tilesim

sys.path.insert(0, str(pathlib.Path(__file__).parents[2] / "examples" / "tutorial"))
import racing_matmul
import wrong_sums


def race():
    with pytest.raises(tilesim.KernelError) as raised, tilesim.emulate("b200"):
        racing_matmul.kernel(racing_matmul.A, racing_matmul.B)
    return raised.value


def sums(**options):
    with tilesim.emulate("tpu-v5e", **options) as run:
        wrong_sums.kernel(wrong_sums.X)
    return run
