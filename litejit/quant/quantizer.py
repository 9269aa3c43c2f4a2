"""The stages of quantizing a model, in order."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from litejit.format import write
from litejit.format.files import write_atomically
from litejit.graph import Module, Node
from litejit.ops.dtypes import FLOAT32, INT16
from litejit.quant.calibrate import Calibration, Progress, calibrate, quietly, spread_over
from litejit.quant.convert import Converted, Recipe, convert
from litejit.quant.data import Data, Stream
from litejit.quant.equalize import equalize
from litejit.quant.fitting import convert_fitted
from litejit.quant.measure import Accuracy, Judge, layer_noise
from litejit.quant.observed import Observed
from litejit.quant.prepare import check_float
from litejit.quant.ranges import choose_ranges, extremes
from litejit.quant.report import Report, rank_layers
from litejit.quant.scales import SCHEMES
from litejit.quant.swish import split_swishes, worth_splitting
from litejit.quant.widening import fewest, widening_order
from litejit.runtime.file import ModelLike, open_file

WIDER_TYPES: dict[str, np.dtype] = {"float32": FLOAT32, "int16": INT16}

_NOISE_INPUTS = 4


@dataclass(frozen=True)
class Quantized:
    """A quantized .tflite file, and how good it is."""

    content: bytes
    report: Report

    def save(self, path: str | os.PathLike[str]) -> None:
        write_atomically(path, self.content)


def quantize(
    model: ModelLike,
    calibration: Data,
    *,
    scheme: str = "qs8",
    float_io: bool = False,
    mean: ArrayLike | None = None,
    std: ArrayLike | None = None,
    min_snr: float | None = None,
    widen_to: str = "float32",
    progress: Progress = quietly,
) -> Quantized:
    """Turn a float32 or float16 model into an 8-bit one.

    Args:
        calibration: typical inputs: a folder of photos, an .npy or .npz of stacked inputs, or any iterable.
        scheme: "qs8" (int8, weights per channel) or "qu8" (uint8, weights per tensor).
        float_io: keep the inputs and outputs in float32.
        mean, std: a photo in a folder becomes (pixel - mean) / std, for pixels from 0 to 255.
        min_snr: keep as few layers out of 8 bits as reach this signal to noise, in dB.
        widen_to: "float32" or "int16", for those layers.
        progress: called with the stage, how much of it is done, and its total or None.
    """
    _check_options(scheme, min_snr, widen_to)
    module = open_file(model).module
    check_float(module)
    calibrated = calibrate(module, Stream(module, calibration, mean, std), progress)
    return quantize_calibrated(module, calibrated, SCHEMES[scheme], progress, float_io, min_snr, WIDER_TYPES[widen_to])


def quantize_calibrated(
    module: Module,
    calibration: Calibration,
    dtype: np.dtype,
    progress: Progress,
    float_io: bool = False,
    min_snr: float | None = None,
    wider: np.dtype = FLOAT32,
) -> Quantized:
    job, seen = _Job(module, calibration, progress), calibration.observed
    progress("Choosing ranges", 0, None)
    plain = job.plain(seen, Recipe(dtype, extremes(seen), float_io))
    tuned = _equalized(seen, dtype)
    recipe = Recipe(dtype, choose_ranges(tuned), float_io)
    best = max(job.fitted(tuned, recipe), plain, key=lambda attempt: attempt.accuracy.snr)
    noise = job.noise(best)
    if min_snr is not None and best.accuracy.snr < min_snr:
        best = job.widened(best, noise, wider, min_snr)

    report = Report(
        held_out=best.accuracy if calibration.held_out else None,
        fitted=best.judge.accuracy(calibration.sample),
        baseline=plain.accuracy,
        inputs=calibration.count,
        layers=rank_layers(best.converted, noise),
        float_graphs=len(module.graphs) - 1,
    )
    return Quantized(write(replace(module, graphs=(best.converted.graph, *module.graphs[1:]))), report)


def _check_options(scheme: str, min_snr: float | None, widen_to: str) -> None:
    for name, value, choices in ("scheme", scheme, SCHEMES), ("widen_to", widen_to, WIDER_TYPES):
        if value not in choices:
            raise ValueError(f"{name} must be one of {', '.join(choices)}, not {value!r}")
    if scheme == "qu8" and widen_to == "int16":
        raise ValueError("TFLite mixes int16 layers with int8 only; use qs8, or widen to float32")
    if min_snr is not None and not math.isfinite(min_snr):
        raise ValueError(f"the least signal to noise must be a number of dB, not {min_snr}")


def _equalized(observed: Observed, dtype: np.dtype) -> Observed:
    """Which hard-swishes spoil a model shows only once the rest of it is equalized."""
    equalized = equalize(observed, dtype)
    swishes = worth_splitting(equalized)
    return equalize(split_swishes(observed, swishes), dtype) if swishes else equalized


@dataclass(frozen=True)
class _Attempt:
    observed: Observed
    recipe: Recipe
    converted: Converted
    judge: Judge
    accuracy: Accuracy


@dataclass(frozen=True)
class _Job:
    module: Module
    calibration: Calibration
    progress: Progress

    def plain(self, observed: Observed, recipe: Recipe) -> _Attempt:
        return self.judged(observed, recipe, convert(observed.graph, recipe))

    def fitted(self, observed: Observed, recipe: Recipe) -> _Attempt:
        converted = convert_fitted(self.module, observed.graph, recipe, self.calibration, self.progress)
        return self.judged(observed, recipe, converted)

    def judged(self, observed: Observed, recipe: Recipe, converted: Converted) -> _Attempt:
        judge = Judge(self.module, converted.graph, observed.results)
        accuracy = judge.accuracy(self.calibration.held_out or self.calibration.sample)
        return _Attempt(observed, recipe, converted, judge, accuracy)

    def noise(self, attempt: _Attempt) -> dict[Node, float]:
        """Taken without the fitting, whose corrections for earlier layers would pass for a layer's own errors."""
        self.progress("Measuring layers", 0, None)
        sample = spread_over([example.inputs for example in self.calibration.sample], _NOISE_INPUTS)
        return layer_noise(self.module, attempt.observed, convert(attempt.observed.graph, attempt.recipe), sample)

    def widened(self, start: _Attempt, noise: Mapping[Node, float], dtype: np.dtype, min_snr: float) -> _Attempt:
        order = widening_order(start.observed.graph, noise)

        def attempt(count: int) -> _Attempt:
            wider = dict.fromkeys(order[:count], dtype)
            return self.fitted(start.observed, replace(start.recipe, wider=wider))

        best = fewest(len(order), attempt, lambda result: result.accuracy.snr >= min_snr)
        if best.accuracy.snr < min_snr:
            hints = ["Ask for less"]
            hints += ["widen to float32"] if dtype == INT16 else []
            hints += [] if start.recipe.float_io else ["keep the inputs and outputs in float"]
            raise ValueError(
                f"{min_snr:g} dB is out of reach: with every layer in {dtype}, the model has "
                f"{best.accuracy.snr:.1f} dB. {', or '.join(hints)}"
            )
        return best
