"""A warp's share of a matrix product on the tensor cores, and the order of the weights that it reads.

A sum does not mind the order of its terms, and a channel may be any row of a tile. So each lane takes 8 or 16
neighbouring bytes of a patch at a step, and two tiles are dealt out such that each lane ends up with four neighbouring
channels. A load then fills just the registers that the instruction takes, and nothing passes between lanes.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from litejit.codegen.dsl import Ptr, Type, Var, Vec, concat, i32, u32
from litejit.codegen.dsl.gpu import WARP, WIDEST_ACCESS, Thread, lanes_of, vector_of
from litejit.codegen.isa.ptx import PTX, MatrixUnit
from litejit.delegate.cuda import costs
from litejit.delegate.cuda.kernels.indexing import unravel, vector_lanes
from litejit.delegate.cuda.kernels.output_stage import OutputStage
from litejit.delegate.cuda.program import Grid
from litejit.delegate.cuda.steps import Kernel

TILE_CHANNELS, TILE_PATCHES = 16, 8
FRAGMENT = WARP * WIDEST_ACCESS  # bytes, of the weights of one instruction
_ONES = 0x01010101


@dataclass(frozen=True)
class Product:
    unit: MatrixUnit
    turns: int  # instructions for a tile at a step, 1 or 2, which each take two words of a lane's depth
    steps: int
    tiles: int  # in a group of channels: 1 or 2
    groups: int
    # With x for the inputs and w for the weights, sum (x - z_x) (w - z_w) needs these unless the bias can hold them.
    input_sums: bool = False  # z_w * sum x
    weight_sums: bool = False  # z_x * sum w

    @property
    def lane_depth(self) -> int:
        return 8 * self.turns // self.unit.inputs.size

    @property
    def depth(self) -> int:
        return self.steps * 4 * self.lane_depth

    @property
    def lane_channels(self) -> int:
        return 2 * self.tiles

    @property
    def channels(self) -> int:
        return self.groups * self.tiles * TILE_CHANNELS

    @property
    def fragments(self) -> int:
        """Of a group at a step."""
        return self.tiles * self.turns

    @property
    def size(self) -> int:
        """The bytes of a packed matrix."""
        return self.groups * self.steps * self.fragments * FRAGMENT

    def pack(self, matrices: np.ndarray, zero: int) -> np.ndarray:
        """[matrix, channel, depth] as [matrix, group, step, tile, turn, lane, word]. Spare weights are `zero`."""
        spare = (0, 0), (0, self.channels - matrices.shape[1]), (0, self.depth - matrices.shape[2])
        padded = np.pad(matrices.astype(self.unit.weights.dtype), spare, constant_values=zero)
        words = np.ascontiguousarray(padded).view(np.uint32)
        # A channel is (group, g, tile, half), and a word of the depth is (step, t, turn, second).
        split = words.reshape(-1, self.groups, 8, self.tiles, 2, self.steps, 4, self.turns, 2)
        return split.transpose(0, 1, 5, 3, 7, 2, 6, 8, 4)

    def fragment(self, k: Thread, matrix: Ptr, group: Vec, step: int | Vec, number: int | Vec) -> Ptr:
        """Where this lane's words lie."""
        first = matrix + (group * (self.steps * self.fragments * WARP) + k.lane) * WIDEST_ACCESS
        return first + (step * self.fragments + number) * FRAGMENT

    def load_weights(self, k: Thread, matrix: Ptr, groups: Sequence[Vec], step: int | Vec) -> list[Vec]:
        places = (self.fragment(k, matrix, group, step, at) for group in groups for at in range(self.fragments))
        return [place.load(u32, 4) for place in places]

    def first_channel(self, k: Thread, group: Vec) -> Vec:
        """Of this lane's sums."""
        return (group * 8 + k.lane // 4) * self.lane_channels

    def step_cycles(self, bands: int, groups: int) -> float:
        """Of a warp's arithmetic at one step."""
        tiles, passes = groups * self.tiles, self.unit.passes
        products = (bands + self.weight_sums) * (tiles + self.input_sums) * passes
        splitting = (2 * bands + 4 * tiles) * 3 * (passes - 1)
        return self.turns * max(products * costs.MATRIX_PRODUCT, splitting * costs.INSTRUCTION)


def loaded_patches(k: Thread, first: Vec, bands: int) -> list[Vec]:
    """Those that this lane gives to `Sums.add`, of so many bands of eight from `first` on."""
    return [first + k.lane // 4 + TILE_PATCHES * band for band in range(bands)]


def summed_patches(k: Thread, first: Vec, bands: int) -> list[Vec]:
    """Those that it gets from `Sums.results`."""
    return [first + k.lane % 4 * 2 + (TILE_PATCHES * band + second) for band in range(bands) for second in (0, 1)]


class Sums:
    """Of some bands of eight patches by some groups of channels."""

    def __init__(self, k: Thread, product: Product, bands: int, biases: Sequence[Vec]) -> None:
        """`biases` has this lane's channels of each group."""
        self._k, self._product, self._bands = k, product, bands
        zeros = [k.constant(i32, 0)] * 2
        pairs = [lanes_of(bias.part(2 * tile, 2)) for bias in biases for tile in range(product.tiles)]
        # A further tile of ones among the weights gives the sums of the inputs, and the other way round.
        starts = [pairs + [zeros] * product.input_sums] * bands + [[zeros] * len(pairs)] * product.weight_sums
        self._tiles = [[[Var(x) for x in (first, first, second, second)] for first, second in band] for band in starts]

    def add(self, inputs: Sequence[Vec], weights: Sequence[Vec]) -> None:
        """One step, given this lane's depth of each of its patches, and its words of each fragment."""
        unit, turns = self._product.unit, self._product.turns
        ones = self._k.constant(u32, _ONES, 4)
        patches = [*(PTX.convert(x, unit.inputs).view(u32) for x in inputs), ones]
        x, w = ([[*map(unit.operand, lanes_of(words))] for words in side] for side in (patches, [*weights, ones, ones]))
        for turn in range(turns):
            for band, patch in zip(self._tiles, x, strict=False):
                for tile, fragment in zip(band, w[turn::turns], strict=False):
                    unit.accumulate(tile, fragment, patch[2 * turn : 2 * turn + 2])

    def results(self, group: int, constants: Ptr) -> list[Vec]:
        """For each of this lane's patches, the sums of its channels of one group."""
        layout, results = self._product, []

        def channels(band: Sequence[Sequence[Var]], second: int) -> Vec:
            tiles = band[group * layout.tiles : (group + 1) * layout.tiles]
            return vector_of([total.value for tile in tiles for total in tile[second::2]])

        for band in self._tiles[: self._bands]:
            for second in 0, 1:
                sums = channels(band, second)
                if layout.input_sums:
                    sums -= band[-1][second].value * OutputStage.weights_zero(constants)
                if layout.weight_sums:
                    zero = OutputStage.padding(constants).load(layout.unit.inputs).to(i32)
                    sums -= channels(self._tiles[-1], 0) * zero
                results.append(sums)
        return results


@dataclass(frozen=True)
class Pack(Kernel):
    """`Product.pack` for weights that are known only at run time. A thread makes one lane's words of a fragment."""

    product: Product
    type: Type  # of the source
    matrices: int
    channels: int
    depth: int
    transposed: bool  # the source is [matrix, depth, channel]

    @property
    def grid(self) -> Grid:
        return Grid(self.matrices * self.product.size // WIDEST_ACCESS, self.threads)

    def emit(self, k: Thread) -> None:
        source, constants, target = k.pointer(), k.pointer(), k.pointer(written=True)
        layout, type, word = self.product, self.type, 4 // self.product.unit.weights.size
        across, along = (1, self.channels) if self.transposed else (self.depth, 1)
        lanes = 1 if self.transposed else vector_lanes(type, self.depth, word)
        with k.when(k.place < k.rows * self.grid.items):
            counts = layout.groups, layout.steps, layout.tiles, layout.turns, 8, 4
            matrix, group, step, tile, turn, g, t = unravel(k.place, *counts)
            channel = (group * 8 + g) * layout.lane_channels + 2 * tile
            first = (step * 4 + t) * layout.lane_depth + turn * (2 * word)
            start = source + (matrix * (self.channels * self.depth) + channel * across + first * along) * type.size
            zero = OutputStage.weights_zero(constants).to(type).splat(lanes)

            def load(half: int, at: int) -> Vec:
                inside = (channel + half < self.channels) & (first + at < self.depth)
                return k.load_if(inside, start + (half * across + at * along) * type.size, zero)

            places = ((half, at) for lead in (0, word) for half in (0, 1) for at in range(lead, lead + word, lanes))
            values = concat([load(*place) for place in places])
            (target + k.place * WIDEST_ACCESS).store(PTX.convert(values, layout.unit.weights))
