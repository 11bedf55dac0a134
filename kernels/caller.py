"""Finding the user's line beneath dualopt's own calls, for errors and warnings."""

import sys
from types import FrameType

_OURS = {"dualopt", "contextlib", "numpy"}  # the others run our context managers and decorators


def users_frame() -> tuple[FrameType, int]:
    """Return the nearest frame outside dualopt, and its `stacklevel` as seen from the caller."""
    frame, level = sys._getframe(1), 1
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in _OURS:
        frame, level = frame.f_back, level + 1
    return frame, level
