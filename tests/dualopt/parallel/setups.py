"""A small network, its batches and the optimizers that the data-parallel tests share."""

import numpy as np

import dualopt
from dualopt import nn, optimizer
from dualopt.io import DataBatch
from dualopt.module import Module


class Trust(optimizer.Optimizer):
    """A rule that uses a tensor's size and mean, and a sum that depends on another."""

    def rule(self, p, g, state, hyper):
        centred = g - optimizer.rules.mean(g)
        spread = optimizer.rules.norm(centred) / optimizer.rules.sqrt(optimizer.rules.size())
        return p - hyper.lr * centred / (spread + 1e-3), {}


def _clip():
    return nn.ClipGradByGlobalNorm(0.1)


# name: the parameters' dtype, and the optimizer
OPTIMIZERS = {
    "asgd": ("float32", lambda ps: optimizer.ASGD(0.1, 3, ps)),
    "adamw with a clip": (
        "float32",
        lambda ps: optimizer.AdamW(0.01, parameters=ps, grad_clip=_clip()),
    ),
    "lamb": ("float64", lambda ps: optimizer.Lamb(0.01, parameters=ps)),
    "masters": ("bfloat16", lambda ps: optimizer.AdamW(0.01, parameters=ps, multi_precision=True)),
    "float16": ("float16", lambda ps: optimizer.Momentum(0.1, 0.9, ps, multi_precision=True)),
    "8-bit": ("float32", lambda ps: optimizer.Adam8bit(ps, 0.01, min_8bit_size=300)),
    "8-bit history": (
        "float32",
        lambda ps: optimizer.ASGD(0.1, 2, ps, optim_bits=8, min_8bit_size=300),
    ),
    "stochastic": ("bfloat16", lambda ps: optimizer.SGD(0.1, ps, stochastic_rounding=True)),
    "window": (
        "float32",
        lambda ps: optimizer.NAdam(0.01, parameters=ps, accumulate_steps=2, percentile_clipping=50),
    ),
    "own rule": ("float32", lambda ps: Trust(0.01, ps)),
}


def network(dtype="float32", *, noisy=False, seed=0):
    """Its tensors have from 1 to 7 blocks, and the last of each is not full."""
    dualopt.seed(seed)
    middle = [nn.BatchNorm1D(70), nn.Dropout(0.3)] if noisy else []
    return nn.Sequential(nn.Linear(23, 70), *middle, nn.Tanh(), nn.Linear(70, 5)).to(dtype=dtype)


def batches(sizes, dtype="float32"):
    rng = np.random.default_rng(1)
    pairs = ((rng.standard_normal((rows, 23)), rng.integers(5, size=rows)) for rows in sizes)
    return [DataBatch([x.astype(dtype)], [y]) for x, y in pairs]


def contexts(count):
    return [dualopt.get_device()] * count


def bound(net, replicas=2, bind=None, **options):
    module = Module(net, nn.CrossEntropyLoss(), context=contexts(replicas), **options)
    module.bind([("data", (8, 23))], [("label", (8,))], **bind or {})
    module.init_params()
    return module


def train(module, given):
    for batch in given:
        module.forward_backward(batch)
        module.update()
    return everything(module.network, module.optimizer)


def loss_of(net, batch):
    x, y = map(dualopt.to_tensor, (*batch.data, *batch.label))
    return nn.functional.cross_entropy(net(x), y)


def train_eagerly(net, opt, given):
    for batch in given:
        opt.minimize(loss_of(net, batch))
        opt.clear_grad()
    return everything(net, opt)


def arrays(tensors):
    return {name: tensor.numpy() for name, tensor in tensors.items()}


def everything(net, opt):
    state = opt.state_dict()["state"]
    return {"weights": arrays(net.state_dict()), "state": {k: arrays(s) for k, s in state.items()}}


def assert_close(actual, expected, tolerance=1e-12):
    assert list(actual) == list(expected)
    for name, array in expected.items():
        np.testing.assert_allclose(actual[name], array, rtol=0, atol=tolerance, err_msg=name)
