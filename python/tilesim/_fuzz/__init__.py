"""Fuzzes a user's kernel over a space of configs. `docs/guides/fuzzing.md` is its manual."""

from tilesim._fuzz.call import fuzz
from tilesim._fuzz.report import FuzzCase, FuzzError, FuzzFailure, FuzzReport

__all__ = ["FuzzCase", "FuzzError", "FuzzFailure", "FuzzReport", "fuzz"]
