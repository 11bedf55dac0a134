"""`interpreted()` around the steps of a torch optimizer."""

import numpy as np
import pytest
import torch

from dualopt.optimizer import Accumulator, Optimizer
from dualopt.optimizer.rules import interpreted, parameter_name
from dualopt.torch import from_rule
from tests.bits import assert_same_bits


def test_a_rule_sees_torchs_tensors_and_a_broken_promise_changes_none():
    seen = []

    class Summing(Optimizer):
        accumulators = {"sum": Accumulator(nonnegative=True)}

        def rule(self, p, g, state, hyper):
            new = p - hyper.lr * (state.sum + g)
            if name := parameter_name():
                seen.append((name, new.numpy()))
            return new, {"sum": state.sum + g}

    params = [torch.nn.Parameter(torch.ones(shape)) for shape in [(2, 3), (4,)]]
    opt = from_rule(Summing)(params, lr=0.25)
    for p in params:
        p.grad = torch.arange(float(p.numel())).reshape(p.shape)
    opt.step()
    with interpreted():
        opt.step()
        after = [(str(at), p.detach().numpy().copy()) for at, p in enumerate(params)]
        assert_same_bits(seen, after)
        params[1].grad *= -3
        with pytest.raises(ValueError, match="'sum' with nonnegative=True, but for parameter '1'"):
            opt.step()
    for p, (_, wanted) in zip(params, after, strict=True):
        np.testing.assert_array_equal(p.detach(), wanted)
        assert opt.state[p]["step"] == 2
