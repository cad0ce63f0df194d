"""Findings in Triton's and Gluon's kernels speak their authors' language."""

import pytest

import tilesim

torch = pytest.importorskip("torch")
triton = pytest.importorskip("triton")
tl = triton.language
gluon = pytest.importorskip("triton.experimental.gluon")
gl = pytest.importorskip("triton.experimental.gluon.language")


@triton.jit
def in_triton(out, at):
    tl.store(out + at, 1.0)


@gluon.jit
def in_gluon(out, at):
    gl.store(out + at, 1.0)


def test_a_launch_tells_gluon_from_triton():
    with tilesim.emulate("h100") as run:
        in_triton[(1,)](torch.zeros(4), 2)
        in_gluon[(1,)](torch.zeros(4), 2)
    assert [launch.producer for launch in run.launches] == ["triton", "gluon"]
