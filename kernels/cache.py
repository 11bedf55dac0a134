"""Compiled kernels on disk, each in a file named by the hash of what was compiled.

A file appears whole, by a rename, so processes need no lock. It starts with a checksum of its name
and contents, and one that fails it is compiled again. Where the folder cannot be written, nothing
is kept. Files are spread over 256 subfolders, and each drops its least recently used ones, so
adding a file never lists the whole cache.
"""

import hashlib
import os
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

_SUBFOLDER_BYTES = 2 << 20
_DISK_BLOCK = 4096
_CHECKSUM_BYTES = 32
_OUR_FILE = r"[0-9a-f]{40}\.(kernel|[0-9a-f]{16}\.partial)"


def folder() -> Path:
    """Return the folder that processes share."""
    if chosen := os.environ.get("DUALOPT_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "dualopt"


def _path(identity: str) -> Path:
    key = hashlib.sha256(identity.encode()).hexdigest()[:40]
    return folder() / key[:2] / f"{key}.kernel"


def _checksum(path: Path, data: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + data).digest()


def _read(path: Path) -> bytes | None:
    with path.open("rb") as file:
        if os.name == "posix" and os.fstat(file.fileno()).st_uid not in (0, os.geteuid()):
            return None  # it is machine code, which another user must not choose for us
        checksum, data = file.read(_CHECKSUM_BYTES), file.read()
    if checksum != _checksum(path, data):
        return None
    with suppress(OSError):  # the folder may be read-only
        os.utime(path)
    return data


def _write(path: Path, data: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(f".{os.urandom(8).hex()}.partial")
    try:
        partial.touch(0o644)
        partial.write_bytes(_checksum(path, data) + data)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _evict(beside: Path) -> None:
    """Delete the least recently used of a new file's neighbours, until their subfolder fits."""
    found = []
    for entry in os.scandir(beside.parent):
        if re.fullmatch(_OUR_FILE, entry.name):
            with suppress(FileNotFoundError):  # another process was first
                status = entry.stat()
                found.append(
                    (entry.name == beside.name, status.st_mtime, status.st_size, entry.path)
                )
    total = 0
    for is_new, _, size, path in sorted(found, reverse=True):
        total += max(size, _DISK_BLOCK)
        if total > _SUBFOLDER_BYTES and not is_new:
            Path(path).unlink(missing_ok=True)


def cached(identity: str, build: Callable[[], bytes]) -> bytes:
    """Return the bytes kept for `identity`, calling `build` if there are no sound ones."""
    with suppress(OSError, RuntimeError):  # RuntimeError: the user has no home folder
        if (data := _read(_path(identity))) is not None:
            return data
    data = build()
    with suppress(OSError, RuntimeError):
        _write(path := _path(identity), data)
        _evict(path)
    return data
