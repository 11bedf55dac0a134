"""An optimizer as a pure function of parameters, gradients and state, as in TVM."""

import threading
from collections.abc import Mapping, Sequence
from typing import Any, Self, TypeAlias

from dualopt.eager.dispatch import EAGER, in_mode, mode
from dualopt.eager.ops.creation import clone, to_tensor, zeros
from dualopt.eager.ops.writes import assign
from dualopt.eager.parameter import Parameter
from dualopt.eager.tensor import Tensor
from dualopt.eager.tracking import no_grad
from dualopt.graph.program import Program
from dualopt.graph.recording import data, program_guard
from dualopt.graph.replay import replay
from dualopt.graph.spec import InputSpec
from dualopt.graph.variable import Variable
from dualopt.kernels.dtypes import INT64
from dualopt.kernels.locks import fork_safe
from dualopt.optimizer.groups import Groups
from dualopt.optimizer.state.layout import MASTERS, SEEN, STEP
from dualopt.optimizer.state.store import copied, is_offloaded, scalar
from dualopt.optimizer.step.custody import Custody
from dualopt.optimizer.step.engine import Engine
from dualopt.optimizer.step.op import Update
from dualopt.optimizer.step.sparse import refuse_lazy

Tensors: TypeAlias = tuple[Tensor, ...]


def _listed(given: Any) -> list[Any]:
    return list(given) if isinstance(given, list | tuple) else [given]


def _working_copy(given: Any) -> Parameter:
    """Return a parameter like the given one, for the function to update in its place."""
    if isinstance(given, InputSpec | Variable):
        if not all(type(size) is int and size >= 0 for size in given.shape):
            raise ValueError(f"init needs the whole shape of a parameter, got {given!r}")
        return Parameter(zeros(given.shape, given.dtype))
    if not isinstance(given, Tensor):
        raise TypeError(f"init takes tensors or InputSpecs, got {type(given).__name__}")
    copy = Parameter(to_tensor(given), getattr(given, "trainable", True))
    if isinstance(given, Parameter):
        copy.optimize_attr = given.optimize_attr
        copy.regularizer, copy.need_clip = given.regularizer, given.need_clip
    return copy


def _copy_of(buffer: Tensor) -> Tensor:
    if is_offloaded(buffer):
        return copied(buffer, buffer.dtype, buffer._device, offloaded=True)
    return clone(buffer)


def _engine_for(copies: Mapping[Tensor, Any], source: Engine) -> Engine:
    """Return an engine like `source`, in which each copy has its original's options and key."""
    members = {
        c: source.groups.members.get(o) if isinstance(o, Tensor) else None
        for c, o in copies.items()
    }
    groups = Groups(source.definition, source.groups.defaults)
    for number, group in enumerate(source.groups.groups):
        own = [(m.key, copy) for copy, m in members.items() if m is not None and m.group == number]
        groups.add({"params": own, **group.own_options})
    groups.add({"params": [copy for copy, member in members.items() if member is None]})
    multipliers = {
        copy: source.multipliers(original if isinstance(original, Tensor) else copy)
        for copy, original in copies.items()
        if not copy.stop_gradient
    }
    return Engine(source.definition, groups, source.rate, source.seed, multipliers=multipliers)


