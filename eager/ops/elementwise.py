"""Making elementwise ops: each is a formula, and for small arrays may be a library's call too."""

from collections.abc import Callable
from functools import partial
from typing import Any

from dualopt.eager.op import Forward, Gradient, Inferred, Op, widened
from dualopt.kernels.calls import Call
from dualopt.kernels.device import Device, binder
from dualopt.kernels.dtypes import BOOL, HALVES, DType
from dualopt.kernels.launch import Array
from dualopt.kernels.pointwise import Formula, bind_pointwise


def library(function: str) -> Forward:
    """Return the forward function that calls a ufunc of the device's array library."""

    @widened
    def forward(device: Device, out: Array, *inputs: Array) -> None:
        getattr(device.xp, function)(*inputs, out=out)

    return forward


def on_numbers(*dtypes: DType) -> bool:
    """Say that a formula is exact unless it gets booleans, which libraries treat in other ways."""
    return BOOL not in dtypes


def elementwise(
    name: str,
    infer: Callable[..., Inferred],
    formula: Formula,
    gradient: Gradient | None = None,
    *,
    small: str | Forward | None = None,
    exact: Callable[..., bool] = lambda *dtypes: True,
) -> Op:
    """Return the op that runs `formula` as a generated kernel.

    Args:
        small: A ufunc's name, or a forward function, with the formula's bits. It does eager mode's
            small arrays, and the dtypes for which the formula is not `exact`.
    """
    plain = library(small) if isinstance(small, str) else small

    def bind(device: Device, out: Array, *inputs: Array, **attrs: Any) -> Call:
        dtypes = (out.dtype, *(x.dtype for x in inputs))
        # A plan can join a kernel to its neighbours, however small it is.
        is_worth_a_kernel = out.size >= device.library_limit or binder.get() is not None
        if plain is None or (is_worth_a_kernel and exact(*dtypes)):
            return bind_pointwise(device, formula, out, *inputs)
        if isinstance(small, str) and HALVES.isdisjoint(dtypes):
            return partial(getattr(device.xp, small), *inputs, out=out)
        return partial(plain, device, out, *inputs)

    def forward(device: Device, out: Array, *inputs: Array, **attrs: Any) -> None:
        if plain is None:
            bind_pointwise(device, formula, out, *inputs)()
        elif out.size < device.library_limit:
            plain(device, out, *inputs)
        else:
            bind(device, out, *inputs)()

    return Op(
        name, infer, forward, gradient, in_place=True, bind=bind, formula=formula, exact=exact
    )
