"""Runs a script that uses `small_kernels` in a process of its own."""

import os
import pathlib
import subprocess
import sys
import textwrap

HELPERS = pathlib.Path(__file__).parent
PATIENCE_SECONDS = 120


def start(folder, name, code, *command, stderr=subprocess.PIPE):
    (folder / name).write_text("from small_kernels import *\n" + textwrap.dedent(code))
    paths = [HELPERS, *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
    return subprocess.Popen(
        [sys.executable, *command],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, paths))},
        stdout=subprocess.PIPE,
        stderr=stderr,
        text=True,
    )


def finish(process):
    try:
        out, error = process.communicate(timeout=PATIENCE_SECONDS)
    finally:
        process.kill()
    return process.returncode, out, error


def run_module(folder, code, *arguments):
    return finish(start(folder, "script.py", code, "-m", "tilesim", *arguments))
