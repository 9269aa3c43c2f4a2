"""A conversion in which each layer is fitted in turn, so that it makes up for the errors of those before it."""

from __future__ import annotations

from collections.abc import Sequence

from litejit import ops
from litejit.graph import Graph, Module, Tensor
from litejit.media.progress import Progress
from litejit.quant.convert import Converted, GridSource, Recipe, convert, nearest
from litejit.quant.data import Inputs
from litejit.quant.layers import Layer, Rounded
from litejit.quant.observed import Observed
from litejit.quant.rounding import fit
from litejit.quant.running import IncrementalRunner, stored


def convert_fitted(
    module: Module, observed: Observed, recipe: Recipe, sample: Sequence[Inputs], regress: bool, progress: Progress
) -> Converted:
    """See `fit` for `regress`."""
    graph = observed.graph
    # A resource variable is read before a layer and written after it, so its graph cannot be run layer by layer.
    if any(isinstance(node.op, ops.VarHandle) for node in graph.nodes):
        return convert(graph, recipe)
    return convert(graph, recipe, _Fitter(module, observed, sample, regress, progress))


class _Fitter:
    """Takes the sample through the float graph and the growing integer one, side by side."""

    def __init__(
        self, module: Module, observed: Observed, sample: Sequence[Inputs], regress: bool, progress: Progress
    ) -> None:
        graph, self._seen, self._importance = observed.graph, observed.seen, observed.importance
        self._module, self._graph, self._progress = module, graph, progress
        self._sample, self._regress = sample, regress
        self._positions = {node: position for position, node in enumerate(graph.nodes)}
        self._last_uses = {x.index: position for node, position in self._positions.items() for x in node.operands}
        self._position = 0
        self._exact = self._runner(graph.inputs)
        self._rounded: IncrementalRunner | None = None

    def __call__(self, layer: Layer, x: Tensor, before: Graph, weights: GridSource) -> Rounded:
        self._position = self._positions[layer.node]
        self._progress("Fitting layers", self._position + 1, len(self._positions))
        if isinstance(layer.node.op, ops.Transposed) or layer.source not in self._seen:
            return nearest(layer, x, before, weights)
        self._rounded = self._rounded or self._runner(before.inputs)
        exact = self._exact.reach(layer.source, self._graph.nodes[: self._position])
        return fit(
            layer,
            x,
            exact,
            self._rounded.reach(x, before.nodes),
            weights,
            self._importance.get(layer.node.output),
            self._regress,
        )

    def _runner(self, inputs: Sequence[Tensor]) -> IncrementalRunner:
        sample = [{x: stored(value, x) for x, value in zip(inputs, each, strict=True)} for each in self._sample]
        return IncrementalRunner(
            self._module, sample, lambda tensor: self._last_uses.get(tensor.index, -1) >= self._position
        )
