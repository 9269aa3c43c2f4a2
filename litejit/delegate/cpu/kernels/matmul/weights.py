"""A layer's weights as a matrix that is only ever read in pieces, so that no whole copy of it is made."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace
from functools import cache
from itertools import product
from typing import TypeVar

import numpy as np

from litejit.graph import Shape, Tensor
from litejit.graph.frozen import frozen
from litejit.graph.memo import remember
from litejit.graph.packed import PackedArray

T = TypeVar("T")
Reader = Callable[[np.ndarray, slice], np.ndarray]  # from row numbers and a span of columns to a new array of them

PIECE = 2**18  # elements; with its temporaries, a piece stays in a core's caches


def boxes(shape: Shape, size: int) -> Iterator[tuple[range, ...]]:
    """Cover an array, in the order of its elements, with boxes of at most `size` of them, or else of one."""
    size = max(size, 1)
    axis = next(axis for axis in range(len(shape)) if math.prod(shape[axis + 1 :]) <= size)
    step = size // math.prod(shape[axis + 1 :])
    for *outer, start in product(*map(range, shape[:axis]), range(0, shape[axis], step)):
        part = range(start, min(start + step, shape[axis]))
        yield *(range(index, index + 1) for index in outer), part, *map(range, shape[axis + 1 :])


@frozen(eq=False)
class Weights:
    """A row for each output channel and a column for each input of its sum. Several matrices lie one below another.

    Only those of a constant tensor can be read.
    """

    tensor: Tensor
    rows: int
    columns: int
    read: Reader
    form: Hashable  # tells apart the matrices that are made of one tensor
    # The count and the stride, in the tensor's elements, of each axis of [..., channels, columns], if it has strides.
    strides: tuple[tuple[int, int], ...] | None = None

    @classmethod
    def of(cls, tensor: Tensor, channels: int, columns: int, transposed: bool = False) -> Weights:
        """A tensor that holds [channels, columns] for each matrix, or if `transposed`, [columns, channels]."""

        @cache
        def stored() -> np.ndarray:
            return tensor.value.reshape((-1, columns, channels) if transposed else (-1, columns))

        def read(rows: np.ndarray, span: slice) -> np.ndarray:
            if isinstance(tensor.stored, PackedArray) and not transposed:
                return tensor.stored.read(columns, rows, span)
            return stored()[rows // channels, span, rows % channels] if transposed else stored()[rows, span]

        strides = ((channels, 1), (columns, channels)) if transposed else ((channels, columns), (columns, 1))
        return cls(tensor, tensor.size // columns, columns, read, strides, strides)

    def broadcast(self, shape: Shape, wider: Shape) -> Weights:
        """Matrices that make an array of `shape`, repeated to make one of the shape `wider`."""
        assert self.strides
        channels = self.rows // math.prod(shape)
        steps = [math.prod(shape[axis + 1 :]) * (size > 1) for axis, size in enumerate(shape)]

        def read(rows: np.ndarray, span: slice) -> np.ndarray:
            matrices = np.array(steps) @ np.array(np.unravel_index(rows // channels, wider))
            return self.read(matrices * channels + rows % channels, span)

        axes = tuple((count, step * channels * self.columns) for count, step in zip(wider, steps, strict=True))
        repeated = self if shape == wider else self.derived((shape, wider), read, math.prod(wider) * channels)
        return replace(repeated, strides=(*axes, *self.strides))

    @property
    def size(self) -> int:
        return self.rows * self.columns

    def derived(self, name: Hashable, read: Reader, rows: int = 0, columns: int = 0) -> Weights:
        """Another matrix of the same tensor, which `name` identifies. Its shape defaults to this one's."""
        return Weights(self.tensor, rows or self.rows, columns or self.columns, read, (self.form, name))

    def mapped(self, name: Hashable, function: Callable[[np.ndarray], np.ndarray]) -> Weights:
        """With a function applied to each element."""
        return replace(self, form=(self.form, name), read=lambda rows, span: function(self.read(rows, span)))

    def for_input(self, x: Tensor) -> Weights:
        """As the numbers that multiply `x`: floats as float32, and integers less their zero point."""
        if self.tensor.dtype.kind == "f":
            return self.mapped("float32", lambda values: values.astype(np.float32, copy=False))
        if x.dtype.kind == "f":  # early converters labelled the signed bytes of dynamic-range weights as uint8
            return self.mapped("int8", lambda values: values.view(np.int8))
        zero = self.tensor.quant.zero_point
        return self.mapped("centred", lambda values: values.astype(np.int16) - np.int16(zero)) if zero else self

    def sliced(self, columns: range) -> Weights:
        def read(rows: np.ndarray, span: slice) -> np.ndarray:
            return self.read(rows, slice(columns.start + span.start, columns.start + span.stop))

        return self.derived(columns, read, columns=len(columns))

    def pieces(self) -> Iterator[tuple[slice, np.ndarray]]:
        """All the values, each piece with the rows that it belongs to."""
        for rows, columns in boxes((self.rows, self.columns), PIECE):
            values = self.read(np.arange(rows.start, rows.stop), slice(columns.start, columns.stop))
            yield slice(rows.start, rows.stop), values

    def all(self, test: Callable[[np.ndarray], np.ndarray]) -> bool:
        """Whether every element passes `test`, which must be a function of a module: its answer is remembered."""
        return self.remember(test, lambda: all(test(values).all() for _, values in self.pieces()))

    def sums(self, term: Callable[[np.ndarray], np.ndarray] = np.asarray) -> np.ndarray:
        """Of a function of the integers in each row."""
        totals = np.zeros(self.rows, np.int64)
        for rows, values in self.pieces():
            # A piece of 9-bit terms cannot overflow 32 bits, in which NumPy adds faster.
            totals[rows] += term(values).sum(1, dtype=np.int64 if self.tensor.dtype.itemsize > 1 else np.int32)
        return totals

    def remember(self, key: Hashable, make: Callable[[], T]) -> T:
        """`make()`, computed once for this matrix, at any shape of the model and in any of its signatures."""
        owners: dict[Hashable, _Owner] = remember(identity(self.tensor), "matrices", dict)
        return remember(owners.setdefault(self.form, _Owner()), key, make)


def identity(tensor: Tensor) -> object:
    """One object for all the constants that have the same array and the same quantization."""
    return remember(tensor.stored, (tensor.quantization, tensor.bits), _Owner) if tensor.constant else tensor


class _Owner:
    """Stands for one constant or one matrix, for as long as its data live."""
