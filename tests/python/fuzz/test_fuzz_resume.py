"""An interrupted `tilesim.fuzz` resumes in a new process, but only if nothing has changed."""

import json
import os
import pathlib
import subprocess
import sys

import pytest

from tilesim._fuzz.sameness import fingerprint
from tilesim._fuzz.store import Store
from tilesim._fuzz.trial import End

SCRIPT = """
import concurrent.futures, dataclasses, os, sys, tempfile
import numpy as np
from small_kernels import TILE, tpu_double
import tilesim

@dataclasses.dataclass
class Offset:
    value: int
    tags = {"a", "b", "c", "d"}

def make_build(offset):
    def build(config):
        import helper
        with tempfile.TemporaryDirectory() as folder:
            os.system(f"echo > {folder}/compiled")
            open(f"{folder}/compiled").close()
        more = offset.value + helper.OFFSET + int(os.environ.get("OFFSET", 0))
        more += int(np.loadtxt("offset.txt")) + config["extra"]()
        return lambda x: tpu_double(x) + 100 * more, (TILE,)
    return build

class Interrupted(concurrent.futures.ThreadPoolExecutor):
    def submit(self, *task):
        self.count = getattr(self, "count", 0) + 1
        if self.count > int(sys.argv[1]):
            raise KeyboardInterrupt
        return super().submit(*task)

closure, expected, extra = map(int, sys.argv[2:])
space = {"n": range(5), "extra": [lambda: extra]}
reference = lambda x: 2 * x + 100 * expected
with Interrupted(1) as executor:
    options = {"executor": executor, "workers": 1, "check": False}
    report = tilesim.fuzz(make_build(Offset(closure)), space, reference, "tpu-v5e", **options)
print(report.counts["passed"], report.counts["wrong"])
"""
FILES = {"script.py": SCRIPT, "helper.py": "OFFSET = 0\n", "offset.txt": "0\n"}


@pytest.fixture(scope="module")
def rerun(tmp_path_factory):
    """Goes on from a run that was interrupted after its first case."""
    folder = tmp_path_factory.mktemp("resume")

    def run(submits=99, closure=0, reference=0, config=0, files=None, **variables):
        for name, text in (FILES | (files or {})).items():
            (folder / name).write_text(text)
        path = [str(pathlib.Path(__file__).parents[1]), os.environ.get("PYTHONPATH", "")]
        variables = os.environ | variables | {"PYTHONPATH": os.pathsep.join(path)}
        del variables["PYTEST_CURRENT_TEST"]
        command = [sys.executable, "script.py", *map(str, [submits, closure, reference, config])]
        return subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True)

    assert "1 cases: 1 passed" in run(submits=4).stderr
    (journal,) = folder.glob("tilesim-fuzz/unfinished-*")
    kept = journal.read_text()

    def again(journal_text=kept, **changes):
        journal.parent.mkdir(exist_ok=True)
        journal.write_text(journal_text)
        return run(**changes)

    return again


def test_the_same_call_repeats_no_case(rerun):
    done = rerun(submits=4, UNRELATED="1")
    assert done.stdout == "5 0\n", done.stderr


@pytest.mark.parametrize(
    "change",
    [
        {"closure": 1},
        {"reference": 1},
        {"config": 1},
        {"OFFSET": "1"},
        {"files": {"helper.py": "OFFSET = 10\n"}},
        {"files": {"offset.txt": "1\n"}},
    ],
    ids=str,
)
def test_no_pass_outlives_a_change(rerun, change):
    done = rerun(**change)
    assert done.stdout == "0 5\n", done.stderr


def test_a_journal_of_version_1_opens_but_proves_nothing(rerun):
    lines = [{"version": 1, "sources": {}}, ['[{"n": "0"}, 1]', ["passed", "", ""]]]
    done = rerun(journal_text="".join(f"{json.dumps(line)}\n" for line in lines))
    assert done.stdout == "5 0\n" and "not resuming" in done.stderr, done.stderr


def test_a_run_of_an_older_kernel_adds_no_pass_to_a_newer_one(tmp_path):
    passed = End("passed", reads=frozenset([("variable", "NO_SUCH_VARIABLE", None)]))
    older, newer = (Store(tmp_path, "name", "call", job) for job in ("older", "newer"))
    older.note("first", passed)
    newer.note("second", passed)
    newer.note("third", End("crashed", "its process died"))
    assert list(Store(tmp_path, "name", "call", "newer").known) == ["second"]


def test_a_fingerprint_follows_a_functions_code():
    functions = [eval(f"lambda x: x {it}") for it in ("+ 1", "+ 1", "+ 2", "- 1")]
    assert len(set(map(fingerprint, functions))) == 3
