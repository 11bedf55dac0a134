"""The state store: each parameter's step count, master and accumulators, for both modes."""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np

from dualopt.eager.tensor import Tensor
from dualopt.kernels.device import Device
from dualopt.kernels.dtypes import DType
from dualopt.kernels.launch import Array
from dualopt.kernels.settings import Setting
from dualopt.optimizer.state import masters
from dualopt.optimizer.state.layout import MASTERS, Initial, Layout, Quantity

State: TypeAlias = dict[str, Tensor]
"""A parameter's arrays of state, by name."""
FirstValue: TypeAlias = Callable[[str | Initial], float]

allocator = Setting[Callable[[Device, tuple[int, ...], DType], Array]](
    "state's allocator", lambda device, shape, dtype: device.zeros(shape, dtype)
)
"""What makes the zeros that become state. Another library may own that memory."""


def _life(parameter: Tensor) -> int:
    return getattr(parameter, "_life", 0)


def scalar(value: float, dtype: DType, device: Device) -> Tensor:
    """Return a 0-d tensor, at once in either mode."""
    return Tensor(device.upload(np.array(value, dtype)), device)


def copied(source: Any, dtype: DType, device: Device) -> Tensor:
    """Return a copy of a tensor or of a host array, in memory that suits a kernel."""
    if isinstance(source, Tensor):
        source = source._data if source._device is device else source.numpy()
    array = allocator.get()(device, source.shape, dtype)
    with device.active():
        device.write(array, source.astype(dtype, copy=False))
    return Tensor(array, device)


def zeros(quantity: Quantity, like: Tensor) -> State:
    """Return a quantity's arrays by suffix, for a parameter of this shape and device."""
    device, specs, make = like._device, quantity.arrays.items(), allocator.get()
    return {end: Tensor(make(device, s.shape(like._shape), s.dtype), device) for end, s in specs}


def _first(quantity: Quantity, parameter: Tensor, first_value: FirstValue) -> State:
    device, initial = parameter._device, quantity.initial
    if initial is Initial.PARAMETER:
        return {"": copied(parameter, quantity.arrays[""].dtype, device)}
    made = zeros(quantity, parameter)
    if value := first_value(initial) if isinstance(initial, str | Initial) else initial:
        with device.active():
            for suffix, item in quantity.codec.constant(value).items():
                made[suffix]._data[...] = device.upload(np.array(item, made[suffix].dtype))
    return made


class StateStore:
    """The one owner of an optimizer's state. A parameter has none until its first gradient."""

    def __init__(self) -> None:
        self._states: dict[Tensor, tuple[int, State]] = {}
        self.changes = 0
        """Counts how often a parameter got other arrays."""

    def of(self, parameter: Tensor) -> State:
        """Return a parameter's state, which a startup program empties by beginning it anew."""
        life, state = self._states.get(parameter, (0, {}))
        return state if life == _life(parameter) else {}

    def put(self, parameter: Tensor, state: State) -> None:
        """Replace a parameter's state."""
        self.changes += 1
        self._states[parameter] = _life(parameter), state

    def complete(
        self, parameter: Tensor, shard: Tensor, layout: Layout, first_value: FirstValue
    ) -> State:
        """Make what state a parameter's shard lacks, and bring the rest to its device and dtype."""
        old, state = self.of(parameter), State()
        for name, quantity in layout.quantities.items():
            if name not in old:
                made = _first(quantity, shard, first_value)
                if name in MASTERS and (form := masters.held_by(shard, old)) is not None:
                    kept = copied(old[form], MASTERS[form], shard._device)
                    values = masters.values_of(shard, form, kept._data)
                    masters.follow(shard, name, made[""]._data, values)
                state |= {name + suffix: tensor for suffix, tensor in made.items()}
                continue
            for suffix, spec in quantity.arrays.items():
                kept = old[name + suffix]
                fits = kept._device is shard._device and kept.dtype == spec.dtype
                state[name + suffix] = kept if fits else copied(kept, spec.dtype, shard._device)
        self.put(parameter, state)
        return state

    def __reduce__(self) -> tuple[Any, ...]:
        return _holding, ({parameter: self.of(parameter) for parameter in self._states},)


def _holding(states: Mapping[Tensor, State]) -> StateStore:
    store = StateStore()
    for parameter, state in states.items():
        store.put(parameter, state)
    return store
