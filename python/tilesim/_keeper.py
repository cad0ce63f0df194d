"""Decides which launches keep a copy of their inputs."""

from collections.abc import Sequence

from tilesim._launch import Kept, Launch, Share

BUDGET_BYTES = 64 << 20


class Keeper:
    def __init__(self, keeps: bool | None, settings: str) -> None:
        self._keeps = keeps
        self._settings = settings
        self._room = BUDGET_BYTES

    def new(self, device: int | None) -> Kept:
        return Kept(self._settings, device)

    def before_run(self, launch: Launch, shares: Sequence[Share]) -> None:
        size = sum(memoryview(one).nbytes for part in _buffers(launch, shares) for one in part)
        if self._keeps or (self._keeps is None and size <= self._room):
            self._room -= size
            _copy(launch, shares)

    def after_finding(self, launch: Launch, shares: Sequence[Share]) -> None:
        """The inputs are still there, unless the kernel has worked in place."""
        is_intact = not any(map(launch._starts_defined, range(len(launch.outputs))))
        if self._keeps is None and is_intact and shares[0].kept.buffers is None:
            _copy(launch, shares)


def _buffers(launch: Launch, shares: Sequence[Share]) -> tuple[list[memoryview], list[memoryview]]:
    inputs = [memoryview(one) for share in shares for one in share.inputs]
    outputs = [
        memoryview(one if launch._starts_defined(number) else b"")
        for share in shares
        for number, one in enumerate(share.outputs)
    ]
    return inputs, outputs


def _copy(launch: Launch, shares: Sequence[Share]) -> None:
    inputs, outputs = ([bytes(one) for one in part] for part in _buffers(launch, shares))
    for share in shares:
        share.kept.buffers = (inputs, outputs)
