"""Making a parameter: its attributes, its name, its first values and how to draw them again."""

import itertools
import math
import numbers
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeAlias

from dualopt.eager import dispatch, generator
from dualopt.eager.arguments import checked
from dualopt.eager.dispatch import EAGER, in_mode
from dualopt.eager.leaves import clear_gradient
from dualopt.eager.ops.creation import float_dtype
from dualopt.eager.parameter import Parameter
from dualopt.eager.shapes import as_shape, is_known
from dualopt.eager.tensor import Revision, Tensor
from dualopt.kernels.dtypes import DType, DTypeLike, as_dtype
from dualopt.kernels.places import PlaceLike, device_at
from dualopt.nn.initializer import Constant, Initializer, XavierUniform
from dualopt.regularizer import Regularizer

_serials: defaultdict[str, Iterator[int]] = defaultdict(itertools.count)


def numbered(prefix: str) -> str:
    """Return `prefix_0`, then `prefix_1`, and so on."""
    return f"{prefix}_{next(_serials[prefix])}"


@checked
@dataclass
class ParamAttr:
    """How a parameter is named, initialized and trained.

    Where a `ParamAttr` is expected, a name, an initializer or a regularizer may stand for one.

    Args:
        name: The key of the parameter's state in an optimizer's state dict.
        initializer: By default, the layer's choice.
        learning_rate: A multiplier of the optimizer's rate.
        regularizer: An `L1Decay` or `L2Decay`, which wins over the optimizer's `weight_decay`.
        trainable: Whether the parameter gets gradients and updates.
        do_model_average: Paddle's mark for `ModelAverage`. No optimizer here averages parameters.
        need_clip: Whether the optimizer's `grad_clip` applies.

    >>> layer = nn.Linear(2, 3, weight_attr=dualopt.ParamAttr(learning_rate=0.5))
    >>> layer.weight.optimize_attr
    {'learning_rate': 0.5}
    """

    name: str | None = None
    initializer: Initializer | None = None
    learning_rate: float = 1.0
    regularizer: Regularizer | None = None
    trainable: bool = True
    do_model_average: bool = True
    need_clip: bool = True

    def __post_init__(self) -> None:
        for field, kind, wanted in [
            ("name", str | None, "a string or None"),
            ("initializer", Initializer | None, "an instance of an Initializer, or None"),
            ("learning_rate", numbers.Real, "a number"),
            ("regularizer", Regularizer | None, "an L1Decay, an L2Decay or None"),
            ("trainable", bool, "True or False"),
            ("do_model_average", bool, "True or False"),
            ("need_clip", bool, "True or False"),
        ]:
            if not isinstance(getattr(self, field), kind):
                raise TypeError(f"{field} must be {wanted}, got {getattr(self, field)!r}")
        if self.name == "":
            raise ValueError("name must not be empty; pass None for a generated one")
        if not 0 <= self.learning_rate < math.inf:
            raise ValueError(f"learning_rate must be at least 0, got {self.learning_rate!r}")


AttrLike: TypeAlias = ParamAttr | str | Initializer | Regularizer | bool | None


def _as_attr(attr: AttrLike) -> ParamAttr:
    if isinstance(attr, ParamAttr):
        return replace(attr)  # checks the fields that were set since it was made
    if attr is None or attr is True:
        return ParamAttr()
    if isinstance(attr, str):
        return ParamAttr(name=attr)
    if isinstance(attr, Initializer):
        return ParamAttr(initializer=attr)
    if isinstance(attr, Regularizer):
        return ParamAttr(regularizer=attr)
    hint = ". Only a bias can be left out with False." if attr is False else ""
    raise TypeError(
        f"attr must be a ParamAttr, a name, an initializer, a regularizer or None, "
        f"got {attr!r}{hint}"
    )


def _begin_anew(
    initializer: Initializer, state: Mapping[str, int], dtype: DType, parameter: Tensor
) -> None:
    """Give a parameter its first values again, and void its gradient and optimizer state."""
    assert isinstance(parameter, Parameter)
    device = parameter._device
    first = Tensor(device.zeros(parameter._shape, dtype), device)
    with generator.replaying(state):
        initializer(first)
    parameter.set_value(first)
    clear_gradient(parameter, set_to_zero=False)
    parameter._life += 1
    Revision.number += 1
    if parameter._restarted is not None:
        parameter._restarted(parameter)


def new_parameter(
    owner: str,
    shape: Any,
    dtype: DTypeLike | None,
    attr: AttrLike,
    *,
    is_bias: bool = False,
    default_initializer: Initializer | None = None,
    place: PlaceLike | None = None,
) -> Parameter:
    """Return an initialized parameter. Unless `attr` names it, it is named after `owner`."""
    attr, dims, device = _as_attr(attr), as_shape(shape), device_at(place)
    if not is_known(*dims):
        raise ValueError(f"a parameter needs fixed sizes, got shape {list(dims)}")
    if not isinstance(default_initializer, Initializer | None):
        raise TypeError(f"default_initializer must be an Initializer, got {default_initializer!r}")
    initializer = (
        attr.initializer or default_initializer or (Constant() if is_bias else XavierUniform())
    )
    chosen = float_dtype(None) if dtype is None else as_dtype(dtype)

    memory = Tensor(device.zeros(dims, chosen), device)
    parameter = Parameter(memory, attr.trainable, name=attr.name)
    if attr.name is None:
        parameter._take_name(numbered(f"{owner}.{'b' if is_bias else 'w'}"))
    parameter.optimize_attr["learning_rate"] = attr.learning_rate
    parameter.regularizer, parameter.need_clip = attr.regularizer, attr.need_clip

    state = generator.get_rng_state()
    with in_mode(EAGER):
        initializer(parameter)
    dispatch.mode.get().note_parameter(parameter, partial(_begin_anew, initializer, state, chosen))
    return parameter


@checked
def create_parameter(
    shape: Any,
    dtype: DTypeLike | None,
    name: str | None = None,
    attr: AttrLike = None,
    is_bias: bool = False,
    default_initializer: Initializer | None = None,
) -> Parameter:
    """Return a new parameter. It has its values at once, even while a program is recorded.

    Args:
        name: Short for `attr=ParamAttr(name=name)`.
        is_bias: Whether the values are zeros, rather than `XavierUniform`, if nothing else says.
        default_initializer: Used unless `attr` has an initializer.

    >>> dualopt.create_parameter([2], "float32", is_bias=True).tolist()
    [0.0, 0.0]
    """
    attr = _as_attr(attr)
    if name is not None:
        if attr.name not in (None, name):
            raise ValueError(f"name is {name!r}, but attr.name is {attr.name!r}; give only one")
        attr = replace(attr, name=name)
    owner = numbered("create_parameter")
    return new_parameter(
        owner, shape, dtype, attr, is_bias=is_bias, default_initializer=default_initializer
    )
