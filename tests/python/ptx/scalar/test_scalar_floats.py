"""Every form of floating-point arithmetic and comparison that has an exact result."""

import functools
import math
import operator
from fractions import Fraction

import pytest
from exact_floats import (
    FORMATS,
    AnyNan,
    float_rows,
    is_nan,
    is_negative,
    product,
    reciprocal,
    rectified,
    root,
    saturated,
    total,
)
from form_tables import P, Q, check, instruction, integer, integer_rows, join, spellings, split

ROWS = 96
MODES = "rn rz rm rp"
OOB_NAN = 0x7FF7
EXACT = {
    "add": lambda mode, a, b: total(a, b, mode),
    "sub": lambda mode, a, b: total(a, -b, mode),
    "mul": lambda _, a, b: product(a, b),
    "fma": lambda mode, a, b, c: total(product(a, b), c, mode),
    "div": lambda _, a, b: product(a, reciprocal(b)),
    "rcp": lambda _, a: reciprocal(a),
    "sqrt": lambda _, a: root(a),
    "neg": lambda _, a: -a,
    "abs": lambda _, a: abs(a),
}
EXACT["mad"] = EXACT["fma"]
# What stands before the type.
ARITHMETIC = {
    "f64": [
        ("add sub mul", f"? {MODES}"),
        ("fma mad div sqrt", MODES),
        ("rcp", MODES, "? ftz"),
        ("neg abs",),
    ],
    "f32": [
        ("add sub mul", f"? {MODES}", "? ftz", "? sat"),
        ("fma mad", MODES, "? ftz", "? sat"),
        ("div rcp sqrt", MODES, "? ftz"),
        ("neg abs", "? ftz"),
    ],
    "f32x2": [("add sub mul", f"? {MODES}", "? ftz"), ("fma", MODES, "? ftz")],
    "f16": [
        ("add sub mul", "? rn", "? ftz", "? sat"),
        ("fma.rn", "? ftz oob", "? sat relu"),
        ("neg abs", "? ftz"),
    ],
    "bf16": [("add sub mul", "? rn"), ("fma", MODES, "? oob", "? relu"), ("neg abs",)],
}
ARITHMETIC |= {"f16x2": ARITHMETIC["f16"], "bf16x2": ARITHMETIC["bf16"]}


def layout(ty):
    return FORMATS[ty.removesuffix("x2")], 1 + ty.endswith("x2")


def rows_of(ty, count=ROWS):
    format, lanes = layout(ty)
    rows = float_rows(format, 3, count)
    if format.bits == 16:
        one = format.encode(Fraction(1))
        for nan in OOB_NAN, OOB_NAN | 0x8000, OOB_NAN - 1:
            rows += [(nan, one, one), (one, nan, one), (one, one, nan)]
    pairs = zip(rows, reversed(rows), strict=True)
    return [
        tuple(join(it[:lanes], format.bits) for it in zip(*pair, strict=True)) for pair in pairs
    ]


def packed(ty, arity, element):
    format, lanes = layout(ty)
    if lanes == 1:
        return lambda *row: element(*row[:arity])
    halves = lambda row: (split(it, format.bits, 2) for it in row[:arity])
    return lambda *row: join(map(element, *halves(row)), format.bits)


@functools.cache
def rounded(name, mode, flushes, formats, codes):
    """The last format is also the result's."""
    values = (it.decode(code, flushes) for it, code in zip(formats, codes, strict=True))
    return formats[-1].encode(EXACT[name](mode, *values), mode, flushes=flushes)


def arithmetic(words, formats):
    result = formats[-1]
    mode = next((it for it in words if it in MODES.split()), "rn")
    # `ptxas` makes the same code for f64 with and without it.
    flushes = "ftz" in words and result.bits < 64

    def element(*codes):
        if "oob" in words and OOB_NAN in (codes[0] & 0x7FFF, codes[1] & 0x7FFF):
            return 0
        code = rounded(words[0], mode, flushes, formats, codes)
        if "sat" in words or "relu" in words:
            return result.encode((saturated if "sat" in words else rectified)(result.decode(code)))
        return AnyNan(result) if result.bits == 64 and code == result.sign - 1 else code

    return element


