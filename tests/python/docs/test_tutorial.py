"""Runs the tutorial's steps in order. In a shown output, `...` stands for any text."""

import os
import pathlib
import re
import shutil
import subprocess
import sys

import pytest

ROOT = pathlib.Path(__file__).parents[3]
PARTS = re.split(r"^## ", (ROOT / "docs" / "tutorial.md").read_text(), flags=re.MULTILINE)[1:]


def apply(diff, folder):
    header, *lines = diff.splitlines(keepends=True)
    file = folder / header.split()[1]
    old, new = ("".join(line[1:] for line in lines if line[0] != sign) for sign in "+-")
    assert file.read_text().count(old) == 1
    file.write_text(file.read_text().replace(old, new))


@pytest.mark.parametrize("part", PARTS, ids=lambda part: part.partition("\n")[0])
def test_steps_print_what_is_shown(part, tmp_path):
    shutil.copytree(ROOT / "examples" / "tutorial", tmp_path, dirs_exist_ok=True)
    path = os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]
    printed, compared = None, 0
    for language, text in re.findall(r"^```(\w+)\n(.*?)^```", part, re.DOTALL | re.MULTILINE):
        if language == "diff":
            apply(text, tmp_path)
        elif language == "text":
            pattern = ".*".join(map(re.escape, text.split("...")))
            assert re.fullmatch(pattern, printed, re.DOTALL), printed
            compared += 1
        else:
            printed = subprocess.run(
                [sys.executable if language == "python" else "bash", "-c", text],
                cwd=tmp_path,
                env={**os.environ, "PATH": path, "JAX_PLATFORMS": "cpu"},
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
            ).stdout
    assert compared >= 3
