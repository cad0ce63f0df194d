"""Any baseline and any `[tool.tilesim]` is either read, or refused with the name of its file."""

import contextlib
import json
import os

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import tilesim
from tilesim._ci import baseline, project
from tilesim._ci.review import Review

SEEDED = settings(
    max_examples=int(os.environ.get("EXAMPLES", 300)),
    derandomize=True,
    database=None,
    deadline=None,
)
TEXTS = st.text(st.characters(), max_size=4) | st.sampled_from(
    [
        "",
        ".",
        "..",
        "/",
        "\0",
        "\ud800",
        "x" * 5000,
        "b.json",
        "{",
        "race",
        "h100",
        "warn",
        "a.py:1",
    ]
)
NUMBERS = st.sampled_from([-1, 0, 1, 2, 2**31, 2**32 - 1, 2**32, 2**64])
VALUES = st.recursive(TEXTS | NUMBERS | st.booleans() | st.just(0.5), st.lists, max_leaves=4)
LINES = st.fixed_dictionaries({"file": TEXTS, "code": TEXTS}, optional={"occurrence": NUMBERS})
SIDES = st.lists(st.lists(LINES, min_size=1, max_size=2), min_size=1, max_size=3)
ENTRIES = st.fixed_dictionaries({"kind": st.just("race"), "sides": SIDES})
DAMAGED = st.fixed_dictionaries({"kind": TEXTS, "sides": SIDES | VALUES}) | VALUES
KEYS = st.sampled_from(sorted(project._TYPES))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    with contextlib.chdir(path := tmp_path_factory.mktemp("project")):
        yield path


@SEEDED
@given(findings=st.lists(ENTRIES, max_size=2) | st.lists(DAMAGED, max_size=1))
@example(findings=[{"kind": "race", "sides": [[{"file": "\ud800", "code": ""}]]}])
def test_a_baseline_is_kept_by_an_update_or_is_named(folder, findings):
    (path := folder / "b.json").write_text(json.dumps({"version": 1, "findings": findings}))
    try:
        review = Review(path, False, None)
    except ValueError as error:
        assert str(path) in str(error)
        return
    entries = baseline.read(path)
    tilesim.emulate("h100")._device.submit_to(review)
    assert len(review.close(has_passed=True)) == len(entries) + 1
    Review(path, True, None).close(has_passed=False)
    assert baseline.read(path) == entries


@SEEDED
@given(table=st.dictionaries(KEYS, VALUES, max_size=2))
def test_settings_serve_a_run_or_are_named(folder, table):
    lines = [f"{key} = {json.dumps(value)}" for key, value in table.items()]
    (path := folder / "pyproject.toml").write_text("\n".join(["[tool.tilesim]", *lines]))
    try:
        options = project.settings(tilesim.emulate)
    except ValueError as error:
        assert str(path) in str(error)
        return
    assert options.keys() == {key.replace("-", "_") for key in table}
    options = {key: value for key, value in options.items() if key not in project.PATHS}
    assert tilesim.emulate(**{"target": "h100"} | options).target == "h100"


@pytest.mark.parametrize(
    "name", ["x" * 300, "loop", "file/b.json", "folder"], ids=lambda name: name[:9]
)
def test_a_path_that_cannot_be_written_is_named(tmp_path, name):
    (tmp_path / "loop").symlink_to("loop")
    (tmp_path / "file").touch()
    (tmp_path / "folder").mkdir()
    with pytest.raises(ValueError, match=f"cannot (use|write) .*{name}"):
        Review(None, False, tmp_path / name)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_settings_are_read_however_they_were_saved(folder, encoding, newline):
    text = "# Größe\n[tool.tilesim]\nstep-limit = 7\n"
    (folder / "pyproject.toml").write_text(text, encoding, newline=newline)
    assert project.settings(tilesim.emulate) == {"step_limit": 7}
