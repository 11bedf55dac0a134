"""The options of windows that slide over images or sequences, as users give them."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from dualopt.eager.ops.layout import unsqueeze
from dualopt.eager.ops.windows import Geometry
from dualopt.eager.shapes import as_int
from dualopt.eager.tensor import Tensor
from dualopt.options import one_of, positive

Size: TypeAlias = int | Sequence[int]
Padding: TypeAlias = str | int | Sequence[int] | Sequence[Sequence[int]]

FORMATS = ("NCL", "NLC", "NCHW", "NHWC", "NCDHW", "NDHWC")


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


def spatial_axes(x: Tensor, data_format: str) -> list[int]:
    """Return the axes of `x` other than the batch and the channels."""
    if x.ndim != len(one_of("data_format", data_format, *FORMATS)):
        raise ValueError(f"{data_format} has {len(data_format)} axes, got shape {x._shape}")
    return [axis for axis, letter in enumerate(data_format) if letter not in "NC"]


# A sequence is an image of one row. These turn its options into that image's.


def row_format(data_format: str) -> str:
    """Return the image's data format."""
    return one_of("data_format", data_format, "NCL", "NLC").replace("L", "HW")


def as_row(x: Tensor, data_format: str) -> tuple[Tensor, int]:
    """Return sequences as images, and the axis that this adds."""
    (axis,) = spatial_axes(x, one_of("data_format", data_format, "NCL", "NLC"))
    return unsqueeze(x, axis), axis


def row_size(name: str, given: Size) -> tuple[int, int]:
    """Return the height and width of a kernel, a stride or a dilation."""
    sizes = list(given) if isinstance(given, Sequence) else [given]
    if len(sizes) != 1:
        raise ValueError(f"{name} must be an integer or a list of one, got {given!r}")
    return 1, positive(name, sizes[0])


def row_padding(padding: Padding, data_format: str) -> Padding:
    """Return the image's padding."""
    if isinstance(padding, str):
        return padding
    given: Any = np.asarray(padding, object)
    if given.shape == (3, 2) and not np.delete(given, data_format.index("L"), 0).any():
        given = given[data_format.index("L")]
    sizes = [as_int(size, "padding") for size in given.flat]
    if given.shape not in ((), (1,), (2,)) or min(sizes) < 0:
        raise ValueError(
            "padding must be 'SAME', 'VALID', or sizes of at least 0: one, [before, after], or a "
            f"pair for each axis that pads only L; got {padding!r}"
        )
    return [0, 0, sizes[0], sizes[-1]]
