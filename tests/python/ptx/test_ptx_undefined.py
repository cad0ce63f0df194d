"""What the PTX manual leaves undefined, each beside its corrected twin."""

import numpy as np
import pytest
from nvrtc import compiled, line_of

import tilesim

PROLOGUE = """.version 8.8
.target TARGET
.address_size 64
.const .b32 fixed = 3;
.entry k(.param .u64 out, .param .align 64 .b8 map[128]) DIRECTIVES {
.reg .pred p, q; .reg .b32 t, r, s, own, peer, peer_bar; .reg .b64 g, d, e;
.shared .align 1024 .b8 buf[2048]; .shared .align 8 .b64 bar; .shared .b32 slot;
.local .align 64 .b8 mine[128]; .local .b32 next[4];
ld.param.u64 g, [out]; mov.u32 t, %tid.x; mov.u32 r, 0; mov.u32 own, buf;
"""
FIRST_LINE = PROLOGUE.count("\n") + 1
STORE = "mad.wide.u32 d, t, 4, g; st.global.u32 [d], r;"
SYNC = "barrier.cluster.arrive; barrier.cluster.wait;"


def run(*lines, block=1, blocks=1, directives="", target="h100", **options):
    """Returns the output, of a launch without findings."""
    text = PROLOGUE.replace("TARGET", {"h100": "sm_90a", "b200": "sm_100a"}[target])
    text = text.replace("DIRECTIVES", directives) + "\n".join(lines) + "\nret; }"
    out = np.zeros(64, np.uint32)
    args = [out, tilesim.TensorMap(np.zeros(16, np.uint32), (4,))]
    options = {"grid": blocks, "cluster": blocks, **options}
    assert not tilesim.run_ptx(text, target, entry="k", block=block, args=args, **options).findings
    return out


def refused(kind, line, words, *lines, **options):
    """`line` is an index into `lines`."""
    with pytest.raises(tilesim.KernelError) as raised:
        run(*lines, **options)
    found = raised.value.finding
    assert (found.kind, found.line - FIRST_LINE) == (kind, line), found
    assert words in found.message, found
    return found


@pytest.mark.parametrize(
    "collective",
    [
        "shfl.sync.idx.b32 r, t, 0, 31, 0xffff;",
        "vote.sync.ballot.b32 r, q, 0xffff;",
        "match.any.sync.b32 r, t, 0xffff;",
        "redux.sync.add.u32 r, t, 0xffff;",
        "elect.sync r|q, 0xffff;",
        "bar.warp.sync 0xffff;",
    ],
)
def test_a_lane_must_be_in_its_own_mask(collective):
    split = "setp.lt.u32 p, t, 16; setp.lt.u32 q, t, 3;"
    run(split, f"@p {collective}", STORE, block=32)
    assert refused("illegal-instruction", 1, "lane 16", split, collective, STORE, block=32).help


@pytest.mark.parametrize(
    ("start", "mask", "block"),
    [
        ("setp.ge.u32 p, t, 16; @p exit;", -1, 32),
        ("setp.ge.u32 p, t, 16; @p bra END;", 0xFFFF, 32),
        ("", -1, 16),
    ],
    ids=["exited", "outside the mask", "beyond the block"],
)
def test_a_shuffle_from_an_absent_lane_matters_only_if_its_value_does(start, mask, block):
    steps = (f"shfl.sync.down.b32 s, r, {by}, 31, {mask}; add.u32 r, r, s;" for by in (8, 4, 2, 1))
    lines = f"{start} mov.u32 r, t;", " ".join(steps)
    only_first = "setp.ne.u32 p, t, 0; @p bra END;"
    assert run(*lines, f"{only_first} {STORE} END:", block=block)[0] == sum(range(16))
    for use, reached in [(STORE, "reaches"), ("setp.eq.u32 p, r, 0; @p trap;", "a branch")]:
        found = refused("uninitialized", 1, reached, *lines, f"{use} END:", block=block)
        assert "shuffle" in found.message
        assert found.other.line == FIRST_LINE + 2


