"""Calling a function in a new process."""

from __future__ import annotations

import multiprocessing
import signal
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, TypeVar

Result = TypeVar("Result")


def in_new_process(function: Callable[..., Result], *arguments: Any) -> Result:
    """Raises what the function raises, or a RuntimeError if the process dies."""
    context = multiprocessing.get_context("spawn")
    # With the default handler, Ctrl-C ends the child at once and with no traceback of its own.
    with ProcessPoolExecutor(1, context, signal.signal, (signal.SIGINT, signal.SIG_DFL)) as pool:
        return pool.submit(function, *arguments).result()
