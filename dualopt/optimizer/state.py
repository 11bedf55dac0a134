"""The state store: each parameter's step count, master and accumulators, for both modes."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from dualopt.eager.tensor import Tensor
from dualopt.kernels.device import Device
from dualopt.kernels.dtypes import FLOATS, DType
from dualopt.optimizer.tracing import Field

State: TypeAlias = dict[str, Tensor]


class _Entry(NamedTuple):
    life: int
    state: State


def _life(parameter: Tensor) -> int:
    return getattr(parameter, "_life", 0)


def _placed(source: Any, dtype: DType, device: Device) -> Tensor:
    """Return a copy of a tensor or of a host array, in memory that suits a kernel."""
    if isinstance(source, Tensor):
        source = source._data if source._device is device else source.numpy()
    array = device.zeros(source.shape, dtype)
    with device.active():
        device.write(array, source.astype(dtype, copy=False))
    return Tensor(array, device)


def _fresh(parameter: Tensor, name: str, field: Field, number: Callable[[str], float]) -> Tensor:
    device = parameter._device
    if name == "master":
        return _placed(parameter, field.dtype, device)
    array = device.zeros(field.shape(parameter._shape), field.dtype)
    if initial := number(field.initial) if isinstance(field.initial, str) else field.initial:
        with device.active():
            array[...] = initial
    return Tensor(array, device)


class StateStore:
    """The one owner of an optimizer's state. A parameter has none until its first gradient."""

    def __init__(self) -> None:
        self._entries: dict[Tensor, _Entry] = {}

    def of(self, parameter: Tensor) -> State:
        """Return a parameter's state, which a startup program empties by beginning it anew."""
        entry = self._entries.get(parameter)
        return entry.state if entry is not None and entry.life == _life(parameter) else {}

    def put(self, parameter: Tensor, state: State) -> None:
        """Replace a parameter's state."""
        self._entries[parameter] = _Entry(_life(parameter), state)

    def complete(
        self, parameter: Tensor, fields: Mapping[str, Field], number: Callable[[str], float]
    ) -> State:
        """Make what state is missing, and bring the rest to the parameter's device and dtype."""
        old, state = self.of(parameter), {}
        for name, field in fields.items():
            if name not in old:
                state[name] = _fresh(parameter, name, field, number)
            elif old[name]._device is parameter._device and old[name].dtype == field.dtype:
                state[name] = old[name]
            else:
                state[name] = _placed(old[name], field.dtype, parameter._device)
        self.put(parameter, state)
        return state


def check_saved(key: str, saved: Any, parameter: Tensor, fields: Mapping[str, Field]) -> None:
    """Raise unless what was saved for a parameter fits it. A master may be missing."""
    if not isinstance(saved, Mapping):
        raise ValueError(f"the state of {key!r} must be a dict, got {type(saved).__name__}")
    if saved and not set(fields) - {"master"} <= set(saved) <= set(fields):
        raise ValueError(
            f"the state of {key!r} holds {sorted(saved)}, but this optimizer's options need "
            f"{sorted(fields)}"
        )
    for name, value in saved.items():
        array = value if isinstance(value, Tensor) else np.asarray(value)
        wanted = fields[name].shape(parameter._shape)
        if tuple(array.shape) != wanted:
            raise ValueError(
                f"{name} of {key!r} has shape {tuple(array.shape)}, but needs {wanted}"
            )
        exact = fields[name].dtype not in FLOATS
        if not (array.dtype.kind == fields[name].dtype.kind if exact else array.dtype in FLOATS):
            raise ValueError(
                f"{name} of {key!r} has dtype {array.dtype}, but needs {fields[name].dtype}"
            )
    if saved and not 0 <= int(saved["step"]) < 2**62:
        raise ValueError(
            f"the step count of {key!r} must be in [0, 2**62), got {int(saved['step'])}"
        )


def loaded(saved: Mapping[str, Any], parameter: Tensor, fields: Mapping[str, Field]) -> State:
    """Return a copy of checked state, on the parameter's device."""
    arrays = {name: v if isinstance(v, Tensor) else np.asarray(v) for name, v in saved.items()}
    kept = {name: field for name, field in fields.items() if name in arrays}
    return {
        name: _placed(arrays[name], field.dtype, parameter._device) for name, field in kept.items()
    }
