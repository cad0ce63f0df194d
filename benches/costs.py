"""Shows that cost follows the work: each case at its usual size and at ten times that.

Usage: python benches/costs.py [CASE …]. Each size runs in a process of its own.
"""

import contextlib
import multiprocessing
import resource
import sys
import time
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

import tilesim

type Work = Callable[[], object]


def launch(body: str, out: np.ndarray, grid: int = 1, block: int = 1, **options: Any) -> None:
    """`d` points to `out`, and `b` is the block."""
    ptx = f""".version 8.7\n.target sm_90a\n.address_size 64
    .entry k(.param .u64 out) {{ .reg .b32 b, r; .reg .b64 d, n; .reg .pred p;
    ld.param.u64 d, [out]; mov.u32 b, %ctaid.x;\n{body}\n}}"""
    with contextlib.suppress(tilesim.KernelError):
        tilesim.run_ptx(ptx, "h100", entry="k", grid=grid, block=block, args=[out], **options)


def allocation(megabytes: int) -> Work:
    """A hundred launches on one row of an array."""
    array = np.ones((megabytes << 8, 1024), np.uint32)

    def work() -> None:
        for _ in range(100):
            launch("st.global.u32 [d], 5;", array[3])

    return work


def findings(count: int) -> Work:
    """Two blocks race on each of so many lines."""
    stores = "".join(f"st.global.u32 [d+{4 * at}], b;\n" for at in range(count))
    return lambda: launch(stores, np.full(count, 9, np.uint32), grid=2, checks="warn")


def chain(blocks: int) -> Work:
    """Each block waits for the one before it."""
    body = """mad.wide.u32 d, b, 4, d; setp.eq.u32 p, b, 0; @p bra go;
    spin: ld.acquire.gpu.global.u32 r, [d+-4]; setp.eq.u32 p, r, 0; @p bra spin;
    go: st.release.gpu.global.u32 [d], 1;"""
    return lambda: launch(body, np.zeros(blocks, np.uint32), grid=blocks)


def endless(blocks: int) -> Work:
    """Every block stores for ever, up to a hundredth of the default step limit."""
    body = """mov.u32 r, %tid.x; mad.lo.u32 r, b, 32, r; mad.wide.u32 d, r, 8, d; mov.u64 n, 1;
    again: add.u64 n, n, 2; st.global.u64 [d], n; setp.ne.u64 p, n, 0; @p bra again;"""
    out = np.zeros(32 * blocks, np.uint64)
    return lambda: launch(body, out, grid=blocks, block=32, step_limit=2_500_000)


def failures(count: int) -> Work:
    """So many launches in one block fail alike, each on 1 MiB."""
    import jax
    from jax.experimental import pallas as pl

    def copy(x_ref: Any, out_ref: Any) -> None:
        out_ref[...] = x_ref[...]

    x, beyond = np.ones((2048, 128), np.float32), pl.BlockSpec((8, 128), lambda _: (1000, 0))
    kernel = jax.jit(pl.pallas_call(copy, x[:8], grid=(1,), in_specs=[beyond]))

    def work() -> None:
        with contextlib.suppress(tilesim.KernelError), tilesim.emulate("tpu-v5e"):
            for _ in range(count):
                with contextlib.suppress(jax.errors.JaxRuntimeError):
                    kernel(x).block_until_ready()

    return work


CASES = {allocation: 50, findings: 1000, chain: 4000, endless: 32, failures: 100}


def measure(case: Callable[[int], Work], size: int) -> str:
    warnings.simplefilter("ignore")
    launch("", np.zeros(1))
    work = case(size)
    peak, start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.process_time()
    work()
    grown = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - peak) >> 10
    return f"{size}: {time.process_time() - start:.2f} s, {grown} MB"


if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for case, size in CASES.items():
            if case.__name__ in (sys.argv[1:] or [case.__name__]):
                both = (pool.apply(measure, (case, one)) for one in (size, 10 * size))
                print(f"| `{case.__name__}` | {' | '.join(both)} |", flush=True)
        pool.close()
        pool.join()
