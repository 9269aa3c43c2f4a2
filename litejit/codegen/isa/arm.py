"""The 64-bit Arm instruction sets."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import reduce
from operator import add

import numpy as np

from litejit.codegen.dsl import Function, Ptr, Type, Vec, concat, f16, f32, i8, i16, i32, i64, u8
from litejit.codegen.isa import portable
from litejit.codegen.isa.base import Isa
from litejit.codegen.isa.dot import Dot, LaneDot, MatrixDot, Sums

_REGISTERS = 32
_INTERLEAVED = 14  # registers for products: LLVM starts those of a whole step before it adds any up


def _neon(name: str, type: Type, *operands: Vec) -> Vec:
    """An instruction whose result fills a register."""
    return operands[0].k.intrinsic(f"llvm.aarch64.neon.{name}", type, 16 // type.size, *operands)


def _products(x: Vec, w: Vec) -> list[Vec]:
    return [_neon("smull.v8i16", i16, x.part(start, 8), w.part(start, 8)) for start in range(0, len(x), 8)]


def _widened_pairs(x: Vec) -> Vec:
    return _neon("saddlp.v4i32.v8i16", i32, x)


def _widening_dot(accumulator: Vec, x: Vec, w: Vec) -> Vec:
    return accumulator + _neon("addp.v4i32", i32, *map(_widened_pairs, _products(x, w)))


def _smull_smlal_sadalp(accumulator: Vec, x: Vec, w: Vec) -> Vec:
    return accumulator + _widened_pairs(reduce(add, _products(x, w)))


def _not_both_least(weights: np.ndarray) -> np.ndarray:
    """Two products fit in 16 bits unless all four factors are -128."""
    result = weights.copy()
    result[..., 1::2] += (weights[..., ::2] == -128) & (weights[..., 1::2] == -128)
    return result


def _load_several(instruction: str, count: int, source: Ptr, type: Type) -> list[Vec]:
    """Into neighbouring registers. It takes no offset, but can move an opaque pointer past what it has read."""
    lanes = 16 // type.size
    return source.k.intrinsics(f"llvm.aarch64.neon.{instruction}.{type.mangle(lanes)}.p0", count, type, lanes, source)


class _BatchedDot(LaneDot):
    """Loads up to four vectors of weights with one instruction, a batch ahead of their use.

    A core that runs in order then multiplies by one batch while the next arrives.
    """

    def _batch(self, pixels: int, vectors: int) -> int:
        """0 if the tile leaves no room for two batches."""
        size = min(4, (_REGISTERS - pixels * vectors - pixels) // 2)
        return size if size > 1 and not self.widens else 0

    def registers(self, pixels: int, vectors: int, steps: int) -> int:
        return pixels * vectors + pixels + 2

    def step_loads(self, pixels: int, vectors: int) -> float:
        # Each register that is filled holds up a Cortex-A55, and each instruction counts too.
        return 0.6 * pixels + (0.6 + 2 / (self._batch(pixels, vectors) or 1.6)) * vectors + 1.5

    def weights_in_order(self, sums: Sums, weights: Ptr, steps: int) -> Iterator[Vec]:
        total, size = steps * len(sums[0]), self._batch(len(sums), len(sums[0]))
        if not size:
            yield from super().weights_in_order(sums, weights, steps)
            return

        def batches() -> Iterator[list[Vec]]:
            place = weights
            for count in (min(size, total - first) for first in range(0, total, size)):
                if count > 2:
                    place = place.reached()
                    yield _load_several(f"ld1x{count}", count, place, self.weights)
                else:
                    yield [self.load_weights(place, vector, 4) for vector in range(count)]
                place += 16 * count

        coming, done = batches(), 0
        batch = next(coming)
        while batch:
            following = next(coming, [])
            for vector in following[:1]:
                weights.k.keep_order(vector)
            yield from batch
            done, batch = done + len(batch), following
            weights.k.keep_order(sums[-1][(done - 1) % len(sums[0])].value)


class HalvesDot(Dot):
    """A vector's low half has the first two values of every lane, and its high half the other two."""

    together = 2

    def broadcast(self, source: Ptr, lanes: int) -> Vec:
        low, high = (pair.view(i8) for pair in _load_several("ld2r", 2, source, i16))
        return concat([low.part(0, 8), high.part(8, 8)])

    def encode(self, steps: np.ndarray, lanes: int) -> np.ndarray:
        halves = steps.reshape(*steps.shape[:-1], -1, lanes, 2, 2).swapaxes(-3, -2)
        return super().encode(halves.reshape(steps.shape), lanes)

    def registers(self, pixels: int, vectors: int, steps: int) -> int:
        loaded = 1 + math.ceil(self.temporaries / vectors)  # pixels, in two registers each
        return pixels * vectors + vectors + 2 * loaded + self.temporaries

    def step_loads(self, pixels: int, vectors: int) -> float:
        return 1.6 * pixels + 0.9 * vectors + 1.5

    def multiply(self, sums: Sums, inputs: Sequence[Ptr], weights: Ptr, steps: int) -> None:
        """Left to itself, LLVM starts the products of a whole step before it adds any up, and runs out of registers."""
        lanes, pixels, across = sums[0][0].lanes, len(sums), len(sums[0])

        def loads() -> Iterator[Vec]:
            places = list(inputs)
            for _, pixel in itertools.product(range(steps), range(pixels)):
                place = places[pixel].opaque()
                places[pixel] = place + self.group_size
                yield self.broadcast(place, lanes)

        coming, done = loads(), itertools.count(1)
        following = next(coming)
        for step in range(steps):
            vectors = [self.load_weights(weights, step * across + vector, lanes) for vector in range(across)]
            for row in sums:
                x, following = following, next(coming, following)  # a pixel ahead, for cores that run in order
                for sum_, w in zip(row, vectors, strict=True):
                    sum_.value = self.accumulate(sum_.value, x, w)
                    if next(done) % self.temporaries == 0:
                        weights.k.keep_order(sum_.value)


