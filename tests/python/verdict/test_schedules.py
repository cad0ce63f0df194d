"""`schedules`: a launch that is not proved runs again, and leaves nothing of that behind."""

import json
import pathlib
import re
import subprocess
import sys

import numpy as np
import pytest
import unproved_kernels as kernels
from jax.experimental import pallas as pl
from meshes import on_devices, rows
from processes import finish, start
from small_kernels import TILE, like, line_of
from unproved_kernels import BODY_LINE, LAST_WRITER, module, run

import tilesim

pytestmark = pytest.mark.filterwarnings("ignore::tilesim.KernelWarning")
COMMAND = pathlib.Path(sys.executable).with_name("tilesim")
FIRST_SEED = 9_000_000_000
IS_FIRST = "atom.relaxed.gpu.global.exch.b32 v, [out+4], 1; setp.eq.u32 p, v, 0; "
IF_ANOTHER_IS_FIRST = IS_FIRST + "setp.ne.and.u32 p, block, 1, p; "


def results(finding):
    """The element's two values, by seed."""
    pairs = re.findall(r"(\S+) (?:\(0x\w+\) )?with `seed=(\d+)`", finding.message)
    assert finding.kind == "nondeterministic" and len(pairs) == 2 and pairs[0][0] != pairs[1][0]
    assert int(pairs[1][1]) == finding.seed >= FIRST_SEED
    return {int(seed): np.float32(value) for value, seed in pairs}


def failure(body, out=None, **options):
    with pytest.raises(tilesim.KernelError) as raised:
        run(body, out, schedules=16, **options)
    return raised.value


def left_by(body, size=(2, 4), **options):
    run(body, out := np.zeros(size, np.uint32), **options)
    return out


def test_the_first_difference_comes_with_two_seeds_that_replay_it():
    finding = failure(LAST_WRITER, out := np.zeros((2, 4), np.uint32), seed=5).finding
    assert (finding.buffer, finding.index, finding.line) == ("arg0", (1, 1), BODY_LINE)
    assert list(results(finding)) == [5, finding.seed]
    for seed, value in results(finding).items():
        assert left_by(LAST_WRITER, seed=seed)[1, 1] == value
    np.testing.assert_array_equal(out, left_by(LAST_WRITER, seed=5))


def test_a_byte_that_only_another_schedule_writes_is_compared_and_taken_back():
    body = IF_ANOTHER_IS_FIRST + "@p st.global.u32 [out], 7"
    error = failure(body, out := np.zeros(8, np.uint32))
    assert (error.finding.index, sorted(results(error.finding).values())) == ((0,), [0, 7])
    assert out.tolist() == [0, 1, 0, 0, 0, 0, 0, 0]


@pytest.mark.parametrize("checks", ["warn", "off"])
def test_a_difference_is_only_listed_unless_checks_raise(checks):
    findings = run(LAST_WRITER, checks=checks, schedules=16).findings
    assert [one.kind for one in findings] == ["nondeterministic"]


def test_a_difference_can_be_ignored():
    ignore = [("nondeterministic", f"<ptx>:{BODY_LINE}")]
    assert run(LAST_WRITER, ignore=ignore, schedules=16).findings == []


@pytest.mark.parametrize("lead", [0, 1], ids=["aligned", "copied"])
def test_each_schedule_starts_from_the_same_memory_and_variables(lead):
    body = "red.global.add.u32 [total], block; red.global.add.u32 [out], block"
    loaded = tilesim.load_ptx(module(body), "h100", checks="off", schedules=4)
    out = np.frombuffer(bytearray(64), np.uint32, offset=4 * lead)
    for launches in (1, 2):
        assert loaded.launch("k", grid=4, block=1, args=[out]).findings == []
        assert (out[0], loaded.variables["total"][0]) == (10 * launches, 100 + 10 * launches)


def test_variables_are_compared():
    loaded = tilesim.load_ptx(module("atom.global.exch.b32 v, [total], block"), "h100")
    with pytest.raises(tilesim.KernelError) as raised:
        loaded.launch("k", grid=4, block=1, args=[None], schedules=16)
    assert raised.value.finding.buffer == "total"
    assert loaded.variables["total"][0] == results(raised.value.finding)[0]


def test_a_fault_of_another_schedule_has_its_seed():
    body = IF_ANOTHER_IS_FIRST + "st.global.u32 [out+8], 3; @p trap"
    error = failure(body, out := np.zeros(4, np.uint32), checks="off")
    assert error.kind == "assertion" and f"`seed={error.finding.seed}` replays" in str(error)
    assert out.tolist() == [0, 1, 3, 0] and not error.launch.verdict.deterministic
    assert [one.seed for one in error.launch.inspect().findings] == [error.finding.seed]
    with pytest.raises(tilesim.KernelError, match="assertion"):
        left_by(body, checks="off", seed=error.finding.seed)


def test_a_finding_of_another_schedule_takes_the_place_of_the_difference():
    race = "st.global.u32 [out+8], block; "
    body = race + IF_ANOTHER_IS_FIRST + "\n@p st.global.u32 [out+8], 9"
    first, *later = run(body, checks="warn", schedules=16).findings
    assert first.seed == 0 and later
    assert all(one.kind == "race" and one.seed >= FIRST_SEED for one in later)


