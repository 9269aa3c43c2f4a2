"""The matrices Bᵀ, G and Aᵀ along one axis, for four outputs of three taps each."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import ClassVar

import numpy as np

from litejit.codegen.dsl import Vec, fma
from litejit.delegate.cpu.kernels.matmul.weights import Weights
from litejit.graph.frozen import frozen

TILE, TAPS = 4, 3


def _times_plus(a: Vec, factor: int, b: Vec) -> Vec:
    return fma(a, factor, b) if a.type.floating else a * factor + b


@frozen
class Transform(ABC):
    """In integers G has no fractions, and the outputs come out `scale` times too large along each axis."""

    integer: bool

    stride: ClassVar[int]
    scale: ClassVar[int]

    @property
    def patch(self) -> int:
        """The inputs along an axis, which is also the number of products."""
        return (TILE - 1) * self.stride + TAPS

    @property
    def places(self) -> int:
        return self.patch**2

    @property
    @abstractmethod
    def factors(self) -> np.ndarray:
        """G, times `scale`."""

    @abstractmethod
    def forward(self, d: Sequence[Vec]) -> list[Vec]:
        """Bᵀ d. No row of Bᵀ has magnitudes that add up to more than 10."""

    @abstractmethod
    def backward(self, m: Sequence[Vec]) -> list[Vec]:
        """Aᵀ m. Every output has m[1] once."""

    def both_ways(
        self, apply: Callable[[Sequence[Vec]], list[Vec]], load: Callable[[int, int], Vec]
    ) -> Iterator[list[Vec]]:
        """The rows of the result, each made only when it is wanted, which keeps few values alive."""
        columns = [apply([load(row, column) for row in range(self.patch)]) for column in range(self.patch)]
        return map(apply, zip(*columns, strict=True))

    def weights(self, weights: Weights, parts: int) -> Weights:
        """G w Gᵀ: from [channels, 3 * 3 * depth] to [places * parts * channels, depth / parts]."""
        channels, depth = weights.rows, weights.columns // TAPS**2
        factors = (np.kron(self.factors, self.factors) / (1 if self.integer else self.scale**2)).astype(np.float32)

        def read(rows: np.ndarray, span: slice) -> np.ndarray:
            places, own = np.divmod(rows, parts * channels)
            wanted, positions = np.unique(own, return_inverse=True)
            first = places.min()
            values = np.tensordot(factors[first : places.max() + 1], taps(wanted, span), 1)[places - first, positions]
            return values.astype(np.int16) if self.integer else values  # float32 holds these integers exactly

        def taps(rows: np.ndarray, span: slice) -> np.ndarray:
            """[9, rows, span], for rising rows that are counted through the parts."""

            def part(number: int) -> np.ndarray:
                own, starts = rows[rows // channels == number] % channels, np.arange(TAPS**2) * depth
                starts += number * (depth // parts)
                return np.stack([weights.read(own, slice(at + span.start, at + span.stop)) for at in starts])

            return np.concatenate([part(number) for number in np.unique(rows // channels)], 1, dtype=np.float32)

        return weights.derived((self, parts), read, self.places * parts * channels, depth // parts)


@frozen
class Unstrided(Transform):
    """F(4, 3) at the points 0, ±1, ±2 and infinity: 6 products in place of 12.

    In integers a factor of 4 moves from G's last row to Aᵀ's last column, so that G w Gᵀ fits in 16 bits.
    """

    stride, scale = 1, 24

    @property
    def factors(self) -> np.ndarray:
        return np.array(
            [[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 6 if self.integer else 24]]
        )

    def forward(self, d: Sequence[Vec]) -> list[Vec]:
        even, odd = _times_plus(d[2], -4, d[4]), _times_plus(d[1], -4, d[3])
        far_even, far_odd = d[4] - d[2], d[3] - d[1]
        first, last = _times_plus(d[0] - d[2], 4, far_even), _times_plus(far_odd, -4, d[5] - d[3])
        return [first, even + odd, even - odd, *(_times_plus(far_odd, n, far_even) for n in (2, -2)), last]

    def backward(self, m: Sequence[Vec]) -> list[Vec]:
        even, odd, far_even, far_odd = m[1] + m[2], m[1] - m[2], m[3] + m[4], m[3] - m[4]
        last = (far_odd * 2 + m[5]) * 4 + odd if self.integer else fma(far_odd, 8, odd + m[5])
        return [m[0] + even + far_even, _times_plus(far_odd, 2, odd), _times_plus(far_even, 4, even), last]


@frozen
class Strided(Transform):
    """For a stride of 2: 9 products in place of 12.

    The outer taps meet only even inputs, and take F(4, 2) at the points 0, ±1, 2 and infinity. The last four products
    are the middle tap's, with the odd inputs.
    """

    stride, scale = 2, 6

    @property
    def factors(self) -> np.ndarray:
        return np.array([[3, 0, 0], [-3, 0, -3], [-1, 0, 1], [1, 0, 2], [0, 0, 6], *[[0, 6, 0]] * TILE])

    def forward(self, d: Sequence[Vec]) -> list[Vec]:
        e = d[::2]
        near, far = e[3] - e[2], e[3] - e[1]
        first, last = _times_plus(e[0] - e[2], 2, far), _times_plus(far, -2, e[4] - e[2])
        return [first, _times_plus(e[1], -2, near), _times_plus(e[1] - e[2], 2, near), far, last, *d[1::2]]

    def backward(self, m: Sequence[Vec]) -> list[Vec]:
        even, odd = m[1] + m[2], m[1] - m[2]
        outer = (
            m[0] + even + m[3],
            _times_plus(m[3], 2, odd),
            _times_plus(m[3], 4, even),
            _times_plus(m[3], 8, odd + m[4]),
        )
        return [value + middle for value, middle in zip(outer, m[5:], strict=True)]
