"""What one run of a launch proves about every schedule."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

from tilesim._launch import Site, with_callers


@dataclasses.dataclass(frozen=True)
class Reason:
    """Why a launch is not proved deterministic. `str()` gives the message."""

    message: str
    """Such as "float atomics at kernel.py:41 add in any order"."""
    file: str
    """Empty if the place is unknown."""
    line: int
    """Counted from 1; 0 if the place is unknown."""
    column: int = 0
    """Counted from 0."""
    callers: tuple[Site, ...] = ()
    """The calls that lead to its line, from the nearest one to the kernel's own line."""

    def __str__(self) -> str:
        return self.message


@dataclasses.dataclass(frozen=True)
class StandIn:
    """An instruction whose result follows the documentation, but may differ from a chip's bits."""

    name: str
    """Such as "exp" or "%clock"."""
    file: str
    """Empty if the place is unknown."""
    line: int
    """Counted from 1; 0 if the place is unknown."""
    column: int = 0
    """Counted from 0."""
    callers: tuple[Site, ...] = ()
    """The calls that lead to its line, from the nearest one to the kernel's own line."""

    def __str__(self) -> str:
        return f"`{self.name}` at {Site(self.file, self.line)}"


@dataclasses.dataclass(frozen=True)
class LaunchVerdict:
    """Whether a launch gives the same result under every schedule, for its inputs."""

    deterministic: bool
    """Whether every schedule is proved to end, with no finding and with the same bytes."""
    reasons: tuple[Reason, ...]
    """Why that is not proved. Empty if it is."""
    waivers: tuple[str, ...]
    """The tolerated patterns that the proof relies on, by name. `strict=True` reports them."""
    stand_ins: tuple[StandIn, ...]
    """The instructions whose bits may differ from a chip's. They do not affect the proof."""

    def __str__(self) -> str:
        text = "deterministic" if self.deterministic else "not proved"
        if self.reasons:
            text += f": {'; '.join(map(str, self.reasons))}"
        if self.waivers:
            text += f" (waivers: {', '.join(self.waivers)})"
        if self.stand_ins:
            text += f" (stand-ins: {', '.join(map(str, self.stand_ins))})"
        return text

    def to_json(self) -> str:
        """A JSON object with every field."""
        return json.dumps(dataclasses.asdict(self))


def read_verdict(record: Mapping[str, Any]) -> LaunchVerdict:
    return LaunchVerdict(
        record["deterministic"],
        tuple(Reason(**with_callers(one)) for one in record["reasons"]),
        tuple(record["waivers"]),
        tuple(StandIn(**with_callers(one)) for one in record["stand_ins"]),
    )
