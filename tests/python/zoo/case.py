"""The record type of the zoo.

Each case is one function `run(bug)`. `run(True)` has a single planted bug and
`run(False)` is its fixed twin. Neither picks an interpret mode; both can be
called directly or under `jax.jit`, and both lower for `target`.

`# <- reported here` marks the line a good diagnostic names. For a race,
`# <- other access` marks the other end, which it should name too; the two may
come in either order.
"""

import dataclasses
import inspect
from collections.abc import Callable

import jax
import numpy as np

TARGETS = ("h100", "b200", "tpu-v5e")
KINDS = (
    "race",
    "missing-fence",
    "deadlock",
    "barrier-misuse",
    "uninitialized",
    "out-of-bounds",
    "resource-limit",
    "pipeline-misuse",
)


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    target: str
    kind: str
    run: Callable[[bool], jax.Array]
    expected: Callable[[], np.ndarray]  # What `run(False)` returns.
    tolerance: float = 0.0  # Absolute. Inputs from `ints` make results exact.
    also: tuple[str, ...] = ()  # Other kinds that describe the bug correctly.

    def __post_init__(self):
        assert self.target in TARGETS, self
        assert all(kind in KINDS for kind in (self.kind, *self.also)), self

    def line(self, marker: str = "reported here") -> int | None:
        """The number of the line of `run` that carries the marker, if any."""
        lines, first = inspect.getsourcelines(self.run)
        for number, text in enumerate(lines, first):
            if text.rstrip().endswith(f"# <- {marker}"):
                return number
        return None


def collector(cases: list[Case], target: str):
    """Returns a decorator `@case(kind, expected)` that appends to `cases`."""

    def case(kind, expected, tolerance=0.0, also=()):
        def register(run):
            cases.append(Case(run.__name__, target, kind, run, expected, tolerance, also))
            return run

        return register

    return case


def ints(seed, shape, dtype=np.float32) -> np.ndarray:
    """Seeded integers in [-3, 3], so that sums and products do not round."""
    return np.random.default_rng(seed).integers(-3, 4, shape).astype(dtype)


def dot(a, b) -> np.ndarray:
    return a.astype(np.float32) @ b.astype(np.float32)
