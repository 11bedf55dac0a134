"""One training step, run in each way that the library offers."""

import numpy as np

import dualopt as do
from dualopt import nn, optimizer, static

WAYS = ["program", "whole step", "forward only"]


def leaf(value):
    return do.to_tensor(value, stop_gradient=False)


def two_layers():
    return nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))


def batches(count=3, shape=(6, 4)):
    return list(np.random.default_rng(0).normal(size=(count, *shape)).astype("float32"))


def trained(way, make, loss_of, data=None, *, prepare=None):
    """Return the losses and the final state of `make()`, after a step on each batch."""
    data = batches() if data is None else data
    do.seed(1)
    model = make()
    opt = optimizer.Adam(0.05, parameters=model.parameters())
    kept = prepare and prepare(model, opt)  # noqa: F841 - a handle may have to stay alive

    def forward(x):
        return loss_of(model, x)

    def step(x, forward=forward):
        loss = forward(x)
        loss.backward()
        opt.step()
        opt.clear_grad()
        return loss

    if way == "program":
        with static.program_guard(main := static.Program()):
            loss = step(static.data("x", [None, *data[0].shape[1:]]))
        executor = static.Executor()
        losses = [executor.run(main, {"x": x}, [loss])[0] for x in data]
    else:
        captured = do.jit.to_static(forward)
        run = {
            "eager": step,
            "whole step": do.jit.to_static(step),
            "forward only": lambda x: step(x, captured),
        }[way]
        losses = [run(do.to_tensor(x)).numpy() for x in data]
    state = [tensor.numpy() for tensor in model.state_dict().values()]
    return [losses, state, do.get_rng_state()["draws"]]
