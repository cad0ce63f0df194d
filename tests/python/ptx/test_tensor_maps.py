"""Tensor copies through `TensorMap` and `tensormap.replace`, against CuTe and NumPy."""

import pathlib

import ml_dtypes
import numpy as np
import pytest
from copy_kernels import COUNTED, FINISH, dump, fill, finding, noise, run, wait

import tilesim
from tilesim import TensorMap

pytestmark = pytest.mark.filterwarnings("error::tilesim.KernelWarning")

CUTE = (pathlib.Path(__file__).parents[1] / "data/cute_swizzles.txt").read_text().splitlines()[1:]
PACKED4, PADDED4, PADDED6 = 13, 14, 15


def braces(values):
    return "{" + ", ".join(map(str, values)) + "}"


def load(corner, mode="tile", info=None, space="cta", at="map"):
    """`corner` and `info` are in the instruction's order, innermost first."""
    opcode = f"cp.async.bulk.tensor.{len(corner)}d.shared::{space}.global.{mode}.{COUNTED}"
    return f"{opcode} [tile], [{at}, {braces(corner)}], [bar]{f', {braces(info)}' if info else ''};"


def store(corner, mode="tile", op="", at="map"):
    opcode = f"cp{'.reduce' * bool(op)}.async.bulk.tensor.{len(corner)}d.global.shared::cta"
    return f"{opcode}{op}.{mode}.bulk_group [{at}, {braces(corner)}], [tile];"


def loaded(copy, tensor_map, count, size=None, keep=16, **options):
    """The tile's first `size` bytes, after a copy of `count`."""
    dst = np.zeros(size or count, np.uint8)
    run(copy + wait(count) + dump(dst.size, keep=keep), None, dst, tensor_map, **options)
    return dst


