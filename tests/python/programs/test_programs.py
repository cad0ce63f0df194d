"""Programs under `tilesim exec`, each beside its faulty twin."""

import re
import signal

import pytest
from cuda_commands import line_of, places, run, tilesim

STREAM_RACES = (
    *("event", "host_wait", "default_stream", "interleaved", "atomics", "pinned", "pool"),
    *("captured", "constructed", "early_start", "per_thread", "early_in_graph"),
    *("plain_and_atomic", "counter", "pool_freed_by_host"),
)
# The finding's kind, the marks on its lines, some of its words, and the program's error.
MEMORY_FAULTS = {
    "unwritten": ("uninitialized", ["triple"], "an unwritten part", "LaunchFailure"),
    "copied_unwritten": ("uninitialized", ["triple"], "an unwritten part", "LaunchFailure"),
    "managed_overrun": ("out-of-bounds", ["follow"], "whose shape is [4096]", "IllegalAddress"),
    "overrun": ("out-of-bounds", ["triple"], "allocation", "IllegalAddress"),
    "far_overrun": ("out-of-bounds", ["follow"], "which has 32 bytes", "IllegalAddress"),
    "freed": ("out-of-bounds", ["triple", "frees"], "after it was freed", "IllegalAddress"),
    "host_pointer": ("out-of-bounds", ["triple"], "plain host pointer", "IllegalAddress"),
    "peer": ("out-of-bounds", ["triple"], "which is on GPU 0", "IllegalAddress"),
    "assertion": ("assertion", ["checks"], "value > 0", "Assert"),
    "long_copy": ("out-of-bounds", ["long_copy"], "spans 32 bytes from byte 4", None),
    "stale_copy": ("out-of-bounds", ["stale_copy"], "after it was freed", None),
    "wrong_direction": ("out-of-bounds", ["wrong_direction"], "not a GPU's memory", None),
    "double_free": ("out-of-bounds", ["double_free"], "after it was freed", None),
    "large_shared": ("resource-limit", ["large_shared"], "cudaFuncSetAttribute", None),
    "cooperative": ("resource-limit", ["cooperative"], "holds 4224 at once", None),
}


def assert_clean(done):
    assert (done.returncode, done.lines[-1:]) == (0, ["cudaSuccess"]), done.stdout + done.stderr
    assert done.answer["ok"] and done.answer["findings"] == []


def assert_found(done, kind, source, marks, error):
    assert done.returncode == 1 and not done.answer["ok"], done.stdout + done.stderr
    (finding,) = (one for one in done.answer["findings"] if one["severity"] == "error")
    assert finding["kind"] == kind and finding["report"] in done.stderr
    assert {line_of(source, mark) for mark in marks} <= places(finding)
    assert done.lines[-1] == (f"cudaError{error}" if error else "cudaSuccess")
    return finding


@pytest.fixture
def pipeline(built):
    return built("tma_pipeline.cu", "h100", "-lcuda")


def test_a_tma_pipeline_is_proved_and_an_early_release_is_a_race(pipeline):
    assert_clean(done := run(pipeline, "pipeline"))
    (launch,) = done.answer["launches"]
    assert (launch["file"], launch["line"]) == line_of("tma_pipeline.cu", "launches")
    assert launch["name"] == "sum_columns<2>" and launch["verdict"]["deterministic"]
    done = run(pipeline, "pipeline", "faulty")
    finding = assert_found(done, "race", "tma_pipeline.cu", ["loads", "reads"], "LaunchFailure")
    assert "`sum_columns<2>`" in finding["report"]


def test_the_driver_fills_words(pipeline):
    assert_clean(run(pipeline, "wide_fill"))


def test_the_encoder_says_why_it_refuses_a_map(pipeline):
    assert_clean(run(pipeline, "stride"))
    done = run(pipeline, "stride", "faulty")
    finding = assert_found(done, "illegal-instruction", "tma_pipeline.cu", ["encodes"], None)
    assert "multiples of 16" in finding["message"] and "132" in finding["message"]


def test_a_tcgen05_gemm_needs_its_wait(built):
    assert_clean(run(gemm := built("tcgen05_gemm.cu", "b200"), "product"))
    done = run(gemm, "product", "faulty")
    assert_found(done, "race", "tcgen05_gemm.cu", ["multiplies", "loads"], "LaunchFailure")


@pytest.mark.parametrize("name", STREAM_RACES)
def test_work_that_nothing_orders_is_a_race(built, name):
    assert_clean(run(streams := built("streams.cu"), name))
    marks = [f"{name} first", f"{name} second"]
    assert_found(run(streams, name, "faulty"), "race", "streams.cu", marks, "LaunchFailure")


@pytest.mark.parametrize("name", MEMORY_FAULTS)
def test_a_fault_with_memory_or_a_launch(built, name):
    kind, marks, words, error = MEMORY_FAULTS[name]
    assert_clean(run(memory := built("memory.cu"), name, options=["--devices", "2"]))
    done = run(memory, name, "faulty", options=["--devices", "2"])
    assert words in assert_found(done, kind, "memory.cu", marks, error)["report"]


def gives_up_bits(done):
    """Whether the first launch's verdict says that unwritten bits count as written."""
    reasons = done.answer["launches"][0]["verdict"]["reasons"]
    return any("counts the other bits as written" in one["message"] for one in reasons)


@pytest.mark.parametrize("name", ["swap_loop", "two_atomics", "nibbles", "bytes", "shared"])
def test_new_memory_may_be_filled_field_by_field(built, name):
    assert_clean(done := run(program := built("bit_fields.cu"), name))
    assert gives_up_bits(done)
    done = run(program, name, "faulty")
    assert_found(done, "uninitialized", "bit_fields.cu", ["reads"], "LaunchFailure")


