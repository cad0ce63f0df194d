"""Constant expressions (PTX ISA 4.5). `ptxas` is asked about each expected value."""

import struct
import subprocess

import pytest
from ptx_snippets import bits, module, result

import tilesim

INTEGERS = [
    ("-7 / 2", -3),
    ("-7 / 2U", 2**63 - 4),
    ("-7 % 5", (2**64 - 7) % 5),
    ("-8 >> 1", -4),
    ("-8U >> 1", 2**63 - 4),
    ("~0 >> 63", 1),
    ("(.s64) ~0 >> 63", -1),
    ("(.u64) -1 > 0", 1),
    ("-1 < 0", 1),
    ("-1 < 0U", 0),
    ("0xffffffffffffffff > 0", 1),
    ("!0 + !5", 1),
    ("1 < 2 == 3 >= 3", 1),
    ("2 && 0 || 7 != 7", 0),
    ("0 ? 1 : 2 ? 3 : 4", 3),
    ("(1 ? -1 : 0U) > 0", 0),
    ("1.5 < 2.0", 1),
    ("7 % 4 - 4 < 0", 0),
    ("1 << 64", 1),
    ("-8 >> 65", -4),
    ("18446744073709551619", 3),
    ("WARP_SZ%(5)", 2),
]
FLOATS = [
    ("1.5 + 2.0", 3.5),
    ("1.0 - 0.25 * 2.0", 0.5),
    ("-(1.0 + 2.0) / 4.0", -0.75),
    ("0.1 + 0.2", 0.1 + 0.2),
    ("0d3FF0000000000000 + 1e1", 11.0),
]
REFUSED = ["1.5 + 2", "0f3F800000 + 1.0", "1 / 0", "1.5 & 2.0", "~1.5", "1 ? 1.0 : 2.0"]


def compiles(text, folder):
    triton = pytest.importorskip("triton")
    (folder / "k.ptx").write_text(text)
    command = [triton.knobs.nvidia.ptxas.path, "-arch=sm_90a", "k.ptx"]
    return subprocess.run(command, cwd=folder, capture_output=True).returncode == 0


@pytest.mark.parametrize(("expression", "expected"), INTEGERS + FLOATS)
def test_values(expression, expected, tmp_path):
    if isinstance(expected, float):
        assert result(f"mov.f64 d0, {expression}") == bits(expected)
        single = int.from_bytes(struct.pack("<f", expected), "little")
        assert result(f"mov.f32 r0, {expression}") == single
        assert result("ld.global.b32 r0, [x]", top=f".global .f32 x = {expression};") == single
    else:
        assert result(f"mov.u64 d0, {expression}") == expected % 2**64
    # `ptxas` refuses to divide by zero, and so tells whether it agrees.
    for operator, is_legal in (("==", True), ("!=", False)):
        asked = f"mov.u64 d0, 1 / (({expression}) {operator} {expected})"
        assert compiles(module(asked), tmp_path) == is_legal


@pytest.mark.parametrize("expression", REFUSED)
def test_what_ptxas_refuses_is_malformed(expression, tmp_path):
    assert not compiles(module(f"mov.f64 d0, {expression}"), tmp_path)
    with pytest.raises(ValueError, match=r":10:\d+: malformed"):
        result(f"mov.f64 d0, {expression}")


SPACES = ["const", "global", "local", "shared", "param"]


@pytest.mark.parametrize(
    ("address", "expected"),
    [
        ("cvta.const.u64 d1, first", ["const"]),
        ("cvta.const.u64 d1, last; add.u64 d1, d1, 7", ["const"]),
        ("cvta.global.u64 d1, between", ["global"]),
        ("mov.u64 d1, d3", ["global"]),
        (".local .u32 own; cvta.local.u64 d1, own", ["local"]),
        (".shared .u32 tile; cvta.shared.u64 d1, tile", ["shared"]),
        ("mov.u64 d1, cell; cvta.param.u64 d1, d1", ["global", "param"]),
    ],
)
def test_isspacep(address, expected):
    top = ".const .u32 first; .global .u32 between; .const .u64 last;"
    uses = "mov.u64 d2, first; mov.u64 d2, between; mov.u64 d2, last"
    test = lambda space: f"{uses}; {address}; isspacep.{space} p, d1; selp.u32 r0, 1, 0, p"
    assert [space for space in SPACES if result(test(space), top=top)] == expected


def test_a_float_is_no_offset():
    with pytest.raises((ValueError, tilesim.KernelError), match="offset must be an integer"):
        result("ld.global.u32 r0, [d3 + 1.5]")
