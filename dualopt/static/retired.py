"""Ops that nothing records any more, but that programs saved by earlier releases hold."""

from collections.abc import Iterator
from itertools import product
from typing import Any

from dualopt.eager.op import Inferred, Op
from dualopt.eager.ops.reductions import MAX
from dualopt.eager.ops.windows import Geometry, slides_of, window_counts
from dualopt.eager.shapes import Shape, Spec
from dualopt.kernels.device import Device
from dualopt.kernels.dtypes import DType
from dualopt.kernels.launch import Array
from dualopt.kernels.windows import Slide, Windows


def _runs(slide: Slide, size: int) -> Iterator[tuple[int, slice, slice]]:
    """Yield each place in the kernel, the windows that have a value there, and those values."""
    for tap, places in enumerate(slide.taps(size)):
        if (windows := (places >= 0).nonzero()[0]).size:
            first, last = int(windows[0]), int(windows[-1])
            values = slice(int(places[first]), int(places[last]) + 1, slide.stride)
            yield tap, slice(first, last + 1), values


def _meetings(geometry: Geometry, shape: Shape) -> Iterator[tuple[Any, Any]]:
    """Yield the parts of the windows' array and of the `[C, N, H, W]` images that are equal."""
    along = map(_runs, slides_of(geometry), shape[2:])
    for (i, windows_h, rows), (j, windows_w, columns) in product(*along):
        yield (slice(None), i, j, slice(None), windows_h, windows_w), (..., rows, columns)


def _infer_unfold(x: Spec, *, geometry: Geometry, fill: float) -> Inferred:
    batch, channels, *sizes = x.shape
    kernel = (slide[0] for slide in geometry)
    return (channels, *kernel, batch, *window_counts(geometry, tuple(sizes))), x.dtype


def _unfold(device: Device, out: Array, x: Array, *, geometry: Geometry, fill: float) -> None:
    if any(slide[3:] != ((0, 0), False) for slide in geometry):
        out[...] = out.dtype.type(fill)
    images = x.swapaxes(0, 1)
    for windows, values in _meetings(geometry, x.shape):
        out[windows] = images[values]


def _sizes(
    device: Device, out: Array, *, geometry: Geometry, of: Shape, padded: bool, dtype: DType
) -> None:
    device.write(out, Windows(*slides_of(geometry), *of).sizes(padded).astype(dtype))


# Files that hold these load for inference only, so they need no gradients.
RETIRED = (
    Op("unfold", _infer_unfold, _unfold),
    Op(
        "window_sizes",
        lambda geometry, of, padded, dtype: (window_counts(geometry, of), dtype),
        _sizes,
    ),
    Op("first_max", MAX.infer, MAX.forward, bind=MAX.bind),
)
