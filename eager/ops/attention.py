"""Attention as one op on `[batch, length, heads, size]`, which never stores all its scores.

The two paths keep other statistics and draw other dropout masks. So `plain` holds the switch
between them as it was at the call, for both passes. A program for evaluation has none, and asks the
switch.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from dualopt.eager import shapes
from dualopt.eager.composed import composed_gradients
from dualopt.eager.dispatch import apply, apply_all
from dualopt.eager.op import Inferred, Op, as_given
from dualopt.eager.ops.arithmetic import where
from dualopt.eager.ops.attention_weights import attention_in_ops, check_mask
from dualopt.eager.ops.layout import sum_to
from dualopt.eager.ops.random import SURVIVORS
from dualopt.eager.ops.slicing import SECTIONS
from dualopt.eager.shapes import Spec, differ, is_known
from dualopt.eager.tensor import Tensor
from dualopt.eager.tracking import creating_graph
from dualopt.kernels.attention import cudnn, tiles
from dualopt.kernels.attention.problem import Attention
from dualopt.kernels.calls import Call, in_turn
from dualopt.kernels.cuda.paths import plain_path
from dualopt.kernels.device import Device
from dualopt.kernels.dtypes import BOOL, FLOATS, HALVES, INT64, compute_dtype
from dualopt.kernels.launch import Array
from dualopt.kernels.pointwise import bind_pointwise, unchanged

_HEADS = 2


def _infer(q: Spec, k: Spec, v: Spec, *masks: Spec, **attrs: Any) -> list[Inferred]:
    if any(len(x.shape) != 4 for x in (q, k, v, *masks)):
        raise ValueError(f"each input must have 4 axes, got {[x.shape for x in (q, k, v, *masks)]}")
    dtypes = [x.dtype for x in (q, k, v, *(mask for mask in masks if mask.dtype != BOOL))]
    if q.dtype not in FLOATS or len(set(dtypes)) > 1:
        raise ValueError(f"inputs must be floats of one dtype, got {[d.name for d in dtypes]}")
    (_, queries, heads, size), (_, keys, shared, _) = q.shape, k.shape
    if differ(size, k.shape[3]) or differ(keys, v.shape[1]) or differ(shared, v.shape[2]):
        raise ValueError(
            f"queries of shape {q.shape}, keys of {k.shape} and values of {v.shape} do not fit "
            "[batch, length, heads, size]: keys have the queries' size and the values' length"
        )
    if is_known(heads, shared) and (heads % shared if shared else heads):
        raise ValueError(f"queries with {heads} heads cannot attend to keys with {shared}")
    (batch,) = shapes.broadcast(q.shape[:1], k.shape[:1], v.shape[:1])
    for mask in masks:
        check_mask(mask.shape, (batch, heads, queries, keys))
    statistics = (batch, heads, queries, 1), compute_dtype(q.dtype)
    return [((batch, queries, heads, v.shape[3]), q.dtype), statistics]


def _problem(
    saved: Sequence[Array],
    inputs: Sequence[Array],
    *,
    causal: bool,
    scale: float | None,
    p: float = 0.0,
) -> Attention:
    (out, statistics, seed), (q, k, v, mask) = (*saved, None)[:3], (*inputs, None)[:4]
    scale = 1 / math.sqrt(inputs[0].shape[3]) if scale is None else float(scale)
    return Attention(q, k, v, out, statistics, mask, seed, bool(causal), scale, p)


def _zeros(device: Device, arrays: Sequence[Array]) -> Call:
    return in_turn(*(bind_pointwise(device, unchanged, array, 0.0) for array in arrays))


def _bind(
    device: Device, outs: Sequence[Array], *inputs: Array, plain: bool | None = None, **attrs: Any
) -> Call:
    problem = _problem(outs, inputs, **attrs)
    if not (problem.out.size and problem.keys):
        return _zeros(device, outs[:2])
    with plain_path(plain):
        return cudnn.bind_forward(device, problem) or tiles.bind_forward(device, problem)


def _bind_dropping(
    device: Device, outs: Sequence[Array], *inputs: Array, key: int | Array, **attrs: Any
) -> Call:
    keep_seed = bind_pointwise(device, unchanged, outs[2], key)
    return in_turn(keep_seed, _bind(device, outs, *inputs, **attrs))


def _infer_gradients(
    dout: Spec, q: Spec, k: Spec, v: Spec, *rest: Spec, packed: bool, **attrs: Any
) -> list[Inferred]:
    if packed:
        heads = [x.shape[_HEADS] for x in (q, k, v)]
        return [((*q.shape[:2], sum(heads) if is_known(*heads) else None, q.shape[3]), q.dtype)]
    return [((dout.shape[0], *x.shape[1:]), x.dtype) for x in (q, k, v)]


def _bind_gradients(
    device: Device,
    outs: Sequence[Array],
    dout: Array,
    *given: Array,
    packed: bool,
    plain: bool | None = None,
    **attrs: Any,
) -> Call:
    """`given` has the forward op's inputs, and then its results."""
    count = len(given) - (3 if "p" in attrs else 2)
    problem = _problem(given[count:], given[:count], **attrs)
    if not (dout.size and problem.keys):
        return _zeros(device, outs)
    if packed:
        sizes = tuple([x.shape[_HEADS] for x in given[:3]])
        outs = SECTIONS.views(device, [], outs, {"axis": _HEADS, "sizes": sizes}) or ()
    with plain_path(plain):
        call = cudnn.bind_backward(device, problem, dout, *outs)
    return call or tiles.bind_backward(device, problem, dout, *outs)


