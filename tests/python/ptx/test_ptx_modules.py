"""Modules that last, pointers in memory and in structs, and memory that is only lent."""

import gc
import json
import pathlib
import subprocess
import sys

import numpy as np
import pytest

import tilesim

pytestmark = pytest.mark.filterwarnings("error::tilesim.KernelWarning")
HEAD = ".version 8.7\n.target sm_90a\n.address_size 64\n"


def entry(name, parameters, body):
    """Its pointers are loaded into `a`, `b` and so on, and `t` is the thread."""
    names = "abc"[:parameters]
    declared = ", ".join(f".param .u64 p{one}" for one in names)
    loads = "".join(f"ld.param.u64 {one}, [p{one}]; " for one in names)
    return f""".entry {name}({declared}) {{ .reg .b64 a, b, c, d; .reg .b32 t, r; .reg .pred p;
        mov.u32 t, %tid.x; {loads}{body}; }}\n"""


def run(body, *args, block=1, **options):
    text = HEAD + entry("k", len(args), body)
    return tilesim.run_ptx(text, "h100", entry="k", grid=1, block=block, args=args, **options)


def table_of(*arrays):
    return np.array([array.ctypes.data for array in arrays], np.uint64)


COUNTER = (
    HEAD
    + ".global .u32 count = 5; .const .f32 _ZN2ns5scaleE[3] = {1.5}; .global .u64 saved;\n"
    + ".global .u64 where = generic(count); .extern .global .u32 elsewhere;\n"
    + entry("bump", 0, "atom.global.add.u32 r, [count], 1")
    + entry("fail", 0, "st.global.u32 [count], 0; st.global.u32 [count+4], 0")
    + entry("read", 1, "ld.global.u64 d, [where]; ld.u32 r, [d]; st.global.u32 [a], r")
    + entry("scale", 1, "ld.const.f32 r, [_ZN2ns5scaleE+4]; st.global.f32 [a], r")
    + entry("save", 1, "st.global.u64 [saved], a")
    + entry("follow", 0, "ld.global.u64 d, [saved]; st.global.u32 [d+4], 9")
)
ONE = {"grid": 1, "block": 1}


def test_variables_last_and_the_host_shares_them():
    module, other = tilesim.load_ptx(COUNTER, "h100"), tilesim.load_ptx(COUNTER, "h100")
    count, scale = module.variables["count"], module.variables["scale"]
    assert (count.tolist(), scale.tolist()) == ([5], [1.5, 0, 0])
    for grid in (1, 3):
        module.launch("bump", grid=grid, block=2)
    assert (count[0], other.variables["count"][0]) == (13, 5)
    count[0], scale[1], out = 40, 2.5, np.zeros(1, np.uint32)
    module.launch("read", **ONE, args=[out])
    assert out[0] == 40
    module.launch("scale", **ONE, args=[count.view(np.float32)])
    del module
    gc.collect()
    assert count.view(np.float32)[0] == 2.5


def test_a_failed_launch_leaves_variables_as_they_were():
    module = tilesim.load_ptx(COUNTER, "h100")
    with pytest.raises(tilesim.KernelError, match=r"element \[1\] of `count`"):
        module.launch("fail", **ONE)
    assert module.variables["count"][0] == 5


def test_a_pointer_lasts_as_long_as_its_array():
    module, out = tilesim.load_ptx(COUNTER, "h100"), np.zeros(2, np.uint32)
    module.launch("save", **ONE, args=[out])
    assert module.variables["saved"][0] == out.ctypes.data
    module.launch("follow", **ONE)
    assert out.tolist() == [0, 9]
    del out
    with pytest.raises(tilesim.Unsupported, match="was not given"):
        module.launch("follow", **ONE)


def test_one_lowering_serves_any_grid():
    body = "mov.u32 r, %nctaid.y; mov.u32 t, %ctaid.y; mad.wide.u32 a, t, 4, a; st.u32 [a], r"
    module = tilesim.load_ptx(HEAD + entry("k", 1, body), "h100")
    for blocks in (1, 5, 2):
        out = np.zeros(blocks, np.uint32)
        module.launch("k", grid=(1, blocks), block=1, args=[out])
        assert (out == blocks).all()