SHARED, LOCAL = "cvta.shared.u64 d, buf;", "cvta.local.u64 d, mine;"
CONSTANT, GLOBAL = "cvta.const.u64 d, fixed;", "mov.u64 d, g;"
PARAMETER = "mov.u64 d, map; cvta.param.u64 d, d;"


@pytest.mark.parametrize(
    ("access", "right", "wrong", "words"),
    [
        ("ld.global.u32 r, [d];", PARAMETER, SHARED, "in the block's own shared memory"),
        ("ld.global.u32 r, [d];", GLOBAL, CONSTANT, "in constant memory"),
        ("st.global.u32 [d], 1;", GLOBAL, LOCAL, "in local memory"),
        ("ld.const.u32 r, [d];", CONSTANT, GLOBAL, "needs one in constant memory"),
        ("st.u32 [d], 1;", LOCAL, CONSTANT, "in constant memory"),
        ("st.local.u32 [d], 1;", LOCAL, GLOBAL, "needs one in local memory"),
        ("st.shared.u32 [d+1024], 1;", SHARED, GLOBAL, "needs one in shared memory"),
        ("atom.add.u32 r, [d], 1;", GLOBAL, LOCAL, "in local memory"),
        ("red.add.u32 [d], 1;", SHARED, PARAMETER, "in the kernel's parameters"),
        ("red.add.v2.f32 [d], {r, r};", GLOBAL, SHARED, "needs one in global memory"),
        ("cp.async.ca.shared.global [buf], [d], 4; cp.async.wait_all;", GLOBAL, LOCAL, "local"),
    ],
)
def test_an_address_lies_in_the_state_space_of_its_instruction(access, right, wrong, words):
    run(right, access, STORE)
    assert refused("illegal-instruction", 1, words, wrong, access, STORE).help


def test_an_index_before_a_constant_is_only_out_of_bounds():
    refused("out-of-bounds", 0, "`fixed`", "ld.const.u32 r, [fixed+-4];", STORE)


def mapped(distance):
    return (
        f"mov.u32 s, %cluster_ctarank; xor.b32 s, s, {distance};"
        "mapa.shared::cluster.u32 peer, own, s;"
        "mov.u32 peer_bar, bar; mapa.shared::cluster.u32 peer_bar, peer_bar, s;"
        "setp.eq.u32 p, t, 0; @p mbarrier.init.shared.b64 [bar], 1;"
        f"@p st.shared.v4.u32 [buf+128], {{1, 2, 3, 4}}; fence.proxy.async; {SYNC}"
    )


@pytest.mark.parametrize(
    "access",
    [
        "@p st.shared.u32 [peer], 1;",
        "mad.lo.u32 s, t, 4, peer; st.shared::cta.u32 [s], 1;",
        "@p red.shared.add.u32 [peer+128], 1;",
        "@p mbarrier.arrive.shared.b64 _, [peer_bar];",
        "@p mbarrier.inval.shared.b64 [peer_bar];",
        "@p cp.async.ca.shared.global [peer], [g], 4; cp.async.wait_all;",
        "mad.lo.u32 s, t, 16, peer; stmatrix.sync.aligned.m8n8.x1.shared.b16 [s], {t};",
    ],
)
def test_shared_means_the_blocks_own(access):
    run(mapped(0), access, SYNC, block=32, blocks=2)
    words = "another block's shared memory"
    refused("illegal-instruction", 1, words, mapped(1), access, SYNC, block=32, blocks=2)


def test_a_generic_address_reaches_a_peer():
    generic = "cvt.u64.u32 d, peer; cvta.shared::cluster.u64 d, d; st.u32 [d], 7;"
    read = "ld.shared.u32 r, [buf]; setp.ne.u32 p, r, 7; @p trap;"
    run(mapped(1), generic, SYNC, read, blocks=2)


