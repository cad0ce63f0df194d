"""Runs JAX's Hopper, Blackwell and TPU kernels on a CPU.

Importing this package does not import JAX; entering `emulate` does.
"""

from tilesim._findings import Finding, KernelError, KernelWarning, Party, Unsupported
from tilesim._launch import Launch
from tilesim._run import Run, emulate

__all__ = [
    "Finding",
    "KernelError",
    "KernelWarning",
    "Launch",
    "Party",
    "Run",
    "Unsupported",
    "emulate",
]
