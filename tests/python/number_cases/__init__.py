"""Small kernels whose bits depend on the device compiler, and digests of their results.

A suite is a function and its named cases. The function takes a list of cases, and gives a row for
each.

The digests do not come from a chip. JAX 0.11.2 and CUDA 13.0 compiled each case for sm_90a, and the
machine code was evaluated in NumPy with the measured model of the special function unit. On a GPU,
`python -m number_cases` in tests/python records them in earnest.
"""

import pathlib
import zlib

import numpy as np

from . import formulas, operations

DIGESTS = pathlib.Path(__file__).parent / "digests.json"
SUITES = operations.SUITES | formulas.SUITES


def digests(suite, names):
    run, cases = SUITES[suite]
    rows = np.asarray(run([cases[name] for name in names]))
    return {name: f"{zlib.crc32(row.tobytes()):08x}" for name, row in zip(names, rows, strict=True)}
