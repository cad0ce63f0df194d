"""Tensors on "cuda": where they say they are, and where they end up."""

import copy
import io
import pickle
import threading

import pytest
import torch

import tilesim


@pytest.fixture(autouse=True)
def block():
    with tilesim.emulate("h100") as run:
        yield run


def gpu(*shape, **options):
    return torch.ones(*shape, device="cuda", **options)


def saved_and_loaded(value, **options):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), **options)


def in_a_thread(function):
    results = []
    thread = threading.Thread(target=lambda: results.append(function()))
    thread.start()
    thread.join()
    return results[0]


def by_default():
    with torch.device("cuda"):
        return torch.tensor([1.0]) if torch.zeros(1).is_cuda else None


PLACES = {
    "cuda:0": [
        lambda: gpu(2),
        lambda: torch.tensor([1, 2], device="cuda"),
        lambda: torch.arange(0, device=0),
        lambda: torch.as_tensor([1.0], device=torch.device("cuda", 0)),
        lambda: torch.as_tensor(torch.ones(2), dtype=torch.half, device="cuda"),
        lambda: torch.ones(2).cuda(),
        lambda: torch.ones(2).to("cuda", torch.half, non_blocking=True),
        lambda: torch.ones(2).to(device=0),
        lambda: torch.ones(2).to(gpu(1)),
        lambda: torch.ones(2).type_as(gpu(1)),
        lambda: torch.ones(2).type(torch.cuda.HalfTensor),
        lambda: torch.zeros_like(torch.ones(2), device="cuda"),
        lambda: gpu(2).new_zeros(3),
        lambda: gpu(2).new_tensor([1, 2]),
        lambda: gpu(2, 2).T[0].data,
        lambda: torch.tensor(2.0) * gpu(2),
        lambda: gpu(4).sort().indices,
        lambda: torch.nn.functional.one_hot(gpu(2, dtype=torch.long), 3),
        lambda: gpu(2).copy_(torch.ones(2)),
        lambda: torch.nn.Linear(2, 2).cuda().weight,
        lambda: torch.nn.BatchNorm1d(2).to(0).running_mean,
        lambda: torch.nn.Linear(2, 2, device="cuda").to(torch.half).bias,
        lambda: torch.nn.Linear(2, 2, device="meta").to_empty(device="cuda").bias,
        lambda: copy.deepcopy(torch.nn.Linear(2, 2).cuda()).weight,
        lambda: copy.deepcopy(gpu(2)),
        lambda: pickle.loads(pickle.dumps(gpu(2))),
        lambda: saved_and_loaded({"x": gpu(2)})["x"],
        lambda: saved_and_loaded(torch.ones(2), map_location="cuda"),
        lambda: gpu(2, 2).to_sparse(),
        lambda: gpu(2, 2).to_sparse_csr().to_dense(),
        lambda: torch.vmap(lambda row: row + torch.ones(2, device=row.device))(gpu(2, 2)),
        lambda: torch.func.grad(lambda x: x.sin().sum())(gpu(2)),
        lambda: in_a_thread(lambda: gpu(2) + 1),
        lambda: torch.nested.nested_tensor([gpu(2), gpu(3)], layout=torch.jagged).values(),
        lambda: torch.nn.LSTM(2, 2).cuda()(gpu(1, 2))[0],
        by_default,
    ],
    "cuda:1": [
        lambda: gpu(2).cuda(1),
        lambda: torch.ones(2, device="cuda:1").exp(),
        lambda: saved_and_loaded(gpu(2), map_location={"cuda:0": "cuda:1"}),
    ],
    "cpu": [
        lambda: torch.ones(2),
        lambda: gpu(2).cpu(),
        lambda: gpu(2).to("cpu"),
        lambda: gpu(2).type(torch.FloatTensor),
        lambda: torch.ones_like(gpu(2), device="cpu"),
        lambda: gpu(2).new_ones(2, device="cpu"),
        lambda: torch.ones(2).copy_(gpu(2)),
        lambda: torch.ones(2).pin_memory(),
        lambda: saved_and_loaded(gpu(2), map_location="cpu"),
    ],
    "meta": [lambda: gpu(2).to("meta"), lambda: torch.ones_like(gpu(2), device="meta")],
}


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("device", PLACES)
def test_a_tensor_is_where_a_gpu_would_have_put_it(device, mode):
    for make in PLACES[device]:
        with mode():
            tensor = make()
        answers = str(tensor.device), tensor.is_cuda, tensor.is_cpu
        assert answers == (device, "cuda" in device, device == "cpu"), make.__code__.co_firstlineno


def test_a_move_copies_and_a_move_to_the_same_place_does_not():
    host = torch.zeros(2)
    moved = host.cuda()
    moved += 1
    moved.cpu().add_(1)
    assert (host.tolist(), moved.tolist()) == ([0, 0], [1, 1])
    assert moved.cuda() is moved and moved.to("cuda:0") is moved and host.cpu() is host
    assert torch.as_tensor(moved, device="cuda") is moved and not host.is_cuda


