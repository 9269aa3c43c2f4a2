"""BATCH_MATMUL, elementwise nodes, SOFTMAX and BATCH_MATMUL become one node that reads its operands in place."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from litejit import ops
from litejit.graph import Graph, Node, Shape, Tensor
from litejit.graph.frozen import frozen
from litejit.ops.dtypes import FLOAT32, INT8
from litejit.passes.masking import Counted, Mask
from litejit.passes.matching import Fusion, is_reshape, sole_reader
from litejit.passes.regions import order_of, transpose
from litejit.passes.strides import Irregular, Layout, Trace, is_view, only_stride, relinked, require, rows_of, traces

MOST_ROWS = 2**20  # of queries in all heads, each of which has its entry in a table
MOST_DEPTH = 1024
LEAST_DEPTH = 4
FEW_ROWS = 8  # of a float product, as a token's grouped heads make, up to which the values may lie by columns
_MOST_MASKS = 3
_MOST_BETWEEN = 12  # nodes between the softmax and either product


class Access(NamedTuple):
    """How one of the node's tensors is read or written. Positions count elements."""

    tensor: Tensor  # as `nodes` know it
    starts: np.ndarray  # of each query's row; for keys and values, of each head's first row
    stride: int  # for keys and values, from row to row; for a mask, from key to key
    nodes: tuple[Node, ...] = ()  # elementwise, for the values as they are read
    by_columns: bool = False  # as in a transposed cache: keys are neighbours, and `stride` is from channel to channel


@frozen(eq=False, kw_only=True)
class Attention(Fusion):
    """weighing(softmax(adjustments(scoring(queries, keys), masks)), values), for each head.

    Its inputs are those of `reads`, and then, in a bucket's graph, the tensor with the number of keys at `count_place`.
    """

    name = "ATTENTION"
    reads: tuple[Access, ...]  # the queries, the keys, the values and any masks
    writes: Access
    scoring: Node
    adjustments: tuple[Node, ...]
    softmax: Node
    weighing: Node
    values_input: int  # of `weighing`
    count_place: int | None
    requantized: bool  # every reader of its float result rounds it to 8 bits


def find_attention(graph: Graph, node: Node) -> list[Node] | None:
    """The match whose softmax is `node`."""
    softmax = node.op.whole(node) if isinstance(node.op, Counted) else node
    if not isinstance(softmax.op, ops.Softmax) or not 0 < softmax.op.beta < np.inf:
        return None
    try:
        return _Matcher(graph, node, softmax).nodes()
    except Irregular:
        return None


