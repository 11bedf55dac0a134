"""Stacks of recurrent layers, in one direction or in both."""

from collections.abc import Callable, Sequence
from typing import Any

from dualopt.eager.arguments import checked
from dualopt.eager.autocast import without_casts
from dualopt.eager.capturing import attributes_of
from dualopt.eager.ops.arithmetic import where
from dualopt.eager.ops.creation import cast, full_beside
from dualopt.eager.ops.indexing import positions_along
from dualopt.eager.ops.layout import contiguous, reshape_to, swap_last_axes, transpose, unsqueeze
from dualopt.eager.ops.operands import as_float, promoted
from dualopt.eager.ops.recurrent import recur
from dualopt.eager.ops.slicing import concat, stack
from dualopt.eager.tensor import Tensor
from dualopt.kernels.dtypes import INT64, compute_dtype
from dualopt.nn.cells import GatedCell, GRUCell, LSTMCell, SimpleRNNCell, as_pair, check_shape
from dualopt.nn.containers import LayerList
from dualopt.nn.dropout import dropout
from dualopt.nn.linear import linear
from dualopt.nn.parameters import AttrLike
from dualopt.nn.unrolling import RNN, BiRNN, as_lengths, unrolled
from dualopt.options import fraction, one_of, positive

_TIME_FIRST = (1, 0, 2)
_PARAMETERS = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")


def _walk(
    cell: GatedCell, x: Tensor, states: Sequence[Tensor], lengths: Tensor, *, reverse: bool
) -> tuple[Tensor, Sequence[Tensor]]:
    """Return a cell's outputs and last states, for a time-major input in its compute dtype."""
    if getattr(cell, "proj_size", 0):
        output, last = unrolled(x, lengths, {}, cell, states, reverse=reverse, time_major=True)
        times = positions_along(x._shape[0], x)
        return where(unsqueeze(unsqueeze(times, 1) < lengths, 2), output, 0), last
    weight_ih, weight_hh, bias_ih, bias_hh = (cast(getattr(cell, n), x._dtype) for n in _PARAMETERS)
    terms = linear(x, swap_last_axes(weight_ih), bias_ih)
    return recur(cell.kind, terms, weight_hh, bias_hh, lengths, states, reverse=reverse)


class _Stack(LayerList):
    """Layer `k` holds the cells. Their parameters are attributes too, as `weight_ih_l{k}`."""

    def __init__(
        self,
        new_cell: Callable[[int], GatedCell],
        input_size: int,
        num_layers: int,
        direction: str,
        time_major: bool,
        p: float,
        attrs: Sequence[AttrLike],
    ) -> None:
        super().__init__()
        one_of("direction", direction, "forward", "bidirect", "bidirectional")
        self.num_directions = 1 if direction == "forward" else 2
        self.num_layers = positive("num_layers", num_layers)
        self.time_major, self.dropout = time_major, fraction("dropout", p)
        width, aliases = input_size, {}
        for k in range(num_layers):
            cells = [new_cell(width) for _ in range(self.num_directions)]
            whole = RNN(cells[0], False, time_major) if len(cells) == 1 else None
            self.append(BiRNN(cells[0], cells[1], time_major) if whole is None else whole)
            width = len(cells) * cells[0].weight_hh._shape[1]
            for cell, suffix in zip(cells, ("", "_reverse"), strict=False):
                kept = [n for n, attr in zip(_PARAMETERS, attrs, strict=True) if attr is not False]
                aliases.update({f"{name}_l{k}{suffix}": (cell, name) for name in kept})
        self.input_size, self.hidden_size = input_size, cells[0].hidden_size
        for alias, (cell, name) in aliases.items():
            setattr(self, alias, getattr(cell, name))
        self._aliases = aliases

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name in (aliases := attributes_of(self).get("_aliases", ())):
            cell, own = aliases[name]
            setattr(cell, own, value)

    def _first_states(self, given: Any, x: Tensor, cell: GatedCell) -> list[list[Tensor]]:
        """Return the states with which each cell begins."""
        is_pair, cells = isinstance(cell, LSTMCell), self.num_layers * self.num_directions
        shapes = [
            (x._shape[1], *own) for own in (cell.state_shape if is_pair else [cell.state_shape])
        ]
        if given is None:
            return [[full_beside(x, shape, 0) for shape in shapes]] * cells
        parts = []
        for state, shape in zip(
            as_pair("initial_states", given) if is_pair else [given], shapes, strict=True
        ):
            meaning = "[num_layers * directions, batch, size]"
            check_shape("an initial state", state, (cells, *shape), meaning)
            whole = reshape_to(cast(state, x._dtype), (cells, *shape))
            parts.append([whole[k] for k in range(cells)])
        return [list(states) for states in zip(*parts, strict=True)]

    def forward(
        self, inputs: Tensor, initial_states: Any = None, sequence_length: Any = None
    ) -> tuple[Tensor, Any]:
        order = "steps, batch" if self.time_major else "batch, steps"
        check_shape("inputs", inputs, (None, None, self.input_size), f"[{order}, input_size]")
        one_way = self.num_directions == 1
        layers = [[x.cell] if one_way else [x.cell_fw, x.cell_bw] for x in self]
        with without_casts():
            dtype = promoted(as_float(inputs), layers[0][0].weight_ih)[0]._dtype
            x = cast(inputs if self.time_major else transpose(inputs, _TIME_FIRST), dtype)
            x = contiguous(cast(x, compute_dtype(dtype)))
            steps, batch, _ = x._shape
            if sequence_length is None:
                lengths = full_beside(x, (batch,), steps, INT64)
            else:
                lengths = as_lengths(sequence_length, steps, batch, x)
            first, last = iter(self._first_states(initial_states, x, layers[0][0])), []
            for k, cells in enumerate(layers):
                x = dropout(x, self.dropout, training=self.training) if k else x
                walks = [
                    _walk(cell, x, next(first), lengths, reverse=bool(back))
                    for back, cell in enumerate(cells)
                ]
                x = walks[0][0] if len(walks) == 1 else concat([out for out, _ in walks], -1)
                last += [states for _, states in walks]
            output = cast(x if self.time_major else transpose(x, _TIME_FIRST), dtype)
            states = tuple(cast(stack(each), dtype) for each in zip(*last, strict=True))
        return output, states if len(states) > 1 else states[0]

    def flatten_parameters(self) -> None:
        """Do nothing: the parameters are used where they lie. Paddle's scripts call this."""


