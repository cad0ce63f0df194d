"""Whole kernels: the litmus tests, and CUDA's functions of a `double`."""

import functools
import importlib
import json
import pathlib
import subprocess
import sys
from typing import Any

import numpy as np
from driver import Stopped, TensorMap, launch
from jobs import assemble, isolated
from values import corners, floats, generator, noise

TESTS = pathlib.Path(__file__).parents[2] / "tests/python/ptx"
RUNS, KEPT = 50, 4
FUNCTIONS = (
    "log(x)",
    "log2(x)",
    "log1p(x)",
    "pow(x, 1.7)",
    "tanh(x)",
    "rsqrt(x)",
    "cbrt(x)",
    "atan(x)",
)


def outputs(case: Any, cubins: list[bytes], words: int) -> list[np.ndarray]:
    """For each variant, the different values that `out` ends with."""
    buffers = [np.arange(1, words + 1, dtype=np.uint32), *np.zeros((3, words), np.uint32)]
    rest = [TensorMap(3, 2, [32, words // 32], [128], [1, 1], [32, 2])]
    sizes = {"grid": case.grid, "block": case.block, "cluster": case.cluster}
    runs = lambda it: [launch(it, "litmus", buffers, rest, **sizes)[3] for _ in range(RUNS)]
    distinct = lambda outs: np.stack(list({out.tobytes(): out for out in outs}.values()))
    return [distinct(runs(cubin)) for cubin in cubins]


def record_litmus(cases: dict[str, Any], words: int, path: pathlib.Path) -> None:
    cases = {name: case for name, case in cases.items() if case.target == "h100"}
    cubins = iter(assemble([case.ptx(False, n) for case in cases.values() for n in case.each]))
    jobs = [
        functools.partial(outputs, case, [next(cubins) for _ in case.each], words)
        for case in cases.values()
    ]
    arrays = {}
    for (name, case), result in zip(cases.items(), isolated(jobs), strict=True):
        if isinstance(result, Stopped):
            print(f"{name}: {result}")
            continue
        # Outputs that the case does not allow come first, so that they are kept.
        seen = sorted(np.unique(np.concatenate(result), axis=0), key=case.expects)
        arrays[name] = np.stack(seen[:KEPT])
        if not case.expects(seen[0]):
            print(f"{name}: the output starts with {seen[0][:8]}")
    print(f"{len(arrays)} of {len(cases)} litmus kernels ended")
    np.savez_compressed(path.with_suffix(".npz"), **arrays)


def litmus(path: pathlib.Path) -> None:
    sys.path.append(str(TESTS))
    shared, cases = importlib.import_module("litmus.case"), {}
    for file in sorted(TESTS.glob("litmus/*.py")):
        if file.stem not in ("__init__", "case", "test_litmus"):
            start = len(shared.CASES)
            importlib.import_module(f"litmus.{file.stem}")
            cases |= {f"{file.stem}-{case.name}": case for case in shared.CASES[start:]}
    record_litmus(cases, shared.WORDS, path)


def double_functions(path: pathlib.Path) -> None:
    body = "".join(f"out[{512 * i} + threadIdx.x] = {it};" for i, it in enumerate(FUNCTIONS))
    source = f"""extern "C" __global__ void functions(const double* in, double* out) {{
        double x = in[threadIdx.x]; {body} }}"""
    command = ["nvcc", "-x", "cu", "-ptx", "-arch=sm_90a", "-", "-o", path.with_suffix(".ptx")]
    subprocess.run(command, input=source, text=True, check=True)
    rng = generator("functions")
    x = np.concatenate([corners("f64"), noise(rng, "f64", 108), floats(rng, "f64", 384, "spread")])
    x[256:] &= np.uint64(2**63 - 1)
    arrays = {"x": x, "out": np.zeros((len(FUNCTIONS), 512), np.uint64)}
    (cubin,) = assemble([path.with_suffix(".ptx").read_text()])
    (after,) = isolated([lambda: launch(cubin, "functions", [*arrays.values()], grid=1, block=512)])
    params = [{"buffer": k, "dtype": "float64", "shape": v.shape} for k, v in arrays.items()]
    call = {"entry": "functions", "grid": [1], "block": [512], "params": params}
    path.with_suffix(".json").write_text(json.dumps(call) + "\n")
    np.savez_compressed(path.with_suffix(".npz"), **arrays, out_after=after[1])
