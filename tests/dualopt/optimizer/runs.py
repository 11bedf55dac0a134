"""Steps with given gradients, in either mode, and the set-ups that the shared tests run over."""

import warnings

import numpy as np
import pytest

import dualopt
from dualopt import nn, optimizer, static
from dualopt.regularizer import L1Decay, L2Decay

SHAPES = [(7, 5), (), (0, 3), (513,), (3, 256)]


def values(shapes=SHAPES, dtype="float32", seed=0):
    random = np.random.default_rng(seed)
    return [
        np.asarray(random.standard_normal(shape)).astype(getattr(dualopt, dtype))
        for shape in shapes
    ]


def parameters(shapes=SHAPES, dtype="float32"):
    return [dualopt.Parameter(array) for array in values(shapes, dtype, seed=1000)]


def everything(opt):
    """Return copies of an optimizer's parameters and state."""
    state = opt.state_dict()["state"]
    return {
        "parameters": [p.numpy() for group in opt.param_groups for p in group["params"]],
        "state": {key: {name: t.numpy() for name, t in s.items()} for key, s in state.items()},
    }


class Stepper:
    """Steps on the loss `sum(p * g)`, whose gradient is `g`. None leaves a parameter out."""

    def __init__(self, opt, params, scaler=None):
        self.opt, self.params, self.scaler = opt, params, scaler
        self.programs, self.executor = {}, static.Executor()

    def _minimize(self, tensors):
        loss = sum((self.params[int(at)] * g).sum().astype("float64") for at, g in tensors.items())
        if self.scaler is None:
            self.opt.minimize(loss)
        else:
            self.scaler.minimize(self.opt, self.scaler.scale(loss))
        self.opt.clear_grad()

    def __call__(self, mode, gradients):
        feed = {str(at): g for at, g in enumerate(gradients) if g is not None}
        if mode == "eager":
            self._minimize({at: dualopt.to_tensor(g) for at, g in feed.items()})
            return
        if tuple(feed) not in self.programs:
            with static.program_guard(self.programs.setdefault(tuple(feed), static.Program())):
                self._minimize({at: static.data(at, g.shape, g.dtype) for at, g in feed.items()})
        self.executor.run(self.programs[tuple(feed)], feed)


class Halving(optimizer.lr.LRScheduler):
    def get_lr(self):
        return self.base_lr * 0.5 ** (self.last_epoch // 2)


# Each set-up: the dtype, the optimizer's options, and a regularizer.
SETUPS = {
    "float32": ("float32", {}, None),
    "float64-global-l2": ("float64", {"grad_clip": nn.ClipGradByGlobalNorm(2.0)}, L2Decay(0.1)),
    "float16-masters-value-l1": (
        "float16",
        {"multi_precision": True, "grad_clip": nn.ClipGradByValue(0.5)},
        L1Decay(0.1),
    ),
    "bfloat16-masters-global": (
        "bfloat16",
        {"multi_precision": True, "grad_clip": nn.ClipGradByGlobalNorm(1.0)},
        None,
    ),
    "bfloat16-norm-l2": ("bfloat16", {"grad_clip": nn.ClipGradByNorm(1.0)}, L2Decay(0.1)),
    "bfloat16-stochastic-8bit-percentile": (
        "bfloat16",
        {
            "stochastic_rounding": True,
            "optim_bits": 8,
            "min_8bit_size": 30,
            "percentile_clipping": 40,
        },
        L2Decay(0.1),
    ),
    "bfloat16-24bit-masters-4bit": (
        "bfloat16",
        {"master_bits": 24, "optim_bits": 4, "min_8bit_size": 30},
        None,
    ),
    "bfloat16-32bit-masters-16bit": (
        "bfloat16",
        {"master_bits": 32, "optim_bits": 16, "min_8bit_size": 30},
        None,
    ),
    "float16-masters-accumulated-scaled": (
        "float16",
        {"multi_precision": True, "accumulate_steps": 2, "grad_clip": nn.ClipGradByGlobalNorm(1.0)},
        None,
    ),
}
every_setup = pytest.mark.parametrize("setup", SETUPS)


def build(case, setup, params):
    """Return an optimizer with two groups, a schedule and parameters' own attributes."""
    _, options, decay = SETUPS[setup]
    params[0].optimize_attr["learning_rate"] = 0.5
    params[0].regularizer = decay
    params[1].need_clip = False
    if case.takes_regularizer and decay:
        options = options | {"weight_decay": type(decay)(0.01)}
    schedule = Halving(0.03)
    groups = [{"params": params[:2], "learning_rate": 0.7}, {"params": params[2:]}]
    return case.make(groups, schedule, **options), schedule


def run(case, setup, modes, shapes=SHAPES):
    """Return all that is left after a step in each of `modes`. The third lacks a gradient."""
    dtype = SETUPS[setup][0]
    params = parameters(shapes, dtype)
    opt, schedule = build(case, setup, params)
    # The scale grows until float16 overflows.
    scaler = dualopt.amp.GradScaler(True, 2.0**9, 64.0, 2.0**-8, 4) if "scaled" in setup else None
    step = Stepper(opt, params, scaler)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*without masters")
        for at, mode in enumerate(modes):
            gradients = values(shapes, dtype, seed=at)
            step(mode, [*gradients[:-1], None] if at == 2 else gradients)
            schedule.step()
    return everything(opt)
