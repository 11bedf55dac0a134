"""Convolution of images and of sequences."""

import math
from collections.abc import Callable
from typing import Any

from dualopt.eager.arguments import checked
from dualopt.eager.autocast import cast_for, without_casts
from dualopt.eager.dispatch import apply
from dualopt.eager.ops.convolution import CONV2D
from dualopt.eager.ops.layout import reshape_to, squeeze, unsqueeze
from dualopt.eager.ops.operands import as_float, promoted
from dualopt.eager.ops.windows import Geometry
from dualopt.eager.parameter import Parameter
from dualopt.eager.shapes import differ
from dualopt.eager.tensor import Tensor
from dualopt.kernels.dtypes import DTypeLike
from dualopt.kernels.places import PlaceLike
from dualopt.kernels.windows import Slide
from dualopt.nn.initializer import Normal
from dualopt.nn.layer import Layer
from dualopt.nn.padding import MODES, extended
from dualopt.nn.parameters import AttrLike
from dualopt.nn.windows import (
    Padding,
    Size,
    as_row,
    is_channels_last,
    row_format,
    row_padding,
    row_size,
    spatial_axes,
    window,
)
from dualopt.options import one_of, positive


def _check_channels(
    owner: str, x: Tensor, weight: Tensor, bias: Tensor | None, groups: int, data_format: str
) -> None:
    (outputs, inputs, *_), channels = weight._shape, x._shape[data_format.index("C")]
    if differ(channels, inputs * positive("groups", groups)) or outputs % groups:
        raise ValueError(
            f"{owner}: shape {x._shape} in {data_format} has {channels} channels, which do "
            f"not fit a weight of shape {weight._shape} in {groups} group(s)"
        )
    if bias is not None and bias._shape != (outputs,):
        raise ValueError(f"{owner}: the bias must have shape ({outputs},), got {bias._shape}")


@checked
def conv2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Size = 1,
    padding: Padding = 0,
    dilation: Size = 1,
    groups: int = 1,
    data_format: str = "NCHW",
    name: str | None = None,
) -> Tensor:
    """Return the cross-correlation of images with a weight of `[out, in / groups, height, width]`.

    Args:
        padding: "SAME", "VALID", a size, `[height, width]`, `[top, bottom, left, right]`, or a
            pair for each axis of `x`.

    >>> nn.functional.conv2d(dualopt.ones([1, 1, 2, 3]), dualopt.ones([1, 1, 2, 2])).tolist()
    [[[[4.0, 4.0]]]]
    """
    if weight.ndim != 4:
        raise ValueError(f"conv2d: the weight must have 4 axes, got shape {weight._shape}")
    geometry = window(weight._shape[2:], stride, padding, data_format, dilation)
    last = is_channels_last(x, data_format)
    _check_channels("conv2d", x, weight, bias, groups, data_format)
    images, weight, *shift = cast_for(
        "conv2d", as_float(x), weight, *([] if bias is None else [bias])
    )
    attrs: dict[str, Any] = {"geometry": geometry, "groups": int(groups), "channels_last": last}
    with without_casts():
        images, weight = promoted(images, weight)
        if not shift or shift[0]._dtype == images._dtype:
            return apply(CONV2D, images, weight, *shift, **attrs)
        along = shift[0] if last else reshape_to(shift[0], (weight._shape[0], 1, 1))
        return apply(CONV2D, images, weight, **attrs) + along


def _row_options(
    stride: Size, padding: Padding, dilation: Size, data_format: str
) -> tuple[Size, Padding, str, Size]:
    """Return a sequence's options as those of an image of one row, in the order of `window`."""
    layout = row_format(data_format)
    margins = row_padding(padding, data_format)
    return row_size("stride", stride), margins, layout, row_size("dilation", dilation)


@checked
def conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Size = 1,
    padding: Padding = 0,
    dilation: Size = 1,
    groups: int = 1,
    data_format: str = "NCL",
    name: str | None = None,
) -> Tensor:
    """Return the cross-correlation of sequences with a weight of `[out, in / groups, width]`.

    Args:
        padding: "SAME", "VALID", a size, `[before, after]`, or a pair for each axis of `x`.
        data_format: "NCL" or "NLC".

    >>> x = dualopt.to_tensor([[[1.0, 2.0, 4.0]]])
    >>> nn.functional.conv1d(x, dualopt.ones([1, 1, 2])).tolist()
    [[[3.0, 6.0]]]
    """
    if weight.ndim != 3:
        raise ValueError(f"conv1d: the weight must have 3 axes, got shape {weight._shape}")
    images, axis = as_row(x, data_format)
    _check_channels("conv1d", x, weight, bias, groups, data_format)
    stride, padding, layout, dilation = _row_options(stride, padding, dilation, data_format)
    kernel = unsqueeze(weight, 2)
    return squeeze(conv2d(images, kernel, bias, stride, padding, dilation, groups, layout), axis)


