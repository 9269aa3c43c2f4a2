"""Which of a graph's outputs are the next call's inputs, as a language model's cache and an RNN's state are."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from litejit.delegate import aligned
from litejit.graph import Graph, Module, Tensor, initial_value, scale_of
from litejit.graph.sizes import rows_of, with_size

Item = TypeVar("Item")


def names_of(module: Module, graph: int, end: str, tensors: Iterable[Tensor]) -> tuple[str, ...]:
    """What a graph's signatures call these "inputs" or "outputs", or else the tensors' own names."""
    signatures = [signature for signature in module.signatures.values() if signature.graph == graph]
    names = {index: name for signature in signatures for name, index in getattr(signature, end).items()}
    return tuple(names.get(tensor.index, tensor.name) for tensor in tensors)


def find_caches(module: Module, graph: int, updates: Iterable[tuple[int, int]]) -> set[int]:
    """The indices of the inputs and outputs that pair up, by their names or as the positions in `updates`."""
    inputs, outputs = module.graphs[graph].inputs, module.graphs[graph].outputs
    named = dict(zip(names_of(module, graph, "inputs", inputs), inputs, strict=True))
    results = zip(names_of(module, graph, "outputs", outputs), outputs, strict=True)
    pairs = [(named[name], y) for name, y in results if name and name in named]
    pairs += [(inputs[source], outputs[target]) for source, target in updates if target < len(outputs)]
    return {x.index for pair in pairs for x in pair if x.shape and (x in inputs) != (x in outputs)}


class Wiring:
    """Where the values that are fed back enter and leave one graph. Each goes by the name of its input.

    `pairs` gives the input for each output, by name; a graph may have only one of the two if another signature has the
    other. With None, each output goes to the input of its own name.
    """

    def __init__(
        self, module: Module, graph: int, outputs: Sequence[Tensor], pairs: Mapping[str, str] | None = None
    ) -> None:
        self._inputs = inputs = module.graphs[graph].inputs
        takes, gives = names_of(module, graph, "inputs", inputs), names_of(module, graph, "outputs", outputs)
        if pairs is None:
            pairs = {name: name for name in gives if name in takes}
        _check_names(module, "outputs", gives, list(pairs))
        _check_names(module, "inputs", takes, list(pairs.values()))
        self._taken = {position: name for position, name in enumerate(takes) if name in pairs.values()}
        self._given = {position: pairs[name] for position, name in enumerate(gives) if name in pairs}
        if not self._taken and not self._given:
            raise ValueError(
                f"nothing is fed back from the outputs {list(gives)} to the inputs {list(takes)}; "
                "name the pairs, as in Feedback({output: input})"
            )
        positions = {name: position for position, name in self._taken.items()}
        # The positions of each input and of the output that replaces it.
        self.pairs = frozenset((positions[name], at) for at, name in self._given.items() if name in positions)
        for source, target in self.pairs:
            _check_alike(inputs[source], outputs[target])
        self._free = Graph((), self.free_inputs(inputs), ())
        self._returned = self.free_outputs(range(len(outputs)))

    def free_inputs(self, items: Iterable[Item]) -> tuple[Item, ...]:
        """Of one item for each input, those for the inputs that a caller passes."""
        return tuple(item for position, item in enumerate(items) if position not in self._taken)

    def free_outputs(self, items: Iterable[Item]) -> tuple[Item, ...]:
        return tuple(item for position, item in enumerate(items) if position not in self._given)

    def gather(self, passed: Sequence[Any], values: Mapping[str, np.ndarray]) -> list[Any]:
        """All the inputs. One with no value yet starts as a variable does, with a row for each of a batch's."""
        inputs = list(passed)
        for position, name in self._taken.items():
            if (value := values.get(name)) is None:
                tensor, rows = self._inputs[position], rows_of(self._free, list(map(np.shape, passed)))
                shape = with_size(tensor.shape, 0, rows) if tensor.shape[:1] == (1,) else tensor.shape
                value = initial_value(replace(tensor, shape=shape), aligned.zeros)
            inputs.insert(position, value)
        return inputs

    def scatter(self, outputs: Sequence[np.ndarray], values: dict[str, np.ndarray]) -> list[np.ndarray]:
        """Keep the outputs that are fed back, and give the others."""
        for position, name in self._given.items():
            values[name] = outputs[position]
        return [outputs[position] for position in self._returned]


def _check_names(module: Module, end: str, own: Sequence[str], wanted: Collection[str]) -> None:
    known = dict.fromkeys((*own, *(name for entry in module.signatures.values() for name in getattr(entry, end))))
    for name in wanted:
        if name not in known:
            raise ValueError(f"the feedback names {name!r} among the {end}, which are {list(known)}")
        if own.count(name) > 1 or sum(other == name for other in wanted) > 1:
            raise ValueError(f"the name {name!r} is used more than once among the {end} that are fed back")


def _check_alike(x: Tensor, y: Tensor) -> None:
    if x.type_name != y.type_name or (x.dtype.kind in "iu" and scale_of(x) != scale_of(y)):
        ends = [f"{end!r} with scale and zero point {scale_of(end)}" if scale_of(end) else repr(end) for end in (y, x)]
        raise ValueError("output {} cannot be fed to input {}".format(*ends))
