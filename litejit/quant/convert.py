"""Rewriting a float graph in integers, given the range of each tensor, or with integer weights alone."""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from litejit import ops
from litejit.graph import Graph, Node, Quantization, Tensor
from litejit.ops.dtypes import FLOAT32, INT8, INT16
from litejit.quant import grids, rules
from litejit.quant.layers import Digest, Layer, Rounded, embedding_table
from litejit.quant.scales import Range, covering, same

# A result's step is at most this much finer than its operands'. Finer would say nothing, and TFLite refuses it.
_FINEST = 1 / 100

# What makes a layer's grid, or the rounded weights of another layer that has the same ones.
GridSource = Callable[[Layer], grids.WeightGrid] | Rounded
# Rounds a layer, given its input in the converted graph and that graph so far.
LayerRounding = Callable[[Layer, Tensor, Graph, GridSource], Rounded]
SharedWeights = Mapping[tuple[Digest, np.dtype], Rounded]  # by the layer's digest and the type of its input


@dataclass(frozen=True)
class Recipe:
    """The choices that a conversion follows."""

    dtype: np.dtype  # of the activations; with float32, only weights become integers
    ranges: Mapping[Tensor, Range] = field(default_factory=dict)  # a node with a tensor that is not here stays float
    float_io: bool = False
    wider: Mapping[Node, np.dtype] = field(default_factory=dict)  # float32 or int16, in place of `dtype`
    weight_bits: int = 8
    portable: bool = True  # use only the forms that tflite-runtime has, as well as LiteRT
    shared: SharedWeights = field(default_factory=dict)  # the weights that other graphs of the file have rounded
    tied: Container[Digest] = ()  # the weights that are also an embedding table, and must be rounded as it is
    dynamic: Container[Node] = ()  # those that have integer weights and float activations, whatever `dtype` is

    def weights_only(self, node: Node) -> bool:
        """Whether its activations are float, and any weights integers. A lookup's rows then have their own scales."""
        lookup = not self.portable and embedding_table(node) is not None
        return node not in self.wider and (self.dtype == FLOAT32 or node in self.dynamic or lookup)

    def dtypes(self, graph: Graph) -> dict[Node, np.dtype]:
        """The type of each node that is to run on integers."""
        chosen = {node: self.wider.get(node, self.dtype) for node in graph.nodes if not self.weights_only(node)}
        return {
            node: dtype
            for node, dtype in chosen.items()
            if dtype != FLOAT32
            and rules.has_form(node, dtype, self.portable)
            and all(tensor.constant or tensor in self.ranges for tensor in rules.reals(node.inputs + node.outputs))
        }


@dataclass(frozen=True)
class Converted:
    graph: Graph
    nodes: Mapping[Node, Node]  # from each float node to the one that does its work
    rounded: Mapping[Node, Rounded]  # the float nodes that are layers
    shared: SharedWeights  # the recipe's, and this graph's own


def nearest(layer: Layer, _x: Tensor, _before: Graph, weights: GridSource) -> Rounded:
    if isinstance(weights, Rounded):
        return Rounded(replace(layer, rows=weights.layer.rows), weights.grid, layer)
    return Rounded.nearest(layer, weights(layer))


def convert(graph: Graph, recipe: Recipe, rounding: LayerRounding = nearest) -> Converted:
    """The integer graph. Its tensors keep the indices of those that they stand for."""
    converter = _Converter(graph, recipe, rounding)
    nodes = {node: converter.node(node) for node in graph.nodes}
    outputs = tuple(converter.view(tensor, converter.ends[tensor]) for tensor in graph.outputs)
    converted = Graph(tuple(converter.nodes), converter.inputs, outputs, name=graph.name)
    return Converted(converted, nodes, converter.rounded, converter.shared)


