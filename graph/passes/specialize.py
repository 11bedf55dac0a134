"""The pass that turns free sizes into numbers, and finds out which results are views."""

import math
from collections.abc import Mapping, Set
from dataclasses import replace

from dualopt.eager.ops.creation import CAST
from dualopt.eager.shapes import Shape, resolved
from dualopt.eager.tensor import Memory, Scalar, Tensor
from dualopt.graph.absent import (
    NO_GRADIENT,
    absent_results,
    is_absent,
    only_term,
    stays_absent,
    write_of_present,
)
from dualopt.graph.instruction import Instruction
from dualopt.graph.passes.routine import Routine
from dualopt.graph.variable import Variable
from dualopt.kernels.device import Device
from dualopt.kernels.dtypes import UINT8, DType
from dualopt.kernels.launch import Array


def check_readable(tensor: Tensor, device: Device, fed: list[str]) -> None:
    """Raise unless a tensor that a run neither computes nor is fed has values on its device."""
    if isinstance(tensor, Variable):
        raise ValueError(
            f"feed {tensor.name!r} is missing: the program expects {tensor.dtype} of shape "
            f"{tensor._shape}, and got only {fed}"
        )
    if not isinstance(tensor, Scalar) and tensor._device is not device:
        raise ValueError(
            f"the program uses a tensor on {tensor.place.name}, but the executor is on "
            f"{device.place.name}. Call set_device first, or move it with to()"
        )


class _Specializer:
    """Whether an op gives a view depends on layouts, so it is asked with arrays of no content."""

    def __init__(
        self, device: Device, fed: list[str], known: Mapping[Tensor, Tensor], written: Set[Memory]
    ) -> None:
        self._device, self._fed, self._changed = device, fed, written
        self._scratch = self._device.empty((0,), UINT8)
        self._arrays: dict[Tensor, Array] = {}
        self.twins = dict(known)
        self.views: set[Tensor] = set()
        self.skipped: set[int] = set()

    def declare(self, old: Variable, shape: Shape, view: Array | None = None) -> Variable:
        """Return the variable of fixed sizes that stands for `old` from now on."""
        new = self.twins[old] = Variable(old.name, shape, old._dtype)
        if view is not None:
            self.views.add(new)
        self._arrays[new] = self._blank(shape, old._dtype) if view is None else view
        return new

    def _blank(self, shape: Shape, dtype: DType) -> Array:
        if (size := math.prod(shape) * dtype.itemsize) > self._scratch.size:
            self._scratch = self._device.empty((max(size, 2 * self._scratch.size),), UINT8)
        return self._device.carve(self._scratch, 0, shape, dtype)

    def twin(self, tensor: Tensor) -> Tensor:
        """Return what stands for a tensor, if a run can read it."""
        if isinstance(tensor, Variable) and tensor in self.twins:
            return self.twins[tensor]
        check_readable(tensor, self._device, self._fed)
        return tensor

    def step(self, given: Instruction) -> Instruction | None:
        """Return a step on fixed sizes, or None if its result is just its input."""
        op, inputs = given.op, tuple(map(self.twin, given.inputs))
        attrs = {k: resolved(a, lambda v: self.twin(v)._shape) for k, a in given.attrs.items()}
        is_skipped = bool(given.causes) and all(is_absent(self.twin(g)) for g in given.causes)
        if is_skipped:
            self.skipped.add(given.time)
        step = replace(given, inputs=inputs, attrs=attrs, causes=())
        if not given.results:
            return None if is_skipped else write_of_present(step)
        for recorded, tensor in zip(given.dtypes, inputs, strict=True):
            if tensor._dtype != recorded:
                raise TypeError(
                    f"an input was {recorded} when the program was recorded, and is "
                    f"{tensor._dtype} now. Record the program again"
                )
        arrays = [self._arrays[t] if isinstance(t, Variable) else t._data for t in inputs]
        specs = op.specs(arrays, attrs)
        if is_skipped or op is NO_GRADIENT or stays_absent(op, inputs):
            nothing = absent_results(op, specs, self._device)
            self.twins.update(zip(given.results, nothing, strict=True))
            return None
        if (term := only_term(op, inputs)) is not None:
            return self._sum_of_one(given, step, term)
        shapes = [shape for shape, _ in specs]
        views = op.views(self._device, shapes, arrays, attrs) or [None] * len(shapes)
        if len(views) == 1 and views[0] is not None and views[0] is arrays[0]:
            self.twins[given.results[0]] = inputs[0]
            return None
        results = tuple(map(self.declare, given.results, shapes, views))
        return replace(step, results=results)

    def _sum_of_one(self, given: Instruction, step: Instruction, at: int) -> Instruction | None:
        """Let the one term of a sum stand for it. It is copied only if either is ever changed."""
        (total,), term = given.results, step.inputs[at]
        if self._changed.isdisjoint({total._memory, given.inputs[at]._memory}):
            self.twins[total] = term
            return None
        copy, dtype = self.declare(total, term._shape), term._dtype
        return replace(
            step, op=CAST, inputs=(term,), attrs={"dtype": dtype}, results=(copy,), dtypes=(dtype,)
        )


def specialize(
    routine: Routine,
    shapes: Mapping[str, Shape],
    known: Mapping[Tensor, Tensor],
    written: Set[Memory],
) -> Routine:
    """Return the routine for feeds of these shapes, on variables of its own.

    Args:
        written: The memory that the whole program changes. The routine may be only a part of it.
    """
    state = _Specializer(routine.device, list(shapes), known, written)
    feeds = {name: state.declare(routine.feeds[name], shape) for name, shape in shapes.items()}
    steps = []
    for given in routine.steps:
        with given.blamed():
            if (step := state.step(given)) is not None:
                steps.append(step)
    fetches = [state.twin(fetch) for fetch in routine.fetches]
    views, skipped = frozenset(state.views), frozenset(state.skipped)
    return Routine(routine.device, feeds, steps, fetches, views, state.twins, skipped)
