"""Float batch norms, biases and clamps become part of the node that they follow."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from litejit import ops
from litejit.graph import Graph, Node, Tensor
from litejit.graph.memo import remember
from litejit.passes.matching import sole_reader
from litejit.passes.nodes import replacing

_LARGEST_FACTOR = 2.0**40  # and its inverse the least, so that weights neither overflow nor vanish
_LONGEST_RUN = 16  # of nodes folded into one


def fold_into_producers(graph: Graph) -> Graph:
    folded: dict[Node, list[Node]] = {}
    for node in graph.nodes:
        if isinstance(node.op, ops.Weighted | ops.Pool) and node.output.dtype == np.float32:
            fold = _Fold(node)
            while (reader := sole_reader(graph, fold.result)) and fold.take(reader):
                folded[reader] = []
            if fold.taken:
                folded[node] = [fold.finish()]
    return replacing(graph, folded)


class _Fold:
    """What the nodes taken so far do to a producer's result y: activation(y * factor + offset), by channel."""

    def __init__(self, producer: Node) -> None:
        self.taken: list[Node] = []
        self.result, self._producer = producer.output, producer
        self._activation = producer.op.fused_activation_function
        self._factor, self._offset = np.ones(producer.output.shape[-1]), np.zeros(producer.output.shape[-1])
        self._last_constant: Tensor | None = None

    def take(self, node: Node) -> bool:
        """Fold in the only reader of the result, if that can be done."""
        if self._activation != ops.Activation.NONE or len(self.taken) == _LONGEST_RUN:
            return False
        if [(tensor.dtype, tensor.shape) for tensor in node.outputs] != [(self.result.dtype, self.result.shape)]:
            return False
        if isinstance(node.op, ops.Clamp) and (fused := node.op.as_fused()):
            self._activation = fused
        elif isinstance(node.op, ops.Arithmetic) and self._take_affine(node):
            self._activation = node.op.fused_activation_function
        else:
            return False
        self.taken.append(node)
        self.result = node.output
        return True

    def _take_affine(self, node: Node[ops.Arithmetic]) -> bool:
        producer, position = self._producer, node.inputs.index(self.result)
        other = node.input(1 - position)
        if not isinstance(producer.op, ops.Weighted) or producer.op.hybrid(producer) or len(producer.operands) > 1:
            return False
        if not other.constant or other.size != (other.shape or (1,))[-1]:
            return False
        with np.errstate(all="ignore"):
            affine = node.op.then(self._factor, self._offset, other.value.astype(np.float64).ravel(), position)
        if affine is None:
            return False
        factor, offset = affine
        moderate = (factor == 0) | ((np.abs(factor) < _LARGEST_FACTOR) & (np.abs(factor) > 1 / _LARGEST_FACTOR))
        if not (moderate.all() and np.isfinite(offset).all()):
            return False
        self._factor, self._offset, self._last_constant = factor, offset, other
        return True

    def finish(self) -> Node:
        node = self._producer
        return replace(
            node,
            op=replace(node.op, fused_activation_function=self._activation),
            inputs=node.inputs if self._last_constant is None else self._inputs(node, self._last_constant),
            outputs=(self.result,),
            absorbed=(*node.absorbed, *(part for taken in self.taken for part in (*taken.absorbed, taken))),
        )

    def _inputs(self, node: Node[ops.Weighted], owner: Tensor) -> tuple[Tensor | None, ...]:
        weights, bias, factor = node.input(1), node.op.bias(node), self._factor
        with np.errstate(all="ignore"):
            offset = self._offset if bias is None else self._offset + bias.value.ravel() * factor

        def make() -> tuple[Tensor, Tensor]:
            along = [-1 if axis == node.op.channel_axis else 1 for axis in range(len(weights.shape))]
            with np.errstate(all="ignore"):
                biases = Tensor.of(offset.astype(np.float32), owner.name)
                if (factor == 1).all():
                    return weights, biases
                return Tensor.of(_scaled(weights.value, factor.reshape(along)), weights.name), biases

        inputs = [node.optional(position) for position in range(node.op.bias_input + 1)]
        key = "folded", weights, node.op.channel_axis, factor.tobytes(), offset.tobytes()
        inputs[1], inputs[-1] = remember(owner, key, make)
        return tuple(inputs)


def _scaled(weights: np.ndarray, factor: np.ndarray) -> np.ndarray:
    """Multiplied in float64, with no temporary of that type."""
    return np.multiply(weights, factor, out=np.empty(weights.shape, np.float32), casting="same_kind")
