"""`torch.compile` on "cuda" tensors: Inductor's kernels run, and leave nothing behind."""

import gc
import os
import subprocess
import sys
import textwrap
import weakref

import pytest
import torch
import torch.nn.functional as F
import triton
import triton.language as tl

import tilesim

pytestmark = [
    pytest.mark.filterwarnings("ignore::DeprecationWarning"),
    pytest.mark.filterwarnings("ignore:TRITON_DEFAULT_FP_FUSION"),
]


@pytest.fixture
def run():
    with tilesim.emulate("h100") as run:
        torch.manual_seed(0)
        yield run


def normal(*shape, **options):
    return torch.randn(*shape, device="cuda", **options)


def assert_agrees(function, *inputs, **options):
    def results(function):
        leaves = [one.detach().requires_grad_() for one in inputs]
        out = function(*leaves)
        return out, *torch.autograd.grad(out.square().sum(), leaves)

    got = results(torch.compile(function, **options))
    assert all(one.is_cuda for one in got)
    torch.testing.assert_close(got, results(function), rtol=1e-4, atol=1e-4)


@triton.jit
def double_unmasked(x, y, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + at, 2 * tl.load(x + at))


tuned = triton.autotune([triton.Config({"BLOCK": n}) for n in (16, 64)], key=[])(double_unmasked)


def doubled(x):
    y = torch.empty_like(x)
    tuned[lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)](x, y)
    return y


def test_forward_and_backward_launch_kernels(run):
    compiled = torch.compile(lambda x: x.sin() * 2, fullgraph=True)
    y = compiled(x := normal(40, requires_grad=True))
    forward = len(run.launches)
    y.sum().backward()
    assert 0 < forward < len(run.launches)
    torch.testing.assert_close((y, x.grad), (x.sin() * 2, x.cos() * 2))


@pytest.mark.parametrize("backend", ["eager", "aot_eager", "inductor"])
def test_traced_code_sees_and_makes_cuda_tensors(run, backend):
    def function(x):
        assert x.is_cuda and not x.is_cpu and x.get_device() == 0
        assert x.to("cuda") is x and torch.cuda.get_device_properties(x.device).major == 9
        made = torch.arange(8, device="cuda") + torch.tensor(2.0, device="cuda") + x.new_tensor(3)
        return x[:8] * made + x.new_zeros(8)

    assert_agrees(function, normal(12), backend=backend, fullgraph=True)


def test_guards_tell_the_devices_apart(run):
    traced = []

    def backend(graph, inputs):
        traced.append(str(inputs[0].device))
        return graph

    compiled = torch.compile(lambda x: x + 1, backend=backend)
    for device in ("cuda:0", "cpu", "cuda:1", "cuda:0", "cpu"):
        assert str(compiled(torch.ones(3, device=device)).device) == device
    assert traced == ["cuda:0", "cpu", "cuda:1"]


def test_graph_breaks_dynamic_shapes_and_cuda_graphs(run):
    def function(x):
        y = x.cos()
        torch._dynamo.graph_break()
        return y + torch.ones(len(x), device="cuda")

    compiled = torch.compile(function, dynamic=True, mode="reduce-overhead")
    for size in (5, 9):
        before, x = len(run.launches), normal(size)
        torch.testing.assert_close(compiled(x), x.cos() + 1)
        assert len(run.launches) >= before + 2


def test_autocast_gives_the_types_of_eager_mode(run):
    def function(x):
        with torch.autocast("cuda", torch.bfloat16):
            return (y := x @ x), y.softmax(-1)

    got = torch.compile(function, fullgraph=True, backend="aot_eager")(normal(4, 4))
    assert [one.dtype for one in got] == [torch.bfloat16, torch.float32]


def test_dropout_follows_the_seed(run):
    dropout, x = torch.compile(F.dropout), torch.ones(100, device="cuda")
    torch.manual_seed(1)
    first, second = dropout(x), dropout(x)
    torch.manual_seed(1)
    assert torch.equal(dropout(x), first) and not torch.equal(first, second) and run.launches


def test_a_bad_index_is_a_kernel_error(run):
    with pytest.raises(tilesim.KernelError, match="index out of bounds"):
        torch.compile(lambda x, at: x[at])(normal(8), torch.tensor([9], device="cuda"))


