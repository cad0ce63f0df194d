"""The kernels of conformance/recorder, as far as they can be tried without a chip."""

import importlib
import json
import pathlib
import subprocess
import sys

import numpy as np
import pytest

import tilesim

FOLDER = pathlib.Path(__file__).parents[3] / "conformance/recorder"


@pytest.fixture(scope="module")
def families():
    sys.path.insert(0, str(FOLDER))
    try:
        return {name: [*it()] for name, it in importlib.import_module("record").FAMILIES.items()}
    finally:
        sys.path.remove(str(FOLDER))


def test_ptxas_assembles_them(families, tmp_path):
    ptxas = pytest.importorskip("triton").knobs.nvidia.ptxas.path
    parts = [it.module().split(".visible") for family in families.values() for it in family]
    entries = (part[1].replace("snippet", f"k{index}") for index, part in enumerate(parts))
    (tmp_path / "all.ptx").write_text(".visible".join([parts[0][0], *entries]))
    command = [ptxas, "-arch=sm_90a", "-O1", "all.ptx", "-o", "all.o"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert done.returncode == 0, done.stderr


def test_no_instruction_is_called_malformed(families):
    unsupported = set()
    for name, family in families.items():
        for it in (it for it in family if not (it.alone or it.undefined or it.map)):
            args = [it.src.copy(), it.dst.copy(), 0, bytes(128)]
            try:
                sizes = {"grid": it.grid, "block": it.block}
                tilesim.run_ptx(it.module(), "h100", entry="snippet", args=args, **sizes)
            except tilesim.Unsupported:
                unsupported.add(name.split("/")[0])
    assert unsupported == {"h100-unsupported"}


def test_a_record_passes_only_with_its_own_ending(tmp_path):
    kernels = {
        "sum": "ld.b32 v,[src]; add.u32 v,v,n; st.b32 [dst],v;",
        "hang": """mbarrier.init.shared.b64 [bar],1;
            WAIT: mbarrier.try_wait.parity.shared.b64 p,[bar],0; @!p bra WAIT;""",
        "misuse": "mbarrier.arrive.shared.b64 _,[bar];",
    }
    endings = {
        "two": {"dst_after": "two"},
        "one": {"dst_after": "one"},
        "hang": {"stop": "hang"},
        "undefined": {"dst_after": "two", "undefined": True},
    }
    start = {"grid": 1, "block": 1, "n": 1, "src": "one", "dst": "one"}
    lines = [
        {"id": f"{kernel}, {ending}", "ptx": ptx, **start, **fields}
        for kernel, ptx in kernels.items()
        for ending, fields in endings.items()
    ]
    (tmp_path / "ptx_endings.jsonl").write_text("\n".join(map(json.dumps, lines)))
    np.savez(tmp_path / "ptx_endings.npz", one=np.uint32([1]), two=np.uint32([2]))
    main = "import sys, tilesim._native; sys.exit(tilesim._native.main())"
    command = [sys.executable, "-c", main, "conform", "--json", tmp_path]
    answer = json.loads(subprocess.run(command, capture_output=True).stdout)
    passed = {line["id"] for line in lines} - {miss["id"] for miss in answer["misses"]}
    assert passed == {"sum, two", "hang, hang", "hang, undefined", "misuse, undefined"}