def test_stops_and_prints_belong_to_the_first_run(capfd):
    hits = []

    def kernel(x_ref, out_ref):
        pl.debug_print("once")
        out_ref[...] = x_ref[...] + 1  # adds

    stop = tilesim.at_line(f"{__file__}:{line_of('adds', __file__)}", hits.append)
    with tilesim.emulate("tpu-v5e", checks="off", schedules=3, stops=[stop]) as block:
        result = pl.pallas_call(kernel, out_shape=like(TILE), input_output_aliases={0: 0})(TILE)
    np.testing.assert_array_equal(result, TILE + 1)
    assert (block.findings, len(hits), capfd.readouterr().out.count("once")) == ([], 1, 1)


def test_a_proved_launch_runs_once(tmp_path):
    code = """
        from unproved_kernels import *
        print(run(OWN_WORD, schedules=10**9).launches[0].verdict)
    """
    assert finish(start(tmp_path, "script.py", code, "script.py"))[1] == "deterministic\n"


def test_an_interrupt_leaves_the_first_runs_bytes(tmp_path):
    code = """
        import signal, threading
        from unproved_kernels import *
        run(LAST_WRITER, first := np.zeros(8, np.uint32), checks="off")
        # A background job inherits an ignored SIGINT.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Timer(1, signal.raise_signal, [signal.SIGINT]).start()
        try:
            run(LAST_WRITER, out := np.zeros(8, np.uint32), checks="off", schedules=10**9)
        except KeyboardInterrupt:
            print(out.any(), (out == first).all())
    """
    assert finish(start(tmp_path, "script.py", code, "script.py"))[1] == "True True\n"


@pytest.mark.parametrize(
    ("target", "kernel", "where"),
    [
        ("h100", kernels.gpu_last_sender, 0),
        ("tpu-v5e", kernels.tpu_last_sender, 2),
    ],
)
def test_devices_that_run_together(target, kernel, where):
    def result(**options):
        with tilesim.emulate(target, checks="off", **options) as block:
            return on_devices(3, kernel, rows(3)).reshape(3, 8, 128), block

    out, block = result(schedules=16)
    (finding,) = block.findings
    assert f"on device {where}" in finding.message
    assert [launch.verdict.deterministic for launch in block.launches] == [False] * 3
    np.testing.assert_array_equal(out, result()[0])
    for seed, value in results(finding).items():
        assert result(seed=seed)[0][where][finding.index] == value


def test_devices_that_each_run_on_their_own():
    with tilesim.emulate("h100", checks="off", schedules=16) as block:
        on_devices(2, kernels.summed_rows, np.tile(kernels.TERMS, (2, 1)))
    assert [one.kind for one in block.findings] == ["nondeterministic"]
    assert "on device" in block.findings[0].where


def test_a_capture_replays_and_its_page_has_the_verdict(tmp_path):
    """Only other schedules read the far word, and a large array is kept only where touched."""
    body = IF_ANOTHER_IS_FIRST + "@p ld.global.u32 v, [out+4000000]; @p st.global.u32 [out], v"
    out = np.zeros(1 << 20, np.uint32)
    out[1_000_000] = 42
    error = failure(body, out)
    assert sorted(results(error.finding).values()) == [0, 42]
    error.launch.save(capture := tmp_path / "kept.tilesim")
    command = [COMMAND, "run", capture, "--json", "--page", tmp_path / "page.html"]
    done = subprocess.run(command, capture_output=True, text=True)
    answer = json.loads(done.stdout)
    assert (done.returncode, answer["findings"][0]["message"]) == (1, error.finding.message)
    assert answer["verdict"] == json.loads(error.launch.verdict.to_json())
    data = re.search(r'id="data">(.*?)</script>', (tmp_path / "page.html").read_text())[1]
    assert json.loads(data)["verdict"]["reasons"] == list(map(str, error.launch.verdict.reasons))


def test_float_atomics_in_triton():
    triton = pytest.importorskip("triton")
    from triton_kernels import Tensor, add_rows

    def total(kernel=add_rows, **options):
        x, out = Tensor(kernels.TERMS), Tensor(np.zeros(128, np.float32))
        with tilesim.emulate("h100", checks="warn", **options) as block:
            kernel[(len(kernels.TERMS),)](x, out, COLUMNS=128)
        return out.array, block

    out, block = total(schedules=16)
    line = line_of("adds in any order", add_rows.fn.__code__.co_filename)
    (finding,) = block.findings
    assert finding.line == block.launches[0].verdict.reasons[0].line == line
    np.testing.assert_array_equal(out, total()[0])
    for seed, value in results(finding).items():
        assert total(seed=seed)[0][finding.index] == value

    configs = [triton.Config({}, num_warps=warps) for warps in (1, 4)]
    tuned = triton.autotune(configs, key=[])(add_rows)
    assert [one.verdict.deterministic for one in total(tuned)[1].launches] == [False] * 3
    with pytest.raises(tilesim.KernelError, match="unproved"):
        total(tuned, require="deterministic")
