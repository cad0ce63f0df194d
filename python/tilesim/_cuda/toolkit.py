"""NVIDIA's toolkit from PyPI, and a home for it that build systems can use.

The wheels lack the `libcudart.so` and `libcuda.so` that a linker asks for. A home is a folder of
links that has them, and whose `bin/nvcc` is `tilesim nvcc` for one target.
"""

import contextlib
import hashlib
import importlib.metadata
import os
import pathlib
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Sequence

from tilesim import _native
from tilesim._status import Status

STAND_IN = pathlib.Path(_native.__file__).with_name("libtilesim_cuda.so")
BRIDGE = "libtilesim_bridge.so"
"""Leads a library that a block loads to `_native`, past the runtime that PyTorch has loaded."""


class Refusal(Exception):
    def __init__(self, status: Status, cause: str) -> None:
        super().__init__(_native.visible(cause))
        self.status = status


def installed() -> pathlib.Path | None:
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        package = importlib.metadata.distribution("nvidia-cuda-nvcc")
        return pathlib.Path(str(package.locate_file("nvidia/cu13"))).absolute()
    return None


def home(target: str, is_guest: bool = False) -> pathlib.Path:
    """It is made at its first use. In that of a guest, the runtime is the bridge."""
    toolkit = installed()
    if toolkit is None or not (toolkit / "bin/nvcc").exists():
        cause = "nvcc 13 is not installed: pip install 'tilesim[cuda]'"
        raise Refusal(Status.BAD_USAGE, cause)
    facts = sys.executable, toolkit, sorted(os.listdir(toolkit / "lib")), _native.cuda_functions()
    digest = hashlib.sha256(repr(facts).encode() + pathlib.Path(__file__).read_bytes()).hexdigest()
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    path = pathlib.Path(cache, "tilesim", f"cuda-{target}{'-guest' * is_guest}-{digest[:12]}")
    try:
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=path.parent) as folder:
                _furnish(draft := pathlib.Path(folder, "home"), toolkit, target, is_guest)
                draft.rename(path)
    except OSError as error:
        # A parallel build may have been first.
        if not path.exists():
            cause = f"cannot make {path}: {error}. $XDG_CACHE_HOME chooses the place"
            raise Refusal(Status.BAD_USAGE, cause) from None
    return path.absolute()


def _furnish(path: pathlib.Path, toolkit: pathlib.Path, target: str, is_guest: bool) -> None:
    # The real nvcc takes the folder above its link for the toolkit.
    for own, theirs in (("bin", "bin"), ("real", "bin"), ("lib", "lib")):
        (path / own).mkdir(parents=True)
        for entry in (toolkit / theirs).iterdir():
            (path / own / entry.name).symlink_to(entry)
    for name in ("include", "nvvm"):
        (path / name).symlink_to(toolkit / name)
    (path / "lib64").symlink_to("lib")

    verb = "guest-nvcc" if is_guest else "nvcc"
    command = shlex.join([sys.executable, "-P", "-m", "tilesim._cuda", verb, "--target", target])
    _replace(path / "bin/nvcc", f'#!/bin/sh\nexec {command} "$@"\n').chmod(0o755)

    functions, lib = _native.cuda_functions(), path / "lib"
    if is_guest:
        _link(lib / BRIDGE, BRIDGE, _bridge(functions), "-Wl,--default-symver")
        _replace(lib / "libcuda.so", f"INPUT({BRIDGE})\n")
    else:
        drivers = (f"void {name}(void) {{}}" for name in functions if not name.startswith(("cuda", "_")))
        _link(lib / "libcuda.so", "libcuda.so.1", list(drivers))
    for name in ("libcudart.so", "libcudart_static.a"):
        _replace(lib / name, f"INPUT({BRIDGE if is_guest else 'libcudart.so.13'})\n")


def _replace(path: pathlib.Path, text: str) -> pathlib.Path:
    """Writing through a link would change the toolkit."""
    path.unlink(missing_ok=True)
    path.write_text(text)
    return path


def _bridge(functions: Sequence[str]) -> list[str]:
    """The loader binds each name to what `tilesim_functions` holds for it."""
    lines = [f"void *tilesim_functions[{len(functions)}];"]
    for at, name in enumerate(functions):
        lines.append(f"static void *find{at}(void) {{ return tilesim_functions[{at}]; }}")
        lines.append(f'void {name}(void) __attribute__((ifunc("find{at}")));')
    return lines


def _link(path: pathlib.Path, name: str, source: list[str], *flags: str) -> None:
    path.unlink(missing_ok=True)
    command = ["gcc", "-xc", "-", "-shared", "-fPIC", "-w", f"-Wl,-soname,{name}", *flags, "-o", str(path)]
    try:
        subprocess.run(command, input="\n".join(source), text=True, check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        raise Refusal(Status.BAD_USAGE, f"nvcc needs gcc and g++, and gcc fails: {error}") from None
