"""Saving nested state to a path, and loading it again."""

import io
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from dualopt.checkpoint.atomic import replacing
from dualopt.checkpoint.container import Reader, Writer
from dualopt.checkpoint.raw import RawTensor
from dualopt.checkpoint.shards import Index, is_index, weights_in
from dualopt.checkpoint.tree import Stored, decode, encode
from dualopt.eager.arguments import checked
from dualopt.eager.tensor import Tensor
from dualopt.kernels.caller import users_frame
from dualopt.kernels.device import Device
from dualopt.kernels.dtypes import TENSOR_DTYPES
from dualopt.kernels.places import device_at

Target: TypeAlias = str | os.PathLike[str] | io.BytesIO


def as_path(path: Any) -> Path:
    """Return a path that the user gave."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be a str or a Path, got {type(path).__name__}")
    return Path(path)


def as_file_path(path: Any, what: str = "path") -> Path:
    """Return a path to write to. `Path` would turn "run/", a folder, into the file "run"."""
    plain = as_path(path)
    if os.path.basename(path) in ("", ".", ".."):
        raise ValueError(f"{what} must end in a file's name, got {os.fspath(path)!r}")
    return plain


@contextmanager
def _naming(source: Path | io.BytesIO) -> Iterator[None]:
    """Put a file's name into whatever is found wrong with it."""
    try:
        yield
    except ValueError as error:
        what = repr(str(source)) if isinstance(source, Path) else "from the buffer"
        raise ValueError(f"cannot load {what}: {error}") from None


@contextmanager
def _opened(source: Path | io.BytesIO) -> Iterator[Reader]:
    path = source if isinstance(source, Path) else None
    opening = source.open("rb") if isinstance(source, Path) else nullcontext(source)
    with opening as file, _naming(source):
        yield (reader := Reader(file, path))
        file.seek(reader.end)


def contents(path: Target, fetch: Callable[[Reader, Stored], Any]) -> Any:
    """Return what a file, an index or a folder holds, with `fetch`'s result for each array."""
    source = path if isinstance(path, io.BytesIO) else as_path(path)
    if isinstance(source, Path) and source.is_dir():
        with _naming(source):
            source = weights_in(source)
    if isinstance(source, io.BytesIO) or not is_index(source):
        with _opened(source) as reader:
            return decode(reader, partial(fetch, reader))
    with _naming(source):
        index = Index(source)
    held = {}
    for shard, file in index.files.items():  # all headers first, since the tensors take long
        with _opened(file) as reader:
            held[shard] = list(reader.entries)
    with _naming(source):
        homes = index.homes(held)
    found = dict.fromkeys(homes)
    for shard, file in index.files.items():
        with _opened(file) as reader:
            own = (name for name in held[shard] if homes[name] == shard)
            found |= {name: fetch(reader, Stored("tensor", name)) for name in own}
    return found


def save(obj: Any, path: Target) -> None:
    """Write nested state to one safetensors file, at once even while a program is recorded.

    If it fails or the process dies, an earlier file at `path` is still whole. It fails if
    another thread changes a tensor meanwhile: to save in the background, pass a `copy.deepcopy`.

    Args:
        obj: Dicts with str or int keys, lists and tuples, of tensors, NumPy arrays and scalars,
            None, bool, int, float and str. Anything else is refused before the file is touched.
        path: The file, whose folders are made if they are missing, or a `BytesIO`.

    >>> dualopt.save({"model": nn.Linear(2, 3).state_dict(), "epoch": 7}, "run/last.safetensors")
    >>> dualopt.load("run/last.safetensors")["epoch"]
    7
    """
    if isinstance(path, io.BytesIO):
        Writer(*encode(obj)).write(path)
        return
    target, writer = as_file_path(path), Writer(*encode(obj))
    with replacing(target) as file:
        writer.write(file)


@checked
def load(path: Target, *, return_numpy: bool = False) -> Any:
    """Return what `save` wrote, or another tool's safetensors file as a flat dict.

    No code in the file is ever run. A file that is cut short, damaged, newer or of another format
    raises a ValueError that says which. A tensor of an unknown dtype gives a warning, and comes
    as a `RawTensor`, which has its bytes.

    Args:
        path: A file, a `BytesIO`, a Hugging Face model's folder, or the index of its shards.
        return_numpy: Whether tensors come as NumPy arrays, rather than on the current device.

    >>> dualopt.save([dualopt.ones([2]), None], "pair.safetensors")
    >>> dualopt.load("pair.safetensors", return_numpy=True)
    [array([1., 1.], dtype=float32), None]
    """
    return load_onto(path, device_at(None), return_numpy=return_numpy)


def load_onto(path: Target, device: Device, *, return_numpy: bool = False) -> Any:
    """Do `load`, with the tensors on a given device."""
    unknown: list[RawTensor] = []

    def fetch(reader: Reader, stored: Stored) -> Any:
        entry, array = reader.entries[stored.name], reader.read(stored.name)
        if entry.dtype is None:
            unknown.append(RawTensor(stored.name, entry.code, entry.shape, array))
            return unknown[-1]
        if stored.kind == "scalar":
            return array[()]
        if return_numpy or stored.kind == "array" or entry.dtype not in TENSOR_DTYPES:
            return array
        return Tensor(array if device.xp is np else device.upload(array), device)

    found = contents(path, fetch)
    if unknown:
        others = f", as have {len(unknown) - 1} more" if len(unknown) > 1 else ""
        warnings.warn(
            f"the tensor {unknown[0].name!r} has an unknown dtype, {unknown[0].code!r}{others}. "
            "In its place is a RawTensor, whose `data` has its bytes.",
            stacklevel=users_frame()[1],
        )
    return found
