"""Tensors and nodes as the dictionaries that TFLite's Interpreter describes them with."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from litejit.api.subgraph import Subgraph
from litejit.graph import RESOURCE, STRING, Tensor

Details = dict[str, Any]


def tensor_details(subgraph: Subgraph, tensor: Tensor) -> Details:
    shape, quant = subgraph.shape(tensor), tensor.quantization
    return {
        "name": tensor.name,
        "index": tensor.index,
        "shape": np.array(shape, np.int32),
        "shape_signature": np.array(tensor.signature or shape, np.int32),
        "dtype": scalar_type(tensor),
        "quantization": (float(quant.scale), quant.zero_point) if quant and not quant.per_channel else (0.0, 0),
        "quantization_parameters": {
            "scales": np.array(quant.scales if quant else [], np.float32),
            "zero_points": np.array(quant.zero_points if quant else [], np.int32),
            "quantized_dimension": quant.axis if quant else 0,
            "block_size": quant.block_size if quant else 0,
        },
        "sparsity_parameters": {},
    }


def operators(subgraph: Subgraph) -> list[tuple[str, Sequence[Tensor | None], Sequence[Tensor]]]:
    """The name, inputs and outputs of the file's operators and then, once allocated, of each compiled partition."""
    partitions = subgraph.workspace.plan.partitions if subgraph.workspace else ()
    return [
        *((node.op.name, node.inputs, node.outputs) for node in subgraph.graph.nodes),
        *(("DELEGATE", part.inputs, part.outputs) for part in partitions if part.compiled),
    ]


def indices(tensors: Sequence[Tensor | None]) -> np.ndarray:
    return np.array([-1 if tensor is None else tensor.index for tensor in tensors], np.int32)


def operator_details(index: int, name: str, inputs: Sequence[Tensor | None], outputs: Sequence[Tensor]) -> Details:
    return {
        "index": index,
        "op_name": name,
        "inputs": indices(inputs),
        "outputs": indices(outputs),
        "operand_types": [scalar_type(tensor) for tensor in inputs if tensor is not None],
        "result_types": [scalar_type(tensor) for tensor in outputs],
    }


def scalar_type(tensor: Tensor) -> type[np.generic]:
    return {RESOURCE: np.object_, STRING: np.bytes_}.get(tensor.dtype, tensor.dtype.type)
