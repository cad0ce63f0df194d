"""`torch.autocast("cuda")`, whose own kernels would leave our tensors as they are.

The lists are those of "CUDA op-specific behavior" in the manual of `torch.amp`. A kernel for each
operator goes under a dispatch key that nothing else uses, so the casts reach composite operators.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from tilesim._device import Device
from tilesim._torch.placement import Patch, gpu_of, tensors_in

type Policy = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]

_KEY_NAME = "AutocastIPU"
_KEY = torch._C._parse_dispatch_key(_KEY_NAME)

_LOWER = """
    _convolution conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d.input
    conv_transpose3d.input convolution prelu addmm addmv addr matmul einsum mm mv linalg_vecdot
    linear addbmm baddbmm bmm chain_matmul linalg_multi_dot lstm_cell gru_cell rnn_tanh_cell
    rnn_relu_cell scaled_dot_product_attention lstm.input lstm.data gru.input gru.data
    rnn_tanh.input rnn_tanh.data rnn_relu.input rnn_relu.data
"""
_FLOAT32 = """
    acos asin cosh erfinv exp expm1 log log10 log2 log1p reciprocal rsqrt sinh tan softplus
    pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar layer_norm native_layer_norm rms_norm group_norm
    frobenius_norm.dim nuclear_norm nuclear_norm.dim cosine_similarity poisson_nll_loss
    cosine_embedding_loss nll_loss nll_loss2d hinge_embedding_loss kl_div l1_loss smooth_l1_loss
    huber_loss mse_loss margin_ranking_loss multilabel_margin_loss soft_margin_loss
    triplet_margin_loss multi_margin_loss binary_cross_entropy_with_logits dist pdist cdist renorm
    logsumexp upsample_nearest1d upsample_nearest2d upsample_nearest3d _upsample_nearest_exact1d
    _upsample_nearest_exact2d _upsample_nearest_exact3d upsample_linear1d upsample_bilinear2d
    _upsample_bilinear2d_aa upsample_trilinear3d upsample_bicubic2d _upsample_bicubic2d_aa
    norm.Scalar norm.ScalarOpt_dim
"""
_FLOAT32_UNLESS_TOLD = """
    prod prod.dim_int softmax.int log_softmax.int cumprod cumsum sum sum.dim_IntList
    linalg_vector_norm linalg_matrix_norm linalg_matrix_norm.str_ord
"""
_WIDEST = (
    "addcdiv addcmul atan2 bilinear cross dot vdot grid_sampler index_put tensordot scatter_add"
)

_libraries: list[Any] = []


def patches(_: Device) -> Iterator[Patch]:
    undo = contextlib.ExitStack()
    undo.callback(_unregister)
    yield undo


def _unregister() -> None:
    while _libraries:
        _libraries.pop()._destroy()


def call(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Calls one of PyTorch's functions with autocast on."""
    if not _libraries:
        _register()
    with torch._C._IncludeDispatchKeyGuard(_KEY), torch._C._SetExcludeDispatchKeyGuard(_KEY, False):
        return func(*args, **kwargs)


def _register() -> None:
    others, library = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    _libraries.extend([others, library])
    others.fallback(torch.library.fallthrough_kernel, _KEY_NAME)
    lists: dict[str, Policy] = {
        _LOWER: lambda *_: torch.get_autocast_dtype("cuda"),
        _FLOAT32: lambda *_: torch.float32,
        _FLOAT32_UNLESS_TOLD: _float32_unless_told,
        _WIDEST: _widest,
        "binary_cross_entropy": _refuse,
    }
    for names, policy in lists.items():
        for name in names.split():
            packet, _, overload = name.partition(".")
            operator = getattr(getattr(torch.ops.aten, packet), overload or "default")
            # The lists grow with PyTorch's versions. cuDNN does the casts of recurrent layers.
            if overload in ("input", "data") or operator.has_kernel_for_dispatch_key(_CUDA):
                library.impl(name, functools.partial(_kernel, operator, policy), _KEY_NAME)


_CUDA = torch._C.DispatchKey.AutocastCUDA


def _kernel(operator: Any, policy: Policy, /, *args: Any, **kwargs: Any) -> Any:
    with torch._C._SetExcludeDispatchKeyGuard(_KEY, True):
        applies = torch.is_autocast_enabled("cuda") and any(map(_is_eligible, tensors_in(args)))
        if applies and (dtype := policy(operator, args, kwargs)) is not None:
            args = tuple(_cast(one, dtype) for one in args)
        return operator(*args, **kwargs)


def _is_eligible(tensor: Any) -> bool:
    is_narrow = tensor.is_floating_point() and tensor.dtype != torch.float64
    return is_narrow and (gpu_of(tensor) is not None or tensor.is_cuda)


def _cast(value: Any, dtype: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_cast(one, dtype) for one in value]
    return value.to(dtype) if isinstance(value, torch.Tensor) and _is_eligible(value) else value


def _float32_unless_told(_: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    is_told = any(isinstance(one, torch.dtype) for one in (*args, *kwargs.values()))
    return None if is_told else torch.float32


def _widest(_: Any, args: tuple[Any, ...], __: dict[str, Any]) -> Any:
    types = {one.dtype for one in tensors_in(args) if _is_eligible(one)}
    return torch.float32 if torch.float32 in types else None


def _refuse(*_: Any) -> None:
    # The words are PyTorch's.
    raise RuntimeError(
        "torch.nn.functional.binary_cross_entropy and torch.nn.BCELoss are unsafe to autocast."
    )
