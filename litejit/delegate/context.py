"""What the lowering of an operator may ask about the partition around it."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import numpy as np

from litejit import ops
from litejit.delegate.dsl import Type, Vec, type_of
from litejit.delegate.isa import Isa
from litejit.delegate.plan import Address, Buffer
from litejit.graph import Graph, Node, Tensor

T = TypeVar("T")

_KEPT_RESULTS = 8  # for each owner
_remembered: WeakKeyDictionary[object, dict[Hashable, Any]] = WeakKeyDictionary()


def is_8_bit(tensor: Tensor) -> bool:
    return tensor.dtype in (np.int8, np.uint8)


def scale_of(tensor: Tensor) -> tuple[float, int] | None:
    """Its scale and zero point, in a form that compares and hashes by value."""
    return None if tensor.quantization is None else (float(tensor.quant.scale), tensor.quant.zero_point)


def restore(value: Vec, type: Type) -> Vec:
    """Stored values as another storage type of the same tensor holds them: u8 and i8 differ by 128."""
    return value if value.type is type else (value ^ 0x80).view(type)


def constant(array: np.ndarray) -> Address:
    """The place of an array among the program's weights."""
    return Address(Buffer(np.ascontiguousarray(array).reshape(-1).view(np.uint8)))


def remember(owner: object, key: Hashable, make: Callable[[], T]) -> T:
    """`make()`, computed once for as long as `owner`, a constant or a quantization, lives.

    Both keep their identity when a model is resized, so new shapes reuse packed weights and proofs. Neither the key
    nor the result may refer to the owner.
    """
    results = _remembered.setdefault(owner, {})
    try:
        return results[key]
    except KeyError:
        if len(results) >= _KEPT_RESULTS:
            results.clear()
    return results.setdefault(key, make())


class Context:
    def __init__(self, graph: Graph, isa: Isa, threads: int = 1, precision: str = "float32") -> None:
        self.graph, self.isa, self.threads, self.precision = graph, isa, threads, precision
        self._boundary = {*graph.inputs, *graph.outputs}
        self._shares: dict[Tensor, Tensor] = {}
        self.views = {node for node in graph.nodes if self._share(node)}  # reshapes that move nothing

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


def shift(tensor: Tensor, type: Type) -> int:
    """What is added to a tensor's values, and so to its zero point and bounds, when they are held as `type`."""
    if not is_8_bit(tensor) or type is type_of(tensor.dtype):
        return 0
    return -128 if type.signed else 128
