"""Convolution of images."""

import math
from typing import Any

import numpy as np

from dualopt.eager.arguments import checked
from dualopt.eager.autocast import cast_for, without_casts
from dualopt.eager.dispatch import apply
from dualopt.eager.ops.convolution import CONV2D
from dualopt.eager.ops.indexing import gather
from dualopt.eager.ops.layout import reshape_to
from dualopt.eager.ops.operands import as_float, promoted
from dualopt.eager.ops.windows import slides_of
from dualopt.eager.parameter import Parameter
from dualopt.eager.shapes import differ
from dualopt.eager.tensor import Tensor
from dualopt.kernels.dtypes import DTypeLike
from dualopt.kernels.places import PlaceLike
from dualopt.nn.initializer import Normal
from dualopt.nn.layer import Layer
from dualopt.nn.parameters import AttrLike
from dualopt.nn.windows import Padding, Size, is_channels_last, pair, window
from dualopt.options import one_of, positive

_PADDING_MODES = {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}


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
    outputs, inputs, *kernel = weight._shape
    geometry = window(kernel, stride, padding, data_format, dilation)
    last = is_channels_last(x, data_format)
    channels = x._shape[3 if last else 1]
    if differ(channels, inputs * positive("groups", groups)) or outputs % groups:
        raise ValueError(
            f"conv2d: shape {x._shape} in {data_format} has {channels} channels, which do "
            f"not fit a weight of shape {weight._shape} in {groups} group(s)"
        )
    if bias is not None and bias._shape != (outputs,):
        raise ValueError(f"conv2d: the bias must have shape ({outputs},), got {bias._shape}")
    images, weight, *shift = cast_for(
        "conv2d", as_float(x), weight, *([] if bias is None else [bias])
    )
    attrs: dict[str, Any] = {"geometry": geometry, "groups": int(groups), "channels_last": last}
    with without_casts():
        images, weight = promoted(images, weight)
        if not shift or shift[0]._dtype == images._dtype:
            return apply(CONV2D, images, weight, *shift, **attrs)
        along = shift[0] if last else reshape_to(shift[0], (outputs, 1, 1))
        return apply(CONV2D, images, weight, **attrs) + along


class Conv2D(Layer):
    """`functional.conv2d`, with a weight drawn from `N(0, 2 / (in_channels * kernel area))`.

    Args:
        padding_mode: "zeros", or, for images of fixed sizes, "reflect", "replicate" or "circular".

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
        super().__init__("conv2d", dtype)
        channels = (positive("in_channels", in_channels), positive("out_channels", out_channels))
        if math.gcd(*channels) % positive("groups", groups):
            raise ValueError(f"groups, {groups}, must divide both numbers of channels, {channels}")
        if weight_attr is False:
            raise ValueError("weight_attr must not be False: only the bias can be left out")
        self._geometry = window(kernel_size, stride, padding, data_format, dilation)
        self._stride, self._padding, self._dilation = stride, padding, dilation
        self._groups, self._data_format = groups, data_format
        self._padding_mode = one_of("padding_mode", padding_mode, "zeros", *_PADDING_MODES)
        kernel = pair("kernel_size", kernel_size)
        spread = Normal(0.0, math.sqrt(2 / (in_channels * math.prod(kernel))))
        self.weight: Parameter = self.create_parameter(
            [out_channels, in_channels // groups, *kernel], weight_attr, None, False, spread, device
        )
        self.bias: Parameter | None = self.create_parameter(
            [out_channels], bias and bias_attr, is_bias=True, device=device
        )

    def _padded(self, x: Tensor) -> Tensor:
        sizes = x._shape[1:3] if is_channels_last(x, self._data_format) else x._shape[2:]
        slides = slides_of(self._geometry)
        for letter, size, slide in zip("HW", map(int, sizes), slides, strict=True):
            mode = _PADDING_MODES[self._padding_mode]
            taken = np.pad(np.arange(size), slide.margins(size), mode)  # type: ignore[call-overload]
            x = gather(x, taken, self._data_format.index(letter))
        return x

    def forward(self, x: Tensor) -> Tensor:
        x, padding = (x, self._padding) if self._padding_mode == "zeros" else (self._padded(x), 0)
        options = (self._stride, padding, self._dilation, self._groups, self._data_format)
        return conv2d(x, self.weight, self.bias, *options)

    def extra_repr(self) -> str:
        outputs, inputs, *kernel = self.weight.shape
        sizes = f"{inputs * self._groups}, {outputs}, kernel_size={kernel}"
        return f"{sizes}, stride={self._stride}, padding={self._padding!r}"
