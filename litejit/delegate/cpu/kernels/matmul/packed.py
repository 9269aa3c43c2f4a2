"""The format of packed weights, and how kernels and calls find their way in it.

Output channels come in blocks, each as wide as a tile. Packed weights are a table with an entry for each block, and
then the blocks. A block is the epilogue's rows of parameters, last row first, then its steps, then its extra steps.

A step is the vectors of weights that meet one dot's worth of a pixel's inputs. Where a weight less its zero point does
not fit the dot instruction, as a few in each uint8 layer do not, the rest of it goes into an extra step: a cache line
that holds the offset of those inputs and a bit for each vector that is not all zeros, and then the vectors.

Blockwise weights have no extra steps. The scales for each run of steps follow it, so that a block is read, and
prefetched, in one direction.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from litejit.codegen.dsl import Ptr, Type, Vec, i32, i64
from litejit.codegen.isa import Isa
from litejit.delegate.aligned import LINE
from litejit.delegate.cpu.steps import Address, Locator, Step, Stream
from litejit.graph import Tensor
from litejit.graph.frozen import frozen
from litejit.graph.sizes import round_up

# From the entry to the block's first step; the offsets of the block's inputs, in bytes, and of its outputs, in
# elements; the epilogue's mode; and the number of extra steps.
FIELDS = "weights", "input", "output", "mode", "extras"
_REACH = 1008  # bytes: the largest offset at which Arm loads a pair of vectors


class Scales(NamedTuple):
    """Those of blockwise weights."""

    type: Type
    run: int  # weights along the depth that share one


def scales_size(itemsize: int, vectors: int, lanes: int) -> int:
    """The bytes after each run of a block's steps. They are whole registers, so that the steps stay aligned."""
    return round_up(vectors * itemsize, 4) * lanes


class TableFormat(NamedTuple):
    """What a kernel must know of the table."""

    field: Type = i32  # i64 where an offset needs it
    has_extras: bool = False

    @property
    def entry(self) -> np.dtype:
        return np.dtype([(name, self.field.dtype) for name in FIELDS])

    @property
    def entry_size(self) -> int:
        return len(FIELDS) * self.field.size


@frozen(eq=False)
class PackedWeights:
    """One or more matrices: a constant, or a tensor that `steps` fill on each call."""

    place: Address | Tensor
    table: TableFormat
    modes: tuple[int, ...]  # those that occur
    blocks: int  # of each matrix
    size: int  # of each matrix, in bytes
    matrices: int = 1
    steps: tuple[Step, ...] = ()

    def entry(self, matrix: int, block: int, at: Locator) -> Address:
        """A constant has one table for all its matrices. In a tensor each has its own, so that it can be a band."""
        if isinstance(self.place, Tensor):
            return at(self.place) + matrix * self.size + block * self.table.entry_size
        return self.place + (matrix * self.blocks + block) * self.table.entry_size

    def stream(self, matrix: int, blocks: range, slots: int = 0) -> Stream | None:
        """Roughly the bytes of some blocks of a constant, which are nearly equal in size."""
        if isinstance(self.place, Tensor):
            return None
        start, stop = (self.size * block // self.blocks for block in (blocks.start, blocks.stop))
        return Stream(self.place + matrix * self.size + start, stop - start, slots)


class Block:
    """One entry of the table, as a kernel reads it."""

    def __init__(self, table: Ptr, number: Vec, format: TableFormat, isa: Isa) -> None:
        self._entry, self._type = table + number * format.entry_size, format.field
        self.weights = self._entry + self._field("weights")
        self.input, self.output = self._field("input"), self._field("output")
        # Where they end. Loads pair up only at offsets that are small, and better not negative.
        self.parameters = (self.weights + -_REACH).opaque() + _REACH if isa.load_store else self.weights

    def _field(self, name: str) -> Vec:
        return (self._entry + self._type.size * FIELDS.index(name)).load(self._type).to(i64)

    @property
    def mode(self) -> Vec:
        return self._field("mode")

    @contextmanager
    def extra_steps(self, start: int, step_size: int) -> Iterator[tuple[Vec, Vec, Ptr]]:
        """Loop over those that begin `start` bytes after the first step. Yields their three parts."""
        with self._entry.k.loop(self._field("extras")) as number:
            step = self.weights + start + number * (LINE + step_size)
            yield step.load(i64), (step + 8).load(i64), step + LINE
