"""Gradient hooks in programs: a call on the host in each run, or else the hook's own ops."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from dualopt.eager import generator
from dualopt.eager.autodiff import walking_as
from dualopt.eager.capturing import watcher
from dualopt.eager.dispatch import EAGER, apply_write, in_mode
from dualopt.eager.op import Op
from dualopt.eager.ops.creation import clone
from dualopt.eager.shapes import FreeDim
from dualopt.eager.tensor import Tensor, tick
from dualopt.eager.tracking import Walk, creating_graph
from dualopt.graph.instruction import all_steps
from dualopt.graph.mentions import Mentions, mentions
from dualopt.graph.program import Program
from dualopt.graph.variable import NoValuesError, Variable
from dualopt.kernels.device import Device
from dualopt.kernels.launch import Array


@dataclass(frozen=True, eq=False)
class _HostCall:
    hook: Callable[[Tensor], Tensor]
    program: Program
    time: int

    def __call__(self, device: Device, gradient: Array) -> None:
        draws = generator.current().draws
        with in_mode(EAGER), walking_as(Walk()):
            result = self.hook(Tensor(gradient, device))
        steps = all_steps(self.program._instructions)
        if draws != generator.current().draws and any(
            step.op.random and step.time > self.time for step in steps
        ):
            raise RuntimeError(
                "a hook drew random numbers, and the program draws more after it, so they would "
                "not be those of eager mode. Draw the hook's numbers in the forward pass"
            )
        device.write(gradient, result._data)

    def __str__(self) -> str:
        return "<a user's function>"


HOOK = Op(
    "hook",
    forward=lambda device, out, gradient, call: call(device, gradient),
    writes=lambda gradient, call: [gradient],
)


def _needs_recording(found: Mentions, program: Program) -> bool:
    """Return whether a hook mentions something that a call on the host would not find as it is."""
    capture, gradients = watcher.get(), program._backward.gradients
    reads_gradients = not {"grad", "gradient"}.isdisjoint(found.names)
    return any(
        isinstance(item, Variable | FreeDim)
        or (reads_gradients and isinstance(item, Tensor) and item in gradients)
        or (capture is not None and capture.has_changed(item, found.names))
        for item in found.items
    )


def _plain_values(found: Mentions) -> list[Any]:
    return [item for item in found.items if isinstance(item, int | float | str | np.generic)]


def _recorded(hook: Callable[[Tensor], Tensor], gradient: Tensor, found: Mentions) -> Tensor:
    cause = "runs under create_graph" if creating_graph() else "uses what the program computes"
    why = f"a hook that {cause} is recorded as ops, and its Python code runs only then"
    instead = "Do that in a hook of its own, which uses only its gradient, or use retain_grads()."
    try:
        result = hook(gradient)
    except NoValuesError as error:
        raise RuntimeError(f"{why}, so it cannot read a tensor's values. {instead}") from error
    if _plain_values(mentions(hook)) != _plain_values(found):
        raise RuntimeError(f"{why}, so it cannot count calls or change Python state. {instead}")
    return result


def record_hook(hook: Callable[[Tensor], Tensor], gradient: Tensor, program: Program) -> Tensor:
    """Have each run of `program` put a gradient through a hook."""
    found = mentions(hook)
    if creating_graph() or _needs_recording(found, program):
        return _recorded(hook, gradient, found)
    copy = clone(gradient)
    apply_write(HOOK, [copy], call=_HostCall(hook, program, tick()))
    return copy
