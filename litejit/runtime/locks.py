"""Locks that a fork cannot leave held."""

from __future__ import annotations

import os
import threading
import weakref

# Held while a plan is made. A fork waits for it, so that no child inherits LLVM in the middle of a compile.
PLANNING = threading.RLock()

_locks: weakref.WeakSet[threading.Lock] = weakref.WeakSet()


def new_lock() -> threading.Lock:
    """A lock that is free in a forked child, where the thread that held it does not exist."""
    lock = threading.Lock()
    _locks.add(lock)
    return lock


def _release_in_child() -> None:
    PLANNING.release()
    for lock in _locks:
        if lock.locked():
            lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=PLANNING.acquire, after_in_parent=PLANNING.release, after_in_child=_release_in_child)
