"""PTX for each row of instructions in docs/reference/targets.md, with what it must give."""

import dataclasses
import re

import numpy as np

import tilesim

ARCHITECTURES = {
    "a100": "sm_80",
    "h100": "sm_90a",
    "b200": "sm_100a",
    "b300": "sm_103a",
    "rtx5090": "sm_120a",
}


@dataclasses.dataclass(frozen=True)
class Probe:
    """`x` points to the words 0, 1, 2, …, and `v` is 4.0, which the compiler cannot know."""

    body: str
    expected: int | float | None
    """The first thread's `r0`, of which a float gives the bits. `None` if any will do."""
    threads: int = 32
    record: str = ""
    """A file in `conformance/golden` that an H100 gave for this family."""
    top: str = ""
    directives: str = ""
    fields: dict = dataclasses.field(default_factory=dict)
    """Of `map`, a tensor map of the same words, whose box is by default one row of 32."""
    is_told_by_ptxas: bool = True
    """False if what some chips lack lies in a descriptor or a map."""

    def module(self, architecture):
        extra = ", .param .align 64 .b8 tensor[128]" * ("map" in self.words)
        find_map = "mov.b64 map, tensor; cvta.param.u64 map, map;" * bool(extra)
        return f"""
            .version 9.2
            .target {architecture}
            .address_size 64
            {self.top}
            .entry k(.param .u64 words, .param .u64 results, .param .f32 four{extra})
            {self.directives} {{
                .shared .align 1024 .b8 buffer[4096];
                .shared .align 16 .b64 cells[4];
                .reg .b16 h<2>; .reg .b32 r<16>, t, s, barrier, v; .reg .b64 d<8>, x, out, map;
                .reg .b128 q<2>; .reg .pred p, first;
                ld.param.u64 x, [words]; ld.param.u64 out, [results]; ld.param.f32 v, [four];
                mov.u32 t, %tid.x; setp.eq.u32 first, t, 0;
                mov.u32 s, buffer; mov.u32 barrier, cells; {find_map}
                {self.body};
                @first st.global.b32 [out], r0;
            }}"""

    @property
    def words(self):
        return re.findall(r"\w+", self.body)

    def run(self, target):
        """The launch, and the word that it gave."""
        words, out = np.arange(256, dtype=np.uint32).reshape(8, 32), np.zeros(1, np.uint32)
        args = [words, out, 4.0]
        if "map" in self.words:
            args.append(tilesim.TensorMap(words, **{"box": (1, 32)} | self.fields))
        text = self.module(ARCHITECTURES.get(target, "sm_80"))
        run = tilesim.run_ptx(text, target, entry="k", grid=1, block=self.threads, args=args)
        return run.launches[0], out.view(np.float32 if type(self.expected) is float else np.uint32)[
            0
        ]


def vector(first, count):
    return "{" + ", ".join(f"r{first + index}" for index in range(count)) + "}"


def each(name, count):
    return "{" + ", ".join([name] * count) + "}"


def fill(word):
    """The first 1024 bytes of shared memory, or more."""
    stores = "".join(f"st.shared.v4.b32 [r14+{at}], {each('r15', 4)};" for at in (0, 16))
    return f"mov.b32 r15, {word}; mad.lo.u32 r14, t, 32, s; {stores} bar.sync 0;"


F16_ONES, E4M3_ONES, E2M1_ONES, UE8M0_ONES = "0x3c003c00", "0x38383838", "0x22222222", "0x7f7f7f7f"
D = vector(0, 4)
INIT = "@first mbarrier.init.shared.b64 [barrier], 1; bar.sync 0;"
WAIT = "WAIT: mbarrier.try_wait.parity.shared.b64 p, [barrier], 0; @!p bra WAIT;"
FENCE = "fence.proxy.async; bar.sync 0;"
COUNTED = "mbarrier::complete_tx::bytes"
TENSOR_LOAD = f"cp.async.bulk.tensor.2d.shared::cta.global.{COUNTED}"
STORED = "cp.async.bulk.commit_group; cp.async.bulk.wait_group 0; fence.proxy.async; bar.sync 0;"


