"""Schedules that climb to a peak and come down, once or again and again."""

import math
from collections.abc import Callable
from itertools import pairwise

from dualopt import options
from dualopt.eager.arguments import checked
from dualopt.optimizer.lr.cosine import along_cosine
from dualopt.optimizer.lr.scheduler import LRScheduler


@checked
class OneCycleLR(LRScheduler):
    """From `max_learning_rate / divide_factor` up to the maximum, then to `end_learning_rate`.

    The peak is at epoch `phase_pct · total_steps − 1` and the end at `total_steps − 1`. With
    `three_phase` the rate first returns to its start, as fast as it rose. Each phase is a half
    cosine (`"cos"`) or a line (`"linear"`). A step past epoch `total_steps` raises.

    >>> schedule = optimizer.lr.OneCycleLR(1.0, 4, 2.0, 0.0, phase_pct=0.5)
    >>> [schedule.step(epoch) or round(schedule(), 4) for epoch in range(4)]
    [0.5, 1.0, 0.5, 0.0]
    """

    def __init__(
        self,
        max_learning_rate: float,
        total_steps: int,
        divide_factor: float = 25.0,
        end_learning_rate: float = 0.0001,
        phase_pct: float = 0.3,
        anneal_strategy: str = "cos",
        three_phase: bool = False,
        last_epoch: int = -1,
        verbose: bool = False,
    ) -> None:
        peak = options.rate("max_learning_rate", max_learning_rate)
        self.total_steps = options.count("total_steps", total_steps)
        first = peak / options.real("divide_factor", divide_factor, above=0)
        last = options.rate("end_learning_rate", end_learning_rate)
        self.anneal_strategy = options.one_of("anneal_strategy", anneal_strategy, "cos", "linear")
        returns = options.flag("three_phase", three_phase)
        limit = {"below": 0.5} if returns else {"at_most": 1.0}
        share = options.real("phase_pct", phase_pct, at_least=0, **limit)
        top = share * self.total_steps - 1
        back = [(2 * top, first)] if returns else []
        self._corners = [(0.0, first), (top, peak), *back, (self.total_steps - 1, last)]
        super().__init__(first, last_epoch, verbose)

    def get_lr(self) -> float:
        t = self.last_epoch
        if t > self.total_steps:
            raise ValueError(f"epoch must be at most total_steps={self.total_steps}, got {t}")
        for (since, start), (until, end) in pairwise(self._corners):
            if t <= until:
                done = (t - since) / (until - since) if until > since else 1.0
                if self.anneal_strategy == "cos":
                    return along_cosine(start, end, done)
                return start * (1 - done) + end * done
        return self._corners[-1][1]


@checked
class CyclicLR(LRScheduler):
    """`base_learning_rate + (max_learning_rate − base_learning_rate) · wave · scale`.

    The wave goes from 0 to 1 in `step_size_up` epochs, and back in `step_size_down` (as many, by
    default). At epoch t of cycle c = 1, 2, …, the scale is 1 for the mode `"triangular"`, `2^(1−c)`
    for `"triangular2"`, and `exp_gamma^t` for `"exp_range"`. In place of a mode, `scale_fn` gives
    it from c, or from t with `scale_mode="iterations"`.

    >>> schedule = optimizer.lr.CyclicLR(0.0, 1.0, 2, mode="triangular2")
    >>> [schedule.step(epoch) or round(schedule(), 4) for epoch in range(7)]
    [0.0, 0.5, 1.0, 0.5, 0.0, 0.25, 0.5]
    """

    def __init__(
        self,
        base_learning_rate: float,
        max_learning_rate: float,
        step_size_up: int,
        step_size_down: int | None = None,
        mode: str = "triangular",
        exp_gamma: float = 1.0,
        scale_fn: Callable[[float], float] | None = None,
        scale_mode: str = "cycle",
        last_epoch: int = -1,
        verbose: bool = False,
    ) -> None:
        low = options.rate("base_learning_rate", base_learning_rate)
        self.max_lr = options.real("max_learning_rate", max_learning_rate, at_least=low)
        self.step_size_up = options.count("step_size_up", step_size_up)
        down = step_size_up if step_size_down is None else step_size_down
        self.step_size_down = options.count("step_size_down", down)
        self.mode = options.one_of("mode", mode, "triangular", "triangular2", "exp_range")
        self.exp_gamma = options.real("exp_gamma", exp_gamma, above=0)
        self.scale_fn = None if scale_fn is None else options.function("scale_fn", scale_fn)
        self.scale_mode = options.one_of("scale_mode", scale_mode, "cycle", "iterations")
        if scale_fn is not None and mode != "triangular":
            raise ValueError(f"scale_fn takes the place of mode: give only one, got mode={mode!r}")
        if exp_gamma != 1 and mode != "exp_range":
            raise ValueError(f"exp_gamma={exp_gamma} needs mode='exp_range', got mode={mode!r}")
        if scale_mode == "iterations" and scale_fn is None and mode != "exp_range":
            raise ValueError(f"scale_mode='iterations' needs a scale_fn, got only mode={mode!r}")
        super().__init__(low, last_epoch, verbose)

    def get_lr(self) -> float:
        up, down = self.step_size_up, self.step_size_down
        finished, since = divmod(self.last_epoch, up + down)
        wave = min(since / up, (up + down - since) / down)
        return self.base_lr + (self.max_lr - self.base_lr) * wave * self._scale(finished + 1)

    def _scale(self, cycle: float) -> float:
        if self.scale_fn is not None:
            return self.scale_fn(cycle if self.scale_mode == "cycle" else self.last_epoch)
        if self.mode == "triangular2":
            return math.pow(0.5, cycle - 1)
        return math.pow(self.exp_gamma, self.last_epoch)
