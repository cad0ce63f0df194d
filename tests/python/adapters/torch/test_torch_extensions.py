"""CUDA C++ that PyTorch builds, and TileLang, inside `emulate`."""

import os
import pathlib
import sys

import pytest

import tilesim

torch = pytest.importorskip("torch")

EXTENSION = """
#include <ATen/cuda/CUDAContext.h>
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAGuard.h>

__global__ void shift_kernel(float *out, const float *x, int by) { out[threadIdx.x] += x[threadIdx.x + by]; }

torch::Tensor shift(torch::Tensor x, int by) {
    TORCH_CHECK(x.is_cuda() && x.device().type() == torch::kCUDA, "x must be a CUDA tensor");
    const c10::cuda::CUDAGuard guard(x.device());
    auto out = torch::empty({4}, x.options());
    auto stream = at::cuda::getCurrentCUDAStream();
    C10_CUDA_CHECK(cudaMemsetAsync(out.data_ptr(), 0, out.nbytes(), stream));
    shift_kernel<<<1, 4, 0, stream>>>(out.data_ptr<float>(), x.data_ptr<float>(), by);
    C10_CUDA_KERNEL_LAUNCH_CHECK();
    return out;
}
"""  # noqa: E501


def test_an_extension_runs_on_the_tensors_of_each_block(tmp_path, monkeypatch):
    from torch.utils.cpp_extension import load_inline

    monkeypatch.setenv("PATH", str(pathlib.Path(sys.executable).parent), prepend=os.pathsep)
    with tilesim.emulate("h100") as run:
        declaration = "torch::Tensor shift(torch::Tensor x, int by);"
        options = {"functions": ["shift"], "build_directory": str(tmp_path)}
        module = load_inline("shifts", declaration, EXTENSION, **options)
        out = module.shift(torch.arange(6.0, device="cuda"), 2)
        assert out.is_cuda and out.tolist() == [2, 3, 4, 5]
    (launch,) = run.launches
    assert (launch.name, launch.call_site.file) == ("shift_kernel", __file__)
    assert launch.verdict.deterministic and launch.inspect().findings == []

    with tilesim.emulate("h100"):
        for x, by, kind in [
            (torch.arange(6.0, device="cuda"), 3, "out-of-bounds"),
            (torch.empty(6, device="cuda"), 0, "uninitialized"),
            (torch.arange(6.0), 0, "out-of-bounds"),
        ]:
            with pytest.raises(tilesim.KernelError) as raised:
                module.shift(x, by)
            assert raised.value.kind == kind and "shift_kernel" in str(raised.value)
            assert raised.value.file.endswith("cuda.cu")
        assert module.shift(torch.ones(4, device="cuda"), 0).tolist() == [1] * 4
    with pytest.raises(RuntimeError, match="call it inside such a block"):
        module.shift(torch.ones(4), 0)


TILELANG = """
import tilelang
import tilelang.language as T
import torch

@tilelang.jit(out_idx=[-1], execution_backend="tvm_ffi")
def matmul(size):
    shape, half = (size, size), "float16"

    @T.prim_func
    def gemm(a: T.Tensor(shape, half), b: T.Tensor(shape, half), c: T.Tensor(shape, half)):
        with T.Kernel(size // 64, size // 64, threads=128) as (x, y):
            left, right = T.alloc_shared((64, 32), "float16"), T.alloc_shared((32, 64), "float16")
            sums = T.alloc_fragment((64, 64), "float")
            T.clear(sums)
            for k in T.Pipelined(size // 32, num_stages=2):
                T.copy(a[y * 64, k * 32], left)
                T.copy(b[k * 32, x * 64], right)
                T.gemm(left, right, sums)
            T.copy(sums, c[y * 64, x * 64])

    return gemm

a, b = (torch.randint(-3, 4, (128, 128)).half().cuda() for _ in range(2))
kernel = matmul(128)
assert torch.equal(kernel(a, b).cpu().float(), a.cpu().float() @ b.cpu().float())
print("right")
kernel(torch.empty_like(a), b)
"""


def test_a_tilelang_gemm_is_right_and_its_findings_name_python(tmp_path, monkeypatch):
    from processes import run_module

    monkeypatch.setenv("TILELANG_CACHE_DIR", str(tmp_path / "cache"))
    status, out, error = run_module(tmp_path, TILELANG, "--target", "h100", "script.py")
    assert (status, out.splitlines()[-1]) == (1, "right"), error
    assert "error[uninitialized]" in error and "T.copy(sums, c[y * 64, x * 64])" in error
    assert "2 launches checked, 1 error, 0 warnings, 1 proved" in error
