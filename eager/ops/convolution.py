"""The convolution of images, and its gradients, as ops."""

from typing import Any

from dualopt.eager.dispatch import apply
from dualopt.eager.op import Inferred, Op, each, in_shape_to
from dualopt.eager.ops.layout import reshape_to, sum_to
from dualopt.eager.ops.windows import Geometry, image_shape, image_sizes, slides_of, window_counts
from dualopt.eager.shapes import Shape, Spec, differ
from dualopt.eager.tensor import Tensor
from dualopt.kernels.calls import Call
from dualopt.kernels.convolution import Convolution, Wanted, bind_convolution
from dualopt.kernels.copies import bind_copy, bind_fill
from dualopt.kernels.cuda.convolution import bind_cudnn_convolution
from dualopt.kernels.device import Device
from dualopt.kernels.launch import Array


def _infer(
    x: Spec, weight: Spec, *bias: Spec, geometry: Geometry, groups: int, channels_last: bool
) -> Inferred:
    (batch, channels, *sizes), (outputs, inputs, *kernel) = (
        image_sizes(x, channels_last),
        weight.shape,
    )
    if (
        type(groups) is not int
        or groups < 1
        or differ(channels, inputs * groups)
        or outputs % groups
        or [(slide.kernel, slide.ceil) for slide in slides_of(geometry)]
        != [(k, False) for k in kernel]
    ):
        raise ValueError(
            f"images of shape {x.shape} have {channels} channels, which do not fit a weight of "
            f"shape {weight.shape} in {groups} group(s)"
        )
    if any(given.dtype != x.dtype for given in (weight, *bias)):
        raise ValueError(f"the weight and the bias must have the images' dtype, {x.dtype}")
    if bias and bias[0].shape != (outputs,):
        raise ValueError(f"the bias must have shape ({outputs},), got {bias[0].shape}")
    counts = window_counts(geometry, tuple(sizes))
    return image_shape(batch, outputs, counts, channels_last), x.dtype


def _bind(
    device: Device,
    wanted: Wanted,
    arrays: tuple[Array, Array, Array],
    bias: Array | None = None,
    *,
    geometry: Geometry,
    channels_last: bool,
    **implied: Any,
) -> Call:
    x, weight, y = arrays
    if channels_last:
        x, y = x.transpose((0, 3, 1, 2)), y.transpose((0, 3, 1, 2))
    if x.size and y.size:
        work = Convolution(wanted, x, weight, y, bias, slides_of(geometry), bool(channels_last))
        fast = bind_cudnn_convolution(device, work)
        return bind_convolution(device, work) if fast is None else fast
    out = {Wanted.OUTPUT: y, Wanted.INPUT_GRADIENT: x, Wanted.WEIGHT_GRADIENT: weight}[wanted]
    if bias is None:
        return bind_fill(device, out, 0)
    return bind_copy(device, out, bias[:, None, None])


def _bind_output(
    device: Device, out: Array, x: Array, weight: Array, *bias: Array, **attrs: Any
) -> Call:
    return _bind(device, Wanted.OUTPUT, (x, weight, out), *bias, **attrs)


def _bind_by_input(device: Device, out: Array, g: Array, weight: Array, **attrs: Any) -> Call:
    return _bind(device, Wanted.INPUT_GRADIENT, (out, weight, g), **attrs)


def _bind_by_weight(device: Device, out: Array, g: Array, x: Array, **attrs: Any) -> Call:
    return _bind(device, Wanted.WEIGHT_GRADIENT, (x, out, g), **attrs)


def _by_input(
    g: Tensor, out: Tensor, x: Tensor, weight: Tensor, *bias: Tensor, **attrs: Any
) -> Tensor:
    return apply(_BY_INPUT, g, weight, to=x._shape, **attrs)


def _by_weight(
    g: Tensor, out: Tensor, x: Tensor, weight: Tensor, *bias: Tensor, **attrs: Any
) -> Tensor:
    return apply(_BY_WEIGHT, g, x, to=weight._shape, **attrs)


def _by_bias(
    g: Tensor, out: Tensor, x: Tensor, weight: Tensor, bias: Tensor, **attrs: Any
) -> Tensor:
    if attrs["channels_last"]:
        return sum_to(g, bias._shape)
    return reshape_to(sum_to(g, (*bias._shape, 1, 1)), bias._shape)


def _of_input_gradient(
    k: int, g: Tensor, out: Tensor, first: Tensor, weight: Tensor, *, to: Shape, **attrs: Any
) -> Tensor:
    if k == 0:
        return apply(CONV2D, g, weight, **attrs)
    return apply(_BY_WEIGHT, first, g, to=weight._shape, **attrs)


def _of_weight_gradient(
    k: int, g: Tensor, out: Tensor, first: Tensor, x: Tensor, *, to: Shape, **attrs: Any
) -> Tensor:
    if k == 0:
        return apply(CONV2D, x, g, **attrs)
    return apply(_BY_INPUT, first, g, to=x._shape, **attrs)


_BY_INPUT: Op = Op(
    "conv2d_input_grad", in_shape_to, gradient=_of_input_gradient, bind=_bind_by_input
)
_BY_WEIGHT: Op = Op(
    "conv2d_weight_grad", in_shape_to, gradient=_of_weight_gradient, bind=_bind_by_weight
)
CONV2D: Op = Op("conv2d", _infer, gradient=each(_by_input, _by_weight, _by_bias), bind=_bind_output)
"""Takes images, a weight of `[out, in / groups, height, width]`, and perhaps a bias."""
