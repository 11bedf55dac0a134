"""The `(parameter, gradient)` pairs that pass from `backward` to `apply_gradients`."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

from dualopt.eager import leaves
from dualopt.eager.ops.creation import clone
from dualopt.eager.tensor import Tensor
from dualopt.graph.backward import parameter_gradients
from dualopt.nn.clip import listed_pairs
from dualopt.optimizer.groups import Groups

Chosen: TypeAlias = Iterable[Tensor | str] | None
_AddGroup: TypeAlias = Callable[[Mapping[str, Any]], None]
Gradients: TypeAlias = dict[Tensor, Tensor]


def _with_members(
    groups: Groups, gradients: Gradients, call: str | None, add_group: _AddGroup
) -> None:
    """Add new parameters to an optimizer that was made without any, or refuse them for `call`."""
    if not (strangers := [p for p in gradients if p not in groups.members]):
        return
    if groups.adopts:
        add_group({"params": strangers})
    elif call is not None:
        name = getattr(strangers[0], "name", None) or f"one of shape {strangers[0].shape}"
        raise ValueError(f"{call} was given a parameter that this optimizer does not have: {name}")


def of_loss(
    groups: Groups, add_group: _AddGroup, call: str, loss: Tensor, listed: Chosen, left_out: Chosen
) -> Gradients:
    """Run the backward pass unless it has run, and return the gradients of chosen parameters."""
    gradients = dict(parameter_gradients(loss, listed, left_out))
    _with_members(groups, gradients, None if listed is None else call, add_group)
    if listed is None:  # as in step(), a gradient from an earlier backward() counts too
        gradients.update(parameter_gradients(loss, groups.members, left_out))
    return gradients


def given(groups: Groups, add_group: _AddGroup, params_grads: Any) -> Gradients:
    """Return the gradients in pairs from the user, once all of them are known to fit."""
    gradients: Gradients = {}
    for at, (parameter, gradient) in enumerate(listed_pairs(params_grads)):
        if parameter in gradients:
            raise ValueError(
                f"params_grads[{at}] repeats an earlier pair's parameter. Add up its gradients."
            )
        if gradient is not None:
            try:
                leaves.fitting(parameter, gradient)
            except (TypeError, ValueError) as error:
                raise type(error)(f"in params_grads[{at}], {error}") from None
            # The step would otherwise read it while writing it.
            gradients[parameter] = clone(gradient) if gradient._memory.holds_parameter else gradient
    _with_members(groups, gradients, "apply_gradients", add_group)
    return gradients


def in_order(groups: Groups, gradients: Gradients) -> list[tuple[Tensor, Tensor]]:
    """Return the pairs of the optimizer's own parameters, in its order."""
    return [(p, gradients[p]) for p in groups.members if p in gradients]
