"""Calibration data, read one input at a time from a folder of photos, an .npy or .npz file, or any iterable."""

from __future__ import annotations

import math
import os
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import ArrayLike

from litejit.api.arguments import as_input, in_order
from litejit.format import metadata
from litejit.format.files import ARRAY_DAMAGE, reason
from litejit.graph import Module, Shape, Tensor
from litejit.media import images
from litejit.ops.dtypes import FLOAT32, FLOATS

Data = str | os.PathLike[str] | Iterable[Any]
Inputs = list[np.ndarray]  # one array for each of the model's inputs


class Stream:
    """The data as checked inputs for the model's main graph, all of one shape."""

    def __init__(self, module: Module, data: Data, mean: ArrayLike | None = None, std: ArrayLike | None = None) -> None:
        self._tensors = module.main.inputs
        signatures = [signature for signature in module.signatures.values() if signature.graph == 0]
        keys = {index: key for signature in signatures for key, index in signature.inputs.items()}
        self._names = [keys.get(tensor.index, tensor.name) for tensor in self._tensors]
        self.total: int | None = None  # items in the data, once known
        self.done = 0
        if isinstance(data, str | os.PathLike) and Path(data).is_dir():
            given = mean is not None or std is not None
            self._items = self._photos(Path(data), (mean, std) if given else metadata.normalization(module, 0) or ())
        elif mean is not None or std is not None:
            raise ValueError("mean and std apply to a folder of photos; arrays are taken as the model's own inputs")
        elif isinstance(data, str | os.PathLike):
            self._items = self._file(Path(data))
        elif isinstance(data, Mapping):
            self._items = self._columns({name: (len(rows), rows) for name, rows in data.items()})
        else:
            self._items, self.total = iter(data), len(data) if isinstance(data, Sized) else None

    def __iter__(self) -> Iterator[Inputs]:
        shapes: list[Shape] = []
        waiting: list[Inputs] = []
        for item in self._items:
            self.done += 1
            try:
                rows, batch = self._rows(item)
                shapes = shapes or [x.shape for x in rows[0]]
                if (found := [x.shape for x in rows[0]]) != shapes:
                    raise ValueError(f"it has shape {found}, but those before it have {shapes}")
            except ValueError as error:
                raise ValueError(f"calibration input {self.done}: {error}") from None
            for row in rows:
                waiting.append(row)
                if len(waiting) == batch:
                    yield [np.concatenate(parts) for parts in zip(*waiting, strict=True)] if batch > 1 else row
                    waiting = []

    def _rows(self, item: Any) -> tuple[list[Inputs], int]:
        """An item cut along its batch, and how many such rows the model takes at once."""
        if isinstance(item, Mapping):
            values = in_order(self._names, [], item)
        else:
            values = in_order(self._names, item if self._is_list_of_inputs(item) else [item], {})
        arrays = [_checked(value, tensor) for value, tensor in zip(values, self._tensors, strict=True)]
        batches = {tensor.shape[0] if len(tensor.shape) > 1 else 0 for tensor in self._tensors}
        if len(batches) == 1 and 0 not in batches and len({len(x) for x in arrays}) == 1:
            return [[x[at : at + 1] for x in arrays] for at in range(len(arrays[0]))], batches.pop()
        return [arrays], 1

    def _is_list_of_inputs(self, item: Any) -> bool:
        """As against the numbers of a lone input, written as a list."""
        if not isinstance(item, list | tuple):
            return False
        return len(self._tensors) != 1 or (len(item) == 1 and (np.ndim(item[0]) > 0 or not self._tensors[0].shape))

    def _photos(self, folder: Path, normalization: Sequence[Any]) -> Iterator[np.ndarray]:
        if len(self._tensors) != 1:
            raise ValueError(f"the model has {len(self._tensors)} inputs, so it needs an .npz with {self._names}")
        paths = images.find_images(folder)
        self.total = len(paths)
        return (images.to_input(images.read_image(path), self._tensors[0], *normalization) for path in paths)

    def _file(self, path: Path) -> Iterator[Any]:
        if path.exists() and path.suffix.lower() not in (".npy", ".npz"):
            raise ValueError(f"calibration data is a folder of photos, an .npy or an .npz, and {path} is none of these")
        try:
            with ExitStack() as stack:
                if path.suffix.lower() == ".npz":
                    archive = stack.enter_context(zipfile.ZipFile(path))
                    files = {name: stack.enter_context(archive.open(name)) for name in archive.namelist()}
                else:
                    files = {"": stack.enter_context(path.open("rb"))}
                yield from self._columns({name.removesuffix(".npy"): _stacked(file) for name, file in files.items()})
        except (OSError, *ARRAY_DAMAGE) as error:
            raise ValueError(f"cannot read {path}: {reason(error)}") from error

    def _columns(self, columns: Mapping[str, tuple[int, Iterable[Any]]]) -> Iterator[Any]:
        """Items from a stack of values for each input, by name. A lone stack needs no name."""
        lengths = {name: length for name, (length, _) in columns.items()}
        if len(set(lengths.values())) > 1:
            raise ValueError(f"the arrays must hold equally many inputs, but they hold {lengths}")
        self.total = max(lengths.values(), default=0)
        for values in zip(*(rows for _, rows in columns.values()), strict=True):
            yield values[0] if len(values) == 1 else dict(zip(columns, values, strict=True))


def _stacked(file: IO[bytes]) -> tuple[int, Iterable[np.ndarray]]:
    """The length and the rows of an .npy. They are read, not mapped, as a mapping would grow to the whole file."""
    read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    shape, fortran, dtype = read_header(file)
    if not shape or dtype.kind not in "biuf":
        raise ValueError(f"it holds {dtype}{list(shape)}, not a stack of numeric inputs")
    if fortran:  # its rows are scattered over the file
        file.seek(0)
        return shape[0], npy.read_array(file)

    def rows(size: int) -> Iterator[np.ndarray]:
        for _ in range(shape[0]):
            if len(content := file.read(size)) < size:
                raise ValueError("it is cut short")
            yield np.frombuffer(content, dtype).reshape(shape[1:])

    return shape[0], rows(math.prod(shape[1:]) * dtype.itemsize)


def _checked(value: ArrayLike, tensor: Tensor) -> np.ndarray:
    """A copy of a value, in the input's type and with a batch axis, if it fits the input."""
    array, expected = np.asarray(value), tensor.signature or tensor.shape
    if len(expected) > 1:
        expected = (-1, *expected[1:])
        array = array[None] if array.ndim == len(expected) - 1 else array
    if (
        not array.size
        or array.ndim != len(expected)
        or any(n not in (-1, m) for n, m in zip(expected, array.shape, strict=True))
    ):
        raise ValueError(f"it has shape {list(np.shape(value))}, but the model's input is {tensor!r}")
    with np.errstate(over="ignore"):
        array = as_input(array, tensor).astype(FLOAT32 if tensor.dtype in FLOATS else tensor.dtype)
    if not np.isfinite(array).all():
        raise ValueError("it holds NaN or infinity")
    return array
