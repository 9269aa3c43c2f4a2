"""Judging nodes on equal inputs, so that one node's rounding is not taken for a fault of those after it."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from litejit.api.model import Model
from litejit.cli.common import shortened
from litejit.graph import RESOURCE, Graph, Module, Node, Tensor
from litejit.ops.tolerances import allowance, errors, is_float, is_real, tolerances
from litejit.runtime.engine import open_engine
from litejit.runtime.file import open_file
from litejit.runtime.options import Options

Values = Mapping[Tensor, np.ndarray]


class Disagreement(RuntimeError):
    """A check has failed."""


@dataclass(frozen=True)
class Mismatch:
    """Two values of one tensor that differ by more than is allowed."""

    tensor: Tensor
    found: np.ndarray
    wanted: np.ndarray
    allowed: float  # as a difference

    @classmethod
    def of(cls, tensor: Tensor, found: np.ndarray, wanted: np.ndarray, tolerance: float) -> Mismatch | None:
        mismatch = cls(tensor, found, wanted, allowance(tensor, wanted, tolerance))
        return mismatch if mismatch.wrong.any() else None

    @property
    def wrong(self) -> np.ndarray:
        """Which values differ by more than is allowed."""
        same_shape = self.found.shape == self.wanted.shape
        return errors(self.found, self.wanted) > self.allowed if same_shape else np.ones(self.found.size or 1, bool)

    def __str__(self) -> str:
        name = f"tensor {self.tensor.index} ({shortened(self.tensor.name, 40)!r})"
        if self.found.shape != self.wanted.shape:
            return f"{name} has shape {list(self.found.shape)}, not {list(self.wanted.shape)}"
        return (
            f"{self.wrong.sum():,} of the {self.found.size:,} values of {name} differ, "
            f"by up to {errors(self.found, self.wanted).max():.6g} where {self.allowed:.3g} is allowed"
        )


class Subject:
    """One graph of a module, just as the file has it, with its inputs. Every run starts from a fresh state."""

    def __init__(self, module: Module, index: int, arrays: Sequence[np.ndarray], options: Options) -> None:
        self.module, self.index, self.options = module, index, options
        self.graph = module.graphs[index]
        self.inputs = dict(zip(self.graph.inputs, arrays, strict=True))
        # A variable that a node writes is later updated in place, and shows in the results of the node that does so.
        self.tensors = [y for y in self.graph.producers if y.dtype != RESOURCE and not y.variable]
        self._constants: set[Tensor] = set()  # what nodes compute from constants alone
        for node in self.graph.nodes:
            if node.op.pure and self._constants.issuperset(node.operands):
                self._constants.update(node.outputs)

    def compiled(self, wanted: Sequence[Tensor]) -> Values:
        return self._run(wanted, {}, self.options)

    def reference(self, found: Values) -> Values:
        """The tensors of `found` on the reference, where each node reads any of them from `found`."""
        return self._run(list(found), found, replace(self.options, reference=True, strict=False))

    def mismatches(self, found: Values, wanted: Values) -> Iterator[tuple[Node, Mismatch]]:
        """In the order of the nodes."""
        allowed = self.tolerances(found)
        for tensor in (tensor for tensor in self.tensors if tensor in found):
            if mismatch := Mismatch.of(tensor, found[tensor], wanted[tensor], allowed[tensor]):
                yield self.graph.producers[tensor], mismatch

    def require_agreement(self, found: Values) -> None:
        for node, mismatch in self.mismatches(found, self.reference(found)):
            raise Disagreement(f"litejit and the reference differ at {node}: {mismatch}")

    def tolerances(self, equal: Collection[Tensor] = ()) -> dict[Tensor, float]:
        return tolerances(self.module, self.graph, equal, self.options.precision == "half")

    def step_outputs(self, steps: Sequence[Sequence[int]]) -> list[Tensor]:
        """The tensors that pass between steps, given each step's nodes. Asking for these leaves the steps whole."""
        places: dict[int, set[int]] = {}
        for place, indices in enumerate(steps):
            for index in indices:
                places.setdefault(index, set()).add(place)
        for node in self.graph.nodes:  # one that needs no step, such as a RESHAPE, goes with the step before it
            before = (self.graph.producers.get(x) for x in node.operands)
            places.setdefault(node.index, next((places[other.index] for other in before if other), set()))

        def leaves(tensor: Tensor, reader: Node) -> bool:
            decides = is_float(tensor.dtype) and not all(map(is_real, reader.outputs))  # so no tolerance would do
            return decides or places[reader.index].isdisjoint(places[self.graph.producers[tensor].index])

        inner = (y for y in self.tensors if y not in self._constants)
        return [y for y in inner if y in self.graph.outputs or any(leaves(y, x) for x in self.graph.consumers[y])]

    def rewired(self, wanted: Sequence[Tensor], given: Values) -> tuple[Module, list[np.ndarray]]:
        """A module whose graph gives `wanted`, and in which nodes read `given` from further inputs; and all its inputs.

        Only real numbers are given. Other tensors agree exactly or not at all, and they may be shapes.
        """
        table, fed = list(self.graph.tensors), {}
        for tensor, array in (*self.inputs.items(), *given.items()):
            if tensor in self.inputs:
                fed[tensor] = table[tensor.index] = replace(tensor, shape=array.shape, signature=None)
            elif is_real(tensor) and tensor not in self._constants and self.graph.consumers[tensor]:
                fed[tensor] = replace(tensor, shape=array.shape, signature=None, index=len(table))
                table.append(fed[tensor])
        nodes = tuple(
            replace(node, inputs=tuple(x and fed.get(x, x) for x in node.inputs)) for node in self.graph.nodes
        )
        outputs = tuple(fed[y] if y in self.inputs else y for y in wanted)
        graphs = list(self.module.graphs)
        graphs[self.index] = Graph(nodes, tuple(fed.values()), outputs, tuple(table), self.graph.name)
        return Module(tuple(graphs)), [(self.inputs if x in self.inputs else given)[x] for x in fed]

    def _run(self, wanted: Sequence[Tensor], given: Values, options: Options) -> Values:
        if not wanted:
            return {}
        module, arrays = self.rewired(wanted, given)
        return dict(zip(wanted, Model(open_engine(open_file(module), options), self.index).run(arrays), strict=True))
