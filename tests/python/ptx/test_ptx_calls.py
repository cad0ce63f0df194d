"""A finding inside a helper shows the calls that lead there."""

import itertools
import json

import numpy as np
import pytest
from ptx_snippets import module, result

import tilesim

FILES = '.file 1 "kernel.cu" .file 2 "helpers.cuh" .file 3 "sm_32_intrinsics.hpp"'
STRAY = "st.global.u32 [d3+4096], r1"


def inlined(*places):
    """The `.loc` lines of a chain, from the kernel's own line inwards."""
    lines = [f".loc {places[0]} 1"]
    for outer, inner in itertools.pairwise(places):
        lines.append(f".loc {inner} 1, function_name f, inlined_at {outer} 1")
    return "\n".join([*lines, ""])


def error_of(body, top=FILES, **options):
    with pytest.raises(tilesim.KernelError) as raised:
        result(body, top=top, **options)
    return raised.value


def chain(side):
    return [f"{side.file}:{side.line}", *map(str, side.callers)]


def test_a_librarys_lines_are_left_out():
    error = error_of(inlined("1 41", "2 7", "3 90", "2 20", "3 91") + STRAY)
    assert chain(error.finding) == ["helpers.cuh:20", "helpers.cuh:7", "kernel.cu:41"]
    assert (error.file, error.line) == ("helpers.cuh", 20)
    assert "called from kernel.cu:41" in str(error)
    assert str(error).count("helpers.cuh:20") == 1
    callers = json.loads(error.finding.to_json())["callers"]
    assert callers[-1] == {"file": "kernel.cu", "line": 41, "column": 0}


def test_callers_that_are_only_in_a_comment():
    loc = ".loc 3 9 1 // sm_32_intrinsics.hpp:9:1 @[ helpers.cuh:7:2 @[ kernel.cu:41:3 ] ]\n"
    assert chain(error_of(loc + STRAY).finding) == ["helpers.cuh:7", "kernel.cu:41"]


def test_both_sides_of_a_race_have_their_calls():
    store = "st.shared.u32 [s], r2;"
    body = (
        "mov.u32 r2, %tid.x; setp.eq.u32 p, r2, 0;"
        + f"{inlined('1 41', '2 7')} @p {store} setp.eq.u32 p, r2, 32;"
        + f"{inlined('1 42', '2 7')} @p {store}"
    )
    finding = error_of(body, FILES + " .shared .u32 s;", block=64).finding
    chains = sorted([chain(finding), chain(finding.other)])
    assert chains == [["helpers.cuh:7", "kernel.cu:41"], ["helpers.cuh:7", "kernel.cu:42"]]
    assert "kernel.cu:41" in str(finding) and "kernel.cu:42" in str(finding)


def test_each_call_of_a_helper_has_its_own_finding():
    use = "ld.shared.u32 r2, [s]; add.u32 r2, r2, 1; st.global.u32 [d3], r2; bar.sync 0;"
    body = inlined("1 41", "2 7") + use + inlined("1 42", "2 7") + use.replace("[d3]", "[d3+8]")
    text, args = module(body, FILES + " .shared .u32 s;"), [np.zeros(3, np.uint64)]
    with pytest.warns(tilesim.KernelWarning):
        run = tilesim.run_ptx(text, "h100", entry="k", grid=1, block=1, args=args, checks="warn")
    assert sorted(finding.callers[0].line for finding in run.findings) == [41, 42]


@pytest.mark.parametrize("has_lines", [True, False])
def test_a_real_call(has_lines):
    own, call = (".loc 2 7 1", ".loc 1 41 1") if has_lines else ("", "")
    function = f"{FILES} .func f(.reg .b64 a) {{ {own} st.global.u32 [a+4096], 1; ret; }}"
    error = error_of(f"{call} call f, (d3)", function)
    expected = ["helpers.cuh:7", "kernel.cu:41"] if has_lines else ["<ptx>:5", "<ptx>:10"]
    assert chain(error.finding) == expected


@pytest.mark.parametrize("depth", [20, 5000])
def test_a_long_chain_keeps_its_ends(depth):
    error = error_of(inlined("1 41", *(f"2 {line}" for line in range(1, depth + 1))) + STRAY)
    assert (error.line, str(error.finding.callers[-1])) == (depth, "kernel.cu:41")
    assert str(error).count("called from") == 6
    assert "more calls" in str(error)


def test_a_capture_and_its_page_show_the_text_of_a_call(tmp_path):
    (kernel := tmp_path / "kernel.cu").write_text("\n" * 40 + "  store_tile(out);\n")
    error = error_of(inlined("1 41", "2 7") + STRAY, FILES.replace("kernel.cu", str(kernel)))
    call = f"called from {kernel}:41: store_tile(out);"
    assert call in str(error)
    error.launch.inspect().save_page(tmp_path / "page.html")
    assert call in (tmp_path / "page.html").read_text()
