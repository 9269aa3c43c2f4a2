"""Random weights that behave as trained ones do: every layer uses its range, and the logits follow the input."""

from __future__ import annotations

import numpy as np

from litejit.graph import Graph, Tensor
from litejit.models.names import Variant
from litejit.models.network import Slot, assemble
from litejit.models.normalizing import normalize
from litejit.quant.layers import Layer
from litejit.quant.scales import Range

_PROBE_SIZE = 224  # the statistics of larger pictures are the same, and only take longer
_SPREAD = 1.5  # of each layer's output: ReLU6 then clamps a few values, and hard-swish works on its curve
_HEADROOM = 1.25  # for the layers after a pooling, of which the probe shows only a few values


def seeded(variant: Variant) -> tuple[Graph, dict[Tensor, Range]]:
    """A float graph for pictures in [-1, 1], and the range of each of its tensors."""
    rng = np.random.default_rng(0)
    ranges: dict[Tensor, Range] = {}

    def draw(slot: Slot) -> tuple[np.ndarray, np.ndarray]:
        # A positive mean keeps most units active. With half of them off, a deep random network amplifies rounding.
        return rng.standard_normal(slot.shape, np.float32), rng.normal(1.5 if slot.norm else 0, 0.5, slot.shape[0])

    def note(tensor: Tensor, x: np.ndarray) -> None:
        ranges[tensor] = Range.of(x * _HEADROOM if _pooled(x) else x)

    graph = assemble(variant, draw)
    return normalize(graph, _pictures(rng, min(variant.size, _PROBE_SIZE)), _standardize, note), ranges


def _pictures(rng: np.random.Generator, size: int) -> np.ndarray:
    """White noise, as benchmarks feed, then small and large patches of colour, as photos have."""
    patches = [
        rng.uniform(-1, 1, (size, size, 3)).repeat(side, 0)[:size].repeat(side, 1)[:, :size] for side in (1, 4, 16)
    ]
    return np.array(patches, np.float32)


def _standardize(layer: Layer, sums: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """One gain for the whole layer, so that its channels differ in spread. The drawn bias becomes the mean."""
    rows = sums.reshape(-1, sums.shape[-1])
    # Pooled values differ little between pictures. Removing all that they share would magnify their rounding.
    centre = rows.mean(axis=0) * (0.5 if _pooled(sums) else 1)
    gains = np.full(len(centre), _SPREAD / (rows - centre).std())
    return gains, layer.bias - centre * gains


def _pooled(x: np.ndarray) -> bool:
    return x.size == len(x) * x.shape[-1]
