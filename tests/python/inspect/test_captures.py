"""Captures, replayed by the command in a process of its own."""

import json
import pathlib
import resource
import subprocess
import sys
import zipfile

import jax
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.sharding import PartitionSpec as P
from small_kernels import TILE, gpu_double, like
from tutorial_kernels import race, sums
from workloads import WORKLOADS

import tilesim

COMMAND = pathlib.Path(sys.executable).with_name("tilesim")
VERSION_1 = pathlib.Path(__file__).parents[2] / "stored" / "version-1.tilesim"


def replay(*arguments):
    return subprocess.run([COMMAND, "run", *arguments], capture_output=True, text=True)


def outputs(launch, folder):
    launch.save(folder / "kept.tilesim")
    done = replay(folder / "kept.tilesim", "--output", folder / "out.npz")
    assert done.returncode == 0, done.stderr
    return np.load(folder / "out.npz")


def rewritten(source, target, change):
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w") as new:
        members = {name: old.read(name) for name in old.namelist()}
        record = json.loads(members["capture.json"])
        change(record, members)
        for name, data in (members | {"capture.json": json.dumps(record)}).items():
            new.writestr(name, data)
    return target


def test_a_replay_gives_the_same_report_from_its_own_source(tmp_path):
    error = race()
    error.launch.save(tmp_path / "race.tilesim")
    done = replay(tmp_path / "race.tilesim")
    assert (done.returncode, done.stderr) == (1, f"{error}\n")
    answer = json.loads(replay(tmp_path / "race.tilesim", "--json").stdout)
    assert answer["findings"] == [json.loads(error.finding.to_json())]

    forget = lambda record, _: record.update(sources={})
    done = replay(rewritten(tmp_path / "race.tilesim", tmp_path / "bare.tilesim", forget))
    assert "error[race]" in done.stderr and "copy_gmem_to_smem(" not in done.stderr
    assert replay(tmp_path / "race.tilesim", "--checks", "off").returncode == 0


@pytest.mark.every_jax
def test_gpu_bytes(tmp_path):
    with tilesim.emulate("h100") as run:
        gpu_double(TILE)
    arrays = outputs(run.launches[0], tmp_path)
    np.testing.assert_array_equal([arrays["input0"], arrays["output0"]], [TILE, 2 * TILE])


def test_an_aliased_input_is_kept_as_it_was(tmp_path):
    def kernel(x_ref, out_ref):
        out_ref[...] = x_ref[...] + 1

    with tilesim.emulate("tpu-v5e") as run:
        pl.pallas_call(kernel, like(TILE), input_output_aliases={0: 0})(TILE)
    arrays = outputs(run.launches[0], tmp_path)
    np.testing.assert_array_equal([arrays["input0"], arrays["output0"]], [TILE, TILE + 1])


def test_devices_that_ran_together_are_in_one_capture(tmp_path):
    from jax.experimental.pallas.ops.tpu.all_gather import all_gather

    mesh = jax.make_mesh((2,), ("x",))
    x = np.arange(16 * 128, dtype=np.float32).reshape(16, 128)
    sharded = jax.device_put(x, jax.NamedSharding(mesh, P("x")))
    with tilesim.emulate("tpu-v5e") as run:
        all_gather(sharded, mesh=mesh, axis_name="x")
    arrays = outputs(run.launches[1], tmp_path)
    for device in range(2):
        np.testing.assert_array_equal(arrays[f"output0_device{device}"].reshape(x.shape), x)


@pytest.mark.parametrize("name", ["blackwell_matmul_collective", "hopper_attention", "tpu_gmm"])
def test_a_recorded_run_gives_the_bytes_of_a_plain_one(name, tmp_path):
    workload = WORKLOADS[name]
    with tilesim.emulate(workload.target) as run:
        jax.jit(workload.fn)(*workload.inputs())
    plain = dict(outputs(run.launches[0], tmp_path))
    options = ["--output", tmp_path / "recorded.npz", "--page", tmp_path / "page.html"]
    assert replay(tmp_path / "kept.tilesim", *options).returncode == 0
    np.testing.assert_equal(dict(np.load(tmp_path / "recorded.npz")), plain)


def test_the_first_format_still_opens(tmp_path):
    done = replay(VERSION_1, "--show", "acc_ref", "--output", tmp_path / "out.npz")
    assert "1024 elements last written at wrong_sums.py:19" in done.stdout
    assert np.load(tmp_path / "out.npz")["output0"].ravel().tolist() == [384] * 8 + [768] * 8


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda record, _: record.update(version=2, news=1), "format version 2"),
        (lambda record, _: record.pop("settings"), "missing field `settings`"),
        (lambda _, members: members.pop("device0/input0"), "damaged: `device0/input0`"),
        (lambda _, members: members.update({"device0/input0": b"1"}), "has 1 of its 24576 bytes"),
        (lambda record, _: record["launch"]["outputs"][0].update(shape=[2**40]), "2048 MiB"),
        (lambda record, _: record["launch"].update(module="nonsense"), "malformed MLIR at line 1"),
    ],
)
def test_a_wrong_capture_is_named(change, cause, tmp_path):
    done = replay(rewritten(VERSION_1, tmp_path / "wrong.tilesim", change))
    assert (done.returncode, cause in done.stderr) == (2, True), done.stderr


def test_damage_is_noticed_or_harmless(tmp_path):
    whole, random = VERSION_1.read_bytes(), np.random.default_rng(0)
    expected = replay(VERSION_1).stdout
    for at in random.integers(2, len(whole), 20):
        for damaged in (whole[:at], whole[:at] + bytes([whole[at] ^ 16]) + whole[at + 1 :]):
            (tmp_path / "damaged.tilesim").write_bytes(damaged)
            done = replay(tmp_path / "damaged.tilesim")
            is_named = done.returncode == 2 and "capture" in done.stderr
            assert is_named or (done.returncode, done.stdout) == (0, expected), done.stderr


def test_a_save_that_breaks_off_leaves_the_old_file(tmp_path):
    launch, path = sums().launches[0], tmp_path / "old.tilesim"
    path.write_bytes(b"old")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (500, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            launch.save(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], b"old")
