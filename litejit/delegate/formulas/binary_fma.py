"""8-bit ADD, SUB and MUL as one integer dot product and one or two float multiply-adds, proved equal to the reference.

Let a and b be the inputs held as u8, with scales s_a and s_b and zero points z_a and z_b, and let s_y and z_y be the
output's. C = 3 * 2^22, and the use of floats as integers, are those of `requantize_fma`.

**MUL** is the requantization of the accumulator (a - z_a) * (b - z_b), which `requantize_fma` proves.

**ADD** is, but for the reference's inner roundings, round(g_a * a + g_b * b + c), where

    g_a = s_a / s_y,    g_b = s_b / s_y (negated for SUB),    c = z_y - g_a * z_a - g_b * z_b.

The kernel computes round((x0 + p * a + q * b) * s + k) - C, for int16 weights p and q, a float32 slope s, a start x0
near C and a whole addend k. Here s * p is near g_a and s * q near g_b: a ratio of 15-bit integers can match g_a / g_b
to about 28 bits. With y(a, b) for the reference's result and u = x0 * s + k - C, the two agree on a pair if

    y(a, b) - 1/2  <  s * (p * a + q * b) + u  <  y(a, b) + 1/2,

less the side on which y is clamped. The pairs that lie near a tie bound u from both sides. k sets the whole part of u,
and x0 its fraction. The proof is then by exhaustion: a candidate is kept only if it equals y on all 65,536 pairs.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cache

import numpy as np

from litejit import ops
from litejit.codegen.dsl import Ptr, Vec, f32, i16, i32, u8
from litejit.codegen.isa import Isa
from litejit.delegate.formulas import requantize_fma
from litejit.delegate.formulas.expression import ByteFormula, Words
from litejit.delegate.formulas.fixed_point import bounds
from litejit.delegate.formulas.storage import zero_point
from litejit.delegate.formulas.tables import pair_table
from litejit.graph import Node
from litejit.graph.frozen import frozen
from litejit.ops.fixed_point import Multiplier

_BYTES = np.arange(256, dtype=np.int32)
_FRACTIONS = 64  # how many of the closest ratios p / q are tried
_NUDGES = (0, 1, -1, 256)  # of the slope, in its last place; the steepest sends exact ties away from zero
_NEAR = 2.0**-9  # in output levels: only pairs this close to a tie bound u


@cache
def narrow_sources(isa: Isa) -> list[list[int]]:
    """For each of the four vectors that `narrow` takes, the bytes that its lanes become."""
    _, order = isa.narrow([isa.function("scrap").constant(i32, 0, isa.lanes)] * 4)
    return np.argsort(order).reshape(4, -1).tolist()


def _widen(x: Vec, picks: Sequence[int]) -> Vec:
    """Some of its bytes, as i16."""
    return x.shuffle([index for pick in picks for index in (pick, len(x) + pick)], x.like(0)).view(i16)


def _by_lane(isa: Isa) -> bool:
    """Whether its product of 16-bit values has one in each lane, rather than summing pairs."""
    return isa.int16_dot.depth == 1


def _quarters(x: Vec) -> list[Vec]:
    return [x.part(start, len(x) // 4) for start in range(0, len(x), len(x) // 4)]


def _finish(isa: Isa, words: Words, sums: Sequence[Vec], count: int) -> Vec:
    results = [total.view(f32) for total in sums]
    for number in range(count):
        slope, addend = words(1 + 2 * number, f32), words(2 + 2 * number, f32)
        results = [isa.whole_fma(x, slope, addend) for x in results]
    return isa.narrow([x.view(i32) for x in results])[0]


@frozen
class Sum(ByteFormula):
    """Its constants are the start, the slope, the addend, and p and q."""

    cost = 17

    def apply_whole(self, isa: Isa, constants: Ptr, values: Sequence[Vec]) -> Vec:
        (a, b), words, sources, sums = values, Words(constants, isa.lanes), narrow_sources(isa), []
        if _by_lane(isa):
            dot, (p, q) = isa.int16_dot.accumulate, ((constants + at).broadcast(i16, 2 * isa.lanes) for at in (12, 14))
            for number, (x, y) in enumerate(zip(_quarters(a.to(i16)), _quarters(b.to(i16)), strict=True)):
                part = number % 2 * isa.lanes, isa.lanes
                sums.append(dot(dot(words(0, i32), x, p.part(*part)), y, q.part(*part)))
            return _finish(isa, words, sums, 1)
        start, weights = words(0, i32), words(3, i32).view(i16)
        for quarters in sources[:2], sources[2:]:
            half = sorted(quarters[0] + quarters[1])
            pairs = a.shuffle([index for byte in half for index in (byte, len(a) + byte)], b)
            for quarter in quarters:
                widened = _widen(pairs, [2 * half.index(byte) + side for byte in quarter for side in (0, 1)])
                sums.append(isa.pair_dot(start, widened, weights))
        return _finish(isa, words, sums, 1)


@frozen
class Product(ByteFormula):
    """Its constants are the start, two slopes with their addends, and each input's zero point twice over."""

    fmas: int

    @property
    def cost(self) -> float:
        return 19 + 4 * self.fmas

    def apply_whole(self, isa: Isa, constants: Ptr, values: Sequence[Vec]) -> Vec:
        words, sources, sums = Words(constants, isa.lanes), narrow_sources(isa), []
        if _by_lane(isa):
            zeros = ((constants + at).broadcast(u8, isa.vector_size) for at in (20, 24))
            factors = (_quarters(x.to(i16) - zero.to(i16)) for x, zero in zip(values, zeros, strict=True))
            sums = [isa.int16_dot.accumulate(words(0, i32), x, y) for x, y in zip(*factors, strict=True)]
            return _finish(isa, words, sums, self.fmas)
        for quarters in sources[:2], sources[2:]:
            picks = [byte for pair in zip(*quarters, strict=True) for byte in pair]
            a, b = (_widen(x, picks) - words(5 + number, i32).view(i16) for number, x in enumerate(values))
            sums += [isa.pair_dot(words(0, i32), a, (b.view(i32) & half).view(i16)) for half in (0xFFFF, 0xFFFF0000)]
        return _finish(isa, words, sums, self.fmas)