@pytest.mark.parametrize("ty", ARITHMETIC)
def test_arithmetic_rounds_the_exact_result_once(ty):
    (format, lanes), forms = layout(ty), {}
    for parts in ARITHMETIC[ty]:
        for opcode, words in spellings(*parts, ty):
            arity = EXACT[words[0]].__code__.co_argcount - 1
            text = instruction(opcode, *[format.bits * lanes] * (1 + arity))
            forms[text] = packed(ty, arity, arithmetic(words, (format,) * arity))
    check(forms, rows_of(ty, 600 if ty == "f64" else ROWS))


@pytest.mark.parametrize("ty", ["f16", "bf16"])
def test_mixed_precision_rounds_to_f32(ty):
    narrow, single, forms = FORMATS[ty], FORMATS["f32"], {}
    for opcode, words in spellings("add sub", f"? {MODES}", "? sat", f"f32.{ty}"):
        element = arithmetic(words, (narrow, single))
        forms[f"{opcode} %r0, %h1, %r3"] = lambda a, _, c, element=element: element(a, c)
    for opcode, words in spellings("fma", MODES, "? sat", f"f32.{ty}"):
        forms[f"{opcode} %r0, %h1, %h2, %r3"] = arithmetic(words, (narrow, narrow, single))
    rows = zip(float_rows(narrow, 2, ROWS), float_rows(single, 2, ROWS), strict=False)
    check(forms, [(a, b, c) for (a, b), (_, c) in rows][::2])


def extreme(words, format):
    def element(*codes):
        values = [format.decode(code, "ftz" in words) for code in codes]
        numbers = [abs(it) if "abs" in words else it for it in values if not is_nan(it)]
        if not numbers or ("NaN" in words and len(numbers) < len(values)):
            return AnyNan(format) if format.bits == 64 else format.encode(math.nan)
        choose = min if words[0] == "min" else max
        code = format.encode(choose(numbers, key=lambda it: (it, not is_negative(it))))
        return code | (codes[0] ^ codes[1]) & format.sign if "xorsign" in words else code

    return functools.cache(element)


@pytest.mark.parametrize("ty", ["f64", "f32", "f16", "f16x2", "bf16", "bf16x2"])
def test_min_and_max(ty):
    (format, lanes), forms = layout(ty), {}
    common = ("min max", "?" if "bf16" in ty else "? ftz", "? NaN")
    kinds = [(2, ("min max",) if ty == "f64" else (*common, "? xorsign.abs"))]
    for arity, parts in kinds + [(3, (*common, "? abs"))] * (ty == "f32"):
        for opcode, words in spellings(*parts, ty):
            text = instruction(opcode, *[format.bits * lanes] * (1 + arity))
            forms[text] = packed(ty, arity, extreme(words, format))
    check(forms, rows_of(ty, 16))


@pytest.mark.parametrize("ty", ["f32", "f64"])
def test_classes_and_signs(ty):
    format = FORMATS[ty]
    is_subnormal = lambda it: 0 < abs(it) < Fraction(2) ** format.least_exponent
    classes = {
        "finite": lambda it: abs(it) < math.inf,
        "infinite": lambda it: abs(it) == math.inf,
        "number": lambda it: not is_nan(it),
        "notanumber": is_nan,
        "normal": lambda it: abs(it) < math.inf and not is_subnormal(it),
        "subnormal": is_subnormal,
    }
    forms = {
        instruction(opcode, 1, format.bits): lambda a, *_, test=test: P * test(format.decode(a))
        for name, test in classes.items()
        for opcode in (f"testp.{name}.{ty}", f"testp.{ty}.{name}")
    }
    copysign = instruction(f"copysign.{ty}", *[format.bits] * 3)
    forms[copysign] = lambda a, b, _: a & format.sign | b % format.sign
    check(forms, rows_of(ty))


ORDERS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
UNSIGNED = {"lo": operator.lt, "ls": operator.le, "hi": operator.gt, "hs": operator.ge}
COMBINE = {"and": operator.and_, "or": operator.or_, "xor": operator.xor}
COMPARED = [f"{kind}{bits}" for kind in "bus" for bits in (16, 32, 64)]
COMPARED += ["f64", "f32", "f16", "f16x2", "bf16", "bf16x2"]


