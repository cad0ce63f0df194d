"""The trace for Perfetto."""

import json

import pytest
from small_kernels import TILE, gpu_deadlock
from tutorial_kernels import race, sums

import tilesim


def trace(launch, folder):
    """The events' names by thread, and each arrow as the names at its ends."""
    launch.inspect().save_timeline(folder / "trace.json")
    record = json.loads((folder / "trace.json").read_text())
    assert record["otherData"]["shows"] == "order, not time"
    slices = [event for event in record["traceEvents"] if event["ph"] == "X"]

    def around(end):
        (name,) = (
            one["name"]
            for one in slices
            if one["tid"] == end["tid"] and one["ts"] <= end["ts"] < one["ts"] + one["dur"]
        )
        return name

    starts, ends = ({e["id"]: e for e in record["traceEvents"] if e["ph"] == ph} for ph in "sf")
    assert starts.keys() == ends.keys() and all(starts[i]["ts"] < ends[i]["ts"] for i in ends)
    return [one["name"] for one in slices], [(around(starts[i]), around(ends[i])) for i in ends]


def test_gpu_arrows_lead_from_copies_and_mmas(tmp_path):
    names, arrows = trace(race().launch, tmp_path)
    assert arrows.count(("copies into b", "has waited for full[0]")) == 4
    assert ("multiplies into acc", "signals used[0]") in arrows
    assert not any(start == "signals used[0]" for start, _ in arrows)
    assert names.count("copies into a") == 3


def test_tpu_steps_and_their_copies(tmp_path):
    names, arrows = trace(sums().launches[0], tmp_path)
    assert [name for name in names if name.startswith(("step", "fetches", "writes back"))][:8] == [
        "fetches x_ref[0:8, 0:128]",
        "fetches x_ref[0:8, 128:256]",
        "step [0, 0]",
        "fetches x_ref[0:8, 256:384]",
        "step [0, 1]",
        "fetches x_ref[8:16, 0:128]",
        "step [0, 2]",
        "writes back out_ref[0:8, 0]",
    ]
    assert len(arrows) == 6 + 2


def test_a_deadlock_ends_with_its_waiters(tmp_path):
    with pytest.raises(tilesim.KernelError) as raised, tilesim.emulate("h100"):
        gpu_deadlock(TILE)
    assert trace(raised.value.launch, tmp_path)[0][-4:] == ["still waits for barrier"] * 4
