"""Windows that slide over images: their geometry, and the op that lays their contents out."""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from dualopt.eager.dispatch import apply
from dualopt.eager.op import Inferred, Op, each, widened
from dualopt.eager.ops.layout import contiguous, transpose
from dualopt.eager.shapes import Dim, Shape, Spec, as_int, is_known
from dualopt.eager.tensor import Tensor
from dualopt.kernels.device import Device
from dualopt.kernels.dtypes import DType
from dualopt.kernels.launch import Array
from dualopt.options import one_of, positive

Size: TypeAlias = int | Sequence[int]
Padding: TypeAlias = str | int | Sequence[int] | Sequence[Sequence[int]]
Window: TypeAlias = tuple[tuple[Any, ...], ...]
"""The fields of a `Slide` for the height and for the width, as plain tuples."""


class Slide(NamedTuple):
    """How a window moves along one axis."""

    kernel: int
    stride: int
    dilation: int
    padding: tuple[int, int] | None
    """Before and after. None is as much as gives a window for each stride."""
    ceil: bool

    @property
    def reach(self) -> int:
        """The distance that a window covers."""
        return (self.kernel - 1) * self.dilation + 1

    def margins(self, size: int) -> tuple[int, int]:
        """Return the padding before and after an axis of this size."""
        if self.padding is not None:
            return self.padding
        total = max((-(-size // self.stride) - 1) * self.stride + self.reach - size, 0)
        return total // 2, total - total // 2

    def positions(self, size: Dim) -> Dim:
        """Return the number of windows."""
        if not is_known(size):
            return None
        before, after = self.margins(size)
        if (slack := before + size + after - self.reach) < 0:
            raise ValueError(
                f"a window of {self.reach} does not fit {size} values and their padding"
            )
        # With `ceil` a last window may overhang, if it starts before the values end.
        last = slack // self.stride
        return (
            last
            + 1
            + (self.ceil and slack % self.stride > 0 and (last + 1) * self.stride < before + size)
        )

    def taps(self, size: int) -> Iterator[tuple[int, slice, slice]]:
        """Yield each place in the kernel, the windows that have a value there, and those values."""
        for tap in range(self.kernel):
            shift = tap * self.dilation - self.margins(size)[0]
            first = max(0, -(shift // self.stride))
            end = min(self.positions(size), -((shift - size) // self.stride))
            if first < end:
                last = (end - 1) * self.stride + shift
                yield (
                    tap,
                    slice(first, end),
                    slice(first * self.stride + shift, last + 1, self.stride),
                )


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
) -> Window:
    """Return the geometry that the user's options describe."""
    margins = _margins(padding, one_of("data_format", data_format, "NCHW", "NHWC"))
    sizes = (pair("kernel_size", kernel), pair("stride", stride), pair("dilation", dilation))
    return tuple(zip(*sizes, margins, [bool(ceil)] * 2, strict=True))


def _meetings(geometry: Window, shape: Shape) -> Iterator[tuple[Any, Any]]:
    """Yield the parts of the windows' array and of the `[C, N, H, W]` images that are equal."""
    along = (Slide(*slide).taps(size) for slide, size in zip(geometry, shape[2:], strict=True))
    for (i, windows_h, rows), (j, windows_w, columns) in product(*along):
        yield (slice(None), i, j, slice(None), windows_h, windows_w), (..., rows, columns)


def _counts(geometry: Window, sizes: Shape) -> Shape:
    return tuple(Slide(*slide).positions(size) for slide, size in zip(geometry, sizes, strict=True))


def _infer(x: Spec, *, geometry: Window, fill: float) -> Inferred:
    batch, channels, *sizes = x.shape
    kernel = (slide[0] for slide in geometry)
    return (channels, *kernel, batch, *_counts(geometry, tuple(sizes))), x.dtype


def _unfold(device: Device, out: Array, x: Array, *, geometry: Window, fill: float) -> None:
    if any(slide[3:] != ((0, 0), False) for slide in geometry):
        out[...] = out.dtype.type(fill)
    images = x.swapaxes(0, 1)
    for windows, values in _meetings(geometry, x.shape):
        out[windows] = images[values]


@widened
def _fold(device: Device, out: Array, g: Array, *, geometry: Window, to: Shape) -> None:
    out[...] = 0
    for windows, values in _meetings(geometry, to):
        part = out.swapaxes(0, 1)[values]
        part += g[windows]


_FOLD = Op("fold", lambda g, geometry, to: (to, g.dtype), _fold)
_UNFOLD = Op(
    "unfold",
    _infer,
    _unfold,
    each(lambda g, out, x, geometry, fill: apply(_FOLD, g, geometry=geometry, to=x._shape)),
)


def channels_first(x: Tensor, data_format: str) -> Tensor:
    """Return a view of images as `[N, C, H, W]`."""
    if x.ndim != 4:
        raise ValueError(f"images in {data_format} have 4 axes, got shape {x._shape}")
    return x if data_format == "NCHW" else transpose(x, (0, 3, 1, 2))


def unfold(images: Tensor, geometry: Window, fill: float = 0.0) -> Tensor:
    """Return the windows on `[N, C, H, W]` as `[C, kernel H, kernel W, N, windows H, windows W]`.

    In this order, a convolution of the whole batch is one matrix product.
    """
    return apply(_UNFOLD, images, geometry=geometry, fill=fill)


def in_format(x: Tensor, data_format: str) -> Tensor:
    """Return `[C, N, H, W]` as C-contiguous images in the user's format."""
    return contiguous(transpose(x, ["CNHW".index(letter) for letter in data_format]))


def _sizes(
    device: Device, out: Array, *, geometry: Window, of: Shape, padded: bool, dtype: DType
) -> None:
    lengths = []
    for fields, size in zip(geometry, of, strict=True):
        slide = Slide(*fields)
        before, after = slide.margins(size)
        starts = np.arange(slide.positions(size)) * slide.stride - before
        low, high = (-before, size + after) if padded else (0, size)
        lengths.append(np.minimum(starts + slide.kernel, high) - np.maximum(starts, low))
    device.write(out, np.outer(*lengths).astype(dtype))


_SIZES = Op(
    "window_sizes", lambda geometry, of, padded, dtype: (_counts(geometry, of), dtype), _sizes
)


def window_sizes(images: Tensor, geometry: Window, *, padded: bool) -> Tensor:
    """Return how many values each window has, with or without those of the padding."""
    attrs = {
        "geometry": geometry,
        "of": images._shape[2:],
        "padded": padded,
        "dtype": images._dtype,
    }
    return apply(_SIZES, on=images._device, **attrs)
