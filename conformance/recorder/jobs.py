"""Assembles kernels, and gives each job on the GPU a process of its own."""

import concurrent.futures
import multiprocessing
import os
import pathlib
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from typing import Any

from driver import Stopped

AT_ONCE = 6
TIMEOUT_S = 60


def assemble(modules: Sequence[str]) -> list[bytes]:
    def one(ptx: str) -> bytes:
        with tempfile.TemporaryDirectory() as folder:
            pathlib.Path(folder, "k.ptx").write_text(ptx)
            command = [os.environ.get("PTXAS", "ptxas"), "-arch=sm_90a", "k.ptx", "-o", "k.cubin"]
            done = subprocess.run(command, capture_output=True, text=True, cwd=folder)
            if done.returncode:
                raise ValueError(f"{done.stderr}{ptx}")
            return pathlib.Path(folder, "k.cubin").read_bytes()

    with concurrent.futures.ThreadPoolExecutor(max(1, (os.cpu_count() or 1) - 1)) as pool:
        return list(pool.map(one, modules))


def answer(job: Callable[[], Any], pipe: Connection) -> None:
    try:
        pipe.send(job())
    except Stopped as stopped:
        pipe.send(stopped)


def isolated(jobs: Sequence[Callable[[], Any]]) -> list[Any]:
    """Each job's result, or the `Stopped` that ended it."""
    context, results = multiprocessing.get_context("fork"), []
    for first in range(0, len(jobs), AT_ONCE):
        running = []
        for job in jobs[first : first + AT_ONCE]:
            ours, theirs = context.Pipe(duplex=False)
            process = context.Process(target=answer, args=(job, theirs), daemon=True)
            process.start()
            theirs.close()
            running.append((process, ours))
        for process, pipe in running:
            if not pipe.poll(TIMEOUT_S):
                raise TimeoutError("the driver does not answer")
            results.append(pipe.recv())
            process.join(TIMEOUT_S)
    return results
