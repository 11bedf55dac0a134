"""The geometry of windows as the attribute of an op, and what it implies for shapes."""

from functools import lru_cache
from typing import Any, TypeAlias

from dualopt.eager.shapes import Dim, Shape, Spec, is_known
from dualopt.kernels.dtypes import FLOATS
from dualopt.kernels.windows import Slide

Geometry: TypeAlias = tuple[tuple[Any, ...], ...]
"""The fields of a `Slide` for the height and for the width, as plain tuples."""


@lru_cache(maxsize=256)
def slides_of(geometry: Geometry) -> tuple[Slide, Slide]:
    """Return the slides of a geometry, which may come from a file."""
    down, across = slides = [Slide(*fields) for fields in geometry]
    for slide in slides:
        sizes, margins = slide[:3], slide.padding or (0, 0)
        if not is_known(*sizes, *margins) or min(sizes) < 1 or min(margins) < 0:
            raise ValueError(
                "kernel size, stride and dilation must be at least 1, and padding at least 0, got "
                f"{slide}"
            )
    return down, across


def window_counts(geometry: Geometry, sizes: Shape) -> Shape:
    """Return the numbers of windows down and across planes of these sizes."""
    pairs = zip(slides_of(geometry), sizes, strict=True)
    return tuple([slide.positions(size) if is_known(size) else None for slide, size in pairs])


def image_sizes(x: Spec, channels_last: bool) -> Shape:
    """Return the batch, channels, height and width of images."""
    if len(x.shape) != 4 or x.dtype not in FLOATS:
        raise ValueError(f"images are floats with 4 axes, got {x.dtype} of shape {x.shape}")
    return (x.shape[0], x.shape[3], *x.shape[1:3]) if channels_last else x.shape


def image_shape(batch: Dim, channels: Dim, sizes: Shape, channels_last: bool) -> Shape:
    """Return the shape of images."""
    return (batch, *sizes, channels) if channels_last else (batch, channels, *sizes)
