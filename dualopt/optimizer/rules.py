"""What an update rule is written with: its arguments' types, and the functions that it may call.

Beside these, traced values have arithmetic, `**`, `abs`, comparisons, and `&`, `|` and `~`.
"""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from dualopt.kernels.ir.access import whole_size as size
from dualopt.kernels.ir.angles import atan2, cos, sin
from dualopt.kernels.ir.elementary import exp, lerp, log, rsqrt, tanh
from dualopt.kernels.ir.trace import (
    TraceError,
    Value,
    clip,
    isfinite,
    maximum,
    minimum,
    sign,
    sqrt,
    where,
)
from dualopt.optimizer.language.debugging import interpreted, parameter_name
from dualopt.optimizer.language.matrices import matrix
from dualopt.optimizer.language.shapes import (
    fan_in,
    fan_out,
    ndim,
    on_gpu,
    output_axis,
    require,
    shape,
)
from dualopt.optimizer.language.sums import mean, norm, overall, report, total

__all__ = [
    "Fields",
    "TraceError",
    "Updated",
    "Value",
    "atan2",
    "clip",
    "cos",
    "exp",
    "fan_in",
    "fan_out",
    "interpreted",
    "isfinite",
    "lerp",
    "log",
    "matrix",
    "maximum",
    "mean",
    "minimum",
    "ndim",
    "norm",
    "on_gpu",
    "output_axis",
    "overall",
    "parameter_name",
    "report",
    "require",
    "rsqrt",
    "shape",
    "sign",
    "sin",
    "size",
    "sqrt",
    "tanh",
    "total",
    "where",
]

Updated: TypeAlias = tuple[Value, Mapping[str, Value]]
"""What a rule returns: the new parameter, and the accumulators that change."""


class Fields:
    """A rule's `state` or `hyper`: values by attribute, or by `[name]`.

    `state.as_stored(name, value)` is what the next step will read, if this one returns `value` for
    that accumulator. It differs from `value` only with state of under 32 bits.
    """

    def __init__(
        self, declared_in: str, names: list[str], fetch: Callable[[str], Any], **methods: Any
    ) -> None:
        vars(self).update(methods)
        vars(self)["_parts"] = declared_in, names, fetch

    def __getattr__(self, name: str) -> Any:
        declared_in, names, fetch = vars(self)["_parts"]
        if name not in names:
            raise AttributeError(f"{name!r} is not declared in `{declared_in}`; there are {names}")
        return fetch(name)

    __getitem__ = __getattr__

    def __setattr__(self, name: str, value: Any) -> None:
        raise TraceError(f"a rule is a pure function: return {{{name!r}: value}}, do not assign it")

    __setitem__ = __setattr__
