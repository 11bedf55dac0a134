"""Elementary functions made of exactly rounded steps, so that all renderers give the same bits.

A library's `exp` differs from device to device. These are within a few units in the last place.
"""

import math
from collections.abc import Sequence

import numpy as np

from dualopt.kernels.dtypes import FLOAT32, FLOAT64, INT32, UINT32, UINT64, DType
from dualopt.kernels.ir.trace import Operand, Value, as_float, clip, isfinite, sqrt, typed, where

# ln 2 in two parts. The first has few enough bits that its product with an exponent is exact.
_LN2_HIGH = 0.693145751953125
_LN2_LOW = 1.4286068203094173e-06

# The Chebyshev series of erfc(x) exp(x^2) / t in 2t - 1, where t = 3 / (3 + x).
_ERFC_SERIES = (
    0.4711460746602906,
    0.37715894969156577,
    0.11803603344749546,
    0.028362346699695153,
    0.004871757757605546,
    0.00045985238787654427,
    -2.143022238105315e-05,
    -1.301447369924135e-05,
    -8.809283582853514e-07,
    2.7464800479702846e-07,
    4.415991899223785e-08,
    -6.398408385575483e-09,
    -1.6768357212484645e-09,
    1.9473354700890025e-10,
    6.247441303469389e-11,
    -8.124557552244496e-12,
    -2.330314613222566e-12,
    4.191038539225333e-13,
    8.19333526881303e-14,
    -2.3352472107929263e-14,
    -2.2442585649165363e-15,
    1.2811435298050507e-15,
    1.1054582965396302e-18,
    -6.44579513564904e-17,
    6.525175975538486e-18,
    2.679550553424818e-18,
)


def bits_dtype(x: Value) -> DType:
    """Return the unsigned type that is as wide as a float."""
    return UINT32 if x.dtype == FLOAT32 else UINT64


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Return a polynomial's value. The constant coefficient comes first."""
    result = typed(coefficients[-1], x.dtype)
    for coefficient in coefficients[-2::-1]:
        result = result * x + coefficient
    return result


def _rounder(x: Value) -> float:
    """Return the number whose addition leaves the nearest integer in the lowest bits."""
    return 1.5 * 2.0 ** int(np.finfo(x.dtype).nmant)


def nearest(x: Value) -> Value:
    """Return the nearest integer, or for a huge `x` an integer within one spacing of it."""
    return (x + _rounder(x)) - _rounder(x)


def _two_to(k: Value) -> Value:
    info = np.finfo(k.dtype)
    biased = (k + (_rounder(k) + info.maxexp - 1)).view(bits_dtype(k))
    return (biased << int(info.nmant)).view(k.dtype)


def with_sign_of(x: Value, magnitude: Value) -> Value:
    """Return `magnitude`, negated if `x` has its sign bit set, as -0 does."""
    return where(has_sign_bit(x), -magnitude, magnitude)


def has_sign_bit(x: Value) -> Value:
    """Return whether a float is negative or -0."""
    return x.view(bits_dtype(x)) >> (8 * x.dtype.itemsize - 1) != 0


def rsqrt(x: Operand) -> Value:
    """Return `1 / sqrt(x)`."""
    return 1 / sqrt(x)


def lerp(start: Operand, end: Operand, weight: Operand) -> Value:
    """Return `start + weight * (end - start)`, which is just `start` at 0 and `end` at 1."""
    gap, share = as_float(end) - start, as_float(weight)
    from_nearer = where(share < 0.5, start + share * gap, end - (1 - share) * gap)
    return where(isfinite(gap), from_nearer, (1 - share) * start + share * end)


def exp(x: Operand) -> Value:
    """Return e to the power `x`."""
    x = as_float(x)
    limit, terms = (110, 8) if x.dtype == FLOAT32 else (760, 14)
    x = clip(x, -limit, limit)
    k = nearest(x * (1 / math.log(2)))
    rest = (x - k * _LN2_HIGH) - k * _LN2_LOW
    series = polynomial(rest, [1 / math.factorial(n) for n in range(terms)])
    half = nearest(k * 0.5)  # 2^k in two factors reaches the subnormal numbers and infinity
    return series * _two_to(half) * _two_to(k - half)


