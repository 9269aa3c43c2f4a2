"""The step of an `Attention` node, and the choice of its arithmetic."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from litejit import ops
from litejit.codegen.dsl import Type, f32, i8, i16, u8
from litejit.codegen.isa import Isa, portable
from litejit.delegate.aligned import LINE
from litejit.delegate.common.context import Context
from litejit.delegate.cpu.kernels.attention import int8, int16
from litejit.delegate.cpu.kernels.attention.floats import Float32Attend, StreamingAttend
from litejit.delegate.cpu.kernels.attention.kernel import PARTS, Attend, Operand
from litejit.delegate.cpu.kernels.attention.packed import PackedAttend
from litejit.delegate.cpu.kernels.attention.rounded import RoundedAttend
from litejit.delegate.cpu.kernels.matmul.dots import pair_dot
from litejit.delegate.cpu.kernels.reduction.byte_softmax import RowSoftmax
from litejit.delegate.cpu.kernels.reduction.softmax import Int16Softmax
from litejit.delegate.cpu.kernels.rules import lowers
from litejit.delegate.cpu.steps import Address, Call, Locator, NodeStep, Step, constant
from litejit.delegate.formulas import fusion
from litejit.delegate.formulas.fusion import FusedChain
from litejit.graph import Node, Tensor
from litejit.graph.sizes import ceil_div, round_up
from litejit.ops.dtypes import FLOAT32, INT8, INT16, UINT8
from litejit.passes.attention import FEW_ROWS, Attention

FEW_QUERIES = 2  # for each head, up to which packing the keys and values would cost more than it saves


def size_class(queries: int) -> tuple[bool, bool]:
    """Of the number of a head's queries, all that decides whether its keys and values are read in place."""
    return queries <= FEW_QUERIES, queries <= FEW_ROWS


