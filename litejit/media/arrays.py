"""NumPy's files as a model's inputs: whole, or a row at a time."""

from __future__ import annotations

import math
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from numpy.lib import format as npy

from litejit.format.files import ARRAY_DAMAGE, File, reason

SUFFIXES = (".npy", ".npz")


class Stack(NamedTuple):
    """An array, as rows that can be gone through once."""

    length: int
    rows: Iterable[np.ndarray]


def read(path: File) -> np.ndarray | dict[str, np.ndarray]:
    try:
        with open(path, "rb") as file:
            loaded = np.load(file)
            return loaded if isinstance(loaded, np.ndarray) else dict(loaded)
    except OSError as error:
        raise ValueError(f"cannot read {path}: {reason(error)}") from error
    except ARRAY_DAMAGE as error:
        raise ValueError(f"cannot read {path}: it is not a whole .npy or .npz file of numbers") from error


@contextmanager
def open_stacks(path: File) -> Iterator[dict[str, Stack]]:
    """The arrays of an .npz by name, or that of an .npy as "". They are read, as a mapping would grow to the file."""
    with ExitStack() as opened:
        with _reading(path):
            if Path(path).suffix.lower() == ".npz":
                archive = opened.enter_context(zipfile.ZipFile(path))
                files = {name: opened.enter_context(archive.open(name)) for name in archive.namelist()}
            else:
                files = {"": opened.enter_context(open(path, "rb"))}
            stacks = {name.removesuffix(".npy"): _stack(path, file) for name, file in files.items()}
        yield stacks


@contextmanager
def _reading(path: File) -> Iterator[None]:
    try:
        yield
    except (OSError, *ARRAY_DAMAGE) as error:
        raise ValueError(f"cannot read {path}: {reason(error)}") from error


def _stack(path: File, file: IO[bytes]) -> Stack:
    read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    shape, fortran, dtype = read_header(file)
    if not shape or dtype.kind not in "biufSU":
        raise ValueError(f"it holds {dtype}{list(shape)}, not a stack of numeric inputs")
    if fortran:  # its rows are scattered over the file
        file.seek(0)
        return Stack(shape[0], npy.read_array(file))

    def rows(size: int) -> Iterator[np.ndarray]:
        with _reading(path):
            for _ in range(shape[0]):
                if len(content := file.read(size)) < size:
                    raise ValueError("it is cut short")
                yield np.frombuffer(content, dtype).reshape(shape[1:])

    return Stack(shape[0], rows(math.prod(shape[1:]) * dtype.itemsize))