@pytest.mark.parametrize("name", ["or_into", "add_into"])
def test_accumulating_into_new_memory_is_no_write_of_a_field(built, name):
    assert_clean(done := run(program := built("bit_fields.cu"), name))
    assert not gives_up_bits(done)
    done = run(program, name, "faulty")
    assert_found(done, "uninitialized", "bit_fields.cu", [name], "LaunchFailure")


@pytest.mark.parametrize("name", ["symbols", "pitched", "subnormals", "virtual_call", "reset"])
def test_results(built, name):
    assert_clean(run(built("memory.cu"), name))


@pytest.mark.parametrize("name", ["callback", "two_callbacks", "threads", "libcudacxx", "at_exit"])
def test_host_threads(built, name):
    assert_clean(run(built("streams.cu"), name))


def test_a_callback_that_waits_is_a_deadlock(built):
    done = run(built("streams.cu"), "waiting_callback")
    assert_found(done, "deadlock", "streams.cu", ["waiting_callback"], None)


def test_a_managed_variable_is_not_split_between_gpus(built):
    done = run(built("memory.cu"), "managed_on_two", options=["--devices", "2"])
    assert done.returncode == 3 and "`__managed__` variables on a second GPU" in done.stderr


def test_unwritten_bytes_that_reach_the_host_are_a_warning(built):
    assert_clean(run(built("memory.cu"), "half_written"))
    done = run(built("memory.cu"), "half_written", "faulty")
    (finding,) = done.answer["findings"]
    assert (done.returncode, finding["severity"], finding["index"]) == (0, "warning", [16])


def test_a_launch_that_may_start_early_is_not_proved(built):
    first, second = run(built("streams.cu"), "early_start").answer["launches"]
    assert first["verdict"]["deterministic"]
    assert "may overlap the kernel before it" in second["verdict"]["reasons"][0]["message"]


def test_atomics_that_streams_share_are_not_proved(built):
    launches = run(built("streams.cu"), "atomics").answer["launches"]
    assert [one["verdict"]["deterministic"] for one in launches] == [True, True, False, True]


@pytest.mark.parametrize(
    "name",
    [
        "last_error",
        "memory",
        "launches",
        "occupancy",
        "capture",
        "edited_capture",
        "graph_updates",
        "library",
    ],
)
def test_results_and_error_codes_are_the_manuals(built, name):
    done = run(built("api.cu"), name, options=["--checks", "off"])
    assert done.lines == ["cudaSuccess"], done.stderr


def test_a_timing_loop_runs_again_only_when_its_inputs_change(built):
    assert_clean(done := run(built("streams.cu"), "timing"))
    assert "100 launches checked" in done.stderr and "97 taken from an equal" in done.stderr
    assert done.stderr.count("counts as 1 ms") == 1


def test_checks_and_ignore_let_a_race_pass(built):
    streams, (_, line) = built("streams.cu"), line_of("streams.cu", "event first")
    warned = run(streams, "event", "faulty", options=["--checks", "warn"])
    assert (warned.returncode, [one["kind"] for one in warned.answer["findings"]]) == (0, ["race"])
    assert_clean(run(streams, "event", "faulty", options=["--checks", "off"]))
    assert_clean(
        run(streams, "event", "faulty", options=["--ignore", "race", f"streams.cu:{line}"])
    )


def test_a_capture_replays_its_finding(built, pipeline, tmp_path):
    for program, name, kind in [
        (pipeline, "pipeline", "race"),
        (built("memory.cu"), "host_pointer", "out-of-bounds"),
        (built("memory.cu"), "unwritten", "uninitialized"),
    ]:
        done = run(program, name, "faulty", options=["--captures", tmp_path])
        (capture,) = re.findall("tilesim: wrote (.*)", done.stderr)
        replay = tilesim("run", capture)
        assert replay.returncode == 1 and f"error[{kind}]" in replay.stderr
    assert len(list(tmp_path.iterdir())) == 3


def test_the_properties_are_the_targets(built):
    said = run(built("memory.cu"), "properties").lines[0]
    assert said == "NVIDIA H100 80GB HBM3 9.0 132 80 232448 1024 65535 1 -1"


def test_a_programs_own_options_are_not_taken_for_ours(built):
    assert_clean(run(built("memory.cu"), "symbols", "--c=32"))


def test_a_kernel_prints_when_the_host_waits(built):
    assert run(built("memory.cu"), "prints").lines == ["host", "kernel", "cudaSuccess"]


def test_the_host_cannot_read_device_memory(built):
    done = run(built("memory.cu"), "host_reads")
    assert done.returncode == 128 + signal.SIGSEGV and "cudaMalloc" in done.stderr


def test_a_function_that_is_lacking_fails_the_run_by_name(built):
    done = run(built("memory.cu"), "texture")
    file, line = line_of("memory.cu", "texture")
    assert (done.returncode, done.lines) == (3, ["cudaSuccess"])
    assert f"does not support `cudaMallocArray`, used at {file}:{line}" in done.stderr


def test_a_baseline_accepts_one_race_and_stops_the_program_at_another(built, tmp_path):
    streams, options = built("streams.cu"), ["--baseline", tmp_path / "baseline.json"]
    assert_clean(run(streams, "event", "faulty", options=[*options, "--update-baseline"]))
    assert_clean(done := run(streams, "event", "faulty", options=options))
    assert "error[" not in done.stderr and "accepts 1 of 1" in done.stderr
    done = run(streams, "pinned", "faulty", options=[*options, "--sarif", tmp_path / "out.sarif"])
    assert_found(done, "race", "streams.cu", ["pinned first"], "LaunchFailure")
    assert "stale in the baseline" in done.stderr
    assert '"ruleId": "race"' in (tmp_path / "out.sarif").read_text()
