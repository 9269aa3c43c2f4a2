"""Locks that a fork cannot leave held."""

from __future__ import annotations

import os
import threading
import weakref

# Held while a plan is made. A fork waits for it, so that no child inherits LLVM in the middle of a compile.
PLANNING = threading.RLock()


class Locked:
    """Has a `_lock` that is free in a forked child, where the thread that held it does not exist."""

    def _new_lock(self) -> None:
        self._lock = threading.Lock()
        _owners.add(self)


_owners: weakref.WeakSet[Locked] = weakref.WeakSet()


def _free_in_child() -> None:
    PLANNING.release()
    for owner in list(_owners):
        owner._new_lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=PLANNING.acquire, after_in_parent=PLANNING.release, after_in_child=_free_in_child)
