"""A closure's loss as a function of one vector, which holds all the trainable parameters."""

import numbers
from collections.abc import Callable, Sequence
from typing import Any

from dualopt.eager import leaves
from dualopt.eager.ops.creation import cast, clone, zeros_like
from dualopt.eager.ops.slicing import concat
from dualopt.eager.ops.writes import assign
from dualopt.eager.tensor import Tensor
from dualopt.kernels.dtypes import FLOAT32, FLOAT64, HALVES
from dualopt.kernels.interrupts import to_the_end
from dualopt.optimizer.curvature import Form
from dualopt.optimizer.groups import Groups, Member, as_regularizer
from dualopt.regularizer import L1Decay, L2Decay


def trainable(groups: Groups) -> list[Member]:
    """Return the members that are not frozen."""
    return [member for member in groups.members.values() if not member.parameter.stop_gradient]


def sizes_of(members: Sequence[Member]) -> tuple[tuple[str, int], ...]:
    """Return each member's key and number of elements."""
    return tuple((member.key, int(member.parameter.size)) for member in members)


def form_of(members: Sequence[Member]) -> Form:
    """Return what the vector of some parameters is made of, if they can be in one."""
    if not members:
        raise ValueError("LBFGS has nothing to update: all its parameters have stop_gradient=True")
    place = members[0].parameter.place
    for p, key, *_ in members:
        if p.dtype in HALVES:
            raise TypeError(
                f"LBFGS needs float32 or float64 parameters, but {key!r} is {p.dtype.name}, in "
                "which its small steps would be rounded away"
            )
        if p.place != place:
            raise ValueError(
                f"LBFGS needs its parameters on one device, got {place.name} and {p.place.name}"
            )
        if getattr(p, "optimize_attr", {}).get("learning_rate", 1.0) != 1:
            raise ValueError(
                f"LBFGS uses one step size for all parameters, but {key!r} has its own "
                "learning_rate"
            )
    dtype = FLOAT64 if any(m.parameter.dtype == FLOAT64 for m in members) else FLOAT32
    return Form(sizes_of(members), dtype, place)


class Objective:
    """The loss with its weight decay, and its gradient, at the parameters as they are."""

    def __init__(self, groups: Groups, closure: Callable[[], Any]) -> None:
        self._closure, self._all, members = closure, groups.parameters, trainable(groups)
        self.form = form_of(members)
        self._parameters = [member.parameter for member in members]
        self._decays = [
            as_regularizer(getattr(m.parameter, "regularizer", None), "a parameter's regularizer")
            or groups.groups[m.group]["weight_decay"]
            for m in members
        ]
        if others := [x for x in self._decays if x and type(x) not in (L1Decay, L2Decay)]:
            raise TypeError(
                f"LBFGS supports only L1Decay and L2Decay as regularizers, got {others[0]!r}"
            )

    def _joined(self, tensors: Sequence[Tensor]) -> Tensor:
        flat = [cast(x.detach().reshape([x.size]), self.form.dtype) for x in tensors]
        return concat(flat) if len(flat) > 1 else clone(flat[0])

    def point(self) -> Tensor:
        """Return a copy of the parameters, as the vector."""
        return self._joined(self._parameters)

    def move_to(self, point: Tensor) -> None:
        """Write a vector into the parameters."""

        def write() -> None:
            end = 0
            for p in self._parameters:
                assign(point[end : (end := end + int(p.size))].reshape(p.shape), p)

        to_the_end(write)

    def __call__(self) -> tuple[Any, float, Tensor]:
        """Return the closure's own result, the whole loss and its gradient."""
        leaves.clear_gradients(self._all, set_to_zero=False)
        result = self._closure()
        if not isinstance(result, numbers.Real) and getattr(result, "size", None) != 1:
            found = f"shape {result.shape}" if hasattr(result, "shape") else type(result).__name__
            raise TypeError(f"the closure must return the loss, as one number, got {found}")
        gradients = leaves.gradients(self._parameters)
        if all(gradient is None for gradient in gradients):
            raise RuntimeError(
                "the closure left no gradient on this optimizer's parameters. It must compute the "
                "loss from them, and end with loss.backward() before it returns the loss."
            )
        loss, parts = float(result.item() if hasattr(result, "item") else result), []
        for parameter, g, decay in zip(self._parameters, gradients, self._decays, strict=True):
            p = parameter.detach()
            if g is None or decay is None or not decay.coeff:
                parts.append(zeros_like(p) if g is None else g)
                continue
            slope, share = (p.sign(), 1) if type(decay) is L1Decay else (p, 0.5)
            loss += decay.coeff * share * float((slope * p).sum())
            parts.append(g + decay.coeff * slope)
        return result, loss, self._joined(parts)
