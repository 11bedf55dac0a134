"""`to_static`, and the function that it returns: a cache of traces in front of the user's code."""

from __future__ import annotations

import copy
import functools
import inspect
import threading
import warnings
from collections.abc import Callable, Sequence
from types import MethodType
from typing import Any

from dualopt.eager.arguments import checked
from dualopt.eager.capturing import attributes_of
from dualopt.eager.dispatch import EAGER, mode
from dualopt.eager.tensor import Tensor
from dualopt.graph.plan import Timing
from dualopt.graph.profile import Profile, tabulate
from dualopt.graph.program import Program
from dualopt.graph.recent import KEPT, Recent
from dualopt.jit.arguments import (
    as_specs,
    as_tensors,
    check_input_spec,
    plain_signature,
    read_arguments,
)
from dualopt.jit.frames import Frames, Runnable
from dualopt.jit.guards import Guard
from dualopt.jit.trace import Trace
from dualopt.kernels.caller import users_frame
from dualopt.kernels.device import Device
from dualopt.kernels.locks import cached_property, fork_safe
from dualopt.nn.layer import Layer

_STATES = 8  # programs for one signature: training or not, with gradients or without, and so on
_enabled = True


@checked
def enable_to_static(enable_to_static_bool: bool) -> None:
    """With False, every `to_static` function runs its own code eagerly, as for debugging."""
    global _enabled  # noqa: PLW0603
    if not isinstance(enable_to_static_bool, bool):
        raise TypeError(f"enable_to_static takes True or False, got {enable_to_static_bool!r}")
    _enabled = enable_to_static_bool


