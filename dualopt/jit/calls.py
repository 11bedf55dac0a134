"""The call that `jit.save` records: from an `input_spec`, or from what `to_static` has seen."""

import inspect
from collections.abc import Callable
from functools import partial
from itertools import chain, count
from typing import Any, NamedTuple

import numpy as np

from dualopt.eager.tensor import Tensor
from dualopt.graph.nests import leaves_of, mapped, rebuild
from dualopt.graph.spec import InputSpec
from dualopt.jit.arguments import Input, check_input_spec
from dualopt.jit.function import StaticFunction

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


class Call(NamedTuple):
    """Arguments by name, with a named `InputSpec` for each tensor."""

    arguments: dict[str, Any]
    positional: int
    """How many of the first may be passed by position."""
    keywords: frozenset[str] = frozenset()
    """Those that the recorded call passes by name, which its hooks can tell."""
    batch: int | None = None
    """The size of the last call's batch, if the axes of that size may be left free."""

    def with_any_batch(self) -> "Call":
        """Return the call with a free size for each first axis that has the batch's size."""

        def freed(leaf: Any) -> Any:
            is_batched = isinstance(leaf, InputSpec) and leaf.shape[:1] == (self.batch,)
            return InputSpec([None, *leaf.shape[1:]], leaf.dtype, leaf.name) if is_batched else leaf

        return self._replace(arguments=mapped(freed, self.arguments))


def unused(stem: str, taken: set[str]) -> str:
    """Take and return a name, with a number after it if it is taken already."""
    names = chain([stem], (f"{stem}_{number}" for number in count(1)))
    taken.add(name := next(name for name in names if name not in taken))
    return name


def _named(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Call:
    signature = inspect.signature(function)
    try:
        bound = signature.bind(*args, **kwargs)
    except TypeError as error:
        raise TypeError(f"input_spec does not fit the parameters {signature}: {error}") from None
    names = [name for name, p in signature.parameters.items() if p.kind in _POSITIONAL]
    names += [f"args[{at}]" for at in range(len(args) - len(names))]
    arguments = dict(zip(names, bound.args, strict=False)) | bound.kwargs
    taken = {x.name for x in leaves_of(arguments) if isinstance(x, InputSpec) and x.name}
    declared = set(taken)

    def described(leaf: Any, argument: str) -> Any:
        if not isinstance(leaf, InputSpec | Tensor | np.ndarray):
            return leaf
        name = leaf.name if isinstance(leaf, InputSpec) else None
        if name not in declared:
            name = unused(name or argument, taken)
        declared.discard(name)
        return InputSpec(leaf.shape, leaf.dtype, name)

    for name, nest in arguments.items():
        arguments[name] = mapped(partial(described, argument=name), nest)
    return Call(arguments, len(bound.args), frozenset(kwargs))


def _describes_all(function: StaticFunction) -> bool:
    if function._input_spec is None or any(x is None for x in leaves_of(function._input_spec)):
        return False
    try:
        inspect.signature(function).bind(*function._input_spec)
    except TypeError:
        return False
    return True


def call_to_save(function: Callable[..., Any], input_spec: Any) -> Call:
    """Return the call that `input_spec` describes, or else `to_static`'s, or else its last."""
    check_input_spec(input_spec)
    if input_spec is not None:
        return _named(function, input_spec, {})
    if isinstance(function, StaticFunction) and (trace := function._latest()) is not None:
        leaves = (
            InputSpec(x.shape, x.dtype, x.name) if isinstance(x, Input) else x
            for x in trace.call.leaves
        )
        call = _named(function, *rebuild(trace.call.outline, leaves))
        specs = [x for x in leaves_of(call.arguments) if isinstance(x, InputSpec) and x.shape]
        if function._input_spec is not None or not specs:
            return call
        return call._replace(batch=specs[0].shape[0])
    if isinstance(function, StaticFunction) and _describes_all(function):
        return _named(function, function._input_spec, {})
    if not inspect.signature(function).parameters:
        return Call({}, 0)
    raise ValueError(
        "jit.save does not know the arguments' shapes and dtypes. Give it an input_spec, as in "
        "[static.InputSpec([None, 784], 'float32')], or call a to_static layer once first."
    )
