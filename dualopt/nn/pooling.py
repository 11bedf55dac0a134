"""Pooling of images: the largest value or the mean of each window."""

from collections.abc import Sequence
from typing import Any

from dualopt.eager.arguments import checked
from dualopt.eager.autocast import cast_for, without_casts
from dualopt.eager.dispatch import apply, apply_all
from dualopt.eager.ops.operands import as_float
from dualopt.eager.ops.pooling import ADAPTIVE_AVG_POOL, AVG_POOL, MAX_POOL
from dualopt.eager.ops.windows import Geometry
from dualopt.eager.tensor import Tensor
from dualopt.nn.activations import Bound
from dualopt.nn.windows import Padding, Size, is_channels_last, window
from dualopt.options import positive


def _geometry(
    kernel: Size, stride: Size | None, padding: Padding, ceil: bool, form: str
) -> Geometry:
    geometry = window(kernel, kernel if stride is None else stride, padding, form, ceil=ceil)
    if any(max(margins or [0]) >= size for size, _, _, margins, _ in geometry):
        raise ValueError(f"padding, {padding!r}, must be less than kernel_size, {kernel!r}")
    return geometry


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
    last = is_channels_last(x, data_format)
    with without_casts():
        largest, mask = apply_all(MAX_POOL, as_float(x), geometry=geometry, channels_last=last)
    return (largest, mask) if return_mask else largest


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
    last, divisor = is_channels_last(x, data_format), divisor_override and float(divisor_override)
    counting: dict[str, Any] = {"padded": not exclusive, "divisor": divisor}
    with without_casts():
        return apply(AVG_POOL, as_float(x), geometry=geometry, channels_last=last, **counting)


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
    last = is_channels_last(x, data_format)
    wanted = list(output_size) if isinstance(output_size, Sequence) else [output_size] * 2
    if len(wanted) != 2:
        raise ValueError(f"output_size must be an integer or a pair, got {output_size!r}")
    counts = tuple(None if given is None else positive("output_size", given) for given in wanted)
    if counts == (None, None):
        return x
    if counts == (1, 1):  # a reduction needs no gathering
        return x.mean([1, 2] if last else [2, 3], keepdim=True)
    (images,) = cast_for("mean", as_float(x))
    with without_casts():
        return apply(ADAPTIVE_AVG_POOL, images, counts=counts, channels_last=last)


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
