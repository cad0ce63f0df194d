"""Every form of integer arithmetic and logic, against the manual's pseudocode."""

import functools
import operator

import pytest
from form_tables import (
    P,
    check,
    clamp,
    instruction,
    integer,
    integer_rows,
    join,
    run,
    spellings,
    split,
    wrap,
)

ROWS = 135
SIMPLE = {"add": operator.add, "sub": operator.sub, "min": min, "max": max}
SIMPLE |= {"neg": lambda a, _: -a, "abs": lambda a, _: abs(a)}


def elementwise(words, a, b, _):
    ty, _, lanes = words[-1].partition("x")
    bits, signed = int(ty[1:]), ty[0] == "s"
    sides = (
        [integer(it, bits, signed) for it in split(side, bits, int(lanes or 1))] for side in (a, b)
    )
    results = map(SIMPLE[words[0]], *sides)
    results = (clamp(it, bits, signed) if "sat" in words else it for it in results)
    return join((max(it, 0) if "relu" in words else it for it in results), bits)


def arithmetic(words, a, b, c):
    name, bits, signed = words[0], int(words[-1][1:]), words[-1][0] == "s"
    result_bits = bits * (1 + ("wide" in words))
    a, b = (integer(it, 24 if "24" in name else bits, signed) for it in (a, b))
    c = integer(c, result_bits, signed)
    if name in ("div", "rem"):
        # Measured: a division by zero gives all ones.
        quotient = abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1) if b else -1
        result = quotient if name == "div" or not b else a - quotient * b
    elif name == "sad":
        result = abs(a - b) + c
    else:
        result = a * b >> (16 if "24" in name else bits) * ("hi" in words)
        result += c * name.startswith("mad")
    return wrap(clamp(result, 32, True) if "sat" in words else result, result_bits)


def table(reference, bits, kinds):
    """Each kind has a number of sources, and the parts of its opcodes."""
    forms = {}
    for arity, *parts in kinds:
        for opcode, words in spellings(*parts):
            result = bits * (1 + ("wide" in words))
            widths = [result, bits, bits, result][: 1 + arity]
            forms[instruction(opcode, *widths)] = functools.partial(reference, words)
    return forms


@pytest.mark.parametrize("bits", [16, 32, 64])
def test_arithmetic(bits):
    types, halves = f"u{bits} s{bits}", "lo hi" + " wide" * (bits < 64)
    forms = table(elementwise, bits, [(2, "add sub min max", types), (1, "neg abs", f"s{bits}")])
    kinds = [(2, "mul", halves, types), (3, "mad", halves, types)]
    kinds += [(2, "div rem", types), (3, "sad", types)]
    if bits == 32:
        kinds += [(2, "mul24", "lo hi", types), (3, "mad24", "lo hi", types)]
        kinds += [(3, "mad mad24", "hi.sat.s32")]
    check(forms | table(arithmetic, bits, kinds), integer_rows(bits, 3, ROWS))


def test_packed_and_saturating_arithmetic():
    kinds = [
        (2, "add", "? sat", "u32 s32 u16x2 s16x2 u8x4 s8x4"),
        (2, "sub", "? sat", "s32 u8x4 s8x4"),
        (2, "min max", "u16x2 u8x4"),
        (2, "min max", "? relu", "s32 s16x2 s8x4"),
        (1, "neg.s8x4"),
    ]
    check(table(elementwise, 32, kinds), integer_rows(32, 3, ROWS), "rtx5090")


