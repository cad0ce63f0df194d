"""The cost of loading a large PTX module and launching one entry: `python lowering.py MB`."""

import json
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

FORMS = {
    "entries": "Many small entries",
    "loops": "One entry of many loops",
    "calls": "One entry of many calls",
}

_HEAD = """.version 8.7
.target sm_90a
.address_size 64
.file 1 "kernel.cu"
.file 2 "tile.h"
"""
# Each stage has two basic blocks, and a function may have 2^15.
_STEPS_IN_A_STAGE = 24


def _stage(number: int) -> str:
    """A loop of two rounds with products and sums, which adds to `%f0` in registers of its own."""
    first = 1 + 2 * _STEPS_IN_A_STAGE * number
    lines = [f"\tmov.u32 \t%r{number + 1}, 0;", f"$L__BB0_{number}:"]
    for at in range(first, first + 2 * _STEPS_IN_A_STAGE, 2):
        lines += [
            f"\t.loc\t1 {number + 1} 3",
            f"\t.loc\t2 {at % 97 + 1} 5, function_name $L__name, inlined_at 1 {number + 1} 3",
            f"\tmul.f32 \t%f{at}, %f{at - 1 if at > first else 0}, 0f3F000000;",
            f"\tadd.f32 \t%f{at + 1}, %f{at}, 0f3F800000;",
        ]
    lines += [
        f"\tmov.f32 \t%f0, %f{first + 2 * _STEPS_IN_A_STAGE - 1};",
        f"\tadd.s32 \t%r{number + 1}, %r{number + 1}, 1;",
        f"\tsetp.lt.u32 \t%p{number}, %r{number + 1}, 2;",
        f"\t@%p{number} bra \t$L__BB0_{number};\n",
    ]
    return "\n".join(lines)


def _stages(count: int) -> Iterator[str]:
    yield f"\t.reg .pred %p<{count}>; .reg .b32 %r<{count + 1}>;\n"
    yield f"\t.reg .f32 %f<{2 * _STEPS_IN_A_STAGE * count + 1}>;\n"
    yield from map(_stage, range(count))


def _entry(name: str, body: Iterator[str]) -> Iterator[str]:
    yield f".visible .entry {name}(.param .u64 out)\n{{\n\t.reg .b64 %rd;\n"
    yield from body
    yield "\tld.param.u64 %rd, [out];\n\tst.global.f32 [%rd], %f0;\n\tret;\n}\n"


def module(form: str, size: int) -> Iterator[str]:
    """The pieces of a module of about `size` bytes. Its entry `k0` stores 2."""
    stages = max(size // len(_stage(size // 8000)), 1)
    yield _HEAD
    if form == "entries":
        for number in range(max(size // len("".join(_stages(20))), 1)):
            yield from _entry(f"k{number}", _stages(20))
    elif form == "loops":
        yield from _entry("k0", _stages(stages))
    else:
        functions = range(max(size // len(_stage(0)), 1))
        for number in functions:
            yield f".func (.param .f32 y) f{number}(.param .f32 x)\n{{\n"
            declarations = _stages(1)
            yield next(declarations) + next(declarations) + "\tld.param.f32 %f0, [x];\n"
            yield next(declarations) + "\tst.param.f32 [y], %f0;\n\tret;\n}\n"
        call = (
            "\t{{ .param .f32 a; .param .f32 b; st.param.f32 [a], %f0;\n"
            "\tcall.uni (b), f{}, (a); ld.param.f32 %f0, [b]; }}\n"
        )
        yield from _entry("k0", iter(["\t.reg .f32 %f0;\n", *map(call.format, functions)]))


def _launch(path: str) -> tuple[float, int]:
    import numpy as np

    import tilesim

    text, out = Path(path).read_text(), np.zeros(1, np.float32)
    before = int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()
    start = time.process_time()
    tilesim.load_ptx(text, "h100").launch("k0", grid=1, block=1, args=[out])
    seconds = time.process_time() - start
    if out[0] != 2:
        raise AssertionError(f"the kernel has stored {out[0]}")
    return seconds, 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before


def measure(form: str, size: int) -> tuple[float, int]:
    """CPU seconds, and peak bytes besides the caller's text, in a fresh process on Linux."""
    with tempfile.NamedTemporaryFile("w", suffix=".ptx") as file:
        file.writelines(module(form, size))
        file.flush()
        command = [sys.executable, __file__, "--launch", file.name]
        seconds, peak = json.loads(
            subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout
        )
    return seconds, peak


if __name__ == "__main__":
    if sys.argv[1] == "--launch":
        print(json.dumps(_launch(sys.argv[2])))
    else:
        for name in FORMS:
            taken, most = measure(name, int(float(sys.argv[1]) * 1e6))
            print(f"{name:8} {taken:6.2f} s {most / 1e6:6.0f} MB", flush=True)