EXPECT = "mbarrier.arrive.expect_tx.shared.b64 _, [bar], 16;"
WAIT = "WAIT: mbarrier.try_wait.parity.shared.b64 q, [bar], 0; @!q bra WAIT;"


def test_a_bulk_copy_within_shared_memory_goes_to_another_block():
    opcode = "cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes"
    rest = f"{EXPECT} {opcode} [peer], [buf+128], 16, [peer_bar];", WAIT, SYNC
    run(mapped(1), *rest, blocks=2)
    refused("illegal-instruction", 1, "must go to another block", mapped(0), *rest, blocks=2)


@pytest.mark.parametrize("wrong", [LOCAL, SHARED])
def test_a_tensor_map_is_not_on_the_chip(wrong):
    opcode = "cp.async.bulk.tensor.1d.shared::cluster.global.mbarrier::complete_tx::bytes"
    rest = mapped(0), f"{EXPECT} {opcode} [buf], [d, {{0}}], [bar];", WAIT
    run(PARAMETER, *rest)
    assert "__grid_constant__" in refused("illegal-instruction", 2, "tensor map", wrong, *rest).help


@pytest.mark.parametrize(("last", "words"), [(128, "bytes 128..132"), (-4, "bytes -4..0")])
def test_a_local_array_keeps_its_bounds_through_memory(last, words):
    start = f"{LOCAL} st.shared.u64 [buf], d; ld.volatile.shared.u64 e, [buf];"
    run(start, "st.u32 [e+124], 1;")
    assert refused("out-of-bounds", 1, words, start, f"st.u32 [e+{last}], 1;").buffer == "mine"


@pytest.mark.parametrize(
    ("count", "index", "marker"), [(9, 0, "first"), (8, 8, "second"), (8, -1, "second")]
)
def test_the_arrays_of_one_frame_have_their_own_bounds(count, index, marker):
    def launch(*numbers):
        out = np.array([7, 2], np.int32)
        args = [out, *map(np.int32, numbers)]
        tilesim.run_ptx(
            compiled("stack.cu"), "h100", entry="two_arrays", grid=1, block=1, args=args
        )
        return out[0]

    assert launch(8, 2) == 107
    with pytest.raises(tilesim.KernelError, match="which has 32 bytes") as raised:
        launch(count, index)
    assert (raised.value.finding.file, raised.value.finding.line) == line_of("stack.cu", marker)


def shares(released, wanted):
    return (
        f"setp.lt.u32 p, t, 128; @p setmaxnreg.dec.sync.aligned.u32 {released};",
        f"@!p setmaxnreg.inc.sync.aligned.u32 {wanted};",
        "bar.sync 0;",
    )


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("directives", "block", "most"),
    [
        ("", 384, 232),
        (".maxnreg 128", 384, 168),
        (".maxntid 512", 384, 168),
        (".reqntid 256 .minnctapersm 2", 256, 216),
    ],
)
def test_warpgroups_share_the_blocks_registers(directives, block, most, seed):
    options = {"directives": directives, "block": block, "seed": seed}
    run(*shares(40, most), **options)
    assert refused("deadlock", 1, "`setmaxnreg.inc`", *shares(40, most + 8), **options).help


def test_setmaxnreg_goes_the_way_that_it_says():
    # Without `.maxnreg`, a thread may start with fewer than the most that fit.
    run(*shares(40, 160), block=384)
    known = {"block": 384, "directives": ".maxnreg 168"}
    refused("illegal-instruction", 1, "but each has 168", *shares(40, 160), **known)
    refused("illegal-instruction", 0, "at most 168", *shares(176, 168), block=384)
    with pytest.raises(ValueError, match="multiple of 8"):
        run(*shares(44, 168), block=384)


BLACKWELL = {"target": "b200", "block": 32}


def alloc(columns, into="r", group=1):
    return (
        f"tcgen05.alloc.cta_group::{group}.sync.aligned.shared::cta.b32 [slot], {columns};"
        f"bar.warp.sync -1; ld.shared.b32 {into}, [slot]; bar.warp.sync -1;"
    )


