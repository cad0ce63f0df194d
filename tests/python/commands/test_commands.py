"""`python -m tilesim`, `pytest --emulate` and Ctrl-C, each in a process of its own."""

import json
import os
import select
import signal
import subprocess
import sys
import time

import pytest
from processes import HELPERS, PATIENCE_SECONDS, finish, run_module, start
from small_kernels import line_of

CHECKED_ONE = "tilesim: 1 launch checked, 0 errors, 0 warnings, 1 proved deterministic\n"


def test_script_runs_as_python_would_run_it(tmp_path):
    (tmp_path / "neighbour.py").write_text("FACTOR = 2")
    code = """
        import sys, neighbour
        print(__name__, sys.argv[1:], (gpu_double(TILE) == TILE * neighbour.FACTOR).all())
    """
    outcome = run_module(tmp_path, code, "--target", "B200", "script.py", "--seed", "x")
    assert outcome == (0, "__main__ ['--seed', 'x'] True\n", CHECKED_ONE)


@pytest.mark.parametrize(
    ("code", "options", "ending"),
    [
        ("", [], "NO KERNEL WAS LAUNCHED, so nothing was checked: 0 launches checked, 0 errors"),
        ("tpu_double(TILE)", ["--checks=off"], "0 errors, 0 warnings, 1 run with checks off"),
        ("tpu_double(TILE); tpu_double(TILE); 1 / 0", [], ": 2 launches checked, 0 errors"),
        (
            "import tilesim\nwith tilesim.emulate('h100'): gpu_double(TILE)",
            [],
            ": 1 launch checked",
        ),
    ],
)
def test_the_last_line_says_what_was_checked(tmp_path, code, options, ending):
    _, _, error = run_module(tmp_path, code, "--target=tpu-v5e", *options, "script.py")
    assert ending in error.splitlines()[-1]


@pytest.mark.parametrize("script", ["script.py", "-"])
def test_a_missing_extra_is_named_after_the_scripts_own_frames(tmp_path, script):
    (tmp_path / "script.py").write_text(code := "import sys; sys.path.clear(); import jax")
    command = [sys.executable, "-m", "tilesim", "--target=h100", script]
    done = subprocess.run(command, cwd=tmp_path, input=code, capture_output=True, text=True)
    assert done.returncode == 1 and "pip install 'tilesim[jax]'" in done.stderr, done.stderr
    assert "runpy" not in done.stderr and "__main__.py" not in done.stderr, done.stderr


def test_every_error_of_a_script_is_shown(tmp_path):
    code = """
        import contextlib
        for index in (11, 22, 22):
            with contextlib.suppress(jax.errors.JaxRuntimeError):
                tpu_block(TILE, index).block_until_ready()
    """
    status, _, error = run_module(tmp_path, code, "--target=tpu-v5e", "script.py")
    assert (status, error.count("error[out-of-bounds]"), "[22, 0]" in error) == (1, 2, True)
    assert error.endswith(
        "tilesim: 3 launches checked, 3 errors, 0 warnings, 0 proved deterministic\n"
    )


@pytest.mark.parametrize("workers", [[], ["-n", "2"]])
@pytest.mark.parametrize(
    ("body", "said"),
    [("pass", "NO KERNEL WAS LAUNCHED"), ("gpu_double(TILE)", ": 2 launches checked")],
)
def test_pytest_says_what_was_checked(tmp_path, workers, body, said):
    code = f"def test_one(): {body}\ndef test_two(): {body}"
    command = "-m", "pytest", "--emulate=h100", *workers
    status, out, _ = finish(start(tmp_path, "test_it.py", code, *command))
    assert (status, said in out.splitlines()[-2]) == (0, True)


