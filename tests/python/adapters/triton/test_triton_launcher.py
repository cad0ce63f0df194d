"""tilesim's launcher against Triton's own: `backends/nvidia/driver.c` and `driver.py`."""

import concurrent.futures
import contextlib
import contextvars
import threading

import numpy as np
import pytest
from processes import run_module

import tilesim

triton = pytest.importorskip("triton")
import triton.language as tl  # noqa: E402
import triton_kernels as kernels  # noqa: E402
from triton_kernels import Tensor  # noqa: E402


def passed(kind, value, dtype):
    def store(out, x):
        tl.store(out, x.to(out.dtype.element_ty))

    store.__annotations__["x"] = kind
    store = triton.jit(store, do_not_specialize=["x"])
    out = np.zeros(1, dtype)
    with tilesim.emulate("h100"):
        store[(1,)](Tensor(out), value, num_warps=1)
    return out[0]


@pytest.mark.parametrize(
    ("kind", "value", "expected"),
    [
        (tl.bfloat16, 1.999, 1.9921875),
        (tl.bfloat16, -3.4e38, -(2.0**127) * (2 - 2**-7)),
        (tl.float16, 1.9999, 2.0),
        (tl.float16, 1 + 2**-11 + 2**-40, 1 + 2**-10),
        (tl.float32, 1e39, np.inf),
        (tl.float32, 3, 3.0),
        (tl.float64, 0.1, 0.1),
        (tl.uint8, 300, 44),
        (tl.int16, -5, -5),
        (tl.int32, -(2**31), -(2**31)),
        (tl.uint32, 2**32 + 7, 7),
        (tl.uint64, 2**63, 2**63),
        (tl.int1, True, 1),
    ],
)
def test_scalars(kind, value, expected):
    assert passed(kind, value, np.float64) == expected


@pytest.mark.parametrize(
    ("kind", "value", "error"),
    [(tl.float16, 1e6, OverflowError), (tl.uint32, -1, OverflowError), (tl.int32, 1.5, TypeError)],
)
def test_scalars_that_do_not_fit(kind, value, error):
    with pytest.raises(error):
        passed(kind, value, np.float64)


def test_null_pointers():
    torch = pytest.importorskip("torch")
    for null in (0, torch.empty(0), torch.ones(4)[:0]):
        assert passed(tl.pointer_type(tl.float32), null, np.int64) == 0
    assert passed(tl.pointer_type(tl.float32), torch.ones(4), np.int64) != 0


@triton.jit
def store_through(address: tl.pointer_type(tl.float32), tensor):
    tl.store(address, 3.0)


def test_a_bare_address_leads_only_into_the_launchs_tensors():
    x, other = (Tensor(np.zeros(4, np.float32)) for _ in range(2))
    with tilesim.emulate("h100"):
        store_through[(1,)](x.data_ptr() + 4, x)
        with pytest.raises(tilesim.Unsupported, match="was not given"):
            store_through[(1,)](other.data_ptr() + 8, None)
    assert (x.array.tolist(), other.array.any()) == ([0, 3, 0, 0], False)


def double(grid, elements=64):
    x = Tensor(np.ones(elements, np.float32))
    kernels.double[grid](x, x, BLOCK=64, num_warps=1)


@pytest.mark.parametrize(
    ("grid", "error"),
    [((1.0,), TypeError), ((2**31,), OverflowError), ((-1, -1), RuntimeError)],
)
def test_bad_grids(grid, error):
    with tilesim.emulate("h100") as run, pytest.raises(error):
        double(grid)
    assert run.launches == []


def test_grids_that_triton_skips():
    with tilesim.emulate("h100") as run:
        double((3, 0))
        for grid in ((-1,), (2**20, 2**12)):
            with pytest.warns(UserWarning, match="launches nothing"):
                double(grid)
    assert run.launches == []


def test_launch_hooks(monkeypatch):
    seen = []
    for name in ("launch_enter_hook", "launch_exit_hook"):
        monkeypatch.setattr(triton.knobs.runtime, name, lambda it: seen.append(it.get()["name"]))
    with tilesim.emulate("h100"):
        double((1,))
    assert seen == ["double", "double"]


@triton.jit
def fill_through_a_map(out):
    own = out + 64 * tl.program_id(0)
    tl.make_tensor_descriptor(own, [64], [1], [64]).store([0], tl.full((64,), 1, tl.float32))


def filled(allocator):
    def launch():
        if allocator:
            triton.set_allocator(allocator)
        with tilesim.emulate("h100"):
            fill_through_a_map[(3,)](Tensor(out))

    out = np.zeros(192, np.float32)
    contextvars.Context().run(launch)
    return out.all()


