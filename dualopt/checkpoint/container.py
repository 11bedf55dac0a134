"""The safetensors container: named arrays and text, streamed to and from a file.

The library's writer needs every array contiguous and on the host at once, which would copy all of
a GPU's tensors. So the bytes are moved here. The library checks each file that it can read.
"""

import json
import math
import os
import threading
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import ml_dtypes
import numpy as np

from dualopt.checkpoint.foreign import diagnosis
from dualopt.kernels.device import Device, HostArray
from dualopt.kernels.dtypes import BFLOAT16, BOOL, DType
from dualopt.kernels.launch import Array

METADATA, KEY, CHECKSUMS = "__metadata__", "dualopt", "dualopt.crc32"
MAX_HEADER = 100_000_000  # the library's limit
_PIECE = 4 << 20

DTYPES: dict[str, DType] = {
    "BOOL": BOOL,
    **{f"{kind.upper()}{8 * n}": np.dtype(f"{kind}{n}") for kind in "iu" for n in (1, 2, 4, 8)},
    **{f"F{8 * n}": np.dtype(f"f{n}") for n in (2, 4, 8)},
    "BF16": BFLOAT16,
    "C64": np.dtype(np.complex64),
    "F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
    "F8_E5M2": np.dtype(ml_dtypes.float8_e5m2),
}
CODES = {dtype.name: code for code, dtype in DTYPES.items()}


class Source(NamedTuple):
    """An array to be written, and where it lies."""

    array: Array
    device: Device


class Entry(NamedTuple):
    """An array in a file. Its `dtype` is None if the file's `code` for it is unknown."""

    dtype: DType | None
    shape: tuple[int, ...]
    start: int
    nbytes: int
    code: str


def _bytes_of(array: HostArray) -> memoryview:
    return array.reshape(-1).view(np.uint8).data


def _pieces(array: Array) -> Iterator[Array]:
    """Yield small views that cover an array in C order."""
    if array.nbytes <= _PIECE:
        yield array
    elif rows := _PIECE // (array.nbytes // len(array)):
        yield from (array[at : at + rows] for at in range(0, len(array), rows))
    else:
        for row in array:
            yield from _pieces(row)


def _stream(source: Source, file: BinaryIO | None = None) -> int:
    """Return an array's checksum, and write its bytes to a file if one is given."""
    checksum, dtype = 0, DTYPES[CODES[source.array.dtype.name]]
    for piece in _pieces(source.array):
        on_host = isinstance(piece, np.ndarray)
        host = piece if on_host else source.device.download(piece)
        # The file and its checksum must see the same bytes, whoever writes the array meanwhile.
        data = _bytes_of(host.astype(dtype, "C", copy=on_host and file is not None))
        checksum = zlib.crc32(data, checksum)
        if file is not None:
            file.write(data)
    return checksum


def _text_checksum(metadata: Mapping[str, str]) -> int:
    return zlib.crc32(metadata.get(KEY, "").encode())


class Writer:
    """Lays a file out, and refuses what the container cannot hold, before anything is written."""

    def __init__(self, sources: Mapping[str, Source], metadata: Mapping[str, str]) -> None:
        # The widest come first, so that each array is aligned for readers that map the file.
        self._sources = dict(sorted(sources.items(), key=lambda s: -s[1].array.dtype.itemsize))
        self._metadata = metadata
        self._checksums = {METADATA: _text_checksum(metadata), **dict.fromkeys(sources, 0)}
        self._entries: dict[str, Any] = {}
        end = 0
        for name, (array, _) in self._sources.items():
            self._entries[name] = {
                "dtype": CODES[array.dtype.name],
                "shape": array.shape,
                "data_offsets": (end, end := end + array.nbytes),
            }
        self._start = len(self._header())
        if self._start - 8 > MAX_HEADER:
            raise ValueError(
                f"cannot save: names and plain values take {self._start:,} bytes, and the limit "
                f"is {MAX_HEADER:,}. Put long lists into arrays."
            )

    def _header(self) -> bytes:
        # Checksums have a fixed width, so the header's length is known before they are.
        checksums = json.dumps({name: f"{value:08x}" for name, value in self._checksums.items()})
        header = {METADATA: {**self._metadata, CHECKSUMS: checksums}, **self._entries}
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        return len(text).to_bytes(8, "little") + text

    def write(self, file: BinaryIO) -> None:
        """Write the arrays, and then the header in front of them. Raise if one has changed."""
        shared, origin = threading.active_count() > 1, file.tell()
        file.seek(origin + self._start)
        for name, source in self._sources.items():
            self._checksums[name] = _stream(source, file)
        # Arrays that all read the same a second time held these values at one moment.
        for name, source in self._sources.items() if shared else ():
            if _stream(source) != self._checksums[name]:
                raise RuntimeError(
                    f"cannot save: another thread changed {name!r} meanwhile, so the file would "
                    "mix values from different steps. An earlier file is left as it was. To save "
                    "in the background, take copy.deepcopy(state) between steps, and save that."
                )
        end = file.tell()
        file.seek(origin)
        file.write(self._header())
        file.seek(end)


