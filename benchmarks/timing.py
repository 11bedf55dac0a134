"""Timing in turns, so that a drift in the machine's speed falls on every library alike."""

import statistics
import time
import warnings
from collections.abc import Callable, Mapping

Action = Callable[[], object]
Clock = Callable[[Action], float]

_TURN_SECONDS = 0.1
_REST_SECONDS = 0.15  # the last library's idle workers spin for a while before they sleep
_LEAST_STEPS = 3
_DISTURBED = 4  # on a busy machine, spinning workers can cost a step whole time slices


def more_if_quick(rounds: int, quick: bool) -> int:
    """Return the turns for a row. A shared machine's speed swings between short turns."""
    return 4 * rounds if quick else rounds


def _wall_seconds(step: Action) -> float:
    start = time.perf_counter()
    step()
    return time.perf_counter() - start


def once(step: Action) -> float:
    """Return the milliseconds of one step, for a turn that has no time for more."""
    time.sleep(_REST_SECONDS)
    return 1000 * _wall_seconds(step)


def _turn(prepare: Action, step: Action, clock: Clock) -> list[float]:
    time.sleep(_REST_SECONDS)
    prepare()
    step()  # untimed: it compiles, wakes the workers and refills the caches
    seconds: list[float] = []
    end = time.perf_counter() + _TURN_SECONDS
    while len(seconds) < _LEAST_STEPS or time.perf_counter() < end:
        prepare()
        seconds.append(clock(step))
    return seconds


def medians(
    entries: Mapping[str, tuple[Action, Action]], rounds: int, clock: Clock = _wall_seconds
) -> dict[str, float]:
    """Return median milliseconds. An entry is an untimed preparation, and the step after it."""
    seconds: dict[str, list[float]] = {name: [] for name in entries}
    for _ in range(rounds):
        for name, (prepare, step) in entries.items():
            seconds[name] += _turn(prepare, step, clock)
    for name, samples in seconds.items():
        if (spread := statistics.median(samples) / min(samples)) > _DISTURBED:
            message = f"{name}'s median is {spread:.0f} times its best: rerun on a quiet machine"
            warnings.warn(message, stacklevel=2)
    return {name: 1000 * statistics.median(samples) for name, samples in seconds.items()}
