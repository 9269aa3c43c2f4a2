"""Measuring in a new process. Memory is read from /proc, so this needs Linux."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from litejit.cli import isolated

LITEJIT = "litejit"
LITERT = "ai_edge_litert.interpreter"


class Start(NamedTuple):
    seconds: float  # from the constructor to the first result
    peak: float  # resident bytes
    resident: float  # and those at the end
    wall: float  # seconds for the whole process


@contextmanager
def scratch_model(content: bytes) -> Iterator[Path]:
    """The model as a file in a folder of its own, which `first_result` also keeps litejit's cache in."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.tflite")
        path.write_bytes(content)
        yield path


def first_result(module: str, path: Path, threads: int = 1, batches: int = 1) -> Start:
    return run_script("first_result", path, module, path, threads, batches)


def run_script(script: str, path: Path, *arguments: object) -> Start:
    """Run a module of this package on a `scratch_model`."""
    command = [sys.executable, "-m", f"harness.{script}", *map(str, arguments)]
    environment = os.environ | {"LITEJIT_CACHE_DIR": str(path.with_name("cache"))}
    start = time.perf_counter()
    done = subprocess.run(command, env=environment, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{arguments[0]} failed with status {done.returncode}:\n{done.stderr}")
    return Start(**json.loads(done.stdout), wall=time.perf_counter() - start)


def call_fresh(function: Callable, *arguments: object):
    """What the function returns in a process of its own, with an empty cache."""
    with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, LITEJIT_CACHE_DIR=cache):
        return isolated.in_new_process(function, *arguments)


def median(starts: Sequence[Start]) -> Start:
    return Start(*map(statistics.median, zip(*starts, strict=True)))
