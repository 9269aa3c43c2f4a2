"""All that the JIT asks of the operating system, for Linux, macOS and Windows."""

from __future__ import annotations

import contextlib
import ctypes
import os
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath

# By the controller that /proc/self/cgroup names: none for version 2, and "cpu" for version 1.
_QUOTA_FILES = {"": ("cpu.max",), "cpu": ("cpu.cfs_quota_us", "cpu.cfs_period_us")}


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


def usable_cores(process: Path = Path("/proc/self")) -> int:
    """The cores that this process may run on, or the whole cores of its tightest CPU quota if those are fewer."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    with contextlib.suppress(OSError, ValueError):  # a system with no cgroups
        for folder, files in _cgroups(process):
            with contextlib.suppress(OSError, ValueError):  # no such controller, or no quota
                quota, period = map(int, " ".join((folder / name).read_text() for name in files).split())
                cores = min(cores, max(1, quota // period)) if quota > 0 else cores
    return cores


def _cgroups(process: Path) -> Iterator[tuple[Path, tuple[str, ...]]]:
    """The folders of the process's cgroup and of its ancestors, each with the files that would hold a CPU quota."""
    groups, mounts = (os.fsdecode((process / name).read_bytes()).splitlines() for name in ("cgroup", "mountinfo"))
    rows = (line.split(":", 2) for line in groups)
    own = {controller: PurePosixPath(path) for _, controllers, path in rows for controller in controllers.split(",")}
    for line in mounts:
        place, _, system = line.partition(" - ")
        kind, *_, options = system.split()
        controller = "" if kind == "cgroup2" else "cpu" if kind == "cgroup" and "cpu" in options.split(",") else None
        if controller is None or controller not in own:
            continue
        # A container's mount shows only the part of the tree below `root`. Spaces are written as octal escapes.
        root, mount = (re.sub(r"\\([0-7]{3})", lambda x: chr(int(x[1], 8)), field) for field in place.split()[3:5])
        if own[controller].is_relative_to(root) and ".." not in (inner := own[controller].relative_to(root)).parts:
            yield from ((Path(mount, path), _QUOTA_FILES[controller]) for path in (inner, *inner.parents))
