"""Counting one model's answers, in memory that does not grow with them."""

from __future__ import annotations

import heapq
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Generic, TypeVar

import numpy as np

from litejit.tasks import measures
from litejit.tasks.candidate import Answer

Item = TypeVar("Item")

TOP = 5


class Highest(Generic[Item]):
    """Keeps the items of the highest weights, and of equal ones the earliest."""

    def __init__(self, count: int) -> None:
        self._count, self._seen = count, 0
        self._heap: list[tuple[float, int, Item]] = []

    def add(self, weight: float, item: Item) -> None:
        self._seen += 1
        (heapq.heappush if len(self._heap) < self._count else heapq.heappushpop)(
            self._heap, (weight, -self._seen, item)
        )

    def items(self) -> list[Item]:
        return [item for *_, item in sorted(self._heap, reverse=True)]


@dataclass
class Tally:
    """Classes are numbered as the first model's. This model's numbers are higher by `shift`, for a background class."""

    shift: int = 0
    choices: dict[int, Counter[int]] = field(default_factory=lambda: defaultdict(Counter))  # by the true class
    in_top: int = 0
    agreed: int = 0
    gained: int = 0  # right where the first model is wrong
    lost: int = 0
    comparable: bool = True
    _energies: dict[int, tuple[float, float]] = field(default_factory=dict)  # of the noise and the signal, by output

    def choice(self, scores: np.ndarray) -> int:
        return int(scores.argmax()) - self.shift

    def add_classes(self, scores: np.ndarray, truth: int | None, first_choice: int) -> None:
        choice = self.choice(scores)
        self.agreed += choice == first_choice
        if truth is None:
            return
        self.choices[truth][choice] += 1
        self.gained += choice == truth != first_choice
        self.lost += choice != truth == first_choice
        if 0 <= (own := truth + self.shift) < len(scores):
            # Of equal scores the lowest class comes first, as with `argmax`. A NaN is ahead of any.
            ahead = np.count_nonzero(~(scores[:own] < scores[own])) + np.count_nonzero(~(scores[own:] <= scores[own]))
            self.in_top += int(ahead < TOP)

    def add_signals(self, answer: Answer, first: Answer) -> None:
        ours, theirs = list(answer.signals), list(first.signals)
        if self.shift and len(ours) == 1 == len(theirs):
            ours, theirs = [ours[0][max(self.shift, 0) :]], [theirs[0][max(-self.shift, 0) :]]
        self.comparable &= bool(ours) and [x.shape for x in ours] == [x.shape for x in theirs]
        for at, (found, exact) in enumerate(zip(ours, theirs, strict=True) if self.comparable else ()):
            noise, signal = self._energies.get(at, (0, 0))
            self._energies[at] = noise + measures.energy(found - exact), signal + measures.energy(exact)

    def right(self, offset: int = 0) -> int:
        """How many choices would be right if this were added to the truth."""
        return sum(counts[truth + offset] for truth, counts in self.choices.items())

    def snr(self) -> float | None:
        known = self.comparable and self._energies and np.isfinite(list(self._energies.values())).all()
        return measures.signal_to_noise(self._energies.values()) if known else None
