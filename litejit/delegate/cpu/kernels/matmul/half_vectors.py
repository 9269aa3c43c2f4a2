"""Channel counts such as 8, 24 and 40, which end in half a vector, with no idle lanes.

Each channel gets two lanes, which take neighbouring steps, so that the unit of channels is half a vector. The pairs
are added when the tile is done.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from litejit.codegen.dsl import Ptr, Var, i64
from litejit.codegen.isa import Dot, Sums
from litejit.delegate.cpu.kernels.matmul.layer import Layer
from litejit.graph.frozen import frozen
from litejit.graph.sizes import ceil_div, round_up

JOINING = 4  # instructions to add up the pairs of one vector, with some margin


@frozen
class HalvedDot(Dot):
    """A dot of twice the depth, for tiles that hold all of a layer's channels, which fill `halves` half vectors."""

    halves: int = 1

    def registers(self, pixels: int, vectors: int, steps: int) -> int:
        if vectors != ceil_div(self.halves, 2):
            return sys.maxsize  # which rules out a tile of only some of the channels
        return super().registers(pixels, self.halves, steps)

    def step_cycles(self, pixels: int, vectors: int) -> float:
        return super().step_cycles(pixels, self.halves)

    @contextmanager
    def arranged(self, sums: Sums) -> Iterator[Sums]:
        lanes = sums[0][0].lanes

        def spread(whole: Var, start: int) -> Var:
            picks = [pick for lane in range(start, start + lanes // 2) for pick in (lane, lanes)]
            return Var(whole.value.shuffle(picks, whole.value.like(0)))

        halves = [[spread(row[n // 2], n % 2 * lanes // 2) for n in range(self.halves)] for row in sums]
        yield halves
        for row, parts in zip(sums, halves, strict=True):
            for vector, whole in enumerate(row):
                low, high = parts[2 * vector].value, parts[min(2 * vector + 1, len(parts) - 1)].value
                whole.value = low.shuffle(range(0, 2 * lanes, 2), high) + low.shuffle(range(1, 2 * lanes, 2), high)

    def multiply(self, sums: Sums, inputs: Sequence[Ptr], weights: Ptr, steps: int) -> None:
        half, stride = sums[0][0].lanes // 2, round_up(self.halves, 2)
        for step in range(steps):
            vectors = [self.load_weights(weights, step * stride + n, half) for n in range(self.halves)]
            for source, row in zip(inputs, sums, strict=True):
                x = (source + step * self.group_size).load(i64).splat(half).view(self.inputs)
                for sum_, w in zip(row, vectors, strict=True):
                    sum_.value = self.accumulate(sum_.value, x, w)


def halved(dot: Dot, layer: Layer, lanes: int) -> Dot:
    """The halved form of a plain dot where that is faster, and otherwise the dot itself."""
    depth, channels = layer.group_depth, layer.group_channels
    if not dot.by_vector or dot.limit or dot.group_size != 4 or depth % (2 * dot.depth):
        return dot
    halves, steps = ceil_div(channels, lanes // 2), layer.weights.columns // dot.depth
    # One whole vector wastes no lane, but needs a load for every dot, which halving also cures.
    if halves not in (1, 2, 3, 5) or steps / 2 <= JOINING * ceil_div(halves, 2):
        return dot
    return HalvedDot(**vars(replace(dot, depth=2 * dot.depth)), halves=halves)