def arriving(size, copy, offset=4):
    """The word at `offset` in shared memory, after a copy that signals the barrier."""
    expect = f"@first mbarrier.arrive.expect_tx.shared.b64 _, [barrier], {size};"
    return f"{INIT} {FENCE} {expect} @first {copy}; {WAIT} ld.shared.b32 r0, [s+{offset}]"


def mma(form, word, a, b, rest=""):
    """Every element of A and B is one, so each of D is K."""
    operands = f"{D}, {each('r8', a)}, {each('r8', b)}, {each('r9', 4)}{rest}"
    constants = f"mov.b32 r8, {word}; mov.b32 r9, 0; mov.b32 r10, {UE8M0_ONES};"
    return f"{constants} mov.b32 r11, 0x44444444; mma.{form} {operands}"


def descriptor(bits):
    """Without strides, so that every 8 rows are the same."""
    return f"cvt.u64.u32 d0, s; bfe.u64 d0, d0, 4, 14; or.b64 d0, d0, {bits:#x};"


def wgmma(form, rest=""):
    return f"""{fill(F16_ONES)} {FENCE} {descriptor(1 << 62)}
        mov.b32 r11, 0x44444444; setp.eq.u32 p, t, 999; wgmma.fence.sync.aligned;
        wgmma.mma_async.{form}.f32.f16.f16 {D}, d0, d0{rest}, p, 1, 1, 0, 0;
        wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0"""


def in_tensor_memory(body):
    """`r12` is the allocation, and `r13` the warp's lanes. From column 64 on are scales of 1."""
    meet = "tcgen05.fence::before_thread_sync; bar.sync 0; tcgen05.fence::after_thread_sync;"
    return f"""{{ .reg .pred leads; setp.lt.u32 leads, t, 32;
        @leads tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [barrier+16], 128; {meet}
        ld.shared.b32 r12, [barrier+16]; and.b32 r13, t, 96; mad.lo.u32 r13, r13, 65536, r12;
        mov.b32 r10, {UE8M0_ONES};
        tcgen05.st.sync.aligned.32x32b.x16.b32 [r13+64], {each("r10", 16)};
        tcgen05.wait::st.sync.aligned; {meet} {body}; tcgen05.wait::ld.sync.aligned; {meet}
        @leads tcgen05.dealloc.cta_group::1.sync.aligned.b32 r12, 128; }} mov.b32 r1, 0"""


def tcgen05_mma(form, word, fields, scales=""):
    """Of 128 x 64."""
    shape = 128 >> 4 << 24 | 64 >> 3 << 17
    return f"{fill(word)} {INIT} {FENCE} {descriptor(2 << 61 | 1 << 46)}" + in_tensor_memory(f"""
        mov.b32 r11, {shape | fields:#x}; setp.eq.u32 p, t, 999;
        @first tcgen05.mma.{form} [r12], d0, d0, r11{scales}, p;
        @first tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [barrier];
        {WAIT} tcgen05.fence::after_thread_sync;
        tcgen05.ld.sync.aligned.32x32b.x1.b32 {{r0}}, [r13]""")


def in_f64(instruction):
    return f"cvt.f64.f32 d0, v; {instruction}; cvt.rn.f32.f64 r0, d1"


COUNT_DOWN = """.func (.reg .b32 total) sum(.reg .b32 n) {
    .reg .pred p; .reg .b32 less, rest;
    mov.b32 total, 0; setp.eq.u32 p, n, 0; @p ret;
    sub.u32 less, n, 1; call (rest), sum, (less); add.u32 total, rest, n; ret; }"""

