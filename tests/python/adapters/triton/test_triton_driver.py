"""What programs ask of Triton's driver, its autotuner, its benchmarks and its profiler."""

import contextlib
import json
import re

import numpy as np
import pytest
from processes import finish, run_module, start

import tilesim

triton = pytest.importorskip("triton")
import triton.language as tl  # noqa: E402
import triton_kernels as kernels  # noqa: E402
from triton.runtime import driver  # noqa: E402
from triton.testing import do_bench, do_bench_cudagraph  # noqa: E402
from triton_kernels import Tensor  # noqa: E402


def ones(count):
    return Tensor(np.ones(count, np.float32))


def test_the_nvidia_driver_is_active_inside_the_block_only():
    nvidia = triton.backends.backends["nvidia"].driver
    before = driver._active, driver._default, dict(vars(nvidia))
    with tilesim.emulate("b200", devices=2):
        driver.reset_active()
        for one in (driver.active, nvidia()):
            assert isinstance(one, nvidia) and one.is_active()
            assert one.get_current_target().arch == 100
            assert one.utils.get_device_properties(1)["multiprocessor_count"] == 148
        driver.active.set_current_device(1)
        assert driver.active.get_current_device() == 1
        with pytest.raises(RuntimeError, match="invalid device ordinal"):
            driver.active.set_current_device(2)
    assert (driver._active, driver._default, dict(vars(nvidia))) == before
    with tilesim.emulate("h100"):
        # NVIDIA's data sheet says 3.35 TB/s.
        assert round(triton.testing.get_dram_gbps(0), -1) == 3350


def test_the_current_device_is_pytorchs():
    torch = pytest.importorskip("torch")
    with tilesim.emulate("h100", devices=2):
        assert driver.active.get_active_torch_device() == torch.device("cuda:0")
        with torch.cuda.device(1), torch.cuda.stream(stream := torch.cuda.Stream()):
            assert driver.active.get_active_torch_device() == torch.device("cuda:1")
            assert driver.active.get_current_stream(1) == stream.cuda_stream


def test_each_target_has_its_own_kernels_and_a_real_gpu_finds_none(monkeypatch):
    double, compiled, loads = triton.jit(kernels.double.fn), [], []
    monkeypatch.setattr(triton.knobs.runtime, "kernel_load_end_hook", lambda *it: loads.append(it))
    for target in ("h100", "b200", "h100"):
        with tilesim.emulate(target):
            compiled.append(double[(1,)](ones(64), ones(64), BLOCK=64))
            kept = compiled[-1][1, 1, 1]
            launcher = compiled[-1].run
    assert [one.metadata.target.arch for one in compiled] == [90, 100, 90]
    assert compiled[0] is compiled[2] and len(loads) == 2
    assert not double.device_caches
    assert (compiled[0].module, compiled[0].function, compiled[0]._run) == (None, None, None)
    with pytest.raises(RuntimeError, match="needs an `emulate` block"):
        launcher()
    with tilesim.emulate("h100") as run:
        kept(ones(64), ones(64), 64)
    assert len(run.launches) == 1


@triton.jit
def centre(x, COUNT: tl.constexpr):
    values = tl.load(x + tl.arange(0, COUNT))
    tl.store(x + tl.arange(0, COUNT), values - tl.sum(values))


