"""What Triton compiles otherwise for an A100 and an RTX 5090."""

import ml_dtypes
import numpy as np
import pytest

import tilesim

triton = pytest.importorskip("triton")

import triton_kernels  # noqa: E402
from triton import language as tl  # noqa: E402
from triton.tools.tensor_descriptor import TensorDescriptor  # noqa: E402
from triton_kernels import Tensor  # noqa: E402


@triton.jit
def corner(source, out):
    index = tl.arange(0, 16)
    tl.store(out + index[:, None] * 16 + index[None, :], source.load([0, 0]))


@triton.jit
def count(totals, size):
    index = tl.arange(0, 8)
    tl.atomic_add(totals + index, 1.0, mask=index < size)


@pytest.mark.parametrize(("padding", "fill"), [("zero", 0), ("nan", np.nan)])
def test_a_descriptor_without_tma_is_padded_by_masks(padding, fill):
    matrix = np.arange(120, dtype=np.float32).reshape(10, 12)
    out = Tensor(np.ones((16, 16), np.float32))
    with tilesim.emulate("a100"):
        corner[(1,)](TensorDescriptor.from_tensor(Tensor(matrix), [16, 16], padding), out)
    np.testing.assert_array_equal(out.array, np.pad(matrix, [(0, 6), (0, 4)], constant_values=fill))


@pytest.mark.parametrize("target", ["a100", "rtx5090"])
def test_a_pipelined_matmul_with_mma_sync(target):
    a, b = np.random.default_rng(0).integers(-3, 4, (2, 64, 192)).astype(np.float16)
    tensors = [Tensor(one) for one in (a, b, np.zeros((64, 64), np.float16))]
    maps = [TensorDescriptor.from_tensor(one, [64, 64]) for one in tensors]
    with tilesim.emulate(target, require="deterministic") as run:
        triton_kernels.persistent_matmul[(1,)](*maps, 64, 64, 192, 64, False, False)
    np.testing.assert_array_equal(tensors[2].array, a @ b.T)
    assert "mma.sync" in run.launches[0].module


def test_a_bf16_atomic_may_take_the_word_of_the_last_element_but_no_more():
    memory = np.full(8, 5, ml_dtypes.bfloat16)
    with tilesim.emulate("a100") as run:
        count[(3,)](Tensor(memory[:5]), 5)
        with pytest.raises(tilesim.KernelError, match="out-of-bounds"):
            count[(3,)](Tensor(memory[:5]), 6)
    assert memory.tolist() == [8] * 5 + [5] * 3
    assert "cas.b32" in run.launches[0].module


@pytest.mark.parametrize(("target", "most"), [("a100", 1), ("b300", 16), ("rtx5090", 8)])
def test_the_driver_knows_the_largest_cluster(target, most):
    x = Tensor(np.ones(32, np.float32))
    with tilesim.emulate(target):
        kernel = triton_kernels.double[(1,)](x, x, 32)
        fitting = triton.runtime.driver.active.utils.cuOccupancyMaxActiveClusters
        assert fitting(kernel.function, 0, most) > 0 == fitting(kernel.function, 0, 2 * most)