def not_both_halves_least(weights: np.ndarray) -> np.ndarray:
    """`_not_both_least`, for products that meet the one two places on."""
    pairs = weights.reshape(*weights.shape[:-1], -1, 2, 2).swapaxes(-1, -2)
    return _not_both_least(pairs).swapaxes(-1, -2).reshape(weights.shape)


def _smlal(accumulator: Vec, x: Vec, w: Vec) -> Vec:
    return accumulator + _neon("smull.v4i32", i32, x, w)


def _smmla(accumulator: Vec, x: Vec, w: Vec) -> Vec:
    return _neon("smmla.v4i32.v16i8", i32, accumulator, x, w)


def _paired_fmla(accumulator: Vec, x: Vec, w: Vec) -> Vec:
    """Each lane of the accumulator is two float16 sums, which the epilogue adds."""
    return portable.multiply_add(accumulator.view(f16), x, w).view(f32)


def _sdot(accumulator: Vec, x: Vec, w: Vec) -> Vec:
    return _neon("sdot.v4i32.v16i8", i32, accumulator, x, w)


def _narrow(vectors: Sequence[Vec], type: Type = u8, alternating: int = 1) -> tuple[Vec, list[int]]:
    a, b, c, d = (vector.view(i16) for vector in vectors)
    order = [0, 4, 1, 5, 2, 6, 3, 7] if alternating == 2 else list(range(8))
    low_halves = [2 * lane for lane in order]
    halves = [x.clamp(*type.limits).to(type) for x in (a.shuffle(low_halves, b), c.shuffle(low_halves, d))]
    return concat(halves), [*order, *(8 + lane for lane in order)]


def _fmax_or_fmin(a: Vec, b: Vec, larger: bool) -> Vec:
    return a.apply("maximum" if larger else "minimum", b)


def _straddle(first: Vec, second: Vec, odd: bool) -> Vec:
    """With the halves of every other vector swapped, each takes one trn."""
    a, b, swapped = first.view(i16), second.view(i16), [lane ^ 1 for lane in range(8)]
    if odd:
        return a.shuffle(swapped).shuffle([0, 8, 2, 10, 4, 12, 6, 14], b).view(first.type)
    return a.shuffle([1, 9, 3, 11, 5, 13, 7, 15], b.shuffle(swapped)).view(first.type)


@portable.by_fours
def _high_multiply(a: Vec, b: Vec) -> Vec:
    return _neon("sqrdmulh.v4i32", i32, a, b)


def _lookup(table: Ptr, indices: Vec, size: int = 256) -> Vec:
    """Each instruction covers 64 bytes of the table, and tbx keeps the lanes whose index lies outside them."""

    def quarter(start: int) -> list[Vec]:
        return [(table + start + offset).load(u8, 16) for offset in range(0, 64, 16)]

    result = _neon("tbl4.v16i8", u8, *quarter(0), indices)
    for start in range(64, size, 64):
        result = _neon("tbx4.v16i8", u8, result, *quarter(start), indices ^ start)
    return result


def _pause(k: Function) -> None:
    # `yield` takes no time on most cores, whereas this drains the pipeline, much as x86's `pause` does.
    k.procedure("llvm.aarch64.isb", k.constant(i32, 15))


@contextmanager
def _default_float_mode(k: Function) -> Iterator[None]:
    saved = k.intrinsic("llvm.aarch64.get.fpcr", i64, None)
    k.procedure("llvm.aarch64.set.fpcr", k.index(0))  # round to nearest, no traps; denormals are not slow here
    yield
    k.procedure("llvm.aarch64.set.fpcr", saved)


NEON = Isa(
    "neon",
    "aarch64",
    needs=frozenset({"neon"}),
    registers=_REGISTERS,
    loads_early=True,
    load_store=True,
    fma=True,
    converts_halves=True,
    dot=Dot(i8, i8, i32, 4, _widening_dot, cycles=3, temporaries=_INTERLEAVED),
    quick_dot=HalvesDot(
        i8, i8, i32, 4, _smull_smlal_sadalp, cycles=2, temporaries=4, span=4, limit=not_both_halves_least
    ),
    int16_dot=LaneDot(i16, i16, i32, 1, _smlal, cycles=1, span=4),
    float_dot=_BatchedDot(f32, f32, f32, 1, portable.multiply_add, span=4),
    narrow=_narrow,
    narrow_to=_narrow,
    straddle=_straddle,
    high_multiply=_high_multiply,
    lookup=_lookup,
    bound=_fmax_or_fmin,
    pause=_pause,
    float_mode=_default_float_mode,
)
NEON_DOTPROD = replace(
    NEON,
    name="neon-dotprod",
    needs=NEON.needs | {"dotprod"},
    options={"fullfp16": {"half_dot": _BatchedDot(f16, f16, f32, 2, _paired_fmla, span=4)}},
    dot=_BatchedDot(i8, i8, i32, 4, _sdot, span=4),
    quick_dot=None,
)
NEON_I8MM = replace(
    NEON_DOTPROD,
    name="neon-i8mm",
    needs=NEON_DOTPROD.needs | {"i8mm"},
    quick_dot=MatrixDot(i8, i8, i32, 8, _smmla, span=2),
)

ISAS = (NEON, NEON_DOTPROD, NEON_I8MM)
