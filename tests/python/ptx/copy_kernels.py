"""Kernels of one thread a block, around one bulk copy."""

import warnings

import numpy as np

import tilesim

ARCHITECTURES = {"h100": "sm_90a", "b200": "sm_100a", "b300": "sm_103a", "rtx5090": "sm_120a"}
MODULE = """
.version 9.4
.target ARCHITECTURE
.address_size 64
.entry k(.param .u64 p_src, .param .u64 p_dst, .param .align 64 .b8 p_map[128]) {
  .shared .align 1024 .b8 tile[32768];
  .shared .align 8 .b64 bar;
  .reg .pred p, first;  .reg .b16 h<3>;  .reg .b32 i, u, v;  .reg .b64 src, dst, map, x;
  ld.param.u64 src, [p_src];  ld.param.u64 dst, [p_dst];
  mov.u64 map, p_map;  cvta.param.u64 map, map;
  mov.u32 i, %ctaid.x;  setp.eq.u32 first, i, 0;
  mbarrier.init.shared.b64 [bar], 1;  fence.proxy.async;
  BODY
}"""
COUNTED = "mbarrier::complete_tx::bytes"
FINISH = "cp.async.bulk.commit_group;  cp.async.bulk.wait_group 0;"


def run(body, src=None, dst=None, tensor_map=bytes(128), target="b200", grid=1):
    text = MODULE.replace("ARCHITECTURE", ARCHITECTURES[target]).replace("BODY", body)
    return tilesim.run_ptx(text, target, entry="k", grid=grid, block=1, args=[src, dst, tensor_map])


def finding(*args, **options):
    try:
        with warnings.catch_warnings(action="ignore"):
            (found,) = run(*args, **options).findings
    except tilesim.KernelError as error:
        return error.finding
    return found


def wait(count):
    """Ends only if exactly `count` bytes arrive."""
    return f"""mbarrier.arrive.expect_tx.shared.b64 _, [bar], {count};
        {{ WAIT: mbarrier.try_wait.parity.shared.b64 p, [bar], 0;  @!p bra WAIT; }}"""


def _each_word(start, end, keep, lines):
    return f"""mov.u32 i, {start};
        {{ NEXT: and.b32 u, i, 15;  setp.lt.u32 p, u, {keep};  mov.u32 u, tile;  add.u32 u, u, i;
        cvt.u64.u32 x, i;  {lines}
        add.u32 i, i, 4;  setp.lt.u32 p, i, {end};  @p bra NEXT; }}"""


def dump(end, start=0, keep=16):
    """Copies the first `keep` of every 16 bytes of the tile to `dst`."""
    lines = "add.u64 x, x, dst;  @p ld.shared.b32 v, [u];  @p st.global.b32 [x], v;"
    return _each_word(start, end, keep, lines)


def fill(end, start=0, keep=16):
    """The other way, from `src`."""
    lines = "add.u64 x, x, src;  @p ld.global.b32 v, [x];  @p st.shared.b32 [u], v;"
    return _each_word(start, end, keep, lines) + "fence.proxy.async;"


def noise(*shape):
    return np.random.default_rng(shape).integers(1, 256, shape, np.uint8)