@functools.cache
def relation(name, ty, flushes, a, b):
    """For each element, whether it holds."""
    if "f" not in ty:
        a, b = (integer(it, int(ty[1:]), ty[0] == "s") for it in (a, b))
        return [(ORDERS | UNSIGNED)[name](a, b)]
    format, lanes = layout(ty)
    a, b = (
        [format.decode(it, flushes) for it in split(side, format.bits, lanes)] for side in (a, b)
    )
    return [
        name == "nan" or name.endswith("u")
        if is_nan(x) or is_nan(y)
        else name == "num" or (name != "nan" and ORDERS[name[:2]](x, y))
        for x, y in zip(a, b, strict=True)
    ]


def comparison(words, ty, result):
    combine = next((COMBINE[it] for it in words if it in COMBINE), lambda holds, _: holds)
    truth, bits = -1, 16 if "x2" in ty or "16" in result else 32
    if "f" in result:
        truth = layout(result)[0].encode(Fraction(1))

    def reference(a, b, c):
        holds = relation(words[1], ty, "ftz" in words, a, b)
        if result != "pred":
            return join((truth * combine(it, not c & 1) for it in holds), bits)
        first, second = (combine(it, not c & 1) for it in [*holds, not holds[0]][:2])
        return P * first + Q * second * (ty not in ("f16", "bf16"))

    return reference


@pytest.mark.parametrize("ty", COMPARED)
def test_comparisons(ty):
    if "f" in ty:
        names = [*ORDERS, *(f"{it}u" for it in ORDERS), "num", "nan"]
        bits, rows = layout(ty)[0].bits * layout(ty)[1], rows_of(ty, 0)[::3]
    else:
        names = {"b": ["eq", "ne"], "s": [*ORDERS], "u": [*ORDERS, *UNSIGNED]}[ty[0]]
        bits, rows = int(ty[1:]), integer_rows(int(ty[1:]), 3, 7)
    results = ["pred", "u32", "s32"]
    if "x2" in ty:
        results += [ty]
    elif "f16" in ty:
        results += ["u16", "s16", *dict.fromkeys([ty, "bf16"])]
    else:
        results += ["f32", "f16", "bf16"]
    forms = {}
    for at, result in enumerate(results):
        flushes = "? ftz" if ty in ("f32", "f16", "f16x2") and result != "bf16" else "?"
        # `setp` gets every pair of a relation and a combination, and each `set` a quarter.
        head, types = ("set", f"{result}.{ty}") if at else ("setp", ty)
        every = list(spellings(head, " ".join(names), flushes, "? and or xor", types))
        for opcode, words in [it for n, it in enumerate(every) if not at or (n + n // 4) % 4 == 0]:
            width = 1 if not at else 16 if result.endswith("16") else 32
            text = instruction(opcode, width, bits, bits) + ", !%p3" * (
                words[-2 - bool(at)] in COMBINE
            )
            text = text if ty in ("f16", "bf16") else text.replace("%p0", "%p0|%q0")
            forms[text] = comparison(words, ty, result)
    check(forms, rows)


def test_modifiers_may_come_in_any_order():
    less = lambda a, b, c: relation("lt", "f32", True, a, b)[0] and c & 1
    forms = {
        "setp.f32.and.ftz.lt %p0, %r1, %r2, %p3": lambda *row: P * less(*row),
        "set.u32.f32.ftz.and.lt %r0, %r1, %r2, %p3": lambda *row: 0xFFFFFFFF * less(*row),
    }
    check(forms, rows_of("f32", 0))


@pytest.mark.parametrize("ty", COMPARED[:11])
def test_selections(ty):
    bits, single = int(ty[1:]), FORMATS["f32"]
    tests = {
        f"selp.{ty}": lambda c: c & 1,
        f"slct.{ty}.s32": lambda c: c < 1 << 31,
        f"slct.{ty}.f32": lambda c: single.decode(c) >= 0,
        f"slct.ftz.{ty}.f32": lambda c: single.decode(c, True) >= 0,
    }
    forms = {
        instruction(opcode, bits, bits, bits, 1 if "selp" in opcode else 32): (
            lambda a, b, c, test=test: a if test(c) else b
        )
        for opcode, test in tests.items()
    }
    check(forms, [((1 << bits) - 2, 5, c) for c in single.edges()])
