"""Locks that a fork cannot leave held."""

from __future__ import annotations

import os
import threading
import weakref

from litejit.codegen.dsl.machine import LLVM_LOCK


class Locked:
    """Has a `lock` that is free in a forked child, where the thread that held it does not exist."""

    def renew_lock(self) -> None:
        self.lock = threading.Lock()
        _owners.add(self)


def planning_lock() -> threading.RLock:
    """A lock that a fork waits for, so that no child inherits a plan or an import that is half made."""
    lock = threading.RLock()
    with _registry:
        _planning.add(lock)
    return lock


_owners: weakref.WeakSet[Locked] = weakref.WeakSet()
_planning: weakref.WeakSet[threading.RLock] = weakref.WeakSet()
_registry = threading.RLock()
_held: list[threading.RLock] = []


def _hold_all() -> None:
    _registry.acquire()
    _held[:] = _registry, *_planning, LLVM_LOCK  # in the order in which any other thread takes them
    for lock in _held[1:]:
        lock.acquire()


def _release_all() -> None:
    while _held:
        _held.pop().release()


def _free_in_child() -> None:
    _release_all()
    for owner in list(_owners):
        owner.renew_lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_hold_all, after_in_parent=_release_all, after_in_child=_free_in_child)
