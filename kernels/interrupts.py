"""Holding Ctrl-C back while something that takes several calls is half done."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


def to_the_end(work: Callable[[], object]) -> None:
    """Do work that may be repeated, and do it again before passing on an interrupt of it.

    Unlike `uninterrupted` this makes no system call, so it suits what happens in every step.
    """
    try:
        work()
    except Exception:
        raise
    except BaseException:
        work()
        raise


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