def test_all_configs_of_a_users_kernel_are_checked_and_named(run):
    with pytest.raises(tilesim.KernelError, match="BLOCK=64"):
        torch.compile(doubled, fullgraph=True)(normal(16))


def test_only_the_first_config_runs_on_request():
    with tilesim.emulate("h100", autotune="first") as run:
        x = normal(16)
        torch.testing.assert_close(torch.compile(doubled, fullgraph=True)(x), 2 * x)
    assert len(run.launches) == 1


def test_a_buffer_that_a_kernel_leaves_unwritten_is_found(run):
    def function(x):
        y = torch.empty(64, device="cuda")
        double_unmasked[(1,)](x, y, 32)
        return y.sin()

    with pytest.raises(tilesim.KernelError, match="uninitialized"):
        torch.compile(function, fullgraph=True)(normal(32))


def test_a_launch_does_not_keep_its_tensors_alive(run):
    gc.disable()
    try:
        double_unmasked[(1,)](x := normal(16), normal(16), 16)
        storage, x = weakref.ref(x.untyped_storage()), None
        assert storage() is None
    finally:
        gc.enable()


def test_max_autotune_takes_a_template_over_pytorchs_matmul():
    with tilesim.emulate("h100", autotune="first") as run:
        a, compiled = normal(32, 32).half(), torch.compile(torch.mm, mode="max-autotune")
        compiled(a, a)
        before = len(run.launches)
        torch.testing.assert_close(compiled(a, a), a @ a)
    assert len(run.launches) == before + 1


def test_a_fault_while_a_template_is_tuned_is_not_wrapped():
    with tilesim.emulate("h100", autotune="first", step_limit=10):
        a = normal(32, 32).half()
        with pytest.raises(tilesim.KernelError, match=r"config is .*BLOCK_M"):
            torch.compile(torch.mm, mode="max-autotune")(a, a)


def test_a_compiled_function_is_compiled_again_for_each_block():
    compiled = torch.compile(lambda x: x * torch.cuda.get_device_properties(x.device).major)
    for target, major in (("h100", 9), ("b200", 10), ("h100", 9)):
        with tilesim.emulate(target) as run:
            assert compiled(torch.ones(4, device="cuda")).tolist() == [major] * 4
        assert len(run.launches) == 1


def test_the_cpp_wrapper_is_unsupported(run):
    with pytest.raises(tilesim.Unsupported, match="cpp_wrapper"):
        torch.compile(lambda x: x + 1, options={"cpp_wrapper": True})(normal(4))


def test_no_stand_in_reaches_a_cache(tmp_path):
    """The program asks for every cache, and imports the compiler inside the block."""
    program = """
        import os, torch, tilesim
        before = dict(os.environ)
        with tilesim.emulate("h100", autotune="first") as run:
            a = torch.ones(32, 32, device="cuda").half()
            options = {"max_autotune": True, "fx_graph_cache": True, "autotune_local_cache": True}
            assert torch.compile(lambda a: (a @ a).sum(0), options=options)(a)[0] == 1024
            from torch._inductor.runtime.hints import DeviceProperties
            from torch.utils._triton import has_triton
            assert has_triton() and DeviceProperties.create.cache_info().currsize and run.launches
        assert dict(os.environ) == before
        assert not DeviceProperties.create.cache_info().currsize
        assert has_triton() == torch.cuda.is_available()
        assert not torch._dynamo.device_interface.caching_worker_device_properties
        assert not torch._inductor.codecache.PyCodeCache.modules
        assert torch._inductor.config.fx_graph_cache
        x = torch.ones(2, requires_grad=True)
        torch._functorch.config.enable_autograd_cache = False
        torch.compile(lambda x: x.sum(), backend="aot_eager", fullgraph=True)(x).backward()
    """
    cache = tmp_path / "inductor"
    variables = {
        "TORCHINDUCTOR_CACHE_DIR": str(cache),
        "TRITON_CACHE_DIR": triton.knobs.cache.dir,
        "TORCHINDUCTOR_FX_GRAPH_CACHE": "1",
        "TORCHINDUCTOR_AUTOGRAD_CACHE": "1",
    }
    subprocess.run(
        [sys.executable, "-c", textwrap.dedent(program)], env=os.environ | variables, check=True
    )
    files = [one.relative_to(cache) for one in cache.rglob("*") if one.is_file()]
    assert {(one.parts[0], one.suffix) for one in files} == {("tilesim", ".py")}
