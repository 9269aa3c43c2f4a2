"""The model as data: tensors, quantization and nodes."""

from litejit.graph.graph import Graph, Module, Node, Operation, Signature
from litejit.graph.tensor import Quantization, Shape, Tensor, initial_value

__all__ = ["Graph", "Module", "Node", "Operation", "Quantization", "Shape", "Signature", "Tensor", "initial_value"]
