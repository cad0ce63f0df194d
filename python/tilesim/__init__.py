"""Runs Ampere, Hopper, Blackwell and TPU kernels on a CPU, and checks them for races and more.

Start with `emulate`, which runs the Pallas and Triton kernels of a `with` block on an emulated
chip. `run_ptx` runs a PTX kernel, `fuzz` tests a kernel over many configs, and `check` says whether
one copy, MMA or block spec is legal.

This package imports neither JAX nor Triton before the program does. Its modules load on first use,
because the `tilesim` command comes through here and must start at once.
"""

import sys

if sys.version_info < (3, 12):  # noqa: UP036
    raise ImportError(
        f"tilesim needs Python 3.12 or later, but this is {sys.version.split()[0]}. "
        "Make an environment with a newer one, as in `uv venv --python 3.12`."
    )

# Importing `typing` for this name would take longer than the command does.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from tilesim._check import Verdict, check
    from tilesim._findings import Finding, KernelError, KernelWarning, Party, Unsupported
    from tilesim._fuzz import FuzzCase, FuzzError, FuzzFailure, FuzzReport, fuzz
    from tilesim._inspect import Inspection
    from tilesim._launch import Launch
    from tilesim._memory import Barrier, Buffer, Memory
    from tilesim._ptx import Module, load_ptx, run_ptx
    from tilesim._run import Run, current_target, emulate
    from tilesim._stops import Stop, Watch, at_line, on_write
    from tilesim._tensor_map import TensorMap
    from tilesim._verdict import LaunchVerdict, Reason, StandIn

__all__ = [
    "Barrier",
    "Buffer",
    "Finding",
    "FuzzCase",
    "FuzzError",
    "FuzzFailure",
    "FuzzReport",
    "Inspection",
    "KernelError",
    "KernelWarning",
    "Launch",
    "LaunchVerdict",
    "Memory",
    "Module",
    "Party",
    "Reason",
    "Run",
    "StandIn",
    "Stop",
    "TensorMap",
    "Unsupported",
    "Verdict",
    "Watch",
    "at_line",
    "check",
    "current_target",
    "emulate",
    "fuzz",
    "load_ptx",
    "on_write",
    "run_ptx",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'tilesim' has no attribute {name!r}")
        import importlib

        homes = (
            "_check",
            "_findings",
            "_launch",
            "_verdict",
            "_run",
            "_stops",
            "_memory",
            "_inspect",
            "_ptx",
            "_fuzz",
        )
        modules = (vars(importlib.import_module(f"tilesim.{home}")) for home in homes)
        found = (module[name] for module in modules if name in module)
        globals()[name] = next(one for one in found if one.__module__.startswith("tilesim."))
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
