"""`torch.cuda` and `torch.accelerator`, and the parts of PyTorch that rest on them."""

import contextlib
import copy
import inspect
import warnings

import pytest
import torch
import triton
import triton.language as tl
from torch.cuda import Event, Stream, current_device, get_device_name, is_available
from torch.utils.checkpoint import checkpoint

import tilesim


@pytest.fixture
def run():
    with tilesim.emulate("h100", devices=2) as run:
        yield run


@triton.jit
def add_one(source, target, N: tl.constexpr):
    at = tl.arange(0, N)
    tl.store(target + at, tl.load(source + at) + 1)


@triton.jit
def overrun(target):
    tl.store(target + tl.arange(0, 1024), 0.0)


def model():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.GELU(), torch.nn.Linear(8, 2))


def gradients(module):
    return [parameter.grad.cpu() for parameter in module.parameters()]


@pytest.mark.parametrize(
    ("target", "capability", "multiprocessors"), [("h100", (9, 0), 132), ("b200", (10, 0), 148)]
)
def test_names_imported_before_the_block_answer_for_its_target(target, capability, multiprocessors):
    with tilesim.emulate(target):
        assert is_available() and target.upper() in get_device_name()
        assert torch.cuda.get_device_capability() == capability
        assert torch.cuda.get_device_properties("cuda").multi_processor_count == multiprocessors
        assert isinstance(Stream().record_event(), Event)


def test_leaving_the_block_restores_every_name():
    owners = [torch, torch._C, torch.version, torch.accelerator, torch.cuda, Stream, Event]
    owners += [value for value in vars(torch.cuda).values() if inspect.ismodule(value)]
    owners += [torch.cuda.CUDAGraph, torch.cuda.graph, torch.cuda.MemPool]
    # The first time, PyTorch imports more of itself.
    for _ in range(2):
        before = [dict(vars(owner)) for owner in owners]
        with tilesim.emulate("h100"), torch.cuda.graph(torch.cuda.CUDAGraph()):
            assert torch.cuda.device_count() == 1
    for owner, names in zip(owners, before, strict=True):
        assert vars(owner).keys() == names.keys()
        assert [name for name, value in names.items() if vars(owner)[name] is not value] == []


def test_a_name_imported_in_a_block_follows_the_blocks():
    real = torch.cuda.device_count()
    with tilesim.emulate("h100", devices=7):
        from torch.cuda import device_count
    assert device_count() == real
    with tilesim.emulate("h100", devices=5):
        assert device_count() == 5


def test_naming_a_gpu_adds_it_unless_the_count_is_given():
    with tilesim.emulate("h100"):
        assert torch.cuda.device_count() == 1
        assert torch.cuda.get_device_properties(1).uuid != torch.cuda.get_device_properties(0).uuid
        assert torch.cuda.device_count() == torch.accelerator.device_count() == 2
    with tilesim.emulate("h100", devices=1), pytest.raises(RuntimeError, match="device ordinal"):
        torch.cuda.set_device(1)


def test_each_gpu_has_its_own_streams_and_memory(run):
    with torch.cuda.device(1):
        stream, tensor = Stream(), torch.ones(128, device="cuda")
    assert current_device() == 0 and stream.device == tensor.device == torch.device("cuda:1")
    with stream:
        assert current_device() == 1 and torch.cuda.current_stream() == stream
        assert torch.cuda.current_stream(0) == torch.cuda.default_stream(0)
    with torch.accelerator.device_index(1):
        assert torch.cuda.current_stream() == torch.cuda.default_stream(1)
    assert [torch.accelerator.memory_allocated(gpu) for gpu in (0, 1)] == [0, 512]


def test_the_process_can_be_held_to_a_share_of_the_memory(run):
    total = torch.cuda.mem_get_info()[1]
    torch.cuda.set_per_process_memory_fraction((5 << 20) / total)
    kept = torch.zeros(3 << 20, dtype=torch.uint8, device="cuda")
    with pytest.raises(torch.OutOfMemoryError, match=r"allocate 3\.00 MiB"):
        kept + 1
    assert torch.cuda.memory_stats()["num_ooms"] == 1
    del kept
    assert torch.cuda.mem_get_info()[0] == total - torch.cuda.memory_reserved() == total - (4 << 20)
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() == 0


