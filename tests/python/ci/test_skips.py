"""The rule of conftest.py: under `CI=true`, a test that skips fails."""

import os
import pathlib
import shutil
import subprocess
import sys

import pytest

TESTS = """
import pytest

@pytest.fixture
def tool():
    pytest.skip("no tool")

@pytest.mark.skipif(True, reason="no browser")
def test_marked(): pass

def test_in_a_fixture(tool): pass

def test_in_the_body(): pytest.importorskip("no_such_module")

@pytest.mark.xfail
def test_known_to_fail(): assert False
"""


@pytest.mark.parametrize(
    ("ci", "status", "summary"),
    [("true", 1, "1 failed, 1 xfailed, 3 errors"), ("", 0, "4 skipped, 1 xfailed")],
)
def test_a_skip_fails_only_in_ci(tmp_path, ci, status, summary):
    shutil.copy(pathlib.Path(__file__).parents[1] / "conftest.py", tmp_path)
    (tmp_path / "test_each.py").write_text(TESTS)
    (tmp_path / "test_whole.py").write_text("import pytest\npytest.importorskip('no_such_module')")
    command = [sys.executable, "-m", "pytest", "--quiet", "--continue-on-collection-errors"]
    variables = os.environ | {"CI": ci}
    done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
    assert done.returncode == status and summary in done.stdout, done.stdout
