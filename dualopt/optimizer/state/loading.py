"""Checking one parameter's saved state, and converting it to the optimizer's layout."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from dualopt.eager.tensor import Tensor
from dualopt.kernels.codecs.conversion import Encoded, recode
from dualopt.kernels.codecs.low_bit import RANGE, EightBit
from dualopt.kernels.dtypes import FLOATS
from dualopt.optimizer.state.layout import NOISE, STEP, Layout, Quantity
from dualopt.optimizer.state.store import State, copied, zeros


def _as_array(value: Any) -> Any:
    return value if isinstance(value, Tensor) else np.asarray(value)


def check_saved(key: str, saved: Any, parameter: Tensor, layout: Layout) -> None:
    """Raise unless what was saved for a parameter fits it. A master may be missing."""
    if not isinstance(saved, Mapping):
        raise ValueError(f"the state of {key!r} must be a dict, got {type(saved).__name__}")
    if not saved:
        return
    specs = layout.as_saved(saved).arrays
    if set(saved) - {NOISE} != set(specs) - {NOISE}:
        raise ValueError(
            f"the state of {key!r} holds {sorted(saved, key=str)}, "
            f"but this optimizer's options need {sorted(layout.arrays)}"
        )
    for name, spec in specs.items():
        try:
            array = _as_array(saved[name])
        except ValueError:
            raise ValueError(f"{name} of {key!r} must be a tensor, got a ragged list") from None
        if tuple(array.shape) != (wanted := spec.shape(parameter._shape)):
            raise ValueError(
                f"{name} of {key!r} has shape {tuple(array.shape)}, but needs {wanted}"
            )
        if array.dtype != spec.dtype and not {array.dtype, spec.dtype} <= FLOATS:
            raise ValueError(f"{name} of {key!r} has dtype {array.dtype}, but needs {spec.dtype}")
    if not 0 <= int(saved[STEP]) < 2**62:
        raise ValueError(f"the step count of {key!r} must be in [0, 2**62), got {int(saved[STEP])}")


def recoded(arrays: State, old: Quantity, new: Quantity, parameter: Tensor) -> State:
    """Return a quantity's arrays, by suffix, in another codec."""
    made = zeros(new, parameter)
    source, target = (
        Encoded(kept.codec.named(name), {suffix: t._data for suffix, t in tensors.items()})
        for name, kept, tensors in (("old", old, arrays), ("new", new, made))
    )
    recode(parameter._device, source, target, parameter._data.shape, math.prod(new.pages))
    return made


def decoded(arrays: State, quantity: Quantity, parameter: Tensor) -> Tensor:
    """Return the values that a low-bit quantity's arrays, given by suffix, stand for."""
    exact = quantity.kept_by(next(codec for codec in quantity.others if codec.is_exact))
    return recoded(arrays, quantity, exact, parameter)[""]


def loaded(saved: Mapping[str, Any], parameter: Tensor, layout: Layout) -> State:
    """Return a copy of checked state, on the parameter's device and in the layout's codecs."""
    device, quantities = parameter._device, layout.quantities
    arrays: dict[str, State] = {}
    rounded = set()
    for name, old in layout.as_saved(saved).quantities.items() if saved else ():
        specs = old.arrays.items()
        arrays[name] = {
            end: copied(_as_array(saved[name + end]), s.dtype, device) for end, s in specs
        }
        if old.codec is not (new := quantities[name]).codec:
            arrays[name] = recoded(arrays[name], old, new, parameter)
            rounded |= set() if new.codec.is_exact else {name}
    for name, total in quantities.items():
        if total.sum_of is not None and total.sum_of in rounded:  # added in order, on the host
            pages = decoded(arrays[total.sum_of], quantities[total.sum_of], parameter).numpy()
            arrays[name] = {"": copied(np.asarray(sum(pages)), total.arrays[""].dtype, device)}
    return {name + end: tensor for name, own in arrays.items() for end, tensor in own.items()}


def recut(state: State, parameter: Tensor, layout: Layout) -> State:
    """Return live state with the layout's 8-bit blocks, or itself if it has those.

    They change when an optional number comes into use, and the rule then sums along an axis.
    """
    wide = {}
    for name, quantity in layout.quantities.items():
        codecs = quantity.codec, *quantity.others
        low_bit = next((codec for codec in codecs if isinstance(codec, EightBit)), None)
        if low_bit is None or name not in state:
            continue
        kept = exact = next(codec for codec in codecs if codec.is_exact)
        if (ranges := state.get(name + RANGE)) is not None:
            kept = replace(low_bit, by_rows=ranges.ndim == len(quantity.pages) + 3)
        if kept != quantity.codec:
            wide[name] = replace(quantity, codec=exact, others=(kept,))
    if not wide:
        return state
    wide |= {name: own for name, own in layout.quantities.items() if own.sum_of in wide}
    values = loaded(state, parameter, Layout(wide))
    wanted = Layout({name: layout.quantities[name] for name in wide})
    return state | loaded(values, parameter, wanted)
