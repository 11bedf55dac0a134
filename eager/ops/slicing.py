"""Ops that cut tensors along their axes, and join them.

A *key* has one item for each axis: an integer, or a slice as `(start, stop, step)`.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any, TypeAlias

from dualopt.eager import shapes
from dualopt.eager.arguments import checked
from dualopt.eager.dispatch import apply, apply_all
from dualopt.eager.op import Inferred, Op, each, in_shape_to
from dualopt.eager.ops.creation import full_beside
from dualopt.eager.ops.layout import EXPAND, unsqueeze
from dualopt.eager.ops.operands import Operand, as_tensor, promoted
from dualopt.eager.shapes import Dim, Shape, Spec, as_axis, as_int, differ, is_known, is_wildcard
from dualopt.eager.tensor import Tensor
from dualopt.kernels.calls import Call, in_turn
from dualopt.kernels.copies import bind_copy, bind_fill
from dualopt.kernels.device import Device
from dualopt.kernels.launch import Array

Key: TypeAlias = tuple[Any, ...]

WHOLE = (None, None, None)


def _part(x: Array, key: Key) -> Array:
    """Return the view that a key names. Bounds and steps shrink, or CuPy overflows."""
    index = list(key)
    for axis, item in enumerate(key):
        if isinstance(item, tuple):
            size, (start, stop, step) = x.shape[axis], item
            index[axis] = slice(*item)
            if item is not WHOLE and max(abs(start or 0), abs(stop or 0), abs(step or 0)) > size:
                at = range(size)[index[axis]]
                step = at.step if len(at) > 1 else 1
                end = at[-1] + (1 if step > 0 else -1) if at else 0
                index[axis] = slice(at[0] if at else 0, None if end < 0 else end, step)
    return x[(*index, ...)]


def _infer_slice(x: Spec, *, key: Key) -> Inferred:
    shape: list[Dim] = []
    for axis, (size, item) in enumerate(zip(x.shape, key, strict=True)):
        if not isinstance(item, tuple):
            if is_known(size, item) and not -size <= item < size:
                raise IndexError(f"index {item} is out of range for axis {axis} of size {size}")
        elif all(bound is None for bound in item):
            shape.append(size)
        elif is_known(size, *(bound for bound in item if bound is not None)):
            shape.append(len(range(*slice(*item).indices(size))))
        else:
            shape.append(None)
    return tuple(shape), x.dtype


def _bind_unslice(device: Device, out: Array, g: Array, *, key: Key, to: Shape) -> Call:
    copy = bind_copy(device, _part(out, key), g)
    return copy if g.size == out.size else in_turn(bind_fill(device, out, 0), copy)


UNSLICE: Op = Op(
    "unslice",
    in_shape_to,
    gradient=each(lambda g, out, x, key, to: apply(SLICE, g, key=key)),
    bind=_bind_unslice,
)
SLICE: Op = Op(
    "slice",
    _infer_slice,
    gradient=each(lambda g, out, x, key: apply(UNSLICE, g, key=key, to=x._shape)),
    view=lambda device, shape, x, key: _part(x, key),
)


def sliced(x: Tensor, axis: int, item: Any) -> Tensor:
    """Return the view that one item of a key names along an axis."""
    return apply(SLICE, x, key=tuple(item if at == axis else WHOLE for at in range(x.ndim)))


def _infer_concat(*parts: Spec, axis: int) -> Inferred:
    first = parts[0].shape
    for part in parts:
        others = [at for at in range(len(first)) if at != axis]
        if len(part.shape) != len(first) or any(differ(part.shape[at], first[at]) for at in others):
            raise ValueError(f"shapes {first} and {part.shape} differ outside axis {axis}")
    sizes = [part.shape[axis] for part in parts]
    length = sum(sizes) if is_known(*sizes) else None
    return (*first[:axis], length, *first[axis + 1 :]), parts[0].dtype


def _bind_concat(device: Device, out: Array, *parts: Array, axis: int) -> Call:
    start, calls = 0, []
    for part in parts:
        place = out[(slice(None),) * axis + (slice(start, start + part.shape[axis]),)]
        calls.append(bind_copy(device, place, part))
        start += part.shape[axis]
    return in_turn(*calls)


def _concat_gradient(k: int, g: Tensor, out: Tensor, *parts: Tensor, axis: int) -> Tensor:
    start = shapes.total([part._shape[axis] for part in parts[:k]])
    return sliced(g, axis, (start, start + parts[k]._shape[axis], None))


CONCAT = Op("concat", _infer_concat, gradient=_concat_gradient, bind=_bind_concat)


def _parts(x: Sequence[Operand]) -> list[Tensor]:
    if isinstance(x, Tensor) or len(x) == 0:
        raise ValueError(f"concat and stack take a list of at least one tensor, got {x!r}")
    beside = next((part for part in x if isinstance(part, Tensor)), None)
    return promoted(*(as_tensor(part, beside) for part in x))


@checked
def concat(x: Sequence[Operand], axis: int = 0, name: str | None = None) -> Tensor:
    """Join tensors along one of their axes."""
    parts = _parts(x)
    return apply(CONCAT, *parts, axis=as_axis(axis, parts[0].ndim))


@checked
def stack(x: Sequence[Operand], axis: int = 0, name: str | None = None) -> Tensor:
    """Join tensors of one shape along a new axis."""
    return concat([unsqueeze(part, axis) for part in _parts(x)], axis)


def _check_sizes(x: Spec, axis: int, sizes: Shape) -> None:
    if differ(sum(sizes), x.shape[axis]) or any(is_known(size) and size < 0 for size in sizes):
        raise ValueError(f"an axis of size {x.shape[axis]} cannot be cut into sizes {list(sizes)}")


def _infer_section(x: Spec, *, key: Key, axis: int, sizes: Shape) -> Inferred:
    _check_sizes(x, axis, sizes)
    return _infer_slice(x, key=key)


# One section, which knows its siblings' sizes. Only saved programs still have it.
Op("split", _infer_section, view=lambda device, shape, x, key, **attrs: _part(x, key))


def _infer_sections(x: Spec, *, axis: int, sizes: Shape) -> list[Inferred]:
    _check_sizes(x, as_axis(axis, len(x.shape)), sizes)
    before, after = x.shape[:axis], x.shape[axis:][1:]
    return [((*before, size if is_known(size) else None, *after), x.dtype) for size in sizes]


def _sections(device: Device, shapes: Any, x: Array, *, axis: int, sizes: Shape) -> list[Array]:
    whole = (slice(None),) * (axis % x.ndim)
    return [x[(*whole, slice(*ends))] for ends in pairwise(accumulate(sizes, initial=0))]


def _sections_gradient(
    wanted: Any, grads: Sequence[Tensor | None], outs: Sequence[Tensor], x: Tensor, **attrs: Any
) -> list[Tensor]:
    def zeros(size: Dim) -> Tensor:
        shape = (*x._shape[:axis], size, *x._shape[axis + 1 :])
        return apply(EXPAND, full_beside(x, (), 0), to=shape)

    axis = attrs["axis"]
    sized = zip(grads, attrs["sizes"], strict=True)
    return [apply(CONCAT, *(zeros(size) if g is None else g for g, size in sized), axis=axis)]


SECTIONS = Op(
    "sections", _infer_sections, view=_sections, several=True, gradients=_sections_gradient
)


@checked
def split(
    x: Tensor, num_or_sections: int | Sequence[int], axis: int = 0, name: str | None = None
) -> list[Tensor]:
    """Cut `x` into views: a number of equal ones, or ones of given sizes. One size may be -1."""
    axis = as_axis(axis, x.ndim)
    total = x._shape[axis]
    if isinstance(num_or_sections, Sequence):
        given = [as_int(size, "a section's size") for size in num_or_sections]
        rest = total - sum(size for size in given if not is_wildcard(size))
        sizes = tuple(rest if is_wildcard(size) else size for size in given)
    else:
        pieces = as_int(num_or_sections, "the number of sections")
        sizes = tuple(total // pieces for _ in range(pieces))
    if not sizes:
        raise ValueError(f"split needs at least one section, got {num_or_sections!r}")
    return list(apply_all(SECTIONS, x, axis=axis, sizes=sizes))
