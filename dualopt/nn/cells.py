"""Recurrent cells: one time step, from an input and the states to an output and the next states."""

import math
from collections.abc import Sequence
from typing import Any

from dualopt.eager.arguments import checked
from dualopt.eager.ops.creation import float_dtype, full_beside
from dualopt.eager.ops.gates import next_states
from dualopt.eager.ops.layout import swap_last_axes
from dualopt.eager.ops.matmul import matmul
from dualopt.eager.parameter import Parameter
from dualopt.eager.shapes import as_shape, is_wildcard, shapes_differ
from dualopt.eager.tensor import Tensor
from dualopt.kernels.dtypes import as_dtype
from dualopt.nn.initializer import Uniform
from dualopt.nn.layer import Layer
from dualopt.nn.linear import linear
from dualopt.nn.parameters import AttrLike, ParamAttr
from dualopt.options import count, one_of, positive


class RNNCellBase(Layer):
    """The base of cells. Define `forward(inputs, states=None)`, which returns the output and the
    next states, and `state_shape`: a state's shape without the batch, or a tuple of those.
    """

    @property
    def state_shape(self) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define state_shape")

    def get_initial_states(
        self,
        batch_ref: Any,
        shape: Any = None,
        dtype: Any = None,
        init_value: float = 0.0,
        batch_dim_idx: int = 0,
    ) -> Any:
        """Return states filled with `init_value`, for the batch on an axis of `batch_ref`.

        Args:
            shape: By default, `state_shape`.
            dtype: By default, the cell's `state_dtype` if it has one, else its parameters' dtype.
        """
        while not isinstance(batch_ref, Tensor):
            batch_ref = batch_ref[0]
        if dtype is None and (dtype := getattr(self, "state_dtype", None)) is None:
            dtype = next((p._dtype for p in self.parameters()), float_dtype(None))

        def filled(sizes: Any, kind: Any) -> Any:
            if any(isinstance(item, Sequence) for item in sizes):
                kinds = kind if isinstance(kind, list | tuple) else [kind] * len(sizes)
                return type(sizes)(filled(*pair) for pair in zip(sizes, kinds, strict=True))
            own = as_shape(sizes[1:] if sizes and is_wildcard(sizes[0]) else sizes)
            dims = (batch_ref._shape[batch_dim_idx], *own)
            return full_beside(batch_ref, dims, init_value, as_dtype(kind))

        return filled(self.state_shape if shape is None else shape, dtype)


def check_shape(what: str, given: Any, shape: tuple[Any, ...], meaning: str) -> None:
    """Raise unless `given` is a tensor of this shape, in which None stands for any size."""
    if not isinstance(given, Tensor):
        raise TypeError(f"{what} must be a tensor of {meaning}, got {type(given).__name__}")
    if shapes_differ(given._shape, shape):
        raise ValueError(f"{what} must be {meaning} = {list(shape)}, got shape {given.shape}")


def as_pair(what: str, states: Any) -> tuple[Any, Any]:
    """Return an LSTM's two states."""
    if not isinstance(states, list | tuple) or len(states) != 2:
        raise TypeError(f"an LSTM's {what} must be a pair (h, c), got {type(states).__name__}")
    return states[0], states[1]


class GatedCell(RNNCellBase):
    """A cell with `weight_ih`, `weight_hh`, `bias_ih` and `bias_hh`, of a block for each gate."""

    kind: str
    """The name of its formulas, and of the op that runs them over a whole sequence."""

    def __init__(
        self, gates: int, inputs: int, hidden: int, attrs: Sequence[AttrLike], projected: int = 0
    ) -> None:
        super().__init__()
        self.input_size = positive("input_size", inputs)
        self.hidden_size = positive("hidden_size", hidden)
        if attrs[0] is False or attrs[1] is False:
            raise ValueError("a weight's attr must not be False: only the biases can be left out")
        rows = gates * self.hidden_size
        self.weight_ih = self._drawn([rows, inputs], attrs[0])
        self.weight_hh = self._drawn([rows, projected or hidden], attrs[1])
        self.bias_ih, self.bias_hh = (self._bias(rows, attr) for attr in attrs[2:])

    def _drawn(self, shape: list[int], attr: AttrLike, is_bias: bool = False) -> Parameter:
        bound = 1 / math.sqrt(self.hidden_size)
        return self.create_parameter(shape, attr, None, is_bias, Uniform(-bound, bound))  # type: ignore[no-any-return]

    def _bias(self, size: int, attr: AttrLike) -> Parameter:
        if attr is not False:
            return self._drawn([size], attr, is_bias=True)
        # Paddle's state dicts hold zeros for a bias that was left out.
        return self.create_parameter([size], ParamAttr(trainable=False), is_bias=True)  # type: ignore[no-any-return]

    def _next(self, inputs: Tensor, h: Tensor, *c: Tensor) -> Sequence[Tensor]:
        check_shape("inputs", inputs, (None, self.input_size), "[batch, input_size]")
        check_shape("the state", h, (inputs._shape[0], self.weight_hh._shape[1]), "[batch, size]")
        for state in c:
            check_shape("c", state, (inputs._shape[0], self.hidden_size), "[batch, hidden_size]")
        x = linear(inputs, swap_last_axes(self.weight_ih), self.bias_ih)
        z = linear(h, swap_last_axes(self.weight_hh), self.bias_hh)
        return next_states(self.kind, x, z, h, *c)

    def forward(self, inputs: Tensor, states: Any = None) -> tuple[Tensor, Any]:
        (h,) = self._next(inputs, self.get_initial_states(inputs) if states is None else states)
        return h, h

    @property
    def state_shape(self) -> Any:
        return (self.hidden_size,)

    def extra_repr(self) -> str:
        return f"{self.input_size}, {self.hidden_size}"