def test_a_tensor_names_its_gpu():
    x = gpu(2, dtype=torch.half, requires_grad=True)
    assert repr(x) == "tensor([1., 1.], device='cuda:0', dtype=torch.float16, requires_grad=True)"
    assert repr(gpu(())) == "tensor(1., device='cuda:0')"
    assert (x.type(), x.get_device()) == ("torch.cuda.HalfTensor", 0)
    assert x.untyped_storage().device == x.device


def test_pinned_memory_says_so():
    plain, pinned = torch.ones(2), torch.ones(2, pin_memory=True)
    assert pinned[1:].is_pinned() and plain.pin_memory().is_pinned() and not plain.is_pinned()
    with pytest.raises(RuntimeError, match="only dense CPU tensors can be pinned"):
        gpu(2).pin_memory()


def test_a_gpu_that_is_not_there_is_refused():
    with pytest.raises(RuntimeError, match="invalid device ordinal"):
        torch.ones(1, device="cuda:8")
    with tilesim.emulate("h100", devices=2), pytest.raises(RuntimeError, match="no GPU 2 among 2"):
        torch.ones(1).cuda(2)


def test_gradients_come_to_the_device_of_their_tensors():
    seen = []

    class Double(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return 2 * x, x.clone()

        @staticmethod
        def backward(context, used, unused):
            seen.extend([used.is_cuda, unused.is_cuda])
            return used * torch.full((), 2.0, device=used.device)

    host, own = torch.ones(2, requires_grad=True), gpu(2, requires_grad=True)
    Double.apply(host.cuda() * own)[0].sum().backward()
    assert (str(host.grad.device), str(own.grad.device)) == ("cpu", "cuda:0")
    assert host.grad.tolist() == own.grad.tolist() == [2, 2] and seen == [True, True]
    Double.apply(own)[0].cpu().sum().backward()
    assert seen[2]


def test_a_custom_operator_runs_its_kernel_for_the_gpu():
    @torch.library.custom_op("tilesim_test::where", mutates_args=(), device_types="cuda")
    def where(x: torch.Tensor) -> torch.Tensor:
        return torch.full((1,), x.is_cuda, device=x.device)

    assert where(gpu(2)).item() and where(gpu(2)).is_cuda
    where.register_kernel("cpu")(lambda x: torch.zeros(1))
    assert where(gpu(2)).item() and not where(torch.ones(2)).item()


def test_an_operator_that_only_a_gpu_has_is_unsupported():
    with pytest.raises(tilesim.Unsupported, match=r"aten\._fused_dropout.*test_tensors\.py"):
        torch._fused_dropout(gpu(2), 0.5)


def test_a_subclass_sees_the_gpu_and_may_wrap_a_tensor_on_it():
    class Wrapper(torch.Tensor):
        __torch_function__ = torch._C._disabled_torch_function_impl

        def __new__(cls, inner):
            self = torch.Tensor._make_wrapper_subclass(cls, inner.shape, device=inner.device)
            self.inner = inner
            return self

        @classmethod
        def __torch_dispatch__(cls, func, types, args, kwargs):
            return Wrapper(func(args[0].inner, *args[1:], **kwargs))

    class Watcher(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            if func is torch.Tensor.neg:
                return args[0].is_cuda
            return super().__torch_function__(func, types, args, kwargs)

    doubled = Wrapper(gpu(2)) * 2
    assert doubled.is_cuda and doubled.inner.is_cuda and doubled.inner.tolist() == [2, 2]
    watcher = gpu(2).as_subclass(Watcher)
    assert watcher.neg() is True and type(watcher + 1) is Watcher and (watcher + 1).is_cuda


def test_each_gpu_has_random_numbers_of_its_own():
    def draw():
        dropped = torch.nn.functional.dropout(gpu(32))
        return torch.randn(4, device="cuda").tolist(), dropped.tolist()

    torch.manual_seed(3)
    host = torch.get_rng_state()
    first, state = draw(), torch.cuda.get_rng_state()
    second = draw()
    assert first != second and torch.equal(host, torch.get_rng_state()) and state.shape == (16,)
    torch.cuda.set_rng_state(state)
    assert draw() == second
    torch.cuda.manual_seed(3)
    assert draw() == first and torch.cuda.initial_seed() == 3


def test_a_generator_can_be_on_the_gpu():
    generator = torch.Generator(device="cuda").manual_seed(5)
    draw = lambda: torch.rand(4, device="cuda", generator=generator).tolist()
    first, twin = draw(), copy.deepcopy(generator)
    assert draw() == torch.rand(4, device="cuda", generator=twin).tolist() != first
    generator.set_offset(0)
    assert draw() == first and generator.device.type == "cuda"
    assert isinstance(generator, torch.Generator) and isinstance(torch.Generator(), torch.Generator)
