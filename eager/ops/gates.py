"""One time step of each kind of recurrent cell, as a kernel traces it and in tensor ops."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from dualopt.eager.ops import pointwise
from dualopt.eager.ops.slicing import split
from dualopt.eager.tensor import Tensor
from dualopt.kernels.ir import elementary
from dualopt.kernels.ir.trace import Value, where

_Values = Sequence[Any]
_Two = tuple[_Values, _Values]


class _Activations(NamedTuple):
    sigmoid: Callable[[Any], Any]
    tanh: Callable[[Any], Any]
    relu: Callable[[Any], Any]


TRACED = _Activations(elementary.sigmoid, elementary.tanh, lambda u: where(u <= 0, 0, u))
_IN_OPS = _Activations(pointwise.sigmoid, pointwise.tanh, pointwise.relu)


class Cell(NamedTuple):
    """A cell's formulas of `x` and `z`, the input's and the hidden state's term for each gate."""

    gates: int
    states: int
    saves: int
    step: Callable[[_Activations, _Values, _Values, _Values], _Two]
    """`(activations, x, z, states)` gives the next states, and the values to save for `back`."""
    back: Callable[[_Values, _Values, _Values], _Two]
    """`(saved, states, next states' gradients)` gives those of `x`, and the states' own share."""
    resets: bool = False
    """Whether the gradient of `z` is not that of `x`. It then follows that in `back`'s result."""


def _lstm(f: _Activations, x: _Values, z: _Values, states: _Values) -> _Two:
    enter, keep, show = (f.sigmoid(x[gate] + z[gate]) for gate in (0, 1, 3))
    new = f.tanh(x[2] + z[2])
    c = keep * states[1] + enter * new
    return (show * f.tanh(c), c), (enter, keep, new, show)


def _lstm_back(saved: _Values, states: _Values, g: _Values) -> _Two:
    enter, keep, new, show = saved
    shown = TRACED.tanh(keep * states[1] + enter * new)
    by_c = g[1] + g[0] * show * (1 - shown * shown)
    by_gates = (
        by_c * new * enter * (1 - enter),
        by_c * states[1] * keep * (1 - keep),
        by_c * enter * (1 - new * new),
        g[0] * shown * show * (1 - show),
    )
    return by_gates, (0, by_c * keep)


def _gru(f: _Activations, x: _Values, z: _Values, states: _Values) -> _Two:
    reset, keep = f.sigmoid(x[0] + z[0]), f.sigmoid(x[1] + z[1])
    new = f.tanh(x[2] + reset * z[2])
    return ((states[0] - new) * keep + new,), (reset, keep, new, z[2])


def _gru_back(saved: _Values, states: _Values, g: _Values) -> _Two:
    reset, keep, new, recalled = saved
    by_new = g[0] * (1 - keep) * (1 - new * new)
    shared = by_new * recalled * reset * (1 - reset), g[0] * (states[0] - new) * keep * (1 - keep)
    return (*shared, by_new, *shared, by_new * reset), (g[0] * keep,)


def _simple(activation: str, slope: Callable[[Value, Value], Value]) -> Cell:
    def step(f: _Activations, x: _Values, z: _Values, states: _Values) -> _Two:
        return (h := getattr(f, activation)(x[0] + z[0]),), (h,)

    return Cell(1, 1, 1, step, lambda saved, states, g: ((slope(g[0], saved[0]),), (0,)))


CELLS = {
    "lstm": Cell(4, 2, 4, _lstm, _lstm_back),
    "gru": Cell(3, 1, 4, _gru, _gru_back, resets=True),
    "rnn_tanh": _simple("tanh", lambda g, h: g * (1 - h * h)),
    "rnn_relu": _simple("relu", lambda g, h: where(h <= 0, 0, g)),
}


def next_states(kind: str, x: Tensor, z: Tensor, *states: Tensor) -> Sequence[Tensor]:
    """Return a cell's next states, with `h` first. `x` and `z` have a block for each gate."""
    cell = CELLS[kind]
    return cell.step(_IN_OPS, split(x, cell.gates, -1), split(z, cell.gates, -1), states)[0]
