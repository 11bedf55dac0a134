"""Checking one parameter's saved state, and converting it to the optimizer's layout."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from dualopt.eager.tensor import Tensor
from dualopt.kernels.codecs.blocks import Blockwise
from dualopt.kernels.codecs.conversion import Encoded, recode
from dualopt.kernels.codecs.four_bit import RelativeFourBit
from dualopt.kernels.dtypes import FLOATS
from dualopt.optimizer.state.layout import NOISE, STEP, Layout, Quantity
from dualopt.optimizer.state.store import State, copied_as, zeros

Others: TypeAlias = tuple[Tensor | None, Tensor | None]
"""The values of the quantity that one is relative to, before and after a conversion."""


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


def recoded(
    arrays: State, old: Quantity, new: Quantity, parameter: Tensor, others: Others = (None, None)
) -> State:
    """Return a quantity's arrays, by suffix, in another codec."""
    made = zeros(new, parameter)
    source, target = (
        Encoded(kept.codec.named(name), {end: t._data for end, t in tensors.items()}, values)
        for name, kept, tensors, other in zip(
            ("old", "new"), (old, new), (arrays, made), others, strict=True
        )
        for values in [None if other is None else other._data]
    )
    recode(parameter._device, source, target, parameter._data.shape, math.prod(new.pages))
    return made


def _decoded(arrays: State, quantity: Quantity, parameter: Tensor) -> Tensor:
    """Return the values that a quantity's arrays, given by suffix, stand for."""
    if quantity.codec.is_exact:
        return arrays[""]
    return recoded(arrays, quantity, quantity.wide, parameter)[""]


def loaded(saved: Mapping[str, Any], parameter: Tensor, layout: Layout) -> State:
    """Return a copy of checked state, on the parameter's device and in the layout's codecs."""
    olds = layout.as_saved(saved).quantities if saved else {}
    news = {name: layout.quantities.get(name, old) for name, old in olds.items()}
    given = {
        name: {
            end: copied_as(_as_array(saved[name + end]), old, end, parameter) for end in old.arrays
        }
        for name, old in olds.items()
    }
    arrays = dict(given)

    def is_changed(name: str) -> bool:
        return olds[name].codec is not news[name].codec

    for name in sorted(olds, key=lambda name: news[name].relative_to is not None):
        old, new, base = olds[name], news[name], news[name].relative_to
        others: Others = None, None
        if base is not None and any(isinstance(q.codec, RelativeFourBit) for q in (old, new)):
            if not (is_changed(name) or is_changed(base)):
                continue
            wide = _decoded(given[base], olds[base], parameter)
            others = wide, _decoded(arrays[base], news[base], parameter)
        elif old.codec is new.codec:
            continue
        arrays[name] = recoded(given[name], old, new, parameter, others)
    for name, total in news.items():
        history = total.sum_of or ""
        if history in news and is_changed(history) and not news[history].codec.is_exact:
            pages = _decoded(arrays[history], news[history], parameter).numpy()  # added in order
            arrays[name] = {"": copied_as(np.asarray(sum(pages)), total, "", parameter)}
    return {name + end: tensor for name, own in arrays.items() for end, tensor in own.items()}


def _as_kept(name: str, quantity: Quantity, state: Mapping[str, Any]) -> Quantity:
    """Return a quantity in the codec, and with the blocks, that some state has it in."""
    kept = quantity.as_saved(name, state)
    if not isinstance(codec := kept.codec, Blockwise):
        return kept
    if (ndim := getattr(state.get(name + max(codec.arrays)), "ndim", None)) is None:
        return kept
    return replace(kept, codec=replace(codec, by_rows=ndim == len(kept.pages) + 3))


def with_saved_blocks(layout: Layout, saved: Any, parameter: Tensor) -> Layout:
    """Return a layout with a matrix's blocks as they were saved, which `lazy_mode` cuts by rows."""
    if parameter.ndim != 2 or not isinstance(saved, Mapping):
        return layout
    own = layout.as_saved(saved).quantities
    kept = {name: _as_kept(name, q, saved) for name, q in own.items() if q.others}
    is_same = all(q.codec == own[name].codec for name, q in kept.items())
    return layout if is_same else Layout({**layout.quantities, **kept})


def widened(saved: Mapping[str, Any], parameter: Tensor, layout: Layout) -> State:
    """Return a copy of checked state without blocks, from which any codec can be filled."""
    wide = {name: q.wide if q.others else q for name, q in layout.quantities.items()}
    return loaded(saved, parameter, Layout(wide))


def recut(state: State, parameter: Tensor, layout: Layout) -> State:
    """Return live state with the layout's blocks, or itself if it has those.

    They change when an optional number comes into use, and the rule then sums along an axis.
    """
    own = {name: q for name, q in layout.quantities.items() if name in state}
    kept = {name: _as_kept(name, q, state) for name, q in own.items() if q.others}
    if all(q.codec == own[name].codec for name, q in kept.items()):
        return state
    own = {name: q for name, q in own.items() if name in kept or q.sum_of}
    return state | loaded(widened(state, parameter, Layout(own | kept)), parameter, Layout(own))
