"""Muon's matrix functions: from stacked parameters to their matrices, through the iteration."""

from dataclasses import dataclass

from dualopt.eager.ops.arithmetic import maximum
from dualopt.eager.ops.creation import cast
from dualopt.eager.ops.layout import reshape, transpose
from dualopt.eager.ops.pointwise import sqrt
from dualopt.eager.ops.reductions import mean, sum
from dualopt.eager.tensor import Tensor
from dualopt.kernels.dtypes import FLOAT16, FLOAT32, DType, as_dtype
from dualopt.optimizer.algorithms.newton_schulz import Table, newton_schulz

_LEAST_NORM = 1e-18  # below this, squares that underflow could make a norm too small
_NEURON_EPSILON = 1e-8


@dataclass(frozen=True)
class Iteration:
    """The options of `newton_schulz`."""

    table: Table
    gram: bool
    dtype: str | None
    on_gpu: bool

    def dtype_for(self, given: DType) -> DType:
        """Return the dtype of the products. Values stay near 1, so float16 beats bfloat16."""
        if self.dtype is not None:
            return as_dtype(self.dtype)
        return FLOAT16 if self.on_gpu and given == FLOAT32 else given


@dataclass(frozen=True)
class Matrices:
    """How one parameter divides into `stack * heads` matrices, each of `outputs` and `inputs`."""

    stack: int
    heads: int
    outputs: int
    inputs: int
    output_axis: int

    def split(self, x: Tensor) -> Tensor:
        """Return the matrices of some parameters, stacked on one axis."""
        if self.output_axis == -2:
            return reshape(x, [-1, self.outputs, self.inputs])
        heads = transpose(reshape(x, [-1, self.inputs, self.heads, self.outputs]), [0, 2, 1, 3])
        return reshape(heads, [-1, self.inputs, self.outputs])

    def join(self, matrices: Tensor, like: Tensor) -> Tensor:
        """Undo `split(like)`."""
        if self.output_axis == -1:
            heads = reshape(matrices, [-1, self.heads, self.inputs, self.outputs])
            matrices = transpose(heads, [0, 2, 1, 3])
        return reshape(matrices, like.shape)


def _iterated(x: Tensor, floor: Tensor, cut: Matrices, how: Iteration) -> Tensor:
    matrices = cut.split(x)
    if (each := cut.stack * cut.heads) > 1:
        norms = reshape(sqrt(sum(matrices * matrices, [-2, -1])), [-1, each, 1])
        norms = maximum(norms, maximum(floor, _LEAST_NORM))
        matrices = matrices / reshape(norms, [-1, 1, 1])
    return newton_schulz(cast(matrices, how.dtype_for(x.dtype)), how.table, gram=how.gram)


def orthogonalized(x: Tensor, floor: Tensor, cut: Matrices, how: Iteration) -> Tensor:
    """Return Muon's updates for parameters' directions `x`, whose norms are at most 1.

    Where a parameter holds several matrices, each is divided by its own norm, or by `floor`.
    """
    return cut.join(_iterated(x, floor, cut, how), x)


def normuon(
    moment: Tensor, beta: Tensor, x: Tensor, floor: Tensor, cut: Matrices, how: Iteration
) -> tuple[Tensor, Tensor]:
    """Return NorMuon's updates, and the new `moment`: each output's running mean square."""
    u = cast(_iterated(x, floor, cut, how), x.dtype)
    squares = mean(u * u, -3 - cut.output_axis, keepdim=True)
    moment = beta * moment + (1 - beta) * reshape(squares, moment.shape)
    gains = 1 / (sqrt(reshape(moment, squares.shape)) + _NEURON_EPSILON)
    before, after = (sum(s, [-2, -1], keepdim=True) for s in (squares, squares * gains * gains))
    return cut.join(u * (gains * sqrt(before / maximum(after, _LEAST_NORM))), x), moment
