"""Gives a block like ours to each process that `multiprocessing` starts afresh.

A forked child inherits the block. One that is spawned would find no GPU, or else a real one.
"""

import contextlib
import multiprocessing.spawn
import multiprocessing.util
import os
import pickle
import sys
import traceback
from typing import Any
from unittest import mock

import tilesim
from tilesim._ci.review import Review
from tilesim._tally import TALLY, closing_line

_LAST = -100
"""The priority of a finalizer that follows the flushing of queues."""
_prepare = multiprocessing.spawn.get_preparation_data
_blocks: list[Any] = []


def inheriting(
    options: dict[str, Any], review: Review | None
) -> contextlib.AbstractContextManager[Any]:
    """A child unpickles this record first of all, even before it imports the main module."""

    def prepare(name: str) -> dict[str, Any]:
        return _prepare(name) | {"tilesim": _Entrance(pickle.dumps((options, review)))}

    return mock.patch.object(multiprocessing.spawn, "get_preparation_data", prepare)


class _Entrance:
    def __init__(self, pickled: bytes) -> None:
        self._pickled = pickled

    def __reduce__(self) -> tuple[Any, ...]:
        # The child does not have our `sys.path` yet, and may need it to find tilesim.
        code = f"import sys; sys.path[:] = path; import {__name__} as it; it.enter(pickled)"
        return exec, (code, {"path": sys.path, "pickled": self._pickled})


def enter(pickled: bytes) -> None:
    options, review = pickle.loads(pickled)
    block = tilesim.emulate(**options)
    if review:
        block._device.submit_to(review)
    _blocks.append(block.__enter__())
    # A child drops the finalizers that it has when it starts its work. So does a child of its own.
    ours = os.getpid()

    def leave_at_exit(block: tilesim.Run) -> None:
        if os.getpid() == ours:
            multiprocessing.util.Finalize(None, _leave, [block], exitpriority=_LAST)

    leave_at_exit(block)
    multiprocessing.util.register_after_fork(block, leave_at_exit)


def _leave(block: "tilesim.Run") -> None:
    """An error that the child has swallowed fails it."""
    has_failed = False
    try:
        block.__exit__(None, None, None)
    except Exception:
        traceback.print_exc()
        has_failed = True
    if TALLY.total():
        print(f"{closing_line(TALLY)}, in process {os.getpid()}", file=sys.stderr, flush=True)
    if has_failed:
        sys.stdout.flush()
        os._exit(1)