class _Matcher:
    def __init__(self, graph: Graph, node: Node, softmax: Node) -> None:
        self._graph, self._node, self._softmax = graph, node, softmax
        self._counted = node.op if isinstance(node.op, Counted) else None
        self._helpers: list[Node] = []  # copies of the operands whose rows are not runs of memory

    def nodes(self) -> list[Node]:
        scoring, between = self._scoring()
        *batch, queries, keys = scoring.output.shape
        heads, depth = math.prod(batch), scoring.op.depth(scoring)
        require(self._softmax.output.shape[-1] == keys and heads * queries <= MOST_ROWS)
        weighing, side = self._weighing((heads, queries, keys))
        width = weighing.output.size // (heads * queries)
        require(min(depth, width) >= LEAST_DEPTH and max(depth, width) <= MOST_DEPTH)

        adjustments, masks = self._adjustments(scoring.output, between, keys)
        swapped = not weighing.op.adj_x if side else weighing.op.adj_y
        few = queries <= FEW_ROWS and scoring.output.dtype == FLOAT32
        reads = (
            self._operand(scoring, 0, scoring.op.adj_x, by_head=False),
            self._operand(scoring, 1, not scoring.op.adj_y),
            self._operand(weighing, 1 - side, swapped, masked=True, columns=few),
            *masks,
        )
        writes, copy = self._result(weighing.output, swapped=side == 1)
        op = Attention(
            reads=reads,
            writes=writes,
            scoring=scoring,
            adjustments=adjustments,
            softmax=self._softmax,
            weighing=weighing,
            values_input=1 - side,
            count_place=self._counted.place if self._counted else None,
            requantized=self._is_requantized(weighing.output),
        )
        inputs = (*(access.tensor for access in reads), *self._node.inputs[len(self._softmax.inputs) :])
        return [*self._helpers, Node(op, inputs, (writes.tensor,)), *copy]

    def _is_product(self, node: Node) -> bool:
        dtype = self._softmax.input().dtype
        if not isinstance(node.op, ops.BatchMatmul) or len(node.operands) != 2 or node.op.stateful(node):
            return False
        tensors = (*node.operands, node.output, self._softmax.output)
        whole = dtype == FLOAT32 or all(x.quantization and not x.quant.per_channel for x in tensors)
        return dtype in (FLOAT32, INT8) and whole and all(x.dtype == dtype and not x.bits for x in tensors)

    def _scoring(self) -> tuple[Node, list[Node]]:
        """The first product, and the nodes from there to the softmax."""

        def back(tensor: Tensor, later: list[Node]) -> Iterator[tuple[Node, list[Node]]]:
            node, like = self._graph.producers.get(tensor), self._softmax.input()
            if (
                not node
                or not sole_reader(self._graph, tensor)
                or (tensor.size, tensor.dtype) != (like.size, like.dtype)
            ):
                return
            if self._is_product(node):
                yield node, later
            elif len(later) < _MOST_BETWEEN and not node.op.stateful(node):
                for x in node.operands if is_reshape(node) or isinstance(node.op, ops.Elementwise) else ():
                    yield from back(x, [node, *later])

        for found in back(self._softmax.input(), []):
            return found
        raise Irregular

    def _adjustments(self, scores: Tensor, nodes: Sequence[Node], keys: int) -> tuple[tuple[Node, ...], list[Access]]:
        chain: list[Node] = []
        masks: list[Access] = []
        link = scores
        for node in nodes:
            if not is_reshape(node):
                for x in filter(None, node.inputs):
                    if x is not link and not (x.constant and x.size == 1):
                        layout = Layout.dense(x.size).broadcast(x.shape, node.output.shape)
                        masks.append(Access(x, *rows_of(layout, (link.size // keys, keys), repeats=True)))
                chain.append(relinked(node, link, chain[-1].output if chain else scores))
            link = node.output
        require(len({mask.tensor for mask in masks}) == len(masks) <= _MOST_MASKS)
        return tuple(chain), masks

    def _weighing(self, shape: Shape) -> tuple[Node, int]:
        """The second product, and which of its inputs the probabilities are."""
        tensor, layout = self._softmax.output, Layout.dense(math.prod(shape))
        for _ in range(_MOST_BETWEEN):
            if (node := sole_reader(self._graph, tensor)) is None:
                break
            if self._is_product(node):
                side = node.inputs.index(tensor)
                swapped = not node.op.adj_y if side else node.op.adj_x
                matrices = _swap(tensor.shape) if swapped else tensor.shape
                layout = layout.transposed(tensor.shape, _swapping(tensor)) if swapped else layout
                require(layout == Layout.dense(tensor.size) and matrices[-2:] == shape[-2:])
                require(math.prod(node.output.shape[:-2]) == shape[0])
                return node, side
            if not self._hides_keys(node, shape[-1]):
                require(is_reshape(node) or order_of(node))
                layout = layout.after(node, node.output)
            tensor = node.output
        raise Irregular

    def _hides_keys(self, node: Node | None, keys: int) -> bool:
        """Whether it only clears what lies past the count of keys, where the kernel does not read."""
        if node is None or self._counted is None or not isinstance(node.op, Mask):
            return False
        return not node.op.reach and node.input().shape == node.output.shape and node.output.shape[node.op.axis] == keys

    def _operand(
        self, product: Node, side: int, swapped: bool, by_head: bool = True, masked: bool = False, columns: bool = False
    ) -> Access:
        """As [heads, rows, depth]; `swapped` if the product has its last two axes the other way round."""
        x = product.input(side)
        if masked and self._hides_keys(mask := self._graph.producers.get(x), self._softmax.output.shape[-1]):
            assert mask
            x = mask.input()
        own = _swap(x.shape) if swapped else x.shape
        shape = (*product.output.shape[:-2], *own[-2:])

        def access(trace: Trace, swap: bool) -> Access:
            layout = (trace.layout.transposed(x.shape, _swapping(x)) if swap else trace.layout).broadcast(own, shape)
            if not by_head:
                return Access(trace.source, *rows_of(layout, shape), trace.nodes)
            heads, rows, row = layout.axes((math.prod(shape[:-2]), *shape[-2:]))
            if columns and only_stride(rows) == 1:
                return Access(trace.source, layout.starts(heads), only_stride(row), trace.nodes, by_columns=True)
            require(only_stride(row) == 1)
            return Access(trace.source, layout.starts(heads), only_stride(rows), trace.nodes)

        for trace in traces(self._graph, x):
            with suppress(Irregular):
                return access(trace, swapped)
        copy = replace(x, shape=own, index=-1, signature=None)
        self._helpers.append(transpose(x, _swapping(x), copy))
        return access(Trace(copy, Layout.dense(copy.size)), False)

    def _result(self, y: Tensor, swapped: bool) -> tuple[Access, list[Node]]:
        """The latest tensor that can be written in place of the product's, or else a new one and a copy from it."""
        path: list[Node] = []
        while len(path) < _MOST_BETWEEN and (node := sole_reader(self._graph, path[-1].output if path else y)):
            if not is_reshape(node) and not order_of(node):
                break
            path.append(node)
        shape = _swap(y.shape) if swapped else y.shape
        for length in range(len(path), -1, -1):
            with suppress(Irregular):
                layout = Layout.dense(y.size)
                for node in reversed(path[:length]):
                    if order := order_of(node):
                        layout = layout.transposed(node.output.shape, np.argsort(order).tolist())
                layout = layout.transposed(y.shape, _swapping(y)) if swapped else layout
                return Access(path[length - 1].output if length else y, *rows_of(layout, shape)), []
        own = replace(y, shape=shape, index=-1, signature=None)
        return Access(own, *rows_of(Layout.dense(y.size), shape)), [transpose(own, _swapping(y), y)]

    def _is_requantized(self, y: Tensor) -> bool:
        for _ in range(_MOST_BETWEEN):
            node = sole_reader(self._graph, y)
            if node is None or not is_view(node) or len(node.outputs) > 1:
                return bool(node and isinstance(node.op, ops.Weighted) and node.op.quantizes_input(node))
            y = node.output
        return False


def _swap(shape: Shape) -> Shape:
    return (*shape[:-2], shape[-1], shape[-2])


def _swapping(tensor: Tensor) -> Shape:
    return _swap(tuple(range(len(tensor.shape))))
