"""A parallel map whose memory does not grow with its input."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Value = TypeVar("Value")


def parallel_map(
    function: Callable[[Item], Value], items: Iterable[Item], workers: int, ahead: int
) -> Iterator[tuple[Item, Future[Value]]]:
    """Each item in order, with its work under way or done. At most `ahead` more have been started."""
    pool, pending = ThreadPoolExecutor(workers), deque[tuple[Item, Future[Value]]]()
    try:
        for item in items:
            pending.append((item, pool.submit(function, item)))
            if len(pending) > ahead:
                yield pending.popleft()
        while pending:
            yield pending.popleft()
    finally:
        pool.shutdown(cancel_futures=True)
