"""What the lowering of an operator may ask about the partition around it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable
from typing import Any

from litejit import ops
from litejit.codegen.dsl import Type, type_of
from litejit.codegen.isa import Isa
from litejit.graph import Graph, Node, Tensor, is_8_bit


class Context:
    """A partition, what it is compiled for, and which of its tensors share memory or lie outside the arena."""

    def __init__(self, graph: Graph, isa: Isa, threads: int = 1, precision: str = "float32") -> None:
        self.graph, self.isa, self.threads, self.precision = graph, isa, threads, precision
        self._boundary = {*graph.inputs, *graph.outputs}
        self._shares: dict[Tensor, Tensor] = {}
        self.views = {node for node in graph.nodes if self._share(node)}  # reshapes that move nothing
        # Other forms of a tensor's present value, such as its quantized one, that earlier steps of this block make.
        self.forms: dict[Tensor, dict[Hashable, Any]] = defaultdict(dict)

    def _share(self, node: Node[ops.Operator]) -> bool:
        if not isinstance(node.op, ops.Reshaping) or node.input().variable:
            return False
        source, result = self.home(node.input()), node.output
        if result not in self._boundary:
            self._shares[result] = source
        elif not self.is_external(source):
            self._shares[source] = result
        else:
            return False
        return True

    def home(self, tensor: Tensor) -> Tensor:
        """The tensor whose memory this one shares; most often itself."""
        while tensor in self._shares:
            tensor = self._shares[tensor]
        return tensor

    def is_external(self, tensor: Tensor) -> bool:
        """Whether it lies outside the arena: in its declared type, and with no spare bytes after it."""
        home = self.home(tensor)
        return home in self._boundary or home.constant

    def stored(self, tensor: Tensor) -> Type:
        """The type of its elements in memory. In the arena, 8-bit tensors are shifted to the ISA's signedness."""
        return self.isa.byte if is_8_bit(tensor) and not self.is_external(tensor) else type_of(tensor.dtype)
