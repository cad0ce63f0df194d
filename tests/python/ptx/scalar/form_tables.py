"""Runs many forms of instructions on rows of operands, and holds each to its reference.

A form reads column N as `%bN`, `%hN`, `%rN` or `%dN`, which have 8 to 64 bits, or its low bit as
`%pN`. It writes register 0 of one of those widths, and `%p0` and `%q0`, which count as bits 32
and 40 of the result.
"""

import itertools
import random
import re

import numpy as np

import tilesim

ARCHITECTURES = {"h100": "sm_90a", "b200": "sm_100a", "rtx5090": "sm_120a"}
LETTERS = {8: "b", 16: "h", 32: "r", 64: "d"}
STORES = {f"%{letter}0": f"st.b{bits} [to+AT], %{letter}0;" for bits, letter in LETTERS.items()}
STORES["%p0"] = "selp.b16 flag, 1, 0, %p0; st.b8 [to+AT+4], flag;"
STORES["%q0"] = "selp.b16 flag, 1, 0, %q0; st.b8 [to+AT+5], flag;"
P, Q = 1 << 32, 1 << 40


def module(texts, columns, target):
    lines = []
    for n in range(1, columns + 1):
        lines += [f"ld.b{bits} %{it}{n}, [from+{8 * n - 8}];" for bits, it in LETTERS.items()]
        lines.append(f"and.b16 flag, %h{n}, 1; setp.ne.b16 %p{n}, flag, 0;")
    for at, text in enumerate(texts):
        stores = "".join(STORES[name] for name in set(re.findall("%.0", text)))
        lines.append(f"{text}; {stores.replace('AT', str(8 * at))}")
    body = "\n".join(lines)
    return f""".version 9.4
.target {ARCHITECTURES[target]}
.address_size 64
.visible .entry k(.param .u64 rows, .param .u64 results) {{
.reg .b8 %b<8>; .reg .b16 %h<8>, flag; .reg .b32 %r<8>, row; .reg .b64 %d<8>, from, to;
.reg .pred %p<8>, %q0;
mov.u32 row, %ctaid.x; mov.u32 %r0, %tid.x; mad.lo.u32 row, row, 32, %r0;
ld.param.u64 from, [rows]; mad.wide.u32 from, row, {8 * columns}, from;
ld.param.u64 to, [results]; mad.wide.u32 to, row, {8 * len(texts)}, to;
{body}
}}"""


def run(texts, rows, target="b200"):
    """A list of results for each form, and the stand-ins that the launch names."""
    table = np.array(rows, np.uint64)
    table = np.pad(table, [(0, -len(rows) % 32), (0, 0)])
    results = np.zeros((len(table), len(texts)), np.uint64)
    ptx, shape = module(texts, table.shape[1], target), {"grid": len(table) // 32, "block": 32}
    done = tilesim.run_ptx(ptx, target, entry="k", args=[table, results], **shape)
    return results[: len(rows)].T.tolist(), [str(it) for it in done.launches[0].verdict.stand_ins]


def check(forms, rows, target="b200"):
    """`forms` has a function of a row for each text."""
    assert forms and rows
    wrong = []
    for text, results in zip(forms, run(list(forms), rows, target)[0], strict=True):
        for row, result in zip(rows, results, strict=True):
            if (expected := forms[text](*row)) != result:
                operands = ", ".join(map(hex, row))
                wrong.append(f"{text} of {operands} gives {result:#x}, not {expected:#x}")
                break
    assert not wrong, "\n".join([f"{len(wrong)} forms are wrong", *wrong[:20]])


def spellings(*parts):
    """Each opcode with one word from each part, and its words. `?` stands for none."""
    for chosen in itertools.product(*(part.split() for part in parts)):
        opcode = ".".join(word for word in chosen if word != "?")
        yield opcode, opcode.split(".")


def instruction(opcode, *widths):
    """With register N of each width, from the destination on. Width 1 is a predicate's."""
    operands = (f"%{LETTERS.get(bits, 'p')}{n}" for n, bits in enumerate(widths))
    return f"{opcode} {', '.join(operands)}"


def wrap(value, bits):
    return value % (1 << bits)


def integer(value, bits, signed):
    value = wrap(value, bits)
    return value - (1 << bits) if signed and value >> bits - 1 else value


def clamp(value, bits, signed):
    least = -(1 << bits - 1) if signed else 0
    return min(max(value, least), least + (1 << bits) - 1)


def split(value, bits, count):
    return [wrap(value >> bits * at, bits) for at in range(count)]


def join(parts, bits):
    """The first part is the lowest."""
    parts = list(parts)
    if len(parts) == 1 and not isinstance(parts[0], int):
        return parts[0]
    return sum(wrap(part, bits) << bits * at for at, part in enumerate(parts))


def integer_rows(bits, columns, count):
    """All pairs of a few edges, and `count` rows of random numbers and of edges in parts."""
    rng, top = random.Random(bits), 1 << bits - 1
    edges = [0, 1, top - 1, top, 2 * top - 1]

    def draw():
        size = rng.choice([it for it in LETTERS if it <= bits])
        half = 1 << size - 1
        parts = (rng.choice([0, 1, half - 1, half, -1]) for _ in range(bits // size))
        near_power = (1 << rng.randrange(bits)) + rng.randrange(-1, 2)
        choices = [join(parts, size), rng.getrandbits(bits), rng.randrange(-3, 70), near_power]
        return wrap(rng.choice(choices), bits)

    starts = [*itertools.product(edges, edges), *[()] * count]
    return [(*start, *(draw() for _ in range(columns)))[:columns] for start in starts]
