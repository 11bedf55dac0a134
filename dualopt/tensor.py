"""The tensor ops under their other name in Paddle: `dualopt.tensor.triu` is `dualopt.triu`."""

import sys
from typing import Any

_OPS = {
    name: member
    for name, member in vars(sys.modules["dualopt"]).items()
    if not name.startswith("_")
    and getattr(member, "__module__", "").startswith("dualopt.eager.ops")
}


def __getattr__(name: str) -> Any:
    if name not in _OPS:
        raise AttributeError(f"module 'dualopt.tensor' has no attribute {name!r}")
    return _OPS[name]


def __dir__() -> list[str]:
    return sorted(_OPS)