_GRADIENTS = Op("attention_grad", _infer_gradients, bind=_bind_gradients, several=True)


def _are_sections(inputs: Sequence[Tensor]) -> bool:
    """Return whether one tensor was split into these along its heads."""
    wholes = [
        origin.inputs[0]
        for origin in (x._origin for x in inputs)
        if origin and origin.op is SECTIONS and origin.inputs and origin.attrs["axis"] == _HEADS
    ]
    return len(wholes) == len(inputs) and all(whole is wholes[0] for whole in wholes)


def _bind_survivors(
    device: Device, out: Array, seed: Array, *, in_tiles: bool, **attrs: Any
) -> Call:
    if not (in_tiles or device.is_host):
        raise NotImplementedError(
            "on a GPU, half-precision attention with dropout has no second derivative, since "
            "cuDNN does not show its mask. Use float32 there, or no dropout"
        )
    assert SURVIVORS.bind is not None
    return SURVIVORS.bind(device, out, key=seed, **attrs)


_SURVIVORS = Op("attention_dropout_mask", as_given, bind=_bind_survivors)


def _in_ops(
    outs: Sequence[Tensor], *inputs: Tensor, plain: bool = False, p: float = 0.0, **attrs: Any
) -> Tensor:
    def drop(weights: Tensor) -> Tensor:
        if not p:
            return weights
        shape = (*outs[1]._shape[:3], weights._shape[3])
        in_tiles = plain or outs[0]._dtype not in HALVES
        kept = apply(_SURVIVORS, outs[2], shape=shape, dtype=BOOL, numbers=(p,), in_tiles=in_tiles)
        return where(kept, weights * (1 / (1 - p) if p < 1 else 1.0), 0)

    return attention_in_ops(*inputs, drop=drop, **attrs)


def _gradients(
    wanted: Sequence[bool],
    grads: Sequence[Tensor],
    outs: Sequence[Tensor],
    *inputs: Tensor,
    **attrs: Any,
) -> list[Tensor | None]:
    """The gradients of a packed projection's parts are packed alike: a plan need not join them."""
    if any(wanted[3:]):  # a mask that needs one takes another path, unless the call is replayed
        raise RuntimeError(
            "this attention was recorded with a mask that needed no gradient, and now it needs "
            "one. detach() the mask, or save the layer again while the mask is trainable."
        )
    if creating_graph():
        return composed_gradients(partial(_in_ops, outs, **attrs), wanted, grads[0], *inputs)
    packed = _are_sections(inputs[:3])
    found = apply_all(_GRADIENTS, grads[0], *inputs, *outs, on=None, packed=packed, **attrs)
    if packed:
        sizes = tuple([x._shape[_HEADS] for x in inputs[:3]])
        return [*apply_all(SECTIONS, found[0], axis=_HEADS, sizes=sizes), None][: len(inputs)]
    return [*(sum_to(g, x._shape) for g, x in zip(found, inputs, strict=False)), None][
        : len(inputs)
    ]


def _evaluated(*, causal: bool, scale: float | None, **training: Any) -> tuple[Op, dict[str, Any]]:
    return ATTENTION, {"causal": causal, "scale": scale}


ATTENTION = Op(
    "attention",
    _infer,
    bind=_bind,
    several=True,
    saves=1,
    gradients=_gradients,
    evaluated=_evaluated,
)
DROPPING_ATTENTION = Op(
    "attention_with_dropout",
    lambda *inputs, p, **attrs: [*_infer(*inputs, **attrs), ((), INT64)],
    bind=_bind_dropping,
    random=True,
    several=True,
    saves=2,
    gradients=_gradients,
    evaluated=_evaluated,
)
