"""Runs the blocks of each page in order, in one folder, as a reader would.

A `text` block is the output of the block before it, where `...` stands for any text. UPDATE_DOCS=1
rewrites those that are whole. `cargo test` runs the Rust example.
"""

import os
import pathlib
import re
import shutil
import subprocess
import sys
import textwrap
import tomllib

import jax
import numpy as np
import pytest
import small_kernels
from jax.experimental import pallas as pl

import tilesim

ROOT = pathlib.Path(__file__).parents[3]
FENCE = re.compile(r"^ *```(\w+)\n(.*?)^ *```", re.DOTALL | re.MULTILINE)
FILE_NAME = re.compile(r"(?:#|//) (\w+\.\w+)\n")
# test_findings_manual.py has the reports of the findings' pages.
PAGES = [
    page.relative_to(ROOT).as_posix()
    for page in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
    if {language for language, _ in FENCE.findall(page.read_text())} - {"text", "rust"}
]
TILE = small_kernels.TILE
TABLE_PTX = """.version 8.0 .target sm_90 .address_size 64
.const .align 4 .b8 table[4];
.entry apply(.param .u64 out) {
    .reg .b32 value; .reg .b64 place;
    ld.param.u64 place, [out]; ld.const.b32 value, [table]; st.global.b32 [place], value;
}"""


def make_kernel(block):
    def kernel(x):
        spec = pl.BlockSpec((block, 128), lambda row: (row, 0))
        grid = (pl.cdiv(len(x), block),)
        return small_kernels.tpu_double(x, grid=grid, in_specs=[spec], out_specs=spec)

    return kernel


def for_the_target(x):
    is_tpu = tilesim.current_target().startswith("tpu")
    return (small_kernels.tpu_double if is_tpu else small_kernels.gpu_double)(x)


def names_in(code):
    """What an example leaves to the reader."""
    names = {"jax": jax, "np": np, "pytest": pytest, "tilesim": tilesim, "P": jax.P, "x": TILE}
    names |= {"f": for_the_target, "kernel": for_the_target, "make_kernel": make_kernel}
    names |= {"faulty_kernel": small_kernels.gpu_deadlock, "callback": print}
    names |= {"ptx_with_a_table": TABLE_PTX, "weights": [2.0], "out": np.zeros(1, np.float32)}
    if "torch" in code:
        names["torch"] = pytest.importorskip("torch")
    if "softmax" in code:
        kernels = pytest.importorskip("triton_kernels")
        x, out = map(kernels.Tensor, np.ones((2, 5, 781), np.float32))
        names |= {"softmax": kernels.softmax, "x": x, "out": out}
    if "run_ptx" in code:
        compiled = pytest.importorskip("nvrtc").compiled
        names["ptx"] = compiled("tma_scale.cu", "-DWAITS=1", "-DEXTRA_BYTES=0")
        names["matrix"] = np.ones((40, 72), np.float32)
    return names