class LSTM(_Stack):
    """Layers of `LSTMCell` over a sequence.

    Call it with `(inputs, initial_states=None, sequence_length=None)`, for `outputs, (h, c)`: the
    last layer's `h` at each step, with the directions side by side, and each cell's last states.
    `inputs` is `[batch, steps, input_size]`, and a state `[num_layers * directions, batch, size]`.
    Past its length a sequence gives zeros and keeps its states. Half precision is computed in
    float32, also under `auto_cast`.

    Args:
        direction: "forward", or "bidirect" for a second cell in each layer that goes backward.
        time_major: Whether inputs and outputs are `[steps, batch, size]`.
        dropout: The probability of dropping an input of each layer but the first.
        proj_size: As in `LSTMCell`. A program then needs a fixed number of steps.

    >>> outputs, (h, c) = nn.LSTM(3, 4, 2, "bidirect")(dualopt.ones([5, 7, 3]))
    >>> outputs.shape, h.shape
    ([5, 7, 8], [4, 5, 4])
    """

    @checked
    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        direction: str = "forward",
        time_major: bool = False,
        dropout: float = 0.0,
        weight_ih_attr: AttrLike = None,
        weight_hh_attr: AttrLike = None,
        bias_ih_attr: AttrLike = None,
        bias_hh_attr: AttrLike = None,
        proj_size: int = 0,
        name: str | None = None,
    ) -> None:
        attrs = (weight_ih_attr, weight_hh_attr, bias_ih_attr, bias_hh_attr)

        def new_cell(width: int) -> GatedCell:
            return LSTMCell(width, hidden_size, *attrs, proj_size)

        super().__init__(new_cell, input_size, num_layers, direction, time_major, dropout, attrs)


class GRU(_Stack):
    """Layers of `GRUCell` over a sequence. It is used as `LSTM` is, with the one state `h`.

    >>> outputs, h = nn.GRU(3, 4)(dualopt.ones([2, 7, 3]), sequence_length=[7, 2])
    >>> outputs[1, 2].tolist(), h.shape
    ([0.0, 0.0, 0.0, 0.0], [1, 2, 4])
    """

    @checked
    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        direction: str = "forward",
        time_major: bool = False,
        dropout: float = 0.0,
        weight_ih_attr: AttrLike = None,
        weight_hh_attr: AttrLike = None,
        bias_ih_attr: AttrLike = None,
        bias_hh_attr: AttrLike = None,
        name: str | None = None,
    ) -> None:
        attrs = (weight_ih_attr, weight_hh_attr, bias_ih_attr, bias_hh_attr)

        def new_cell(width: int) -> GatedCell:
            return GRUCell(width, hidden_size, *attrs)

        super().__init__(new_cell, input_size, num_layers, direction, time_major, dropout, attrs)


class SimpleRNN(_Stack):
    """Layers of `SimpleRNNCell` over a sequence. It is used as `LSTM` is, with the one state `h`.

    >>> nn.SimpleRNN(3, 4, activation="relu")(dualopt.ones([5, 7, 3]))[0].shape
    [5, 7, 4]
    """

    @checked
    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        direction: str = "forward",
        time_major: bool = False,
        dropout: float = 0.0,
        activation: str = "tanh",
        weight_ih_attr: AttrLike = None,
        weight_hh_attr: AttrLike = None,
        bias_ih_attr: AttrLike = None,
        bias_hh_attr: AttrLike = None,
        name: str | None = None,
    ) -> None:
        attrs = (weight_ih_attr, weight_hh_attr, bias_ih_attr, bias_hh_attr)

        def new_cell(width: int) -> GatedCell:
            return SimpleRNNCell(width, hidden_size, activation, *attrs)

        super().__init__(new_cell, input_size, num_layers, direction, time_major, dropout, attrs)
