"""Whose compiler made a module: named by its launch, or told from its marks."""

import json
import zipfile

import numpy as np
import pytest
from ptx_snippets import module

import tilesim

SHAPE = {"grid": 1, "block": 1}


def test_a_launch_names_its_producer_and_a_capture_keeps_it(tmp_path):
    loaded, args = tilesim.load_ptx(module(""), "h100", producer="gluon"), [np.zeros(3, np.uint64)]
    assert loaded.launch("k", args=args, producer="cuda", **SHAPE).launches[0].producer == "cuda"
    loaded.launch("k", args=args, **SHAPE).launches[0].save(tmp_path / "k.tilesim")
    with zipfile.ZipFile(tmp_path / "k.tilesim") as archive:
        assert json.loads(archive.read("capture.json"))["launch"]["producer"] == "gluon"


def test_an_unknown_producer_is_refused():
    with pytest.raises(ValueError, match="one of mosaic, triton, gluon, cuda, not 'nvcc'"):
        tilesim.run_ptx(module(""), "h100", entry="k", producer="nvcc", **SHAPE)
