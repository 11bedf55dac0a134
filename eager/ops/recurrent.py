"""A recurrent layer's walk over the time steps as one op, so that their number may be free.

The input's product with its weight comes in for all steps at once. Each step is then one product
with the hidden state, and one generated kernel. That product is bound once, on scratch that every
step reuses, since each binding takes a library's workspace of its own. All arrays are time-major.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from operator import add
from typing import Any, NamedTuple

from dualopt.eager.dispatch import apply, apply_all
from dualopt.eager.op import Inferred, Op
from dualopt.eager.ops.creation import FULL
from dualopt.eager.ops.layout import EXPAND, flatten, sum_to
from dualopt.eager.ops.matmul import matmul
from dualopt.eager.shapes import Spec, differ
from dualopt.eager.tensor import Tensor
from dualopt.kernels.calls import Call, in_turn
from dualopt.kernels.copies import bind_copy, bind_fill
from dualopt.kernels.device import Device
from dualopt.kernels.dtypes import FLOAT32, FLOAT64, INT64
from dualopt.kernels.ir.elementary import sigmoid, tanh
from dualopt.kernels.ir.trace import Value, where
from dualopt.kernels.launch import Array
from dualopt.kernels.pointwise import bind_pointwise

_Values = Sequence[Value]
_Two = tuple[Sequence[Any], Sequence[Any]]


class _Cell(NamedTuple):
    """A cell's formulas of `x` and `z`, the input's and the hidden state's term for each gate."""

    gates: int
    states: int
    saves: int
    step: Callable[[_Values, _Values, _Values], _Two]
    """`(x, z, states)` gives the next states, and the values to save for `back`."""
    back: Callable[[_Values, _Values, _Values], _Two]
    """`(saved, states, next states' gradients)` gives those of `x`, and the states' own share."""
    resets: bool = False
    """Whether the gradient of `z` is not that of `x`. It then follows that in `back`'s result."""


def _lstm(x: _Values, z: _Values, states: _Values) -> _Two:
    enter, keep, show = (sigmoid(x[gate] + z[gate]) for gate in (0, 1, 3))
    new = tanh(x[2] + z[2])
    c = keep * states[1] + enter * new
    return (show * tanh(c), c), (enter, keep, new, show)


def _lstm_back(saved: _Values, states: _Values, g: _Values) -> _Two:
    enter, keep, new, show = saved
    shown = tanh(keep * states[1] + enter * new)
    by_c = g[1] + g[0] * show * (1 - shown * shown)
    by_gates = (
        by_c * new * enter * (1 - enter),
        by_c * states[1] * keep * (1 - keep),
        by_c * enter * (1 - new * new),
        g[0] * shown * show * (1 - show),
    )
    return by_gates, (0, by_c * keep)


def _gru(x: _Values, z: _Values, states: _Values) -> _Two:
    reset, keep = sigmoid(x[0] + z[0]), sigmoid(x[1] + z[1])
    new = tanh(x[2] + reset * z[2])
    return ((states[0] - new) * keep + new,), (reset, keep, new, z[2])


def _gru_back(saved: _Values, states: _Values, g: _Values) -> _Two:
    reset, keep, new, recalled = saved
    by_new = g[0] * (1 - keep) * (1 - new * new)
    shared = by_new * recalled * reset * (1 - reset), g[0] * (states[0] - new) * keep * (1 - keep)
    return (*shared, by_new, *shared, by_new * reset), (g[0] * keep,)


def _simple(activation: Callable[[Value], Value], slope: Callable[[Value, Value], Value]) -> _Cell:
    def step(x: _Values, z: _Values, states: _Values) -> _Two:
        return (h := activation(x[0] + z[0]),), (h,)

    return _Cell(1, 1, 1, step, lambda saved, states, g: ((slope(g[0], saved[0]),), (0,)))


_CELLS = {
    "lstm": _Cell(4, 2, 4, _lstm, _lstm_back),
    "gru": _Cell(3, 1, 4, _gru, _gru_back, resets=True),
    "rnn_tanh": _simple(tanh, lambda g, h: g * (1 - h * h)),
    "rnn_relu": _simple(lambda u: where(u <= 0, 0, u), lambda g, h: where(h <= 0, 0, g)),
}


