"""Cache keys from what decides a kernel's text, which would take far longer to render."""

import hashlib
import sys
from dataclasses import fields
from functools import cache
from typing import Any

import numpy as np

from dualopt.kernels.ir.nodes import Kernel, Node, Slot, Store, ordered


@cache
def _file_digest(name: str) -> str:
    module: Any = sys.modules[name]
    return hashlib.sha256(module.__spec__.loader.get_data(module.__file__)).hexdigest()


def layer_fingerprint() -> str:
    """Return a hash of the modules of this layer that have been imported so far.

    Call it as a renderer's user is imported: later, an upgrade may have replaced the files.
    """
    names = sorted(name for name in list(sys.modules) if name.startswith("dualopt.kernels."))
    return hashlib.sha256("".join(map(_file_digest, names)).encode()).hexdigest()


def fingerprint(kernel: Kernel) -> str:
    """Return a text that holds all of a kernel, and is the same in every process."""
    numbers: dict[Node, int] = {}
    nodes: list[Any] = []

    def spelled(part: Any) -> Any:
        match part:
            case Node():
                for n in ordered([part], lambda n: n not in numbers):
                    numbers[n] = len(nodes)
                    args = [numbers[arg] for arg in n.args]
                    nodes.append((n.op, spelled(n.dtype), args, spelled(n.attr), int(n.level)))
                return numbers[part]
            case np.dtype():
                return part.type.__name__
            case str() | bytes() | int() | None:
                return part
            case tuple():
                return list(map(spelled, part))
            case Kernel() | Store() | Slot():
                return type(part).__name__, [spelled(getattr(part, f.name)) for f in fields(part)]
        raise TypeError(f"a kernel holds a {type(part).__name__}, which has no fingerprint")

    return repr((spelled(kernel), nodes))
