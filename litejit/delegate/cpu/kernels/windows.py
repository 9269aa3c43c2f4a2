"""STABLEHLO_GATHER: a window of the operand for each start that the indices give."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from litejit.codegen.dsl import Function, Type, i64
from litejit.codegen.isa import Isa
from litejit.delegate.common.context import Context
from litejit.delegate.common.views import Axis, View, merge
from litejit.delegate.cpu.kernels.loops import ONCE, Nest, flatten
from litejit.delegate.cpu.kernels.movement.copy import Copy
from litejit.delegate.cpu.kernels.movement.step import change_between
from litejit.delegate.cpu.kernels.movement.tiling import choose
from litejit.delegate.cpu.kernels.rules import lowers
from litejit.delegate.cpu.steps import Call, Kernel, Locator, NodeStep, Step
from litejit.graph import Node
from litejit.graph.frozen import frozen
from litejit.ops.stablehlo.indexing import Gather

_MOST_AXES = 6  # of the operand and of the output, so that the arguments fit in a call


@frozen
class Windows(Kernel):
    index: Type
    rank: int  # coordinates in each start
    loops: int  # over the batch
    copy: Copy

    def emit(self, k: Function, isa: Isa) -> None:
        source, indices, target, step = k.pointer(), k.pointer(), k.pointer(), k.integer()
        axes = [(k.integer(), k.integer()) for _ in range(self.rank)]
        with Nest(k, [1] * self.loops).walk(indices, target) as (start, window):
            for number, (last, stride) in enumerate(axes):
                source += (start + number * step).load(self.index).to(i64).clamp(0, last) * stride
            self.copy.move(k, isa, source, window)


class WindowsStep(NodeStep):
    """Rows are the first axis of the batch."""

    label = "gather windows"

    def __init__(self, node: Node[Gather], context: Context) -> None:
        super().__init__(node)
        op, windows, size = node.op, node.op.windows(node), node.output.dtype.itemsize
        x, indices, y = map(View.of, (node.input(0), node.input(1), node.output))
        index_strides = [*indices.strides, 0]
        step = index_strides.pop(op.index_vector_dim)
        pairs = zip(index_strides, windows.batch_axes, strict=False)
        self._batch = merge(Axis(y.shape[at], stride, y.strides[at]) for stride, at in pairs) or [ONCE]
        kept = zip(windows.kept_axes, op.offset_dims, strict=True)
        window = merge([*(Axis(y.shape[at], x.strides[axis], y.strides[at]) for axis, at in kept), Axis(size, 1, 1)])
        tiling, change = choose(tuple(window), context.isa), change_between(node.input(), node.output, context)
        limits = [(x.shape[axis] - op.slice_sizes[axis], x.strides[axis]) for axis in op.start_index_map]
        copy = Copy(tiling.widths, tiling.tile, change)
        self._kernel = Windows(context.stored(node.input(1)), len(limits), len(self._batch), copy)
        self._before, self._after = (step, *(number for pair in limits for number in pair)), tiling.arguments
        self.rows, self.cycles = self._batch[0].count, tiling.cycles * node.output.nbytes + 4 * node.input(1).size

    def calls(self, rows: range, columns: range, at: Locator) -> Iterator[Call]:
        (outer, *inner), node = self._batch, self.node
        places = (
            at(node.input()),
            at(node.input(1)) + rows.start * outer.source,
            at(node.output) + rows.start * outer.target,
        )
        loops = flatten([outer._replace(count=len(rows)), *inner])
        yield Call(self._kernel, (*places, *self._before, *loops, *self._after))


def _refusal(node: Node) -> str | None:
    axes = max(len(node.input().shape), len(node.output.shape))
    return f"it has more than {_MOST_AXES} axes" if axes > _MOST_AXES else None


@lowers(Gather, refusal=_refusal)
def _lower(nodes: Sequence[Node], context: Context) -> list[Step]:
    return [WindowsStep(nodes[0], context)]
