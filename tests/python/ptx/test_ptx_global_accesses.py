"""Random loads and stores of global memory, against a model that goes thread by thread."""

import collections
import itertools
import random
import re

import numpy as np
import pytest

import tilesim

BLOCK, BYTES = 64, 1 << 17
# The checker takes no shortcut for a buffer that comes after so many others.
TRUSTED = 64
TYPES = {1: "u8 {}0", 2: "u16 {}0", 4: "u32 {}0", 8: "v2.u32 {{{0}0,{0}1}}"}
TYPES[16] = "v4.u32 {{{0}0,{0}1,{0}2,{0}3}}"

Step = collections.namedtuple("Step", "buffer size stores offsets has_barrier")


def step(draw, threads, number):
    size, ids = draw.choice(list(TYPES)), np.arange(threads)
    places = draw.choice(
        [
            ids,
            ids,
            ids[::-1],
            3 * ids,
            ids + ids // 5 * 9,
            ids ^ 33,
            ids // 2,
            ids // BLOCK,
            np.array(draw.sample(range(2000), threads)),
        ]
    )
    # Some start just before a page or a chunk of the journal, and most where no other step does.
    start = draw.choice([0, 496, (1 << 16) - 48, *[(1 << 16) + (1 << 15) - 4096 * number] * 3])
    is_active = draw.choice([ids >= 0, ids >= 0, ids % 3 != 0, ids < 41, ids == threads - 1])
    offsets = np.where(is_active, start + size * places, -1)
    return Step(draw.randrange(2), size, draw.random() < 0.5, offsets, draw.random() < 0.5)


def kernel(steps, threads, spares):
    lines = []
    for number, it in enumerate(steps):
        kind, registers = TYPES[it.size].format("v" if it.stores else "r").split(" ")
        access = (
            f"st.global.{kind} [at], {registers}"
            if it.stores
            else f"ld.global.{kind} {registers}, [at]"
        )
        lines += [
            f"ld.global.s64 at, [table+{8 * threads * number}]; setp.ge.s64 p, at, 0;",
            f"add.u64 at, at, buffer{it.buffer};",
            "mov.u32 r0, 0; mov.u32 r1, 0; mov.u32 r2, 0; mov.u32 r3, 0;",
            f"@p {access};",
            *(f"mad.lo.u32 sum, sum, 31, r{i};" for i in range(4)),
            "bar.sync 0;" * it.has_barrier,
        ]
    values = [f"mad.lo.u32 v{i}, id, 0x01010101, {0x04030201 + 0x04040404 * i};" for i in range(4)]
    names = [f"spare{i}" for i in range(spares)] + ["a", "b", "offsets", "sums"]
    return f""".version 8.7
        .target sm_90a
        .address_size 64
        .entry k({", ".join(f".param .u64 {name}" for name in names)}) {{
            .reg .b32 r<4>, v<4>, id, sum; .reg .b64 buffer<2>, table, out, at; .reg .pred p;
            ld.param.u64 buffer0, [a]; ld.param.u64 buffer1, [b];
            ld.param.u64 table, [offsets]; ld.param.u64 out, [sums];
            mov.u32 id, %ctaid.x; mov.u32 r0, %tid.x; mad.lo.u32 id, id, {BLOCK}, r0;
            mad.wide.u32 table, id, 8, table; mad.wide.u32 out, id, 4, out; mov.u32 sum, 0;
            {"".join(values)}
            {chr(10).join(lines)}
            st.global.u32 [out], sum;
        }}"""


def model(steps, threads, buffers):
    """Changes `buffers`, and returns each thread's sum. Returns `None` if there is a race."""
    sums, history, barriers = [0] * threads, collections.defaultdict(list), 0
    for it in steps:
        for thread, offset in enumerate(it.offsets.tolist()):
            loaded, place = np.zeros(16, np.uint8), slice(offset, offset + it.size)
            for byte in range(offset, offset + it.size) if offset >= 0 else ():
                for other, stores, then in history[it.buffer, byte]:
                    is_ordered = other // BLOCK == thread // BLOCK and then < barriers
                    if (stores or it.stores) and other != thread and not is_ordered:
                        return None
                history[it.buffer, byte].append((thread, it.stores, barriers))
            if offset >= 0 and it.stores:
                buffers[it.buffer][place] = thread + 1 + np.arange(it.size)
            elif offset >= 0:
                loaded[: it.size] = buffers[it.buffer][place]
            for word in loaded.view(np.uint32).tolist():
                sums[thread] = (31 * sums[thread] + word) % 2**32
        barriers += it.has_barrier
    return sums


def outcome(steps, threads, buffers, spares):
    buffers, sums = [it.copy() for it in buffers], np.zeros(threads, np.uint32)
    args = [np.zeros(1) for _ in range(spares)]
    args += [*buffers, np.stack([it.offsets for it in steps]), sums]
    shape = {"grid": threads // BLOCK, "block": BLOCK}
    text = kernel(steps, threads, spares)
    run = tilesim.run_ptx(text, "h100", entry="k", args=args, checks="warn", **shape)
    findings = [(it.kind, it.line, it.index, re.sub("`.*`", "", it.message)) for it in run.findings]
    proved = run.launches[0].verdict.deterministic
    return findings, proved, sums.tolist(), [it.tobytes() for it in buffers]


@pytest.mark.filterwarnings("ignore::tilesim.KernelWarning")
def test_bytes_and_races_are_the_models_with_and_without_shortcuts():
    races = collections.Counter()
    for case, threads in zip(range(300), itertools.cycle([BLOCK, 3 * BLOCK])):
        draw = random.Random(case)
        steps = [step(draw, threads, number) for number in range(draw.randrange(1, 6))]
        # No store has one of these values, so none is silent.
        buffers = list(np.random.default_rng(case).integers(220, 256, (2, BYTES), np.uint8))
        found = outcome(steps, threads, buffers, 0)
        assert found == outcome(steps, threads, buffers, TRUSTED), case
        sums = model(steps, threads, buffers)
        races[sums is None] += 1
        if sums is None:
            assert {it[0] for it in found[0]} == {"race"} and not found[1], case
        else:
            assert found == ([], True, sums, [it.tobytes() for it in buffers]), case
    assert min(races[True], races[False]) > 50
