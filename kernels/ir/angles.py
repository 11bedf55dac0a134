"""Sine, cosine and arctangent from exactly rounded steps, like those of `elementary`."""

import math
from functools import cache

import numpy as np

from dualopt.kernels.dtypes import FLOAT32, FLOAT64, UINT64
from dualopt.kernels.ir.elementary import has_sign_bit, nearest, polynomial, with_sign_of
from dualopt.kernels.ir.trace import Operand, Value, as_float, typed, where

_DIGIT = 24  # bits, so that a digit times half a float64 is exact
_HALF_PI_LOW = 6.123233995736766e-17  # what `math.pi / 2` lacks


@cache
def _two_over_pi() -> list[float]:
    """Return its digits after the point, from Machin's formula in integers."""
    count = 72
    one = 1 << _DIGIT * (count + 2)

    def arccot(n: int) -> int:
        return sum((one // n**k // k) * (2 - k % 4) for k in range(1, 12 * count, 2))

    fraction = (2 * one << _DIGIT * count) // (16 * arccot(5) - 4 * arccot(239))
    return [float((fraction >> _DIGIT * at) % 2**_DIGIT) for at in reversed(range(count))]


def _two_sum(a: Value, b: Value) -> tuple[Value, Value]:
    """Return the rounded sum, and what rounding took from it."""
    total = a + b
    part = total - a
    return total, (a - (total - part)) + (b - part)


def _modulo_four(x: Value) -> Value:
    return x - 4 * nearest(x * 0.25)


def _products(x: Value) -> list[Value]:
    """Return exact float64 terms, largest first, whose sum is `|x| * 2 / pi` modulo 4.

    This is Payne and Hanek's reduction. The leading digits of `2 / pi` only add whole turns to a
    large `x`, so they are shifted out: by selections, since a kernel has no tables.
    """
    narrow, fraction_bits = x.dtype == FLOAT32, int(np.finfo(x.dtype).nmant)
    kept, shifts = (5, (4, 2, 1)) if narrow else (9, (32, 16, 8, 4, 2, 1))
    x = abs(x).astype(FLOAT64)
    digits = [typed(digit, FLOAT64) for digit in _two_over_pi()]
    for shift in shifts:
        large = x >= 2.0 ** (_DIGIT * shift + fraction_bits + 2)
        x = where(large, x * 2.0 ** (-_DIGIT * shift), x)
        digits = [where(large, digits[at + shift], digits[at]) for at in range(kept + shift - 1)]
    high = (x.view(UINT64) >> 27 << 27).view(FLOAT64)
    parts = [x] if narrow else [high, x - high]
    scaled = [digit * 2.0 ** (-_DIGIT * at) for at, digit in enumerate(digits, 1)]
    return [_modulo_four(part * digit) for digit in scaled for part in parts]


def _quarter_turns(x: Value) -> tuple[Value, Value]:
    """Return the whole quarter turns in `|x|`, modulo 4, and the angle that is left, as float64."""
    turns = high = low = typed(0, FLOAT64)
    for term in _products(x):
        whole = nearest(high + term)
        turns += whole
        if x.dtype == FLOAT32:
            high = (high + term) - whole
        else:  # next to a multiple of pi / 2, some 60 bits cancel
            high, lost = _two_sum(high, term)
            high, low = _two_sum(high - whole, low + lost)
    rest = high * (math.pi / 2) + (low * (math.pi / 2) + high * _HALF_PI_LOW)
    small = abs(x) < 0.78
    return where(small, 0, turns), where(small, abs(x).astype(FLOAT64), rest)


def _sine(x: Value, ahead: int) -> Value:
    """Return the sine of `|x|` and so many quarter turns."""
    turns, angle = _quarter_turns(x)
    turns, square = _modulo_four(turns + ahead), angle * angle
    count = 5 if x.dtype == FLOAT32 else 8

    def tail(first: int) -> Value:
        terms = [(-1) ** n / math.factorial(first + 2 * n) for n in range(count)]
        return square * polynomial(square, terms)

    value = where(abs(turns) == 1, 1 - tail(2), angle - angle * tail(3))
    return where((turns == 0) | (turns == 1), value, -value).astype(x.dtype)


def sin(x: Operand) -> Value:
    """Return the sine of an angle in radians, however large."""
    x = as_float(x)
    return with_sign_of(x, _sine(x, 0))


def cos(x: Operand) -> Value:
    """Return the cosine of an angle in radians, however large."""
    return _sine(as_float(x), 1)


def atan2(y: Operand, x: Operand) -> Value:
    """Return the angle of the point `(x, y)`, from -pi to pi. For two zeros it is 0 or ±pi."""
    dtype = (as_float(y) + x).dtype
    y, x = typed(y, dtype), typed(x, dtype)
    steep = abs(y) > abs(x)
    ratio = where(steep, abs(x), abs(y)) / where(steep, abs(y), abs(x))
    ratio = where(abs(y) == abs(x), y != 0, ratio)  # 0 / 0 and inf / inf
    high = ratio > 0.5
    t = where(high, (ratio - 1) / (ratio + 1), ratio)
    terms = [(-1) ** n / (2 * n + 1) for n in range(1, 12 if dtype == FLOAT32 else 26)]
    angle = t + t * (t * t * polynomial(t * t, terms))
    angle = where(high, angle + math.pi / 4, angle)
    angle = where(steep, math.pi / 2 - angle, angle)
    return with_sign_of(y, where(has_sign_bit(x), math.pi - angle, angle))
