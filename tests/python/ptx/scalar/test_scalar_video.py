"""Every opcode of the video instructions, against the manual's pseudocode."""

import functools
import itertools
import operator
import random

import pytest
from form_tables import check, clamp, integer, integer_rows, join, run, spellings, split, wrap

ROWS = 39
SIGNS, RELATIONS = "u32 s32", "eq ne lt le gt ge"
# Each selector's offset and width.
PARTS = {"": (0, 32), ".h0": (0, 16), ".h1": (16, 16)} | {f".b{at}": (8 * at, 8) for at in range(4)}
OPERATIONS = {
    "add": operator.add,
    "sub": operator.sub,
    "min": min,
    "max": max,
    "absdiff": lambda a, b: abs(a - b),
    "avrg": lambda a, b: a + b + (a + b >= 0) >> 1,
    "shl": lambda a, b: integer(a << b, 34, True),
    "shr": operator.rshift,
}


def signs(words):
    """Of `d`, `a` and `b`."""
    return [False, *(it == "s32" for it in words if it in SIGNS.split())][-3:]


def primary(words, bits, a, b):
    name = words[0].strip("v24")
    if name == "set":
        return int(getattr(operator, words[3])(a, b))
    b = b % 32 if "wrap" in words else min(b, 32) if "clamp" in words else b
    result = OPERATIONS[name](a, b)
    return clamp(result, bits, signs(words)[0]) if "sat" in words else result


def part(word, selector, signed):
    offset, bits = PARTS[selector]
    return integer(word >> offset, bits, signed)


def scalar(words, selectors, a, b, c):
    (offset, bits), signed = PARTS[selectors[0]], signs(words)
    result = primary(words, bits, *map(part, (a, b), selectors[1:], signed[1:]))
    if words[-1] in OPERATIONS:
        result = OPERATIONS[words[-1]](result, integer(c, 32, signed[0]))
    return c & ~((1 << bits) - 1 << offset) | wrap(result, bits) << offset


def heads(name):
    if name.startswith("vset"):
        return name, SIGNS, SIGNS, RELATIONS
    if name in ("vshl", "vshr"):
        return name, SIGNS, SIGNS, "u32", "? sat", "clamp wrap"
    return name, SIGNS, SIGNS, SIGNS, "? sat"


@pytest.mark.parametrize(
    "name", ["vadd", "vsub", "vabsdiff", "vmin", "vmax", "vshl", "vshr", "vset"]
)
def test_scalar(name):
    rng, forms = random.Random(name), {}
    for opcode, words in spellings(*heads(name), "? add min max"):
        combines = words[-1] in OPERATIONS
        drawn = lambda: rng.choices(list(PARTS), k=2)
        merges = [] if combines else [(it, *drawn()) for it in rng.sample(list(PARTS)[1:], 3)]
        for d, a, b in [("", "", ""), ("", *drawn()), *merges]:
            text = f"{opcode} %r0{d}, %r1{a}, %r2{b}" + ", %r3" * bool(combines or d)
            forms[text] = functools.partial(scalar, words, (d, a, b))
    check(forms, integer_rows(32, 3, ROWS))


def multiply_add(words, minus, selectors, a, b, c):
    negates, signed = minus[0] != minus[1], signs(words)[1:]
    is_signed = any(signed) or negates or bool(minus[2])
    total = operator.mul(*map(part, (a, b), selectors, signed))
    total, c = (~total, c) if negates else (total, ~c if minus[2] else c)
    total += integer(c, 32, is_signed) + ("po" in words or negates or bool(minus[2]))
    total >>= 7 * ("shr7" in words) + 15 * ("shr15" in words)
    return wrap(clamp(total, 32, is_signed) if "sat" in words else total, 32)


def test_vmad():
    rng, forms = random.Random(0), {}
    negations = [it for it in itertools.product(("", "-"), repeat=3) if it[0] == it[1] or not it[2]]
    for opcode, words in spellings("vmad", SIGNS, SIGNS, SIGNS, "? po", "? sat", "? shr7 shr15"):
        for minus in negations[:1] if "po" in words else negations:
            for a, b in ("", ""), rng.choices(list(PARTS), k=2):
                text = f"{opcode} %r0, {minus[0]}%r1{a}, {minus[1]}%r2{b}, {minus[2]}%r3"
                forms[text] = functools.partial(multiply_add, words, minus, (a, b))
    check(forms, integer_rows(32, 3, ROWS))


def simd(words, mask, picks, a, b, c):
    lanes = int(words[0][-1])
    bits, signed = 32 // lanes, signs(words)[1:]
    pool, merged = split(b << 32 | a, bits, 2 * lanes), split(c, bits, lanes)
    for lane in mask:
        sides = (integer(pool[picks[at][-1 - lane]], bits, signed[at]) for at in (0, 1))
        merged[lane] = primary(words, bits, *sides)
    return wrap(c + sum(merged[it] for it in mask), 32) if "add" in words else join(merged, bits)


@pytest.mark.parametrize("lanes", [2, 4])
@pytest.mark.parametrize("name", ["vadd", "vsub", "vavrg", "vabsdiff", "vmin", "vmax", "vset"])
def test_simd(name, lanes):
    rng, forms, letter = random.Random(name), {}, ".h" if lanes == 2 else ".b"
    every = list(reversed(range(lanes)))
    masks = itertools.cycle(it for n in every for it in itertools.combinations(every, n + 1))
    for opcode, words in spellings(*heads(f"{name}{lanes}"), "? add"):
        if "sat" in words and "add" in words:
            continue
        defaults = (every, [it + lanes for it in every])
        forms[f"{opcode} %r0, %r1, %r2, %r3"] = functools.partial(simd, words, every, defaults)
        mask, picks = next(masks), [rng.choices(range(2 * lanes), k=lanes) for _ in "ab"]
        d, a, b = (letter + "".join(map(str, it)) for it in (mask, *picks))
        forms[f"{opcode} %r0{d}, %r1{a}, %r2{b}, %r3"] = functools.partial(simd, words, mask, picks)
    check(forms, integer_rows(32, 3, ROWS))


def test_selected_registers_are_carried_round_a_loop():
    loop = """mov.b32 %r5, %r1; mov.b32 %r6, 0; setp.ne.u32 %p5, 0, 0;
        AGAIN: vadd.u32.u32.u32 %r0, %r5.b1, 3; vadd.u32.u32.u32 %r5.b1, %r2.b0, %r2.b1, %r6;
        not.pred %p5, %p5; @%p5 bra AGAIN"""
    check({loop: lambda _, b: wrap(b + (b >> 8), 8) + 3}, integer_rows(32, 2, ROWS))


def test_a_left_shift_is_a_stand_in_only_where_its_top_bits_count():
    shift = lambda rest: run([f"vshl.u32.u32.u32.clamp{rest} %r0, %r1, %r1, %r1"], [(1,)])[1]
    assert not shift(".add")
    assert all("vshl" in shift(rest)[0] for rest in (".min", ".sat.add"))
