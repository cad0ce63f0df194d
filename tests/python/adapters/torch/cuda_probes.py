"""Questions to `torch.cuda` whose answers can be recorded on a GPU and compared with tilesim's.

`python cuda_probes.py` prints them as JSON. It does not import tilesim. Answers that differ between
two chips of one model, or between drivers, are rounded or left out.
"""

import gc
import json
import threading
from collections.abc import Callable
from typing import Any

import torch

PROBES: dict[str, Callable[[], Any]] = {}


def probe(function: Callable[[], Any]) -> Callable[[], Any]:
    PROBES[function.__name__] = function
    return function


def outcome(function: Callable[[], Any]) -> Any:
    """The answer as JSON has it, or the error's class and its first sentence."""
    try:
        return json.loads(json.dumps(function(), default=str))
    except Exception as error:
        return {"error": type(error).__name__, "text": str(error).split("\n")[0].split(". ")[0]}


def timed() -> Any:
    return torch.cuda.Event(enable_timing=True)


def recorded(event: Any) -> Any:
    event.record()
    event.synchronize()
    return event


@probe
def availability() -> Any:
    torch.cuda.init()
    return {
        "cuda": [torch.cuda.is_available(), torch.cuda.is_initialized(), torch.cuda.device_count()],
        "types": [torch.cuda.is_bf16_supported(), torch.cuda.is_tf32_supported()],
        "current": [torch.cuda.current_device(), torch.accelerator.current_device_index()],
        "accelerator": [torch.accelerator.is_available(), torch.accelerator.current_accelerator()],
        "module": torch.get_device_module().__name__,
        "is_own_peer": torch.cuda.can_device_access_peer(0, 0),
        "allocator": torch.cuda.get_allocator_backend(),
    }


@probe
def properties() -> Any:
    names = """name gcnArchName major minor multi_processor_count max_threads_per_block warp_size
        max_threads_per_multi_processor regs_per_multiprocessor shared_memory_per_block
        shared_memory_per_block_optin shared_memory_per_multiprocessor L2_cache_size clock_rate
        memory_clock_rate memory_bus_width is_integrated is_multi_gpu_board"""
    found = torch.cuda.get_device_properties(0)
    return {name: getattr(found, name, None) for name in names.split()}


@probe
def memory_in_tens_of_gib() -> Any:
    sizes = torch.cuda.get_device_properties(0).total_memory, torch.cuda.mem_get_info()[1]
    return [round(size / (10 << 30)) for size in sizes]


@probe
def ways_to_name_a_device() -> Any:
    names = (None, 0, "cuda", "cuda:0", torch.device("cuda"), "cpu", -1, 64)
    return [outcome(lambda name=name: torch.cuda.get_device_capability(name)) for name in names]


@probe
def selecting_devices() -> Any:
    with torch.cuda.device(-1), torch.cuda.device(None):
        inside = torch.cuda.current_device()
    names = (-1, "cuda", "cpu")
    return inside, [outcome(lambda name=name: torch.cuda.set_device(name)) for name in names]


@probe
def triton_properties() -> Any:
    from triton.runtime import driver

    return driver.active.utils.get_device_properties(driver.active.get_current_device())


@probe
def default_stream() -> Any:
    stream = torch.cuda.current_stream()
    return {
        "text": repr(stream),
        "numbers": [stream.stream_id, stream.device_index, stream.device_type, stream.priority],
        "handles": [stream.cuda_stream, torch._C._cuda_getCurrentRawStream(0)],
        "is_default": stream == torch.cuda.default_stream(),
        "classes": [isinstance(stream, kind) for kind in (torch.cuda.Stream, torch.Stream)],
    }


@probe
def priorities() -> Any:
    asked = (5, 0, -1, -2, -3, -100)
    given = [torch.cuda.Stream(priority=priority).priority for priority in asked]
    return torch.cuda.Stream.priority_range(), given


@probe
def selecting_streams() -> Any:
    first, second, seen = torch.cuda.Stream(), torch.cuda.Stream(), []

    def look() -> None:
        streams = [torch.cuda.default_stream(), first, second]
        seen.append(streams.index(torch.cuda.current_stream()))

    with torch.cuda.stream(first):
        look()
        with second, torch.cuda.stream(None):
            look()
            seen.append(torch._C._cuda_getCurrentRawStream(0) == second.cuda_stream)
            thread = threading.Thread(target=look)
            thread.start()
            thread.join()
        look()
    look()
    return seen, first == second, first != second, len({first, second, first}), first.query()


