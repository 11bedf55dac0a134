"""Each schedule beside Paddle's: its signature and its rates."""

import inspect

import numpy as np
import paddle
import pytest

from dualopt.optimizer import lr
from tests.dualopt.optimizer.test_schedules import every_schedule, every_schedule_by_epoch, rates

PEER = paddle.optimizer.lr


@pytest.mark.parametrize("name", PEER.__all__)
def test_the_arguments_have_paddles_names_order_and_defaults(name):
    ours, theirs = (
        [(p.name, p.default) for p in inspect.signature(getattr(library, name)).parameters.values()]
        for library in (lr, PEER)
    )
    assert ours == theirs


@every_schedule
def test_the_rates_match_paddle(case):
    assert rates(case.make()) == pytest.approx(rates(case.make(PEER)), abs=1e-12)


@every_schedule_by_epoch
def test_a_jump_lands_on_the_rate_that_paddle_steps_to(case):
    # Not on that of Paddle's own jump: its LinearLR works from the rate before, wherever that was.
    schedule, theirs = case.make(), rates(case.make(PEER))
    for epoch in (11, 2, 17, 0):
        schedule.step(epoch)
        assert schedule() == pytest.approx(theirs[epoch], abs=1e-12)


def test_fractional_epochs_of_warm_restarts_match_paddle():
    ours, theirs = (library.CosineAnnealingWarmRestarts(0.5, 3, 2, 0.1) for library in (lr, PEER))
    for epoch in (0.25, 4.5, None, 10.75):
        ours.step(epoch)
        theirs.step(epoch)
        assert ours() == pytest.approx(theirs(), abs=1e-12)


@pytest.mark.parametrize("mode", ["min", "max"])
@pytest.mark.parametrize("threshold_mode", ["rel", "abs"])
@pytest.mark.parametrize("floor", [{"min_lr": 0.01}, {"epsilon": 0.05}])
def test_a_plateau_follows_a_noisy_metric_as_paddles_does(mode, threshold_mode, floor):
    ours, theirs = (
        library.ReduceOnPlateau(1.0, mode, 0.5, 2, 0.25, threshold_mode, 2, **floor)
        for library in (lr, PEER)
    )
    for metric in np.random.default_rng(0).standard_normal(80).cumsum().tolist():
        ours.step(metric)
        theirs.step(metric)
        assert ours.state_dict() == theirs.state_dict()
    assert ours() < 1
