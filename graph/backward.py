"""Appending the backward ops of a loss to the program that is being recorded."""

from collections.abc import Iterable

from dualopt.eager import autodiff
from dualopt.eager.leaves import gradients
from dualopt.eager.parameter import Parameter
from dualopt.eager.tensor import Tensor
from dualopt.graph.recording import in_dynamic_mode


def append_backward(
    loss: Tensor,
    parameter_list: Iterable[Tensor | str] | None = None,
    no_grad_set: Iterable[Tensor | str] | None = None,
) -> list[tuple[Tensor, Tensor]]:
    """Record the gradient of `loss`, and return `(parameter, gradient)` pairs to fetch or apply.

    Args:
        parameter_list: The parameters, or their names, to return. By default, each trainable one
            that the loss depends on.
        no_grad_set: Parameters, or their names, to leave out.
    """
    if in_dynamic_mode():
        raise RuntimeError(
            "append_backward records into a program, but none is being recorded. "
            "Call it under the loss's program_guard, or use loss.backward()."
        )
    return parameter_gradients(loss, parameter_list, no_grad_set)


def parameter_gradients(
    loss: Tensor, wanted: Iterable[Tensor | str] | None, unwanted: Iterable[Tensor | str] | None
) -> list[tuple[Tensor, Tensor]]:
    """Run the reverse walk unless it has run from `loss`, and pair parameters with gradients."""
    if not isinstance(loss, Tensor):
        raise TypeError(f"the loss must be a tensor, got {type(loss).__name__}")
    leaves = autodiff.ensure_backward(loss)
    reached = sorted((p for p in leaves if isinstance(p, Parameter)), key=lambda p: p._born)
    by_name = {parameter.name: parameter for parameter in reached}

    def found(item: Tensor | str) -> Tensor:
        if isinstance(item, Tensor) and item.is_leaf:
            return item
        if isinstance(item, str) and item in by_name:
            return by_name[item]
        raise ValueError(f"{item!r} is neither a parameter nor the name of one that the loss uses")

    left_out = {found(item) for item in unwanted or ()}
    listed = reached if wanted is None else dict.fromkeys(map(found, wanted))
    chosen = [parameter for parameter in listed if parameter not in left_out]
    pairs = zip(chosen, gradients(chosen), strict=True)
    return [(parameter, gradient) for parameter, gradient in pairs if gradient is not None]