def test_a_copy_on_the_host_takes_none_of_the_gpus_memory(run):
    torch.zeros(128, device="cuda").cpu()
    assert torch.cuda.max_memory_allocated() == 512


MODULES = ["cuda", "cuda.memory", "cuda.nvtx", "cuda.profiler", "cuda.tunable", "cuda.graphs"]
MODULES += ["accelerator", "accelerator.memory", "backends.cuda"]
MODULES += ["accelerator.random"] if hasattr(torch.accelerator, "random") else []


def arguments_of(name):
    tensor = torch.ones(2, device="cuda")
    return {
        "caching_allocator_alloc": [16],
        "caching_allocator_delete": [torch.cuda.caching_allocator_alloc(16)],
        "change_current_allocator": [torch.cuda.memory._CUDAAllocator(None)],
        "device_of": [tensor],
        "execute_on_streams": [[Stream()], abs, [tensor]],
        "graph": [torch.cuda.CUDAGraph()],
        "make_graphed_callables": [torch.sin, (tensor,)],
        "set_per_process_memory_fraction": [1.0],
        "set_rng_state": [torch.cuda.get_rng_state()],
        "set_rng_state_all": [torch.cuda.get_rng_state_all()],
        "use_mem_pool": [torch.cuda.MemPool()],
        **{name: [Stream()] for name in ("stream", "set_stream", "StreamContext")},
        **{name: ["text"] for name in ("range", "range_push", "range_start", "mark")},
    }.get(name)


@pytest.mark.parametrize("path", MODULES)
def test_each_public_name_answers_or_is_refused_by_name(run, path):
    """With no driver here, any other error means that something looked for one."""
    module = __import__(f"torch.{path}", fromlist=["__all__"])
    called = []
    for name in module.__all__:
        function = getattr(module, name)
        # These set flags on the host or read files, and their effects would outlast the test.
        is_hosts = name.startswith(("enable_", "allow_", "register_", "can_use", "SDPA"))
        if not callable(function) or is_hosts or name.endswith("_in_file"):
            continue
        needed = []
        with contextlib.suppress(ValueError):
            needed = inspect.signature(function).parameters.values()
        needed = [one for one in needed if one.default is one.empty and "*" not in str(one)]
        try:
            with warnings.catch_warnings(action="ignore"):
                result = function(*arguments_of(name) or [0] * len(needed))
                if isinstance(result, contextlib.AbstractContextManager) and "Graph" not in name:
                    with result:
                        pass
        except tilesim.Unsupported as error:
            assert "torch." in str(error) and error.file == __file__
        called.append(name)
    assert called


@pytest.mark.parametrize(
    ("name", "use"),
    [
        ("cuBLAS", lambda: torch.cuda.current_blas_handle()),
        ("torch.cuda.utilization", lambda: torch.cuda.utilization()),
        ("cudaHostRegister", lambda: torch.cuda.cudart().cudaHostRegister(0, 0, 0)),
        ("IPC", lambda: Event(interprocess=True).ipc_handle()),
        ("raw_cuda_graph", lambda: torch.cuda.CUDAGraph().raw_cuda_graph()),
        ("memory_snapshot", lambda: torch.cuda.memory_snapshot()),
        ("NCCL", lambda: torch.cuda.nccl.all_reduce([torch.ones(1, device="cuda")])),
        ("default tensor type", lambda: torch.set_default_tensor_type("torch.cuda.FloatTensor")),
    ],
)
def test_what_cannot_be_emulated_is_named(run, name, use):
    with pytest.raises(tilesim.Unsupported, match=name):
        use()


