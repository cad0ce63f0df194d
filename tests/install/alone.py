"""Uses the package with none of its extras."""

import inspect
import pathlib

import numpy as np

import tilesim

KERNELS = pathlib.Path(__file__).parents[2] / "conformance/golden/h100-ptx"

assert dict(inspect.getmembers(tilesim)).keys() >= set(tilesim.__all__)
assert tilesim.check({"op": "splat_store", "target": "h100", "shape": [128], "dtype": "f32"})["ok"]

starts, steps = np.array([1, 2, 3, 27], np.int32), np.zeros(4, np.int32)
module, arguments = KERNELS / "collatz.ptx", [starts, steps, 4]
tilesim.run_ptx(module, "h100", entry="collatz", grid=1, block=32, args=arguments)
assert steps.tolist() == [0, 1, 7, 111], steps
