"""8-bit DIV as one float division, proved equal to the reference on all 65,536 pairs."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from litejit import ops
from litejit.codegen.dsl import Ptr, Vec, f32, i32, u8
from litejit.codegen.isa import Isa
from litejit.delegate.formulas.binary_fma import Proof
from litejit.delegate.formulas.expression import ByteFormula, Words
from litejit.delegate.formulas.fixed_point import bounds
from litejit.delegate.formulas.requantize_fma import CENTRE, nudged
from litejit.delegate.formulas.storage import zero_point
from litejit.delegate.formulas.tables import pair_table
from litejit.graph import Node
from litejit.graph.frozen import frozen

_NUDGES = np.array([0, 1, -1, 2, -2, 3, -3, 4])  # of the multiplier, in its last place
_TINY = 2.0**-60  # added to the divisor, so that a division by zero saturates and 0 / 0 is 0


@frozen
class Quotient(ByteFormula):
    """Its constants are the inputs' zero points, the multiplier, and CENTRE plus the output's zero point."""

    cost = 64

    def apply_whole(self, isa: Isa, constants: Ptr, values: Sequence[Vec]) -> Vec:
        words = Words(constants, isa.vector_size)
        a, b = (x.to(i32).to(f32) - words(number, f32) for number, x in enumerate(values))
        return (a * words(2, f32) / (b + _TINY) + words(3, f32)).clamp(CENTRE, CENTRE + 255).view(i32).to(u8)


def prove(node: Node[ops.Binary]) -> Proof | None:
    ((mantissa, exponent),) = node.op.multipliers(node)
    if not -30 < exponent < 30:
        return None
    zeros = [zero_point(tensor, u8) for tensor in (node.input(0), node.input(1), node.output)]
    a, b = (np.arange(256, dtype=np.float32) - np.float32(zero) for zero in zeros[:2])
    wanted, centre = pair_table(node), np.float32(CENTRE + zeros[2])
    for multiplier in nudged(np.full(len(_NUDGES), mantissa * 2.0 ** (exponent - 31)), _NUDGES).astype(np.float32):
        found = a[:, None] * multiplier / (b + np.float32(_TINY)) + centre
        if np.array_equal((found.astype(np.float64) - CENTRE).clip(*bounds(node)), wanted):
            return Quotient(), np.array([*zeros[:2], multiplier, centre], np.float32).tobytes()
    return None
