"""Runs recorded kernels in tilesim, and counts how often it agrees with the TPU compiler.

    python compare.py VERDICTS.jsonl

Kernels that JAX itself rejects never reach either, and are left out. One that aborts the compiler
counts as refused, and one that tilesim does not support as a disagreement.
"""

import json
import sys
import warnings
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import jax
import kernels
import numpy as np

import tilesim

REFUSALS = ("illegal-instruction", "resource-limit")
OUTCOMES = ("both accept", "both refuse", "miss", "false alarm", "unsupported")


def read(path: Path) -> list[dict[str, Any]]:
    cases = map(json.loads, path.read_text().splitlines())
    return [case for case in cases if case["verdict"] != "jax"]


def refusal(case: dict[str, Any]) -> str | None:
    """What tilesim says against a kernel. Other findings, such as unwritten data, do not count."""
    try:
        with warnings.catch_warnings(action="ignore"), tilesim.emulate(case["target"]):
            function, inputs = kernels.build(case["kernel"])
            jax.jit(function)(*(np.zeros(x.shape, x.dtype) for x in inputs)).block_until_ready()
    except tilesim.KernelError as error:
        return error.finding.message if error.kind in REFUSALS else None
    return None


def outcome(case: dict[str, Any]) -> tuple[str, str]:
    """One of `OUTCOMES`, and the message of a side that refused."""
    try:
        ours = refusal(case)
    except tilesim.Unsupported as error:
        return "unsupported", str(error)
    if case["verdict"] == "accepted":
        return ("false alarm", ours) if ours else ("both accept", "")
    return ("both refuse", ours) if ours else ("miss", case.get("message", "the compiler aborts"))


def main(path: str) -> None:
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for case in read(Path(path)):
        name, message = outcome(case)
        counts[case["target"]][name] += 1
        if not name.startswith("both"):
            print(f"{name}: {case['target']} {json.dumps(case['kernel'])}: {message}")
    rows = [*sorted(counts.items()), ("all", sum(counts.values(), Counter()))]
    for target, count in rows:
        agreed = count["both accept"] + count["both refuse"]
        details = ", ".join(f"{name} {count[name]}" for name in OUTCOMES)
        print(f"{target}: {agreed} of {count.total()} ({agreed / count.total():.1%}); {details}")


if __name__ == "__main__":
    main(*sys.argv[1:])
