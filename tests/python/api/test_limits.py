"""What is too large is refused at once, a kernel stays within its buffers, and nothing leaks."""

import gc
import io
import json
import pathlib
import resource
import struct
import subprocess
import sys
import zipfile

import jax
import numpy as np
import pytest
from ptx_snippets import module, result
from small_kernels import TILE, gpu_double, tpu_double

import tilesim

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it needs RLIMIT_AS and /proc")
STORED = pathlib.Path(__file__).parents[2] / "stored" / "version-1.tilesim"
COPY = {"op": "async_copy", "target": "h100", "dtype": "int8", "slice_shape": [2, 16]}


def npy(header, version=b"\x01\x00"):
    return b"\x93NUMPY" + version + struct.pack("<H", len(header)) + header.encode()


def with_input(array):
    files = {"c.json": json.dumps(COPY | {"gmem_shape": [2, 16]}), "a.npy": array}
    return files, ["c.json", "--input", "a.npy"]


def ptx(body, top="", **launch):
    record = {"entry": "k", "grid": [1], "block": [1], "params": [{"scratch_bytes": 24}]} | launch
    return {"k.json": json.dumps(record), "k.ptx": module(body, top)}, ["k.json", "--target=h100"]


def capture(change):
    with zipfile.ZipFile(STORED) as old, zipfile.ZipFile(file := io.BytesIO(), "w") as new:
        for name in old.namelist():
            contents = old.read(name)
            if name == "capture.json":
                change((record := json.loads(contents))["launch"])
                contents = json.dumps(record)
            new.writestr(name, contents)
    return {"c.tilesim": file.getvalue()}, ["c.tilesim"]


def doubling_calls(innermost, depth):
    calls = (f".func f{n + 1}() {{ call f{n}; call f{n}; }}" for n in range(depth))
    return ptx(f"call f{depth}", f".func f0() {{ {innermost} }}" + "".join(calls))


def one_more_output(elements):
    array = {"dtype": "uint8", "shape": [elements]}
    return capture(lambda launch: launch["outputs"].append(array))


POLLS = ".local .b8 big[262144]; st.local.u8 [big], 0; ld.acquire.gpu.u32 r0, [d3]"
BRANCHES = "l: t: .branchtargets " + ",".join(["l"] * 30_000) + ";" + "brx.idx r1, t;" * 20_000
TOO_LARGE = {
    "config": (({"c.json": json.dumps(COPY | {"gmem_shape": [2**20] * 2})}, ["c.json"]), "over"),
    "config for the cap": (
        ({"c.json": json.dumps(COPY | {"gmem_shape": [2**13] * 2})}, ["c.json"]),
        "memory that is left",
    ),
    "config nesting": (
        ({"c.json": '{"a":' + "[" * 10**6 + "]" * 10**6 + "}"}, ["c.json"]),
        "nested",
    ),
    "array": (
        with_input(npy("{'descr':'|i1','fortran_order':False,'shape':(99999999999,)}")),
        "more than",
    ),
    "array overflow": (
        with_input(npy(f"{{'descr':'>f8','fortran_order':True,'shape':({2**63}, 16)}}")),
        "less than 2^64",
    ),
    "array nesting": (with_input(npy("{'shape':" + "[" * 60 + "]" * 60 + "}")), "nested"),
    "array header": (with_input(b"\x93NUMPY\x02\x00\xf0\xff\xff\xff"), "more than"),
    "ptx nesting": (ptx("{" * 10**5), "nested"),
    "ptx inlining": (doubling_calls("ret;", 30), "inlined"),
    "ptx registers": (doubling_calls(".reg .b32 r<2000000>;", 17), "inlined"),
    "ptx branches": (ptx(BRANCHES), "inlined"),
    "ptx variable": (ptx("ld.global.u8 r0, [x]", ".global .u8 x[99999999999];"), "bytes"),
    "ptx residents": (ptx(POLLS, grid=[1056], block=[256]), "resident clusters"),
    "capture": (one_more_output(2**40), "2048 MiB"),
    "capture for the cap": (one_more_output(2**31 - 2**24), "no memory"),
    "mlir nesting": (capture(lambda launch: launch.update(module='"a"() ({' * 10**5)), "nested"),
}


