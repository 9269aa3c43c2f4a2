"""Operators that only call other graphs of the module. Passes replace them before any shape is known."""

from __future__ import annotations

from litejit.graph import Node, Shape
from litejit.graph.frozen import frozen
from litejit.ops.base import MANY, Operator, operator
from litejit.ops.dtypes import HANDLES, VALUES


@frozen
class Call(Operator):
    types = (*VALUES, *HANDLES)
    arity = (0, MANY)
    pure = False

    def shapes(self, node: Node) -> list[Shape]:
        return [tensor.shape for tensor in node.outputs]


@operator("STABLEHLO_COMPOSITE")
class Composite(Call):
    """A named operation, such as "odml.rms_norm", that means what its decomposition graph does."""

    name_: str = ""
    decomposition_subgraph_index: int = 0
    composite_attributes: bytes = b""  # a FlexBuffer map
    composite_attributes_format: int = 0
    version_: int = 0


@operator("STABLEHLO_CASE")
class Case(Call):
    """Takes an index, and the inputs of the branch that it chooses. An index out of range chooses the last."""

    branch_subgraph_indices: tuple[int, ...] = ()