class AttentionStep(NodeStep):
    """A row of the step is a block of queries, or the shorter last one of a group."""

    def __init__(self, node: Node[Attention], context: Context) -> None:
        super().__init__(node)
        op, isa = node.op, context.isa
        self._op, self._context = op, context
        (_, keys, values, *masks), (_, self._queries, self._keys) = op.reads, op.shape
        self._tensors = {access.tensor: node.input(position) for position, access in enumerate(op.reads)}
        size = node.output.dtype.itemsize

        heads = np.stack([keys.starts, values.starts], 1) * size
        changes = np.flatnonzero(np.diff(heads, axis=0).any(1)) + 1
        sharing = math.gcd(len(heads), *changes.tolist())
        self._group, self._total = sharing * self._queries, len(heads) * self._queries
        by_row = [access.starts * access.tensor.dtype.itemsize for access in (op.reads[0], op.writes, *masks)]
        self._tables = constant(np.stack(by_row, 1)), constant(heads[::sharing])
        self._strides = keys.stride * size, values.stride * size
        self._counts = constant(np.array([self._keys, self._queries], np.int32))

        self._kernel, parameters = self._choose()
        self._parameters, self._sizes = constant(parameters), self._kernel.sizes(isa, self._keys)
        self.scratch = (Tensor("attention", UINT8, (sum(self._part_sizes),)),)
        self._block = self._kernel.block(isa)
        self._blocks = ceil_div(self._group, self._block)
        self.rows = self._total // self._group * self._blocks
        self.least_rows = min(self._blocks, 8)  # each call packs the keys and values anew
        self.macs = self._total * self._keys * sum(operand.depth for operand in self._kernel.operands[1:])
        dot = self._kernel.scoring if isinstance(self._kernel, PackedAttend) else replace(isa.float_dot, cycles=2)
        products = self.macs * dot.cycles / (dot.depth * isa.lanes)
        self.cycles = products * (1.5 if size == 2 else 1) + self._total * (100 + self._keys * (3 if size == 2 else 1))
        self.label = f"attention, {type(self._kernel).__name__.removesuffix('Attend').lower()}, block {self._block}"

    def _choose(self) -> tuple[Attend, np.ndarray]:
        op, isa = self._op, self._context.isa
        if self.node.output.dtype == INT8:
            dots, (method, softmax) = (isa.dot, int8.weighing_dot(op.softmax, isa)), RowSoftmax.of(op.softmax, isa)
            mass = op.scoring.op.depth(op.scoring) * (128 + abs(op.scoring.input(1 - op.keys_input).quant.zero_point))
            scores = int8.product_parameters(op.scoring, op.keys_input, dots[0], isa, mass)
            results = int8.product_parameters(op.weighing, op.values_input, dots[1], isa, int8.MOST_MASS)
            fields = self._fields((int8.byte_for(dots[0]), i8, i8, u8))
            return int8.Int8Attend(*fields, *dots, method), np.concatenate([scores, results, softmax])
        if self.node.output.dtype == INT16:
            normalize, tables = Int16Softmax.of(op.softmax, self._context)
            parameters = *map(int16.product_parameters, (op.scoring, op.weighing)), tables.view(np.uint8)
            kernel = int16.Int16Attend(*self._fields((i16,) * 4), pair_dot(isa), pair_dot(isa), normalize)
            return kernel, np.concatenate(parameters)

        fields, slope = self._fields((f32,) * 4), np.array(op.softmax.op.beta * math.log2(math.e), np.float32)
        (few_queries, few_rows), by_columns = size_class(self._queries), op.reads[2].by_columns
        if few_queries or by_columns or (few_rows and self._group == self._queries):
            rows = ceil_div(self._group, ceil_div(self._group, isa.registers // 4))
            return StreamingAttend(*fields, rows, by_columns), slope
        if op.requantized and _pairs_are_faster(isa):
            return RoundedAttend(*fields, pair_dot(isa), pair_dot(isa)), slope
        return Float32Attend(*fields, isa.float_dot, isa.float_dot), slope

    def _fields(self, types: Sequence[Type]) -> tuple[Any, Any, Any, Any, Any, Type]:
        """Those of `Attend`, given the types of the queries, keys, values and scores in the kernel."""
        op, context, node = self._op, self._context, self.node
        self._chains = [
            self._fuse(access.nodes, x, context.stored(x), type)
            for access, x, type in zip(op.reads[:3], map(node.input, range(3)), types, strict=False)
        ]
        self._chains.append(self._fuse(op.adjustments, op.scoring.output, types[3], types[3]))
        self._chains.append(fusion.fuse_values(op.shifts, context.isa, dict.fromkeys(op.shifted, types[3]), types[3]))
        depths = *[op.scoring.op.depth(op.scoring)] * 2, op.weighing.output.size // self._total
        operands = [Operand(context.stored(node.input(at)), self._chains[at].expression, depths[at]) for at in range(3)]
        masks = tuple((context.stored(self._tensors[mask.tensor]), mask.stride > 0) for mask in op.reads[3:])
        adjustment = self._chains[3].expression if op.adjustments else None
        shift = self._chains[4].expression if op.shifts else None
        return tuple(operands), adjustment, shift, masks, self._hiding(), context.stored(node.output)

    def _fuse(self, nodes: Sequence[Node], head: Tensor, head_type: Type, result_type: Type) -> FusedChain:
        """Inlining gives a loop's body new tensors, so the node's own replace those that its operator knows."""
        own = [replace(node, inputs=tuple(x and self._tensors.get(x, x) for x in node.inputs)) for node in nodes]
        return fusion.fuse(own, self._context, head, head_type, result_type)

    def _hiding(self) -> int | None:
        op = self._op
        if len(op.reads) == 3 or op.reads[-1].tensor.dtype != FLOAT32 or not op.reads[-1].stride:
            return None
        last = op.adjustments[-1]
        added = isinstance(last.op, ops.Add) and not last.op.fused_activation_function
        return len(op.reads) - 4 if added and op.reads[-1].tensor in last.inputs else None

    @property
    def _part_sizes(self) -> list[int]:
        return [round_up(size, LINE) for size in self._sizes[: len(PARTS)]]

    def calls(self, rows: range, columns: range, at: Locator) -> Iterator[Call]:
        def first_query(row: int) -> int:
            return row // self._blocks * self._group + row % self._blocks * self._block

        op, node = self._op, self.node
        queries, keys, values, *masks = (at(node.input(position)) for position in range(len(op.reads)))
        key_count, query_count = self._counts, self._counts + 4
        if op.count_place is not None:
            key_count, extent = at(self.inputs[-1]) + 4 * op.count_place, op.scoring.extent
            if extent and extent.axis == len(op.scoring.output.shape) - 1 - op.keys_input:
                query_count = at(self.inputs[-1]) + 4 * extent.place
        parts = [at(self.scratch[0]) + int(start) for start in np.cumsum([0, *self._part_sizes[:-1]])]
        arguments: list[Address | int] = [queries, at(node.output), *masks, keys, values, *self._strides, *self._tables]
        arguments += [*(chain.constants for chain in self._chains), self._parameters]
        arguments += [key_count, self._keys, query_count, self._queries, *parts, *self._sizes[len(PARTS) :]]
        yield Call(self._kernel, (*arguments, first_query(rows.start), first_query(rows.stop), self._group))


def _pairs_are_faster(isa: Isa) -> bool:
    return isa.pair_dot is not portable.pairwise_dot


def _refusal(node: Node[Attention]) -> str | None:
    op = node.op
    inner = (*op.adjustments, *op.shifts, *(scaling for access in op.reads for scaling in access.nodes))
    return next(filter(None, map(fusion.refusal, inner)), None)


@lowers(Attention, refusal=_refusal)
def _lower(nodes: Sequence[Node], context: Context) -> list[Step]:
    return [AttentionStep(nodes[0], context)]
