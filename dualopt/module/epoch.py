"""One epoch of training: its steps, in lockstep with the other ranks, and its progress bar."""

import sys
from collections.abc import Iterable, Iterator
from importlib import import_module
from itertools import count, islice
from typing import Any

from dualopt import options
from dualopt.io import DataBatch
from dualopt.metric.running import EvalMetric
from dualopt.parallel.world import World


def pass_over(
    data: Iterable[DataBatch], reset: bool, most: int | None = None
) -> Iterator[DataBatch]:
    """Return an iterator over the first batches of an iterator with `reset()`, or of a list."""
    if reset and hasattr(data, "reset"):
        data.reset()
    return islice(data, None if most is None else options.count("num_batch", most, 0))


def said(metric: EvalMetric) -> str:
    """Return a metric's names and values as text."""
    return ", ".join(f"{name} {value:.4g}" for name, value in metric.get_name_value())


def steps(
    data: Any, title: str, metric: EvalMetric, world: World | None
) -> Iterator[tuple[int, DataBatch | None]]:
    """Yield each step's number and batch, which is None once only other ranks have one."""
    batches = pass_over(data, True)
    shown = sys.stderr is not None and sys.stderr.isatty() and not (world and world.rank)
    total = len(data) if hasattr(data, "__len__") else None
    with import_module("tqdm").tqdm(
        total=total, desc=title, unit="batch", disable=not shown
    ) as bar:
        for number in count():
            going = (batch := next(batches, None)) is not None
            if not (going if world is None else any(world.poll("a step of fit", going))):
                return
            yield number, batch
            if shown:
                bar.set_postfix_str(said(metric), refresh=False)
                bar.update()
