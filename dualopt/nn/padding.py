"""Padding a tensor's edges with a constant, or with its own values."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from dualopt.eager.arguments import checked
from dualopt.eager.dispatch import apply
from dualopt.eager.ops.creation import full_beside
from dualopt.eager.ops.indexing import gather, getitem
from dualopt.eager.ops.layout import EXPAND, reshape_to
from dualopt.eager.ops.operands import as_tensor
from dualopt.eager.ops.ranges import check_number
from dualopt.eager.ops.slicing import concat
from dualopt.eager.shapes import Dim, as_int, is_known
from dualopt.eager.tensor import Tensor
from dualopt.kernels.caller import users_frame
from dualopt.kernels.dtypes import FLOATS
from dualopt.nn.activations import Bound
from dualopt.nn.windows import FORMATS, spatial_axes
from dualopt.options import one_of

MODES = {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}
"""The modes that copy the tensor's own values, and NumPy's names for them."""


def _cut(x: Tensor, axis: int, part: slice) -> Tensor:
    return getitem(x, (*[slice(None)] * axis, part))


def _margin(x: Tensor, axis: int, width: Dim, mode: str, value: float, *, leading: bool) -> Tensor:
    shape = (*x._shape[:axis], width, *x._shape[axis + 1 :])
    if mode == "constant":
        return apply(EXPAND, full_beside(x, (), value), to=shape)
    if mode == "replicate":
        return apply(EXPAND, _cut(x, axis, slice(0, 1) if leading else slice(-1, None)), to=shape)
    if mode == "reflect":
        part = slice(width, 0, -1) if leading else slice(-2, -2 - width, -1)
    else:
        part = slice(x._shape[axis] - width, None) if leading else slice(0, width)
    return reshape_to(_cut(x, axis, part), shape)  # fails in a run whose free axis is too short


def extended(x: Tensor, axis: int, before: Dim, after: Dim, mode: str, value: float = 0) -> Tensor:
    """Return `x` with margins at both ends of one axis."""
    size = x._shape[axis]
    if mode != "constant" and is_known(size, before, after) and not size and (before or after):
        raise ValueError(f"mode {mode!r} cannot pad the empty axis {axis} of shape {x._shape}")
    repeats = mode in ("reflect", "circular") and is_known(size, before, after)
    if repeats and max(before, after) > max(size - (mode == "reflect"), 0):  # more than one copy
        return gather(x, np.pad(np.arange(size), (before, after), MODES[mode]), axis)  # type: ignore[call-overload]
    first, last = (
        [] if width == 0 else [_margin(x, axis, width, mode, value, leading=leading)]
        for width, leading in ((before, True), (after, False))
    )
    return concat([*first, x, *last], axis) if first or last else x


def _padded(x: Tensor, axis: int, widths: Sequence[Dim], mode: str, value: float) -> Tensor:
    size = x._shape[axis]
    added, length = [width * (width > 0) for width in widths], size + widths[0] + widths[1]
    if is_known(length):
        if length < 0:
            raise ValueError(f"pad: {list(widths)} cuts more than the {size} items of axis {axis}")
        if mode == "reflect" and any(added) and size <= max(added):
            raise ValueError(
                f"pad: {list(widths)} in mode {mode!r} needs at least {max(added) + 1} items on "
                f"axis {axis}, got shape {x._shape}"
            )
    x = extended(x, axis, added[0], added[1], mode, value)
    if is_known(*widths) and min(widths) >= 0:
        return x
    start = added[0] - widths[0]
    shape = (*x._shape[:axis], length, *x._shape[axis + 1 :])
    # `expand` fails in a run that cuts more than its free axis has.
    return apply(EXPAND, _cut(x, axis, slice(start, start + length)), to=shape)


def _axes(x: Tensor, pairs: int, mode: str, data_format: str | None, from_left: bool) -> list[int]:
    """Return the axis that each pair of widths pads."""
    if data_format is not None:
        one_of("data_format", data_format, *FORMATS)
    if mode == "constant" and pairs != x.ndim - 2:
        if pairs > x.ndim:
            raise ValueError(f"pad has {pairs} pairs of widths, too many for shape {x._shape}")
        axes = list(range(x.ndim))
        return axes if pairs == x.ndim and from_left else axes[::-1][:pairs]
    if pairs != x.ndim - 2:
        raise ValueError(
            f"pad in mode {mode!r} takes a pair of widths for each axis but the batch and the "
            f"channels, got {pairs} pairs for shape {x._shape}"
        )
    return list(range(2, x.ndim) if data_format is None else spatial_axes(x, data_format))[::-1]


@checked
def pad(
    x: Tensor,
    pad: Sequence[int] | Tensor,
    mode: str = "constant",
    value: float = 0.0,
    data_format: str | None = None,
    pad_from_left_axis: bool = True,
    name: str | None = None,
) -> Tensor:
    """Return `x` with margins added at the ends of its axes. A negative width cuts instead.

    Args:
        pad: Widths in pairs, `(before, after)`. With a pair for each axis but two, they pad the
            spatial axes of `data_format`, the last one first: `[left, right, top, bottom]`. Mode
            "constant" also takes a pair for every axis, or pairs for the last axes, the last first.
        mode: "constant" fills with `value`, "reflect" mirrors about the edge, "replicate" repeats
            the edge, and "circular" wraps around.
        data_format: "NCL", "NCHW", "NCDHW", or one of them with "C" last. None is channels first.
        pad_from_left_axis: With a pair for every axis, whether the first pads the first axis.

    >>> x = dualopt.to_tensor([[[1, 2, 3]]])
    >>> nn.functional.pad(x, [1, 2]).tolist(), nn.functional.pad(x, [1, 2], "reflect").tolist()
    ([[[0, 1, 2, 3, 0, 0]]], [[[2, 1, 2, 3, 2, 1]]])
    """
    x, mode = as_tensor(x), one_of("mode", mode, "constant", *MODES)
    listed: Any = pad.tolist() if isinstance(pad, Tensor | np.ndarray) else pad
    if not isinstance(listed, Sequence) or len(listed) % 2:
        raise ValueError(f"pad must be a list of widths in pairs, (before, after), got {listed!r}")
    widths = [as_int(width, "each width in pad") for width in listed]
    if mode != "constant" and value != 0:
        unused = f"pad does not use value={value!r} in mode {mode!r}, only in mode 'constant'"
        warnings.warn(unused, stacklevel=users_frame()[1])
    if x._dtype not in FLOATS and not float(value).is_integer():
        raise ValueError(f"pad: value must be a whole number for {x.dtype.name}, got {value!r}")
    value = float(value) if x._dtype in FLOATS else int(value)
    check_number(value, x._dtype, "value")
    for at, axis in enumerate(_axes(x, len(widths) // 2, mode, data_format, pad_from_left_axis)):
        x = _padded(x, axis, widths[2 * at : 2 * at + 2], mode, value)
    return x


class _Pad(Bound):
    def __init__(self, axes: int, padding: Any, mode: str, value: float, data_format: str) -> None:
        widths = np.asarray(padding).tolist()
        widths = widths if isinstance(widths, list) else [widths] * 2 * axes
        if len(widths) != 2 * axes:
            raise ValueError(f"padding must be one width or {2 * axes}, got {padding!r}")
        one_of("mode", mode, "constant", *MODES)
        super().__init__(pad, pad=widths, mode=mode, value=value, data_format=data_format)

    def forward(self, x: Tensor) -> Tensor:
        spatial_axes(x, self._options["data_format"])
        return super().forward(x)


class Pad1D(_Pad):
    """`functional.pad` of sequences, by one width or by `[left, right]`."""

    @checked
    def __init__(
        self,
        padding: int | Sequence[int],
        mode: str = "constant",
        value: float = 0.0,
        data_format: str = "NCL",
        name: str | None = None,
    ) -> None:
        super().__init__(1, padding, mode, value, one_of("data_format", data_format, "NCL", "NLC"))


class Pad2D(_Pad):
    """`functional.pad` of images, by one width or by `[left, right, top, bottom]`.

    >>> nn.Pad2D([1, 1, 0, 2], "replicate")(dualopt.ones([5, 3, 8, 8])).shape
    [5, 3, 10, 10]
    """

    @checked
    def __init__(
        self,
        padding: int | Sequence[int],
        mode: str = "constant",
        value: float = 0.0,
        data_format: str = "NCHW",
        name: str | None = None,
    ) -> None:
        layout = one_of("data_format", data_format, "NCHW", "NHWC")
        super().__init__(2, padding, mode, value, layout)