def is_safetensors(head: bytes) -> bool:
    """Return whether a file begins as the format does."""
    return head[4:9] == b"\0\0\0\0{"


def _header(file: BinaryIO, size: int, path: Path | None) -> dict[str, Any]:
    """Read the header of the `size` bytes at a file's position, and stop where the arrays begin."""
    origin, head = file.tell(), file.read(512)
    if size <= 8:
        raise ValueError(f"it is cut short: it has only {size} bytes")
    # This comes before any other format: a header's length can look like a pickle's first bytes.
    if not is_safetensors(head):
        raise ValueError(diagnosis(head, path or Path("FILE")))
    length = int.from_bytes(head[:8], "little")
    if length > MAX_HEADER:
        raise ValueError(f"it is damaged: its header claims {length:,} bytes, over {MAX_HEADER:,}")
    if 8 + length > size:
        raise ValueError(f"it is cut short: it has {size:,} bytes, and ends inside its header")
    file.seek(origin + 8)
    try:
        header: dict[str, Any] = json.loads(file.read(length))
    except (ValueError, RecursionError) as error:
        raise ValueError(f"it is damaged: its header cannot be read ({error})") from None
    return header


def _entry(name: str, listed: Any, start: int) -> Entry:
    match listed:
        case {"dtype": str(code), "shape": list(shape), "data_offsets": [int(first), int(end)]} if (
            all(type(size) is int and size >= 0 for size in (*shape, first, end - first))
        ):
            dtype = DTYPES.get(code)
            if dtype is None or math.prod(shape) * dtype.itemsize == end - first:
                return Entry(dtype, tuple(shape), start + first, end - first, code)
    raise ValueError(f"it is damaged: the dtype, shape and offsets of {name!r} do not fit")


def _end_of(entries: Mapping[str, Entry], start: int) -> int:
    """Return where the arrays end, if they lie end to end."""
    for name, entry in sorted(entries.items(), key=lambda item: (item[1].start, item[1].nbytes)):
        if entry.start != start:
            raise ValueError(f"it is damaged: {name!r} overlaps another tensor, or follows a gap")
        start += entry.nbytes
    return start


def _check_with_library(path: Path) -> None:
    import safetensors  # noqa: PLC0415 - `import dualopt` stays quick

    try:
        with safetensors.safe_open(path, "numpy"):
            return
    except safetensors.SafetensorError as error:
        raise ValueError(f"it is damaged: {error}") from None


class Reader:
    """The checked header of an open file, and a way to read its arrays.

    Args:
        path: None for a buffer, which is read from its position, and may go on after `end`.
    """

    def __init__(self, file: BinaryIO, path: Path | None) -> None:
        origin = file.tell()
        size = file.seek(0, os.SEEK_END) - file.seek(origin)
        header = _header(file, size, path)
        self._file, start = file, file.tell()
        self.metadata: dict[str, str] = header.pop(METADATA, None) or {}
        if not isinstance(self.metadata, dict) or {*map(type, self.metadata.values())} - {str}:
            raise ValueError("it is damaged: its metadata must map names to strings")
        self.entries = {name: _entry(name, listed, start) for name, listed in header.items()}
        self.end = _end_of(self.entries, start)
        if (needed := self.end - origin) > size:
            raise ValueError(f"it is cut short: it has {size:,} bytes of {needed:,}")
        if path is not None and needed < size:
            raise ValueError(f"it is damaged: {size - needed:,} bytes follow its last tensor")
        # The library refuses a whole file for one dtype that it does not know.
        if path is not None and all(entry.dtype is not None for entry in self.entries.values()):
            _check_with_library(path)
        try:
            listed = json.loads(self.metadata.get(CHECKSUMS, "{}"))
            self._checksums = {name: int(text, 16) for name, text in listed.items()}
        except (ValueError, AttributeError, TypeError, RecursionError):
            self._checksums = {METADATA: -1}  # reported once the version is known to be ours

    def _verify(self, name: str, checksum: int) -> None:
        if self._checksums.get(name, checksum) != checksum:
            raise ValueError(f"it is damaged: {name!r} does not match its checksum")

    def verify_metadata(self) -> None:
        """Raise unless the text is what was written."""
        self._verify(METADATA, _text_checksum(self.metadata))

    def read(self, name: str) -> HostArray:
        """Return an array, or the bytes of one whose dtype is unknown."""
        entry = self.entries[name]
        if entry.dtype is not None:
            array = np.empty(entry.shape, entry.dtype)
        elif name in self._checksums:  # `save` wrote it, and writes no such dtype
            raise ValueError(f"it is damaged: {name!r} has the unknown dtype {entry.code!r}")
        else:
            array = np.empty(entry.nbytes, np.uint8)
        data = _bytes_of(array)
        self._file.seek(entry.start)
        if self._file.readinto(data) != len(data):  # type: ignore[attr-defined]
            raise ValueError(f"it is cut short: it ends inside {name!r}")
        if name in self._checksums:
            self._verify(name, zlib.crc32(data))
        return array