def test_scratch_comes_from_the_allocator():
    asked = []
    assert filled(lambda *request: asked.append(request) or kernels.allocate(*request))
    assert asked == [(3 * 128, 128, 0)]
    with pytest.raises(RuntimeError, match="no allocator was set"):
        filled(None)
    with pytest.raises(tilesim.KernelError, match="the scratch memory"):
        filled(lambda size, *rest: kernels.allocate(size - 128, *rest))


@triton.jit
def store_a_far_row(out):
    rows = tl.make_tensor_descriptor(out, [1 << 30, 64], [64, 1], [1, 64])
    rows.store([1 << 29, 0], tl.full((1, 64), 1, tl.float32))


def test_a_map_that_the_kernel_builds_is_held_to_its_own_tensor():
    triton.set_allocator(kernels.allocate)
    with pytest.raises(tilesim.KernelError) as raised, tilesim.emulate("h100"):
        store_a_far_row[(1,)](Tensor(np.zeros(64, np.float32)))
    assert (raised.value.finding.buffer, raised.value.finding.index) == ("out", (1 << 35,))


def test_an_allocator_may_ask_for_a_cuda_tensor():
    torch = pytest.importorskip("torch")
    assert filled(lambda size, *_: torch.empty(size, dtype=torch.int8, device="cuda"))


def test_an_autotuner_checks_every_config_in_every_block(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    configs = [triton.Config({"BLOCK": block}, num_warps=1) for block in (32, 64)]
    tuned = triton.autotune(configs, key=[], cache_results=True)(kernels.double)
    x = Tensor(np.ones(64, np.float32))
    for target in ("h100", "h100", "b200"):
        with tilesim.emulate(target) as run:
            tuned[(1,)](x, x)
            tuned[(1,)](x, x)
        assert len(run.launches) == len(configs) + 2
    # Nothing is left for a real GPU to find.
    assert (tuned.cache, "do_bench" in vars(tuned)) == ({}, False)
    assert list(tmp_path.rglob("*.autotune.json")) == []


def overrun():
    double((1,), elements=32)


def behind_a_fallback():
    try:
        overrun()
    except Exception:
        double((1,))


def suppressed():
    with contextlib.suppress(Exception):
        overrun()


def in_a_thread():
    (thread := threading.Thread(target=overrun)).start()
    thread.join()


def in_a_forgotten_future():
    with concurrent.futures.ThreadPoolExecutor() as pool:
        pool.submit(overrun)


def caught_by_name():
    try:
        overrun()
    except tilesim.KernelError:
        return
    except Exception:
        raise AssertionError from None


def expected_of_a_future():
    with concurrent.futures.ThreadPoolExecutor() as pool, pytest.raises(tilesim.KernelError):
        pool.submit(overrun).result()


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
@pytest.mark.parametrize(
    "program", [behind_a_fallback, suppressed, in_a_thread, in_a_forgotten_future]
)
def test_a_lost_error_is_raised_at_the_end_of_the_block(program):
    with pytest.raises(tilesim.KernelError, match="out-of-bounds"), tilesim.emulate("h100"):
        program()
        caught_by_name()


@pytest.mark.parametrize("program", [caught_by_name, expected_of_a_future])
def test_an_error_that_was_asked_for_is_raised_once(program):
    with tilesim.emulate("h100") as run:
        program()
    assert [finding.kind for finding in run.findings] == ["out-of-bounds"]


OVERRUN = """
import threading, time
from triton_kernels import Tensor, double
def overrun():
    time.sleep(0.1)
    double[(1,)](Tensor(TILE[0, :32]), Tensor(TILE[1]), BLOCK=64, num_warps=1)
"""


@pytest.mark.parametrize(
    "ending",
    [
        "threading.Thread(target=overrun).start()",
        "try: overrun()\nexcept __import__('tilesim').KernelError: raise SystemExit(0)",
    ],
)
def test_a_script_with_a_faulty_kernel_fails(tmp_path, ending):
    status, out, error = run_module(
        tmp_path, OVERRUN + ending, "--target=h100", "--json", "script.py"
    )
    assert (status, out[:12]) == (1, '{"ok": false')
    assert error.endswith(
        "tilesim: 1 launch checked, 1 error, 0 warnings, 0 proved deterministic\n"
    )


def test_triton_interpret_is_ignored_inside_a_block(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    status, _, error = run_module(tmp_path, OVERRUN + "overrun()", "--target=h100", "script.py")
    assert (status, "error[out-of-bounds]" in error) == (1, True)


def test_a_kernel_that_was_defined_for_the_interpreter_is_refused(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    interpreted, x = triton.jit(kernels.double.fn), Tensor(np.ones(64, np.float32))
    with pytest.raises(tilesim.Unsupported, match="TRITON_INTERPRET"), tilesim.emulate("h100"):
        interpreted[(1,)](x, x, BLOCK=64)
