"""The adapter for Triton: a driver that compiles as ever, and launches on tilesim."""

import contextlib
import os
from collections.abc import Iterator


@contextlib.contextmanager
def without_interpreter() -> Iterator[None]:
    """Goes around Triton's import, when its library would be defined for the interpreter."""
    interprets = os.environ.pop("TRITON_INTERPRET", None)
    try:
        yield
    finally:
        if interprets is not None:
            os.environ["TRITON_INTERPRET"] = interprets
