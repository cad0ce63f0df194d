"""Makes PyTorch's operators accumulate half-precision types in float32, as its CUDA kernels do.

Many of its CPU kernels round after each step. Here they get float32 copies, and their results are
rounded once.
"""

import functools
from typing import Any

import torch

from tilesim._torch import products
from tilesim._torch.placement import tensors_in

_HALVES = (torch.float16, torch.bfloat16)

_ACCUMULATING = frozenset(
    """
    mm bmm addmm baddbmm addbmm mv addmv dot vdot addr _addmm_activation
    convolution convolution_backward
    sum nansum mean prod cumsum cumprod logcumsumexp logsumexp trace
    var std var_mean std_mean norm linalg_vector_norm renorm dist _cdist_forward
    _softmax _log_softmax _safe_softmax _softmax_backward_data _log_softmax_backward_data
    nll_loss_forward nll_loss2d_forward mse_loss smooth_l1_loss huber_loss binary_cross_entropy
    embedding_dense_backward unfold_backward im2col col2im
    avg_pool2d avg_pool3d _adaptive_avg_pool2d _adaptive_avg_pool3d
    avg_pool2d_backward avg_pool3d_backward _adaptive_avg_pool2d_backward
    upsample_nearest1d_backward upsample_nearest2d_backward upsample_nearest3d_backward
    upsample_linear1d upsample_bilinear2d upsample_bicubic2d upsample_trilinear3d
    upsample_linear1d_backward upsample_bilinear2d_backward upsample_bicubic2d_backward
    grid_sampler_2d grid_sampler_3d grid_sampler_2d_backward
    addcmul addcdiv lerp
    """.split()  # noqa: SIM905
)
_SCALING = frozenset({"add", "sub", "rsub", "div", "pow"})
"""On a GPU these keep a Python number in float32. The CPU would round it to the tensor's type."""

_NORMS = {
    "native_layer_norm": ("input", None, None),
    "native_layer_norm_backward": ("input", "weight", "bias"),
    "native_group_norm": ("input", "input", "input"),
    "native_group_norm_backward": ("input", "weight", "weight"),
    "native_batch_norm": ("input", None, None),
    "native_batch_norm_backward": ("input", "weight", "weight"),
}
"""For each result, the argument whose type it has. The statistics stay in float32."""


def run(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    name = _family(func)
    if name is None:
        return _run_or_widen(func, args, kwargs)
    if name in products.NAMES and (result := _product(func, name, args, kwargs)) is not None:
        return result
    types = {one.dtype for one in tensors_in((*args, *kwargs.values())) if one.is_floating_point()}
    if types.isdisjoint(_HALVES):
        return func(*args, **kwargs)
    if name in _NORMS:
        return _norm(func, args, _NORMS[name])
    half = types.pop()
    is_plain = name in _SCALING and not kwargs and all(map(torch.is_tensor, args))
    # With mixed types PyTorch promotes, or raises its own error.
    if types or is_plain or kwargs.get("dtype") not in (None, half):
        return func(*args, **kwargs)
    if name in ("_softmax", "_log_softmax"):
        *rest, stays_wide = args
        result = func(*map(_wide, rest), False, **kwargs)
        return result if stays_wide else result.to(half)
    return _widened(func, args, kwargs, half)


@functools.cache
def _family(func: Any) -> str | None:
    name = str(func.overloadpacket.__name__).removesuffix("_")
    return name if name in _ACCUMULATING or name in _SCALING or name in _NORMS else None


def _product(func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    sums, dtype = products.on_tensor_cores(name, args, kwargs), args[0].dtype
    # An `out_dtype` exists only on CUDA.
    if isinstance(args[-1], torch.dtype):
        dtype, factors = args[-1], {key: one for key, one in kwargs.items() if key != "out"}
        sums = func.overloadpacket(*map(_wide, args[:-1]), **factors) if sums is None else sums
    if sums is None:
        return None
    if func._schema.is_mutable:
        return _stored(kwargs.get("out", args[0]), sums)
    return sums.to(dtype)


def _run_or_widen(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    try:
        return func(*args, **kwargs)
    except (RuntimeError, NotImplementedError) as error:
        names = {"'Half'": torch.float16, "'BFloat16'": torch.bfloat16}
        half = names.get(str(error).rpartition(" not implemented for ")[2])
        # The GPU's solvers have no half-precision types either.
        if half is None or "linalg" in func.name() or func._schema.is_mutable:
            raise
    return _widened(func, args, kwargs, half)


def _wide(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.float() if value.dtype in _HALVES else value
    return torch.float32 if isinstance(value, torch.dtype) and value in _HALVES else value


def _widened(func: Any, args: Any, kwargs: dict[str, Any], half: Any) -> Any:
    result = func(*map(_wide, args), **{name: _wide(one) for name, one in kwargs.items()})
    results = result if isinstance(result, tuple) else (result,)
    if given := [kwargs[one.name] for one in func._schema.arguments if one.is_out]:
        narrow = list(map(_stored, given, results))
    elif func._schema.is_mutable:
        narrow = [args[0].copy_(result)]
    else:
        narrow = [_narrow(one, half) for one in results]
    return tuple(narrow) if isinstance(result, tuple) else narrow[0]


def _stored(out: Any, value: Any) -> Any:
    return (out if out.shape == value.shape else out.resize_(value.shape)).copy_(value)


def _narrow(value: Any, half: Any) -> Any:
    return value.to(half) if value is not None and value.dtype == torch.float32 else value


def _norm(func: Any, args: Any, likes: tuple[str | None, ...]) -> Any:
    wide = [_wide(one) for one in args]
    results = func(*wide)
    names = [one.name for one in func._schema.arguments]
    given = dict(zip(names, args, strict=False))
    for name, old, new in zip(names, args, wide, strict=False):
        if name.startswith("running_") and old is not new:
            old.copy_(new)

    def narrow(result: Any, like: str | None) -> Any:
        if like is None:
            return result
        return _narrow(result, (given["input"] if given[like] is None else given[like]).dtype)

    return tuple(map(narrow, results, likes))