@pytest.mark.parametrize(
    ("code", "status", "message"),
    [
        ("gpu_deadlock(TILE); raise SystemExit(0)", 1, f"small_kernels.py:{line_of('deadlock')}"),
        ("read_texture()", 3, "tilesim does not support"),
        ("raise SystemExit(7)", 7, ""),
    ],
)
def test_exit_status(tmp_path, code, status, message):
    returned, _, error = run_module(tmp_path, code, "--target", "h100", "script.py")
    assert returned == status
    assert message in error
    assert "Traceback" not in error


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "required: --target, script\n"),
        (["script.py"], "--target"),
        (["--target", "v100", "script.py"], "unknown target"),
        (["--target", "h100", "missing.py"], "cannot read missing.py"),
    ],
)
def test_bad_usage(tmp_path, arguments, message):
    status, _, error = run_module(tmp_path, "", *arguments)
    assert status == 2
    assert message in error


def test_persistent_cache_does_not_mix_up_kernels(tmp_path):
    """The two runs differ in nothing that XLA sees, so the second reuses the first's executable."""
    code = """
        import sys
        jax.config.update("jax_compilation_cache_dir", "cache")
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        jax.config.update("jax_persistent_cache_min_entry_size_bytes", -1)

        def scale(x_ref, out_ref):
            out_ref[...] = x_ref[...] * float(sys.argv[1])

        print(np.asarray(pl.pallas_call(scale, out_shape=like(TILE))(TILE))[0, 1])
    """
    first = run_module(tmp_path, code, "--target", "tpu-v5e", "script.py", "3")
    entries = set((tmp_path / "cache").iterdir())
    second = run_module(tmp_path, code, "--target", "tpu-v5e", "script.py", "5")
    assert (first[:2], second[:2]) == ((0, "3.0\n"), (0, "5.0\n"))
    assert set((tmp_path / "cache").iterdir()) == entries != set()


def run_pytest(folder, code, *arguments):
    return finish(start(folder, "test_it.py", code, "-m", "pytest", "-rA", *arguments))


def test_pytest_blames_the_test_whose_kernel_failed(tmp_path):
    code = """
        KIND = jax.devices()[0].device_kind

        def test_faulty():
            tpu_block(TILE, 3)

        def test_sound():
            assert KIND == "TPU v5 lite"
            assert (tpu_block(TILE, 0) == TILE).all()
    """
    status, out, _ = run_pytest(tmp_path, code, "--emulate=tpu-v5e")
    assert status == 1
    assert "FAILED test_it.py::test_faulty" in out
    assert "error[out-of-bounds]" in out
    assert "1 failed, 1 passed" in out


def test_a_conftest_is_loaded_inside_the_block(tmp_path):
    (tmp_path / "conftest.py").write_text("import tilesim\nassert tilesim.current_target()")
    status, out, _ = run_pytest(tmp_path, "def test_nothing(): pass", "--emulate=h100")
    assert status == 0 and "1 passed" in out


ASKS_AS_IT_LOADS = """
    import jax
    FOUND = jax.default_backend(), len(jax.devices("tpu"))
"""


def test_the_runner_gives_jax_devices_even_if_it_insists_on_the_chip(tmp_path):
    code = f'    jax.config.update("jax_platforms", "tpu"){ASKS_AS_IT_LOADS}    print(*FOUND)'
    options = ("--target", "tpu-7x", "--devices", "4")
    assert run_module(tmp_path, code, *options, "script.py")[:2] == (0, "tpu 4\n")


@pytest.mark.parametrize(("conftest", "count"), [("", 3), ('parser.addoption("--devices")', 1)])
def test_pytest_takes_devices_unless_a_conftest_does(tmp_path, conftest, count):
    (tmp_path / "conftest.py").write_text(f"def pytest_addoption(parser): {conftest or 'pass'}")
    code = f"{ASKS_AS_IT_LOADS}    def test_it(): assert FOUND == ('tpu', {count})"
    status, out, _ = run_pytest(tmp_path, code, "--emulate=tpu-v5e", "--devices", "3")
    assert status == 0 and "1 passed" in out


MARKED = """
    import pytest, tilesim

    @pytest.mark.emulate("h100")
    def test_own_target():
        assert tilesim.current_target() == "h100" and (gpu_double(TILE) == 2 * TILE).all()

    @pytest.mark.emulate("tpu-v6e")
    def test_faulty():
        tpu_block(TILE, 3)

    @pytest.mark.emulate("v100")
    def test_misspelt():
        pass

    @pytest.mark.emulate(seed=5)
    def test_options_only():
        assert tilesim.current_target() == "tpu-v5e"

    def test_unmarked(pytestconfig):
        assert tilesim.current_target() == pytestconfig.getoption("emulate")
"""


