"""The parameter: a tensor that optimizers update, with its own attributes for them."""

from __future__ import annotations

import math
import numbers
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any

from dualopt.eager.arguments import checked
from dualopt.eager.capturing import depend_on
from dualopt.eager.ops.creation import constant
from dualopt.eager.tensor import Revision, Tensor, tick
from dualopt.kernels.dtypes import FLOATS

_living: weakref.WeakValueDictionary[str, Parameter] = weakref.WeakValueDictionary()
_repeats: Counter[str] = Counter()


def living_parameters() -> list[Parameter]:
    """Return every parameter in the process."""
    return [p for reference in _living.valuerefs() if (p := reference()) is not None]


class _OptimizeAttr(MutableMapping[str, float]):
    """Paddle's `optimize_attr`: a mapping whose one key is the multiplier of the rate."""

    def __init__(self) -> None:
        self._values = {"learning_rate": 1.0}

    @property
    def _multiplier(self) -> float:
        return self._values["learning_rate"]

    def __getitem__(self, key: str) -> float:
        depend_on(self, "_multiplier")
        return self._values[key]

    def __setitem__(self, key: str, value: float) -> None:
        if key not in self._values:
            raise KeyError(f"optimize_attr holds only 'learning_rate', got {key!r}")
        if not isinstance(value, numbers.Real) or not 0 <= value < math.inf:
            raise ValueError(f"a parameter's learning_rate must be at least 0, got {value!r}")
        depend_on(self, "_multiplier")
        self._values[key] = float(value)
        Revision.number += 1

    def __delitem__(self, key: str) -> None:
        raise TypeError("optimize_attr always holds 'learning_rate'; set it to 1.0 instead")

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return repr(self._values)


class Parameter(Tensor):
    """A tensor that optimizers update. It owns real memory in both modes.

    Args:
        data: A tensor, whose memory the parameter shares, or anything that `to_tensor` copies.
        trainable: Whether it gets gradients and updates.
        name: The key of its state in an optimizer's state dict. `p.name` is this, with a suffix
            if another parameter has it already.
    """

    __slots__ = (
        "_born",
        "_given_name",
        "_life",
        "_name",
        "_need_clip",
        "_rate",
        "_regularizer",
        "_restarted",
    )

    @checked
    def __init__(self, data: Any, trainable: bool = True, *, name: str | None = None) -> None:
        source = data if isinstance(data, Tensor) else constant(data)
        if trainable and source.dtype not in FLOATS:
            raise TypeError(f"a trainable parameter must hold floats, got {source.dtype.name}")
        if name is not None and not (isinstance(name, str) and name):
            raise TypeError(f"a parameter's name must be a non-empty string, got {name!r}")
        super().__init__(source._data, source._device, source._memory)
        self._memory.holds_parameter = True
        self.stop_gradient = not trainable
        self._born = tick()
        self._life = 0  # how often a startup program has begun it anew, which voids its state
        self._restarted: Callable[[Tensor], None] | None = None  # is called after each such time
        self._given_name = name
        self._name = ""
        self._take_name(name or "param")
        self._rate = _OptimizeAttr()
        self._regularizer: Any = None
        self._need_clip = True

    def _take_name(self, wanted: str) -> None:
        _living.pop(self._name, None)
        self._name = wanted
        while self._name in _living:
            _repeats[wanted] += 1
            self._name = f"{wanted}_{_repeats[wanted]}"
        _living[self._name] = self

    @property
    def name(self) -> str:
        """A name that no other parameter in the process has, for display and callbacks."""
        return self._name

    @property
    def trainable(self) -> bool:
        """The opposite of `stop_gradient`."""
        depend_on(self, "stop_gradient")
        return not self.stop_gradient

    @trainable.setter
    def trainable(self, value: bool) -> None:
        depend_on(self, "stop_gradient")
        self.stop_gradient = not value

    @property
    def optimize_attr(self) -> MutableMapping[str, float]:
        """`{"learning_rate": m}`, where `m` multiplies the optimizer's rate for this parameter."""
        return self._rate

    @optimize_attr.setter
    def optimize_attr(self, values: MutableMapping[str, float]) -> None:
        self._rate.update(values)

    @property
    def regularizer(self) -> Any:
        """An `L1Decay` or `L2Decay` that wins over the optimizer's `weight_decay`, or None."""
        depend_on(self, "_regularizer")
        return self._regularizer

    @regularizer.setter
    def regularizer(self, value: Any) -> None:
        depend_on(self, "_regularizer")
        self._regularizer = value
        Revision.number += 1

    @property
    def need_clip(self) -> bool:
        """Whether the optimizer's `grad_clip` applies to this parameter."""
        depend_on(self, "_need_clip")
        return self._need_clip

    @need_clip.setter
    def need_clip(self, value: bool) -> None:
        depend_on(self, "_need_clip")
        self._need_clip = bool(value)
        Revision.number += 1

    def __deepcopy__(self, memo: dict[int, Any]) -> Parameter:
        values = Tensor(self._device.copy(self._exported()), self._device)
        twin = Parameter(values, self.trainable, name=self._given_name)
        twin._take_name(self._name)
        twin.optimize_attr = self._rate
        twin._regularizer, twin._need_clip = self._regularizer, self._need_clip
        return twin
