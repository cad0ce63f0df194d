"""Descriptors that need more than a plain tiled tensor map."""

import ml_dtypes
import numpy as np
import pytest

import tilesim

triton = pytest.importorskip("triton")
import triton.language as tl  # noqa: E402
from triton.experimental import gluon  # noqa: E402
from triton.experimental.gluon import language as gl  # noqa: E402
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma  # noqa: E402
from triton.experimental.gluon.nvidia.hopper import TensorDescriptorIm2Col  # noqa: E402
from triton.tools.tensor_descriptor import TensorDescriptor  # noqa: E402
from triton_kernels import Tensor, allocate  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error::tilesim.KernelWarning")


@gluon.jit
def one_tap(image, out):
    pixels = gl.allocate_shared_memory(gl.float32, [16, 32], image.layout)
    landed = gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout())
    mbarrier.init(landed, count=1)
    mbarrier.expect(landed, 2048)
    tma.async_load_im2col(image, [0, -1, 0, 0], [0, 1], landed, pixels)
    mbarrier.wait(landed, 0)
    layout: gl.constexpr = gl.BlockedLayout([1, 1], [1, 32], [4, 1], [1, 0])
    rows = gl.arange(0, 16, gl.SliceLayout(1, layout))[:, None]
    columns = gl.arange(0, 32, gl.SliceLayout(0, layout))[None, :]
    gl.store(out + 32 * rows + columns, pixels.load(layout))


def test_an_im2col_descriptor_has_its_corners_and_strides():
    x = np.arange(2 * 4 * 5 * 32, dtype=np.float32).reshape(2, 4, 5, 32)
    out, layout = np.zeros((2, 4, 2, 32), "f4"), gl.NVMMASharedLayout(128, 32, rank=2)
    corners = {"pixel_box_lower_corner": [-1, 0], "pixel_box_upper_corner": [-1, -1]}
    image = TensorDescriptorIm2Col.from_tensor(
        Tensor(x), [16, 32], layout, element_strides=[1, 1, 2, 1], **corners
    )
    with tilesim.emulate("h100"):
        one_tap[(1,)](image, Tensor(out))
    np.testing.assert_array_equal(out, np.pad(x, ((0, 0), (1, 0), (0, 0), (0, 0)))[:, :4, 1::2])


@triton.jit
def mixed_product(a, b, out, ON_DEVICE: tl.constexpr):
    if ON_DEVICE:
        b = tl.make_tensor_descriptor(b, [128, 64], [64, 1], [128, 64])
    i = tl.arange(0, 128)
    scale = tl.full([128, 4], 127, tl.uint8)
    result = tl.dot_scaled(a.load([0, 0]), scale, "e4m3", b.load([0, 0]).T, scale, "e2m1")
    tl.store(out + 128 * i[:, None] + i, result)


@pytest.mark.parametrize("on_device", [False, True])
def test_the_4_bit_operand_of_a_mixed_product_is_padded(on_device):
    random, out = np.random.default_rng(0), np.zeros((128, 128), np.float32)
    a = random.integers(-2, 3, (128, 128)).astype(ml_dtypes.float8_e4m3fn)
    codes = random.integers(0, 16, (128, 128), np.uint8)
    b = Tensor(codes[:, ::2] | codes[:, 1::2] << 4)
    b = b if on_device else TensorDescriptor.from_tensor(b, [128, 64])
    triton.set_allocator(allocate)
    with tilesim.emulate("b200") as run:
        lhs = TensorDescriptor.from_tensor(Tensor(a), [128, 128])
        mixed_product[(1,)](lhs, b, Tensor(out), on_device)
    assert "kind::mxf8f6f4" in run.launches[0].module
    expected = a.astype("f4") @ codes.view(ml_dtypes.float4_e2m1fn).astype("f4").T
    np.testing.assert_array_equal(out, expected)
