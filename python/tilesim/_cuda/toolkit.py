"""NVIDIA's toolkit from PyPI, and a home for it that build systems can use.

The wheels lack the `libcudart.so` and `libcuda.so` that a linker asks for. A home is a folder of
links that has them, and whose `bin/nvcc` is `tilesim nvcc` for one target.
"""

import contextlib
import hashlib
import importlib.metadata
import os
import pathlib
import re
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Sequence

from tilesim import _native
from tilesim._status import Status

STAND_IN = pathlib.Path(_native.__file__).with_name("libtilesim_cuda.so")
BRIDGE = "libtilesim_bridge.so"
"""A table of `_native`'s CUDA functions, for the libraries that a block builds."""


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
    """It is made at its first use. In that of a guest, the runtime leads to the bridge."""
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
            cause = f"cannot make {path}: {error}. Set XDG_CACHE_HOME to a writable folder"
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
    (static := lib / "libcudart_static.a").unlink(missing_ok=True)
    if is_guest:
        _compile(lib / BRIDGE, [f"void *tilesim_functions[{len(functions)}];"], "-shared")
        _compile(lib / "bridge.o", _bridge(functions), "-c")
        subprocess.run(["ar", "rcs", static, lib / "bridge.o"], check=True)
        for name in ("libcuda.so", "libcudart.so"):
            _replace(lib / name, f"INPUT({static.name})\n")
    else:
        # Any program links, and `exec` then names what it lacks.
        drivers = sorted(
            set(re.findall(r"\bcu[A-Z]\w+", (toolkit / "include/cuda.h").read_text("latin-1")))
        )
        stubs = [
            f"void {name}{end}(void) {{}}"
            for name in drivers
            for end in ("", "_ptds", "_ptsz")
            if "_pt" not in name
        ]
        _compile(lib / "libcuda.so", stubs, "-shared", "-Wl,-soname,libcuda.so.1")
        # CUTLASS's headers call the driver, and its users often forget to link that.
        _replace(lib / "libcudart.so", "INPUT(libcudart.so.13 AS_NEEDED(libcuda.so))\n")
        static.symlink_to("libcudart.so.13")


def _replace(path: pathlib.Path, text: str) -> pathlib.Path:
    """Writing through a link would change the toolkit."""
    path.unlink(missing_ok=True)
    path.write_text(text)
    return path


def _bridge(functions: Sequence[str]) -> list[str]:
    """Hidden names, which the loader binds to the table's entries and to no other runtime."""
    lines = ["extern void *tilesim_functions[];"]
    for at, name in enumerate(functions):
        lines.append(f"static void *find{at}(void) {{ return tilesim_functions[{at}]; }}")
        lines.append(f'void {name}(void) __attribute__((visibility("hidden"), ifunc("find{at}")));')
    return lines


def _compile(path: pathlib.Path, source: list[str], *flags: str) -> None:
    path.unlink(missing_ok=True)
    command = ["gcc", "-xc", "-", "-fPIC", "-w", *flags, "-o", str(path)]
    try:
        subprocess.run(command, input="\n".join(source), text=True, check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        raise Refusal(Status.BAD_USAGE, f"nvcc needs gcc and g++, and gcc fails: {error}") from None
