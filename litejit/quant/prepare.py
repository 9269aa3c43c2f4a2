"""From a file's graph to the plain float32 graph, of the same function, that the quantizer works on."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from litejit import ops
from litejit.graph import Graph, Module, Node, Shape, Tensor
from litejit.ops.dtypes import FLOAT16, FLOAT32, INT8, INT16, QUANTIZED
from litejit.passes.folding import fold_into_producers
from litejit.passes.specialize import specialize
from litejit.quant import gains
from litejit.quant.editing import Editor, private_producer, resizable, substitute, with_nodes
from litejit.quant.layers import Layer, digest
from litejit.quant.masks import soften_masks
from litejit.quant.norms import Norm, lower_norms, recognize_norms
from litejit.quant.rotation import rotate_streams
from litejit.quant.schemes import Scheme

_MOST_GROWTH = 1.2  # of the constants, by added layers or by shared weights that are changed in two ways


def check_float(module: Module) -> None:
    for tensor in (x for node in module.main.nodes for x in node.inputs + node.outputs):
        if tensor and tensor.dtype in QUANTIZED and tensor.quantization:
            raise ValueError(
                f"the model is already quantized: tensor {tensor.name!r} is {tensor.type_name}. "
                "Start from its float32 or float16 file"
            )


def prepare(module: Module, input_shapes: Sequence[Shape], scheme: Scheme) -> Graph:
    """The main graph at these shapes, in the form that loses least under the scheme."""
    graph, signed = float_graph(module, input_shapes), scheme.activations in (INT8, INT16)
    if scheme.static:
        graph = soften_masks(_with_gathers(graph) if scheme.plain else graph)
    for form in _forms(graph, _tied_shapes(module), scheme):
        if _constant_bytes(form) <= _MOST_GROWTH * _constant_bytes(graph) + 2**20:
            graph = fold_into_producers(lower_norms(form, by_product=signed and not scheme.mixed))
            break
    return _flatten_dense(graph) if signed else graph


def _forms(graph: Graph, tied: set[Shape], scheme: Scheme) -> Iterator[Graph]:
    """The rewritings of a graph that has norms, best first."""
    recognized = recognize_norms(graph)
    if not any(isinstance(node.op, Norm) for node in recognized.nodes):
        return
    folded = gains.fold_gains(_without_idle_moves(recognized), tied)
    if scheme.plain:  # where more layers are worth their time
        layered, replaced = gains.as_layers(folded)
        yield gains.restore(rotate_streams(layered, tied), replaced)
    if (rotated := rotate_streams(folded, tied)) is not folded:
        yield rotated
    if scheme.static:
        yield from (folded, recognized)


def _tied_shapes(module: Module) -> set[Shape]:
    """Those that both an embedding table and a dense layer's weights have, as a language model's first and last do."""
    nodes = [node for graph in module.graphs for node in graph.nodes]
    tables = {n.input(n.op.data_input).shape for n in nodes if isinstance(n.op, ops.Gather | ops.EmbeddingLookup)}
    return tables & {node.input(1).shape for node in nodes if isinstance(node.op, ops.FullyConnected)}


def _with_gathers(graph: Graph) -> Graph:
    """GATHER in place of EMBEDDING_LOOKUP, whose integer table may not have a zero point."""
    lookups = {node for node in graph.nodes if isinstance(node.op, ops.EmbeddingLookup)}
    nodes = (replace(n, op=ops.Gather(), inputs=n.inputs[::-1]) if n in lookups else n for n in graph.nodes)
    return with_nodes(graph, nodes)


def widen_constants(graph: Graph) -> Graph:
    """The graph with float32 constants in place of its float16 ones and their DEQUANTIZEs. It needs no shapes."""
    halves = [
        n for n in graph.nodes if isinstance(n.op, ops.Dequantize) and n.input().dtype == FLOAT16 and not n.operands
    ]
    rest = with_nodes(graph, (node for node in graph.nodes if node not in halves))
    return substitute(
        rest, {node.output: replace(node.output, data=node.input().value.astype(FLOAT32)) for node in halves}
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
    return fold_into_producers(graph)


def sized_by_values(module: Module, input_shapes: Sequence[Shape]) -> set[int]:
    """The indices of the tensors that come after a node whose shape depends on values, such as a suppression."""
    cut = specialize(module, 0, input_shapes).cut
    return {y.index for y in (*cut.sizing.producers, *cut.rest.producers)} if cut else set()


def _constant_bytes(graph: Graph) -> int:
    constants = {x for node in graph.nodes for x in node.inputs if x and x.constant}
    return sum({digest(x.value): x.nbytes for x in constants}.values())


def _without_idle_moves(graph: Graph) -> Graph:
    """A run of transposes and reshapes that leaves all values in their order becomes one reshape."""
    if resizable(graph):
        return graph
    editor = Editor(graph)
    for last in graph.nodes:
        run = _moves_up_to(graph, last)
        if run and isinstance(last.op, ops.Transpose) and set(run[:-1]) <= set(editor.nodes):
            order = np.arange(last.output.size)
            for node in run:
                if isinstance(node.op, ops.Transpose):
                    order = order.reshape(node.input().shape).transpose(node.input(1).value).ravel()
            if (np.diff(order) > 0).all() and any(isinstance(node.op, ops.Reshape) for node in run):
                editor.nodes = [node for node in editor.nodes if node not in run]
                editor.restore_rows(run[0].input(), last.output, last.output)
                continue
        editor.nodes.append(last)
    return editor.finish()


def _moves_up_to(graph: Graph, node: Node | None) -> list[Node]:
    run: list[Node] = []
    while node and isinstance(node.op, ops.Transpose | ops.Reshaping) and not node.op.late(node):
        run.insert(0, node)
        node = private_producer(graph, node.input())
    return run


def _flatten_dense(graph: Graph) -> Graph:
    """Dense layers give a matrix, which a reshape follows, so that they can have a scale for each channel."""
    editor = Editor(graph)
    for node in graph.nodes:
        if Layer.fits(node) and not Layer.of(node).per_channel(INT8) and (y := node.output).size:
            rows = editor.like(y, "rows", shape=(y.size // y.shape[-1], y.shape[-1]), signature=None)
            editor.nodes.append(replace(node, op=replace(node.op, keep_num_dims=False), outputs=(rows,)))
            editor.restore_rows(rows, node.input(), y)
        else:
            editor.nodes.append(node)
    return editor.finish()


def _widened(tensor: Tensor) -> Tensor:
    if tensor.dtype != FLOAT16:
        return tensor
    return replace(tensor, dtype=FLOAT32, data=None if tensor.data is None else tensor.data.astype(FLOAT32))
