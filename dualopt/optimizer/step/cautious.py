"""The cautious forms of any rule. Its value without decay tells its update from its decay."""

from collections.abc import Iterable

from dualopt.kernels.ir.nodes import constant, ordered, rewritten
from dualopt.kernels.ir.reductions import mean
from dualopt.kernels.ir.trace import Value, maximum, where

_LEAST_SHARE = 1e-3


def is_decay(name: str) -> bool:
    """Return whether a hyperparameter of this name is a weight decay."""
    return name.endswith(("weight_decay", "decoupled_decay"))


def without(decays: Iterable[Value], new: Value) -> Value:
    """Return what `new` would be if some numbers were 0. All else is shared with it."""
    zeros = {decay.node: constant(0, decay.dtype) for decay in decays}
    nodes = ordered([new.node])
    zeros |= {n: n for n in nodes if n.op == "overall"}  # other parameters have terms in it
    return Value(rewritten(nodes, zeros)[new.node])


def _agree(a: Value, b: Value) -> Value:
    """Return whether two values have the same strict sign. Their product could underflow."""
    return ((a > 0) & (b > 0)) | ((a < 0) & (b < 0))


def cautiously(
    p: Value, g: Value, new: Value, undecayed: Value, *, update: bool, decay: bool
) -> Value:
    """Return the new parameter under the cautious update, the cautious decay, or both."""
    descent = p - undecayed
    if decay:
        new = where(_agree(-descent, p), undecayed, new)
    if not update:
        return new
    kept = _agree(descent, g)
    scale = 1 / maximum(mean(where(kept, 1.0, 0.0)), _LEAST_SHARE)
    return p - (undecayed - new) - descent * where(kept, scale, 0.0)
