"""Builds each CUDA program of this folder once, with `tilesim nvcc`."""

import fcntl
import os
import pathlib

import pytest
from cuda_commands import FOLDER, tilesim


@pytest.fixture(scope="session")
def built(tmp_path_factory):
    folder = tmp_path_factory.getbasetemp()
    folder = folder.parent if "PYTEST_XDIST_WORKER" in os.environ else folder

    def build(source, target="h100", *flags):
        program = folder / f"{pathlib.Path(source).stem}-{target}"
        with open(f"{program}.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not program.exists():
                done = tilesim("nvcc", "--target", target, FOLDER / source, *flags, "-o", program)
                assert done.returncode == 0, done.stderr
        return program

    return build
