"""Matrices as the bits of their elements, and CuTe's layouts of them in registers."""

import pathlib
import re

import ml_dtypes
import numpy as np

import tilesim

FLOATS = {
    "f64": np.float64,
    "f32": np.float32,
    "tf32": np.float32,
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    "e3m2": ml_dtypes.float6_e3m2fn,
    "e2m3": ml_dtypes.float6_e2m3fn,
    "e2m1": ml_dtypes.float4_e2m1fn,
    "ue4m3": ml_dtypes.float8_e4m3fn,
    "ue8m0": ml_dtypes.float8_e8m0fnu,
}
ARCHITECTURES = {"a100": "80", "h100": "90a", "b200": "100a", "b300": "103a", "rtx5090": "120a"}
MODULE = """.version 9.1
.target sm_{architecture}
.address_size 64
.visible .entry k(.param .u64 p_src, .param .u64 p_dst) {{
  .shared .align 1024 .b8 tile[16384];
  .reg .pred p;
  .reg .b16 h;
  .reg .b32 t, i, u, v, a<8>, b<8>, c<8>, d<8>, e<1>, s<2>;
  .reg .b64 src, dst, x, y, z, A<8>, B<4>, C<4>, D<4>;
  ld.param.u64 src, [p_src];  ld.param.u64 dst, [p_dst];  mov.u32 t, %tid.x;
{body}
  ret;
}}"""


def width(dtype):
    """fp6 and fp4 have a byte each."""
    return 8 * np.dtype(FLOATS[dtype]).itemsize if dtype in FLOATS else int(dtype[1:])


def encode(values, dtype):
    if dtype in FLOATS:
        return np.asarray(values).astype(FLOATS[dtype]).view(f"u{width(dtype) // 8}")
    return (np.asarray(values).astype(np.int64) % 2 ** width(dtype)).astype(np.uint32)


def whole_numbers(rng, dtype, *shape):
    """Their products and sums are exact, so they show a layout whatever the rounding."""
    if dtype in FLOATS:
        return rng.integers(-4, 5, shape)
    bits = min(width(dtype), 20)
    return rng.integers(0, 2**bits, shape) - (dtype[0] == "s") * 2 ** (bits - 1)


def _offsets(mode):
    shape, stride = ([*map(int, re.findall(r"\d+", part))] for part in mode.split(":"))
    return np.dot(stride, np.unravel_index(np.arange(np.prod(shape)), shape, order="F"))


def _layouts():
    for line in (pathlib.Path(__file__).parent / "cute_layouts.txt").read_text().splitlines():
        atom, matrix, rows, threads, values = line.split()
        column, row = np.divmod(_offsets(threads)[:, None] + _offsets(values), int(rows))
        yield (atom, matrix), (row, column)


LAYOUTS = dict(_layouts())
"""The row and the column of each value of each thread. B's rows are its N."""


def pack(elements, bits):
    """Each row's elements, end to end in 32-bit words."""
    planes = (elements[..., None].astype(np.uint64) >> np.arange(bits, dtype=np.uint64)) & 1
    planes = planes.astype(np.uint8, order="C").reshape(len(elements), -1)
    return np.packbits(planes, axis=1, bitorder="little").view(np.uint32)


def in_bytes(bits, dtype):
    """As `kind::f8f6f4` has them, with padding that must not count."""
    return {"e2m1": bits << 2 | 0xC3, "e2m3": bits | 0xC0, "e3m2": bits | 0x40}.get(dtype, bits)


def vector(name, words):
    """Capitals name 64-bit registers."""
    return "{" + ",".join(f"{name}{i}" for i in range(words // (1 + name.isupper()))) + "}"


def transfer(buffer, **words):
    """Loads each thread's row of `src`, or stores its row of `dst`."""
    lines, offset = [], 0
    for name, count in words.items():
        size = 8 if name.isupper() else 4
        for i in range(4 * count // size):
            place = f"[x+{offset}]"
            operands = f"{name}{i},{place}" if buffer == "src" else f"{place},{name}{i}"
            lines.append(f"{'ld' if buffer == 'src' else 'st'}.b{8 * size} {operands};")
            offset += size
    return f"mad.wide.u32 x,t,{offset},{buffer}; {' '.join(lines)}\n"


def fill_tile(start, size, threads):
    """Copies `size` bytes of `src` to `tile`."""
    return f"""shl.b32 i,t,2;
FILL: cvt.u64.u32 x,i; add.u64 x,x,src; ld.b32 v,[x+{start}]; mov.u32 u,tile; add.u32 u,u,i;
st.shared.b32 [u],v; add.u32 i,i,{4 * threads}; setp.lt.u32 p,i,{size}; @p bra FILL;
"""


def launch(body, target, src, dst, threads=32):
    """Returns the verdict of a launch that has no finding."""
    ptx = MODULE.format(architecture=ARCHITECTURES[target], body=body)
    run = tilesim.run_ptx(ptx, target, entry="k", grid=1, block=threads, args=[src, dst])
    assert not run.findings, run.findings[0]
    return run.launches[0].verdict


def multiply(target, opcode, d_words, registers, tail=""):
    """Runs one `mma` on the `registers` of each name, and returns those of D."""
    words = {name: it.shape[1] for name, it in registers.items()}
    a, b, c = (vector(name, count) for name, count in [*words.items()][:3])
    name = "D" if "C" in words else "d"
    body = f"{transfer('src', **words)}{opcode} {vector(name, d_words)},{a},{b},{c}{tail};\n"
    dst = np.zeros((32, d_words), np.uint32)
    src = np.concatenate([*registers.values()], axis=1)
    launch(body + transfer("dst", **{name: d_words}), target, src, dst)
    return dst


def scale_words(side, scales, byte, thread):
    """Has NaNs wherever the selectors do not point."""
    rows = LAYOUTS["scales", side][0][:, 0]
    chosen = np.arange(32) % 4 // (2 if side == "a" else 1) == thread
    data = np.full((32, 4), 0xFF, np.uint8)
    data[chosen, byte : byte + scales.shape[1]] = scales[rows[chosen]]
    return data.view(np.uint32)


def dense(target, form, a, b, c, scales=None):
    """D of `mma.sync.aligned.FORM`. All matrices are bits, and B is N by K."""
    shape = form.split(".")[0]
    sums, of_a, of_b = re.findall(r"\b(?:[fsub]\d+|bf16|tf32|e\dm\d)\b", form)[:3]
    bits = 4 if "mxf4" in form else width(of_a)
    if bits == 8:
        a, b = in_bytes(a, of_a), in_bytes(b, of_b)
    places = [LAYOUTS[f"{shape}.{bits}", matrix] for matrix in "abc"]
    parts = zip(
        "ABC" if bits == 64 else "abc", (a, b, c), places, (bits, bits, width(sums)), strict=True
    )
    registers, tail = {name: pack(it[place], size) for name, it, place, size in parts}, ""
    d_words = [*registers.values()][2].shape[1]
    if scales:
        registers["s"], tail = scale_operands(*scales)
    opcode = f"mma.sync.aligned.{form.replace('.', '.row.col.', 1)}"
    d = np.zeros_like(c)
    d[places[2]] = multiply(target, opcode, d_words, registers, tail).view(c.dtype)
    return d


def scale_operands(of_a, of_b):
    """With the last bytes and threads for A, and others for B."""
    last = 4 - of_a.shape[1]
    words = np.hstack([scale_words("a", of_a, last, 1), scale_words("b", of_b, last // 3, 2)])
    return words, f",s0,{{{last},1}},s1,{{{last // 3},2}}"
