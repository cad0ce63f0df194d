"""Baselines, SARIF and project settings, in a small project with a known race."""

import json
import os
import shutil
import subprocess
import sys
from xml.etree import ElementTree

import pytest
from processes import HELPERS

KERNELS = """
import jax, numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

X = np.ones((8, 128), np.float32)

def call(kernel):
    specs, scratch = [pl.BlockSpec(memory_space=pl.ANY)], [pltpu.SemaphoreType.DMA]
    out = jax.ShapeDtypeStruct(X.shape, X.dtype)
    return np.asarray(pl.pallas_call(kernel, out, in_specs=specs, scratch_shapes=scratch)(X))

def known(x, out, sem):
    copy = pltpu.async_copy(x, out, sem)
    out[...] += 1
    copy.wait()

def test_known():
    assert (call(known) == 2).all()
"""
# Its lines have the same text.
NEW = """
def new(x, out, sem):
    copy = pltpu.async_copy(x, out, sem)
    out[...] += 1
    copy.wait()

def test_new():
    call(new)
"""
SCRIPT = "import test_k\nfor name in dir(test_k):\n  if 'test_' in name: vars(test_k)[name]()"
RUNNER = "tilesim --target tpu-v5e"


@pytest.fixture
def project(tmp_path):
    (folder := tmp_path / "größe" / "my src").mkdir(parents=True)
    (folder.parent / ".git").mkdir()
    (folder / "test_k.py").write_text(KERNELS)
    (folder / "script.py").write_text(SCRIPT)
    return folder


def run(folder, command):
    words = [sys.executable, "-m", *command.split()]
    paths = os.pathsep.join(filter(None, [str(HELPERS), os.environ.get("PYTHONPATH")]))
    options = {"capture_output": True, "text": True, "timeout": 120}
    done = subprocess.run(words, cwd=folder, env=os.environ | {"PYTHONPATH": paths}, **options)
    return done.returncode, done.stdout + done.stderr


def test_a_baseline_survives_a_move_and_fails_on_a_new_finding(project, tmp_path):
    status, text = run(project, f"{RUNNER} --baseline b.json --update-baseline script.py")
    assert status == 0 and "1 added, 0 removed" in text, text
    (entry,) = json.loads(written := (project / "b.json").read_text())["findings"]
    assert entry["sides"][1] == [
        {"file": "my src/test_k.py", "function": "known", "code": "out[...] += 1"}
    ]

    moved = shutil.move(project.parent, tmp_path / "elsewhere") / project.name
    wrapped = KERNELS.replace("(x, out, sem)\n", "(\n      x,out,  # why\n      sem,\n    )\n")
    edited = "# moved\n" + NEW + wrapped
    (moved / "test_k.py").write_text(edited, newline="\r\n")
    (moved / "b.json").write_text(written, "utf-16")
    status, text = run(moved, f"{RUNNER} --baseline b.json --sarif out.sarif script.py")
    assert status == 1 and "accepts 1 of 2 findings" in text and "stale" not in text, text
    (result,) = json.loads((moved / "out.sarif").read_text())["runs"][0]["results"]
    places = [one["physicalLocation"] for one in result["locations"] + result["relatedLocations"]]
    assert [place["region"]["startLine"] for place in places] == [5, 4]
    assert {place["artifactLocation"]["uri"] for place in places} == {"my%20src/test_k.py"}


def test_pytest_on_two_targets_under_xdist(project):
    (project.parent / "pyproject.toml").write_text('[tool.tilesim]\nbaseline = "b.json"')
    status, text = run(project, "pytest --emulate tpu-v5e --update-baseline")
    assert status == 0 and (project.parent / "b.json").exists(), text
    (project / "test_k.py").write_text(KERNELS + NEW)
    options = "-n 1 --sarif out.sarif --emulate-captures saved --junitxml reports/all.xml"
    status, text = run(project, f"pytest --emulate tpu-v5e,tpu-v6e {options}")
    assert status == 1 and text.count("1 failed, 1 passed") == 2, text
    assert "tpu-v5e FAILED, tpu-v6e FAILED\ntilesim: 4 launches checked, 2 errors" in text
    assert len(json.loads((project / "out.sarif").read_text())["runs"][0]["results"]) == 1
    suffixes = sorted(path.suffix for path in (project / "saved").glob("*test_new*"))
    assert suffixes == [".html", ".html", ".tilesim", ".tilesim"]
    cases = ElementTree.parse(project / "reports/all.xml").iter("testcase")
    failed = [(it.get("classname")[:7], it.get("name"), len(it) > 0) for it in cases]
    tests = [("test_known", False), ("test_new", True)]
    assert failed == [(target, *test) for target in ("tpu-v5e", "tpu-v6e") for test in tests]


