"""CUDA graphs. A capture records operators and launches, and a replay runs them on its memory."""

import functools
from collections.abc import Callable
from typing import Any, Self
from unittest import mock

import torch

from tilesim._gpus import Gpus
from tilesim._torch.cuda.answers import Patches, answering, nothing, own, standing_for
from tilesim._torch.cuda.memory import new_pool
from tilesim._torch.cuda.refusals import refuse
from tilesim._torch.placement import block, innermost


class _Graph:
    """The texts of its errors are PyTorch's."""

    def __init__(self, *_: object, pool: Any = None, **__: object) -> None:
        self._steps: list[Callable[[], object]] | None = None
        self._pool, self._device = pool, innermost()

    # Random numbers are drawn in each replay, and memory is never reused.
    register_generator_state = _retain_pool = instantiate = enable_debug_mode = nothing

    def capture_begin(self, pool: Any = None, *_: object, **__: object) -> None:
        if self._steps is not None:
            raise RuntimeError(
                "This CUDAGraph instance already owns a captured graph. "
                "To capture a new graph, create a new instance."
            )
        if torch.cuda.current_stream() == torch.cuda.default_stream():
            raise RuntimeError(
                "CUDA graphs must be captured on a non-default stream. "
                "(However, after capture, it's ok to replay them on the default stream.)"
            )
        if block().gpus.recording is not None:
            refuse("two captures at a time", "torch.cuda.CUDAGraph.capture_begin")
        pool = pool or self._pool or new_pool()
        self._pool, self._device = getattr(pool, "id", pool), innermost()
        block().gpus.recording, _capturing[:] = [], [self]

    def capture_end(self) -> None:
        if _capturing != [self]:
            raise RuntimeError("Capture must end on the same stream it began on.")
        self._steps, block().gpus.recording, _capturing[:] = block().gpus.recording, None, []

    capture_end_pre = capture_end

    def replay(self) -> None:
        if self._steps is None:
            raise RuntimeError("Called CUDAGraph::replay without a preceding successful capture.")
        if innermost() is not self._device:
            refuse("a graph from another `emulate` block", "torch.cuda.CUDAGraph.replay")
        for step in self._steps:
            step()

    def reset(self) -> None:
        self._steps = None

    def pool(self) -> Any:
        if self._steps is None:
            raise RuntimeError("Called CUDAGraph::pool() without a preceding successful capture.")
        return self._pool

    def __enter__(self) -> Self:
        """Only `torch.accelerator.Graph` is entered."""
        self.capture_begin()
        return self

    def __exit__(self, *_: object) -> None:
        self.capture_end()


_capturing: list[_Graph] = []


def _unannotated(context: Any, *args: Any, **options: Any) -> None:
    own(torch.cuda.graph, "__init__")(context, *args, **options)
    if getattr(context, "_enable_annotations", False):
        refuse("annotations of a graph's kernels", "torch.cuda.graph")


def patches(gpus: Gpus) -> Patches:
    yield standing_for(_Graph, torch.cuda.CUDAGraph)
    if hasattr(torch.accelerator, "Graph"):
        yield standing_for(_Graph, torch.accelerator.Graph)
    current = staticmethod(functools.partial(_capturing.__getitem__, 0))
    yield mock.patch.object(
        torch.cuda.CUDAGraph, "get_currently_capturing_graph", current, create=True
    )
    yield mock.patch.object(torch.cuda.graph, "default_capture_stream", None)
    yield answering(torch.cuda.graph, __init__=_unannotated)
    for module in (torch._C, torch.cuda.graphs):
        yield answering(
            module,
            _cuda_isCurrentStreamCapturing=lambda: gpus.recording is not None,
            _graph_pool_handle=new_pool,
        )
