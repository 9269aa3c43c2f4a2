"""The workspace that covers a long input with overlapping pieces; `litejit.runtime.sliding` says when that is exact."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from litejit.delegate import aligned
from litejit.graph.limits import check_shape
from litejit.runtime.sliding import Sliding, with_length
from litejit.runtime.workspace import Repeated, Workspace


class Pieces(Repeated):
    def __init__(self, piece: Workspace, sliding: Sliding, starts: Sequence[int]) -> None:
        super().__init__(piece, len(starts))
        self._starts = starts
        self._lines = [sliding.timelines[tensor.index] for tensor in (*self.plan.inputs, *self.plan.outputs)]
        self._parts = piece.inputs + piece.outputs
        self._wholes = []
        for part, line in zip(self._parts, self._lines, strict=True):
            shape = with_length(part.shape, line.axis, part.shape[line.axis] + starts[-1] // line.stride)
            check_shape(shape, part.dtype, "an input or output")
            self._wholes.append(aligned.zeros(shape, part.dtype))
        self.inputs, self.outputs = self._wholes[:1], self._wholes[1:]

    def _turns(self) -> Iterator[None]:
        # Without the leading axes of size 1, so that time comes first.
        (source, piece, _), *results = (
            (whole[(0,) * line.axis], part[(0,) * line.axis], line)
            for whole, part, line in zip(self._wholes, self._parts, self._lines, strict=True)
        )
        for start in self._starts:
            piece[...] = source[start : start + len(piece)]
            yield
            for whole, part, line in results:
                # The margin at the far end is written too, for the next piece to replace.
                first, skipped = start // line.stride, line.margin if start else 0
                whole[first + skipped : first + len(part)] = part[skipped:]
