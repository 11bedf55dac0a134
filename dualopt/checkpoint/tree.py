"""Nested state as versioned JSON, whose leaves name the container's arrays."""

import json
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, NoReturn

import numpy as np

from dualopt.checkpoint.container import CODES, KEY, METADATA, Reader, Source
from dualopt.eager.tensor import Tensor
from dualopt.graph.program import Program
from dualopt.kernels.cpu.device import CPU

VERSION, MAX_DEPTH, MAX_INT = 1, 64, 2**64

_Keys = tuple[str | int, ...]


class Stored(NamedTuple):
    """A leaf that lies in the container. Its kind is "tensor", "array" or "scalar"."""

    kind: str
    name: str


def _refuse(error: type[Exception], keys: _Keys, why: str) -> NoReturn:
    raise error(f"cannot save obj{''.join(f'[{key!r}]' for key in keys)}: {why}")


class _Encoder:
    def __init__(self) -> None:
        self.sources: dict[str, Source] = {}

    def _store(self, kind: str, source: Source, keys: _Keys) -> dict[str, str]:
        if source.array.dtype.name not in CODES:
            _refuse(TypeError, keys, f"its dtype is {source.array.dtype}, not one of {list(CODES)}")
        # A name must be valid UTF-8, which a Python string need not be.
        stem = "/".join(map(str, keys)).encode(errors="backslashreplace").decode() or "value"
        name, count = stem, 1
        while name in self.sources or name == METADATA:
            count += 1
            name = f"{stem}~{count}"
        self.sources[name] = source
        return {kind: name}

    def _key(self, key: Any, keys: _Keys) -> Any:
        if isinstance(key, bool) or not isinstance(key, str | int):
            _refuse(TypeError, keys, f"keys must be str or int, got {key!r}")
        return self.node(key, keys)

    def node(self, value: Any, keys: _Keys) -> Any:
        if len(keys) > MAX_DEPTH:
            _refuse(ValueError, keys[:4], f"it holds itself, or is nested over {MAX_DEPTH} deep")
        match value:
            case None | bool() | str():
                return value
            case Tensor():
                if value._device is None:
                    _refuse(TypeError, keys, f"{value!r} has no values. Fetch it from a run.")
                return self._store("tensor", Source(value._data, value._device), keys)
            case np.generic():  # before float, of which float64 is a subclass
                return self._store("scalar", Source(np.asarray(value), CPU), keys)
            case np.ndarray() if not isinstance(value, np.ma.MaskedArray):
                return self._store("array", Source(np.asarray(value), CPU), keys)
            case int():
                if abs(value) > MAX_INT:
                    _refuse(ValueError, keys, "an int must be in [-2**64, 2**64]")
                return value
            case float():
                return value if math.isfinite(value) else {"float": str(float(value))}
            case list() | tuple():
                items = [self.node(item, (*keys, at)) for at, item in enumerate(value)]
                return items if isinstance(value, list) else {"tuple": items}
            case Mapping():
                pairs = [[self._key(k, keys), self.node(v, (*keys, k))] for k, v in value.items()]
                return {"dict": pairs}
        advice = (
            "Save its state_dict()."
            if hasattr(value, "state_dict")
            else "Use dicts, lists, tuples, tensors, arrays, numbers, strings and None."
        )
        if any(kind.__module__ == "torch" for kind in type(value).__mro__):
            advice = "This one is PyTorch's: save it with torch.save."
        if isinstance(value, Program):
            advice = "Save a program with static.save_inference_model."
        _refuse(TypeError, keys, f"a checkpoint cannot hold a {type(value).__name__}. {advice}")


def encode(obj: Any) -> tuple[dict[str, Source], dict[str, str]]:
    """Return the arrays in `obj` by name, uncopied, and the metadata that holds the rest."""
    encoder = _Encoder()
    document = {"version": VERSION, "tree": encoder.node(obj, ())}
    return encoder.sources, {KEY: json.dumps(document, separators=(",", ":"))}


_TOO_DEEP = f"it is nested over {MAX_DEPTH} deep"


def _bounded(digits: str) -> int:
    if len(digits) > 21 or abs(int(digits)) > MAX_INT:
        raise ValueError("an int must be in [-2**64, 2**64]")
    return int(digits)


def _document(reader: Reader) -> Any:
    try:
        document = json.loads(reader.metadata[KEY], parse_int=_bounded)
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    except ValueError as error:
        raise ValueError(f"it is damaged: its metadata is not JSON ({error})") from None
    match document:
        case {"version": int(version)} if version > VERSION:
            raise ValueError(
                f"it has format version {version}, and this dualopt reads up to {VERSION}. "
                "Upgrade dualopt."
            )
        case {"version": 1, "tree": tree}:
            reader.verify_metadata()
            return tree
    raise ValueError("it is damaged: its metadata lacks a known version or a tree")


def decode(reader: Reader, fetch: Callable[[Stored], Any]) -> Any:
    """Return what a file holds, with `fetch`'s result in place of each of its arrays."""
    if KEY not in reader.metadata:
        reader.verify_metadata()  # a checkpoint that has lost its tree is no plain file
        return {name: fetch(Stored("tensor", name)) for name in reader.entries}
    unread = set(reader.entries)

    def build(node: Any, depth: int) -> Any:
        if depth > MAX_DEPTH:
            raise ValueError(_TOO_DEEP)
        if isinstance(node, list):
            return [build(item, depth + 1) for item in node]
        if not isinstance(node, dict):
            return node
        match list(node.items()):
            case [("float", "inf" | "-inf" | "nan" as text)]:
                return float(text)
            case [("tuple", list(items))]:
                return tuple(build(items, depth))
            case [("dict", list(pairs))] if all(map(_is_pair, pairs)):
                return {key: build(value, depth + 1) for key, value in pairs}
            case [("tensor" | "array" | "scalar" as kind, str(name))]:
                if name not in unread:
                    raise ValueError(f"it is damaged: {name!r} is missing, or is named twice")
                unread.remove(name)
                return fetch(Stored(kind, name))
        raise ValueError(f"it is damaged: its tree has an unknown node with the keys {list(node)}")

    built = build(_document(reader), 0)
    if unread:
        raise ValueError(f"it is damaged: its tree has no place for {sorted(unread)}")
    return built


def _is_pair(pair: Any) -> bool:
    return isinstance(pair, list) and len(pair) == 2 and type(pair[0]) in (str, int)
