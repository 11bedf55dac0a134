"""Conversions between float32 and the bits of a float16 or bfloat16, rounding to nearest even."""

from dualopt.kernels.dtypes import BFLOAT16, FLOAT32, UINT16, UINT32, DType
from dualopt.kernels.ir.native import for_gpu
from dualopt.kernels.ir.nodes import node
from dualopt.kernels.ir.trace import Operand, Value, isnan, typed, where


def widen(bits: Value, dtype: DType) -> Value:
    """Return the float32 that the bits of a half-precision `dtype` stand for."""
    if dtype == BFLOAT16:
        return (bits.astype(UINT32) << 16).view(FLOAT32)
    return Value(node("from_half", FLOAT32, bits.node))


def _carried(x: Value) -> Value:
    """Return a word whose upper half is the nearest bfloat16, unless `x` is NaN."""
    bits = x.view(UINT32)
    return bits + 0x7FFF + ((bits >> 16) & 1)


def narrow(x: Value, dtype: DType) -> Value:
    """Round a float32 to a half-precision `dtype`, and return its bits."""
    if dtype == BFLOAT16:
        if for_gpu.get():
            return where(isnan(x), 0x7FC0, Value(node("to_bfloat", UINT16, x.node)))
        return where(isnan(x), 0x7FC0, _carried(x) >> 16).astype(UINT16)
    return Value(node("to_half", UINT16, x.node))


def narrow_at_random(value: Operand, noise: Value) -> Value:
    """Round to bfloat16 with the odds that leave no bias, by 32 random bits. Return its bits."""
    x = typed(value, FLOAT32)
    return where(isnan(x), 0x7FC0, (x.view(UINT32) + (noise >> 16)) >> 16).astype(UINT16)


def rounds_to(x: Value, bits: Value, dtype: DType) -> Value:
    """Return whether a float32 rounds to these bits of a half-precision `dtype`. A NaN may not."""
    if dtype == BFLOAT16:  # compared in the upper halves of words, which saves the packing
        return ((_carried(x) & 0xFFFF0000) == widen(bits, dtype).view(UINT32)) & (x == x)
    return narrow(x, dtype) == bits


def from_half_by_bits(half: Value) -> Value:
    """Do `from_half` with integer steps, for processors that have no instruction for it."""
    bits = half.astype(UINT32)
    shifted = (bits & 0x7FFF) << 13
    finite = (shifted.view(FLOAT32) * 2.0**112).view(UINT32)
    magnitude = where(shifted >= 0x7C00 << 13, shifted | 0x7F800000, finite)
    return (magnitude | ((bits & 0x8000) << 16)).view(FLOAT32)


def to_half_by_bits(x: Value) -> Value:
    """Do `to_half` with integer steps, for processors that have no instruction for it."""
    bits = abs(x).view(UINT32)
    normal = (bits - (112 << 23) + 0xFFF + ((bits >> 13) & 1)) >> 13
    subnormal = (abs(x) + 0.5).view(UINT32) - 0x3F000000  # the addition does the rounding
    finite = where(abs(x) < 2.0**-14, subnormal, normal)
    magnitude = where(abs(x) < 2.0**16, finite, where(isnan(x), 0x7E00, 0x7C00).astype(UINT32))
    return (magnitude | ((x.view(UINT32) >> 16) & 0x8000)).astype(UINT16)