def free(columns, address="r", group=1):
    return f"tcgen05.dealloc.cta_group::{group}.sync.aligned.b32 {address}, {columns};"


def test_allocations_of_tensor_memory_do_not_grow():
    run(alloc(64), alloc(64, "s"), free(64), free(64, "s"), **BLACKWELL)
    grows = alloc(32), free(32), alloc(64), free(64)
    assert refused("illegal-instruction", 2, "grow", *grows, **BLACKWELL).other.line == FIRST_LINE


@pytest.mark.parametrize(
    ("kind", "words", "earlier", "later"),
    [
        ("out-of-bounds", "freed", free(32), "tcgen05.st.sync.aligned.32x32b.x1.b32 [r], {t};"),
        ("illegal-instruction", "freed twice", free(32), free(32)),
        (
            "illegal-instruction",
            "relinquishing",
            "tcgen05.relinquish_alloc_permit.cta_group::1.sync.aligned;",
            alloc(32),
        ),
    ],
)
def test_what_comes_too_late_shows_what_came_before(kind, words, earlier, later):
    found = refused(kind, 2, words, alloc(32), earlier, later, **BLACKWELL)
    assert found.other.line == FIRST_LINE + 1


def test_a_whole_warp_frees_a_whole_allocation():
    refused("illegal-instruction", 1, "no allocation", alloc(64), free(32), **BLACKWELL)
    leaves = "setp.eq.u32 p, t, 31; @p exit;"
    refused("illegal-instruction", 2, "have exited", alloc(32), leaves, free(32), **BLACKWELL)


def test_a_pair_frees_together():
    start, paired, options = (
        alloc(32, group=2) + SYNC,
        free(32, group=2),
        {"blocks": 2, **BLACKWELL},
    )
    run(start, paired, **options)
    refused("illegal-instruction", 1, "one `.cta_group`", start, free(32), **options)
    first = f"mov.u32 s, %cluster_ctarank; setp.eq.u32 p, s, 0; @p {paired}"
    words = "the peer block's `tcgen05.dealloc`"
    refused("deadlock", 1, words, start, first, SYNC, f"@!p {paired}", **options)


@pytest.mark.parametrize(
    ("matrix", "instruction", "bit"), [(1 << 55, 0, 55), (1 << 47, 0, 47), (0, 1 << 23, 23)]
)
def test_reserved_bits_of_descriptors_are_zero(matrix, instruction, bit):
    mma = (
        f"mov.b64 d, {0x401000080040 | matrix}; mov.b32 s, {0x8020010 | instruction};"
        "setp.eq.u32 p, t, 0; @p tcgen05.mma.cta_group::1.kind::f16 [r], d, d, s, 0;"
    )
    refused("illegal-instruction", 1, f"reserved bits [{bit}]", alloc(32), mma, **BLACKWELL)


@pytest.mark.parametrize(
    ("grid", "cluster", "words"),
    [
        (3, 1, "block (2, 0, 0) never started: the GPU holds 2 at once"),
        (8, 2, "the 4 blocks from (4, 0, 0) to (7, 0, 0) never started: the GPU holds 4 at once"),
    ],
)
@pytest.mark.parametrize("pause", ["", "bar.sync 0; bar.sync 1;"])
def test_a_grid_barrier_says_which_blocks_never_started(grid, cluster, words, pause):
    lines = (
        "red.global.add.u32 [g], 1;",
        "mov.u32 s, %nctaid.x;"
        f"SPIN: ld.acquire.gpu.u32 r, [g]; {pause} setp.lt.u32 p, r, s; @p bra SPIN;",
    )
    assert run(*lines, grid=grid, cluster=cluster)[0] == grid
    found = refused(
        "deadlock", 1, "signal", *lines, grid=grid, cluster=cluster, resident_clusters=2
    )
    assert any(words in note for note in found.notes), found