def dot(words, a, b, c):
    count, first = int(words[0][2]), 2 * ("hi" in words)
    left = (integer(it, 32 // count, words[-2] == "s32") for it in split(a, 32 // count, count))
    right = (integer(it, 8, words[-1] == "s32") for it in split(b, 8, 4)[first:])
    return wrap(c + sum(map(operator.mul, left, right)), 32)


def test_dot_products():
    kinds = [(3, "dp4a dp2a.lo dp2a.hi", "u32 s32", "u32 s32")]
    check(table(dot, 32, kinds), integer_rows(32, 3, ROWS))


def carryless(words, a, b, c):
    """With each bit as a byte of its own, an ordinary product has no carries between them."""
    a, b = (join(split(it, 1, 64), 8) for it in (a, b))
    return join(split(a * b, 8, 128), 1) >> 64 * ("hi" in words) & (1 << 64) - 1 ^ c


def test_carryless_products():
    check(table(carryless, 64, [(3, "clmad", "lo hi", "u64")]), integer_rows(64, 3, ROWS))


def with_carry(words, a, b, c, flag):
    """After `sub.cc` the flag is the opposite of a borrow."""
    name, bits, signed = words[0], int(words[-1][1:]), words[-1][0] == "s"
    flag = flag & 1 if name.endswith("c") else int(name == "sub")
    if name.startswith("mad"):
        a, b = (
            wrap(
                integer(a, bits, signed) * integer(b, bits, signed) >> bits * ("hi" in words), bits
            ),
            c,
        )
    b = wrap(~b, bits) if name.startswith("sub") else b
    if "sat" in words and name != "madc":
        return wrap(clamp(integer(a, 32, True) + integer(b, 32, True) + flag, 32, True), 32)
    return a + b + flag


@pytest.mark.parametrize("bits", [16, 32, 64])
def test_carries(bits):
    types, forms = f"u{bits} s{bits}", {}
    kinds = [("addc subc madc.lo madc.hi", types)]
    if bits > 16:
        kinds += [("add addc sub subc mad.lo mad.hi madc.lo madc.hi", "cc", types)]
        kinds += [("addc subc madc.hi", "sat.s32")] * (bits == 32)
    set_flag = "and.b32 %r5, %r4, 1; add.cc.u32 %r5, %r5, -1;"
    for opcode, words in (it for parts in kinds for it in spellings(*parts)):
        text = set_flag + instruction(opcode, *[bits] * (3 + opcode.startswith("mad")))
        exact = functools.partial(with_carry, words)
        forms[text] = lambda *row, exact=exact: wrap(exact(*row), bits)
        if "cc" in words:
            flag = text.replace("0,", "6,", 1) + "; addc.u32 %r0, 0, 0"
            forms[flag] = lambda *row, exact=exact: exact(*row) >> bits
    check(forms, integer_rows(bits, 4, ROWS))


def test_the_carry_flag_outlasts_branches_and_guards():
    add = "add.cc.u32 %r5, %r1, %r2;"
    either = lambda a, b, c: (a + b if c & 1 else a + a) >> 32
    forms = {
        f"{add} @%p3 bra A; add.cc.u32 %r5, %r1, %r1; A: addc.u32 %r0, 0, 0": either,
        f"{add} @%p1 bra B; B: @!%p3 add.cc.u32 %r5, %r1, %r1; addc.u32 %r0, 0, 0": either,
        # Doubles 2^32 a + b, a word in each round.
        "mov.b32 %r5, %r2; add.cc.u32 %r6, 0, 0; setp.ne.u32 %p5, 0, 0;"
        "C: addc.cc.u32 %r0, %r5, %r5; mov.b32 %r5, %r1; not.pred %p5, %p5; @%p5 bra C": (
            lambda a, b, _: wrap(2 * a + (b >> 31), 32)
        ),
    }
    check(forms, integer_rows(32, 3, ROWS))


def test_a_saturating_sum_with_carry_is_a_stand_in():
    _, (stand_in,) = run(["add.cc.u32 %r2, %r1, %r1; addc.sat.s32 %r0, %r1, %r1"], [(1,)])
    assert "addc.sat" in stand_in


def bit(value, at):
    return value >> at & 1


def extract(bits, signed, a, position, length):
    sign = signed and length and bit(a, min(position + length - 1, bits - 1))
    inside = lambda at: at < length and position + at < bits
    return join((bit(a, position + at) if inside(at) else sign for at in range(bits)), 1)


def insert(bits, a, b, position, length):
    inside = lambda at: position <= at < position + length
    return join((bit(a, at - position) if inside(at) else bit(b, at) for at in range(bits)), 1)


def leading(bits, signed, from_top, a):
    position = integer(a, bits, signed)
    position = (~position if position < 0 else position).bit_length() - 1
    return wrap(bits - 1 - position if from_top and position >= 0 else position, 32)


@pytest.mark.parametrize("bits", [16, 32, 64])
def test_logic_shifts_and_fields(bits):
    forms = {}

    def add(opcode, widths, reference):
        forms[instruction(opcode, *widths)] = lambda *row: wrap(reference(*row), widths[0])

    for name, rule in {"and": operator.and_, "or": operator.or_, "xor": operator.xor}.items():
        add(f"{name}.b{bits}", [bits] * 3, lambda a, b, *_, rule=rule: rule(a, b))
        forms[f"{name}.pred %p0, %p1, !%p2"] = lambda a, b, *_, rule=rule: P * (rule(a, ~b) & 1)
    forms["not.pred %p0, %p1"] = lambda a, *_: P * (~a & 1)
    add(f"not.b{bits}", [bits] * 2, lambda a, *_: ~a)
    add(f"cnot.b{bits}", [bits] * 2, lambda a, *_: a == 0)
    shift = lambda b: min(wrap(b, 32), bits)
    add(f"shl.b{bits}", [bits, bits, 32], lambda a, b, *_: a << shift(b))
    for kind in "bus":
        right = lambda a, b, *_, kind=kind: integer(a, bits, kind == "s") >> shift(b)
        add(f"shr.{kind}{bits}", [bits, bits, 32], right)
    if bits > 16:
        # Measured: only the 32-bit forms cut a position and a length to a byte.
        cut = lambda *counts: (wrap(it, 8 if bits == 32 else 32) for it in counts)
        add(f"popc.b{bits}", [32, bits], lambda a, *_: a.bit_count())
        add(f"clz.b{bits}", [32, bits], lambda a, *_: bits - a.bit_length())
        add(f"brev.b{bits}", [bits] * 2, lambda a, *_: join(reversed(split(a, 1, bits)), 1))
        add(f"bfi.b{bits}", [bits] * 3 + [32, 32], lambda a, b, *at: insert(bits, a, b, *cut(*at)))
        for kind in "us":
            field = lambda a, b, c, _, signed=kind == "s": extract(bits, signed, a, *cut(b, c))
            add(f"bfe.{kind}{bits}", [bits, bits, 32, 32], field)
            for opcode, words in spellings("bfind", "? shiftamt", f"{kind}{bits}"):
                find = functools.partial(leading, bits, kind == "s", "shiftamt" in words)
                add(opcode, [32, bits], lambda a, *_, find=find: find(a))
    check(forms, integer_rows(bits, 4, ROWS))


# The sources of the result's bytes from the highest down, for each value of the selector.
PERMUTATIONS = {
    "f4e": "3210 4321 5432 6543",
    "b4e": "5670 6701 7012 0123",
    "rc8": "0000 1111 2222 3333",
    "ecl": "3210 3211 3222 3333",
    "ecr": "0000 1110 2210 3210",
    "rc16": "1010 3232 1010 3232",
}


def word_logic(words, a, b, c):
    limit = lambda count: count % 32 if "wrap" in words else min(count, 32)
    both = b << 32 | a
    if words[0] == "shf":
        return wrap(both << limit(c) >> 32 if "l" in words else both >> limit(c), 32)
    if words[0] == "bmsk":
        return wrap((1 << limit(b)) - 1 << limit(a), 32)
    if words[0] == "szext":
        return wrap(integer(a, limit(b), "s32" in words), 32) if limit(b) else 0
    if words[-1] in PERMUTATIONS:
        c = int(PERMUTATIONS[words[-1]].split()[c % 4], 16)
    picked = ((integer(both >> 8 * (it & 7), 8, True), it & 8) for it in split(c, 4, 4))
    return join((byte >> 7 if spreads else byte for byte, spreads in picked), 8)


def test_funnels_masks_and_permutations():
    kinds = [
        (3, "shf", "l r", "wrap clamp", "b32"),
        (2, "bmsk", "wrap clamp", "b32"),
        (2, "szext", "wrap clamp", "u32 s32"),
        (3, "prmt.b32", " ".join(["?", *PERMUTATIONS])),
    ]
    check(table(word_logic, 32, kinds), integer_rows(32, 3, 2 * ROWS))


def test_lop3_and_its_predicate():
    def lookup(table, a, b, c):
        rows = (4 * bit(a, at) + 2 * bit(b, at) + bit(c, at) for at in range(32))
        return join((bit(table, row) for row in rows), 1)

    forms = {}
    for table in 0, 0x80, 0x1A, 0xFE:
        word, sources = functools.partial(lookup, table), f"%r1, %r2, %r3, {table}"
        forms[f"lop3.b32 %r0, {sources}"] = lambda *row, word=word: word(*row[:3])
        forms[f"lop3.and.b32 %r0|%p0, {sources}, %p4"] = lambda *row, word=word: (
            word(*row[:3]) + P * (word(*row[:3]) != 0 and row[3] & 1)
        )
        forms[f"lop3.or.b32 _|%p0, {sources}, !%p4"] = lambda *row, word=word: (
            P * (word(*row[:3]) != 0 or not row[3] & 1)
        )
    check(forms, integer_rows(32, 4, 39))
