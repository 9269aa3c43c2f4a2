"""A float graph with what calibration has found out about its tensors."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from litejit.graph import Graph, Tensor
from litejit.quant.histogram import Distribution


@dataclass(frozen=True)
class Observed:
    graph: Graph
    results: tuple[Tensor, ...]  # where noise is measured: the outputs, or the logits of one that is a softmax
    seen: Mapping[Tensor, Distribution]  # every float tensor that is computed and stayed finite
    sensitivity: Mapping[Tensor, np.ndarray]  # see `sensitivities`
    importance: Mapping[Tensor, np.ndarray]  # likewise

    def noise(self, tensor: Tensor, widths: np.ndarray | float) -> float:
        """The results' ratio of noise to signal if the tensor alone is rounded to 256 steps over these widths."""
        exposed = self.sensitivity[tensor] * self.seen[tensor].nonzero  # zeros are stored exactly
        return float((exposed * (widths / 255) ** 2 / 12).sum())
