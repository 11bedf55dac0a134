"""Ops that mark what a model does only while it trains, for programs that are to evaluate."""

from dualopt.eager.dispatch import apply, apply_write
from dualopt.eager.op import Op, each, like_input
from dualopt.eager.ops.creation import cast
from dualopt.eager.ops.writes import GUARDED_WRITE
from dualopt.eager.tensor import Tensor
from dualopt.eager.tracking import no_grad

ALIAS = Op("alias", like_input, view=lambda device, shape, x: x)
WHEN_TRAINING = Op(
    "when_training",
    like_input,
    gradient=each(lambda g, *rest: g, None),
    view=lambda device, shape, x, otherwise: x,
    reads_values=False,
)
PY_LAYER = Op("py_layer", like_input, view=lambda device, shape, x, name: x)
"""Marks a result whose gradient is a user's Python, which no file can hold."""
_KEEP = Op("keep_statistic", bind=GUARDED_WRITE.bind, writes=GUARDED_WRITE.writes, trains=True)


def when_training(x: Tensor, otherwise: Tensor) -> Tensor:
    """Return `x`. A program that is cloned for evaluation takes `otherwise` in its place.

    The two have one shape and dtype.
    """
    return apply(WHEN_TRAINING, x, otherwise.detach())


def keep_statistic(value: Tensor, buffer: Tensor) -> None:
    """Write `value` into a buffer of its shape. A program cloned for evaluation does not."""
    with no_grad():
        apply_write(_KEEP, (buffer, cast(value, buffer._dtype)))
