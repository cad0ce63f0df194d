"""What a baseline accepts after an edit, what an update keeps, and where SARIF points."""

import dataclasses
import json

import pytest

import tilesim
from tilesim._ci import project, statements
from tilesim._ci.review import Review
from tilesim._launch import Site

FINDING = tilesim.Finding(
    "race", "error", "a[0] {0}", "", 0, "warp 0", "writes", None, None, None, (), None, 0, ""
)
PYTHON = "def first(a):\n    a[0] = f(1, 'x')  # HERE\n"
CUDA = "__global__ void __launch_bounds__(32) first(int *a) {\n  a[0] = f(1, x); // HERE\n}\n"
SECOND = {"k.py": PYTHON.replace("first", "second"), "k.cu": CUDA.replace("first", "second")}


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    (tmp_path / "repo/.git").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "repo")
    return tmp_path / "repo"


def finding_in(path, text, **fields):
    """Writes the file, and returns a finding at its line that says HERE."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, "utf-8")
    statements.statements.cache_clear()
    (line,) = (at for at, it in enumerate(text.split("\n"), 1) if "HERE" in it)
    return dataclasses.replace(FINDING, file=str(path), line=line, **fields)


def run(root, *findings, updates=False, prunes=False, has_passed=True):
    review = Review(root / "b.json", updates, root / "out/s.sarif", prunes)
    accepted = [review.accepts(it, None, has_ended_launch=False) for it in findings]
    review.close(has_passed=has_passed)
    return accepted


def entries(root):
    return json.loads((root / "b.json").read_text("utf-8"))["findings"]


@pytest.mark.parametrize(
    ("name", "edited", "is_accepted"),
    [
        (
            "k.py",
            'import a\n\n@jit\ndef first(a, b):\n  a[0]=f(\n    1,  # HERE\n    "x",\n  )',
            True,
        ),
        ("k.py", SECOND["k.py"].replace("HERE", "") + PYTHON, True),
        ("k.py", SECOND["k.py"] + PYTHON.replace("HERE", ""), False),
        ("k.py", PYTHON.replace("HERE", "") + "    a[0] = f(1, 'x')  # HERE", False),
        ("k.py", PYTHON.replace("1", "2"), False),
        (
            "k.cu",
            "/* {\n*/ __global__ void\nfirst(int* a)\n{\n  a[0]=f(1,\n  x); /* HERE */\n}",
            True,
        ),
        ("k.cu", "namespace n {\n" + SECOND["k.cu"].replace("HERE", "") + CUDA + "}", True),
        ("k.cu", SECOND["k.cu"] + CUDA.replace("HERE", ""), False),
        ("k.cu", CUDA.replace("1", "2"), False),
    ],
)
def test_an_entry_follows_its_statement_and_no_other(root, name, edited, is_accepted):
    run(root, finding_in(root / name, {"k.py": PYTHON, "k.cu": CUDA}[name]), updates=True)
    assert run(root, finding_in(root / name, edited)) == [is_accepted]


def test_a_macro_names_its_function_by_its_arguments(root):
    run(root, finding_in(root / "k.cu", "TEST(Gemm,Small) {\n  f();  // HERE\n}"), updates=True)
    assert entries(root)[0]["sides"][0][0]["function"] == "TEST(Gemm, Small)"


def test_the_end_of_a_long_statement_counts_but_is_not_stored(root):
    text = f"a = [{'1, ' * 200}2]  # HERE"
    run(root, finding_in(root / "k.py", text), updates=True)
    assert (root / "b.json").stat().st_size < 300
    assert run(root, finding_in(root / "k.py", text.replace("2", "3"))) == [False]


def test_an_accepted_warning_does_not_accept_an_error(root):
    error = finding_in(root / "k.py", PYTHON)
    run(root, warning := dataclasses.replace(error, severity="warning"), updates=True)
    assert run(root, warning, error) == [True, False]


def test_a_finding_with_no_line_is_never_accepted(root):
    assert run(root, FINDING, updates=True) == [False] and entries(root) == []


def test_an_installed_copy_counts_as_the_repositorys_file(root, tmp_path):
    run(root, finding_in(root / "src/pkg/k.py", PYTHON), updates=True)
    assert run(root, finding_in(tmp_path / "lib/site-packages/pkg/k.py", PYTHON)) == [True]


def test_a_launch_goes_on_after_an_entry_outside_the_repository(root, tmp_path):
    finding = finding_in(tmp_path / "cutlass/k.cu", CUDA)
    run(root, finding, updates=True)
    ((((name, first, last),),),) = (
        it["sides"] for it in Review(root / "b.json", False, None).settings("raise")["known"]
    )
    assert name == "k.cu" and first <= finding.line <= last
    assert run(root, finding_in(tmp_path / "elsewhere/k.cu", "\n" + CUDA)) == [True]


def test_the_working_directory_does_not_matter(root, tmp_path, monkeypatch):
    run(root, finding := finding_in(root / "src/k.py", PYTHON), updates=True)
    monkeypatch.chdir(tmp_path)
    assert run(root, finding) == [True]


def test_an_update_drops_only_code_that_is_gone_and_pruning_drops_the_rest(root):
    kept, fixed, edited = (finding_in(root / f"{name}.py", PYTHON) for name in "abc")
    run(root, kept, fixed, edited, updates=True)
    new = finding_in(root / "c.py", PYTHON.replace("1", "2"))
    files = lambda: [entry["sides"][0][0]["file"] for entry in entries(root)]
    run(root, kept, updates=True, prunes=True, has_passed=False)
    assert files() == ["a.py", "b.py", "c.py"]
    run(root, kept, updates=True)
    assert files() == ["a.py", "b.py"]
    assert run(root, kept, new, prunes=True) == [True, False]
    assert files() == ["a.py"]


def test_two_updates_at_once_lose_nothing(root):
    slow = Review(root / "b.json", True, None)
    slow.accepts(finding_in(root / "a.py", PYTHON), None, has_ended_launch=False)
    run(root, finding_in(root / "b.py", PYTHON), updates=True)
    slow.close(has_passed=True)
    assert len(entries(root)) == 2


def test_a_file_that_cannot_be_written_at_the_end_is_an_error(root):
    review = Review(None, False, root / "out/s.sarif")
    (root / "out").touch()
    (line,) = review.close(has_passed=True)
    assert review.has_failed and str(root / "out") in line


def test_sarif_shows_a_librarys_finding_at_the_line_that_launches_it(root):
    library = finding_in(root / ".venv/site-packages/lib/k.py", PYTHON)
    launch = finding_in(root / "größe #1/a b.py", PYTHON)
    review = Review(None, False, root / "s.sarif")
    review.accepts(library, Site(launch.file, launch.line), has_ended_launch=True)
    review.close(has_passed=False)
    (result,) = json.loads((root / "s.sarif").read_text())["runs"][0]["results"]
    places = [it["physicalLocation"] for it in result["locations"] + result["relatedLocations"]]
    uris = [it["artifactLocation"]["uri"] for it in places]
    assert uris == ["gr%C3%B6%C3%9Fe%20%231/a%20b.py", ".venv/site-packages/lib/k.py"]
    assert result["message"]["text"] == "a\\[0\\] {{0}}\n[k.py:2](1): warp 0 writes"


def test_settings_come_from_the_nearest_file_of_the_repository_that_has_some(root, monkeypatch):
    (root.parent / "pyproject.toml").write_text("[tool.tilesim]\nseed = 1")
    (root / "part").mkdir()
    (root / "part/pyproject.toml").write_text("[project]\ndependencies = ['tilesim']")
    monkeypatch.chdir(root / "part")
    assert project.settings(tilesim.emulate) == {}
    (root / "pyproject.toml").write_text("[tool.tilesim]\nbaseline = 'b.json'")
    assert project.settings(tilesim.emulate) == {"baseline": root / "b.json"}
