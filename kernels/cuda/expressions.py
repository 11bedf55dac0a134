"""CUDA C++ expressions for each op of the scalar IR."""

import numpy as np

from dualopt.kernels.dtypes import BOOL, FLOAT32, DType
from dualopt.kernels.ir.nodes import Node

_INFIX = {
    "add": "+",
    "sub": "-",
    "mul": "*",
    "div": "/",
    "rem": "%",
    "lt": "<",
    "le": "<=",
    "eq": "==",
    "ne": "!=",
    "and": "&",
    "or": "|",
    "xor": "^",
    "shl": "<<",
    "shr": ">>",
}
_CALLS = {"powi": "square_and_multiply"}


def type_name(dtype: DType) -> str:
    """Return the prelude's name for a type."""
    return "bool" if dtype == BOOL else f"{dtype.kind}{8 * dtype.itemsize}"


def literal(constant: Node) -> str:
    """Return a constant with its exact value and an explicit type."""
    dtype, number = constant.dtype, constant.number
    if dtype == BOOL:
        return "true" if number else "false"
    if dtype.kind == "f" and np.isfinite(number):
        return f"{number!s}f" if dtype == FLOAT32 else repr(float(number))
    if dtype.kind != "f" and abs(int(number)) < 2**16:
        return f"{type_name(dtype)}({number})"
    bits = f"u{8 * dtype.itemsize}({int(number.view(f'u{dtype.itemsize}')):#x})"
    return bits if dtype.kind == "u" else f"bits_as<{type_name(dtype)}>({bits})"


def expression(n: Node, args: list[str]) -> str:
    """Return an op that only computes, on the names or literals of its arguments."""
    result = type_name(n.dtype)
    match n.op:
        case "select":
            return f"{args[0]} ? {args[1]} : {args[2]}"
        case "cast":
            return f"{result}({args[0]})"
        case "bitcast":
            return f"bits_as<{result}>({args[0]})"
        case "neg":
            return f"-({args[0]})"
        case "abs" | "sqrt":
            function = "fabs" if n.op == "abs" else "sqrt"
            return f"{function}{'f' if n.dtype == FLOAT32 else ''}({args[0]})"
        case "library":
            return f"{n.attr}{'f' if n.dtype == FLOAT32 else ''}({', '.join(args)})"
        case "add" | "sub" | "mul" if n.dtype.kind == "i" or n.dtype.itemsize < 4:
            # Only unsigned arithmetic is sure to wrap around, as the other renderings do.
            return f"{result}(u64({args[0]}) {_INFIX[n.op]} u64({args[1]}))"
        case op if op in _INFIX:
            return f"{args[0]} {_INFIX[op]} {args[1]}"
        case op:
            return f"{_CALLS.get(op, op)}({', '.join(args)})"
