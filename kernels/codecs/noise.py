"""Counter-based random numbers: each is a hash of a key and a position, so order cannot matter."""

from typing import TypeVar

from dualopt.kernels.dtypes import FLOAT32, FLOAT64, INT64, UINT32, UINT64
from dualopt.kernels.ir.trace import Operand, Value

_Bits = TypeVar("_Bits", Value, int)

_ALL_BITS = 2**64 - 1
_GOLDEN = 0x9E3779B97F4A7C15


def _mix(x: _Bits) -> _Bits:
    """Scramble 64 bits, by the finalizer of SplitMix64."""
    x = ((x ^ (x >> 30)) * 0xBF58476D1CE4E5B9) & _ALL_BITS
    x = ((x ^ (x >> 27)) * 0x94D049BB133111EB) & _ALL_BITS
    return x ^ (x >> 31)


def derive(key: _Bits, counter: _Bits) -> _Bits:
    """Return 64 random bits for a key and a counter: Python integers or traced uint64 values."""
    return _mix(_mix(((counter + 1) * _GOLDEN + key) & _ALL_BITS) ^ key)


def unit_interval(key: Value, position: Value) -> Value:
    """Return a uniform float64 strictly between 0 and 1."""
    bits = derive(key.astype(UINT64), position.astype(UINT64))
    return ((bits >> 12).astype(INT64).astype(FLOAT64) + 0.5) * 2.0**-52


def rounding_bits(key: Value, first: Value, position: Value, stream: int = 0) -> Value:
    """Return 32 random bits for a uint64 key and element `first + position`, in cheap steps.

    Streams differ only in the last product, so a kernel hashes once for all that it rounds. Number
    them by a checksum: two whose numbers are close would be correlated.
    """
    x = (position.astype(UINT32) + (first.astype(UINT32) + key.astype(UINT32))) * 0x9E3779B1
    x = (x ^ (x >> 15) ^ (key >> 32).astype(UINT32)) * 0x85EBCA6B
    return (x ^ (x >> 13)) * ((0xC2B2AE35 ^ stream << 1) & 0xFFFFFFFF)


def dither(bits: Value | None) -> Operand:
    """Return a uniform float32 in [0, 1) from the highest of 32 random bits, or 0.5 without any."""
    return 0.5 if bits is None else ((bits >> 9) | 0x3F800000).view(FLOAT32) - 1
