"""Every schedule: its rates, its state, its errors, and that it costs no kernel or plan."""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import pytest

import dualopt
from dualopt import optimizer
from dualopt.optimizer import lr
from dualopt.optimizer.step import engine, traces
from tests.dualopt.optimizer.catalog import both_modes
from tests.dualopt.optimizer.runs import Stepper, parameters

EPOCHS = 20
LOSSES = [5.0, 4.0, 4.5, 4.2, 4.1, 3.0, 3.5, 2.9, 3.3, 3.2, 3.1, 3.4, 1.0, *[2.0] * 8]


@dataclass(frozen=True)
class Schedule:
    """A class's name, its arguments (a Schedule for a nested one), and the rate at epoch t."""

    name: str
    arguments: tuple
    formula: Callable
    options: dict = field(default_factory=dict)

    def make(self, library=lr, **options):
        given = [a.make(library) if isinstance(a, Schedule) else a for a in self.arguments]
        return getattr(library, self.name)(*given, **self.options, **options)


def wave(share):
    return math.cos(math.pi * share / 2) ** 2


def teeth(t):
    return np.interp(t % 5, [0, 2, 5], [0, 1, 0])


def restarted(t):
    start, end = next((a, b) for a, b in [(0, 3), (3, 9), (9, 21)] if t < b)
    return 0.1 + 0.4 * wave((t - start) / (end - start))