def log(x: Operand) -> Value:
    """Return the natural logarithm."""
    x = as_float(x)
    info = np.finfo(x.dtype)
    fraction_bits, bias = int(info.nmant), int(info.maxexp) - 1
    subnormal = x < float(info.smallest_normal)
    bits = where(subnormal, x * 2.0**64, x).view(bits_dtype(x))
    mantissa = ((bits & (2**fraction_bits - 1)) | (bias << fraction_bits)).view(x.dtype)
    high = mantissa > math.sqrt(2)
    mantissa = where(high, mantissa * 0.5, mantissa)
    exponent = (bits >> fraction_bits).astype(INT32).astype(x.dtype)
    exponent = exponent - where(subnormal, bias + 64.0, bias) + high
    s = (mantissa - 1) / (mantissa + 1)
    odd_terms = range(1, 12 if x.dtype == FLOAT32 else 24, 2)
    series = s * polynomial(s * s, [2 / n for n in odd_terms])
    finite = exponent * _LN2_HIGH + (series + exponent * _LN2_LOW)
    return where(x > 0, where(x < np.inf, finite, x), where(x == 0, -np.inf, np.nan))


def power(base: Value, exponent: Operand) -> Value:
    """Return `base` to any power. A negative base gives NaN unless the exponent is whole."""
    wide = typed(exponent, FLOAT64)
    magnitude = where((wide == 0) | (abs(base) == 1), 1.0, exp(exponent * log(abs(base))))
    signed = where(_is_whole(wide * 0.5), magnitude, -magnitude)
    return where(base < 0, where(_is_whole(wide), signed, np.nan), magnitude)


def _is_whole(x: Value) -> Value:
    return (abs(x) >= 2.0**52) | ((abs(x) + 2.0**52) - 2.0**52 == abs(x))


def sigmoid(x: Value) -> Value:
    """Return 1 / (1 + exp(-x))."""
    small = exp(-abs(x))
    return where(x < 0, small, 1) / (1 + small)


def tanh(x: Operand) -> Value:
    """Return the hyperbolic tangent."""
    x = as_float(x)
    doubled = 2 * clip(abs(x), 0, 20)
    k = nearest(doubled * (1 / math.log(2)) - 0.25)
    rest = (doubled - k * _LN2_HIGH) - k * _LN2_LOW
    terms = range(2, 10 if x.dtype == FLOAT32 else 16)
    series = rest + rest * rest * polynomial(rest, [1 / math.factorial(n) for n in terms])
    grown = _two_to(k) * series + (_two_to(k) - 1)  # exp(2x) - 1, with no cancellation near 0
    return with_sign_of(x, grown / (grown + 2))


def _erfc_of_magnitude(x: Value) -> Value:
    t = 3 / (3 + abs(x))
    u = 2 * t - 1
    series = _ERFC_SERIES[:11] if x.dtype == FLOAT32 else _ERFC_SERIES
    near = far = typed(0, x.dtype)
    for coefficient in series[:0:-1]:  # Clenshaw's recurrence
        near, far = (u + u) * near - far + coefficient, near
    return exp(-(x * x)) * t * (u * near - far + series[0])


def erf(x: Value) -> Value:
    """Return the error function."""
    terms = range(6 if x.dtype == FLOAT32 else 13)
    taylor = [2 / math.sqrt(math.pi) * (-1) ** n / math.factorial(n) / (2 * n + 1) for n in terms]
    outer = 1 - _erfc_of_magnitude(x)
    return where(abs(x) < 0.5, x * polynomial(x * x, taylor), where(x < 0, -outer, outer))


def normal_cdf(x: Value) -> Value:
    """Return the probability that a standard normal variable is below `x`."""
    tail = 0.5 * _erfc_of_magnitude(x * math.sqrt(0.5))
    return where(x < 0, tail, 1 - tail)


def normal_pdf(x: Value) -> Value:
    """Return the standard normal density."""
    scaled = x * math.sqrt(0.5)
    return exp(-(scaled * scaled)) * (1 / math.sqrt(2 * math.pi))


def normal_quantile(p: Value) -> Value:
    """Return the `x` at which `normal_cdf` is `p`, for `p` strictly between 0 and 1."""
    tail = where(p < 0.5, p, 1 - p)
    # Abramowitz and Stegun's 26.2.23 is within 4.5e-4; a step of Halley's method cubes that.
    t = sqrt(-2 * log(tail))
    above = polynomial(t, [2.515517, 0.802853, 0.010328])
    x = above / polynomial(t, [1, 1.432788, 0.189269, 0.001308]) - t
    step = (normal_cdf(x) - tail) / normal_pdf(x)
    x = x - step / (1 + 0.5 * x * step)
    return where(p < 0.5, x, -x)
