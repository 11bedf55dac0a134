"""The safetensors container: named arrays and text, streamed to and from a file.

The library's writer needs every array contiguous and on the host at once, which would copy all of
a GPU's tensors. So the bytes are moved here, and the library checks each file that is read.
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
    """An array in a file."""

    dtype: DType
    shape: tuple[int, ...]
    start: int
    nbytes: int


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
        shared = threading.active_count() > 1
        file.seek(self._start)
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
        file.seek(0)
        file.write(self._header())


def _checked_header(file: BinaryIO, path: Path) -> dict[str, Any]:
    import safetensors  # noqa: PLC0415 - `import dualopt` stays quick

    size, head = os.fstat(file.fileno()).st_size, file.read(512)
    if size <= 8:
        raise ValueError(f"it is cut short: it has only {size} bytes")
    # This comes before any other format: a header's length can look like a pickle's first bytes.
    if head[4:9] != b"\0\0\0\0{":
        raise ValueError(diagnosis(head, path))
    length = int.from_bytes(head[:8], "little")
    if length > MAX_HEADER:
        raise ValueError(f"it is damaged: its header claims {length:,} bytes, over {MAX_HEADER:,}")
    if 8 + length > size:
        raise ValueError(f"it is cut short: it has {size:,} bytes, and ends inside its header")
    file.seek(8)
    try:
        header: dict[str, Any] = json.loads(file.read(length))
        ends = [entry["data_offsets"][1] for name, entry in header.items() if name != METADATA]
        needed = 8 + length + max(ends, default=0)
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise ValueError(f"it is damaged: its header cannot be read ({error})") from None
    if needed > size:
        raise ValueError(f"it is cut short: it has {size:,} bytes of {needed:,}")
    try:
        with safetensors.safe_open(path, "numpy"):
            return header
    except safetensors.SafetensorError as error:
        raise ValueError(f"it is damaged: {error}") from None


class Reader:
    """The checked header of an open file, and a way to read its arrays."""

    def __init__(self, file: BinaryIO, path: Path) -> None:
        header = _checked_header(file, path)
        self._file, start = file, file.tell()
        self.metadata: dict[str, str] = header.pop(METADATA, None) or {}
        self.entries: dict[str, Entry] = {}
        for name, entry in header.items():
            if entry["dtype"] not in DTYPES:
                raise ValueError(f"{name!r} has dtype {entry['dtype']}, not one of {list(DTYPES)}")
            dtype, shape = DTYPES[entry["dtype"]], tuple(entry["shape"])
            offset = start + entry["data_offsets"][0]
            self.entries[name] = Entry(dtype, shape, offset, math.prod(shape) * dtype.itemsize)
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

    def read_into(self, name: str, array: HostArray) -> HostArray:
        """Fill a contiguous array of an entry's shape and dtype, and return it."""
        data = _bytes_of(array)
        self._file.seek(self.entries[name].start)
        if self._file.readinto(data) != len(data):  # type: ignore[attr-defined]
            raise ValueError(f"it is cut short: it ends inside {name!r}")
        if name in self._checksums:
            self._verify(name, zlib.crc32(data))
        return array
