"""What a PTX launch does with the arrays that it is lent."""

import ml_dtypes
import numpy as np
import pytest
from ptx_snippets import module

import tilesim


def test_a_launch_leaves_alone_what_it_did_not_write():
    rows = np.zeros((2, 3), np.uint64)
    ptx = module(".shared .u32 s; st.shared.u32 [s], 1; mov.u32 r0, 5")

    def meanwhile(_):
        rows[1], rows[0, 1] = 7, 9

    stops = [tilesim.on_write("s", meanwhile)]
    tilesim.run_ptx(ptx, "h100", entry="k", grid=1, block=1, args=[rows[0]], stops=stops)
    assert rows.tolist() == [[0, 9, 5], [7, 7, 7]]


ADDS_A_ROW_TO_ITSELF = """
.version 8.7
.target sm_90a
.address_size 64
.entry k(.param .u64 other, .param .align 64 .b8 map[128]) {
  .reg .b64 a, b<2>;
  .shared .align 128 .b8 row[16];
  ld.param.u64 a, [other];
  ld.global.v2.b64 {b0, b1}, [a];
  st.shared.v2.b64 [row], {b0, b1};
  fence.proxy.async;
  mov.u64 a, map;
  cvta.param.u64 a, a;
  cp.reduce.async.bulk.tensor.1d.global.shared::cta.add.bulk_group [a, {0}], [row];
  cp.async.bulk.commit_group;
  cp.async.bulk.wait_group 0;
}"""


@pytest.mark.parametrize("other", [np.uint8, np.int32, np.float16])
@pytest.mark.parametrize(
    "dtype", [np.uint32, np.uint64, np.float16, ml_dtypes.bfloat16, np.float32, np.float64]
)
def test_a_tensor_map_has_the_type_of_its_own_view(dtype, other):
    row = np.arange(1, 1 + 16 // np.dtype(dtype).itemsize).astype(dtype)
    expected, args = row + row, [row.view(other), tilesim.TensorMap(row, row.shape)]
    tilesim.run_ptx(ADDS_A_ROW_TO_ITSELF, "h100", entry="k", grid=1, block=1, args=args)
    np.testing.assert_array_equal(row, expected)
