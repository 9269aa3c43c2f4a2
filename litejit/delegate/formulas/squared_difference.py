"""8-bit SQUARED_DIFFERENCE in floats, proved equal to the reference on all 65,536 pairs.

The reference rescales each input to a whole number under 2^15 with two roundings, and rescales the square of their
difference d. Here each rounding is a multiply-add onto C, as in `requantize_fma`. The second slope of an input is just
above a power of two, which sends ties away from zero. The result is round((d * s) * d) + z_y.

The input with the larger scale is only multiplied by 64, which needs no rounding. Its byte is put second among those of
2^23, which makes the float 2^23 + 4 * 64 * byte, and so the kernel works with 4 * d.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from litejit import ops
from litejit.codegen.dsl import Ptr, Vec, f32, i32, minimum, u8
from litejit.codegen.isa import Isa
from litejit.delegate.formulas.binary_fma import Proof, narrow_sources
from litejit.delegate.formulas.expression import ByteFormula, Words
from litejit.delegate.formulas.requantize_fma import CENTRE, nudged
from litejit.delegate.formulas.storage import zero_point
from litejit.delegate.formulas.tables import pair_table
from litejit.graph import Node
from litejit.graph.frozen import frozen
from litejit.ops.fixed_point import rescale

_NUDGES = np.array([0, 1, -1, 2, -2, 3, -3, 4, -4, 6, 8, 12, 16])  # of a slope, in its last place


@frozen
class SquaredDifference(ByteFormula):
    """Its constants are 2^23 + the other input's zero point, its two slopes, an offset, -s / 16, and -C - z_y."""

    larger: int  # the input
    saturates: bool  # results may pass the 15 bits that `narrow` takes

    cost = 45

    def apply_whole(self, isa: Isa, constants: Ptr, values: Sequence[Vec]) -> Vec:
        words, fma = Words(constants, isa.lanes), isa.whole_fma
        upper = constants.k.constant(f32, 2**23, isa.lanes).view(u8)

        def as_floats(x: Vec, picks: Sequence[int], place: int) -> Vec:
            spread = x.shuffle([pick if at == place else len(x) for pick in picks for at in range(4)], x.like(0))
            return (spread | upper).view(f32)

        def result(picks: Sequence[int]) -> Vec:
            centred = as_floats(values[1 - self.larger], picks, 0) - words(0, f32)
            rescaled = fma(fma(centred, words(1, f32), CENTRE) - CENTRE, words(2, f32), CENTRE) - CENTRE
            d = as_floats(values[self.larger], picks, 1) - fma(rescaled, 4, words(3, f32))
            negated = fma(d * words(4, f32), d, words(5, f32))
            return (
                minimum(negated.view(i32), negated.like(-CENTRE - 255).view(i32))
                if self.saturates
                else negated.view(i32)
            )

        return isa.narrow([result(picks) for picks in narrow_sources(isa)])[0]


def prove(node: Node[ops.Binary]) -> Proof | None:
    """Products of two float32 are exact in float64, so NumPy rounds here as the multiply-adds do."""
    *inputs, (mantissa, exponent) = node.op.multipliers(node)
    larger, raised = int(node.input(1).quant.scale > node.input(0).quant.scale), node.op.left_shift(node)
    multiplier = inputs[1 - larger]
    own_zero, other_zero = (zero_point(node.input(at), u8) for at in (larger, 1 - larger))
    centred, second = np.arange(256) - other_zero, 2.0**multiplier.exponent * (1 + 2.0**-20)
    firsts = nudged(np.full(len(_NUDGES), multiplier.mantissa * 2.0 ** (raised - 31)), _NUDGES)
    found = np.rint(np.rint(firsts[:, None] * centred) * second)
    best = (found != rescale(centred << raised, *multiplier)).sum(1).argmin()

    d, zero = 64 * (np.arange(256)[:, None] - own_zero) - found[best], zero_point(node.output, u8)
    wanted = pair_table(node).T if larger else pair_table(node)
    if not -40 < exponent < 40:
        return None
    for slope in nudged(np.full(len(_NUDGES), mantissa * 2.0 ** (exponent - 31)), _NUDGES):
        results = np.rint((d * slope).astype(np.float32) * d + zero)
        if np.array_equal(np.minimum(results, 255), wanted):
            constants = 2**23 + other_zero, firsts[best], second, 2**23 + 256 * own_zero, -slope / 16, -CENTRE - zero
            return SquaredDifference(larger, bool(results.max() >= 2**15)), np.array(constants, np.float32).tobytes()
    return None
