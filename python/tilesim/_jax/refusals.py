"""A refused kernel raises what it would on a TPU, and a `KernelError` all in one."""

import jax

from tilesim._findings import Finding, KernelError
from tilesim._jax.private import tpu_errors


class OutOfMemoryError(KernelError, jax.errors.JaxRuntimeError):  # type: ignore[misc]
    """The TPU compiler would find no room for the kernel's buffers."""

    def __init__(self, finding: Finding) -> None:
        jax.errors.JaxRuntimeError.__init__(self, str(finding))
        super().__init__(finding)


class MosaicError(KernelError, tpu_errors.MosaicError):  # type: ignore[misc]
    """The TPU compiler would refuse one of the kernel's operations."""


def refusal(finding: Finding) -> KernelError:
    return (OutOfMemoryError if finding.kind == "resource-limit" else MosaicError)(finding)
