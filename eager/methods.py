"""The operators and methods of `Tensor` that are made of ops."""

import inspect
from collections.abc import Callable
from numbers import Real
from typing import Any

from dualopt.eager import autodiff, hooks, leaves
from dualopt.eager.ops import (
    arithmetic,
    closeness,
    creation,
    indexing,
    layout,
    masks,
    matmul,
    norms,
    pointwise,
    products,
    queries,
    random,
    reductions,
    reordering,
    repeats,
    sampling,
    scans,
    scatters,
    sections,
    slicing,
    sorting,
    transfer,
    triangles,
    writes,
)
from dualopt.eager.ops.operands import as_tensor
from dualopt.eager.shapes import FreeDim
from dualopt.eager.tensor import Tensor
from dualopt.kernels.dtypes import BOOL

_METHODS = {
    arithmetic: """add subtract multiply divide floor_divide remainder pow maximum minimum equal
        not_equal less_than less_equal greater_than greater_equal logical_and logical_or logical_xor
        clip scale masked_fill""",
    pointwise: """neg abs sign floor ceil round sqrt rsqrt square reciprocal exp expm1 log log1p
        log2 log10 nan_to_num sin cos tanh sigmoid erf isnan isinf isfinite logical_not""",
    reductions: "sum mean max min amax amin all any argmax argmin var std logsumexp",
    layout: "reshape view flatten squeeze unsqueeze transpose t expand contiguous",
    creation: "cast clone",
    indexing: "gather gather_nd index_sample index_select take_along_axis",
    slicing: "split",
    sorting: "sort argsort topk",
    matmul: "matmul",
    transfer: "to",
    triangles: "tril triu diagonal diag trace",
    scans: "cumsum cumprod prod",
    sampling: "multinomial",
    repeats: "tile repeat repeat_interleave broadcast_to expand_as",
    reordering: "flip moveaxis permute roll",
    scatters: "index_add put_along_axis scatter scatter_nd_add",
    products: "bmm dot mm outer",
    norms: "dist norm",
    closeness: "allclose equal_all isclose",
    masks: "masked_select nonzero unique",
    queries: "numel",
    sections: "chunk unbind unstack slice",
    writes: "set_value",
    autodiff: "backward",
    hooks: "register_hook retain_grads",
    leaves: "gradient clear_gradient",
}


def _on_booleans(function: Callable[..., Tensor], symbol: str) -> Callable[..., Tensor]:
    def operator(*operands: Any) -> Tensor:
        tensors = [
            as_tensor(x, operands[0] if isinstance(operands[0], Tensor) else None) for x in operands
        ]
        if any(tensor.dtype != BOOL for tensor in tensors):
            given = " and ".join(tensor.dtype.name for tensor in tensors)
            raise TypeError(f"{symbol} takes bool tensors, got {given}")
        return function(*tensors)

    return operator


def _reflected(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda x, y: function(y, x)


def _equality(function: Callable[..., Tensor]) -> Callable[..., Any]:
    def operator(x: Tensor, y: Any) -> Any:
        comparable = isinstance(y, Real | FreeDim | list | tuple) or hasattr(type(y), "__array__")
        return function(x, y) if comparable else NotImplemented

    return operator


def attach() -> None:
    """Put the methods in place."""
    binary: dict[str, Callable[..., Tensor]] = {
        "add": arithmetic.add,
        "sub": arithmetic.subtract,
        "mul": arithmetic.multiply,
        "truediv": arithmetic.divide,
        "floordiv": arithmetic.floor_divide,
        "mod": arithmetic.remainder,
        "pow": arithmetic.pow,
        "matmul": matmul.matmul,
        "and": _on_booleans(arithmetic.logical_and, "&"),
        "or": _on_booleans(arithmetic.logical_or, "|"),
        "xor": _on_booleans(arithmetic.logical_xor, "^"),
    }
    # An operator passes no name, so it is spared the check of its arguments.
    binary = {name: inspect.unwrap(function) for name, function in binary.items()}
    members: dict[str, Any] = {
        **{
            name: getattr(module, name)
            for module, names in _METHODS.items()
            for name in names.split()
        },
        **{f"__{name}__": function for name, function in binary.items()},
        **{f"__r{name}__": _reflected(function) for name, function in binary.items()},
        "__eq__": _equality(arithmetic.equal),
        "__ne__": _equality(arithmetic.not_equal),
        "__lt__": arithmetic.less_than,
        "__le__": arithmetic.less_equal,
        "__gt__": arithmetic.greater_than,
        "__ge__": arithmetic.greater_equal,
        "__neg__": pointwise.neg,
        "__abs__": pointwise.abs,
        "__invert__": _on_booleans(pointwise.logical_not, "~"),
        "__getitem__": indexing.getitem,
        "__setitem__": writes.setitem,
        "cpu": lambda x: transfer.to(x, "cpu"),
        "cuda": lambda x, device_id=0: transfer.to(x, f"gpu:{device_id}"),
        "dim": lambda x: x.ndim,
        "mod": arithmetic.remainder,
        "floor_mod": arithmetic.remainder,
        "astype": creation.cast,
        "clear_grad": leaves.clear_gradient,
        "T": property(layout.reverse_axes),
        "mT": property(layout.swap_last_axes),
        "grad": property(leaves.get_grad, leaves.set_grad),
        "add_": writes.in_place(arithmetic.add),
        "subtract_": writes.in_place(arithmetic.subtract),
        "multiply_": writes.in_place(arithmetic.multiply),
        "divide_": writes.in_place(arithmetic.divide),
        "masked_fill_": writes.in_place(arithmetic.masked_fill),
        "uniform_": writes.in_place(random.uniform_like),
        "normal_": writes.in_place(random.normal_like),
        "scale_": writes.in_place(arithmetic.scale),
        "clip_": writes.in_place(arithmetic.clip),
        "fill_": writes.in_place(creation.full_like),
        "zero_": writes.in_place(creation.zeros_like),
    }
    for name, member in members.items():
        setattr(Tensor, name, member)
