"""A GPU's own functions, for tensor ops. Their bits are the same in both modes, but not the CPU's.

They exist only while a line kernel is traced for a GPU, so no update rule can meet them.

| op | meaning |
|---|---|
| `library` | the function of CUDA's math library that `attr` names |
| `quick_exp2`, `quick_reciprocal` | one instruction on float32, within 2 units in the last place |
| `to_bfloat` | the bits of the nearest bfloat16 |
"""

import math

from dualopt.kernels.dtypes import FLOAT32
from dualopt.kernels.ir import elementary
from dualopt.kernels.ir.nodes import node
from dualopt.kernels.ir.trace import Value
from dualopt.kernels.settings import Setting

for_gpu = Setting[bool]("for_gpu", False)


def library(name: str, *args: Value) -> Value:
    """Return a function of CUDA's math library, by its name for doubles, of floats of one type."""
    return Value(node("library", args[0].dtype, *(arg.node for arg in args), attr=name))


def is_quick(x: Value) -> bool:
    """Return whether the quick functions of `x` are single instructions."""
    return for_gpu.get() and x.dtype == FLOAT32


def quick_exp(x: Value) -> Value:
    """Return `exp(x)`. On a GPU the error grows to `|x|` units, and subnormal results are 0."""
    if not is_quick(x):
        return elementary.exp(x)
    return Value(node("quick_exp2", FLOAT32, (x * math.log2(math.e)).node))


def quick_quotient(a: Value, b: Value) -> Value:
    """Return `a / b`, for a `b` that is neither tiny nor huge."""
    return a * Value(node("quick_reciprocal", FLOAT32, b.node)) if is_quick(b) else a / b
