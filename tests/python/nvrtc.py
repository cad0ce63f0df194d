"""Compiles CUDA C++ to PTX with NVIDIA's compiler from PyPI. That needs no GPU."""

import ctypes
import functools
import pathlib

import pytest

FOLDER = pathlib.Path(__file__).parent / "cuda"


@functools.cache
def compiled(name, *options, architecture="90a"):
    toolkit = pathlib.Path(*pytest.importorskip("nvidia.cu13").__path__)
    for library in toolkit.glob("lib/libnvrtc-builtins.so*"):
        ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)
    nvrtc, program = ctypes.CDLL(str(toolkit / "lib" / "libnvrtc.so.13")), ctypes.c_void_p()
    source = FOLDER / name
    nvrtc.nvrtcCreateProgram(
        ctypes.byref(program), source.read_bytes(), bytes(source), 0, None, None
    )
    includes = [f"-I{toolkit / folder}" for folder in ("include", "include/cccl")]
    flags = [
        one.encode()
        for one in (
            f"-arch=compute_{architecture}",
            "-lineinfo",
            "-device-int128",
            *includes,
            *options,
        )
    ]
    status = nvrtc.nvrtcCompileProgram(program, len(flags), (ctypes.c_char_p * len(flags))(*flags))

    def text(what):
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{what}")(program, buffer)
        return buffer.value.decode()

    assert status == 0, text("ProgramLog")
    return text("PTX")


def line_of(name, marker):
    lines = (FOLDER / name).read_text().splitlines()
    (number,) = (at for at, line in enumerate(lines, 1) if line.endswith(f"// {marker}"))
    return str(FOLDER / name), number
