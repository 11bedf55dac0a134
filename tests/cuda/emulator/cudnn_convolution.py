"""The stand-in for cuDNN's convolutions. It takes dense arrays of one format, evenly padded."""

import math
from itertools import product

import numpy as np

from tests.cuda.emulator.cudnn import Operation
from tests.cuda.emulator.machine import RefusedError

_WORKSPACE = 4096


def _is_dense(tensor, order):
    sizes = [tensor.dim[axis] for axis in order]
    return [tensor.stride[axis] for axis in order] == [math.prod(sizes[at:]) for at in (1, 2, 3, 4)]


def _operation(roles, padding, stride, dilation):
    """`roles` holds the images "x", the weight "w" and the result "y", with None for one."""
    (wanted,) = (name for name, tensor in roles.items() if tensor is None)

    def check(result, *, barred):
        roles[wanted] = result
        x, w, y = tensors = roles.values()
        if not any(
            all(_is_dense(t, order) for t in tensors) for order in [(0, 1, 2, 3), (0, 2, 3, 1)]
        ):
            raise RefusedError("only dense arrays of one format were seen to work")
        if not {"NONDETERMINISTIC", "REDUCED_PRECISION_REDUCTION"} <= barred:
            raise RefusedError("the algorithm might not repeat")
        axes = zip(x.dim[2:], w.dim[2:], padding, stride, dilation, strict=True)
        counts = [(size + 2 * p - (k - 1) * d - 1) // s + 1 for size, k, p, s, d in axes]
        if y.dim != [x.dim[0], w.dim[0], *counts] or len({t.data_type for t in tensors}) > 1:
            raise RefusedError(f"{x.dim}, {w.dim} and {y.dim} do not fit")
        if x.data_type == np.float32 and "TENSOR_CORE" not in barred:
            rounding.append(_as_tf32)
        return _WORKSPACE

    rounding = [lambda values: values]

    def compute(read):
        x, w, y = (
            np.zeros(tensor.dim) if name == wanted else rounding[-1](read(tensor))
            for name, tensor in roles.items()
        )
        groups = x.shape[1] // w.shape[1]
        padded = np.pad(x, [(0, 0), (0, 0), *((p, p) for p in padding)])
        images, results = (a.reshape(len(a), groups, -1, *a.shape[2:]) for a in (padded, y))
        filters = w.reshape(groups, -1, *w.shape[1:])
        for tap in product(*map(range, w.shape[2:])):
            steps = zip(tap, y.shape[2:], stride, dilation, strict=True)
            seen = images[..., *(slice(t * d, t * d + (n - 1) * s + 1, s) for t, n, s, d in steps)]
            if wanted == "y":
                results += np.einsum("ngchw,goc->ngohw", seen, filters[..., *tap])
            elif wanted == "x":
                seen += np.einsum("ngohw,goc->ngchw", results, filters[..., *tap])
            else:
                filters[..., *tap] = np.einsum("ngohw,ngchw->goc", results, seen)
        inside = (slice(p, p + size) for p, size in zip(padding, x.shape[2:], strict=True))
        return [{"x": padded[..., *inside], "w": w, "y": y}[wanted]]

    return Operation(1, check, compute)


def _as_tf32(values):
    fraction, exponent = np.frexp(values)
    return np.ldexp(np.round(fraction * 2**11) / 2**11, exponent)


def conv_fprop(*, image, weight, padding, stride, dilation):
    return _operation({"x": image, "w": weight, "y": None}, padding, stride, dilation)


def conv_dgrad(*, loss, filter, padding, stride, dilation):
    return _operation({"x": None, "w": filter, "y": loss}, padding, stride, dilation)


def conv_wgrad(*, image, loss, padding, stride, dilation):
    return _operation({"x": image, "w": None, "y": loss}, padding, stride, dilation)
