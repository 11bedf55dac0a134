"""A small recorded program that several test files share."""

from types import SimpleNamespace

import pytest

import dualopt as do
from dualopt import static


@pytest.fixture
def net():
    """`loss = sum(x[rows] @ w)`, and a write that counts the runs."""
    w, runs, main = do.Parameter([1.0, 2.0]), do.zeros([]), static.Program()
    with static.program_guard(main):
        runs.add_(1)
        x, rows = static.data("x", [None, 2]), static.data("rows", [-1], "int64")
        loss = (x[rows] @ w).sum()
    feed = {"x": [[1.0, 1.0], [3.0, 4.0]], "rows": [1, 1]}
    return SimpleNamespace(main=main, w=w, runs=runs, x=x, loss=loss, feed=feed)
