"""Floating-point formats in rational arithmetic, from IEEE 754 and the OCP specifications.

A value is a `Fraction`, or a `float` if it is a zero, an infinity or a NaN.
"""

import functools
import itertools
import math
import random
from dataclasses import dataclass
from fractions import Fraction

TWO = Fraction(2)


@functools.cache
def power(exponent):
    return TWO**exponent


def is_negative(value):
    return math.copysign(1, value) < 0 if isinstance(value, float) else value.numerator < 0


def is_nan(value):
    return isinstance(value, float) and math.isnan(value)


def whole(value, mode):
    """Python rounds a tie to even."""
    if mode == "rna":
        return math.trunc(value + Fraction(-1 if value < 0 else 1, 2))
    return {"rn": round, "rz": math.trunc, "rm": math.floor, "rp": math.ceil}[mode](value)


def binade(size):
    exponent = size.numerator.bit_length() - size.denominator.bit_length()
    return exponent - (size < power(exponent))


@dataclass(frozen=True, eq=False)
class Format:
    exponent_bits: int
    fraction_bits: int
    # How many codes at the top are no finite numbers.
    specials: int

    @functools.cached_property
    def bits(self):
        return 1 + self.exponent_bits + self.fraction_bits

    @functools.cached_property
    def sign(self):
        return 1 << self.bits - 1

    @functools.cached_property
    def largest(self):
        return self.sign - 1 - self.specials

    @functools.cached_property
    def least_exponent(self):
        return 2 - (1 << self.exponent_bits - 1)

    def last_place(self, size):
        return max(binade(size), self.least_exponent) - self.fraction_bits

    @functools.cache  # noqa: B019
    def decode(self, code, flushes=False):
        size, sign = code % self.sign, -1 if code & self.sign else 1
        field, fraction = divmod(size, 1 << self.fraction_bits)
        if size > self.largest:
            return sign * math.inf if fraction == 0 else math.nan
        if size == 0 or (flushes and field == 0):
            return sign * 0.0
        digits = fraction + (min(field, 1) << self.fraction_bits)
        return sign * digits * power(max(field, 1) - 1 + self.least_exponent - self.fraction_bits)

    def encode(self, value, mode="rn", saturates=False, flushes=False):
        """The chip's NaN has all bits but the sign. It flushes what is tiny after rounding."""
        sign = self.sign * is_negative(value)
        infinity = self.largest + (not saturates)
        if isinstance(value, float):
            return self.sign - 1 if math.isnan(value) else sign | (infinity if value else 0)
        size = abs(value)
        mode = {"rm": "rp", "rp": "rm"}.get(mode, mode) if sign else mode
        if flushes:
            step = power(binade(size) - self.fraction_bits)
            if whole(size / step, mode) * step < power(self.least_exponent):
                return sign
        place = self.last_place(size)
        below = place + self.fraction_bits - self.least_exponent << self.fraction_bits
        code = below + whole(size * power(-place), mode)
        return sign | min(code, self.largest if mode in ("rz", "rm") else infinity)

    def edges(self):
        unit, one = 1 << self.fraction_bits, self.encode(Fraction(1))
        sizes = [0, 1, unit, one, one + 1, self.largest, self.largest + 1, self.sign - 1]
        return [size % self.sign | sign for size in sizes for sign in (0, self.sign)]

    def draw(self, rng):
        """A code with few, many or random fraction bits, near 1 or near an end of the range."""
        fields, count = 1 << self.exponent_bits, self.fraction_bits
        near_one = fields // 2 + rng.randrange(-3, 2)
        field = rng.choice([near_one] * 4 + [0, 1, 2, fields - 2, rng.randrange(fields)])
        run = (1 << rng.randrange(count + 1)) - 1 ^ (1 << rng.randrange(count + 1)) - 1
        fraction = rng.choice([run, rng.getrandbits(count)])
        return rng.choice([0, self.sign]) | field % fields << count | fraction


FORMATS = {
    "f64": Format(11, 52, 1 << 52),
    "f32": Format(8, 23, 1 << 23),
    "tf32": Format(8, 10, 1 << 10),
    "f16": Format(5, 10, 1 << 10),
    "bf16": Format(8, 7, 1 << 7),
    "e5m2": Format(5, 2, 4),
    "e4m3": Format(4, 3, 1),
    "e3m2": Format(3, 2, 0),
    "e2m3": Format(2, 3, 0),
    "e2m1": Format(2, 1, 0),
}


@dataclass(frozen=True, eq=False)
class AnyNan:
    """Equals each NaN of a format, where the manual does not say which one comes."""

    format: Format

    def __eq__(self, code):
        return is_nan(self.format.decode(code))

    def __format__(self, _):
        return "a NaN"


def rough(value):
    """Enough of a value for an operation whose other operand is special."""
    return value if isinstance(value, float) else -1.0 if value < 0 else 1.0


def product(a, b):
    return rough(a) * rough(b) if float in (type(a), type(b)) else a * b


def total(a, b, mode):
    if type(a) is type(b) is Fraction:
        return a + b or (-0.0 if mode == "rm" else 0.0)
    if a == 0 and b == 0:
        return -(-a - b) if mode == "rm" else a + b
    return b if a == 0 else a if b == 0 else rough(a) + rough(b)


def reciprocal(a):
    return math.copysign(math.inf, a) if a == 0 else 1 / a


def root(a):
    """To 1,200 binary places, and one more that says whether that is all."""
    if a < 0 or isinstance(a, float):
        return math.nan if a < 0 else a
    square = int(a * power(2400))
    digits = math.isqrt(square)
    return (2 * digits + (digits * digits != square)) * power(-1201)


def saturated(value):
    return min(value, Fraction(1)) if value > 0 else 0.0


def rectified(value):
    return 0.0 if is_negative(value) and not is_nan(value) else value


def float_rows(format, columns, count):
    """All pairs of edges, and `count` random rows. In some, the last term all but cancels."""
    rng, edges = random.Random(format.bits), format.edges()
    rows = [(a, b, rng.choice(edges)) for a, b in itertools.product(edges, edges)]
    for at in range(count):
        a, b, c = (format.draw(rng) for _ in range(3))
        if at % 4 == 0:
            c = format.encode(-product(format.decode(a), format.decode(b))) ^ rng.randrange(2)
        rows.append((a, b, c))
    return list(dict.fromkeys(row[:columns] for row in rows))
