"""One training script, run in every mode."""

import numpy as np

import dualopt as do
from dualopt import nn, optimizer, static
from dualopt.jit import to_static
from tests.bits import assert_same_bits


class Model(nn.Layer):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4)
        self.norm = nn.BatchNorm1D(4)
        self.register_buffer("count", do.zeros([]))


def begin():
    do.seed(3)
    model = Model()
    return model, optimizer.AdamW(0.05, parameters=model.parameters(), weight_decay=0.1)


def batches(numbers=(2, 0, 3, 1, 2, 0)):
    random = np.random.default_rng(0)
    return [(random.normal(size=(3 + n % 2, 4)).astype("float32"), np.array(n)) for n in numbers]


def state(model, opt):
    return [*model.state_dict().values(), opt.state_dict()["state"], do.get_rng_state()["draws"]]


def called(function, wrap=lambda f: f, outside=False):
    """Return all that calls of `function(model, opt, x, n)` give and leave."""
    model, opt = begin()
    wrapped, seen = wrap(lambda x, n: function(model, opt, x, n)), []
    for x, n in batches():
        seen.append(loss := wrapped(do.to_tensor(x), do.to_tensor(n)))
        if outside and not loss.stop_gradient:
            loss.backward()
        seen.append([_gradient(p) for p in model.parameters()])
        if outside:
            opt.step()
            opt.clear_grad()
    return seen[::2], state(model, opt), seen[1::2]


def _gradient(parameter):
    (gradient,) = do.eager.leaves.gradients([parameter])
    return None if gradient is None else gradient.numpy()


def executed(function):
    (model, opt), main, executor = begin(), static.Program(), static.Executor()
    with static.program_guard(main):
        loss = function(model, opt, static.data("x", [None, 4]), static.data("n", [], "int64"))
    losses = [executor.run(main, {"x": x, "n": n}, [loss])[0] for x, n in batches()]
    return losses, state(model, opt)


def free_batch(function):
    return to_static(function, [static.InputSpec([None, 4])])


def assert_modes_agree(step, *, keeps_gradients=False):
    """A program begins each run with no gradients, so a step that keeps some cannot be one."""
    expected = called(step)
    assert_same_bits(called(step, to_static), expected, "to_static")
    assert_same_bits(called(step, free_batch), expected, "free batch size")
    if not keeps_gradients:
        assert_same_bits(executed(step), expected[:2], "program")
