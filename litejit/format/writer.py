"""Writing a module as a .tflite file."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace

import flatbuffers
import numpy as np

from litejit import ops
from litejit.format import attachments, encoding, options, schema
from litejit.format.table import Offset, write_bytes, write_table
from litejit.graph import STRING, Graph, Module, Node, Quantization, Signature, Tensor

_ALIGNMENT = 16  # what the schema asks of a buffer, so that vector code can read it in place


def write(model: Module | Graph) -> bytes:
    """The bytes of a standard .tflite file. Tensors in a graph's table keep their indices."""
    module = Module((model,)) if isinstance(model, Graph) else model
    return attachments.append(_Writer().module(module), module.attachments)


class _Writer:
    def __init__(self) -> None:
        self._builder = flatbuffers.Builder()
        self._buffers = [write_table(self._builder, "Buffer")]  # buffer 0 is always the empty one
        self._places: dict[bytes, int] = {}  # of the buffers by their contents, so that graphs share their weights
        self._codes: dict[tuple[str, int], int] = {}

    def module(self, module: Module) -> bytes:
        places = [place_tensors(graph) for graph in module.graphs]
        graphs = [self._graph(graph, place) for graph, place in zip(module.graphs, places, strict=True)]
        signatures = [
            self._signature(key, signature, module.graphs[signature.graph], places[signature.graph])
            for key, signature in module.signatures.items()
        ]
        metadata = [
            write_table(self._builder, "Metadata", name=name, buffer=self._buffer(bytes(data)))
            for name, data in module.metadata.items()
        ]
        root = write_table(
            self._builder,
            "Model",
            version=schema.VERSION,
            operator_codes=[self._code(name, number) for name, number in self._codes],
            subgraphs=graphs,
            description=module.description,
            buffers=self._buffers,
            metadata=metadata or None,
            signature_defs=signatures or None,
        )
        self._builder.Finish(root, schema.IDENTIFIER)
        return bytes(self._builder.Output())

    def _graph(self, graph: Graph, places: Mapping[Tensor, int]) -> Offset:
        # Constants are written dense, and TFLite refuses to densify those: the node's result becomes the constant.
        nodes = [node for node in graph.nodes if not isinstance(node.op, ops.Densify)]
        dense = {node.output: node.input().value for node in graph.nodes if isinstance(node.op, ops.Densify)}
        tensors = [replace(tensor, data=dense[tensor]) if tensor in dense else tensor for tensor in places]
        return write_table(
            self._builder,
            "SubGraph",
            tensors=[self._tensor(tensor, places) for tensor in tensors],
            inputs=_indices(graph.inputs, places),
            outputs=_indices(graph.outputs, places),
            operators=[self._node(node, places) for node in nodes],
            name=graph.name,
        )

    def _tensor(self, tensor: Tensor, places: Mapping[Tensor, int]) -> Offset:
        packed_type = schema.PACKED_TYPES.get((tensor.dtype, tensor.bits or 0))
        tensor_type = packed_type if tensor.bits else schema.TENSOR_TYPES.get(tensor.dtype)
        if tensor_type is None:
            raise ValueError(f"tensor {tensor!r} has a type that a .tflite file cannot hold")
        return write_table(
            self._builder,
            "Tensor",
            name=tensor.name,
            type=tensor_type,
            shape=tuple(tensor.shape),
            shape_signature=tensor.signature,
            has_rank=True,
            buffer=self._buffer(_contents(tensor)) if tensor.constant and tensor.size else 0,
            quantization=tensor.quantization and self._quantization(tensor.quantization, places),
            is_variable=tensor.variable,
        )

    def _quantization(self, quantization: Quantization, places: Mapping[Tensor, int]) -> Offset:
        fields: dict[str, object]
        if blocks := quantization.blocks:
            kind, (first, second) = "BlockwiseQuantization", _indices([blocks.scales, blocks.zero_points], places)
            sizes = {"block_size": blocks.size, "block_shape": blocks.shape or None}
            details = write_table(self._builder, kind, scales=first, zero_points=second, **sizes)
            fields = {"details_type": schema.numbers("QuantizationDetails")[kind], "details": details}
        else:
            scales, zero_points = quantization.scales.astype(np.float32), quantization.zero_points.astype(np.int64)
            fields = {"scale": scales, "zero_point": zero_points}
        return write_table(self._builder, "QuantizationParameters", **fields, quantized_dimension=quantization.axis)

    def _buffer(self, data: bytes) -> int:
        if data not in self._places:
            self._places[data] = len(self._buffers)
            self._buffers.append(
                write_table(self._builder, "Buffer", data=write_bytes(self._builder, data, _ALIGNMENT))
            )
        return self._places[data]

    def _node(self, node: Node, places: Mapping[Tensor, int]) -> Offset:
        return write_table(
            self._builder,
            "Operator",
            opcode_index=self._codes.setdefault((node.op.name, node.op.version(node)), len(self._codes)),
            inputs=_indices(node.inputs, places),
            outputs=_indices(node.outputs, places),
            intermediates=_indices(node.intermediates, places) or None,
            **options.write(self._builder, node.op),
        )

    def _code(self, name: str, operator_version: int) -> Offset:
        code = schema.numbers("BuiltinOperator").get(name, schema.CUSTOM)
        return write_table(
            self._builder,
            "OperatorCode",
            builtin_code=code,
            deprecated_builtin_code=min(code, schema.numbers("BuiltinOperator")["PLACEHOLDER_FOR_GREATER_OP_CODES"]),
            custom_code=name if code == schema.CUSTOM else None,
            version=operator_version,
        )

    def _signature(self, key: str, signature: Signature, graph: Graph, places: Mapping[Tensor, int]) -> Offset:
        def entries(indices: Mapping[str, int], ends: Iterable[Tensor]) -> list[Offset]:
            moved = {tensor.index: places[tensor] for tensor in ends}
            return [
                write_table(self._builder, "TensorMap", name=name, tensor_index=moved.get(index, index))
                for name, index in indices.items()
            ]

        return write_table(
            self._builder,
            "SignatureDef",
            signature_key=key,
            subgraph_index=signature.graph,
            inputs=entries(signature.inputs, graph.inputs),
            outputs=entries(signature.outputs, graph.outputs),
        )


def _contents(constant: Tensor) -> bytes:
    if constant.dtype == STRING:
        return encoding.encode_strings(constant.value)
    if not constant.bits:
        return constant.value.tobytes()
    low, high = constant.limits
    if not low <= constant.value.min(initial=0) <= constant.value.max(initial=0) <= high:
        raise ValueError(f"tensor {constant!r} has values outside [{low}, {high}]")
    return encoding.pack(constant.value, constant.bits)


def place_tensors(graph: Graph) -> dict[Tensor, int]:
    """Each tensor's index in the file: the graph's own table first, then the others as they are used."""
    used = [tensor for node in graph.nodes for tensor in (*node.inputs, *node.intermediates, *node.outputs) if tensor]
    tensors = dict.fromkeys([*graph.tensors, *graph.inputs, *used, *graph.outputs])
    blocks = [tensor.quant.blocks for tensor in tensors if tensor.quantization]
    tensors |= dict.fromkeys(constant for each in blocks if each for constant in each.tensors)
    return {tensor: index for index, tensor in enumerate(tensors)}


def _indices(tensors: Iterable[Tensor | None], places: Mapping[Tensor, int]) -> tuple[int, ...]:
    return tuple(schema.LEFT_OUT if tensor is None else places[tensor] for tensor in tensors)
