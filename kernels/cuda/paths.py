"""The switch to the plain path on a GPU, which uses neither cuDNN nor CUDA graphs."""

import os

from dualopt.kernels.settings import Scope, Setting

SWITCH = "DUALOPT_PLAIN_CUDA"

_forced = Setting[bool | None]("plain path", None)


def is_plain() -> bool:
    """Return whether the plain path is on."""
    if (forced := _forced.get()) is not None:
        return forced
    if (value := os.environ.get(SWITCH, "0")) not in ("0", "1"):
        raise ValueError(f"{SWITCH} must be 0 or 1, got {value!r}")
    return value == "1"


def plain_path(on: bool | None) -> Scope:
    """Return the scope in which this thread binds and joins calls as if the switch were so.

    None leaves it as it is.
    """
    return Scope() if on is None else Scope((_forced, on))
