"""Pooling of images, and its gradients, as ops."""

from collections.abc import Callable, Sequence
from typing import Any

from dualopt.eager.dispatch import apply
from dualopt.eager.op import Inferred, Op, each, in_shape_to
from dualopt.eager.ops.indexing import take_along_axis
from dualopt.eager.ops.layout import flatten, reshape_to
from dualopt.eager.ops.windows import Geometry, image_shape, image_sizes, slides_of, window_counts
from dualopt.eager.shapes import Shape, Spec, is_known
from dualopt.eager.tensor import Tensor
from dualopt.kernels.calls import Call
from dualopt.kernels.device import Device
from dualopt.kernels.dtypes import INT32
from dualopt.kernels.launch import Array
from dualopt.kernels.pooling import Divisor, Pooling
from dualopt.kernels.windows import Tiling, Windows


def _infer(x: Spec, *, geometry: Geometry, channels_last: bool, **counting: Any) -> Inferred:
    batch, channels, *sizes = image_sizes(x, channels_last)
    counts = window_counts(geometry, tuple(sizes))
    return image_shape(batch, channels, counts, channels_last), x.dtype


def _sliding(
    device: Device,
    x: Array,
    *,
    geometry: Geometry,
    channels_last: bool,
    padded: bool = False,
    divisor: float | None = None,
) -> tuple[Pooling, Divisor]:
    windows = Windows(*slides_of(geometry), *image_sizes(x, channels_last)[2:])
    return Pooling(device, windows, channels_last), Divisor(padded, divisor)


def _infer_max(x: Spec, **attrs: Any) -> tuple[Inferred, Inferred]:
    shape, dtype = _infer(x, **attrs)
    height, width = image_sizes(x, attrs["channels_last"])[2:]
    if is_known(height, width) and height * width > 2**31:
        raise ValueError(f"positions in an image of {height} by {width} do not fit an int32")
    return (shape, dtype), (shape, INT32)


def _bind_max(device: Device, out: tuple[Array, Array], x: Array, **attrs: Any) -> Call:
    return _sliding(device, x, **attrs)[0].largest(*out, x)


def _bind_max_gradient(
    device: Device, out: Array, g: Array, winners: Array, *, to: Shape, **attrs: Any
) -> Call:
    return _sliding(device, out, **attrs)[0].largest_gradient(out, g, winners)


def _max_gradients(
    wanted: Sequence[bool], grads: Sequence[Tensor], outs: Sequence[Tensor], x: Tensor, **attrs: Any
) -> list[Tensor]:
    return [apply(_MAX_GRAD, grads[0], outs[1], to=x._shape, **attrs)]


def _at_winners(
    k: int, g: Tensor, out: Tensor, first: Tensor, winners: Tensor, **attrs: Any
) -> Tensor:
    axis = 1 if attrs["channels_last"] else 2
    planes, places = (flatten(x, axis, axis + 1) for x in (g, winners))
    return reshape_to(take_along_axis(planes, places, axis), first._shape)


_MAX_GRAD = Op("max_pool2d_grad", in_shape_to, gradient=_at_winners, bind=_bind_max_gradient)
MAX_POOL = Op(
    "max_pool2d", _infer_max, bind=_bind_max, several=True, saves=1, gradients=_max_gradients
)
"""Gives each window's first largest value, and its position in the flattened image."""


def _mean_op(
    name: str, infer: Callable[..., Inferred], describe: Callable[..., tuple[Pooling, Divisor]]
) -> Op:
    def bind(device: Device, out: Array, x: Array, **attrs: Any) -> Call:
        pooling, divisor = describe(device, x, **attrs)
        return pooling.mean(out, x, divisor)

    def bind_gradient(device: Device, out: Array, g: Array, *, to: Shape, **attrs: Any) -> Call:
        pooling, divisor = describe(device, out, **attrs)
        return pooling.mean_gradient(out, g, divisor)

    second = each(lambda g, out, first, to, **attrs: apply(op, g, **attrs))
    slope = Op(f"{name}_grad", in_shape_to, gradient=second, bind=bind_gradient)
    gradient = each(lambda g, out, x, **attrs: apply(slope, g, to=x._shape, **attrs))
    op: Op = Op(name, infer, gradient=gradient, bind=bind)
    return op


def _counts(sizes: Sequence[Any], counts: Sequence[int | None]) -> Shape:
    return tuple(size if n is None else n for size, n in zip(sizes, counts, strict=True))


def _infer_adaptive(x: Spec, *, counts: Sequence[int | None], channels_last: bool) -> Inferred:
    batch, channels, *sizes = image_sizes(x, channels_last)
    return image_shape(batch, channels, _counts(sizes, counts), channels_last), x.dtype


def _tiling(
    device: Device, x: Array, *, counts: Sequence[int | None], channels_last: bool
) -> tuple[Pooling, Divisor]:
    sizes = image_sizes(x, channels_last)[2:]
    down, across = map(Tiling, _counts(sizes, counts))
    return Pooling(device, Windows(down, across, *sizes), channels_last), Divisor()


AVG_POOL = _mean_op("avg_pool2d", _infer, _sliding)
ADAPTIVE_AVG_POOL = _mean_op("adaptive_avg_pool2d", _infer_adaptive, _tiling)
