"""Steps on the GPU held to the same steps on the CPU, and a way to plant a bug in the kernels."""

import warnings
from contextlib import contextmanager

import numpy as np
import pytest

import dualopt
from dualopt import nn
from dualopt.kernels.cuda import device as cuda_device
from dualopt.kernels.cuda.render import render
from tests.bits import assert_same_bits
from tests.dualopt.optimizer.runs import SETUPS, SHAPES, build, everything, parameters, run, values

_SEVERAL_PIECES = (17 * 256 + 3,)


def _compare(compute):
    results = []
    for place in ("gpu", "cpu"):
        dualopt.seed(0)
        dualopt.set_device(place)
        results.append(compute())
    assert_same_bits(*results)


def compare_steps(case, setup):
    """Tails, a scalar, an empty tensor and a missing gradient, in both modes."""
    _compare(lambda: run(case, setup, ["eager", "static"] * 2, [_SEVERAL_PIECES, *SHAPES]))


def _shifted(array, by):
    """Return a view that starts `by` items into its allocation, and ends where that ends."""
    return dualopt.to_tensor(np.concatenate([np.zeros(by, array.dtype), array]))[by:]


def compare_views(case, setup):
    """Parameters and gradients that are off the 16-byte line, each in turn."""
    dtype, shapes = SETUPS[setup][0], [(512,), (513,), (255,), (256,), (1,)]

    def compute():
        params = [dualopt.Parameter(_shifted(x, k)) for k, x in enumerate(values(shapes, dtype))]
        assert params[1]._device.address(params[1]._data) % 16
        opt, _ = build(case, setup, params)
        for seed in (1, 2):
            for k, (p, g) in enumerate(zip(params, values(shapes, dtype, seed), strict=True)):
                p.grad = _shifted(g, (k + seed) % 2)
            opt.step()
        return everything(opt)

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*without masters")
        _compare(compute)


def compare_norms(case):
    """Many tensors clipped by their own float64 norms, which show the order of every fold."""

    def compute():
        shapes = [(256,)] * 40 + [(7,)]
        params = parameters(shapes, "float64")
        opt = case.make(params, grad_clip=nn.ClipGradByNorm(1.0))
        for p, g in zip(params, values(shapes, "float64"), strict=True):
            p.grad = dualopt.to_tensor(g)
        opt.step()
        return everything(opt)

    _compare(compute)


@contextmanager
def planted(right, wrong):
    """Replace some text in each kernel that a GPU loads during the body."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cuda_device, "render", lambda kernel: render(kernel).replace(right, wrong))
        yield