Proof = tuple[ByteFormula, bytes]  # a formula that lacks only the clamp to the node's bounds, and its constants


def prove_product(node: Node[ops.Binary], multiplier: Multiplier) -> Proof | None:
    zeros = np.array([zero_point(node.input(0), u8), zero_point(node.input(1), u8)])
    corners = np.outer(*(np.array([0, 255]) - centre for centre in zeros)).reshape(1, 4)
    found = requantize_fma.prove(multiplier, corners.min(1), corners.max(1), zero_point(node.output, u8), *bounds(node))
    count = int(found.count[0])
    if count not in (1, 2):
        return None
    parts = found.start, found.fmas[count - 1], found.fmas[0], zeros.repeat(2).astype(np.int16)
    return Product(count), b"".join(part.tobytes() for part in parts)


def prove_sum(node: Node[ops.Binary]) -> Proof | None:
    (first, second, output), (low, high) = map(float, node.op.scales(node)), bounds(node)
    gains = np.array([first, -second if isinstance(node.op, ops.Sub) else second]) / output
    if not 2**-16 < np.abs(gains).max() < 2**16:  # beyond these, the slope and the start may not fit their types
        return None
    offset = zero_point(node.output, u8) - gains @ [zero_point(node.input(0), u8), zero_point(node.input(1), u8)]
    wanted = pair_table(node)
    real = (gains[0] * _BYTES + offset)[:, None] + gains[1] * _BYTES
    a, b = np.nonzero((np.abs(real - np.rint(real)) > 0.5 - _NEAR) & (real > low) & (real < high))
    levels = wanted[a, b]
    floors, ceilings = np.where(levels > low, levels - 0.5, -np.inf), np.where(levels < high, levels + 0.5, np.inf)

    for (p, q), slope in _candidates(gains):
        product = (p * a + q * b) * slope
        lower = (floors - product).max(initial=offset - _NEAR / 2)
        upper = (ceilings - product).min(initial=offset + _NEAR / 2)
        if lower < upper:
            start, addend = _place(slope, lower, upper, (p + q) * 127.5, 127.5 * (abs(p) + abs(q)))
            if _matches((start + p * _BYTES)[:, None] + q * _BYTES, slope, addend, wanted, low, high):
                parts = np.int32(start), np.array([-slope, -addend], np.float32), np.array([p, q], np.int16)
                return Sum(), b"".join(part.tobytes() for part in parts)
    return None


def _candidates(gains: np.ndarray) -> Iterator[tuple[list[int], float]]:
    """Weights and slopes whose products are close to the gains, the most likely first."""
    larger = np.abs(gains).max()
    most = int(np.clip(larger * 2**14, _FRACTIONS, 2**15 - 1))  # so that 255 levels span less than 2^22
    denominators = np.arange(most // 2, most + 1)
    numerators = denominators * (np.abs(gains).min() / larger)
    errors = np.abs(numerators - np.rint(numerators))
    closest = np.argpartition(errors, min(_FRACTIONS, len(errors) - 1))[:_FRACTIONS]
    for denominator in denominators[closest[errors[closest].argsort()]]:
        weights = np.rint(gains * (denominator / larger)).astype(int).tolist()
        for slope in requantize_fma.nudged(np.full(len(_NUDGES), larger / denominator), np.array(_NUDGES)):
            yield weights, slope


def _place(slope: float, lower: float, upper: float, middle: float, reach: float) -> tuple[int, float]:
    """The bits of the start x0, and the addend k, that put u between the two bounds.

    The products lie within `reach` of `middle`, and those of unclamped results must land in [2^23, 2^24).
    """
    aim = (lower + upper) / 2
    start = requantize_fma.CENTRE - round(np.clip((128 - aim) / slope, middle - reach, middle + reach))
    miss, tolerance = np.array([aim - start * slope]), np.array([(upper - lower) / 2])
    start += int(requantize_fma.shift_onto(miss, np.array([slope]), tolerance).clip(-(2**22), 2**22)[0])
    return start + requantize_fma.BITS_OF_ZERO, float(np.float32(requantize_fma.CENTRE + round(aim - start * slope)))


def _matches(bits: np.ndarray, slope: float, addend: float, wanted: np.ndarray, low: int, high: int) -> bool:
    # float64 holds the product of two float32 exactly, and the sum too once the centre is taken from it.
    y = np.rint(bits.astype(np.int32).view(np.float32).astype(np.float64) * slope + (addend - requantize_fma.CENTRE))
    return bool(y.min() >= -(2**15) and y.max() < 2**15 and np.array_equal(y.clip(low, high), wanted))
