"""Paddle's `nn.utils`: functions over a list of parameters, or over their gradients."""

import math
from collections.abc import Iterable
from contextlib import AbstractContextManager
from functools import reduce
from typing import TypeAlias

from dualopt.eager import leaves
from dualopt.eager.arguments import checked
from dualopt.eager.autocast import casting
from dualopt.eager.dispatch import apply
from dualopt.eager.op import Op, like_input
from dualopt.eager.ops.arithmetic import clip, maximum, minimum, where
from dualopt.eager.ops.creation import cast, zeros, zeros_like
from dualopt.eager.ops.global_norm import global_norm
from dualopt.eager.ops.slicing import concat
from dualopt.eager.ops.writes import assign
from dualopt.eager.takers import takers
from dualopt.eager.tensor import Tensor
from dualopt.eager.tracking import no_grad
from dualopt.kernels.device import Device
from dualopt.kernels.dtypes import FLOAT32, FLOAT64, compute_dtype
from dualopt.kernels.launch import Array
from dualopt.options import real

__all__ = ["clip_grad_norm_", "clip_grad_value_", "parameters_to_vector", "vector_to_parameters"]

Tensors: TypeAlias = Iterable[Tensor] | Tensor


def _listed(parameters: Tensors) -> list[Tensor]:
    single = isinstance(parameters, Tensor) or not isinstance(parameters, Iterable)
    listed: list[Tensor] = [parameters] if single else list(parameters)  # type: ignore[list-item]
    if others := [type(p).__name__ for p in listed if not isinstance(p, Tensor)]:
        raise TypeError(
            f"parameters must be tensors, as from model.parameters(), got a {others[0]}"
        )
    if not listed:
        raise ValueError("parameters is empty. If it is a generator, it may be used up.")
    return listed


def _gradients(call: str, parameters: Tensors) -> AbstractContextManager[list[Tensor]]:
    """Return the block in which the parameters' gradients change. Tied weights count once."""
    listed = list(dict.fromkeys(_listed(parameters)))
    if any(taker.wants(p) for taker in takers.current() for p in listed):
        raise RuntimeError(
            f"under step_in_backward(), {call} comes too late: backward() has already updated the "
            "parameters. Give the optimizer grad_clip=nn.ClipGradByNorm(...) or ClipGradByValue."
        )
    return leaves.changing_gradients(listed)


def _never_empty(x: Tensor) -> Tensor:
    """Return the elements with a zero, if there may be none. A sparse gradient's count is free."""
    if all(isinstance(size, int) and size for size in x._shape):
        return x
    return concat([x.flatten(), zeros_like(x.sum()).reshape([1])])


def _total_norm(gradients: list[Tensor], order: float) -> Tensor:
    """Return the norm of all the gradients' elements, in float64."""
    if order == 2:
        return global_norm(*gradients)
    sizes = [abs(cast(g, compute_dtype(g.dtype))) for g in gradients]
    largest = reduce(maximum, (cast(_never_empty(x).max(), FLOAT64) for x in sizes))
    if order == math.inf:
        return largest
    # Powers of the values themselves could overflow, or vanish.
    unit = where((largest > 0) & largest.isfinite(), largest, 1.0)
    sums = [cast(((x / cast(unit, x.dtype)) ** order).sum(), FLOAT64) for x in sizes]
    return sum(sums[1:], sums[0]) ** (1 / order) * unit


def _copy_if_finite(device: Device, out: Array, norm: Array) -> None:
    if not all(map(math.isfinite, (found := device.download(norm)).flat)):
        raise RuntimeError(
            f"the gradients' total norm is {found}, so they cannot be clipped. To scale them "
            "anyway, pass error_if_nonfinite=False."
        )
    device.write(out, norm)


_FINITE_NORM = Op("finite_norm", like_input, _copy_if_finite)


