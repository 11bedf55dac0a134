"""A checkpoint's contents as text, from its header alone."""

import os
import reprlib
from collections.abc import Iterator
from typing import Any

from dualopt.checkpoint.container import KEY
from dualopt.checkpoint.files import opened
from dualopt.checkpoint.tree import VERSION, Stored, decode


def _has_structure(node: Any) -> bool:
    """Return whether a node takes a line for each item. A list of plain values takes one in all."""
    if isinstance(node, dict):
        return bool(node)
    return type(node) in (list, tuple) and any(isinstance(n, dict | list | tuple) for n in node)


def _leaves(node: Any, keys: tuple[Any, ...]) -> Iterator[tuple[str, Any]]:
    if _has_structure(node):
        for key, item in node.items() if isinstance(node, dict) else enumerate(node):
            yield from _leaves(item, (*keys, key))
    else:
        name = "/".join(map(str, keys)) or "value"
        yield name if name.isprintable() else ascii(name), node


def listing(path: str | os.PathLike[str]) -> str:
    """Return a summary of a file, and a line for each array and plain value in it."""
    with opened(path) as reader:
        leaves = list(_leaves(decode(reader, lambda stored: stored), ()))
    kind = f"dualopt checkpoint, version {VERSION}" if KEY in reader.metadata else "safetensors"
    total = sum(entry.nbytes for entry in reader.entries.values())
    lines = [f"{kind}: {len(reader.entries):,} tensors, {total:,} bytes"]
    width = min(max(len(name) for name, _ in leaves), 60)
    for name, leaf in leaves:
        if isinstance(leaf, Stored):
            entry = reader.entries[leaf.name]
            lines.append(f"{name:{width}}  {entry.dtype.name} {list(entry.shape)}")
        else:
            lines.append(f"{name:{width}}  = {reprlib.repr(leaf)}")
    return "\n".join(lines)