@pytest.mark.parametrize("name", TOO_LARGE)
def test_it_is_refused_within_two_gigabytes_and_a_little_time(tmp_path, name):
    (files, arguments), cause = TOO_LARGE[name]
    for file, contents in files.items():
        (tmp_path / file).write_bytes(contents.encode() if isinstance(contents, str) else contents)
    limits = f"ulimit -v {2 << 20} -t 60"
    main = "import sys, tilesim._native as native; sys.exit(native.main())"
    command = ["bash", "-c", f'{limits}; exec "$@"', "-", sys.executable, "-c", main, "run"]
    done = subprocess.run([*command, *arguments], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode in (2, 3) and cause in done.stderr, done.stderr[-500:]


FRAGMENTING_DMA = """
import pathlib, resource
import jax, numpy as np, tilesim
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

def copy_half_of_each_row(rows):
    def kernel(big):
        pltpu.sync_copy(big.at[:, :128], big.at[:, 128:])
    shape, in_hbm = jax.ShapeDtypeStruct((rows, 256), np.int8), pl.BlockSpec(memory_space=pl.ANY)
    with tilesim.emulate("tpu-v5e"):
        pl.pallas_call(kernel, shape, out_specs=in_hbm)().block_until_ready()

copy_half_of_each_row(32)
size = int(pathlib.Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (size + (1 << 30),) * 2)
try:
    copy_half_of_each_row(1 << 21)
except tilesim.Unsupported as refusal:
    print(refusal)
"""


def test_a_tpu_kernel_whose_records_outgrow_the_process_is_refused():
    """Its output fits. The history of its 4 million half rows does not."""
    command = [sys.executable, "-c", FRAGMENTING_DMA]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0 and "whose checks need" in done.stdout, done.stderr[-500:]


BYTE_BY_BYTE = """
import pathlib, resource
import numpy as np, tilesim

PTX = '''.version 8.7
.target sm_90a
.address_size 64
.entry k(.param .u64 out, .param .u32 tries) { .reg .b32 r, n; .reg .b64 d; .reg .pred p;
  ld.param.u64 d, [out]; ld.param.u32 n, [tries]; mov.u32 r, %ctaid.x; mul.lo.u32 r, r, n;
  mad.wide.u32 d, r, 16, d;
  again: st.global.u8 [d], n; ld.global.u8 r, [d]; st.global.u8 [d+1], r;
  add.u64 d, d, 16; membar.cta;
  sub.u32 n, n, 1; setp.ne.u32 p, n, 0; @p bra again; }'''

def store(tries, **options):
    args = [np.zeros(64 * 16 * tries, np.uint8), tries]
    tilesim.run_ptx(PTX, "h100", entry="k", grid=64, block=1, args=args, **options)

store(16)
size = int(pathlib.Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (size + (640 << 20),) * 2)
store(1 << 16, checks="off")
try:
    store(1 << 16)
except tilesim.Unsupported as refusal:
    print(refusal)
"""


def test_a_gpu_kernel_whose_records_outgrow_the_process_is_refused():
    """Its array fits. A history for each of the 4 million words that it uses does not."""
    command = [sys.executable, "-c", BYTE_BY_BYTE]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0 and "whose checks need" in done.stdout, done.stderr[-500:]


@pytest.mark.parametrize("checks", ["raise", "warn", "off"])
def test_a_kernel_cannot_reach_other_host_memory(checks):
    secret = np.full(4, 7, np.uint64)
    for body in ("st.u64 [d1], 0", "ld.u64 d0, [d1]"):
        with pytest.raises(tilesim.Unsupported, match="memory that the launch was not given"):
            result(body, secret.ctypes.data, checks=checks)
    for body in ("st.u64 [d3+24], 0", "st.u64 [d3-8], 0"):
        with pytest.raises(tilesim.KernelError, match="out-of-bounds"):
            result(body, checks=checks)
    assert (secret == 7).all()


def run_on(args):
    text = module("mov.u32 r0, 5").replace("u64 cell", "u64 other, .param .u64 cell")
    tilesim.run_ptx(text, "h100", entry="k", grid=1, block=1, args=args)


def test_views_that_would_expose_other_memory_are_refused():
    records = np.zeros(3, [("number", "u8"), ("object", "O")])
    with pytest.raises(TypeError, match="no kernel can read"):
        run_on([None, records["number"]])
    with pytest.raises(ValueError, match="contiguous"):
        run_on([None, np.ndarray(3, np.uint64, bytearray(64), strides=(16,))])


def test_temporary_arguments_outlive_the_launch():
    kept = np.zeros(3, np.uint64)
    run_on(np.ones(1 << 23, np.uint64) if is_first else kept for is_first in (True, False))
    assert kept[2] == 5


def test_a_read_only_view_does_not_lock_its_neighbour():
    whole = np.zeros(6, np.uint64)
    (first := whole[:3]).flags.writeable = False
    run_on([first, whole[3:]])
    assert whole[5] == 5


def resident_bytes():
    gc.collect()
    return int(pathlib.Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


@pytest.mark.parametrize(("target", "double"), [("tpu-v5e", tpu_double), ("h100", gpu_double)])
def test_a_thousand_launches_leak_nothing(target, double):
    """A leak of one buffer a launch would take 4 MiB. Each also adds a record to `run.launches`."""
    sizes, double = [], jax.jit(double)
    with tilesim.emulate(target, keep_inputs=False) as run:
        for _ in range(3):
            for _ in range(1000):
                double(TILE).block_until_ready()
            run.launches.clear()
            sizes.append(resident_bytes())
    assert min(np.diff(sizes)) < 1 << 19, sizes
