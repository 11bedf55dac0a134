"""A half-precision parameter's master outside a step: its values, and its change of format."""

from collections.abc import Mapping

import numpy as np

from dualopt.eager.tensor import Tensor
from dualopt.kernels.codecs.masters import Compact, Mastered
from dualopt.kernels.codecs.plain import Plain
from dualopt.kernels.dtypes import BFLOAT16, FLOAT32, HALVES
from dualopt.kernels.ir.nodes import Kernel, Store
from dualopt.kernels.launch import Array, Launch
from dualopt.optimizer.state.layout import MASTER, MASTERS

_VALUES = Plain("values", FLOAT32)


def _codec(name: str, weight: Tensor) -> Mastered | Compact:
    plain = Plain("weight", weight.dtype)
    return (
        Mastered(plain, name) if name == MASTER else Compact(plain, Plain(name, MASTERS[name]).slot)
    )


def _run(weight: Tensor, stores: list[Store], arrays: Mapping[str, Array]) -> None:
    device = weight._device
    if weight._data.size:
        columns = {name: device.address(array) for name, array in arrays.items()}
        launch = Launch(Kernel("master", tuple(stores)), np.array([weight._data.size]), columns)
        device.runner([launch]).run([])


def _dense(weight: Tensor) -> Array:
    return weight._data if weight._data.flags.c_contiguous else weight._device.copy(weight._data)


def held_by(weight: Tensor, state: Mapping[str, Tensor]) -> str | None:
    """Return the name of the master in a state, if it has one that fits the weight's dtype."""
    fitting = MASTERS if weight.dtype == BFLOAT16 else [MASTER] if weight.dtype in HALVES else []
    return next((name for name in fitting if name in state), None)


def values_of(weight: Tensor, name: str, master: Array) -> Array:
    """Return the float32 weights that a step would read."""
    values = weight._device.empty(weight._shape, FLOAT32)
    arrays = {"weight": _dense(weight), name: master, _VALUES.name: values}
    _run(weight, _VALUES.write(_codec(name, weight).read()), arrays)
    return values


def follow(weight: Tensor, name: str, master: Array, values: Array) -> None:
    """Fill a master with the nearest that it can be to float32 values, beside this weight."""
    arrays = {"weight": _dense(weight), name: master, _VALUES.name: values}
    _run(weight, _codec(name, weight).follow(_VALUES.read()), arrays)


def split(values: Tensor, name: str, like: Tensor) -> list[Array]:
    """Return the weight and the master that stand for float32 values."""
    weight, master = (values._device.empty(like._shape, d) for d in (like.dtype, MASTERS[name]))
    arrays = {"weight": weight, name: master, _VALUES.name: _dense(values)}
    _run(values, _codec(name, like).write(_VALUES.read()), arrays)
    return [weight, master]
