"""What the lowering of an operator may ask about the partition around it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable
from typing import Any, NamedTuple

from litejit import ops
from litejit.codegen.dsl import Type, type_of
from litejit.codegen.isa import Isa
from litejit.delegate.common.views import Box, Move, View
from litejit.graph import Graph, Node, Tensor, is_8_bit


class Place(NamedTuple):
    """Where a tensor lies inside a larger one."""

    home: Tensor
    offset: int = 0  # in bytes
    pitch: int = 0  # elements from one pixel to the next, if there is room between them


class Context:
    """A partition, what it is compiled for, and which of its tensors share memory or lie outside the arena."""

    def __init__(self, graph: Graph, isa: Isa, threads: int = 1, precision: str = "float32") -> None:
        self.graph, self.isa, self.threads, self.precision = graph, isa, threads, precision
        self._boundary = {*graph.inputs, *graph.outputs}
        self._shares: dict[Tensor, Tensor] = {}
        self.places: dict[Tensor, Place] = {}  # by `owner`; a back end that nests tensors fills it before it lowers
        self.views = {node for node in graph.nodes if self._share(node)}  # reshapes that move nothing
        # Other forms of a tensor's present value, such as its quantized one, that earlier steps of this block make.
        # The key `Step` gives the step that makes the value itself.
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

    def owner(self, tensor: Tensor) -> Tensor:
        """The one that stands for all the reshapes of a tensor."""
        while tensor in self._shares:
            tensor = self._shares[tensor]
        return tensor

    def home(self, tensor: Tensor) -> Tensor:
        """The tensor in whose memory this one lies; most often itself."""
        tensor = self.owner(tensor)
        return self.places[tensor].home if tensor in self.places else tensor

    def offset(self, tensor: Tensor) -> int:
        """Of its first byte, in its home."""
        return place.offset if (place := self.places.get(self.owner(tensor))) else 0

    def pitch(self, tensor: Tensor) -> int:
        """Elements from pixel to pixel, or 0 if it is dense, as it is unless all its steps list it as `pitched`."""
        return self.places[tensor].pitch if tensor in self.places else 0

    def extent(self, tensor: Tensor) -> int:
        """Its bytes, with the room after each pixel."""
        return tensor.nbytes // tensor.shape[-1] * pitch if (pitch := self.pitch(tensor)) else tensor.nbytes

    def spaced(self, view: View) -> View:
        """The same elements, by the strides that they have in memory."""
        return view.at_pitch(pitch) if (pitch := self.pitch(view.tensor)) else view

    def box(self, move: Move) -> Box:
        """Its bytes as they lie in memory, from the first of each tensor."""
        return Move(self.spaced(move.source), self.spaced(move.target)).box()

    def span(self, tensor: Tensor, part: range) -> range:
        """The bytes of its home that hold this part of its extent. For a run of a larger tensor, all are counted."""
        if (place := self.places.get(self.owner(tensor))) is None or not part:
            return part
        if not place.pitch:
            return range(place.home.nbytes)
        size = tensor.dtype.itemsize
        room = (part[-1] % (place.pitch * size) + 1) - tensor.shape[-1] * size
        return range(place.offset + part.start, min(place.offset + part.stop - max(room, 0), place.home.nbytes))

    def is_needless(self, move: Move) -> bool:
        """Whether its source already lies where its target does."""
        source, target = move.source.tensor, move.target.tensor
        if self.home(source) is not self.home(target) or move.table or self.home(source).variable:
            return False
        box = self.box(move)
        aligned = self.offset(source) + box.source == self.offset(target) + box.target
        return aligned and all(axis.source == axis.target for axis in box.axes)

    def is_external(self, tensor: Tensor) -> bool:
        """Whether it lies outside the arena: in its declared type, and with no spare bytes after it."""
        home = self.home(tensor)
        return home in self._boundary or home.constant

    def stored(self, tensor: Tensor) -> Type:
        """The type of its elements in memory. In the arena, 8-bit tensors are shifted to the ISA's signedness."""
        return self.isa.byte if is_8_bit(tensor) and not self.is_external(tensor) else type_of(tensor.dtype)