class Reader:
    """Has a method for each language of block, which returns what it prints."""

    def __init__(self, folder):
        self.folder = folder
        for name in ("examples", "conformance"):
            (folder / name).symlink_to(ROOT / name)
        shutil.copytree(ROOT / "examples/tutorial", folder, dirs_exist_ok=True)
        shutil.copy(small_kernels.__file__, folder)
        shutil.copy(ROOT / "tests/stored/version-1.tilesim", folder / "saved.tilesim")
        (folder / "tilesim-fuzz").mkdir()
        shutil.copy(ROOT / "examples/configs/matmul.json", folder / "tilesim-fuzz/FILE.json")
        (folder / "pytest.ini").write_text("[pytest]\ntestpaths = script.py")
        (folder / "script.py").write_text(
            "from small_kernels import *\n"
            "def test_double(): assert (gpu_double(TILE) == 2 * TILE).all()\n"
            "if __name__ == '__main__': test_double()"
        )
        (folder / "empty.cu").write_text("__global__ void k() {}\nint main() { k<<<1, 1>>>(); }")
        (folder / "CMakeLists.txt").write_text(
            "cmake_minimum_required(VERSION 3.24)\nproject(empty CUDA)\nenable_testing()\n"
            "add_executable(empty empty.cu)\nadd_test(empty empty)"
        )
        self.run("tilesim run examples/configs/matmul.json --output all.npz")
        arrays = np.load(folder / "all.npz")
        np.save(folder / "a.npy", arrays["lhs"])
        np.savez(folder / "weights.npz", rhs=arrays["rhs"])

    def run(self, command, stdin="", folder="."):
        variables = {
            "PATH": os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"],
            "JAX_PLATFORMS": "cpu",
            "TILESIM": str(ROOT),
            "CMAKE_GENERATOR": "Ninja",
            # Without it, Triton 3.9 warns that its default will change.
            "TRITON_DEFAULT_FP_FUSION": "1",
        }
        done = subprocess.run(
            command,
            shell=True,
            cwd=self.folder / folder,
            env=os.environ | variables,
            input=stdin,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        assert done.returncode == command.endswith("# exits with 1"), done.stdout
        return done.stdout.replace(f"{self.folder}{os.sep}", "")

    def sh(self, code):
        printed, folder = "", "."
        for command in code.splitlines():
            words = command.partition("#")[0].split()
            program = next(word for word in words if "=" not in word)
            if program == "cd":
                folder = words[1]
            elif program in ("tilesim", "python", "pytest", "cmake"):
                printed += self.run(command, folder=folder)
            else:
                self.is_too_slow_to_run_but_exists(program, words)
        return printed

    def is_too_slow_to_run_but_exists(self, program, words):
        """Installs, which tests/install/run makes, and a developer's suites and benchmarks."""
        if program == "pip":
            project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
            assert words[-1].strip("'.[]") in project["optional-dependencies"]
        elif program == "cargo":
            name = words[words.index("--test") + 1]
            assert [*ROOT.glob(f"tests/{name}"), *ROOT.glob(f"*/tests/{name}.rs")], words
        else:
            assert (ROOT / (words[1] if program == ".venv/bin/python" else program)).exists()

    def python(self, code):
        if code.startswith("import tilesim"):
            return self.run("python -", code)
        exec(code, names := names_in(code))
        if (test := names.get("test_kernel")) and (marks := getattr(test, "pytestmark", None)):
            with tilesim.emulate(*marks[0].args, **marks[0].kwargs):
                test()
        elif test:
            test()

    def diff(self, code):
        header, *lines = code.splitlines(keepends=True)
        file = self.folder / header.split()[1]
        old, new = ("".join(line[1:] for line in lines if line[0] != sign) for sign in "+-")
        assert file.read_text().count(old) == 1
        file.write_text(file.read_text().replace(old, new))

    def json(self, code):
        self.run("tilesim run -", code)

    def toml(self, code):
        if code.startswith("[tool.tilesim]"):
            (self.folder / "pyproject.toml").write_text(code)
            assert "1 launch checked" in self.run("python -m tilesim script.py")
        else:
            assert " ok, 0 refused" in self.run(
                "tilesim fuzz --space - --list | tilesim check -", code
            )

    def yaml(self, code):
        self.run(re.search(r"run: (pytest .*)", code)[1])
        assert (self.folder / re.search(r"sarif_file: ([\w.]+)", code)[1]).exists()


@pytest.mark.parametrize("name", PAGES)
@pytest.mark.filterwarnings("ignore:.*stop")
def test_page(name, tmp_path, monkeypatch):
    page, reader, printed = ROOT / name, Reader(tmp_path), None
    if re.search(r"import t(orch|riton)|tilesim nvcc", page.read_text()):
        pytest.importorskip("triton")
    monkeypatch.chdir(tmp_path)

    def follow(block):
        nonlocal printed
        language, code = block[1], textwrap.dedent(block[2])
        if language == "text":
            if os.environ.get("UPDATE_DOCS") and not re.search(r" \.\.\.\s", code):
                return f"```text\n{printed}```"
            pattern = ".*".join(map(re.escape, code.split("...")))
            assert re.fullmatch(pattern, printed, re.DOTALL), printed
        elif file := FILE_NAME.match(code):
            (tmp_path / file[1]).write_text(code)
        else:
            printed = getattr(reader, language)(code)
        return block[0]

    if (updated := FENCE.sub(follow, page.read_text())) != page.read_text():
        page.write_text(updated)


def test_the_walk_through_quotes_real_code():
    text = (ROOT / "CONTRIBUTING.md").read_text()
    steps = re.findall(r"in `(\S+\.rs)`.*?```rust\n *(.*?)\n", text, re.DOTALL)
    assert len(steps) == 3
    for file, line in steps:
        assert line in (ROOT / file).read_text()
