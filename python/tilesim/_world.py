"""Where the devices of one launch meet. It is the same for every kind of chip.

XLA calls back once for each device, each on a thread of its own. All but the last wait here, and
the last runs the kernel for them all, in one scheduler. So the order of arrival decides nothing.
"""

import dataclasses
import math
import threading
import time
from collections.abc import Callable, Sequence

from tilesim._ctrl_c import CTRL_C
from tilesim._launch import Launch, Share

_POLL_SECONDS = 0.1
PATIENCE_SECONDS = 10.0
"""How long the whole process may be idle before a missing device is given up on."""
_PATIENCE_AFTER_FAILURE_SECONDS = 0.5
_IDLE_LOAD = 0.03
"""The share of one core below which the process does nothing but wait."""


@dataclasses.dataclass
class _Round:
    """One run of a launch."""

    shares: dict[int, Share] = dataclasses.field(default_factory=dict)
    has_ended: threading.Event = dataclasses.field(default_factory=threading.Event)
    error: BaseException | None = None


@dataclasses.dataclass
class Meeting:
    """One call of a kernel in a compiled program."""

    devices: int
    run: Callable[[Sequence[Share]], None]
    give_up: Callable[[Sequence[int]], None]
    """Raises the error of a round that only these devices have come to."""
    open_rounds: list[_Round] = dataclasses.field(default_factory=list)


class World:
    """The devices of one `emulate` block."""

    def __init__(self, has_failed: Callable[[], bool]) -> None:
        self._has_failed = has_failed
        self._lock = threading.Lock()
        self._lasting: dict[tuple[object, ...], bytearray] = {}

    def with_lasting_outputs(self, launch: Launch, device: int, share: Share) -> Share:
        """Adds the outputs that XLA does not hold: the barrier semaphores of a `collective_id`.

        They start as zeros, and keep their values from one launch to the next.
        """
        import numpy as np  # Late, so that `import tilesim` stays quick.

        outputs = list(share.outputs)
        for array in launch.outputs[len(outputs) :]:
            key = (array, launch.compiler_params["collective_id"], launch.devices, device)
            size = math.prod(array.shape) * np.dtype(array.dtype).itemsize
            outputs.append(self._lasting.setdefault(key, bytearray(size)))
        return dataclasses.replace(share, outputs=outputs)

    def attend(self, meeting: Meeting, device: int, share: Share) -> None:
        """Returns once the kernel has run on all devices. Its error is raised on each of them."""
        with self._lock:
            ours = next((one for one in meeting.open_rounds if device not in one.shares), None)
            if ours is None:
                meeting.open_rounds.append(ours := _Round())
            ours.shares[device] = share
            if is_last := len(ours.shares) == meeting.devices:
                _close(meeting, ours)
        if is_last:
            _end(ours, lambda: meeting.run([ours.shares[one] for one in range(meeting.devices)]))
        else:
            self._wait(meeting, ours)
        if ours.error is not None:
            raise ours.error

    def _wait(self, meeting: Meeting, ours: _Round) -> None:
        """A round that has started is awaited whatever happens, since it uses our buffers."""
        interrupt, idleness = CTRL_C.interrupt, _Idleness()
        while not ours.has_ended.wait(_POLL_SECONDS):
            patience = _PATIENCE_AFTER_FAILURE_SECONDS if self._has_failed() else PATIENCE_SECONDS
            if interrupt.is_requested() or idleness.seconds() > patience:
                with self._lock:
                    was_open = _close(meeting, ours)
                if was_open and interrupt.is_requested():
                    _end(ours, _raise_interrupted)
                elif was_open:
                    _end(ours, lambda: meeting.give_up(sorted(ours.shares)))


def _close(meeting: Meeting, ours: _Round) -> bool:
    """Lets no other device join. Whoever gets `True` must end the round."""
    before = len(meeting.open_rounds)
    meeting.open_rounds[:] = [one for one in meeting.open_rounds if one is not ours]
    return len(meeting.open_rounds) < before


def _end(ours: _Round, work: Callable[[], None]) -> None:
    try:
        work()
    except BaseException as error:
        ours.error = error
    finally:
        ours.has_ended.set()


def _raise_interrupted() -> None:
    raise InterruptedError("the kernel was interrupted")


class _Idleness:
    """A device that is only slow keeps a core busy, so the time of day alone would not do."""

    def __init__(self) -> None:
        self._since = (time.monotonic(), time.process_time())

    def seconds(self) -> float:
        """For how long the process has used next to no CPU time."""
        now, used = time.monotonic(), time.process_time()
        if used - self._since[1] > _IDLE_LOAD * max(now - self._since[0], 1.0):
            self._since = (now, used)
        return now - self._since[0]