THROUGH_A_TABLE = "mad.wide.u32 a, t, 8, a; ld.global.u64 d, [a]; add.u32 r, t, 1; st.u32 [d+{}], r"


def test_pointers_in_a_table():
    x, y = np.zeros(2, np.uint32), np.zeros(9, np.uint8)[1:].view(np.uint32)
    with pytest.raises(tilesim.KernelError, match="must be a multiple of 4"):
        run(THROUGH_A_TABLE.format(0), table_of(x, y), x, y, block=2)
    y = np.zeros(4, np.uint32)[2:]
    run(THROUGH_A_TABLE.format(4), table_of(x, y), x, y, block=2)
    assert (x.tolist(), y.tolist()) == ([0, 1], [0, 2])
    with pytest.raises(tilesim.KernelError, match=r"element \[2\] of `arg1`"):
        run(THROUGH_A_TABLE.format(8), table_of(x), x)


def test_no_other_memory_of_the_host_is_reachable():
    secret = np.zeros(64, np.uint32)
    with pytest.raises(tilesim.Unsupported, match="was not given"):
        run(THROUGH_A_TABLE.format(128), table_of(secret))
    assert not secret.any()


@pytest.mark.parametrize(
    "body",
    [
        "setp.eq.u64 p, d, b; selp.u64 d, 12, 0, p",
        "sub.u64 d, b, d; add.u64 d, d, 12",
        "xor.b64 d, d, b; add.u64 d, d, 12",
    ],
)
def test_a_parameter_equals_the_hosts_address(body):
    x = np.zeros(4)
    table = table_of(x[1:])
    run(f"ld.global.u64 d, [a]; {body}; st.global.u64 [a], d", table, x[1:])
    assert table[0] == 12


def test_a_stray_index_never_lands_in_the_next_array():
    x, y = np.zeros(4, np.uint8), np.zeros(4, np.uint8)
    distance = y.ctypes.data - x.ctypes.data
    with pytest.raises(tilesim.KernelError) as raised:
        run(
            "add.u64 a, a, c; st.global.u8 [a], 1",
            x,
            y,
            np.int64(np.clip(distance, -(2**38), 2**38)),
        )
    assert (raised.value.kind, raised.value.finding.buffer) == ("out-of-bounds", "arg0")


def test_more_arrays_than_there_are_regions_below_the_heap():
    arrays = [np.zeros(1, np.uint32) for _ in range(200)]
    text = HEAD + entry("k", 1, THROUGH_A_TABLE.format(0)).replace(
        "pa)", "pa, .param .align 8 .b8 all[1600])"
    )
    args = [table_of(*arrays), tuple(arrays)]
    tilesim.run_ptx(text, "h100", entry="k", grid=1, block=200, args=args)
    assert [array[0] for array in arrays] == list(range(1, 201))


def copy_of_struct(members, size):
    text = HEAD + entry("k", 1, "").replace("pa)", f"pa, .param .align 8 .b8 s[{size}])").replace(
        "; ; }",
        "".join(f"; ld.param.u64 d, [s+{at}]; st.u64 [a+{at}], d" for at in range(0, size, 8))
        + ";}",
    )
    out = np.zeros(size, np.uint8)
    tilesim.run_ptx(text, "h100", entry="k", **ONE, args=[out, members])
    return out.tobytes()


def test_a_struct_is_laid_out_as_in_c():
    x = np.zeros(1)
    inner = np.dtype("u2, f4, u1", align=True)
    layout = np.dtype(
        [("a", "u1"), ("b", inner), ("c", "u8"), ("d", "S3"), ("e", "f2")], align=True
    )
    expected = np.zeros(1, layout)
    expected[0] = (1, (2, 3.0, 4), x.ctypes.data, b"abc", 0.5)
    members = np.uint8(1), (np.uint16(2), np.float32(3), np.uint8(4)), x, b"abc", np.float16(0.5)
    assert copy_of_struct(members, layout.itemsize) == expected.tobytes()
    with pytest.raises(ValueError, match="must have a type"):
        copy_of_struct((1, 2), 8)
    with pytest.raises(ValueError, match="with 16 bytes, but the launch gives a struct with 8"):
        copy_of_struct((x,), 16)


