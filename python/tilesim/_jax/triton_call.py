"""Runs `jax_triton.triton_call`, with stand-ins for the classes of jaxlib's CUDA plugin.

jax-triton compiles with Triton's wheel by itself. The stand-ins follow `jaxlib/gpu/triton.cc`.
"""

import contextlib
import contextvars
import ctypes
import dataclasses
import functools
import os
import types
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import jax
from jax_triton import triton_lib

from tilesim._call import Param, tensor_map
from tilesim._jax.lines import Source, current_source
from tilesim._jax.private import hlo, mlir
from tilesim._jax.ptx_calls import Kernel, PtxCalls, emitted_by, refusal
from tilesim._launch import Producer

PACKAGE = os.path.dirname(triton_lib.__file__) + os.sep
PRIMITIVE = triton_lib.triton_kernel_call_p

_SCALARS: dict[str, Any] = {
    "B": ctypes.c_bool,
    "i1": ctypes.c_bool,
    "i32": ctypes.c_int32,
    "u32": ctypes.c_uint32,
    "i64": ctypes.c_int64,
    "u64": ctypes.c_uint64,
    "fp32": ctypes.c_float,
    "fp64": ctypes.c_double,
}


@dataclasses.dataclass(frozen=True)
class _Array:
    bytes_to_zero: int
    divisibility: int


@dataclasses.dataclass(frozen=True)
class _Descriptor:
    elem_type: int
    swizzle: int
    shape: Sequence[int]
    strides: Sequence[int]
    block_shape: Sequence[int]
    oob_fill: int

    def over(self, base: Param) -> Param:
        width = jax.numpy.dtype(base["dtype"]).itemsize
        return tensor_map(
            base,
            self.shape,
            [stride * width for stride in self.strides[:-1]],
            self.block_shape,
            swizzle=16 << self.swizzle,
            fill_nan=bool(self.oob_fill),
            element_type=self.elem_type,
        )


@dataclasses.dataclass(frozen=True)
class _Call:
    kernel: Kernel
    x: int
    y: int
    z: int
    params: Sequence[_Array | _Descriptor | Param]
    config: str | None = None

    def to_proto(self, *_: object) -> bytes:
        _made.get().append(self)
        return b""

    def bound(self, pointers: Sequence[Param]) -> list[Param]:
        """The parameters take XLA's buffers in their order, whatever the signature says."""
        buffers, params = iter(pointers), list[Param]()
        for param in self.params:
            if isinstance(param, _Descriptor):
                params.append(param.over(next(buffers)))
            else:
                params.append(next(buffers) if isinstance(param, _Array) else param)
        return params

    def zeroed(self) -> list[int]:
        """By their places among the operands and the results."""
        arrays = [param for param in self.params if isinstance(param, _Array | _Descriptor)]
        return [
            at for at, one in enumerate(arrays) if isinstance(one, _Array) and one.bytes_to_zero
        ]


@dataclasses.dataclass(frozen=True)
class _AutotunedCall:
    name: str
    configs: Sequence[tuple[_Call, str]]
    aliases: object

    def to_proto(self, *_: object) -> bytes:
        _made.get().extend(dataclasses.replace(call, config=text) for call, text in self.configs)
        return b""


_made = contextvars.ContextVar[list[_Call]]("made")
"""One for each config of the call that is being lowered."""


def _kernel(
    name: str, warps: int, ctas: int, shared: int, ptx: str, _ir: str, _arch: int, *scratch: int
) -> Kernel:
    return Kernel(ptx, name, warps, ctas, shared, scratch[0] if scratch else 0)


def _scalar(value: object, dtype: str) -> Param:
    if dtype not in _SCALARS:
        raise ValueError(f"unknown dtype: {dtype}")
    return {"bytes": list(bytes(_SCALARS[dtype](value)))}


