"""Locks that a forked child never waits for.

Only the forking thread lives on in a child, so a lock that another thread held would stay held.
"""

import functools
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

_Lock = TypeVar("_Lock", bound="threading.Lock | threading.RLock")
_Value = TypeVar("_Value")

_locks: weakref.WeakSet[Any] = weakref.WeakSet()


def fork_safe(lock: _Lock) -> _Lock:
    """Return a `Lock` or `RLock` itself, which from now on is free in a forked child.

    The child finds what the lock guards as its holder left it, so that must be usable at any point.
    An `RLock` that the forking thread holds stays with it.
    """
    _locks.add(lock)
    return lock


def _free_in_child() -> None:
    for lock in _locks:
        if lock.acquire(blocking=False):
            lock.release()
        else:
            lock._at_fork_reinit()  # as `logging` and `threading` do for theirs


def held_over_forks(lock: "threading.RLock") -> "threading.RLock":
    """Return a lock that `fork` waits for, to guard what a child could not use half changed.

    It is for the life of the process, and its holder must wait for no other lock of ours.
    """
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(
            before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
        )
    return lock


class cached_property(functools.cached_property[_Value]):  # noqa: N801 - it replaces that one
    """`functools.cached_property`, which in Python 3.11 computes under a lock."""

    def __init__(self, func: Callable[[Any], _Value]) -> None:
        super().__init__(func)
        self.lock = fork_safe(threading.RLock())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_free_in_child)
