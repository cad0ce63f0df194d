"""Triton's real compiler, with tilesim as its GPU."""

import runpy
import shutil
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
from small_kernels import line_of

import tilesim

triton = pytest.importorskip("triton")
import triton_kernels as kernels  # noqa: E402
from triton.tools.tensor_descriptor import TensorDescriptor  # noqa: E402
from triton_kernels import Tensor  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error::tilesim.KernelWarning")
both = pytest.mark.parametrize("target", ["h100", "b200"])
specialized = pytest.mark.parametrize("specialize", [False, True])


def normal(dtype, *shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def described(array, *block):
    return TensorDescriptor.from_tensor(Tensor(array), list(block))


def rows_of_a_block(target, specialize):
    """On Hopper, Triton 3.9 fails to split a host descriptor's 128 rows between two warpgroups."""
    return 64 if specialize and target == "h100" else 128


def assert_is_specialized(run, specialize):
    assert (
        "setmaxnreg" in run.launches[0].module or "brx.idx" in run.launches[0].module
    ) == specialize


@both
def test_softmax(target):
    x = normal(np.float32, 5, 781)
    out = np.empty_like(x)
    with tilesim.emulate(target):
        kernels.softmax[(5,)](Tensor(x), Tensor(out), 781, BLOCK=1024)
    weights = np.exp(x.astype(np.float64))
    np.testing.assert_allclose(out, weights / weights.sum(1, keepdims=True), rtol=2e-6)


@both
def test_layer_norm(target):
    x, (scale, shift) = normal(ml_dtypes.bfloat16, 3, 1000), normal(np.float32, 2, 1000, seed=1)
    out = np.empty(x.shape, np.float32)
    with tilesim.emulate(target):
        kernels.layer_norm[(3,)](*map(Tensor, (x, scale, shift, out)), 1000, 1e-5, BLOCK=256)
    x = x.astype(np.float64)
    expected = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5)
    np.testing.assert_allclose(out, expected * scale + shift, atol=1e-5)


def small_integers(*shape, seed):
    return np.random.default_rng(seed).integers(-2, 3, shape).astype(np.float16)


@both
@specialized
def test_persistent_matmul(target, specialize):
    (m, n, k), out = (328, 200, 264), np.zeros((328, 200), np.float16)
    a, b = small_integers(m, k, seed=0), small_integers(n, k, seed=1)
    tile = rows_of_a_block(target, specialize)
    maps = described(a, tile, 64), described(b, tile, 64), described(out, tile, tile)
    with tilesim.emulate(target) as run:
        # Triton specialises a flattened loop on Blackwell only.
        flatten = specialize and target == "b200"
        kernels.persistent_matmul[(2,)](*maps, m, n, k, tile, specialize, flatten)
    np.testing.assert_array_equal(out, a.astype(np.float32) @ b.T.astype(np.float32))
    assert_is_specialized(run, specialize)


@both
@specialized
def test_tensor_maps_built_on_the_device(target, specialize):
    (m, n, k), out = (200, 136, 320), np.zeros((200, 136), np.float16)
    a, b = small_integers(m, k, seed=0), small_integers(n, k, seed=1)
    triton.set_allocator(kernels.allocate)
    with tilesim.emulate(target) as run:
        launch = kernels.matmul_with_own_maps[(2, 2)]
        launch(*map(Tensor, (a, b, out)), m, n, k, TILE=128, SPECIALIZE=specialize)
    np.testing.assert_array_equal(out, a.astype(np.float32) @ b.T.astype(np.float32))
    assert_is_specialized(run, specialize)


