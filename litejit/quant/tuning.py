"""Quantizing one graph with calibration data: the stages in order, and the search for a file that meets the targets."""

from __future__ import annotations

from collections.abc import Container, Mapping
from dataclasses import dataclass, replace

import numpy as np

from litejit.graph import Module, Node
from litejit.media.progress import Progress
from litejit.ops.dtypes import FLOAT32, INT8, INT16
from litejit.quant.calibrate import Calibration, spread_over
from litejit.quant.convert import Converted, Recipe, convert
from litejit.quant.equalize import equalize
from litejit.quant.fitting import convert_fitted
from litejit.quant.layers import Digest
from litejit.quant.measure import Accuracy, Evaluator, layer_noise
from litejit.quant.observed import Observed
from litejit.quant.ranges import choose_ranges, extremes, rounding_noise, wide_ranges, with_headroom
from litejit.quant.report import GraphReport, rank_layers
from litejit.quant.schemes import Scheme
from litejit.quant.swish import decompose_swishes, swishes, worth_decomposing
from litejit.quant.widening import fewest, mixed, widening_order

_NOISE_INPUTS = 4


@dataclass(frozen=True)
class Targets:
    snr: float | None = None
    agreement: float | None = None
    wider: np.dtype = FLOAT32  # the type of the layers that are kept out of 8 bits

    def met(self, accuracy: Accuracy) -> bool:
        enough = self.snr is None or accuracy.snr >= self.snr
        return enough and (self.agreement is None or (accuracy.agreement or 0) >= self.agreement)

    def describe(self, snr: float | None, agreement: float | None) -> str:
        """Those of the two figures that have a target."""
        parts = [f"{round(snr or 0, 1):g} dB"] if self.snr is not None else []
        return " and ".join(parts + ([f"{agreement:.1%} agreement"] if self.agreement is not None else []))


@dataclass(frozen=True)
class _Attempt:
    observed: Observed
    recipe: Recipe
    converted: Converted
    evaluator: Evaluator
    accuracy: Accuracy
    regressed: bool = False


@dataclass(frozen=True)
class Tuner:
    module: Module
    calibration: Calibration
    scheme: Scheme
    targets: Targets
    progress: Progress

    def run(self, start: Recipe, pinned: Container[Digest] = ()) -> tuple[Converted, GraphReport]:
        """`start` has all but the ranges. The layers whose digests are `pinned` share their weights with others."""
        calibration, seen = self.calibration, self.calibration.observed
        if self.targets.agreement is not None and not calibration.classifier:
            raise ValueError("top-1 agreement is for classifiers, and this model is not one; ask for a signal to noise")
        self.progress("Choosing ranges", 0, None)
        plain = self._evaluated(seen, recipe := replace(start, ranges=extremes(seen)), convert(seen.graph, recipe))
        tuned = self._equalized(pinned)
        if self.scheme.static:
            recipe = replace(start, ranges=(with_headroom if start.dtype == INT16 else choose_ranges)(tuned))
        if self.scheme.mixed:
            noise = self._noise(self._fitted(tuned, recipe, regress=False))
            best = self._best_fit(tuned, mixed(tuned, recipe, noise, self.targets.wider))
        else:
            best = self._better(self._best_fit(tuned, recipe), plain)
            noise = self._noise(best)
        if not self.targets.met(best.accuracy):
            best = self._reach_targets(best, noise)
        report = GraphReport(
            inputs=calibration.count,
            held_out=best.accuracy if calibration.held_out else None,
            fitted=best.evaluator.accuracy(calibration.sample),
            baseline=plain.accuracy,
            layers=rank_layers(best.converted, noise, not self.scheme.static),
        )
        return best.converted, report

    def _equalized(self, pinned: Container[Digest]) -> Observed:
        """Which activations cause much noise shows only once the rest of it is equalized."""
        observed, dtype = self.calibration.observed, self.scheme.activations
        if dtype == INT16:
            return observed
        equalized = equalize(observed, dtype if self.scheme.static else INT8, pinned)
        candidates = [layer.output for layer in swishes(observed)] if self.scheme.static else []
        if not candidates:
            return equalized
        decomposed = equalize(decompose_swishes(observed, candidates), dtype, pinned)
        chosen = worth_decomposing(candidates, decomposed.graph, rounding_noise(equalized), rounding_noise(decomposed))
        return equalize(decompose_swishes(observed, chosen), dtype, pinned) if chosen else equalized

    @staticmethod
    def _better(*attempts: _Attempt) -> _Attempt:
        return max(attempts, key=lambda attempt: attempt.accuracy.snr)

    def _best_fit(self, observed: Observed, recipe: Recipe) -> _Attempt:
        """Regression counts all positions alike, so it can harm a model in which a few tokens decide the result.

        It would overfit synthetic inputs.
        """
        choices = (False,) if self.calibration.synthetic else (True, False)
        return self._better(*(self._fitted(observed, recipe, regress) for regress in choices))

    def _fitted(self, observed: Observed, recipe: Recipe, regress: bool) -> _Attempt:
        recipe = replace(recipe, ranges={**recipe.ranges, **wide_ranges(observed, recipe.wider)})
        sample = [example.inputs for example in self.calibration.sample]
        converted = convert_fitted(self.module, observed, recipe, sample, regress, self.progress)
        return replace(self._evaluated(observed, recipe, converted), regressed=regress)

    def _widened(self, start: _Attempt, nodes: list[Node]) -> _Attempt:
        wider = dict.fromkeys(nodes, self.targets.wider) | dict(start.recipe.wider)
        return self._fitted(start.observed, replace(start.recipe, wider=wider), start.regressed)

    def _evaluated(self, observed: Observed, recipe: Recipe, converted: Converted) -> _Attempt:
        evaluator = Evaluator(self.module, converted.graph, self.calibration)
        accuracy = evaluator.accuracy(self.calibration.held_out or self.calibration.sample)
        return _Attempt(observed, recipe, converted, evaluator, accuracy)

    def _noise(self, attempt: _Attempt) -> dict[Node, float]:
        """Of the layers as they were fitted. Nearest rounding can ruin one that the fitted bias puts right."""
        self.progress("Measuring layers", 0, None)
        sample = spread_over([example.inputs for example in self.calibration.sample], _NOISE_INPUTS)
        return layer_noise(self.module, attempt.observed, attempt.converted, sample)

    def _reach_targets(self, start: _Attempt, noise: Mapping[Node, float]) -> _Attempt:
        """Widen the fewest layers that do it. A file whose weights are all float again does not count."""
        targets = self.targets
        order = [node for node in widening_order(start.observed.graph, noise) if node not in start.recipe.wider]
        layers = [at for at, node in enumerate(order) if node in start.converted.rounded]
        most = layers[-1] if layers and targets.wider == FLOAT32 else len(order)
        best = fewest(most, lambda count: self._widened(start, order[:count]), lambda each: targets.met(each.accuracy))
        if not targets.met(best.accuracy):
            hints = ["Ask for less"]
            hints += ["widen to float32"] if targets.wider == INT16 else []
            hints += (
                ["keep the inputs and outputs in float"] if self.scheme.static and not start.recipe.float_io else []
            )
            raise ValueError(
                f"{targets.describe(targets.snr, targets.agreement)} is out of reach: with every layer"
                f"{' but one' if most < len(order) else ''} in {targets.wider}, the model has "
                f"{targets.describe(best.accuracy.snr, best.accuracy.agreement)}. {', or '.join(hints)}"
            )
        return best
