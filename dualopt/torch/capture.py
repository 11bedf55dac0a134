"""What a step needs, to be captured in a CUDA graph."""

from collections.abc import Mapping, Sequence
from typing import Any

from dualopt.torch.bridge import Bridge
from dualopt.torch.watching import GroupValues


def check_capture(
    bridge: Bridge | None, groups: Sequence[Mapping[str, Any]], seen: Sequence[GroupValues]
) -> object:
    """Raise unless a graph can hold the next step. Return what must live as long as the graph."""
    if not all(group.get("capturable", True) for group in groups):
        raise RuntimeError("to capture a step in a CUDA graph, pass capturable=True")
    if bridge is None or not bridge.is_ready():
        raise RuntimeError(
            "a step that makes or moves state cannot be captured in a CUDA graph. Run one step "
            "first, with the same parameters, options and scaler as the captured one."
        )
    if [place.type for place in bridge.parts] != ["cuda"]:
        raise RuntimeError("a CUDA graph can hold a step only if all parameters are on its GPU")
    if frozen := [name for values in seen for name in values.read_on_host()]:
        raise RuntimeError(
            f"a captured step would keep the present value of the tensor given as {frozen[0]}. "
            "Keep lr and betas on the GPU, and give weight_decay as a number."
        )
    return bridge, bridge.plans()
