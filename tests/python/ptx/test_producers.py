"""Whose compiler made a module: named by its launch, or told from its marks."""

import json
import pathlib
import subprocess
import sys
import zipfile

import numpy as np
import pytest
from ptx_snippets import module, result

import tilesim

SHAPE = {"grid": 1, "block": 1}


def test_a_launch_names_its_producer_and_a_capture_keeps_it(tmp_path):
    loaded, args = tilesim.load_ptx(module(""), "h100", producer="gluon"), [np.zeros(3, np.uint64)]
    assert loaded.launch("k", args=args, producer="cuda", **SHAPE).launches[0].producer == "cuda"
    loaded.launch("k", args=args, **SHAPE).launches[0].save(tmp_path / "k.tilesim")
    with zipfile.ZipFile(tmp_path / "k.tilesim") as archive:
        assert json.loads(archive.read("capture.json"))["launch"]["producer"] == "gluon"


def test_an_unknown_producer_is_refused():
    with pytest.raises(ValueError, match="one of mosaic, triton, gluon, cuda, not 'nvcc'"):
        tilesim.run_ptx(module(""), "h100", entry="k", producer="nvcc", **SHAPE)


STUCK = "mbarrier.init.shared.b64 [b], 2; again: mbarrier.try_wait.parity.shared.b64 p, [b], 0;"
FAULTS = {
    "global": ("st.global.u32 [d3+64], r1", {}),
    "shared": ("st.shared.u32 [b+64], r1", {}),
    "unwritten": ("ld.shared.u32 r0, [b]; add.u32 r0, r0, 1", {}),
    "mbarrier": (STUCK + "@!p bra again", {}),
    "barrier": ("mov.u32 r2, %warpid; bar.sync r2, 64", {"block": 64}),
    "threads": ("", {"block": 2048}),
    "memory": ("", {"shared_bytes": 1 << 20}),
}
FOREIGN = {
    "cuda": ["plgpu.", "pl.", "jnp.", "tl.", "gl."],
    "triton": ["plgpu.", "pl.", "jnp.", "gl.", "__"],
    "gluon": ["plgpu.", "pl.", "jnp.", "tl.", "__"],
    "mosaic": ["tl.", "gl.", "__"],
}


@pytest.mark.parametrize("fault", FAULTS)
def test_advice_is_in_the_producers_language(fault):
    (body, options), helps = FAULTS[fault], {}
    for producer in [None, *FOREIGN]:
        with pytest.raises(tilesim.KernelError) as raised:
            result(body, top=".shared .align 8 .b64 b;", producer=producer, **options)
        helps[producer] = raised.value.finding.help
    assert helps[None] == helps["cuda"]
    assert len(set(helps.values())) == len(FOREIGN)
    for producer, words in FOREIGN.items():
        assert not [word for word in words if f"`{word}" in helps[producer]]


@pytest.mark.parametrize(
    ("name", "named", "flags", "remedy"),
    [
        ("softmax", None, [], "`num_warps`"),
        ("collatz", None, [], "smaller blocks"),
        ("softmax", "cuda", [], "smaller blocks"),
        ("softmax", "cuda", ["--producer", "gluon"], "`gl.warp_specialize`"),
    ],
)
def test_a_launch_file(name, named, flags, remedy, tmp_path):
    stem = pathlib.Path(__file__).parents[3] / "conformance/golden/h100-ptx" / name
    launch = json.loads(stem.with_suffix(".json").read_text()) | {"block": [2048]}
    (tmp_path / "k.json").write_text(json.dumps(launch | ({"producer": named} if named else {})))
    (tmp_path / "k.ptx").write_text(
        stem.with_suffix(".ptx").read_text().replace(" 128\n{", " 2048\n{")
    )
    command = "import sys, tilesim._native as it; sys.exit(it.main())"
    arguments = [
        "run",
        tmp_path / "k.json",
        "--target=h100",
        "-i",
        stem.with_suffix(".npz"),
        *flags,
    ]
    done = subprocess.run(
        [sys.executable, "-c", command, *arguments], capture_output=True, text=True
    )
    assert remedy in done.stderr
