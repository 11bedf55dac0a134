"""A rule that uses all of the language's shapes, and a count of its matrix function's work."""

from contextlib import contextmanager
from unittest import mock

from dualopt.optimizer import Accumulator, Optimizer
from dualopt.optimizer.rules import (
    fan_in,
    matrix,
    mean,
    ndim,
    norm,
    overall,
    report,
    sqrt,
    total,
)
from dualopt.optimizer.step import stacks


def _whitened(x, left, size):
    gram = x @ x.mT / size
    return gram, (left @ x + x).tanh(), gram.mean([1, 2], keepdim=True)


class Everything(Optimizer):
    """Vectors take part in its overall sum only."""

    accumulators = {
        "m": Accumulator(),
        "rows": Accumulator(per="row"),
        "columns": Accumulator(per="column"),
        "left": Accumulator(shape=lambda rows, columns: (rows, rows)),
        "pace": Accumulator(per="optimizer", initial=1.0),
    }

    def rule(self, p, g, state, hyper):
        new = {"m": 0.5 * state.m + g, "pace": 0.5 * state.pace + 1 / sqrt(1 + overall(g * g))}
        u = new["m"]
        if ndim() >= 2:
            rows = new["rows"] = 0.5 * state.rows + mean(g * g, axis=-1) + 1e-3
            columns = new["columns"] = 0.5 * state.columns + total(g * g, axis=-2) + 1e-3
            u = u / sqrt(rows / mean(rows, axis=-2) * columns) * mean(rows / (1 + rows))
            gram, u, size = matrix(_whitened, u, state.left, 1 + norm(u) ** 2)
            left = 0.5 * state.left + gram
            new["left"] = matrix(lambda x: x @ x, left, every=2, otherwise=left)
            u = u * (1 + size + 1 / fan_in())
        report("size", norm(u))
        return p - hyper.lr * new["pace"] * u, new


@contextmanager
def matrices_worked_on():
    """Yield a list that gets the shape of each matrix whenever `_whitened` has run on it."""
    shapes, calls = [], stacks._calls

    def counted(plan):
        if len(feeds := plan.buffers[0]) == 3:
            yield lambda: shapes.extend([feeds[0].shape[1:]] * len(feeds[0]))
        yield from calls(plan)

    with mock.patch.object(stacks, "_calls", counted):
        yield shapes
