"""Lookup tables, which the reference fills in. Any run of nodes that maps one byte to one byte becomes one."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TypeVar

import numpy as np

from litejit import ops
from litejit.codegen.dsl import Ptr, Type, Vec, i16, i32, maximum, minimum, u8, u16
from litejit.codegen.isa import Isa
from litejit.delegate.formulas import division
from litejit.delegate.formulas.expression import (
    ByteFormula,
    ExpressionBuilder,
    Formula,
    Value,
    Words,
)
from litejit.delegate.formulas.storage import shift
from litejit.graph import Node, Tensor, is_scalar, scale_of
from litejit.graph.frozen import frozen
from litejit.graph.memo import remember
from litejit.graph.sizes import round_up
from litejit.ops.dtypes import INT16

T = TypeVar("T")


@frozen
class Table(ByteFormula):
    """With a `size` under 256, it lacks the first entries, which equal the next."""

    type: Type
    size: int = 256

    cost = 8

    def apply_whole(self, isa: Isa, constants: Ptr, values: Sequence[Vec]) -> Vec:
        indices = values[0].view(u8)
        if self.size < 256:
            indices = indices.apply("usub.sat", 256 - self.size)
        return isa.lookup(constants, indices, self.size).view(self.type)


@frozen
class Bound(ByteFormula):
    """One side of a clamp. The bound fills a word, whose broadcast is a plain load."""

    upper: bool

    def apply_whole(self, isa: Isa, constants: Ptr, values: Sequence[Vec]) -> Vec:
        bound = Words(constants, isa.lanes)(0, i32).view(values[0].type)
        return (minimum if self.upper else maximum)(values[0], bound)


@frozen
class PairTable(ByteFormula):
    """A function of two bytes, one lane at a time."""

    cost = 200

    def apply_whole(self, isa: Isa, constants: Ptr, values: Sequence[Vec]) -> Vec:
        k, size = constants.k, isa.vector_size
        if isa.lanes == 1:  # so few that they need no loop
            return constants.gather(u8, values[0].to(i32) << 8 | values[1].to(i32))
        indices, spare = k.stack(2 * size), k.stack(size)
        indices.store(values[0].to(u16) << 8 | values[1].to(u16))
        with k.loop(size, step=min(size, 16)) as start:
            first, results = indices + 2 * start, spare + start
            for lane in range(min(size, 16)):
                (results + lane).store((constants + (first + 2 * lane).load(u16)).load(u8))
        return spare.load(u8, size)


@frozen
class Int16Table(Formula):
    """A function of one int16."""

    cost = 24

    def apply(self, isa: Isa, constants: Ptr, values: Sequence[Vec]) -> Vec:
        return constants.gather(i16, values[0].view(u16))


def clamp(builder: ExpressionBuilder, value: Value, low: int, high: int) -> Value:
    """Hold bytes to bounds, at no cost for one that is their type's own."""
    least, most = value.type.limits
    for upper, bound, limit in (False, low, least), (True, high, most):
        if bound != limit:
            value = builder.add(Bound(upper), value.type, [value], np.full(4, bound, value.type.dtype).tobytes())
    return value


def _variables(node: Node) -> set[Tensor]:
    return {tensor for tensor in node.inputs if tensor is not None and not is_scalar(tensor)}


def tabulable(nodes: Sequence[Node]) -> int:
    """How many of the first nodes make a function from one byte to one byte, or from one int16 to one int16.

    The table of an int16 is large, so it is made only where one of the nodes would need its own anyway.
    """
    known, count = _variables(nodes[0]), 0
    sizes = [tensor.dtype.itemsize for tensor in known]
    if sizes != [1] and [tensor.dtype for tensor in known] != [INT16]:
        return 0
    worthwhile = sizes == [1]
    for number, node in enumerate(nodes, 1):
        if not _variables(node) <= known or isinstance(node.op, ops.SelectV2):  # whose reference takes no other shape
            break
        if division.may_fail(node):
            break
        known.add(node.output)
        worthwhile |= isinstance(node.op, ops.Unary) and node.output.dtype == INT16 and node.op.is_quantized(node)
        inner = {earlier.output for earlier in nodes[: number - 1]}
        closed = all(inner.isdisjoint(later.inputs) for later in nodes[number:])
        if worthwhile and closed and (node.output.dtype.itemsize == 1 if sizes == [1] else node.output.dtype == INT16):
            count = number
    return count


