"""The workspaces that cover a long input with overlapping pieces; `litejit.runtime.sliding` says when that is exact."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from litejit import ops
from litejit.delegate import aligned
from litejit.graph import Module
from litejit.graph.limits import check_shape
from litejit.graph.sizes import with_size
from litejit.passes.specialize import specialize
from litejit.runtime.locks import PLANNING
from litejit.runtime.sliding import Sliding
from litejit.runtime.workspace import Repeated, Workspace


class Pieces(Repeated):
    def __init__(self, piece: Workspace, sliding: Sliding, starts: Sequence[int]) -> None:
        super().__init__(piece, len(starts))
        self._starts = starts
        self._lines = [sliding.timelines[tensor.index] for tensor in (*self.plan.inputs, *self.plan.outputs)]
        self._parts = piece.inputs + piece.outputs
        self._wholes = []
        for part, line in zip(self._parts, self._lines, strict=True):
            shape = with_size(part.shape, line.axis, part.shape[line.axis] + starts[-1] // line.stride)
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


class Headed(Workspace):
    """Pieces, and then the few small nodes that need the whole, on the reference."""

    def __init__(self, body: Pieces, head: Module) -> None:
        super().__init__(body.plan, body.rows)
        self._body = body
        with PLANNING:
            self._head = specialize(head, 0, [array.shape for array in body.outputs])
        self.inputs, self.outputs = body.inputs, [aligned.zeros(y.shape, y.dtype) for y in self._head.outputs]

    def run(self) -> None:
        self._body.run()
        try:
            results = ops.run_graph(self._head, self._body.outputs, {})
        except ValueError as error:
            raise RuntimeError(str(error)) from error
        for output, result in zip(self.outputs, results, strict=True):
            output[...] = result
