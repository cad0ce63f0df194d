"""Plants faults in a copy of the emulator's units, and shows when `tilesim fuzz` finds each."""

import json
import os
import pathlib
import shutil
import subprocess
import tempfile
import time

ROOT = pathlib.Path(__file__).resolve().parents[2]
# A file, an expression in it, and a wrong one.
FAULTS = {
    "TMA drops the 32-byte swizzle": (
        "ops/src/config/async_copy/plan.rs",
        "Swizzle::from_span(span)",
        "Swizzle::from_span(if span == 32 { 16 } else { span })",
    ),
    "the swizzle with 64-byte atoms follows the wrong line": (
        "isa/src/gpu/swizzle.rs",
        "(line & 1) << 6",
        "(line & 2) << 5",
    ),
    "the halos of `.im2col::w::128` do not take turns": (
        "emulator/src/gpu/units/tma/rows.rs",
        "(at % 4 + 1)",
        "(at / halo + 1)",
    ),
    "a signed minimum is unsigned": (
        "isa/src/gpu/tma/reduction.rs",
        "integer(IntOp::MinSigned)",
        "integer(IntOp::MinUnsigned)",
    ),
    "the halves of an f16 accumulator change places": (
        "emulator/src/gpu/units/wgmma.rs",
        "even | (odd << 16)",
        "odd | (even << 16)",
    ),
    "a `wgmma` of 24 columns drops its accumulator": (
        "emulator/src/gpu/units/wgmma.rs",
        "!accumulates",
        "!accumulates || mma.n == 24",
    ),
    "a ragged block lacks its last row": (
        "emulator/src/tpu/units/pipeline/mod.rs",
        "(start + size).min(extent)",
        "if start + size > extent { extent - 1 } else { start + size }",
    ),
}


def main():
    with tempfile.TemporaryDirectory() as folder:
        copy = pathlib.Path(folder, "tilesim")
        shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(".*", "target", "golden", "*.so"))
        for number, (file, right, wrong) in enumerate(FAULTS.values()):
            source = (copy / file).read_text()
            assert source.count(right) == 1, f"{file} has changed"
            is_planted = f'std::env::var_os("FAULT_{number}").is_some()'
            either = f"(if {is_planted} {{ {wrong} }} else {{ {right} }})"
            (copy / file).write_text(source.replace(right, either))
        target = os.environ.get("CARGO_TARGET_DIR", ROOT / "target" / "planted")
        build = ["cargo", "build", "--quiet", "--target-dir", target]
        subprocess.run(build, cwd=copy, env={**os.environ, "RUSTFLAGS": "-Awarnings"}, check=True)
        for number, name in enumerate(FAULTS):
            start, command = time.monotonic(), [f"{target}/debug/tilesim", "fuzz", "--json"]
            environment = {**os.environ, f"FAULT_{number}": "1"}
            run = subprocess.run(command, cwd=folder, env=environment, capture_output=True)
            report, seconds = json.loads(run.stdout), time.monotonic() - start
            first = min((it["case"] for it in report["failures"]), default=None)
            print(f"{name}: first at case {first} of {report['cases']}, all in {seconds:.1f} s")


if __name__ == "__main__":
    main()
