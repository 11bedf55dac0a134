"""A recurrent layer's walk over the time steps as one op, so that their number may be free.

The input's product with its weight comes in for all steps at once. Each step is then one product
with the hidden state, and one generated kernel. That product is bound once, on scratch that every
step reuses, since each binding takes a library's workspace of its own. All arrays are time-major.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from operator import add
from typing import Any

from dualopt.eager.composed import composed_gradients
from dualopt.eager.dispatch import apply, apply_all
from dualopt.eager.op import Inferred, Op, like_input
from dualopt.eager.ops import arithmetic
from dualopt.eager.ops.creation import full_beside
from dualopt.eager.ops.gates import CELLS, TRACED, Cell, next_states
from dualopt.eager.ops.layout import EXPAND, flatten, sum_to, unsqueeze
from dualopt.eager.ops.matmul import matmul
from dualopt.eager.ops.sections import unbind
from dualopt.eager.ops.slicing import concat, stack
from dualopt.eager.shapes import Spec, differ, is_known, shapes_differ
from dualopt.eager.tensor import Tensor
from dualopt.eager.tracking import creating_graph
from dualopt.kernels.calls import Call, in_turn
from dualopt.kernels.copies import bind_copy, bind_fill
from dualopt.kernels.device import Device
from dualopt.kernels.dtypes import FLOAT32, FLOAT64, INT64
from dualopt.kernels.ir.trace import Value, where
from dualopt.kernels.launch import Array
from dualopt.kernels.pointwise import bind_pointwise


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
        cell, live = CELLS[self.kind], time < length
        z, x, states = _cut(values, cell.gates, cell.gates)
        new, saved = cell.step(TRACED, x, z, states)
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
        cell, live = CELLS[self.kind], time < length
        saved, states, (direct, *rest) = _cut(values, cell.saves, cell.states)
        carried = direct + by_product
        by_terms, by_states = cell.back(saved, states, (carried + by_output, *rest))
        terms = [where(live, term, 0) for term in by_terms]
        kept = map(partial(where, live), by_states, (carried, *rest))
        return *terms[-cell.gates :], *terms, *kept


def _infer(
    kind: str, x: Spec, weight: Spec, bias: Spec, lengths: Spec, *states: Spec, reverse: bool
) -> list[Inferred]:
    cell, (steps, batch, width), size = CELLS[kind], x.shape, weight.shape[-1]
    wanted = [(cell.gates * size, size), (width,), (batch,), *[(batch, size)] * cell.states]
    given = [spec.shape for spec in (weight, bias, lengths, *states)]
    fits = len(given) == len(wanted) and not differ(width, cell.gates * size)
    if not fits or any(map(shapes_differ, given, wanted)):
        raise ValueError(f"the weight, bias, lengths and states must be {wanted}, got {given}")
    dtypes = {spec.dtype for spec in (x, weight, bias, *states)}
    if dtypes not in ({FLOAT32}, {FLOAT64}) or lengths.dtype != INT64:
        raise ValueError("the lengths must be int64, and the rest all float32 or all float64")
    whole, last = (steps, batch, size), (batch, size)
    shapes = [whole, *[last] * cell.states, *[whole] * (cell.saves + cell.states)]
    return [(shape, x.dtype) for shape in shapes]


def _by_gate(cell: Cell, *arrays: Array) -> list[Array]:
    size = arrays[0].shape[-1] // cell.gates
    return [a[..., gate * size : (gate + 1) * size] for a in arrays for gate in range(cell.gates)]


def _at(time: int, arrays: Sequence[Array]) -> list[Array]:
    return [array[time] for array in arrays]


def _bad_length(steps: int, length: int) -> Exception:
    return ValueError(
        f"with {steps} time steps, sequence_length must be in [0, {steps}], got {length}"
    )


def _bind_lengths(device: Device, out: Array, lengths: Array, *, steps: int) -> Call:
    check = device.range_check(lengths, 0, steps + 1, partial(_bad_length, steps))
    return in_turn(check, bind_copy(device, out, lengths))


CHECKED_LENGTHS = Op("checked_lengths", like_input, bind=_bind_lengths)
"""A copy of int64 lengths, which must lie in `[0, steps]`."""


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
    cell, formula = CELLS[kind], _Step(kind)
    (output,), last, saved, entering = _cut(outs, 1, cell.states, cell.saves)
    times = range(len(x))[:: -1 if reverse else 1]
    states = [*(_at(time, entering) for time in times), last]
    shapes = (first[0].shape, x.shape[1:], weight.shape[::-1])
    h, z, transposed = (device.scratch(shape, x.dtype) for shape in shapes)
    product, terms = device.product(z, h, transposed, bias), _by_gate(cell, x)
    shared = (lengths[:, None], *_by_gate(cell, z))
    calls = [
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
    cell, (steps, batch, size) = CELLS[kind], by_output.shape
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
    cell, formula = CELLS[kind], _StepBack(kind)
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


def _in_ops(
    kind: str, reverse: bool, x: Tensor, weight: Tensor, bias: Tensor, ends: Tensor, *first: Tensor
) -> Tensor:
    """Return the outputs, followed on the first axis by the last states."""
    if not is_known(x._shape[0]):
        raise ValueError(
            "create_graph=True through a recurrent layer needs a fixed number of time steps, but "
            "this program declares it None"
        )
    outputs, states, order = [], list(first), -1 if reverse else 1
    for time, terms in list(enumerate(unbind(x)))[::order]:
        live, z = unsqueeze(ends > time, 1), matmul(states[0], weight, transpose_y=True) + bias
        new = next_states(kind, terms, z, *states)
        outputs.append(arithmetic.where(live, new[0], 0))
        states = list(map(partial(arithmetic.where, live), new, states))
    return stack([*outputs[::order], *states])


def _gradients(
    kind: str,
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
        return apply(EXPAND, full_beside(x, (), 0), to=out._shape) if g is None else g

    states = len(first)
    given, saved = list(map(or_zeros, grads, outs[: 1 + states])), outs[1 + states :]
    if creating_graph():
        formula, g = partial(_in_ops, kind, reverse), concat([given[0], stack(given[1:])])
        return composed_gradients(formula, wanted, g, x, weight, bias, lengths, *first)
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
        saves=CELLS[kind].saves + CELLS[kind].states,
        gradients=partial(_gradients, kind, back),
    )


_OPS = {kind: _op(kind) for kind in CELLS}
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
