"""Rewriting a float graph in integers, given the range of each tensor."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from litejit import ops
from litejit.graph import Graph, Node, Quantization, Tensor
from litejit.ops.dtypes import FLOAT32, INT16
from litejit.quant import rules
from litejit.quant.layers import Layer
from litejit.quant.scales import Range, covering, same

# A result's step is at most this much finer than its operands'. Finer would say nothing, and TFLite refuses it.
_FINEST = 1 / 100

# Makes a layer's integer node, given its integer input and the integer graph so far.
Rounding = Callable[[Layer, Tensor, Graph], Node]


@dataclass(frozen=True)
class Recipe:
    """The choices that a conversion follows."""

    dtype: np.dtype
    ranges: Mapping[Tensor, Range]  # a node with an operand or result that is not here stays float
    float_io: bool = False
    wider: Mapping[Node, np.dtype] = field(default_factory=dict)  # float32 or int16, in place of `dtype`

    def dtypes(self, graph: Graph) -> dict[Node, np.dtype]:
        """The type of each node that is to run on integers."""
        chosen = {node: self.wider.get(node, self.dtype) for node in graph.nodes}
        return {
            node: dtype
            for node, dtype in chosen.items()
            if dtype != FLOAT32
            and rules.has_form(node, dtype)
            and all(tensor.constant or tensor in self.ranges for tensor in rules.reals(node.inputs + node.outputs))
        }


@dataclass(frozen=True)
class Converted:
    graph: Graph
    nodes: Mapping[Node, Node]  # from each float node to the one that does its work


def nearest(layer: Layer, x: Tensor, _before: Graph) -> Node:
    return layer.integer_node(x, layer.weight_quantization(x))


def convert(graph: Graph, recipe: Recipe, rounding: Rounding = nearest) -> Converted:
    """The integer graph. Its tensors keep the indices of those that they stand for."""
    converter = _Converter(graph, recipe, rounding)
    nodes = {node: converter.node(node) for node in graph.nodes}
    outputs = tuple(converter.view(tensor, converter.ends[tensor]) for tensor in graph.outputs)
    return Converted(Graph(tuple(converter.nodes), converter.inputs, outputs, name=graph.name), nodes)


class _Converter:
    def __init__(self, graph: Graph, recipe: Recipe, rounding: Rounding) -> None:
        self.rounding = rounding
        self.dtypes = recipe.dtypes(graph)
        self.ranges = _shared(recipe.ranges, rules.scale_groups(graph, self.dtypes))
        self.ends = {tensor: _end_type(graph, tensor, recipe) for tensor in graph.inputs + graph.outputs}
        self.nodes: list[Node] = []
        self.views: dict[Tensor, list[Tensor]] = {}  # the forms of each float tensor, first the one that it is made in
        self.inputs = tuple(map(self.input, graph.inputs))

    def input(self, tensor: Tensor) -> Tensor:
        dtype = self.ends[tensor]
        return self.make(tensor, dtype, None if dtype == tensor.dtype else covering(self.ranges[tensor], dtype))

    def node(self, node: Node) -> Node:
        dtype = self.dtypes.get(node, FLOAT32)
        quantization = None
        if dtype != FLOAT32 and isinstance(node.op, ops.Weighted):
            layer = Layer.of(node)
            x = self.view(layer.source, dtype)
            inputs = self.rounding(layer, x, Graph(tuple(self.nodes), self.inputs, (x,))).inputs
        elif isinstance(node.op, ops.ShapeOf | ops.Rank):
            inputs = (self.made(node.input()),)
        else:
            if dtype != FLOAT32 and node.op.shares_scale:
                quantization = self.common_quantization(node, dtype)
            inputs = tuple(tensor and self.view(tensor, dtype, quantization) for tensor in node.inputs)
        if dtype != FLOAT32 and quantization is None and rules.reals(node.outputs):
            quantization = self.result_quantization(replace(node, inputs=inputs), dtype)
        outputs = tuple(self.make(tensor, dtype, quantization) for tensor in node.outputs)
        self.nodes.append(replace(node, inputs=inputs, outputs=outputs))
        return self.nodes[-1]

    def common_quantization(self, node: Node, dtype: np.dtype) -> Quantization:
        """That of the operands if they agree, as after a LOGISTIC they may; otherwise one that holds them all."""
        made = list(map(self.made, rules.reals(node.inputs)))
        if all(tensor.dtype == dtype and same(tensor.quant, made[0].quant) for tensor in made):
            return made[0].quant
        return covering(self.ranges[node.output], dtype)

    def result_quantization(self, node: Node, dtype: np.dtype) -> Quantization:
        if node.op.output_range:
            return rules.fixed_quantization(node, dtype)
        scales = [float(tensor.quant.scales.max()) for tensor in node.inputs if tensor and tensor.quantization]
        products = isinstance(node.op, ops.Weighted | ops.Mul | ops.BatchMatmul)
        step = scales[0] * scales[1] if products else max(scales)
        return covering(self.ranges[node.output], dtype, step * _FINEST)

    def made(self, tensor: Tensor) -> Tensor:
        return self.views.get(tensor, [tensor])[0]

    def make(self, tensor: Tensor, dtype: np.dtype, quantization: Quantization | None) -> Tensor:
        """A new form of `tensor`. The model's inputs and outputs keep their names."""
        if tensor.dtype != FLOAT32:
            return tensor
        views = self.views.setdefault(tensor, [])
        named = self.ends.get(tensor, views[0].dtype if views else dtype) == dtype
        name = tensor.name if named and all(view.dtype != dtype for view in views) else f"{tensor.name}.{dtype}"
        views.append(replace(tensor, name=name, dtype=dtype, quantization=quantization))
        return views[-1]

    def view(self, tensor: Tensor, dtype: np.dtype, quantization: Quantization | None = None) -> Tensor:
        """`tensor` in that type, and in that quantization if one is given; converted here if need be."""
        if tensor.dtype != FLOAT32 or (dtype == FLOAT32 and tensor not in self.views):
            return tensor
        if tensor.constant:
            stored = replace(tensor, dtype=dtype, quantization=quantization or covering(Range.of(tensor.value), dtype))
            return replace(stored, data=np.asarray(ops.quantize(tensor.value, stored)))
        for view in self.views[tensor]:
            if view.dtype == dtype and (quantization is None or same(view.quant, quantization)):
                return view
        source = self.made(tensor)
        if dtype == INT16 and source.quantization:  # tflite-runtime has no QUANTIZE from 8 bits to 16
            source = self.view(tensor, FLOAT32)
        if dtype != FLOAT32:
            quantization = quantization or covering(self.ranges[tensor], dtype)
        result = self.make(tensor, dtype, quantization)
        self.nodes.append(Node(ops.Dequantize() if dtype == FLOAT32 else ops.Quantize(), (source,), (result,)))
        return result


def _shared(ranges: Mapping[Tensor, Range], groups: Mapping[Tensor, list[Tensor]]) -> dict[Tensor, Range]:
    shared = dict(ranges)
    for first, group in groups.items():
        if first is group[0]:
            spans = [Range.of(tensor.value) if tensor.constant else ranges[tensor] for tensor in group]
            shared |= dict.fromkeys(group, Range.of(np.array(spans)))
    return shared


def _end_type(graph: Graph, tensor: Tensor, recipe: Recipe) -> np.dtype:
    """The type of an input or output. A detector's class numbers and count would not survive a scale."""
    producer = graph.producers.get(tensor)
    counts = producer is not None and isinstance(producer.op, ops.DetectionPostProcess)
    return tensor.dtype if recipe.float_io or counts or tensor not in recipe.ranges else recipe.dtype