def _cut(items: Sequence[Any], *counts: int) -> list[Any]:
    """Return runs of these lengths, and then the rest."""
    return [items[: counts[0]], *_cut(items[counts[0] :], *counts[1:])] if counts else [items]


@dataclass(frozen=True)
class _Step:
    """The output, `h` for the next product, the next states, and what is saved.

    Past its length, a sequence gives 0 and keeps its states.
    """

    kind: str

    def __call__(self, time: Value, length: Value, *values: Value) -> tuple[Value, ...]:
        cell, live = _CELLS[self.kind], time < length
        z, x, states = _cut(values, cell.gates, cell.gates)
        new, saved = cell.step(x, z, states)
        kept = list(map(partial(where, live), new, states))
        return where(live, new[0], 0), kept[0], *kept, *saved


@dataclass(frozen=True)
class _StepBack:
    """The gradients of `z` for the next product, of the gates' terms, and of the states.

    That of `h` lacks what reaches it through the product.
    """

    kind: str

    def __call__(
        self, time: Value, length: Value, by_product: Value, by_output: Value, *values: Value
    ) -> tuple[Value, ...]:
        cell, live = _CELLS[self.kind], time < length
        saved, states, (direct, *rest) = _cut(values, cell.saves, cell.states)
        carried = direct + by_product
        by_terms, by_states = cell.back(saved, states, (carried + by_output, *rest))
        terms = [where(live, term, 0) for term in by_terms]
        kept = map(partial(where, live), by_states, (carried, *rest))
        return *terms[-cell.gates :], *terms, *kept


def _infer(
    kind: str, x: Spec, weight: Spec, bias: Spec, lengths: Spec, *states: Spec, reverse: bool
) -> list[Inferred]:
    cell, (steps, batch, width), size = _CELLS[kind], x.shape, weight.shape[-1]
    wanted = [(cell.gates * size, size), (width,), (batch,), *[(batch, size)] * cell.states]
    given = [spec.shape for spec in (weight, bias, lengths, *states)]
    if list(map(len, given)) != list(map(len, wanted)) or any(
        map(differ, (width, *sum(given, ())), (cell.gates * size, *sum(wanted, ())))
    ):
        raise ValueError(f"the weight, bias, lengths and states must be {wanted}, got {given}")
    dtypes = {spec.dtype for spec in (x, weight, bias, *states)}
    if dtypes not in ({FLOAT32}, {FLOAT64}) or lengths.dtype != INT64:
        raise ValueError("the lengths must be int64, and the rest all float32 or all float64")
    whole, last = (steps, batch, size), (batch, size)
    shapes = [whole, *[last] * cell.states, *[whole] * (cell.saves + cell.states)]
    return [(shape, x.dtype) for shape in shapes]


def _by_gate(cell: _Cell, *arrays: Array) -> list[Array]:
    size = arrays[0].shape[-1] // cell.gates
    return [a[..., gate * size : (gate + 1) * size] for a in arrays for gate in range(cell.gates)]


def _at(time: int, arrays: Sequence[Array]) -> list[Array]:
    return [array[time] for array in arrays]


def _bad_length(steps: int, length: int) -> Exception:
    return ValueError(
        f"with {steps} time steps, sequence_length must be in [0, {steps}], got {length}"
    )


def _bind(
    kind: str,
    device: Device,
    outs: tuple[Array, ...],
    x: Array,
    weight: Array,
    bias: Array,
    lengths: Array,
    *first: Array,
    reverse: bool,
) -> Call:
    cell, steps, formula = _CELLS[kind], len(x), _Step(kind)
    (output,), last, saved, entering = _cut(outs, 1, cell.states, cell.saves)
    times = range(steps)[:: -1 if reverse else 1]
    states = [*(_at(time, entering) for time in times), last]
    shapes = (first[0].shape, x.shape[1:], weight.shape[::-1])
    h, z, transposed = (device.scratch(shape, x.dtype) for shape in shapes)
    product, terms = device.product(z, h, transposed, bias), _by_gate(cell, x)
    shared = (lengths[:, None], *_by_gate(cell, z))
    calls = [
        device.range_check(lengths, 0, steps + 1, partial(_bad_length, steps)),
        bind_copy(device, transposed, weight.T),
        *map(partial(bind_copy, device), (h, *states[0]), (first[0], *first)),
    ]
    for time, before, after in zip(times, states, states[1:], strict=False):
        results = (output[time], h, *after, *_at(time, saved))
        inputs = (time, *shared, *_at(time, terms), *before)
        calls += [product, bind_pointwise(device, formula, results, *inputs)]
    return in_turn(*calls)


