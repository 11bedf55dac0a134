"""Layers that call any cell once for each time step."""

from collections.abc import Callable
from functools import partial
from typing import Any

from dualopt.eager.arguments import checked
from dualopt.eager.dispatch import apply
from dualopt.eager.ops.arithmetic import where
from dualopt.eager.ops.creation import cast
from dualopt.eager.ops.layout import reshape_to, squeeze
from dualopt.eager.ops.operands import as_tensor
from dualopt.eager.ops.recurrent import CHECKED_LENGTHS
from dualopt.eager.ops.slicing import concat, split, stack
from dualopt.eager.shapes import Dim, is_known
from dualopt.eager.tensor import Tensor
from dualopt.kernels.dtypes import INT64, INTEGERS
from dualopt.nn.cells import check_shape
from dualopt.nn.layer import Layer


def _mapped(function: Callable[..., Any], *nests: Any) -> Any:
    """Apply a function to the leaves of lists and tuples that have one structure."""
    if not isinstance(first := nests[0], list | tuple):
        return function(*nests)
    items = [_mapped(function, *parts) for parts in zip(*nests, strict=True)]
    return getattr(type(first), "_make", type(first))(items)


def as_lengths(sequence_length: Any, steps: Dim, batch: Dim, beside: Tensor) -> Tensor:
    """Return `sequence_length` as int64, with one item for each sequence."""
    lengths = as_tensor(sequence_length, beside)
    if lengths._dtype not in INTEGERS:
        raise TypeError(f"sequence_length must hold integers, got {lengths.dtype.name}")
    check_shape("sequence_length", lengths, (batch,), "[batch]")
    return apply(CHECKED_LENGTHS, reshape_to(cast(lengths, INT64), (batch,)), steps=steps)


def _chosen(live: Tensor, new: Tensor, old: Any) -> Tensor:
    return where(reshape_to(live, (*live._shape, *[1] * (new.ndim - 1))), new, old)


def _as_cell(cell: Layer) -> Layer:
    if not isinstance(cell, Layer):
        raise TypeError(f"a cell must be a layer such as LSTMCell(...), got {cell!r}")
    return cell


def unrolled(
    inputs: Any,
    sequence_length: Any,
    kwargs: dict[str, Any],
    cell: Any,
    states: Any,
    *,
    reverse: bool,
    time_major: bool,
) -> tuple[Any, Any]:
    """Call a cell for each time step. Return its stacked outputs and its last states."""
    leaves: list[Tensor] = []
    _mapped(leaves.append, inputs)
    if not leaves or not all(isinstance(x, Tensor) and x.ndim >= 2 for x in leaves):
        found = [x.shape if isinstance(x, Tensor) else type(x).__name__ for x in leaves]
        raise ValueError(f"RNN takes tensors with axes for the batch and the steps, got {found}")
    axis, first = 0 if time_major else 1, leaves[0]
    steps, batch = first._shape[axis], first._shape[1 - axis]
    if not is_known(steps) or not steps:
        raise ValueError(
            f"RNN needs a fixed number of time steps above 0, got shape {first._shape}. LSTM, "
            "GRU and SimpleRNN take any number, unless they have a proj_size."
        )
    if states is None:
        states = cell.get_initial_states(inputs, batch_dim_idx=1 - axis)
    lengths = None if sequence_length is None else as_lengths(sequence_length, steps, batch, first)
    # One split has one gradient, where a slice for each step would have one of the whole size.
    parts = {id(x): split(x, [1] * steps, axis) for x in leaves}
    outputs = []
    for time in range(steps)[:: -1 if reverse else 1]:
        step = _mapped(lambda x, time=time: squeeze(parts[id(x)][time], axis), inputs)
        output, new = cell(step, states, **kwargs)
        if lengths is not None:
            new = _mapped(partial(_chosen, lengths > time), new, states)
        outputs.append(output)
        states = new
    ordered = outputs[::-1] if reverse else outputs
    return _mapped(lambda *each: stack(each, axis), *ordered), states


class RNN(Layer):
    """A cell, called for each time step. In a program, the number of steps must be fixed.

    Call it with `(inputs, initial_states=None, sequence_length=None, **kwargs)`. The keywords go to
    the cell. It returns the stacked outputs and the last states. Past its length a sequence keeps
    its states, and its outputs mean nothing.

    Args:
        is_reverse: Whether to go from the last step to the first.
        time_major: Whether inputs and outputs are `[steps, batch, ...]`, not `[batch, steps, ...]`.

    >>> outputs, h = nn.RNN(nn.GRUCell(3, 4))(dualopt.ones([5, 7, 3]))
    >>> outputs.shape, h.shape
    ([5, 7, 4], [5, 4])
    """

    @checked
    def __init__(self, cell: Layer, is_reverse: bool = False, time_major: bool = False) -> None:
        super().__init__()
        self.cell, self.is_reverse, self.time_major = _as_cell(cell), is_reverse, time_major

    def forward(
        self, inputs: Any, initial_states: Any = None, sequence_length: Any = None, **kwargs: Any
    ) -> tuple[Any, Any]:
        walk = partial(unrolled, inputs, sequence_length, kwargs, time_major=self.time_major)
        return walk(self.cell, initial_states, reverse=self.is_reverse)


class BiRNN(Layer):
    """An `RNN` in each direction, with their outputs joined on the last axis.

    The states, initial and last, are a pair: those of `cell_fw`, and those of `cell_bw`.

    >>> nn.BiRNN(nn.GRUCell(3, 4), nn.GRUCell(3, 4))(dualopt.ones([5, 7, 3]))[0].shape
    [5, 7, 8]
    """

    @checked
    def __init__(self, cell_fw: Layer, cell_bw: Layer, time_major: bool = False) -> None:
        super().__init__()
        self.cell_fw, self.cell_bw = _as_cell(cell_fw), _as_cell(cell_bw)
        self.time_major = time_major

    def forward(
        self, inputs: Any, initial_states: Any = None, sequence_length: Any = None, **kwargs: Any
    ) -> tuple[Any, Any]:
        pair = (None, None) if initial_states is None else initial_states
        if not isinstance(pair, list | tuple) or len(pair) != 2:
            raise TypeError("initial_states must be a pair: the states of cell_fw and of cell_bw")
        walk = partial(unrolled, inputs, sequence_length, kwargs, time_major=self.time_major)
        ahead, ahead_states = walk(self.cell_fw, pair[0], reverse=False)
        back, back_states = walk(self.cell_bw, pair[1], reverse=True)
        return _mapped(lambda *both: concat(both, -1), ahead, back), (ahead_states, back_states)
