"""A checkpoint's contents as text, from its header alone."""

import os
import reprlib
from collections.abc import Iterator
from typing import Any

from dualopt.checkpoint.container import KEY, Entry, Reader
from dualopt.checkpoint.files import contents
from dualopt.checkpoint.tree import VERSION, Stored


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
        yield _printable("/".join(map(str, keys)) or "value"), node


def _printable(text: str) -> str:
    return text if text.isprintable() else ascii(text)


def listing(path: str | os.PathLike[str]) -> str:
    """Return a summary of a checkpoint, and a line for each array and plain value in it."""
    is_plain = False

    def entry_of(reader: Reader, stored: Stored) -> Entry:
        nonlocal is_plain
        is_plain = KEY not in reader.metadata
        return reader.entries[stored.name]

    leaves = list(_leaves(contents(path, entry_of), ()))
    entries = [leaf for _, leaf in leaves if isinstance(leaf, Entry)]
    kind = "safetensors" if is_plain else f"dualopt checkpoint, version {VERSION}"
    lines = [f"{kind}: {len(entries):,} tensors, {sum(e.nbytes for e in entries):,} bytes"]
    width = min(max(len(name) for name, _ in leaves), 60)
    for name, leaf in leaves:
        if isinstance(leaf, Entry):
            dtype = f"unknown {_printable(leaf.code)}" if leaf.dtype is None else leaf.dtype.name
            lines.append(f"{name:{width}}  {dtype} {list(leaf.shape)}")
        else:
            lines.append(f"{name:{width}}  = {reprlib.repr(leaf)}")
    return "\n".join(lines)
