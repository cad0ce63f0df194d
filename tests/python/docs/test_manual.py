"""Runs the manual's examples, and follows its links.

Other tests have the tutorial, the findings' reports, docs/checks.md and the Rust example.
"""

import os
import pathlib
import re
import shutil
import subprocess
import sys
import textwrap

import jax
import numpy as np
import pytest
import small_kernels
from jax.experimental import pallas as pl

import tilesim

ROOT = pathlib.Path(__file__).parents[3]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.DOTALL | re.MULTILINE)
TILE = small_kernels.TILE


def examples(language):
    """Each with its page's name, and the text that is shown as its output."""
    found = []
    for page in PAGES:
        if page.name not in ("tutorial.md", "checks.md"):
            blocks = FENCE.findall(page.read_text())
            for (own, code), (following, shown) in zip(blocks, [*blocks[1:], ("", "")]):  # noqa: B905
                if own == language:
                    values = page.name, textwrap.dedent(code), shown if following == "text" else ""
                    found.append(pytest.param(*values, id=page.name))
    assert found
    return pytest.mark.parametrize(("page", "code", "shown"), found)


def shell(command, folder, stdin=""):
    path = os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]
    environment = os.environ | {"PATH": path, "JAX_PLATFORMS": "cpu"}
    return subprocess.run(
        command,
        shell=True,
        cwd=folder,
        env=environment,
        input=stdin,
        capture_output=True,
        text=True,
    )


def make_kernel(block):
    def kernel(x):
        spec = pl.BlockSpec((block, 128), lambda row: (row, 0))
        grid = (pl.cdiv(len(x), block),)
        return small_kernels.tpu_double(x, grid=grid, in_specs=[spec], out_specs=spec)

    return kernel


def for_the_target(x):
    is_tpu = tilesim.current_target().startswith("tpu")
    return (small_kernels.tpu_double if is_tpu else small_kernels.gpu_double)(x)


def names_of(page):
    """What the examples of a page leave to the reader."""
    names = {"jax": jax, "np": np, "pytest": pytest, "tilesim": tilesim, "P": jax.P, "x": TILE}
    names |= {"f": for_the_target, "kernel": for_the_target, "make_kernel": make_kernel}
    names |= {"faulty_kernel": small_kernels.gpu_deadlock, "callback": print}
    if page == "fuzz.md":
        names["torch"] = pytest.importorskip("torch")
        names["softmax"] = pytest.importorskip("triton_kernels").softmax
    if page == "ptx.md":
        pytest.importorskip("triton")
        from nvrtc import compiled
        from triton_kernels import Tensor, softmax

        x, out = map(Tensor, np.ones((2, 5, 781), np.float32))
        names |= {"softmax": softmax, "x": x, "out": out, "matrix": np.ones((40, 72), np.float32)}
        names["ptx"] = compiled("tma_scale.cu", "-DWAITS=1", "-DEXTRA_BYTES=0")
    return names


@examples("python")
@pytest.mark.filterwarnings("ignore:.*stop")
def test_python(page, code, shown, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(code, names := names_of(page))
    if (test := names.get("test_kernel")) and (marks := getattr(test, "pytestmark", None)):
        with tilesim.emulate(*marks[0].args, **marks[0].kwargs):
            test()
    elif test:
        test()


def lay_out_files(folder):
    for name in ("examples", "conformance"):
        (folder / name).symlink_to(ROOT / name)
    (folder / "pytest.ini").write_text("[pytest]\ntestpaths = script.py")
    shutil.copy(small_kernels.__file__, folder)
    (folder / "script.py").write_text(
        "from small_kernels import *\n"
        "def test_double(): assert (gpu_double(TILE) == 2 * TILE).all()\n"
        "test_double()"
    )
    shutil.copy(ROOT / "tests/stored/version-1.tilesim", folder / "saved.tilesim")
    (folder / "tilesim-fuzz").mkdir()
    shutil.copy(ROOT / "examples/configs/matmul.json", folder / "tilesim-fuzz/FILE.json")
    shell("tilesim run examples/configs/matmul.json --output all.npz", folder)
    arrays = np.load(folder / "all.npz")
    np.save(folder / "a.npy", arrays["lhs"])
    np.savez(folder / "weights.npz", rhs=arrays["rhs"])


@examples("sh")
def test_commands(page, code, shown, tmp_path):
    """A developer's script takes minutes, or is this very suite, so it only has to exist."""
    lay_out_files(tmp_path)
    for command in code.replace("\\\n", "").splitlines():
        if command.startswith(("tilesim ", "python -m tilesim ", "pytest ")):
            done = shell(command, tmp_path)
            assert done.returncode == command.endswith("# exits with 1"), done.stdout + done.stderr
            said = done.stderr.replace(f"{tmp_path}{os.sep}", "")
            assert not shown or said == ("" if command.startswith("tilesim nvcc") else shown)
        else:
            words = command.partition("#")[0].split()
            paths = (
                base / word for word in words for base in (ROOT, ROOT / "conformance/tpu_compiler")
            )
            assert any(path.exists() and ".venv" not in path.parts for path in paths), command


@examples("json")
def test_configs(page, code, shown, tmp_path):
    done = shell("tilesim run -", tmp_path, code)
    assert done.returncode == 0, done.stderr


@examples("toml")
def test_spaces_and_settings(page, code, shown, tmp_path):
    if code.startswith("[tool.tilesim]"):
        (tmp_path / "pyproject.toml").write_text(code)
        done = shell("python -m tilesim --update-baseline -", tmp_path)
        assert done.returncode == 0 and list(tmp_path.glob("*.json")), done.stderr
        return
    done = shell("tilesim fuzz --space - --list | tilesim check -", tmp_path, code)
    assert done.returncode == 0 and " ok, 0 refused" in done.stdout, done.stdout + done.stderr


def test_the_walk_through_quotes_real_code():
    text = (ROOT / "CONTRIBUTING.md").read_text()
    steps = re.findall(r"in `(\S+\.rs)`.*?```rust\n *(.*?)\n", text, re.DOTALL)
    assert len(steps) == 3
    for file, line in steps:
        assert line in (ROOT / file).read_text()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    prose = re.sub(r"`[^`\n]*`", "code", FENCE.sub("", page.read_text()))
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-").lower() for h in headings]