class _Convolution(Layer):
    """What the layers share. `geometry` has an item for each spatial axis."""

    def __init__(
        self,
        geometry: Geometry,
        channels: tuple[int, int],
        options: tuple[Size, Padding, Size, int, str],
        padding_mode: str,
        attrs: tuple[AttrLike, AttrLike],
        device: PlaceLike | None,
        dtype: DTypeLike | None,
    ) -> None:
        super().__init__(f"conv{len(geometry)}d", dtype)
        self._stride, self._padding, self._dilation, self._groups, self._data_format = options
        inputs, outputs = map(positive, ("in_channels", "out_channels"), channels)
        if math.gcd(inputs, outputs) % (groups := positive("groups", self._groups)):
            raise ValueError(f"groups, {groups}, must divide both numbers of channels, {channels}")
        if attrs[0] is False:
            raise ValueError("weight_attr must not be False: only the bias can be left out")
        self._geometry = geometry
        self._padding_mode = one_of("padding_mode", padding_mode, "zeros", *MODES)
        kernel = [size for size, *_ in geometry]
        spread = Normal(0.0, math.sqrt(2 / (inputs * math.prod(kernel))))
        self.weight: Parameter = self.create_parameter(
            [outputs, inputs // groups, *kernel], attrs[0], None, False, spread, device
        )
        self.bias: Parameter | None = self.create_parameter(
            [outputs], attrs[1], is_bias=True, device=device
        )

    def _convolved(self, function: Callable[..., Tensor], x: Tensor) -> Tensor:
        padding = self._padding
        if self._padding_mode != "zeros":
            padding, axes = 0, spatial_axes(x, self._data_format)
            for axis, slide in zip(axes, map(Slide._make, self._geometry), strict=True):
                # Only "SAME" with a stride depends on the size, which may be free otherwise.
                size = 1 if slide.padding or slide.stride == 1 else int(x._shape[axis])
                margins = slide.margins(size)
                x = extended(x, axis, *margins, self._padding_mode)
        options = (self._stride, padding, self._dilation, self._groups, self._data_format)
        return function(x, self.weight, self.bias, *options)

    def extra_repr(self) -> str:
        outputs, inputs, *kernel = self.weight.shape
        sizes = f"{inputs * self._groups}, {outputs}, kernel_size={kernel}"
        return f"{sizes}, stride={self._stride}, padding={self._padding!r}"


class Conv1D(_Convolution):
    """`functional.conv1d`, with a weight drawn from `N(0, 2 / (in_channels * kernel_size))`.

    Args:
        padding_mode: "zeros", "reflect", "replicate" or "circular".

    >>> nn.Conv1D(3, 8, 3, stride=2, padding=1)(dualopt.ones([5, 3, 8])).shape
    [5, 8, 4]
    """

    @checked
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        stride: Size = 1,
        padding: Padding = 0,
        dilation: Size = 1,
        groups: int = 1,
        *,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: PlaceLike | None = None,
        dtype: DTypeLike | None = None,
        weight_attr: AttrLike = None,
        bias_attr: AttrLike = None,
        data_format: str = "NCL",
    ) -> None:
        kernel = row_size("kernel_size", kernel_size)
        geometry = window(kernel, *_row_options(stride, padding, dilation, data_format))[1:]
        options = (stride, padding, dilation, groups, data_format)
        channels, attrs = (in_channels, out_channels), (weight_attr, bias and bias_attr)
        super().__init__(geometry, channels, options, padding_mode, attrs, device, dtype)

    def forward(self, x: Tensor) -> Tensor:
        return self._convolved(conv1d, x)


class Conv2D(_Convolution):
    """`functional.conv2d`, with a weight drawn from `N(0, 2 / (in_channels * kernel area))`.

    Args:
        padding_mode: "zeros", "reflect", "replicate" or "circular".

    >>> nn.Conv2D(3, 8, 3, stride=2, padding=1)(dualopt.ones([5, 3, 8, 8])).shape
    [5, 8, 4, 4]
    """

    @checked
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        stride: Size = 1,
        padding: Padding = 0,
        dilation: Size = 1,
        groups: int = 1,
        *,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: PlaceLike | None = None,
        dtype: DTypeLike | None = None,
        weight_attr: AttrLike = None,
        bias_attr: AttrLike = None,
        data_format: str = "NCHW",
    ) -> None:
        geometry = window(kernel_size, stride, padding, data_format, dilation)
        options = (stride, padding, dilation, groups, data_format)
        channels, attrs = (in_channels, out_channels), (weight_attr, bias and bias_attr)
        super().__init__(geometry, channels, options, padding_mode, attrs, device, dtype)

    def forward(self, x: Tensor) -> Tensor:
        return self._convolved(conv2d, x)
