"""The figures by which models are judged."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from litejit.api.model import Model

_Z = statistics.NormalDist().inv_cdf(0.975)
_LEAST_NOISE = 1e-15  # beyond float32, so that an exact result has a finite figure
_TIMED_SECONDS, _TIMED_RUNS = 0.1, range(3, 200)


class Estimate(NamedTuple):
    """A share of the data, with its 95% confidence interval."""

    value: float
    low: float
    high: float


def share(count: int, total: int) -> Estimate:
    """With Wilson's interval, which holds near 0 and 1 too."""
    centre = (count + _Z**2 / 2) / (total + _Z**2)
    reach = _Z * math.sqrt(count * (total - count) / total + _Z**2 / 4) / (total + _Z**2)
    return Estimate(count / total, max(0, centre - reach), min(1, centre + reach))


def change(gained: int, lost: int, total: int) -> Estimate:
    """From one model's share to another's on the same inputs, of which only those on which they disagree count.

    The interval is Wald's for paired shares, with one more input gained and one more lost (Bonett and Price).
    """
    up, down = (gained + 1) / (total + 2), (lost + 1) / (total + 2)
    reach = _Z * math.sqrt((up + down - (up - down) ** 2) / (total + 2))
    return Estimate((gained - lost) / total, max(-1, up - down - reach), min(1, up - down + reach))


def decibels(noise: float) -> float:
    """Signal to noise, from the ratio of noise to signal."""
    return -10 * math.log10(max(noise, _LEAST_NOISE))


def signal_to_noise(energies: Iterable[tuple[float, float]]) -> float:
    """In dB, from each output's sums of squares of its errors and of its exact values. The outputs count equally."""
    return decibels(float(np.mean([noise / (signal or 1) for noise, signal in energies])))


def energy(values: np.ndarray) -> float:
    return float(np.square(values, dtype=float).sum())


def latency(model: Model, inputs: Sequence[np.ndarray]) -> float:
    """The median time of a call in seconds, over a short burst."""
    model.run(inputs)
    times: list[float] = []
    while len(times) < _TIMED_RUNS.start or (len(times) < _TIMED_RUNS.stop and sum(times) < _TIMED_SECONDS):
        start = time.perf_counter()
        model.run(inputs)
        times.append(time.perf_counter() - start)
    return statistics.median(times)
