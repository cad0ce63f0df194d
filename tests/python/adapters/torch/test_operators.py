"""PyTorch's own operators give what they give on a GPU."""

import operator_probes as probes
import pytest
import torch
import triton
import triton.language as tl
from torch.nn.attention import SDPBackend, sdpa_kernel

import tilesim


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_halves_are_accumulated_in_float32_and_rounded_once(dtype, monkeypatch):
    with tilesim.emulate("h100"):
        got = {name: probes.results(one)[0] for name, one in probes.half_precision(dtype).items()}
        normal = probes.normal
        monkeypatch.setattr(
            probes,
            "normal",
            lambda *shape, **how: normal(*shape, **how | {"dtype": dtype}).double(),
        )
        exact = probes.half_precision(torch.float64)
        # These are several operators, each of which rounds.
        for name in exact.keys() - {"mm into float32", "cross_entropy"}:
            want = probes.results(exact[name])[0]
            half_a_unit = torch.finfo(dtype).eps / 2 * want.abs()
            slack = 1e-5 * want.abs().max()
            assert got[name].dtype == dtype, name
            assert ((got[name] - want).abs() <= half_a_unit + slack).all(), name


def test_an_operator_that_the_cpu_lacks_for_halves_runs_in_float32():
    with tilesim.emulate("h100"):
        x = torch.ones(1, 1, 2, 2, 2, device="cuda", dtype=torch.half)
        assert torch.nn.functional.avg_pool3d(x, 2).tolist() == [[[[[1]]]]]


def test_operands_of_two_types_are_still_refused():
    with tilesim.emulate("h100"), pytest.raises(RuntimeError, match="same dtype"):
        x = torch.ones(2, 2, device="cuda")
        x.half() @ x


def test_a_norms_running_statistics_are_updated():
    with tilesim.emulate("h100"):
        norm = torch.nn.BatchNorm1d(1, momentum=0.5).cuda().half()
        norm(torch.tensor([[1.0], [3.0]], device="cuda").half())
        assert (norm.running_mean.item(), norm.running_var.item()) == (1, 1.5)


def test_autocast_casts_only_while_it_is_on():
    with tilesim.emulate("h100"):
        x = torch.ones(2, 2, device="cuda")
        with torch.autocast("cuda", torch.bfloat16):
            assert (x @ x).dtype == torch.bfloat16 and (x @ x).softmax(0).dtype == torch.float32
            assert (x.cpu() @ x.cpu()).dtype == torch.float32
            with torch.autocast("cuda", enabled=False):
                assert (x @ x).dtype == torch.float32
            with pytest.raises(RuntimeError, match="unsafe to autocast"):
                torch.nn.functional.binary_cross_entropy(x, x)
        assert (x @ x).dtype == torch.float32


def test_calls_that_only_a_gpu_takes_run():
    with tilesim.emulate("h100"):
        experts = torch.tensor([0, 2, 2], device="cuda")
        counts = experts.histc(3, 0, 2)
        assert (counts.dtype, counts.tolist()) == (torch.int64, [1, 0, 2])
        x = torch.ones(1, 1, 4, 8, device="cuda", dtype=torch.half)
        assert torch.fft.irfft(torch.fft.rfft(x)).equal(x)
        with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
            assert torch.nn.functional.scaled_dot_product_attention(x, x, x).equal(x)


@triton.jit
def matmul(a, b, out, N: tl.constexpr):
    at = tl.arange(0, N)[:, None] * N + tl.arange(0, N)[None, :]
    tl.store(out + at, tl.dot(tl.load(a + at), tl.load(b + at)))


@pytest.mark.parametrize("target", ["h100", "b200"])
def test_a_half_precision_matmul_has_the_bits_of_a_kernels(target):
    with tilesim.emulate(target):
        a, b = (probes.normal(64, 64, dtype=torch.half, seed=seed) for seed in (0, 1))
        matmul[(1,)](a, b, sums := torch.empty(64, 64, device="cuda"), 64)
        assert torch.mm(a, b, out_dtype=torch.float32).equal(sums)
        assert not (a.float() @ b.float()).equal(sums)
        assert (a[None] @ b.expand(2, 64, 64))[1].equal(sums.half())
        assert a.clone().addmm_(a, b, beta=2, alpha=0.5).equal((0.5 * sums + 2 * a).half())
        short = torch.mm(a[:, :5], b[:5], out=a.new_empty(0))
        torch.testing.assert_close(short, (a[:, :5].float() @ b[:5].float()).half())
