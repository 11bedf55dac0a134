"""A line search for a step that meets the strong Wolfe conditions.

These are algorithms 3.5 and 3.6 of Nocedal and Wright's Numerical Optimization, with Paddle's
constants and safeguards, so that the same steps are tried. Unlike Paddle's, it never takes a trial
that lowers the loss too little as the better end of an interval.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

_DECREASE, _CURVATURE = 1e-4, 0.9
_MOST_REFINEMENTS = 25
_NARROWEST = 1e-9


class Trial(NamedTuple):
    """The loss at one step along the line, and its slope there."""

    step: float
    loss: float
    slope: float
    gradient: Any

    @property
    def is_finite(self) -> bool:
        """Whether the loss and the slope are."""
        return math.isfinite(self.loss) and math.isfinite(self.slope)


def _cubic_minimum(a: Trial, b: Trial, least: float, most: float) -> float:
    """Return the minimum of the cubic through two trials, within bounds, or else their middle."""
    left, right = (a, b) if a.step <= b.step else (b, a)
    middle, width = (least + most) / 2, right.step - left.step
    if not width:
        return middle
    bend = left.slope + right.slope - 3 * (right.loss - left.loss) / width
    if not (square := bend * bend - left.slope * right.slope) >= 0:
        return middle
    root = math.sqrt(square)
    above, below = right.slope + root - bend, right.slope - left.slope + 2 * root
    step = right.step - width * (above / below if below else above * math.inf)
    return middle if math.isnan(step) else min(max(step, least), most)


def _is_too_high(trial: Trial, start: Trial) -> bool:
    return not trial.is_finite or trial.loss > start.loss + _DECREASE * trial.step * start.slope


def _is_flat(trial: Trial, start: Trial) -> bool:
    return abs(trial.slope) <= -_CURVATURE * start.slope


def _by_loss(a: Trial, b: Trial) -> tuple[Trial, Trial]:
    return (a, b) if a.loss <= b.loss or not b.is_finite else (b, a)


def _zoom(
    evaluate: Callable[[float], Trial],
    start: Trial,
    ends: tuple[Trial, Trial],
    reach: float,
    refinements: int,
) -> Trial:
    """Narrow an interval that has an acceptable step, given its better end first."""
    (low, high), has_crept = ends, False
    for _ in range(refinements):
        least, most = sorted([low.step, high.step])
        if (most - least) * reach < _NARROWEST:
            break
        step, margin = _cubic_minimum(low, high, least, most), 0.1 * (most - least)
        creeps = min(most - step, step - least) < margin
        if creeps and (has_crept or step in (least, most)):
            step = most - margin if most - step < step - least else least + margin
            creeps = False
        has_crept, trial = creeps, evaluate(step)
        if _is_too_high(trial, start) or trial.loss >= low.loss:
            high = trial
        elif _is_flat(trial, start):
            return trial
        else:
            low, high = trial, low if trial.slope * (high.step - low.step) >= 0 else high
    return low


def strong_wolfe(
    evaluate: Callable[[float], Trial], start: Trial, step: float, reach: float
) -> Trial:
    """Return a trial that meets the conditions, or else the best found, which may be `start`.

    A trial that is not finite counts as too far, so the result is finite.

    Args:
        start: The trial at step 0, whose slope is negative.
        step: The first to try.
        reach: How far a step of 1 moves any element.
    """
    before, trial = start, evaluate(step)
    for done in range(_MOST_REFINEMENTS):
        has_risen = _is_too_high(trial, start) or (done > 1 and trial.loss >= before.loss)
        if not has_risen and _is_flat(trial, start):
            return trial
        if has_risen or trial.slope >= 0:
            ends = (before, trial) if has_risen else _by_loss(before, trial)
            return _zoom(evaluate, start, ends, reach, _MOST_REFINEMENTS - done)
        least = trial.step + 0.01 * (trial.step - before.step)
        before, trial = trial, evaluate(_cubic_minimum(before, trial, least, 10 * trial.step))
    return _by_loss(start, trial)[0]
