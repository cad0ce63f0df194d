"""The forms of `ldmatrix` that give each 6-bit or 4-bit element a byte."""

import numpy as np
import pytest

import tilesim
from tensor_core.fragments import launch, pack, transfer, vector

FORMATS = {6: "b8x16.b6x16_p32", 4: "b8x16.b4x16_p64"}


def load(form, count, rows, target="rtx5090"):
    """Each thread writes only the words of its row, and leaves the padding unwritten."""
    words = rows.shape[1]
    stores = " ".join(f"st.shared.b32 [u+{4 * i}],a{i};" for i in range(words))
    body = f"""{transfer("src", a=words)}mov.u32 u,tile; mad.lo.u32 u,t,16,u; {stores}
    bar.warp.sync -1; ldmatrix.sync.aligned.{form} {vector("d", count)},[u]; add.u32 d0,d0,d0;
    shr.u32 d0,d0,1; {transfer("dst", d=count)}"""
    dst = np.zeros((32, count, 4), np.uint8)
    launch(body, target, rows, dst)
    return dst


@pytest.mark.parametrize("bits", FORMATS)
@pytest.mark.parametrize("count", [1, 2, 4])
def test_m8n16_gives_a_row_to_each_quad(bits, count):
    elements = np.random.default_rng(0).integers(0, 2**bits, (32, 16))
    got = load(f"m8n16.x{count}.shared.{FORMATS[bits]}", count, pack(elements, bits))
    np.testing.assert_array_equal(got, elements.reshape(4, 32, 4)[:count].swapaxes(0, 1))


@pytest.mark.parametrize("bits", FORMATS)
@pytest.mark.parametrize("count", [1, 2])
def test_m16n16_lies_as_bytes_do(bits, count):
    elements = np.random.default_rng(0).integers(0, 2**bits, (32, 16))
    form = f"m16n16.x{count}.trans.shared"
    got = load(f"{form}.{FORMATS[bits]}", 2 * count, pack(elements, bits), "b200")
    np.testing.assert_array_equal(got, load(f"{form}.b8", 2 * count, pack(elements, 8), "b200"))


def test_an_unwritten_element_is_found():
    with pytest.raises(tilesim.KernelError) as raised:
        load(f"m8n16.x1.shared.{FORMATS[6]}", 1, np.zeros((32, 2), np.uint32))
    assert raised.value.finding.kind == "uninitialized"
