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
from dualopt.optimizer.state.layout import LEAST_OFFLOADED, MASTERS, Initial, Layout, Quantity

State: TypeAlias = dict[str, Tensor]
"""A parameter's arrays of state, by name."""
FirstValue: TypeAlias = Callable[[str | Initial], float]


def _zeros(device: Device, shape: tuple[int, ...], dtype: DType, offloaded: bool) -> Array:
    return (device.offloaded_zeros if offloaded else device.zeros)(shape, dtype)


allocator = Setting[Callable[[Device, tuple[int, ...], DType, bool], Array]](
    "state's allocator", _zeros
)
"""What makes the zeros that become state. Another library may own that memory."""


def _life(parameter: Tensor) -> int:
    return getattr(parameter, "_life", 0)


def scalar(value: float, dtype: DType, device: Device) -> Tensor:
    """Return a 0-d tensor, at once in either mode."""
    return Tensor(device.upload(np.array(value, dtype)), device)


def copied(source: Any, dtype: DType, device: Device, offloaded: bool = False) -> Tensor:
    """Return a copy of a tensor or of a host array, in memory that suits a kernel."""
    if isinstance(source, Tensor):
        source = source._data if source._device is device else source.numpy()
    array = allocator.get()(device, source.shape, dtype, offloaded)
    with device.active():
        device.write(array, source.astype(dtype, copy=False))
    return Tensor(array, device)


def zeros(quantity: Quantity, like: Tensor) -> State:
    """Return a quantity's arrays by suffix, for a parameter of this shape and device."""
    device, shape, make = like._device, like._shape, allocator.get()
    return {
        end: Tensor(make(device, spec.shape(shape), spec.dtype, offloaded), device)
        for end, spec in quantity.arrays.items()
        for offloaded in [quantity.is_offloaded(end, shape)]
    }


def copied_as(source: Any, quantity: Quantity, suffix: str, like: Tensor) -> Tensor:
    """Return a copy of one of a quantity's arrays, where it belongs for this parameter."""
    offloaded = quantity.is_offloaded(suffix, like._shape)
    return copied(source, quantity.arrays[suffix].dtype, like._device, offloaded)


def is_offloaded(tensor: Tensor) -> bool:
    """Return whether a tensor of state belongs to a GPU, and lies in host memory."""
    return tensor._data.nbytes >= LEAST_OFFLOADED and tensor._device.is_offloaded(tensor._data)


def _first(quantity: Quantity, parameter: Tensor, first_value: FirstValue) -> State:
    device, initial = parameter._device, quantity.initial
    if initial is Initial.PARAMETER:
        return {"": copied_as(parameter, quantity, "", parameter)}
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
        """Make what state a parameter's shard lacks, and bring the rest to its place and dtype."""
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
                fits = fits and is_offloaded(kept) == quantity.is_offloaded(suffix, shard._shape)
                state[name + suffix] = kept if fits else copied_as(kept, quantity, suffix, shard)
        self.put(parameter, state)
        return state

    def __reduce__(self) -> tuple[Any, ...]:
        states = {
            p: {name: _Offloaded(t) if is_offloaded(t) else t for name, t in self.of(p).items()}
            for p in self._states
        }
        return _holding, (states,)


class _Offloaded:
    """Stands for a tensor that is being copied or pickled, whose copy must stay off the device."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return copied(self._tensor, self._tensor.dtype, self._tensor._device, True)

    def __reduce__(self) -> tuple[Any, ...]:
        return copied, (self._tensor.numpy(), self._tensor.dtype, self._tensor._device, True)


def _holding(states: Mapping[Tensor, State]) -> StateStore:
    store = StateStore()
    for parameter, state in states.items():
        store.put(parameter, state)
    return store
