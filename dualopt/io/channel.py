"""The connection between a loader and one worker, and the messages that cross it.

Large arrays go through a file in memory that has no name, so nothing is left if a process dies.
"""

import os
import pickle
import socket
from contextlib import suppress
from io import FileIO
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle, send_handle
from typing import Any, NamedTuple

import numpy as np

_WORTH_SHARING = 1 << 16  # bytes


class Message(NamedTuple):
    """A copy of a value: its pickle, and the sizes of the arrays that lie in `shared` instead."""

    pickled: bytes
    sizes: list[int]
    shared: FileIO | None


def packed(value: Any, *, shares: bool = False) -> Message:
    """Return a message that holds a value as it is now."""
    large: list[memoryview] = []

    def stays_inside(buffer: pickle.PickleBuffer) -> bool:
        if shares and hasattr(os, "memfd_create") and buffer.raw().nbytes >= _WORTH_SHARING:
            large.append(buffer.raw())
            return False
        return True

    pickled = pickle.dumps(value, protocol=5, buffer_callback=stays_inside)
    if not large:
        return Message(pickled, [], None)
    shared = FileIO(os.memfd_create("dualopt batch"), "r+")
    with open(shared.fileno(), "wb", closefd=False) as file:
        file.writelines(large)
    return Message(pickled, [part.nbytes for part in large], shared)


def send(connection: Connection, message: Message) -> None:
    """Send a message, and let go of its memory."""
    connection.send((message.pickled, message.sizes))
    if message.shared is not None:
        with message.shared as shared:
            send_handle(connection, shared.fileno(), 0)


def receive(connection: Connection) -> tuple[bytes, list[Any]]:
    """Return the next message's pickle and buffers. Raise EOFError or OSError at the end."""
    pickled, sizes = connection.recv()
    buffers = [np.empty(size, np.uint8) for size in sizes]
    if buffers:
        with open(recv_handle(connection), "rb") as shared:
            shared.seek(0)
            for buffer in buffers:
                shared.readinto(buffer.data)
    return pickled, buffers


def hang_up(connection: Connection) -> None:
    """End a connection for both sides, even if other processes have inherited it."""
    with (
        suppress(OSError),
        socket.fromfd(connection.fileno(), socket.AF_UNIX, socket.SOCK_STREAM) as own,
    ):
        own.shutdown(socket.SHUT_RDWR)
    connection.close()
