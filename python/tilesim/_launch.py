"""The plain records that pass between the adapters and the native module."""

import dataclasses
import json
import math
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal, Self

from tilesim import _native

if TYPE_CHECKING:
    from tilesim._inspect import Inspection
    from tilesim._verdict import LaunchVerdict

type Producer = Literal["mosaic", "triton", "gluon", "cuda"]


@dataclasses.dataclass(frozen=True)
class Target:
    name: str
    family: Literal["GPU", "TPU"]
    device: Mapping[str, Any]
    """What a framework may ask about this chip. What JAX asks has JAX's names."""

    @classmethod
    def named(cls, name: str) -> Self:
        return cls(**json.loads(_native.describe_target(name)))


@dataclasses.dataclass(frozen=True)
class Site:
    file: str = ""
    line: int = 0
    column: int = 0

    def __str__(self) -> str:
        return f"{self.file}:{self.line}" if self.file else "an unknown line"


def with_callers(record: Mapping[str, Any]) -> dict[str, Any]:
    fields = {k: tuple(v) if isinstance(v, list) else v for k, v in record.items()}
    return fields | {"callers": tuple(Site(**caller) for caller in record["callers"])}


@dataclasses.dataclass(frozen=True)
class Array:
    dtype: str
    shape: tuple[int, ...]
    name: str | None
    memory_space: str | None


@dataclasses.dataclass(frozen=True)
class MeshAxis:
    name: str
    size: int


@dataclasses.dataclass(frozen=True)
class ElementLayout:
    shape: tuple[int, ...]
    element_bits: int
    tile: tuple[int, ...]
    swizzle: int
    dtype: str | None


@dataclasses.dataclass(frozen=True)
class Scratch:
    name: str
    memory: Literal["shared", "tensor"]
    start: int
    size: int
    layout: ElementLayout | None


@dataclasses.dataclass
class Kept:
    """What one run of a launch leaves: its verdict and, if that was kept, what repeats it."""

    native: _native.Kept | None = None
    verdict: "LaunchVerdict | None" = None

    def __reduce__(self) -> tuple[type["Kept"], tuple[None, "LaunchVerdict | None"]]:
        """An error can go to another process, though without its launch's arrays."""
        return Kept, (None, self.verdict)


@dataclasses.dataclass(frozen=True)
class Launch:
    """One launch of a kernel: its lowered code, its operands' types, and its verdict."""

    target: str
    """The chip's name in lower case, such as "h100"."""
    name: str
    """The kernel's name, as messages give it."""
    module: str = dataclasses.field(repr=False)
    """The Mosaic module, in MLIR's generic form; or the PTX."""
    inputs: tuple[Array, ...]
    """Each operand's type and shape, in order. On a TPU, dynamic grid bounds come first."""
    outputs: tuple[Array, ...]
    """Each result's type and shape, in order."""
    aliases: tuple[tuple[int, int], ...]
    """Pairs of an input and the output that shares its memory."""
    call_site: Site
    """The line that launches the kernel. A finding with no line of its own is reported here."""
    function_sites: Mapping[str, Site]
    """The places of the module's functions by symbol, such as a TPU window's index map."""
    compiler_params: Mapping[str, Any]
    """The compiler's parameters that are not in the module, such as `vmem_limit_bytes`."""
    mesh: tuple[MeshAxis, ...]
    """The axes of the enclosing `shard_map`, outermost first."""
    communicates: bool
    """Whether the devices of the mesh communicate, and so run together."""
    scratch: tuple[Scratch, ...]
    """The names and places of a GPU kernel's scratch buffers, for findings."""
    ptx: Mapping[str, Any] | None = None
    """If the module is PTX: its entry, grid, block and parameters. Only JAX gives it inputs."""
    producer: Producer | None = None
    """The compiler that built the module. If it is `None`, it is inferred from the module."""
    _kept: Kept | None = dataclasses.field(default=None, repr=False, compare=False)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a capture, which `tilesim run` replays. It holds the inputs and some source."""
        from tilesim._inspect import capture

        capture(self).save(path)

    def inspect(self) -> "Inspection":
        """Replays the launch, and returns its findings, its memory and its timeline."""
        from tilesim._inspect import Inspection

        return Inspection(self)

    @property
    def verdict(self) -> "LaunchVerdict | None":
        """What its run proves about every schedule; `None` unless it has run to its end."""
        return self._kept.verdict if self._kept else None

    @property
    def devices(self) -> int:
        """How many devices run it together."""
        return math.prod(axis.size for axis in self.mesh) if self.communicates else 1

    def to_json(self) -> str:
        """The form that the Rust crate's `Launch` deserialises."""
        return self._json()

    def _json(self, **changes: object) -> str:
        record = vars(self) | changes
        del record["_kept"]
        return _encode(record)

    def _having(self, kept: Kept) -> "Launch":
        """As `dataclasses.replace`, which would take longer than a small kernel does."""
        vars(copy := object.__new__(Launch)).update(vars(self), _kept=kept)
        return copy


_encode = json.JSONEncoder(default=vars, check_circular=False).encode
