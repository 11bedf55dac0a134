"""Pooling of images: the largest value or the mean of each window."""

import math
from collections.abc import Sequence
from typing import Any

from dualopt.eager.arguments import checked
from dualopt.eager.autocast import casting
from dualopt.eager.dispatch import apply
from dualopt.eager.op import Op, each
from dualopt.eager.ops.arithmetic import equal, where
from dualopt.eager.ops.creation import cast
from dualopt.eager.ops.indexing import positions_along
from dualopt.eager.ops.layout import flatten, reshape_to, unsqueeze
from dualopt.eager.ops.operands import as_float
from dualopt.eager.ops.reductions import MAX, argmax
from dualopt.eager.ops.slicing import concat
from dualopt.eager.tensor import Tensor
from dualopt.kernels.dtypes import INT32, compute_dtype
from dualopt.nn.activations import Bound
from dualopt.nn.windows import (
    Padding,
    Size,
    Window,
    channels_first,
    in_format,
    unfold,
    window,
    window_sizes,
)
from dualopt.options import one_of, positive


def _geometry(kernel: Size, stride: Size | None, padding: Padding, ceil: bool, form: str) -> Window:
    geometry = window(kernel, kernel if stride is None else stride, padding, form, ceil=ceil)
    if any(max(margins or [0]) >= size for size, _, _, margins, _ in geometry):
        raise ValueError(f"padding, {padding!r}, must be less than kernel_size, {kernel!r}")
    return geometry


def _winners(windows: Tensor) -> Tensor:
    """Return whether each value is the first largest of its window, which lies along axis 1."""
    places = reshape_to(positions_along(windows._shape[1], windows), (-1, 1, 1, 1))
    return equal(places, argmax(windows, 1, keepdim=True))


_FIRST_MAX = Op(
    "first_max",
    MAX.infer,
    MAX.forward,
    each(lambda g, out, x, **attrs: where(_winners(x), unsqueeze(g, 1), 0)),
)


@checked
def max_pool2d(
    x: Tensor,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Padding = 0,
    return_mask: bool = False,
    ceil_mode: bool = False,
    data_format: str = "NCHW",
    name: str | None = None,
) -> Any:
    """Return each window's largest value. Of equal ones, the first gets the gradient.

    Args:
        stride: By default, `kernel_size`.
        return_mask: Whether to return, too, each value's position in its flattened image.
        ceil_mode: Whether a last window may overhang the padding.

    >>> nn.functional.max_pool2d(dualopt.arange(8.0).reshape([1, 1, 2, 4]), 2).tolist()
    [[[[5.0, 7.0]]]]
    """
    geometry = _geometry(kernel_size, stride, padding, ceil_mode, data_format)
    images = channels_first(as_float(x), data_format)
    with casting(None):
        windows = flatten(unfold(images, geometry, -math.inf), 1, 2)
        largest = in_format(apply(_FIRST_MAX, windows, axes=(1,), keepdim=False), data_format)
    if not return_mask:
        return largest
    height, width = images._shape[2:]
    numbers = reshape_to(positions_along(height * width, images), (1, 1, height, width))
    found = where(_winners(windows), flatten(unfold(numbers, geometry), 1, 2), 0).sum(1)
    return largest, cast(in_format(found, data_format), INT32)


@checked
def avg_pool2d(
    x: Tensor,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
    exclusive: bool = True,
    divisor_override: float | None = None,
    data_format: str = "NCHW",
    name: str | None = None,
) -> Tensor:
    """Return each window's mean. The other options are those of `max_pool2d`.

    Args:
        exclusive: Whether the padding is left out of a window's count.
        divisor_override: A number by which to divide each window's sum instead.

    >>> nn.functional.avg_pool2d(dualopt.arange(8.0).reshape([1, 1, 2, 4]), 2).tolist()
    [[[[2.5, 4.5]]]]
    """
    geometry = _geometry(kernel_size, stride, padding, ceil_mode, data_format)
    if divisor_override is not None and not divisor_override > 0:
        raise ValueError(f"divisor_override must be above 0, got {divisor_override!r}")
    given = channels_first(as_float(x), data_format)
    images = cast(given, compute_dtype(given._dtype))
    divisor = divisor_override or window_sizes(images, geometry, padded=not exclusive)
    with casting(None):
        means = unfold(images, geometry).sum([1, 2]) / divisor
        return in_format(cast(means, given._dtype), data_format)


@checked
def adaptive_avg_pool2d(
    x: Tensor,
    output_size: int | Sequence[int | None],
    data_format: str = "NCHW",
    name: str | None = None,
) -> Tensor:
    """Return the means of windows that tile each image as evenly as they can. None keeps a size.

    >>> x = dualopt.arange(3.0).reshape([1, 1, 1, 3])
    >>> nn.functional.adaptive_avg_pool2d(x, [1, 2]).tolist()
    [[[[0.5, 1.5]]]]
    """
    channels_first(x, one_of("data_format", data_format, "NCHW", "NHWC"))
    wanted = list(output_size) if isinstance(output_size, Sequence) else [output_size] * 2
    if len(wanted) != 2:
        raise ValueError(f"output_size must be an integer or a pair, got {output_size!r}")
    for letter, given in zip("HW", wanted, strict=True):
        if given is not None:
            axis, n = data_format.index(letter), positive("output_size", given)
            size, before = x._shape[axis], (slice(None),) * axis
            parts = (x[(*before, slice(k * size // n, -(-(k + 1) * size // n)))] for k in range(n))
            x = concat([part.mean(axis, keepdim=True) for part in parts], axis)
    return x


class MaxPool2D(Bound):
    """`functional.max_pool2d` as a layer."""

    @checked
    def __init__(
        self,
        kernel_size: Size,
        stride: Size | None = None,
        padding: Padding = 0,
        return_mask: bool = False,
        ceil_mode: bool = False,
        data_format: str = "NCHW",
        name: str | None = None,
    ) -> None:
        _geometry(kernel_size, stride, padding, ceil_mode, data_format)
        sizes = {"kernel_size": kernel_size, "stride": stride, "padding": padding}
        super().__init__(
            max_pool2d,
            **sizes,
            return_mask=return_mask,
            ceil_mode=ceil_mode,
            data_format=data_format,
        )


class AvgPool2D(Bound):
    """`functional.avg_pool2d` as a layer."""

    @checked
    def __init__(
        self,
        kernel_size: Size,
        stride: Size | None = None,
        padding: Padding = 0,
        ceil_mode: bool = False,
        exclusive: bool = True,
        divisor_override: float | None = None,
        data_format: str = "NCHW",
        name: str | None = None,
    ) -> None:
        _geometry(kernel_size, stride, padding, ceil_mode, data_format)
        sizes = {"kernel_size": kernel_size, "stride": stride, "padding": padding}
        counting = {"exclusive": exclusive, "divisor_override": divisor_override}
        super().__init__(
            avg_pool2d, **sizes, ceil_mode=ceil_mode, **counting, data_format=data_format
        )


class AdaptiveAvgPool2D(Bound):
    """`functional.adaptive_avg_pool2d` as a layer."""

    @checked
    def __init__(
        self,
        output_size: int | Sequence[int | None],
        data_format: str = "NCHW",
        name: str | None = None,
    ) -> None:
        super().__init__(adaptive_avg_pool2d, output_size=output_size, data_format=data_format)
