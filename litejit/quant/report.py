"""What quantizing did to a model's accuracy, size and speed, and which layers did it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from litejit.graph import Node
from litejit.media.text import Table, duration, file_size
from litejit.ops.dtypes import FLOAT32
from litejit.quant.convert import Converted
from litejit.quant.costs import Cost
from litejit.quant.measure import Accuracy
from litejit.quant.rules import hybrid_weights, reals
from litejit.quant.schemes import Scheme
from litejit.tasks.measures import decibels

_FEW = 8  # held-out inputs
_EXCELLENT, _GOOD, _FAIR = 30, 20, 12  # the least signal to noise of each verdict, in dB


@dataclass(frozen=True)
class LayerNoise:
    index: int  # among the operators of the quantized graph
    operator: str
    name: str  # of its result
    dtype: str  # of its result, or of its weights where only they are integers
    snr: float | None  # of the results, were this the only quantized layer; None if it has no integer form or no data
    share: float  # of the noise of all layers, were they all quantized


@dataclass(frozen=True)
class GraphReport:
    """Of one signature. The accuracies are None if it had no calibration data."""

    inputs: int  # in the calibration data
    held_out: Accuracy | None  # on inputs that took no part in calibration; None if there were too few to spare any
    fitted: Accuracy | None  # on the inputs that the layers were fitted to
    baseline: Accuracy | None  # of min/max ranges and nearest rounding, on the same inputs as `accuracy`
    layers: list[LayerNoise]  # the noisiest first

    @property
    def accuracy(self) -> Accuracy | None:
        return self.held_out or self.fitted

    def shifted(self, count: int) -> GraphReport:
        """For the graph with so many more nodes at its start."""
        return replace(self, layers=[replace(layer, index=layer.index + count) for layer in self.layers])

    def layer_table(self) -> Table:
        """One row for each of `layers`."""
        return [("node", "operator", "result", "type", "alone", "share")] + [
            (
                str(x.index),
                x.operator,
                x.name,
                x.dtype,
                *(("-", "-") if x.snr is None else (f"{x.snr:.1f} dB", f"{x.share:.1%}")),
            )
            for x in self.layers
        ]


@dataclass(frozen=True)
class Report(GraphReport):
    """Of a file. The inherited fields are those of its first signature that had data."""

    scheme: Scheme
    before: Cost
    after: Cost
    preprocessing: str | None  # how photos became inputs, if the data were photos
    signature: str  # the key of that first signature
    others: Mapping[str, GraphReport]  # the rest, by key
    float_graphs: int  # the branches and loop bodies that are left as they are

    @property
    def signatures(self) -> Mapping[str, GraphReport]:
        return {self.signature: self, **self.others}

    def verdict(self) -> str:
        """On the worst of the signatures."""
        measured = [each.accuracy.snr for each in self.signatures.values() if each.accuracy]
        if not measured:
            return "Not measured: give calibration data to learn the accuracy, and to round the weights better."
        noise = f"the error in the results is {100 * 10 ** (-min(measured) / 20):.3g}% of their size"
        if min(measured) >= _EXCELLENT:
            return f"Excellent: {noise}, which should not show."
        if min(measured) >= _GOOD:
            return f"Good: {noise}, so only close calls should change."
        if min(measured) >= _FAIR:
            advice = f"Check it with `litejit evaluate`, or try {self.scheme.fallback}."
            return f"Fair: {noise}, so some answers will change. {advice}"
        return f"Poor: {noise}, so many answers will change. Try {self.scheme.fallback}."

    def cost_table(self) -> Table:
        return [("", "size", "latency")] + [
            (title, file_size(x.size), "-" if x.latency is None else duration(x.latency))
            for title, x in (("float", self.before), (self.scheme.name, self.after))
        ]

    def accuracy_table(self) -> Table:
        """It has no rows if nothing was measured, and top-1 agreement only for a classifier."""
        measured: dict[str, Accuracy] = {}
        for key, each in self.signatures.items():
            plain = "plain min/max" if self.scheme.static else "nearest rounding"
            titled = {
                "quantized, on held-out inputs": each.held_out,
                "quantized, on calibration inputs": each.fitted,
                f"{plain}, on {'held-out' if each.held_out else 'calibration'} inputs": each.baseline,
            }
            measured |= {f"{key}: {title}" if self.others else title: x for title, x in titled.items() if x}
        rows = [("", "inputs", "signal to noise", "top-1 agreement")] + [
            (title, str(x.inputs), f"{x.snr:.1f} dB", "-" if x.agreement is None else f"{x.agreement:.0%}")
            for title, x in measured.items()
        ]
        return rows if any(x.agreement is not None for x in measured.values()) else [row[:-1] for row in rows]

    def notes(self) -> list[str]:
        notes = [self.preprocessing] if self.preprocessing else []
        for key, each in self.signatures.items():
            notes += [f"{key}: {note}" if self.others else note for note in self._notes(each)]
        if self.float_graphs:
            notes.append(f"The {self.float_graphs} graphs of its branches and loops are left in float.")
        return notes

    def _notes(self, graph: GraphReport) -> Iterator[str]:
        if not (self.scheme.static and graph.inputs):
            counts = Counter(layer.dtype for layer in graph.layers)
            yield f"Layers by their weights: {', '.join(f'{n} {name}' for name, n in counts.most_common()) or 'none'}."
            if self.scheme.static:
                yield "It had no calibration data of its own, so its activations stay float."
        else:
            dtype = self.scheme.activations
            count = sum(layer.dtype == dtype.name for layer in graph.layers)
            yield f"{count} of {len(graph.layers)} layers are {8 * dtype.itemsize}-bit."
            if dynamic := sum(layer.dtype == "dynamic8" for layer in graph.layers):
                yield f"Another {dynamic} have 8-bit weights and float activations."
            if formless := sorted({x.operator for x in graph.layers if x.snr is None and x.dtype == "float32"}):
                yield f"Left in float, having no integer form: {', '.join(formless)}."
        if graph.inputs and not graph.held_out:
            yield f"With only {graph.inputs} inputs none was held out, so these figures are too optimistic."
        elif graph.held_out and graph.held_out.inputs < _FEW:
            yield f"Only {graph.held_out.inputs} of the {graph.inputs} inputs were held out, so the figures are rough."


def rank_layers(converted: Converted, noise: Mapping[Node, float], weights_only: bool) -> list[LayerNoise]:
    """Where only weights are quantized, the nodes that have none are left out."""
    positions = {node: position for position, node in enumerate(converted.graph.nodes)}
    total, layers = sum(noise.values()) or 1, []
    for old, new in converted.nodes.items():
        weights = hybrid_weights(old) if weights_only else None
        if (results := reals(old.outputs)) and (weights or not weights_only):
            typed = new.input(old.inputs.index(weights)) if weights else new.outputs[old.outputs.index(results[0])]
            snr, share = decibels(noise[old]) if old in noise else None, noise.get(old, 0) / total
            dtype = "dynamic8" if typed.dtype == FLOAT32 and any(x and x.quantization for x in new.inputs[1:]) else None
            layers.append(
                LayerNoise(positions[new], old.op.name, results[0].name, dtype or typed.type_name, snr, share)
            )
    return sorted(layers, key=lambda layer: -layer.share)
