"""Saving nested state to a path, and loading it again."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from dualopt.checkpoint.atomic import replacing
from dualopt.checkpoint.container import Reader, Writer
from dualopt.checkpoint.tree import Stored, decode, encode
from dualopt.eager.arguments import checked
from dualopt.eager.tensor import Tensor
from dualopt.kernels.device import Device
from dualopt.kernels.dtypes import TENSOR_DTYPES
from dualopt.kernels.places import device_at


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
def opened(path: str | os.PathLike[str]) -> Iterator[Reader]:
    """Yield a file's reader, and put the file's name into whatever is found wrong with it."""
    path = as_path(path)
    with path.open("rb") as file:
        try:
            yield Reader(file, path)
        except ValueError as error:
            raise ValueError(f"cannot load {str(path)!r}: {error}") from None


def save(obj: Any, path: str | os.PathLike[str]) -> None:
    """Write nested state to one safetensors file, at once even while a program is recorded.

    If it fails or the process dies, an earlier file at `path` is still whole. It fails if
    another thread changes a tensor meanwhile: to save in the background, pass a `copy.deepcopy`.

    Args:
        obj: Dicts with str or int keys, lists and tuples, of tensors, NumPy arrays and scalars,
            None, bool, int, float and str. Anything else is refused before the file is touched.
        path: The file. Its folders are made if they are missing.

    >>> dualopt.save({"model": nn.Linear(2, 3).state_dict(), "epoch": 7}, "run/last.safetensors")
    >>> dualopt.load("run/last.safetensors")["epoch"]
    7
    """
    target, writer = as_file_path(path), Writer(*encode(obj))
    with replacing(target) as file:
        writer.write(file)


@checked
def load(path: str | os.PathLike[str], *, return_numpy: bool = False) -> Any:
    """Return what `save` wrote, or another tool's safetensors file as a flat dict.

    No code in the file is ever run. A file that is cut short, damaged, newer or of another format
    raises a ValueError that says which.

    Args:
        return_numpy: Whether tensors come as NumPy arrays, rather than on the current device.

    >>> dualopt.save([dualopt.ones([2]), None], "pair.safetensors")
    >>> dualopt.load("pair.safetensors", return_numpy=True)
    [array([1., 1.], dtype=float32), None]
    """
    return load_onto(path, device_at(None), return_numpy=return_numpy)


def load_onto(path: str | os.PathLike[str], device: Device, *, return_numpy: bool = False) -> Any:
    """Do `load`, with the tensors on a given device."""

    def fetch(stored: Stored) -> Any:
        dtype, shape, *_ = reader.entries[stored.name]
        array = reader.read_into(stored.name, np.empty(shape, dtype))
        if stored.kind == "scalar":
            return array[()]
        if return_numpy or stored.kind == "array" or dtype not in TENSOR_DTYPES:
            return array
        return Tensor(array if device.xp is np else device.upload(array), device)

    with opened(path) as reader:
        return decode(reader, fetch)
