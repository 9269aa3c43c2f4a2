"""Attention for many queries: a group's keys and values are packed once, and both products are taken in tiles."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from litejit.codegen.dsl import Ptr, Var, Vec, concat, i32, minimum
from litejit.codegen.isa import Dot, Isa, Sums
from litejit.delegate.cpu.kernels.attention.kernel import KEYS, QUERIES, VALUES, Attend, Frame, Sizes
from litejit.delegate.cpu.kernels.matmul.gemm import SMALL_TILE
from litejit.delegate.cpu.kernels.reduction.batches import BATCH
from litejit.graph.frozen import frozen
from litejit.graph.sizes import ceil_div, round_up

KEY_VECTORS = 2  # of a tile of scores; a wider one would waste more on the last keys
_LEAST_BLOCK = 24  # rows, for which a tile of keys or values stays in the first-level cache
_MANY_STEPS = 8


def _height(isa: Isa, dot: Dot, vectors: int, choices: Sequence[int]) -> int:
    return next((rows for rows in choices if dot.registers(rows, vectors, _MANY_STEPS) <= isa.registers), 0)


def multiply(dot: Dot, inputs: Sequence[Ptr], weights: Ptr, steps: int | Vec, starts: Sequence[Sequence[Vec]]) -> Sums:
    """A tile of sums, from `starts` on."""
    k, sums = weights.k, [[Var(start) for start in row] for row in starts]
    step_size = len(sums[0]) * dot.step_size(sums[0][0].lanes)
    unrolled = max(dot.span, 2 if len(sums) * len(sums[0]) <= SMALL_TILE else 1)
    whole = steps & -unrolled

    def run(start: int | Vec, stop: int | Vec, count: int) -> None:
        with k.loop(stop, start, count) as step:
            dot.multiply(sums, [x + step * dot.group_size for x in inputs], weights + step * step_size, count)

    run(0, whole, unrolled)
    if unrolled > 1 and (isinstance(steps, Vec) or steps % unrolled):
        run(whole, steps, 1)
    return sums


@frozen
class PackedAttend(Attend):
    scoring: Dot
    weighing: Dot
    chunk: ClassVar[int]  # keys that a tile of results takes before it is added to memory
    parts: ClassVar[int] = 1  # rows of a tile of scores that each query is split into

    @abstractmethod
    def stage(self, f: Frame, operand: int, index: Vec, target: Ptr) -> None:
        """A query of the block, a key or a value, as its dot takes it."""

    def stage_queries(self, f: Frame) -> None:
        with f.k.loop(f.count) as row:
            self.stage(f, QUERIES, row, f.queries + row * self.row_size(f.isa))

    @abstractmethod
    def store_scores(self, f: Frame, sums: Sums, row: Vec, key: Vec) -> None: ...

    def first_scores(self, f: Frame, row: Vec, key: Vec) -> Vec:
        """Where a vector of sums starts."""
        return f.k.constant(self.scoring.accumulator, 0, f.isa.lanes)

    def add_results(self, place: Ptr, sums: Vec) -> None:
        place.store(place.load(sums.type, len(sums)) + sums)

    def probabilities(self, f: Frame) -> Ptr:
        return f.scores

    def score_rows(self, isa: Isa) -> int:
        """The queries of a tile."""
        choices = [rows for rows in (12, 8, 6, 5, 4) if rows % self.parts == 0]
        return _height(isa, self.scoring, KEY_VECTORS, choices) // self.parts

    def result_tile(self, isa: Isa) -> tuple[int, int]:
        """Its rows, each of which takes a register for its address, and its vectors."""
        vectors = ceil_div(self.operands[VALUES].depth, isa.lanes)
        heights = {4: (6, 5, 4), 3: (8, 6, 4), 2: (8, 6, 5, 4), 1: (8,) * (vectors == 1)}
        tiles = [(_height(isa, self.weighing, across, choices), across) for across, choices in heights.items()]
        return min((tile for tile in tiles if tile[0]), key=lambda tile: round_up(vectors, tile[1]))

    def block(self, isa: Isa) -> int:
        return round_up(_LEAST_BLOCK, math.lcm(self.score_rows(isa), self.result_tile(isa)[0]))

    @property
    def key_steps(self) -> int:
        return ceil_div(self.operands[KEYS].depth, self.scoring.depth)

    def key_size(self, isa: Isa) -> int:
        """Of one key, once it is packed."""
        return 4 * round_up(self.key_steps, isa.lanes)

    def value_blocks(self, isa: Isa) -> int:
        return ceil_div(self.operands[VALUES].depth, self.result_tile(isa)[1] * isa.lanes)

    def value_steps(self, f: Frame) -> Vec:
        return (f.live + (self.weighing.depth - 1)) // self.weighing.depth

    def sizes(self, isa: Isa, keys: int) -> Sizes:
        padded = round_up(keys, KEY_VECTORS * isa.lanes)
        stride = ceil_div(keys, self.weighing.depth) * self.result_tile(isa)[1] * isa.vector_size + 64
        return (
            super()
            .sizes(isa, keys)
            ._replace(
                staged=isa.lanes * self.row_size(isa),
                keys=padded * self.key_size(isa),
                values=self.value_blocks(isa) * stride,
                key_terms=4 * round_up(padded, BATCH),
                value_terms=max(self.row_size(isa), 4 * round_up(padded, BATCH) + 2 * isa.vector_size),
                value_stride=stride,
            )
        )

    def prepare(self, f: Frame, ready: Var) -> None:
        with f.k.when(f.live > ready.value):
            self.pack(f)
            ready.value = f.live

    def pack(self, f: Frame) -> None:
        """Keys and values past the last live one repeat it."""
        k, lanes, size, row_size = f.k, f.isa.lanes, f.isa.vector_size, self.row_size(f.isa)
        width = KEY_VECTORS * lanes
        with k.loop((f.live + width - 1) & -width, step=lanes) as first:
            with k.loop(lanes) as key:
                self.stage(f, KEYS, minimum(first + key, f.live - 1), f.staged + key * row_size)
            target = f.keys + (first & -width) * self.key_size(f.isa) + (first & (width - 1)) * 4
            with k.loop(self.key_steps, step=lanes) as step:
                square = [(f.staged + step * 4 + row * row_size).load(i32, lanes) for row in range(lanes)]
                for number, column in enumerate(_transposed(square)):
                    (target + step * (KEY_VECTORS * size) + number * KEY_VECTORS * size).store(column)

        dot, across = self.weighing, self.result_tile(f.isa)[1]
        interleaving = [key * lanes + lane for lane in range(lanes) for key in range(dot.depth)]
        with k.loop(self.value_steps(f)) as step:
            with k.loop(dot.depth) as key:
                self.stage(f, VALUES, minimum(step * dot.depth + key, f.live - 1), f.staged + key * row_size)
            with k.loop(self.value_blocks(f.isa)) as block:
                for vector in range(across):
                    source = f.staged + (block * across + vector) * (lanes * dot.weights.size)
                    parts = [(source + key * row_size).load(dot.weights, lanes) for key in range(dot.depth)]
                    target = f.values + block * f.value_stride + (step * across + vector) * size
                    target.store(concat(parts).shuffle(interleaving))

    def score(self, f: Frame) -> None:
        k, height, lanes, row_size = f.k, self.score_rows(f.isa), f.isa.lanes, self.row_size(f.isa)
        self.stage_queries(f)
        with k.loop(f.live, step=KEY_VECTORS * lanes) as key, k.loop(f.count, step=height) as row:
            first, weights = f.queries + row * row_size, f.keys + key * self.key_size(f.isa)
            starts = [
                [self.first_scores(f, row + i // self.parts, key + j * lanes) for j in range(KEY_VECTORS)]
                for i in range(height * self.parts)
            ]
            inputs = [first + i * row_size // self.parts for i in range(height * self.parts)]
            self.store_scores(f, multiply(self.scoring, inputs, weights, self.key_steps, starts), row, key)

    def weigh(self, f: Frame) -> None:
        k, dot, size, row_size = f.k, self.weighing, f.isa.vector_size, self.row_size(f.isa)
        (height, across), zeros = self.result_tile(f.isa), k.constant(dot.accumulator, 0, f.isa.lanes)
        with k.loop(self.block(f.isa) * row_size, step=size) as offset:
            (f.results + offset).store(zeros)
        steps, chunk = self.value_steps(f), self.chunk // dot.depth
        with (
            k.loop(steps, step=chunk) as step,
            k.loop(self.value_blocks(f.isa)) as block,
            k.loop(f.count, step=height) as row,
        ):
            inputs = [self.probabilities(f) + (row + i) * f.score_stride + step * dot.group_size for i in range(height)]
            weights = f.values + block * f.value_stride + step * (across * size)
            sums = multiply(dot, inputs, weights, minimum(steps - step, chunk), [[zeros] * across] * height)
            target = f.results + row * row_size + block * (across * size)
            for i, tile_row in enumerate(sums):
                for j, sum_ in enumerate(tile_row):
                    self.add_results(target + i * row_size + j * size, sum_.value)


def _transposed(rows: list[Vec]) -> list[Vec]:
    """Each round swaps one bit of the row's number with that bit of the lane's."""
    lanes = len(rows)
    for bit in (1 << power for power in range(lanes.bit_length() - 1)):
        low = [lanes + lane - bit if lane & bit else lane for lane in range(lanes)]
        picks = low, [pick + bit for pick in low]
        rows = [rows[row & ~bit].shuffle(picks[bool(row & bit)], rows[row | bit]) for row in range(lanes)]
    return rows
