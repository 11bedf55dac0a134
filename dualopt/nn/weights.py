"""Loading values into a model's tensors, all or none."""

from collections.abc import Mapping
from typing import Any

from dualopt.eager.ops.writes import check_value
from dualopt.eager.tensor import Tensor


def load(
    targets: Mapping[str, Tensor], values: Mapping[str, Any], *, strict: bool
) -> tuple[list[str], list[str]]:
    """Copy values into the targets of the same key, all or none. Return the unmatched keys.

    Unless `strict`, a value of the wrong shape or kind is left out, and its key is in both lists:
    the target was not loaded, and the value was not used.
    """
    if not isinstance(values, Mapping):
        raise TypeError(f"a state dict maps names to tensors, got {type(values).__name__}")
    missing = [key for key in targets if key not in values]
    unexpected = [key for key in values if key not in targets]
    if strict and (missing or unexpected):
        raise ValueError(
            f"the state dict does not fit the layer: missing keys {missing}, unexpected keys "
            f"{unexpected}. Pass strict=False to load the keys that match."
        )
    overwritten = {target._memory for target in targets.values()}
    writes = []
    for key, target in targets.items():
        if key not in values or (value := values[key]) is target:
            continue
        try:
            check_value(target, value)
        except (TypeError, ValueError) as error:
            if strict:
                raise type(error)(f"cannot load {key!r}: {error}") from None
            missing.append(key)
            unexpected.append(key)
            continue
        # Read now what an earlier write would change, and a variable, which has no values to read.
        if isinstance(value, Tensor) and (value._memory in overwritten or value._device is None):
            value = value.numpy()
        writes.append((target, value))
    for target, value in writes:
        target.set_value(value)
    return missing, unexpected
