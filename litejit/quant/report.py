"""What quantizing did to a model's accuracy, and which layers did it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from litejit.graph import Node
from litejit.quant.convert import Converted
from litejit.quant.measure import Accuracy, decibels
from litejit.quant.rules import reals


@dataclass(frozen=True)
class LayerNoise:
    index: int  # among the operators of the quantized file
    operator: str
    name: str  # of its result
    dtype: str
    snr: float | None  # of the results, were this the only 8-bit layer; None if it has no integer form
    share: float  # of the noise of all layers, were they all 8-bit

    @property
    def eight_bit(self) -> bool:
        return self.dtype in ("int8", "uint8")


@dataclass(frozen=True)
class Report:
    inputs: int  # in the calibration data
    held_out: Accuracy | None  # on inputs that took no part in calibration; None if there were too few to spare any
    fitted: Accuracy  # on the inputs that the layers were fitted to
    baseline: Accuracy  # of plain min/max quantization, on the same inputs as `accuracy`
    layers: list[LayerNoise]  # the noisiest first
    float_graphs: int  # the file's other graphs, which are left as they are

    @property
    def accuracy(self) -> Accuracy:
        return self.held_out or self.fitted

    def accuracy_table(self) -> Sequence[tuple[str, ...]]:
        """A row of headings, then the rows."""
        judged = "held-out" if self.held_out else "calibration"
        measured = {
            "quantized, on held-out inputs": self.held_out,
            "quantized, on calibration inputs": self.fitted,
            f"plain min/max, on {judged} inputs": self.baseline,
        }
        return [("", "inputs", "signal to noise", "top-1 agreement")] + [
            (title, str(x.inputs), f"{x.snr:.1f} dB", "-" if x.agreement is None else f"{x.agreement:.0%}")
            for title, x in measured.items()
            if x
        ]

    def layer_table(self) -> Sequence[tuple[str, ...]]:
        """A row of headings, then one for each of `layers`."""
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

    def notes(self) -> list[str]:
        wide = [layer for layer in self.layers if not layer.eight_bit]
        formless = sorted({layer.operator for layer in wide if layer.snr is None})
        notes = [f"{len(self.layers) - len(wide)} of {len(self.layers)} layers are 8-bit."]
        if formless:
            notes.append(f"Left in float for want of an integer form: {', '.join(formless)}.")
        if self.float_graphs:
            notes.append(f"Only the main graph is quantized; the file has {self.float_graphs} more, left as they were.")
        if not self.held_out:
            notes.append(f"With only {self.inputs} inputs none was held out, so these figures flatter the model.")
        return notes


def rank_layers(converted: Converted, noise: Mapping[Node, float]) -> list[LayerNoise]:
    positions = {node: position for position, node in enumerate(converted.graph.nodes)}
    total = sum(noise.values()) or 1
    layers = [
        LayerNoise(
            positions[new],
            old.op.name,
            results[0].name,
            str(new.outputs[old.outputs.index(results[0])].dtype),
            decibels(noise[old]) if old in noise else None,
            noise.get(old, 0) / total,
        )
        for old, new in converted.nodes.items()
        if (results := reals(old.outputs))
    ]
    return sorted(layers, key=lambda layer: -layer.share)
