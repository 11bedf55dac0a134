"""Compiled kernels on disk, at `<hash of what was compiled>/<hash of the file>.cubin`.

A file appears whole, by a rename, so processes need no lock. One whose bytes do not match its name
is made again. Where the folder cannot be written, the process keeps its files to itself.
"""

import hashlib
import os
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:40]


def shared_folder() -> Path:
    """Return the folder that processes share."""
    if chosen := os.environ.get("DUALOPT_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "dualopt"


@cache
def _private_folder(process: int) -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="dualopt-", ignore_cleanup_errors=True)


def _find(entry: Path) -> Path | None:
    for path in entry.glob("*.cubin"):
        with suppress(OSError):
            if _digest(path.read_bytes()) == path.stem:
                return path
    return None


def _put(entry: Path, data: bytes) -> Path:
    entry.mkdir(parents=True, exist_ok=True)
    path = entry / f"{_digest(data)}.cubin"
    with tempfile.TemporaryDirectory(dir=entry) as staging:
        partial = Path(staging, "partial")
        partial.write_bytes(data)
        partial.replace(path)
    return path


def cached(identity: str, build: Callable[[], bytes]) -> Path:
    """Return the file for `identity`, calling `build` if there is no sound one."""
    key = _digest(identity.encode())
    with suppress(OSError, RuntimeError):  # RuntimeError: the user has no home folder
        if found := _find(shared_folder() / key):
            return found
    data = build()
    try:
        return _put(shared_folder() / key, data)
    except (OSError, RuntimeError):
        return _put(Path(_private_folder(os.getpid()).name, key), data)
