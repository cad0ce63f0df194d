"""Fills .fuzz/corpus, from the golden data and from every small launch that the Python tests make.

Run it as `.venv/bin/python .fuzz/seeds.py [PYTEST_ARGUMENTS]`. pytest then loads it as a plugin.
"""

import hashlib
import io
import itertools
import json
import os
import pathlib
import re
import subprocess
import sys
import tempfile
from typing import Any

import numpy as np
import pytest

ROOT = pathlib.Path(__file__).resolve().parent.parent
MAX_BYTES = 48 << 10
LOCATIONS = re.compile(
    r"^#loc.*\n| loc\(#loc\d*\)|^\s*(//|\.loc\s|\.b8 |\$L__tmp).*\n", re.MULTILINE
)


def keep(corpus: str, seed: bytes) -> None:
    folder = ROOT / ".fuzz" / "corpus" / corpus
    folder.mkdir(parents=True, exist_ok=True)
    if len(seed) <= MAX_BYTES:
        (folder / hashlib.sha1(seed).hexdigest()).write_bytes(seed)


def keep_launch(launch: dict[str, Any]) -> None:
    module = launch["module"]
    # Most of a module is its locations, so only short ones keep them.
    if len(module) > 4 << 10:
        module = LOCATIONS.sub("", module)
    record = json.dumps(launch | {"module": ""})
    corpus = "ptx" if launch["ptx"] else "sparsecore" if "subcore" in module else "mlir"
    keep(corpus, f"{record}\n{module}".encode())
    settings = {"checks": "warn", "strict": False, "ignore": [], "seed": 0, "stop_at_nan": False}
    capture = {"version": 1, "launch": launch | {"module": module}, "settings": settings}
    keep("capture", json.dumps(capture | {"sources": {}}).encode())


def pytest_configure() -> None:
    from tilesim import Launch
    from tilesim._device import Device

    execute = Device.execute

    def keeping(device: Device, launch: Launch, *rest: Any) -> Any:
        keep_launch(json.loads(launch.to_json()))
        return execute(device, launch, *rest)

    pytest.MonkeyPatch().setattr(Device, "execute", keeping)


def keep_configs() -> None:
    for path in (ROOT / "conformance/golden/verdicts").iterdir():
        for line in path.read_text().splitlines()[::10]:
            record = {key: value for key, value in json.loads(line).items() if key != "expect"}
            keep("config", json.dumps(record).encode())
            choices: dict[str, object] = {f"{key}[0]": [8, 64] for key in record if "shape" in key}
            choices |= {"n": {"from": 8, "to": 32, "step": 8}} if "n" in record else {}
            keep("config", json.dumps(record | {"choices": choices}).encode())
    for path in (ROOT / "examples/configs").iterdir():
        keep("config", path.read_bytes())


def keep_golden() -> None:
    for path in (ROOT / "conformance/golden").glob("*/*.jsonl"):
        lines = path.read_text().splitlines()
        for line in lines[:: len(lines) // 12 + 1]:
            keep("golden", f"{path.parent.name}/{path.stem}\n{line}".encode())


def keep_programs() -> None:
    keep("program", b"_ZN2ns6reduceIfLi256EN4cute5tupleIJNS1_1CILi8EEES4_EEEEEvPT_")
    keep("program", b"\0\1\0\n.version 9.0\n.target sm_90a\n\0\n.version 9.0\n.target sm_80, debug")
    source = b'int cuInit(); __attribute__((section(".nvFatBinSegment"))) int (*f)() = cuInit;'
    with tempfile.NamedTemporaryFile() as library:
        subprocess.run(["cc", "-shared", "-xc", "-", "-o", library.name], input=source, check=True)
        keep("program", pathlib.Path(library.name).read_bytes())


def keep_tensors() -> None:
    for dtype in "?", "<i1", ">u2", "<f2", ">f4", "<f8", "V2":
        arrays = np.zeros((2, 16), dtype), np.zeros((2, 16), dtype, "F")
        for save, array in itertools.product([np.save, np.savez, np.savez_compressed], arrays):
            save(file := io.BytesIO(), array)
            keep("tensor", file.getvalue())
    for dtype, size in {"BF16": 64, "I8": 32, "F4": 16, "F6_E2M3": 24, "F64": 256}.items():
        header = json.dumps({"gmem": {"dtype": dtype, "shape": [2, 16], "data_offsets": [0, size]}})
        keep("tensor", len(header).to_bytes(8, "little") + header.encode() + bytes(size))


if __name__ == "__main__":
    keep_configs()
    keep_golden()
    keep_programs()
    keep_tensors()
    keep("capture", (ROOT / "tests/stored/version-1.tilesim").read_bytes())
    command = [sys.executable, "-m", "pytest", "-p", "seeds", "-q", "-n", "auto", *sys.argv[1:]]
    environment = os.environ | {"PYTHONPATH": str(ROOT / ".fuzz")}
    sys.exit(subprocess.run(command, cwd=ROOT, env=environment).returncode)
