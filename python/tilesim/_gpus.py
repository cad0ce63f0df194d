"""The GPUs of one `emulate` block, as CUDA numbers them."""

import threading
import weakref
from collections.abc import Callable
from typing import Any

MOST = 8
"""As many as a server has."""


class _Current(threading.local):
    index = 0


class Gpus:
    """All are the same chip, and each reaches the memory of the others."""

    def __init__(self, count: int | None) -> None:
        self.asked = count
        """The option `devices`, which JAX obeys too."""
        self.count = count or 1
        self.recording: list[Callable[[], object]] | None = None
        """While a CUDA graph is captured, work is added to this and not run."""
        self.storages = weakref.WeakValueDictionary[int, Any]()
        """All that have been put on a GPU, by their `id`. A kernel may follow a pointer to any."""
        self._most = count or MOST
        self._current = _Current()

    @property
    def current(self) -> int:
        """Each thread has its own, as after `cudaSetDevice`."""
        return self._current.index

    @current.setter
    def current(self, index: int) -> None:
        self._current.index = self.checked(index)

    def checked(self, index: int | None) -> int:
        """Unless their count was given, there are as many as the program has named."""
        if index is None:
            return self.current
        if index not in range(self._most):
            # The first words are PyTorch's.
            raise RuntimeError(
                f"CUDA error: invalid device ordinal\nThere is no GPU {index} among {self.count}. "
                "tilesim's option `devices` sets how many there are."
            )
        self.count = max(self.count, index + 1)
        return index
