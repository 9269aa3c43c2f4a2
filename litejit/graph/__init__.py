"""The model as data: tensors, quantization and nodes."""

from litejit.graph.graph import Cut, Graph, Module, Node, Operation, Signature
from litejit.graph.tensor import (
    RESOURCE,
    STRING,
    Blocks,
    Quantization,
    Shape,
    Tensor,
    initial_value,
    is_8_bit,
    is_scalar,
    scale_of,
)

__all__ = [
    "RESOURCE", "STRING", "Blocks", "Cut", "Graph", "Module", "Node", "Operation", "Quantization", "Shape",
    "Signature", "Tensor", "initial_value", "is_8_bit", "is_scalar", "scale_of",
]  # fmt: skip
