"""8-bit SQUARED_DIFFERENCE in floats, proved equal to the reference on all 65,536 pairs.

The reference rescales each input to a whole number under 2^15 with two roundings, and rescales the square of their
difference d. Here each rounding is a multiply-add onto C, as in `requantize_fma`. The second slope of an input is just
above a power of two, which sends ties away from zero. The result is round((d * s) * d) + z_y.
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
    """Its constants are, for each input, 2^23 + its zero point and two slopes; and then -s and -C - z_y."""

    cost = 60

    def apply_whole(self, isa: Isa, constants: Ptr, values: Sequence[Vec]) -> Vec:
        words, fma = Words(constants, isa.lanes), isa.whole_fma

        def rescaled(number: int, picks: Sequence[int]) -> Vec:
            """Plus C. A byte under the three upper bytes of 2^23 is the float 2^23 + that byte."""
            x, upper = values[number], constants.k.constant(f32, 2**23, isa.lanes).view(u8)
            spread = x.shuffle([at for pick in picks for at in (pick, len(x), len(x), len(x))], x.like(0))
            centred = (spread | upper).view(f32) - words(3 * number, f32)
            return fma(fma(centred, words(3 * number + 1, f32), CENTRE) - CENTRE, words(3 * number + 2, f32), CENTRE)

        def result(picks: Sequence[int]) -> Vec:
            d = rescaled(0, picks) - rescaled(1, picks)
            negated = fma(d * words(6, f32), d, words(7, f32))
            return minimum(negated.view(i32), negated.like(-CENTRE - 255).view(i32))

        return isa.narrow([result(picks) for picks in narrow_sources(isa)])[0]


def prove(node: Node[ops.Binary]) -> Proof | None:
    """Products of two float32 are exact in float64, so NumPy rounds here as the multiply-adds do."""
    *inputs, (mantissa, exponent) = node.op.multipliers(node)
    constants, sides, raised = [], [], node.op.left_shift(node)
    for position, multiplier in enumerate(inputs):
        zero = zero_point(node.input(position), u8)
        centred, second = np.arange(256) - zero, 2.0**multiplier.exponent * (1 + 2.0**-20)
        firsts = nudged(np.full(len(_NUDGES), multiplier.mantissa * 2.0 ** (raised - 31)), _NUDGES)
        found = np.rint(np.rint(firsts[:, None] * centred) * second)
        best = (found != rescale(centred << raised, *multiplier)).sum(1).argmin()
        constants += [2**23 + zero, firsts[best], second]
        sides.append(found[best])

    d, zero, wanted = sides[0][:, None] - sides[1], zero_point(node.output, u8), pair_table(node)
    if not -40 < exponent < 40:
        return None
    for slope in nudged(np.full(len(_NUDGES), mantissa * 2.0 ** (exponent - 31)), _NUDGES):
        if np.array_equal(np.minimum(np.rint((d * slope).astype(np.float32) * d + zero), 255), wanted):
            return SquaredDifference(), np.array([*constants, -slope, -CENTRE - zero], np.float32).tobytes()
    return None
