"""BATCH_MATMUL, elementwise nodes, SOFTMAX and BATCH_MATMUL become one node that reads its operands in place."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from litejit import ops
from litejit.graph import Graph, Node, Shape, Tensor, is_scalar
from litejit.graph.frozen import frozen
from litejit.ops.dtypes import FLOAT32, INT8, INT16
from litejit.passes.masking import Counted, Mask
from litejit.passes.matching import Fusion, is_formula, is_reordering, sole_reader
from litejit.passes.max_subtraction import find_shifts
from litejit.passes.nodes import transpose
from litejit.passes.regions import order_of
from litejit.passes.strides import Irregular, Layout, Trace, is_view, only_stride, relinked, require, rows_of, traces

MOST_ROWS = 2**20  # of queries in all heads, each of which has its entry in a table
MOST_DEPTH = 1024
LEAST_DEPTH = 4
FEW_ROWS = 8  # of a float product, as a token's grouped heads make, up to which the values may lie by columns
_INT16_DEPTH, _INT16_KEYS = 256, 2**15  # up to which its sums fit in 32 bits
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
    """weighing(softmax(shifts(adjustments(scoring(queries, keys), masks))), values), for each head.

    Its inputs are those of `reads`, and then, in a bucket's graph, the tensor with the number of keys at `count_place`.
    """

    name = "ATTENTION"
    reads: tuple[Access, ...]  # the queries, the keys, the values and any masks
    writes: Access
    shape: Shape  # the heads, and the queries and the keys of each
    scoring: Node
    keys_input: int  # of `scoring`
    adjustments: tuple[Node, ...]
    shifts: tuple[Node, ...]  # elementwise, such as a SUB, from the two tensors `shifted` to the softmax's input
    shifted: tuple[Tensor, ...]  # the adjusted scores, and the greatest of each row
    softmax: Node
    weighing: Node
    values_input: int  # of `weighing`
    count_place: int | None
    requantized: bool  # every reader of its float result rounds it to 8 bits


def find_attention(graph: Graph, node: Node) -> list[Node] | None:
    """The match whose softmax is `node`."""
    softmax = node.op.whole(node) if isinstance(node.op, Counted) else node
    if not isinstance(softmax.op, ops.Softmax) or not 0 < softmax.op.beta < 2.0**127:  # times log2(e), in float32
        return None
    for keys_input in 1, 0:
        with suppress(Irregular):
            return _Matcher(graph, node, softmax).nodes(keys_input)
    return None


class _Matcher:
    """Rows are counted as the first product makes them, head by head. Transposes may give later nodes another order."""

    def __init__(self, graph: Graph, node: Node, softmax: Node) -> None:
        self._graph, self._node, self._softmax = graph, node, softmax
        self._counted = node.op if isinstance(node.op, Counted) else None
        self._keys = softmax.output.shape[-1]
        self._helpers: list[Node] = []  # copies of the operands whose rows are not runs of memory

    def nodes(self, keys_input: int) -> list[Node]:
        shifts, shifted = find_shifts(self._graph, self._softmax.input())
        scoring, between = self._scoring(shifted[0])
        scores, dtype = scoring.output, scoring.output.dtype
        *batch, queries, keys = scores.shape if keys_input else _swap(scores.shape)
        heads, depth = math.prod(batch), scoring.op.depth(scoring)
        require(keys == self._keys and heads * queries <= MOST_ROWS)
        require(dtype != INT16 or (depth <= _INT16_DEPTH and keys <= _INT16_KEYS))

        places = Layout.dense(scores.size)  # of a tensor's elements, among the rows
        places = places if keys_input else places.transposed(_swap(scores.shape), _swapping(scores))
        adjustments, masks, places = self._adjustments(scores, between, places)
        self._rows(places)
        weighing, side, order = self._weighing(places)
        width = weighing.output.size // (heads * queries)
        require(min(depth, width) >= LEAST_DEPTH and max(depth, width) <= MOST_DEPTH)
        owners = order.reshape(heads, queries) // weighing.output.shape[side - 2]  # the second product's heads
        require((owners == owners[:, :1]).all())

        few = queries <= FEW_ROWS and dtype == FLOAT32
        values = self._operand(weighing, 1 - side, masked=True, columns=few, along_depth=False)
        reads = (
            self._operand(scoring, 1 - keys_input, by_head=False),
            self._operand(scoring, keys_input),
            values._replace(starts=values.starts[owners[:, 0]]),
            *masks,
        )
        writes, copy = self._result(weighing.output, swapped=side == 1)
        op = Attention(
            reads=reads,
            writes=writes._replace(starts=writes.starts[order]),
            shape=(heads, queries, keys),
            scoring=scoring,
            keys_input=keys_input,
            adjustments=adjustments,
            shifts=shifts,
            shifted=shifted,
            softmax=self._softmax,
            weighing=weighing,
            values_input=1 - side,
            count_place=self._counted.place if self._counted else None,
            requantized=self._is_requantized(weighing.output),
        )
        inputs = (*(access.tensor for access in reads), *self._node.inputs[len(self._softmax.inputs) :])
        return [*self._helpers, Node(op, inputs, (writes.tensor,)), *copy]

    def _rows(self, places: Layout) -> np.ndarray:
        """The number of each row along the last axis, which must be all of one query's keys, in order."""
        starts, _ = rows_of(places, (math.prod(count for count, _ in places.factors) // self._keys, self._keys))
        return starts // self._keys

    def _is_product(self, node: Node) -> bool:
        dtype = self._softmax.input().dtype
        if not isinstance(node.op, ops.BatchMatmul) or len(node.operands) != 2 or node.op.stateful(node):
            return False
        tensors = (*node.operands, node.output, self._softmax.output)
        if dtype not in (FLOAT32, INT8, INT16) or any(x.dtype != dtype or x.bits for x in tensors):
            return False
        whole = dtype == FLOAT32 or all(x.quantization and not x.quant.per_channel for x in tensors)
        return whole and not (dtype == INT16 and any(x.quant.zero_point for x in tensors))

    def _scoring(self, last: Tensor) -> tuple[Node, list[Node]]:
        """The first product, and the nodes from there to `last`."""

        def back(tensor: Tensor, later: list[Node]) -> Iterator[tuple[Node, list[Node]]]:
            node = self._graph.producers.get(tensor)
            if not node or tensor.size != last.size or (later and not sole_reader(self._graph, tensor)):
                return
            if self._is_product(node):
                yield node, later
            elif len(later) < _MOST_BETWEEN and (is_reordering(node) or is_formula(node)):
                for x in node.operands:
                    yield from back(x, [node, *later])

        for found in back(last, []):
            return found
        raise Irregular

    def _adjustments(
        self, scores: Tensor, nodes: Sequence[Node], places: Layout
    ) -> tuple[tuple[Node, ...], list[Access], Layout]:
        """The elementwise ones among the nodes, what else they read, and the places of the last one's elements."""
        chain: list[Node] = []
        masks: list[Access] = []
        link = scores
        for node in nodes:
            if is_reordering(node):
                places = places.after(node, node.output)
            else:
                for x in filter(None, node.inputs):
                    if x is not link and not is_scalar(x):
                        layout = Layout.dense(x.size).broadcast(x.shape, node.output.shape).ordered_by(places)
                        masks.append(Access(x, *rows_of(layout, (link.size // self._keys, self._keys), repeats=True)))
                chain.append(relinked(node, link, chain[-1].output if chain else scores))
            link = node.output
        require(len({mask.tensor for mask in masks}) == len(masks) <= _MOST_MASKS)
        return tuple(chain), masks, places

    def _weighing(self, places: Layout) -> tuple[Node, int, np.ndarray]:
        """The second product, which of its inputs the probabilities are, and which of its rows each of ours is."""
        tensor = self._softmax.output
        for _ in range(_MOST_BETWEEN):
            if (node := sole_reader(self._graph, tensor)) is None:
                break
            if self._is_product(node):
                side = node.inputs.index(tensor)
                require(node.op.depth(node) == self._keys)
                require(math.prod(node.output.shape[:-2]) == math.prod(tensor.shape[:-2]))
                swapped = _lies_across(node, side)
                places = places.transposed(tensor.shape, _swapping(tensor)) if swapped else places
                return node, side, np.argsort(self._rows(places))
            if not self._hides_keys(node, self._keys):
                require(is_reordering(node))
                places = places.after(node, node.output)
            tensor = node.output
        raise Irregular

    def _hides_keys(self, node: Node | None, keys: int) -> bool:
        """Whether it only clears what lies past the count of keys, where the kernel does not read."""
        if node is None or self._counted is None or not isinstance(node.op, Mask):
            return False
        return not node.op.reach and node.input().shape == node.output.shape and node.output.shape[node.op.axis] == keys

    def _operand(
        self,
        product: Node,
        side: int,
        by_head: bool = True,
        masked: bool = False,
        columns: bool = False,
        along_depth: bool = True,
    ) -> Access:
        """As [heads, rows, channels], where the channels are the product's depth, or else its rows are."""
        swapped = _lies_across(product, side) == along_depth
        x = product.input(side)
        if masked and self._hides_keys(mask := self._graph.producers.get(x), self._keys):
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
            if not is_reordering(node):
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


def _lies_across(product: Node[ops.BatchMatmul], side: int) -> bool:
    """Whether an operand has its depth along its last axis but one."""
    return not product.op.adj_y if side else product.op.adj_x


def _swap(shape: Shape) -> Shape:
    return (*shape[:-2], shape[-1], shape[-2])


def _swapping(tensor: Tensor) -> Shape:
    return _swap(tuple(range(len(tensor.shape))))