@pytest.mark.parametrize("lead", [0, 4])
def test_a_failed_launch_is_taken_back(lead):
    memory = np.arange(3001, dtype=np.uint32).tobytes()
    x = np.frombuffer(bytearray(memory), np.uint32, 3000, lead)
    fill = """again: mad.wide.u32 d, t, 4, a; atom.global.exch.b32 r, [d], 7; st.global.u8 [d+1], t;
        add.u32 t, t, 32; setp.lt.u32 p, t, {}; @p bra again"""
    with pytest.raises(tilesim.KernelError, match="out-of-bounds"):
        run(fill.format(4000), x, block=32)
    assert x.tobytes() == memory[lead:][:12000]
    run(fill.format(2976), x, block=32)
    assert x[:2976].tolist() == [7 + 256 * (at % 256) for at in range(2976)]
    assert x[2976] == 2976 + lead // 4


def test_a_read_only_array_stays_as_it_is():
    x, out = np.frombuffer(bytes([3] * 16), np.uint8), np.zeros(1, np.uint8)
    run("ld.global.u8 r, [a]; st.global.u8 [a], r; st.global.u8 [b], r", x, out)
    with pytest.raises(ValueError, match="`arg0`, which is read-only"):
        run("st.global.u8 [b], 9; st.global.u8 [a], 9", x, out)
    assert (x[0], out[0]) == (3, 3)


def replayed(launch, folder):
    launch.save(folder / "saved.tilesim")
    command = [pathlib.Path(sys.executable).with_name("tilesim"), "run", "saved.tilesim"]
    done = subprocess.run([*command, "--output=out.npz", "--json"], cwd=folder, capture_output=True)
    assert done.returncode == 0, done.stderr or json.loads(done.stdout)
    return list(np.load(folder / "out.npz").values())


def test_a_capture_replays_pointers_and_variables(tmp_path):
    x, y = np.full(2, 7, np.uint32), np.full(2, 8, np.uint32)
    launch = run(THROUGH_A_TABLE.format(4), table_of(y, x), x, y, block=2).launches[0]
    assert [array.tolist() for array in replayed(launch, tmp_path)[1:]] == [[7, 2], [8, 1]]
    module = tilesim.load_ptx(COUNTER, "h100")
    module.variables["count"][0] = 20
    outputs = replayed(module.launch("bump", **ONE).launches[0], tmp_path)
    assert [21] in [array.tolist() for array in outputs]


@pytest.mark.parametrize("keeps", [None, True])
def test_a_capture_of_a_row_of_a_large_array(tmp_path, keeps):
    x = np.ones((1024, 1024), np.uint32)
    body = "ld.global.u32 r, [a]; add.u32 r, r, 4; st.global.u32 [a], r"
    (again,) = replayed(run(body, x[500], keep_inputs=keeps).launches[0], tmp_path)
    assert (again.reshape(x.shape)[500] == x[500]).all()
    assert (x[500, 0], again.all()) == (5, bool(keeps))


def test_ptx_and_triton_need_no_jax():
    code = f"""
import sys
sys.modules["jax"] = None
import numpy as np, tilesim
from triton_kernels import Tensor, double
x = np.ones(64, np.float32)
with tilesim.emulate("h100"):
    double[(1,)](Tensor(x), Tensor(x), BLOCK=64, num_warps=1)
tilesim.run_ptx({COUNTER!r}, "h100", entry="read", grid=1, block=1, args=[x])
print(x.view(np.uint32)[0], x[1])
"""
    helpers = pytest.importorskip("triton_kernels").__file__
    command = [
        sys.executable,
        "-c",
        f"import sys; sys.path.append({str(pathlib.Path(helpers).parent)!r})" + code,
    ]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.stdout == "5 2.0\n", done.stderr
