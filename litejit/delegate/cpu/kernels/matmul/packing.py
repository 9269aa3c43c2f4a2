"""Packing: the operation from a matrix of weights to the format of `packed`.

`Packing` describes it. On a constant, `fold` carries it out while compiling; `runtime_weights` makes a step of it.
"""

from __future__ import annotations

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from litejit.codegen.dsl import i32, i64
from litejit.codegen.isa import Dot
from litejit.delegate import aligned
from litejit.delegate.aligned import LINE
from litejit.delegate.cpu.kernels.matmul.layer import Walk
from litejit.delegate.cpu.kernels.matmul.layouts import RowLayout
from litejit.delegate.cpu.kernels.matmul.packed import PackedWeights, TableFormat, scales_size
from litejit.delegate.cpu.kernels.matmul.weights import PIECE, Weights, boxes
from litejit.delegate.cpu.steps import constant
from litejit.graph.frozen import frozen
from litejit.graph.sizes import round_up

LARGEST_INT32_OFFSET = 2**31 - 1


class Parameters(NamedTuple):
    """The epilogue's part of each block."""

    modes: np.ndarray
    counts: np.ndarray  # how many of the rows each block needs
    rows: np.ndarray  # [rows, blocks, channels], of 32 bits


@frozen
class Packing:
    """Blocks of `vectors` vectors of the channels of `target`, with a step for each round of `walk`.

    A row of the weights is cut into as many runs as the outer loops of the walk have rounds, and each run is padded
    with zeros to whole steps.
    """

    dot: Dot
    walk: Walk
    lanes: int
    vectors: int
    target: RowLayout
    groups: int = 1
    input_stride: int = 0  # bytes from one group's inputs to the next
    dots: int = 1  # for each sum in a step

    @property
    def width(self) -> int:
        """Of a block, in channels."""
        return self.vectors * self.lanes

    @property
    def runs(self) -> int:
        return math.prod(count for count, _ in self.walk[:-1])

    @property
    def run_steps(self) -> int:
        return self.walk[-1][0]

    @property
    def step_size(self) -> int:
        return self.dots * self.dot.step_size(self.width)

    @property
    def extra_size(self) -> int:
        return LINE + self.dots * self.dot.for_extras.step_size(self.width)

    def blocks(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each block's channels, with -1 for a spare lane, and the offsets of its inputs and of its outputs."""
        channels, outputs = self.target.blocks(self.groups, self.vectors, self.lanes)
        return channels, channels[:, 0] // (self.target.channels // self.groups) * self.input_stride, outputs


class Frame:
    """All of some packed blocks but their steps: the table, the parameters, and where the steps go."""

    def __init__(
        self,
        packing: Packing,
        inputs: np.ndarray,
        outputs: np.ndarray,
        parameters: Parameters,
        extras: np.ndarray,
        all_scales: int = 0,
    ) -> None:
        self._parameters, self._row_size = parameters, 4 * packing.width
        self.steps_size = packing.runs * packing.run_steps * packing.step_size
        heads = parameters.counts.astype(np.int64) * self._row_size
        sizes = heads + self.steps_size + all_scales + extras * packing.extra_size
        reach = max(int(sizes.sum()) + len(sizes) * TableFormat().entry_size + LINE, inputs.max(), outputs.max())
        self.format = TableFormat(i32 if reach <= LARGEST_INT32_OFFSET else i64, bool(extras.any()))
        self.table_size = round_up(len(sizes) * self.format.entry_size, LINE)
        self.size = self.table_size + int(sizes.sum())
        self.starts = self.table_size + sizes.cumsum() - sizes + heads  # of each block's first step
        self.modes = tuple(np.unique(parameters.modes).tolist())

        self.table = np.zeros(self.table_size, np.uint8)
        entries = self.table[: len(sizes) * self.format.entry_size].view(self.format.entry)
        entries["weights"] = self.starts - np.arange(len(sizes)) * self.format.entry_size
        entries["input"], entries["output"] = inputs, outputs
        entries["mode"], entries["extras"] = parameters.modes, extras

    def write(self, packed: np.ndarray) -> None:
        packed[: self.table_size] = self.table
        for number, row in enumerate(self._parameters.rows, 1):
            needed = self._parameters.counts >= number
            _scatter(packed, self.starts[needed] - number * self._row_size, row[needed])


class _Piece(NamedTuple):
    """Some steps of some blocks."""

    blocks: range
    first_step: int
    steps: np.ndarray  # [blocks, steps, weights], as much of each weight as the dot takes
    extra_blocks: np.ndarray  # for each extra step, in order: its block,
    extra_steps: np.ndarray  # the inputs that it reads, counted in steps of its own depth,
    extras: np.ndarray  # and its weights


def fold(
    packing: Packing, weights: Weights, parameters: Parameters, rows: np.ndarray, scales: np.ndarray | None = None
) -> PackedWeights:
    """Pack constant weights, of which each block takes its line of `rows`. The only large array made is the result.

    Blockwise weights have `scales`, as [rows, runs].
    """
    _, inputs, outputs = packing.blocks()
    matrices, dot = len(rows) // len(inputs), packing.dot
    shape = len(rows), packing.runs, packing.run_steps
    parts = list(boxes(shape, PIECE // (packing.dots * dot.depth * packing.width)))
    piece = lru_cache(maxsize=1)(lambda box: _piece(packing, weights, rows, *box))

    extras = np.zeros(len(rows), np.int64)
    if not _takes_all(dot, weights.read(rows[0, :1], slice(0, 1))):
        for box in parts:
            np.add.at(extras, piece(box).extra_blocks, 1)
    count = 1 if scales is None else scales.shape[1]
    gap = 0 if scales is None else scales_size(scales.itemsize, packing.vectors, packing.lanes)
    frame = Frame(packing, np.tile(inputs, matrices), np.tile(outputs, matrices), parameters, extras, count * gap)
    packed = aligned.passing_zeros(frame.size)  # until `weights.gather` moves them
    frame.write(packed)
    ends = frame.starts + frame.steps_size  # of what each block has so far
    between = packing.runs * packing.run_steps // count  # steps from one lot of scales to the next
    if scales is not None:
        offsets = np.arange(1, count + 1) * (between * packing.step_size + gap) - gap
        _scatter(packed, np.add.outer(frame.starts, offsets).ravel(), scales[rows].swapaxes(1, 2))
    for part in map(piece, parts):
        steps = part.first_step + np.arange(0, part.steps.shape[1], packing.run_steps if gap else between)
        starts = np.add.outer(frame.starts[part.blocks], steps * packing.step_size + steps // between * gap).ravel()
        _scatter(packed, starts, dot.encode(part.steps, packing.lanes))
        if len(part.extras):
            _append_extras(packed, ends, packing, part)
    if dot.surplus and not dot.nibbles:  # those are not multiplied as they are
        for start in frame.starts:
            stored = packed[start : start + frame.steps_size].view(dot.weights.dtype)
            origins = packed[start - 4 * packing.width : start].view(np.int32)  # the row from which the sums start
            origins -= dot.surplus(stored.reshape(*shape[1:], packing.width, -1))
    return PackedWeights(constant(packed), frame.format, frame.modes, len(inputs), frame.size // matrices, matrices)


def _takes_all(dot: Dot, values: np.ndarray) -> bool:
    """Whether the dot takes any weights of this type whole."""
    fits = dot.limit is None and np.can_cast(values.dtype, dot.weights.dtype)
    return fits or dot.weights.floating or dot.nibbles > 0


def _piece(packing: Packing, weights: Weights, rows: np.ndarray, blocks: range, runs: range, steps: range) -> _Piece:
    dot, run, per_step = packing.dot, weights.columns // packing.runs, packing.dots * packing.dot.depth
    chosen = rows[blocks.start : blocks.stop].ravel()
    span = slice(runs.start * run + steps.start * per_step, runs[-1] * run + min(steps.stop * per_step, run))
    values = weights.read(np.maximum(chosen, 0), span).reshape(len(chosen), len(runs), -1)
    whole = _takes_all(dot, values)
    values = np.ascontiguousarray(values, dot.weights.dtype if whole else np.int16)
    values[chosen < 0] = 0
    if missing := len(steps) * per_step - values.shape[2]:
        values = np.pad(values, [(0, 0), (0, 0), (0, missing)])

    # Moving a dot's weights as one word is several times faster than moving them singly.
    size = dot.depth * values.itemsize
    words = values.view(f"u{size}" if size <= 8 else f"V{size}").reshape(len(blocks), packing.width, -1)
    values = np.ascontiguousarray(words.swapaxes(1, 2)).view(values.dtype)
    values = values.reshape(len(blocks), len(runs) * len(steps), -1)

    first = runs.start * packing.run_steps + steps.start
    if whole:
        return _Piece(blocks, first, values, *np.zeros((3, 0), np.int64))
    fitting = dot.fit(values)
    parts, extra = dot.depth // dot.for_extras.depth, dot.for_extras
    rest = (values - fitting).reshape(-1, packing.dots * packing.width, parts, extra.depth).swapaxes(1, 2)
    places, extras = _extras(extra, rest.reshape(-1, values.shape[2] // parts))
    block, step = np.divmod(places, values.shape[1] * parts)
    return _Piece(blocks, first, fitting.astype(dot.weights.dtype), block + blocks.start, step + first * parts, extras)


def _extras(dot: Dot, rest: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Cut what is left of some steps into parts that the dot takes. Gives each part's step, in order, and the parts."""
    steps = np.arange(len(rest))
    places, parts = [steps[:0]], [rest[:0]]
    while (left := rest.any(1)).any():
        steps, rest = steps[left], rest[left]
        places.append(steps)
        parts.append(dot.fit(rest))
        rest = rest - parts[-1]
    order = np.concatenate(places).argsort(kind="stable")
    return np.concatenate(places)[order], np.concatenate(parts)[order].astype(dot.weights.dtype)


def _append_extras(packed: np.ndarray, ends: np.ndarray, packing: Packing, piece: _Piece) -> None:
    blocks, size, dot = piece.extra_blocks, packing.extra_size, packing.dot.for_extras
    counts, strides = zip(*packing.walk, (packing.dot.depth // dot.depth, dot.group_size), strict=True)
    inputs = np.array(strides, np.int64) @ np.array(np.unravel_index(piece.extra_steps, counts))
    starts = ends[blocks] + (np.arange(len(blocks)) - np.searchsorted(blocks, blocks)) * size
    used = piece.extras.reshape(len(blocks), packing.vectors, -1).any(2) @ (1 << np.arange(packing.vectors))
    _scatter(packed, starts, np.stack([inputs, used], 1))
    _scatter(packed, starts + LINE, dot.encode(piece.extras, packing.lanes))
    np.add.at(ends, blocks, size)


def _scatter(packed: np.ndarray, offsets: np.ndarray, values: np.ndarray) -> None:
    """Write the bytes of each item of `values` at its offset."""
    if len(offsets):
        items = np.ascontiguousarray(values).reshape(len(offsets), -1).view(np.uint8)
        sliding_window_view(packed, items.shape[1], writeable=True)[offsets] = items