@pytest.mark.parametrize(("target", "most"), [("h100", None), ("b200", 32)])
def test_registers_and_spills_are_those_of_ptxas(target, most, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("TRITON_DUMP_PTXAS_LOG", "1")
    with tilesim.emulate(target):
        fresh, cached = (
            triton.jit(centre.fn)[(1,)](ones(8192), 8192, maxnreg=most) for _ in range(2)
        )
    [(stack, registers)] = re.findall(
        r"(\d+) bytes stack frame.*\n.*Used (\d+) registers", capsys.readouterr().out
    )
    assert (int(stack) > 0) == bool(most)
    for kernel in (fresh, cached):
        assert (kernel.n_regs, 4 * kernel.n_spills) == (int(registers), int(stack))


def test_a_kernel_that_does_not_fit_is_out_of_resources():
    with tilesim.emulate("h100") as run:
        kernel = centre.warmup(ones(64), 64, grid=(1,), num_warps=2)
        kernel.metadata = kernel.metadata._replace(shared=227 * 1024 + 1)
        for _ in range(2):
            with pytest.raises(triton.OutOfResources, match="Hardware limit: 232448"):
                kernel[1, 1, 1](ones(64), 64)
        with pytest.raises(triton.OutOfResources, match="threads"):
            centre[(1,)](ones(64), 64, num_warps=64)
    assert run.launches == []


@triton.jit
def meet(count):
    tl.atomic_add(count, 1)
    while tl.atomic_add(count, 0) < tl.num_programs(0):
        pass


def test_a_cooperative_grid_is_resident_or_refused():
    count = Tensor(np.zeros(1, np.int32))
    with tilesim.emulate("h100", resident_clusters=1):
        meet[(5,)](count, launch_cooperative_grid=True)
        with pytest.raises(tilesim.KernelError, match="holds 2112 of them"):
            meet[(2113,)](count, launch_cooperative_grid=True)
        # Its threads would allow 16 blocks on a multiprocessor, and its registers do not.
        with pytest.raises(tilesim.KernelError, match="cooperative launch has 1056 blocks"):
            centre[(8 * 132,)](ones(8192), 8192, launch_cooperative_grid=True)
    assert count.array[0] == 5


@triton.jit
def add_after_the_last(x):
    tl.extra.cuda.gdc_wait()
    tl.store(x, tl.load(x) + 1)
    tl.extra.cuda.gdc_launch_dependents()


def test_dependent_launches():
    x = ones(1)
    with tilesim.emulate("h100"):
        for _ in range(2):
            add_after_the_last[(1,)](x, launch_pdl=True, num_warps=1)
    assert x.array[0] == 3


@pytest.mark.parametrize("stage", ["ttir", "ttgir"])
def test_a_kernel_from_a_file_of_ir(stage, tmp_path):
    x, out, path = ones(128), ones(128), tmp_path / f"double.{stage}"
    with tilesim.emulate("h100"):
        path.write_text(kernels.double.warmup(x, out, BLOCK=128, grid=(1,)).asm[stage])
        launch = triton.compile(str(path))[1, 1, 1]
        launch(x, out)
        with pytest.raises(tilesim.KernelError, match="`arg1"):
            launch(x, ones(64))
    assert (out.array == 2).all()


@triton.jit
def fill_through_a_table(table):
    tl.store(tl.load(table + tl.program_id(0)).to(tl.pointer_type(tl.float32)) + 1, 7.0)


def test_a_pointer_in_memory_may_lead_to_any_cuda_tensor():
    torch = pytest.importorskip("torch")
    with tilesim.emulate("h100"):
        parts = [torch.zeros(count, device="cuda") for count in (2, 3)]
        table = torch.tensor([one.data_ptr() for one in parts], device="cuda")
        fill_through_a_table[(2,)](table)
    assert [one.tolist() for one in parts] == [[0, 7], [0, 7, 0]]


@triton.jit
def fill_through_a_map_from_a_table(table):
    base = tl.load(table).to(tl.pointer_type(tl.float32))
    tl.make_tensor_descriptor(base, [64], [1], [64]).store([0], tl.full((64,), 7, tl.float32))


def test_a_kernel_may_build_a_tensor_map_of_any_cuda_tensor():
    torch = pytest.importorskip("torch")
    triton.set_allocator(kernels.allocate)
    with tilesim.emulate("h100"):
        out = torch.empty(64, device="cuda")
        fill_through_a_map_from_a_table[(1,)](torch.tensor([out.data_ptr()], device="cuda"))
        # The store has defined it.
        kernels.double[(1,)](out, out, BLOCK=64, num_warps=1)
    assert (out == 14).all()


@triton.jit
def increment(x, BLOCK: tl.constexpr):
    tl.static_assert(BLOCK > 16)
    tl.store(x + tl.arange(0, BLOCK), tl.load(x + tl.arange(0, BLOCK)) + 1)


def tuned(*blocks):
    configs = [triton.Config({"BLOCK": block}, num_warps=1) for block in blocks]
    return triton.autotune(configs, key=[])(increment)


@pytest.mark.parametrize("blocks", [(32, 128, 64), (128,)])
def test_an_error_names_its_config(blocks):
    with tilesim.emulate("h100") as run:
        with pytest.raises(tilesim.KernelError, match=r"= note: .* is BLOCK=128, num_warps=1"):
            tuned(*blocks)[(1,)](ones(64))
        with pytest.raises(tilesim.KernelError):
            increment[(1,)](ones(64), 128)
    assert ["BLOCK=128" in "".join(one.notes) for one in run.findings] == [True, False]


def test_a_warning_names_its_config():
    with (
        pytest.warns(tilesim.KernelWarning, match="BLOCK=32"),
        tilesim.emulate("h100", checks="warn"),
    ):
        tuned(32, 64)[(2,)](ones(64))


def test_the_first_config_that_compiles_runs_once():
    x = ones(64)
    with tilesim.emulate("h100", autotune="first") as run:
        tuned(16, 32, 128)[(1,)](x)
    assert (len(run.launches), x.array.tolist()) == (1, [2] * 32 + [1] * 32)
    with pytest.raises(ValueError, match="autotune must be"):
        tilesim.emulate("h100", autotune="best")


TUNED = """
import triton
from triton_kernels import Tensor, double
def test_tuned():
    configs = [triton.Config({"BLOCK": block}, num_warps=1) for block in (64, 4096)]
    triton.autotune(configs, key=[])(double)[(1,)](Tensor(TILE[0]), Tensor(TILE[1].copy()))
"""


def test_the_runner_and_pytest_take_the_option(tmp_path):
    flags = "--target=h100", "--autotune=first", "script.py"
    status, _, error = run_module(tmp_path, TUNED + "test_tuned()", *flags)
    assert (status, "1 launch checked" in error) == (0, True), error
    flags = "-m", "pytest", "--emulate=h100", "--emulate-autotune=first"
    status, out, _ = finish(start(tmp_path, "test_it.py", TUNED, *flags))
    assert (status, "1 launch checked" in out) == (0, True), out


def test_benchmarks_run_their_function_once():
    calls, code = [], do_bench.__code__
    with tilesim.emulate("h100"):
        assert do_bench(lambda: calls.append(1), rep=1000) > 0
        assert len(do_bench_cudagraph(lambda: calls.append(2), quantiles=[0.5, 0.2, 0.8])) == 3
        assert len(do_bench(fn=lambda: calls.append(3), return_mode="all")) == 1
    assert (calls, do_bench.__code__) == ([1, 2, 3], code)


def test_a_sweep_stops_after_its_first_size(monkeypatch):
    # Triton's own loop needs pandas and matplotlib.
    monkeypatch.setattr("tilesim._triton.benchmarks._sweep", lambda _, bench, *__: bench.x_vals)
    bench = triton.testing.Benchmark(["n"], range(4, 9), "way", ["a"], ["A"], "plot", {})
    with tilesim.emulate("h100"):
        assert triton.testing.perf_report(bench)(print).run(return_df=True) == [4]
    assert bench.x_vals == range(4, 9)


def test_a_script_that_profiles_reaches_its_end_and_is_told_once(tmp_path):
    script = """
        import triton, triton.profiler as proton
        from triton_kernels import Tensor, double
        def launch():
            double[(1,)](Tensor(TILE[0]), Tensor(TILE[1].copy()), BLOCK=64, num_warps=1)
        proton.start("profile", hook="triton")
        proton.deactivate()
        proton.activate(0)
        with proton.scope("work", {"bytes": 8}):
            triton.testing.do_bench(launch), triton.testing.do_bench(launch)
        proton.finalize()
    """
    status, _, error = run_module(tmp_path, script, "--target=h100", "script.py")
    assert (status, error.count("mean nothing"), "2 launches" in error) == (0, 1, True), error
    assert "time (ns)" in json.loads((tmp_path / "profile.hatchet").read_text())[0]["metrics"]


def test_the_wrapper_of_cublas_sums_in_float32():
    torch = pytest.importorskip("torch")
    with tilesim.emulate("h100"):
        blas = triton._C.libtriton.nvidia.cublas.CublasLt(torch.empty(1024, device="cuda"))
        a, b, c = (
            torch.ones(size, device="cuda").half() for size in [(2, 4096), (3, 4096), (2, 3)]
        )
        blas.gemm(a, b, c, d := torch.empty_like(c), 0.25, 3)
        blas.matmul(a, b, c)
        with pytest.raises(RuntimeError, match="dimensions do not match"):
            blas.matmul(a, b.T, c)
    assert (c == 4096).all() and (d == 1027).all()


@triton.jit
def product(a, b, out):
    rows, depth = tl.arange(0, 64)[:, None], tl.arange(0, 256)[None, :]
    sums = tl.dot(tl.load(a + 256 * rows + depth), tl.load(b + 256 * rows + depth).T)
    tl.store(out + 64 * rows + rows.T, sums)


def test_the_wrapper_of_cublas_sums_8_bit_floats_as_a_kernel_does():
    torch = pytest.importorskip("torch")
    with tilesim.emulate("h100"):
        torch.manual_seed(0)
        a, b = torch.randn(2, 64, 256, device="cuda").to(torch.float8_e4m3fn)
        ours, theirs = torch.zeros(2, 64, 64, device="cuda")
        product[(1,)](a, b, ours)
        triton._C.libtriton.nvidia.cublas.CublasLt(theirs).matmul(a, b, theirs)
    assert torch.equal(ours, theirs) and not torch.equal(ours, a.float() @ b.float().T)


@pytest.mark.parametrize(("kind", "block"), [("mxfp8", 32), ("nvfp4", 16)])
def test_the_wrapper_of_cublas_scales_blocks(kind, block):
    torch = pytest.importorskip("torch")
    from triton.tools.mxfp import MXFP4Tensor

    random = np.random.default_rng(0)
    values = random.choice([-3, -1, 0, 0.5, 2], (2, 256, 256))
    scales = 2.0 ** random.integers(-1, 2, (2, 256, 256 // block))
    # The offsets of cuBLAS's manual.
    row, column = np.indices(scales.shape[1:])
    tile = row // 128 * (64 // block) + column // 4
    tiled = np.zeros((2, row.size))
    tiled[:, 512 * tile + row % 32 * 16 + row % 128 // 32 * 4 + column % 4] = scales
    sides, tiled = torch.tensor(values).float(), torch.tensor(tiled).float()
    if kind == "mxfp8":
        sides, tiled = sides.to(torch.float8_e4m3fn), (tiled.log2() + 127).byte()
    else:
        sides, tiled = MXFP4Tensor(sides).to_packed_tensor(2), tiled.to(torch.float8_e4m3fn)
    out = torch.zeros(256, 256, dtype=torch.float16)
    with tilesim.emulate("b200"):
        blas = triton._C.libtriton.nvidia.cublas.CublasLt(out)
        getattr(blas, f"block_scaled_matmul_{kind}")(*sides, out, *tiled)
    a, b = values * np.repeat(scales, block, axis=2)
    np.testing.assert_array_equal(out, (a @ b.T).astype(np.float16))


def test_a_failed_assertion_is_a_runtime_error_that_no_fallback_hides():
    x = Tensor(np.array([9], np.int32))
    with pytest.raises(RuntimeError, match="device-side assert"), tilesim.emulate("h100"):  # noqa: SIM117
        with contextlib.suppress(RuntimeError):
            kernels.talk[(1,)](x, 8, num_warps=1)


CHILDREN = """
import multiprocessing, triton
from triton_kernels import Tensor, double
ARCHITECTURE = triton.runtime.driver.active.get_current_target().arch
def work(count):
    try:
        double[(1,)](Tensor(np.ones(count, np.float32)), Tensor(TILE[1]), BLOCK=64, num_warps=1)
    except Exception:
        pass
if __name__ == "__main__":
    for method, count in [("spawn", 64), ("forkserver", 32)]:
        (child := multiprocessing.get_context(method).Process(target=work, args=[count])).start()
        child.join()
        print(child.exitcode)
"""


def test_a_spawned_child_has_a_block_too(tmp_path):
    _, out, error = run_module(tmp_path, CHILDREN, "--target=b200", "script.py")
    assert (out, error.count("1 launch checked")) == ("0\n1\n", 2), error
    assert "error[out-of-bounds]" in error