STEP = Schedule("StepDecay", (0.5, 3, 0.5), lambda t: 0.5 / 2 ** (t // 3))
BY_EPOCH = [
    STEP,
    Schedule("MultiStepDecay", (0.5, [2, 7], 0.5), lambda t: 0.5 / 2 ** ((t >= 2) + (t >= 7))),
    Schedule(
        "PiecewiseDecay",
        ([2, 7], [0.5, 0.2, 0.3]),
        lambda t: 0.5 if t < 2 else 0.2 if t < 7 else 0.3,
    ),
    Schedule("ExponentialDecay", (0.5, 0.9), lambda t: 0.5 * 0.9**t),
    Schedule("NaturalExpDecay", (0.5, 0.1), lambda t: 0.5 / math.e ** (t / 10)),
    Schedule("InverseTimeDecay", (0.5, 0.1), lambda t: 5 / (10 + t)),
    Schedule("PolynomialDecay", (0.5, 8, 0.1, 2.0), lambda t: 0.1 + 0.4 * max(0, 1 - t / 8) ** 2),
    Schedule(
        "PolynomialDecay",
        (0.5, 8, 0.1, 1.0, True),
        lambda t: 0.5 - 0.4 * t / (8 if t <= 8 else 16 if t <= 16 else 24),
    ),
    Schedule("LinearLR", (0.5, 8, 0.2, 0.8), lambda t: np.interp(t, [0, 8], [0.1, 0.4])),
    Schedule("LambdaDecay", (0.5, lambda t: 1 / (t + 1)), lambda t: 0.5 / (t + 1)),
    Schedule("MultiplicativeDecay", (0.5, lambda t: t / (t + 1)), lambda t: 0.5 / (t + 1)),
    Schedule("NoamDecay", (16, 4, 2.0), lambda t: t and 0.5 * min(t**-0.5, t / 8)),
    Schedule("LinearWarmup", (0.3, 4, 0.1, 0.5), lambda t: 0.1 + t / 10 if t < 4 else 0.3),
    Schedule(
        "LinearWarmup", (STEP, 5, 0.0, 0.5), lambda t: t / 10 if t < 5 else STEP.formula(t - 5)
    ),
    Schedule("CosineAnnealingDecay", (0.5, 8, 0.1), lambda t: 0.1 + 0.4 * wave(t / 8)),
    Schedule("CosineAnnealingWarmRestarts", (0.5, 3), lambda t: 0.5 * wave(t % 3 / 3)),
    Schedule("CosineAnnealingWarmRestarts", (0.5, 3, 2, 0.1), restarted),
    Schedule(
        "OneCycleLR",
        (0.5, 24, 5.0, 0.0, 0.25),
        lambda t: 0.5 - 0.4 * wave(t / 5) if t < 5 else 0.5 * wave((t - 5) / 18),
    ),
    Schedule(
        "OneCycleLR",
        (0.5, 21, 5.0, 0.01, 0.25, "linear", True),
        lambda t: np.interp(t, [0, 4.25, 8.5, 20], [0.1, 0.5, 0.1, 0.01]),
    ),
    Schedule("CyclicLR", (0.1, 0.5, 2, 3), lambda t: 0.1 + 0.4 * teeth(t)),
    Schedule(
        "CyclicLR", (0.1, 0.5, 2, 3, "triangular2"), lambda t: 0.1 + 0.4 * teeth(t) / 2 ** (t // 5)
    ),
    Schedule(
        "CyclicLR", (0.1, 0.5, 2, 3, "exp_range", 0.9), lambda t: 0.1 + 0.4 * teeth(t) * 0.9**t
    ),
    Schedule(
        "CyclicLR",
        (0.1, 0.5, 2, 3),
        lambda t: 0.1 + 0.4 * teeth(t) / (t // 5 + 1),
        {"scale_fn": lambda c: 1 / c},
    ),
    Schedule(
        "CyclicLR",
        (0.1, 0.5, 2, 3),
        lambda t: 0.1 + 0.02 * teeth(t) * t,
        {"scale_fn": lambda t: t / 20, "scale_mode": "iterations"},
    ),
]
PLATEAU = Schedule(
    "ReduceOnPlateau",
    (0.5, "min", 0.5, 1),
    lambda t: max(0.04, 0.5 / 2 ** sum(t >= cut for cut in (4, 10, 15, 18))),
    {"cooldown": 1, "min_lr": 0.04},
)
SCHEDULES = [*BY_EPOCH, PLATEAU]
every_schedule = pytest.mark.parametrize("case", SCHEDULES, ids=lambda case: case.name)
every_schedule_by_epoch = pytest.mark.parametrize("case", BY_EPOCH, ids=lambda case: case.name)


def rates(schedule, steps=EPOCHS):
    """Return the rate before each of some steps."""
    seen = []
    for _ in range(steps):
        seen.append(schedule())
        follows_metric = type(schedule).__name__ == "ReduceOnPlateau"
        schedule.step(*([LOSSES[schedule.last_epoch]] if follows_metric else []))
    return seen


def test_the_list_covers_every_schedule():
    assert {case.name for case in SCHEDULES} == set(lr.__all__) - {"LRScheduler"}


@every_schedule
def test_the_rates_follow_the_formula(case):
    assert rates(case.make()) == pytest.approx([case.formula(t) for t in range(EPOCHS)], abs=1e-14)


@every_schedule
def test_a_state_resumes_exactly_through_json_from_any_epoch(case):
    unbroken = rates(case.make())
    for stop in range(EPOCHS):
        first, second = case.make(), case.make()
        rates(first, stop)
        rates(second, 9)
        second.set_state_dict(json.loads(json.dumps(first.state_dict(), allow_nan=False)))
        assert second.state_dict() == first.state_dict()
        assert rates(second, EPOCHS - stop) == unbroken[stop:]


@every_schedule_by_epoch
def test_a_jump_or_a_late_start_gives_the_rates_of_stepping_there(case):
    unbroken, schedule = rates(case.make()), case.make()
    for epoch in (11, 2, 17, 0):
        schedule.step(np.int64(epoch))
        assert type(schedule.state_dict()["last_epoch"]) is int
        assert rates(schedule, 3) == unbroken[epoch : epoch + 3]
        assert rates(case.make(last_epoch=epoch - 1), 3) == unbroken[epoch : epoch + 3]


def test_warm_restarts_take_a_fraction_of_an_epoch():
    schedule = lr.CosineAnnealingWarmRestarts(0.5, 3, 2, 0.1)
    schedule.step(4.5)
    assert schedule() == pytest.approx(restarted(4.5))


def spoiled(state):
    yield state | {"extra": 1}
    for key, value in state.items():
        yield {other: kept for other, kept in state.items() if other != key}
        for bad in spoiled(value) if isinstance(value, dict) else ("1", math.nan):
            yield state | {key: bad}


@every_schedule
def test_a_refused_state_changes_nothing(case):
    source, target = case.make(), case.make()
    rates(source, 12)
    before = target.state_dict()
    for state in [None, *spoiled(source.state_dict())]:
        with pytest.raises(ValueError, match="got"):
            target.set_state_dict(state)
        assert target.state_dict() == before


@both_modes
@every_schedule
def test_a_schedule_sets_each_step_with_no_new_trace_plan_or_recording(case, mode, monkeypatch):
    params, schedule = parameters([(3,)], "float64"), case.make()
    start = params[0].numpy().copy()
    step = Stepper(optimizer.SGD(schedule, params), params)
    for _ in range(EPOCHS):
        step(mode, [np.ones(3)])  # records its program once, and then only runs it
        rates(schedule, 1)
        # Kernels are built only for a new trace or a new plan.
        for module, maker in ((traces, "trace"), (engine, "UpdatePlan")):
            monkeypatch.setattr(module, maker, lambda *_, **__: pytest.fail("it was built again"))
    np.testing.assert_allclose(start - params[0].numpy(), sum(map(case.formula, range(EPOCHS))))


@pytest.mark.parametrize("wrap", [float, np.float32, np.atleast_1d, dualopt.to_tensor])
def test_a_plateau_takes_any_one_value_and_never_keeps_nan_as_its_best(wrap):
    schedule = lr.ReduceOnPlateau(1.0, "max", 0.5, 0, threshold=1, threshold_mode="abs")
    seen = [schedule.step(wrap(metric)) or schedule() for metric in (math.nan, 1.0, 1.5, 2.5)]
    assert seen == [0.5, 0.5, 0.25, 0.25]
    assert json.dumps(schedule.state_dict()["best"]) == "2.5"


def test_one_cycle_holds_its_end_for_one_epoch_and_then_refuses_to_step():
    schedule = lr.OneCycleLR(1.0, 4, end_learning_rate=0.01, anneal_strategy="linear")
    rates(schedule, 4)
    with pytest.raises(ValueError, match="at most total_steps=4, got 5"):
        schedule.step()
    assert schedule.state_dict() == {"last_epoch": 4, "last_lr": 0.01}


def test_verbose_prints_each_rate(capsys):
    lr.ExponentialDecay(1.0, 0.5, verbose=True).step()
    assert capsys.readouterr().out.endswith("Epoch 1: ExponentialDecay set the rate to 0.5.\n")


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: lr.StepDecay(-1, 2), r"learning_rate must be in \[0, inf\), got -1"),
        (lambda: lr.StepDecay(dualopt.to_tensor(1.0), 2), "got a tensor"),
        (lambda: lr.StepDecay(1, 0), "step_size must be at least 1, got 0"),
        (lambda: lr.StepDecay(1, 2.5), "step_size must be an integer, got 2.5"),
        (lambda: lr.StepDecay(1, 2, last_epoch=-2), "last_epoch must be at least -1, got -2"),
        (lambda: lr.StepDecay(1, 2).step(-1), r"epoch must be in \[0, inf\), got -1"),
        (lambda: lr.ExponentialDecay(1, 1.5), r"gamma must be in \(0, 1\], got 1.5"),
        (lambda: lr.MultiStepDecay(1, [3, 3]), r"strictly increasing, got \[3, 3\]"),
        (lambda: lr.PiecewiseDecay([1], [0.1]), "values must have 2 items"),
        (lambda: lr.LambdaDecay(1, 0.5), "lr_lambda must be a function"),
        (lambda: lr.LambdaDecay(1, lambda t: -1), "the scheduler's learning rate must be in"),
        (lambda: lr.LinearWarmup(1, 2, 0.5, 0.1), r"end_lr must be in \[0.5, inf\), got 0.1"),
        (lambda: lr.LinearWarmup(PLATEAU.make(), 2, 0, 1), "no metric"),
        (lambda: lr.OneCycleLR(1, 9, phase_pct=0.5, three_phase=True), r"\[0, 0.5\), got 0.5"),
        (lambda: lr.CyclicLR(0, 1, 2, mode="saw"), "mode must be one of .* got 'saw'"),
        (lambda: lr.CyclicLR(0, 1, 2, exp_gamma=0.5), "needs mode='exp_range'"),
        (lambda: lr.CyclicLR(0, 1, 2, mode="triangular2", scale_fn=abs), "give only one"),
        (lambda: lr.CyclicLR(0, 1, 2, scale_mode="iterations"), "needs a scale_fn"),
        (lambda: PLATEAU.make().step(np.ones(2)), r"one value, got shape \(2,\)"),
    ],
)
def test_a_mistake_is_named(mistake, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mistake()