@pytest.mark.parametrize(
    ("target", "kind", "specialize"),
    [
        ("h100", "e4m3", False),
        ("b200", "e4m3", False),
        ("b200", "e2m1", False),
        ("b200", "e4m3", True),
    ],
)
def test_block_scaled_matmul(target, kind, specialize):
    random, k, packing = np.random.default_rng(0), 512, 1 + (kind == "e2m1")
    dtype = ml_dtypes.float4_e2m1fn if packing == 2 else ml_dtypes.float8_e4m3fn
    values = random.choice([-3, -1, 0, 0.5, 2], (2, 128, k)).astype(dtype)
    scales = random.integers(126, 129, (2, 128, k // 32), dtype=np.uint8)
    bits = values.view(np.uint8)
    stored = bits[..., ::2] | bits[..., 1::2] << 4 if packing == 2 else values
    out = np.zeros((128, 128), np.float32)
    a, b = (described(side, 128, 128 // packing) for side in stored)
    with tilesim.emulate(target) as run:
        operands = a, Tensor(scales[0]), b, Tensor(scales[1]), Tensor(out)
        kernels.scaled_matmul[(1,)](*operands, k, kind, packing, specialize)
    left, right = values.astype(np.float64) * np.repeat(2.0 ** (scales - 127.0), 32, axis=2)
    np.testing.assert_array_equal(out, left @ right.T)
    assert ("block_scale" in run.launches[0].module) == (target == "b200")
    assert_is_specialized(run, specialize)


@both
@specialized
def test_attention(target, specialize):
    (q, k, v), out = normal(np.float16, 3, 256, 64), np.zeros((256, 64), np.float16)
    rows = rows_of_a_block(target, specialize)
    maps = (
        described(q, rows, 64),
        described(k, 64, 64),
        described(v, 64, 64),
        described(out, rows, 64),
    )
    with tilesim.emulate(target) as run:
        kernels.attention[(256 // rows,)](*maps, 256, ROWS=rows, SPECIALIZE=specialize)
    weights = np.tril(np.exp(q.astype(np.float64) @ k.T.astype(np.float64) / 8))
    np.testing.assert_allclose(out, weights / weights.sum(1, keepdims=True) @ v, atol=3e-3)
    assert_is_specialized(run, specialize)


def test_a_missing_mask_is_reported_at_its_python_line():
    x, out = np.ones(100, np.float32), np.zeros(128, np.float32)
    with tilesim.emulate("h100"), pytest.raises(tilesim.KernelError) as raised:
        kernels.double[(1,)](Tensor(x), Tensor(out), BLOCK=128)
    error = raised.value
    assert (error.kind, error.finding.buffer, error.finding.index) == ("out-of-bounds", "x", (100,))
    assert (error.file, error.line) == (kernels.__file__, line_of("unmasked", kernels.__file__))
    assert not out.any()


def test_a_copied_kernel_is_reported_in_its_own_file(tmp_path):
    for name in ("original.py", "copied.py"):
        path = shutil.copy(kernels.__file__, tmp_path / name)
        double, x = runpy.run_path(str(path))["double"], Tensor(np.ones(100, np.float32))
        with tilesim.emulate("h100"), pytest.raises(tilesim.KernelError) as raised:
            double[(1,)](x, x, BLOCK=128)
        assert raised.value.file == str(path)


def test_prints_and_assertions(capfd):
    x = Tensor(np.array([7, 9], np.int32))
    with tilesim.emulate("h100"):
        kernels.talk[(2,)](x, 10, num_warps=1)
        with pytest.raises(tilesim.KernelError, match="too large") as raised:
            kernels.talk[(2,)](x, 8, num_warps=1)
    assert raised.value.line == line_of("asserts", kernels.__file__)
    assert "pid (1, 0, 0) idx () value: 9\n" in capfd.readouterr().out


def test_an_autotuner_checks_every_config():
    configs = [triton.Config({"BLOCK": block}) for block in (64, 128)]
    tuned = triton.autotune(configs, key=[])(kernels.double)
    x, out = Tensor(np.ones(64, np.float32)), Tensor(np.zeros(64, np.float32))
    with tilesim.emulate("b200") as run, pytest.raises(tilesim.KernelError):
        tuned[(1,)](x, out)
    assert [finding.kind for finding in run.findings] == ["out-of-bounds"] and out.array.all()


def test_triton_may_be_imported_inside_the_block(tmp_path):
    (tmp_path / "script.py").write_text(
        f"import sys; sys.path.insert(0, {kernels.__file__.removesuffix('triton_kernels.py')!r})\n"
        "import numpy as np\nfrom triton_kernels import Tensor, double\n"
        "x = np.ones(64, np.float32)\n"
        "double[(1,)](Tensor(x), Tensor(x), BLOCK=64, num_warps=1)\nprint(x.sum())"
    )
    command = [sys.executable, "-m", "tilesim", "--target", "h100", tmp_path / "script.py"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.stdout == "128.0\n", done.stderr


def test_pytorch_tensors_and_their_views():
    torch = pytest.importorskip("torch")
    whole = torch.arange(256, dtype=torch.bfloat16)
    with tilesim.emulate("b200"):
        kernels.double[(1,)](whole[3:131][:128], whole[128:][3:], BLOCK=64, num_warps=1)
    assert whole[131:195].tolist() == list(range(6, 134, 2)) and whole[195] == 195