def _levels(tensor: Tensor, type: Type) -> np.ndarray:
    """The tensor's value for each byte, when it is held as `type`."""
    return (np.arange(256, dtype=np.uint8).view(type.dtype).astype(np.int64) - shift(tensor, type)).astype(tensor.dtype)


def _run(node: Node[ops.Operator], arrays: Sequence[np.ndarray], type: Type | None = None) -> np.ndarray:
    """The reference on arrays of any shape; with `type`, its bytes as that holds them."""
    with np.errstate(all="ignore"):
        result = np.asarray(node.op.run(node, arrays, None)[0]).astype(node.output.dtype)
    return result if type is None else (result.astype(np.int16) + shift(node.output, type)).astype(type.dtype)


def _arguments(node: Node, known: Mapping[Tensor, np.ndarray]) -> list[np.ndarray]:
    return [known[tensor] if tensor in known else tensor.value.reshape(1) for tensor in filter(None, node.inputs)]


def _run_all(nodes: Sequence[Node], source: Tensor, values: np.ndarray, type: Type | None = None) -> np.ndarray:
    known = {source: values}
    for node in nodes[:-1]:
        known[node.output] = _run(node, _arguments(node, known))
    return _run(nodes[-1], _arguments(nodes[-1], known), type)


def once(nodes: Sequence[Node], kind: Hashable, work: Callable[[], T]) -> T:
    """`work()`, which depends on the nodes but on no shape, kept from one resize to the next."""
    tensors = [tensor for node in nodes for tensor in filter(None, (*node.inputs, node.output))]
    key = [(t.dtype, scale_of(t), t.value.tobytes() if is_scalar(t) else tensors.index(t)) for t in tensors]
    owner = next(tensor.quantization for tensor in tensors if tensor.quantization)
    return remember(owner, (kind, *(node.op for node in nodes), *key), work)


def tabulate(builder: ExpressionBuilder, nodes: Sequence[Node], type: Type) -> Value:
    """The last node's result, as `type` if that costs nothing."""
    (source,) = _variables(nodes[0])
    value, result = builder.values[source], nodes[-1].output
    if source.dtype == INT16:
        return builder.add(Int16Table(), i16, [value], int16_table(nodes, source))
    table = _run_all(nodes, source, _levels(source, value.type), type)

    unmoved = table.astype(np.int64) - shift(result, type) + shift(result, value.type)
    low, high = int(unmoved.min()), int(unmoved.max())
    identity = np.arange(256, dtype=np.uint8).view(value.type.dtype).astype(np.int64)
    if result.dtype != bool and np.array_equal(unmoved, identity.clip(low, high)):
        return clamp(builder, value, low, high)
    # The tables of hard-swish and its like are flat on the left.
    size = round_up(257 - max(1, int((table != table[0]).argmax())), builder.isa.lookup_step)
    return builder.add(Table(type, size), type, [value], table[-size:].tobytes())


def int16_table(nodes: Sequence[Node], source: Tensor) -> bytes:
    """The last node's result for each int16, indexed by its bits."""
    return once(nodes, Int16Table, lambda: _run_all(nodes, source, np.arange(2**16).astype(INT16)).tobytes())


def pair_table(node: Node) -> np.ndarray:
    """A binary operator's result for all pairs of bytes, with all three held as u8."""
    return _run(node, [_levels(node.input(0), u8)[:, None], _levels(node.input(1), u8)], u8)