class UpdateFunction:
    """`(params, grads, state) -> (new_params, new_state)`, which changes none of its inputs.

    It runs `program`, which copies its inputs into buffers of its own, does the optimizer's one
    fused update on them, and copies them out. Under a `program_guard`, it appends those ops.
    """

    @classmethod
    def like(cls, params: Any, source: Engine, optimizer: object) -> Self:
        """Return the function for tensors or specs like `params`, with the options of `source`."""
        originals = _listed(params)
        tensors = [given for given in originals if isinstance(given, Tensor)]
        if not originals or len(set(tensors)) < len(tensors):
            raise ValueError("init needs at least one parameter, and each of them once")
        with in_mode(EAGER):
            copies = [_working_copy(given) for given in originals]
        if not (trainable := [copy for copy in copies if copy.trainable]):
            raise ValueError("init needs a trainable parameter, but all are frozen (stop_gradient)")
        engine = _engine_for(dict(zip(copies, originals, strict=True)), source)
        refuse_lazy(engine.groups, "get_function()")
        engine.plan_for(trainable)
        return cls(copies, engine, optimizer)

    def __init__(self, params: list[Parameter], engine: Engine, optimizer: object) -> None:
        self._params, self._engine, self._optimizer = params, engine, optimizer
        self._calling = fork_safe(threading.Lock())

        states = [self._engine.store.of(p) for p in self._params]
        names = dict.fromkeys(name for state in states for name in state)
        derived = (STEP, SEEN)  # each is a function of num_steps
        order = sorted((name for name in names if name not in derived), key=MASTERS.__contains__)
        self._buffers = [state[name] for name in order for state in states if name in state]
        self._offloaded = {at: own for at, own in enumerate(self._buffers) if is_offloaded(own)}
        """Those that a call copies out itself, since a program's results lie on the device."""
        self._counts, self._seen = ([s[name] for s in states if name in s] for name in derived)
        with in_mode(EAGER):
            num_steps = scalar(0, INT64, self._params[0]._device)
            self.initial_state: Tensors = (num_steps, *map(_copy_of, self._buffers))

        self.program = Program()
        with program_guard(self.program), no_grad():
            kinds = {"param": self._params, "grad": self._params, "state": self.initial_state}
            self._inputs = {
                kind: [data(f"{kind}{at}", t.shape, t.dtype) for at, t in enumerate(tensors)]
                for kind, tensors in kinds.items()
            }
            self._outputs = self._record(*self._inputs.values())

    def _record(
        self, params: Sequence[Tensor], grads: Sequence[Tensor], state: Sequence[Tensor]
    ) -> list[Tensor]:
        num_steps, steps = state[0], self._engine.definition.accumulate_steps
        for value, buffer in zip(
            [*params, *state[1:]], [*self._params, *self._buffers], strict=True
        ):
            assign(value, buffer)
        updates = num_steps // steps if steps > 1 else num_steps
        for count in self._counts:
            assign(updates, count)
        if steps > 1:
            calls = assign(num_steps % steps, self._engine.gate_state().calls)
            for seen in self._seen:
                assign(calls > 0, seen)
        Update(Custody(self._engine), self._params, self._optimizer).apply(grads)
        kept = (own for at, own in enumerate(self._buffers) if at not in self._offloaded)
        return [*map(clone, self._params), num_steps + 1, *map(clone, kept)]

    def _bound(self, kind: str, given: Any) -> dict[Tensor, Tensor]:
        declared, values = self._inputs[kind], _listed(given)
        if len(values) != len(declared):
            raise ValueError(
                f"the function takes {len(declared)} {kind} tensors, got {len(values)}"
            )
        bound: dict[Tensor, Tensor] = {}
        for wanted, value in zip(declared, values, strict=True):
            dtype = None if hasattr(value, "dtype") else wanted.dtype
            tensor = (
                value
                if isinstance(value, Tensor)
                else to_tensor(value, dtype, self._params[0].place)
            )
            if (tensor._shape, tensor.dtype) != (wanted._shape, wanted.dtype):
                raise ValueError(
                    f"{wanted.name} must be {wanted.dtype}{wanted.shape}, as at init(), "
                    f"got {tensor.dtype}{tensor.shape}"
                )
            bound[wanted] = tensor
        return bound

    def __call__(self, params: Any, grads: Any, state: Any) -> tuple[Tensors, Tensors]:
        """Return the parameters and the state after one step."""
        if self._offloaded and mode.get() is not EAGER:
            raise RuntimeError(
                "the pure function cannot be recorded with offload=True, since a program's results "
                "lie on the device. Call it eagerly, or record step()."
            )
        inputs = (
            self._bound("param", params) | self._bound("grad", grads) | self._bound("state", state)
        )
        with self._calling, no_grad():
            outputs = replay(self.program, inputs, self._outputs)
            for at, buffer in self._offloaded.items():
                outputs.insert(len(self._params) + 1 + at, _copy_of(buffer))
        return tuple(outputs[: len(self._params)]), tuple(outputs[len(self._params) :])

    def __getstate__(self) -> tuple[Any, ...]:
        return self._params, self._engine, self._optimizer, self.initial_state

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        UpdateFunction.__init__(self, *state[:3])  # a program cannot be copied, so record it again
        self.initial_state = state[3]
