"""Whatever changes between calls, a captured function gives eager's bits or an error."""

import random

import numpy as np
import pytest

import dualopt as do
from dualopt import jit, nn, optimizer
from tests.bits import assert_same_bits

ROUNDS = 24


class Model(nn.Layer):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(3, 3), nn.Dropout(0.25), nn.Tanh())
        self.head = nn.Linear(3, 3)
        self.register_buffer("mean", do.zeros([3]))
        self.register_buffer("visits", do.zeros([]))
        self.gate, self.skip = do.to_tensor(True), do.to_tensor(0)
        self.gains, self.residual, self.peeks = [1.0, {"last": 1.0}], False, False

    def loss(self, x):
        y = self.body(x[self.skip :]) * self.gains[0]
        if self.residual:
            y = y + x[self.skip :]
        if self.training:
            self.mean = 0.5 * self.mean + y.detach().mean(0)
        self.visits.add_(1)
        if self.peeks:  # the one thing here that no program can follow
            y = y * self.visits.item()
        self.last = (y - self.mean) @ self.head.weight
        decay = sum(p.square().sum() for p in self.parameters() if p.trainable)
        return (self.last.sin() if self.gate else self.last).mean() * self.gains[1]["last"] + decay


def flip(owner, name):
    setattr(owner, name, not getattr(owner, name))


def values(rng, *shape):
    return np.float32([rng.uniform(-1, 1) for _ in range(np.prod(shape))]).reshape(shape)


CHANGES = [
    lambda m, opt, rng: None,
    lambda m, opt, rng: flip(m, "residual"),
    lambda m, opt, rng: flip(rng.choice(m.sublayers(True)), "training"),
    lambda m, opt, rng: flip(rng.choice(m.body.parameters()), "stop_gradient"),
    lambda m, opt, rng: setattr(m, "peeks", rng.random() < 0.5),
    lambda m, opt, rng: m.gate.set_value(not m.gate),
    lambda m, opt, rng: m.skip.set_value(rng.randrange(3)),
    lambda m, opt, rng: setattr(m, "skip", do.to_tensor(rng.randrange(3))),
    lambda m, opt, rng: m.gains.__setitem__(0, rng.choice([0.5, 1, 1.0])),
    lambda m, opt, rng: m.gains[1].update(last=rng.random()),
    lambda m, opt, rng: setattr(m, "mean", do.to_tensor(values(rng, 3))),
    lambda m, opt, rng: m.mean.set_value(values(rng, 3)),
    lambda m, opt, rng: m.head.weight.set_value(values(rng, 3, 3)),
    lambda m, opt, rng: setattr(m.head, "weight", do.Parameter(values(rng, 3, 3))),
    lambda m, opt, rng: setattr(m.head, "bias", rng.choice([None, do.Parameter(values(rng, 3))])),
    lambda m, opt, rng: setattr(m.body[1], "p", rng.choice([0.0, 0.5])),
    lambda m, opt, rng: m.body.append(rng.choice([nn.ReLU, nn.Tanh])()),
    lambda m, opt, rng: len(m.body) > 2 and m.body.pop(),
    lambda m, opt, rng: m.body.__setitem__(0, nn.Linear(3, 3)),
    lambda m, opt, rng: m.to(dtype="float16").to(dtype="float32"),
    lambda m, opt, rng: m.clear_gradients(rng.random() < 0.5),
    lambda m, opt, rng: opt.set_lr(rng.random() / 10),
]


def history(seed, capture):
    """Yield what each call returns and leaves, and whether it was refused and so run eagerly."""
    do.seed(seed)
    rng, model = random.Random(seed), Model()
    opt = optimizer.Momentum(0.05, parameters=model.parameters())

    def step(x):
        loss = model.loss(x)
        loss.backward()
        opt.step()
        opt.clear_grad()
        return loss

    whole, forward = capture(step), capture(model.loss)
    for _ in range(ROUNDS):
        for change in rng.sample(CHANGES, rng.randrange(3)):
            change(model, opt, rng)
        x, refused = do.to_tensor(values(rng, 4, 3)), False
        function = forward if rng.random() < 0.3 else whole
        try:
            loss = function(x)
        except RuntimeError as error:
            assert model.peeks and "then reads its values" in str(error)
            loss, refused = (model.loss if function is forward else step)(x), True
        if function is forward:
            (loss + model.last.sum()).backward()
        model.peeks = False
        tensors = [loss, model.last, *model.state_dict().values()]
        tensors += [p.grad for p in model.parameters()]
        yield [None if t is None else t.numpy() for t in tensors], refused


@pytest.mark.parametrize("seed", range(6))
def test_random_changes_between_calls_give_eagers_bits_or_an_error(seed):
    wanted, _ = zip(*history(seed, lambda function: function), strict=True)
    got, refused = zip(*history(seed, jit.to_static), strict=True)
    assert_same_bits(got, wanted)
    assert sum(refused) < ROUNDS / 4