def test_a_cuda_extension_of_operators_alone_is_refused(run, tmp_path):
    from torch.utils import cpp_extension

    with pytest.raises(tilesim.Unsupported, match=r"CUDA C\+\+ extension mine"):
        cpp_extension.load_inline(
            "mine", "", "int x;", build_directory=str(tmp_path), is_python_module=False
        )


@pytest.mark.parametrize("backend", ["nccl", "cpu:gloo,cuda:nccl", None])
def test_process_groups_of_nccl_are_refused(run, backend):
    store = torch.distributed.HashStore()
    with pytest.raises(tilesim.Unsupported, match="NCCL"):
        torch.distributed.init_process_group(backend, store=store, rank=0, world_size=1)


def test_the_old_tensor_types_work(run):
    tensor = torch.cuda.LongTensor([1, 2])
    assert tensor.is_cuda and tensor.tolist() == [1, 2] and tensor.dtype == torch.int64
    assert isinstance(tensor, torch.cuda.LongTensor)
    assert not isinstance(tensor.cpu(), torch.cuda.LongTensor)
    assert isinstance(tensor.cpu().type(torch.cuda.HalfTensor), torch.cuda.HalfTensor)


def test_a_graph_launches_its_kernels_in_each_replay_and_not_before(run):
    source, graph = torch.empty(16, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        target = torch.empty_like(source)
        add_one[1,](source * 2, target, 16)
        total = target.sum()
    assert run.launches == []
    for value in (1, 5):
        source.fill_(value)
        graph.replay()
        assert total.item() == 16 * (2 * value + 1)
    assert len(run.launches) == 2


def test_a_faulty_kernel_fails_the_replay(run):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        overrun[1,](torch.zeros(4, device="cuda"))
    with pytest.raises(tilesim.KernelError, match="out-of-bounds"):
        graph.replay()


def test_a_graph_reads_pinned_memory_in_each_replay(run):
    host, graph = torch.zeros(2).pin_memory(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        copied = host.to("cuda", non_blocking=True)
    host.fill_(3)
    graph.replay()
    assert copied.tolist() == [3, 3]


@pytest.mark.parametrize("wait", [torch.Tensor.item, torch.nonzero, torch.Tensor.tolist])
def test_the_host_cannot_wait_for_captured_work(run, wait):
    tensor = torch.ones(1, device="cuda")
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(RuntimeError, match="capturing"):
        wait(tensor)


def test_graphed_callables_give_the_plain_ones_gradients(run):
    plain, inputs = model(), torch.randn(3, 4)
    graphed = torch.cuda.make_graphed_callables(model().cuda(), (torch.zeros(3, 4).cuda(),))
    plain(inputs).square().sum().backward()
    graphed(inputs.cuda()).square().sum().backward()
    torch.testing.assert_close(gradients(graphed), gradients(plain))


def train(module, optimizer, inputs):
    optimizer.zero_grad()
    module(inputs).square().sum().backward()
    optimizer.step()


@pytest.mark.parametrize("options", [{}, {"fused": True}, {"capturable": True}])
@pytest.mark.parametrize("replays", [0, 2])
def test_adam_takes_the_steps_that_it_takes_on_the_host(run, options, replays):
    plain, module, inputs = model(), model().cuda(), torch.randn(3, 4)
    reference = torch.optim.Adam(plain.parameters())
    optimizer = torch.optim.Adam(module.parameters(), **{"capturable": replays > 0} | options)
    on_gpu, graph = inputs.cuda(), torch.cuda.CUDAGraph()
    train(module, optimizer, on_gpu)
    with torch.cuda.graph(graph):
        if replays:
            train(module, optimizer, on_gpu)
    for _ in range(replays):
        graph.replay()
    for _ in range(1 + replays):
        train(plain, reference, inputs)
    torch.testing.assert_close(module.state_dict(), plain.state_dict(), check_device=False)


def test_tensors_are_grouped_by_their_gpu(run):
    from torch.utils._foreach_utils import _group_tensors_by_device_and_dtype as grouped

    tensors = [torch.ones(1, device=name) for name in ("cuda:1", "cpu", "cuda:0", "cuda:1")]
    groups = grouped([tensors, []], with_indices=True)
    found = {str(device): indices for (device, _), (_, indices) in groups.items()}
    assert found == {"cuda:1": [0, 3], "cpu": [1], "cuda:0": [2]}


@pytest.mark.parametrize(
    "layer",
    [
        lambda: torch.nn.LSTM(4, 4),
        lambda: torch.nn.BatchNorm1d(3),
        lambda: torch.nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0),
    ],
)
def test_a_replay_does_what_the_captured_code_does(run, layer):
    graphed, inputs = layer().cuda(), torch.zeros(2, 3, 4, device="cuda")
    plain, graph = copy.deepcopy(graphed), torch.cuda.CUDAGraph()

    def step(module):
        module(inputs)[0].sin().sum().backward()
        torch.nn.utils.clip_grad_norm_(module.parameters(), 0.5)

    with torch.cuda.graph(graph):
        step(graphed)
    inputs.normal_()
    graph.replay()
    step(plain)
    torch.testing.assert_close(gradients(graphed), gradients(plain), rtol=0, atol=0)
    torch.testing.assert_close(graphed.state_dict(), plain.state_dict(), rtol=0, atol=0)


def test_compiled_code_can_use_streams_and_properties(run):
    @torch.compile(backend="eager")
    def add_major(tensor):
        with torch.cuda.stream(torch.cuda.Stream()):
            return tensor + torch.cuda.get_device_properties(tensor.device).major

    assert add_major(torch.ones(1, device="cuda")).item() == 10


def test_the_scaler_skips_a_step_that_overflows(run):
    module, scaler = model().cuda(), torch.amp.GradScaler(init_scale=4.0)
    optimizer, moved = torch.optim.SGD(module.parameters(), lr=0.1), []
    for value in (1.0, torch.inf):
        before = copy.deepcopy(module[0].weight)
        scaler.scale(module(torch.full((4,), value, device="cuda")).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        moved.append(not torch.equal(module[0].weight, before))
    assert moved == [True, False] and scaler.get_scale() == 2.0


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_checkpoint_draws_the_same_numbers_again(run, is_reentrant):
    inputs = torch.ones(64, device="cuda:1", requires_grad=True)
    outputs = checkpoint(torch.nn.Dropout(), inputs, use_reentrant=is_reentrant)
    outputs.sum().backward()
    assert torch.equal(inputs.grad, outputs) and inputs.grad.device == inputs.device


def test_saved_tensors_can_wait_on_the_host(run):
    inputs = torch.full((2,), 3.0, device="cuda", requires_grad=True)
    with torch.autograd.graph.save_on_cpu(pin_memory=True):
        outputs = (inputs + 1).square()
    assert torch.cuda.memory_allocated() == 2 * 512
    outputs.sum().backward()
    assert inputs.grad.is_cuda and inputs.grad.tolist() == [8, 8]


def test_data_parallel_gives_the_gradients_of_one_gpu(run):
    plain, module, inputs, seen = model(), model().cuda(), torch.randn(6, 4), []
    module.register_forward_pre_hook(lambda _, given: seen.append(given[0].device.index))
    plain(inputs).square().sum().backward()
    outputs = torch.nn.DataParallel(module)(inputs.cuda())
    outputs.square().sum().backward()
    assert sorted(seen) == [0, 1] and outputs.device == module[0].weight.grad.device
    torch.testing.assert_close(gradients(module), gradients(plain))


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("workers", [0, 1])
def test_a_loader_pins_its_batches(run, workers):
    loader = torch.utils.data.DataLoader(range(4), 2, num_workers=workers, pin_memory=True)
    assert [(one.is_pinned(), one.tolist()) for one in loader] == [(True, [0, 1]), (True, [2, 3])]


def test_a_profile_of_the_gpu_has_the_hosts_events(run):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        torch.ones(2, device="cuda").sin()
    assert "aten::sin" in profile.key_averages().table(sort_by="cuda_time_total")
