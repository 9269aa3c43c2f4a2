"""Packed weights: a table with an entry for each block of output channels, then the blocks in reading order.

A block is the output stage's parameters, last row first, then its steps, then its extra steps. A step is the vectors
of weights for one place in the window. Where a weight less its zero point does not fit the dot instruction, as a few
do in each uint8 layer, the rest of it goes into an extra step: a line that says which inputs it reads, then vectors.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from litejit.codegen.dsl import Ptr, Vec, i32, i64
from litejit.codegen.isa import Dot
from litejit.delegate.aligned import LINE
from litejit.delegate.cpu.steps import Address, Stream, constant
from litejit.graph.sizes import round_up

ENTRY = np.dtype([(field, np.int32) for field in ("weights", "input", "output", "mode", "extras")])


@dataclass(frozen=True, eq=False)
class Packed:
    address: Address
    count: int  # of blocks
    size: int
    has_extras: bool
    modes: tuple[int, ...]  # those that occur

    def entry(self, block: int) -> Address:
        return self.address + block * ENTRY.itemsize

    def stream(self, blocks: range, slots: int = 0) -> Stream:
        """Roughly the bytes of some blocks, which are nearly equal in size."""
        start, stop = (self.size * block // self.count for block in (blocks.start, blocks.stop))
        return Stream(self.address + start, stop - start, slots)


def pack(
    steps: np.ndarray,
    dot: Dot,
    reads: np.ndarray,
    parameters: list[tuple[int, np.ndarray]],
    inputs: np.ndarray,
    outputs: np.ndarray,
) -> Packed:
    """Pack `steps`, which is [block, step, weights], for `dot`.

    `reads` is the offset of each step's inputs. For each block, `parameters` has its mode and rows, and `inputs` and
    `outputs` its offsets.
    """
    table = np.zeros(len(steps), ENTRY)
    table["input"], table["output"] = inputs, outputs
    parts = [np.zeros(round_up(table.nbytes, LINE), np.uint8)]
    position = parts[0].size
    for number, (weights, (mode, rows)) in enumerate(zip(steps, parameters, strict=True)):
        fitting, extras = _split(weights, dot, reads)
        block = [part.reshape(-1).view(np.uint8) for part in (rows[::-1], fitting, *extras)]
        entry = table[number]
        entry["weights"] = position + rows.nbytes - number * ENTRY.itemsize
        entry["mode"], entry["extras"] = mode, len(extras) // 2
        parts += block
        position += sum(part.size for part in block)
    parts[0][: table.nbytes] = table.view(np.uint8)
    modes = tuple(sorted(set(table["mode"].tolist())))
    return Packed(constant(np.concatenate(parts)), len(steps), position, bool(table["extras"].any()), modes)


def _split(weights: np.ndarray, dot: Dot, reads: np.ndarray) -> tuple[np.ndarray, list[np.ndarray]]:
    """As much of each weight as `dot` takes, and the lines and vectors of the extra steps."""
    type = dot.weights
    if type.floating:
        return weights.astype(type.dtype), []
    fitting = dot.fit(weights)
    extras = []
    for step in np.flatnonzero((fitting != weights).any(1)):
        rest = weights[step] - fitting[step]
        while rest.any():
            part = dot.fit(rest)
            extras += [np.full(LINE // 8, reads[step], np.int64), part.astype(type.dtype)]
            rest = rest - part
    return fitting.astype(type.dtype), extras


class Block:
    """One entry of the table, as a kernel reads it."""

    def __init__(self, table: Ptr, number: Vec) -> None:
        self._entry = table + number * ENTRY.itemsize
        self.weights = self._entry + self._field("weights")
        self.input, self.output = self._field("input"), self._field("output")

    def _field(self, name: str) -> Vec:
        return (self._entry + 4 * (ENTRY.names or ()).index(name)).load(i32).to(i64)

    @property
    def mode(self) -> Vec:
        return self._field("mode")

    @contextmanager
    def extra_steps(self, steps: int, step_size: int) -> Iterator[tuple[Vec, Ptr]]:
        """Loop over the extra steps that follow `steps` others; yields the offset of its inputs, and its weights."""
        with self._entry.k.loop(self._field("extras")) as number:
            step = self.weights + steps * step_size + number * (LINE + step_size)
            yield step.load(i64), step + LINE