class StaticFunction:
    """What `to_static` makes of a function. `dygraph_function` is the function itself."""

    def __init__(
        self, function: Callable[..., Any], input_spec: Sequence[Any] | None = None
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        self.dygraph_function, self._input_spec = function, input_spec
        self._traces: Recent[list[Trace]] = Recent()
        self._frames: dict[Device, Frames] = {}
        self._finding = fork_safe(threading.RLock())
        self._dropped = 0

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not _enabled or mode.get() is not EAGER:  # a program being recorded takes its ops
            return self.dygraph_function(*args, **kwargs)
        if not kwargs and self._input_spec is None and (trace := self._self_contained(args)):
            return trace.run_on_values(self._frames[trace.device], args)
        trace, tensors = self._trace(args, kwargs)
        return trace.run(self._frames[trace.device], tensors)

    def program(self, *args: Any, **kwargs: Any) -> Program:
        """Return the program of a call with these arguments, as it was recorded. Nothing runs."""
        return self._trace(args, kwargs)[0].program

    def optimized(self, *args: Any, **kwargs: Any) -> Program:
        """Return the program of a call with these arguments, after its passes. Nothing runs."""
        return self._staged(*self._trace(args, kwargs)).routine.as_program()

    def profile(self, *args: Any, **kwargs: Any) -> Profile:
        """Call the function, and return its time per op and its planned memory."""
        trace, tensors = self._trace(args, kwargs)
        trace.run(self._frames[trace.device], tensors, timings := list[Timing]())
        return tabulate(timings)

    def _staged(self, trace: Trace, tensors: list[Tensor]) -> Runnable:
        frames = self._frames[trace.device]
        staged = trace.staged(frame := frames.take(), tensors)
        frames.give_back(frame)
        return staged

    @cached_property
    def _specs(self) -> list[Any] | None:
        """The descriptions, in the shape of the nest `(args, kwargs)`."""
        if self._input_spec is None:
            return None
        try:
            named = inspect.signature(self.dygraph_function).bind_partial(*self._input_spec)
        except TypeError:
            raise TypeError("input_spec describes more arguments than the function takes") from None
        return [self._input_spec, named.arguments]

    def _self_contained(self, args: Sequence[Any]) -> Trace | None:
        """Return a trace that holds, and that needs no tensor to be made of an array."""
        with self._finding:
            for trace in self._traces.find(plain_signature(args)) or ():
                if trace.needs_only_values and trace.holds([]):
                    return trace
        return None

    def _trace(self, args: Any, kwargs: Any) -> tuple[Trace, list[Tensor]]:
        plain = None if kwargs or self._input_spec is not None else plain_signature(args)
        arguments = None if plain else read_arguments(args, kwargs, self._specs)
        tensors = as_tensors(args) if arguments is None else arguments.tensors
        signature = plain if arguments is None else arguments.signature
        with self._finding:
            traces = self._traces.find(signature) or []
            for trace in traces:
                if trace.holds(tensors):
                    return trace, tensors
            arguments = arguments or read_arguments(tuple(tensors), {}, None)
            carried = [attribute for earlier in traces for attribute in earlier.rebound]
            if len(traces) == _STATES or (not traces and len(self._traces) == KEPT):
                self._note_drop(traces[0].broken_guard() if traces else None)
            trace = Trace(self.dygraph_function, arguments, carried)
            if trace.device not in self._frames:  # first, in case of an interrupt between the two
                self._frames[trace.device] = Frames(trace.device)
            self._traces.keep(signature, [trace, *traces[: _STATES - 1]])
        return trace, tensors

    def _latest(self) -> Trace | None:
        """Return a trace for the signature of the last call."""
        with self._finding:
            return next(reversed(self._traces.values()))[0] if self._traces else None

    def _note_drop(self, broken: Guard | None) -> None:
        self._dropped += 1
        if self._dropped == KEPT:
            cause = "" if broken is None else f", now for a change in {broken.what}"
            warnings.warn(
                f"{self!r} keeps being recorded again{cause}. Keep numbers that change in tensors, "
                "and give input_spec a None for each size that changes.",
                stacklevel=users_frame()[1],
            )

    def __get__(self, owner: Any, kind: type | None = None) -> StaticFunction:
        """As a method, it has a cache for each object, which that object keeps."""
        if owner is None:
            return self
        methods = attributes_of(owner).setdefault("_static_methods", {})
        if (found := methods.get(self.dygraph_function)) is None:
            bound = MethodType(self.dygraph_function, owner)
            found = methods[self.dygraph_function] = StaticFunction(bound, self._input_spec)
        return found  # type: ignore[no-any-return]

    def __deepcopy__(self, memo: dict[int, Any]) -> StaticFunction:
        return StaticFunction(copy.deepcopy(self.dygraph_function, memo), self._input_spec)

    def __repr__(self) -> str:
        return f"to_static({getattr(self, '__qualname__', self.dygraph_function)})"


@checked
def to_static(
    function: Any = None,
    input_spec: Sequence[Any] | None = None,
    build_strategy: None = None,
    backend: None = None,
    *,
    full_graph: bool = True,
) -> Any:
    """Record a function on its first call, and run the optimized program from then on.

    The function may be a whole training step, or a forward pass that eager code differentiates.
    Either way it leaves eager mode's bits. Its Python code runs only while it is recorded.

    Args:
        function: A function, a method, or a layer, whose `forward` is replaced. With None, this
            returns a decorator.
        input_spec: An `InputSpec`, or None, for each argument from the first. One program serves
            all sizes of an axis that is declared None; otherwise each shape is recorded apart.
        full_graph: Must be True: the function is traced whole, and never split.

    >>> w = dualopt.Parameter([1.0])
    >>> opt = optimizer.SGD(0.25, [w])
    >>> @dualopt.jit.to_static
    ... def step(x):
    ...     loss = (w * x).square().sum()
    ...     loss.backward()
    ...     opt.step()
    ...     opt.clear_grad()
    ...     return loss
    >>> [step(dualopt.ones([1])).item() for _ in range(3)]
    [1.0, 0.25, 0.0625]
    """
    if build_strategy is not None or backend is not None:
        raise ValueError("build_strategy and backend must be None: all optimizations always apply")
    if not full_graph:
        raise ValueError(
            "full_graph must be True: a function is traced whole, with no fall back to eager mode. "
            "Branch and loop on tensors with static.nn.cond and static.nn.while_loop."
        )
    check_input_spec(input_spec)
    specs = as_specs(input_spec)

    def decorate(target: Any) -> Any:
        if isinstance(target, Layer):
            target.forward = decorate(target.forward)  # type: ignore[method-assign]
            return target
        if not callable(target):
            raise TypeError(f"to_static takes a function or a Layer, got {target!r}")
        plain = target.dygraph_function if isinstance(target, StaticFunction) else target
        return StaticFunction(plain, specs)

    return decorate if function is None else decorate(function)
