"""`mma.sp`, and the sparse and single-bit forms of `wgmma`, against NumPy in CuTe's layouts."""

import numpy as np
import pytest

import tilesim
from tensor_core.fragments import (
    FLOATS,
    LAYOUTS,
    encode,
    fill_tile,
    in_bytes,
    launch,
    multiply,
    pack,
    scale_operands,
    transfer,
    vector,
    whole_numbers,
    width,
)

RISING = [0b0100, 0b1000, 0b1100, 0b1001, 0b1101, 0b1110]
FALLING = [0b0001, 0b0010, 0b0011, 0b0110, 0b0111, 0b1011]


def sparse_matrix(rng, dtype, bits, rows, depth, is_ordered):
    """What is kept of A, the metadata of each group, and all of A."""
    kept = whole_numbers(rng, dtype, rows, depth // 2)
    if bits == 32:
        second = rng.integers(0, 2, kept.shape)
        groups, columns = np.where(second, 0b1110, 0b0100), 2 * np.arange(depth // 2) + second
    else:
        unit = 2 if bits == 4 else 1
        groups = rng.choice(RISING + FALLING * (not is_ordered), (rows, depth // 4 // unit))
        units = (
            np.stack([groups & 3, groups >> 2], axis=2) + 4 * np.arange(groups.shape[1])[:, None]
        )
        columns = (unit * units[..., None] + np.arange(unit)).reshape(kept.shape)
    whole = np.zeros((rows, depth), int)
    np.put_along_axis(whole, columns, kept, axis=1)
    return kept, groups, whole


def metadata_words(groups, bits, selector):
    """Zero, which is illegal, in the threads that the selector leaves out."""
    atom = {4: "m16n8k128.4", 8: "m16n8k64.8"} if len(groups) == 16 else {8: "m64k64.8"}
    rows, columns = LAYOUTS[atom.get(bits, f"m64k{512 // bits}.{bits}"), "e"]
    threads, step = 2 * len(groups), rows.shape[1] // 8
    rows, places = rows[:threads, ::step], columns[:threads, ::step] // step
    # CuTe has the deeper shapes with selector 0. The shallower ones use half of those threads.
    lanes = 4 * groups.size // threads // 8
    is_used = np.arange(threads) % 4 < lanes
    words = np.zeros((threads, 1), np.uint32)
    words[is_used] = pack(groups[rows[is_used], places[is_used]], 4)
    return np.roll(words, lanes * selector, axis=0)


def rhs_words(b, bits):
    depth = b.shape[1]
    if (place := LAYOUTS.get((f"m16n8k{depth}.{bits}", "b"))) is not None:
        return pack(b[place], bits)
    return np.hstack([rhs_words(half, bits) for half in np.hsplit(b, 2)])


def run_sparse(target, variant, depth, types, selector=0, kind="", scale=""):
    rng, (sums, of_a, of_b) = np.random.default_rng(selector), types.split(".")
    bits = 4 if "mxf4" in kind else width(of_a)
    kept, groups, a = sparse_matrix(rng, of_a, bits, 16, depth, "ordered" in variant)
    b, c = whole_numbers(rng, of_b, 8, depth), whole_numbers(rng, sums, 16, 8)
    factors = [encode(kept, of_a), encode(b, of_b)]
    if bits == 8:
        factors = [*map(in_bytes, factors, (of_a, of_b))]
    atom, tail = f"m16n8k{depth // 2}.{bits}", f",e0,{selector}"
    registers = {
        "a": pack(factors[0][LAYOUTS[atom, "a"]], bits),
        "b": rhs_words(factors[1], bits),
        "c": pack(encode(c, sums)[LAYOUTS[atom, "c"]], width(sums)),
        "e": metadata_words(groups, bits, selector),
    }
    if scale:
        count = int(kind[-2])
        scales = [2.0 ** rng.integers(-2, 3, (lines, count)) for lines in (16, 8)]
        registers["s"], selectors = scale_operands(*(encode(it, scale) for it in scales))
        a, b = (x * it.repeat(depth // count, axis=1) for x, it in zip((a, b), scales, strict=True))
        tail += selectors
    opcode = f"mma.{variant}.sync.aligned.m16n8k{depth}.row.col{kind}.{types}.{sums}.{scale}"
    got = multiply(target, opcode.rstrip("."), width(sums) // 8, registers, tail)
    expected = pack(encode(a @ b.T + c, sums)[LAYOUTS[atom, "c"]], width(sums))
    np.testing.assert_array_equal(got, expected)


WIDE = ["f16.f16.f16", "f32.f16.f16", "f32.bf16.bf16", "f32.tf32.tf32"]


@pytest.mark.parametrize("types", [*WIDE, "s32.s8.u8", "s32.u8.s8", "s32.s4.u4", "s32.u4.s4"])
@pytest.mark.parametrize("row_bits", [256, 512])
@pytest.mark.parametrize(("target", "variant"), [("a100", "sp"), ("h100", "sp::ordered_metadata")])
def test_mma_sp(target, variant, row_bits, types):
    bits = width(types.split(".")[1])
    for selector in range((1024 if bits >= 16 else 512) // row_bits):
        run_sparse(target, variant, row_bits // bits, types, selector)


@pytest.mark.parametrize(
    ("target", "types", "kind", "scale"),
    [
        ("h100", "f32.e4m3.e5m2", "", ""),
        ("rtx5090", "f16.e5m2.e4m3", "", ""),
        ("rtx5090", "f32.e2m1.e3m2", ".kind::f8f6f4", ""),
        ("rtx5090", "f16.e2m3.e2m1", ".kind::f8f6f4", ""),
        ("rtx5090", "f32.e4m3.e2m1", ".kind::mxf8f6f4.block_scale.scale_vec::1X", "ue8m0"),
        ("rtx5090", "f32.e2m1.e2m1", ".kind::mxf4.block_scale.scale_vec::2X", "ue8m0"),
        ("rtx5090", "f32.e2m1.e2m1", ".kind::mxf4nvf4.block_scale.scale_vec::4X", "ue8m0"),
        ("rtx5090", "f32.e2m1.e2m1", ".kind::mxf4nvf4.block_scale.scale_vec::4X", "ue4m3"),
    ],
)
def test_mma_sp_of_narrow_floats(target, types, kind, scale):
    depth = 128 if "mxf4" in kind else 64
    run_sparse(target, "sp::ordered_metadata", depth, types, kind=kind, scale=scale)


def core_matrices(elements, bits):
    """Unswizzled: 8 rows of 16 bytes, first along a row and then down. Also the two offsets."""
    words = pack(elements, bits)
    cores = words.reshape(-1, 8, words.shape[1] // 4, 4).swapaxes(1, 2)
    return cores.ravel(), (128, 32 * words.shape[1])


def run_wgmma(form, bits, a, b, c, from_registers, tail, metadata=None, transposes=(0, 0)):
    """N is 16. Returns D's bits."""
    images, body = [], ""
    for name, matrix, is_transposed in zip("yz", (a, b), transposes, strict=True):
        image, offsets = core_matrices(matrix.T if is_transposed else matrix, bits)
        leading, stride = offsets[::-1] if is_transposed else offsets
        fields = sum(it.nbytes for it in images) >> 4 | leading >> 4 << 16 | stride >> 4 << 32
        body += f"mov.u32 u,tile; bfe.u32 u,u,4,14; cvt.u64.u32 {name},u;"
        body += f"add.u64 {name},{name},{fields};\n"
        images.append(image)
    held, size = (pack(a, 1).view(np.uint8), 8) if bits == 1 else (a, bits)
    place = LAYOUTS["m64n16", "c"]
    registers = {
        "a": pack(held[LAYOUTS[f"m64k{256 // size}.{size}", "a"]], size),
        "d": pack(c[place], 8 * c.itemsize),
        "e": np.zeros((128, 1), np.uint32) if metadata is None else metadata,
    }
    words = {name: it.shape[1] for name, it in registers.items()}
    rows, tile = np.hstack([*registers.values()]).ravel(), np.concatenate(images)
    body += f"""{fill_tile(rows.nbytes, tile.nbytes, 128)}fence.proxy.async; bar.sync 0;
{transfer("src", **words)}wgmma.fence.sync.aligned;
wgmma.mma_async{form} {vector("d", words["d"])},
  {vector("a", 4) if from_registers else "y"},z,{tail};
wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0; {transfer("dst", d=words["d"])}"""
    dst, d = np.zeros_like(registers["d"]), np.zeros_like(c)
    assert launch(body, "h100", np.concatenate([rows, tile]), dst, 128).deterministic
    d[place] = dst.view(c.dtype)
    return d


@pytest.mark.parametrize("types", [*WIDE, "f16.e4m3.e5m2", "f32.e5m2.e4m3", "s32.s8.u8"])
@pytest.mark.parametrize("from_registers", [False, True])
def test_sparse_wgmma(types, from_registers):
    rng, (sums, of_a, of_b) = np.random.default_rng(0), types.split(".")
    bits, sign = width(of_a), -1 if sums in FLOATS else 1
    kept, groups, a = sparse_matrix(rng, of_a, bits, 64, 512 // bits, is_ordered=False)
    b, c = whole_numbers(rng, of_b, 16, 512 // bits), whole_numbers(rng, sums, 64, 16)
    form = f".sp.sync.aligned.m64n16k{512 // bits}.{types}"
    matrices = encode(kept, of_a), encode(b, of_b), encode(c, sums)
    for selector in range(2 if bits >= 16 else 1):
        transposes = (selector * (not from_registers), selector) if bits == 16 else (0, 0)
        tail = ["e0", selector, 1, *[[1, -1], [-1, 1]][selector] * (sums in FLOATS)]
        tail = ",".join(map(str, [*tail, *transposes[from_registers:] * (bits == 16)]))
        metadata = metadata_words(groups, bits, selector)
        got = run_wgmma(form, bits, *matrices, from_registers, tail, metadata, transposes)
        np.testing.assert_array_equal(got, encode(sign * a @ b.T + c, sums))


@pytest.mark.parametrize("from_registers", [False, True])
def test_wgmma_of_single_bits(from_registers):
    rng = np.random.default_rng(0)
    a, b, c = (
        whole_numbers(rng, *it) for it in (("b1", 64, 256), ("b1", 16, 256), ("s32", 64, 16))
    )
    form = ".sync.aligned.m64n16k256.s32.b1.b1.and.popc"
    got = run_wgmma(form, 1, a, b, encode(c, "s32"), from_registers, "1")
    np.testing.assert_array_equal(got, encode(a @ b.T + c, "s32"))


def ones(before, variant="sp", types="f16.f16", depth=16, selector=0):
    """A and B are all ones, unless the lines `before` say otherwise."""
    body = f"""mov.b32 a0,0x3c003c00; mov.b32 b0,a0; mov.b32 c0,0; mov.b32 e0,0x44444444; {before}
mma.{variant}.sync.aligned.m16n8k{depth}.row.col.f32.{types}.f32 {{d0,d1,d2,d3}},
  {{{"a0,a0," * (depth == 32)}a0,a0}},
  {{{"b0,b0," * (depth == 32)}b0,b0}},{{c0,c0,c0,c0}},e0,{selector};
mad.wide.u32 x,t,4,dst; st.b32 [x],d0;"""
    dst = np.full(32, np.nan, np.float32)
    return launch(body, "h100", 0, dst), dst


@pytest.mark.parametrize(
    ("form", "message"),
    [
        ({"before": "mov.b32 e0,0x44444454;"}, "row 0 has the sparsity metadata 0b0101"),
        (
            {"before": "mov.b32 e0,0x14444444;", "variant": "sp::ordered_metadata"},
            "row 8 .* 0b0001",
        ),
        ({"before": "mov.b32 e0,0x44444448;", "types": "tf32.tf32", "depth": 8}, "0b1000"),
        ({"before": "", "depth": 32, "selector": 2}, "the sparsity selector is 2"),
    ],
)
def test_undefined_metadata_is_illegal(form, message):
    with pytest.raises(tilesim.KernelError, match=message):
        ones(**form)


def test_zeros_need_no_metadata_and_floats_are_a_stand_in():
    verdict, sums = ones("mov.b32 a0,0; mov.b32 e0,0;")
    assert (sums == 0).all()
    assert [it.name for it in verdict.stand_ins] == ["a sparse MMA of floats"]


UNWRITTEN = "ld.shared.b32 u,[tile]; and.b32 v,t,1; setp.eq.u32 p,v,1;"


@pytest.mark.parametrize(
    ("harmless", "faulty"),
    [
        ("@p mov.b32 e0,u;", "@!p mov.b32 e0,u;"),
        # The odd lanes have the last two of every four elements of B.
        ("@p mov.b32 b0,u;", "@p mov.b32 b0,u; mov.b32 e0,0x44444484;"),
    ],
)
def test_only_what_is_selected_must_be_written(harmless, faulty):
    assert (ones(UNWRITTEN + harmless)[1] == 8).all()
    with pytest.raises(tilesim.KernelError) as raised:
        ones(UNWRITTEN + faulty)
    assert raised.value.finding.kind == "uninitialized"
