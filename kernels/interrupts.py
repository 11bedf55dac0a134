"""Holding Ctrl-C back while something that takes several calls is half done."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Deliver a SIGINT that arrives during the body only after it."""
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield  # no Python code would see the signal here
        return
    arrived: list[Any] = []
    try:
        signal.signal(signal.SIGINT, lambda *given: arrived.append(given))
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if arrived:
            handler(*arrived[0])
