"""What differs between kernels under JAX and under PyTorch. Only the one in use is imported."""

import contextlib
import copy
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import ml_dtypes
import numpy as np
import numpy.typing as npt

from tilesim._run import emulate


class Jax:
    def call(self, kernel: Callable[..., Any], inputs: Sequence[Any]) -> tuple[Sequence[Any], Any]:
        """Returns the inputs as they were before the call, and its result."""
        import jax

        return inputs, jax.tree.map(np.asarray, jax.jit(kernel)(*inputs))

    def judging(self, target: str) -> contextlib.AbstractContextManager[Any]:
        """Goes around the reference and the comparison."""
        return contextlib.nullcontext()

    def leaves(self, tree: Any) -> list[Any]:
        import jax

        return jax.tree.leaves(tree)


class Torch:
    def call(self, kernel: Callable[..., Any], inputs: Sequence[Any]) -> tuple[Sequence[Any], Any]:
        import torch

        # A kernel may work in place. With one memo, views of one storage stay that.
        memo: dict[int, Any] = {}

        def copied(value: Any) -> Any:
            if isinstance(value, torch.Tensor):
                return copy.deepcopy(value.detach(), memo).requires_grad_(value.requires_grad)
            if type(value) in (list, tuple):
                return type(value)(map(copied, value))
            return {k: copied(v) for k, v in value.items()} if type(value) is dict else value

        return [copied(one) for one in inputs], kernel(*inputs)

    def judging(self, target: str) -> contextlib.AbstractContextManager[Any]:
        """The reference may use "cuda", and its operators round as on a GPU."""
        return emulate(target, checks="off", keep_inputs=False)

    def leaves(self, tree: Any) -> list[Any]:
        if isinstance(tree, Mapping):
            tree = [tree[key] for key in sorted(tree, key=str)]
        if isinstance(tree, list | tuple):
            return [leaf for part in tree for leaf in self.leaves(part)]
        return [] if tree is None else [tree]


def framework_of(inputs: Sequence[Any]) -> Jax | Torch:
    is_torch_alone = sys.modules.get("torch") and not sys.modules.get("jax")
    return Torch() if is_torch_alone or any(map(_is_tensor, Torch().leaves(inputs))) else Jax()


def _is_tensor(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def _name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def epsilon(value: Any) -> float:
    """Of an array's type, or 0 if that is exact."""
    name = _name(getattr(value, "dtype", "bool")).replace("complex32", "float16")
    with contextlib.suppress(TypeError, ValueError):
        finfo: Any = ml_dtypes.finfo
        return float(finfo(getattr(ml_dtypes, name, name)).eps)
    return 0


def to_numpy(value: Any) -> npt.NDArray[Any]:
    """A type that packs several numbers into an element comes as its bits."""
    if not _is_tensor(value):
        return np.asarray(value)
    import torch

    tensor = value.detach().cpu().to_dense()
    tensor = tensor.to(torch.complex64) if tensor.dtype == torch.complex32 else tensor
    with contextlib.suppress(TypeError):
        return np.asarray(tensor.numpy(force=True))
    bits = tensor.view(getattr(torch, f"uint{8 * tensor.element_size()}")).numpy()
    return np.asarray(bits.view(getattr(ml_dtypes, _name(tensor.dtype), bits.dtype)))
