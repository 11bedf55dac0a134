"""Lion beside Optax's, for 20 steps in either mode."""

import optax
import pytest
from numpy.testing import assert_allclose

from dualopt import optimizer
from tests.dualopt.optimizer.catalog import RATE, both_modes
from tests.dualopt.optimizer.runs import Stepper, parameters, values


@both_modes
@pytest.mark.parametrize("decay", [0.0, 0.125])
def test_twenty_steps_match_optax(mode, decay):
    ours = parameters()
    theirs = [p.numpy().copy() for p in ours]
    step = Stepper(optimizer.Lion(RATE, 0.75, 0.875, ours, decay), ours)
    peer = optax.lion(RATE, b1=0.75, b2=0.875, weight_decay=decay)
    state = peer.init(theirs)
    for at in range(20):
        step(mode, values(seed=at))
        updates, state = peer.update(values(seed=at), state, theirs)
        theirs = optax.apply_updates(theirs, updates)
    for mine, other in zip(ours, theirs, strict=True):
        assert_allclose(mine.numpy(), other, rtol=0, atol=2e-5)
