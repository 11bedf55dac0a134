"""The one list of optimizers that every shared test runs over, each with its formula in NumPy.

A formula gets the parameter, the gradient, a state `s` whose entries start at 0, the arguments `h`,
the count `t` and the rate. Hyperparameters are exact in binary, since Paddle rounds them.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from types import SimpleNamespace

import numpy as np
import pytest

from dualopt import optimizer

RATE = 2.0**-5


def sgd(p, g, s, h, t, lr):
    return p - lr * g


def momentum(p, g, s, h, t, lr):
    g = g * getattr(h, "rescale_grad", 1)
    s["u"] = h.momentum * s["u"] + g
    return p - lr * (g + h.momentum * s["u"] if getattr(h, "use_nesterov", False) else s["u"])


def asgd(p, g, s, h, t, lr):
    s[t] = g
    return p - lr * np.mean([s[k] for k in range(max(1, t - h.batch_num + 1), t + 1)], axis=0)


def adagrad(p, g, s, h, t, lr):
    s["s"] += g * g
    return p - lr * g / (np.sqrt(s["s"] + getattr(h, "initial_accumulator_value", 0)) + h.epsilon)


def corrected_moments(g, s, h, t):
    s["m"] = h.beta1 * s["m"] + (1 - h.beta1) * g
    s["v"] = h.beta2 * s["v"] + (1 - h.beta2) * g * g
    s["top"] = np.maximum(s["top"], s["v"])
    v = s["top"] if getattr(h, "amsgrad", False) else s["v"]
    return s["m"] / (1 - h.beta1**t), v / (1 - h.beta2**t)


def adam(p, g, s, h, t, lr):
    m, v = corrected_moments(g, s, h, t)
    return p - lr * m / (np.sqrt(v) + h.epsilon)


def adamw(p, g, s, h, t, lr):
    return adam(p * (1 - lr * h.weight_decay), g, s, h, t, lr)


def tvm_momentum(p, g, s, h, t, lr):
    s["u"] = h.momentum * s["u"] + (1 - h.dampening) * g
    return p - lr * (g + h.momentum * s["u"] if h.nesterov else s["u"])


def adadelta(p, g, s, h, t, lr):
    s["s"] = h.rho * s["s"] + (1 - h.rho) * g * g
    delta = g * np.sqrt((s["u"] + h.epsilon) / (s["s"] + h.epsilon))
    s["u"] = h.rho * s["u"] + (1 - h.rho) * delta**2
    return p - lr * delta


def rmsprop(p, g, s, h, t, lr):
    s["s"] = h.rho * s["s"] + (1 - h.rho) * g * g
    s["m"] = h.rho * s["m"] + (1 - h.rho) * g
    s["u"] = h.momentum * s["u"] + lr * g / np.sqrt(s["s"] - h.centered * s["m"] ** 2 + h.epsilon)
    return p - s["u"]


def adamax(p, g, s, h, t, lr):
    s["u"] = np.maximum(h.beta2 * s["u"] + h.epsilon, abs(g))
    return p - lr * corrected_moments(g, s, h, t)[0] / s["u"]


def nadam(p, g, s, h, t, lr):
    mu = [h.beta1 * (1 - 0.5 * 0.96 ** (k * h.momentum_decay)) for k in range(1, t + 2)]
    _, v = corrected_moments(g, s, h, t)
    m = mu[-1] * s["m"] / (1 - np.prod(mu)) + (1 - mu[-2]) * g / (1 - np.prod(mu[:-1]))
    return p - lr * m / (np.sqrt(v) + h.epsilon)


def radam(p, g, s, h, t, lr):
    m, _ = corrected_moments(g, s, h, t)
    top = 2 / (1 - h.beta2) - 1
    rho = top - 2 * t * h.beta2**t / (1 - h.beta2**t)
    if rho <= 5:
        return p - lr * m
    r = np.sqrt((rho - 4) * (rho - 2) * top / ((top - 4) * (top - 2) * rho))
    return p - lr * m * r * np.sqrt(1 - h.beta2**t) / (np.sqrt(s["v"]) + h.epsilon)


def rprop(p, g, s, h, t, lr):
    turn = np.sign(g * s["g"]).astype(int)
    factor = np.array([1, h.etas[1], h.etas[0]])[turn]
    s["size"] = np.clip((lr if t == 1 else s["size"]) * factor, *h.learning_rate_range)
    s["g"] = g * (turn >= 0)
    return p - np.sign(s["g"]) * s["size"]


def lamb(p, g, s, h, t, lr):
    m, v = corrected_moments(g, s, h, t)
    r = m / (np.sqrt(v) + h.epsilon) + h.lamb_weight_decay * p
    norms = [np.sqrt(np.sum(x * x)) for x in (p, r)]
    adapts = all(norms) and (h.lamb_weight_decay or getattr(h, "always_adapt", False))
    return p - lr * r * (norms[0] / norms[1] if adapts else 1)


def lion(p, g, s, h, t, lr):
    direction = np.sign(h.beta1 * s["m"] + (1 - h.beta1) * g)
    s["m"] = h.beta2 * s["m"] + (1 - h.beta2) * g
    return p - lr * (direction + h.weight_decay * p)


def ademamix(p, g, s, h, t, lr):
    r = min(1, t / h.beta3_warmup)
    beta3 = np.exp(1 / ((1 - r) / np.log(h.beta1) + r / np.log(h.beta3)))
    s["slow"] = beta3 * s["slow"] + (1 - beta3) * g
    m, v = corrected_moments(g, s, h, t)
    mix = m + min(1, t / h.alpha_warmup) * h.alpha * s["slow"]
    return p * (1 - lr * h.weight_decay) - lr * mix / (np.sqrt(v) + h.epsilon)


def adafactor(p, g, s, h, t, lr):
    def rms(x):
        return np.sqrt(np.mean(x * x))

    def averaged(name, x):
        s[name] = s[name] + t**h.beta2_decay * (x - s[name])
        return s[name]

    if not p.size:
        return p
    if p.ndim < 2:
        v = averaged("v", g * g)
    else:
        rows, columns = (averaged(axis, np.mean(g * g, axis, keepdims=True)) for axis in (-1, -2))
        v = rows @ columns / np.maximum(rows.mean(-2, keepdims=True), h.epsilon[0])
    u = g / np.sqrt(np.maximum(v, h.epsilon[0] ** 2))
    alpha = max(h.epsilon[1], rms(p)) * min(lr, t**-0.5)
    return p * (1 - lr * h.weight_decay) - alpha * u / max(1, rms(u) / h.d)


def schedule_free(p, g, s, h, t, lr):
    lr *= min(1, t / h.warmup_steps)
    s["top_rate"] = max(s["top_rate"], lr)
    weight = t**h.r * s["top_rate"] ** 2
    s["weights"] += weight
    c = weight and weight / s["weights"]
    direction = g / (np.sqrt(corrected_moments(g, s, h, t)[1]) + h.epsilon) + h.weight_decay * p
    s["z"] = s.get("z", p) - lr * direction
    s["x"] = (1 - c) * s.get("x", p) + c * s["z"]
    return h.beta1 * s["x"] + (1 - h.beta1) * s["z"]


def prodigy(runs, gradients, shared, h, rates):
    d, beta3 = shared.get("d", h.d0), np.sqrt(h.beta2)
    numerator, denominator = beta3 * shared["numerator"], 0
    for run, g, lr in zip(runs, gradients, rates, strict=True):
        s, start = run.s, run.s.setdefault("start", run.p)
        if lr:
            s["m"] = h.beta1 * s["m"] + (1 - h.beta1) * d * g
            s["v"] = h.beta2 * s["v"] + (1 - h.beta2) * (d * g) ** 2
            s["s"] = beta3 * s["s"] + d * d / h.d0 * lr * g
            numerator += d * d / h.d0 * lr * np.sum(g * (start - run.p))
            denominator += np.sum(abs(s["s"]))
    if not denominator:
        return
    top = max(shared["top"], d, h.d_coef * numerator / denominator)
    shared.update(numerator=numerator, top=top, d=top if d == h.d0 else min(top, d * h.growth_rate))
    for run, lr in zip(runs, rates, strict=True):
        direction = run.s["m"] / (np.sqrt(run.s["v"]) + shared["d"] * h.epsilon)
        run.p = run.p - d * lr * (direction + h.weight_decay * run.p)


def soap(p, g, s, h, t, lr):
    axes = [
        k
        for k, n in enumerate(p.shape)
        if p.ndim > 1 and p.size and 1 < n <= h.max_precondition_dim
    ]

    def rotated(x, side=0):
        for k in axes:
            x = np.moveaxis(np.tensordot(x, s["Q", k], (k, side)), -1, k)
        return x

    if t > 1:
        s["m"] = h.beta1 * s["m"] + (1 - h.beta1) * g
        s["v"] = h.beta2 * s["v"] + (1 - h.beta2) * rotated(g) ** 2
        u = rotated(rotated(s["m"]) / (np.sqrt(s["v"]) + h.epsilon), 1)
        p = p - lr * np.sqrt(1 - h.beta2 ** (t - 1)) / (1 - h.beta1 ** (t - 1)) * u
        p = p * (1 - lr * h.weight_decay)
    for k in axes:
        rows = np.moveaxis(g, k, 0).reshape(p.shape[k], -1)
        s["L", k] = h.beta2 * s["L", k] + (1 - h.beta2) * rows @ rows.T
        if t == 1:
            s["Q", k] = np.linalg.eigh(s["L", k])[1][:, ::-1]
        elif (t - 1) % h.precondition_frequency == 0:
            order = np.argsort(-np.diag(s["Q", k].T @ s["L", k] @ s["Q", k]), stable=True)
            s["v"] = s["v"].take(order, k)
            s["Q", k] = np.linalg.qr(s["L", k] @ s["Q", k][:, order])[0]
    return p


@dataclass(frozen=True)
class Case:
    kind: type
    formula: Callable
    arguments: dict = field(default_factory=dict)
    variant: str = ""
    like_paddle: bool = True
    joint: bool = False
    """Whether the formula steps all parameters at once, with state that they share."""

    @property
    def id(self):
        return self.kind.__name__ + (self.variant and f"-{self.variant}")

    @property
    def takes_regularizer(self):
        return "weight_decay" not in self.kind.hyperparameters

    def make(self, parameters, learning_rate=RATE, **options):
        return self.kind(learning_rate, parameters=parameters, **(self.arguments | options))

    def advance(self, runs, gradients, rates, shared, **changed):
        """Take one step of some runs, each of which has a parameter `p`, a count `t` and `s`."""
        h = SimpleNamespace(**(self.arguments | changed))
        for run in runs:
            run.t += 1
        if self.joint:
            self.formula(runs, gradients, shared, h, rates)
            return
        for run, g, lr in zip(runs, gradients, rates, strict=True):
            run.p = np.asarray(self.formula(run.p, g, run.s, h, run.t, lr))

    def followers(self, starts, **changed):
        """Return a function that takes all gradients and rates, and gives the next parameters.

        A gradient is an array, a function of its parameter, or None for a parameter that waits.
        """
        runs = [
            SimpleNamespace(p=np.array(start, np.float64), t=0, s=defaultdict(float))
            for start in starts
        ]
        shared = defaultdict(float)

        def follow(gradients, rates=None):
            given = [
                (run, g(run.p) if callable(g) else np.asarray(g, np.float64), lr)
                for run, g, lr in zip(runs, gradients, rates or [RATE] * len(runs), strict=True)
                if g is not None
            ]
            self.advance(*zip(*given, strict=True), shared, **changed)
            return [run.p for run in runs]

        return follow

    def follower(self, start, **changed):
        """Return `followers` for one parameter: it takes a gradient and a rate."""
        follow = self.followers([start], **changed)
        return lambda g, lr=RATE: follow([g], [lr])[0]


ADAM = {"beta1": 0.875, "beta2": 0.96875, "epsilon": 2.0**-12}
RMSPROP = {"rho": 0.875, "epsilon": 2.0**-12}
SLOW = {"beta3": 1 - 2.0**-7, "alpha": 3.0, "alpha_warmup": 3, "beta3_warmup": 7}
FACTORED = {"beta2_decay": -0.75, "epsilon": (2.0**-12, 2.0**-3), "d": 1.0}
DECAY = {"weight_decay": 0.125}
SOAP = ADAM | DECAY | {"precondition_frequency": 2}

CASES = [
    Case(optimizer.SGD, sgd),
    Case(optimizer.Momentum, momentum, {"momentum": 0.875}),
    Case(optimizer.Momentum, momentum, {"momentum": 0.75, "use_nesterov": True}, "nesterov"),
    Case(optimizer.Momentum, momentum, {"momentum": 0.5, "rescale_grad": 0.25}, "rescaled", False),
    Case(optimizer.ASGD, asgd, {"batch_num": 3}),
    Case(optimizer.Adagrad, adagrad, {"epsilon": 2.0**-12, "initial_accumulator_value": 0.125}),
    Case(optimizer.Adam, adam, ADAM),
    Case(optimizer.Adam, adam, ADAM | {"amsgrad": True}, "amsgrad"),
    Case(optimizer.AdamW, adamw, ADAM | {"weight_decay": 0.125}),
    Case(optimizer.Adadelta, adadelta, {"rho": 0.875, "epsilon": 2.0**-6}),
    Case(optimizer.RMSProp, rmsprop, RMSPROP | {"momentum": 0.0, "centered": False}),
    Case(optimizer.RMSProp, rmsprop, RMSPROP | {"momentum": 0.5, "centered": True}, "centered"),
    Case(optimizer.Adamax, adamax, ADAM),
    Case(optimizer.NAdam, nadam, ADAM | {"momentum_decay": 2.0**-4}),
    Case(optimizer.RAdam, radam, ADAM),
    Case(optimizer.Rprop, rprop, {"etas": (0.5, 1.25), "learning_rate_range": (2.0**-8, 2.0**-4)}),
    Case(optimizer.Lamb, lamb, ADAM | {"lamb_weight_decay": 0.125}),
    Case(optimizer.Lamb, lamb, ADAM | {"lamb_weight_decay": 0.0, "always_adapt": True}, "always"),
    Case(optimizer.Lion, lion, {"beta1": 0.75, "beta2": 0.875, "weight_decay": 0.125}, "", False),
    Case(
        optimizer.MomentumSGD,
        tvm_momentum,
        {"momentum": 0.75, "dampening": 0.25, "nesterov": True},
        "",
        False,
    ),
    Case(optimizer.AdEMAMix, ademamix, ADAM | SLOW | DECAY, "", False),
    Case(optimizer.Adafactor, adafactor, FACTORED | DECAY, "", False),
    Case(
        optimizer.ScheduleFreeAdamW,
        schedule_free,
        ADAM | DECAY | {"warmup_steps": 3, "r": 0.5},
        like_paddle=False,
    ),
    Case(
        optimizer.Prodigy,
        prodigy,
        # With this coefficient, d grows even on random gradients.
        ADAM | DECAY | {"d0": 0.125, "d_coef": 4096.0, "growth_rate": 1.125},
        like_paddle=False,
        joint=True,
    ),
    # Rotations wait for a GPU and have its own bits, so test_soap.py has them.
    Case(optimizer.SOAP, soap, SOAP | {"max_precondition_dim": 1}, "", False),
]

ADAMW = next(case for case in CASES if case.kind is optimizer.AdamW)


def every_optimizer(test):
    """Run a test with each case. AdamW meets all its other arguments, and the rest take turns."""
    test = pytest.mark.in_turns("case", always=ADAMW)(test)
    return pytest.mark.parametrize("case", CASES, ids=lambda case: case.id)(test)


both_modes = pytest.mark.parametrize("mode", ["eager", "static"])
