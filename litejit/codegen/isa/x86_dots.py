"""The multiply-adds of x86-64, and the weights on which those that sum in 16 bits are exact."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from itertools import chain

import numpy as np

from litejit.codegen.dsl import Ptr, Var, Vec, i8, i16, i32, u8
from litejit.codegen.isa.dot import Dot, Sums


def bits(vector: Vec) -> int:
    return len(vector) * vector.type.bits


def vpdpbusd(accumulator: Vec, x: Vec, w: Vec) -> Vec:
    # LLVM picks the VEX or the EVEX encoding by the features.
    return x.k.intrinsic(f"llvm.x86.avx512.vpdpbusd.{bits(x)}", i32, len(accumulator), accumulator, x, w)


def vpmaddwd(accumulator: Vec, x: Vec, w: Vec) -> Vec:
    name = {128: "sse2.pmadd.wd", 256: "avx2.pmadd.wd", 512: "avx512.pmaddw.d.512"}[bits(x)]
    return accumulator + x.k.intrinsic(f"llvm.x86.{name}", i32, len(accumulator), x, w)


def _pair_sums(x: Vec, w: Vec) -> Vec:
    name = {128: "ssse3.pmadd.ub.sw.128", 256: "avx2.pmadd.ub.sw", 512: "avx512.pmaddubs.w.512"}[bits(x)]
    return x.k.intrinsic(f"llvm.x86.{name}", i16, len(x) // 2, x, w)


def _add_halves(accumulator: Vec, halves: Vec) -> Vec:
    return vpmaddwd(accumulator, halves.view(i16), halves.view(i16).like(1))


def vpmaddubsw(accumulator: Vec, x: Vec, w: Vec) -> Vec:
    return _add_halves(accumulator, _pair_sums(x, w))


def vpmaddubsw_vpaddw(halves: Vec, x: Vec, w: Vec) -> Vec:
    """Each lane is two sums of 16 bits, which saves the multiplication that would widen them."""
    return (halves.view(i16) + _pair_sums(x, w)).view(i32)


def unsaturating(weights: np.ndarray) -> np.ndarray:
    """vpmaddubsw saturates at 32767, which 255 * 128 stays under. So two weights of one sign may add up to 128."""
    first, result = weights[..., ::2], weights.copy()
    result[..., 1::2] = weights[..., 1::2].clip(-128 - np.minimum(first, 0), 128 - np.maximum(first, 0))
    return result


def byte_dot(cycles: float) -> Dot:
    return Dot(u8, i8, i32, 4, vpmaddubsw, cycles, temporaries=2, limit=unsaturating)


class NibbleDot(Dot):
    """For weights from -8 to 7, whose sums stay in 16 bits until the end of a run."""

    most_steps = 8  # 8 * 2 * 255 * -8 is -32640

    @contextmanager
    def arranged(self, sums: Sums) -> Iterator[Sums]:
        short = [[Var(whole.value.like(0)) for whole in row] for row in sums]
        yield short
        for whole, halves in zip(chain(*sums), chain(*short), strict=True):
            whole.value = _add_halves(whole.value, halves.value)


class _InMemory(Var):
    """A sum that leaves the registers to others."""

    def __init__(self, place: Ptr, initial: Vec) -> None:
        self._place, self._first, self.lanes = place, initial, len(initial)
        self.value = initial

    @property
    def value(self) -> Vec:
        return self._place.load(i32, self.lanes)

    @value.setter
    def value(self, value: Vec | float) -> None:
        self._place.store(self._first.like(value))


class ShortSumDot(Dot):
    """A step is several rounds of `vpmaddubsw`, which are summed in 16 bits and widened once.

    Each half of a lane takes two weights in each round. If its positive weights total p and its negative ones -n, its
    sum lies in [-255n, 255p]. So where p + n <= 257, a sum that starts from 255n - 32768 ends inside int16. A step's
    weights are a tile's vectors for each round, and then those of the starts, which are the `surplus`.
    """

    MOST = 257

    @classmethod
    def of(cls, rounds: int, cycles: float) -> ShortSumDot:
        return cls(u8, i8, i32, 4 * rounds, vpmaddubsw_vpaddw, cycles, temporaries=1, limit=unsaturating)

    @property
    def _rounds(self) -> int:
        return self.depth // 4

    @property
    def for_extras(self) -> Dot:
        return byte_dot(2 * self.cycles / (self._rounds + 1))

    def step_size(self, lanes: int) -> int:
        return lanes * (self.depth + 4)

    def step_loads(self, pixels: int, vectors: int) -> float:
        return self._rounds * (pixels + vectors) + vectors + pixels * vectors / 2

    def _totals(self, terms: np.ndarray) -> np.ndarray:
        """Over the weights of each half of each lane. NumPy is slow to reduce a short axis, so this adds slices."""
        pairs = np.add(terms.ravel()[::2], terms.ravel()[1::2], dtype=np.int16).view(np.int32)
        rounds = (pairs[number :: self._rounds].copy().view(np.int16) for number in range(self._rounds))
        return reduce(np.add, rounds)

    def fit(self, weights: np.ndarray) -> np.ndarray:
        fitted = np.ascontiguousarray(super().fit(weights))
        lanes, halves = np.divmod(np.flatnonzero(self._totals(np.abs(fitted, dtype=np.int16)) > self.MOST), 2)
        pairs = fitted.reshape(-1, self._rounds, 2, 2)
        over = pairs[lanes, :, halves].reshape(-1, 2 * self._rounds).astype(np.int16)
        kept = np.diff(np.minimum(np.abs(over).cumsum(1), self.MOST), prepend=0)
        pairs[lanes, :, halves] = (np.sign(over) * kept).reshape(-1, self._rounds, 2)
        return fitted

    def encode(self, steps: np.ndarray, lanes: int) -> np.ndarray:
        starts = self._totals(np.minimum(steps, 0)) * np.int16(-255) + np.int16(-32768)  # the first product may wrap
        words = np.ascontiguousarray(steps).view(np.int32).reshape(*steps.shape[:-1], -1, self._rounds)
        return np.concatenate([words.swapaxes(-1, -2), starts.view(np.int32).reshape(*steps.shape[:-1], 1, -1)], -2)

    def surplus(self, steps: np.ndarray) -> np.ndarray:
        starts = steps.reshape(-1, self._rounds + 1, 4 * steps.shape[2])[:, -1].view(np.int16).sum(0, np.int32)
        return starts[::2] + starts[1::2]

    @contextmanager
    def arranged(self, sums: Sums) -> Iterator[Sums]:
        wholes = list(chain(*sums))
        k, size = wholes[0].value.k, 4 * wholes[0].lanes
        room = k.stack(len(wholes) * size).opaque()
        held = [_InMemory(room + number * size, whole.value) for number, whole in enumerate(wholes)]
        yield [held[start : start + len(sums[0])] for start in range(0, len(held), len(sums[0]))]
        for whole, sum_ in zip(wholes, held, strict=True):
            whole.value = sum_.value

    def multiply(self, sums: Sums, inputs: Sequence[Ptr], weights: Ptr, steps: int) -> None:
        lanes, across, k = sums[0][0].lanes, len(sums[0]), weights.k
        one_round, size = Dot(u8, i8, i32, 4, self.accumulate), 4 * lanes
        for step in range(steps):
            first = weights + step * across * self.step_size(lanes)
            starts = [(first + (self._rounds * across + vector) * size).load(i32, lanes) for vector in range(across)]
            short = [[Var(start) for start in starts] for _ in sums]
            for number in range(self._rounds):
                sources = [source + step * self.group_size + 4 * number for source in inputs]
                one_round.multiply(short, sources, first + number * across * size, 1)
                for halves in chain(*short):  # or LLVM would regroup the additions, and run out of registers
                    k.keep_order(halves.value)
            for whole, halves in zip(chain(*sums), chain(*short), strict=True):
                whole.value = _add_halves(whole.value, halves.value)
