"""From a file's main graph to the plain float32 graph that the quantizer works on."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from litejit import ops
from litejit.graph import Graph, Module, Node, Shape, Tensor
from litejit.ops.dtypes import FLOAT16, FLOAT32, QUANTIZED
from litejit.passes.folding import fold_into_producers
from litejit.passes.specialize import specialize


def check_float(module: Module) -> None:
    for node in module.main.nodes:
        for tensor in filter(None, node.inputs + node.outputs):
            if tensor.dtype in QUANTIZED and tensor.quantization:
                raise ValueError(
                    f"the model is already quantized: tensor {tensor.name!r} is {tensor.dtype}. "
                    "Start from its float32 or float16 file"
                )


def float_graph(module: Module, input_shapes: Sequence[Shape]) -> Graph:
    """The main graph at these shapes, in float32, with plain constants for weights and batch norms folded in.

    Arithmetic on shapes is kept rather than folded, so that the quantized model can be resized as this one can.
    """
    special = specialize(module, 0, input_shapes).tensors
    tensors = {tensor: _widened(replace(tensor, shape=special[tensor.index].shape)) for tensor in module.main.tensors}
    nodes = []
    for node in module.main.nodes:
        fixed = all(tensors[tensor].constant for tensor in filter(None, node.inputs))
        if fixed and node.outputs and all(special[tensor.index].constant for tensor in node.outputs):
            tensors |= {tensor: _widened(special[tensor.index]) for tensor in node.outputs}
        else:
            nodes.append(replace(node, op=ops.Cast()) if isinstance(node.op, ops.Dequantize) else node)
    graph = substitute(replace(module.main, nodes=tuple(nodes)), tensors)
    if not any(tensor.dtype == FLOAT32 and tensor.size for tensor in graph.producers):
        raise ValueError("the model computes nothing in float, so there is nothing to quantize")
    return fold_into_producers(graph)


def substitute(graph: Graph, tensors: Mapping[Tensor, Tensor]) -> Graph:
    """The graph with some of its tensors replaced."""

    def swap(old: tuple) -> tuple:
        return tuple(tensors.get(tensor, tensor) for tensor in old)

    def node(old: Node) -> Node:
        return replace(old, inputs=swap(old.inputs), outputs=swap(old.outputs), intermediates=swap(old.intermediates))

    return Graph(tuple(map(node, graph.nodes)), swap(graph.inputs), swap(graph.outputs), name=graph.name)


def private_producer(graph: Graph, tensor: Tensor) -> Node | None:
    """The node that makes a tensor which has one use only, so that the two may be rewritten together."""
    return graph.producers.get(tensor) if len(graph.consumers[tensor]) == 1 and tensor not in graph.outputs else None


def _widened(tensor: Tensor) -> Tensor:
    if tensor.dtype != FLOAT16:
        return tensor
    return replace(tensor, dtype=FLOAT32, data=None if tensor.data is None else tensor.data.astype(FLOAT32))
