"""`tilesim nvcc`: NVIDIA's compiler, with the flags that make a program readable for tilesim."""

import os
import re
import signal
from collections.abc import Iterator, Sequence

from tilesim._cuda.toolkit import Refusal, home
from tilesim._launch import Target
from tilesim._status import Status

USAGE = """\
usage: tilesim nvcc --target TARGET [NVCC'S ARGUMENTS]
       tilesim nvcc --target TARGET --print-path

Build a CUDA program for `tilesim exec`. Your arguments go to nvcc, except that the target sets the
architecture, the CUDA runtime is linked as a shared library, and the PTX is not compressed.

  --target TARGET  the GPU to build for, such as h100 or b200 (required)
  --print-path     print the path of an nvcc wrapper that does the same, for CMake or make

Example:
  tilesim nvcc --target b200 gemm.cu -o gemm"""

_REPLACED = re.compile(
    r"(--?(?:arch|gpu-architecture|code|gpu-code|gencode|generate-code|cudart|compress-mode))(=.*)?"
)
_FOR_THE_CONTAINER = ("-Xfatbin", "--fatbin-options")
_LIBRARY = re.compile(
    r"(?:-l|--library=|.*/lib)(cublas|cudnn|cufft|curand|cusolver|cusparse|nccl|npp)[\w.]*"
)


def gpu_named(name: str) -> Target:
    try:
        target = Target.named(name)
    except ValueError as error:
        raise Refusal(Status.BAD_USAGE, str(error)) from None
    if target.family != "GPU":
        raise Refusal(Status.BAD_USAGE, f"CUDA programs run on a GPU, but {target.name} is a TPU")
    return target


def required_flags(target: Target) -> list[str]:
    major, minor = str(target.device["compute_capability"]).split(".")
    virtual = f"compute_{major}{minor}{'a' * (int(major) >= 9)}"
    return ["-cudart", "shared", "--no-compress", "-gencode", f"arch={virtual},code={virtual}"]


def needs_library(name: str) -> Refusal:
    cause = f"the program needs {name}, whose kernels are machine code, and tilesim runs only PTX"
    return Refusal(Status.UNSUPPORTED, f"{cause}. Build it without that library")


def main(arguments: list[str], is_guest: bool) -> int:
    if arguments in ([], ["-h"], ["--help"]):
        print(USAGE)
        return Status.OK if arguments else Status.BAD_USAGE
    name, arguments = _take_target(arguments)
    folder = home((target := gpu_named(name)).name, is_guest)
    if arguments == ["--print-path"]:
        print(folder / "bin/nvcc")
        return Status.OK
    # The host's lines name the calls in findings, and a tail call would hide its caller.
    flags = [*required_flags(target), "-Xcompiler=-g1,-fno-optimize-sibling-calls"]
    if not {"-G", "--device-debug"} & set(arguments):
        flags.append("-lineinfo")
    compiler = folder / "real/nvcc"
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    os.execv(compiler, [str(compiler), *flags, *_passed_on(arguments)])


def _take_target(arguments: list[str]) -> tuple[str, list[str]]:
    for at, argument in enumerate(arguments):
        if argument.startswith("--target="):
            return argument.partition("=")[2], arguments[:at] + arguments[at + 1 :]
        if argument == "--target" and arguments[at + 1 :]:
            return arguments[at + 1], arguments[:at] + arguments[at + 2 :]
    raise Refusal(
        Status.BAD_USAGE,
        "--target is missing; name the GPU, as in `tilesim nvcc --target h100 ...`",
    )


def _passed_on(arguments: Sequence[str]) -> Iterator[str]:
    rest = iter(arguments)
    for argument in rest:
        if library := _LIBRARY.fullmatch(argument):
            raise needs_library(f"lib{library[1]}")
        if replaced := _REPLACED.fullmatch(argument):
            if replaced[2] is None:
                next(rest, None)
        elif argument in _FOR_THE_CONTAINER:
            if "compress" not in (value := next(rest, "")):
                yield from (argument, value)
        elif argument.startswith("-X") and "=" not in argument:
            # What follows is another tool's.
            yield from (argument, next(rest, ""))
        elif not (argument.startswith(_FOR_THE_CONTAINER) and "compress" in argument):
            yield argument