def _infer_back(
    kind: str, weight: Spec, lengths: Spec, by_output: Spec, *others: Spec, reverse: bool
) -> list[Inferred]:
    cell, (steps, batch, size) = _CELLS[kind], by_output.shape
    shapes = [(steps, batch, weight.shape[0])] * (1 + cell.resets) + [(batch, size)] * cell.states
    return [(shape, weight.dtype) for shape in shapes]


def _bind_back(
    kind: str,
    device: Device,
    outs: tuple[Array, ...],
    weight: Array,
    lengths: Array,
    by_output: Array,
    *rest: Array,
    reverse: bool,
) -> Call:
    cell, formula = _CELLS[kind], _StepBack(kind)
    (by_terms, by_first), (by_last, saved) = _cut(outs, 1 + cell.resets), _cut(rest, cell.states)
    room = partial(device.scratch, by_first[0].shape, weight.dtype)
    by_z, by_product = device.scratch(by_terms[0].shape[1:], weight.dtype), room()
    later, earlier = ([room() for _ in by_first] for _ in range(2))
    product, ends = device.product(by_product, by_z, weight), lengths[:, None]
    current, history = _by_gate(cell, by_z), _by_gate(cell, *by_terms)
    calls = [bind_fill(device, by_product, 0), *map(partial(bind_copy, device), later, by_last)]
    for time in range(len(by_output))[:: 1 if reverse else -1]:
        results = (*current, *_at(time, history), *earlier)
        inputs = (time, ends, by_product, by_output[time], *_at(time, saved), *later)
        calls += [bind_pointwise(device, formula, results, *inputs), product]
        later, earlier = earlier, later
    calls.append(bind_pointwise(device, add, by_first[0], later[0], by_product))
    return in_turn(*calls, *map(partial(bind_copy, device), by_first[1:], later[1:]))


def _gradients(
    back: Op,
    wanted: Sequence[bool],
    grads: Sequence[Tensor | None],
    outs: Sequence[Tensor],
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    lengths: Tensor,
    *first: Tensor,
    reverse: bool,
) -> list[Tensor | None]:
    def or_zeros(g: Tensor | None, out: Tensor) -> Tensor:
        if g is not None:
            return g
        zero = apply(FULL, on=x._device, shape=(), dtype=x._dtype, value=0)
        return apply(EXPAND, zero, to=out._shape)

    states = len(first)
    given, saved = map(or_zeros, grads, outs[: 1 + states]), outs[1 + states :]
    found = apply_all(back, weight, lengths, *given, *saved, reverse=reverse)
    by_z, by_weight = found[-states - 1], None
    if wanted[1]:
        by_weight = matmul(flatten(by_z, 0, 1), flatten(saved[-states], 0, 1), transpose_x=True)
    by_bias = sum_to(by_z, bias._shape) if wanted[2] else None
    return [found[0], by_weight, by_bias, None, *found[-states:]]


def _op(kind: str) -> Op:
    infer_back, bind_back = partial(_infer_back, kind), partial(_bind_back, kind)
    back = Op(f"{kind}_grad", infer_back, bind=bind_back, several=True)
    return Op(
        kind,
        partial(_infer, kind),
        bind=partial(_bind, kind),
        several=True,
        saves=_CELLS[kind].saves + _CELLS[kind].states,
        gradients=partial(_gradients, back),
    )


_OPS = {kind: _op(kind) for kind in _CELLS}
"""Each gives the outputs and the last states. It saves its gates, and each step's first states."""


def recur(
    kind: str,
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    lengths: Tensor,
    states: Sequence[Tensor],
    *,
    reverse: bool,
) -> tuple[Tensor, list[Tensor]]:
    """Return the hidden state after each step, and the last states.

    Args:
        kind: "lstm", "gru", "rnn_tanh" or "rnn_relu".
        x: The input's terms of the gates, `[steps, batch, gates * size]`.
        weight, bias: Those of the hidden state, `[gates * size, size]` and `[gates * size]`.
    """
    output, *rest = apply_all(_OPS[kind], x, weight, bias, lengths, *states, reverse=reverse)
    return output, rest[: len(states)]
