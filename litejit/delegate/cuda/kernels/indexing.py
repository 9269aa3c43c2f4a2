"""From a thread's number to its place in a tensor."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from functools import reduce
from operator import and_

from litejit.codegen.dsl import Type, Vec
from litejit.codegen.dsl.gpu import WIDEST_ACCESS
from litejit.delegate.common.views import Axis, merge
from litejit.graph import Tensor

ROWS = 0  # the count of an outermost axis that goes on for as many rows as there are

Walk = tuple[tuple[int, int], ...]  # counts and strides, outermost first


def walk(counts: Iterable[int], strides: Iterable[int]) -> Walk:
    """In as few axes as it can be."""
    return tuple(
        axis[:2] for axis in merge(Axis(count, stride, 0) for count, stride in zip(counts, strides, strict=True))
    )


def offset_of(index: Vec, axes: Walk) -> Vec:
    """The offset of the item with this number."""
    total, inner = index.like(0), 1
    for count, stride in reversed(axes):
        if stride:
            total += (index // inner if count == ROWS else index // inner % count) * stride
        inner *= count
    return total


def unravel(index: Vec, *counts: int) -> list[Vec]:
    """The indices along axes of these counts, after that along one more which is outermost."""
    indices = []
    for count in reversed(counts):
        index, rest = index // count, index % count
        indices.append(rest)
    return [index, *reversed(indices)]


def row_stride(tensor: Tensor) -> int:
    """In elements."""
    return 0 if tensor.constant else tensor.size


def vector_lanes(type: Type, *multiples: int, most: int = WIDEST_ACCESS) -> int:
    """The lanes of the widest access that is aligned at all sums of these numbers of elements."""
    return math.gcd(min(most, WIDEST_ACCESS // type.size), *multiples)


def all_of(conditions: Sequence[Vec | None]) -> Vec | None:
    """None stands for a condition that always holds."""
    real = [condition for condition in conditions if condition is not None]
    return reduce(and_, real) if real else None
