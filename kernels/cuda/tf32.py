"""The switch that lets a GPU round the float32 operands of products and convolutions to TF32."""

_enabled = False


def uses_tf32() -> bool:
    """Return whether the switch is on. A `bind` may read it: plans are made anew when it moves."""
    return _enabled


def switch_tf32(enabled: bool) -> None:
    """Move the switch, for all threads."""
    global _enabled  # noqa: PLW0603
    _enabled = enabled
