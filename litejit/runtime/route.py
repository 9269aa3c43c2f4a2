"""How one call's inputs and outputs are covered by runs of a plan."""

from __future__ import annotations

import math
from typing import NamedTuple

from litejit.graph import Shape
from litejit.runtime.plan import Request


class Route(NamedTuple):
    """The plan runs once for each row of a batch."""

    request: Request
    rows: int = 1


def batched(shape: Shape, rows: int) -> Shape:
    """The shape of that many tensors, one after the other."""
    return shape if rows == 1 else (rows * math.prod(shape[:1]), *shape[1:])
