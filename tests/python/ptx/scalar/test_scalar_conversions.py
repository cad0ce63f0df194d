"""Every form of `cvt`."""

import functools
import itertools
import math
import random
from fractions import Fraction

import pytest
from exact_floats import (
    FORMATS,
    AnyNan,
    binade,
    is_nan,
    is_negative,
    power,
    product,
    reciprocal,
    rectified,
    saturated,
    whole,
)
from form_tables import (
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

ROWS = 48
MODES, INTEGRAL = "rn rz rm rp", "rni rzi rmi rpi"
INTEGERS = [f"{sign}{bits}" for sign in "us" for bits in (8, 16, 32, 64)]
FLOATS = ["f16", "bf16", "f32", "f64"]
NARROW = ["e4m3", "e5m2", "e2m3", "e3m2", "e2m1"]
SINGLE, SCALED = FORMATS["f32"], "scaled::n2::ue8m0"


def width(ty):
    """With its padding."""
    if ty in INTEGERS:
        return int(ty[1:])
    return {"e2m1": 4, "f16": 16, "bf16": 16, "tf32": 32, "f32": 32, "f64": 64}.get(ty, 8)


def mode_of(words):
    return next((it.removesuffix("i") for it in words if it[0] == "r" and it != "relu"), "rn")


def codes_near(source, targets, count):
    """The edges of `source`, and its codes at and beside the values and ties of the `targets`."""
    rng, format = random.Random(source), FORMATS[source]
    codes = format.edges() + [format.draw(rng) for _ in range(count // 4)]
    for target in itertools.islice(itertools.cycle(targets), count):
        if target in INTEGERS:
            size = rng.choice([0, 1, 2, 1 << width(target) - 1, 1 << width(target)])
            value = Fraction(2 * size + rng.randrange(-2, 2), rng.choice([2, -2])) or 0.0
        else:
            other = FORMATS[target]
            code = rng.choice([0, other.largest, other.draw(rng), other.draw(rng)]) % other.sign
            value = Fraction(other.decode(min(code, other.largest)))
            step = power(other.last_place(value or power(other.least_exponent)))
            value = (value + step / rng.choice([1, 2, 2])) * rng.choice([1, -1])
        codes.append(wrap(format.encode(value) + rng.choice([0, 0, 1, -1]), format.bits))
    return codes


def decode(ty, code, flushes=False):
    if ty in INTEGERS:
        return Fraction(integer(code, width(ty), ty[0] == "s")) or 0.0
    if ty == "s2f6":
        return Fraction(integer(code, 8, True), 64) or 0.0
    if ty == "ue8m0":
        return math.nan if code == 255 else power(code - 127)
    return FORMATS[ty].decode(code % (2 * FORMATS[ty].sign), flushes)


def encode(ty, value, words):
    mode, saturates = mode_of(words), "satfinite" in words
    value = rectified(value) if "relu" in words else saturated(value) if "sat" in words else value
    if ty == "s2f6":
        if isinstance(value, float):
            return 0 if value == 0 else 128 if value < 0 else 127
        return clamp(round(64 * value), 8, True)
    if ty == "ue8m0":
        if isinstance(value, float):
            return 0 if value == 0 else 255 - (saturates and not is_nan(value))
        exponent = binade(abs(value))
        exponent += mode == "rp" and abs(value) != power(exponent)
        return min(max(exponent + 127, 0), 255 - saturates)
    code = FORMATS[ty].encode(value, mode, saturates, "ftz" in words and ty == "f32")
    return code << 13 if ty == "tf32" else code


def basic(words, to, source):
    mode, is_integral = mode_of(words), bool({*words} & {*INTEGRAL.split()})
    # Measured: the conversion to f16 ignores `.ftz`.
    flushes = "ftz" in words and source == "f32" and to != "f16"

    def reference(code):
        value = decode(source, code, flushes)
        if to in INTEGERS:
            bits = width(to)
            if is_nan(value):
                return (source == "f64" or bits == 64) << bits - 1
            value = whole(value, mode) if abs(value) < math.inf else value
            clamps = source in FLOATS or "sat" in words
            return wrap(clamp(value, bits, to[0] == "s") if clamps else value, bits)
        if is_nan(value) and "sat" not in words:
            return AnyNan(FORMATS[to])
        if is_integral and isinstance(value, Fraction):
            value = Fraction(whole(value, mode)) or (-0.0 if is_negative(value) else 0.0)
        return encode(to, value, words)

    return reference


def basic_modifiers(to, source):
    if source in INTEGERS and to in INTEGERS:
        limits = [
            [clamp(it, width(ty), ty[0] == "s") for it in (-(2**70), 2**70)] for ty in (to, source)
        ]
        holds_all = limits[0][0] <= limits[1][0] and limits[0][1] >= limits[1][1]
        return ["?" if holds_all else "? sat"]
    if to in INTEGERS or to == source:
        modes = INTEGRAL + " ?" * (to == source)
    elif source in INTEGERS or width(to) < width(source):
        modes = MODES
    else:
        modes = "?" + f" {MODES}" * ("bf16" in (to, source))
    return [
        modes,
        "? ftz" if "f32" in (to, source) else "?",
        "?" if "bf16" in (to, source) else "? sat",
    ]


@pytest.mark.parametrize("source", INTEGERS + FLOATS)
def test_between_integers_and_floats(source):
    forms = {
        instruction(opcode, width(to), width(source)): basic(words, to, source)
        for to in INTEGERS + FLOATS
        for opcode, words in spellings("cvt", *basic_modifiers(to, source), to, source)
    }
    if source in FLOATS:
        codes = codes_near(source, INTEGERS + FLOATS * 2, 2 * ROWS)
    else:
        bits = width(source)
        ties = [
            (1 << bits - 2) + (odd << at)
            for at in (bits - 10, bits - 13, bits - 26, 9)
            for odd in (1, 3)
            if 0 <= at < bits - 3
        ]
        codes = [row[0] for row in integer_rows(bits, 1, ROWS // 2)]
        codes += [
            wrap(tie * sign + nudge, bits)
            for tie in ties
            for sign, nudge in ((1, 0), (-1, 0), (1, 1))
        ]
    check(forms, [(code,) for code in dict.fromkeys(codes)])


def test_a_wider_register_is_cut_or_extended():
    forms = {
        "cvt.s8.s32 %d0, %d1": lambda a: wrap(integer(a, 8, True), 64),
        "cvt.u16.s8 %d0, %r1": lambda a: wrap(integer(a, 8, True), 16),
        "cvt.sat.s16.u32 %r0, %d1": lambda a: min(wrap(a, 32), 0x7FFF),
        "cvt.rn.f16.s8 %r0, %r1": lambda a: encode("f16", decode("s8", a), []),
    }
    check(forms, integer_rows(64, 1, ROWS))


def narrowing(to, source):
    """The modifiers of `cvt` to a pair."""
    if to == "ue8m0":
        return [] if source == "f16" else [("rz rp", "? satfinite")]
    if to == "s2f6":
        return [] if source == "f16" else [("rn.satfinite", "? relu", f"? {SCALED}")]
    if to in FLOATS:
        return [("rn rz", "? relu", "? satfinite")] if source == "f32" else []
    return [("rn.satfinite", "? relu")]


def pair(words, to, source):
    def reference(a, b, scales):
        codes = [b, a] if source == "f32" else split(a, width(source), 2)
        values = [decode(source, code) for code in codes]
        if SCALED in words:
            scales = [decode("ue8m0", it) for it in split(scales, 8, 2)]
            values = map(product, values, map(reciprocal, scales) if to == "s2f6" else scales)
        return join((encode(to, value, words) for value in values), width(to))

    return reference


def with_scales(pairs):
    rng = random.Random(0)
    scale = lambda: rng.choice([0, 1, 120, 127, 127, 128, 130, 254, 255, rng.randrange(256)])
    return [(a, b, join([scale(), scale()], 8)) for a, b in pairs]


@pytest.mark.parametrize("source", ["f32", "f16", "bf16"])
def test_narrowing_to_pairs(source):
    forms = {}
    for to in [*NARROW, "ue8m0", "s2f6", "f16", "bf16"]:
        types, operands = f"{to}x2.f32", ", %r2"
        if source != "f32":
            types, operands = f"{to}x2.{source}x2", ""
        for parts in narrowing(to, source):
            for opcode, words in spellings("cvt", *parts, types):
                text = instruction(opcode, 2 * width(to), 32) + operands
                forms[text + ", %h3" * (SCALED in words)] = pair(words, to, source)
    codes = codes_near(source, [*NARROW, "f16", "bf16"], 4 * ROWS)
    codes += [FORMATS[source].encode(Fraction(it, 128)) for it in (1, 3, -5, 253, 255, -255, -257)]
    pairs = zip(codes, reversed(codes), strict=True)
    check(forms, with_scales((a if source == "f32" else a | b << 16, b) for a, b in pairs))


@pytest.mark.parametrize("source", [*NARROW, "ue8m0", "s2f6"])
def test_widening_every_code(source):
    forms, kinds = {}, [("bf16", "? relu", "? satfinite", f"? {SCALED}")]
    if source == "ue8m0":
        kinds = [("bf16",)]
    for to, *parts in kinds + [("f16", "? relu")] * (source in NARROW):
        for opcode, words in spellings("cvt.rn", *parts, f"{to}x2.{source}x2"):
            text = instruction(opcode, 32, 2 * width(source)) + ", %h3" * (SCALED in words)
            forms[text] = pair(words, to, source)
    codes = range(2 * FORMATS[source].sign if source in NARROW else 256)
    pairs = [(join([it, codes[-1 - it]], width(source)), 0) for it in codes]
    check(forms, with_scales(pairs * (256 // len(pairs))))


def test_narrowing_one_f32():
    kinds = [("rn rz", "? relu", "? satfinite", "f16 bf16 tf32"), ("rna", "? satfinite", "tf32")]
    forms = {
        instruction(opcode, width(words[-2]), 32): (
            lambda a, words=words: encode(words[-2], SINGLE.decode(a), words)
        )
        for parts in kinds
        for opcode, words in spellings("cvt", *parts, "f32")
    }
    # What `.rna` makes of a NaN is in the chip's records.
    codes = codes_near("f32", ["f16", "bf16", "tf32"], 2 * ROWS)
    check(forms, [(code,) for code in codes if not is_nan(SINGLE.decode(code))])


def random_fractions(to, bits):
    """For each source in turn. How a pair shares its bits is as published for the B200."""
    upper, lower = bits >> 16, bits & 0xFFFF
    if to in FLOATS:
        size = 1 << 23 - FORMATS[to].fraction_bits
        return [Fraction(upper % size, size), Fraction(lower % size, size)]
    if to == "e2m1":
        upper, lower = upper & 0xFF00 | lower >> 8, (upper & 0xFF) << 8 | lower & 0xFF
    backwards = lambda half: int(f"{half:016b}"[::-1], 2)
    return [Fraction(it, 65536) for it in (backwards(upper), upper, backwards(lower), lower)]


def stochastic(words, to, *row):
    format, codes = FORMATS[to], []
    for code, fraction in zip(row, random_fractions(to, row[4]), strict=False):
        value = SINGLE.decode(code)
        if isinstance(value, Fraction):
            step = power(format.last_place(abs(value)))
            kept, dropped = divmod(abs(value) / step, 1)
            size = (kept + (dropped + fraction >= 1)) * step or 0.0
            value = -size if value < 0 else size
        codes.append(encode(to, value, [it for it in words if it != "rs"]))
    return join(reversed(codes), width(to))


@pytest.mark.parametrize("to", ["f16", "bf16", *NARROW])
def test_stochastic_rounding_carries_from_the_random_bits(to):
    parts, operands = ("satfinite", f"{to}x4"), "{%r1, %r2, %r3, %r4}, %r5"
    if to in FLOATS:
        parts, operands = ("? satfinite", f"{to}x2"), "%r1, %r2, %r5"
    result = "%h0" if to == "e2m1" else "%r0"
    forms = {
        f"{opcode} {result}, {operands}": functools.partial(stochastic, words, to)
        for opcode, words in spellings("cvt.rs", "? relu", *parts, "f32")
    }
    rng, codes = random.Random(to), codes_near("f32", [to], 2 * ROWS)
    # Beside a tie, the last random bit decides.
    halves = lambda: rng.choice([0, 0xFFFF, 0x8000, 0x7FFF, 0x1000, 0xFFF, rng.getrandbits(16)])
    check(forms, [(it, *rng.choices(codes, k=3), join([halves(), halves()], 16)) for it in codes])


def test_stochastic_rounding_has_no_bias():
    value = 1 + Fraction(5, 64) / 8
    rows = [(SINGLE.encode(value), it << 26 | it << 10) for it in range(64)]
    (results,), _ = run(["cvt.rs.satfinite.e4m3x4.f32 %r0, {%r1, %r1, %r1, %r1}, %r2"], rows)
    assert sum(decode("e4m3", it & 0xFF) for it in results) / 64 == value


def test_packing_integers():
    def reference(bits, signed, a, b, c):
        parts = (clamp(integer(it, 32, True), bits, signed) for it in (b, a))
        return wrap(join(parts, bits) | c << 2 * bits, 32)

    forms = {}
    for sign, bits in itertools.product("us", (2, 4, 8, 16)):
        rest = " %r0, %r1, %r2" if bits == 16 else ".b32 %r0, %r1, %r2, %r3"
        forms[f"cvt.pack.sat.{sign}{bits}.s32{rest}"] = functools.partial(
            reference, bits, sign == "s"
        )
    check(forms, integer_rows(32, 3, 2 * ROWS))
