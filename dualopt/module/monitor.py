"""Statistics of a module's outputs, weights and gradients, every so many batches."""

import logging
import re
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import numpy as np

from dualopt.eager.arguments import checked
from dualopt.eager.tensor import Tensor
from dualopt.eager.tracking import no_grad
from dualopt.options import positive

Source: TypeAlias = Callable[[Callable[[str], object]], Iterable[tuple[str, Tensor]]]


def _root_mean_square(tensor: Tensor) -> float:
    return float(np.linalg.norm(tensor.numpy().astype(float).ravel()) / max(tensor.size, 1) ** 0.5)


class Monitor:
    """Call `tic()` before a batch and `toc()` after it, or hand the monitor to `fit`.

    A layer's output is named like "0_output", a weight like "0.weight", and its gradient like
    "0.weight_grad". Each covers this process's whole batch. A watched batch runs eagerly, to the
    same bits.

    Args:
        interval: The number of batches from one that is watched to the next.
        stat_func: A function of a tensor; by default its root mean square.
        pattern: A regular expression that the start of a name must match.
        sort: Whether `toc` sorts by name.
    """

    @checked
    def __init__(
        self,
        interval: int,
        stat_func: Callable[[Tensor], Any] | None = None,
        pattern: str = ".*",
        sort: bool = False,
    ) -> None:
        if stat_func is not None and not callable(stat_func):
            raise TypeError(f"stat_func must be a function of a tensor, got {stat_func!r}")
        self.interval, self.step, self.activated = positive("interval", interval), 0, False
        self._statistic, self._sorts = stat_func or _root_mean_square, sort
        self._matches = re.compile(pattern).match
        self._source: Source | None = None

    def tic(self) -> None:
        """Count a batch, and watch it if its turn has come."""
        self.activated, self._source = self.step % self.interval == 0, None
        self.step += 1

    def toc(self) -> list[tuple[int, str, Any]]:
        """Return `(step, name, statistic)` for what matches, if this batch was watched."""
        source, self._source, self.activated = self._source, None, False
        with no_grad():
            found = [(n, self._statistic(t)) for n, t in source(self._matches)] if source else []
        entries = [
            (
                self.step,
                name,
                value.item() if isinstance(value, Tensor) and value.size == 1 else value,
            )
            for name, value in found
        ]
        return sorted(entries, key=lambda entry: entry[1]) if self._sorts else entries

    def toc_print(self) -> None:
        """Log what `toc` returns, at the level INFO."""
        for entry in self.toc():
            logging.getLogger("dualopt").info("batch %d: %s = %s", *entry)
