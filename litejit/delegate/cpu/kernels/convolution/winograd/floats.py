"""The outputs of Winograd's method in floats, with a check of each tile's accuracy."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import reduce
from itertools import islice, product

from litejit import ops
from litejit.codegen.dsl import Ptr, Var, Vec, f32, fma, i32, maximum, minimum
from litejit.codegen.isa import Sums
from litejit.delegate.cpu.kernels.convolution.winograd.kernels import Image, Outputs, Tile
from litejit.delegate.cpu.kernels.convolution.winograd.transforms import TAPS
from litejit.delegate.cpu.kernels.matmul.packed import Block
from litejit.delegate.cpu.kernels.reduction.batches import reduce_each
from litejit.graph import Node
from litejit.graph.frozen import frozen
from litejit.ops.fused import Fused

# An output's error is about 3e-7 of the root of the sum of its tile's squared products, and seldom ten times that. On
# ordinary data that root is about ten times a typical output.
MOST_CANCELLED = 256
_SQUARED_SAFELY = 1e-15, 1e15  # the magnitudes between which those squares neither vanish nor overflow


def saturation(nodes: Sequence[Node]) -> float:
    """The least magnitude at which one of the nodes saturates."""
    bounds = [node.op.bounds(node) for node in nodes if isinstance(node.op, Fused | ops.Clamp)]
    bounds += [node.op.output_range for node in nodes if node.op.output_range]
    return min(max(-low, high) for low, high in bounds)


def _exceeds(values: Vec, limit: Vec) -> Vec:
    """Whether any lane is greater, or NaN."""
    return (values <= limit).select(values.like(0).view(i32), 1).reduce(operator.or_) > 0


def _least_of_largest(vectors: Sequence[Vec]) -> Vec:
    """The least, over the vectors, of the largest magnitude in each."""
    lanes, magnitudes = len(vectors[0]), [abs(vector) for vector in vectors]
    groups = ((magnitudes[start : start + lanes] * lanes)[:lanes] for start in range(0, len(vectors), lanes))
    return reduce(minimum, (reduce_each(group, maximum) for group in groups)).reduce(minimum)


@frozen
class FloatOutputs(Outputs):
    """The transforms mix a patch's values, so each output's error is in proportion to the products of the whole tile,
    even those of inputs that its window misses. A tile is therefore summed again, directly from the input and
    the blocks' own weights, unless

        sqrt(the sum over its places of product²)  <=  MOST_CANCELLED * min(weakest, ceiling)

    in every channel. `weakest` is the least, over the tile's pixels, of a pixel's largest |sum| among the channels of
    one vector. Any vector will do, so it is found again only when the last one's is too small. A NaN, an infinity and
    an overflow fail the test too.
    """

    ceiling: float  # no result is larger, however large the sums are

    def _summing(self, image: Image, tile: Tile, width: int) -> Callable[[Block, Sums], None]:
        k = tile.row.k
        limit = Var(k.constant(f32, -1))

        def add_sums(block: Block, sums: Sums) -> None:
            bias = sums[0][0].value
            values, energy = self._transformed(tile.places + 4 * block.output, bias, width)
            for (sum_,), value in zip(sums, values, strict=True):
                sum_.value = value
            with k.when(_exceeds(energy, limit.value)):
                limit.value = self._limit(values)
                with k.when(_exceeds(energy, limit.value)):
                    self._sum_directly(image, tile, block, bias, sums, width)

        return add_sums

    def _transformed(self, places: Ptr, bias: Vec, width: int) -> tuple[list[Vec], Vec]:
        """The tile's sums, and the sum of its squared products."""
        transform, squares = self.transform, [Var(bias.like(0)) for _ in range(2)]

        def load(y: int, x: int) -> Vec:
            place = places + (y * transform.patch + x) * 4 * self.epilogue.layout.channels
            (place + self.tile_size).prefetch()
            value = place.load(f32, len(bias))
            squares[x % 2].value = fma(value, value, squares[x % 2].value)
            return value + bias if y == x == 1 else value  # this place counts once in every output

        rows = islice(transform.both_ways(transform.backward, load), self.height)
        return [value for outputs in rows for value in outputs[:width]], squares[0].value + squares[1].value

    def _limit(self, sums: Sequence[Vec]) -> Vec:
        """The square of the test's right side, or -1, which nothing meets, where squares could have vanished."""
        least, most = _SQUARED_SAFELY
        weakest = minimum(_least_of_largest(sums), min(self.ceiling, most))
        root = weakest * MOST_CANCELLED
        return ((weakest >= least) | weakest.equals(0)).select(root * root, -1)

    def _sum_directly(self, image: Image, tile: Tile, block: Block, bias: Vec, sums: Sums, width: int) -> None:
        k, lanes, depth, stride = bias.k, len(bias), self.depth, self.transform.stride
        (top, left), pixels = image.corner(tile), list(product(range(self.height), range(width)))
        for (sum_,) in sums:
            sum_.value = bias
        with k.loop(TAPS) as row, k.loop(TAPS) as column:
            inside = [image.holds(top + row + y * stride, left + column + x * stride) for y, x in pixels]
            with k.loop(depth) as channel:
                weights = (block.weights + ((row * TAPS + column) * depth + channel) * (4 * lanes)).load(f32, lanes)
                inputs = image.onward(top + row, left + column, channel)
                for (sum_,), (y, x), held in zip(sums, pixels, inside, strict=True):
                    value = image.load(image.padded(inputs.at(y * stride, x * stride), held), None)
                    sum_.value = fma(weights, value, sum_.value)
