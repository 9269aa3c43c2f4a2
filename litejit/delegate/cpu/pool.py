"""The process's worker threads. They run the driver's `serve`, and any call may borrow those that are free."""

from __future__ import annotations

import threading

import numpy as np

from litejit.delegate.aligned import LINE
from litejit.delegate.cpu import driver, system

_table = np.zeros(driver.Pool.WORKERS + driver.MAX_THREADS, np.int64)
_table[[driver.Pool.WAIT, driver.Pool.POST, driver.Pool.YIELD]] = system.WAIT, system.POST, system.YIELD
_workers = np.zeros((driver.MAX_THREADS, 2 * LINE // 8), np.int64)  # far enough apart to share no cache line
_lock = threading.Lock()
system.keep_forever((_table, _workers))

ADDRESS = _table.ctypes.data
_serve = 0  # the function that the newest worker runs


def available_threads() -> int:
    """More threads than this would only take turns."""
    return min(system.usable_cores(), driver.MAX_THREADS)


def grow(workers: int, serve: int, code: object) -> None:
    """See that there are this many workers, running the function at `serve`, which lives as long as `code`."""
    global _serve
    with _lock:
        while (count := int(_table[driver.Pool.COUNT])) < workers:
            system.keep_forever(code)
            worker = _workers[count]
            worker[: len(driver.Worker)] = driver.IDLE, system.new_signal(), ADDRESS
            if not system.start_thread(serve, worker.ctypes.data):
                return
            _table[driver.Pool.WORKERS + count] = worker.ctypes.data
            _table[driver.Pool.COUNT] = count + 1
            _serve = serve


def _restart() -> None:
    """Threads do not survive a fork, so the child starts its own."""
    global _lock
    _lock = threading.Lock()
    workers, _table[driver.Pool.COUNT] = int(_table[driver.Pool.COUNT]), 0
    grow(workers, _serve, None)


system.after_fork(_restart)