@pytest.mark.parametrize(
    ("arguments", "summary"),
    [
        ((), "1 failed, 2 passed, 1 skipped, 1 error"),
        (("--emulate=tpu-v5e", "--numprocesses=2"), "1 failed, 3 passed, 1 error"),
    ],
)
def test_the_marker_alone_and_under_xdist(tmp_path, arguments, summary):
    _, out, _ = run_pytest(tmp_path, MARKED, "--strict-markers", *arguments)
    assert summary in out and "FAILED test_it.py::test_faulty" in out and "unknown target" in out


def test_a_script_on_standard_input_gives_json():
    command = [sys.executable, "-m", "tilesim", "--target", "tpu-v5e", "--json", "-"]
    code = "from small_kernels import *\ntpu_block(TILE, 3)"
    done = subprocess.run(command, input=code, cwd=HELPERS, capture_output=True, text=True)
    answer = json.loads(done.stdout)
    assert (done.returncode, answer["ok"]) == (1, False)
    assert [finding["kind"] for finding in answer["findings"]] == ["out-of-bounds"]


def test_pytest_refuses_an_unknown_target(tmp_path):
    status, _, error = run_pytest(tmp_path, "", "--emulate=v100")
    assert status == pytest.ExitCode.USAGE_ERROR
    assert "unknown target" in error


@pytest.mark.parametrize(
    ("target", "is_async", "wait"),
    [
        ("tpu-v5e", False, "np.asarray(endless(TILE))"),
        ("tpu-v5e", True, "endless(TILE).block_until_ready()"),
        ("tpu-v5e", False, "while True: swallowing_errors(endless)"),
        ("h100", True, "[endless(TILE) for _ in range(100)]"),
        ("h100", True, "endless(TILE)"),
    ],
)
def test_ctrl_c_stops_a_kernel_on_any_thread(tmp_path, target, is_async, wait):
    code = f"""
        import contextlib, signal, threading, time, tilesim
        signal.signal(signal.SIGINT, signal.default_int_handler)
        jax.config.update("jax_cpu_enable_async_dispatch", {is_async})
        endless = jax.jit(lambda x: spin({target!r}, x, 2**30))

        def swallowing_errors(kernel):
            with contextlib.suppress(Exception):
                kernel(TILE).block_until_ready()

        def announce():
            while not run.launches:
                time.sleep(0.01)
            print("running", flush=True)

        try:
            with tilesim.emulate({target!r}) as run:
                threading.Thread(target=announce, daemon=True).start()
                {wait}
        except KeyboardInterrupt:
            print("interrupted", jax.devices()[0].device_kind)
        with tilesim.emulate({target!r}):
            print(spin({target!r}, TILE, 10)[0, 0])
    """
    process = start(tmp_path, "script.py", code, "script.py")
    announcement = process.stdout.readline()
    time.sleep(0.2)
    process.send_signal(signal.SIGINT)
    assert (announcement, *finish(process)) == ("running\n", 0, "interrupted cpu\n2.0\n", "")


@pytest.mark.parametrize(("target", "units"), [("h100", "clusters"), ("tpu-v5e", "grid steps")])
def test_a_long_launch_shows_its_progress_on_a_terminal(tmp_path, monkeypatch, target, units):
    monkeypatch.setenv("TERM", "xterm")
    screen, terminal = os.openpty()
    code = f"spin({target!r}, TILE, 2**30)"
    command = "-m", "tilesim", "--target", target, "script.py"
    process = start(tmp_path, "script.py", code, *command, stderr=terminal)
    os.close(terminal)
    shown = b""
    try:
        while b" s" not in shown and select.select([screen], [], [], PATIENCE_SECONDS)[0]:
            shown += os.read(screen, 1000)
    finally:
        process.kill()
        process.communicate()
        os.close(screen)
    assert f"tilesim: count: 0 of 1 {units}, " in shown.decode()
