"""Records golden data on an H100: python conformance/recorder/record.py FOLDER [REGEX]

It needs NumPy, ml-dtypes, the CUDA driver, and `nvcc` and `ptxas` on the path. Some kernels hang or
fault on purpose, each in a process of its own.
"""

import argparse
import pathlib
import re

import copies
import exits
import launches
import matrices
import mbarriers
import scalars
import snippets

FAMILIES = {
    "h100/scalar_f64": scalars.doubles,
    "h100/scalar_f64_directed": scalars.directed,
    "h100/scalar_packed": scalars.packed,
    "h100/scalar_video": scalars.video,
    "h100/ptx_sweep_f64": scalars.sweeps,
    "h100/ptx_reduce": copies.reductions,
    "h100/ptx_collective_exit": exits.collectives,
    "h100/ptx_mbarrier_end": mbarriers.lifetimes,
    "h100/ptx_barrier_exit": exits.barriers,
    "h100/ptx_wmma": matrices.wmma,
    "h100/ptx_mma": matrices.mma,
    "h100/ptx_mma_sp": matrices.mma_sparse,
    "h100-unsupported/ptx_wgmma_sp": matrices.wgmma_sparse,
    "h100/ptx_tma_interleaved": copies.interleaved,
    "h100/ptx_tma_im2col_store": copies.im2col_stores,
}
LAUNCHES = {"h100/litmus": launches.litmus, "h100-ptx/double_functions": launches.double_functions}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=pathlib.Path, help="for the records")
    parser.add_argument("regex", nargs="?", default="", help="is searched for in each file's name")
    options = parser.parse_args()
    for name in [*FAMILIES, *LAUNCHES]:
        if re.search(options.regex, name):
            print(name, flush=True)
            path = options.folder / name
            path.parent.mkdir(parents=True, exist_ok=True)
            if name in FAMILIES:
                snippets.record(list(FAMILIES[name]()), path)
            else:
                LAUNCHES[name](path)


if __name__ == "__main__":
    main()
