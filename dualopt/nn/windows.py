"""The options of windows that slide over images, as users give them."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from dualopt.eager.ops.windows import Geometry
from dualopt.eager.shapes import as_int
from dualopt.eager.tensor import Tensor
from dualopt.options import one_of, positive

Size: TypeAlias = int | Sequence[int]
Padding: TypeAlias = str | int | Sequence[int] | Sequence[Sequence[int]]


def pair(name: str, given: Size) -> tuple[int, int]:
    """Return a size for the height and one for the width."""
    both = list(given) if isinstance(given, Sequence) else [given, given]
    if len(both) != 2:
        raise ValueError(f"{name} must be an integer or a pair of them, got {given!r}")
    return positive(name, both[0]), positive(name, both[1])


def _margins(padding: Padding, data_format: str) -> list[Any]:
    if isinstance(padding, str):
        return [
            None if one_of("padding", padding.upper(), "SAME", "VALID") == "SAME" else (0, 0)
        ] * 2
    given: Any = np.asarray(padding, object)
    if given.shape == (4, 2):
        spatial = np.array([letter in "HW" for letter in data_format])
        given = given if given[~spatial].any() else given[spatial].reshape(4)
    sizes = [as_int(size, "padding") for size in given.flat]
    if given.shape not in ((), (2,), (4,)) or min(sizes) < 0:
        raise ValueError(
            "padding must be 'SAME', 'VALID', or sizes of at least 0: one, [height, width], [top, "
            f"bottom, left, right], or a pair for each axis that pads only H and W; got {padding!r}"
        )
    top, bottom, left, right = np.repeat(sizes, 4 // len(sizes)).tolist()
    return [(top, bottom), (left, right)]


def window(
    kernel: Size,
    stride: Size,
    padding: Padding,
    data_format: str,
    dilation: Size = 1,
    ceil: bool = False,
) -> Geometry:
    """Return the geometry that the user's options describe."""
    margins = _margins(padding, one_of("data_format", data_format, "NCHW", "NHWC"))
    sizes = (pair("kernel_size", kernel), pair("stride", stride), pair("dilation", dilation))
    return tuple(zip(*sizes, margins, [bool(ceil)] * 2, strict=True))


def is_channels_last(x: Tensor, data_format: str) -> bool:
    """Return whether images are "NHWC", and raise if they are no images."""
    if x.ndim != 4:
        raise ValueError(f"images in {data_format} have 4 axes, got shape {x._shape}")
    return one_of("data_format", data_format, "NCHW", "NHWC") == "NHWC"
