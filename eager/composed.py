"""The gradient of a fused op in a form that can be differentiated: that of its formula in ops."""

from collections.abc import Callable, Sequence
from functools import partial

from dualopt.eager.autodiff import propagate
from dualopt.eager.leaves import add_share
from dualopt.eager.ops.creation import cast
from dualopt.eager.ops.layout import reshape_to
from dualopt.eager.tensor import Tensor, tick
from dualopt.kernels.dtypes import compute_dtype


def composed_gradients(
    formula: Callable[..., Tensor], wanted: Sequence[bool], g: Tensor, *inputs: Tensor
) -> list[Tensor | None]:
    """Return the wanted inputs' gradients, given that of `formula(*inputs)`.

    Half precision is computed in float32, as the op's kernels do.
    """
    # One tensor may be several inputs, each of which has a gradient of its own.
    own = [reshape_to(x, x._shape) if w else x for x, w in zip(inputs, wanted, strict=True)]
    since, found = tick(), dict[Tensor, Tensor]()
    result = formula(*(cast(x, compute_dtype(x._dtype)) for x in own))
    propagate([(result, cast(g, result._dtype))], partial(add_share, found), since)
    return [found.get(x) if w else None for x, w in zip(own, wanted, strict=True)]
