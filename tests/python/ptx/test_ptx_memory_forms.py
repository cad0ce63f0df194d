"""Vector registers, and the rarer forms of memory and synchronising instructions."""

import numpy as np
import pytest

import tilesim

pytestmark = pytest.mark.filterwarnings("error::tilesim.KernelWarning")
LANES = np.arange(32)
INIT = "@first mbarrier.init.shared.b64 [bar], {}; bar.sync 0;"


def launch(body, block=32):
    """Each thread's `r0` afterwards, and the verdict. `d0` points to 64 words that count from 0."""
    text = f"""
        .version 9.4
        .target sm_100a
        .address_size 64
        .entry k(.param .u64 cells, .param .u64 out) {{
            .reg .b32 r<4>, t; .reg .b64 d<4>; .reg .b128 q<3>; .reg .pred p, first, odd, late;
            .shared .align 16 .b32 row[64]; .shared .b64 bar;
            ld.param.u64 d0, [cells]; mov.u32 t, %tid.x; mov.b32 r0, 0; and.b32 r1, t, 1;
            setp.eq.u32 first, t, 0; setp.eq.u32 odd, r1, 1; setp.ge.u32 late, t, 32;
            {body};
            end: ld.param.u64 d0, [out]; mad.wide.u32 d0, t, 4, d0; st.global.u32 [d0], r0;
        }}"""
    cells, out = np.arange(64, dtype=np.int32), np.zeros(block, np.int32)
    run = tilesim.run_ptx(text, "b200", entry="k", grid=1, block=block, args=[cells, out])
    return out, run.launches[0].verdict


def mistake(body, block=32):
    with pytest.raises(tilesim.KernelError) as raised:
        launch(body, block)
    return raised.value.kind


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (".reg .v4 .b32 v; ld.global.v4.b32 v, [d0+16]; mad.lo.u32 r0, v.y, v.a, v.r", 5 * 7 + 4),
        (".reg .v2 .b32 v, w; mov.v2.b32 v, {3, 9}; mov.v2.b32 w, v; sub.u32 r0, w.y, w.x", 6),
        (
            ".reg .v2 .b32 v; mov.v2.b32 v, {3, 9}; mov.v2.b32 v, {v.y, v.x}; sub.u32 r0, v.x, v.y",
            6,
        ),
        (".reg .v4 .u32 v; mov.v4.u32 v, %ntid; add.u32 r0, v.x, v.z; add.u32 r0, r0, v.w", 2),
        ("st.shared.u32 [row+12], 8; mov.b32 r1, 1; ld.shared.u32 r0, row[r1+2]", 8),
        ("ld.global.v8.b32 {_, _, r1, _, _, _, _, r2}, [d0+32]; mul.lo.u32 r0, r1, r2", 150),
        (
            """ld.relaxed.gpu.global.b128 q0, [d0+16]; atom.global.exch.b128 q1, [d0], q0;
            mov.b128 {d1, d2}, q1; mov.b64 {r1, r2}, d2; ld.global.u32 r0, [d0+12];
            mul.lo.u32 r0, r0, r2""",
            7 * 3,
        ),
        # The first comparison fails in the upper half alone.
        (
            """ld.global.v2.b64 {d1, d2}, [d0]; mov.b128 q0, {d1, d1}; mov.b128 q1, {d2, d1};
            atom.global.cas.b128 q2, [d0], q0, q1; ld.global.u32 r1, [d0];
            atom.global.cas.b128 q2, [d0], q2, q1; ld.global.u32 r0, [d0]; sub.u32 r0, r0, r1""",
            2,
        ),
        ("atom.global.add.noftz.f32 r1, [d0+12], 0f00000002; ld.global.u32 r0, [d0+12]", 5),
        (
            """st.shared.v2.u32 [row+8], {5, 6}; st.shared.u32 [row+16], 7;
            mov.u32 r3, row; st.bulk.weak.shared::cta [r3], 16, 0;
            ld.shared.u32 r0, [row+12]; ld.shared.u32 r1, [row+16]; add.u32 r0, r0, r1""",
            7,
        ),
        ("discard.global.L2 [d0], 128; ld.global.u32 r0, [d0+128]", 32),
        (
            f"""{INIT.format(9)} mbarrier.arrive.noComplete.shared.b64 d1, [bar], 2;
            mbarrier.arrive_drop.noComplete.shared.b64 d1, [bar], 3;
            mbarrier.pending_count.b64 r0, d1""",
            7,
        ),
        ("mov.u32 r0, %aggr_smem_size; mov.u32 r1, %total_smem_size; sub.u32 r0, r0, r1", 1024),
        ("mov.u32 r0, %envreg1; mov.u32 r1, %envreg2; or.b32 r0, r0, r1", 0),
    ],
)
def test_values(body, expected):
    assert launch(body, block=1)[0] == expected


