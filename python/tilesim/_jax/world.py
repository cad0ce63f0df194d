"""The devices of one `emulate` block, which XLA calls back each on a thread of its own."""

import contextlib
import dataclasses
import math
import threading
from collections.abc import Buffer, Callable, Iterator, Sequence

import numpy as np

from tilesim import _native
from tilesim._ctrl_c import CTRL_C
from tilesim._launch import Kept, Launch


@dataclasses.dataclass(frozen=True)
class Share:
    """One device's buffers for one run of a launch."""

    inputs: Sequence[Buffer]
    outputs: Sequence[Buffer]
    kept: Kept = dataclasses.field(default_factory=Kept)


type Execute = Callable[[int | None, Share], None]
"""Takes the device's place in the mesh, in row-major order, if there are several."""


@dataclasses.dataclass(frozen=True)
class Place:
    """Where some devices wait for each other in a compiled program."""

    devices: int
    run: Callable[[Sequence[Share]], None] = lambda _: None
    deadlock: Callable[[Sequence[int]], Exception] | None = None
    """For a kernel: its error, if only these devices ever come."""


class World:
    def __init__(self) -> None:
        self._rendezvous = _native.Rendezvous()
        self.fail = self._rendezvous.fail
        self._lasting: dict[tuple[object, ...], bytearray] = {}
        self._one_program, self._lock = threading.RLock(), threading.Lock()
        self._places: dict[int, Place] = {}
        self._deadlock: Exception | None = None

    def with_lasting_outputs(self, launch: Launch, device: int, share: Share) -> Share:
        """Adds the outputs that XLA does not hold: the barrier semaphores of a `collective_id`.

        They start as zeros, and keep their values from one launch to the next.
        """
        outputs = list(share.outputs)
        for array in launch.outputs[len(outputs) :]:
            key = (array, launch.compiler_params["collective_id"], launch.devices, device)
            size = math.prod(array.shape) * np.dtype(array.dtype).itemsize
            outputs.append(self._lasting.setdefault(key, bytearray(size)))
        return dataclasses.replace(share, outputs=outputs)

    @contextlib.contextmanager
    def program(self, devices: int) -> Iterator[None]:
        """Goes around one run of a compiled program."""
        with self._one_program:
            self._rendezvous.begin(devices)
            self._places, self._deadlock = {}, None
            yield

    def attend(self, place: Place, device: int, share: Share) -> None:
        """Returns once all have come and the kernel has run. Its error is raised on each."""
        self._places[id(place)] = place
        where = id(place), place.devices
        if stuck := self._rendezvous.attend(where, device, share, CTRL_C.interrupt, place.run):
            with self._lock:
                self._deadlock = self._deadlock or self._blame(stuck)
            raise self._deadlock

    def _blame(self, stuck: list[tuple[int, list[int]]]) -> Exception:
        for number, present in stuck:
            if deadlock := self._places[number].deadlock:
                return deadlock(present)
        return RuntimeError("deadlock: only some of its devices ever reach a collective of XLA's")
