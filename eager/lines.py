"""Ops that work along the last axis, described so that a program can fuse others into them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, NamedTuple

from dualopt.kernels.calls import Call, in_turn
from dualopt.kernels.codecs.plain import rounded
from dualopt.kernels.device import Device
from dualopt.kernels.dtypes import HALVES, DType
from dualopt.kernels.ir.trace import Value
from dualopt.kernels.launch import Array
from dualopt.kernels.pointwise import Formula, bind_pointwise
from dualopt.kernels.reducing import bind_reduction

_ndim = attrgetter("ndim")


@dataclass(frozen=True)
class _Rounding:
    dtypes: tuple[DType, ...]

    def __call__(self, *totals: Value) -> tuple[Value, ...]:
        return tuple(map(rounded, totals, self.dtypes))


class LineForm(NamedTuple):
    """An op as one formula, of its inputs and then `numbers`, with a value for each result.

    A result has the shape of the first input, or that shape with a last size of 1, or is a sum.
    """

    formula: Formula
    numbers: tuple[float, ...] = ()
    summed: tuple[DType, ...] = ()
    """The last values are summed over all the lines, and rounded to these dtypes."""
    whole_lines: bool = True
    """Whether the formula folds along the line, or uses `index`."""
    check: tuple[int, Callable[[Device, Array], Call]] | None = None
    """The position of an input of integers, and what binds its range check."""

    def bind(self, device: Device, outs: Sequence[Array], inputs: Sequence[Any]) -> Call:
        """Return the call that fills the results."""
        count, operands = len(outs) - len(self.summed), (*inputs, *self.numbers)
        last = max(map(_ndim, (*outs[:count], *inputs))) - 1
        along = last if self.whole_lines else None
        if self.summed:
            call = bind_reduction(
                device,
                self.formula,
                tuple(outs[count:]),
                *operands,
                axes=range(last),
                finish=None if HALVES.isdisjoint(self.summed) else _Rounding(self.summed),
                beside=outs[:count],
                along=along,
            )
        else:
            call = bind_pointwise(device, self.formula, tuple(outs), *operands, along=along)
        if self.check is None:
            return call
        return in_turn(self.check[1](device, inputs[self.check[0]]), call)


def binding(form: Callable[..., LineForm]) -> Callable[..., Call]:
    """Return the `bind` of an op that always has a line form."""

    def bind(device: Device, out: Any, *inputs: Array, **attrs: Any) -> Call:
        return form(*inputs, **attrs).bind(device, out if type(out) is tuple else (out,), inputs)

    return bind
