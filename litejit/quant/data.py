"""Calibration data, read one input at a time from photos, an .npy or .npz file, or any iterable."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from litejit.api.arguments import as_input, find_signature, in_order
from litejit.graph import STRING, Module, Shape, Signature, Tensor
from litejit.media import arrays, images, preprocessing
from litejit.ops.dtypes import FLOAT32, FLOATS

Data = str | os.PathLike[str] | Iterable[Any]
Inputs = list[np.ndarray]  # one array for each of the model's inputs


class CalibrationData:
    """The data as checked inputs for the model's main graph, all of one shape. `photo_options` are `for_input`'s."""

    def __init__(self, module: Module, data: Data, **photo_options: Any) -> None:
        self._tensors = module.main.inputs
        signatures = [signature for signature in module.signatures.values() if signature.graph == 0]
        keys = {index: key for signature in signatures for key, index in signature.inputs.items()}
        self._names = [keys.get(tensor.index, tensor.name) for tensor in self._tensors]
        self.total: int | None = None  # items in the data, once known
        self.done = 0
        self._items: Iterator[Any]
        self.preprocessing: preprocessing.Preprocessing | None = None
        if photos := _photos(data, self._tensors):
            if len(self._tensors) != 1:
                raise ValueError(f"the model has {len(self._tensors)} inputs, so it needs an .npz with {self._names}")
            self.preprocessing = preprocessing.for_input(module, self._tensors[0], **photo_options)
            self._items, self.total = map(self.preprocessing, map(images.read_image, photos)), len(photos)
        elif isinstance(data, str | os.PathLike):
            if not os.path.exists(data):
                raise ValueError(f"the calibration data {os.fspath(data)} does not exist")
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
        checked = [_checked(value, tensor) for value, tensor in zip(values, self._tensors, strict=True)]
        batches = {tensor.shape[0] if len(tensor.shape) > 1 else 0 for tensor in self._tensors}
        if len(batches) == 1 and 0 not in batches and len({len(x) for x in checked}) == 1:
            return [[x[at : at + 1] for x in checked] for at in range(len(checked[0]))], batches.pop()
        return [checked], 1

    def _is_list_of_inputs(self, item: Any) -> bool:
        """As against the numbers of a lone input, written as a list."""
        if not isinstance(item, list | tuple):
            return False
        return len(self._tensors) != 1 or (len(item) == 1 and (np.ndim(item[0]) > 0 or not self._tensors[0].shape))

    def _file(self, path: Path) -> Iterator[Any]:
        if path.suffix.lower() not in arrays.SUFFIXES:
            raise ValueError(f"calibration data is a folder of photos, an .npy or an .npz, and {path} is none of these")
        with arrays.open_stacks(path) as stacks:
            yield from self._columns(stacks)

    def _columns(self, columns: Mapping[str, tuple[int, Iterable[Any]]]) -> Iterator[Any]:
        """Items from a stack of values for each input, by name. A lone stack needs no name."""
        lengths = {name: length for name, (length, _) in columns.items()}
        if len(set(lengths.values())) > 1:
            raise ValueError(f"the arrays must hold equally many inputs, but they hold {lengths}")
        self.total = max(lengths.values(), default=0)
        for values in zip(*(rows for _, rows in columns.values()), strict=True):
            yield values[0] if len(values) == 1 else dict(zip(columns, values, strict=True))


def _photos(data: Data, inputs: Sequence[Tensor]) -> Sequence[Any]:
    """Those of a folder, or of a list of paths or Pillow images. A model that takes text is given strings too."""
    if isinstance(data, str | os.PathLike):
        return images.find_images(Path(data)) if os.path.isdir(data) else []
    if not isinstance(data, list | tuple) or any(tensor.dtype == STRING for tensor in inputs):
        return []
    return data if all(isinstance(item, str | os.PathLike | Image.Image) for item in data) else []


def by_graph(module: Module, data: Data | None) -> dict[int, Data]:
    """The data for each graph that has any: a mapping by signature, or else data for the main graph.

    That also serves the signatures which take the same inputs, if it can be read again.
    """
    if data is None:
        return {}
    keys = set(data) if isinstance(data, Mapping) else set()
    inputs = {name for signature in module.signatures.values() for name in signature.inputs}
    paths = isinstance(data, Mapping) and any(isinstance(each, str | os.PathLike) for each in data.values())
    if isinstance(data, Mapping) and (paths or not (keys - inputs).isdisjoint(module.signatures)):
        return {find_signature(module, key).graph: each for key, each in data.items()}

    def takes(signature: Signature) -> dict[str, tuple]:
        tensors = {name: module.graphs[signature.graph].tensors[at] for name, at in signature.inputs.items()}
        return {name: (x.dtype, x.shape[len(x.shape) > 1 :]) for name, x in tensors.items()}

    main = [takes(each) for each in module.signatures.values() if not each.graph and not isinstance(data, Iterator)]
    return dict.fromkeys([0, *(each.graph for each in module.signatures.values() if takes(each) in main)], data)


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