CHILDREN = """
import contextlib, multiprocessing, sys

def work(name):
    import test_k
    with contextlib.suppress(Exception):
        vars(test_k)[name]()

if __name__ == "__main__":
    for method, name in zip(sys.argv[1::2], sys.argv[2::2]):
        multiprocessing.get_context(method).Process(target=work, args=[name]).start()
"""


def test_children_share_the_baseline_even_if_nobody_waits_for_them(project):
    (project / "test_k.py").write_text(KERNELS + NEW)
    (project / "script.py").write_text(CHILDREN)
    status, text = run(
        project, f"{RUNNER} --baseline b.json --update-baseline script.py fork test_known"
    )
    assert status == 0 and "1 added" in text, text
    children = "spawn test_known spawn test_new"
    status, text = run(project, f"{RUNNER} --baseline b.json --sarif s script.py {children}")
    assert status == 1 and "accepts 1 of 2 findings" in text, text
    assert len(json.loads((project / "s").read_text())["runs"][0]["results"]) == 1


SHARED = """
import numpy as np, pytest, tilesim, triton, triton.language as tl
from triton_kernels import Tensor

@triton.jit
def put(out):
    tl.store(out + tl.arange(0, 32), tl.program_id(0))

@triton.jit
def old(out):
    put(out)

@triton.jit
def new(out):
    put(out)

def test_old():
    old[(2,)](Tensor(np.zeros(32, np.int32)), num_warps=1)

@pytest.mark.parametrize("again", range(2))
def test_new(again):
    new[(2,)](Tensor(np.zeros(32, np.int32)), num_warps=1)
"""


def test_a_new_caller_of_an_accepted_line_fails_every_test_that_launches_it(project):
    (project / "test_k.py").write_text(SHARED)
    command = "pytest --emulate h100 --baseline b.json"
    status, text = run(project, f"{command} --update-baseline -k old")
    assert status == 0 and "1 added" in text, text
    (entry,) = json.loads((project / "b.json").read_text())["findings"]
    assert {place["file"] for side in entry["sides"] for place in side} == {"my src/test_k.py"}
    status, text = run(project, command)
    assert status == 1 and "2 failed, 1 passed" in text and "accepts 1 of 2" in text, text


def test_a_baseline_never_records_a_deadlock(project):
    (project / "script.py").write_text("from small_kernels import *\ngpu_deadlock(TILE)")
    status, text = run(project, "tilesim --target h100 --baseline b --update-baseline script.py")
    assert status == 1 and "cannot accept one that ends its launch" in text, text
    assert json.loads((project / "b").read_text())["findings"] == []


def test_a_short_option_does_not_hide_the_conftest_of_testpaths(project):
    (project / "pytest.ini").write_text("[pytest]\ntestpaths = checks")
    (tests := project / "checks").mkdir()
    (tests / "conftest.py").write_text("def pytest_addoption(parser): parser.addoption('--own')")
    (tests / "test_it.py").write_text("def test_it(): pass")
    status, text = run(project, "pytest --emulate h100 --sarif out.sarif --own=1")
    assert status == 0 and "1 passed" in text, text


def test_a_stale_entry_is_listed_and_a_failed_update_keeps_it(project):
    entry = {"kind": "race", "sides": [[{"file": "gone.py", "code": "x = 1"}]]}
    (path := project / "b.json").write_text(json.dumps({"version": 1, "findings": [entry]}))
    (project / "script.py").write_text("raise SystemExit(4)")
    assert (
        "this run): race at `x = 1` in gone.py"
        in run(project, f"{RUNNER} --baseline b.json script.py")[1]
    )
    assert run(project, f"{RUNNER} --baseline b.json --update-baseline script.py")[0] == 4
    assert json.loads(path.read_text())["findings"] == [entry]


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("pyproject.toml", "[tool.tilesim]\nstep_limit = 4", "no key 'step_limit'. Did you mean"),
        ("pyproject.toml", "[tool.tilesim]\nseed = '1'", "seed must be a whole number"),
        ("pyproject.toml", "[tool.tilesim]\nchecks = 'on'", "pyproject.toml: checks must be"),
        ("pyproject.toml", "[tool.tilesim]\ntarget = 'h1000'", "pyproject.toml: "),
        ("pyproject.toml", "[tool.tilesim", "line 1"),
        ("b.json", '{"version": 2}', "needs a later tilesim"),
        ("b.json", '{"version": 1, "findings": [{"kind": "race"}]}', 'a list of "sides"'),
        ("b.json", "<<<<<<< HEAD", "it is not JSON: Expecting value: line 1 column 1"),
    ],
)
def test_a_bad_file_is_named_before_anything_runs(project, name, content, words):
    (project / name).write_text(content + "\n")
    status, text = run(project, f"{RUNNER} --baseline b.json --update-baseline script.py")
    assert status == 2 and words in text and (project / name).read_text() == content + "\n"
