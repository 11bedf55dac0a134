"""The run-time numbers of a step. Kernels load them, so changing one compiles nothing."""

from collections.abc import Iterable, Sequence

import numpy as np

from dualopt.eager.tensor import Tensor
from dualopt.kernels.device import Device
from dualopt.kernels.ir.nodes import Slot
from dualopt.kernels.launch import Array, Words
from dualopt.optimizer.definition import Builtin
from dualopt.optimizer.groups import Groups, ParamGroup
from dualopt.optimizer.step import slots
from dualopt.regularizer import Regularizer

_RATE, _STILL_SCALED, _GROUPS = range(3)


def group_numbers(group: ParamGroup) -> list[float | Tensor]:
    """Return a group's run-time numbers, in the order of its own definition's `numbers`."""
    clip, decay = group["grad_clip"], group["weight_decay"]
    low, high = (0.0, 0.0) if clip is None else clip.limits
    shared = {
        "lr": group["learning_rate"],
        Builtin.CLIP_LOW: low,
        Builtin.CLIP_HIGH: high,
        Builtin.DECAY: decay.coeff if isinstance(decay, Regularizer) else 0.0,
        Builtin.OWN_DECAY: 1.0,
        Builtin.EMA_DECAY: group.shared("ema_decay"),
    }
    names = group.definition.numbers
    return [shared[name] if name in shared else group[str(name)] for name in names]


class Numbers:
    """The rate, whether gradients are still scaled, and each group's numbers, in one array."""

    def __init__(self, device: Device, groups: Groups) -> None:
        self._device, self._groups = device, groups
        self._width = max(len(group.definition.numbers) for group in groups.groups)
        self._count = len(groups.groups)
        self._mirror = device.mirror(np.zeros(_GROUPS + self._count * self._width))
        self._rate: float | Tensor | None = None
        self._still_scaled: bool | None = None
        self._changes: int | None = None
        self._equal: list[tuple[str, list[ParamGroup]]] = []
        self._on_host: dict[int, Tensor] = {}
        self._on_device: dict[int, tuple[Tensor, Array]] = {}
        self.copies: Sequence[tuple[Array, Array]] = ()
        """Each number that is a tensor of this device, after the place to copy it to."""

    def columns(self, groups: Words) -> dict[Slot, int | Words]:
        """Return the numbers' addresses, for parameters of these groups."""
        start = self._device.address(self._mirror.array)
        return {
            slots.RATE: start + 8 * _RATE,
            slots.STILL_SCALED: start + 8 * _STILL_SCALED,
            slots.GROUP: start + 8 * (_GROUPS + self._width * groups),
        }

    def is_current(self) -> bool:
        """Return whether each group has room, and the tensors on the device keep their arrays."""
        return len(self._groups.groups) == self._count and all(
            tensor._data is array for tensor, array in self._on_device.values()
        )

    def hold_equal(self, names: Sequence[str | Builtin], groups: Iterable[int]) -> None:
        """Make it an error if groups differ in numbers that decide state which they share."""
        own = [self._groups.groups[at] for at in groups]
        self._equal += [(name, own) for name in names if isinstance(name, str) and name != "lr"]

    def _check_equal(self) -> None:
        for name, groups in self._equal:
            values = [group[name] for group in groups]
            if len({id(x) if isinstance(x, Tensor) else x for x in values}) > 1:
                raise ValueError(
                    f"{name} must be equal in all groups, because it affects state that all "
                    f"parameters share, got {values}"
                )

    def _set(self, at: int, value: float | Tensor) -> None:
        if at in self._on_device and self._on_device[at][0] is value:
            return
        self._on_host.pop(at, None)
        moved = self._on_device.pop(at, None) is not None
        if isinstance(value, Tensor):
            if value._device is self._device:
                self._on_device[at], moved = (value, value._data), True
            else:
                self._on_host[at] = value
            # The device's copy is about to differ, so whatever number comes next must be sent.
            value = np.nan
        self._mirror.host[at] = value
        if moved:
            places = self._mirror.array
            self.copies = [
                (places[k : k + 1], array.reshape(1)) for k, (_, array) in self._on_device.items()
            ]

    def prepare(self, rate: float | Tensor, still_scaled: bool) -> None:
        """Bring the device's copy up to date."""
        if self._changes != (changes := self._groups.changes):
            self._check_equal()
            for number, group in enumerate(self._groups.groups):
                first = _GROUPS + number * self._width
                for at, value in enumerate(group_numbers(group), first):
                    self._set(at, value)
            self._changes = changes
        if rate is not self._rate or still_scaled is not self._still_scaled:
            self._rate = None  # so that an interrupt cannot pair the old rate with a new array
            self._set(_RATE, rate)
            self._mirror.host[_STILL_SCALED] = still_scaled
            self._still_scaled, self._rate = still_scaled, rate
        if self._on_host:
            for at, tensor in self._on_host.items():
                self._mirror.host[at] = tensor.item()
        if not self._device.is_host:
            self._mirror.push()