@probe
def external_stream() -> Any:
    stream = torch.cuda.Stream()
    external = torch.cuda.ExternalStream(stream.cuda_stream)
    with torch.cuda.stream(external):
        return torch.cuda.current_stream().cuda_stream == stream.cuda_stream, external.device


@probe
def streams_and_events_of_any_device() -> Any:
    stream, event = torch.Stream(device="cuda"), torch.Event(device="cuda", enable_timing=True)
    with stream:
        is_current = torch.accelerator.current_stream().stream_id == stream.stream_id
        event.record()
    event.synchronize()
    kinds = isinstance(stream, torch.Stream), isinstance(event, torch.Event)
    return is_current, stream.device, event.query(), kinds, torch.Stream(device="cpu").device


@probe
def an_event_before_and_after() -> Any:
    event = torch.cuda.Event()
    before = repr(event), event.device, event.cuda_event, event.query(), event.synchronize()
    recorded(event)
    return before, (event.device, event.cuda_event != 0, event.query())


@probe
def elapsed_time() -> Any:
    start = recorded(timed())
    torch.ones(1024, device="cuda").sum().item()
    return {
        "is_positive": start.elapsed_time(recorded(timed())) > 0,
        "untimed": outcome(lambda: start.elapsed_time(recorded(torch.cuda.Event()))),
        "unrecorded": outcome(lambda: start.elapsed_time(timed())),
    }


@probe
def allocated_bytes() -> Any:
    gc.collect()
    before, taken = torch.cuda.memory_allocated(), []
    for size in (0, 1, 512, 513, 1 << 20, 4 << 20):
        tensor = torch.empty(size, dtype=torch.uint8, device="cuda")
        taken.append(torch.cuda.memory_allocated() - before)
        del tensor
    return taken, torch.cuda.memory_allocated() - before


@probe
def views_peaks_and_resizing() -> Any:
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before, seen = torch.cuda.memory_allocated(), []

    def look() -> None:
        now = torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated()
        seen.append([size - before for size in now])

    view = torch.zeros(1024, device="cuda")[:1]
    look()
    (torch.ones(2048, device="cuda") + 1).cpu()
    look()
    torch.cuda.reset_peak_memory_stats()
    look()
    view.untyped_storage().resize_(0)
    look()
    return seen


@probe
def names_of_statistics() -> Any:
    return sorted({name.partition(".")[0] for name in torch.cuda.memory_stats()})


@probe
def too_large() -> Any:
    return outcome(lambda: torch.empty(1 << 40, dtype=torch.uint8, device="cuda"))


@probe
def nvtx_levels() -> Any:
    nvtx = torch.cuda.nvtx
    return [type(nvtx.range_push("a")).__name__, type(nvtx.range_pop()).__name__, nvtx.mark("b")]


@probe
def a_graph_runs_only_when_replayed() -> Any:
    total, step = torch.zeros(2, device="cuda"), torch.ones(2, device="cuda")
    scale, graph = torch.tensor(2.0), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        is_capturing = torch.cuda.is_current_stream_capturing()
        total += step
        scaled = total * scale
    seen = [total.tolist()]
    scale.fill_(100)
    for _ in range(2):
        graph.replay()
        seen += [total.tolist(), scaled.tolist()]
        step.fill_(5)
    return is_capturing, torch.cuda.is_current_stream_capturing(), seen, total._version


@probe
def a_graph_draws_new_numbers() -> Any:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        drawn = torch.rand(8, device="cuda")
    graph.replay()
    first = drawn.clone()
    graph.replay()
    return torch.equal(first, drawn)


@probe
def misused_graphs() -> Any:
    return {
        "never_captured": list(outcome(torch.cuda.CUDAGraph().replay))[:1],
        "default_stream": outcome(torch.cuda.CUDAGraph().capture_begin),
    }


@probe
def waiting_in_a_capture() -> Any:
    """The last, since a GPU's state is spoilt after it."""
    value, seen = torch.ones(1, device="cuda"), []

    def capture() -> None:
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            seen.append(outcome(torch.cuda.synchronize))
            value.add_(1)

    outcome(capture)
    return seen


if __name__ == "__main__":
    print(json.dumps({name: outcome(function) for name, function in PROBES.items()}, indent=1))