def unswizzled(tile, span):
    """For atoms of 16 bytes, with CuTe's addresses."""
    (line,) = (line for line in CUTE if line.startswith(f"{span} 16 "))
    chunks = [int(address) // 16 for address in line.split()[2:]]
    whole = np.pad(tile, (0, -tile.size % (16 * len(chunks))))
    return whole.reshape(-1, len(chunks), 16)[:, chunks].ravel()[: tile.size].reshape(-1, span)


@pytest.mark.parametrize("line", CUTE, ids=lambda line: "-".join(line.split()[:2]))
def test_swizzles_are_cutes_atoms(line):
    span, atom, *addresses = map(int, line.split())
    x = noise(16 * len(addresses) // span, span)
    tile = loaded(load([0, 0]), TensorMap(x, x.shape, span, swizzle_atom=atom), x.size)
    np.testing.assert_array_equal([tile[at : at + 16] for at in addresses], x.reshape(-1, 16))
    back = np.zeros_like(x)
    tensor_map = TensorMap(back, x.shape, span, swizzle_atom=atom)
    run(fill(x.size) + store([0, 0]) + FINISH, tile, None, tensor_map)
    np.testing.assert_array_equal(back, x)


def test_odd_lines_exchange_their_64_byte_atoms():
    x = noise(4, 128)
    tile = loaded(load([0, 0]), TensorMap(x, x.shape, 128, swizzle_atom=64), x.size)
    x[1::2] = np.roll(x[1::2], 64, axis=1)
    np.testing.assert_array_equal(tile, x.ravel())


def test_odd_lines_flip_the_halves_of_their_chunks():
    x = noise(4, 128)
    plain, flipped = (
        loaded(load([0, 0]), TensorMap(x, x.shape, 128, swizzle_atom=32, swizzle_flip=flips), 512)
        for flips in (False, True)
    )
    plain = plain.reshape(4, 8, 2, 8)
    plain[1::2] = plain[1::2, :, ::-1]
    np.testing.assert_array_equal(flipped, plain.ravel())


def test_the_96_byte_swizzle_keeps_rows_dense():
    x = noise(8, 96)
    tile = loaded(load([0, 0]), TensorMap(x, x.shape, 96), x.size, target="b300")
    np.testing.assert_array_equal(unswizzled(tile, 32).ravel(), x.ravel())


def test_packed_elements_are_counted_one_by_one():
    x = noise(2, 48)
    tile = loaded(load([32, 0]), TensorMap(x, (2, 128), element_type=PACKED4), 128)
    np.testing.assert_array_equal(tile.reshape(2, 64), np.pad(x[:, 16:], ((0, 0), (0, 32))))


@pytest.mark.parametrize(("element_type", "keep"), [(PADDED4, 8), (PADDED6, 12)])
def test_padding_follows_every_sixteen_elements_and_has_no_value(element_type, keep):
    x = noise(8, 16 * keep)
    tensor_map = TensorMap(x, (8, 128), 128, element_type=element_type)
    arguments = load([128, 0]), tensor_map, x.size // 2, 1024
    chunks = unswizzled(loaded(*arguments, keep=keep), 128).reshape(8, 8, 16)
    np.testing.assert_array_equal(chunks[..., :keep].reshape(8, -1), x[:, 8 * keep :])
    with pytest.raises(tilesim.KernelWarning, match="uninitialized"):
        loaded(*arguments, keep=keep + 4)


def six_bits(values):
    bits = np.unpackbits(values[..., None], axis=-1, bitorder="little")[..., :6]
    return np.packbits(bits.reshape(len(values), -1), axis=-1, bitorder="little")


def test_a_store_takes_six_bits_of_each_byte():
    src, x = noise(2, 128), np.zeros((2, 96), np.uint8)
    arguments = src, None, TensorMap(x, (2, 128), element_type=PADDED6)
    run(fill(256) + store([0, 0]) + FINISH, *arguments)
    np.testing.assert_array_equal(x, six_bits(src))
    unwritten = finding(fill(252) + store([0, 0]) + FINISH, *arguments)
    assert (unwritten.kind, tuple(unwritten.index)) == ("uninitialized", (1, 93))


def test_an_element_type_rounds_to_tf32():
    x = np.array([1 + 2**-11, 1 + 3 * 2**-11, 1 + 2**-10, 1 + 2**-12], np.float32)
    tile = loaded(load([0]), TensorMap(x.view(np.uint8), [4], element_type=11), 16, target="h100")
    assert tile.view(np.float32).tolist() == [1, 1 + 2**-9, 1 + 2**-10, 1]


@pytest.mark.parametrize("size", [16, 32])
def test_an_interleaved_box_is_of_one_slice_of_channels(size):
    x = noise(2, 3, 4, 20, size)
    rows = x.reshape(2, 3, 4, -1)
    tensor_map = TensorMap(rows, (1, 1, 2, 16), size, interleave=size)
    tile = loaded(load([6, 1, 2, 1]), tensor_map, 32 * size, target="h100")
    expected = np.pad(x[1, 2, 1:3, 6:], ((0, 0), (0, 2), (0, 0)))
    np.testing.assert_array_equal(unswizzled(tile, size), expected.reshape(-1, size))


def test_an_im2col_load_takes_one_tap_of_each_window():
    x = noise(2, 5, 6, 16)
    corners = {"lower_corner": (-1, 0), "upper_corner": (-1, -2)}
    tensor_map = TensorMap(x, (20, 16), element_strides=(1, 1, 2, 1), **corners)
    tile = loaded(load([0, 0, -1, 0], "im2col", [2, 0]), tensor_map, 320, target="h100")
    np.testing.assert_array_equal(
        tile, np.pad(x, ((0, 0), (1, 0), (0, 0), (0, 0)))[:, :5, 2::2].ravel()
    )


@pytest.mark.parametrize("op", ["", ".add"])
def test_an_im2col_store_fills_its_box_pixel_by_pixel(op):
    src, x = noise(10, 16).view(np.uint32), np.ones((2, 3, 4, 4), np.uint32)
    expected, inside = x.copy(), np.ones((12, 4), np.uint32)
    inside[1:11] = src + bool(op)
    expected[:, 1:, :3] = inside.reshape(2, 2, 3, 4)
    arguments = src, None, TensorMap(x, (10, 4), lower_corner=(1, 0), upper_corner=(0, -1))
    copy, overwrite = (
        fill(160) + store([0, 1, 1, 0], "im2col_no_offs", op),
        "st.shared.b32 [tile], 0;",
    )
    run(copy + FINISH + overwrite, *arguments, target="h100")
    np.testing.assert_array_equal(x, expected)
    assert finding(copy + overwrite + FINISH, *arguments).kind == "race"


@pytest.mark.parametrize("mode", ["im2col::w", "im2col::w::128"])
def test_a_wide_load_keeps_its_row_and_adds_halos(mode):
    x = noise(16, 3, 9, 64)
    tensor_map = TensorMap(x, (30, 64), 64, lower_corner=[-1], upper_corner=[0], wide=True)
    # With an offset of 1, W runs from 0 to 9 in each image.
    pixels = np.pad(x[:, 2], ((0, 0), (0, 1), (0, 0))).reshape(-1, 64)[4:]
    order = range(32) if mode == "im2col::w" else [*range(128), 32, 64, 96, 128, 33, 65, 97, 129]
    copy = load([0, 3, 2, 0], mode, [2, 1])
    tile = loaded(copy, tensor_map, 64 * len(order))
    np.testing.assert_array_equal(unswizzled(tile, 64), pixels[order])
    early = copy + dump(64 * len(order), 64 * len(order) - 4) + wait(64 * len(order))
    assert finding(early, None, tile, tensor_map).kind == "race"


def test_a_null_map_may_be_acquired():
    dst = np.zeros(16, np.uint8)
    acquire = "mov.u64 x, 0;  fence.proxy.tensormap::generic.acquire.gpu [x], 128;"
    assert not run(acquire + "st.global.u8 [dst], 1;", None, dst).findings and dst[0] == 1


def replaced(*fields):
    """Leaves at `src` a copy of the map with these fields."""
    words = "".join(
        f"ld.b64 x, [map+{at}];  st.global.b64 [src+{at}], x;" for at in range(0, 128, 8)
    )
    lines = (
        f"tensormap.replace.tile.{name}.global.b1024.b32 [src], {value};" for name, value in fields
    )
    fences = "fence.proxy.tensormap::generic.release.gpu;"
    return (
        words + "".join(lines) + fences + "fence.proxy.tensormap::generic.acquire.gpu [src], 128;"
    )


@pytest.mark.parametrize(
    ("fields", "box", "options"),
    [
        (
            [("swizzle_mode", 3), ("swizzle_atomicity", 1)],
            128,
            {"swizzle": 128, "swizzle_atom": 32},
        ),
        (
            [("swizzle_atomicity", 2), ("swizzle_mode", 3)],
            128,
            {"swizzle": 128, "swizzle_atom": 32, "swizzle_flip": True},
        ),
        (
            [("swizzle_mode", 3), ("swizzle_atomicity", 3)],
            128,
            {"swizzle": 128, "swizzle_atom": 64},
        ),
        ([("swizzle_mode", 4)], 96, {"swizzle": 96}),
        ([("elemtype", 13)], 128, {"element_type": PACKED4}),
        ([("elemtype", 14)], 128, {"element_type": PADDED4}),
        ([("elemtype", 15)], 128, {"element_type": PADDED6}),
        ([("interleave_layout", 1), ("global_dim", "0, 24")], 16, {"interleave": 16}),
    ],
)
def test_replacing_a_field_gives_the_map_that_the_host_would(fields, box, options):
    x, shape = noise(1, 4, 384), (1, 4, box)
    bits = {PACKED4: 4, PADDED4: 4, PADDED6: 6}.get(options.get("element_type"), 8)
    count = 256 if "interleave" in options else 4 * box * bits // 8
    expected = loaded(load([0] * 3), TensorMap(x, shape, **options), count, keep=8, target="b300")
    body = replaced(*fields) + load([0] * 3, at="src") + wait(count) + dump(count, keep=8)
    tile = np.zeros(count, np.uint8)
    run(body, noise(128), tile, TensorMap(x, shape), target="b300")
    np.testing.assert_array_equal(tile, expected)


@pytest.mark.parametrize("lead", [0, 16])
def test_alignment_counts_from_an_arrays_start_wherever_the_host_has_it(lead):
    room = bytearray(256)
    start = (lead - np.frombuffer(room, np.uint8).ctypes.data) % 32
    x = np.frombuffer(memoryview(room)[start : start + 128], np.uint8)
    body = replaced() + load([0], at="src") + wait(64)
    assert not run(body, noise(128), None, TensorMap(x[:64], [128], element_type=PADDED4)).findings
    shifted = TensorMap(x[16:80], [128], element_type=PADDED4)
    assert "multiple of 32" in finding(body, noise(128), None, shifted).message


def test_a_b300_stores_half_rows_of_six_bits():
    x = np.zeros((1, 96), np.uint8)
    half = replaced(("box_dim", "0, 64")) + "mov.b32 v, 0x3f010203;"
    half += "".join(f"st.shared.b32 [tile+{at}], v;" for at in range(0, 64, 4))
    body = f"{half} fence.proxy.async;  {store([64, 0], at='src')} {FINISH}"
    arguments = body, noise(128), None, TensorMap(x, (1, 128), element_type=PADDED6)
    assert "must have 128" in finding(*arguments).message
    run(*arguments, target="b300")
    np.testing.assert_array_equal(x, six_bits(np.array([[0] * 64 + [3, 2, 1, 63] * 16], np.uint8)))


@pytest.mark.parametrize(
    ("target", "box", "options", "words"),
    [
        ("h100", (1, 1, 128), {"element_type": PACKED4}, "needs sm_100"),
        ("h100", (1, 1, 128), {"swizzle": 128, "swizzle_atom": 32}, "needs sm_100"),
        ("b200", (1, 1, 96), {"swizzle": 96}, "needs sm_103a"),
        ("b200", (1, 1, 64), {"element_type": PADDED4}, "must have 128"),
        ("b200", (1, 1, 16), {"element_type": PACKED4}, "multiple of 16 bytes"),
        ("b200", (1, 1, 128), {"element_type": PADDED6, "swizzle": 64}, "cannot have the 64-byte"),
        ("b200", (1, 1, 128), {"element_type": PACKED4, "fill_nan": True}, "NaN"),
        ("b200", (4, 32), {"wide": True, "swizzle": 32}, "cuTensorMapEncodeIm2colWide"),
        ("h100", (4, 32), {"lower_corner": [2]}, "enclose a pixel"),
        ("h100", (1025, 32), {"lower_corner": [0]}, "1 to 1024"),
    ],
)
def test_the_driver_refuses(target, box, options, words):
    tensor_map = TensorMap(noise(2, 2, 192), box, **options)
    assert words in str(finding("", tensor_map=tensor_map, target=target))


@pytest.mark.parametrize(
    ("copy", "box", "options", "words"),
    [
        (store([0] * 3), (1, 1, 128), {"element_type": PADDED4}, "only be loaded"),
        (store([0] * 3, op=".add"), (1, 1, 128), {"element_type": PACKED4}, "no reduction"),
        (load([64, 0, 0]), (1, 1, 128), {"element_type": PADDED4}, "multiple of 128"),
        (load([0] * 3, space="cluster"), (1, 1, 128), {"element_type": PADDED4}, ".shared::cta"),
        (store([0] * 3, "im2col_no_offs"), (1, 16), {"lower_corner": [-1]}, "inside its tensor"),
        (load([0] * 3, "im2col::w", [0, 0]), (1, 16), {"lower_corner": [0]}, "both wide"),
        (load([0] * 3, "im2col::w", [0, 32]), (1, 64), {"wide": True, "swizzle": 64}, "below 32"),
    ],
)
def test_the_manual_forbids(copy, box, options, words):
    tensor_map = TensorMap(noise(2, 2, 192), box, **options)
    assert words in finding(copy, tensor_map=tensor_map, target="rtx5090").message


@pytest.mark.parametrize(
    ("array", "options", "words"),
    [
        (noise(2, 64), {"swizzle": 64, "swizzle_atom": 32}, "atom has 16 bytes"),
        (noise(2, 64), {"element_strides": [1]}, "`element_strides` must have 2"),
        (noise(2, 64), {"element_type": 16}, "from 0 to 15"),
        (noise(2, 64), {"element_type": PADDED6}, "whole number"),
        (np.zeros((2, 64), ml_dtypes.float4_e2m1fn), {"element_type": PACKED4}, "packed bytes"),
    ],
)
def test_a_description_that_is_no_map_is_bad_input(array, options, words):
    with pytest.raises(ValueError, match=words):
        run("", tensor_map=TensorMap(array, (2, 32), **options))
