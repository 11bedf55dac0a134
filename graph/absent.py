"""Absent gradients: what a program has where eager mode has None, since a branch did not run.

Whether there is a gradient is known only during a run, so plans are made for the case at hand.
They skip the backward ops and updates that eager mode would skip. Other ops read zeros.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import compress
from typing import NoReturn

from dualopt.eager.dispatch import apply
from dualopt.eager.op import Inferred, Op, as_given
from dualopt.eager.ops.arithmetic import ADD, DIVIDE, MULTIPLY
from dualopt.eager.ops.creation import CAST
from dualopt.eager.ops.indexing import UNTAKE
from dualopt.eager.ops.slicing import CONCAT
from dualopt.eager.shapes import Shape, Spec
from dualopt.eager.sparse import SPARSE_SUMS
from dualopt.eager.tensor import Scalar, Tensor
from dualopt.graph.instruction import Instruction
from dualopt.kernels.calls import NOTHING
from dualopt.kernels.device import Device
from dualopt.kernels.dtypes import DType

NO_GRADIENT = Op("no_gradient", as_given, trains=True)

CHANGED = (
    "this changes a gradient that the run does not have, since the branch or the loop that gives "
    "it did not run. Eager code would read its .grad as None or as zeros, and a program cannot "
    "tell which. Scale the loss instead, or use clip_grad_norm_, clip_grad_value_ or the "
    "optimizer's grad_clip, which pass over such gradients"
)


@dataclass(frozen=True)
class Reason:
    """The message of an error, which a printed program leaves out."""

    text: str = field(repr=False)


def _refuse(present: Sequence[bool], why: Reason) -> NoReturn:
    raise RuntimeError(why.text)


REQUIRE = Op(
    "require_gradient",
    bind=lambda *arrays, why: NOTHING,
    writes=lambda gradient, why: (),
    partly=_refuse,
    trains=True,
)
"""Does nothing, but is an error in a run that does not have its input."""

ZEROS_IF_ABSENT = replace(CAST, name="zeros_if_absent", trains=True)
"""A copy that is a gradient in any case."""


class Absent(Tensor):
    """A gradient that this run does not have. Its zeros take no memory."""

    __slots__ = ()


@lru_cache(maxsize=4096)
def _absent(shape: Shape, dtype: DType, device: Device) -> Absent:
    """Return the absent gradient of a form. Plans are found by their inputs' ids, so it is kept."""
    return Absent(device.xp.broadcast_to(device.zeros((), dtype), shape), device)


def no_gradient(like: Tensor | Spec) -> Tensor:
    """Record that there is no gradient of some form, and return the variable that says so."""
    return apply(NO_GRADIENT, shape=tuple(like.shape), dtype=like.dtype)


def is_absent(tensor: object) -> bool:
    """Return whether this is an absent gradient."""
    return type(tensor) is Absent


def stays_absent(op: Op, inputs: Sequence[Tensor]) -> bool:
    """Return whether an op only views, copies, scales or adds up absent gradients."""
    if op in (ADD, CONCAT, MULTIPLY):
        return (any if op is MULTIPLY else all)(map(is_absent, inputs))
    is_linear = op.view is not None or op in (CAST, DIVIDE, SPARSE_SUMS, UNTAKE)
    return is_linear and is_absent(inputs[0])


def absent_results(op: Op, specs: Sequence[Inferred], device: Device) -> list[Absent]:
    """Return the results of an op that is skipped. A sparse gradient then has no rows at all."""
    rowless = op is SPARSE_SUMS
    return [_absent((0, *shape[1:]) if rowless else shape, dtype, device) for shape, dtype in specs]


def only_term(op: Op, inputs: Sequence[Tensor]) -> int | None:
    """Return the position of the one gradient that a sum of two has, if it lacks the other."""
    if op is not ADD or inputs[0]._shape != inputs[1]._shape:
        return None
    present = [at for at, term in enumerate(inputs) if not is_absent(term)]
    return present[0] if len(present) == 1 and not isinstance(inputs[present[0]], Scalar) else None


def write_of_present(step: Instruction) -> Instruction | None:
    """Return a write without its part in absent gradients, or None if nothing is left."""
    present = [not is_absent(tensor) for tensor in step.inputs]
    if all(present):
        return step
    if step.op.partly is not None:
        attrs = step.op.partly(present, **step.attrs)
        inputs = tuple(compress(step.inputs, present))
        return None if attrs is None else replace(step, inputs=inputs, attrs=attrs)
    if any(map(is_absent, step.targets)):
        raise RuntimeError(CHANGED)
    return step