@checked
def clip_grad_norm_(
    parameters: Tensors,
    max_norm: float,
    norm_type: float | str = 2.0,
    error_if_nonfinite: bool = False,
) -> Tensor:
    """Multiply each gradient in place by `min(1, max_norm / (norm + 1e-6))`, and return `norm`.

    The norm is that of all the gradients as one vector, before the clip, in at least float32. An
    optimizer's `grad_clip=nn.ClipGradByGlobalNorm(...)` is faster, since it writes no gradient.

    Args:
        norm_type: The order of the norm: a positive number, or infinity.
        error_if_nonfinite: Whether to raise, before any gradient changes, if the norm is infinite
            or NaN. Only this makes the host wait for the device.

    >>> w = dualopt.Parameter([0.0, 0.0])
    >>> w.grad = [3.0, 4.0]
    >>> nn.utils.clip_grad_norm_([w], 1.0).item(), [round(x, 4) for x in w.grad.tolist()]
    (5.0, [0.6, 0.8])
    """
    limit = real("max_norm", max_norm, at_least=0, at_most=math.inf)
    order = real(
        "norm_type", math.inf if norm_type == "inf" else norm_type, above=0, at_most=math.inf
    )
    with no_grad(), casting(None), _gradients("clip_grad_norm_", parameters) as gradients:
        if not gradients:
            return zeros([], FLOAT32)
        norm = _total_norm(gradients, order)
        if error_if_nonfinite:
            norm = apply(_FINITE_NORM, norm)
        factor = minimum(limit / (norm + 1e-6), 1.0)
        dtypes = dict.fromkeys(compute_dtype(g.dtype) for g in gradients)
        factors = {own: cast(factor, own) for own in dtypes}
        for g in gradients:
            assign(g * factors[compute_dtype(g.dtype)], g)
        return cast(norm, FLOAT64 if FLOAT64 in factors else FLOAT32)


def clip_grad_value_(parameters: Tensors, clip_value: float) -> None:
    """Clamp each gradient's elements in place to `[-clip_value, clip_value]`.

    >>> w = dualopt.Parameter([0.0, 0.0])
    >>> w.grad = [-3.0, 0.5]
    >>> nn.utils.clip_grad_value_([w], 1.0)
    >>> w.grad.tolist()
    [-1.0, 0.5]
    """
    limit = real("clip_value", clip_value, at_least=0, at_most=math.inf)
    with no_grad(), casting(None), _gradients("clip_grad_value_", parameters) as gradients:
        for g in gradients:
            assign(clip(g, -limit, limit), g)


@checked
def parameters_to_vector(parameters: Tensors, name: str | None = None) -> Tensor:
    """Return a copy of the parameters' elements, end to end. Gradients flow back through it.

    >>> nn.utils.parameters_to_vector(nn.Linear(2, 3).parameters()).shape
    [9]
    """
    return concat([p.reshape([p.size]) for p in _listed(parameters)])


@checked
def vector_to_parameters(vec: Tensor, parameters: Tensors, name: str | None = None) -> None:
    """Write consecutive parts of a vector into the parameters: undo `parameters_to_vector`.

    >>> layer = nn.Linear(1, 2)
    >>> nn.utils.vector_to_parameters(dualopt.arange(4.0), layer.parameters())
    >>> layer.bias.tolist()
    [2.0, 3.0]
    """
    listed = _listed(parameters)
    if not isinstance(vec, Tensor):
        raise TypeError(f"vec must be a tensor, got {type(vec).__name__}")
    if vec.shape != [total := sum(int(p.size) for p in listed)]:
        raise ValueError(f"vec must have shape [{total}] to fill the parameters, got {vec.shape}")
    if vec._device is not None and any(p._device not in (vec._device, None) for p in listed):
        raise ValueError(f"vec is on {vec.place.name}, and not all of the parameters are")
    with no_grad(), casting(None):
        source, end = vec.clone() if vec._memory.holds_parameter else vec, 0
        for p in listed:
            assign(source[end : (end := end + int(p.size))].reshape(p.shape), p)
