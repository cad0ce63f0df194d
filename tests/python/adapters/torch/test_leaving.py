"""What is left of the adapter after a block: nothing."""

import inspect
import sys
import threading

import torch
import triton  # noqa: F401  Its adapter is installed too.
from processes import run_module

import tilesim


def attributes():
    """Of the frameworks' modules and of their classes."""
    ours = ("torch", "triton", "threading")
    modules = [one for name, one in list(sys.modules.items()) if name.partition(".")[0] in ours]
    owners = [one for one in modules if inspect.ismodule(one)]
    owners += [one for module in owners for one in vars(module).values() if type(one) is type]
    owners += [torch.Tensor, torch.UntypedStorage]
    return {(id(owner), name): one for owner in owners for name, one in list(vars(owner).items())}


def work():
    with torch.autocast("cuda"):
        x = torch.randn(2, 2, device="cuda", requires_grad=True)
        (x @ x).sum().backward()
    torch.cuda.synchronize()
    return x


def test_every_patch_is_undone():
    with tilesim.emulate("h100"):
        work()
    before = attributes()
    with tilesim.emulate("h100"), tilesim.emulate("b200"):
        work()
        assert attributes().keys() - before.keys()
    after = attributes()
    assert after.keys() == before.keys()
    changed = {key: one for key, one in after.items() if one is not before[key]}
    # Inductor empties a cache by replacing it.
    assert {key: one for key, one in changed.items() if type(one) is not dict or one} == {}
    assert torch._C._len_torch_function_stack() == torch._C._len_torch_dispatch_stack() == 0
    assert not torch._C._dispatch_has_kernel_for_dispatch_key("aten::mm", "AutocastIPU")
    assert len(torch.UntypedStorage(4)) == 4


def test_a_tensor_is_on_the_cpu_after_its_block_and_on_the_gpu_in_the_next():
    with tilesim.emulate("h100"):
        x = work()
    assert x.device.type == "cpu" and x.grad.numpy().shape == (2, 2)
    with tilesim.emulate("b200"):
        assert x.is_cuda and (x + 1).is_cuda


def test_a_thread_that_outlives_its_block_gets_no_gpu():
    has_ended, answers = threading.Event(), []

    def later():
        has_ended.wait()
        answers.append((x + 1).is_cuda)

    with tilesim.emulate("h100"):
        x = torch.ones(1, device="cuda")
        (thread := threading.Thread(target=later)).start()
    has_ended.set()
    thread.join()
    assert answers == [False]


def test_the_programs_own_mode_may_be_left_after_the_block():
    with tilesim.emulate("h100"):
        torch.set_default_device("cuda")
        assert torch.zeros(1).is_cuda and torch.get_default_device() == torch.device("cuda", 0)
    torch.set_default_device(None)
    assert torch._C._len_torch_function_stack() == 0


def test_a_tpu_has_no_cuda():
    with tilesim.emulate("tpu-v5e"):
        assert torch._C._len_torch_function_stack() == 0


def test_pytorch_may_be_imported_inside_the_block(tmp_path):
    script = "import torch; print(torch.ones(1, device='cuda:2').device, torch.cuda.device_count())"
    status, out, _ = run_module(tmp_path, script, "--target", "h100", "--devices", "4", "script.py")
    assert (status, out) == (0, "cuda:2 4\n")
