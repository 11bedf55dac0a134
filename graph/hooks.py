"""Gradient hooks in programs: a call on the host in each run, or else the hook's own ops."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from dualopt.eager import generator
from dualopt.eager.autodiff import walking_as
from dualopt.eager.dispatch import EAGER, apply_write, in_mode
from dualopt.eager.op import Op
from dualopt.eager.ops.creation import clone
from dualopt.eager.tensor import Tensor, tick
from dualopt.eager.tracking import Walk, creating_graph
from dualopt.graph.instruction import all_steps
from dualopt.graph.program import Program
from dualopt.graph.variable import Variable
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


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _filled(function: FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # the name is bound only later
            continue


def _parts(item: Any, names: set[str]) -> list[Any]:
    """Return what code can get from an item. `names` collects the attributes that code mentions."""
    if isinstance(item, partial):
        return [item.func, item.args, item.keywords]
    if isinstance(item, MethodType):
        return [item.__func__, item.__self__]
    if isinstance(item, FunctionType):
        if (item.__module__ or "").partition(".")[0] == "dualopt":
            return []
        names.update(own := set(_names(item.__code__)))
        found = [item.__globals__.get(name) for name in own]
        return [*found, *_filled(item), item.__defaults__, item.__kwdefaults__]
    if isinstance(item, list | tuple | set | deque | dict):
        return list(item.values() if isinstance(item, dict) else item)
    if isinstance(item, Tensor | ModuleType | type):
        return []
    try:
        spaces = [object.__getattribute__(item, "__dict__"), *map(vars, type(item).__mro__)]
    except AttributeError:
        return []
    return [space[name] for space in spaces for name in names if name in space]


def _uses_variables(hook: Callable[[Tensor], Tensor]) -> bool:
    """Return whether a hook's code mentions a variable, which has no values outside its program."""
    names, known = {"__call__"}, 0
    while known < len(names):
        known, seen, waiting = len(names), dict[int, Any](), [hook]
        while waiting:
            if isinstance(item := waiting.pop(), Variable):
                return True
            if id(item) not in seen:
                seen[id(item)] = item
                waiting += _parts(item, names)
    return False


def record_hook(hook: Callable[[Tensor], Tensor], gradient: Tensor, program: Program) -> Tensor:
    """Have each run of `program` put a gradient through a hook."""
    if creating_graph() or _uses_variables(hook):
        return hook(gradient)
    copy = clone(gradient)
    apply_write(HOOK, [copy], call=_HostCall(hook, program, tick()))
    return copy
