"""Convolution and its gradients through cuDNN's repeatable algorithms.

cuDNN gets dense, aligned arrays in the user's format, and the same padding on both sides. Any
other array goes through scratch, so that neither addresses nor gaps can change the algorithm.
"""

import math
from typing import Any

from dualopt.kernels.calls import Call, in_turn
from dualopt.kernels.convolution import Convolution, Wanted
from dualopt.kernels.copies import bind_copy, bind_fill
from dualopt.kernels.cuda.cudnn import ALIGNMENT, Layout, find_graph, is_usable
from dualopt.kernels.cuda.tf32 import uses_tf32
from dualopt.kernels.device import Device
from dualopt.kernels.dtypes import FLOAT32, DType
from dualopt.kernels.launch import Array

# Transforms lose accuracy, and spread a NaN beyond its windows.
_BARRED = ("NONDETERMINISTIC", "REDUCED_PRECISION_REDUCTION", "FFT", "WINOGRAD")
_ROUNDING = ("TENSOR_CORE", "DOWN_CONVERT_INPUTS")  # of float32, to TF32
_MOST_ELEMENTS = 2**31 - 1
_NCHW, _NHWC = (0, 1, 2, 3), (0, 2, 3, 1)


def _describe(graph: Any, a: Any, b: Any, wanted: Wanted, *sizes: tuple[int, int]) -> list[Any]:
    options = dict(zip(("padding", "stride", "dilation"), map(list, sizes), strict=True))
    if wanted is Wanted.OUTPUT:
        return [graph.conv_fprop(image=a, weight=b, **options)]
    if wanted is Wanted.INPUT_GRADIENT:
        return [graph.conv_dgrad(filter=a, loss=b, **options)]
    return [graph.conv_wgrad(image=a, loss=b, **options)]


def _order(work: Convolution) -> tuple[int, ...]:
    """Return the order in memory of the axes of all that cuDNN gets."""
    return _NHWC if work.channels_last else _NCHW


def _layout(dtype: DType, shape: tuple[int, ...], order: tuple[int, ...]) -> Layout:
    inside = (order[order.index(axis) + 1 :] for axis in range(4))
    return Layout(dtype, shape, tuple([math.prod([shape[at] for at in axes]) for axes in inside]))


def _lies_ready(x: Array, layout: Layout, order: tuple[int, ...]) -> bool:
    is_dense = x.shape == layout.shape and x.transpose(order).flags.c_contiguous
    return bool(is_dense and not x.data.ptr % ALIGNMENT)


def bind_cudnn_convolution(device: Device, work: Convolution) -> Call | None:
    """Return the call that does a pass, or None where cuDNN is not usable or declines it."""
    if not is_usable(device):
        return None
    (wanted, x, weight, y, bias, slides, _), order = work, _order(work)
    sizes, padding, inside = [], [], [slice(None)] * 2
    for slide, size in zip(slides, x.shape[2:], strict=True):
        before, after = slide.margins(size)
        padding.append(both := min(before, after, slide.reach - 1))
        sizes.append(before + size + after - 2 * both)
        inside.append(slice(before - both, before - both + size))
    shapes = (*x.shape[:2], *sizes), weight.shape, y.shape
    if max(map(math.prod, shapes)) > _MOST_ELEMENTS:
        return None

    layouts = [_layout(x.dtype, shape, order) for shape in shapes]
    made = (Wanted.INPUT_GRADIENT, Wanted.WEIGHT_GRADIENT, Wanted.OUTPUT).index(wanted)
    read = [at for at in range(3) if at != made]
    strides, dilations = zip(*(slide[1:3] for slide in slides), strict=True)
    graph = find_graph(
        device,
        _describe,
        [layouts[made]],
        [layouts[at] for at in read],
        *(wanted, tuple(padding), strides, dilations),
        barred=_BARRED + _ROUNDING if x.dtype == FLOAT32 and not uses_tf32() else _BARRED,
    )
    if graph is None:
        return None

    arrays, staging, result = [], [], work[1 + made]
    for at, (given, layout) in enumerate(zip((x, weight, y), layouts, strict=True)):
        if _lies_ready(given, layout, order):
            arrays.append(given)
            continue
        room = device.scratch(tuple([layout.shape[axis] for axis in order]), x.dtype)
        arrays.append(whole := room.transpose(tuple(map(order.index, range(4)))))
        is_padded = given.shape != layout.shape
        part = whole[tuple(inside)] if is_padded else whole
        if at == made:
            result = part
            continue
        if is_padded:
            staging.append(bind_fill(device, room, 0))
        staging.append(bind_copy(device, part.transpose(order), given.transpose(order)))
    calls = [*staging, graph.bind([arrays[made]], [arrays[at] for at in read])]
    if result is not work[1 + made] or bias is not None:
        calls.append(work.deliver(device, work[1 + made], result))
    return in_turn(*calls)
