"""The state store: each parameter's step count, master and accumulators, for both modes."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from dualopt.eager.tensor import Tensor
from dualopt.kernels.codecs import low_bit
from dualopt.kernels.codecs.low_bit import RANGE
from dualopt.kernels.device import Device
from dualopt.kernels.dtypes import FLOAT32, FLOATS, INT32, UINT8, DType
from dualopt.optimizer.fields import Field

State: TypeAlias = dict[str, Tensor]
Layout: TypeAlias = Mapping[str, Field]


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


def _fresh(parameter: Tensor, name: str, fields: Layout, number: Callable[[str], float]) -> Tensor:
    device, field = parameter._device, fields[name]
    if name == "master":
        return _placed(parameter, field.dtype, device)
    array = device.zeros(field.shape(parameter._shape), field.dtype)
    initial: Any = number(field.initial) if isinstance(field.initial, str) else field.initial
    if initial and field.dtype in (UINT8, INT32):
        code, ranges = low_bit.constant(initial, signed=bool(field.signed))
        initial = code if field.dtype == UINT8 else device.upload(ranges)
    elif not initial:
        return Tensor(array, device)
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
        self, parameter: Tensor, share: Tensor, fields: Layout, number: Callable[[str], float]
    ) -> State:
        """Make what state a parameter's share lacks, and bring the rest to its device and dtype."""
        old, state = self.of(parameter), {}
        for name, field in fields.items():
            if name not in old:
                state[name] = _fresh(share, name, fields, number)
            elif old[name]._device is share._device and old[name].dtype == field.dtype:
                state[name] = old[name]
            else:
                state[name] = _placed(old[name], field.dtype, share._device)
        self.put(parameter, state)
        return state


def as_saved(saved: Mapping[str, Any], fields: Layout) -> dict[str, Field]:
    """Return the layout that saved state must have. Its accumulators may have 8 bits or not."""
    layout = {}
    for name, field in fields.items():
        if field.signed is not None and field.per == "element":
            packed = name + RANGE in saved
            dtype = UINT8 if packed else FLOAT32 if field.dtype == UINT8 else field.dtype
            layout[name] = field._replace(dtype=dtype)
            if packed:
                layout[name + RANGE] = field._replace(dtype=INT32, per="block")
        elif field.per != "block" and (name in saved or name not in ("master", "noise")):
            layout[name] = field
    return layout


def check_saved(key: str, saved: Any, parameter: Tensor, fields: Layout) -> None:
    """Raise unless what was saved for a parameter fits it. A master may be missing."""
    if not isinstance(saved, Mapping):
        raise ValueError(f"the state of {key!r} must be a dict, got {type(saved).__name__}")
    if not saved:
        return
    layout = as_saved(saved, fields)
    if set(saved) - {"noise"} != set(layout) - {"noise"}:
        raise ValueError(
            f"the state of {key!r} holds {sorted(saved, key=str)}, "
            f"but this optimizer's options need {sorted(fields)}"
        )
    for name, field in layout.items():
        try:
            array = saved[name] if isinstance(saved[name], Tensor) else np.asarray(saved[name])
        except ValueError:
            raise ValueError(f"{name} of {key!r} must be a tensor, got a ragged list") from None
        if tuple(array.shape) != (wanted := field.shape(parameter._shape)):
            raise ValueError(
                f"{name} of {key!r} has shape {tuple(array.shape)}, but needs {wanted}"
            )
        if array.dtype != field.dtype and not {array.dtype, field.dtype} <= FLOATS:
            raise ValueError(f"{name} of {key!r} has dtype {array.dtype}, but needs {field.dtype}")
    if not 0 <= int(saved["step"]) < 2**62:
        raise ValueError(
            f"the step count of {key!r} must be in [0, 2**62), got {int(saved['step'])}"
        )


def _recoded(name: str, state: State, parameter: Tensor, fields: Layout) -> State:
    """Return a 32-bit accumulator in 8 bits, or an 8-bit one in 32."""
    device, encode = parameter._device, fields[name].dtype == UINT8
    made = {
        n: device.zeros(fields[n].shape(parameter._shape), fields[n].dtype)
        for n in (name, name + RANGE)
        if n in fields
    }
    if encode:
        arrays = (state[name]._data, made[name], made[name + RANGE])
    else:
        arrays = (made[name], state[name]._data, state[name + RANGE]._data)
    low_bit.recode(device, *arrays, signed=bool(fields[name].signed), encode=encode)
    return {n: Tensor(array, device) for n, array in made.items()}


def _sum_of_rows(
    name: str, state: State, parameter: Tensor, fields: Layout, dtype: DType
) -> Tensor:
    """Return the sum of an 8-bit history's rows, added in order on the host."""
    rows = _recoded(name, state, parameter, {name: fields[name]._replace(dtype=dtype)})[name]
    return _placed(np.asarray(sum(rows.numpy())), dtype, parameter._device)


def loaded(saved: Mapping[str, Any], parameter: Tensor, fields: Layout) -> State:
    """Return a copy of checked state, on the parameter's device and in the optimizer's bits."""
    if not saved:
        return {}
    arrays = {name: v if isinstance(v, Tensor) else np.asarray(v) for name, v in saved.items()}
    layout = {name: field for name, field in as_saved(saved, fields).items() if name in saved}
    state = {name: _placed(arrays[name], f.dtype, parameter._device) for name, f in layout.items()}
    for name in [n for n in layout if n in fields and layout[n].dtype != fields[n].dtype]:
        state |= _recoded(name, state, parameter, fields)
        for total, field in fields.items():
            if field.sum_of == name and fields[name].dtype == UINT8:
                state[total] = _sum_of_rows(name, state, parameter, fields, field.dtype)
    return {name: state[name] for name in fields if name in state}
