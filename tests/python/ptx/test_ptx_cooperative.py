"""Cooperative launches: all blocks are resident at once, or the launch is refused."""

import json
import subprocess
import sys

import numpy as np
import pytest
from ptx_snippets import module, result

import tilesim

GRID_BARRIER = """red.release.gpu.global.add.u32 [d3+24], 1; mov.u32 r2, %nctaid.x;
    spin: ld.acquire.gpu.global.u32 r3, [d3+24]; setp.lt.u32 p, r3, r2; @p bra spin; ret"""


@pytest.mark.parametrize(
    ("target", "block", "shared_bytes", "fitting"),
    [
        ("h100", 1024, 0, 2 * 132),
        ("b200", 1024, 0, 2 * 148),
        ("h100", 1, 0, 32 * 132),
        # A block takes 1 KiB more than it asks for, and the sum in multiples of 128 bytes.
        ("h100", 32, 45568, 5 * 132),
        ("h100", 32, 45569, 4 * 132),
    ],
)
def test_a_grid_must_fit_the_chip(target, block, shared_bytes, fitting):
    text = module("ret").replace("sm_90a", "sm_90")
    options = {"block": block, "shared_bytes": shared_bytes, "args": [np.zeros(4, np.uint64)]}
    loaded = tilesim.load_ptx(text, target)
    loaded.launch("k", grid=fitting, cooperative=True, **options)
    with pytest.raises(tilesim.KernelError, match=f"holds {fitting} of them") as raised:
        loaded.launch("k", grid=fitting + 1, cooperative=True, **options)
    assert raised.value.kind == "resource-limit"
    loaded.launch("k", grid=fitting + 1, **options)


def test_all_blocks_are_resident_whatever_the_options_say():
    cell = np.zeros(4, np.uint64)
    launch = {"entry": "k", "grid": 8, "block": 1, "args": [cell], "resident_clusters": 2}
    with pytest.raises(tilesim.KernelError, match="never started"):
        tilesim.run_ptx(module(GRID_BARRIER), "h100", **launch)
    tilesim.run_ptx(module(GRID_BARRIER), "h100", cooperative=True, schedules=16, **launch)
    assert cell[3] == 8


def test_cooperative_is_true_or_false():
    with pytest.raises(TypeError, match="cooperative must be"):
        result("ret", cooperative=1)


@pytest.mark.parametrize(
    ("registers", "status", "told"),
    [(168, 0, ""), (169, 1, "holds 264 of them"), (0, 2, "from 1 to 255")],
)
def test_a_launch_file_may_count_registers(tmp_path, registers, status, told):
    cell = {"scratch_bytes": 32}
    call = {"entry": "k", "grid": [3 * 132], "block": [128], "params": [cell], "cooperative": True}
    (tmp_path / "k.json").write_text(json.dumps(call | {"registers": registers}))
    (tmp_path / "k.ptx").write_text(module("ret"))
    np.savez(tmp_path / "k.npz")
    command = [sys.executable, "-c", "import tilesim._native as n; exit(n.main())", "run", "k.json"]
    done = subprocess.run([*command, "--target=h100"], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, told in done.stdout + done.stderr) == (status, True), done.stderr
