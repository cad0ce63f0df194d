"""What all blocks of the process have checked, for the last line of a script or a test session."""

import collections
import threading
from collections.abc import Mapping
from typing import Literal

type Item = Literal["checked", "proved", "repeated", "unchecked", "error", "warning", "unsupported"]

TALLY = collections.Counter[Item]()
_lock = threading.Lock()


def count(item: Item, times: int = 1) -> None:
    with _lock:
        TALLY[item] += times


def closing_line(tally: Mapping[Item, int]) -> str:
    def several(item: Item, one: str, many: str) -> str:
        return f"{tally[item]} {one if tally[item] == 1 else many}"

    parts = [
        several("checked", "launch checked", "launches checked"),
        several("error", "error", "errors"),
        several("warning", "warning", "warnings"),
    ]
    if tally["checked"]:
        parts.append(f"{tally['proved']} proved deterministic")
    if tally["repeated"]:
        parts.append(f"{tally['repeated']} taken from an equal launch")
    if tally["unchecked"]:
        parts.append(f"{tally['unchecked']} run with checks off")
    if tally["unsupported"]:
        parts.append(f"{tally['unsupported']} unsupported")
    if not tally["checked"] and not tally["unchecked"]:
        return f"tilesim: NO KERNEL WAS LAUNCHED, so nothing was checked: {', '.join(parts)}"
    return f"tilesim: {', '.join(parts)}"
