"""Launches kernels through the CUDA driver."""

import ctypes as c
import dataclasses
import functools
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

PATIENCE_S = 3
NOT_READY = 600
CLUSTER_DIMENSION = 4
SWIZZLES = {0: 0, 32: 1, 64: 2, 128: 3}


class Stopped(Exception):
    """The kernel hangs, or the driver gave an error. This process cannot use the GPU again."""


@dataclasses.dataclass(frozen=True)
class TensorMap:
    """Of the launch's buffer number `buffer`. Lists have the innermost dimension first."""

    buffer: int
    element_type: int
    dims: list[int]
    strides: list[int]
    elem_strides: list[int]
    box: list[int] | None = None
    im2col: dict[str, Any] | None = None
    interleave: int = 0
    swizzle: int = 0


class Attribute(c.Structure):
    _fields_ = (("id", c.c_uint64), ("value", c.c_uint32 * 16))


class Config(c.Structure):
    _fields_ = (
        ("sizes", c.c_uint32 * 7),
        ("stream", c.c_void_p),
        ("attributes", c.POINTER(Attribute)),
        ("count", c.c_uint32),
    )


@functools.cache
def library() -> c.CDLL:
    cuda, context = c.CDLL("libcuda.so.1"), c.c_void_p()
    assert cuda.cuInit(0) == 0 and cuda.cuDevicePrimaryCtxRetain(c.byref(context), 0) == 0
    assert cuda.cuCtxSetCurrent(context) == 0
    return cuda


def check(status: int) -> None:
    if status:
        name = c.c_char_p()
        library().cuGetErrorName(status, c.byref(name))
        raise Stopped((name.value or b"").decode())


def call(name: str, *args: Any) -> None:
    check(getattr(library(), name)(*args))


@functools.cache
def function(cubin: bytes, entry: str) -> c.c_void_p:
    module, result = c.c_void_p(), c.c_void_p()
    call("cuModuleLoadData", c.byref(module), cubin)
    call("cuModuleGetFunction", c.byref(result), module, entry.encode())
    return result


def array(kind: Any, values: Sequence[int]) -> Any:
    return (kind * 5)(*values)


def encode(it: TensorMap | None, pointers: list[c.c_uint64]) -> Any:
    room = (c.c_uint8 * 192)()
    result = (c.c_uint8 * 128).from_buffer(room, -c.addressof(room) % 64)
    if it is None:
        return result
    sizes = array(c.c_uint64, it.dims), array(c.c_uint64, it.strides)
    head = result, it.element_type, len(it.dims), pointers[it.buffer], *sizes
    tail = array(c.c_uint32, it.elem_strides), it.interleave // 16, SWIZZLES[it.swizzle], 0, 0
    if it.im2col:
        corners = (array(c.c_int, it.im2col[side]) for side in ("lower", "upper"))
        box = it.im2col["channels"], it.im2col["pixels"]
        call("cuTensorMapEncodeIm2col", *head, *corners, *box, *tail)
    else:
        call("cuTensorMapEncodeTiled", *head, array(c.c_uint32, it.box or []), *tail)
    return result


def launch(
    cubin: bytes,
    entry: str,
    buffers: Sequence[np.ndarray],
    rest: Sequence[int | TensorMap | None] = (),
    *,
    grid: int,
    block: int,
    cluster: int | None = None,
) -> list[np.ndarray]:
    """Passes copies of `buffers` and then `rest`, and returns the copies. `None` is a blank map."""
    hosts = [np.array(buffer, order="C") for buffer in buffers]
    pointers = [c.c_uint64() for _ in hosts]
    spans = [(c.c_void_p(host.ctypes.data), c.c_size_t(host.nbytes)) for host in hosts]
    for pointer, (address, size) in zip(pointers, spans, strict=True):
        call("cuMemAlloc_v2", c.byref(pointer), size)
        call("cuMemcpyHtoD_v2", pointer, address, size)
    others = [c.c_uint32(it) if isinstance(it, int) else encode(it, pointers) for it in rest]
    table = (c.c_void_p * (len(hosts) + len(rest)))(*map(c.addressof, pointers + others))
    attribute = Attribute(CLUSTER_DIMENSION, (cluster or 1, 1, 1))
    config = Config((grid, 1, 1, block, 1, 1, 0), None, c.pointer(attribute), bool(cluster))
    call("cuLaunchKernelEx", c.byref(config), function(cubin, entry), table, None)
    deadline = time.monotonic() + PATIENCE_S
    while (status := library().cuStreamQuery(None)) == NOT_READY:
        if time.monotonic() > deadline:
            raise Stopped("hang")
    check(status)
    for pointer, (address, size) in zip(pointers, spans, strict=True):
        call("cuMemcpyDtoH_v2", address, pointer, size)
        call("cuMemFree_v2", pointer)
    return hosts