PROBES = {
    "Integers, f32 and f16, and their conversions": Probe(
        "fma.rn.f32 r0, v, v, v", 20.0, record="h100/scalar_float.npz"
    ),
    "f64, in every rounding": Probe(
        "cvt.f64.f32 d0, v; div.rp.f64 d1, d0, 3.0; mov.b64 {r0, r1}, d1", 0x5555_5556
    ),
    "Video instructions": Probe("vadd4.u32.u32.u32.sat r0, v, v, t", 0x80FF_0000),
    "`add` and `mul` in bf16": Probe("add.rn.bf16x2 r0, v, v", 8.0, record="h100/scalar_float.npz"),
    "`cvt` with fp8": Probe(
        "cvt.rn.satfinite.e4m3x2.f32 h0, v, v; cvt.u32.u16 r0, h0",
        0x4848,
        record="h100/scalar_cvt.npz",
    ),
    "`cvt` with fp6, fp4 and ue8m0": Probe(
        "cvt.rn.satfinite.e3m2x2.f32 h0, v, v; cvt.u32.u16 r0, h0", 0x1414
    ),
    "`cvt.rs`": Probe("cvt.rs.f16x2.f32 r0, v, v, t", 0x4400_4400),
    "`f32x2`, and `min` and `max` of three": Probe(
        "mov.b64 d0, {v, v}; add.rn.f32x2 d1, d0, d0; mov.b64 {r0, r1}, d1", 8.0
    ),
    "Fours of 8-bit integers": Probe("add.u8x4 r0, v, v", 0x8000_0000),
    "`.approx` in f32 and 16 bits": Probe(
        "ex2.approx.ftz.f32 r0, v", 16.0, record="h100-sfu/samples.npz"
    ),
    "`.approx.ftz.f64`": Probe(in_f64("rcp.approx.ftz.f64 d1, d0"), 0.25),
    "`rsqrt.approx.f64`": Probe(in_f64("rsqrt.approx.f64 d1, d0"), 0.5),
    "Clocks, `%smid` and `%warpid`": Probe("mov.u32 r0, %clock", None),
    "Calls and recursion": Probe("mov.b32 r1, 4; call (r0), sum, (r1)", 10, top=COUNT_DOWN),
    "Loads, stores and atomics": Probe(
        "red.global.add.u32 [x+8], t; bar.sync 0; ld.global.u32 r0, [x+8]", 2 + sum(range(32))
    ),
    "Atomics of 128 bits": Probe(
        "mov.b128 q0, {x, x}; @first atom.global.exch.b128 q1, [x+16], q0;"
        "mov.b128 {d0, d1}, q1; cvt.u32.u64 r0, d1",
        6,
    ),
    "`st.bulk`": Probe(
        f"{fill(7)} @first st.bulk.weak.shared::cta [s], 64, 0; bar.sync 0;"
        "ld.shared.v2.b32 {r1, r2}, [s+56]; ld.shared.b32 r3, [s+64]; add.u32 r0, r2, r3",
        7,
    ),
    "`shfl`, `movmatrix`, `ldmatrix`": Probe(
        "shfl.sync.bfly.b32 r0, t, 5, 31, -1", 5, record="h100/warp_shfl.npz"
    ),
    "`stmatrix`": Probe(
        "mad.lo.u32 r1, t, 16, s; stmatrix.sync.aligned.m8n8.x1.shared.b16 [r1], {t};"
        "bar.sync 0; ld.shared.b32 r0, [s+20]",
        5,
        record="h100/warp_matrix.npz",
    ),
    "`ldmatrix` and `stmatrix` of 8 bits or fewer": Probe(
        f"{fill('0x09090909')} mad.lo.u32 r2, t, 16, s;"
        "ldmatrix.sync.aligned.m16n16.x1.trans.shared.b8 {r0, r1}, [r2]",
        0x0909_0909,
    ),
    "`vote`, `match`, `redux`": Probe("redux.sync.add.u32 r0, t, -1", sum(range(32))),
    "`redux` in f32": Probe("cvt.rn.f32.u32 r1, t; redux.sync.max.f32 r0, r1, -1", 31.0),
    "`elect`": Probe("elect.sync _|p, -1; vote.sync.ballot.b32 r1, p, -1; popc.b32 r0, r1", 1),
    "`setmaxnreg`": Probe(
        "setmaxnreg.dec.sync.aligned.u32 40; mov.b32 r0, v", 4.0, 128, directives=".maxnreg 64"
    ),
    "Barriers, mbarriers and `cp.async`": Probe(
        f"{INIT} @first cp.async.ca.shared.global [s], [x+12], 4;"
        "@first cp.async.mbarrier.arrive.noinc.shared.b64 [barrier];"
        f"{WAIT.replace('try_wait', 'test_wait')} ld.shared.b32 r0, [s]",
        3,
    ),
    "Clusters, and their shared memory": Probe(
        "mapa.shared::cluster.u32 r1, s, 0; @first st.shared::cluster.b32 [r1], v;"
        "barrier.cluster.arrive; barrier.cluster.wait; ld.shared.b32 r0, [s]",
        4.0,
    ),
    "Cluster launch control": Probe(
        arriving(
            16, f"clusterlaunchcontrol.try_cancel.async.shared::cta.{COUNTED}.b128 [s], [barrier]"
        )
        + "; ld.shared.b128 q0, [s]; clusterlaunchcontrol.query_cancel.is_canceled.pred.b128 p, q0;"
        "selp.b32 r0, 1, 2, p",
        2,
    ),
    "Bulk copies": Probe(
        arriving(16, f"cp.async.bulk.shared::cta.global.{COUNTED} [s], [x+16], 16, [barrier]"), 5
    ),
    "Bulk stores with a byte mask": Probe(
        f"{fill('0x01010101')} {FENCE} mov.b16 h0, 2;"
        "@first cp.async.bulk.global.shared::cta.bulk_group.cp_mask [x], [s], 16, h0;"
        f"{STORED} ld.global.b32 r0, [x]",
        0x100,
    ),
    "TMA: tiles, reductions and im2col loads": Probe(
        arriving(128, f"{TENSOR_LOAD} [s], [map, {{0, 2}}], [barrier]"),
        65,
        record="h100/tma_load.npz",
    ),
    "TMA: `tensormap.replace`": Probe(
        f"""mad.wide.u32 d0, t, 4, map; ld.b32 r1, [d0]; mad.lo.u32 r2, t, 4, s;
        st.shared.b32 [r2+1024], r1; bar.sync 0; add.u64 d1, x, 128; add.u64 d2, x, 896;
        @first tensormap.replace.tile.global_address.shared::cta.b1024.b64 [s+1024], d1; bar.sync 0;
        tensormap.cp_fenceproxy.global.shared::cta.tensormap::generic.release.gpu.sync.aligned
            [d2], [s+1024], 128; bar.sync 0; fence.proxy.tensormap::generic.acquire.gpu [d2], 128;
        {arriving(128, f"{TENSOR_LOAD} [s], [d2, {{0, 0}}], [barrier]")}""",
        33,
    ),
    "TMA: swizzle atoms, and 4-bit and 6-bit elements": Probe(
        arriving(256, f"{TENSOR_LOAD} [s], [map, {{0, 0}}], [barrier]", 128),
        32 + 8,
        fields={"box": (2, 32), "swizzle": 128, "swizzle_atom": 32},
        is_told_by_ptxas=False,
    ),
    "TMA: the 96-byte swizzle": Probe(
        arriving(96, f"{TENSOR_LOAD} [s], [map, {{0, 2}}], [barrier]"),
        65,
        fields={"box": (1, 24), "swizzle": 96},
        is_told_by_ptxas=False,
    ),
    "TMA: gathers": Probe(
        arriving(512, f"{TENSOR_LOAD}.tile::gather4 [s], [map, {{0, 5, 3, 1, 0}}], [barrier]", 128),
        96,
    ),
    "TMA: scatters": Probe(
        f"{fill(7)} {FENCE} @first cp.async.bulk.tensor.2d.global.shared::cta.tile::scatter4"
        f".bulk_group [map, {{0, 5, 3, 1, 0}}], [s]; {STORED} ld.global.b32 r0, [x+384]",
        7,
    ),
    "`mma.sync` in f16, bf16, tf32 and 8-bit integers": Probe(
        mma("sync.aligned.m16n8k16.row.col.f32.f16.f16.f32", F16_ONES, 4, 2),
        16.0,
        record="h100/mma_f32_f16_f16.npz",
    ),
    "`mma.sync` in fp8": Probe(
        mma("sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32", E4M3_ONES, 4, 2),
        32.0,
        record="h100/mma_f32_e4m3_e4m3.npz",
    ),
    "`mma.sync` in f64, 4-bit integers and single bits": Probe(
        mma("sync.aligned.m16n8k128.row.col.s32.b1.b1.s32.and.popc", -1, 2, 1), 128
    ),
    "`mma.sync` in fp6 and fp4, and with block scales": Probe(
        mma(
            "sync.aligned.m16n8k64.row.col.kind::mxf4.block_scale.f32.e2m1.e2m1.f32.ue8m0",
            E2M1_ONES,
            4,
            2,
            ", r10, {0, 0}, {r10}, {0, 0}",  # CUTLASS has such braces.
        ),
        64.0,
    ),
    "`mma.sp` in integers": Probe(
        mma("sp.sync.aligned.m16n8k32.row.col.s32.u8.u8.s32", "0x01010101", 2, 2, ", r11, 0"), 16
    ),
    "`mma.sp` in floats": Probe(
        mma(
            "sp::ordered_metadata.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32",
            F16_ONES,
            2,
            2,
            ", {r11}, 0",  # CUTLASS has such braces.
        ),
        8.0,
    ),
    "`wmma`": Probe(
        f"mov.b32 r8, {F16_ONES}; mov.b32 r9, 0; wmma.mma.sync.aligned.row.col.m16n16k16.f32.f32 "
        f"{vector(0, 8)}, {each('r8', 8)}, {each('r8', 8)}, {each('r9', 8)}",
        16.0,
    ),
    "`wgmma`": Probe(wgmma("sync.aligned.m64n8k16"), 16.0, 128, "h100/wgmma_desc.npz"),
    "Sparse `wgmma` in floats": Probe(wgmma("sp.sync.aligned.m64n8k32", ", r11, 0"), 16.0, 128),
    "Tensor memory: `alloc`, `ld`, `st`, `cp`, `shift`": Probe(
        in_tensor_memory("tcgen05.ld.sync.aligned.32x32b.x1.b32 {r0}, [r13+64]"), 0x7F7F_7F7F, 128
    ),
    "`tcgen05.ld.red`": Probe(
        in_tensor_memory("tcgen05.ld.red.sync.aligned.32x32b.x2.max.u32 {r1, r2}, r0, [r13+64]"),
        0x7F7F_7F7F,
        128,
    ),
    "`tcgen05.mma` in floats": Probe(
        tcgen05_mma("cta_group::1.kind::f16", F16_ONES, 1 << 4), 16.0, 128
    ),
    "`tcgen05.mma.kind::i8`": Probe(
        tcgen05_mma("cta_group::1.kind::i8", "0x01010101", 2 << 4), 32, 128
    ),
    "`tcgen05.mma.ws`": Probe(
        tcgen05_mma("ws.cta_group::1.kind::f16", F16_ONES, 1 << 4), 16.0, 128
    ),
    "`tcgen05.mma` with K = 96": Probe(
        tcgen05_mma(
            "cta_group::1.kind::mxf4.block_scale.block32",
            E2M1_ONES,
            1 << 31 | 1 << 23 | 1 << 10 | 1 << 7,
            ", [r12+64], [r12+72]",
        ),
        96.0,
        128,
        is_told_by_ptxas=False,
    ),
    "Textures and surfaces": Probe(f"tex.1d.v4.u32.s32 {D}, [x, {{t}}]", None),
}
