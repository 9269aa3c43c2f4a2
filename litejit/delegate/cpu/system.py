"""All that the JIT asks of the operating system, for Linux, macOS and Windows."""

from __future__ import annotations

import contextlib
import ctypes
import math
import os
import sys
from collections.abc import Callable
from pathlib import Path


def _address(function: object) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0  # type: ignore[arg-type]


# CPython's own locks and threads work on every system, and need neither the GIL nor a thread state.
_new_lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))
_acquire = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(("PyThread_acquire_lock", ctypes.pythonapi))
_start = ctypes.PYFUNCTYPE(ctypes.c_long, ctypes.c_void_p, ctypes.c_void_p)(
    ("PyThread_start_new_thread", ctypes.pythonapi)
)

WAIT = _address(_acquire)  # wait(signal, 1)
POST = _address(ctypes.pythonapi.PyThread_release_lock)  # post(signal)
if sys.platform == "win32":
    YIELD = _address(ctypes.windll.kernel32.SwitchToThread)
else:
    YIELD = _address(ctypes.CDLL(None).sched_yield)


def new_signal() -> int:
    """Something to wait on until it is posted."""
    lock = _new_lock()
    _acquire(lock, 1)
    return lock


def start_thread(function: int, argument: int) -> bool:
    """Run native code on a new thread that Python does not wait for; false if the system has none to give."""
    return _start(function, argument) != -1


def keep_forever(thing: object) -> None:
    """Keep it even through the interpreter's exit, when workers may still be running on it."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))


def after_fork(action: Callable[[], None]) -> None:
    if sys.platform != "win32":
        os.register_at_fork(after_in_child=action)


def usable_cores(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """The cores that this process may run on, or the whole cores of its container's CPU quota if those are fewer."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with contextlib.suppress(OSError, ValueError):  # no such controller, or no quota
            quota, period = map(int, " ".join((cgroup / name).read_text() for name in files).split())
            if quota > 0:
                return max(1, min(cores, math.floor(quota / period)))
    return cores
