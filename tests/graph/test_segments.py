"""A plan that is joined into graphs or native calls follows all that changes between its runs."""

import copy

import numpy as np
import pytest

import dualopt as do
from dualopt import amp, jit, nn, optimizer
from dualopt.nn import functional as F
from tests.bits import assert_same_bits

STEADY = 4  # a training step is joined at its third run


class Run:
    """A model with dropout, trained under a scaler, by a captured step or eagerly."""

    def __init__(self, capture):
        do.seed(1)
        self.model = nn.Sequential(nn.Linear(4, 6), nn.Dropout(0.3), nn.Linear(6, 3))
        self.opt = optimizer.AdamW(0.1, parameters=self.model.parameters())
        self.scaler = amp.GradScaler(init_loss_scaling=4.0, incr_every_n_steps=3)
        self.rng, self.losses = np.random.default_rng(0), []
        self.step = capture(self.eager)

    def eager(self, x, y):
        loss = F.cross_entropy(self.model(x), y)
        self.scaler.minimize(self.opt, self.scaler.scale(loss))
        self.opt.clear_grad()
        return loss

    def batch(self, samples=5):
        x, y = self.rng.standard_normal((samples, 4), "float32"), self.rng.integers(3, size=samples)
        return do.to_tensor(x), do.to_tensor(y)

    def train(self, steps=STEADY, samples=5):
        self.losses += [self.step(*self.batch(samples)) for _ in range(steps)]

    def left(self):
        return self.losses, self.model.state_dict(), self.opt.state_dict(), self.scaler.state_dict()


def load_earlier(run):
    saved = copy.deepcopy((run.model.state_dict(), run.opt.state_dict()))
    run.train(2)
    run.model.set_state_dict(saved[0])
    run.opt.set_state_dict(saved[1])


def overflow(run):
    x, y = run.batch()
    run.step(x * np.inf, y)


def tensor_rate(run):
    run.opt.set_lr(rate := do.to_tensor(0.05))
    run.train()
    rate.set_value(0.2)


def freeze_for_a_while(run):
    run.model[0].bias.stop_gradient = True
    run.train()
    run.model[0].bias.stop_gradient = False


def convert_and_back(run):
    run.model.to(dtype="float64").to(dtype="float32")


CHANGES = {
    "rate": lambda run: run.opt.set_lr(0.01),
    "beta": lambda run: run.opt.param_groups[0].update(beta1=0.5),
    "clip": lambda run: run.opt.param_groups[0].update(grad_clip=nn.ClipGradByGlobalNorm(0.1)),
    "tensor rate": tensor_rate,
    "loss scale": lambda run: run.scaler.set_init_loss_scaling(64.0),
    "overflow": overflow,
    "seed": lambda run: do.seed(7),
    "loaded state": load_earlier,
    "eager steps": lambda run: [run.eager(*run.batch()) for _ in range(2)],
    "larger batch": lambda run: run.train(samples=40),
    "frozen": freeze_for_a_while,
    "converted": convert_and_back,
}


def changed(capture, change):
    run = Run(capture)
    run.train()
    change(run)
    run.train()
    return run


@pytest.mark.parametrize("change", CHANGES)
def test_a_joined_step_follows_a_change_as_eager_code_does(change):
    expected = changed(lambda step: step, CHANGES[change]).left()
    run = changed(jit.to_static, CHANGES[change])
    assert_same_bits(run.left(), expected)
    replay = run.step.profile(*run.batch()).replay
    on_the_cpu = "1 native call"
    if change == "tensor rate":  # NumPy copies it to the kernel's numbers
        on_the_cpu = "2 native calls and 1 separate call (fused_update)"
    assert replay == (on_the_cpu if do.get_device() == "cpu" else "1 CUDA graph")


def trained_twice_in_a_call(capture, *, rate_from_loss):
    w, rate = do.Parameter([1.0, -2.0]), do.to_tensor(0.1)
    schedule = optimizer.lr.StepDecay(0.1, 1, 0.9)
    opts = [optimizer.Rprop(rate, parameters=[w]), optimizer.Adam(schedule, parameters=[w])]

    @capture
    def step():
        for opt in (*opts, *opts):
            loss = w.square().sum()
            if rate_from_loss:
                do.assign(loss.detach() * 0.01, rate)
            opt.minimize(loss)
            opt.clear_grad()
        schedule.step()

    for _ in range(STEADY + 1):
        step()
    return w, [opt.state_dict() for opt in opts]


@pytest.mark.parametrize("rate_from_loss", [False, True])
def test_several_updates_in_one_plan_each_see_what_came_before(rate_from_loss):
    ways = (lambda step: step, jit.to_static)
    assert_same_bits(*(trained_twice_in_a_call(way, rate_from_loss=rate_from_loss) for way in ways))