class _Converter:
    def __init__(self, graph: Graph, recipe: Recipe, rounding: LayerRounding) -> None:
        self.recipe, self.rounding = recipe, rounding
        self.rounded: dict[Node, Rounded] = {}
        self.shared = dict(recipe.shared)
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
        if self.recipe.weights_only(node) and (weights := rules.hybrid_weights(node)):
            return self.with_float_activations(node, weights)
        dtype = self.dtypes.get(node, FLOAT32)
        quantization = None
        if dtype != FLOAT32 and isinstance(node.op, ops.Weighted):
            inputs = self.layer(node, self.view(node.input(node.op.data_input), dtype))
        elif isinstance(node.op, ops.ShapeOf | ops.Rank):
            inputs = (self.made(node.input()),)
        else:
            if dtype != FLOAT32 and node.op.shares_scale:
                quantization = self.common_quantization(node, dtype)
            inputs = tuple(tensor and self.view(tensor, dtype, quantization) for tensor in node.inputs)
        if dtype != FLOAT32 and quantization is None and rules.reals(node.outputs):
            quantization = self.result_quantization(replace(node, inputs=inputs), dtype)
        outputs = tuple(self.make(tensor, dtype, quantization) for tensor in node.outputs)
        op = (
            replace(node.op, pot_scale_int16=False) if dtype == INT16 and isinstance(node.op, ops.Additive) else node.op
        )
        self.nodes.append(replace(node, op=op, inputs=inputs, outputs=outputs))
        return self.nodes[-1]

    def layer(self, node: Node, x: Tensor) -> tuple[Tensor | None, ...]:
        """The inputs of a layer with integer weights."""
        layer = Layer.of(node)
        key = layer.digest, x.dtype
        weights: GridSource = partial(Layer.grid, x=x, bits=self.recipe.weight_bits, portable=self.recipe.portable)
        if key in self.shared and (self.shared[key].grid.scales.min(axis=1) >= layer.least_scales(x) / 2).all():
            weights = self.shared[key]
        elif layer.digest in self.recipe.tied and not isinstance(weights, Rounded):
            weights = Rounded.nearest(layer, weights(layer))
        rounded = self.rounded[node] = self.rounding(layer, x, Graph(tuple(self.nodes), self.inputs, (x,)), weights)
        self.shared.setdefault(key, rounded)
        return rounded.layer.integer_node(x, rounded.grid).inputs

    def with_float_activations(self, node: Node, weights: Tensor) -> Node:
        op, inputs = node.op, tuple(x and self.view(x, FLOAT32) for x in node.inputs)
        if isinstance(op, ops.Weighted):
            inputs = self.layer(node, self.view(node.input(op.data_input), FLOAT32))
        else:
            table = self.table(node, weights)
            inputs = tuple(table if x is weights else x for x in inputs)
        if isinstance(op, ops.FullyConnected | ops.BatchMatmul):
            op = replace(op, asymmetric_quantize_inputs=True)
        y = self.make(node.output, FLOAT32, None)
        if isinstance(op, ops.Gather):  # which gives the type that it takes
            rows = replace(y, name=f"{y.name}.int8", dtype=INT8, quantization=table.quant)
            self.nodes += [replace(node, inputs=inputs, outputs=(rows,)), Node(ops.Dequantize(), (rows,), (y,))]
            return self.nodes[-2]
        self.nodes.append(replace(node, op=op, inputs=inputs, outputs=(y,)))
        return self.nodes[-1]

    def table(self, node: Node, tensor: Tensor) -> Tensor:
        """The constant of a lookup or a matrix product, in integers."""
        rows = tensor.value.reshape(-1, tensor.shape[-1])
        by_row = isinstance(node.op, ops.EmbeddingLookup) and embedding_table(node) and not self.recipe.portable
        grid = grids.for_floats(rows, tensor.name, self.recipe.weight_bits) if by_row else grids.symmetric(rows, None)
        data = grid.stored(rows).reshape(tensor.shape)
        return replace(tensor, dtype=grid.dtype, quantization=grid.quantization, data=data, bits=grid.bits)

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
        if tensor.dtype != FLOAT32 or self.recipe.dtype == FLOAT32:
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
            stored = replace(
                tensor, dtype=dtype, quantization=quantization or covering(_range(tensor, self.ranges), dtype)
            )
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


def _range(tensor: Tensor, ranges: Mapping[Tensor, Range]) -> Range:
    """A constant has the range of its values, unless it is given another."""
    return ranges[tensor] if tensor in ranges else Range.of(tensor.value)


def _shared(ranges: Mapping[Tensor, Range], groups: Mapping[Tensor, list[Tensor]]) -> dict[Tensor, Range]:
    shared = dict(ranges)
    for first, group in groups.items():
        if first is group[0]:
            spans = [_range(tensor, ranges) for tensor in group]
            shared |= dict.fromkeys(group, Range.of(np.array(spans)))
    return shared


def _end_type(graph: Graph, tensor: Tensor, recipe: Recipe) -> np.dtype:
    """The type of an input or output.

    A detector's class numbers and count would not survive a scale. A cache goes from an output to the next call's
    input, perhaps of another signature, whose scale would differ.
    """
    nodes = filter(None, (graph.producers.get(tensor), *graph.consumers[tensor]))
    cache = any(isinstance(n.op, ops.DynamicUpdateSlice) and tensor in (n.input(), n.output) for n in nodes)
    counts = tensor in graph.producers and isinstance(graph.producers[tensor].op, ops.DetectionPostProcess)
    return tensor.dtype if recipe.float_io or counts or cache or tensor not in recipe.ranges else recipe.dtype
