"""Checks of arguments that several functions take."""

import operator
import os
import re
from typing import SupportsIndex


def whole_number(name: str, value: object, allowed: range) -> int:
    if isinstance(value, bool) or not isinstance(value, SupportsIndex):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if (number := operator.index(value)) not in allowed:
        raise ValueError(f"{name} must be from {allowed[0]} to {allowed[-1]}, not {number}")
    return number


def file_and_line(name: str, place: object) -> tuple[str, int]:
    if not isinstance(place, str) or not (parts := re.fullmatch(r"(.+):([1-9][0-9]{0,8})", place)):
        raise ValueError(f"{name} needs a place such as 'kernel.py:12', not {place!r}")
    file = os.path.normpath(parts[1])
    return os.path.abspath(file) if file.startswith("..") else file, int(parts[2])