def lower(calls: PtxCalls, ctx: Any, *operands: Any, **params: Any) -> Any:
    rule = mlir._platform_specific_lowerings["cuda"][PRIMITIVE].rule
    with _plugin(calls) as made, emitted_by(rule, ctx, operands, params) as ops:
        (op,) = (op for op in ops if "call_target_name" in op.attributes)
        aliases = [
            (alias.operand_index, next(iter(alias.output_tuple_indices), 0))
            for alias in map(hlo.OutputOperandAlias, op.output_operand_aliases or ())
        ]
    fitting = [call for call in made if call.kernel.shared_bytes <= calls.most_shared_bytes]
    if not fitting:
        # The words are jaxlib's.
        sizes = min(call.kernel.shared_bytes for call in made), calls.most_shared_bytes
        cause = "Shared memory requested ({} b) exceeds device resources ({} b)".format(*sizes)
        raise refusal("INVALID_ARGUMENT", cause)
    function = triton_lib.TritonFunction(params["fn"])
    token = current_source.set(_source(function, ctx, params["in_tree"], aliases))
    try:
        producer: Producer = "gluon" if function.fn.is_gluon() else "triton"
        emit = functools.partial(_emit, calls, ctx, operands, aliases, producer)
        # An autotuner tries each config once. All are equally fast here, so the first is taken.
        for call in fitting[1:] if calls.device.autotune == "all" else ():
            emit(call, is_trial=True)
        return emit(fitting[0], is_trial=False)
    finally:
        current_source.reset(token)


@contextlib.contextmanager
def _plugin(calls: PtxCalls) -> Iterator[list[_Call]]:
    plugin = types.SimpleNamespace(
        TritonKernel=_kernel,
        TritonKernelCall=_Call,
        TritonAutotunedKernelCall=_AutotunedCall,
        create_array_parameter=_Array,
        create_scalar_parameter=_scalar,
        create_tma_descriptor_parameter=_Descriptor,
        get_compute_capability=lambda _: calls.capability,
    )
    # A real GPU must not find our stand-ins in the function's cache.
    cache = property(lambda function: vars(function.fn).setdefault("_emulated_kernels", {}))
    token = _made.set([])
    try:
        with (
            mock.patch.object(triton_lib, "triton_kernel_call_lib", plugin),
            mock.patch.object(triton_lib.TritonFunction, "_kernel_cache", cache),
        ):
            yield _made.get()
    finally:
        _made.reset(token)


def _source(function: Any, ctx: Any, tree: Any, aliases: Sequence[tuple[int, int]]) -> Source:
    """Arrays get the names of the kernel's parameters."""
    inputs, outputs = list[str](), dict[int, str]()
    arguments = tree.unflatten(ctx.avals_in)
    for name, argument in zip(function.non_constexpr_param_names, arguments, strict=True):
        if isinstance(argument, triton_lib._OutputPlaceholder):
            outputs[argument.ordinal] = name
        for path, _ in jax.tree.leaves_with_path(argument):
            inputs.append(name + jax.tree_util.keystr(path).removesuffix(".base"))
    names: list[str | None] = list(inputs)
    for operand, result in aliases:
        outputs[result], names[operand] = inputs[operand], None
    return Source(function.name, names, [outputs.get(at) for at in range(len(ctx.avals_out))])


def _emit(
    calls: PtxCalls,
    ctx: Any,
    operands: Sequence[Any],
    aliases: Sequence[tuple[int, int]],
    producer: Producer,
    call: _Call,
    *,
    is_trial: bool,
) -> Any:
    operands, aliases, avals, count = (
        list(operands),
        list(aliases),
        list(ctx.avals_in),
        len(operands),
    )
    for at in call.zeroed():
        aval = [*ctx.avals_in, *ctx.avals_out][at]
        zeros = mlir.full_like_aval(ctx, 0, aval)
        if at < count:
            operands[at] = zeros
        else:
            aliases.append((len(operands), at - count))
            operands.append(zeros)
            avals.append(aval)
    ctx = ctx.replace(avals_in=avals)

    def params(pointers: Sequence[Param]) -> list[Param]:
        return call.bound([*pointers[:count], *pointers[len(operands) :]])

    grid = call.x, call.y, call.z
    launch = calls.describe(ctx, call.kernel, grid, aliases, params, producer)
    note = call.config and f"the autotuner's config is {call.config}"
    return calls.emit(ctx, operands, launch, note, runs_once=is_trial)