class SimpleRNNCell(GatedCell):
    """`h = activation(x @ weight_ihᵀ + bias_ih + h @ weight_hhᵀ + bias_hh)`. Returns `(h, h)`.

    Args:
        activation: "tanh" or "relu".

    >>> nn.SimpleRNNCell(3, 4)(dualopt.ones([5, 3]))[0].shape
    [5, 4]
    """

    @checked
    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        activation: str = "tanh",
        weight_ih_attr: AttrLike = None,
        weight_hh_attr: AttrLike = None,
        bias_ih_attr: AttrLike = None,
        bias_hh_attr: AttrLike = None,
        name: str | None = None,
    ) -> None:
        attrs = (weight_ih_attr, weight_hh_attr, bias_ih_attr, bias_hh_attr)
        self.activation = one_of("activation", activation, "tanh", "relu")
        self.kind = f"rnn_{activation}"
        super().__init__(1, input_size, hidden_size, attrs)


class LSTMCell(GatedCell):
    """One step of long short-term memory. Called with `x` and `(h, c)`, it returns `h, (h, c)`.

        i, f, g, o = split(x @ weight_ihᵀ + bias_ih + h @ weight_hhᵀ + bias_hh, 4)
        c = sigmoid(f) * c + sigmoid(i) * tanh(g)
        h = sigmoid(o) * tanh(c)

    Args:
        proj_size: If above 0, `h` is multiplied by `weight_ho`, of `[hidden_size, proj_size]`.

    >>> output, (h, c) = nn.LSTMCell(3, 4)(dualopt.ones([5, 3]))
    >>> c.shape
    [5, 4]
    """

    kind = "lstm"

    @checked
    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        weight_ih_attr: AttrLike = None,
        weight_hh_attr: AttrLike = None,
        bias_ih_attr: AttrLike = None,
        bias_hh_attr: AttrLike = None,
        proj_size: int = 0,
        name: str | None = None,
    ) -> None:
        if count("proj_size", proj_size, at_least=0) >= positive("hidden_size", hidden_size):
            raise ValueError(f"proj_size, {proj_size}, must be below hidden_size, {hidden_size}")
        attrs = (weight_ih_attr, weight_hh_attr, bias_ih_attr, bias_hh_attr)
        super().__init__(4, input_size, hidden_size, attrs, proj_size)
        self.proj_size = proj_size
        if proj_size:
            self.weight_ho = self._drawn([hidden_size, proj_size], weight_hh_attr)

    @property
    def state_shape(self) -> Any:
        return (self.proj_size or self.hidden_size,), (self.hidden_size,)

    def forward(self, inputs: Tensor, states: Any = None) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        h, c = self.get_initial_states(inputs) if states is None else as_pair("states", states)
        h, c = self._next(inputs, h, c)
        h = matmul(h, self.weight_ho) if self.proj_size else h
        return h, (h, c)


class GRUCell(GatedCell):
    """One step of a gated recurrent unit. Called with `x` and `h`, it returns `(h, h)`.

        xr, xz, xn = split(x @ weight_ihᵀ + bias_ih, 3)
        hr, hz, hn = split(h @ weight_hhᵀ + bias_hh, 3)
        n = tanh(xn + sigmoid(xr + hr) * hn)
        h = n + sigmoid(xz + hz) * (h - n)

    >>> nn.GRUCell(3, 4)(dualopt.ones([5, 3]))[0].shape
    [5, 4]
    """

    kind = "gru"

    @checked
    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        weight_ih_attr: AttrLike = None,
        weight_hh_attr: AttrLike = None,
        bias_ih_attr: AttrLike = None,
        bias_hh_attr: AttrLike = None,
        name: str | None = None,
    ) -> None:
        attrs = (weight_ih_attr, weight_hh_attr, bias_ih_attr, bias_hh_attr)
        super().__init__(3, input_size, hidden_size, attrs)
