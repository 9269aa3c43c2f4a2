"""How one call's inputs and outputs are covered by runs of a plan."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from litejit.graph import Shape, Tensor
from litejit.graph.sizes import with_size
from litejit.runtime.plan import Request

if TYPE_CHECKING:
    from litejit.passes.sliding import Sliding


class Turn(NamedTuple):
    """One run of the plan. Each list has an entry for each input and then each output."""

    row: int  # the first that it takes of a batch
    rows: int
    starts: Sequence[int]  # its first element
    kept: Sequence[int] = ()  # how many elements from there on an earlier turn has written better


class Route(NamedTuple):
    """The plan runs once for each row of a batch, or for each overlapping piece of a long input."""

    request: Request
    rows: int = 1
    sliding: Sliding | None = None
    pieces: Sequence[int] = ()  # where each begins in the input

    def whole_shape(self, index: int, shape: Shape) -> Shape:
        """The shape for the whole call of the tensor of this index, from its shape in the plan."""
        if self.sliding and (line := self.sliding.timelines.get(index)):
            return with_size(shape, line.axis, shape[line.axis] + self.pieces[-1] // line.stride)
        return batched(shape, self.rows)

    def turns(self, ends: Sequence[Tensor], max_rows: int) -> Iterator[Turn]:
        if self.sliding is None:
            for row in range(0, self.rows, max_rows):
                yield Turn(row, min(max_rows, self.rows - row), [row * tensor.size for tensor in ends])
            return
        lines = [self.sliding.timelines[tensor.index] for tensor in ends]
        lines_and_sizes = [(line, math.prod(x.shape[line.axis + 1 :])) for line, x in zip(lines, ends, strict=True)]
        for start in self.pieces:
            kept = [line.margin * size for line, size in lines_and_sizes] if start else []
            yield Turn(0, 1, [start // line.stride * size for line, size in lines_and_sizes], kept)


def batched(shape: Shape, rows: int) -> Shape:
    """The shape of that many tensors, one after the other."""
    return shape if rows == 1 else (rows * math.prod(shape[:1]), *shape[1:])