@pytest.mark.parametrize(
    ("form", "expected"),
    [
        ("shfl.sync.bfly.b32 {}, {}, 1, 31, -1", np.where(LANES % 2, LANES - 1, 101 + LANES)),
        ("redux.sync.add.u32 {}, {}, -1", LANES.sum() + 1600),
        ("match.any.sync.b32 {}, {}, -1", np.int32(1) << LANES.astype(np.int32)),
        ("setp.gt.u32 p, {1}, 99; vote.sync.ballot.b32 {0}, !p, -1", 0x55555555),
        ("setp.gt.u32 p, {1}, 29; barrier.red.popc.u32 {0}, 1, p", 17),
    ],
)
def test_lanes_meet_from_different_branches(form, expected):
    body = f"""@odd bra other; {form.format("r0", "t")}; bra end;
        other: add.u32 r2, t, 100; {form.format("r3", "r2")}; mov.b32 r0, r3"""
    np.testing.assert_array_equal(launch(body)[0], expected)


def test_different_collectives_do_not_meet():
    body = """@odd bra other; shfl.sync.bfly.b32 r0, t, 1, 31, -1; bra end;
        other: vote.sync.ballot.b32 r0, odd, -1"""
    assert mistake(body) == "illegal-instruction"


def test_unwritten_data_crosses_branches():
    body = """@odd bra other; shfl.sync.bfly.b32 r0, t, 1, 31, -1; add.u32 r0, r0, 1; bra end;
        other: ld.shared.u32 r2, [row]; shfl.sync.bfly.b32 r3, r2, 1, 31, -1"""
    assert mistake(body) == "uninitialized"


def test_zeros_race_like_any_store():
    body = """mov.u32 r3, row; @first st.bulk.shared::cta [r3], 256, 0; {}
        ld.shared.u32 r0, [row+200]; add.u32 r0, r0, 1"""
    assert (launch(body.format("bar.sync 0;"), 64)[0] == 1).all()
    assert mistake(body.format(""), 64) == "race"
    assert mistake("mov.u32 r3, row; st.bulk.shared::cta [r3], 264, 0") == "out-of-bounds"


def test_discarded_bytes_are_unwritten():
    body = "discard.global.L2 [d0], 128; ld.global.u32 r0, [d0+124]; add.u32 r0, r0, 1"
    assert mistake(body, 1) == "uninitialized"


@pytest.mark.parametrize("form", ["st.async.{}.u32", "red.async.{}.add.u32"])
def test_an_asynchronous_release(form):
    body = """@!first bra others; {} st.global.u32 [d0+4], 7; {} bra end;
        others: @!late bra end; spin: ld.acquire.gpu.global.u32 r1, [d0];
        setp.eq.u32 p, r1, 0; @p bra spin; ld.global.u32 r0, [d0+4]"""
    release = form.format("release.gpu.global") + " [d0], 1;"
    out, verdict = launch(body.format("", release), 33)
    assert out[32] == 7 and "may land after" in str(verdict)
    assert mistake(body.format(release, ""), 33) == "race"


def test_later_phases_do_not_wait_for_those_who_dropped_out():
    def phase(parity):
        return f"""mbarrier.arrive.shared.b64 _, [bar];
            wait{parity}: mbarrier.try_wait.parity.shared.b64 p, [bar], {parity};
            @!p bra wait{parity};"""

    body = f"""{INIT.format(33)} @late st.shared.u32 [row], 4;
        @late mbarrier.{{}}.shared.b64 _, [bar];
        @late bra end; {phase(0)} {phase(1)} ld.shared.u32 r0, [row]"""
    assert launch(body.format("arrive_drop"), 33)[0].tolist() == [4] * 32 + [0]
    assert mistake(body.format("arrive"), 33) == "deadlock"
    assert mistake(body.format("arrive_drop.relaxed.cta"), 33) == "missing-fence"


def test_a_counted_barrier_goes_on_when_the_rest_have_exited():
    out, verdict = launch("@late ret; barrier.sync 1, 64; mov.b32 r0, 1", 64)
    assert out.tolist() == [1] * 32 + [0] * 32
    assert "have exited" in str(verdict)
    assert mistake("@late ret; barrier.sync 1, 96", 64) == "deadlock"


@pytest.mark.parametrize("name", ["envreg7", "pm3", "reserved_smem_offset_cap"])
def test_what_the_driver_chooses_is_a_stand_in(name):
    assert name in str(launch(f"mov.u32 r0, %{name}")[1])
