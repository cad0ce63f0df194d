"""What stands in for a time that a program measures on the GPU."""

import functools
import sys


def stand_in_milliseconds() -> float:
    """Never zero, since programs divide by it."""
    say_once("tilesim does not model time, so the times that this program measures mean nothing")
    return 1.0


@functools.cache
def say_once(remark: str) -> None:
    """Not a warning, which a test suite may turn into an error."""
    print(remark, file=sys.stderr)
